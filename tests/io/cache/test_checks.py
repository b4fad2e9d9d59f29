"""No byte of the cache is used unchecked, and what is lost is built again, once."""

import concurrent.futures
import errno
import gc
import json
import os
import pickle
import shutil
import tempfile
import threading
import weakref
import zlib

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.text.tokenizer import Tokenizer, _parsed
from hostglobal.io.cache import checksums
from hostglobal.io.storage import mapped
from hostglobal.io.storage.files import LostEntryError
from hostglobal.io.storage.local import LocalFile
from tests import writers
from tests.data.text.corpus import encoder, tiny_spec, write_jsonl, write_tokenizer
from tests.helpers import FIXTURES, eventually, logged
from tests.io.cache import corpus
from tests.io.cache.corpus import (
    HARMS,
    all_rows,
    assert_right,
    builds,
    documents,
    files_of,
    overwrite,
)
from tests.io.cache.test_entries import frozen_source


@pytest.fixture
def folder(tmp_path):
    return corpus.write(tmp_path).parent


@pytest.mark.parametrize("when", ["before a start", "during a run"])
@pytest.mark.parametrize("harm", HARMS)
def test_harm_to_any_one_file_changes_no_token(folder, cache_folder, harm, when):
    expected = all_rows(documents(folder))
    intact = files_of(cache_folder)
    assert {path.suffix for path in intact} == {"", ".bin", ".idx", ".mask", ".crc"}
    for path, content in intact.items():
        with builds() as built:
            if when == "during a run":
                rows = hg.Pack(source := documents(folder), seq_len=256, method="fit")
                rows[0], rows[-1], source[0], source[-1]
            HARMS[harm](path, len(content))
            if when == "before a start":
                rows = hg.Pack(source := documents(folder), seq_len=256, method="fit")
            np.testing.assert_equal(rows.read_batch(range(len(rows))), expected)
            assert_right(source)
        assert built.total() <= 1
        path.write_bytes(content)


@pytest.mark.parametrize("has_kernel_copy", [True, False])
def test_a_range_is_refused_exactly_if_its_pages_have_changed(
    tmp_path, monkeypatch, has_kernel_copy
):
    if not has_kernel_copy:
        monkeypatch.setattr(mapped, "_copy", None)
    rng, (data, table) = np.random.default_rng(0), (tmp_path / "data", tmp_path / "table")
    content = rng.bytes(5000)
    with table.open("wb") as file:
        assert checksums.write_table(file, [content[:512], content[512:]]) == zlib.crc32(content)
    crcs = [zlib.crc32(content[:stop]) for stop in range(0, 5256, 256)]
    assert np.fromfile(table, "<u4").tolist() == crcs
    for _ in range(100):
        at, start = rng.integers(5000, size=2).tolist()
        data.write_bytes(content[:at] + bytes([content[at] ^ 128]) + content[at + 1 :])
        size = int(rng.integers(1, min(5000 - start, 2000) + 1))
        files = [checksums.CheckedFile(*(LocalFile(x, is_cached=True) for x in (data, table)), 0)]
        wanted = files, np.array([0]), np.array([start]), np.array([size])
        if start // 256 <= at // 256 <= (start + size - 1) // 256:
            with pytest.raises(LostEntryError, match="fails its checksum"):
                checksums.read_checked(*wanted)
        else:
            found, (place,) = checksums.read_checked(*wanted)
            assert found[place : place + size] == content[start : start + size]


def test_a_lost_entry_is_rebuilt_once_however_many_threads_and_sources_need_it(
    tmp_path, cache_folder
):
    folder = writers.write(tmp_path / "data", "jsonl", [2000])
    ready = threading.Barrier(16)

    def read(i):
        ready.wait()
        return sources[i % 2][i]["id"]

    with builds() as built, concurrent.futures.ThreadPoolExecutor(16) as pool:
        sources = [writers.read(folder, "jsonl") for _ in range(2)]
        assert built.pop("indexed") == 1
        shutil.rmtree(cache_folder / "jsonl")
        assert list(pool.map(read, range(16))) == list(range(16))
    assert built == {"indexed": 1}


def test_hosts_that_share_a_folder_rebuild_a_lost_entry_once(folder, cache_folder, run_hosts):
    def host():
        source = documents(folder)
        with builds() as built:
            hg.all_reduce(0, mesh=hg.make_mesh({"data": -1}))
            assert_right(source)
        return built["tokenized"]

    documents(folder)
    for path in cache_folder.glob("tokenized/*.bin"):
        path.unlink()
    assert sum(run_hosts(host)) == 2


def test_files_that_other_hosts_replaced_while_they_were_mapped_are_mended(folder, cache_folder):
    source = documents(folder)
    expected, (first, second) = all_rows(source), cache_folder.glob("tokenized/*.crc")
    mended = second.read_bytes()
    os.truncate(second, 0)
    for path, content in ((first, b""), (second, mended)):
        (cache_folder / "new").write_bytes(content)
        (cache_folder / "new").replace(path)
    np.testing.assert_equal(all_rows(source), expected)


def test_an_error_of_the_disk_rebuilds_nothing(folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    source = documents(folder)
    monkeypatch.setattr(os, "pread", fail)
    with builds() as built, pytest.raises(hg.SourceError, match="Input/output error"):
        source[0]
    assert not built


def test_tokens_that_come_out_otherwise_are_refused_and_never_appear(
    folder, cache_folder, monkeypatch
):
    source, real = documents(folder), Tokenizer.encode
    for path in cache_folder.glob("tokenized/*.bin"):
        path.unlink()
    monkeypatch.setattr(Tokenizer, "encode", lambda *args: [x[::-1] for x in real(*args)])
    with pytest.raises(hg.SourceError, match="not the same when it is built again"):
        source[0]
    assert not [*cache_folder.glob("tokenized/*.bin"), *cache_folder.glob("drafts/*")]


def test_every_file_is_synced_before_it_gets_its_name_and_an_entry_comes_last(
    folder, cache_folder, monkeypatch
):
    synced, named, fsync, replace = {}, [], os.fsync, os.replace

    def sync(descriptor):
        fsync(descriptor)
        found = os.fstat(descriptor)
        synced[found.st_ino] = found.st_size

    def rename(draft, target):
        assert synced.pop((found := os.stat(draft)).st_ino) == found.st_size
        named.append(target)
        replace(draft, target)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "replace", rename)
    all_rows(documents(folder))
    assert sorted(named) == sorted(files_of(cache_folder))
    assert all(named.index(path) <= named.index(path.with_suffix("")) for path in named)


def test_a_full_cache_is_named_and_the_run_goes_on(folder, cache_folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with logged() as lines:
        assert_right(documents(folder))
    (line,) = lines
    assert str(cache_folder) in line and "No space left on device" in line
    assert files_of(cache_folder) == {}


def test_temporary_files_go_with_their_source_and_a_copy_outlives_it(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    tokenizer = write_tokenizer(tmp_path)
    rows = hg.Pack(hg.sources.tokenized(["a b c"], tokenizer=tokenizer, eos=0), seq_len=8)
    expected, copy = rows[0], pickle.dumps(rows)
    assert files_of(temporary)
    del rows
    assert list(temporary.iterdir()) == []
    np.testing.assert_equal(pickle.loads(copy)[0], expected)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.gz"])
def test_blocks_go_with_their_source(tmp_path, suffix):
    source = writers.read(writers.write(tmp_path / "data", suffix), suffix)
    source.read_batch(range(48))
    held = [weakref.ref(each) for each in source._dataset.blocks.decoded.held.values()]
    gc.disable()
    try:
        del source
        eventually(lambda: held and not any(each() for each in held))
    finally:
        gc.enable()


# Tokens of version 1.


def released(monkeypatch):
    options = {"tokenizer": FIXTURES / "text_v1/tokenizer.json", "eos": 0, "train_on": "text"}
    return hg.sources.tokenized(frozen_source(monkeypatch, "parquet"), special="token", **options)


def assert_released_is_right(source):
    encode = encoder(json.loads((FIXTURES / "text_v1/tokenizer.json").read_text()))
    expected = [[*encode(writers.text_of(i)), 0] for i in range(3)]
    assert [each["tokens"].tolist() for each in source] == expected
    assert all(each["loss_mask"].all() for each in source)


@pytest.mark.parametrize("suffix", [None, ".bin", ".idx", ".mask"])
def test_released_tokens_are_verified_whole_and_then_by_range(cache_folder, monkeypatch, suffix):
    shutil.copytree(FIXTURES / "text_v1/cache", cache_folder)
    for path in cache_folder.glob(f"tokenized/*{suffix}"):
        HARMS["zeroed"](path, path.stat().st_size)
    with builds() as built:
        assert_released_is_right(released(monkeypatch))
    assert built["tokenized"] == (suffix is not None)
    (path,) = cache_folder.glob("tokenized/*.bin")
    assert path.with_suffix(".crc").exists()
    HARMS["a flipped bit"](path, path.stat().st_size)
    assert_released_is_right(released(monkeypatch))


def test_released_tokens_in_a_read_only_cache_get_a_warning(cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "text_v1/cache", cache_folder)
    (cache_folder / "drafts").write_text("a file, so that not even root can write")
    before = files_of(cache_folder)
    with logged() as lines, builds() as built:
        assert_released_is_right(released(monkeypatch))
    assert (built, files_of(cache_folder)) == ({}, before)
    assert "cannot be written" in lines[0]


# Versions of the tokenizer's library.


@pytest.fixture
def other_library(monkeypatch):
    """Stands in for a version that treats the space after a stripping token otherwise."""

    def switch():
        _parsed.cache_clear()
        real = Tokenizer.encode
        shifted = lambda self, texts: real(self, [x.replace("|> ", "|>_") for x in texts])  # noqa: E731
        monkeypatch.setattr(Tokenizer, "encode", shifted)

    yield switch
    _parsed.cache_clear()


def stripping(folder):
    tokens = [token | {"rstrip": True} for token in tiny_spec()["added_tokens"]]
    return write_tokenizer(folder, tiny_spec() | {"added_tokens": tokens})


def test_libraries_that_differ_are_never_mixed_within_a_source(tmp_path, other_library):
    def rows():
        texts = hg.sources.jsonl(tmp_path / "*.jsonl")
        source = hg.sources.tokenized(texts, tokenizer=stripping(tmp_path), eos=0, special="token")
        return [row["inputs"].tolist() for row in hg.Pack(source, seq_len=8)]

    write_jsonl(tmp_path / "0.jsonl", ["a<|pad|> b"])
    (before,) = rows()
    other_library()
    write_jsonl(tmp_path / "1.jsonl", ["a<|pad|> b"])
    first, second = rows()
    assert first == second != before


def test_released_tokens_of_a_stripping_tokenizer_are_used_for_all_files_or_none(
    tmp_path, cache_folder, other_library
):
    def make():
        texts = hg.sources.jsonl(tmp_path / "*.jsonl")
        return hg.sources.tokenized(texts, tokenizer=stripping(tmp_path), eos=0, special="token")

    write_jsonl(tmp_path / "0.jsonl", ["a<|pad|> b"])
    before, files = (source := make())[0]["tokens"].tolist(), source._dataset.tokens
    # As the release wrote it: version 1 in the header, another name, and no range checksums.
    name = cache_folder / files._entries.names[0]
    old = cache_folder / files._maker._released._name_in_version_1(files._maker._texts.shard(0))
    for suffix in ("", ".bin", ".idx"):
        name.with_suffix(suffix).rename(old.with_suffix(suffix))
    overwrite(old, 8, b"\1")
    shutil.rmtree(cache_folder / "manifests")
    other_library()
    with builds() as built:
        assert make()[0]["tokens"].tolist() == before
    assert not built
    write_jsonl(tmp_path / "1.jsonl", ["a<|pad|> b"])
    first, second = (each["tokens"].tolist() for each in make())
    assert first == second != before


def test_a_damaged_copy_of_a_hub_tokenizer_is_never_used(tmp_path, cache_folder, monkeypatch):
    import huggingface_hub

    def tokens():
        return hg.sources.tokenized(["qz"], tokenizer="lab/model", eos=None)[0]["tokens"].tolist()

    path = write_tokenizer(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **where: path)
    assert tokens() == encoder()("qz")
    (copy,) = cache_folder.glob("tokenizers/*.json")
    damaged = copy.read_text().replace('"q"', '"?!"').replace('"z"', '"q"').replace('"?!"', '"z"')
    copy.write_text(damaged)
    assert tokens() == encoder()("qz")
    copy.write_text(damaged)
    write_tokenizer(tmp_path, tiny_spec(50))
    with pytest.raises(hg.SourceError, match="damaged or edited.*Delete it"):
        tokens()
    copy.unlink()
    assert tokens() == encoder(tiny_spec(50))("qz")
