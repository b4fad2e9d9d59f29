"""Aligned host memory, which the CPU backend uses in place instead of copying it.

Memory is reused, since faulting in fresh pages costs more than filling them. It is handed out on a
*lease*: an object of its own that every array and view on that memory keeps alive. The memory
comes back when the lease dies. On every backend, JAX either copies a view during the call or
refers to it until the runtime is done with it (`HandleNumpyArray` in jaxlib's `py_values.cc`).
"""

import collections
import functools
import math
import os
import pickle
import threading
import time
import weakref

import numpy as np

ALIGNMENT = 64
_SMALLEST = 1024
_ALWAYS_KEPT = 256 << 20  # beyond this, no more lies idle than was lately in use at one time
_SWEEP_SECONDS = 10.0


class _Claim(weakref.ref[pickle.PickleBuffer]):
    """The pool's end of a lease."""

    __slots__ = ("memory",)
    memory: np.ndarray


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._claims: dict[int, _Claim] = {}
        # A lease can die on any thread and inside any code, so its end only joins this queue.
        self._ended: collections.deque[_Claim] = collections.deque()
        self._idle: dict[int, list[np.ndarray]] = {}  # by size, the last to be wanted last
        self._idle_bytes = self._leased_bytes = self._peak_bytes = 0
        self._sweeping = False

    def lease(self, size: int) -> pickle.PickleBuffer:
        with self._lock:
            self._take_back()
            alike = self._idle[size] = self._idle.pop(size, [])
            self._leased_bytes += size
            if self._leased_bytes > self._peak_bytes:
                self._peak_bytes = self._leased_bytes
            if alike:
                self._idle_bytes -= size
                memory = alike.pop()
            else:
                memory = self._allocate(size)
            lease = pickle.PickleBuffer(memory)
            claim = _Claim(lease, self._ended.append)
            claim.memory = memory
            self._claims[id(claim)] = claim
            return lease

    def _take_back(self) -> None:
        while self._ended:
            memory = self._claims.pop(id(self._ended.popleft())).memory
            self._idle[len(memory)].append(memory)
            self._leased_bytes -= len(memory)
            self._idle_bytes += len(memory)

    def _allocate(self, size: int) -> np.ndarray:
        self._trim()
        if self._is_large() and not self._sweeping:
            self._sweeping = True
            threading.Thread(target=self._sweep, name="host-buffer-sweeper", daemon=True).start()
        memory = np.empty(size + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + size]

    def _trim(self) -> None:
        for size, alike in self._idle.items():
            while alike and self._idle_bytes > max(_ALWAYS_KEPT, self._peak_bytes):
                alike.pop()
                self._idle_bytes -= size

    def _is_large(self) -> bool:
        return self._idle_bytes + self._leased_bytes > _ALWAYS_KEPT

    def _sweep(self) -> None:
        """Frees large buffers once they are no longer asked for, as after lifting a model."""
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._take_back()
                self._trim()
                self._peak_bytes = self._leased_bytes
                if not self._is_large():
                    self._sweeping = False
                    return


_pool = _Pool()
os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], itemsize: int) -> tuple[int, tuple[int, ...]]:
    """Bytes and strides. Sizes are rounded up by an eighth at most, so that few occur."""
    strides = [math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    strides[0] += -strides[0] % ALIGNMENT
    size = max(shape[0] * strides[0], _SMALLEST)
    return size + -size % (1 << size.bit_length() - 4), tuple(strides)


def blocks(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array whose `shape[0]` blocks are each contiguous and aligned."""
    size, strides = _layout(shape, dtype.itemsize)
    return np.ndarray(shape, dtype, _pool.lease(size), 0, strides)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised, aligned array."""
    return blocks((1, *shape), dtype)[0, ...]
