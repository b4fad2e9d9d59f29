"""The same records filter alike, however a format spells their times, flags and nulls."""

import shutil

import numpy as np
import pandas
import pytest

import hostglobal as hg
from hostglobal.data.views.condition_values import Unparsed
from tests.data.views.data import ids
from tests.helpers import FIXTURES
from tests.io.cache.test_entries import freeze_stamps


def kept(values, operator, wanted):
    source = hg.sources.of([{"id": i, "t": value} for i, value in enumerate(values)])
    return ids(source.filter([("t", operator, wanted)]))


def test_times_in_a_csv_file_filter_as_they_do_in_parquet(tmp_path):
    times = pandas.date_range("2024-01-01", periods=4, freq="12h")
    frame = pandas.DataFrame({"id": range(4), "t": times})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    cases = [
        ("<", "2024-01-02T00:00:00", [0, 1]),
        ("<=", "2024-01-02", [0, 1, 2]),
        ("==", Unparsed("2024-01-01T12:00"), [1]),
        ("not in", ["2024-01-01", "2024-01-02T12:00:00.000"], [1, 2]),
    ]
    for source in (hg.sources.csv(tmp_path / "a.csv"), hg.sources.parquet(tmp_path / "a.parquet")):
        for operator, wanted, expected in cases:
            assert ids(source.filter([("t", operator, wanted)])) == expected


def test_times_as_text_compare_across_zones_and_to_the_nanosecond():
    zoned = ["2024-01-02 01:00:00+02:00", "2024-01-02T00:30:00Z", "2024-01-01 23:00:00 UTC", None]
    assert kept(zoned, "<", "2024-01-02T00:00:00Z") == [0, 2]
    assert kept(zoned, "==", "2024-01-01T23:00Z") == [0, 2]
    fine = ["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000"]
    assert kept(fine, ">", "2024-01-01") == [0]


def test_text_that_cannot_be_ordered_as_times_is_refused():
    with pytest.raises(hg.ConfigError, match="Give a time with a time zone"):
        kept(["2024-01-01 00:00:00Z"], "<", "2024-01-02")
    with pytest.raises(hg.ConfigError, match="'unknown' in example 1, which is no ISO time"):
        kept(["2024-01-03", "unknown"], ">", "2024-01-02")
    for bound in ("20240102", "2024-1-2", "01/02/2024"):
        with pytest.raises(hg.ConfigError, match="Give an ISO time"):
            kept(["2024-03-01"], "<", bound)

    assert kept(["2024-01-03", "unknown"], "!=", "2024-01-03") == [1]
    assert kept(["2024-01-01_b", "2024-01-02_a"], ">=", "2024-01-02") == [1]
    assert kept(["2023-12-31", "2024-01-01 10:00"], ">=", "2024-01") == [1]


def test_a_folders_flag_is_found_however_it_is_spelt(tmp_path):
    frame = pandas.DataFrame({"bad": [True, False], "id": [0, 1]})
    frame.to_parquet(tmp_path / "table", partition_cols=["bad"])
    source = hg.sources.parquet(tmp_path / "table")
    for flag in (True, "True", "true", Unparsed("TRUE")):
        assert ids(source.filter([("bad", "!=", flag)])) == [1]
        assert ids(source.filter([("bad", "in", [flag])])) == [0]
    assert kept(["true", "True", "story"], "==", "True") == [1]


def test_nan_is_a_null_in_a_frame_as_in_parquet(tmp_path):
    times = pandas.to_datetime(["2024-01-01", None, "2024-01-03"])
    frame = pandas.DataFrame({"id": range(3), "x": [1, np.nan, 3], "t": times})
    frame["text"] = ["a", None, "c"]
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (hg.sources.of(frame), hg.sources.parquet(tmp_path / "a.parquet")):
        for column in ("x", "t", "text"):
            with pytest.raises(hg.SourceError, match='Filter by .*"!=", None'):
                source.groups(column)
            assert len(source.filter([(column, "!=", None)]).groups(column)) == 2
        for null in (None, np.nan, pandas.NaT, pandas.NA):
            assert ids(source.filter([("x", "==", null)])) == [1]
            assert ids(source.filter([("x", "not in", [null, 3])])) == [0]
        with pytest.raises(hg.ConfigError, match="nulls have no order"):
            source.filter([("x", "<", np.nan)])
        with pytest.raises(hg.ConfigError, match="write a null as null"):
            source.filter([("x", "not in", [Unparsed("nan")])])
    assert kept(["a", np.nan, None], "!=", None) == [0]


def test_released_entries_do_not_give_their_wrong_answers(cache_folder, monkeypatch):
    folder = FIXTURES / "views_by_spelling"
    shutil.copytree(folder / "views", cache_folder / "views")
    freeze_stamps(monkeypatch)
    log = hg.sources.parquet(folder / "log.parquet")

    released = sorted(cache_folder.glob("views/*"))
    assert ids(log.filter([("id", ">", 1)])) == [2, 3]
    assert sorted(cache_folder.glob("views/*")) == released

    assert ids(log.filter([("t", "<", "2024-01-02T00:00:00")])) == [0]
    assert ids(log.filter([("bad", "!=", "True")])) == [1, 3]
    assert ids(log.filter([("x", "!=", None)])) == [0, 2, 3]
    assert len(log.select([0, 1, 3, 2]).windows(2, by="user")) == 2
