"""Long ranges, large files and servers that ask for patience."""

import random
import threading

import pytest

import hostglobal as hg
from hostglobal.io.storage import remote, uploads
from hostglobal.io.storage.listing import one
from hostglobal.io.storage.urls import Url
from tests.io.storage.servers import ranged, serving

CONTENT = random.Random(0).randbytes(3 << 20)
SENT_AT_ONCE = 600_000
NO_QUICK_RETRIES = {"retry_config": {"max_retries": 0}}


def cut_short(request, content=CONTENT):
    """Sends only the start of a long answer."""
    status, headers, body = ranged(request, content)
    return status, headers | {"Content-Length": len(body)}, body[:SENT_AT_ONCE]


@pytest.mark.parametrize("how", ["runs out of time", "is cut"])
def test_a_range_that_never_comes_in_one_response_comes_in_several(clock, how):
    ranges = []
    finished = threading.Event()

    def answer(request):
        ranges.append(request.headers["Range"])
        if how == "runs out of time":
            request.finish = finished.wait  # so that the connection stays open, and silent
        return cut_short(request)

    with serving(answer) as server:
        hg.configure(stores={server: NO_QUICK_RETRIES | {"client_options": {"timeout": "300ms"}}})
        try:
            assert one(f"{server}/large").read([5], [2_000_000]) == [CONTENT[5:2_000_005]]
        finally:
            finished.set()
    assert len(set(ranges)) >= 5  # one to open it, and one for each part


def test_an_object_that_is_replaced_between_two_parts_is_never_mixed():
    ranges = []

    def answer(request):
        ranges.append(request.headers.get("Range"))
        if len(ranges) <= 2:
            return cut_short(request)
        status, headers, body = cut_short(request, CONTENT[::-1])
        return status, headers | {"ETag": '"2"'}, body

    with serving(answer) as server:
        hg.configure(stores={server: NO_QUICK_RETRIES})
        with pytest.raises(hg.SourceError, match="it has been replaced"):
            one(f"{server}/large").head(len(CONTENT))
        ranges.clear()
        assert remote.get_start(Url.parse(f"{server}/large"), None) == (CONTENT[::-1], len(CONTENT))


@pytest.mark.parametrize(("status", "outlasts"), [(429, True), (503, False)])
def test_ten_minutes_of_a_rate_limit_are_waited_out_but_not_of_an_outage(clock, status, outlasts):
    def answer(request):
        return ranged(request, CONTENT) if clock.skipped > 600 else (status, {}, b"")

    with serving(answer) as server:
        hg.configure(stores={server: NO_QUICK_RETRIES})
        if outlasts:
            assert one(f"{server}/large").size == len(CONTENT)
        else:
            with pytest.raises(hg.SourceError, match="503"):
                one(f"{server}/large")


def test_an_outage_is_counted_from_the_first_failure(clock):
    """Otherwise a long upload would get no second try."""

    def answer(request):
        if clock.skipped:
            return ranged(request, CONTENT)
        clock.skipped += 1000
        return 503, {}, b""

    with serving(answer) as server:
        hg.configure(stores={server: NO_QUICK_RETRIES})
        assert one(f"{server}/large").size == len(CONTENT)


@pytest.mark.parametrize("size", [1, 48 << 30, 49 << 30, 5 << 40])
def test_an_upload_of_any_size_has_parts_that_stores_allow(tmp_path, size):
    part_bytes = uploads.Upload(tmp_path, size).part_bytes
    assert 5 << 20 <= part_bytes <= 5 << 30 and part_bytes * 10_000 >= size
