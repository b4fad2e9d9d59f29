"""A file that is replaced by another with its size and its time, as in container images."""

import os
import shutil

import pytest

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.io.cache import replacements
from tests.data.text.corpus import encoder, write_jsonl, write_tokenizer
from tests.helpers import FIXTURES, eventually, logged
from tests.io.cache.corpus import builds, files_of

IN_2023 = 1_700_000_000


def install(path, texts, time=IN_2023):
    """Writes a file as unpacking an image does: it has the time that it is given."""
    before = path.stat().st_ctime_ns if path.exists() else None
    write_jsonl(path, texts)
    eventually(lambda: os.utime(path, (time, time)) or path.stat().st_ctime_ns != before)


def assert_tokens_are_of(texts, folder):
    records = hg.sources.jsonl(folder / "*.jsonl")
    documents = hg.sources.tokenized(records, tokenizer=folder / "tokenizer.json", eos=None)
    assert [each["tokens"].tolist() for each in documents] == list(map(encoder(), texts))


@pytest.fixture
def folder(tmp_path):
    install(tmp_path / "0.jsonl", ["the cat"])
    install(tmp_path / "1.jsonl", ["a mat"])
    write_tokenizer(tmp_path)
    assert_tokens_are_of(["the cat", "a mat"], tmp_path)
    return tmp_path


def test_each_version_of_a_file_has_its_own_tokens_and_is_tokenized_once(folder):
    with builds() as built:
        for text in ["the dog", "the cat", "the hen", "the dog"]:
            install(folder / "0.jsonl", [text])
            assert_tokens_are_of([text, "a mat"], folder)
    assert built == {"indexed": 2, "tokenized": 2}


def test_another_hosts_copy_builds_nothing_and_is_read_only_at_its_first_start(folder, monkeypatch):
    install(folder / "0.jsonl", ["the cat"])
    with builds() as built:
        assert_tokens_are_of(["the cat", "a mat"], folder)
        monkeypatch.delattr(replacements, "_checksum")
        assert_tokens_are_of(["the cat", "a mat"], folder)
    assert not built


def test_entries_from_before_contents_were_recorded_are_used_and_then_guarded(folder, cache_folder):
    shutil.rmtree(cache_folder / "contents")
    with builds() as built:
        assert_tokens_are_of(["the cat", "a mat"], folder)
    assert not built
    install(folder / "0.jsonl", ["the dog"])
    assert_tokens_are_of(["the dog", "a mat"], folder)


def test_a_read_only_cache_serves_a_copy_in_silence_and_not_a_replacement(folder, cache_folder):
    shutil.rmtree(cache_folder / "drafts")
    (cache_folder / "drafts").write_text("a file, so that not even root can write")
    install(folder / "0.jsonl", ["the cat"])
    with logged() as lines:
        assert_tokens_are_of(["the cat", "a mat"], folder)
    assert lines == []
    install(folder / "0.jsonl", ["the dog"])
    assert_tokens_are_of(["the dog", "a mat"], folder)


@pytest.mark.parametrize(("time", "row"), [(0, 5), (IN_2023, 0), (IN_2023, 99)])
def test_a_large_source_is_read_whole_if_its_time_is_a_placeholder_and_else_in_pieces(
    tmp_path, monkeypatch, time, row
):
    monkeypatch.setattr(replacements, "_READ_WHOLE", 0)
    monkeypatch.setattr(replacements, "_PIECE_BYTES", 32)
    texts = ["cat"] * 100
    for _ in range(2):
        install(tmp_path / "0.jsonl", texts, time)
        cats = hg.sources.jsonl(tmp_path / "0.jsonl").filter([("text", "==", "cat")])
        assert len(cats) == texts.count("cat")
        texts[row] = "dog"


def test_prepare_finds_a_replacement_and_a_check_writes_nothing(folder, cache_folder, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # so that it is put back afterwards
    config = folder / "run.yaml"
    steps = "[tokenize: {tokenizer: tokenizer.json, eos: null}]"
    config.write_text(f"source: {{kind: jsonl, paths: '*.jsonl', then: {steps}}}")
    install(folder / "0.jsonl", ["the dog"])
    before = files_of(cache_folder)
    assert main(["prepare", str(config), "--check"]) == 1
    assert files_of(cache_folder) == before

    assert main(["prepare", str(config), "--share", "0/1", "--workers", "1"]) == 0
    with builds() as built:
        assert_tokens_are_of(["the dog", "a mat"], folder)
    assert not built


def test_frozen_checksums_of_version_1_still_show_a_replacement(
    tmp_path, cache_folder, monkeypatch
):
    """The fixture is never edited. It was made of a file with the text "the cat"."""
    shutil.copytree(FIXTURES / "contents_v1", cache_folder)
    monkeypatch.chdir(tmp_path)
    for text, entries_built in (("the cat", {}), ("the dog", {"indexed": 1})):
        install(tmp_path / "0.jsonl", [text])
        with builds() as built:
            assert list(hg.sources.jsonl("/proc/self/cwd/0.jsonl")) == [{"text": text}]
        assert built == entries_built
