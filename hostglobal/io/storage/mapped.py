"""Copies from mapped files through the kernel.

If a process touches a mapped page that has been cut off its file, it dies of SIGBUS. If the kernel
does, the call fails. One call also takes a thousand ranges, where `pread` takes one.
"""

import ctypes
import os

import numpy as np

_RANGES_A_CALL = 1024  # Linux's IOV_MAX

# It "writes" to this same process. Only Linux has it, and a sandbox may refuse it.
_copy = getattr(ctypes.CDLL(None), "process_vm_writev", None)
if _copy is not None:
    _copy.restype = ctypes.c_ssize_t
    _copy.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]


def copy_ranges(addresses: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> bool:
    """Fills `out` with the bytes at these addresses. False if the kernel will not give them all."""
    if _copy is None:
        return False
    ranges = np.empty((len(sizes), 2), np.intp)
    ranges[:, 0], ranges[:, 1] = addresses, sizes
    room = np.array([out.ctypes.data, out.nbytes], np.intp)
    for first in range(0, len(ranges), _RANGES_A_CALL):
        some = ranges[first : first + _RANGES_A_CALL]
        count = _copy(os.getpid(), some.ctypes.data, len(some), room.ctypes.data, 1, 0)
        if count != some[:, 1].sum():
            return False
        room += (count, -count)
    return True
