"""Shards that Mosaic's `MDSWriter` wrote; folders and ranges as paths; and odd files."""

import decimal
import io
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
import sentencepiece
from PIL import Image

import hostglobal as hg
from tests import writers
from tests.data.text.corpus import PARAGRAPHS
from tests.helpers import FIXTURES
from tests.writers import id_of


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_every_encoding_of_mds_comes_back(name):
    source = hg.sources.mds(FIXTURES / "mds" / name)
    assert len(source) == 6
    for i, row in enumerate(source):
        pixels = np.full((2, 3, 3), (i, 2 * i, 255), np.uint8)
        for file in [row.pop("png"), *row.pop("pngs")]:
            np.testing.assert_array_equal(Image.open(io.BytesIO(file)), pixels)
        expected = {"id": np.int64(i), "text": "é" * i, "raw": b"\xff" * i, "meta": {"n": [i]}}
        expected |= {"half": np.float16(i / 2), "small": np.uint8(i), "pixels": pixels}
        expected |= {"any": np.full((i + 1, 2), i, np.uint32), "typed": np.int16(range(-i, 1))}
        expected |= {
            "fixed": np.float32(i * np.eye(2)),
            "big": 10**20 + i,
            "price": decimal.Decimal(i) / 4,
        }
        np.testing.assert_equal(row, expected)
        assert {k: getattr(x, "dtype", None) for k, x in row.items()} == {
            k: getattr(x, "dtype", None) for k, x in expected.items()
        }


def test_mds_refuses_pickles_and_cut_shards_and_joins_folders(tmp_path):
    shutil.copytree(FIXTURES / "mds", folder := tmp_path / "mds")
    with pytest.raises(hg.SourceError, match="'object' in .* has pickles"):
        hg.sources.mds(folder / "pickled")
    (tmp_path / "run.yaml").write_text(
        "{batch_size: 13, mesh: {data: 1, x: -1}, partition: batch, source: {kind: mds, path: mds, "
        "columns: id}}"
    )
    assert next(hg.load_config(tmp_path / "run.yaml").loader())["id"].tolist() == [
        0,
        *range(6),
        *range(6),
    ]
    shard = folder / "plain/shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(hg.SourceError, match="shard.00000.mds is not the shard"):
        hg.sources.mds(folder / "plain")


@pytest.mark.parametrize("suffix", [each for each in writers.FORMATS if each != "u16"])
def test_a_folder_gives_its_formats_files_at_any_depth_and_a_range_its_numbers(tmp_path, suffix):
    for place in ("data/deep", "data/.hidden", "data/_temporary"):
        writers.write(tmp_path / place, suffix, (2, 1, 2))
    (tmp_path / "data/README").write_text("not data")
    opener = getattr(hg.sources, writers.FORMATS[suffix][0])
    assert list(map(id_of, opener(tmp_path / "data"))) == [0, 1, 2, 3, 4]
    assert list(map(id_of, opener(f"{tmp_path}/data/deep/{{00001..00002}}.{suffix}"))) == [2, 3, 4]


def test_a_range_without_end_is_refused_at_once(tmp_path):
    with pytest.raises(hg.SourceError, match="from 1 to 1,000,000 files"):
        hg.sources.tars(f"{tmp_path}/{{0..99999}}-{{0..99999}}.tar")


def test_neoxs_merged_index_has_a_document_for_each_sequence(tmp_path):
    writers.write_documents(path := tmp_path / "a.idx", range(3))
    content = path.read_bytes()
    path.write_bytes(content[:26] + struct.pack("<Q", 1) + content[34 : 34 + 12 * 3 + 8])
    assert list(map(id_of, hg.sources.documents(path))) == [0, 1, 2]


def test_a_tfrecord_may_be_compressed_with_zlib(tmp_path):
    writers.write_tfrecord(path := tmp_path / "a.tfrecord", range(300), 500)
    path.write_bytes(content := zlib.compress(path.read_bytes()))
    assert list(map(id_of, hg.sources.records(path))) == list(range(300))
    path.write_bytes(content[:-2])
    with pytest.raises(hg.SourceError, match="cut short"):
        hg.sources.records(path)


@pytest.mark.parametrize("word", ["mustard", "mustar d"])
def test_json_is_not_taken_for_a_tar(tmp_path, word):
    text = "a" * (256 - len('{"text": "')) + word
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    assert hg.sources.jsonl(tmp_path / "a.jsonl")[0] == {"text": text}


def test_a_sentencepiece_model_gives_its_librarys_tokens(tmp_path):
    options = {"model_prefix": tmp_path / "a", "vocab_size": 300, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PARAGRAPHS[:200]), **options)
    oracle, texts = sentencepiece.SentencePieceProcessor(f"{tmp_path}/a.model"), PARAGRAPHS[300:310]
    found = hg.sources.tokenized(
        [{"text": x} for x in texts], tokenizer=tmp_path / "a.model", eos="</s>"
    )
    assert [row["tokens"].tolist() for row in found] == oracle.encode(texts, add_eos=True)
    with pytest.raises(hg.ConfigError, match="tokenizer.json"):
        hg.sources.chats([[]], tokenizer=tmp_path / "a.model", template="{{ 1 }}")
