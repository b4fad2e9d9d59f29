"""Aligned host memory, which the CPU backend uses in place instead of copying it.

Buffers are reused, since faulting in fresh pages costs more than filling them. One is free when
nothing refers to it or to its views. On every backend, JAX either copies a view during the call
or refers to it until the runtime is done with it (`HandleNumpyArray` in jaxlib's `py_values.cc`).
"""

import math
import sys
import threading
from collections.abc import Hashable

import numpy as np

ALIGNMENT = 64
_MOST_BYTES = 256 << 20
_MOST_BUFFERS = 4096
_MOST_ALIKE = 64


class _Buffer:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, stride: int) -> None:
        self._memory = np.empty(shape[0] * stride + ALIGNMENT, np.uint8)
        inner = [math.prod(shape[dim + 1 :]) * dtype.itemsize for dim in range(1, len(shape))]
        offset = -self._memory.ctypes.data % ALIGNMENT
        self.stacked = np.ndarray(shape, dtype, self._memory, offset, (stride, *inner))
        self.blocks = [self.stacked[i, ...] for i in range(shape[0])]
        self._unused = self._references()

    def _references(self) -> int:
        # A view of a view refers to the memory itself.
        return sys.getrefcount(self._memory) + sum(map(sys.getrefcount, self.blocks))

    def is_free(self) -> bool:
        return self._references() == self._unused


class _Pool:
    def __init__(self) -> None:
        self._kept: dict[Hashable, list[_Buffer]] = {}
        self._bytes = self._count = 0
        self._lock = threading.RLock()

    def take(
        self, user: Hashable, shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        key = (user, shape, dtype)
        with self._lock:  # until its blocks are in a new list, a buffer still looks free
            for buffer in self._kept.get(key, ()):
                if buffer.is_free():
                    return buffer.stacked, buffer.blocks.copy()
            stride = -(-math.prod(shape[1:]) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            buffer = _Buffer(shape, dtype, stride)
            self._keep(key, buffer, shape[0] * stride)
            return buffer.stacked, buffer.blocks.copy()

    def _keep(self, key: Hashable, buffer: _Buffer, size: int) -> None:
        if size > _MOST_BYTES or len(self._kept.get(key, ())) == _MOST_ALIKE:
            return
        if self._bytes + size > _MOST_BYTES or self._count == _MOST_BUFFERS:
            self._kept = {}  # buffers in use live on, and are freed in the ordinary way
            self._bytes = self._count = 0
        self._kept.setdefault(key, []).append(buffer)
        self._bytes += size
        self._count += 1


_pool = _Pool()


def blocks(
    user: Hashable, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[np.ndarray, list[np.ndarray]]:
    """An uninitialised array, and its `shape[0]` blocks, each contiguous and aligned.

    It is the caller's for as long as the blocks are referred to. Each `user` has its own buffers,
    so that the search for a free one stays short.
    """
    return _pool.take(user, shape, dtype)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised, aligned array."""
    return blocks(None, (1, *shape), dtype)[1][0].view()
