"""Flat files of tokens, cut into windows for next-token prediction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hostglobal.base import arguments, buffers
from hostglobal.base.arguments import Count, Positive
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.data.dataset import (
    Dataset,
    Storage,
)
from hostglobal.data.examples.containers import Columns
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.formats.recognise import is_mds, is_text, recognise
from hostglobal.data.formats.records.npy import NPY_MAGIC, Npy
from hostglobal.data.formats.records.token_widths import refuse_wider_ids
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Kind, Recipe
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import find
from hostglobal.io.storage.ranges import read_rows

_INT32 = np.dtype(np.int32)
_DIGESTED_TOKENS = 64
_MOST_TOKENS = 1 << 31
_LARGEST_USUAL_VOCABULARY = 1 << 24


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
    given = {"eod_id": eod_id, "bos_id": bos_id}
    marks = {k: arguments.whole_number(k, v, least=0) for k, v in given.items() if v is not None}
    if vocab_size is not None:
        vocab_size = arguments.whole_number("vocab_size", vocab_size, least=1)
    wanted = None if dtype is None else token_dtype(dtype)
    files = find(paths, r"\.(bin|npy)$")
    restamp(files)

    if any(file.is_remote for file in files):
        keys = keys_of(files, None if wanted is None else wanted.str)
        recipe = Recipe(Kind("tokens"), keys, lambda n, _: (_inspect(files[n], wanted), b""))
        summaries = build(recipe._replace(is_network_bound=True)).summaries
    else:
        summaries = [_inspect(file, wanted) for file in files]

    # A released summary does not say that its file's ids are as wide as its dtype.
    unchecked = [
        (file, np.dtype(summary["dtype"]))
        for file, summary in zip(files, summaries)
        if summary["offset"] == 0 and not summary.get("width_fits")
    ]
    refuse_wider_ids(unchecked)
    return TokenDataset(files, summaries, seq_len, marks, vocab_size)


def token_dtype(dtype: Any) -> np.dtype:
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
    shard_type = _WindowsShard

    def __init__(
        self,
        files: Sequence[File],
        summaries: Sequence[Mapping[str, Any]],
        seq_len: int,
        marks: Mapping[str, int],
        vocab_size: int | None,
    ) -> None:
        self.seq_len = seq_len
        self._marks = marks
        self._bound = min(vocab_size or _MOST_TOKENS, _MOST_TOKENS)
        for file, each in zip(files, summaries):
            self._check_fits(file, each, vocab_size)
        dtypes = [each["dtype"] for each in summaries]
        self._dtypes = [np.dtype(name) for name in dict.fromkeys(dtypes)]
        self._kinds = np.array([self._dtypes.index(np.dtype(name)) for name in dtypes])
        self._offsets = np.array([each["offset"] for each in summaries])
        extents = []
        for file, summary in zip(files, summaries):
            key = Key([file.stamp, seq_len, summary["dtype"], dict(marks)])
            extents.append(Extent((summary["length"] - 1) // seq_len, file.name, key))
        remote_bytes = sum(file.size for file in files if file.is_remote)
        super().__init__(extents, storage=Storage(files, remote_bytes=remote_bytes))
        openings = [[each["length"], each["opening"]] for each in summaries]
        bos = [marks["bos_id"]] if "bos_id" in marks else []
        self._digest = digest_of([seq_len, marks.get("eod_id"), openings, *bos])
        self._files_digest = digest_of(openings)

    @property
    def identity(self) -> Identity:
        return Identity(self._digest, self._content_digest, documents_digest=self._files_digest)

    @property
    def token_count(self) -> int:
        return self.seq_len * len(self)

    def _check_fits(self, file: File, summary: Mapping[str, Any], vocab_size: int | None) -> None:
        dtype = np.dtype(summary["dtype"])
        if summary["length"] <= self.seq_len:
            raise SourceError(
                f"{file.name} has {summary['length']} tokens, but one example needs "
                f"{self.seq_len + 1}. Join it to another file, leave it out, or lower seq_len."
            )
        for key, value in self._marks.items():
            if value > min(np.iinfo(dtype).max, self._bound - 1):
                raise SourceError(f"{key} {value} cannot occur in {file.name}, of {dtype}.")
        if vocab_size and vocab_size - 1 > np.iinfo(dtype).max:
            raise SourceError(
                f"{file.name} is read as {dtype}, which cannot hold {vocab_size} tokens. Check its "
                "dtype, and vocab_size."
            )
        if vocab_size and summary["largest"] >= vocab_size:
            raise self._no_token(file, summary["largest"], dtype)
        # Two narrow ids read as one give a number that no vocabulary reaches.
        is_raw = summary["offset"] == 0
        if is_raw and not vocab_size and summary["largest"] >= _LARGEST_USUAL_VOCABULARY:
            raise SourceError(
                f"{file.name} holds {summary['largest']} when it is read as {dtype}, which is no "
                'token id of a usual vocabulary. Pass a narrower dtype, such as "uint16"; or if '
                "ids are that large, pass vocab_size=."
            )

    def _no_token(self, file: File, value: int, dtype: np.dtype) -> SourceError:
        bound = f" below vocab_size={self._bound}" * (self._bound < _MOST_TOKENS)
        return SourceError(
            f"{file.name} holds {value}, which is no token id{bound}. Is its dtype {dtype}?"
        )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        shape = (len(indices), self.seq_len)
        inputs, targets = buffers.empty(shape, _INT32), buffers.empty(shape, _INT32)
        for rows, numbers, windows in self._windows(indices):
            self._check_range(windows, numbers)
            inputs[rows], targets[rows] = windows[:, :-1], windows[:, 1:]
        batch = {"inputs": inputs, "targets": targets}
        if self._marks:
            batch |= _segments(inputs, **self._marks)
        return Columns(batch, len(indices))

    def _content_digest(self) -> str:
        indices = sampled_indices(len(self))
        sampled = np.empty((len(indices), self.seq_len + 1), np.int64)
        for rows, _, windows in self._windows(indices):
            sampled[rows] = windows
        return digest_of_arrays([sampled])

    def _windows(self, indices: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """For each dtype: its rows, their files, and their tokens with the one that follows."""
        all_numbers, windows = self.locate(indices)
        for kind, dtype in enumerate(self._dtypes):
            rows = self._kinds[all_numbers] == kind if len(self._dtypes) > 1 else slice(None)
            numbers, stride = all_numbers[rows], self.seq_len * dtype.itemsize
            starts = self._offsets[numbers] + windows[rows] * stride
            found = read_rows(self.storage.files, numbers, starts, stride + dtype.itemsize)
            yield rows, numbers, found.view(dtype)

    def _check_range(self, windows: np.ndarray, numbers: np.ndarray) -> None:
        limits = np.iinfo(windows.dtype)
        if windows.size and (limits.min < 0 or limits.max >= self._bound):
            for value in (int(windows.min()), int(windows.max())):
                if not 0 <= value < self._bound:
                    file = self.storage.files[numbers[(windows == value).any(1).argmax()]]
                    raise self._no_token(file, value, windows.dtype)


def _segments(
    inputs: np.ndarray, eod_id: int | None = None, bos_id: int | None = None
) -> dict[str, np.ndarray]:
    starts = np.zeros(inputs.shape, bool) if bos_id is None else inputs == bos_id
    starts[:, 0] = True
    if eod_id is not None:
        starts[:, 1:] |= inputs[:, :-1] == eod_id
    columns = np.arange(inputs.shape[1], dtype=_INT32)
    ids, positions = buffers.empty(inputs.shape, _INT32), buffers.empty(inputs.shape, _INT32)
    np.cumsum(starts, axis=1, dtype=_INT32, out=ids)
    np.subtract(columns, np.maximum.accumulate(starts * columns, axis=1), out=positions)
    return {"segment_ids": ids, "positions": positions}


def _inspect(file: File, dtype: np.dtype | None) -> dict[str, Any]:
    """What a file holds: its dtype, where its tokens start, how many they are, and the first."""
    path = file.name
    head = file.head()
    if head.startswith(NPY_MAGIC):
        array = Npy(file)
        if len(array.shape) != 1 or array.dtype.kind not in "iu":
            raise SourceError(
                f"{path} is {array.dtype}{list(array.shape)}, not one flat array of integers. "
                "For rows that are already cut, use hg.sources.arrays."
            )
        if dtype is not None and dtype.name != array.dtype.name:
            raise SourceError(f"{path} holds {array.dtype}, not {dtype}. Leave dtype out.")
        dtype = array.dtype
        offset = array.offset
    else:
        _refuse_other_formats(file, head, dtype)
        if dtype is None:
            raise SourceError(
                f'{path} does not record its dtype. Pass one, such as dtype="uint16".'
            )
        offset = _header_size(path, head, file.size, dtype)
        if offset == 0:  # a header would have shown a wrong dtype
            refuse_wider_ids([(file, dtype)])

    length, rest = divmod(file.size - offset, dtype.itemsize)
    if rest:
        raise SourceError(
            f"{path} has {file.size} bytes, which is no whole number of {dtype} tokens. It is cut "
            "short, or its dtype is another."
        )
    size = min(length, _DIGESTED_TOKENS) * dtype.itemsize
    first = head[offset:][:size] if offset + size <= len(head) else file.read([offset], [size])[0]
    opening = np.frombuffer(first, dtype).astype(np.int64)
    return {
        "dtype": dtype.str,
        "offset": offset,
        "length": length,
        "opening": digest_of_arrays([opening]),
        "largest": int(opening.max(initial=0)),
        "width_fits": True,
    }


def _refuse_other_formats(file: File, head: bytes, dtype: np.dtype | None) -> None:
    text_too = dtype is None or dtype.itemsize > 1  # any text is tokens to a model that reads bytes
    found = recognise(head, text_too=text_too)
    if found or is_mds(file, head):
        raise SourceError(
            f"{file.name} is {found or 'an MDS shard'}, not flat tokens. Leave it out of paths, or "
            "write its tokens to a file of their own with numpy's tofile."
        )
    if text_too and is_text(file, head):
        raise SourceError(
            f"{file.name} seems to be plain text, not flat tokens: it starts with {head[:32]!r}. "
            'Tokenize it with hg.sources.tokenized, or pass dtype="uint8" to read its bytes as ids.'
        )


def _header_size(path: str, head: bytes, size: int, dtype: np.dtype) -> int:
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
