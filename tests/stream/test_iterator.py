"""The iterator on one host: prefetch, state, closing and stats."""

import gc
import itertools
import json
import logging
import threading
import time
import weakref

import grain
import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.stream import waiting
from tests.helpers import FIXTURES, check_resumes_exactly, drain, eventually, make_mesh


def wrap(batches, **options):
    return hg.GlobalIterator(batches, mesh=make_mesh(data=2), **options)


def numbered(count=None):
    return (np.full(2, i) for i in itertools.islice(itertools.count(), count))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.endswith("-watched")]


@pytest.mark.parametrize("prefetch", [0, 1, 2, 16])
def test_state_counts_the_batches_consumed(prefetch):
    def make():
        return wrap(grain.MapDataset.range(16).batch(2), prefetch=prefetch)

    batches = check_resumes_exactly(make, lambda x: x.tolist(), steps=8, after=3)
    assert batches[3] == [6, 7]


def test_a_frozen_state_of_version_1_restores():
    state = json.loads((FIXTURES / "iterator_state_v1.json").read_text())
    batches = wrap(grain.MapDataset.range(16).batch(2))
    batches.set_state(state)
    assert batches.get_state() == state
    assert next(batches).tolist() == [6, 7]


def test_state_that_cannot_work_is_refused():
    with pytest.raises(hg.StateError, match="generator has no get_state"):
        wrap(numbered()).get_state()
    batches = wrap(grain.MapDataset.range(16).batch(2))
    with pytest.raises(hg.StateError, match="version 4"):
        batches.set_state(batches.get_state() | {"version": 4})
    with pytest.raises(hg.StateError, match="not a GlobalIterator's state"):
        batches.set_state({"next_index": 3})
    assert next(batches).tolist() == [0, 1]


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_no_more_than_prefetch_batches_are_read_ahead(prefetch):
    read = []  # for each batch, the thread that read it

    def watched():
        for batch in numbered():
            read.append(threading.current_thread())
            yield batch

    batches = wrap(watched(), prefetch=prefetch)
    for consumed in range(1, 4):
        next(batches)
        eventually(lambda: len(read) >= consumed + prefetch)  # noqa: B023
        time.sleep(0.05)
        assert len(read) == consumed + prefetch
    assert (threading.current_thread() in read) == (prefetch == 0)


def test_a_loader_may_reuse_its_buffer():
    def reusing():
        buffer = np.zeros(2, np.int32)
        for i in range(5):
            buffer[:] = i
            yield {"x": buffer, "id": buffer}

    batches = list(wrap(reusing(), partition={"x": "full", "id": "host"}, prefetch=4))
    assert [(int(b["x"][0]), b["id"].value[0]) for b in batches] == [(i, i) for i in range(5)]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loaders_exception_comes_after_its_batches_and_stays(prefetch):
    batches = wrap((np.full(2, 6 // (3 - i)) for i in range(9)), prefetch=prefetch)
    steps, error = drain(batches, lambda x: int(x[0]))
    assert (steps, type(error)) == ([2, 3, 6], ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_closing_or_dropping_an_iterator_ends_its_thread_and_frees_its_source():
    source = numbered()
    alive = weakref.ref(source)
    with wrap(source, name="watched") as batches:
        next(batches)
    with pytest.raises(hg.StateError, match="closed"):
        next(batches)
    del source
    next(wrap(numbered(), name="watched"))
    wrap(numbered(), name="watched")
    eventually(lambda: not our_threads())
    gc.collect()
    assert alive() is None


def test_the_settings_of_the_callers_thread_hold_on_the_background_one():
    with jax.enable_x64(True), jax.set_mesh(make_mesh(data=2)):
        batches = hg.GlobalIterator([np.int64([2**40, 0])])
    assert np.asarray(next(batches)).tolist() == [2**40, 0]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_element_spec_consumes_nothing(prefetch):
    batches = wrap(
        [{"x": np.ones((3, 5))}], batch_size=4, remainder="pad", with_valid=True, prefetch=prefetch
    )
    spec = batches.element_spec
    (element,) = batches
    found = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), element
    )
    assert spec == found == batches.element_spec
    assert element[1].tolist() == [True, True, True, False]


def test_stats_count_what_was_consumed():
    batches = wrap(numbered(9))
    for _ in range(3):
        next(batches)
    stats = batches.stats
    assert (stats.steps, stats.rows, stats.bytes) == (3, 6, 24)
    assert 0 < stats.median_wait_seconds <= stats.worst_wait_seconds <= stats.wait_seconds
    assert all(isinstance(value, int | float) for value in stats.as_dict().values())
    assert str(stats).startswith("3 steps, 6 rows")


def test_reading_lifting_and_agreeing_show_in_a_profile(tmp_path):
    with jax.profiler.trace(tmp_path):
        list(wrap(numbered(3)))
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {e.name for plane in profile.planes for line in plane.lines for e in line.events}
    assert {"hostglobal.read", "hostglobal.lift", "hostglobal.agree"} <= names


def test_a_stuck_loader_is_logged_and_then_times_out(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "WARN_AFTER", 0.1)
    release = threading.Event()
    with pytest.raises(hg.HostTimeoutError, match="host 0 had no batch"):
        next(wrap((release.wait() for _ in range(1)), timeout=1.5))
    release.set()
    assert "s for host 0" in caplog.text


def test_drop_logs_what_it_left(caplog):
    sizes = [4, 1, 4, 3]
    with caplog.at_level(logging.WARNING, "hostglobal"):
        assert len(list(wrap(map(np.ones, sizes), batch_size=4, remainder="drop"))) == 2
    assert "dropped 4 rows" in caplog.text


def test_an_endless_stream_of_short_batches_is_not_dropped_for_ever():
    with pytest.raises(hg.PartitionError, match="100 steps in a row"):
        next(wrap(numbered(), batch_size=4, remainder="drop"))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.ones(8), "batch_size is global"),
        (np.ones(2), 'remainder="drop"'),
        ((np.ones(4), np.ones(2)), r"batch\[0\] has 4, batch\[1\] has 2"),
    ],
)
def test_batches_must_have_the_batch_size_that_was_given(batch, message):
    with pytest.raises(hg.PartitionError, match=message):
        next(wrap([batch], batch_size=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remainder": "drop"}, "global batch_size"),
        ({"remainder": "pad", "batch_size": 4}, "with_valid=True"),
        ({"remainder": "drop", "batch_size": 4, "check": "none"}, 'check="shapes"'),
        ({"remainder": "dorp"}, 'Did you mean "drop"'),
        ({"batch_size": 3}, "2 or 4"),
        ({"prefetch": -1}, "prefetch"),
        ({"timeout": float("nan")}, "timeout"),
        ({"holds": "rows"}, "holds"),
        (
            {
                "remainder": "pad",
                "batch_size": 4,
                "with_valid": True,
                "partition": ("full", "replicated"),
            },
            "rows are not split",
        ),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        wrap(numbered(), **options)
