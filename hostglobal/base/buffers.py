"""Aligned host memory, which the CPU backend uses in place instead of copying it.

Memory is reused, since faulting in fresh pages costs more than filling them. It is handed out on a
*lease*: an object of its own that every array and view on that memory keeps alive. The memory
comes back when the lease dies. On every backend, JAX either copies a view during the call or
refers to it until the runtime is done with it (`HandleNumpyArray` in jaxlib's `py_values.cc`).
"""

import collections
import contextlib
import functools
import math
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

ALIGNMENT = 64
_SMALLEST = 1024
_ALWAYS_KEPT = 256 << 20  # beyond this, no more lies idle than has been in use at one time
_SWEEP_SECONDS = 10.0


class _Claim(weakref.ref[pickle.PickleBuffer]):
    """The pool's end of a lease."""

    __slots__ = ("memory", "sweeps")
    memory: np.ndarray
    sweeps: int  # how many there had been when the lease began


class _Shelf:
    """The buffers of one size, each by the claim of its latest lease."""

    def __init__(self) -> None:
        self.all: dict[int, _Claim] = {}
        self.idle: collections.deque[_Claim] = collections.deque()


class _Pool:
    """A lease can end on any thread and inside any code, so nothing here takes a lock.

    A buffer is the one thread's that pops it from `idle`, and is only put there by a lease's end.
    """

    def __init__(self) -> None:
        self._shelves: dict[int, _Shelf] = {}
        self._peak_bytes = self._sweeps = 0
        self._sweeper = threading.Thread()

    def lease(self, size: int) -> Any:
        memory: Any  # numpy's stubs know the buffer protocol only from Python 3.12
        shelf = self._shelves.get(size) or self._shelves.setdefault(size, _Shelf())
        try:
            memory = shelf.all.pop(id(shelf.idle.pop())).memory
        except LookupError:
            memory = self._allocate(size)
        lease = pickle.PickleBuffer(memory)
        claim = _Claim(lease, shelf.idle.append)
        claim.memory, claim.sweeps = memory, self._sweeps
        shelf.all[id(claim)] = claim
        return lease

    def bytes(self) -> tuple[int, int]:
        """Of all buffers, and of the idle ones."""
        shelves = self._shelves.copy().items()
        return sum(n * len(s.all) for n, s in shelves), sum(n * len(s.idle) for n, s in shelves)

    def _allocate(self, size: int) -> np.ndarray:
        total, idle = self.bytes()
        self._peak_bytes = max(self._peak_bytes, total - idle + size)
        self._free(idle - max(_ALWAYS_KEPT, self._peak_bytes), self._sweeps)
        if total + size > _ALWAYS_KEPT and not self._sweeper.is_alive():
            self._sweeper = threading.Thread(target=self._sweep, name="buffer-sweeper", daemon=True)
            self._sweeper.start()
        memory = np.empty(size + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + size]

    def _free(self, excess: int, last_used_by: int) -> None:
        for size, shelf in self._shelves.copy().items() if excess > 0 else ():
            with contextlib.suppress(LookupError):
                while excess > 0 and shelf.idle[0].sweeps <= last_used_by:
                    del shelf.all[id(shelf.idle.popleft())]
                    excess -= size

    def _sweep(self) -> None:
        """Frees large buffers once they are no longer asked for, as after lifting a model."""
        while True:
            time.sleep(_SWEEP_SECONDS)
            self._free(self.bytes()[1] - _ALWAYS_KEPT, self._sweeps - 1)
            self._sweeps += 1
            if self.bytes()[0] <= _ALWAYS_KEPT:
                self._peak_bytes = 0
                return


_pool = _Pool()


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], itemsize: int) -> tuple[int, tuple[int, ...]]:
    """Bytes and strides. Sizes are rounded up by an eighth at most, so that few occur."""
    strides = [math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    strides[0] += -strides[0] % ALIGNMENT
    size = max(shape[0] * strides[0], _SMALLEST)
    return size + -size % (1 << size.bit_length() - 4), tuple(strides)


def blocks(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array whose `shape[0]` blocks are each contiguous and aligned."""
    return leaser(shape, dtype)()


def leaser(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    """`blocks`, for calling again and again."""
    size, strides = _layout(shape, dtype.itemsize)
    return lambda: np.ndarray(shape, dtype, _pool.lease(size), 0, strides)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised, aligned array."""
    return blocks((1, *shape), dtype)[0, ...]


def copied(leaf: Any) -> Any:
    """An array of numbers in aligned memory, so that lifting need not copy it; else `leaf`."""
    if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
        return leaf
    copy = empty(leaf.shape, leaf.dtype)
    copy[...] = leaf
    return copy
