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
        mesh, rows = make_mesh(order, **sizes), []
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
        _, valid = next(load(mesh := make_mesh(data=2)))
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
