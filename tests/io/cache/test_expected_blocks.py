"""A block that was loaded ahead of need, when memory runs short before its turn."""

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.io.cache import blocks

SIZE = 1 << 20


@pytest.mark.parametrize(("others", "loads"), [(6, 1), (30, 2)])
def test_it_outlasts_blocks_that_are_finished_with_but_not_for_ever(monkeypatch, others, loads):
    monkeypatch.setattr(blocks, "memory", blocks._Memory())
    hg.configure(memory=4 * SIZE)  # which keeps three blocks
    loaded = []

    def load(number):
        loaded.append(number)
        return [number], SIZE

    cache = blocks.BlockCache("blocks", [1] * 40, [SIZE] * 40, load)
    cache.spare = SIZE
    cache.prefetch(np.array([39]))
    for number in [*range(others), 39]:
        assert cache.items(np.array([number])) == [number]
    assert loaded.count(39) == loads
