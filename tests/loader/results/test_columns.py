"""What is written is what every library reads back, however the columns change on the way."""

import datasets
import duckdb
import jax
import jax.numpy as jnp
import numpy as np
import polars
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.loader.results import rewriting
from tests.loader.results.test_results import COUNT, load


def write(path, columns_of, steps=None, **options):
    """`columns_of` makes a list for each column from this host's ids, which come in order."""
    options = {"every": 2, "version": "v1"} | options
    with hg.Results(path, load(shuffle=False), **options) as results:
        for step, (batch, valid) in enumerate(results):
            if step == steps:
                break
            results.write(columns_of(hg.own_rows(batch, valid).tolist()))


def check_every_library_reads(path, expected, scratch):
    files = f"{path}/*.parquet"
    tables = {
        "pyarrow": parquet.read_table(path).to_pylist(),
        "polars": polars.read_parquet(files).to_dicts(),
        "duckdb": duckdb.read_parquet(files).to_arrow_table().to_pylist(),
        "datasets": list(datasets.Dataset.from_parquet(files, cache_dir=str(scratch / "hf"))),
    }
    for library, rows in tables.items():
        assert sorted(rows, key=lambda row: row.pop("position")) == expected, library


def changing(ids):
    """Keys change their order, one comes late, and a column is None in the first commits."""
    scores = [{"a": i, "b": "x"} if i // 4 % 2 else {"b": "x", "a": i} for i in ids]
    columns = {
        "scores": [score | ({"c": [0.5]} if score["a"] == 30 else {}) for score in scores],
        "note": [f"#{i}" if i > 17 else None for i in ids],
        "box": [np.full((1, 2), i) if i % 9 == 8 else None for i in ids],
    }
    return columns | ({"late": ids} if ids and ids[0] >= 32 else {})


CHANGED = [
    {
        "scores": {"a": i, "b": "x", "c": [0.5] if i == 30 else None},
        "note": f"#{i}" if i > 17 else None,
        "box": [[i, i]] if i % 9 == 8 else None,
        "late": i if i >= 32 else None,
    }
    for i in range(COUNT)
]


def test_columns_that_change_on_the_way_are_read_by_every_library(run_hosts, tmp_path):
    write(tmp_path / "out", changing, steps=3)
    run_hosts(write, hosts=2, devices=2, args=(tmp_path / "out", changing))
    check_every_library_reads(tmp_path / "out", CHANGED, tmp_path)


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize("every", [1, 100])
def test_keys_in_any_order_and_at_any_depth_keep_their_values(tmp_path, every, is_stated):
    def span(i):
        # The key that comes late sorts between the others.
        return {"z": i, "a": -i} if i < 8 else {"a": -i, "m": 2 * i, "z": i}

    def row(i, span):
        return None if i % 5 == 0 else {"spans": [span, None] if i % 3 else None, "best": span}

    def columns(ids):
        return {"x": [row(i, span(i)) for i in ids]}

    span_type = pyarrow.struct({"z": "int16", "m": "int16", "a": "int16"})
    stated = pyarrow.struct({"spans": pyarrow.large_list(span_type), "best": span_type})
    write(tmp_path / "out", columns, every=every, types={"x": stated} if is_stated else None)
    expected = [{"x": row(i, {"m": None} | span(i))} for i in range(COUNT)]
    check_every_library_reads(tmp_path / "out", expected, tmp_path)


def test_a_list_of_only_none_keeps_its_length_when_its_dict_gains_a_key(tmp_path):
    def columns(ids):
        return {"x": [{"notes": [None] * 3} | ({"z": i} if i >= 8 else {}) for i in ids]}

    write(tmp_path / "out", columns, every=100)
    rows = parquet.read_table(tmp_path / "out").sort_by("position")["x"].to_pylist()
    assert rows == [{"notes": [None] * 3, "z": i if i >= 8 else None} for i in range(COUNT)]


def test_a_job_that_fails_while_it_rewrites_is_finished_by_the_next(tmp_path, monkeypatch):
    real = rewriting.bring_up_to_date

    def fail_at_the_second(folder, name, *args):
        if name.startswith("part-000002"):
            raise hg.SourceError("the store is down")
        real(folder, name, *args)

    with monkeypatch.context() as patch, pytest.raises(hg.SourceError, match="store is down"):
        patch.setattr(rewriting, "bring_up_to_date", fail_at_the_second)
        write(tmp_path / "out", changing)
    assert not (tmp_path / "out/_SUCCESS").exists()
    write(tmp_path / "out", changing)
    check_every_library_reads(tmp_path / "out", CHANGED, tmp_path)


def test_stated_types_make_a_folder_readable_while_its_job_runs(tmp_path):
    def columns(ids):
        return {
            "note": [f"#{i}" if i > 9 else None for i in ids],
            "x": [i / 2 if i > 4 else i for i in ids],
        }

    with pytest.raises(hg.DtypeError, match="'x' is int64 in earlier steps.*state it in types="):
        write(tmp_path / "refused", columns)
    types = {"note": "string", "x": pyarrow.float64(), "unused": "int8"}
    write(tmp_path / "out", columns, steps=5, types=types)
    expected = [
        {key: x[0] for key, x in columns([i]).items()} | {"unused": None} for i in range(16)
    ]
    check_every_library_reads(tmp_path / "out", expected, tmp_path)


@pytest.mark.parametrize(
    ("value", "types", "error", "message"),
    [
        ({"a": 1, "b": 2}, {"x": pyarrow.struct({"a": "int8"})}, hg.DtypeError, r"keys \['b'\]"),
        (0.5, {"x": "int8"}, hg.DtypeError, "cannot be written as int8"),
        ({}, None, hg.DtypeError, "in place of an empty dict"),
        (1, {"x": "texty"}, hg.ConfigError, "types must map columns"),
    ],
)
def test_a_type_that_would_lose_a_value_is_refused(tmp_path, value, types, error, message):
    with pytest.raises(error, match=message):
        write(tmp_path / "out", lambda ids: {"x": [value] * len(ids)}, types=types)


def test_bfloat16_is_float32_to_others_and_itself_to_us(tmp_path):
    def columns(ids):
        halves = (np.array(ids)[:, None] / [2, 4]).astype(jnp.bfloat16)
        return {"flat": halves[:, 0], "model": {"pair": halves}}

    write(tmp_path / "out", columns)
    expected = [{"flat": i / 2, "model": {"pair": [i / 2, i / 4]}} for i in range(COUNT)]
    check_every_library_reads(tmp_path / "out", expected, tmp_path)
    row = hg.sources.parquet(tmp_path / "out/*.parquet")[3]
    assert row["flat"].dtype == row["model"]["pair"].dtype == jnp.bfloat16

    def widened(ids):
        return {"x": np.array(ids, np.float32 if ids[0] else jnp.bfloat16)}

    with pytest.raises(hg.DtypeError, match="bfloat16.* in earlier steps, but float in this"):
        write(tmp_path / "other", widened)


def test_each_row_keeps_its_own_values_when_a_buffer_is_reused(tmp_path):
    buffer = np.zeros((4, 3), np.int32)
    shared = [0]
    loader = load(shuffle=False)
    with hg.Results(tmp_path / "out", loader, version=None) as results:
        for batch, valid in results:
            ids = jax.device_get(hg.own_rows(batch, valid))
            buffer[: len(ids)] = ids[:, None]
            shared[0] = int(ids[0])
            views = [buffer[row, : 1 + i % 3] for row, i in enumerate(ids)]
            objects = np.array([{"first": shared} for _ in ids], object)
            results.write({"list": views, "objects": objects, "host": hg.OnHost(views)})
            buffer[:] = shared[0] = -1
    rows = parquet.read_table(tmp_path / "out").sort_by("position").to_pydict()
    assert rows["list"] == rows["host"] == [[i] * (1 + i % 3) for i in range(COUNT)]
    assert rows["objects"] == [{"first": [i - i % 4]} for i in range(COUNT)]


def test_a_job_must_say_which_model_it_runs(tmp_path):
    with pytest.raises(TypeError, match="version"):
        hg.Results(tmp_path / "out", load())
    assert not (tmp_path / "out").exists()
