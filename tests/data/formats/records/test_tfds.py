"""TFRecord files that TensorFlow wrote, and ArrayRecord files that TFDS writes here."""

import concurrent.futures
import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import hostglobal as hg
from hostglobal.data.examples.stacking import stack_column
from hostglobal.data.formats.records.tfrecord import TFRecordFile, TFRecordFormat
from hostglobal.io.storage.local import LocalFile
from tests.helpers import FIXTURES, make_mesh
from tests.tfds_builder import prepare

ORDER = json.loads((FIXTURES / "tfds_order.json").read_text())
SHARD = "squares-train.tfrecord-00001-of-00003"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "tfds/squares/1.0.0", tmp_path / "squares/1.0.0")


def read_all(path, split="train", **options):
    source = hg.sources.tfds(path, split=split, **options)
    return source.read_batch(np.arange(len(source)))


def open_shard(path):
    return TFRecordFile(LocalFile(path), expected_count=8)


@pytest.mark.parametrize("split", ORDER)
def test_it_reads_what_tensorflow_wrote_in_the_order_that_tensorflow_reads(split):
    batch = read_all("squares:1.0.0", split, data_dir=FIXTURES / "tfds")
    ids = np.array(ORDER[split])
    assert batch["id"].tolist() == ids.tolist()
    assert batch["label"].tolist() == (ids % 3).tolist()
    assert batch["text"].tolist() == [b"record %d" % i for i in ids]
    np.testing.assert_array_equal(batch["image"].reshape(-1, 48), np.arange(48) + ids[:, None])
    np.testing.assert_array_equal(batch["nested"]["values"], np.stack([ids, ids / 4], 1))


def test_it_needs_no_tensorflow():
    script = """
import sys, hostglobal as hg
print(hg.sources.tfds(sys.argv[1], split="train")[0]["id"])
assert "tensorflow" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", script, FIXTURES / "tfds/squares"])
    assert int(output) == ORDER["train"][0]


def png(i):
    file = io.BytesIO()
    Image.fromarray(np.full((3, 2), i, np.uint8)).save(file, "PNG")
    return file.getvalue()


COMMON = {
    "image": (tfds.features.Image(shape=(3, 2, 1)), png),
    "flag": (np.bool_, lambda i: i % 2 == 0),
    "small": (np.uint8, lambda i: i),
    "scalar": (tfds.features.Scalar(np.float32), lambda i: i / 3),
    "matrix": (
        tfds.features.Tensor(shape=(2, 2), dtype=np.int16),
        lambda i: np.int16([[i, -i]] * 2),
    ),
    "packed": (
        tfds.features.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
        lambda i: np.full(3, i / 7),
    ),
    "text": (tfds.features.Text(), lambda i: "é" * i + "\0"),
}
UNCOMMON = {"ragged": (tfds.features.Sequence(np.int32), lambda i: list(range(i + 1)))}


@pytest.mark.parametrize("kinds", [COMMON, COMMON | UNCOMMON])
def test_a_batch_equals_what_tfds_decodes_record_by_record(tmp_path, kinds):
    features = {name: feature for name, (feature, _) in kinds.items()}
    builder = prepare(tmp_path, features, lambda i: {n: make(i) for n, (_, make) in kinds.items()})
    theirs = builder.as_data_source(split="train[3:]")
    ours = pickle.loads(pickle.dumps(hg.sources.tfds(builder.data_dir, split="train[3:]")))
    assert (ours._dataset._decoder._decode_columns is not None) == (kinds is COMMON)
    indices = [8, 0, 5, 5]
    found = ours.read_batch(indices)
    for name in kinds:
        assert found[name].dtype == stack_column([theirs[i][name] for i in indices]).dtype
        for row, index in enumerate(indices):
            np.testing.assert_array_equal(found[name][row], theirs[index][name])

    options = {"batch_size": 3, "mesh": make_mesh(data=1), "shuffle": True}
    options["partition"] = {"image": "full", "*": "skip"}
    loaders = hg.Loader(theirs, **options), hg.Loader(ours, read_threads=2, **options)
    for direct, threaded in zip(*loaders, strict=True):
        np.testing.assert_array_equal(direct["image"], threaded["image"])


@pytest.mark.parametrize("indexed", [False, True])
def test_any_flipped_bit_names_the_file(folder, indexed):
    path = folder / SHARD
    intact = path.read_bytes()
    modified = path.stat().st_mtime_ns
    file = LocalFile(path)
    if indexed:
        opened = TFRecordFile(file, expected_count=8)

    for place in range(len(intact)):
        damaged = bytearray(intact)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        os.utime(path, ns=(0, modified))  # as rot does, which leaves the stamp alone
        with pytest.raises(hg.SourceError, match=f"{SHARD} is damaged"):
            (opened if indexed else TFRecordFile(file, expected_count=8)).read(range(8))
    with pytest.raises(hg.SourceError, match=SHARD):
        read_all(folder)


@pytest.mark.parametrize(
    ("keep", "message"),
    [(None, "is missing"), (0, "is empty"), (-5, "cut short"), ("a record", "has 1 records, but")],
)
def test_a_shard_that_is_missing_or_cut_short_is_named(folder, keep, message):
    read_all(folder)  # so that an index of the intact file exists
    content = (folder / SHARD).read_bytes()
    (folder / SHARD).unlink()
    if keep is not None:
        keep = 16 + int.from_bytes(content[:8], "little") if keep == "a record" else keep
        (folder / SHARD).write_bytes(content[:keep])
    with pytest.raises(hg.SourceError, match=f"{SHARD}.*{message}"):
        read_all(folder)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:5000], lambda b: b[:110] + b"?" + b[111:], lambda b: b"x"]
)
def test_a_damaged_array_record_file_is_named(tmp_path, damage):
    builder = prepare(tmp_path, {"x": np.int64}, lambda i: {"x": i})
    path = next(builder.data_path.glob("*-00001-of-*"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(hg.SourceError, match=path.name):
        read_all(builder.data_dir)


def test_a_folder_that_is_not_prepared_or_a_wrong_split_says_what_to_do(tmp_path, folder):
    with pytest.raises(hg.SourceError, match="not a prepared.*download_and_prepare.*tensorflow"):
        hg.sources.tfds("mnist", data_dir=tmp_path, split="train")
    with pytest.raises(hg.SourceError, match=r"no split 'valid'; it has \['test', 'train'\]"):
        hg.sources.tfds(folder, split="valid")
    (folder / "dataset_info.json").write_text("{")
    with pytest.raises(hg.SourceError, match="metadata"):
        hg.sources.tfds(folder, split="train")


def test_a_frozen_index_of_version_1_is_used_as_it_is(folder, cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "tfrecord_index_v1", cache_folder / "tfrecord")
    monkeypatch.setattr(TFRecordFormat, "scan", None)
    assert read_all(folder)["id"].tolist() == ORDER["train"]


@pytest.mark.parametrize("has_sound_checksum", [False, True])
def test_a_released_index_that_is_damaged_or_stale_gives_way(
    folder, cache_folder, has_sound_checksum
):
    shutil.copytree(FIXTURES / "tfrecord_index_v1", cache_folder / "tfrecord")
    for path in (cache_folder / "tfrecord").iterdir():
        content = bytearray(path.read_bytes())
        content[24] ^= 1  # in the offset of the second record
        if has_sound_checksum:
            content[12:16] = zlib.crc32(content[16:]).to_bytes(4, "little")
        path.write_bytes(content)
    assert read_all(folder)["id"].tolist() == ORDER["train"]


def test_tfds_and_records_share_one_index(folder, monkeypatch):
    read_all(folder)
    monkeypatch.setattr(TFRecordFormat, "scan", None)
    assert len(hg.sources.records(folder / "squares-train.*", raw=True)) == 24


def test_a_compressed_local_shard_is_refused_by_name(folder):
    path = folder / SHARD
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(hg.SourceError, match=f"{SHARD} is compressed with gzip"):
        read_all(folder)


@pytest.mark.parametrize("place", [30, -10], ids=["summary", "table"])
def test_a_damaged_index_is_built_again_even_by_racing_readers(folder, cache_folder, place):
    before = sorted(folder.iterdir())
    read_all(folder)
    indexes = {path: path.read_bytes() for path in (cache_folder / "records").iterdir()}
    for path, content in indexes.items():
        path.write_bytes(content[:place] + b"?" + content[place + 1 :])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        files = pool.map(open_shard, list(folder.glob("*-train.*")) * 8)
        assert [len(file) for file in files] == [8] * 24
    assert {path: path.read_bytes() for path in (cache_folder / "records").iterdir()} == indexes
    assert sorted(folder.iterdir()) == before  # nothing is written beside the data


def test_it_works_with_nowhere_to_keep_an_index(folder, cache_folder, caplog):
    cache_folder.write_text("a file, where a folder should be")
    assert read_all(folder)["id"].tolist() == ORDER["train"]
    assert "HOSTGLOBAL_CACHE" in caplog.text
