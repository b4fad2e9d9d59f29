"""A warm start does no work for each row group, and a new file costs nothing for the old ones."""

import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.formats.arrow import block_sizes, by_block
from hostglobal.data.sources.source import dataset_of
from hostglobal.io.cache import long_summaries, manifests
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Entries, Kind, Recipe
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.local import LocalFile
from tests.helpers import FIXTURES
from tests.io.cache.corpus import HARMS, files_of
from tests.io.cache.test_entries import freeze_stamps

GROUPS = 20  # in a file, which is enough to be abridged


def write_parquet(folder, number, groups=GROUPS):
    """Each row group has two rows, and ids count on from file to file."""
    ids = np.arange(2 * groups) + number * 2 * groups
    columns = {"id": ids, "score": ids % 4, "text": [f"the text {i}" for i in ids]}
    folder.mkdir(exist_ok=True)
    parquet.write_table(pa.table(columns), folder / f"{number:02}.parquet", row_group_size=2)


def filtered(paths):
    """Keeps the ids 1, 2, 3, 5, 6, 7 and so on: one row of a group, and then two."""
    return hg.sources.parquet(paths).filter([("score", ">=", 1)])


def packed(paths):
    train = filtered(paths).split({"train": 0.9, "eval": 0.1}, by="id")["train"]
    tokens = hg.sources.tokenized(train, tokenizer=FIXTURES / "text_v1/tokenizer.json", eos=0)
    return hg.Pack(tokens, seq_len=16)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Three files, which count as a corpus too large to join its lists of blocks unasked."""
    monkeypatch.setattr(by_block, "_FEW_BLOCKS", 0)
    for number in range(3):
        write_parquet(tmp_path / "data", number)
    return tmp_path / "data"


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_warm_start_parses_as_much_for_many_row_groups_as_for_few(data, tmp_path):
    def values_in(value):
        if isinstance(value, dict):
            value = list(value.values())
        return 1 + sum(map(values_in, value)) if isinstance(value, list) else 1

    def values_parsed_at_a_warm_start(folder):
        mesh = hg.make_mesh({"data": -1})
        packed(folder)
        with (
            spy(json, "loads") as loads,
            spy(long_summaries.Table, "read") as table_reads,
            hg.Loader(packed(folder), batch_size=8, mesh=mesh, remainder="drop") as loader,
        ):
            next(loader)
        assert not table_reads.called
        return sum(values_in(json.loads(call.args[0])) for call in loads.call_args_list)

    for number in range(3):
        write_parquet(tmp_path / "more", number, groups=3 * GROUPS)
    assert values_parsed_at_a_warm_start(data) == values_parsed_at_a_warm_start(tmp_path / "more")


def test_reading_one_file_unpacks_only_that_files_row_groups(data):
    filtered(data)
    with spy(long_summaries, "unpack") as unpack:
        source = filtered(data)
        assert [source[30]["id"], source[59]["id"]] == [41, 79]
    assert unpack.call_count == 1


def assert_blocks_are_right(source):
    assert source.read_batch([89, 0, 45])["id"].tolist() == [119, 1, 61]
    assert dataset_of(source).blocks.rows.tolist() == [1, 2] * 30
    assert source.read_batch([89, 0, 45])["id"].tolist() == [119, 1, 61]


def test_blocks_are_the_same_cold_warm_and_in_a_copy(data):
    assert_blocks_are_right(filtered(data))
    assert_blocks_are_right(filtered(data))
    assert_blocks_are_right(pickle.loads(pickle.dumps(filtered(data))))


@pytest.mark.parametrize("harm", ["a flipped bit", "cut", "deleted"])
@pytest.mark.parametrize("folders", ["manifests", "*"])
def test_a_manifest_that_is_lost_during_a_run_changes_no_block(data, cache_folder, harm, folders):
    filtered(data)
    source = filtered(data)
    for path in cache_folder.glob(f"{folders}/*"):
        HARMS[harm](path, path.stat().st_size)
    assert_blocks_are_right(source)


def test_a_new_file_is_the_only_one_whose_entries_are_looked_for(data, monkeypatch):
    monkeypatch.setattr(manifests, "_LEAST_POINTED_ON_DISK", 2)
    filtered(data)
    write_parquet(data, 3)
    with spy(Entries, "look") as look, spy(long_summaries, "unpack") as unpack:
        filtered(data)
    assert {call.args[1] for call in look.call_args_list} == {3}
    assert unpack.call_count < 6  # all are the new file's
    assert dataset_of(filtered(data)).blocks.rows.tolist() == [1, 2] * 40


def test_adding_a_file_reads_no_old_one(tmp_path, monkeypatch):
    """Not even to measure how far row groups swell, which these are large enough to need."""
    monkeypatch.setattr(manifests, "_LEAST_POINTED_ON_DISK", 2)
    monkeypatch.setattr(block_sizes, "_NEGLIGIBLE_BYTES", 0)
    data = tmp_path / "data"
    for number in range(3):
        write_parquet(data, number, groups=4)
    packed(data)
    write_parquet(data, 3, groups=4)
    with spy(LocalFile, "read") as read:
        packed(data)
        packed(data)
    names = {call.args[0].name for call in read.call_args_list}
    assert {name for name in names if name.endswith(".parquet")} == {str(data / "03.parquet")}


def test_a_released_manifest_of_long_summaries_is_used_and_then_superseded(
    cache_folder, monkeypatch
):
    frozen = FIXTURES / "manifests_v1"
    shutil.copytree(frozen / "cache", cache_folder)
    freeze_stamps(monkeypatch)
    monkeypatch.setattr(Entries, "build", None)
    monkeypatch.setattr(Entries, "look", None)
    assert_blocks_are_right(filtered(frozen / "data"))

    monkeypatch.setattr(manifests, "find_released", None)
    assert_blocks_are_right(filtered(frozen / "data"))


def test_a_frozen_manifest_of_version_2_is_used_as_it_is(cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "manifests_v1/cache", cache_folder)
    shutil.rmtree(cache_folder / "manifests")
    shutil.copytree(FIXTURES / "manifests_v2", cache_folder / "manifests")
    before = files_of(cache_folder)
    freeze_stamps(monkeypatch)
    monkeypatch.setattr(Entries, "build", None)
    monkeypatch.setattr(Entries, "look", None)
    monkeypatch.setattr(manifests, "_LEAST_POINTED_ON_DISK", 2)
    paths = sorted((FIXTURES / "manifests_v1/data").iterdir())
    assert_blocks_are_right(filtered(paths))
    assert files_of(cache_folder) == before

    # Its pointers lead to it from a source that has only some of its files.
    assert dataset_of(filtered(paths[:2])).blocks.rows.tolist() == [1, 2] * 20


@pytest.mark.parametrize("change", ["added", "removed", "replaced"])
def test_any_one_file_may_change_and_the_manifest_is_still_found(change, monkeypatch):
    """Whichever file has the lowest name, and so has a pointer."""
    monkeypatch.setattr(manifests, "_LEAST_POINTED_ON_DISK", 2)
    kind = Kind("squares")
    lowest, *others = sorted(range(6), key=kind.name_of)
    before, after = {
        "added": (others, [*others, lowest]),
        "removed": ([lowest, *others], others),
        "replaced": ([lowest, *others], [7, *others]),
    }[change]

    def squares(keys):
        recipe = Recipe(kind, keys, lambda number, _: ({"square": keys[number] ** 2}, b""))
        return [summary["square"] for summary in build(recipe).summaries]

    squares(before)
    with spy(Store, "read") as read:
        assert squares(after) == [key**2 for key in after]
    names = {call.args[1] for call in read.call_args_list}
    assert not names & set(map(kind.name_of, others))
