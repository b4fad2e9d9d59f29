"""`hostglobal cache list` and `hostglobal cache remove`."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text.corpus import write_jsonl
from tests.helpers import FIXTURES
from tests.io.cache import corpus
from tests.io.cache.corpus import all_rows, assert_right, builds, documents, files_of
from tests.io.cache.test_checks import assert_released_is_right, released


def listed(capsys, *options):
    """The rows that `list` prints, each as its ID, kind, size, age and source."""
    capsys.readouterr()
    assert main(["cache", "list", *options]) == 0
    table, _, _ = capsys.readouterr().out.partition("\n\n")
    return [re.split(r"  +", line) for line in table.splitlines()[1:]]


def ids_of(kind, capsys):
    return [row[0] for row in listed(capsys) if row[1] == kind]


@pytest.fixture
def folder(tmp_path):
    """Two files, which have been indexed, tokenized and packed."""
    folder = corpus.write(tmp_path).parent
    all_rows(documents(folder))
    return folder


def test_the_list_has_each_steps_kind_size_age_and_source(folder, cache_folder, capsys):
    three_days_ago = time.time() - 3.5 * 86_400
    for path in files_of(cache_folder):
        os.utime(path, (three_days_ago, three_days_ago))
    before = files_of(cache_folder)

    rows = listed(capsys)
    source = f"{folder}/0.jsonl and 1 more"
    assert [(kind, age, source) for _, kind, _, age, source in rows] == [
        ("jsonl", "3 d", source),
        ("packed", "3 d", source),
        ("tokenized", "3 d", source),
        ("contents", "3 d", "(not recorded)"),
    ]
    checksums = sum(map(len, files_of(cache_folder / "contents").values()))
    assert rows[-1][2] == f"{checksums} B"
    assert files_of(cache_folder) == before


def test_a_cache_that_is_not_there_is_empty_and_stays_so(tmp_path, capsys):
    assert main(["cache", "list", "--cache", str(tmp_path / "none")]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/none is empty.\n"
    assert not (tmp_path / "none").exists()


def test_the_next_run_builds_just_what_was_removed(folder, cache_folder, capsys):
    assert main(["cache", "remove", *ids_of("tokenized", capsys)]) == 0
    assert files_of(cache_folder / "tokenized") == {}
    assert [row[1] for row in listed(capsys)] == ["jsonl", "packed", "contents"]
    with builds() as built:
        assert_right(documents(folder))
        all_rows(documents(folder))
    assert built == {"tokenized": 2}


def test_what_another_item_uses_too_is_kept(folder, capsys):
    (old,) = ids_of("tokenized", capsys)
    write_jsonl(folder / "2.jsonl", corpus.RECORDS[:2])
    documents(folder)
    assert main(["cache", "remove", old]) == 0
    assert "which other items use too" in capsys.readouterr().out
    with builds() as built:
        assert len(list(documents(folder))) == 26
    assert not built


@pytest.mark.parametrize("wrong", ["0123456789", "1e10", "", "tokenized", "../0.jsonl", "/", "*"])
def test_a_wrong_id_removes_nothing(folder, capsys, wrong):
    before = files_of(folder)
    assert main(["cache", "remove", *ids_of("packed", capsys), wrong]) == 1
    assert f"has nothing with the ID {wrong!r}, so nothing was removed" in capsys.readouterr().err
    assert files_of(folder) == before


def test_checksums_go_only_with_all_the_rest_and_others_files_never(folder, cache_folder, capsys):
    (cache_folder / "jsonl/notes.txt").write_text("not ours")
    outside = folder / "outside" / ("0" * 32)
    outside.parent.mkdir()
    outside.write_text("not in the cache")
    (cache_folder / "linked").symlink_to(outside.parent)

    assert main(["cache", "remove", *ids_of("contents", capsys)]) == 1
    assert "together with all the rest" in capsys.readouterr().err
    assert main(["cache", "remove", *(row[0] for row in listed(capsys))]) == 0
    assert list(files_of(cache_folder).values()) == [b"not ours"]
    assert outside.exists()


def test_data_that_is_named_by_hashes_is_not_taken_for_the_caches(folder, cache_folder, capsys):
    kinds = [row[1] for row in listed(capsys)]
    names = [f"cats/{'0' * 32}", f"cats/{'1' * 32}.bin", f"jsonl/{'2' * 32}.jpg"]
    (cache_folder / "cats").mkdir()
    for name in names:
        (cache_folder / name).write_text("a photo")

    rows = listed(capsys)
    assert [row[1] for row in rows] == kinds
    assert main(["cache", "remove", *(row[0] for row in rows)]) == 0
    assert set(files_of(cache_folder)) == {cache_folder / name for name in names}


def test_tokens_on_another_disk_are_listed_and_removed(folder, cache_folder, capsys):
    sizes = [row[2] for row in listed(capsys)]
    disk = (cache_folder / "tokenized").rename(folder / "disk")
    (cache_folder / "tokenized").symlink_to(disk)

    rows = listed(capsys)
    assert [row[2] for row in rows] == sizes
    assert main(["cache", "remove", *(row[0] for row in rows)]) == 0
    assert files_of(disk) == {}


def test_the_samples_of_functions_go_only_with_all_the_rest(folder, capsys):
    hg.sources.jsonl(folder / "0.jsonl").map(dict, version=1)
    assert main(["cache", "remove", *ids_of("checks", capsys)]) == 1
    assert "by which a changed function is noticed" in capsys.readouterr().err


def test_an_unset_variable_does_not_stand_for_the_default_cache(folder, capsys):
    assert main(["cache", "remove", "--cache", "", *ids_of("packed", capsys)]) == 1
    assert "--cache is empty" in capsys.readouterr().err


def test_what_a_release_wrote_is_listed_by_kind_and_can_be_removed(
    cache_folder, capsys, monkeypatch
):
    shutil.copytree(FIXTURES / "text_v1/cache", cache_folder)
    kinds = sorted(path.name for path in cache_folder.iterdir())
    assert [row[1] for row in listed(capsys)] == kinds

    manifest_count = len(files_of(cache_folder / "manifests"))
    assert main(["cache", "remove", *ids_of("tokenized", capsys)]) == 0
    assert files_of(cache_folder / "tokenized") == {}
    assert len(files_of(cache_folder / "manifests")) == manifest_count - 1
    with builds() as built:
        assert_released_is_right(released(monkeypatch))
    assert built == {"tokenized": 1}


def test_tokens_that_were_adopted_from_a_release_go_with_their_source(
    cache_folder, capsys, monkeypatch
):
    shutil.copytree(FIXTURES / "text_v1/cache", cache_folder)
    released(monkeypatch)
    (tokens,) = ids_of("tokenized", capsys)
    assert main(["cache", "remove", tokens]) == 0
    assert files_of(cache_folder / "tokenized") == {}


def test_it_loads_no_jax(folder):
    script = (
        "import sys; from hostglobal.cli import main; "
        "print(main(['cache', 'list']), main(['cache', 'remove', 'x']), 'jax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("0 1 False\n")
