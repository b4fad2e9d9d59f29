"""Windows over a coordinate that skips or repeats a step."""

import numpy as np
import pytest

import hostglobal as hg
from tests.data.formats.fields.test_reading import days
from tests.data.formats.fields.weather import weather, xr
from tests.helpers import make_mesh


@pytest.mark.parametrize("kept", [[0, 1, 2, 3, 6, 7, 8], [0, 1, 2, 3, 3, 4, 5]])
def test_no_window_crosses_a_gap_or_a_repeat_unless_it_is_told_to(kept):
    dataset = weather().isel(time=kept)

    def windows(**options):
        source = hg.sources.xarray(dataset, **options)
        return [np.asarray(window["count"] - 1).tolist() for window in source.windows(3)]

    with pytest.raises(hg.ConfigError, match='from 2020-01-01T18.* in example 3.*gaps="cut"'):
        windows()
    assert windows(gaps="cut") == [kept[0:3], kept[1:4], kept[4:7]]
    assert windows(gaps="span") == [kept[first : first + 3] for first in range(5)]
    assert len(hg.sources.xarray(dataset)[:4].windows(3)) == 2


def test_a_missing_file_is_a_gap_and_months_are_none(tmp_path):
    paths = days(tmp_path, ("2020-01-01", "2020-01-03", "2020-01-07"))
    with pytest.raises(hg.ConfigError, match=r"record 7 of .*2020-01-03\.nc"):
        hg.sources.xarray(paths).windows(3, across_files=True)
    assert len(hg.sources.xarray(paths, gaps="cut").windows(3, across_files=True)) == 14 + 6

    months = weather().assign_coords(time=xr.date_range("2021-01-01", periods=12, freq="MS"))
    assert len(hg.sources.xarray(months).windows(3)) == 10


def test_a_gap_counts_through_other_views_but_not_between_two_runs():
    dataset = weather().isel(time=[0, 1, 2, 3, 6, 7, 8])
    dataset["run"] = ("time", [0, 0, 0, 0, 1, 1, 1])
    assert len(hg.sources.xarray(dataset).windows(3, by="run")) == 3

    cut = hg.sources.xarray(dataset, gaps="cut")
    assert len(hg.sources.concat([cut[1:], cut.map(dict, version=1)]).windows(3)) == 2 + 3


def test_a_series_that_goes_on_in_the_next_file_must_say_whether_windows_do(tmp_path):
    paths = days(tmp_path)
    whole = hg.sources.xarray(paths)
    joined = hg.sources.concat([hg.sources.xarray(path) for path in paths])
    for source in (whole, joined, whole.map(dict, version=1), whole[4:]):
        with pytest.raises(hg.ConfigError, match=r"01-03\.nc is the next step .*across_files=True"):
            source.windows(3)
    assert len(whole.windows(3, across_files=True)) == 22
    assert len(whole.windows(3, across_files=False)) == 18

    # With a gap between the files, or in a wave, no window could cross them.
    assert len(whole.filter([("time", "!=", "2020-01-03")])[:15].windows(3)) == 6 + 5
    apart = days(tmp_path, ("2021-01-01", "2021-01-03", "2021-06-01"))[1:]
    assert len(hg.sources.xarray(apart).windows(3)) == 12
    rolling = hg.Rolling(paths, lambda files: hg.sources.xarray(sorted(files)).windows(3))
    assert len(hg.Loader(rolling, batch_size=8, mesh=make_mesh(), epochs=None).describe(0)) == 8
