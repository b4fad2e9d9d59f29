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
_SMALLEST_BUFFER = 1024
_ALWAYS_KEPT = 256 << 20  # beyond this, no more lies idle than has been in use at one time
_SWEEP_SECONDS = 10.0


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised, aligned array."""
    one_block = leaser((1, *shape), dtype)()
    return one_block[0, ...]  # the ellipsis keeps a scalar an array


def copied(leaf: Any) -> Any:
    """An array of numbers in aligned memory, so that lifting need not copy it; else `leaf`."""
    if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
        return leaf
    copy = empty(leaf.shape, leaf.dtype)
    copy[...] = leaf
    return copy


def leaser(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    """A function that makes uninitialised arrays of `shape[0]` contiguous, aligned blocks."""
    size, strides = _layout(shape, dtype.itemsize)
    # The arguments are positional since numpy is slow to parse keywords. The 0 is the offset.
    return lambda: np.ndarray(shape, dtype, _pool.lease(size), 0, strides)


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], itemsize: int) -> tuple[int, tuple[int, ...]]:
    """The size of the buffer for an array of aligned blocks, and the array's strides."""
    strides = [math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    strides[0] = _round_up(strides[0], ALIGNMENT)
    size = max(shape[0] * strides[0], _SMALLEST_BUFFER)

    # Only a buffer of the very same size is reused. Keeping four significant bits makes sizes few,
    # and wastes an eighth at most.
    unit = 1 << (size.bit_length() - 4)
    return _round_up(size, unit), tuple(strides)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


class _Claim(weakref.ref[pickle.PickleBuffer]):
    """The pool's end of a lease. It holds the memory, and learns when the lease dies."""

    __slots__ = ("memory", "sweeps")
    memory: np.ndarray
    sweeps: int  # how many there had been when the lease began


class _Shelf:
    """The buffers of one size, each by the claim of its latest lease."""

    def __init__(self) -> None:
        self.claims: dict[int, _Claim] = {}  # by id, whether their leases are alive or not
        self.idle: collections.deque[_Claim] = collections.deque()  # the longest idle comes first


class _Pool:
    """Hands out buffers, takes them back, and frees those that there are too many of.

    A lease can end on any thread and inside any code, so nothing here takes a lock. A buffer is
    the one thread's that pops it from `idle`, and is only put there by a lease's end.
    """

    def __init__(self) -> None:
        self._shelves: dict[int, _Shelf] = {}
        self._peak_bytes = 0
        self._sweeps = 0
        self._sweeper = threading.Thread()

    def lease(self, size: int) -> Any:
        """An object with `size` aligned bytes, which return to the pool when it dies."""
        shelf = self._shelves.get(size)
        if shelf is None:
            shelf = self._shelves.setdefault(size, _Shelf())  # another thread may be first

        memory: Any  # numpy's stubs know the buffer protocol only from Python 3.12
        try:
            last_claim = shelf.idle.pop()  # the newest is the likeliest to be in a CPU's cache
            memory = shelf.claims.pop(id(last_claim)).memory
        except LookupError:
            memory = self._allocate(size)

        # numpy would look through an array or a memoryview, and keep only what is under it alive.
        lease = pickle.PickleBuffer(memory)
        claim = _Claim(lease, shelf.idle.append)
        claim.sweeps = self._sweeps
        claim.memory = memory
        shelf.claims[id(claim)] = claim
        return lease

    def bytes(self) -> tuple[int, int]:
        """The size of all buffers, and that of the idle ones."""
        shelves = self._shelves.copy().items()  # other threads may add to the original
        total = sum(size * len(shelf.claims) for size, shelf in shelves)
        idle = sum(size * len(shelf.idle) for size, shelf in shelves)
        return total, idle

    def _allocate(self, size: int) -> np.ndarray:
        """Makes a new buffer, after freeing the idle ones that are over the limit."""
        total, idle = self.bytes()
        self._peak_bytes = max(self._peak_bytes, total - idle + size)
        most_idle = max(_ALWAYS_KEPT, self._peak_bytes)
        self._free(idle - most_idle, last_used_by=self._sweeps)
        if total + size > _ALWAYS_KEPT and not self._sweeper.is_alive():
            self._sweeper = threading.Thread(target=self._sweep, name="buffer-sweeper", daemon=True)
            self._sweeper.start()

        memory = np.empty(size + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + size]

    def _free(self, excess: int, *, last_used_by: int) -> None:
        """Frees `excess` bytes of the idle buffers that were last leased by that sweep."""
        if excess <= 0:
            return
        for size, shelf in self._shelves.copy().items():
            with contextlib.suppress(LookupError):  # the shelf has no idle buffer left
                while excess > 0 and shelf.idle[0].sweeps <= last_used_by:
                    del shelf.claims[id(shelf.idle.popleft())]
                    excess -= size

    def _sweep(self) -> None:
        """Frees large buffers once they are no longer asked for, as after lifting a model."""
        while True:
            time.sleep(_SWEEP_SECONDS)
            _, idle = self.bytes()
            self._free(idle - _ALWAYS_KEPT, last_used_by=self._sweeps - 1)
            self._sweeps += 1

            total, _ = self.bytes()
            if total <= _ALWAYS_KEPT:
                self._peak_bytes = 0
                return


_pool = _Pool()
