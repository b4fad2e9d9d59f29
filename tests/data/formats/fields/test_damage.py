"""Absent, damaged and changed chunks, on a disk."""

import os
import shutil
import time

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.formats.fields import zarr_group
from tests.data.formats.fields.weather import (
    as_xarray_reads,
    assert_has,
    to_zarr,
    weather,
    write,
)

CHUNK_FILES = {"2.zarr": "t2m/1.2.0", "3.zarr": "t2m/c/1/2/0", "sharded.zarr": "t2m/c/0/1/0"}


@pytest.fixture(params=["listed", "too large to list"])
def is_listed(request, monkeypatch):
    if request.param != "listed":
        monkeypatch.setattr(zarr_group, "_MOST_LISTED", 0)
        monkeypatch.setattr(zarr_group, "_MOST_SAMPLED", 0)  # so only the first and the last
    return request.param == "listed"


def read_all(source):
    return np.asarray(source.windows(len(source))[0]["t2m"])


@pytest.mark.parametrize("form", CHUNK_FILES)
def test_an_absent_chunk_is_refused_at_once_if_the_store_can_be_listed(tmp_path, form, is_listed):
    path = write(tmp_path, form)
    (path / CHUNK_FILES[form]).unlink()
    message = f'{form}/{CHUNK_FILES[form]} is missing.*allow="absent-chunks"'
    source = None if is_listed else hg.sources.xarray(path)
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.xarray(path) if is_listed else read_all(source)
    assert len(hg.sources.xarray(path, variables="wind")) == 12


def test_chunks_that_a_writer_left_out_are_empty_if_the_user_says_so(tmp_path, is_listed):
    dataset = weather()
    dataset["t2m"][8:] = np.nan
    path = write(tmp_path, "3.zarr", dataset)
    with pytest.raises(hg.SourceError, match="absent-chunks"):
        hg.sources.xarray(path)
    assert_has(hg.sources.xarray(path, allow="absent-chunks"), as_xarray_reads(path))

    # A store that has gone lacks every chunk, and those are not empty.
    source = hg.sources.xarray(path, allow="absent-chunks")
    shutil.rmtree(path)
    with pytest.raises(hg.SourceError, match="it is gone"):
        read_all(source)


def test_a_coordinate_may_lack_only_a_chunk_that_leaves_it_in_step(tmp_path):
    path = to_zarr(weather(), tmp_path / "a.zarr", {"time": (1,)})
    assert not (path / "time/c/0").exists()
    assert_has(hg.sources.xarray(path), weather())
    (path / "time/c/5").unlink()
    with pytest.raises(hg.SourceError, match=r"time/c/. is missing"):
        hg.sources.xarray(path)


@pytest.mark.parametrize("form", CHUNK_FILES)
@pytest.mark.parametrize("kept_bytes", [0, -9])
def test_a_cut_chunk_is_an_error_that_names_it(tmp_path, form, kept_bytes):
    path = write(tmp_path, form)
    chunk = path / CHUNK_FILES[form]
    chunk.write_bytes(chunk.read_bytes()[:kept_bytes])
    with pytest.raises(hg.SourceError, match=f"{CHUNK_FILES[form]} is (empty|damaged|cut short)"):
        read_all(hg.sources.xarray(path, allow="absent-chunks"))


def test_a_damaged_chunk_among_several_that_are_read_at_once_is_the_one_that_is_named(tmp_path):
    path = write(tmp_path, "3.zarr")
    chunk = path / CHUNK_FILES["3.zarr"]
    chunk.write_bytes(chunk.read_bytes()[:-9])
    source = hg.sources.xarray(path)
    with pytest.raises(hg.SourceError, match="t2m/c/1/2/0 is damaged"):
        np.asarray(source.read_batch(np.arange(len(source)))["t2m"])


def test_a_chunk_that_is_rewritten_mid_run_is_an_error(tmp_path, is_listed):
    path = write(tmp_path, "3.zarr")
    source = hg.sources.xarray(path)
    chunk = path / CHUNK_FILES["3.zarr"]
    chunk.write_bytes((path / "t2m/c/0/0/0").read_bytes())
    in_an_hour = time.time() + 3600
    os.utime(chunk, (in_an_hour, in_an_hour))
    with pytest.raises(hg.SourceError, match="t2m/c/1/2/0 has changed"):
        read_all(source)


def test_a_netcdf_file_that_is_cut_damaged_or_changed_is_an_error_that_names_it(tmp_path):
    import h5py

    path = write(tmp_path, "netcdf4.nc")
    content = path.read_bytes()
    with h5py.File(path) as file:
        middle = file["t2m"].id.get_chunk_info(5).byte_offset + 50
    source = hg.sources.xarray(path)

    path.write_bytes(content[:-100])
    with pytest.raises(hg.SourceError, match=r"netcdf4\.nc has changed"):
        read_all(source)
    with pytest.raises(hg.SourceError, match=r"netcdf4\.nc is damaged"):
        hg.sources.xarray(path)

    path.write_bytes(content[:middle] + bytes(8) + content[middle + 8 :])
    with pytest.raises(hg.SourceError, match=r"netcdf4\.nc, at \[4, 2, 0\] of 't2m', is damaged"):
        read_all(hg.sources.xarray(path))


def half_written(path, unlimited=False):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None if unlimited else 4)
        file.createVariable("time", "i4", ["time"])[:] = range(4)
        file.createVariable("t2m", "f4", ["time"], chunksizes=[1], fill_value=-1)[:3] = 7
    return path


@pytest.mark.parametrize("unlimited", [False, True])
def test_chunks_that_were_never_written_to_a_netcdf_file_are_refused(tmp_path, unlimited):
    path = half_written(tmp_path / "a.nc", unlimited)
    with pytest.raises(hg.SourceError, match=r"a\.nc has chunks of 't2m' that were never written"):
        hg.sources.xarray(path)
    values = read_all(hg.sources.xarray(path, allow="absent-chunks"))
    np.testing.assert_array_equal(values, [7, 7, 7, np.nan])
