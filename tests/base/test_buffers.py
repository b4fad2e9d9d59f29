"""Host memory that is reused, but never while anything can still see it."""

import concurrent.futures
import resource
import sys

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.base import buffers
from tests.helpers import eventually, make_mesh

BYTE = np.dtype(np.uint8)


def test_threads_that_lift_at_once_never_share_a_buffer_whatever_reference_counts_say(monkeypatch):
    def lift_many(thread):
        values = range(1000 * thread, 1000 * thread + 200)
        lifted = [hg.host_to_global_array(np.full(64, v, np.int32), mesh=mesh) for v in values]
        return [np.unique(x).tolist() for x in lifted] == [[value] for value in values]

    mesh = make_mesh(data=2)
    monkeypatch.setattr(sys, "getrefcount", lambda _: 2)  # they are not exact without the GIL
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lift_many, range(4)))


@pytest.mark.parametrize("view", [lambda x: x[5:][1:], memoryview, lambda x: x.view(np.int8).T])
def test_memory_comes_back_only_when_its_last_view_is_gone(view):
    array = buffers.empty((77_777,), BYTE)
    address = array.ctypes.data
    held = view(array)
    del array
    other = buffers.empty((77_777,), BYTE)
    assert other.ctypes.data != address
    del held
    assert buffers.empty((77_777,), BYTE).ctypes.data == address


def test_large_batches_are_not_given_new_memory_at_each_step():
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    batch = {key: np.ones(150 << 20, np.uint8) for key in "ab"}
    mesh = make_mesh(data=1)
    counts = []
    for _ in range(4):
        before = faults()
        jax.block_until_ready(hg.host_to_global_array(batch, mesh=mesh))
        counts.append(faults() - before)
    assert counts[-1] < counts[0] / 10


def test_large_buffers_are_freed_once_nobody_asks_for_them(monkeypatch):
    monkeypatch.setattr(buffers, "_SWEEP_SECONDS", 0.01)
    pool = buffers._Pool()
    leases = [pool.lease(200 << 20) for _ in range(4)]
    del leases
    eventually(lambda: not pool._sweeper.is_alive())
    assert pool.bytes() == (200 << 20, 200 << 20)
