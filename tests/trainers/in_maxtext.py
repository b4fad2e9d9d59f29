"""MaxText's real trainer, on real hosts. `make test-trainers` runs these."""

import importlib.util
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hostglobal as hg
from tests.data.text import corpus
from tests.helpers import ROOT
from tests.trainers import data

CONFIGS = Path(importlib.util.find_spec("maxtext").submodule_search_locations[0]) / "configs"
OFF_THE_CLOUD_FILE = CONFIGS / "decoupled_base_test.yml"
OFF_THE_CLOUD = """hardware=cpu skip_jax_distributed_system=true enable_tensorboard=false
enable_gcp_step_deviation_metrics=false managed_mldiagnostics_on_demand_profiling=false"""
SMALL = f"""base_num_decoder_layers=1 base_emb_dim=16 base_mlp_dim=16 head_dim=8 dtype=float32
base_num_query_heads=2 base_num_kv_heads=2 vocab_size={data.VOCABULARY} sharding_tolerance=1
max_target_length={data.LENGTH} max_prefill_predict_length=8 learning_rate=0.01 steps=8
learning_rate_schedule_steps=8 enable_checkpointing=true checkpoint_period=3 run_name=run"""


@pytest.fixture(autouse=True)
def off_the_cloud(monkeypatch):
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def on_host(arguments, folder, killed_at):
    from maxtext.common import data_loader, metric_logger

    from hostglobal.integrations import maxtext

    real = data_loader.DataLoader.load_next_batch
    steps = itertools.count()

    def noted(*args, **options):
        if next(steps) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        batch = real(*args, **options)
        data.note(folder / "batches", batch)
        return batch

    def note_metrics(logger, metrics, step):  # MaxText's own file is emptied by each evaluation
        scalars = metrics["scalar"]
        if "learning/loss" in scalars or "eval/total_loss" in scalars:
            numbers = {key: float(value) for key, value in scalars.items()}
            data.note(folder / "metrics", numbers | {"step": step})

    metric_logger.MetricLogger.write_metrics_locally = note_metrics
    data_loader.DataLoader.load_next_batch = noted
    data.note_waves(folder)
    sys.argv[1:] = arguments
    try:
        maxtext.main()
    except SystemExit as stop:
        return stop.code


def train(
    path, out, hosts, devices, *, ours=(), killed_at=None, file=OFF_THE_CLOUD_FILE, **settings
):
    """Each host's exit code, and the batches and the metrics of the steps that were run."""
    out.mkdir(exist_ok=True)
    for name in ("batches", "metrics"):
        (out / name).unlink(missing_ok=True)
    usual = dict(each.split("=") for each in f"{OFF_THE_CLOUD} {SMALL}".split())
    usual |= {"base_output_directory": out, "metrics_file": out / "metrics"}
    usual |= {"per_device_batch_size": 8 / hosts / devices}
    arguments = [*ours, str(path), str(file)]
    arguments += [f"{key}={value}" for key, value in (usual | settings).items()]
    codes = hg.testing.run_hosts(
        on_host, hosts=hosts, devices=devices, args=(arguments, out, killed_at), timeout=500
    )
    return codes, data.notes(out / "batches"), data.notes(out / "metrics")


def values(metrics, name):
    return {int(each["step"]): each[name] for each in metrics if name in each}


def as_maxtext(batch):
    weighed = np.where(batch["loss_mask"], batch["segment_ids"], 0)
    return {key: batch[key] for key in ("inputs", "targets")} | {
        **dict.fromkeys(("inputs_position", "targets_position"), batch["positions"]),
        "inputs_segmentation": batch["segment_ids"],
        "targets_segmentation": weighed,
    }


CONTEXT = {"ici_context_parallelism": 2, "context_parallel_load_balance": "false"}


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("text", (2, 2, {}), (4, 1, {})),
        (
            "chats",
            (2, 1, CONTEXT | {"use_sft": "true"}),
            (1, 2, {"gradient_accumulation_steps": 2, "per_device_batch_size": 2}),
        ),
    ],
    ids=["pre-training", "fine-tuning with context parallelism"],
)
def test_a_killed_run_resumes_on_other_hosts_as_if_it_never_stopped(tmp_path, kind, first, second):
    path = data.write(tmp_path, kind)
    evaluating = {"eval_interval": 7}
    codes, batches, metrics = train(path, tmp_path / "whole", 1, 1, **evaluating)
    assert codes == [None]
    expected = data.batches(path, "train", 8)
    np.testing.assert_equal(batches, list(map(as_maxtext, expected)))
    weights, losses = (values(metrics, f"learning/{x}") for x in ("total_weights", "loss"))
    assert list(weights.values()) == [each["loss_mask"].sum() for each in expected]
    assert losses[7] < losses[0]
    held_out = sum(each["loss_mask"].sum() for each in data.batches(path, "eval"))
    assert values(metrics, "eval/total_weights") == {0: held_out, 7: held_out}

    out = tmp_path / "broken"
    with pytest.raises(hg.testing.HostExitError, match="signal"):
        train(path, out, *first[:2], killed_at=7, **first[2] | evaluating)  # step 3 is saved by now
    np.testing.assert_equal(data.notes(out / "batches"), batches[:7])
    codes, later, own = train(path, out, *second[:2], **second[2] | evaluating)
    assert codes == [None] * second[0] and len(later) in (1, 4)
    np.testing.assert_equal(later, batches[-len(later) :])
    for name in ("learning/loss", "eval/avg_loss"):
        found = values(own, name)
        assert found == pytest.approx({x: values(metrics, name)[x] for x in found}, rel=1e-4)
        assert 7 in found


def test_a_killed_run_in_waves_resumes_on_an_empty_cache_from_its_present_wave(
    tmp_path, monkeypatch
):
    path = data.write_rolling(tmp_path)
    _, batches, metrics = train(path, tmp_path / "whole", 1, 1, steps=10)
    np.testing.assert_equal(batches, list(map(as_maxtext, data.batches(path, "train", 10))))

    out = tmp_path / "broken"
    with pytest.raises(hg.testing.HostExitError, match="signal"):
        train(path, out, 2, 1, killed_at=7, steps=10)  # step 3 is saved by now, and perhaps 6
    monkeypatch.setenv("HOSTGLOBAL_CACHE", str(tmp_path / "empty"))
    codes, later, own = train(path, out, 4, 1, steps=10)
    assert codes == [None] * 4 and (tmp_path / "empty/tokenized").exists()
    restored = 10 - len(later)
    assert restored in (4, 7) and later == batches[restored:]
    losses = [list(values(each, "learning/loss").values()) for each in (own, metrics)]
    assert losses[0] == pytest.approx(losses[1][restored:], rel=1e-4)
    data.assert_built_only_from_the_present_wave(path, out, 4, restored, steps=10)


def test_the_manuals_command_trains_and_evaluates(tmp_path, cache_folder):
    page = (ROOT / "docs/how-to/use-maxtext.md").read_text()
    (tmp_path / "data.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    corpus.write_texts(tmp_path / "data")
    corpus.stand_in_for_the_hub(cache_folder)
    words = shlex.split(re.search(r"hostglobal launch[^`]*", page)[0].replace("\\\n", ""))
    words = [x.replace("$CONFIGS", str(CONFIGS)).replace("$PWD", str(tmp_path)) for x in words]
    done = subprocess.run(
        [sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "completed step: 3" in done.stderr + done.stdout
    assert list(tmp_path.glob("out/try/checkpoints/3/iter/process_0.json"))


def test_it_resumes_with_balanced_context_parallelism_and_under_a_row_a_device(tmp_path):
    path = data.write(tmp_path)
    small = {"ici_context_parallelism": 2, "context_parallel_load_balance": "true"}
    small["ours"] = ["--set", "batch_size=2"]
    _, batches, metrics = train(path, tmp_path / "whole", 2, 2, per_device_batch_size=0.5, **small)
    expected = data.batches(path, "train", 8, ["batch_size=2"])
    np.testing.assert_equal(*(np.sort([x["inputs"] for x in y]) for y in (batches, expected)))
    train(path, tmp_path / "broken", 2, 1, per_device_batch_size=1, steps=3, **small)
    _, later, own = train(path, tmp_path / "broken", 4, 1, per_device_batch_size=0.5, **small)
    assert later == batches[3:]
    losses = [list(values(each, "learning/loss").values()) for each in (own, metrics)]
    assert losses[0] == pytest.approx(losses[1][3:], rel=1e-4)


def test_its_ramp_is_refused_with_a_schedule_that_resumes_exactly(tmp_path):
    path = data.write(tmp_path)
    out = tmp_path / "out"
    ramp = {"per_device_batch_size_start": 2, "per_device_batch_size_increment": 1}
    ramp |= {"enable_rampup_batch_size": "true", "global_rampup_samples": 20}
    (code,), _, _ = train(path, out, 1, 2, **ramp)
    assert code.endswith("batch_size: {0: 4, 12: 6, 24: 8}")
    overrides = ["batch_size=" + code.partition("batch_size: ")[2]]
    runs = [train(path, out, n, 2 // n, ours=["--set", *overrides], steps=4 * n) for n in (1, 2)]
    expected = data.batches(path, "train", 8, overrides)
    np.testing.assert_equal(runs[0][1] + runs[1][1], list(map(as_maxtext, expected)))
    assert [len(each["inputs"]) for each in expected] == [4, 4, 4, 6, 6, 8, 8, 8]


def failing(example, rng):
    if rng.random() < 0.05:
        raise OSError(5, "the disk is gone")
    return example


def test_an_input_error_fails_every_host(tmp_path):
    ours = ["--set", f"transform={__name__}:failing"]
    codes, batches, _ = train(data.write(tmp_path), tmp_path / "out", 2, 1, ours=ours)
    assert all("the disk is gone" in code for code in codes) and 0 < len(batches) < 8
    last_saved = (len(batches) - 1) // 3 * 3  # it may have been under way when the input failed
    assert (tmp_path / f"out/run/checkpoints/{last_saved}/iter").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_target_length": 64}, "seq_len is 32, but MaxText's max_target_length is 64"),
        ({"reuse_example_batch": 1}, "reuse_example_batch=1 cannot be honoured"),
        ({"per_device_batch_size": 4}, "batch_size: 8, but MaxText's per_device_batch_size"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_at_the_start(tmp_path, settings, message):
    (code,), batches, _ = train(data.write(tmp_path), tmp_path / "out", 1, 1, **settings)
    assert message in code and not batches


def test_data_settings_in_its_file_are_refused_with_arguments_that_it_accepts(tmp_path):
    path = data.write(tmp_path)
    file = tmp_path / "run.yml"
    file.write_text(
        f"base_config: {OFF_THE_CLOUD_FILE}\n"
        "dataset_type: hf\nhf_path: a/b\ntrain_data_columns: [messages]\nadd_bos: false\n"
        "tokenizer_path: tokenizer.model\ngrain_train_files: x\n"
    )
    (code,), batches, _ = train(path, tmp_path / "out", 1, 1, file=file)
    assert f"hf_path (in {file})" in code and not batches
    resets = dict(each.split("=") for each in shlex.split(code.partition("arguments: ")[2]))
    codes, batches, _ = train(path, tmp_path / "out", 1, 1, file=file, steps=2, **resets)
    assert (codes, len(batches)) == ([None], 2)


def test_a_checkpoint_of_other_data_or_with_no_state_is_refused(tmp_path):
    path = data.write(tmp_path)
    out = tmp_path / "out"
    train(path, out, 1, 1, steps=2)
    assert "seed" in train(path, out, 1, 1, ours=["--set", "seed=1"])[0][0]
    moved = {"load_full_state_path": out / "run/checkpoints/1/items", "steps": 3}
    assert "--start-step" in train(path, tmp_path / "new", 1, 1, **moved)[0][0]
    _, batches, _ = train(path, tmp_path / "new", 1, 1, ours=["--start-step", "2"], **moved)
    np.testing.assert_equal(batches, [as_maxtext(data.batches(path, "train", 3)[2])])


def test_a_steered_run_resumes_on_more_hosts_with_its_changes(tmp_path):
    path = data.write_mix(tmp_path)
    out = tmp_path / "out"
    expected, seen = data.steered_run(path, 6)
    ours = ["--before-step", "tests.trainers.data:steer"]
    _, first, _ = train(path, out, 1, 1, ours=ours, steps=3)
    codes, later, _ = train(path, out, 2, 1, ours=ours, steps=6)
    assert codes == [None, None]
    np.testing.assert_equal(first + later, list(map(as_maxtext, expected)))
    assert data.seen_in(path, out / "run/checkpoints/5") == seen[5]
