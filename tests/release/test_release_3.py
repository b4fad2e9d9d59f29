"""The batches, states, cache and results of the third release.

A later release may write its states differently, add keys to `summary` and `describe`, and add
files to the cache. So states are only restored, and only the released keys and files are compared.
"""

import json
import re
import shutil
import types

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.integrations import maxtext, trainers
from tests.helpers import logged
from tests.release import streams_2, streams_3
from tests.release.streams import SAVED_AFTER, STEPS, digests, mesh
from tests.release.streams_2 import WORKING_DIRECTORY
from tests.release.streams_3 import FOLDER, STREAMS, WERE_WRONG, WITH_OLD_RULES, load

FROZEN = json.loads((FOLDER / "streams.json").read_text())
DATA = WORKING_DIRECTORY / "data"
HAVE_STAGES = ("many_stages", "mix_by_tokens")


@pytest.fixture(autouse=True)
def data_in_place(tmp_path, monkeypatch):
    """The data is at the paths and times that the frozen entries name."""
    streams_3.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def released_cache(cache_folder):
    streams_2.copy_with_fixed_times(FOLDER / "cache", cache_folder)
    return cache_folder


@pytest.fixture(params=["empty cache", "released cache"])
def either_cache(request):
    if request.param == "released cache":
        request.getfixturevalue("released_cache")


def check_goes_on(loader, name):
    """The loader takes the old state and gives the old batches, also after it saves anew."""
    frozen = FROZEN[name]
    rest = frozen["batches"][SAVED_AFTER:]
    loader.set_state(frozen["state"])
    assert digests(loader, 2) == rest[:2], name
    saved_anew = json.loads(json.dumps(loader.get_state()))
    assert digests(loader, len(rest) - 2) == rest[2:], name
    loader.set_state(saved_anew)
    assert digests(loader, 1) == [rest[2]], name


@pytest.mark.parametrize("name", STREAMS)
def test_an_old_state_gives_its_old_batches_on_an_empty_cache(name):
    frozen = FROZEN[name]
    make, options = STREAMS[name]
    source = make(DATA)
    # With no state to say so, a mix of several stages needs an edit to have its old order.
    from_the_start = make(DATA, exact=False) if name in HAVE_STAGES else source
    with load(from_the_start, options) as loader:
        assert digests(loader, STEPS) == frozen["batches"]
    with load(source, options) as loader:
        check_goes_on(loader, name)
        assert streams_2.described(loader) == frozen["described"]
    if "fingerprint" in frozen:
        assert len(source) == frozen["length"]
        assert str(source.fingerprint) == frozen["fingerprint"]
    for key, value in frozen["summary"].items():
        assert source.summary[key] == value, key


def test_a_new_run_of_many_stages_is_what_exact_gave():
    with streams_3.open_stream("many_stages", DATA) as loader:
        assert digests(loader, STEPS) == FROZEN["many_exact_stages"]["batches"]


def test_the_old_cache_is_used_and_nothing_is_tokenized_again(released_cache):
    def stored():
        files = [path for path in released_cache.rglob("*") if path.is_file()]
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}

    before = stored()
    for name in STREAMS:
        with streams_3.open_stream(name, DATA) as loader:
            check_goes_on(loader, name)
    for name, (make, edit) in WITH_OLD_RULES.items():
        with load(make(DATA, **edit)) as loader:
            check_goes_on(loader, name)
    after = stored()
    assert [path for path in before if after.get(path) != before[path]] == []
    assert [path for path in after if path.suffix == ".bin" and path not in before] == []


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("name", WITH_OLD_RULES)
def test_where_a_default_has_changed_the_error_names_the_edit_that_goes_on(name):
    make, edit = WITH_OLD_RULES[name]
    (argument,) = edit
    with pytest.raises(hg.HostGlobalError, match=f"{argument}="), load(make(DATA)) as loader:
        loader.set_state(FROZEN[name]["state"])
    with load(make(DATA, **edit)) as loader:
        check_goes_on(loader, name)


@pytest.mark.parametrize("name", WERE_WRONG)
def test_where_the_examples_were_wrong_a_run_goes_on_with_the_right_ones(
    name, released_cache, tmp_path
):
    make, options = WERE_WRONG[name]
    with load(make(DATA), options) as loader, pytest.raises(hg.StateError) as refusal:
        loader.set_state(FROZEN[name]["state"])
    allow = re.search(r"changed-data:\w+", str(refusal.value))[0]
    with load(make(DATA), options, allow=allow) as loader:
        loader.set_state(FROZEN[name]["state"])
        resumed = digests(loader, STEPS - SAVED_AFTER)

    # The oracle is a new run that has never seen the old entries.
    hg.configure(cache=tmp_path / "empty")
    with load(make(DATA), options) as loader:
        assert resumed == digests(loader, STEPS)[SAVED_AFTER:]
    assert resumed != FROZEN[name]["batches"][SAVED_AFTER:]


def test_an_old_yaml_file_takes_the_old_states(released_cache):
    config = hg.load_config(WORKING_DIRECTORY / "loaders.yaml")
    for name in ("chain", "mix_by_tokens", "packed_chats", "pairs", "budget", "tsv_with_types"):
        with config.loader(name, mesh=mesh()) as loader:
            check_goes_on(loader, name)


def test_the_trainers_go_on_from_their_old_states():
    """Their own checkpointers store these, so this enters where they hand a state back."""
    config = hg.load_config(WORKING_DIRECTORY / "loaders.yaml")
    expected = FROZEN["mix_by_tokens"]["batches"][SAVED_AFTER:]

    with config.loader("mix_by_tokens", mesh=mesh(), with_valid=True) as loader:
        settings = types.SimpleNamespace(max_target_length=16, enable_checkpointing=False)
        training = maxtext.Training(loader, settings, object)
        training.local_iterator.set_state(json.loads((FOLDER / "maxtext_state.json").read_text()))
        training.start(SAVED_AFTER, None)
        assert digests(training, len(expected)) == expected

    with config.loader("mix_by_tokens", mesh=mesh()) as loader:
        text = (FOLDER / "axlearn_state.txt").read_bytes()
        saved = trainers.state_in(np.frombuffer(text.ljust(1 << 18), np.uint8))
        stream = trainers.InStep(loader)
        stream.start(SAVED_AFTER, saved, None, "start_step")
        assert digests([next(stream) for _ in expected], STEPS) == expected


def test_half_written_results_are_finished_and_every_library_reads_them(tmp_path):
    import duckdb
    import polars
    from pyarrow import parquet

    folder = shutil.copytree(FOLDER / "results", tmp_path / "results")
    steps = []
    with logged() as warnings:
        assert streams_3.write_results(folder, DATA, steps.append) == {"rows": 30, "lost_rows": 0}
    assert (len(steps), warnings) == (4, [])

    expected = [(i, i, i / 2, f"#{i}" if i >= 8 else None) for i in range(30)]
    files = str(folder / "*.parquet")
    tables = {
        "hostglobal": list(hg.sources.parquet(files)),
        "pyarrow": parquet.read_table(folder).to_pylist(),
        "polars": polars.read_parquet(files).to_dicts(),
        "duckdb": duckdb.read_parquet(files).to_arrow_table().to_pylist(),
    }
    for library, rows in tables.items():
        found = [(row["position"], row["id"], row["half"], row["note"]) for row in rows]
        assert sorted(found) == expected, library
    assert {row["half"].dtype.name for row in tables["hostglobal"]} == {"bfloat16"}
