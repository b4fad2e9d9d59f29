"""Partial sums, reductions, scatter and gather, and groups, on real hosts."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import hostglobal as hg
from hostglobal.arrays.placement import wire
from tests.helpers import assert_stores, make_mesh, outcome, whole_of

SLABS = np.arange(36).reshape(2, 6, 3)


def on_root(value, root=0):
    return value if jax.process_index() == root else None


@pytest.mark.parametrize("spec", [P(), P("y")])
def test_coordinate_0_keeps_a_partial_sums_value(run_hosts, spec):
    def host():
        mesh = make_mesh(x=2, y=2, explicit=True)
        partial = hg.to_partial(
            hg.host_to_global_array(np.ones((4, 2)), mesh=mesh, partition=spec), "x"
        )
        both = hg.to_partial(
            hg.host_to_global_array(np.ones(2), mesh=mesh, partition=P()), ("x", "y")
        )
        assert partial.sharding.spec.unreduced == {"x"}
        stored = [
            np.unique(data).tolist() for x in (partial, both) for _, data in hg.local_shards(x)
        ]
        return stored, hg.to_numpy({"a": partial, "b": both}), hg.gather_to_host(partial, host=1)

    first, second = run_hosts(host, hosts=2, devices=2)
    assert (first[0], second[0]) == ([[1], [1], [1], [0]], [[0], [0], [0], [0]])
    for whole in (first[1], second[1]):
        np.testing.assert_equal(whole, {"a": np.ones((4, 2)), "b": np.ones(2)})
    assert first[2] is None
    np.testing.assert_array_equal(second[2], np.ones((4, 2)))


@pytest.mark.parametrize(
    ("explicit", "axis", "message"),
    [(False, "y", "Explicit axes"), (True, "x", "must be replicated over"), (True, "z", "no axis")],
)
def test_a_partial_sum_that_jax_cannot_make_says_why(explicit, axis, message):
    x = hg.host_to_global_array(
        np.ones(2), mesh=make_mesh(x=2, y=2, explicit=explicit), partition=P("x")
    )
    with pytest.raises(hg.PartitionError, match=message):
        hg.to_partial(x, axis)


def test_a_slab_goes_to_each_host_and_comes_back(run_hosts):
    def host():
        with jax.set_mesh(make_mesh()):
            return there_and_back()

    def there_and_back():
        buffer = hg.empty_on_host(SLABS.shape, np.int32)
        if buffer is not None:
            buffer[...] = SLABS
        slabs = hg.scatter_from_host(buffer)
        found = buffer is None, hg.global_to_host_array(slabs), hg.gather_to_host(slabs)
        assert hg.scatter_from_host(None) is None
        return found

    np.testing.assert_equal(
        run_hosts(host, hosts=2), [(False, SLABS[:1], SLABS), (True, SLABS[1:], None)]
    )


@pytest.mark.parametrize("chunk", [1024, wire.CHUNK_BYTES])
@pytest.mark.parametrize("partition", ["full", "batch", "replicated", P(None, "seq")])
def test_every_bit_survives_scatter_and_gather(run_hosts, partition, chunk):
    bits = np.random.default_rng(0).integers(0, 2**32, (12, 62), np.uint32)
    bits[0, :3] = 0x80000000, 0x7FC00123, 0xFF800001  # -0.0, and two NaNs
    tree = {
        "floats": bits.view(np.float32),
        "nested": (bits % 3 == 0, bits.view(jnp.bfloat16), None),
        "odd": bits.astype(np.uint8)[:, ::31],
        "empty": bits[:0],
        "scalar": np.float32(-0.0),
    }

    def host():
        usual = wire.CHUNK_BYTES
        wire.CHUNK_BYTES = chunk
        mesh = make_mesh([3, 0, 1, 2], data=2, seq=2)
        rules = {"*": partition, "scalar": "replicated"}
        arrays = hg.scatter_from_host(on_root(tree, 1), host=1, mesh=mesh, partition=rules)
        for array, whole in zip(jax.tree.leaves(arrays), jax.tree.leaves(tree), strict=True):
            for shard in array.addressable_shards:
                assert np.asarray(shard.data).tobytes() == whole[shard.index].tobytes()
        found = hg.gather_to_host(arrays), hg.to_numpy(arrays)
        wire.CHUNK_BYTES = usual
        return found

    def exactly(tree):
        return jax.tree.map(lambda x: (x.dtype, x.shape, x.tobytes()), tree)

    (gathered, first), (nothing, second) = run_hosts(host, hosts=2, devices=2)
    assert nothing is None
    assert exactly(gathered) == exactly(first) == exactly(second) == exactly(tree)


def test_a_mistake_on_one_host_raises_on_all_and_the_next_call_works(run_hosts):
    def host():
        mesh = make_mesh()
        me = jax.process_index()
        x = hg.host_to_global_array(np.ones(2 + 2 * me), mesh=mesh)
        same = hg.host_to_global_array(np.ones(2), mesh=mesh)
        errors = [
            outcome(lambda: hg.scatter_from_host(on_root({"x": ["a", "b"]}), mesh=mesh)),
            outcome(lambda: hg.scatter_from_host(on_root({"x": [2**40, 1]}), mesh=mesh)),
            outcome(lambda: hg.scatter_from_host(on_root(np.ones(3)), mesh=mesh)),
            outcome(lambda: hg.scatter_from_host(np.ones(2), mesh=mesh)),
            outcome(lambda: hg.scatter_from_host(np.ones(2), host=me, mesh=mesh)),
            outcome(lambda: hg.scatter_from_host(None, host=5, mesh=mesh)),
            outcome(lambda: hg.gather_to_host(x)),
            outcome(lambda: hg.to_numpy(x)),
            outcome(lambda: hg.to_numpy({"ab"[me]: same})),
            outcome(lambda: hg.all_reduce(same.sum(), mesh=mesh)),
            outcome(lambda: hg.all_reduce({"ab"[me]: 1}, mesh=mesh)),
            outcome(lambda: hg.all_reduce(1, ["sum", "max"][me], mesh=mesh)),
            outcome(lambda: hg.all_reduce(2**62, mesh=mesh)),
            outcome(lambda: hg.all_reduce(me, mesh=mesh, partition="replicated")),
        ]
        assert_stores(hg.scatter_from_host(on_root(SLABS), mesh=mesh), SLABS)
        return " ".join(type(error).__name__.removesuffix("Error") for error in errors)

    rest = "HostMismatch Partition HostMismatch HostMismatch HostMismatch Partition"
    rest += " HostMismatch HostMismatch Dtype HostMismatch"
    assert run_hosts(host, hosts=2) == [
        f"Dtype Dtype Partition HostFailed {rest}",
        f"HostFailed HostFailed Partition Partition {rest}",
    ]


def test_all_reduce_counts_replicas_once_and_keeps_64_bits(run_hosts):
    def host():
        mesh = make_mesh(data=2, model=2)
        shard = jax.process_index() // 2
        tree = {"tokens": 2**53 + 1 + shard, "loss": np.array([1 + 2.0**-40, shard]), "ok": True}
        ops = ("sum", "mean", "min", "max")
        by_op = [hg.all_reduce(tree, op, mesh=mesh, partition="batch") for op in ops]
        return jax.tree.map(lambda x: x.tolist(), by_op), hg.all_reduce(
            (np.int8(100), np.float16(60000)), mesh=mesh
        )

    for by_op, every_host in run_hosts(host, hosts=4):
        assert by_op == [
            {"tokens": 2**54 + 3, "loss": [2 + 2.0**-39, 1], "ok": 2},
            {"tokens": 2.0**53 + 2, "loss": [1 + 2.0**-40, 0.5], "ok": 1},
            {"tokens": 2**53 + 1, "loss": [1 + 2.0**-40, 0], "ok": True},
            {"tokens": 2**53 + 2, "loss": [1 + 2.0**-40, 1], "ok": True},
        ]
        assert every_host == (400, 240000)


def test_no_other_host_allocates_the_whole_array(run_hosts):
    def host():
        usual = wire.CHUNK_BYTES
        wire.CHUNK_BYTES = 1 << 20
        whole = on_root(np.ones((4, 1 << 20), np.float32))
        tracemalloc.start()
        hg.gather_to_host(hg.scatter_from_host(whole, mesh=make_mesh()))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        wire.CHUNK_BYTES = usual
        return peak / (16 << 20)

    root, *others = run_hosts(host, hosts=4)
    assert root > 1
    assert max(others) < 0.6  # a quarter is its own share


def test_groups_work_apart_from_each_other(run_hosts):
    def host():
        group = jax.process_index() // 2
        mesh = hg.device_groups([1, 1], unit="host")[group]
        root = 2 * group
        sign = 1 - 2 * group
        loader = hg.Loader(sign * np.arange(8), batch_size=2, mesh=mesh, epochs=None)
        for _ in range(1 + 2 * group):  # one group does more than the other
            slabs = hg.scatter_from_host(on_root(sign * SLABS, root), host=root, mesh=mesh)
            batches = [whole_of(batch).tolist() for batch in itertools.islice(loader, 4)]
            hosts = hg.all_reduce(jax.process_index(), mesh=mesh)
        return hg.to_numpy(slabs), batches[-1], hosts

    expected = [(SLABS, [6, 7], 1)] * 2 + [(-SLABS, [-6, -7], 5)] * 2
    np.testing.assert_equal(run_hosts(host, hosts=4), expected)
