"""How examples become a batch: the same way, whichever host reads which of them."""

import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import drain, make_mesh, whole_of


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=2), "batch_size": 4} | options)


def typed_batches(values, **options):
    def read(step):
        leaf = (step[0] if options else step)["w"]
        return str(leaf.dtype), whole_of(leaf).tolist()

    steps, error = drain(load([{"w": value} for value in values], **options), read)
    return steps, isinstance(error, hg.HostGlobalError) or error


@pytest.mark.parametrize(
    ("values", "dtypes"),
    [
        ([1, 2, 0.5, 1], ["float32"]),
        ([1, 2, 3, 4, 0.5, 1.5, 1, 2, True, False, 2, 3], ["int32", "float32", "int32"]),
        ([[1, 2], [3, 4], [5, 6.5], [7, 8]], ["float32"]),
        ([1, 2, np.float32(0.5), np.float32(1)], ["float32"]),
        ([0.5, 1.5, np.float32(2), np.float32(3)], ["float32"]),
        ([np.int64(1), np.int64(2), np.int32(3), np.int32(4)], ["int32"]),
        ([np.int64(1), np.int64(2), 0.5, 1.5], None),
        ([1, 2, np.uint8(3), np.uint8(4)], None),
        ([1, 2, 2**63, 3], None),
    ],
)
def test_a_leafs_dtype_does_not_depend_on_who_reads_what(run_hosts, values, dtypes):
    rows = [values[i : i + 4] for i in range(0, len(values), 4)]
    expected = (list(zip(dtypes, rows)), None) if dtypes else ([], True)
    assert [typed_batches(values), *run_hosts(typed_batches, args=[values])] == [expected] * 3


def test_a_host_with_only_padding_takes_its_peers_dtype(run_hosts):
    found = run_hosts(lambda: typed_batches([1, 0.5], remainder="pad", with_valid=True))
    assert found == [([("float32", [1, 0.5, 0, 0])], None)] * 2


NULLS = [
    {"x": 0, "note": None, "junk": None, "meta": None, "boxes": []},
    {"x": 1, "note": None, "junk": [1], "meta": None, "boxes": [{"at": 1}]},
    {"x": 2, "note": "c", "junk": {"a": 1}, "meta": {"a": 2}, "boxes": [{"at": 2}, {"at": 3}]},
    {"x": 3, "note": None, "meta": {"a": 3}, "boxes": [{"at": 4}, {"at": 5}]},
]


@pytest.mark.parametrize("transform", [None, lambda example, rng: example])
def test_leaves_that_are_set_aside_may_be_null_or_of_any_shape(run_hosts, transform):
    def host():
        partition = {"x": "full", "junk": "skip", "*": "host"}
        (batch,) = load(NULLS, partition=partition, transform=transform)
        assert (sorted(batch), whole_of(batch["x"]).tolist()) == (
            ["boxes", "meta", "note", "x"],
            [0, 1, 2, 3],
        )
        return list(batch["note"].value), [list(boxes) for boxes in batch["boxes"].value]

    notes, boxes = [[example[key] for example in NULLS] for key in ("note", "boxes")]
    assert host() == (notes, boxes)
    assert run_hosts(host) == [(notes[:2], boxes[:2]), (notes[2:], boxes[2:])]


def test_a_null_column_may_come_from_read_batch_or_from_one_part_of_a_mix():
    class Batched(list):
        def read_batch(self, indices):
            return {"x": indices, "note": [None if i % 2 == 0 else "odd" for i in indices]}

    partition = {"x": "full", "note": "host"}
    assert (
        list(next(load(Batched(range(4)), partition=partition))["note"].value) == [None, "odd"] * 2
    )
    mix = hg.Mix({"a": {"x": [0], "note": None}, "b": {"x": [1], "note": ["b"]}})
    assert list(next(load(mix, partition=partition, epochs=None))["note"].value) == [None, "b"] * 2


def test_a_null_in_a_lifted_leaf_is_named():
    with pytest.raises(hg.SourceError, match=r'batch\["x"\].*None.* at index 2.*"host" or "skip"'):
        next(load([{"x": None if i == 2 else i} for i in range(4)]))


@pytest.mark.parametrize("size", [4, 3])
def test_with_no_leaf_lifted_each_host_still_gets_its_own_rows(run_hosts, size):
    def host():
        loader = load(np.arange(2 * size), batch_size=size, partition="host")
        shard = hg.host_shard(partition="host", mesh=make_mesh(data=2))
        return [batch.value.tolist() for batch in loader], (shard.index, shard.count)

    rows = [[[0, 1], [4, 5]], [[2, 3], [6, 7]]] if size == 4 else [[[0, 1], [3, 4]], [[2], [5]]]
    assert run_hosts(host) == [(rows[0], (0, 2)), (rows[1], (1, 2))]


@pytest.mark.parametrize(
    ("rare", "message"),
    [
        ({"x": np.ones((9, 3), np.int32)}, r'int32\[3\] at index 0 of part "rare"'),
        ({"x": np.ones((9, 2), np.int64)}, r'int64\[2\] at index 0 of part "rare"'),
        ([{"y": np.ones(2, np.int32)}], 'differ in structure.*part "rare"'),
    ],
)
def test_a_rare_part_that_is_unlike_the_others_fails_at_the_first_step(rare, message):
    mix = hg.Mix(
        {"common": {"x": np.ones((9, 2), np.int32)}, "rare": rare},
        weights={"common": 999, "rare": 1},
    )
    with pytest.raises(hg.SourceError, match=message):
        next(load(mix, epochs=None))
    assert next(load(mix, epochs=None, transform=lambda example, rng: 1)).tolist() == [1] * 4
