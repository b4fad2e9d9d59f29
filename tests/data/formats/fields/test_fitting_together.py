"""Files, sources and saved states that must fit each other, and the ways on where they do not."""

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.data.formats.fields import digests
from tests.data.formats.fields.weather import to_zarr, weather, write, xr
from tests.helpers import make_mesh


def loader_of(source):
    return hg.Loader(source, batch_size=2, mesh=make_mesh(data=2), epochs=None)


def state_of(dataset):
    with loader_of(hg.sources.xarray(dataset)) as loader:
        return loader.get_state()


def fits(state, dataset):
    with loader_of(hg.sources.xarray(dataset)) as loader:
        try:
            loader.set_state(state)
        except hg.StateError:
            return False
    return True


def two_files(folder, first, second):
    weather(4).assign_coords(first).to_netcdf(folder / "a.nc")
    weather(4, "2020-01-02").assign_coords(second).to_netcdf(folder / "b.nc")
    return [folder / "a.nc", folder / "b.nc"]


def test_a_state_notices_any_one_variable_its_units_and_the_grid():
    dataset = xr.Dataset({name: weather()["t2m"] for name in "abcde"})
    state = state_of(dataset)
    assert fits(state, dataset.copy(deep=True))
    for name in "abcde":
        assert not fits(state, dataset.assign({name: dataset[name].copy(data=dataset[name] * 2)}))
    assert not fits(state, dataset.assign(a=dataset["a"].assign_attrs(units="degC")))
    assert not fits(state, dataset.assign_coords(lat=dataset["lat"] + 1))


def test_a_state_notices_a_chunk_of_another_size_but_fits_other_chunks(tmp_path):
    dataset = weather()[["t2m"]]
    state = state_of(to_zarr(dataset, tmp_path / "a.zarr", {"t2m": (4, 2, 6)}))
    assert fits(state, to_zarr(dataset, tmp_path / "b.zarr", {"t2m": (6, 4, 6)}))
    dataset["t2m"][4:8, :2] = 1
    assert not fits(state, to_zarr(dataset, tmp_path / "c.zarr", {"t2m": (4, 2, 6)}))


def test_sampling_leaves_out_the_largest_chunks_past_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_MOST_SAMPLED_BYTES", 300)  # t2m's has 192, and wind's 480
    read = []
    monkeypatch.setattr(digests, "_read", lambda x: read.append(x) or digests.Sampled("", ""))
    assert hg.sources.xarray(write(tmp_path, "loose3.zarr")).fingerprint
    assert sorted(sample.field.name.split()[0] for sample in read) == ["'count'", "'t2m'"]


@pytest.mark.parametrize("side", [8, 80])
def test_files_whose_2d_coordinates_differ_are_refused(tmp_path, side):
    def written(day, shift):
        latitudes = (("y", "x"), np.arange(side * side).reshape(side, side) + shift)
        values = {"t": (("time", "y", "x"), np.ones((1, side, side)))}
        xr.Dataset(values, {"time": [day], "XLAT": latitudes}).to_netcdf(tmp_path / f"{day}.nc")
        return tmp_path / f"{day}.nc"

    first = written(0, 0.0)
    assert len(hg.sources.xarray([first, written(1, 0.0)])) == 2
    with pytest.raises(hg.SourceError, match=r"other values for 'XLAT'.*hg\.sources\.concat"):
        hg.sources.xarray([first, written(2, 0.5)])


def test_files_may_differ_in_a_date_but_in_another_scalar_only_if_allowed(tmp_path):
    made = [{"made": np.datetime64(day, "ns")} for day in ("2020-01-01", "2020-01-02")]
    assert len(hg.sources.xarray(two_files(tmp_path, made[0], made[1] | {"level": 5}))) == 8

    (tmp_path / "levels").mkdir()
    paths = two_files(tmp_path / "levels", {"level": 500}, {"level": 850})
    with pytest.raises(hg.SourceError, match=r"'level' is 500 in one, 850 .*differing-scalars"):
        hg.sources.xarray(paths)
    assert len(hg.sources.xarray(paths, allow="differing-scalars")) == 8


@pytest.mark.parametrize(
    "join", [hg.sources.concat, hg.sources.zip, lambda x: loader_of(hg.Mix(dict(zip("ab", x))))]
)
def test_sources_with_one_grid_in_two_orders_are_refused(join):
    dataset = weather()[["t2m"]].fillna(0)
    flipped = dataset.isel(lat=slice(None, None, -1))

    def joined(other):
        return join([hg.sources.xarray(part).windows(2) for part in (dataset, other)])

    with pytest.raises(hg.ConfigError, match="same values of 'lat' in other orders"):
        joined(flipped.assign_coords(lat=flipped["lat"].astype(np.float32)))
    joined(flipped.sortby("lat"))
    joined(dataset.assign_coords(lat=dataset["lat"] + 1))


def test_the_joint_of_a_concat_is_a_gap_unless_time_goes_on():
    def count(start, **options):
        parts = [hg.sources.xarray(x, **options) for x in (weather(4), weather(4, start))]
        return len(hg.sources.concat(parts).windows(2, across_files=True))

    assert count("2020-01-02") == 7
    with pytest.raises(hg.ConfigError, match=r'to 2021-01-01.*both sources gaps="cut"'):
        count("2021-01-01")
    assert count("2021-01-01", gaps="cut") == 6
    assert count("2021-01-01", gaps="span") == 7


def test_no_window_joins_files_without_times_in_their_order_as_text(tmp_path):
    paths = [tmp_path / f"part{number}.nc" for number in (2, 10)]
    for path in paths:
        weather(4).drop_vars("time").to_netcdf(path)
    with pytest.raises(hg.ConfigError, match=r"part10\.nc comes before .*part2\.nc"):
        hg.sources.xarray(tmp_path / "*.nc").windows(2, across_files=True)
    assert len(hg.sources.xarray(paths).windows(2, across_files=True)) == 7


def test_windows_of_a_strided_slice_point_to_offsets():
    steps = hg.sources.xarray(weather())
    with pytest.raises(hg.SourceError, match=r"\[0, 2\]"):
        steps[::2].windows(2)
    assert np.asarray(steps.windows({"count": [0, 2]})[0]["count"]).tolist() == [1, 3]


@pytest.mark.parametrize("options", [[], ["--check"], ["--share", "0/2"]])
def test_prepare_says_that_there_is_nothing_to_cache(tmp_path, capsys, options):
    two_files(tmp_path, {}, {})
    steps = "[windows: {size: 2, across_files: false}, filter: 'builtins:len']"
    config = tmp_path / "fields.yaml"
    config.write_text(f"batch_size: 2\nsource: {{kind: xarray, paths: '*.nc', then: {steps}}}")
    assert main(["prepare", str(config), *options]) == 0
    if "--share" not in options:
        assert "nothing to cache for this source" in capsys.readouterr().out
