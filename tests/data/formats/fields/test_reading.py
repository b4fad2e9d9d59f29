"""What `hg.sources.xarray` gives, held against what xarray itself reads."""

import pickle
import shutil

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import hostglobal as hg
from hostglobal.data.formats.fields import netcdf
from tests.data.formats.fields.weather import (
    WRITERS,
    as_xarray_reads,
    assert_has,
    to_netcdf,
    to_zarr,
    weather,
    write,
    xr,
)
from tests.helpers import check_resumes_exactly, make_mesh, whole_of


def times_of(source):
    return [example["time"] for example in source]


@pytest.mark.parametrize("form", WRITERS)
def test_examples_are_what_xarray_reads_in_any_slice_and_after_pickling(tmp_path, form):
    path = write(tmp_path, form)
    expected = as_xarray_reads(path)
    source = hg.sources.xarray(path)
    assert type(source[0]["t2m"]) is hg.Lazy
    assert_has(source, expected)

    window = pickle.loads(pickle.dumps(source)).windows(9)[2]
    wind = expected["wind"].transpose("time", ...).values[2:11]
    for key in [np.s_[:], np.s_[::4, 1::3, 5], np.s_[7:0:-3, 7], np.s_[[8, 0, 0], 2:7, ::5]]:
        np.testing.assert_array_equal(window["wind"][key], wind[key])


def test_a_dataset_may_be_in_memory_or_lazy_and_already_cut(tmp_path):
    assert_has(hg.sources.xarray(weather()), weather())
    path = write(tmp_path, "3.zarr")
    cut = {"time": slice(1, None), "lat": slice(None, None, -1)}
    lazy = xr.open_zarr(path, chunks=None).isel(cut)
    assert_has(pickle.loads(pickle.dumps(hg.sources.xarray(lazy))), as_xarray_reads(path).isel(cut))


def test_any_dimension_may_be_the_examples_with_or_without_a_coordinate():
    by_longitude = hg.sources.xarray(weather(), dim="lon", variables=["height", "wind"])
    assert sorted(by_longitude[4]) == ["height", "wind"]
    np.testing.assert_array_equal(by_longitude[4]["wind"], weather()["wind"][:, :, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": "tmie"}, "no dimension 'tmie'. Did you mean .time"),
        ({"variables": ["t2n"]}, "no variable 't2n'. Did you mean .t2m"),
        ({"variables": "height"}, "'height'.*not 'time'.*same for every example"),
    ],
)
def test_a_wrong_name_is_refused(options, message):
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.xarray(weather(), **options)


def test_what_is_no_dataset_is_refused_as_what_it_is(tmp_path):
    weather().to_netcdf(tmp_path / "old.nc", format="NETCDF3_64BIT", engine="netcdf4")
    (tmp_path / "table.nc").write_bytes(b"PAR1....")
    (tmp_path / "empty.zarr").mkdir()
    mistakes = [
        (tmp_path / "old.nc", "old.nc is a NetCDF-3 file.*nccopy"),
        (tmp_path / "table.nc", "is a Parquet file"),
        (tmp_path / "empty.zarr", "no Zarr store"),
        (tmp_path / "nowhere.zarr", "is missing"),
        (write(tmp_path, "3.zarr") / "t2m", "one Zarr array"),
        (weather()["t2m"], "to_dataset"),
    ]
    for given, message in mistakes:
        with pytest.raises(hg.SourceError, match=message):
            hg.sources.xarray(given)


@pytest.mark.parametrize("form", ["3.zarr", "netcdf4.nc"])
def test_variables_of_text_and_of_times_are_plain_values(tmp_path, form):
    dataset = weather()
    dataset["run"] = ("time", np.array([f"run {step // 5}" for step in range(12)], object))
    dataset["valid"] = dataset["time"] + np.timedelta64(1, "D")
    source = hg.sources.xarray(write(tmp_path, form, dataset))
    assert source[7]["run"] == "run 1"
    assert source[7]["valid"] == np.datetime64("2020-01-03T18")
    assert len(source.windows(5, by="run")) == 2


def days(folder, starts=("2020-01-01", "2020-01-03", "2020-01-05")):
    """Writes files of two days each, with chunks that do not fit them, and gives their paths."""
    return [to_netcdf(weather(8, start), folder / f"{start}.nc") for start in starts]


def test_files_are_shards_in_order_of_which_only_some_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "_MOST_OPEN", 1)
    paths = days(tmp_path)
    expected = xr.concat(map(as_xarray_reads, paths), "time", data_vars="minimal")
    for given in (tmp_path / "*.nc", tmp_path, paths):
        source = hg.sources.xarray(given)
        assert times_of(source) == list(expected["time"].values)
    assert_has(source, expected)
    assert len(source.windows(3, across_files=False)) == 3 * 6
    across = source.windows(20, across_files=True)[1]
    np.testing.assert_array_equal(across["t2m"][::3], expected["t2m"][1:21:3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: weather(8, "2020-01-02T18"), "b.nc follows .*a.nc.*without overlap"),
        (lambda data: weather(8, "2019-01-01"), "b.nc follows .*a.nc.*in order"),
        (lambda data: data.drop_vars("count"), r"only one has the variables \['count'\]"),
        (lambda data: data.isel(lat=slice(None, None, -1)), "other values for 'lat'"),
        (lambda data: data.isel(lon=slice(5)), "'t2m' has the sizes"),
        (lambda data: data.assign(t2m=data["t2m"].assign_attrs(units="C")), "'K' in one"),
        (lambda data: data.convert_calendar("noleap"), "calendar"),
    ],
)
def test_files_that_are_unlike_or_out_of_order_are_refused(tmp_path, change, message):
    weather(8).to_netcdf(tmp_path / "a.nc")
    change(weather(8, "2020-01-03")).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.xarray(tmp_path)


def test_files_may_differ_in_the_width_of_their_floats(tmp_path):
    later = weather(8, "2020-01-03")
    narrow = later.assign(wind=later["wind"].astype("f4"), lat=later["lat"].astype("f4"))
    stores = [to_zarr(weather(8), tmp_path / "a.zarr"), to_zarr(narrow, tmp_path / "b.zarr")]
    wind = np.asarray(hg.sources.xarray(stores)[9]["wind"])
    np.testing.assert_array_equal(wind, narrow["wind"][:, 1].astype("f8"), strict=True)


def test_the_coordinate_is_a_column_that_needs_no_field(tmp_path):
    path = write(tmp_path, "3.zarr")
    source = hg.sources.xarray(path)
    shutil.rmtree(path / "t2m/c")
    times = weather()["time"].values
    np.testing.assert_array_equal(source.column("time"), times)
    assert times_of(source.filter([("time", ">=", "2020-01-03T06:00")])) == list(times[9:])
    assert times_of(source.filter([("count", "<", 3)])) == list(times[:2])
    sides = source.split({"a": 0.5, "b": 0.5}, by="time")
    assert sorted(times_of(sides["a"]) + times_of(sides["b"])) == list(times)


def test_times_in_another_calendar_are_filtered_by_text_and_stay_on_the_host(tmp_path):
    times = xr.date_range("2001-02-25", periods=12, calendar="360_day", use_cftime=True)
    source = hg.sources.xarray(write(tmp_path, "netcdf4.nc", weather().assign_coords(time=times)))
    late = source.filter([("time", ">=", "2001-02-30")])
    assert times_of(late) == list(times[5:])
    batch = next(hg.Loader(late.windows(2), batch_size=2, mesh=make_mesh(data=2), shuffle=False))
    assert list(map(list, batch["time"].value)) == [list(times[5:7]), list(times[6:8])]


@pytest.mark.parametrize(
    "partition", ["full", P("data", None, "lat"), {"t2m": P("data", None, "lat")}, {"*": "full"}]
)
def test_times_need_no_partition(partition):
    windows = hg.sources.xarray(weather(), variables="t2m").windows(3)
    options = {"batch_size": 8, "mesh": make_mesh(data=2, lat=2), "partition": partition}
    loader = hg.Loader(
        windows, shuffle=False, epochs=1, remainder="pad", with_valid=True, **options
    )
    _, (batch, _) = loader
    rows = np.arange(8, 10)[:, None] + np.arange(3)
    np.testing.assert_array_equal(batch["time"].value, weather()["time"].values[rows])
    np.testing.assert_array_equal(whole_of(batch["t2m"])[:2], weather()["t2m"].values[rows])
    assert "time" in str(hg.explain(windows[0], **options))


def test_a_coordinate_of_text_stays_on_the_host_and_numbers_made_of_times_do_not():
    def with_hour(example, rng):
        return example | {"time": example["time"].astype("M8[h]").astype(int) % 24}

    options = {"batch_size": 2, "mesh": make_mesh(data=2), "shuffle": False}
    batch = next(hg.Loader(hg.sources.xarray(weather()), transform=with_hour, **options))
    assert whole_of(batch["time"]).tolist() == [0, 6]

    stations = hg.sources.xarray(weather().assign_coords(lon=list("abcdef")), dim="lon")
    batch = next(hg.Loader(stations.filter([("lon", ">", "b")]), **options))
    assert batch["lon"].value.tolist() == ["c", "d"]


def test_a_state_fits_a_copy_but_not_a_store_that_has_grown(tmp_path):
    def loader(path):
        windows = hg.sources.xarray(path).windows(3)
        return hg.Loader(windows, batch_size=2, mesh=make_mesh(data=2), shuffle=hg.Blocks(2))

    path = write(tmp_path, "loose3.zarr")
    check_resumes_exactly(
        lambda: loader(path), lambda batch: whole_of(batch["count"]).tolist(), steps=4, after=2
    )
    state = loader(path).get_state()
    loader(shutil.copytree(path, tmp_path / "copy.zarr")).set_state(state)

    other_values = write(tmp_path, "2.zarr", weather().assign(count=weather()["count"] + 1))
    later = weather(4, "2020-01-04").drop_vars("height")
    later.to_zarr(path, append_dim="time", consolidated=False)
    for changed in (path, other_values):
        with pytest.raises(hg.StateError):
            loader(changed).set_state(state)


def test_under_blocks_a_chunk_is_fetched_about_once_in_little_memory(tmp_path):
    hg.configure(memory="400KiB")
    values = np.random.default_rng(0).normal(size=(256, 32, 32)).astype(np.float32)
    dataset = xr.Dataset({"t2m": (("time", "lat", "lon"), values)})
    path = to_zarr(dataset, tmp_path / "long.zarr", {"t2m": (8, 32, 32)})
    stored_bytes = sum(file.stat().st_size for file in path.glob("t2m/c/*/*/*"))

    def times_fetched(shuffle):
        source = hg.sources.xarray(path)
        with hg.Loader(
            source, batch_size=8, mesh=make_mesh(data=2), shuffle=shuffle, epochs=1
        ) as loader:
            rows = np.concatenate([whole_of(batch["t2m"]) for batch in loader])
            assert sorted(rows[:, 0, 0]) == sorted(values[:, 0, 0])
            return loader.stats.fetched_bytes / stored_bytes

    assert 0.9 < times_fetched(hg.Blocks(1)) < 1.2
    assert times_fetched(True) > 2


def test_it_is_a_kind_in_yaml(tmp_path):
    days(tmp_path)
    (tmp_path / "a.yaml").write_text(
        """
        mesh: {data: -1}
        source:
          kind: xarray
          paths: "*.nc"
          variables: [count]
          then:
            - filter: [[time, ">=", 2020-01-03]]
            - windows: {size: 2, across_files: false}
        batch_size: 8
        shuffle: false
        remainder: drop
        """
    )
    batch = next(hg.load_config(tmp_path / "a.yaml").loader())
    assert whole_of(batch["count"])[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 1]
    assert batch["time"].value[0, 0] == np.datetime64("2020-01-03")
