"""Numpy's own files: a folder of `.npy`, or an `.npz`."""

import io
import math
import os
import tokenize
import zipfile
import zlib

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import (
    Dataset,
    Storage,
)
from hostglobal.data.formats.in_memory import Array, ArrayDataset, gather
from hostglobal.data.formats.recognise import recognise
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File, PathLike
from hostglobal.io.storage.listing import below, is_folder, one, shown
from hostglobal.io.storage.local import LocalFile
from hostglobal.io.storage.ranges import read_rows

NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 10_012  # numpy's own limit
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def arrays(path: PathLike) -> Dataset:
    """A source whose examples are dicts, with one row of each array. Pickles are refused.

    Args:
      path: A folder of `.npy` files, which are read by rows and give their names to the keys; one
        such file; or an `.npz`, which is read into memory.

    Raises:
      SourceError: A file is missing or damaged, or the arrays differ in length.
    """
    origin = shown(path)
    folder, name = os.path.split(origin)
    if "*" in name and not os.path.exists(origin):
        raise SourceError(f"{origin} is a pattern, but arrays takes a folder. Give {folder}.")
    if not is_folder(path, unless=(".npy", ".npz")):
        files = {name: one(path)}
    else:  # dot files are left by macOS beside the real ones
        found = below(path, deep=False).items()
        files = {n: opener() for n, opener in found if n.lower().endswith(".npy") and n[0] != "."}
        if not files:
            raise SourceError(f"{origin} has no .npy files. Save each leaf there with numpy.save.")
    if name in files and name.lower().endswith(".npz"):
        dataset, remote_bytes = ArrayDataset(_read_npz(files[name]), origin), 0
    else:
        dataset = ArrayDataset({os.path.splitext(n)[0]: Npy(f) for n, f in files.items()}, origin)
        remote_bytes = sum(file.size for file in files.values() if file.is_remote)
    restamp(list(files.values()))
    key = Key([file.stamp for file in files.values()])
    dataset.extents = [Extent(len(dataset), origin, key)]
    dataset.storage = Storage(list(files.values()), remote_bytes=remote_bytes)
    return dataset


class Npy(Array):
    """The array in a `.npy` file."""

    def __init__(self, file: File) -> None:
        self._file = file
        head = file.head(_MOST_HEADER_BYTES)
        if not head.startswith(NPY_MAGIC):
            found = recognise(head, text_too=True)
            raise SourceError(
                f"{file.name} does not start as a .npy file does"
                + (f": it is {found}." if found else ". Write it with numpy.save.")
            )
        stream, form = io.BytesIO(head), np.lib.format
        try:
            is_first = form.read_magic(stream) == (1, 0)
            read_header = form.read_array_header_1_0 if is_first else form.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read_header(stream)
            self.offset = stream.tell()
            extra = file.size - self.offset - math.prod(self.shape) * self.dtype.itemsize
            if self.dtype.hasobject or extra < 0:
                raise ValueError(
                    "objects" if self.dtype.hasobject else f"{-extra} bytes are missing"
                )
        except _DAMAGE as error:
            raise _unreadable(file, error) from None
        if extra:
            raise SourceError(
                f"{file.name} has {extra} bytes after its array, which would be skipped. Was "
                "numpy.save called on it twice? Save one array to each file."
            )

    def take(self, indices: np.ndarray) -> np.ndarray:
        file, row = self._file, self.shape[1:]
        if isinstance(file, LocalFile):
            order = "F" if self._is_fortran else None
            whole = np.ndarray(self.shape, self.dtype, file.mapped(), self.offset, None, order)  # type: ignore[arg-type]
            rows = gather(whole, indices)
            file.check()
            return rows
        if self._is_fortran:
            raise SourceError(
                f"{file.name} is in Fortran order, so no row of it can be fetched alone. Save "
                "numpy.ascontiguousarray of it."
            )
        size = math.prod(row) * self.dtype.itemsize
        found = read_rows([file], 0 * indices, self.offset + indices * size, size)
        return np.ndarray((len(indices), *row), self.dtype, found)


def _read_npz(file: File) -> dict[str, np.ndarray]:
    try:
        with file.reading() as opened, zipfile.ZipFile(opened) as archive:
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # the checksum is checked at the end
                arrays[name.removesuffix(".npy")] = array
            return arrays
    except _DAMAGE as error:
        raise _unreadable(file, error) from None


def _unreadable(file: File, error: Exception) -> SourceError:
    if "object" in str(error).lower():
        return SourceError(
            f"{file.name} holds pickled Python objects, which are never loaded. Save numbers or "
            "fixed-width strings instead."
        )
    return SourceError(f"{file.name} is cut short or damaged ({error}). Write or copy it again.")
