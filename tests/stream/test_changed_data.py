"""A wrapped iterator's state goes on only over the data that it was saved from."""

import json
import re

import datasets
import grain
import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import FIXTURES, drain, logged, make_mesh, whole_of

ONE_THREAD = grain.ReadOptions(num_threads=0)


def wrap(batches, **options):
    if isinstance(batches, grain.MapDataset):
        batches = batches.to_iter_dataset(ONE_THREAD)
    return hg.GlobalIterator(batches, **{"mesh": make_mesh(data=1)} | options)


def state_after(batches, steps, **options):
    stream = wrap(batches, **options)
    for _ in range(steps):
        next(stream)
    return json.loads(json.dumps(stream.get_state()))


def restored(batches, state, **options):
    stream = wrap(batches, **options)
    stream.set_state(state)
    return stream


def name_in(error):
    return re.search(r'allow="(changed-data:\w+)"', str(error))[1]


def numbers():
    return grain.MapDataset.range(64)


@pytest.mark.parametrize(
    ("other", "change", "following"),
    [
        (numbers().batch(8), "had 4 rows, and now has 8", [list(range(24, 32))]),
        (numbers().batch(2), "had 4 rows, and now has 2", [[6, 7]]),
        (numbers().batch(32), "past the end", []),
        (numbers()[1::2].batch(4), "now has other examples", [[25, 27, 29, 31]]),
    ],
)
def test_other_data_is_refused_until_that_change_is_allowed(other, change, following):
    state = state_after(numbers().batch(4), 3)
    with pytest.raises(hg.StateError, match=change) as refusal:
        next(restored(other, state))
    allow = name_in(refusal.value)
    assert [batch.tolist() for batch in restored(other, state, allow=allow)][:1] == following
    with pytest.raises(hg.StateError, match="had 4 rows, and now has 6"):
        next(restored(numbers().batch(6), state, allow=allow))


def test_hosts_that_read_other_rows_all_refuse_and_one_name_lets_all_go_on(run_hosts):
    def host():
        me = jax.process_index()
        options = {"mesh": make_mesh(), "timeout": 60}
        in_turns = numbers()[me::2].batch(4)
        in_halves = numbers()[32 * me : 32 * me + 32].batch(4)
        state = state_after(in_turns, 4, **options)
        steps, error = drain(restored(in_halves, state, **options))
        assert not steps
        assert isinstance(error, hg.StateError)
        allowed = restored(in_halves, state, allow=name_in(error), **options)
        same = restored(in_turns, state, **options)
        following = [whole_of(batch).tolist() for batch in allowed]
        return name_in(error), following[0], len(list(same))

    first, second = run_hosts(host)
    assert first == second
    assert first[1:] == ([16, 17, 18, 19, 48, 49, 50, 51], 4)


class Counting:
    """Its state is a count of batches. `make` turns that into a batch."""

    def __init__(self, make):
        self.make = make
        self.count = 0
        self.seeks = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.make(self.count - 1)

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]
        self.seeks += 1


def ids(step):
    return np.arange(4) + 4 * step


def test_the_same_examples_go_on_whatever_else_differs():
    rng = np.random.default_rng(0)
    pairs = {
        "rows that vary": [lambda step: {"id": np.arange(step + 1) + 4 * step}] * 2,
        "a random leaf": [lambda step: {"x": rng.random(4), "id": np.full(4, 4 * step)}] * 2,
        "another transform": [
            lambda step: {"id": ids(step), "x": ids(step) / 2},
            lambda step: {"id": ids(step), "x": ids(step) / 3},
        ],
        "a new leaf": [
            lambda step: {"id": np.full(4, 4 * step)},
            lambda step: {"id": np.full(4, 4 * step), "extra": np.ones(8)},
        ],
        "another name and dtype": [
            lambda step: {"key": ids(step)},
            lambda step: {"id": ids(step).astype(np.int16)},
        ],
    }
    for name, (before, after) in pairs.items():
        with logged() as lines:
            stream = restored(Counting(after), state_after(Counting(before), 3))
            assert (next(stream)["id"][0], lines) == (12, []), name


def test_masks_and_few_classes_do_not_vouch_for_a_batch():
    def batches(offset):
        alike = {"label": np.arange(4) % 2, "mask": np.tri(4, 8)}
        return Counting(lambda step: alike | {"id": ids(step) + offset})

    with pytest.raises(hg.StateError, match="other examples"):
        next(restored(batches(100), state_after(batches(0), 3)))


def test_pad_may_have_other_lengths_after_a_restore():
    def ragged():
        return Counting(lambda step: {"tokens": [[step] * 3, [step]]})

    state = state_after(ragged(), 3, pad=hg.Pad({"tokens": 0}, lengths=8))
    stream = restored(ragged(), state, pad=hg.Pad({"tokens": 0}, lengths=4))
    assert next(stream)["tokens"].tolist() == [[3, 3, 3, 0], [3, 0, 0, 0]]


def test_a_restore_seeks_once_and_ends_at_the_iterators_own_state():
    state = state_after(Counting(ids), 3)
    inner = Counting(ids)
    stream = restored(inner, state)
    assert stream.get_state() == state
    assert (next(stream).tolist(), inner.seeks) == ([12, 13, 14, 15], 1)
    edited = state | {"iterator": {"count": 5}}
    assert next(restored(Counting(ids), edited)).tolist() == [20, 21, 22, 23]


def test_a_frozen_state_of_version_3_restores_and_is_checked():
    state = json.loads((FIXTURES / "iterator_state_v3.json").read_text())
    assert state_after(numbers().batch(4), 3) == state
    assert next(restored(numbers().batch(4), state)).tolist() == [12, 13, 14, 15]
    with pytest.raises(hg.StateError, match="other examples"):
        next(restored(numbers()[1:].batch(4), state))
    with pytest.raises(hg.StateError, match="damaged"):
        restored(numbers().batch(4), state | {"last_batch": None})


def hugging_face(buffer_size=None):
    dataset = datasets.Dataset.from_dict({"x": range(64)}).to_iterable_dataset()
    if buffer_size is not None:
        dataset = dataset.shuffle(seed=0, buffer_size=buffer_size)
    return dataset.batch(4)


def values_in(stream):
    return [value for batch in stream for value in batch["x"].tolist()]


def test_hugging_faces_shuffle_is_refused_in_mid_epoch_under_one_name_for_every_step():
    state = state_after(hugging_face(16), 3)
    as_released = {key: state[key] for key in ("shard_index", "shard_count", "step", "iterator")}
    for each in (state, as_released | {"version": 1}):
        with pytest.raises(hg.StateError, match="buffer of 16 examples") as refusal:
            restored(hugging_face(16), each)
    later = state_after(hugging_face(16), 5)
    rest = values_in(restored(hugging_face(16), later, allow=name_in(refusal.value)))
    assert 0 < len(rest) < 64 - 5 * 4


def test_hugging_face_restores_with_no_shuffle_or_between_epochs():
    state = state_after(hugging_face(), 3)
    assert values_in(restored(hugging_face(), state)) == list(range(12, 64))
    dataset = hugging_face()
    stream = restored(dataset, state)
    dataset.set_epoch(1)
    assert values_in(stream) == list(range(64))

    stream = wrap(hugging_face(16))
    at_start = stream.get_state()
    epoch = values_in(stream)
    assert values_in(restored(hugging_face(16), at_start)) == epoch
    assert values_in(restored(hugging_face(16), stream.get_state())) == []
