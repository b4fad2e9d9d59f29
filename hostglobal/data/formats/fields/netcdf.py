"""`NetCdf`: a NetCDF-4 file, opened by xarray and h5netcdf over our storage.

An open file takes memory, and a source may have one for each day of decades. So only those that
were used last stay open, and any other is opened again when it is read.

HDF5 notices a file that is cut short. But a writer that stops early leaves a whole file, with
chunks that were never written and that read as the fill value. Those are refused, as Zarr's are.
"""

import collections
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.data.formats.fields.hdf5_bytes import Hdf5Bytes, Span
from hostglobal.data.formats.fields.stored import (
    ABSENT_CHUNKS,
    OPEN_OPTIONS,
    Region,
    Stored,
    grid_of,
    naming_damage,
)
from hostglobal.data.formats.recognise import HDF5, NETCDF_3, another_format, recognise
from hostglobal.io.storage.files import File

_MOST_OPEN = 256
_METADATA_BYTES = 1 << 16  # fetched at a time, while a file is opened
_MOST_COUNTED = 512  # chunks of a remote variable. Counting takes a request for every 60 or so

# The files that are open, from the least recently used on. Each change is one call on the dict.
_recently_used: collections.OrderedDict[int, "weakref.ref[NetCdf]"] = collections.OrderedDict()


class _Opened:
    """A file while it is open. It closes once nothing refers to it."""

    def __init__(self, file: File) -> None:
        self.bytes = Hdf5Bytes(file)
        libraries = [
            require_for(file.name, module, extra="xarray")
            for module in ("h5py", "h5netcdf", "xarray")
        ]
        with naming_damage(file.name):
            open_all = functools.partial(self._open, *libraries)
            self.bytes.call(open_all, least_bytes=_METADATA_BYTES)

    def _open(self, h5py: Any, h5netcdf: Any, xarray: Any) -> None:
        # A later attempt finds the metadata that this one has read.
        if not hasattr(self, "hdf5"):
            self.hdf5 = h5py.File(self.bytes, "r")
            weakref.finalize(self, self.hdf5.close)  # at exit too, while Python can still be called
        netcdf = h5netcdf.File(self.hdf5, "r", decode_vlen_strings=True, phony_dims="access")
        backend = xarray.backends.H5NetCDFStore(netcdf, mode="r")
        self.dataset = xarray.open_dataset(backend, **OPEN_OPTIONS)


class NetCdf(Stored):
    """One file. Workers open it for themselves."""

    file: File

    def __init__(self, file: File) -> None:
        head = file.head()
        kind = recognise(head, text_too=True)
        if kind == NETCDF_3:
            raise SourceError(
                f"{file.name} is {kind}, and only NetCDF-4 is read in parts. Convert it with "
                "`nccopy -k nc4`, or open it with xarray and give the Dataset."
            )
        if kind != HDF5:
            raise another_format(file.name, head, "NetCDF-4")

        self.name = file.name
        self.file = file
        self._opened: _Opened | None = None
        self._opening = threading.Lock()
        self._unchecked: set[str] = set()  # variables whose chunks are looked for as they are read
        self._spans: dict[str, Span] = {}  # of the variables that have no chunks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None, "_opening": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _opening=threading.Lock())

    @property
    def dataset(self) -> Any:
        return self._open().dataset

    def use(self, variables: Sequence[str], *, allows_absent: bool) -> None:
        opened = self._open()
        for variable in variables:
            inspect = functools.partial(self._inspect, opened, variable, allows_absent)
            with naming_damage(self.name):
                opened.bytes.call(inspect)

    def _inspect(self, opened: _Opened, variable: str, allows_absent: bool) -> None:
        """Notes where a variable lies, and refuses it if some of it was never written."""
        array = _array_of(opened, variable)
        offset = array.id.get_offset()
        if offset is not None and not array.dtype.hasobject:
            self._spans[variable] = (offset, offset + array.id.get_storage_size())
        if allows_absent:
            return

        # A variable may be shorter than a dimension that has no limit.
        shape = opened.dataset.variables[variable].shape
        if array.shape[: len(shape)] != shape:
            raise self._never_written(variable)
        if array.chunks is None:
            if array.size and not array.id.get_storage_size():
                raise self._never_written(variable)
            return

        count = math.prod(grid_of(array.shape, array.chunks))
        if self.file.is_remote and count > _MOST_COUNTED:
            self._unchecked.add(variable)
        elif array.id.get_num_chunks() < count:
            raise self._never_written(variable)

    def read(self, variable: str, region: Region) -> np.ndarray:
        opened = self._open()

        def attempt() -> np.ndarray:
            if variable in self._unchecked:
                self._check_is_written(opened, variable, region)
            return np.asarray(opened.dataset.variables[variable][region].values)

        corner = [cut.start for cut in region]
        with naming_damage(f"{self.name}, at {corner} of {variable!r},"):
            return opened.bytes.call(attempt, values=self._spans.get(variable))

    def _check_is_written(self, opened: _Opened, variable: str, region: Region) -> None:
        array = _array_of(opened, variable)
        corner = [cut.start for cut in region] + [0] * (array.ndim - len(region))
        try:
            # HDF5's other ways to ask go through its whole index. These bytes are needed anyway.
            array.id.read_direct_chunk(tuple(corner))
        except (OSError, RuntimeError):
            # If that was for lack of bytes, this error is dropped, and the call is made again.
            raise self._never_written(variable) from None

    def _never_written(self, variable: str) -> SourceError:
        return SourceError(
            f"{self.name} has chunks of {variable!r} that were never written, and would be read "
            "as its fill value. If its writer stopped early, write it again. If they are meant to "
            f'be empty, pass allow="{ABSENT_CHUNKS}".'
        )

    def _open(self) -> _Opened:
        with self._opening:
            opened = self._opened or _Opened(self.file)
            self._opened = opened

        _recently_used.pop(id(self), None)
        _recently_used[id(self)] = weakref.ref(self)
        while len(_recently_used) > _MOST_OPEN:
            with contextlib.suppress(KeyError):  # other threads have closed the rest
                _, reference = _recently_used.popitem(last=False)
                oldest = reference()
                if oldest is not None:
                    oldest._opened = None
        return opened


def _array_of(opened: _Opened, variable: str) -> Any:
    """A variable as h5py has it. NetCDF renames one that has the name of some other dimension."""
    renamed = f"_nc4_non_coord_{variable}"
    return opened.hdf5[renamed if renamed in opened.hdf5 else variable]
