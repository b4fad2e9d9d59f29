import asyncio
import time
import types

import pytest

from hostglobal.io.storage import requests
from tests import writers
from tests.io.storage.servers import Hub, pointed_at, serving


@pytest.fixture
def hub(tmp_path):
    """A hub on loopback, with five examples as Parquet and as JSON lines."""
    files = {}
    for suffix in ("parquet", "jsonl"):
        written = writers.write(tmp_path / suffix, suffix, (2, 1, 2)).iterdir()
        files |= {f"{suffix}/en/{path.name}": path.read_bytes() for path in written}
    hub = Hub()
    hub.commit(files)
    hub.commit({"a b.jsonl": b'{"id": 9}'}, "refs/convert/parquet")
    with serving(hub) as endpoint, serving(hub.storage) as hub.storage_url, pointed_at(endpoint):
        yield hub


@pytest.fixture
def clock(monkeypatch):
    """The time as retries see it. A pause between two tries moves it on at once."""
    clock = types.SimpleNamespace(skipped=0.0)
    clock.real_pause = 0.01
    clock.monotonic = lambda: time.monotonic() + clock.skipped

    async def sleep(seconds):
        end = clock.monotonic() + seconds
        await asyncio.sleep(clock.real_pause)
        clock.skipped += max(0.0, end - clock.monotonic())

    monkeypatch.setattr(requests, "time", clock)
    monkeypatch.setattr(requests, "asyncio", types.SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(requests, "_quiet_until", 0.0)
    return clock
