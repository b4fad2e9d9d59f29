"""Pickles a view of a memory-mapped file as its place in that file, so that it is not copied.

Only Linux tells which file lies behind a mapping, so elsewhere every view is copied. A memmap's
`filename` would not do: another file may have taken that name since.
"""

import contextlib
import functools
import glob
import itertools
import mmap
import os
import stat
import weakref
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError

_ARRAY_TYPES = (np.ndarray, np.memmap, np.recarray)  # other subclasses may have state of their own


class _Region(NamedTuple):
    """The bytes of a file that one mapping covers. Unpickling it maps them again."""

    path: str
    device: int
    inode: int
    offset: int
    size: int
    is_writable: bool
    process: int  # which has the mapping

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, tuple(self)

    def is_at(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            found = os.stat(path)
            return (found.st_dev, found.st_ino) == (self.device, self.inode)
        return False


_regions: "weakref.WeakKeyDictionary[mmap.mmap, _Region | None]" = weakref.WeakKeyDictionary()


class MappedViews:
    """The views of mapped files in one pickle. Keep it for as long as that pickle may be loaded."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []  # which keep their files open, even deleted ones

    def reduce(self, array: Any) -> tuple[Any, ...] | None:
        """How to pickle `array` by reference, or None if it has to be copied."""
        if type(array) not in _ARRAY_TYPES or (mapping := _mapping_of(array)) is None:
            return None
        if not array.size or array.dtype.hasobject:
            return None
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        if mapping not in _regions:
            _regions[mapping] = self._find_region(start, len(mapping))
        if (region := _regions[mapping]) is None or not region.is_at(region.path):
            return None
        self._mappings.append(mapping)
        layout = array.shape, array.dtype, array.ctypes.data - start, array.strides
        attributes = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"}
        return _view, (type(array), region, *layout, array.flags.writeable, attributes)

    @functools.cached_property
    def _shared_mappings(self) -> list[list[str]]:
        """For each of this process's: addresses, permissions, offset, device, inode and path."""
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as file:
            rows = (os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in file)
            # A copy-on-write mapping ends in "p". It may hold edits that its file does not.
            return [row for row in rows if len(row) == 6 and row[1].endswith("s")]
        return []

    def _find_region(self, start: int, size: int) -> _Region | None:
        """None unless the mapping at this address shows a file that still has a name."""
        for addresses, permissions, offset, _, inode, path in self._shared_mappings:
            low, high = (int(each, 16) for each in addresses.split("-"))
            if not low <= start < high:
                continue
            with contextlib.suppress(OSError):
                found = os.stat(path)
                if stat.S_ISREG(found.st_mode) and found.st_ino == int(inode):
                    place = found.st_dev, found.st_ino, int(offset, 16) + start - low, size
                    return _Region(path, *place, "w" in permissions, os.getpid())
        return None


def _mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """The mapping that holds an array's memory, through however many views."""
    owner: Any = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _map_again(*fields: Any) -> mmap.mmap:
    region = _Region(*fields)
    # A file that has lost its name since it was pickled is still open in the process that maps it.
    for path in itertools.chain([region.path], glob.iglob(f"/proc/{region.process}/fd/*")):
        if not region.is_at(path):
            continue
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if region.is_at(f"/proc/self/fd/{file.fileno()}"):  # and not replaced just now
                return _map(file.fileno(), region)
    raise SourceError(
        f"{region.path} was deleted or replaced while it was memory-mapped, and cannot be shared "
        "with workers. Leave it in place, or use read_threads."
    )


def _map(descriptor: int, region: _Region) -> mmap.mmap:
    """Never writes to the file: as with any other array, a worker's edits stay its own."""
    if region.is_writable:
        with contextlib.suppress(OSError):  # which it is if the file is larger than memory
            return mmap.mmap(descriptor, region.size, access=mmap.ACCESS_COPY, offset=region.offset)
    return mmap.mmap(descriptor, region.size, access=mmap.ACCESS_READ, offset=region.offset)


def _view(
    kind: Any,
    mapping: Any,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    is_writable: bool,
    attributes: dict[str, Any],
) -> Any:
    array = np.ndarray.__new__(kind, shape, dtype, mapping, offset, strides)
    array.flags.writeable &= is_writable
    if kind is np.memmap:
        vars(array).update(attributes, _mmap=mapping)
    return array
