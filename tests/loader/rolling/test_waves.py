"""When waves are built, what is refused inside them, and what a late one may and may not do."""

import gc
import itertools
import logging
import threading
import time
import weakref

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.base.progress import progress_bar
from hostglobal.loader.rolling import building
from hostglobal.loader.rolling.timeline import Timeline
from tests.data.text.corpus import END, PARAGRAPHS, write_jsonl, write_parquet, write_tokenizer
from tests.helpers import drain, eventually, logged
from tests.io.cache.corpus import builds
from tests.loader.rolling import model
from tests.loader.rolling.model import Recorded, good_rows, load, take

WAVES = model.waves_of(4, files=1)  # of the corpus below


@pytest.fixture
def folder(tmp_path):
    model.write(tmp_path / "data", [8, 8, 8, 8])
    return tmp_path / "data"


def rows_in(*waves):
    return [100 * WAVES[wave][0] + row for wave in waves for row in range(8)]


def is_wave(files, number):
    return [model.number_of(file) for file in files] == WAVES[number]


def ids_of(batch):
    return np.asarray(batch["id"]).tolist()


# When waves are built.


def test_nothing_is_built_before_the_first_step_and_then_one_wave_ahead(folder):
    function = Recorded()
    with load(hg.Rolling(folder, function, files=1), prefetch=0) as loader:
        assert loader.stats.steps == loader.step == loader.get_state()["position"] == 0
        assert function.calls == []
        take(loader, 1)
        eventually(lambda: len(function.calls) == 2)
        take(loader, 1)
        assert function.calls == WAVES[:2]
        take(loader, 1)
        eventually(lambda: function.calls == WAVES[:3])


def test_a_stuck_wave_holds_up_no_step_before_it(folder):
    may_go_on = threading.Event()

    def function(files):
        assert is_wave(files, 0) or may_go_on.wait(60)
        return good_rows(files)

    with load(hg.Rolling(folder, function, files=1), read_threads=2, prefetch=4) as loader:
        assert take(loader, 2) == rows_in(0)
        loader.reset()  # which must not wait for the reader, while that waits for the wave
        assert take(loader, 2) == rows_in(0)
        may_go_on.set()
        assert take(loader, 4) == rows_in(1, 2)


def test_waves_that_were_read_are_freed(tmp_path):
    model.write(tmp_path / "data", [6] * 12)
    alive = weakref.WeakSet()

    def function(files):
        source = good_rows(files)
        alive.add(source._dataset)
        return source

    with load(hg.Rolling(tmp_path / "data", function, files=1), shuffle=True) as loader:
        take(loader, 30)
        loader.describe(3)
        gc.collect()
        assert 1 <= len(alive) <= 4
    eventually(lambda: gc.collect() >= 0 and not alive)


def test_a_closed_loader_does_not_wait_for_a_wave_that_its_close_has_freed(folder, monkeypatch):
    is_planning = threading.Event()
    is_closed = threading.Event()
    is_over = threading.Event()
    locate = Timeline.locate
    calls = itertools.count()

    def locate_after_the_close(timeline, counts):
        is_reader = threading.current_thread() is not threading.main_thread()
        if is_reader and next(calls) == 1:
            is_planning.set()
            is_closed.wait(20)
            gc.collect()
        return locate(timeline, counts)

    def function(files):
        if is_closed.is_set():
            is_over.wait(20)
        return hg.sources.jsonl(files)

    monkeypatch.setattr(Timeline, "locate", locate_after_the_close)
    with load(hg.Rolling(folder, function, files=1)) as loader:
        take(loader, 1)
        assert is_planning.wait(20)
    is_closed.set()
    reader = loader._run.read_thread
    reader.join(10)
    assert not reader.is_alive()
    is_over.set()


def test_a_wave_that_is_done_just_after_a_close_is_freed(folder, monkeypatch):
    monkeypatch.setattr(building, "_TICK", 20)  # so the wave ends the reader's wait, not the close
    alive = weakref.WeakSet()
    is_closed = threading.Event()

    def function(files):
        if alive:
            is_closed.wait(20)
        source = hg.sources.jsonl(files)
        alive.add(source._dataset)
        return source

    with load(hg.Rolling(folder, function, files=1)) as loader:
        take(loader, 2)
        time.sleep(0.2)  # for the reader to begin its wait
    is_closed.set()
    loader._run.read_thread.join(20)
    eventually(lambda: gc.collect() >= 0 and not alive)


def working(seconds):
    """Does what a long tokenizing does: it takes time, and keeps saying how far it has come."""
    with progress_bar("tokenizing", 100, "file") as advance:
        for _ in range(100):
            time.sleep(seconds / 100)
            advance(1)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_loader_that_is_done_with_stops_its_build(folder, how):
    began = threading.Event()
    stopped = threading.Event()

    def function(files):
        if not is_wave(files, 0):
            began.set()
            try:
                working(seconds=100)
            finally:
                stopped.set()
        return good_rows(files)

    loader = load(hg.Rolling(folder, function, files=1), prefetch=4)
    take(loader, 1)
    assert began.wait(20)
    if how == "closed":
        loader.close()
    del loader
    assert stopped.wait(20)


def test_a_slow_wave_outlasts_the_timeout_and_is_logged_and_named(folder, monkeypatch):
    monkeypatch.setattr(building, "LOG_AFTER", 0.2)

    def function(files):
        if is_wave(files, 2):
            working(seconds=2.5)
        return good_rows(files)

    mix = hg.Mix({"web": hg.Rolling(folder, function, files=1)})
    with logged() as lines, load(mix, timeout=1) as loader:
        assert take(loader, 8) == rows_in(0, 1, 2, 3)
        advice = loader.stats.advice
    (line,) = [line for line in lines if "wave 2" in line]
    assert line.startswith('Waiting for wave 2 of part "web"') and "tokenizing" in line
    assert 'wave 2 of part "web" was' in advice and "prepare --steps" in advice


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_wave_that_makes_no_progress_times_out(folder, prefetch):
    release = threading.Event()

    def function(files):
        if is_wave(files, 1):
            release.wait(60)
        return good_rows(files)

    with load(hg.Rolling(folder, function, files=1), timeout=1, prefetch=prefetch) as loader:
        batches, error = drain(loader)
        assert len(batches) == 2 and isinstance(error, hg.HostTimeoutError)
        with pytest.raises(hg.HostTimeoutError, match="wave 1 has made no progress"):
            loader.seek(7)
    release.set()


def test_a_failure_is_logged_at_once_and_tried_again_at_need(folder, caplog):
    is_back = threading.Event()

    def function(files):
        if not is_back.is_set() and is_wave(files, 1):
            raise hg.SourceError("the store is down.")
        return good_rows(files)

    with load(hg.Rolling(folder, function, files=1), prefetch=0) as loader:
        rows = take(loader, 1)
        eventually(lambda: caplog.records)
        (record,) = caplog.records
        assert record.levelno == logging.ERROR
        assert "wave 1 has failed" in record.message and "the store is down" in record.message
        is_back.set()
        assert rows + take(loader, 3) == rows_in(0, 1)


def test_a_damaged_file_ends_the_run_at_its_wave_and_the_run_goes_on_once_it_is_mended(folder):
    path = folder / f"{WAVES[2][0]:02}.jsonl"
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with load(hg.Rolling(folder, good_rows, files=1)) as loader:
        batches, error = drain(loader, ids_of)
        state = loader.get_state()
    assert list(itertools.chain(*batches)) == rows_in(0, 1)
    assert isinstance(error, hg.SourceError) and path.name in str(error)
    assert "while building wave 2" in error.__notes__[-1]

    path.write_bytes(whole)
    with pytest.raises(hg.StateError, match="has another size") as refusal:
        load(hg.Rolling(folder, good_rows, files=1)).set_state(state)
    with load(hg.Rolling(folder, good_rows, files=1), allow=allow_in(refusal.value)) as loader:
        loader.set_state(state)
        assert take(loader, 6) == rows_in(2, 3, 0)


def test_the_entries_are_those_of_a_plain_source(tmp_path, cache_folder):
    for number in range(4):
        write_parquet(tmp_path / f"data/{number}.parquet", PARAGRAPHS[number:60:4])
    tokenizer = write_tokenizer(tmp_path)

    def rows(files):
        texts = hg.sources.parquet(files).filter([("len(text)", ">", 30)])
        options = {"eos": END, "special": "text", "bad": "drop"}
        return hg.Pack(hg.sources.tokenized(texts, tokenizer=tokenizer, **options), seq_len=64)

    def entries():
        kinds = ("parquet", "views", "tokenized", "packed")
        return {
            path: path.stat().st_ino for kind in kinds for path in cache_folder.glob(f"{kind}/*")
        }

    rolling = hg.Rolling(f"{tmp_path}/data/*.parquet", rows, files=2)
    hg.configure(cache=tmp_path / "another")  # which is for the sources that are made from now on
    with load(rolling, batch_size=2) as loader:
        rolled = take(loader, 100, "inputs")
    made = entries()
    assert len(made) >= 16 and not (tmp_path / "another").exists()

    hg.configure(cache=cache_folder)
    with builds() as built:
        plain = rows(f"{tmp_path}/data/*.parquet")
    assert not built and entries() == made
    assert len(plain) < 200
    assert sorted(rolled[: len(plain)]) == sorted(row["inputs"].tolist() for row in plain)


# Waves with nothing in them.


def test_a_side_or_a_filter_with_nothing_in_one_wave_costs_the_others_no_row(tmp_path):
    ids = model.write(tmp_path / "data", [3] * 8)
    sizes = {"train": 0.8, "eval": 0.2}
    whole = good_rows(tmp_path / "data").split(sizes, by="id")
    held_out = {row["id"] for row in whole["eval"]}
    assert any(held_out.isdisjoint(of_file) for of_file in ids)

    def train(files):
        rows = good_rows(files).split(sizes, by="id")["train"]
        halves = [rows.filter([("id", "<", 400)]), rows.filter([("id", ">=", 400)])]
        return hg.sources.concat(halves)

    count = len(whole["train"])
    with logged() as lines, load(hg.Rolling(tmp_path / "data", train, files=1)) as loader:
        rows = take(loader, count // 2)
    assert sorted(rows[:count]) == [row["id"] for row in whole["train"]]
    assert rows[count:] == rows[: len(rows) - count] and not lines


def test_an_epoch_with_no_example_is_an_error_that_gives_the_reason(folder):
    def function(files):
        return hg.sources.jsonl(files).filter([("id", ">", 999)]).map(dict)

    with pytest.raises(hg.SourceError, match=r"no examples in any of its 4 wave.*keeps none of"):
        next(load(hg.Rolling(folder, function, files=1)))


def test_a_wave_whose_records_are_all_dropped_is_passed_over_with_a_warning(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    write_jsonl(tmp_path / "data/0.jsonl", [{"text": None}] * 3)
    write_jsonl(tmp_path / "data/1.jsonl", ["#" * 9] * 4)

    def rows(files):
        options = {"tokenizer": tokenizer, "eos": None, "special": "text", "bad": "drop"}
        return hg.Pack(hg.sources.tokenized(hg.sources.jsonl(files), **options), seq_len=8)

    with logged() as lines, load(hg.Rolling(tmp_path / "data", rows, files=1)) as loader:
        take(loader, 3, "inputs")
        assert [row["epoch"] for step in range(3) for row in loader.describe(step)[:1]] == [0, 1, 2]
    assert len(lines) == 1 and "none of 3 records can be used" in lines[0]


# Waves that are unlike the first.


UNLIKE = {
    "list of columns": lambda record: record | {"more": 1},
    r"type of example\['id'\] is text": lambda record: record | {"id": "seven"},
    "is float64, and was int64": lambda record: record | {"id": 7.5},
    "use of a mask|method of packing": lambda record: record | {"loss_mask": [0, 1, 1]},
}


@pytest.mark.parametrize("what", UNLIKE)
def test_a_wave_that_is_unlike_the_first_is_logged_when_built_and_ends_the_run_there(
    tmp_path, what
):
    record = {"id": 7, "tokens": [1, 2, 3]}
    for wave, (number,) in enumerate(WAVES):
        records = [UNLIKE[what](record) if wave == 2 else record] * 8
        write_jsonl(tmp_path / f"data/{number}.jsonl", records)

    def function(files):
        records = hg.sources.jsonl(files)
        if "mask" in what:
            return hg.Pack(records, seq_len=2, method="concat")
        return records

    with (
        logged() as lines,
        load(hg.Rolling(tmp_path / "data", function, files=1), prefetch=0) as loader,
    ):
        take(loader, 3, "inputs" if "mask" in what else "id")
        eventually(lambda: any("wave 2 are unlike those of wave 0" in line for line in lines))
        next(loader)
        with pytest.raises(hg.SourceError, match=what):
            next(loader)


def test_rows_of_other_lengths_and_nulls_are_not_unlike(tmp_path):
    write_jsonl(tmp_path / "data/0.jsonl", [{"tokens": [1], "score": 1, "note": None}] * 4)
    write_jsonl(tmp_path / "data/1.jsonl", [{"tokens": [1, 2], "score": None, "note": "x"}] * 4)
    write_jsonl(tmp_path / "data/2.jsonl", [{"tokens": [], "score": 2, "note": "yz"}] * 4)
    options = {
        "pad": hg.Pad({"tokens": 0}, lengths=(2,)),
        "partition": {"*": "full", "note": "skip", "score": "skip"},
    }
    with load(hg.Rolling(tmp_path / "data", hg.sources.jsonl, files=1), **options) as loader:
        assert sorted(take(loader, 3, "tokens")) == [[0, 0]] * 4 + [[1, 0]] * 4 + [[1, 2]] * 4


# Refusals, each before the first step.


def tokens_of(files, tokenizer, **options):
    return hg.sources.tokenized(hg.sources.jsonl(files), tokenizer=tokenizer, eos=END, **options)


STATED = {"special": "error", "bad": "error"}
MASKED = [{"tokens": [1, 2, 3], "loss_mask": [0, 1, 1]}]
REFUSED_INSIDE = {
    "tokenize must be given special and bad": lambda files, t: tokens_of(files, t),
    "tokenize must be given bad,": lambda files, t: tokens_of(files, t, special="text"),
    "pack must be given too_long": lambda files, t: hg.Pack(
        tokens_of(files, t, **STATED), seq_len=9, method="fit"
    ),
    "must be given too_long": lambda files, t: hg.Pack(MASKED, seq_len=9),
    "select looks at all the files": lambda files, t: hg.sources.jsonl(files)[:2],
    "select looks": lambda files, t: hg.sources.jsonl(files).select([0]),
    "split looks": lambda files, t: hg.sources.jsonl(files).split({"a": 0.5, "b": 0.5}, by=None),
    "groups looks": lambda files, t: hg.sources.jsonl(files).groups("text"),
    "which is wave 1's": lambda files, t: hg.sources.jsonl(t.parent / "data"),
    "result of a Rolling's function is a NoneType": lambda files, t: None,
}


@pytest.fixture
def texts(tmp_path):
    for number in range(2):
        write_jsonl(tmp_path / f"data/{number}.jsonl", [f"one {number}", "two", "three"])
    return tmp_path / "data", write_tokenizer(tmp_path)


@pytest.mark.parametrize("message", REFUSED_INSIDE)
def test_a_function_that_a_late_wave_could_surprise_is_refused(texts, message):
    data, tokenizer = texts
    rolling = hg.Rolling(data, lambda files: REFUSED_INSIDE[message](files, tokenizer), files=1)
    with pytest.raises(hg.HostGlobalError, match=message):
        next(load(rolling))


def test_a_default_may_be_stated_and_is_needed_only_inside(texts):
    data, tokenizer = texts

    def rows(files):
        documents = tokens_of(files, tokenizer, **STATED)
        return hg.Pack(documents, seq_len=9, method="fit", too_long="error")

    with load(hg.Rolling(data, rows, files=1)) as loader:
        assert next(loader)["inputs"].shape == (4, 9)
        assert len(tokens_of(data, tokenizer)[:2]) == 2


def test_a_function_may_read_files_beside_its_own_but_not_the_same_for_each_wave(tmp_path, folder):
    ids = model.write(tmp_path / "other", [8] * 4, first=5000)

    def beside(files):
        return good_rows([file.replace("/data/", "/other/") for file in files])

    with load(hg.Rolling(folder, beside, files=1)) as loader:
        assert take(loader, 8) == model.expected(model.rows_of_waves(ids, 1), 32)
        found = loader.find(tmp_path / f"other/{WAVES[3][0]:02}.jsonl", 5, steps=8)
        assert found == [{"step": 7, "row": 1}]

    rolling = hg.Rolling(folder, lambda files: good_rows(tmp_path / "other"), files=1)
    _, error = drain(load(rolling))
    assert "waves 0 and 1 read the same files" in str(error)


def test_what_needs_a_length_is_refused_by_name(folder):
    rolling = hg.Rolling(folder, good_rows)
    parts = {"web": rolling, "plain": np.arange(9)}
    pad = hg.Pad({"id": 0}, lengths=(4,))
    refused = {
        "epochs is 1, but a Rolling has no length": lambda: load(rolling, epochs=1),
        'max_epochs needs the length of part "web"': lambda: hg.Mix(parts, max_epochs=2),
        'temperature needs the length of part "web"': lambda: hg.Mix(parts, temperature=2),
        "a Budget needs every": lambda: load(rolling, batch_size=hg.Budget(64), pad=pad),
        "A Rolling takes those steps inside": lambda: hg.Pack(rolling, seq_len=8),
        "files must be": lambda: hg.Rolling(folder, good_rows, files=0),
        "Pass the function itself": lambda: hg.Rolling(folder, good_rows(folder)),
    }
    for message, make in refused.items():
        with pytest.raises(hg.HostGlobalError, match=message):
            make()
    hg.Mix(parts, max_epochs={"plain": 2})


def test_a_stray_file_is_refused_at_once_unless_it_is_listed(folder):
    (folder / "README.md").write_text("about")
    (folder / "99.json").write_text('{"id": 1, "good": true}')
    with pytest.raises(hg.SourceError, match=r"different formats.*README\.md"):
        hg.Rolling(f"{folder}/*", good_rows)
    assert repr(hg.Rolling(folder, good_rows, files=2)) == "Rolling(5 files in 3 waves)"
    with pytest.raises(hg.SourceError, match="different formats"):
        hg.Rolling([f"{folder}/*"], good_rows)
    assert "6 files" in repr(hg.Rolling(list(folder.iterdir()), good_rows))


def test_the_checks_of_a_loader_and_of_a_mix_are_made_at_the_first_step(texts, folder):
    data, tokenizer = texts

    def rows(seq_len):
        return lambda files: hg.Pack(tokens_of(files, tokenizer, **STATED), seq_len=seq_len)

    twice = hg.Mix(
        {"a": hg.Rolling(f"{data}/?.jsonl", rows(4)), "b": hg.Rolling(f"{data}/?.jsonl", rows(4))}
    )
    with pytest.raises(hg.ConfigError, match="pack the same documents"):
        next(load(twice))

    rolling = hg.Rolling(f"{folder}/??.jsonl", good_rows, files=1)
    with pytest.raises(hg.ConfigError, match="two results for one example"):
        next(load(rolling, transform=lambda example, rng: np.random.rand()))

    parts = {"web": rolling, "rare": [{"other": 1}]}
    for transform in (None, lambda example, rng: example):
        mix = hg.Mix(parts, weights={"web": 10**6, "rare": 1})
        with pytest.raises(hg.SourceError, match="rare"):
            next(load(mix, transform=transform))


# States whose data has changed.


def allow_in(error):
    return str(error).split('allow="')[1].split('"')[0]


def without(*banned):
    return lambda files: good_rows(files).filter([("id", "not in", [-1, *banned])])


def state_after(folder, steps, **options):
    with load(hg.Rolling(folder, without(), files=1), **options) as loader:
        take(loader, steps)
        return model.through_json(loader.get_state())


def going_on(rolling, state, match):
    """Follows the advice of the error for a state, and checks that the run can be saved again."""
    with load(rolling) as loader, pytest.raises(hg.StateError, match=match) as refusal:
        loader.set_state(state)
    allow = allow_in(refusal.value)
    with load(rolling, allow=allow) as loader, load(rolling, allow=allow) as later:
        loader.set_state(state)
        rows = take(loader, 1)
        later.set_state(model.through_json(loader.get_state()))
        return rows + take(later, 9)


def test_a_changed_present_wave_is_read_again_and_no_earlier_one(folder):
    banned = rows_in(1)[6]
    rolling = hg.Rolling(folder, without(banned), files=1)
    then_all = [row for row in rows_in(1, 2, 3, 0, 1, 2, 3) if row != banned]
    match = "wave 1 had 8 examples and now has 7"
    assert going_on(rolling, state_after(folder, 3), match) == then_all[:40]
    assert going_on(rolling, state_after(folder, 4), match) == then_all[7:47]


def test_a_change_to_a_later_wave_needs_no_allow(folder):
    banned = rows_in(3)[0]
    with load(hg.Rolling(folder, without(banned), files=1)) as loader:
        loader.set_state(state_after(folder, 3))
        assert take(loader, 5) == [row for row in rows_in(1, 2, 3, 0) if row != banned][4:24]


def test_a_change_to_an_earlier_wave_shows_when_it_comes_round_and_has_a_way_on(folder):
    banned = rows_in(0)[0]
    rolling = hg.Rolling(folder, without(banned), files=1)
    with load(rolling) as loader:
        loader.set_state(state_after(folder, 3))
        batches, error = drain(loader, ids_of)
        state = loader.get_state()
    assert list(itertools.chain(*batches)) == rows_in(1, 2, 3)[4:]
    assert isinstance(error, hg.StateError) and "wave 0 had 8 examples" in str(error)

    with load(rolling, allow=allow_in(error)) as loader:
        loader.set_state(state)
        rows = take(loader, 2)
        loader.set_state(loader.get_state())
        assert rows + take(loader, 8) == [r for r in rows_in(0, 1, 2, 3, 0, 1) if r != banned][:40]


def test_a_grown_glob_starts_a_new_epoch(folder):
    state = state_after(folder, 3)
    ids = model.write(folder, [8] * 5)
    rows = going_on(hg.Rolling(folder, without(), files=1), state, "gained, lost or renamed")
    assert rows == model.expected(model.rows_of_waves(ids, 1), 40)


def test_a_source_may_become_a_rolling_and_cease_to_be_one(folder):
    plain = without()(folder)
    with load(plain) as loader:
        take(loader, 3)
        plain_state = loader.get_state()
    rolling = hg.Rolling(folder, without(), files=1)
    assert going_on(rolling, plain_state, "length was 32") == rows_in(0, 1, 2, 3, 0)
    rows = going_on(plain, state_after(folder, 3), "length was unknown")
    assert rows[:32] == [row["id"] for row in plain]


def test_other_waves_or_a_damaged_state_are_refused_and_an_error_of_the_function_is_its_own(folder):
    state = state_after(folder, 3)
    function = Recorded()
    with pytest.raises(hg.StateError, match="had files=1 and now has files=2"):
        load(hg.Rolling(folder, function, files=2)).set_state(state)
    with pytest.raises(hg.StateError, match="the seed was 0"):
        load(hg.Rolling(folder, function, files=1), seed=1).set_state(state)
    assert function.calls == []

    with pytest.raises(KeyError, match="typo"):
        load(hg.Rolling(folder, lambda files: {}["typo"], files=1)).set_state(state)

    waves = state["fingerprint"]["parts"][0]["waves"]
    harms = [{"lengths": [4, 8]}, {"lengths": [8]}, {"lengths": [8] * 5}, {"first": 9}]
    for harm in [*harms, {"lengths": "88"}, {"present": None}]:
        state["fingerprint"]["parts"][0]["waves"] = waves | harm
        with pytest.raises(hg.StateError, match="damaged"):
            load(hg.Rolling(folder, without(), files=1)).set_state(state)
