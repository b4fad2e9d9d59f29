"""`hostglobal prepare` succeeds only if a run would build nothing."""

import os
import subprocess
import sys

import pytest

from hostglobal.cli import main
from tests.helpers import FIXTURES, eventually
from tests.io.cache import corpus
from tests.io.cache.corpus import HARMS, all_rows, assert_right, builds, documents, files_of


@pytest.fixture
def config(tmp_path):
    return str(corpus.write(tmp_path))


@pytest.mark.parametrize("harm", ["a flipped bit", "zeroed", "deleted"])
def test_check_finds_harm_to_any_file_and_prepare_mends_it(
    config, tmp_path, cache_folder, capsys, harm
):
    assert main(["prepare", config]) == main(["prepare", config, "--check"]) == 0
    assert "verified 6 entries" in capsys.readouterr().out
    intact = files_of(cache_folder)
    intact = {path: x for path, x in intact.items() if path.parent.name != "contents"}
    for path, content in intact.items():
        HARMS[harm](path, len(content))
        (cache_folder / "locks").unlink(missing_ok=True)  # a check must not even make this
        harmed, is_needed = files_of(cache_folder), path.parent.name != "manifests"
        with builds() as built:
            assert main(["prepare", config, "--check"]) == is_needed
        assert (built, files_of(cache_folder)) == ({}, harmed)
        assert (path.stem in capsys.readouterr().out) == is_needed
        assert main(["prepare", config]) == 0
        assert files_of(cache_folder).items() >= intact.items()
    with builds() as built:
        assert_right(documents(tmp_path))
        all_rows(documents(tmp_path))
    assert not built


def test_check_on_an_empty_cache_fails_and_leaves_it_empty(config, tmp_path, cache_folder, capsys):
    tfds = f"source={{kind: tfds, path: '{FIXTURES}/tfds/squares', split: train}}"
    for more in ([], ["--set", tfds]):
        assert main(["prepare", config, "--check", *more]) == 1
        assert "without --check" in capsys.readouterr().err
    assert not cache_folder.exists()


def test_prepare_says_what_it_built_again(config, cache_folder, capsys):
    main(["prepare", config])
    for path in cache_folder.glob("tokenized/*.bin"):
        path.unlink()
    assert main(["prepare", config]) == 0
    assert "indexed 0 files, tokenized 2, packed 0" in capsys.readouterr().out


def test_a_disk_that_fills_up_is_named_and_prepare_goes_on_later(config, tmp_path, cache_folder):
    script = (
        "import resource, sys; from hostglobal.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); sys.exit(main())"
    )
    done = subprocess.run([sys.executable, "-c", script, "prepare", config], capture_output=True)
    assert done.returncode == 1
    assert f"{cache_folder}/drafts cannot be written: File too large" in done.stderr.decode()
    assert list(cache_folder.glob("drafts/*")) == []
    with builds() as built:
        assert main(["prepare", config]) == 0
    assert built == {"tokenized": 2, "packed": 2}
    assert_right(documents(tmp_path))


def test_a_killed_builders_drafts_are_removed_and_a_live_ones_are_not(config, cache_folder):
    script = """
import threading
from hostglobal.cli import main
from hostglobal.data.text.encoding import Encoder
Encoder.encode = lambda *_: threading.Event().wait()
main()
"""
    with subprocess.Popen([sys.executable, "-c", script, "prepare", config]) as process:
        try:
            eventually(lambda: len(list(cache_folder.glob("drafts/*"))) == 3, 60)
            live = set(cache_folder.glob("drafts/*"))
            assert main(["prepare", config]) == 0
            assert set(cache_folder.glob("drafts/*")) == live
        finally:
            process.kill()
    recent, old = (cache_folder / f"drafts/another-machine-{i}" for i in range(2))
    of_a_release = cache_folder / f"tokenized/tmpabcd1234/{'0' * 32}.bin"
    of_a_release.parent.mkdir()
    for path in (recent, old, of_a_release):
        path.write_text("half")
        os.utime(path, None if path == recent else (0, 0))
    assert main(["prepare", config]) == 0
    assert list(cache_folder.glob("drafts/*")) == [recent]
    assert not of_a_release.parent.exists()
