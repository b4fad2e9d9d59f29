"""Numpy's own files: a folder of `.npy`, or an `.npz`.

Either becomes an `ArrayDataset`. An `.npz` may be compressed, so it is read into memory. An `.npy`
is a header and then the array's bytes, so an `Npy` reads only the rows that are asked for: through
a memory map if the file is local, and otherwise by range.
"""

import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Literal

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset, Storage
from hostglobal.data.formats.in_memory import Array, ArrayDataset, gather
from hostglobal.data.formats.recognise import recognise
from hostglobal.data.keys import Key
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File, PathLike
from hostglobal.io.storage.listing import below, is_folder, one, shown
from hostglobal.io.storage.local import LocalFile
from hostglobal.io.storage.ranges import read_rows

NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 10_012  # numpy's own limit
# What numpy and zipfile raise for a damaged file. A header is parsed as Python.
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def arrays(path: PathLike) -> Dataset:
    """A source whose examples are dicts, with one row of each array. Pickles are refused.

    Args:
      path: A folder of `.npy` files, which are read by rows and give their names to the keys; one
        such file; or an `.npz`, which is read into memory.

    Raises:
      SourceError: A file is missing or damaged, or the arrays differ in length.
    """
    location = shown(path)
    folder, name = os.path.split(location)
    if "*" in name and not os.path.exists(location):
        raise SourceError(f"{location} is a pattern, but arrays takes a folder. Give {folder}.")

    if is_folder(path, unless=(".npy", ".npz")):
        files_by_name = _npy_files_in(path)
    else:
        files_by_name = {name: one(path)}
    files = list(files_by_name.values())

    columns: Mapping[str, Array | np.ndarray]
    if name in files_by_name and name.lower().endswith(".npz"):
        columns = _read_npz(files[0])
        remote_bytes = 0
    else:
        stems = [os.path.splitext(file_name)[0] for file_name in files_by_name]
        columns = {stem: Npy(file) for stem, file in zip(stems, files)}
        remote_bytes = sum(file.size for file in files if file.is_remote)

    restamp(files)
    key = Key([file.stamp for file in files])
    storage = Storage(files, remote_bytes=remote_bytes)
    return ArrayDataset(columns, location, file=location, key=key, storage=storage)


def _npy_files_in(folder: PathLike) -> dict[str, File]:
    files = {}
    for name, open_file in below(folder, deep=False).items():
        # macOS leaves a hidden file beside each real one.
        if name.lower().endswith(".npy") and not name.startswith("."):
            files[name] = open_file()
    if not files:
        raise SourceError(
            f"{shown(folder)} has no .npy files. Save each leaf there with numpy.save."
        )
    return files


class Npy(Array):
    """The array in a `.npy` file. Its values start at the byte `offset`."""

    def __init__(self, file: File) -> None:
        self._file = file
        header = io.BytesIO(_head_of_npy(file))
        try:
            self.shape, is_fortran, self.dtype = _parse_header(header)
        except _DAMAGE as error:
            raise _damaged(file, str(error)) from None
        self._order: Literal["C", "F"] = "F" if is_fortran else "C"
        self.offset = header.tell()

        if self.dtype.hasobject:
            raise _has_pickles(file)
        extra_bytes = file.size - self.offset - math.prod(self.shape) * self.dtype.itemsize
        if extra_bytes < 0:
            raise _damaged(file, f"{-extra_bytes} bytes are missing")
        if extra_bytes > 0:
            raise SourceError(
                f"{file.name} has {extra_bytes} bytes after its array, which would be skipped. Was "
                "numpy.save called on it twice? Save one array to each file."
            )

    def take(self, indices: np.ndarray) -> np.ndarray:
        file = self._file
        if isinstance(file, LocalFile):
            whole = np.ndarray(
                self.shape, self.dtype, file.mapped(), self.offset, order=self._order
            )
            rows = gather(whole, indices)
            file.check()  # afterwards, so that a change during the copy is noticed too
            return rows

        if self._order == "F":
            raise SourceError(
                f"{file.name} is in Fortran order, so no row of it can be fetched alone. Save "
                "numpy.ascontiguousarray of it."
            )
        row_shape = self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        starts = self.offset + indices * row_bytes
        data = read_rows([file], np.zeros_like(indices), starts, row_bytes)
        return np.ndarray((len(indices), *row_shape), self.dtype, data)


def _head_of_npy(file: File) -> bytes:
    """Reads enough of a file to hold its header, and refuses a file of another format."""
    head = file.head(_MOST_HEADER_BYTES)
    if head.startswith(NPY_MAGIC):
        return head
    problem = f"{file.name} does not start as a .npy file does"
    other_format = recognise(head, text_too=True)
    if other_format is None:
        raise SourceError(f"{problem}. Write it with numpy.save.")
    raise SourceError(f"{problem}: it is {other_format}.")


def _parse_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Reads an array's shape, whether it is in Fortran order, and its dtype."""
    version = np.lib.format.read_magic(stream)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _read_npz(file: File) -> dict[str, np.ndarray]:
    """Reads all the arrays of an `.npz`, which is a zip archive of `.npy` files."""
    columns = {}
    try:
        with file.reading() as stream, zipfile.ZipFile(stream) as archive:
            for name in archive.namelist():
                # numpy would refuse pickles too, but by the same error as for damage.
                with archive.open(name) as member:
                    _, _, dtype = _parse_header(member)
                if dtype.hasobject:
                    raise _has_pickles(file)

                with archive.open(name) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # zipfile checks the checksum only at the end
                columns[name.removesuffix(".npy")] = array
    except _DAMAGE as error:
        raise _damaged(file, str(error)) from None
    return columns


def _has_pickles(file: File) -> SourceError:
    return SourceError(
        f"{file.name} holds pickled Python objects, which are never loaded. Save numbers or "
        "fixed-width strings instead."
    )


def _damaged(file: File, how: str) -> SourceError:
    return SourceError(f"{file.name} is cut short or damaged ({how}). Write or copy it again.")
