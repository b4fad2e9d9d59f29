"""The batches, states and cache of the second release.

A later release may write its states differently, add keys to `summary` and `describe`, and add
files to the cache. So states are only restored, and only the released keys and files are compared.
"""

import json
import re
import shutil

import pytest

import hostglobal as hg
from tests.release import streams_2
from tests.release.streams import SAVED_AFTER, STEPS, digests, mesh
from tests.release.streams_2 import FOLDER, IN_YAML, STREAMS, WORKING_DIRECTORY, open_stream

FROZEN = json.loads((FOLDER / "streams.json").read_text())
DATA = FOLDER / "data"
# The tokenizer of the stream that is left out exists only in the frozen cache.
NEED_NO_CACHE = [name for name in STREAMS if name != "tokenized_by_hub_name"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where the cache is. It starts empty."""
    monkeypatch.setenv("HOSTGLOBAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "cache"


@pytest.fixture
def released_cache(cache, tmp_path, monkeypatch):
    """A copy of the frozen cache, with the data at the paths and times that its entries name."""
    if not WORKING_DIRECTORY.exists():
        pytest.skip(f"the frozen entries are of files in {WORKING_DIRECTORY}")
    streams_2.lay_out(tmp_path)
    streams_2.copy_with_fixed_times(FOLDER / "cache", cache)
    monkeypatch.chdir(tmp_path)
    return cache


def files_in(folder):
    """Each file's time and content. The time shows a file that was written again unchanged."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def check_prepare_builds_nothing(*options):
    printed = streams_2.prepare(*options)
    assert re.search(r"\bindexed 0 files\b", printed), f"entries were built:\n{printed}"
    assert not re.search(r"\b(indexed|tokenized|packed) [1-9]", printed), printed


@pytest.mark.parametrize("name", NEED_NO_CACHE)
def test_a_stream_is_the_same_on_an_empty_cache_and_takes_the_old_state(name):
    frozen = FROZEN[name]
    source, loader = open_stream(name, DATA)
    with loader:
        assert digests(loader, STEPS) == frozen["batches"]
        loader.set_state(frozen["state"])
        saved_anew = json.loads(json.dumps(loader.get_state()))
        assert digests(loader, 4) == frozen["batches"][SAVED_AFTER:][:4]
        loader.set_state(saved_anew)
        assert digests(loader, 1) == [frozen["batches"][SAVED_AFTER]]
        assert streams_2.described(loader) == frozen["described"]
    if "fingerprint" in frozen:
        assert len(source) == frozen["length"]
        assert str(source.fingerprint) == frozen["fingerprint"]
    for key, value in frozen.get("summary", {}).items():
        assert source.summary[key] == value, key


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("parquet", "parquet_columns"),
        ("parquet", "jsonl"),
        ("tokenized", "tokenized_answers"),
        ("concat", "concat_answers"),
        ("fit_truncate", "fit_drop"),
        ("parquet_columns", "blocks_of_parquet"),
        ("blocks_of_jsonl_gz", "blocks_by_size"),
        ("weight_schedule", "batch_size_schedule"),
        ("wrapped_parquet", "wrapped_jsonl"),
    ],
)
def test_an_old_state_of_another_stream_is_refused(name, other):
    with open_stream(other, DATA)[1] as loader, pytest.raises(hg.StateError):
        loader.set_state(FROZEN[name]["state"])


def test_an_old_checkpoint_restores(tmp_path):
    import orbax.checkpoint as ocp

    folder = shutil.copytree(FOLDER / "checkpoint", tmp_path / "checkpoint")
    loaders = {name: open_stream(name, DATA)[1] for name in streams_2.CHECKPOINTED}
    with ocp.CheckpointManager(folder) as manager:
        items = {name: hg.checkpoint.Restore(loader) for name, loader in loaders.items()}
        manager.restore(SAVED_AFTER, args=ocp.args.Composite(**items))
    for name, loader in loaders.items():
        with loader:
            assert digests(loader, STEPS - SAVED_AFTER) == FROZEN[name]["batches"][SAVED_AFTER:]


def test_an_old_yaml_file_takes_the_old_states_on_the_old_cache(released_cache):
    config = hg.load_config(WORKING_DIRECTORY / "loaders.yaml")
    for name, (_, options) in IN_YAML.items():
        with config.loader(name, mesh=mesh(), with_valid="with_valid" in options) as loader:
            loader.set_state(FROZEN[name]["state"])
            assert digests(loader, 2) == FROZEN[name]["batches"][SAVED_AFTER:][:2], name


@pytest.mark.parametrize("has_manifests", [True, False])
def test_the_old_cache_is_used_as_it_is(has_manifests, released_cache):
    if not has_manifests:
        shutil.rmtree(released_cache / "manifests")
    before = files_in(released_cache)
    check_prepare_builds_nothing()  # first, since the loaders would build whatever is missing
    for name in IN_YAML:
        with open_stream(name, WORKING_DIRECTORY / "data")[1] as loader:
            assert digests(loader, 6) == FROZEN[name]["batches"][:6], name
    after = files_in(released_cache)
    assert [path for path in before if after.get(path) != before[path]] == []


def test_an_empty_cache_fails_that_check(released_cache):
    shutil.rmtree(released_cache)
    with pytest.raises(AssertionError, match="entries were built"):
        check_prepare_builds_nothing("--loader", "concat")
