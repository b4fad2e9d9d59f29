"""Rows of Parquet files and of pyarrow's tables are as written, whatever is read with them."""

import datetime
import itertools
import random
import struct
import subprocess
import sys

import datasets
import numpy as np
import pandas
import pyarrow as pa
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.formats.arrow.hugging_face import with_declared_dtypes
from hostglobal.data.formats.arrow.tables import TableDataset
from hostglobal.data.sources.source import dataset_of
from tests.data.formats.test_formats import plain
from tests.helpers import make_mesh

BOX = [1.0, 2.0, 3.0, 4.0]


def form(value):
    """All that a transform can tell about a value."""
    if isinstance(value, dict):
        return [(key, form(part)) for key, part in value.items()]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tolist()
    return type(value), [*map(form, value)] if isinstance(value, list) else value


def opened(folder, *columns, **options):
    """A source of one file for each column, which is named x."""
    for number, column in enumerate(columns):
        table = pa.table({"x": column})
        parquet.write_table(table, folder / f"{number}.parquet", **{"row_group_size": 4} | options)
    return hg.sources.parquet(folder / "*.parquet")


def rows_in_any_company(reader, seed=0):
    """Column x, which must be the same when read alone, among random others, and by `stream`."""
    rng, count = np.random.default_rng(seed), len(reader)
    alone = [reader.examples_at(np.array([i]))[0] for i in range(count)]
    for indices in (np.arange(count), *(rng.integers(count, size=n) for n in (2, 2, 3, 5, 9))):
        assert form(reader.examples_at(indices)) == form([alone[i] for i in indices])
    assert form([x for shard in reader.shards for x in shard.stream(["x"])]) == form(alone)
    return [example["x"] for example in alone]


def random_type(rng, depth):
    if not depth:
        return rng.choice([pa.int16(), pa.float32(), pa.bool_(), pa.string()])
    inner, other = random_type(rng, depth - 1), random_type(rng, rng.randrange(depth))
    lists = [pa.list_(inner), pa.list_(inner), pa.large_list(inner), pa.list_(inner, 2)]
    return rng.choice([*lists, pa.struct({"a": inner, "b": other})])


def random_value(rng, kind, nulls):
    # Not every version of pyarrow reads back a null where a list of a fixed size belongs.
    if rng.random() < nulls and not ("fixed_size" in str(kind) and not pa.types.is_list(kind)):
        return None
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type, nulls) for field in kind}
    if pa.types.is_nested(kind):
        length = getattr(kind, "list_size", rng.choice([0, 0, 1, 2, 2]))
        return [random_value(rng, kind.value_type, nulls) for _ in range(length)]
    return pa.scalar(rng.randrange(3)).cast(kind).as_py()


@pytest.mark.parametrize("seed", range(60))
def test_random_nested_rows_are_the_same_in_any_company(tmp_path, seed):
    rng = random.Random(seed)
    kind = random_type(rng, 1 + seed % 3)
    files = [
        [random_value(rng, kind, nulls) for _ in range(count)]
        for nulls, count in [(0.6, 2), (0, 6), (0.15, 5)]
    ]
    columns = [pa.array(values, kind) for values in files]
    expected = rows_in_any_company(TableDataset(pa.table({"x": pa.chunked_array(columns)})), seed)
    assert plain(expected) == [*itertools.chain(*files)]
    if "fixed_size" not in str(kind):
        columns[0] = pa.array(files[0]).cast(untyped_where_null(kind, pa.array(files[0]).type))
    found = rows_in_any_company(dataset_of(opened(tmp_path, *columns)), seed)
    assert form(found) == form(expected)


def untyped_where_null(kind, inferred):
    """As a writer that is given no schema types a file."""
    if pa.types.is_struct(inferred):
        return pa.struct({f.name: untyped_where_null(kind[f.name].type, f.type) for f in inferred})
    if pa.types.is_list(inferred):
        return pa.list_(untyped_where_null(kind.value_type, inferred.value_type))
    return inferred if pa.types.is_null(inferred) else kind


@pytest.mark.parametrize(("size", "empty"), [(-1, []), (4, np.zeros((0, 4), np.float32))])
def test_an_empty_list_has_a_shape_only_if_its_type_says_which(tmp_path, size, empty):
    boxes = pa.array([[], [], [BOX], [BOX, BOX]], pa.list_(pa.list_(pa.float32(), size)))
    source = opened(tmp_path, boxes)
    expected = [empty, empty, np.float32([BOX]), np.float32([BOX, BOX])]
    assert form(rows_in_any_company(dataset_of(source))) == form(expected)
    pad = hg.Pad({"x": 0}, lengths=2)
    batch = next(hg.Loader(source, batch_size=4, mesh=make_mesh(data=2), pad=pad))
    assert np.asarray(batch["x"]).sum((1, 2)).tolist() == [0, 0, 10, 20]


def test_a_field_that_some_file_lacks_is_null_there(tmp_path):
    source = opened(tmp_path, [{"a": 1, "note": None}], [{"note": "x", "b": [2], "a": 3}])
    assert plain(rows_in_any_company(dataset_of(source))) == [
        {"a": 1, "b": None, "note": None},
        {"a": 3, "b": [2], "note": "x"},
    ]
    assert source.read_batch([1, 0])["x"]["a"].tolist() == [3, 1]


@pytest.mark.parametrize("name", ["note", "nullable"])
def test_a_null_field_does_not_hide_that_another_differs(tmp_path, name):
    note = None if name == "note" else "x"
    with pytest.raises(hg.SourceError, match="int64.* in .*1.parquet, but .*double.* in .*2.parq"):
        opened(tmp_path, [None], [{"a": 1, name: note}], [{"a": 0.5, name: "x"}])


@pytest.mark.parametrize(("kind", "writer"), [("parquet", "to_parquet"), ("arrow", "to_feather")])
def test_an_index_that_pandas_wrote_in_only_some_files_is_left_out(tmp_path, kind, writer):
    frame = pandas.DataFrame({"x": range(5)})
    getattr(frame.iloc[[0, 1, 3]], writer)(tmp_path / "a")
    getattr(frame[:1], writer)(tmp_path / "b")
    opener = getattr(hg.sources, kind)
    assert "__index_level_0__" in opener(tmp_path / "a")[0]
    source = opener([tmp_path / "a", tmp_path / "b"])
    assert list(source) == [{"x": 0}, {"x": 1}, {"x": 3}, {"x": 0}]
    assert len(source.filter(lambda example: list(example) == ["x"])) == 4


def categories(names):
    return pa.DictionaryArray.from_arrays(pa.array(range(len(names)), pa.int8()), names)


def tensors(shape, rows, permutation=None):
    kind = pa.fixed_shape_tensor(pa.int16(), shape, permutation=permutation)
    return pa.ExtensionArray.from_storage(kind, pa.array(rows, kind.storage_type))


def test_files_may_store_the_same_values_in_different_ways(tmp_path):
    names = [f"name {i}" for i in range(202)]
    columns = categories(names[:100]), categories(names[100:200]), [names[200]]
    source = opened(
        tmp_path, *columns, pa.array(names[201:], pa.large_string()), row_group_size=100
    )
    for indices in (range(200), range(201, -1, -1)):
        assert source.read_batch(indices)["x"].tolist() == [names[i] for i in indices]


def test_numbers_are_widened_where_pandas_is_not_installed(tmp_path):
    opened(tmp_path, pa.array([1], pa.int8()), pa.array([0.5], pa.float32()))
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import hostglobal as hg\n"
        f"assert [row['x'] for row in hg.sources.parquet({str(tmp_path)!r})] == [1, 0.5]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_tensors_keep_the_shapes_of_their_own_files(tmp_path):
    row = list(range(6))
    columns = tensors([2, 3], [row]), tensors([3, 2], [row]), pa.array([row], pa.list_(pa.int16()))
    found = rows_in_any_company(dataset_of(opened(tmp_path, *columns)))
    assert [each.shape for each in found] == [(2, 3), (3, 2), (6,)]


@pytest.mark.parametrize("permutation", [None, [1, 0, 2], [1, 2, 0]])
def test_a_tensor_is_permuted_as_arrows_specification_says(tmp_path, permutation):
    rows = np.arange(48).reshape(2, 24).tolist()
    column = tensors([2, 3, 4], rows, permutation)
    # pyarrow's own conversion is wrong for a cycle of three axes: it repeats some elements.
    expected = [np.int16(row).reshape(2, 3, 4).transpose(permutation or [0, 1, 2]) for row in rows]
    assert permutation == [1, 2, 0] or np.array_equal(expected, column.to_numpy_ndarray())
    assert form(rows_in_any_company(dataset_of(opened(tmp_path, column)))) == form(expected)
    with_null = tensors([2, 3, 4], [*rows, None], permutation)
    assert form(rows_in_any_company(TableDataset(pa.table({"x": with_null})))) == form(
        [*expected, None]
    )
    listed = pa.table({"x": pa.ListArray.from_arrays([0, 0, 2], column)})
    whole = np.stack(expected)
    assert form(rows_in_any_company(TableDataset(listed))) == form([whole[:0], whole])


def test_a_tensor_with_a_null_in_it_is_nested_lists():
    column = tensors([2, 2], [[1, None, 3, 4], [5, 6, 7, 8]], [1, 0])
    found = rows_in_any_company(TableDataset(pa.table({"x": column})))
    assert plain(found) == [[[1, 3], [None, 4]], [[5, 7], [6, 8]]]


TIMES = [datetime.datetime(year, 1, 2, 3, 4, 5, 6) for year in (2020, 9999, 1, 1677, 2021, 2262)]


def int96_forms(time):
    """A time's bytes as Spark writes them, and as an older pyarrow does if it is before 1970."""
    nanoseconds = ((time.hour * 60 + time.minute) * 60 + time.second) * 10**9
    nanoseconds += time.microsecond * 1000
    julian_day = time.toordinal() + 1_721_425
    counted_back = struct.pack("<qi", nanoseconds - 86_400 * 10**9, julian_day + 1)
    return struct.pack("<qi", nanoseconds, julian_day), counted_back


@pytest.mark.parametrize(
    "nest",
    [lambda t: t, lambda t: [t, None], lambda t: {"n": 1, "t": [{"u": t}]}, lambda t: [("k", t)]],
)
def test_int96_timestamps_of_any_year_are_as_written(tmp_path, nest):
    values = [*map(nest, TIMES), None]
    kind = pa.map_(pa.string(), pa.timestamp("us")) if nest(0) == [("k", 0)] else None
    path = tmp_path / "a.parquet"
    options = {"use_deprecated_int96_timestamps": True, "compression": "none"}
    parquet.write_table(pa.table({"x": pa.array(values, kind)}), path, 4, **options)
    for sparks, counted_back in map(int96_forms, TIMES):
        path.write_bytes(path.read_bytes().replace(counted_back, sparks))
    assert rows_in_any_company(dataset_of(hg.sources.parquet(path))) == values


def test_int96_times_that_an_older_pyarrow_counted_back_are_right_or_refused(tmp_path):
    early = TIMES[0].replace(year=1950)
    table = pa.table({"near": [early, TIMES[0]], "far": [early, TIMES[1]]})
    path = tmp_path / "a.parquet"
    parquet.write_table(table, path, use_deprecated_int96_timestamps=True, compression="none")
    path.write_bytes(path.read_bytes().replace(*int96_forms(early)))

    assert [row["near"] for row in hg.sources.parquet(path, columns=["near"])] == [early, TIMES[0]]
    with pytest.raises(hg.SourceError, match="'far' of .*a.parquet .* older pyarrow wrote wrongly"):
        hg.sources.parquet(path)[0]


def test_int96_nanoseconds_are_never_dropped(tmp_path):
    nanos = pa.array([1_600_000_000_123_456_789] * 2, pa.timestamp("ns"))
    table, path = pa.table({"far": TIMES[:2], "fine": nanos}), tmp_path / "a"
    options = {"use_deprecated_int96_timestamps": True, "compression": "none"}
    parquet.write_table(table, path, **options)
    assert list(hg.sources.parquet(path)) == table.to_pylist()
    # pyarrow cannot write both in one column. INT96 is the day's nanoseconds, and then the day.
    parquet.write_table(table.select(["far"]), path := tmp_path / "b", **options)
    nanoseconds = ((3 * 60 + 4) * 60 + 5) * 10**9 + 6000
    old, new = (each.to_bytes(8, "little") for each in (nanoseconds, nanoseconds + 1))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(hg.SourceError, match="'far' of .*b has times with nanoseconds"):
        hg.sources.parquet(path)[0]


def grids():
    grid, ragged = datasets.Array2D((1, 2), "int16"), datasets.Array2D((None, 2), "float32")
    rows = [
        {"x": {"grid": [[1, 2]], "ragged": [[3, 4]] * n, "several": [[[5, 6]]] * 2}} for n in (1, 2)
    ]
    features = datasets.Features({"x": {"grid": grid, "ragged": ragged, "several": [grid]}})
    expected = [
        {
            "grid": np.int16([[1, 2]]),
            "ragged": np.float32([[3, 4]] * n),
            "several": np.int16([[[5, 6]]] * 2),
        }
        for n in (1, 2)
    ]
    return datasets.Dataset.from_list(rows, features), expected


@pytest.mark.parametrize("form_name", [None, "numpy"])
def test_a_hugging_face_datasets_arrays_have_their_declared_dtypes(form_name):
    dataset, expected = grids()
    typed = with_declared_dtypes(dataset.with_format(form_name))
    assert form([typed[0]["x"], typed[1]["x"]]) == form(expected)
    assert form([each["x"] for each in hg.sources.of(dataset.with_format(form_name))]) == form(
        expected
    )
    assert form([each["x"] for each in typed.__getitems__([0, 1])]) == form(expected)
    chosen = dataset.with_format("numpy", dtype=np.float16)
    assert with_declared_dtypes(chosen) is chosen


def test_hugging_faces_arrays_are_the_same_whether_or_not_its_types_are_known(tmp_path):
    dataset, expected = grids()
    for name in ("0.parquet", "1.parquet"):
        dataset.to_parquet(tmp_path / name)
    kind = dataset.data.schema.field("x").type["grid"].type
    pa.unregister_extension_type(kind.extension_name)  # as before `datasets` is imported
    try:
        found = rows_in_any_company(dataset_of(hg.sources.parquet(tmp_path / "0.parquet")))
    finally:
        pa.register_extension_type(kind)
    assert form(found) == form(expected)
    both = hg.sources.parquet(tmp_path / "*.parquet")  # one was indexed without, and one with
    assert form(rows_in_any_company(dataset_of(both))) == form(expected * 2)
    assert form(rows_in_any_company(TableDataset(dataset.data.table))) == form(expected)


def test_digests_are_those_that_saved_states_have(tmp_path):
    table = pa.table(
        {
            "boxes": [[], [], [BOX], [BOX, BOX]],
            "holes": [[], [1, None], [2], None],
            "grid": tensors([2, 3], np.arange(24).reshape(4, 6).tolist(), [1, 0]),
            "time": [datetime.datetime(year, 1, 1) for year in (2020, 2021, 2022, 9999)],
        }
    )
    parquet.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True)
    assert hg.sources.parquet(tmp_path / "a").fingerprint.sample == "d8bf73f936e52c51"
    chunked = pa.Table.from_batches(table.to_batches(3))
    assert TableDataset(chunked).identity.content_digest() == "fad16078429b025f"
