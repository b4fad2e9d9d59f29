"""What the dataset core promises of every view, whatever it does."""

import gc
import pickle
import weakref

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.dataset import Shard
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.view import View
from tests.data.views import data


def unchanged(example):
    return example


VIEWS = {
    "slice": lambda source: source[3:30:2],
    "select": lambda source: source.select([1, 1, 25]),
    "reordered": lambda source: source.select([25, 1, 7]),
    "filter": lambda source: source.filter([("id", ">", 4)]),
    "split": lambda source: source.split({"a": 0.5, "b": 0.5}, by=None)["a"],
    "concat": lambda source: hg.sources.concat([source[:5], source[20:]]),
    "zip": lambda source: hg.sources.zip([source, source]),
    "map": lambda source: source.map(unchanged, version=1),
    "windows": lambda source: source.windows(2),
    "pack": lambda source: hg.Pack(source, seq_len=8, mask=False),
}


@pytest.fixture
def ids_and_tokens(tmp_path):
    data.write(tmp_path, "parquet")
    return hg.sources.parquet(tmp_path / "*.parquet", columns=["id", "tokens"])


@pytest.mark.parametrize("name", VIEWS)
def test_a_used_view_keeps_its_source_alive_no_longer_than_itself(name):
    ids = np.arange(48)
    is_alive = weakref.ref(ids)
    gc.disable()
    try:
        view = VIEWS[name](hg.sources.of({"id": ids, "tokens": np.ones((48, 3), int)}))
        assert view[0] and view.fingerprint
        assert dataset_of(view).shards[0].key is None
        del ids, view
        assert is_alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_files_takes_plain_pickling(name, ids_and_tokens):
    view = VIEWS[name](ids_and_tokens)
    assert repr(pickle.loads(pickle.dumps(view))[1]) == repr(view[1])


@pytest.mark.parametrize("name", sorted(VIEWS.keys() - {"reordered"}))
def test_the_blocks_of_a_views_shards_are_those_of_the_view(name, ids_and_tokens):
    dataset = dataset_of(VIEWS[name](ids_and_tokens))
    starts = [shard.start + cut for shard in dataset.shards for cut in shard.block_cuts()]
    assert starts == dataset.blocks.starts.tolist()
    assert dataset.blocks.rows.sum() == len(dataset)


def test_a_new_view_inherits_no_key_and_no_count_of_tokens(ids_and_tokens):
    class Bare(View):
        identity = None

        def fetch(self, indices, epochs):
            return self.sources[0].fetch(indices, epochs)

    rows = dataset_of(VIEWS["pack"](ids_and_tokens))
    view = Bare([rows])
    assert rows.token_count and rows.shards[0].key
    assert (view.token_count, view.tokens, view.shards[0].key) == (None, None, None)
    assert view.origins(np.array([2])) == rows.origins(np.array([2]))


def test_groups_cost_nothing_for_the_files_that_they_are_not_in(tmp_path, monkeypatch):
    def shards_touched(files):
        folder = tmp_path / str(files)
        folder.mkdir()
        for number in range(files):
            parquet.write_table(pyarrow.table({"group": [number]}), folder / f"{number:02}.parquet")
        source = hg.sources.parquet(folder)
        source.groups("group")

        touched = []
        with monkeypatch.context() as patch:
            real = Shard.__init__
            patch.setattr(Shard, "__init__", lambda *args: touched.append(1) or real(*args))
            for group in map(dataset_of, source.groups("group").values()):
                assert group.identity.metadata_digest
                assert group.blocks.rows.tolist() == [1]
        return len(touched)

    assert shards_touched(24) == 3 * shards_touched(8)
