"""`tokens`: flat files of tokens, cut into windows for next-token prediction.

A *window* is `seq_len` tokens and the one that follows them. Its `inputs` lack the last, and its
`targets` the first. Where a window lies is arithmetic, so these files need no index. What each file
holds is found out in token_inspection.py.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hostglobal.base import arguments, buffers
from hostglobal.base.arguments import Count, Positive
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.data.dataset import Dataset, Storage
from hostglobal.data.examples.containers import Columns
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.formats.records.token_inspection import inspect_files
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.cache.entries import Summary
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import find
from hostglobal.io.storage.ranges import read_rows

_INT32 = np.dtype(np.int32)
_INT32_ID_LIMIT = 1 << 31
_LARGEST_USUAL_VOCABULARY = 1 << 24
_ALL_ROWS = slice(None)


def tokens(
    paths: Paths,
    *,
    seq_len: Positive,
    dtype: DTypeLike | None = None,
    eod_id: Count | None = None,
    bos_id: Count | None = None,
    vocab_size: Positive | None = None,
) -> Dataset:
    """A source of `inputs` and next-token `targets`, each `int32[seq_len]`.

    Args:
      paths: A file, a folder, a glob, or a list of those. A glob's files are taken in sorted order.
      seq_len: Windows start this far apart, and never cross from one file to the next.
      dtype: Of the tokens in a raw file (nanoGPT writes `"uint16"`). A `.npy` knows its own.
      eod_id: The token that ends a document. With it, examples also have `segment_ids`, which
        count from 1, and `positions`, which start again at each document and each window.
      bos_id: The same, for a token that starts a document, as in llm.c's files.
      vocab_size: A bound that every token is checked against.

    Raises:
      SourceError: A file is missing, too short, of another format, or not of that dtype.
    """
    seq_len = arguments.whole_number("seq_len", seq_len, least=1)
    boundary_ids = {}
    if eod_id is not None:
        boundary_ids["eod_id"] = arguments.whole_number("eod_id", eod_id, least=0)
    if bos_id is not None:
        boundary_ids["bos_id"] = arguments.whole_number("bos_id", bos_id, least=0)
    if vocab_size is not None:
        vocab_size = arguments.whole_number("vocab_size", vocab_size, least=1)
    stated_dtype = None if dtype is None else token_dtype(dtype)

    files = find(paths, r"\.(bin|npy)$")
    restamp(files)
    summaries = inspect_files(files, stated_dtype)
    return TokenDataset(
        files, summaries, seq_len=seq_len, boundary_ids=boundary_ids, vocab_size=vocab_size
    )


def token_dtype(dtype: Any) -> np.dtype:
    """Parses the argument `dtype`, which must name a type of integers, in any case."""
    try:
        parsed: np.dtype = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype)
        if parsed.kind in "iu":
            return parsed
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ConfigError(f'dtype must be an integer type such as "uint16", but is {dtype!r}.')


class _WindowsShard(RootShard):
    __slots__ = ()
    dataset: "TokenDataset"

    def token_lengths(self) -> np.ndarray:
        return np.full(self.examples, self.dataset.seq_len)


class TokenDataset(Root):
    """The windows of some files, which may differ in their dtypes.

    Args:
      files: The files of tokens.
      summaries: What `inspect_files` found in each.
      seq_len: How far apart the windows start.
      boundary_ids: Those of `eod_id` and `bos_id` that were given, by those names.
      vocab_size: A bound on every token, if one was given.
    """

    shard_type = _WindowsShard

    def __init__(
        self,
        files: Sequence[File],
        summaries: Sequence[Summary],
        *,
        seq_len: int,
        boundary_ids: Mapping[str, int],
        vocab_size: int | None,
    ) -> None:
        self.seq_len = seq_len
        self._boundary_ids = boundary_ids
        self._id_limit = min(vocab_size or _INT32_ID_LIMIT, _INT32_ID_LIMIT)

        extents = []
        for file, summary in zip(files, summaries):
            self._check_arguments_fit(file, summary, vocab_size)
            window_count = (summary["length"] - 1) // seq_len  # the last token is only a target
            key = Key([file.stamp, seq_len, summary["dtype"], dict(boundary_ids)])
            extents.append(Extent(window_count, file.name, key))
        remote_bytes = sum(file.size for file in files if file.is_remote)
        super().__init__(extents, storage=Storage(files, remote_bytes=remote_bytes))

        # The distinct dtypes. And for each file, which of those it has, and where its tokens start.
        file_dtypes = [np.dtype(summary["dtype"]) for summary in summaries]
        self._dtypes = list(dict.fromkeys(file_dtypes))
        self._dtype_numbers = np.array([self._dtypes.index(dtype) for dtype in file_dtypes])
        self._offsets = np.array([summary["offset"] for summary in summaries])

        # `bos_id` is in the digest only if it is given, since released states have no place for it.
        openings = [[summary["length"], summary["opening"]] for summary in summaries]
        outline = [seq_len, boundary_ids.get("eod_id"), openings]
        if "bos_id" in boundary_ids:
            outline.append(boundary_ids["bos_id"])
        self._metadata_digest = digest_of(outline)
        self._documents_digest = digest_of(openings)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        shape = (len(indices), self.seq_len)
        inputs = buffers.empty(shape, _INT32)
        targets = buffers.empty(shape, _INT32)
        for rows, file_numbers, windows in self._read_windows(indices):
            self._check_ids(windows, file_numbers)
            inputs[rows] = windows[:, :-1]
            targets[rows] = windows[:, 1:]

        batch = {"inputs": inputs, "targets": targets}
        if self._boundary_ids:
            batch |= _segments(inputs, **self._boundary_ids)
        return Columns(batch, len(indices))

    @property
    def every_token_is_a_target(self) -> bool:
        return True

    @property
    def token_count(self) -> int:
        return self.seq_len * len(self)

    @property
    def identity(self) -> Identity:
        return Identity(
            self._metadata_digest,
            lambda: self._content_digest,
            documents_digest=self._documents_digest,
        )

    @functools.cached_property
    def _content_digest(self) -> str:
        indices = sampled_indices(len(self))
        sampled = np.empty((len(indices), self.seq_len + 1), np.int64)
        for rows, _, windows in self._read_windows(indices):
            sampled[rows] = windows
        return digest_of_arrays([sampled])

    def _read_windows(self, indices: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Reads windows, one dtype at a time. Yields their rows, their files, and their tokens."""
        all_file_numbers, window_numbers = self.locate(indices)
        for dtype_number, dtype in enumerate(self._dtypes):
            rows: Any = _ALL_ROWS
            if len(self._dtypes) > 1:
                rows = self._dtype_numbers[all_file_numbers] == dtype_number
            file_numbers = all_file_numbers[rows]

            stride = self.seq_len * dtype.itemsize
            starts = self._offsets[file_numbers] + window_numbers[rows] * stride
            data = read_rows(self.storage.files, file_numbers, starts, stride + dtype.itemsize)
            yield rows, file_numbers, data.view(dtype)

    def _check_ids(self, windows: np.ndarray, file_numbers: np.ndarray) -> None:
        """Raises if a window has a value that is no token id."""
        limits = np.iinfo(windows.dtype)
        can_only_hold_ids = limits.min == 0 and limits.max < self._id_limit
        if can_only_hold_ids or not windows.size:
            return
        for value in (int(windows.min()), int(windows.max())):
            if not 0 <= value < self._id_limit:
                row = (windows == value).any(axis=1).argmax()
                raise self._no_token_id(self.storage.files[file_numbers[row]], value, windows.dtype)

    def _check_arguments_fit(self, file: File, summary: Summary, vocab_size: int | None) -> None:
        """Raises if a file's length, its dtype or its first tokens are at odds with an argument."""
        dtype: np.dtype = np.dtype(summary["dtype"])
        largest_of_dtype = np.iinfo(dtype).max
        if summary["length"] <= self.seq_len:
            raise SourceError(
                f"{file.name} has {summary['length']} tokens, but one example needs "
                f"{self.seq_len + 1}. Join it to another file, leave it out, or lower seq_len."
            )
        for name, token_id in self._boundary_ids.items():
            if token_id > largest_of_dtype or token_id >= self._id_limit:
                raise SourceError(f"{name} {token_id} cannot occur in {file.name}, of {dtype}.")

        largest = summary["largest"]
        if vocab_size is None:
            # Two narrow ids read as one give a number that no vocabulary reaches.
            is_raw = summary["offset"] == 0
            if is_raw and largest >= _LARGEST_USUAL_VOCABULARY:
                raise SourceError(
                    f"{file.name} holds {largest} when it is read as {dtype}, which is no token id "
                    'of a usual vocabulary. Pass a narrower dtype, such as "uint16"; or if ids are '
                    "that large, pass vocab_size=."
                )
        elif vocab_size - 1 > largest_of_dtype:
            raise SourceError(
                f"{file.name} is read as {dtype}, which cannot hold {vocab_size} tokens. Check its "
                "dtype, and vocab_size."
            )
        elif largest >= vocab_size:
            raise self._no_token_id(file, largest, dtype)

    def _no_token_id(self, file: File, value: int, dtype: np.dtype) -> SourceError:
        problem = f"{file.name} holds {value}, which is no token id"
        if self._id_limit < _INT32_ID_LIMIT:
            problem += f" below vocab_size={self._id_limit}"
        return SourceError(f"{problem}. Is its dtype {dtype}?")


def _segments(
    inputs: np.ndarray, eod_id: int | None = None, bos_id: int | None = None
) -> dict[str, np.ndarray]:
    """Each token's `segment_ids` and `positions`, given the tokens that bound documents."""
    is_start = np.zeros(inputs.shape, bool) if bos_id is None else inputs == bos_id
    is_start[:, 0] = True
    if eod_id is not None:
        is_start[:, 1:] |= inputs[:, :-1] == eod_id

    # A token's segment is the number of starts up to it.
    segment_ids = buffers.empty(inputs.shape, _INT32)
    np.cumsum(is_start, axis=1, dtype=_INT32, out=segment_ids)

    # Its position is how far it lies from the latest of those.
    columns = np.arange(inputs.shape[1], dtype=_INT32)
    latest_starts = np.maximum.accumulate(is_start * columns, axis=1)
    positions = buffers.empty(inputs.shape, _INT32)
    np.subtract(columns, latest_starts, out=positions)
    return {"segment_ids": segment_ids, "positions": positions}
