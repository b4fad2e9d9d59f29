"""Copies from mapped files through the kernel.

If a process touches a mapped page that has been cut off its file, it dies of SIGBUS. If the kernel
does, the call fails. One call also takes a thousand ranges, where `pread` takes one.

The call is `process_vm_writev`, which copies between processes. Here a process writes to itself.
"""

import ctypes
import os

import numpy as np

_RANGES_PER_CALL = 1024  # Linux's IOV_MAX

# Only Linux has it, and a sandbox may refuse it.
_copy = getattr(ctypes.CDLL(None), "process_vm_writev", None)
if _copy is not None:
    _copy.restype = ctypes.c_ssize_t
    _copy.argtypes = [
        ctypes.c_int,  # the process to write to
        ctypes.c_void_p,  # the ranges to copy from
        ctypes.c_ulong,  # how many those are
        ctypes.c_void_p,  # the ranges to copy to
        ctypes.c_ulong,  # how many those are
        ctypes.c_ulong,  # flags
    ]


def copy_ranges(addresses: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> bool:
    """Fills `out` with the bytes at these addresses. False if the kernel will not give them all."""
    if _copy is None:
        return False

    # A range is laid out as C's `struct iovec`: an address, and then a size.
    sources = np.empty((len(sizes), 2), np.intp)
    sources[:, 0] = addresses
    sources[:, 1] = sizes
    unfilled = np.array([out.ctypes.data, out.nbytes], np.intp)

    for first in range(0, len(sources), _RANGES_PER_CALL):
        group = sources[first : first + _RANGES_PER_CALL]
        copied = _copy(os.getpid(), group.ctypes.data, len(group), unfilled.ctypes.data, 1, 0)
        if copied != group[:, 1].sum():
            return False
        unfilled += (copied, -copied)  # its address moves on, and its size shrinks
    return True
