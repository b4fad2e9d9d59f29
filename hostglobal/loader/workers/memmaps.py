"""Pickles a view of a memory-mapped file as its place in that file, so that it is not copied.

`MappedViews.reduce` finds the mapping under an array, and the `_Region` of a file that it shows.
Unpickling maps that region again, and makes the same view of it.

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
        """Whether a path leads to this region's very file."""
        try:
            status = os.stat(path)
        except OSError:
            return False
        return status.st_dev == self.device and status.st_ino == self.inode


class _SharedMapping(NamedTuple):
    """A line of /proc/self/maps."""

    addresses: range
    is_writable: bool
    offset: int  # in the file
    inode: int
    path: str


class _Layout(NamedTuple):
    """Where an array lies in its mapping."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]
    is_writable: bool


# Each mapping has one `_Region` object, so a pickle has it once, and its views share memory again.
_regions: weakref.WeakKeyDictionary[mmap.mmap, _Region | None] = weakref.WeakKeyDictionary()


class MappedViews:
    """The views of mapped files in one pickle. Keep it for as long as that pickle may be loaded."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []  # which keep their files open, even deleted ones

    def reduce(self, array: Any) -> tuple[Any, ...] | None:
        """How to pickle `array` by reference, or None if it has to be copied."""
        if type(array) not in _ARRAY_TYPES:
            return None
        mapping = _mapping_of(array)
        if mapping is None or array.size == 0 or array.dtype.hasobject:
            return None

        address = np.frombuffer(mapping, np.uint8).ctypes.data
        if mapping not in _regions:
            _regions[mapping] = self._find_region(address, len(mapping))
        region = _regions[mapping]
        if region is None or not region.is_at(region.path):
            return None

        self._mappings.append(mapping)
        layout = _Layout(
            shape=array.shape,
            dtype=array.dtype,
            offset=array.ctypes.data - address,
            strides=array.strides,
            is_writable=array.flags.writeable,
        )
        attributes = dict(getattr(array, "__dict__", {}))  # a memmap's `filename` and the like
        attributes.pop("_mmap", None)
        return _view_of, (region, type(array), layout, attributes)

    @functools.cached_property
    def _shared_mappings(self) -> list[_SharedMapping]:
        """This process's mappings of files, but for those that are copy-on-write."""
        try:
            with open("/proc/self/maps", "rb") as file:
                lines = [os.fsdecode(line).rstrip("\n") for line in file]
        except OSError:
            return []

        mappings = []
        for line in lines:
            fields = line.split(maxsplit=5)
            if len(fields) < 6:  # it has no path
                continue
            addresses, permissions, offset, _, inode, path = fields
            # One that is copy-on-write ends in "p". It may hold edits that its file does not.
            if not permissions.endswith("s"):
                continue
            start, stop = addresses.split("-")
            mapping = _SharedMapping(
                addresses=range(int(start, 16), int(stop, 16)),
                is_writable="w" in permissions,
                offset=int(offset, 16),
                inode=int(inode),
                path=path,
            )
            mappings.append(mapping)
        return mappings

    def _find_region(self, address: int, size: int) -> _Region | None:
        """The region that is mapped at an address, or None unless its file still has a name."""
        for mapping in self._shared_mappings:
            if address not in mapping.addresses:
                continue
            try:
                status = os.stat(mapping.path)
            except OSError:
                return None
            if not stat.S_ISREG(status.st_mode) or status.st_ino != mapping.inode:
                return None
            return _Region(
                path=mapping.path,
                device=status.st_dev,
                inode=status.st_ino,
                offset=mapping.offset + address - mapping.addresses.start,
                size=size,
                is_writable=mapping.is_writable,
                process=os.getpid(),
            )
        return None


def _mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """The mapping that holds an array's memory, through however many views."""
    owner: Any = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


# Unpickling.


def _map_again(*fields: Any) -> mmap.mmap:
    """Finds the file of the `_Region` that has these fields, and maps that region."""
    region = _Region(*fields)
    # A file that has lost its name since it was pickled is still open in the process that maps it.
    open_files = glob.iglob(f"/proc/{region.process}/fd/*")
    for path in itertools.chain([region.path], open_files):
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
    """Maps a region so that, as with any other array, a worker's edits stay its own."""
    if region.is_writable:
        with contextlib.suppress(OSError):  # copy-on-write is refused for a file larger than memory
            return mmap.mmap(descriptor, region.size, access=mmap.ACCESS_COPY, offset=region.offset)
    return mmap.mmap(descriptor, region.size, access=mmap.ACCESS_READ, offset=region.offset)


def _view_of(mapping: Any, array_type: Any, layout: _Layout, attributes: dict[str, Any]) -> Any:
    """Makes the array that `reduce` was given. Its region has become a `mapping` by now."""
    array = np.ndarray.__new__(
        array_type, layout.shape, layout.dtype, mapping, layout.offset, layout.strides
    )
    if not layout.is_writable:
        array.flags.writeable = False
    if array_type is np.memmap:
        vars(array).update(attributes, _mmap=mapping)
    return array
