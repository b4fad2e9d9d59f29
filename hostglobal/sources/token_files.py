"""Flat files of tokens, cut into windows for next-token prediction."""

import collections
import functools
import glob
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hostglobal import arguments
from hostglobal.arrays import buffers
from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import ConfigError, SourceError
from hostglobal.sources.array_files import NPY_MAGIC, map_npy
from hostglobal.sources.base import BatchSource, PathLike, file_size, local_path

_INT32 = np.dtype(np.int32)
_MOST_OPEN_FILES = 128
_SAMPLED_TOKENS = 64


def tokens(
    paths: PathLike | Sequence[PathLike],
    *,
    seq_len: int,
    dtype: DTypeLike | None = None,
    eod_id: int | None = None,
) -> BatchSource:
    """A source of `inputs` and next-token `targets`, each `int32[seq_len]`.

    Args:
      paths: A file, a glob, or a list of those. A glob's files are taken in sorted order.
      seq_len: Windows start this far apart, and never cross from one file to the next.
      dtype: Of the tokens in a raw file (nanoGPT writes `"uint16"`). A `.npy` knows its own.
      eod_id: The token that ends a document. With it, examples also have `segment_ids`, which
        count from 1, and `positions`, which start again at each document and each window.
    """
    seq_len = arguments.whole_number("seq_len", seq_len, least=1)
    if eod_id is not None:
        eod_id = arguments.whole_number("eod_id", eod_id, least=0)
    wanted = None if dtype is None else token_dtype(dtype)
    return TokenSource([_inspect(path, wanted) for path in _expand(paths)], seq_len, eod_id)


def token_dtype(dtype: Any) -> np.dtype:
    try:
        parsed: np.dtype = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype)
        if parsed.kind in "iu":
            return parsed
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ConfigError(f'dtype must be an integer type such as "uint16", but is {dtype!r}.')


class _File(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    length: int  # in tokens
    sample: str


class TokenSource(BatchSource):
    def __init__(self, files: Sequence[_File], seq_len: int, eod_id: int | None) -> None:
        for file in files:
            if file.length <= seq_len:
                raise SourceError(
                    f"{file.path} has {file.length} tokens, but one example needs {seq_len + 1}. "
                    "Join it to another file, leave it out, or lower seq_len."
                )
            if eod_id is not None and eod_id > np.iinfo(file.dtype).max:
                raise SourceError(f"eod_id {eod_id} cannot occur in {file.path}, of {file.dtype}.")
        self._files = files
        self._seq_len = seq_len
        self._eod_id = eod_id
        self._starts = np.cumsum([0, *((file.length - 1) // seq_len for file in files)])
        self._windows = functools.lru_cache(_MOST_OPEN_FILES)(_map_windows)
        self.fingerprint = digest_of([seq_len, eod_id, [[f.length, f.sample] for f in files]])

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSource, (self._files, self._seq_len, self._eod_id)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        shape = (len(indices), self._seq_len)
        inputs, targets = buffers.empty(shape, _INT32), buffers.empty(shape, _INT32)
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        distinct = np.unique(numbers).tolist() if len(self._files) > 1 else [0]
        for number in distinct:
            rows = np.flatnonzero(numbers == number) if len(distinct) > 1 else slice(None)
            file = self._files[number]
            windows = self._windows(file, self._seq_len)[indices[rows] - self._starts[number]]
            _check_range(windows, file)
            inputs[rows], targets[rows] = windows[:, :-1], windows[:, 1:]
        batch = {"inputs": inputs, "targets": targets}
        return batch if self._eod_id is None else batch | _segments(inputs, self._eod_id)


def _map_windows(file: _File, seq_len: int) -> np.ndarray:
    """Every window of a file, with the token after it, as a view of the mapped file."""
    size, shape = file.dtype.itemsize, ((file.length - 1) // seq_len, seq_len + 1)
    try:
        with file.path.open("rb") as opened:
            memory = mmap.mmap(
                opened.fileno(), file.offset + file.length * size, access=mmap.ACCESS_READ
            )
    except (OSError, ValueError) as error:
        raise SourceError(
            f"{file.path} has gone or shrunk since it was opened ({error})."
        ) from None
    return np.ndarray(shape, file.dtype, memory, file.offset, (seq_len * size, size))


def _check_range(windows: np.ndarray, file: _File) -> None:
    if windows.size and (file.dtype.kind == "i" or file.dtype.itemsize > 2):
        for value in (int(windows.min()), int(windows.max())):
            if not 0 <= value < 1 << 31:
                raise SourceError(
                    f"{file.path} holds {value}, which is no token id. Is its dtype {file.dtype}?"
                )


def _segments(inputs: np.ndarray, eod_id: int) -> dict[str, np.ndarray]:
    starts = np.ones(inputs.shape, bool)
    np.equal(inputs[:, :-1], eod_id, out=starts[:, 1:])
    columns = np.arange(inputs.shape[1], dtype=_INT32)
    ids, positions = buffers.empty(inputs.shape, _INT32), buffers.empty(inputs.shape, _INT32)
    np.cumsum(starts, axis=1, dtype=_INT32, out=ids)
    np.subtract(columns, np.maximum.accumulate(starts * columns, axis=1), out=positions)
    return {"segment_ids": ids, "positions": positions}


def _expand(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path, pattern = local_path(given), os.path.expanduser(given)
        if path.exists() or glob.escape(pattern) == pattern:
            found.append(path)
        elif matches := sorted(glob.glob(pattern, recursive=True)):
            found += map(local_path, matches)
        else:
            raise SourceError(f"no file matches {path}. Check the pattern, on every host.")
    if not found:
        raise SourceError("paths is empty. Name at least one token file.")
    if twice := [path for path, count in collections.Counter(found).items() if count > 1]:
        raise SourceError(f"paths names {twice[0]} twice. Name it once; hg.Mix can weight it.")
    return found


def _inspect(path: Path, dtype: np.dtype | None) -> _File:
    size, offset = file_size(path), 0
    try:
        with path.open("rb") as file:
            head = file.read(2048)
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}.") from None
    if head.startswith(NPY_MAGIC) or path.suffix.lower() == ".npy":
        array = map_npy(path)
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise SourceError(
                f"{path} is {array.dtype}{list(array.shape)}, not one flat array of integers. "
                "For rows that are already cut, use hg.sources.arrays."
            )
        if dtype is not None and dtype.name != array.dtype.name:
            raise SourceError(f"{path} holds {array.dtype}, not {dtype}. Leave dtype out.")
        dtype, offset = array.dtype, array.offset
    elif dtype is None:
        raise SourceError(f'{path} does not record its dtype. Pass one, such as dtype="uint16".')
    else:
        offset = _header_size(path, head, size, dtype)
    length, rest = divmod(size - offset, dtype.itemsize)
    if rest:
        raise SourceError(
            f"{path} has {size} bytes, which is no whole number of {dtype} tokens. It is cut "
            "short, or its dtype is another."
        )
    first = np.fromfile(path, dtype, min(length, _SAMPLED_TOKENS), offset=offset)
    return _File(path, dtype, offset, length, digest_of_arrays([first.astype(np.int64)]))


def _header_size(path: Path, head: bytes, size: int, dtype: np.dtype) -> int:
    """llm.c's files are also called .bin, but open with 256 int32s: magic, version, count."""
    if len(head) < 1024:
        return 0
    magic, _, count = np.frombuffer(head, "<i4", 3).tolist()
    if magic not in (20240520, 20240801):
        return 0
    if size != 1024 + count * dtype.itemsize:
        raise SourceError(
            f"{path} declares {count} tokens in its header, but has {size - 1024} bytes after it. "
            f"It is cut short, or its dtype is not {dtype}."
        )
    return 1024
