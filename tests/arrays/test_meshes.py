"""`make_mesh` and `device_groups`, on this machine's devices and on stand-ins for slices."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils
from jax.sharding import AxisType

import hostglobal as hg
from hostglobal.cli import main
from tests.helpers import outcome


@dataclasses.dataclass(frozen=True)
class StandIn:
    id: int
    process_index: int
    slice_index: int
    coords: tuple
    platform: str
    device_kind: str
    core_on_chip: int = 0
    client: object = None


def stand_ins(monkeypatch, slices, chips=(2, 2, 4), platform="tpu"):
    """Four chips to a host, listed in no useful order."""
    kind = {"tpu": "TPU v4", "gpu": "NVIDIA H100"}[platform]
    places = itertools.product(range(slices), itertools.product(*map(range, chips)))
    devices = [StandIn(i, i // 4, s, at, platform, kind) for i, (s, at) in enumerate(places)]
    devices = list(np.random.default_rng(0).permutation(devices))
    monkeypatch.setattr(jax, "devices", lambda: devices)
    return devices


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.parametrize(
    ("slices", "sizes", "dcn", "within", "across"),
    [
        (1, {"data": -1, "model": 4}, None, (4, 4), (1, 1)),
        (2, {"data": -1, "model": 4}, None, (4, 4), (2, 1)),
        (3, {"stage": 2, "data": -1, "model": 4}, None, (2, 2, 4), (1, 3, 1)),
        (6, {"a": 2, "b": 3, "c": 16}, None, (1, 1, 16), (2, 3, 1)),
        (4, {"data": 2, "fsdp": -1, "model": 4}, None, (1, 4, 4), (2, 2, 1)),
        (6, {"stage": 4, "data": 6, "model": 4}, None, (2, 2, 4), (2, 3, 1)),
        (4, {"data": 4, "model": -1}, {"stage": 2, "data": -1}, (1, 4, 4), (2, 2, 1)),
    ],
)
def test_devices_are_in_the_order_of_jaxs_own_hybrid_mesh(
    monkeypatch, platform, slices, sizes, dcn, within, across
):
    devices = stand_ins(monkeypatch, slices, platform=platform)
    expected = mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )
    mesh = hg.make_mesh(sizes, dcn=dcn)
    assert mesh.devices.tolist() == expected.tolist()
    assert set(mesh.axis_names) == {*sizes, *(dcn or ())}


def test_yamls_default_mesh_keeps_each_slice_together(monkeypatch, tmp_path):
    stand_ins(monkeypatch, 2)
    (tmp_path / "run.yaml").write_text("seed: 1")
    mesh = hg.load_config(tmp_path / "run.yaml").mesh
    assert [device.slice_index for device in mesh.devices] == [0] * 16 + [1] * 16
    with pytest.raises(hg.ConfigError, match="dcn {'data': 4} needs 4 slices.* there are 2"):
        hg.make_mesh({"model": -1}, dcn={"data": 4})


def test_slices_fill_the_outermost_axes_first(monkeypatch, tmp_path, capsys):
    devices = [StandIn(i, i // 8, i // 8, (), "gpu", "NVIDIA H100") for i in range(64)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    mesh = hg.make_mesh({"data": 2, "fsdp": 4, "tensor": 8})
    machines = [[{d.slice_index for d in group} for group in row] for row in mesh.devices]
    assert machines == [[{0}, {1}, {2}, {3}], [{4}, {5}, {6}, {7}]]

    path = tmp_path / "run.yaml"
    path.write_text("{mesh: {data: 2, fsdp: 4, tensor: 8}, partition: batch, batch_size: 8}")
    assert hg.load_config(path).mesh == mesh
    main(["explain", str(path), "--hosts", "8", "--devices", "8", "--leaf", "x=int32", "--json"])
    assumed = json.loads(capsys.readouterr().out)
    live = hg.explain(np.int32(0), batch_size=8, mesh=mesh, partition="batch").as_dict()
    readers = [{"hosts": [host], "rows": [[host, host + 1]]} for host in range(8)]
    assert assumed["readers"] == live["readers"] == readers


def test_dcn_works_on_one_machine(run_hosts, tmp_path):
    mesh = hg.make_mesh({"data": 2, "model": -1}, dcn={"stage": 2})
    assert (dict(mesh.shape), mesh.axis_types) == (
        {"stage": 2, "data": 2, "model": 2},
        (AxisType.Auto,) * 3,
    )
    assert mesh.device_ids.ravel().tolist() == list(range(8))
    (tmp_path / "run.yaml").write_text("{mesh: {data: 2, model: -1}, dcn_mesh: {stage: 2}}")
    assert hg.load_config(tmp_path / "run.yaml").mesh == mesh
    assert hg.make_mesh({"data": -1}, axis_types="explicit").axis_types == (AxisType.Explicit,)

    def owners():
        meshes = [hg.make_mesh({"model": -1}, dcn={"data": size}) for size in (-1, 1, 4)]
        return [[[d.process_index for d in row] for row in each.devices] for each in meshes]

    expected = [[[0, 0], [1, 1]], [[0, 0, 1, 1]], [[0], [0], [1], [1]]]
    assert run_hosts(owners, hosts=2, devices=2) == [expected] * 2


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((8,), {}, 'as {"data": -1} does'),
        ({}, {}, "from 1 to 32 axes"),
        ({"a": -1, "b": -1}, {}, "only one axis"),
        ({"a": 0}, {}, r"sizes\['a'\] must be a whole number"),
        ({"a": 3}, {}, "needs 3 devices, but there are 8"),
        ({"a": -1}, {"dcn": {"b": 3}}, "needs 3 slices"),
        ({"a": -1}, {"axis_types": "explict"}, 'Did you mean "explicit"'),
    ],
)
def test_sizes_that_cannot_work_say_why(sizes, options, message):
    with pytest.raises(hg.ConfigError, match=message):
        hg.make_mesh(sizes, **options)


@pytest.mark.parametrize(
    ("weights", "devices", "sizes"),
    [([3, 1], 8, [6, 2]), ([1, 1], 5, [3, 2]), ([1, 1, 1], 8, [3, 3, 2]), ([0.3, 0.1], 6, [5, 1])],
)
def test_groups_go_by_largest_remainder(weights, devices, sizes):
    meshes = hg.device_groups(weights, devices=jax.devices()[:devices], axis="dp")
    assert [mesh.shape["dp"] for mesh in meshes] == sizes
    assert [device for mesh in meshes for device in mesh.devices] == jax.devices()[:devices]


@pytest.mark.parametrize("weights", [[100, 1], [1, 0], [1, -1], [1, np.nan], [1, np.inf], []])
def test_an_empty_group_or_a_bad_weight_is_an_error(weights):
    with pytest.raises(hg.ConfigError):
        hg.device_groups(weights)


def test_groups_by_host_never_split_one(run_hosts):
    def host():
        sizes = [
            [m.size for m in hg.device_groups([2, 1], unit=unit)] for unit in ("device", "host")
        ]
        return sizes, type(outcome(lambda: hg.device_groups([3, 1], unit="host")))

    assert run_hosts(host, hosts=2, devices=2) == [([[3, 1], [2, 2]], hg.ConfigError)] * 2
