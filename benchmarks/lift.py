"""One batch to global arrays, beside the routes in common use. It needs only jax and numpy."""

import functools

import jax
import numpy as np
from jax.experimental.multihost_utils import host_local_array_to_global_array

import hostglobal as hg
from benchmarks.timing import all_devices, compare, in_turns, per_call
from hostglobal.base._jax import make_put

# The peers' names.
JAX = "make_array_from_process_local_data"
HOST_LOCAL = "host_local_array_to_global_array"
SPLIT = "split and device_put"
FLOOR = "the floor: one copy and one put a leaf"


def random_array(shape, dtype, offset):
    """`offset` bytes past a 64-byte boundary. On CPU, JAX copies nothing when it is 0."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    array = memory[start : start + size].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(jax.process_index()).integers(0, 200, shape, np.uint8)
    return array


def routes(batch, mesh):
    """Each contender's function that lifts this batch."""
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    devices = mesh.local_devices

    def split(x):
        parts = jax.device_put(np.split(x, len(devices)), devices)
        shape = (len(x) * jax.process_count(), *x.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    def bare(x):
        shape = (len(x) * jax.process_count(), *x.shape[1:])
        warm = random_array(x.shape, x.dtype, offset=0)
        put = make_put(sharding, shape, x.dtype)
        blocks = np.split(warm, len(devices))

        def copy_and_put():
            np.copyto(warm, x)
            return put(blocks)

        return copy_and_put

    floors = {key: bare(x) for key, x in batch.items()}
    local = functools.partial(jax.make_array_from_process_local_data, sharding)
    return {
        "hostglobal": lambda: hg.host_to_global_array(batch, mesh=mesh),
        JAX: lambda: jax.tree.map(local, batch),
        HOST_LOCAL: lambda: host_local_array_to_global_array(batch, mesh, jax.P("data")),
        SPLIT: lambda: jax.tree.map(split, batch),
        FLOOR: lambda: {key: floor() for key, floor in floors.items()},
    }


def check_equal(contenders):
    """Checks that all give the arrays that JAX's own route does, shard by shard."""
    expected_leaves = jax.tree.leaves(contenders[JAX]())
    for contender in contenders.values():
        for leaf, expected in zip(jax.tree.leaves(contender()), expected_leaves, strict=True):
            assert (leaf.shape, leaf.dtype) == (expected.shape, expected.dtype)
            pairs = zip(leaf.addressable_shards, expected.addressable_shards, strict=True)
            for shard, expected_shard in pairs:
                assert (shard.device, shard.index) == (expected_shard.device, expected_shard.index)
                assert np.array_equal(shard.data, expected_shard.data)


def small_leaves(rounds):
    targets = {JAX: 2.5, HOST_LOCAL: 1.7, SPLIT: 7, FLOOR: 0.9}
    results = []
    for leaves, shape, dtype in [(6, (32, 2048), "int32"), (100, (256, 16), "float32")]:
        for offset, layout in [(16, "as numpy allocates"), (0, "aligned")]:
            batch = {f"leaf {i}": random_array(shape, dtype, offset) for i in range(leaves)}
            contenders = routes(batch, all_devices())
            check_equal(contenders)
            samplers = {name: per_call(lift, 200 // leaves) for name, lift in contenders.items()}
            work = f"lift {leaves} × {dtype}{list(shape)}, {layout}"
            results += compare(work, in_turns(samplers, rounds), targets)
    return results


def images(rounds):
    mesh = all_devices()
    shape = (256, 224, 224, 3)
    array = random_array(shape, np.uint8, offset=16)
    aligned = random_array(shape, np.uint8, offset=0)
    warm = random_array(shape, np.uint8, offset=0)
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    contenders = {
        "hostglobal": lambda: hg.host_to_global_array(array, mesh=mesh),
        "in place": lambda: hg.host_to_global_array(aligned, mesh=mesh, copy=False),
        JAX: lambda: jax.make_array_from_process_local_data(sharding, array.copy()),
    }
    check_equal(contenders)
    if jax.default_backend() == "cpu":
        first = contenders["in place"]().addressable_data(0)
        assert first.unsafe_buffer_pointer() == aligned.ctypes.data, "copy=False made a copy"

    copy_first = f"a copy, then {JAX}"
    memcpy = "one memcpy into a warm buffer"
    contenders[copy_first] = contenders.pop(JAX)
    contenders[memcpy] = lambda: np.copyto(warm, array)
    samples = in_turns({name: per_call(lift, 3) for name, lift in contenders.items()}, rounds)
    work = f"lift uint8{list(shape)}"
    return [
        *compare(work, samples, {copy_first: 1, memcpy: None}),
        *compare(f"{work}, aligned, copy=False", samples, {memcpy: None}, ours="in place"),
    ]


def run(rounds, _):
    return small_leaves(2 * rounds) + images(rounds)
