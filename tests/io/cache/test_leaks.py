"""Who can read the cache, and what a killed process leaves behind."""

import os
import signal
import stat
import subprocess
import sys
import tempfile

import pytest

import hostglobal as hg
from hostglobal.io.cache import temporary
from tests.data.text.corpus import PARAGRAPHS, write_jsonl, write_tokenizer
from tests.io.cache.corpus import files_of


@pytest.fixture
def data(tmp_path):
    umask = os.umask(0o022)
    (tmp_path / "data").mkdir()
    write_tokenizer(tmp_path)
    yield write_jsonl(tmp_path / "data/0.jsonl", PARAGRAPHS[:4])
    os.umask(umask)


def fill_cache(data):
    texts = hg.sources.jsonl(data.parent).filter([("text", "!=", "")])
    tokenizer = data.parents[1] / "tokenizer.json"
    documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0, keep=["text"])
    hg.Pack(documents, seq_len=16, keep=["text"])[0]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [
        (0o644, 0o755, 0o644),
        (0o444, 0o711, 0o644),
        (0o600, 0o755, 0o600),
        (0o640, 0o755, 0o640),
        (0o644, 0o700, 0o600),
        (0o644, 0o750, 0o640),
    ],
)
def test_an_entry_is_as_open_as_its_source_and_no_more(data, cache_folder, file, folder, expected):
    data.chmod(file)
    data.parent.chmod(folder)
    fill_cache(data)
    entries = files_of(cache_folder)
    assert {"jsonl", "views", "tokenized", "packed"} <= {path.parent.name for path in entries}
    assert set(map(mode_of, entries)) == {expected}


def test_one_private_file_makes_only_what_has_its_data_private(data, cache_folder):
    write_jsonl(data.with_name("1.jsonl"), PARAGRAPHS[4:8]).chmod(0o600)
    fill_cache(data)
    assert sorted(map(mode_of, cache_folder.glob("tokenized/*.bin"))) == [0o600, 0o644]
    assert set(map(mode_of, cache_folder.glob("manifests/*"))) == {0o600}


def test_an_entry_takes_the_group_that_may_read_its_source(data, cache_folder):
    others = [12345] if os.geteuid() == 0 else list(set(os.getgroups()) - {os.getegid()})
    if not others:
        pytest.skip("this user is in only one group")
    os.chown(data, -1, others[0])
    data.chmod(0o640)
    fill_cache(data)
    found = {(mode_of(path), path.stat().st_gid) for path in files_of(cache_folder)}
    assert found == {(0o640, others[0])}


def test_the_default_cache_is_private_even_if_it_was_open(data, tmp_path, monkeypatch):
    monkeypatch.delenv("HOSTGLOBAL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    for _ in range(2):
        fill_cache(data)
        assert mode_of(tmp_path / "home/hostglobal") == 0o700
        (tmp_path / "home/hostglobal").chmod(0o755)


def test_the_next_start_removes_a_killed_processs_tokens_and_not_a_live_ones(
    data, tmp_path, monkeypatch
):
    def start():
        temporary.clean_up_at_start.cache_clear()
        hg.sources.jsonl(data)

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    program = (
        "import hostglobal as hg\n"
        "kept = hg.sources.tokenized(['a b'], tokenizer='tokenizer.json', eos=0)\n"
        "input('tokenized\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline() == b"tokenized\n"
        start()
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert list(scratch.rglob("*.bin"))
    start()
    assert list(scratch.iterdir()) == []
