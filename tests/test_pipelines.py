"""Each program in `pipelines/`, run as its docstring says."""

import json
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest
from pyarrow import parquet
from sklearn.datasets import load_digits

import hostglobal as hg
from tests.data.text import corpus
from tests.data.views.model import side_of
from tests.helpers import COMMAND, ROOT, command, eventually, make_mesh, warnings_of_subprocesses

pytestmark = pytest.mark.program


@pytest.fixture(autouse=True)
def no_warning_from_us(tmp_path_factory, monkeypatch):
    warnings = warnings_of_subprocesses(tmp_path_factory.mktemp("warnings"), monkeypatch)
    yield warnings
    assert warnings.read_text() == ""


def test_a_program_that_is_warned_would_be_noticed(tmp_path, no_warning_from_us):
    script = tmp_path / "drops.py"
    script.write_text(
        "import hostglobal as hg\n"
        "hg.Pack([[1, 2], [1, 2, 3, 4]], seq_len=2, method='fit', too_long='drop')"
    )
    launch(script, 1, 1)
    assert "dropped" in no_warning_from_us.read_text()
    no_warning_from_us.write_text("")


def launch(name, hosts, devices, *args):
    done = command(
        "launch", "--hosts", hosts, "--devices", devices, ROOT / "pipelines" / name, *args
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("it/s]") < 10  # a log does not get every update of a progress bar
    return done.stdout


def numbers(pattern, text):
    return [float(number) for number in re.search(pattern, text).groups()]


def test_digits_counts_on_two_hosts_what_one_process_counts():
    counts = [numbers(r"\((\d+) of (\d+)", launch("digits.py", n, n)) for n in (2, 1)]
    assert counts[0] == counts[1]
    assert counts[0][0] > 0.9 * 360
    assert counts[0][1] == 360


def test_digits_from_tfds(tmp_path):
    correct, rows = numbers(
        r"\((\d+) of (\d+)", launch("digits_tfds.py", 2, 1, "--data-dir", tmp_path)
    )
    assert rows == 359
    assert correct > 0.9 * rows


@pytest.mark.parametrize(("form", "hosts"), [("tars", 2), ("folders", 1)])
def test_images_are_learnt_and_each_held_out_one_is_counted_once(tmp_path, form, hosts):
    output = launch("images.py", hosts, 1, "--form", form, "--digits-dir", tmp_path)
    correct, rows = numbers(r"\((\d+) of (\d+)", output)
    assert rows == 360
    assert correct > 0.8 * rows


def test_the_byte_model_learns():
    start, end = numbers(r"([\d.]+) at the start, ([\d.]+) at", launch("byte_lm.py", 2, 1))
    assert start > 7.5
    assert end < 4.2


def steps(text):
    found = re.findall(r"step (\d+) batch ([\w,]+) loss ([\d.]+)", text)
    return {int(step): (digest, float(loss)) for step, digest, loss in found}


def killed_on_four_hosts(name, folder, options, checkpoint):
    args = [*COMMAND, "launch", "--hosts", "4", ROOT / "pipelines" / name, folder, *options]
    with subprocess.Popen(
        args, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as run:
        try:
            eventually(lambda: (folder / checkpoint).exists() or run.poll(), seconds=180)
            psutil.Process(run.pid).children()[2].kill()
            before = steps(run.communicate(timeout=60)[0])
        finally:
            run.terminate()
    assert run.returncode
    return before


def test_a_run_killed_on_four_hosts_resumes_on_two_with_the_batches_of_an_unbroken_run(tmp_path):
    folder = tmp_path / "killed"
    options = ["--log", "--save-every", "20"]
    before = killed_on_four_hosts("resume.py", folder, options, "40")
    options += ["--steps", max(before) + 30]
    after = steps(launch("resume.py", 2, 2, folder, "--set", "mesh.model=2", *options))
    unbroken = steps(launch("resume.py", 1, 1, tmp_path / "unbroken", *options))
    assert 40 < min(after) <= max(before) + 1
    assert set(before | after) == set(unbroken)
    for step, (digest, loss) in [*before.items(), *after.items()]:
        assert digest == unbroken[step][0]
        assert abs(loss - unbroken[step][1]) < 1e-4


def held_out_targets(folder):
    """A document has a target for each token of its text, and one for its end."""
    records = parquet.read_table(folder / "docs").to_pylist()
    records += [json.loads(line) for path in folder.glob("code/*") for line in path.open()]
    held_out = [x for x in records if side_of(x["id"], {"train": 0.98, "eval": 0.02}) == "eval"]
    lengths = [len(corpus.encoder()(record["text"])) + 2 for record in held_out]
    return sum(length - 1 for length in lengths if length >= 16)


def test_pretraining_resumes_on_another_mesh_with_an_added_stage(
    tmp_path, cache_folder, monkeypatch
):
    corpus.write_texts(tmp_path / "data")
    corpus.stand_in_for_the_hub(cache_folder)
    monkeypatch.chdir(tmp_path)
    options = ["--log", "--save-every", "10", "--vocabulary", "512"]
    before = killed_on_four_hosts("pretrain.py", tmp_path / "killed", options, "10")
    change = max(before) + 5
    options += ["--steps", change + 15]
    stage = f"source.weights.{16 * change}={{docs: 1, code: 3}}"
    resumed = tmp_path / "killed", "--set", "mesh.model=2", "--set", stage
    outputs = [
        launch("pretrain.py", 2, 2, *resumed, *options),
        launch("pretrain.py", 1, 1, tmp_path / "unbroken", *options),
    ]
    after, unbroken = map(steps, outputs)
    assert 10 <= min(after) <= max(before) + 1
    for step, (rows, loss) in [*before.items(), *after.items()]:
        assert (rows == unbroken[step][0]) == (step < change)
        assert step >= change or abs(loss - unbroken[step][1]) < 1e-3
    rows = [row for each, _ in (before | after).values() for row in each.split(",")]
    assert len(set(rows)) == len(rows) == 16 * (change + 15)
    assert unbroken[change + 14][1] < unbroken[0][1] - 1
    for output in outputs:
        found = numbers(r"held out: (\d+) targets, loss (.*) \(code (.*), docs (.*)\)", output)
        assert found[0] == held_out_targets(tmp_path / "data")
        assert found[2] < found[1] < found[3] < unbroken[0][1]  # the code is all alike


def test_pretraining_accumulates_the_gradient_of_the_whole_batch():
    pretrain = runpy.run_path(ROOT / "pipelines/pretrain.py")
    rng = np.random.default_rng(0)
    # The second micro-batch has far fewer targets than the first.
    documents = [
        {"tokens": rng.integers(50, size=9), "loss_mask": np.arange(9) >= (1 if n < 4 else 8)}
        for n in range(8)
    ]
    mix = hg.Mix({"all": hg.Pack(documents, seq_len=8)}, label="part")

    def mean_loss(params, batch):
        totals = pretrain["part_totals"](params, batch, 1)
        return totals["loss"].sum() / totals["targets"].sum()

    with jax.set_mesh(make_mesh(data=2, model=1)):
        options = {"batch_size": 8, "epochs": None, "partition": "batch"}
        params = pretrain["init"](50, 8)["params"]
        expected = jax.jit(jax.grad(mean_loss))(params, next(hg.Loader(mix, **options)))
        stack = next(hg.Loader(mix, microbatches=2, **options))
        grads, totals = jax.jit(pretrain["gradients"], static_argnums=2)(params, stack, 1)

    assert np.asarray(stack["loss_mask"]).sum((1, 2)).tolist() == [32, 4]
    assert totals["targets"].tolist() == [36]
    for name, grad in grads.items():
        np.testing.assert_allclose(grad, expected[name], rtol=1e-3, atol=1e-6)


def test_an_online_mix_excludes_a_spike_and_resumes_on_other_hosts_with_the_same_batches(tmp_path):
    options = ["--log", "--data", tmp_path / "data"]
    before = killed_on_four_hosts("online_mix.py", tmp_path / "killed", options, "40")
    options += ["--steps", max(before) + 60]
    resumed = launch("online_mix.py", 2, 2, tmp_path / "killed", *options)
    unbroken = launch("online_mix.py", 1, 1, tmp_path / "unbroken", *options)

    assert 40 <= min(steps(resumed)) <= max(before) + 1
    digests = {step: digest for step, (digest, _) in (before | steps(resumed)).items()}
    assert digests == {step: digest for step, (digest, _) in steps(unbroken).items()}
    assert re.findall("seen .*", resumed) == re.findall("seen .*", unbroken)

    # Just the planted documents go, and the part that stays hard gets the most rows.
    excluded = re.findall(r"excludes record (\d+) of (\w+)", unbroken)
    assert sorted(excluded) == [(str(record), "counting") for record in (100, 20, 60)]
    rows = dict(re.findall(r"seen (\w+): (\d+) rows", unbroken))
    assert int(rows["noisy"]) > 1.5 * int(rows["counting"])


def test_hosts_predictions_reassemble_to_the_one_process_result(tmp_path):
    launch("batch_inference.py", 2, 2, tmp_path)
    found = parquet.read_table(tmp_path).sort_by("position").to_pydict()
    images, labels = load_digits(return_X_y=True)
    centroids = np.stack([images[labels == digit].mean(0) for digit in range(10)])
    expected = ((images[:, None] - centroids) ** 2).sum(-1).argmin(-1)
    assert (found["id"], found["guess"]) == ([*range(len(images))], expected.tolist())
    assert {path.name.split("-")[2] for path in tmp_path.glob("*.parquet")} == {"00000", "00001"}


def test_speech_is_learnt_in_batches_by_length():
    output = launch("speech.py", 2, 1)
    shapes, padding = numbers(r"(\d+) shapes, and (\d+)% padding", output)
    assert shapes == 5 and padding < 30
    correct, rows = numbers(r"\((\d+) of (\d+)", output)
    assert rows == 200 and correct > 0.9 * rows


def test_fine_tuning_scores_each_id_once_and_alike_on_one_host_and_on_replicas(
    tmp_path, cache_folder
):
    def scores(hosts, *options):
        folder = tmp_path / str(hosts)
        output = launch(
            "finetune.py", hosts, 1, folder, "--vocabulary", 512, "--steps", 12, *options
        )
        found = parquet.read_table(folder / "scores").to_pydict()
        hosts = {int(path.name.split("-")[2]) for path in folder.glob("scores/*.parquet")}
        return sorted(zip(found["id"], found["score"])), hosts, output

    corpus.stand_in_for_the_hub(cache_folder)
    alone, _, output = scores(1)
    shared, wrote, _ = scores(4, "--set", "mesh.model=2")
    ids = [json.loads(line)["id"] for line in (tmp_path / "1/data/chats.jsonl").open()]
    held_out = [x for x in ids if side_of(x, {"train": 0.8, "eval": 0.2}) == "eval"]
    assert [name for name, _ in alone] == [name for name, _ in shared] == sorted(held_out)
    np.testing.assert_allclose([x for _, x in shared], [x for _, x in alone], rtol=1e-3)
    assert wrote == {0, 2}
    first, last = numbers(r"([\d.]+) at the start, ([\d.]+) at", output)
    assert last < first - 1


def test_dpo_learns_to_prefer_the_chosen_answers_of_held_out_pairs(tmp_path, cache_folder):
    corpus.stand_in_for_the_hub(cache_folder)
    output = launch("dpo.py", 2, 1, tmp_path, "--vocabulary", 512)
    first, last = numbers(r"([\d.]+) at the start, ([\d.]+) at", output)
    preferred, pairs = numbers(r"in (\d+) of (\d+) held-out", output)
    assert first == round(np.log(2), 2) and last < first / 2
    assert pairs == sum(side_of(i, {"train": 0.8, "eval": 0.2}) == "eval" for i in range(400))
    assert preferred > 0.9 * pairs


def test_three_hosts_train_while_one_evaluates():
    output = launch("train_and_eval.py", 4, 1)
    assert numbers(r"host 0\] round 4, train: .* (\d+) more rows", output) == [60 * 48]
    assert numbers(r"host 3\] round 4, eval: (\d+) of 360", output)[0] > 0.9 * 360


def test_a_supervisor_restarts_the_survivors_and_the_batches_go_on(tmp_path):
    script = [sys.executable, ROOT / "pipelines/survive.py", "--steps", "200", "--machines"]
    with subprocess.Popen([*script, "3", tmp_path], stdout=subprocess.PIPE, text=True) as run:
        try:
            eventually(lambda: (tmp_path / "checkpoints/20").exists() or run.poll(), seconds=180)
            machine = tmp_path / "machines/0"
            coordinator = psutil.Process(int(machine.read_text()))
            machine.unlink()
            coordinator.kill()
            before, _, after = run.communicate(timeout=120)[0].partition("starting 2 hosts")
        finally:
            run.terminate()
    assert run.returncode == 0 and 20 < min(steps(after)) <= max(steps(before)) + 1
    whole = steps(subprocess.check_output([*script, "1", tmp_path / "alone"], text=True))
    found = steps(before) | steps(after)
    assert [ids for ids, _ in found.values()] == [ids for ids, _ in whole.values()]
    assert found[199][1] == pytest.approx(whole[199][1], abs=1e-5) and whole[199][1] < 0.1
