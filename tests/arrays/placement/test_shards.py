import jax
import numpy as np
import pytest
from jax import P

import hostglobal as hg
from tests.helpers import assert_stores, make_mesh, outcome

XY = P("x", "y")


def pieces(shape, sizes):
    whole = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    mesh = make_mesh(x=sizes[0], y=sizes[1])
    array = hg.from_shards([((slice(None),) * 2, whole)], shape=shape, mesh=mesh, partition=XY)
    assert_stores(array, np.pad(whole, [(0, -n % size) for n, size in zip(shape, sizes)]))
    return whole, hg.local_shards(array, shape=shape)


@pytest.mark.parametrize(
    ("shape", "sizes", "devices", "rows", "columns"),
    [
        ((5, 5), (2, 4), 4, [3, 2], [2, 2, 1]),
        ((2, 7), (2, 4), 4, [1, 1], [2, 2, 2, 1]),
        ((142, 142), (3, 4), 6, [48, 48, 46], [36, 36, 36, 34]),
    ],
)
def test_padding_is_trimmed_and_the_pairs_rebuild_on_any_mesh(
    run_hosts, shape, sizes, devices, rows, columns
):
    (whole, first), (_, second) = run_hosts(pieces, hosts=2, devices=devices, args=(shape, sizes))
    assert [data.shape for _, data in first + second] == [(r, c) for r in rows for c in columns]
    for index, data in first + second:
        np.testing.assert_array_equal(data, whole[index])
    rebuilt = hg.from_shards(first + second, shape=shape, mesh=make_mesh(data=3))
    assert_stores(rebuilt, np.pad(whole, [(0, -shape[0] % 3), (0, 0)]))


def test_unique_gives_each_region_once_in_the_whole_job(run_hosts):
    def host():
        mesh = make_mesh(model=2, data=4)
        found = []
        for partition in ("batch", "replicated"):
            x = hg.host_to_global_array(np.arange(4), mesh=mesh, partition=partition)
            own = hg.local_shards(x)
            assert_stores(
                hg.from_shards(own, shape=(4,), mesh=mesh, partition=partition), np.arange(4)
            )
            found.append((len(own), [data.tolist() for _, data in hg.local_shards(x, unique=True)]))
        return found, str(outcome(lambda: hg.from_shards(own[:0], shape=(4,), mesh=mesh)))

    (first, empty), (second, _) = run_hosts(host, hosts=2, devices=4)
    assert first == [(4, [[0], [1], [2], [3]]), (4, [[0, 1, 2, 3]])]
    assert second == [(4, []), (4, [])]
    assert "one dtype" in empty


@pytest.mark.parametrize("x", [np.ones((2, 3)), np.float32(4)])
def test_an_unsharded_array_is_one_pair(x):
    for array in (x, jax.numpy.asarray(x)):
        ((index, data),) = hg.local_shards(array)
        assert index == tuple(slice(0, n) for n in x.shape)
        rebuilt = hg.from_shards(
            [(index, data)] * 2, shape=x.shape, mesh=make_mesh(), partition=P()
        )
        assert_stores(rebuilt, np.asarray(x))


def test_a_gap_or_a_conflict_is_named():
    def build(*pairs):
        pairs = [(np.s_[start : start + len(data)], np.array(data)) for start, data in pairs]
        return hg.from_shards(pairs, shape=(4,), mesh=make_mesh(data=1))

    assert build((0, [1, 2, np.nan]), (2, [np.nan, 4]))[3] == 4
    with pytest.raises(hg.PartitionError, match=r"gap within \[1:3\]"):
        build((0, [1]), (3, [4]))
    with pytest.raises(
        hg.PartitionError, match=r"pairs\[0\] and pairs\[1\] overlap but differ at \[2\]"
    ):
        build((0, [1, 2, 3]), (2, [9, 4]))
    with pytest.raises(hg.PartitionError, match="does not fit an array of shape"):
        build((2, [1, 2, 3]))
    with pytest.raises(hg.DtypeError, match="does not fit int32"):
        build((0, [1, 2, 3, 2**40]))
