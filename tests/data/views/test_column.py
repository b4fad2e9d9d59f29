"""`Source.column`, against the values that were written."""

import json
import random

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.io.storage.local import LocalFile
from tests.data.views import chains, data, model


def opened(folder, form, *files):
    """A source whose column `x` has these values, with a file for each list of them."""
    records = [[{"x": value, "other": 0} for value in values] for values in files]
    if form == "list":
        return hg.sources.concat(records)
    for number, of_file in enumerate(records):
        path = folder / f"{number}.{form}"
        if form == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(of_file), path)
        else:
            path.write_text("".join(f"{json.dumps(record)}\n" for record in of_file))
    return getattr(hg.sources, form)(folder / f"*.{form}")


@pytest.mark.parametrize("form", data.FORMATS)
def test_a_column_of_any_view_has_the_values_of_its_examples(tmp_path, form):
    root, all_items = data.write(tmp_path, form)
    for seed in range(6):
        source, items = chains.chain(random.Random(seed), root, all_items)
        for name in ("id", "score", "text", "meta.lang", "len(text)"):
            expected = [model.value_of(example, name) for example, _ in items]
            assert source.column(name).tolist() == expected


@pytest.mark.parametrize("form", ["parquet", "jsonl", "list"])
def test_a_null_is_none_and_rounds_no_id(tmp_path, form):
    source = opened(tmp_path, form, [2**60 + 1, None], [0])
    assert source.column("x").tolist() == [2**60 + 1, None, 0]
    with pytest.raises(TypeError):
        source.column("x").mean()
    assert source[::2].column("x").dtype == np.int64


@pytest.mark.parametrize("form", ["parquet", "jsonl", "list"])
def test_text_is_kept_to_its_last_character(tmp_path, form):
    texts = opened(tmp_path, form, ["a\0", ""], ["7"]).column("x")
    assert texts.dtype == object and texts.tolist() == ["a\0", "", "7"]


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_an_array_of_one_item_stays_an_array(tmp_path, form):
    source = opened(tmp_path, form, [[1], [2]], [[3, 4], [5], [6, 7]])
    ragged = source.column("x")
    assert ragged.shape == (5,)
    assert [np.asarray(row).tolist() for row in ragged] == [[1], [2], [3, 4], [5], [6, 7]]
    assert source.select([3, 0]).column("x").tolist() == [[5], [1]]
    assert source[2::2].column("x").tolist() == [[3, 4], [6, 7]]


def test_arrays_keep_their_shape_and_dtype_and_are_the_callers():
    arrays = {
        "flat": np.arange(3, dtype=np.int8),
        "tall": np.ones((3, 1, 1), np.float16),
        "wide": np.arange(6).reshape(3, 2),
        "day": np.arange(3).astype("datetime64[D]"),
    }
    for name, array in arrays.items():
        column = hg.sources.of(arrays).column(name)
        np.testing.assert_array_equal(column, array, strict=True)
        assert not np.shares_memory(column, array)


def test_numbers_of_several_types_get_one_dtype_only_if_that_is_exact(tmp_path):
    assert opened(tmp_path, "list", [3, 2.5]).column("x").dtype == np.float64
    for values in ([2**60 + 1, 2.5], [2**70, 1], [True, 2], [1, "1"]):
        column = opened(tmp_path, "list", values).column("x")
        assert column.dtype == object and column.tolist() == values


def test_a_column_that_no_example_has_is_refused(tmp_path):
    source, _ = data.write(tmp_path, "parquet")
    with pytest.raises(hg.SourceError, match="no example has the column 'scor'.*score"):
        source.column("scor")
    with pytest.raises(TypeError, match=r"source.column\('score'\)"):
        source["score"]


def test_no_other_column_of_parquet_is_fetched(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = pyarrow.table({"x": range(500), "big": [rng.bytes(4000) for _ in range(500)]})
    parquet.write_table(table, tmp_path / "a.parquet", 100)
    source = hg.sources.parquet(tmp_path / "a.parquet")
    source.column("x")  # which measures the blocks, once

    fetched = []
    read = LocalFile.read

    def counting_read(file, starts, sizes):
        fetched.append(sum(sizes))
        return read(file, starts, sizes)

    monkeypatch.setattr(LocalFile, "read", counting_read)
    assert source[1:].column("x").tolist() == list(range(1, 500))
    assert 0 < sum(fetched) < 50_000
