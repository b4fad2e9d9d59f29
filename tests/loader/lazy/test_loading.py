"""`Lazy` leaves with a loader's other features, and when they fail."""

import threading

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.lazy.readable import Readable
from tests.data.lazy.arrays import Counted, Unpicklable
from tests.helpers import assert_stores, drain, logged, make_mesh, outcome

P = jax.P
VALUES = np.arange(16 * 4 * 2, dtype=np.float32).reshape(16, 4, 2)
BY_LATITUDE = P(None, "lat")


class Fields:
    fingerprint = "fields"

    def __init__(self, stored):
        self.lazy = hg.Lazy(stored)

    def __len__(self):
        return len(self.lazy)

    def __getitem__(self, index):
        return {"x": self.lazy[index]}


def load(source, **options):
    return hg.Loader(source, **{"batch_size": 8, "mesh": make_mesh()} | options)


def test_a_host_leaf_is_read_whole_and_a_skipped_one_never():
    on_host, skipped = Counted(VALUES), Counted(VALUES)

    def add(example, rng):
        return example | {"h": hg.Lazy(on_host)[3], "s": (hg.Lazy(skipped)[1],)}

    partition = {"x": "full", "h": "host", "s": "skip"}
    batch = next(load(Fields(VALUES), partition=partition, transform=add, prefetch=0))
    assert batch.keys() == {"x", "h"}
    np.testing.assert_array_equal(batch["h"].value, VALUES[[3] * 8], strict=True)
    assert (on_host.values_read, skipped.values_read) == (8, 0)


def test_a_transforms_crop_is_all_that_is_read_and_must_come_from_its_rng():
    stored = Counted(VALUES)

    def crop(example, rng):
        start = rng.integers(4)
        return example["x"][start : start + 1]

    batches = list(load(Fields(stored), transform=crop))
    eager = list(load({"x": VALUES}, transform=crop))
    np.testing.assert_array_equal(batches, eager)
    assert stored.values_read == 16 * 2

    with pytest.raises(hg.ConfigError, match="random-transform"):
        load(Fields(VALUES), transform=lambda example, _: crop(example, np.random.default_rng()))


def test_a_source_that_is_random_is_not_blamed_on_the_transform():
    class Noisy(Fields):
        def __getitem__(self, index):
            return hg.Lazy(np.random.default_rng().random(4))

    assert next(load(Noisy(VALUES), transform=lambda lazy, _: lazy * 2)).shape == (8, 4)


class Damaged(Counted):
    def __getitem__(self, index):
        if 9 in range(16)[index[0]]:
            raise ValueError("a bad chunk")
        return super().__getitem__(index)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_read_after_the_transform_is_never_skipped_but_one_inside_it_is(threads):
    options = {"skip_bad": 4, "with_valid": True, "read_threads": threads}
    steps, error = drain(load(Fields(Damaged(VALUES)), shuffle=False, **options))
    assert len(steps) == 1
    assert str(error) == "a bad chunk"
    assert 'reading batch["x"] of' in error.__notes__[0]

    loader = load(Fields(Damaged(VALUES)), transform=lambda e, _: e["x"] + 0, **options)
    assert [int(valid.sum()) for _, valid in loader] == [8, 7]


def test_two_threads_have_the_reads_of_three_steps_under_way():
    all_are_waiting = threading.Barrier(3)

    class InAStore(Readable):
        shape = (3, 4)
        dtype = np.dtype(np.int32)
        name = "the store"
        waits_for_store = True

        def read(self, selections):
            all_are_waiting.wait(timeout=20)
            return [np.full((1, 4), selection[0][0], np.int32) for selection in selections]

    loader = load(Fields(InAStore()), batch_size=1, mesh=make_mesh(data=1), read_threads=2)
    assert [int(batch["x"][0, 0]) for batch in loader] == [0, 1, 2]


def test_an_excluded_example_is_not_read():
    loader = load(Fields(Damaged(VALUES)), with_valid=True)
    loader.exclude([{"file": None, "record": 9}])
    _, (batch, valid) = loader
    assert np.flatnonzero(~np.asarray(valid)).tolist() == [1]
    np.testing.assert_array_equal(batch["x"][2:], VALUES[10:])


@pytest.mark.parametrize("holder", ["columns", "class", "transform"])
def test_one_that_cannot_be_pickled_is_read_by_the_host(holder):
    lazy = hg.Lazy(Unpicklable(VALUES))
    source, transform = {
        "columns": ({"x": lazy}, None),
        "class": (Fields(lazy), lambda example, _: example),
        "transform": (list(range(16)), lambda index, _: {"x": lazy[index]}),
    }[holder]
    with logged() as warnings, load(source, transform=transform, workers=1) as loader:
        np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in loader]), VALUES)
    assert len(warnings) == 1
    assert "the Unpicklable in a Lazy cannot be pickled" in warnings[0]


def test_a_state_goes_on_and_refuses_other_values():
    first = load({"x": hg.Lazy(VALUES)}, shuffle=True)
    next(first)
    second = load({"x": hg.Lazy(VALUES.copy())}, shuffle=True)
    second.set_state(first.get_state())
    with pytest.raises(hg.StateError):
        load({"x": hg.Lazy(-VALUES)}, shuffle=True).set_state(first.get_state())
    np.testing.assert_array_equal(next(second)["x"], next(first)["x"])


def test_hosts_that_read_halves_agree_on_budgets_blank_rows_and_lost_rows(run_hosts):
    def lose_some(example, rng):
        assert example["n"] != 3
        return example

    def batches(stored, lengths, spec, options):
        source = [
            {"x": stored[row, :length] if length else [], "n": length}
            for row, length in enumerate(lengths)
        ]
        loader = hg.Loader(
            source,
            mesh=make_mesh(data=2, lat=2, order=[0, 2, 1, 3]),
            partition={"x": spec, "n": "skip"},
            pad=hg.Pad({"x": -1}, lengths=(2, 4)),
            remainder="pad",
            with_valid=True,
            **options,
        )
        return [[np.asarray(s.data) for s in batch["x"].addressable_shards] for batch, _ in loader]

    def host():
        lengths = [2, 1, 2, 2, 1, 4, 2, 3, 4, 4, 1, 2, 3, 3, 1, 1]
        for case in (
            (lengths, P("data", "lat"), {"batch_size": hg.Budget(16, by="n", multiple=2)}),
            ([0, 1, 0, 4, 2, 0], P("data", None, "lat"), {"batch_size": 2}),
            ([0, 0, 3, 1], BY_LATITUDE, {"batch_size": 4}),
            (lengths, BY_LATITUDE, {"batch_size": 2, "transform": lose_some, "skip_bad": 2}),
        ):
            np.testing.assert_equal(batches(hg.Lazy(VALUES), *case), batches(VALUES, *case))

    run_hosts(host, hosts=2, devices=2)


def test_faults_of_split_leaves_are_named_as_those_of_whole_ones(run_hosts):
    def host():
        mesh = make_mesh(lat=2)

        def first(source, partition=BY_LATITUDE):
            return outcome(lambda: next(load(source, mesh=mesh, partition=partition)))

        lazy = hg.Lazy(VALUES)
        unlike = first([lazy[0]] * 7 + [lazy[1, :2]])
        indivisible = first([lazy[0, :3]] * 8)
        other_data = first(Fields(VALUES + jax.process_index()), partition=P())
        one_half_bad = first(Fields(OneHalfDamaged(VALUES)))
        assert_stores(first(Fields(VALUES))["x"], VALUES[:8])
        return unlike, indivisible, other_data, one_half_bad

    class OneHalfDamaged(Counted):
        def __getitem__(self, index):
            assert index[1].start == 0, "a bad chunk"
            return super().__getitem__(index)

    results = run_hosts(host)
    for unlike, indivisible, other_data, one_half_bad in results:
        assert "float32[4, 2] at index 0, but float32[2, 2] at index 7" in str(unlike)
        assert "size 3 in dimension 1, which does not divide into 2" in str(indivisible)
        assert isinstance(other_data, hg.HostMismatchError)
        assert "a bad chunk" in str(one_half_bad)
    assert isinstance(results[0][3], hg.HostFailedError)


def test_replicas_of_a_part_are_still_compared(run_hosts):
    def host():
        values = VALUES + (jax.process_index() == 3)
        mesh = make_mesh(lat=2, model=4)
        return outcome(lambda: next(load(Fields(values), mesh=mesh, partition=BY_LATITUDE)))

    for error in run_hosts(host, hosts=4, devices=2):
        assert isinstance(error, hg.HostMismatchError)
