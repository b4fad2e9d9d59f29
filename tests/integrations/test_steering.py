"""Changes to a loader that is inside a trainer, and the array in which AXLearn stores them."""

import json
import sys
import types

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.integrations import maxtext, state_arrays, trainers
from hostglobal.loader.steering import contents
from tests.helpers import FIXTURES, make_mesh
from tests.trainers import data


def mixed_loader():
    mix = hg.Mix({"low": np.arange(16), "high": np.arange(100, 116)})
    return hg.Loader(mix, batch_size=4, mesh=make_mesh(data=2), epochs=None, with_valid=True)


def test_a_frozen_array_of_version_2_restores():
    """The fixture is never edited. It is the array that AXLearn stores, without its padding.

    Its run set the weights to "high" alone, took a step, skipped one, and excluded 109 and 111.
    """
    content = (FIXTURES / "trainer_array_v2").read_bytes()
    state = state_arrays.state_in(np.frombuffer(content.ljust(1 << 18), np.uint8))
    stream = trainers.InStep(mixed_loader())
    stream.start(1, state, None, "")
    batch, valid = jax.device_get(next(stream))
    assert batch[valid].tolist() == [108, 110]
    assert stream.loader.seen()["high"]["examples"] == 6


def state_at_the_limits(files, records_a_file):
    """One with 1,000 changes to the weights of 8 parts, and 100,000 records excluded at random."""
    with mixed_loader() as loader:
        loader.skip(1)
        state = trainers.InStep(loader).state()
    rng = np.random.default_rng(0)
    steered = state["loader"]["fingerprint"]["steered"]
    steered["weights"] = [[4096 * n, *rng.integers(1000, size=8).tolist()] for n in range(1000)]

    def file(number):
        records = rng.choice(records_a_file, 100_000 // files, replace=False)
        return [0, number, rng.bytes(4).hex(), sorted(records.tolist())]

    steered["exclusions"] = [{"at": 4, "files": [file(number) for number in range(files)]}]
    steered["contents"] = [rng.bytes(6).hex() for _ in contents.in_groups(range(files))]
    return state


def test_a_state_at_the_limits_fits_for_a_billion_records():
    state = state_at_the_limits(files=1000, records_a_file=1_000_000)
    array = state_arrays.as_array(state)
    assert array.shape == (1 << 18,) and state_arrays.state_in(array) == state


def test_a_state_that_does_not_fit_is_refused_and_fits_with_more_room():
    state = state_at_the_limits(files=1, records_a_file=1 << 50)
    with pytest.raises(hg.StateError, match="room for 262,144.*state_bytes"):
        state_arrays.as_array(state)
    assert state_arrays.state_in(state_arrays.as_array(state, 1 << 20)) == state


def test_a_damaged_array_or_a_later_format_is_refused():
    content = (FIXTURES / "trainer_array_v2").read_bytes()
    with pytest.raises(hg.StateError, match="is damaged"):
        state_arrays.state_in(np.frombuffer(content[:-9].ljust(1000), np.uint8))
    with pytest.raises(hg.StateError, match="Upgrade hostglobal"):
        state_arrays.state_in(np.frombuffer(content.replace(b"state 2", b"state 3"), np.uint8))


def test_a_trainer_that_rolls_back_keeps_what_before_step_has_excluded():
    def before_step(loader, step):
        if step == 1:
            loader.exclude({"part": "low", "file": None, "record": 1})

    stream = trainers.InStep(mixed_loader(), before_step)
    checkpoint = stream.state()
    for _ in range(2):
        next(stream)
    stream.start(0, checkpoint, None, "")
    batch, valid = jax.device_get(next(stream))
    assert batch[valid].tolist() == [100, 0, 101]
    next(stream)
    assert stream.loader.seen()["low"]["examples"] == 3


@pytest.mark.parametrize(
    "stored",
    [
        lambda state: json.loads(json.dumps(state)),
        lambda state: state_arrays.state_in(state_arrays.as_array(state)),
    ],
    ids=["as MaxText does", "as AXLearn does"],
)
def test_a_resumed_trainer_makes_each_change_once(tmp_path, stored):
    path = data.write_mix(tmp_path)
    expected, _ = data.steered_run(path, 6)
    config = types.SimpleNamespace(
        max_target_length=data.LENGTH, steps=6, enable_checkpointing=False
    )

    state = None
    for step in range(6):
        with hg.load_config(path).loader("train", mesh=make_mesh(), with_valid=True) as loader:
            training = maxtext.Training(loader, config, object, data.steer)
            training.local_iterator.set_state(state)
            training.start(step, None)
            np.testing.assert_equal(jax.device_get(next(training)), expected[step])
            state = stored(training.local_iterator.get_state())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tests.trainers.data:stear", "cannot be imported"),
        ("tests.trainers.data:LENGTH", "is not a function"),
        ("tests.trainers.data:steer", "MaxText is not installed"),
    ],
)
def test_before_step_must_name_a_function(tmp_path, monkeypatch, name, message):
    words = ["--before-step", name, str(data.write(tmp_path)), "base.yml"]
    monkeypatch.setattr(sys, "argv", ["maxtext", *words])
    with pytest.raises(SystemExit, match=message):
        maxtext.main()
