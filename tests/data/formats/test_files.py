"""Arrays and token files."""

import gzip
import pickle
import shutil
import tarfile

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from tests import writers
from tests.helpers import FIXTURES

COLUMNS = {"image": np.arange(60.0).reshape(10, 2, 3), "label": np.arange(10)}


def write(path, values, dtype="<u2"):
    np.asarray(values, dtype).tofile(path)
    return path


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def test_a_folder_and_an_npz_hold_the_same_source(tmp_path):
    np.save(tmp_path / "image.npy", np.asfortranarray(COLUMNS["image"]))
    np.save(tmp_path / "label.npy", COLUMNS["label"].astype(">i8"))
    (tmp_path / "._label.npy").write_bytes(b"left by macOS")
    np.savez_compressed(tmp_path / "both.npz", **COLUMNS)
    folder, archive = hg.sources.arrays(tmp_path), hg.sources.arrays(tmp_path / "both.npz")
    assert folder.fingerprint == archive.fingerprint
    for source in (folder, archive):
        np.testing.assert_equal(
            source.read_batch([7, 0, 7]), {k: v[[7, 0, 7]] for k, v in COLUMNS.items()}
        )
        assert [example["label"] for example in source] == list(range(10))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: cut(path, 3), "is cut short or damaged"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "does not start as a .npy"),
        (lambda path: path.write_bytes(path.read_bytes() * 2), "bytes after its array"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"(", b"[")), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"False", b"Falsy")), "damaged"),
        (lambda path: np.save(path, np.array([{}] * 10)), "never loaded"),
        (lambda path: np.save(path, np.arange(9)), "has 9"),
        (lambda path: np.save(path, 3), "is a scalar"),
    ],
)
def test_a_bad_npy_is_named(tmp_path, damage, message):
    for name, column in COLUMNS.items():
        np.save(tmp_path / name, column)
    damage(tmp_path / "label.npy")
    with pytest.raises(hg.SourceError, match=f"label.*{message}"):
        hg.sources.arrays(tmp_path)


def test_a_bad_npz_or_folder_is_named(tmp_path):
    path = tmp_path / "data.npz"
    with pytest.raises(hg.SourceError, match="data.npz is missing"):
        hg.sources.arrays(path)
    with pytest.raises(hg.SourceError, match="no .npy files"):
        hg.sources.arrays(tmp_path)
    np.savez(path, x=np.array([None]))
    with pytest.raises(hg.SourceError, match="never loaded"):
        hg.sources.arrays(path)
    np.savez(path, x=np.full(100, 7, np.uint8))
    path.write_bytes(path.read_bytes().replace(b"\7" * 50, b"\7" * 49 + b"\6", 1))
    with pytest.raises(hg.SourceError, match="data.npz is cut short or damaged"):
        hg.sources.arrays(path)


def test_tokens_give_inputs_and_next_token_targets_across_files(tmp_path):
    write(tmp_path / "b.bin", range(100, 108))
    write(tmp_path / "a.bin", range(7))
    np.save(tmp_path / "c.npy", np.arange(200, 204, dtype=np.uint16))
    source = hg.sources.tokens([tmp_path / "*.bin", tmp_path / "c.npy"], seq_len=3, dtype="uint16")
    batch = pickle.loads(pickle.dumps(source)).read_batch([4, 0, 3, 1, 2])
    assert len(source) == 5
    assert batch["inputs"].tolist() == [
        [200, 201, 202],
        [0, 1, 2],
        [103, 104, 105],
        [3, 4, 5],
        [100, 101, 102],
    ]
    assert (batch["targets"] == batch["inputs"] + 1).all()
    assert batch["inputs"].dtype == np.int32


def test_a_file_that_two_patterns_match_is_not_read_twice(tmp_path):
    path = write(tmp_path / "a.bin", range(7))
    with pytest.raises(hg.SourceError, match="a.bin twice"):
        hg.sources.tokens([path, tmp_path / "*.bin"], seq_len=3, dtype="uint16")


def test_an_end_of_document_id_gives_segments_and_positions(tmp_path):
    path = write(tmp_path / "t.bin", [5, 0, 6, 7, 0, 0, 8, 0, 9])
    example = hg.sources.tokens(path, seq_len=8, dtype="uint16", eod_id=0)[0]
    assert example["segment_ids"].tolist() == [1, 1, 2, 2, 2, 3, 4, 4]
    assert example["positions"].tolist() == [0, 1, 0, 1, 2, 0, 0, 1]


def test_more_files_than_can_be_open_and_one_larger_than_memory(tmp_path):
    for i in range(1100):
        write(tmp_path / f"{i:04}.bin", [i, i, i])
    with (tmp_path / "large.bin").open("wb") as file:
        file.truncate(1 << 36)
    source = hg.sources.tokens(tmp_path / "*.bin", seq_len=2, dtype="uint16")
    assert source.read_batch(np.arange(1100))["inputs"][:, 0].tolist() == list(range(1100))
    assert source[-1]["targets"].tolist() == [0, 0]


def test_the_header_of_an_llm_c_file_is_not_read_as_tokens(tmp_path):
    path = write(tmp_path / "t.bin", [20240520, 1, 3] + [0] * 253, "<i4")
    path.write_bytes(path.read_bytes() + np.uint16([7, 8, 9]).tobytes())
    assert [x["inputs"].tolist() for x in hg.sources.tokens(path, seq_len=2, dtype="uint16")] == [
        [7, 8]
    ]
    cut(path, 2)
    with pytest.raises(hg.SourceError, match="declares 3 tokens"):
        hg.sources.tokens(path, seq_len=1, dtype="uint16")


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda path: path.unlink(), {}, "is missing"),
        (lambda path: cut(path, 20), {}, "is empty"),
        (lambda path: cut(path, 1), {}, "no whole number"),
        (lambda path: cut(path, 12), {}, "has 4 tokens, but one example needs 5"),
        (lambda path: None, {"dtype": None}, "does not record its dtype"),
        (lambda path: write(path, [2**31] * 5, "<u4"), {"dtype": "uint32"}, "no token id"),
    ],
)
def test_a_bad_token_file_is_named(tmp_path, damage, options, message):
    path = write(tmp_path / "train.bin", range(10))
    damage(path)
    with pytest.raises(hg.SourceError, match=f"train.bin.*{message}"):
        hg.sources.tokens(path, **{"seq_len": 4, "dtype": "uint16"} | options)[0]


def test_raw_tokens_named_npy_are_read_as_raw(tmp_path):
    path = write(tmp_path / "part-0.npy", range(5), "<u4")
    assert hg.sources.tokens(path, seq_len=4, dtype="uint32")[0]["targets"].tolist() == [1, 2, 3, 4]
    with pytest.raises(hg.SourceError, match="does not record its dtype"):
        hg.sources.tokens(path, seq_len=4)


def test_files_of_different_dtypes_make_one_source(tmp_path):
    np.save(tmp_path / "a.npy", np.uint8([1, 2, 3]))
    np.save(tmp_path / "b.npy", np.array([70000, 5, 6], ">i8"))
    batch = hg.sources.tokens(tmp_path / "*.npy", seq_len=2).read_batch([1, 0, 1])
    assert batch["inputs"].tolist() == [[70000, 5], [1, 2], [70000, 5]]


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "member")


def write_arrow(path):
    table = pyarrow.table({"ids": range(100)})
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write(table)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", None])
@pytest.mark.parametrize(
    ("writer", "words"),
    [
        (lambda path: writers.write_array_record(path, [0]), "an ArrayRecord file"),
        (lambda path: parquet.write_table(pyarrow.table({"ids": range(100)}), path), "a Parquet"),
        (lambda path: shutil.copy(min(FIXTURES.glob("tfds/*/*/*.tfrecord-*")), path), "a TFRecord"),
        (write_arrow, "an Arrow stream"),
        (write_tar, "a tar archive"),
        (lambda path: path.write_bytes(gzip.compress(bytes(range(200)))), "compressed with gzip"),
        (lambda path: path.write_text('{"text": "abcd"}\n' * 64), "JSON text"),
        (lambda path: np.savez(path.open("wb"), ids=np.arange(100)), "a zip archive"),
    ],
)
def test_a_file_of_another_format_is_not_taken_for_tokens(tmp_path, writer, words, dtype):
    writer(tmp_path / "train.bin")
    with pytest.raises(hg.SourceError, match=f"train.bin is {words}"):
        hg.sources.tokens(tmp_path / "train.bin", seq_len=4, dtype=dtype)


def test_text_is_tokens_to_a_model_that_reads_bytes(tmp_path):
    (tmp_path / "text").write_text('{"text": "abcd"}')
    assert (
        bytes(hg.sources.tokens(tmp_path / "text", seq_len=3, dtype="u1")[0]["inputs"].tolist())
        == b'{"t'
    )


@pytest.mark.parametrize("dtype", ["uint16", "int32", None])
@pytest.mark.parametrize(
    "text",
    [
        b"hello world\n",
        b"To be, or not to be,\r\nthat is the question." * 101,
        ("今天天气很好。" * 500).encode(),
        ("\ufeff" + "Привет, друзья! ").encode() * 300,
        "Voilà le texte que nous avons écrit hier. ".encode("latin-1") * 90,
        b"id,tokens\n" + b"17,50256 318 262\n" * 200,
    ],
    ids=["short", "english", "chinese", "russian", "latin-1", "csv"],
)
def test_plain_text_is_tokens_only_of_one_byte(tmp_path, text, dtype):
    (path := tmp_path / "train.bin").write_bytes(text)
    with pytest.raises(hg.SourceError, match='train.bin seems to be plain text.*dtype="uint8"'):
        hg.sources.tokens(path, seq_len=2, dtype=dtype)
    assert hg.sources.tokens(path, seq_len=2, dtype="uint8")[0]["inputs"].tolist() == [*text[:2]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
@pytest.mark.parametrize("count", [1, 3, 1000])
def test_an_mds_shard_is_not_taken_for_tokens(tmp_path, count, dtype):
    config = b'{"column_encodings": ["bytes"], "column_names": ["tokens"], "format": "mds"}'
    sample = np.uint32(16).tobytes() + np.arange(8, dtype=np.uint16).tobytes()
    offsets = 4 * (count + 2) + len(config) + len(sample) * np.arange(count + 1)
    (tmp_path / "a").write_bytes(np.uint32([count, *offsets]).tobytes() + config + sample * count)
    with pytest.raises(hg.SourceError, match="a is an MDS shard, not flat tokens"):
        hg.sources.tokens(tmp_path / "a", seq_len=2, dtype=dtype)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<u4"])
def test_tokens_that_look_a_little_like_text_or_a_shard_are_read(tmp_path, dtype):
    rng, as_ids = np.random.default_rng(0), np.frombuffer(b"some ids spell words" * 200, "<u2")
    files = [
        *(np.full(3000, value) for value in (0x2020, 0x0A0A, 0x6162)),
        *(rng.integers(50257, size=size) for size in (3, 6, 9, 40, 3000) for _ in range(20)),
        np.concatenate([as_ids, rng.integers(50257, size=3000)]),
        rng.integers(32, 127, size=3000),  # a model of characters
        np.r_[2, 100:3000],
    ]
    for number, values in enumerate(files):
        values.astype(dtype).tofile(path := tmp_path / f"{number}.bin")
        example = hg.sources.tokens(path, seq_len=2, dtype=dtype)[0]
        assert example["inputs"].tolist() == values[:2].tolist()


@pytest.mark.parametrize("vocabulary", [65, 50_257, 262_144])
@pytest.mark.parametrize(
    ("stored", "given"), [("<u4", "uint16"), ("<u8", "uint16"), ("<u8", "int32")]
)
def test_ids_that_are_wider_than_their_dtype_are_refused(tmp_path, vocabulary, stored, given):
    ids = np.random.default_rng(0).integers(vocabulary, size=300)
    path = write(tmp_path / "a.bin", ids, stored)
    advice = np.dtype(stored).name
    with pytest.raises(hg.SourceError, match=f'a.bin seems to hold ids .* dtype="{advice}"'):
        hg.sources.tokens(path, seq_len=4, dtype=given)
    source = hg.sources.tokens(path, seq_len=4, dtype=advice)
    assert source[0]["inputs"].tolist() == ids[:4].tolist()


def test_ids_that_are_narrower_than_their_dtype_are_refused_unless_a_bound_admits_them(tmp_path):
    path = write(tmp_path / "a.bin", [1, 300] * 8)
    with pytest.raises(hg.SourceError, match="Pass a narrower dtype.* vocab_size="):
        hg.sources.tokens(path, seq_len=1, dtype="uint32")
    source = hg.sources.tokens(path, seq_len=1, dtype="uint32", vocab_size=1 << 25)
    assert source[0]["inputs"].tolist() == [300 * 65536 + 1]


def test_small_ids_and_padding_are_not_taken_for_halves_of_wider_ids(tmp_path):
    rng = np.random.default_rng(0)
    padded = np.zeros((50, 64), int)
    padded[:, :3] = rng.integers(50_257, size=(50, 3))
    for number, ids in enumerate([rng.integers(4, size=3000), padded.ravel(), [7, 0] * 100]):
        source = hg.sources.tokens(write(tmp_path / f"{number}.bin", ids), seq_len=4, dtype="u2")
        assert source[0]["inputs"].tolist() == list(ids[:4])
