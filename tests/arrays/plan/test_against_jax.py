"""Plans on made-up hosts, held against the index maps that JAX gives for the same mesh."""

import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostglobal as hg
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.host_shard import HostShard
from hostglobal.arrays.plan.leaves import common_regions, plan_leaves
from hostglobal.arrays.plan.rows import check_same_rows
from hostglobal.arrays.plan.rules import parse_rule
from tests.helpers import make_mesh

SHAPES = [(8,), (2, 4), (4, 2), (2, 2, 2), (3, 2), (2, 1, 3), (5,), (1,)]


@st.composite
def specs(draw, names):
    dims = draw(st.lists(st.integers(0, 3), min_size=len(names), max_size=len(names)))
    order = draw(st.permutations(names))
    return jax.P(*(tuple(n for n, d in zip(order, dims) if d == dim) for dim in range(3)))


@st.composite
def layouts(draw):
    """A mesh with any host on any device, so shares may be unequal and host numbers sparse."""
    shape = draw(st.sampled_from(SHAPES))
    size = math.prod(shape)
    names = list("abc"[: len(shape)])
    in_order = st.sampled_from([1, 2, 4]).map(lambda each: [i // each for i in range(size)])
    anywhere = st.lists(st.sampled_from([0, 1, 2, 5]), min_size=size, max_size=size)
    owners = np.reshape(draw(in_order | anywhere), shape)
    mesh = make_mesh(**dict(zip(names, shape)))
    return mesh, HostGrid(names, owners), draw(specs(names)), draw(specs(names))


def jax_indices(mesh, grid, spec, shape):
    """For each host, JAX's index for each of its devices."""
    index_of = jax.NamedSharding(mesh, spec).devices_indices_map(shape)
    return {
        host: [index_of[d] for d, owner in zip(mesh.devices.flat, grid.owners) if owner == host]
        for host in grid.hosts
    }


def held(indices, dim, size):
    return sorted({i for index in indices for i in range(size)[index[dim]]})


def whole_array(mesh):
    shape = (2 * mesh.size, mesh.size, mesh.size)
    return np.arange(math.prod(shape)).reshape(shape)


@settings(max_examples=200)
@given(layouts(), st.sampled_from(["examples", "blocks"]))
def test_each_device_gets_the_block_that_jax_assigns_it(layout, holds):
    mesh, grid, spec, _ = layout
    whole = whole_array(mesh)
    by_host = jax_indices(mesh, grid, spec, whole.shape)
    packed = 1 if holds == "examples" else 3
    local = {
        host: whole[np.ix_(*(held(indices, d, whole.shape[d]) for d in range(packed)))]
        for host, indices in by_host.items()
    }
    packs = holds == "examples" or all(
        local[host].size == len({v for index in indices for v in whole[index].flat})
        for host, indices in by_host.items()
    )
    common = {}
    for host, indices in by_host.items():
        leaves = [("x", spec, local[host].shape)]
        if not packs:
            with pytest.raises(hg.PartitionError, match="Cartesian"):
                plan_leaves(leaves, grid, host, holds)
            continue
        (plan,) = plan_leaves(leaves, grid, host, holds)
        assert plan.global_shape == whole.shape
        for block, index in zip(plan.device_blocks, indices, strict=True):
            np.testing.assert_array_equal(local[host][plan.blocks[block]], whole[index])
        found = set()
        for number, regions in common_regions(plan, grid, host).items():
            values = [v for region in regions for v in local[host][region].flat]
            assert common.setdefault(number, values) == values
            found.update(values)
        others = {v for other in local if other != host for v in local[other].flat}
        assert found == others & set(local[host].flat)


@settings(max_examples=200)
@given(layouts())
def test_host_shards_are_the_rows_that_jax_assigns(layout):
    mesh, grid, spec, _ = layout
    shape = whole_array(mesh).shape
    rows = {h: held(i, 0, shape[0]) for h, i in jax_indices(mesh, grid, spec, shape).items()}
    parts = sorted({tuple(each) for each in rows.values()})
    regular = len(set(map(len, parts))) == 1 and sum(map(len, parts)) == shape[0]
    for host in grid.hosts:
        shard = HostShard(spec, grid, host)
        assert shard.rows(shape[0]).tolist() == rows[host]
        assert shard.batch_size(shape[0]) == len(rows[host])
        if regular:
            assert (shard.index, shard.count) == (parts.index(tuple(rows[host])), len(parts))
        else:
            with pytest.raises(hg.PartitionError, match=r"\.rows"):
                _ = shard.index


@settings(max_examples=100)
@given(layouts())
def test_a_hosts_slices_pick_the_blocks_that_jax_assigns_it(layout):
    mesh, grid, spec, _ = layout
    whole = whole_array(mesh)
    by_host = jax_indices(mesh, grid, spec, whole.shape)
    packed = {
        host: whole[np.ix_(*(held(indices, dim, whole.shape[dim]) for dim in range(3)))]
        for host, indices in by_host.items()
    }
    packs = all(
        set(packed[host].flat) == {value for index in indices for value in whole[index].flat}
        for host, indices in by_host.items()
    )
    for host in grid.hosts:
        shard = HostShard(spec, grid, host)
        if packs:
            np.testing.assert_array_equal(whole[shard.slices(whole.shape)], packed[host])
        else:
            with pytest.raises(hg.PartitionError, match="Cartesian"):
                shard.slices(whole.shape)


def test_slices_follow_a_tree_of_partitions():
    grid = HostGrid(["data", "lat"], [[0, 1], [2, 3]])
    partition = {"field": jax.P("data", None, "lat"), "step": jax.P("data"), "id": "host"}
    shapes = {"field": (4, 3, 10), "step": jax.ShapeDtypeStruct((4,), np.int32)}
    shard = HostShard(parse_rule(partition), grid, 1)
    assert shard.slices(shapes) == {"field": np.s_[0:2, 0:3, 5:10], "step": np.s_[0:2,]}
    with pytest.raises(hg.PartitionError, match="size 9 in dimension 2"):
        shard.slices(shapes | {"field": (4, 3, 9)})
    with pytest.raises(hg.PartitionError, match="Give it one partition|single"):
        shard.slices((4, 3, 10))


@settings(max_examples=200)
@given(layouts())
def test_leaves_are_refused_exactly_when_some_host_would_hold_different_rows(layout):
    mesh, grid, *pair = layout
    shape = whole_array(mesh).shape
    rows = [
        [held(indices, 0, shape[0]) for indices in jax_indices(mesh, grid, spec, shape).values()]
        for spec in pair
    ]
    axes = [(s[0],) if isinstance(s[0], str) else s[0] or () for s in pair]
    leaves = {"x": grid.shares(axes[0]), "y": grid.shares(axes[1])}
    if all(axes) and rows[0] != rows[1]:
        with pytest.raises(hg.PartitionError, match="different rows"):
            check_same_rows(leaves)
    else:
        check_same_rows(leaves)


def test_a_plan_for_4096_hosts_needs_no_devices():
    owners = np.repeat(np.arange(4096), 8).reshape(4, 256, 32)
    grid = HostGrid(["pipe", "data", "model"], owners)
    for host in itertools.chain(range(6), [1024, 4095]):
        shard = HostShard(hg.BatchAxes(), grid, host)
        assert (shard.index, shard.count) == (host % 1024 // 4, 256)
    (plan,) = plan_leaves([("x", hg.BatchAxes(), (2, 7))], grid, 4095, "examples")
    assert plan.global_shape == (512, 7)
