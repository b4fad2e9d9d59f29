"""Stores in a bucket, on a web server and on the hub, all on loopback; and on real hosts."""

import functools
import pickle

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import hostglobal as hg
from hostglobal.data.formats.fields import netcdf, zarr_group
from hostglobal.io.storage import requests
from tests.buckets import Bucket
from tests.data.formats.fields.test_damage import half_written, read_all
from tests.data.formats.fields.weather import (
    as_xarray_reads,
    assert_has,
    to_zarr,
    write,
    xr,
)
from tests.helpers import whole_of
from tests.io.storage.servers import ROOT, Hub, pointed_at, ranged, serving

FORMS = ["2.zarr", "loose3.zarr", "sharded.zarr", "netcdf4.nc", "contiguous.nc"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    for form in FORMS:
        write(folder, form)
    half_written(folder / "half.nc")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, written):
    bucket = Bucket(tmp_path_factory.mktemp("bucket"))
    bucket.upload(written, "a")
    yield bucket
    bucket.close()


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.proxy.reset()
    return server


def contents_of(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("form", FORMS)
def test_a_bucket_gives_what_a_disk_does(bucket, written, form):
    source = pickle.loads(pickle.dumps(hg.sources.xarray(f"s3://data/a/{form}")))
    expected = as_xarray_reads(written / form)
    np.testing.assert_array_equal(read_all(source), expected["t2m"])
    np.testing.assert_array_equal(source[5]["wind"][::3, 1:], expected["wind"][::3, 5, 1:])


@pytest.mark.parametrize("form", ["2.zarr", "netcdf4.nc"])
def test_the_chunks_of_a_read_are_asked_for_side_by_side(bucket, form):
    source = hg.sources.xarray(f"s3://data/a/{form}")
    bucket.proxy.reset(delay=0.1)
    read_all(source)
    assert bucket.proxy.most_at_once >= 6


def test_the_hub_gives_what_a_disk_does(written):
    hub = Hub()
    hub.commit(contents_of(written))
    with serving(hub) as endpoint, serving(hub.storage) as hub.storage_url, pointed_at(endpoint):
        for form in ("loose3.zarr", "netcdf4.nc"):
            source = pickle.loads(pickle.dumps(hg.sources.xarray(f"{ROOT}/{form}")))
            np.testing.assert_array_equal(read_all(source), as_xarray_reads(written / form)["t2m"])


def test_a_web_server_gives_a_consolidated_store(written):
    contents = contents_of(written)

    def answer(request):
        content = contents.get(request.path[1:])
        return (404, {}, b"") if content is None else ranged(request, content)

    with serving(answer) as address:
        source = hg.sources.xarray(f"{address}/sharded.zarr")
        assert_has(source, as_xarray_reads(written / "sharded.zarr"))
        with pytest.raises(hg.SourceError, match="consolidate_metadata"):
            hg.sources.xarray(f"{address}/loose3.zarr")


@pytest.mark.parametrize(
    ("form", "most_listed", "status"),
    [
        ("2.zarr", 0, 403),
        ("2.zarr", 0, 503),
        ("2.zarr", 99, 403),
        ("sharded.zarr", 0, 403),
        ("netcdf4.nc", 0, 403),
    ],
)
def test_a_stores_error_is_never_an_empty_chunk(bucket, monkeypatch, form, most_listed, status):
    monkeypatch.setattr(zarr_group, "_MOST_LISTED", most_listed)
    monkeypatch.setattr(requests, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr(requests, "_FIRST_PAUSE", 0)
    source = hg.sources.xarray(f"s3://data/a/{form}", variables="t2m", allow="absent-chunks")
    bucket.proxy.trouble = lambda line: status
    with pytest.raises(hg.SourceError, match=f"{form}.* cannot be read.*{status}"):
        read_all(source)


def test_an_object_that_is_replaced_mid_run_is_an_error(bucket, written):
    url = bucket.upload(written / "2.zarr", "replaced.zarr")
    source = hg.sources.xarray(url)
    bucket.put("replaced.zarr/t2m/1.2.0", (written / "2.zarr/t2m/0.0.0").read_bytes())
    with pytest.raises(hg.SourceError, match=r"t2m/1\.2\.0 has changed"):
        read_all(source)


def test_a_large_netcdf_file_has_its_chunks_looked_for_as_they_are_read(bucket, monkeypatch):
    monkeypatch.setattr(netcdf, "_MOST_COUNTED", 0)
    source = hg.sources.xarray("s3://data/a/half.nc")
    assert float(source[2]["t2m"]) == 7
    with pytest.raises(hg.SourceError, match="never written"):
        float(source[3]["t2m"])


def read_by_latitude(url, workers):
    """Reads an epoch of windows as one host, and gives the batches and the bytes of its fields."""
    windows = hg.sources.xarray(url).windows(2)
    mesh = hg.make_mesh({"lat": -1})
    options = {"batch_size": 5, "partition": P(None, None, "lat"), "epochs": 1, "workers": workers}
    with hg.Loader(windows, mesh=mesh, shuffle=hg.Blocks(1), **options) as loader:
        batches = [(batch["time"].value, whole_of(batch["t2m"])) for batch in loader]
        return batches, loader.stats.fetched_bytes


@pytest.mark.program
@pytest.mark.parametrize(("form", "workers"), [("a.zarr", 0), ("a.nc", 0), ("a.nc", 1)])
def test_hosts_that_split_latitude_fetch_each_chunk_once(
    bucket, tmp_path, run_hosts, form, workers
):
    values = np.random.default_rng(0).normal(size=(96, 64, 256)).astype(np.float32)
    times = np.arange(96).astype("M8[D]").astype("M8[ns]")
    dataset = xr.Dataset({"t2m": (("time", "lat", "lon"), values)}, {"time": times})
    folder = tmp_path / "upload"
    folder.mkdir()
    if form == "a.zarr":
        to_zarr(dataset, folder / form, {"t2m": (2, 32, 256)})
    else:
        dataset.to_netcdf(folder / form, encoding={"t2m": {"chunksizes": (2, 32, 256)}})
    url = f"{bucket.upload(folder, 'hosts')}/{form}"

    for batches, fetched_bytes in run_hosts(
        functools.partial(read_by_latitude, url, workers), hosts=2
    ):
        days = np.concatenate([times for times, _ in batches]).astype("M8[D]").astype(int)
        assert sorted(days[:, 0]) == list(range(95))
        np.testing.assert_array_equal(np.concatenate([t2m for _, t2m in batches]), values[days])
        if not workers:
            assert 0.4 < fetched_bytes / values.nbytes < 0.55
    assert bucket.proxy.bytes() < 1.25 * values.nbytes
