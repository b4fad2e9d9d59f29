"""Aligned host memory, which the CPU backend uses in place instead of copying it.

Large buffers are reused, since faulting in fresh pages costs more than filling them. One is free
when nothing refers to it: every view refers to it, and JAX refers to the view that it was given
until the transfer has ended or, on CPU, until the array is deleted.
"""

import math
import sys
import threading

import numpy as np

ALIGNMENT = 64
_SMALLEST_REUSED = 128 << 10  # the allocator itself reuses smaller ones
_MOST_KEPT = 256 << 20
_MOST_SCANNED = 64


class _Buffer:
    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + ALIGNMENT, np.uint8)
        self.offset = -self.memory.ctypes.data % ALIGNMENT
        self._unused = sys.getrefcount(self.memory)

    def is_free(self) -> bool:
        return sys.getrefcount(self.memory) == self._unused


_kept: dict[int, list[_Buffer]] = {}
_lock = threading.RLock()


def empty(
    shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> np.ndarray:
    """An uninitialised, aligned array. `strides` may leave gaps in dimension 0."""
    size = shape[0] * strides[0] if strides else math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_REUSED:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT, strides)
    with _lock:  # until the view exists, the buffer still looks free
        buffer = _take(size)
        return np.ndarray(shape, dtype, buffer.memory, buffer.offset, strides)


def _take(size: int) -> _Buffer:
    step = 1 << (size.bit_length() - 4)  # sizes within an eighth of each other share buffers
    size = -(-size // step) * step
    for buffer in _kept.get(size, ()):
        if buffer.is_free():
            return buffer
    if size + sum(each * len(buffers) for each, buffers in _kept.items()) > _MOST_KEPT:
        _kept.clear()  # buffers in use live on, and are freed in the ordinary way
    buffer = _Buffer(size)
    if size <= _MOST_KEPT:
        _kept[size] = [*_kept.get(size, ()), buffer][-_MOST_SCANNED:]
    return buffer
