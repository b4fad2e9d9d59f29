"""Numpy's own files: a folder of `.npy`, or an `.npz`."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.sources.formats.magic import recognise
from hostglobal.sources.memory import ArraySource, Column
from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.files import File, PathLike, local_path

NPY_MAGIC = b"\x93NUMPY"
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def arrays(path: PathLike) -> BuiltInSource:
    """A source whose examples are dicts, with one row of each array. Pickles are refused.

    `path` is a folder of `.npy` files, which are memory-mapped and give their names to the keys;
    one such file; or an `.npz`, which is read into memory.
    """
    path = local_path(path)
    if not path.is_dir():
        if "*" in path.name and not path.exists():
            raise SourceError(
                f"{path} is a pattern, but arrays takes a folder. Give {path.parent}."
            )
        file, is_npz = File(path), path.suffix.lower() == ".npz"
        return ArraySource(_read_npz(file) if is_npz else {path.stem: Npy(file)}, str(path))
    # Dot files are left by macOS beside the real ones.
    files = [f for f in path.iterdir() if f.suffix.lower() == ".npy" and f.name[0] != "."]
    if not files:
        raise SourceError(f"{path} has no .npy files. Save each leaf there with numpy.save.")
    return ArraySource({file.stem: Npy(File(file)) for file in sorted(files)}, str(path))


class Npy(Column):
    """The array in a `.npy` file."""

    def __init__(self, file: File) -> None:
        self._file = file
        (head,) = file.read([0], [1024])
        if not head.startswith(NPY_MAGIC):
            found = recognise(head, text_too=True)
            raise SourceError(
                f"{file.path} does not start as a .npy file does"
                + (f": it is {found}." if found else ". Write it with numpy.save.")
            )
        try:
            with file.reading():
                array = np.load(file.path, mmap_mode="r", allow_pickle=False)
        except _DAMAGE as error:
            raise _unreadable(file, error) from None
        self.shape, self.dtype, self.offset = array.shape, array.dtype, array.offset
        self._strides = array.strides
        if extra := file.size - self.offset - math.prod(self.shape) * self.dtype.itemsize:
            raise SourceError(
                f"{file.path} has {extra} bytes after its array, which would be skipped. Was "
                "numpy.save called on it twice? Save one array to each file."
            )

    def read(self, copy: Callable[[np.ndarray], Any]) -> Any:
        memory = self._file.mapped()
        found = copy(np.ndarray(self.shape, self.dtype, memory, self.offset, self._strides))
        self._file.check()
        return found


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
            f"{file.path} holds pickled Python objects, which are never loaded. Save numbers or "
            "fixed-width strings instead."
        )
    return SourceError(f"{file.path} is cut short or damaged ({error}). Write or copy it again.")
