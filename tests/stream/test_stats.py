"""The bytes that a stream fetches and uses, and the advice on them. Times here are made up."""

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.stream import stats as stats_module
from hostglobal.stream.feed import Traffic
from hostglobal.stream.stats import NO_COUNTS, Recorder
from hostglobal.stream.wrapped import WrappedFeed
from tests.helpers import make_mesh

WASTEFUL = Traffic(fetched_bytes=8_000_000, used_bytes=2_000_000)


@pytest.fixture
def advice_on(monkeypatch):
    """The advice for host 0, after steps of 1 s that each spent so long on each thing."""

    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    clock = Clock()
    monkeypatch.setattr(stats_module, "time", clock)

    def advice_on(traffic, *, wait=0.5, fetch=0.0, transform=0.0, last_host=0):
        recorder = Recorder(host=0)
        for _ in range(8):
            clock.now += 1
            recorder.add_stages((fetch, 0.0, transform, 0.0))
            recorder.last_hosts[last_host] += 1
            recorder.consumed(rows=2, nbytes=8, counts=NO_COUNTS, asked_at=clock.now - wait)
        return recorder.snapshot(traffic).advice

    return advice_on


@pytest.mark.parametrize("fetch", [0.9, 0.3])
def test_waste_is_named_with_its_factor_and_its_cures(advice_on, fetch):
    advice = advice_on(WASTEFUL, fetch=fetch)
    assert "50% of the time, and blocks are fetched for few of their rows" in advice
    assert "4.0 times the bytes" in advice
    for cure in ("at least four for each host", "smaller blocks", "read by record"):
        assert cure in advice


def test_waste_is_not_named_unless_the_loop_waits_on_reading(advice_on):
    assert advice_on(WASTEFUL, wait=0.0, fetch=0.9) is None
    assert "mostly on the transform" in advice_on(WASTEFUL, fetch=0.1, transform=0.8)
    assert "on a slow peer" in advice_on(WASTEFUL, fetch=0.1, last_host=1)


@pytest.mark.parametrize(
    "traffic",
    [
        None,
        Traffic(fetched_bytes=120, used_bytes=100),
        Traffic(fetched_bytes=800, used_bytes=100, ahead_bytes=700),
        Traffic(fetched_bytes=800, used_bytes=0),
    ],
)
def test_slow_fetching_is_not_called_waste_without_evidence(advice_on, traffic):
    assert "mostly on fetching" in advice_on(traffic, fetch=0.9)


def test_blocks_that_do_not_fit_in_memory_get_their_own_cure_and_not_more_lanes(advice_on):
    traffic = WASTEFUL._replace(refetching_advice="blocks are fetched again and again")
    advice = advice_on(traffic, fetch=0.9)
    assert advice == "the loop waits for input, and blocks are fetched again and again"


def test_the_bytes_are_the_feeds_or_else_unknown(monkeypatch):
    batches = hg.GlobalIterator([np.ones(2)], mesh=make_mesh(data=2))
    unknown = batches.stats
    assert (unknown.fetched_bytes, unknown.used_bytes) == (None, None)
    assert unknown.as_dict()["fetched_bytes"] == unknown.as_dict()["used_bytes"] == -1
    assert "fetched" not in str(unknown)

    monkeypatch.setattr(WrappedFeed, "traffic", lambda _: WASTEFUL, raising=False)
    known = batches.stats
    assert (known.fetched_bytes, known.used_bytes) == (8_000_000, 2_000_000)
    assert known.as_dict().keys() == unknown.as_dict().keys()
    assert "this host has fetched 8.0 MB, and used 2.0 MB" in str(known)
