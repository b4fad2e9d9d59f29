"""Parquet and Arrow files from real writers, and files whose types differ."""

import base64
import datetime
import decimal
import gzip

import datasets
import duckdb
import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import dataset, parquet
from pyarrow.parquet import encryption

import hostglobal as hg
from hostglobal.data.examples.containers import one_by_one
from hostglobal.data.formats.arrow import ipc as arrow_files
from hostglobal.data.formats.arrow.common_types import as_one_batch
from hostglobal.data.sources.source import dataset_of
from tests.helpers import make_mesh

ROWS = [{"n": n, "lang": ["en", "de"][n % 2], "xs": [n] * n, "meta": {"a": "é"}} for n in range(4)]


def plain(value):
    """In Python's own types, as pyarrow gives them."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def write(path, table, form, rows=2):
    if form == "parquet":
        return parquet.write_table(table, path, rows)
    with getattr(pa.ipc, f"new_{form}")(path, table.schema) as writer:
        writer.write_table(table, rows)


def read(folder, form):
    return (hg.sources.parquet if form == "parquet" else hg.sources.arrow)(folder)


def test_one_table_from_every_writer_is_one_source(tmp_path):
    frame = polars.DataFrame(ROWS)
    frame.with_columns(polars.col("lang").cast(polars.Categorical)).write_parquet(
        tmp_path / "0.parquet"
    )
    pandas.DataFrame(ROWS).astype({"lang": "category", "n": "int8"}).to_parquet(
        tmp_path / "1.parquet"
    )
    duckdb.from_arrow(frame.to_arrow()).write_parquet(str(tmp_path / "2.parquet"))
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "3.parquet")
    frame.write_ipc(tmp_path / "0.arrow", compression="zstd")
    frame.write_ipc_stream(tmp_path / "1.arrows")
    pandas.DataFrame(ROWS).to_feather(tmp_path / "2.feather")
    (tmp_path / "3.arrow.gz").write_bytes(gzip.compress((tmp_path / "1.arrows").read_bytes()))
    order = np.random.default_rng(0).permutation(16)
    for source in (hg.sources.parquet(tmp_path), hg.sources.arrow(tmp_path)):
        assert list(map(plain, source.select(order))) == [ROWS[i % 4] for i in order]
        assert {type(row["n"]) for row in source} == {np.int64}


def test_a_saved_dataset_is_read_without_the_caches_beside_it(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(
        tmp_path / "all", num_shards={"train": 2}
    )
    datasets.load_from_disk(tmp_path / "all/train").map(lambda row: {"n": -1})
    assert list(tmp_path.glob("all/train/cache-*"))
    assert list(map(plain, hg.sources.arrow(tmp_path / "all/train"))) == ROWS
    with pytest.raises(hg.SourceError, match="has several splits"):
        hg.sources.arrow(tmp_path / "all")


def test_a_glob_that_takes_in_the_cache_of_a_map_is_refused(tmp_path):
    folder = tmp_path / "saved"
    datasets.Dataset.from_dict({"n": [0, 1, 2]}).save_to_disk(folder, num_shards=2)
    assert len(hg.sources.arrow(folder / "*.arrow")) == 3

    datasets.load_from_disk(folder).map(lambda row: {"n": row["n"] + 7})
    for paths in (folder / "*.arrow", sorted(folder.glob("*.arrow"))):
        with pytest.raises(hg.SourceError, match="cache-.* rows would come twice") as refusal:
            hg.sources.arrow(paths)
    advised = str(refusal.value).split("'")[-2]
    assert [row["n"] for row in hg.sources.arrow(advised)] == [0, 1, 2]
    assert [row["n"] for row in hg.sources.arrow(folder / "cache-*")] == [7, 8, 9]


# Ways to store the same values, and those values.
FAMILIES = [
    ([pa.int8(), pa.uint16(), pa.int32(), pa.float64(), pa.float32()], st.integers(0, 99)),
    ([pa.int64(), pa.uint32()], st.integers(0, 2**32 - 1)),
    (
        [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())],
        st.text("aé", max_size=14),
    ),
    (
        [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(2)],
        st.binary(min_size=2, max_size=2),
    ),
    ([pa.bool_()], st.booleans()),
    ([pa.timestamp("ms"), pa.timestamp("us")], st.just(datetime.datetime(2020, 1, 2))),
    ([pa.decimal128(5, 2), pa.decimal128(20, 4)], st.just(decimal.Decimal("1.5"))),
]


def nested(inner):
    def as_list(family):
        kinds, values = family
        return st.tuples(st.sampled_from([pa.list_, pa.large_list]), kinds).map(
            lambda x: x[0](x[1])
        ), st.lists(values, max_size=3) | st.none()

    def as_struct(families):
        kinds, values = (dict(zip("ab", each)) for each in zip(*families))
        fields = st.fixed_dictionaries(kinds).flatmap(lambda x: st.permutations([*x.items()]))
        return fields.map(pa.struct), st.fixed_dictionaries(values) | st.none()

    return inner.map(as_list) | st.tuples(inner, inner).map(as_struct)


LEAVES = st.sampled_from(
    [(st.sampled_from(kinds), values | st.none()) for kinds, values in FAMILIES]
)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(
    st.recursive(LEAVES, nested, max_leaves=3),
    st.sampled_from(["parquet", "file", "stream"]),
    st.data(),
)
def test_files_that_store_the_same_values_otherwise_give_pyarrows_rows(
    tmp_path_factory, family, form, data
):
    folder, expected = tmp_path_factory.mktemp("files"), []
    for number in range(3):
        values, kind = data.draw(st.lists(family[1], min_size=1, max_size=4)), data.draw(family[0])
        table = pa.table({"x": pa.array(values, None if values == [None] else kind)})
        path = folder / f"{number}.{'parquet' if form == 'parquet' else 'arrow'}"
        try:
            table.validate(full=True)  # pyarrow builds some categories under a null wrongly
            write(path, table, form)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return
        expected += table.to_pylist()
    source, order = read(folder, form), data.draw(st.permutations(range(len(expected))))
    assert list(map(plain, source)) == expected
    together = dataset_of(source).fetch(np.array(order), np.zeros(len(order), int))
    assert [plain(row) for row in one_by_one(together)] == [expected[i] for i in order]
    assert [plain(x) for n in range(3) for x in dataset_of(source).shard(n).stream()] == expected


@pytest.mark.parametrize("count", [3, 40])
def test_a_stream_whose_categories_change_is_read_by_blocks(tmp_path, monkeypatch, count):
    monkeypatch.setattr(arrow_files, "BLOCK_BYTES", 1)
    texts = [[f"{n}-{i}" for i in range(100)] for n in range(count)]
    kind = pa.dictionary(pa.int8(), pa.string())
    write(
        tmp_path / "a.arrow",
        pa.table({"x": pa.chunked_array(pa.array(x, kind) for x in texts)}),
        "stream",
        60,
    )
    assert [row["x"] for row in hg.sources.arrow(tmp_path / "a.arrow")[::-7]] == np.ravel(texts)[
        ::-7
    ].tolist()


def test_a_stream_that_is_cut_between_batches_is_refused_unless_allowed(tmp_path, caplog):
    path = tmp_path / "a.arrow"
    write(path, pa.table({"x": [1, 2]}), "stream")
    content = path.read_bytes()
    assert len(hg.sources.arrow(path)) == 2

    path.write_bytes(content[:-8])
    assert len(hg.sources.arrow(path, allow="cut-stream")) == 2
    with pytest.raises(hg.SourceError, match='a.arrow lacks the marker .* allow="cut-stream"'):
        hg.sources.arrow(path)
    config = tmp_path / "run.yaml"
    config.write_text("{batch_size: 2, source: {kind: arrow, paths: a.arrow, allow: cut-stream}}")
    assert next(hg.load_config(config).loader(mesh=make_mesh(data=1)))["x"].tolist() == [1, 2]
    assert not caplog.text

    path.write_bytes(content[:-12])
    with pytest.raises(hg.SourceError, match="a.arrow is damaged"):
        hg.sources.arrow(path, allow="cut-stream")


@pytest.mark.parametrize("form", ["file", "stream"])
def test_a_union_with_no_values_is_read(tmp_path, form):
    members = [pa.array([1, 2]), pa.array(["a"])]
    union = pa.UnionArray.from_dense(
        pa.array([0, 1, 0], "int8"), pa.array([0, 0, 1], "int32"), members
    )
    batch = pa.record_batch({"x": union, "xs": pa.ListArray.from_arrays([0, 0, 0, 3], union)})
    with getattr(pa.ipc, f"new_{form}")(tmp_path / "a.arrow", batch.schema) as writer:
        for part in (batch[:0], batch[:2], batch[:0], batch[2:]):
            writer.write(part)
    expected = [{"x": 1, "xs": []}, {"x": "a", "xs": []}, {"x": 2, "xs": [1, "a", 2]}]
    source = hg.sources.arrow(tmp_path / "a.arrow")
    assert list(source) == list(dataset_of(source).shard(0).stream()) == expected


def test_a_stream_of_arrow_0_14_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_files, "BLOCK_BYTES", 1)
    table = pa.Table.from_pylist(ROWS)
    early = pa.ipc.IpcWriteOptions(use_legacy_format=True, metadata_version=pa.MetadataVersion.V4)
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema, options=early) as writer:
        writer.write_table(table, 2)
    assert not (tmp_path / "a.arrow").read_bytes().startswith(b"\xff")
    assert list(map(plain, hg.sources.arrow(tmp_path / "a.arrow"))) == ROWS


def test_text_of_over_2_gib_is_joined_in_a_type_that_holds_it():
    piece = pa.record_batch({"x": pa.repeat("a" * (1 << 20), 64)})
    assert as_one_batch([piece] * 33).take([2111])["x"][0].as_py() == "a" * (1 << 20)


def test_what_cannot_be_read_names_its_file_and_column(tmp_path):
    far = pa.array([0] * 9 + [2**62], pa.timestamp("us"))
    parquet.write_table(pa.table({"n": range(10), "when": far}), tmp_path / "a.parquet")
    with pytest.raises(hg.SourceError, match="column 'when' of .*a.parquet, of type timestamp"):
        hg.sources.parquet(tmp_path / "a.parquet")[9]
    parquet.write_table(pa.table({"n": [0.5]}), tmp_path / "b.parquet")
    with pytest.raises(hg.SourceError, match="'n' is int64 in .*a.parquet, but double in"):
        hg.sources.parquet(tmp_path, columns=["n"])


class Keys(encryption.KmsClient):
    def wrap_key(self, key, name):
        return base64.b64encode(key)


@pytest.mark.parametrize("has_plain_footer", [True, False])
def test_encrypted_columns_are_named_and_the_others_are_read(tmp_path, has_plain_footer):
    wanted = encryption.EncryptionConfiguration(
        "key", column_keys={"key": ["lang"]}, plaintext_footer=has_plain_footer
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    keys = factory.file_encryption_properties(encryption.KmsConnectionConfig(), wanted)
    parquet.write_table(
        pa.Table.from_pylist(ROWS), path := tmp_path / "a.parquet", encryption_properties=keys
    )
    with pytest.raises(
        hg.SourceError, match="columns=.'n', 'xs', 'meta'" if has_plain_footer else "is encrypted"
    ):
        hg.sources.parquet(path)
    if has_plain_footer:
        assert [row["n"] for row in hg.sources.parquet(path, columns=["n"])] == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["parquet", "csv", "arrow"])
def test_the_folders_of_partitions_are_columns_of_text(tmp_path, caplog, kind):
    rows = polars.DataFrame({"n": [0, 1, 2], "k": ["04", "a/b", None]}).to_arrow()
    folder = tmp_path / "seed=3/data"
    folder.parent.mkdir()
    if kind == "arrow":
        dataset.write_dataset(
            rows, folder, format="arrow", partitioning=["k"], partitioning_flavor="hive"
        )
    else:
        duckdb.sql(f"copy (from rows) to '{folder}' (format {kind}, partition_by k)")

    opener = getattr(hg.sources, kind)
    for source in (opener(folder), opener(folder / "**/*", columns=["n", "k"])):
        assert sorted(map(plain, source), key=lambda row: row["n"]) == rows.to_pylist()
        assert list(dataset_of(source).shard(0).stream()) == [source[0]]
    assert {row["k"] for row in opener(folder, columns=["k"])} == {"04", "a/b", None}
    assert opener(folder, columns=["n", "seed"])[0] == {"n": 0, "seed": "3"}
    assert list(opener(folder, columns=["n"]).filter([("k", "==", "04")])) == [{"n": 0}]
    # A state from before folders were columns by default has this fingerprint.
    assert opener(folder).fingerprint == opener(folder, columns=["n"]).fingerprint
    assert not caplog.text
