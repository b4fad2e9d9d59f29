"""Numpy's own files: a folder of `.npy`, or an `.npz`."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.sources.base import BatchSource, PathLike, file_size, local_path
from hostglobal.sources.memory import ArraySource

NPY_MAGIC = b"\x93NUMPY"
_DAMAGE = (OSError, ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile)


def arrays(path: PathLike) -> BatchSource:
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
        file_size(path)
        is_npz = path.suffix.lower() == ".npz"
        return ArraySource(_read_npz(path) if is_npz else {path.stem: map_npy(path)}, str(path))
    # Dot files are left by macOS beside the real ones.
    files = [f for f in path.iterdir() if f.suffix.lower() == ".npy" and f.name[0] != "."]
    if not files:
        raise SourceError(f"{path} has no .npy files. Save each leaf there with numpy.save.")
    return ArraySource({file.stem: map_npy(file) for file in sorted(files)}, str(path))


def map_npy(path: Path) -> np.memmap:
    size = file_size(path)
    try:
        with path.open("rb") as file:
            if file.read(len(NPY_MAGIC)) != NPY_MAGIC:
                raise ValueError("it does not start as a .npy file does")
        array: np.memmap = np.load(path, mmap_mode="r", allow_pickle=False)
    except _DAMAGE as error:
        raise _unreadable(path, error) from None
    if extra := size - array.offset - array.nbytes:
        raise SourceError(
            f"{path} has {extra} bytes after its array, which would be skipped. Was numpy.save "
            "called on it twice? Save one array to each file."
        )
    return array


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # the checksum is checked at the end
                arrays[name.removesuffix(".npy")] = array
            return arrays
    except (*_DAMAGE, zlib.error) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> SourceError:
    if "object" in str(error).lower():
        return SourceError(
            f"{path} holds pickled Python objects, which are never loaded. Save numbers or "
            "fixed-width strings instead."
        )
    return SourceError(f"{path} is cut short or damaged ({error}). Write or copy it again.")
