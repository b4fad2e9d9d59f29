"""Our side of the adapters, with no trainer. `make test-trainers` runs the real ones."""

import json
import re
import sys
import types

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.integrations import maxtext, maxtext_settings, trainers
from tests.helpers import FIXTURES, command, make_mesh
from tests.trainers import data

ROW = hg.Pack(
    [{"tokens": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"tokens": [4, 5], "loss_mask": [1, 1]}],
    seq_len=4,
)[0]
CONFIG = {"max_target_length": data.LENGTH, "steps": 9, "enable_rampup_batch_size": False}
CONFIG |= {
    "enable_checkpointing": True,
    "checkpoint_period": 2,
    "enable_continuous_checkpointing": False,
}


def test_maxtext_attends_by_segment_and_weighs_only_targets():
    found = maxtext.ToMaxText(6, True, -1)(ROW | {"id": "left out"})
    assert {key: each.tolist() for key, each in found.items()} == {
        "inputs": [1, 2, 4, 0],
        "inputs_position": [0, 1, 0, 0],
        "inputs_segmentation": [1, 1, 2, 0],
        "targets": [2, 3, 5, 0],
        "targets_position": [0, 1, 0, 0],
        "targets_segmentation": [0, 1, 2, 0],
    }
    assert {each.dtype for each in found.values()} == {np.dtype(np.int32)}
    window = maxtext.ToMaxText(6, False, -1)({"inputs": [1, 2], "targets": [2, 3]})
    assert (*window["targets_segmentation"], *window["inputs_position"]) == (1, 1, 0, 1)


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        ((5, True, -1), ROW, "the token 5, but MaxText's vocab_size is 5"),
        ((6, False, -1), ROW, "2 documents, but MaxText has packing=false"),
        ((6, True, 1), ROW, "max_segments_per_seq=1"),
        ((6, True, -1), {"tokens": [1]}, "Add a pack step"),
    ],
)
def test_a_row_that_maxtext_would_misread_is_refused(settings, row, message):
    with pytest.raises(hg.ConfigError, match=message):
        maxtext.ToMaxText(*settings)(row)


@pytest.mark.parametrize("name", ["num_epoch", "enable_emergency_checkpoint", "enable_diloco"])
def test_a_setting_is_refused_by_name_with_a_value_that_is_accepted(name):
    with pytest.raises(hg.ConfigError, match=f"{name}=2 cannot") as refusal:
        maxtext_settings.check(types.SimpleNamespace(**CONFIG, **{name: 2}), None)
    advised = json.loads(re.search(r"Set \w+=(\w+)", str(refusal.value))[1].lower())
    maxtext_settings.check(types.SimpleNamespace(**CONFIG, **{name: advised}), None)


def test_the_command_refuses_arguments_for_other_pipelines_and_a_missing_maxtext(tmp_path):
    launch = "launch", "--hosts", 1, "-m", maxtext.__name__, data.write(tmp_path), "base.yml"
    for argument, message in (("hf_path=x", "hf_path would have no"), ("a=1", "not installed")):
        done = command(*launch, argument)
        assert done.returncode == 1 and message in done.stderr


def test_a_version_whose_seams_have_moved_is_refused_with_those_that_were_run(monkeypatch):
    name = "maxtext.trainers.pre_train.train"
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(main=print))
    with pytest.raises(hg.ConfigError, match="has no get_first_step.*0.2.7.*e591f30"):
        maxtext.run(None, [])


@pytest.fixture
def training(tmp_path):
    def make(*overrides, **settings):
        loader = trainers.open_loader(
            hg.load_config(data.write(tmp_path), overrides=overrides),
            "train",
            sharding=jax.NamedSharding(make_mesh(data=2), jax.P("data")),
            batch_size=4,
            convert=maxtext.ToMaxText(data.VOCABULARY, True, -1),
            is_training=True,
        )
        return maxtext.Training(loader, types.SimpleNamespace(**CONFIG | settings), object)

    return make


def test_a_saved_state_goes_on_only_at_its_own_step(training):
    (first := training()).start(0, None)
    assert next(first)["inputs"].shape == (4, data.LENGTH)
    state = json.loads(json.dumps(first.local_iterator.get_state()))
    (second := training()).local_iterator.set_state(state)
    with pytest.raises(hg.StateError, match="model after 2 steps, but the data after 1"):
        second.start(2, None)
    second.start(1, 5)  # a saved state wins over --start-step
    np.testing.assert_equal(*jax.device_get([next(first), next(second)]))
    with pytest.raises(hg.StateError, match="Set --start-step to 0"):
        training().start(1, None)


def test_what_maxtext_would_take_for_a_good_end_exits_with_an_error(training):
    with pytest.raises(SystemExit, match="does not say at which step"):
        next(training())
    (unsaved := training()).start(0, None)
    with pytest.raises(SystemExit, match="does not put the data's state in its checkpoints"):
        list(unsaved)
    short = "loaders.train.epochs=1", "remainder=pad"
    with pytest.raises(hg.ConfigError, match=r"data ends after \d+ steps.*steps=1000"):
        training(*short, steps=1000).start(0, None)
    (ending := training(*short, enable_checkpointing=False)).start(0, None)
    with pytest.raises(SystemExit, match="data ends after"):
        list(ending)


def test_a_frozen_state_of_version_1_restores():
    """The fixture is never edited. It is the array that AXLearn stores, without its padding."""
    text = (FIXTURES / "trainer_state_v1.json").read_bytes()
    state = trainers.state_in(np.frombuffer(text.ljust(1 << 18), np.uint8))
    stream = trainers.InStep(hg.Loader(np.arange(64), batch_size=8, mesh=make_mesh()))
    stream.start(3, state, None, "")
    assert next(stream).tolist() == list(range(24, 32))
    assert trainers.as_array(stream.state()).shape == (1 << 18,)
