"""Who holds what, on real hosts."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import hostglobal as hg
from hostglobal.base import _jax
from tests.helpers import assert_stores, make_mesh, outcome, whole_of

WHOLE = np.arange(32).reshape(4, 8)


def lift_own_rows(whole, mesh, partition="batch"):
    shard = hg.host_shard(partition=partition, mesh=mesh)
    local = whole[shard.rows(len(whole))]
    assert_stores(hg.host_to_global_array(local, partition=partition, mesh=mesh), whole)
    return local.shape, outcome(lambda: (shard.index, shard.count))


def test_replicas_share_a_shard_index(run_hosts):
    found = run_hosts(lambda: lift_own_rows(WHOLE, make_mesh(data=2, model=2)), hosts=4)
    assert found == [((2, 8), (index, 2)) for index in (0, 0, 1, 1)]


def test_shard_indices_follow_the_rows_not_the_hosts(run_hosts):
    found = run_hosts(lambda: lift_own_rows(WHOLE, make_mesh(pipe=2, data=2)), hosts=4)
    assert [shard for _, shard in found] == [(0, 2), (1, 2), (0, 2), (1, 2)]


def test_a_host_outside_the_mesh_is_told_so(run_hosts):
    found = run_hosts(
        lambda: outcome(lambda: lift_own_rows(WHOLE, make_mesh([3, 1], data=2))), hosts=4
    )
    assert (found[1], found[3]) == (((2, 8), (1, 2)), ((2, 8), (0, 2)))
    assert isinstance(found[2], hg.PartitionError)
    assert "host 2 has no device in this mesh, which belongs to hosts 1, 3" in str(found[2])


def test_a_host_may_hold_several_row_shards(run_hosts):
    found = run_hosts(lambda: lift_own_rows(np.arange(16), make_mesh(data=8)), hosts=2, devices=4)
    assert found == [((8,), (0, 2)), ((8,), (1, 2))]


def test_rows_that_do_not_divide_get_the_nearest_sizes(run_hosts):
    def host():
        return outcome(lambda: hg.host_to_global_array({"x": np.zeros(3)}, mesh=make_mesh(data=8)))

    for number, error in enumerate(run_hosts(host, hosts=2, devices=4)):
        assert f'on host {number}, batch["x"] has 3 rows' in str(error)
        assert "into the 4 shards" in str(error)
        assert "are 4 or 8" in str(error)


def test_any_mesh_and_spec_lift_and_lower_on_either_route(run_hosts):
    def host():
        rng = random.Random(0)
        whole = np.arange(16 * 8).reshape(16, 8)
        lowered = 0
        works = _jax._private_put_works
        for trial in range(120):
            _jax._private_put_works = works if trial % 2 else lambda: False
            mesh = make_mesh(rng.sample(range(8), 8), explicit=trial % 3 == 0, a=2, b=2, c=2)
            dims = [rng.randrange(3) for _ in "abc"]
            spec = P(*(tuple(n for n, d in zip("cab", dims) if d == dim) for dim in range(2)))
            rows = hg.host_shard(partition=spec, mesh=mesh).rows(16)
            lifted = hg.host_to_global_array(
                whole[rows], partition=spec, mesh=mesh, holds="examples"
            )
            assert_stores(lifted, whole)
            blocks = outcome(lambda: hg.global_to_host_array(lifted))  # noqa: B023
            if not isinstance(blocks, hg.PartitionError):
                assert_stores(hg.host_to_global_array(blocks, partition=spec, mesh=mesh), whole)
                lowered += 1
        _jax._private_put_works = works
        return lowered

    first, second = run_hosts(host, hosts=2, devices=4)
    assert 30 < first == second < 120


def test_whole_sequences_keep_their_length_when_seq_spans_hosts(run_hosts):
    def host():
        mesh = make_mesh(seq=2, data=2)
        spec = P("data", "seq")
        as_blocks = hg.host_to_global_array(WHOLE, partition=spec, mesh=mesh).shape
        asks = outcome(lambda: next(hg.GlobalIterator([WHOLE], partition=spec, mesh=mesh)))
        told = next(hg.GlobalIterator([WHOLE], partition=spec, mesh=mesh, holds="examples"))
        return lift_own_rows(WHOLE, mesh), as_blocks, asks, hg.global_to_host_array(told)

    for number, (own, as_blocks, asks, piece) in enumerate(run_hosts(host, hosts=2, devices=2)):
        assert (own, as_blocks) == (((4, 8), (0, 1)), (4, 16))
        assert isinstance(asks, hg.PartitionError)
        assert 'holds="examples"' in str(asks)
        np.testing.assert_array_equal(piece, WHOLE[:, 4 * number : 4 * number + 4])


def test_on_a_diagonal_mesh_hosts_hold_every_row_and_blocks_are_refused(run_hosts):
    def host():
        mesh = make_mesh([0, 2, 3, 1], data=2, seq=2)
        lifted = hg.host_to_global_array(WHOLE, partition="batch", mesh=mesh)
        up = outcome(lambda: hg.host_to_global_array(WHOLE, partition=P("data", "seq"), mesh=mesh))
        return lift_own_rows(WHOLE, mesh), up, outcome(lambda: hg.global_to_host_array(lifted))

    for own, *errors in run_hosts(host, hosts=2, devices=2):
        assert own == ((4, 8), (0, 1))
        assert all("not a Cartesian product" in str(error) for error in errors)


def test_leaves_with_different_rows_are_refused_on_every_host(run_hosts):
    def host():
        batch = {"x": WHOLE, "y": WHOLE}
        partition = {"x": "full", "y": "batch"}
        mesh = make_mesh(model=2, data=2)
        return outcome(lambda: hg.host_to_global_array(batch, partition=partition, mesh=mesh))

    for error in run_hosts(host, hosts=2, devices=2):
        assert isinstance(error, hg.PartitionError)
        assert 'batch["x"] and batch["y"] hold different rows' in str(error)


def test_shares_that_overlap_in_part_have_rows_but_no_index_and_the_loader_works(run_hosts):
    def host():
        mesh = make_mesh(data=3, model=2)
        options = {"partition": "batch", "batch_size": 6}
        loader = hg.Loader(np.arange(12), mesh=mesh, check="all", **options)
        rows = hg.host_shard(partition="batch", mesh=mesh).rows(6)
        unequal = hg.GlobalIterator([rows + jax.process_index()], mesh=mesh, **options)
        batches = [whole_of(batch).tolist() for batch in loader]
        return (
            rows.tolist(),
            lift_own_rows(np.arange(6), mesh)[1],
            batches,
            outcome(unequal.__next__),
        )

    found = run_hosts(host, hosts=2, devices=3)
    assert [rows for rows, *_ in found] == [[0, 1, 2, 3], [2, 3, 4, 5]]
    for _, index, batches, unequal in found:
        assert isinstance(index, hg.PartitionError)
        assert batches == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
        assert isinstance(unequal, hg.HostMismatchError)


@pytest.mark.parametrize(("hosts", "devices"), [(1, 4), (2, 2), (4, 1)])
def test_the_same_global_batches_give_the_same_losses_on_any_topology(run_hosts, hosts, devices):
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(6, 16, 5))
    ys = rng.normal(size=(6, 16))
    expected = []
    weights = np.zeros(5)
    for x, y in zip(xs, ys):
        expected.append(np.mean((x @ weights - y) ** 2))
        weights = weights - 0.1 * 2 * x.T @ (x @ weights - y) / 16

    def host():
        mesh = make_mesh(data=2, fsdp=2)
        rows = hg.host_shard(partition="batch", mesh=mesh).rows(16)
        step = jax.jit(jax.value_and_grad(lambda w, x, y: jnp.mean((x @ w - y) ** 2)))
        weights = np.zeros(5, np.float32)
        losses = []
        for x, y in hg.GlobalIterator(zip(xs[:, rows], ys[:, rows]), mesh=mesh, partition="batch"):
            loss, grad = step(weights, x, y)
            weights = weights - 0.1 * np.asarray(grad)
            losses.append(float(loss))
        return losses

    for losses in run_hosts(host, hosts=hosts, devices=devices):
        np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_lowering_refuses_a_partition_that_the_array_lacks(run_hosts):
    def host():
        mesh = make_mesh(model=2, data=2)  # so model is across hosts, and data is within each

        def lower(spec, partition):
            scores = jax.device_put(WHOLE, jax.NamedSharding(mesh, spec))
            outputs = {"scores": scores, "loss": 1.0}
            return outcome(lambda: hg.global_to_host_array(outputs, partition=partition)["scores"])

        fine = [
            lower(P("model"), P("model")),
            lower(P("model", "data"), P("model")),
            lower(P(), None),
        ]
        refused = [
            lower(P(), P("model")),
            lower(P("data", "model"), "batch"),
            lower(P("model"), P("modle")),
            lower(P("model"), 7),
        ]
        return fine, refused

    for index, (fine, refused) in enumerate(run_hosts(host, hosts=2, devices=2)):
        own_rows = WHOLE[2 * index : 2 * index + 2]
        np.testing.assert_equal(fine, [own_rows, own_rows, WHOLE])
        assert [type(error) for error in refused] == [hg.PartitionError] * 4
        assert 'dimension 0 of batch["scores"]' in str(refused[0])
        assert "out_shardings" in str(refused[0])
        assert "dimension 1" in str(refused[1])


def test_collectives_that_cannot_be_kept_on_loopback_are_refused(monkeypatch):
    monkeypatch.delattr(_jax._private("jax._src.lib", "_jax"), "make_gloo_tcp_collectives")
    with pytest.raises(hg.ConfigError, match="cannot be kept on loopback"):
        _jax.keep_cpu_collectives_on_loopback()
