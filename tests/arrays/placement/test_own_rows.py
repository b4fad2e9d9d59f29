import itertools

import jax
import numpy as np
import pytest
from jax import P

import hostglobal as hg
from tests.helpers import make_mesh, outcome

SOURCE = {"id": np.arange(29), "name": [f"#{i}" for i in range(29)]}
SPECS = [P(), P("data"), P("model"), P(None, "data"), P("model", "data"), P(("model", "data"))]


def load(mesh):
    options = {"remainder": "pad", "with_valid": True, "partition": {"id": "batch", "name": "host"}}
    return hg.Loader(SOURCE, batch_size=24, mesh=mesh, shuffle=True, **options)


def placed(whole, mesh, spec):
    return jax.make_array_from_callback(
        whole.shape, jax.NamedSharding(mesh, spec), whole.__getitem__
    )


@pytest.mark.parametrize(
    ("devices", "sizes", "order", "counts"),
    [
        (2, {"data": 2, "model": 2}, None, [17, 12]),
        (2, {"model": 2, "data": 2}, None, [29, 0]),  # replicas
        (2, {"data": 2, "model": 2, "explicit": True}, [2, 3, 0, 1], [12, 17]),
        (2, {"data": 3, "model": 1}, [2, 0, 1], [16, 13]),  # uneven hosts
        (3, {"data": 3, "model": 2}, None, [21, 8]),  # shares that overlap in part
    ],
)
def test_each_valid_row_is_on_one_host_beside_its_id(run_hosts, devices, sizes, order, counts):
    def host():
        mesh = make_mesh(order, **sizes)
        rows = []
        other = jax.sharding.Mesh(mesh.devices.ravel()[::-1], ("all",))
        for batch, valid in load(mesh):
            whole = hg.to_numpy(batch["id"])[:, None] * 10 + np.arange(6, dtype=np.int32)
            results = [whole, placed(whole, other, P("all"))]
            results += [placed(whole, mesh, spec) for spec in SPECS]
            own, found = hg.own_rows((batch, results), valid)
            for each in found:
                np.testing.assert_array_equal(each, own["id"][:, None] * 10 + np.arange(6))
            assert list(own["name"]) == [f"#{i}" for i in own["id"]]
            rows += own["id"].tolist()
        return rows

    found = run_hosts(host, hosts=2, devices=devices)
    assert sorted(itertools.chain(*found)) == list(range(29))
    assert list(map(len, found)) == counts


def lose(rows):
    def transform(i, rng):
        assert i not in rows
        return {"a": i, "id": i, "name": f"#{i}"}

    return transform


def mixed_batch(count, lost, first="full", second="batch"):
    """On 2 hosts of 3, "full" gives them rows 0-2 and 3-5, and "batch" rows 0-3 and 2-5."""
    options = {"remainder": "pad", "with_valid": True, "skip_bad": 6, "transform": lose(lost)}
    partition = {"a": first, "id": second, "name": "host"}
    mesh = make_mesh(data=3, seq=2)
    return next(hg.Loader(range(count), batch_size=6, mesh=mesh, partition=partition, **options))


def test_host_leaves_are_paired_by_row_when_leaves_hold_different_rows(run_hosts):
    batches = [(6, (0, 5)), (6, ()), (6, (2,)), (6, (0, 1, 2, 3)), (5, (0,)), (3, ())]
    splits = [("full", "batch"), ("batch", "full"), ("full", P("seq")), ("replicated", "full")]
    cases = list(itertools.product(batches, splits))

    def host():
        found = []
        for rows, split in cases:
            batch, valid = mixed_batch(*rows, *split)
            odd = jax.jit(lambda v: v & (np.arange(6) % 2 == 1), out_shardings=valid.sharding)
            owns = [hg.own_rows(batch, mask) for mask in (valid, odd(valid))]
            found.append([list(zip(own["id"].tolist(), own["name"], strict=True)) for own in owns])
        return found

    for ((count, lost), _), *hosts in zip(cases, *run_hosts(host, hosts=2, devices=3)):
        pairs = [(i, f"#{i}") for i in range(count) if i not in lost]
        assert sorted(hosts[0][0] + hosts[1][0]) == pairs
        assert sorted(hosts[0][1] + hosts[1][1]) == [pair for pair in pairs if pair[0] % 2]


def test_a_host_leaf_is_refused_if_its_rows_are_elsewhere_or_unknown(run_hosts):
    def host():
        def made_anew(lost):
            batch, valid = mixed_batch(6, lost)
            return hg.own_rows(hg.OnHost(list(batch["name"].value)), valid)

        options = {"partition": {"id": P("data"), "name": "host"}, "with_valid": True}
        mesh = make_mesh(data=2, seq=3)
        ids = np.arange(6) + 6 * jax.process_index()
        batch, _ = next(hg.GlobalIterator([{"id": ids, "name": ids}], mesh=mesh, **options))
        moved = placed(np.ones(12, bool), mesh, P(("seq", "data")))
        padded = hg.own_rows(hg.OnHost(ids), placed(np.arange(12) % 6 == 1, mesh, P("data")))
        return (
            (made_anew(()), padded.tolist()),
            outcome(lambda: made_anew((0, 5))),
            outcome(lambda: hg.own_rows(batch, moved)),
        )

    known, unknown, elsewhere = zip(*run_hosts(host, hosts=2, devices=3))
    assert known == ((["#0", "#1", "#2"], [1]), (["#3", "#4", "#5"], [7]))
    assert "on host 0, tree has 3 values, which could be rows 0-2 or rows 1-3" in str(unknown[0])
    assert 'on host 1, tree["name"] has rows 6-11' in str(elsewhere[1])
    assert {type(error) for error in unknown + elsewhere} == {hg.PartitionError}


def test_a_dry_host_has_no_rows_and_a_partial_sum_is_summed(run_hosts):
    def host():
        mesh = make_mesh(explicit=True, data=2, model=2)
        batches = [] if jax.process_index() else [{"x": np.float32([5]), "name": ["a"]}]
        options = {"batch_size": 4, "remainder": "pad", "with_valid": True, "mesh": mesh}
        partition = {"x": "batch", "name": "host"}
        ((batch, valid),) = hg.GlobalIterator(batches, partition=partition, **options)
        own = hg.own_rows(batch | {"x": hg.to_partial(batch["x"], "model")}, valid)
        return own["x"].tolist(), own["name"]

    assert run_hosts(host, hosts=2, devices=2) == [([5], ["a"]), ([], [])]


def test_a_host_that_owns_no_row_does_not_run_ahead_of_its_collectives(run_hosts):
    def host():
        mesh = make_mesh(explicit=True, model=2, data=2)  # host 1 is a replica of host 0
        wholes = np.arange(5 * 24 * 6, dtype=np.int32).reshape(5, 24, 6)
        valid = placed(np.ones(24, bool), mesh, P("data"))
        specs = [P("model"), P("model", "data"), P(("model", "data")), P(), P("data")]
        arrays = [placed(whole, mesh, spec) for whole, spec in zip(wholes, specs)]
        arrays[3:] = [hg.to_partial(x, "model") for x in arrays[3:]]
        expected = wholes[:, : 0 if jax.process_index() else 24]
        return all(np.array_equal(hg.own_rows(arrays, valid), expected) for _ in range(100))

    assert run_hosts(host, hosts=2, devices=2) == [True, True]


def test_hosts_that_would_move_other_things_raise_and_do_not_hang(run_hosts):
    def host():
        mesh = make_mesh(data=2)
        _, valid = next(load(mesh))
        x = placed(np.ones((24, 2 + 2 * jax.process_index())), mesh, P(None, "data"))
        return type(outcome(lambda: hg.own_rows(x, valid)))

    assert run_hosts(host) == [hg.HostMismatchError] * 2


def test_what_has_no_row_for_each_is_refused():
    batch, valid = next(load(make_mesh()))
    for tree, mask, message in [
        ({"loss": batch["id"].sum()}, valid, r'tree\["loss"\] is int32\[\], but valid has 24'),
        (hg.OnHost(["a"]), valid, "has 1 rows"),
        (batch, np.ones(24, bool), "with_valid=True"),
    ]:
        with pytest.raises(hg.PartitionError, match=message):
            hg.own_rows(tree, mask)
