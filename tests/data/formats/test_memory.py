"""Files that swell, or have huge parts, take memory and bytes in proportion, or are refused."""

import functools
import gzip
import shutil

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.formats.arrow import footers
from hostglobal.data.formats.arrow import parquet as parquet_format
from hostglobal.data.formats.arrow.block_sizes import decoded_sizes
from hostglobal.data.formats.records import json_records
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.text import encoding
from hostglobal.io.cache import index
from hostglobal.io.storage.local import LocalFile
from tests.data.formats.test_formats import tar_of
from tests.data.text.corpus import write_tokenizer
from tests.helpers import FIXTURES, make_mesh

PASSAGES = [np.random.default_rng(i).bytes(2000).hex() for i in range(20)]
REPEATED = pa.array(PASSAGES * 100)


def load(source, **options):
    return hg.Loader(source, mesh=make_mesh(data=2), batch_size=4, partition="host", **options)


@pytest.fixture
def reads(monkeypatch):
    """The size of each range that is read from a file of data."""
    sizes, real = [], LocalFile.read

    def read(self, *args):
        found = real(self, *args)
        sizes.extend(() if self.is_cached else map(len, found))
        return found

    monkeypatch.setattr(LocalFile, "read", read)
    return sizes


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (REPEATED, {}),
        (pa.array([None] * 500 + [""] * 500 + PASSAGES[:10] * 200), {}),
        (pa.ListArray.from_arrays(range(0, 2001, 4), REPEATED), {}),
        (REPEATED.cast(pa.binary()).cast(pa.binary(4000)), {}),
        (REPEATED.sort(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["dictionary", "short rows first", "lists", "fixed size", "prefixes"],
)
def test_parquet_that_swells_is_refused_at_construction(tmp_path, monkeypatch, column, options):
    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "24MiB")
    for name in "abc":
        parquet.write_table(pa.table({"x": column}), tmp_path / f"{name}.parquet", **options)
    source = hg.sources.parquet(tmp_path / "*.parquet")
    assert dataset_of(source).blocks.decoded.sizes == pytest.approx([column.nbytes] * 3, rel=0.1)
    with pytest.raises(hg.ConfigError, match="hg.Blocks"):
        load(source, shuffle=True)
    load(source, shuffle=hg.Blocks(1)).close()


def test_only_the_files_that_swell_are_taken_to(tmp_path):
    longest_first = [f"{i}" + "x" * (4000 if i < 1200 else 0) for i in range(6000)]
    columns = [pa.array(longest_first), REPEATED, REPEATED.dictionary_encode().cast(pa.string())]
    for number, column in enumerate(columns):
        parquet.write_table(pa.table({"x": column}), tmp_path / f"{number}.parquet")
    sizes = dataset_of(hg.sources.parquet(tmp_path / "*.parquet")).blocks.decoded.sizes
    assert sizes == pytest.approx([column.nbytes for column in columns], rel=0.1)
    parquet.write_table(pa.table({"x": REPEATED.dictionary_encode()}), tmp_path / "categories")
    assert dataset_of(hg.sources.parquet(tmp_path / "categories")).blocks.decoded.sizes < 200_000


def test_swelling_is_measured_once_and_changes_no_entry(tmp_path, cache_folder, reads):
    def size():
        return dataset_of(hg.sources.parquet(tmp_path / "a")).blocks.decoded.sizes[0]

    def entries():
        return {x: (x.stat().st_mtime_ns, x.read_bytes()) for x in cache_folder.glob("[pm]*/*")}

    parquet.write_table(pa.table({"x": REPEATED}), tmp_path / "a")
    first, before = size(), entries()
    reads.clear()
    assert (size(), reads) == (first, [])
    (kept,) = cache_folder.glob("swelling/*")
    kept.write_bytes(kept.read_bytes()[:-2] + b"?]")
    assert size() == first
    shutil.rmtree(kept.parent)  # which leaves what a cache from any release has
    assert size() == first == pytest.approx(REPEATED.nbytes, rel=0.01)
    assert entries() == before


def test_a_frozen_measure_of_swelling_is_used_as_it_is(cache_folder):
    shutil.copytree(FIXTURES / "swelling_v1", cache_folder / "swelling")
    sizes = decoded_sizes("frozen", np.array([10, 1000]), np.array([8000, 8000]), measure=None)
    assert sizes.tolist() == [8000, 80000]


def test_large_rows_of_parquet_are_streamed_a_few_at_a_time(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(60, np.int32), ["x" * (1 << 20)])
    parquet.write_table(pa.table({"x": texts}), tmp_path / "a", store_schema=False)
    batches = dataset_of(hg.sources.parquet(tmp_path / "a")).batches(0, ["x"], 256)
    assert [len(batch) for batch in batches] == [15] * 4


@pytest.mark.parametrize(
    ("rows", "share", "advice"),
    [(1200, 1 / 16, None), (1200, 0, "Raise HOSTGLOBAL_MEMORY"), (60, 1 / 16, "larger row groups")],
)
def test_a_few_columns_of_many_files_cost_their_own_bytes_or_get_advice(
    tmp_path, monkeypatch, reads, caplog, rows, share, advice
):
    # As if there were many more files than parsed footers are kept.
    parse = functools.lru_cache(1)(footers.metadata_of.__wrapped__)
    monkeypatch.setattr(parquet_format, "metadata_of", parse)
    monkeypatch.setattr(footers, "_SHARE_OF_MEMORY", share)
    monkeypatch.setattr(footers, "_TOLERATED_BYTES", 1 << 16)
    values = np.random.default_rng(0).random((32, 8 * rows))
    table = pa.table({f"c{i}": column for i, column in enumerate(values)})
    for name in "abcd":
        parquet.write_table(table, tmp_path / f"{name}.parquet", row_group_size=rows)
    metadata = parquet.read_metadata(tmp_path / "a.parquet")
    chunks = [metadata.row_group(g).column(c) for g in range(8) for c in (0, 1)]
    hg.sources.parquet(tmp_path / "*.parquet", columns=["c0", "c1"])
    reads.clear()
    source = hg.sources.parquet(tmp_path / "*.parquet", columns=["c0", "c1"])
    for group, file in np.ndindex(8, 4):
        assert source[(file * 8 + group) * rows]["c1"] == values[1, group * rows]
    times = sum(reads) / (4 * sum(chunk.total_compressed_size for chunk in chunks))
    if advice is None:
        assert (times <= 1.25, caplog.text) == (True, "")
    else:
        assert (times > 1.25, caplog.text.count(advice)) == (True, 1)


def lopsided_tar(small, members):
    """Its content, and its examples. A member's bytes are its name."""
    fields = [["txt"]] * small
    fields.insert(1, [f"{i}.jpg" for i in range(members)])
    examples = [
        {"__key__": f"k{n}"} | {field: f"k{n}.{field}".encode() for field in own}
        for n, own in enumerate(fields)
    ]
    names = [f"k{n}.{field}" for n, own in enumerate(fields) for field in own]
    return tar_of(*names), examples


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_one_wide_example_does_not_widen_a_tars_index(tmp_path, cache_folder, pack):
    content, examples = lopsided_tar(200, 100)
    (tmp_path / "a").write_bytes(pack(content))
    assert list(hg.sources.tars(tmp_path / "a")) == examples
    (entry,) = cache_folder.glob("tars/*")
    sound = entry.read_bytes()
    assert len(sound) < 200 * 50 + 100 * 30
    entry.write_bytes(sound.replace(b'"57.jpg"', b'"75.png"'))
    assert list(hg.sources.tars(tmp_path / "a")) == examples
    assert entry.read_bytes() == sound


def test_an_index_with_wide_rows_is_used_and_comes_back_as_it_was(
    tmp_path, cache_folder, monkeypatch
):
    content, examples = lopsided_tar(20, 30)
    (tmp_path / "a").write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(index, "_NEVER_LONG", 1 << 30)
        hg.sources.tars(tmp_path / "a")
    (entry,) = cache_folder.glob("tars/*")
    wide = entry.read_bytes()
    assert b"long_notes" not in wide
    assert list(hg.sources.tars(tmp_path / "a")) == examples
    entry.unlink()
    assert list(hg.sources.tars(tmp_path / "a")) == examples
    assert entry.read_bytes() == wide


def test_the_frozen_index_with_a_long_note_is_what_is_written_and_read(tmp_path, cache_folder):
    content, examples = lopsided_tar(20, 30)
    (tmp_path / "a").write_bytes(content)
    hg.sources.tars(tmp_path / "a")
    (entry,) = cache_folder.glob("tars/*")
    assert entry.read_bytes() == (FIXTURES / "tar_index_long_notes").read_bytes()
    assert list(hg.sources.tars(tmp_path / "a")) == examples


def test_a_huge_item_of_a_json_array_is_refused_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MOST_RECORD_BYTES", 50)
    (tmp_path / "a").write_text('[{"x": 1},\n{"x": "%s"}]' % ("y" * 50))
    with pytest.raises(hg.SourceError, match="a has a record of more than 256 MiB, on line 2"):
        hg.sources.jsonl(tmp_path / "a")


@pytest.mark.parametrize(
    ("version", "most", "advice"),
    [("1.0.1", 40, r"Split it\."), ("0.22.2", 10, "Split it, or install tokenizers 1.0")],
)
def test_the_longest_text_depends_on_the_version_of_tokenizers(
    tmp_path, monkeypatch, version, most, advice
):
    path = write_tokenizer(tmp_path)
    hg.sources.tokenized([{"text": "loads it"}], tokenizer=path, eos=None)
    monkeypatch.setattr(tokenizers, "__version__", version)
    monkeypatch.setattr(encoding, "MOST_CHARACTERS", 40)
    monkeypatch.setattr(encoding, "MOST_CHARACTERS_BEFORE_1", 10)
    assert len(hg.sources.tokenized([{"text": "x" * most}], tokenizer=path, eos=None)) == 1
    with pytest.raises(hg.SourceError, match=f"example 0 has {most + 1} characters.*{advice}"):
        hg.sources.tokenized([{"text": "x" * (most + 1)}], tokenizer=path, eos=None)
