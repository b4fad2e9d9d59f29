"""The bytes that one loader has fetched, for its `stats`.

Each source's cache of blocks keeps running counts (io/cache/traffic.py). A loader's figures are how
far those of its parts have moved since it was made. A part that is read by record is left out,
since it fetches just what it uses.
"""

import weakref
from collections.abc import Sequence

from hostglobal.io.cache import blocks
from hostglobal.io.cache.traffic import BlockTraffic
from hostglobal.loader.parts import Part, blocks_of
from hostglobal.stream.feed import Traffic


class TrafficMeter:
    """Counts from when it is made."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._counts: list[BlockTraffic] = []
        self._caches: list[weakref.ref[blocks.BlockCache]] = []  # whose counts those are
        self._fetched_before = 0
        self._used_before = 0.0
        self.add(parts)
        self._fetched_before = self._fetched_bytes()
        self._used_before = self._used_bytes()
        self._wasted_loads_before = blocks.memory.wasted_loads

    def add(self, parts: Sequence[Part]) -> None:
        """Counts all that these parts have fetched too, as it must for each new wave."""
        all_blocks = blocks_of(parts)
        caches = dict.fromkeys(() if all_blocks is None else all_blocks.parts)

        # Of a wave that has been freed, only the totals are kept.
        for weak_cache, counts in zip(self._caches, self._counts):
            cache = weak_cache()
            if cache is None:
                self._fetched_before -= counts.fetched_bytes
                self._used_before -= counts.used_bytes
            else:
                caches[cache] = None
        self._caches = [weakref.ref(cache) for cache in caches]
        self._counts = [cache.traffic for cache in caches]

    def _fetched_bytes(self) -> int:
        return sum(counts.fetched_bytes for counts in self._counts)

    def _used_bytes(self) -> float:
        return sum(counts.used_bytes for counts in self._counts)

    def read(self) -> Traffic | None:
        """The figures so far, or None if no part is read by block."""
        # Wasted loads are counted for the whole process, so they show even where a user's wrapper
        # hides a source's blocks from the loader.
        advice = None
        if blocks.memory.wasted_loads > self._wasted_loads_before:
            advice = blocks.refetching_advice()
        if not self._counts and advice is None:
            return None

        # A block that an earlier loader left in memory is used, but was not fetched for this one.
        fetched = self._fetched_bytes() - self._fetched_before
        used = min(round(self._used_bytes() - self._used_before), fetched)
        ahead = round(sum(counts.ahead_bytes for counts in self._counts))
        return Traffic(fetched, used, min(ahead, fetched - used), refetching_advice=advice)
