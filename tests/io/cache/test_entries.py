"""Entries that any number of processes build, and `hostglobal prepare`."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.data.formats.records import by_record
from tests import writers
from tests.helpers import COMMAND, FIXTURES, eventually, logged
from tests.writers import id_of

FINGERPRINTS = {
    "jsonl.gz": "47d404a7565ce3b8669a476330c4110b",
    "tar": "06d033ece6645de5a2a3155b3dda7b4d",
    "tfrecord": "06d033ece6645de56e3d3c7955ab929f",
    "idx": "06d033ece6645de575fb0807d48e4cea",
    "parquet": "600ca8137b4b35c286aee789a403cd18",
}


def ids(folder, suffix="jsonl"):
    return [id_of(example) for example in writers.read(folder, suffix)]


@pytest.fixture
def scans(monkeypatch):
    found, real = [], by_record._index
    monkeypatch.setattr(by_record, "_index", lambda *args: found.append(args[1]) or real(*args))
    return found


def test_only_a_new_or_changed_file_is_indexed(tmp_path, scans):
    folder = writers.write(tmp_path / "data", "jsonl")
    assert ids(folder) == ids(folder) == list(range(48))
    assert sorted(scans) == [0, 1, 2]
    writers.write_jsonl(folder / "00001.jsonl", [7, 8])
    writers.write_jsonl(folder / "00003.jsonl", [9])
    assert ids(folder) == [*range(20), 7, 8, *range(27, 48), 9]
    assert sorted(scans[3:]) == [1, 3]
    assert len(list(folder.iterdir())) == 4  # nothing is written beside the data


@pytest.mark.parametrize("which", ["tars", "manifests", "*"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path, content: path.unlink(),
        lambda path, content: path.write_bytes(content[: len(content) // 2]),
        lambda path, content: path.write_bytes(content[:30] + b"?" + content[31:]),
        lambda path, content: path.write_bytes(content[:-20] + b"?" + content[-19:]),
    ],
)
def test_a_cache_that_is_pruned_or_damaged_mends_itself(tmp_path, cache_folder, which, damage):
    folder = writers.write(tmp_path / "data", "tar")
    expected = list(writers.read(folder, "tar"))
    for path in cache_folder.glob(f"{which}/*"):
        damage(path, path.read_bytes())
    source = writers.read(folder, "tar")
    assert source.read_batch(range(48))["__key__"].tolist() == [x["__key__"] for x in expected]
    assert list(source) == expected


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, cache_folder, caplog):
    cache_folder.write_text("a file, where a folder should be")
    assert ids(writers.write(tmp_path / "data", "jsonl")) == list(range(48))
    assert "HOSTGLOBAL_CACHE" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl.gz", "tar", "tfrecord", "idx", "parquet"])
def test_frozen_entries_of_version_1_are_used_as_they_are(
    tmp_path, cache_folder, monkeypatch, suffix
):
    shutil.copytree(FIXTURES / "cache_v1/cache", cache_folder)
    source = frozen_source(monkeypatch, suffix)
    assert [id_of(example) for example in source] == [0, 1, 2]
    assert sorted(cache_folder.rglob("*")) == [
        cache_folder / path.relative_to(FIXTURES / "cache_v1/cache")
        for path in sorted((FIXTURES / "cache_v1/cache").rglob("*"))
    ]
    assert str(source.fingerprint) + source.fingerprint.sample == FINGERPRINTS[suffix]


def freeze_stamps(monkeypatch):
    """Files get the stamps of no folder and no time."""
    from hostglobal.io.storage.local import LocalFile

    def stamped(self, path, **options):
        real(self, path, is_cached=True)
        self.stamp = self.stamp._replace(location=os.path.basename(path), version=0)

    real = LocalFile.__init__
    monkeypatch.setattr(LocalFile, "__init__", stamped)


def frozen_source(monkeypatch, suffix):
    freeze_stamps(monkeypatch)
    return writers.read(FIXTURES / "cache_v1/data", suffix)


@pytest.mark.program
def test_processes_share_the_work_and_a_killed_one_loses_nothing(tmp_path, cache_folder, capsys):
    line = b'{"id": 0, "text": "%s"}\n' % (b"x" * 50)
    for number in range(60):
        (tmp_path / f"{number:02}.jsonl").write_bytes(line.replace(b"0", b"%d" % number) * 10_000)
    (config := tmp_path / "run.yaml").write_text("source: {kind: jsonl, paths: '*.jsonl'}")
    runs = [
        subprocess.Popen([*COMMAND, "prepare", config], stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    try:
        eventually(lambda: len(list(cache_folder.glob("jsonl/*"))) >= 10, seconds=120)
        runs[0].kill()
        outputs = [run.communicate(timeout=120)[0] for run in runs]
    finally:
        for run in runs:
            run.kill()
    assert [run.returncode for run in runs] == [-9, 0, 0]
    built = [int(re.search(r"indexed (\d+) files", text)[1]) for text in outputs[1:]]
    assert sum(built) < 80
    assert main(["prepare", str(config)]) == 0
    summary = capsys.readouterr().out
    assert "source: 600,000 examples in 60 files" in summary
    assert "indexed 0 files" in summary
    found = hg.sources.jsonl(tmp_path / "*.jsonl").read_batch(np.arange(60) * 10_000 + 9_999)
    assert found["id"].tolist() == list(range(60))


def test_prepare_indexes_tfrecords_and_says_if_nothing_is_kept(tmp_path, cache_folder, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(f"source: {{kind: tfds, path: '{FIXTURES}/tfds/squares', split: train}}")
    assert main(["prepare", str(config)]) == 0
    assert "indexed 3 files" in capsys.readouterr().out
    shutil.rmtree(cache_folder)
    cache_folder.write_text("a file, where a folder should be")
    assert main(["prepare", str(config)]) == 1
    assert "nothing could be kept" in capsys.readouterr().err


def test_hosts_that_build_with_no_shared_cache_are_told_of_prepare(run_hosts, tmp_path):
    def host():
        import jax

        before = os.environ.copy()
        os.environ.pop("HOSTGLOBAL_CACHE", None)
        os.environ["XDG_CACHE_HOME"] = str(tmp_path / f"home-{jax.process_index()}")
        with logged() as lines:
            ids(folder), ids(folder)
        os.environ.clear()
        os.environ.update(before)
        return lines

    folder = writers.write(tmp_path / "data", "jsonl")
    for (line,) in run_hosts(host):
        assert "hostglobal prepare" in line
