"""A small made-up dataset, and the forms in which real writers store it."""

import warnings

import numpy as np
import pytest

xr = pytest.importorskip("xarray")

CHUNKS = {"t2m": (4, 2, 6), "wind": (3, 5, 4)}
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 1.0, "_FillValue": -999}


def weather(steps=12, start="2020-01-01"):
    """`t2m` has a NaN, `wind` has time in the middle, and `height` has no time."""
    rng = np.random.default_rng(steps)
    t2m = rng.normal(size=(steps, 8, 6)).astype(np.float32)
    t2m[0, 0, 0] = np.nan
    variables = {
        "t2m": (("time", "lat", "lon"), t2m, {"units": "K"}),
        "wind": (("lat", "time", "lon"), rng.normal(size=(8, steps, 6))),
        "count": ("time", np.arange(steps, dtype=np.int32) + 1),
        "height": (("lat", "lon"), np.ones((8, 6))),
    }
    times = np.datetime64(start, "ns") + np.arange(steps) * np.timedelta64(6, "h")
    return xr.Dataset(variables, {"time": times, "lat": np.linspace(-70, 70, 8)})


def to_zarr(dataset, path, chunks=CHUNKS, **options):
    encoding = {name: {"chunks": shape} for name, shape in chunks.items()}
    for name, more in options.pop("encoding", {}).items():
        encoding[name] = encoding.get(name, {}) | more
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that Zarr 3 has no standard for consolidating
        dataset.to_zarr(path, encoding=encoding, **options)
    return path


def to_netcdf(dataset, path, engine="h5netcdf", chunks=CHUNKS):
    encoding = {name: {"chunksizes": shape, "zlib": True} for name, shape in chunks.items()}
    encoding["wind"] = encoding.get("wind", {}) | PACKED
    dataset.to_netcdf(path, engine=engine, encoding=encoding)
    return path


WRITERS = {
    "2.zarr": lambda data, path: to_zarr(data, path, zarr_format=2, encoding={"wind": PACKED}),
    "loose2.zarr": lambda data, path: to_zarr(data, path, zarr_format=2, consolidated=False),
    "3.zarr": lambda data, path: to_zarr(data, path, zarr_format=3, encoding={"wind": PACKED}),
    "loose3.zarr": lambda data, path: to_zarr(data, path, zarr_format=3, consolidated=False),
    "sharded.zarr": lambda data, path: to_zarr(data, path, encoding={"t2m": {"shards": (8, 4, 6)}}),
    "h5netcdf.nc": to_netcdf,
    "netcdf4.nc": lambda data, path: to_netcdf(data, path, "netcdf4"),
    "contiguous.nc": lambda data, path: to_netcdf(data, path, "netcdf4", chunks={}),
}


def write(folder, form, dataset=None):
    return WRITERS[form](weather() if dataset is None else dataset, folder / form)


def as_xarray_reads(path):
    if path.suffix == ".zarr":
        return xr.load_dataset(path, engine="zarr", consolidated=False)
    return xr.load_dataset(path, engine="netcdf4")


def assert_has(source, expected, names=("count", "t2m", "time", "wind")):
    """Asserts that a source's examples are those of an `xarray.Dataset`."""
    assert len(source) == expected.sizes["time"]
    for index, example in enumerate(source):
        assert sorted(example) == sorted(names)
        for name in names:
            values = expected[name].isel(time=index).values
            np.testing.assert_array_equal(np.asarray(example[name]), values, strict=True)
