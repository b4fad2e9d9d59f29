"""Flat files of tokens, cut into windows for next-token prediction."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hostglobal import arguments
from hostglobal.arrays import buffers
from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import ConfigError, SourceError
from hostglobal.sources.examples import Columns
from hostglobal.sources.fingerprints import sampled_indices
from hostglobal.sources.formats.magic import recognise
from hostglobal.sources.formats.npy import NPY_MAGIC, Npy
from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.files import File, PathLike, read_rows
from hostglobal.storage.listing import expand

_INT32 = np.dtype(np.int32)
_OUTLINED_TOKENS = 64
_HEAD_BYTES = 2048


def tokens(
    paths: PathLike | Sequence[PathLike],
    *,
    seq_len: int,
    dtype: DTypeLike | None = None,
    eod_id: int | None = None,
) -> BuiltInSource:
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
    return TokenSource([_inspect(File(path), wanted) for path in expand(paths)], seq_len, eod_id)


def token_dtype(dtype: Any) -> np.dtype:
    try:
        parsed: np.dtype = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype)
        if parsed.kind in "iu":
            return parsed
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ConfigError(f'dtype must be an integer type such as "uint16", but is {dtype!r}.')


class _Tokens(NamedTuple):
    file: File
    dtype: np.dtype
    offset: int
    length: int
    opening: str  # a digest of the first few


class TokenSource(BuiltInSource):
    def __init__(self, files: Sequence[_Tokens], seq_len: int, eod_id: int | None) -> None:
        for each in files:
            if each.length <= seq_len:
                raise SourceError(
                    f"{each.file.path} has {each.length} tokens, but one example needs "
                    f"{seq_len + 1}. Join it to another file, leave it out, or lower seq_len."
                )
            if eod_id is not None and eod_id > np.iinfo(each.dtype).max:
                raise SourceError(
                    f"eod_id {eod_id} cannot occur in {each.file.path}, of {each.dtype}."
                )
        self._files = [each.file for each in files]
        self._offsets = np.array([each.offset for each in files])
        self._dtypes = list(dict.fromkeys(each.dtype for each in files))
        self._kinds = np.array([self._dtypes.index(each.dtype) for each in files])
        self._seq_len = seq_len
        self._eod_id = eod_id
        self._starts = np.cumsum([0, *((each.length - 1) // seq_len for each in files)])
        self.outline = digest_of([seq_len, eod_id, [[f.length, f.opening] for f in files]])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        shape = (len(indices), self._seq_len)
        inputs, targets = buffers.empty(shape, _INT32), buffers.empty(shape, _INT32)
        for rows, numbers, windows in self._windows(indices):
            self._check_range(windows, numbers)
            inputs[rows], targets[rows] = windows[:, :-1], windows[:, 1:]
        batch = {"inputs": inputs, "targets": targets}
        if self._eod_id is not None:
            batch |= _segments(inputs, self._eod_id)
        return Columns(batch, len(indices))

    def sample(self) -> str:
        indices = sampled_indices(len(self))
        sampled = np.empty((len(indices), self._seq_len + 1), np.int64)
        for rows, _, windows in self._windows(indices):
            sampled[rows] = windows
        return digest_of_arrays([sampled])

    def _windows(self, indices: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """For each dtype: its rows, their files, and their tokens with the one that follows."""
        all_numbers = self._starts.searchsorted(indices, side="right") - 1
        for kind, dtype in enumerate(self._dtypes):
            rows = self._kinds[all_numbers] == kind if len(self._dtypes) > 1 else slice(None)
            numbers, stride = all_numbers[rows], self._seq_len * dtype.itemsize
            starts = self._offsets[numbers] + (indices[rows] - self._starts[numbers]) * stride
            found = read_rows(self._files, numbers, starts, stride + dtype.itemsize)
            yield rows, numbers, found.view(dtype)

    def _check_range(self, windows: np.ndarray, numbers: np.ndarray) -> None:
        if windows.size and (windows.dtype.kind == "i" or windows.dtype.itemsize > 2):
            for value in (int(windows.min()), int(windows.max())):
                if not 0 <= value < 1 << 31:
                    file = self._files[numbers[(windows == value).any(1).argmax()]]
                    raise SourceError(
                        f"{file.path} holds {value}, which is no token id. Is its dtype "
                        f"{windows.dtype}?"
                    )


def _segments(inputs: np.ndarray, eod_id: int) -> dict[str, np.ndarray]:
    starts = np.ones(inputs.shape, bool)
    np.equal(inputs[:, :-1], eod_id, out=starts[:, 1:])
    columns = np.arange(inputs.shape[1], dtype=_INT32)
    ids, positions = buffers.empty(inputs.shape, _INT32), buffers.empty(inputs.shape, _INT32)
    np.cumsum(starts, axis=1, dtype=_INT32, out=ids)
    np.subtract(columns, np.maximum.accumulate(starts * columns, axis=1), out=positions)
    return {"segment_ids": ids, "positions": positions}


def _inspect(file: File, dtype: np.dtype | None) -> _Tokens:
    path, (head,) = file.path, file.read([0], [_HEAD_BYTES])
    if head.startswith(NPY_MAGIC):
        array = Npy(file)
        if len(array.shape) != 1 or array.dtype.kind not in "iu":
            raise SourceError(
                f"{path} is {array.dtype}{list(array.shape)}, not one flat array of integers. "
                "For rows that are already cut, use hg.sources.arrays."
            )
        if dtype is not None and dtype.name != array.dtype.name:
            raise SourceError(f"{path} holds {array.dtype}, not {dtype}. Leave dtype out.")
        dtype, offset = array.dtype, array.offset
    # Any text is tokens to a model that reads bytes.
    elif found := recognise(head, text_too=dtype is None or dtype.itemsize > 1):
        raise SourceError(
            f"{path} is {found}, not flat tokens. Leave it out of paths, or write its tokens to "
            "a file of their own with numpy's tofile."
        )
    elif dtype is None:
        raise SourceError(f'{path} does not record its dtype. Pass one, such as dtype="uint16".')
    else:
        offset = _header_size(path, head, file.size, dtype)
    length, rest = divmod(file.size - offset, dtype.itemsize)
    if rest:
        raise SourceError(
            f"{path} has {file.size} bytes, which is no whole number of {dtype} tokens. It is cut "
            "short, or its dtype is another."
        )
    size = min(length, _OUTLINED_TOKENS) * dtype.itemsize
    first = head[offset:][:size] if offset + size <= len(head) else file.read([offset], [size])[0]
    opening = digest_of_arrays([np.frombuffer(first, dtype).astype(np.int64)])
    return _Tokens(file, dtype, offset, length, opening)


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
