"""AXLearn's real `SpmdTrainer` and evaler, on real hosts. `make test-trainers` runs these."""

import os
import signal

import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.data.text.corpus import write_jsonl
from tests.helpers import logged, make_mesh, outcome
from tests.trainers import data


@pytest.fixture(autouse=True)
def off_the_cloud(monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def trainer_of(path, out, mesh, *, orbax=False, dispatched=None, steps=8, edit=None, **own):
    from axlearn.common import causal_lm, checkpointer, evaler, learner, optimizers, trainer
    from axlearn.common.attention import StackedTransformerLayer
    from axlearn.common.checkpointer_orbax import OrbaxCheckpointer
    from axlearn.common.config import config_for_function
    from axlearn.common.input_dispatch import SpmdInputDispatcher

    from hostglobal.integrations.axlearn import Input

    jax.config.update("jax_default_prng_impl", "rbg")  # as its launcher does
    cfg = trainer.SpmdTrainer.default_config().set(name="trainer", dir=str(out), max_step=steps)
    cfg.mesh_axis_names = ("data", "expert", "fsdp", "seq", "model")
    cfg.mesh_shape = [mesh.get(axis, 1) for axis in cfg.mesh_axis_names]
    decoder = causal_lm.gpt_decoder_config(
        stack_cfg=StackedTransformerLayer.default_config(),
        num_layers=1,
        hidden_dim=16,
        num_heads=2,
        vocab_size=data.VOCABULARY,
        max_position_embeddings=data.LENGTH,
    )
    cfg.model = causal_lm.Model.default_config().set(decoder=decoder, dtype=jax.numpy.float32)
    cfg.learner = learner.Learner.default_config().set(
        optimizer=config_for_function(optimizers.sgd_optimizer).set(
            learning_rate=0.1, decouple_weight_decay=True
        )
    )
    cfg.input = Input.default_config().set(path=str(path), loader="train", **own)
    if dispatched:
        cfg.batch_axis_names = None
        cfg.input.overrides = [f"batch_size={dispatched}"]
        cfg.input.partition_spec = jax.P(("data", "fsdp"))
        cfg.input.input_dispatcher = SpmdInputDispatcher.default_config().set(
            global_logical_batch_size=dispatched
        )
    cfg.evalers = {
        "held_out": evaler.SpmdEvaler.default_config().set(
            input=Input.default_config().set(path=str(path)),
            eval_policy=config_for_function(evaler.every_n_steps_policy).set(n=4),
        )
    }
    if orbax:
        cfg.checkpointer = OrbaxCheckpointer.default_config()
    cfg.checkpointer.save_policy = config_for_function(checkpointer.every_n_steps_policy).set(n=3)
    if edit:
        edit(cfg)
    return cfg.instantiate(parent=None, devices=np.reshape(jax.devices(), cfg.mesh_shape))


def on_host(path, out, mesh, killed_at, options):
    data.note_waves(out)
    trainer = trainer_of(path, out, mesh, **options)
    run_step = trainer._run_step
    run_eval = trainer._run_eval

    def noted_step(batch, **keywords):
        if trainer.step == killed_at:
            trainer.checkpointer.wait_until_finished()
            os.kill(os.getpid(), signal.SIGKILL)
        output = run_step(batch, **keywords)
        data.note(out / "steps", {"batch": batch, "loss": output["loss"]})
        return output

    def noted_eval(**keywords):
        summaries = run_eval(**keywords)
        summary = summaries["held_out"]
        if summary:
            data.note(out / "evals", [summary["loss"].mean, summary["loss"].weight])
        return summaries

    trainer._run_step = noted_step
    trainer._run_eval = noted_eval
    with logged() as lines:
        trainer.run(jax.random.PRNGKey(0))
    return lines


def train(path, out, hosts, mesh, killed_at=None, **options):
    """Each step's batch and loss so far, each evaluation's loss and weight, and the log."""
    out.mkdir(exist_ok=True)
    devices = int(np.prod([*mesh.values()])) // hosts
    args = (path, out, mesh, killed_at, options)
    lines = hg.testing.run_hosts(on_host, hosts=hosts, devices=devices, args=args, timeout=500)
    return data.notes(out / "steps"), data.notes(out / "evals"), lines[0]


def as_axlearn(batch):
    return {
        "input_ids": batch["inputs"],
        "input_segment_ids": batch["segment_ids"],
        "input_positions": batch["positions"],
        "target_labels": np.where(batch["loss_mask"], batch["targets"], -1),
    }


@pytest.mark.parametrize(
    ("kind", "options"), [("text", {}), ("chats", {"orbax": True, "dispatched": 4})]
)
def test_a_killed_run_resumes_on_more_hosts_as_if_it_never_stopped(tmp_path, kind, options):
    path = data.write(tmp_path, kind)
    steps, evals, _ = train(path, tmp_path / "whole", 1, {}, **options)
    expected = data.batches(path, "train", 8, [f"batch_size={options.get('dispatched', 8)}"])
    np.testing.assert_equal([x["batch"] for x in steps], list(map(as_axlearn, expected)))
    assert steps[-1]["loss"] < steps[0]["loss"]
    held_out = sum(each["loss_mask"].sum() for each in data.batches(path, "eval"))
    assert [weight for _, weight in evals] == [held_out] * 2

    with pytest.raises(hg.testing.HostExitError, match="signal"):
        train(path, tmp_path / "broken", 2, {"data": 2}, killed_at=6, **options)
    found, own, _ = train(path, tmp_path / "broken", 4, {"fsdp": 2, "model": 2}, **options)
    wanted = steps[:5] + steps[3:]
    assert [x["batch"] for x in found] == [x["batch"] for x in wanted]
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in wanted], rel=1e-4)
    np.testing.assert_allclose(own, [evals[0], *evals], rtol=1e-4)


def test_a_killed_run_in_waves_resumes_on_an_empty_cache_from_its_present_wave(
    tmp_path, monkeypatch
):
    path = data.write_rolling(tmp_path)
    steps, _, _ = train(path, tmp_path / "whole", 1, {})
    expected = data.batches(path, "train", 8)
    np.testing.assert_equal([x["batch"] for x in steps], list(map(as_axlearn, expected)))

    out = tmp_path / "broken"
    with pytest.raises(hg.testing.HostExitError, match="signal"):
        train(path, out, 2, {"data": 2}, killed_at=6)
    monkeypatch.setenv("HOSTGLOBAL_CACHE", str(tmp_path / "empty"))
    found, _, _ = train(path, out, 4, {"fsdp": 2, "model": 2})
    assert (tmp_path / "empty/tokenized").exists()
    wanted = steps[:5] + steps[3:]
    assert [x["batch"] for x in found] == [x["batch"] for x in wanted]
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in wanted], rel=1e-4)
    data.assert_built_only_from_the_present_wave(path, out, 4, steps_restored=3, steps=8)


def test_a_schedule_of_batch_sizes_is_followed(tmp_path):
    def edit(cfg):
        cfg.cache_compiled_train_step = False

    path = data.write(tmp_path)
    ramp = ["batch_size={0: 4, 8: 8}"]
    steps = train(path, tmp_path / "out", 1, {}, steps=3, overrides=ramp, edit=edit)[0]
    expected = data.batches(path, "train", 3, ramp)
    np.testing.assert_equal([x["batch"] for x in steps], list(map(as_axlearn, expected)))


def test_a_run_that_began_on_another_input_goes_on_from_start_step(tmp_path):
    path = data.write(tmp_path)
    out = tmp_path / "out"
    expected = list(map(as_axlearn, data.batches(path, "train", 3)))

    def with_tf_data(cfg):
        import tensorflow as tf
        from axlearn.common import input_base
        from axlearn.common.config import config_class

        class Other(input_base.Input):
            @config_class
            class Config(input_base.Input.Config):
                is_training: bool = True

            def dataset(self):
                return tf.data.Dataset.from_tensors(expected[0]).repeat()

        cfg.input = Other.default_config()
        cfg.save_input_iterator = True

    def lenient(cfg):
        from axlearn.common.checkpointer import CheckpointValidationType

        cfg.checkpointer.validation = CheckpointValidationType.CONTAINS_STATE

    train(path, out, 1, {}, steps=3, edit=with_tf_data)
    with pytest.raises(hg.testing.HostExitError, match="start_step"):
        train(path, out, 1, {}, steps=5, edit=lenient)
    steps = train(path, out, 1, {}, steps=5, edit=lenient, start_step=1)[0]
    np.testing.assert_equal([x["batch"] for x in steps[3:]], expected[1:])


def failing(example, rng):
    if rng.random() < 0.05:
        raise OSError(5, "the disk is gone")
    return example


def test_other_data_or_a_failing_input_fails_the_job(tmp_path):
    path = data.write(tmp_path)
    out = tmp_path / "out"
    train(path, out, 1, {}, steps=3)
    with pytest.raises(hg.testing.HostExitError, match="StateError.*seed"):
        train(path, out, 1, {}, overrides=["seed=1"])
    with pytest.raises(hg.testing.HostExitError, match="the disk is gone"):
        train(path, tmp_path / "new", 2, {"data": 2}, overrides=[f"transform={__name__}:failing"])


def test_a_target_that_the_model_takes_for_padding_is_refused(tmp_path):
    def with_no_pad_token(cfg):
        cfg.model.decoder.pad_token_id = -1

    path = data.write(tmp_path)
    path.write_text(path.read_text().replace("eos: 1", "eos: 0"))
    with pytest.raises(hg.testing.HostExitError, match="token 0 is a target.*pad_token_id"):
        train(path, tmp_path / "refused", 2, {"data": 2}, steps=2)
    assert not data.notes(tmp_path / "refused/steps")
    steps, _, lines = train(path, tmp_path / "out", 1, {}, steps=2, edit=with_no_pad_token)
    assert (len(steps), lines) == (2, [])


def test_a_pad_token_that_is_ordinary_text_is_refused_in_waves_too(tmp_path):
    def with_a_letter_as_pad_token(cfg):
        cfg.model.decoder.pad_token_id = 40

    path = data.write_rolling(tmp_path)
    with pytest.raises(hg.testing.HostExitError, match="token 40 is the ordinary text"):
        train(path, tmp_path / "out", 1, {}, edit=with_a_letter_as_pad_token)
    assert not data.notes(tmp_path / "out/steps")


def test_an_evaluation_is_padded_if_it_has_labels_in_which_to_mark_that(tmp_path):
    def host():
        from hostglobal.integrations.axlearn import Input

        def column(name, remainder):
            write_jsonl(tmp_path / f"{name}.jsonl", [{name: row} for row in range(6)])
            (tmp_path / "data.yaml").write_text(
                f"source: {{kind: jsonl, paths: {name}.jsonl}}\n"
                f"batch_size: 4\nremainder: {remainder}\nloaders: {{eval: {{}}}}"
            )
            config = Input.default_config().set(name="input", path=str(tmp_path / "data.yaml"))
            with make_mesh(data=1):
                opened = config.set(partition_spec=jax.P("data")).instantiate(parent=None)
                return [batch[name].tolist() for batch in opened.batches(opened.dataset())]

        return column("label", "drop"), column("x", "drop"), outcome(lambda: column("x", "pad"))

    ((labelled, unlabelled, error),) = hg.testing.run_hosts(host, hosts=1, timeout=500)
    assert labelled == [[0, 1, 2, 3], [4, 5, -1, -1]]
    assert unlabelled == [[0, 1, 2, 3]]
    assert "Name the labels so" in str(error)


def test_the_step_compiles_ahead_from_the_element_spec(tmp_path):
    def host(path):
        trainer = trainer_of(path, tmp_path, {"data": 2, "model": 2})
        compiled = trainer.compile_train_step().args_info[0][1]["input_ids"]
        return trainer.input.element_spec()["input_ids"].shape, compiled.shape

    found = hg.testing.run_hosts(host, hosts=2, devices=2, args=(data.write(tmp_path),))
    assert found == [((4, data.LENGTH), (8, data.LENGTH))] * 2


@pytest.mark.parametrize("orbax", [False, True])
def test_a_steered_run_resumes_on_more_hosts_with_its_changes(tmp_path, orbax):
    path = data.write_mix(tmp_path)
    out = tmp_path / "out"
    expected, seen = data.steered_run(path, 6)
    train(path, out, 1, {}, steps=3, orbax=orbax, before_step=data.steer)
    steps, _, _ = train(path, out, 2, {"data": 2}, steps=6, orbax=orbax, before_step=data.steer)
    np.testing.assert_equal([x["batch"] for x in steps], list(map(as_axlearn, expected)))
    assert data.seen_in(path, out / "checkpoints/step_00000006") == seen[5]


def test_an_exclusion_that_cannot_be_marked_or_saved_is_refused_at_once(tmp_path):
    def exclude_the_second_row(loader, step):
        if step == 0:
            loader.exclude(loader.describe(0)[1]["records"])

    def host():
        from hostglobal.integrations.axlearn import Input

        def first_batch(name, **options):
            write_jsonl(tmp_path / f"{name}.jsonl", [{name: row} for row in range(4)])
            (tmp_path / "data.yaml").write_text(
                f"source: {{kind: jsonl, paths: {name}.jsonl}}\nbatch_size: 4\nshuffle: false"
            )
            config = Input.default_config().set(name="input", path=str(tmp_path / "data.yaml"))
            config.set(is_training=True, before_step=exclude_the_second_row, **options)
            with make_mesh(data=1):
                opened = config.set(partition_spec=jax.P("data")).instantiate(parent=None)
                return next(opened.batches(opened.dataset()))[name].tolist()

        unlabelled = outcome(lambda: first_batch("x"))
        too_large = outcome(lambda: first_batch("label", state_bytes=100))
        return first_batch("label"), unlabelled, too_large

    ((labels, unlabelled, too_large),) = hg.testing.run_hosts(host, hosts=1, timeout=500)
    assert labels == [0, -1, 2, 3]
    assert "Name the labels so" in str(unlabelled)
    assert "has room for 100" in str(too_large)
