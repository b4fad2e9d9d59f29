"""A source of text, as tokens that the cache keeps in Megatron's files.

Beside a file's entry lie a `.bin` and an `.idx`, and with `train_on` a `.mask`, which has a byte
for each token. The entry is written last. Its summary has the count of `tokens`, and `checks`: the
CRC-32s of the tokens, the documents' lengths and the flags.
"""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.digest import digest_of
from hostglobal.errors import ConfigError, SourceError, suggest
from hostglobal.examples.containers import Deferred, Examples
from hostglobal.formats import megatron
from hostglobal.progress import progress_bar
from hostglobal.sources.adapters import as_finite_source
from hostglobal.sources.indexed import Record
from hostglobal.sources.runs import FlatTokens, Found, Runs, read_runs
from hostglobal.sources.source import BuiltInSource, Source
from hostglobal.sources.spans import damaged_entry
from hostglobal.storage.catalog import Catalog
from hostglobal.storage.files import File
from hostglobal.storage.ranges import read_joined
from hostglobal.text.tokenizer import Tokenizer, load_tokenizer

TOKENS_VERSION = 1
_CHARACTERS_AT_ONCE, _TEXTS_AT_ONCE = 1 << 21, 1 << 13
_BATCHES_AT_ONCE = 2  # one keeps the cores busy while the other's results are copied

_Encoded = tuple[np.ndarray, np.ndarray, np.ndarray]  # tokens, documents' lengths, flags


def tokenized(
    source: Any,
    *,
    tokenizer: Any,
    eos: str | int | None,
    bos: str | int | None = None,
    column: str | Sequence[str] = "text",
    train_on: str | Sequence[str] | None = None,
) -> BuiltInSource:
    """A source of `{"tokens": int32[n]}`, one for each example of `source`.

    Args:
      tokenizer: A name on the hub, the path of a `tokenizer.json`, or a `tokenizers.Tokenizer`.
      eos: The text or id of a token to end each document with, or None. Nothing else is added.
      bos: The same, to start each with.
      column: The key of the text. Of several, each is tokenized alone, and they are joined.
      train_on: The columns whose tokens, with the closing `eos`, are targets. It adds
        `"loss_mask"`, with a flag for each token.
    """
    columns = [column] if isinstance(column, str) else column
    if not isinstance(columns, Sequence) or not columns or {*map(type, columns)} != {str}:
        raise ConfigError(f"column must be a name or a list of names, but is {column!r}.")
    targets = arguments.names("train_on", train_on)
    for name in targets or ():
        if name not in columns:
            raise ConfigError(
                f"train_on names {name!r}, but column does not. {suggest(name, columns)}"
            )
    texts, loaded = as_finite_source(source, "the source of text"), load_tokenizer(tokenizer)
    ends = loaded.id_of("bos", bos), loaded.id_of("eos", eos)
    return TokenizedSource(texts, loaded, list(columns), targets, *ends)


class TokenizedSource(FlatTokens):
    tokenizer: Tokenizer

    def __init__(
        self,
        texts: Source,
        tokenizer: Tokenizer,
        columns: list[str],
        targets: list[str] | None,
        bos: int | None,
        eos: int | None,
    ) -> None:
        self._texts, self.tokenizer, self._columns = texts, tokenizer, columns
        self._bos, self._eos = bos, eos
        self.has_flags = targets is not None
        # Which of a document's pieces are targets: its bos, each column, and its eos.
        self._flags = [False, *(name in (targets or ()) for name in columns), True]
        self._width = np.dtype(tokenizer.dtype).itemsize
        settings = [TOKENS_VERSION, tokenizer.digest, columns, bos, eos, targets and self._flags]
        self.extents = [
            each._replace(key=each.key and [settings, each.key]) for each in texts.extents
        ]
        self.files = texts.files
        self._catalog = Catalog("tokenized", [each.key for each in self.extents], self._write)
        self._advance: Callable[[int], object] = int
        with progress_bar("tokenizing", len(texts), "doc") as self._advance:
            counts = [each.examples for each in self.extents]
            found = self._catalog.fill(waits=False, on_found=lambda n: self._advance(counts[n]))
        self._advance = int
        self._tokens = np.array([summary["tokens"] for summary in found])
        self.token_count = int(self._tokens.sum())
        self.outline = digest_of([counts, self.has_flags, self.sample()])
        self.remote_bytes = self.token_count * self._width * self._catalog.is_remote

    def __len__(self) -> int:
        return int(self.extent_starts[-1])

    def sample(self) -> str:
        """Of every token, so it tells tokenizers apart, but not versions of their library."""
        return digest_of([summary["checks"] for summary in self._catalog.summaries])

    # Reading.

    def _file(self, extent: int, suffix: str) -> File:
        count, tokens = self.extents[extent].examples, int(self._tokens[extent])
        index = megatron.offset_place(count, 2 * count + 1)
        size = {".bin": tokens * self._width, ".mask": tokens, ".idx": index}[suffix]
        return self._catalog.beside(extent, suffix, size)

    def lengths(self, extent: int) -> np.ndarray:
        def read(_: object) -> np.ndarray:
            size = int(self._tokens[extent]) * self._width
            return np.diff(megatron.read_index(self._file(extent, ".idx"), size)[1]) // self._width

        return self._catalog.mending(read, [extent])

    def read_runs(self, runs: Runs, *, flags: bool = False) -> Found:
        suffix, dtype = (".mask", "?") if flags else (".bin", self.tokenizer.dtype)
        file_of = functools.partial(self._file, suffix=suffix)
        return self._catalog.mending(
            lambda some: read_runs(runs.select(some), file_of, dtype), runs.extents
        )

    def _runs(self, extents: np.ndarray, numbers: np.ndarray) -> Runs:
        counts, totals = np.diff(self.extent_starts)[extents], self._tokens[extents]
        wanted, sizes = megatron.offset_place(counts, numbers), np.full_like(numbers, 16)
        data, at = read_joined(functools.partial(self._file, suffix=".idx"), extents, wanted, sizes)
        edges = np.frombuffer(data, "<i8") // self._width
        starts, stops = edges[at // 8], np.where(numbers + 1 == counts, totals, edges[at // 8 + 1])
        if ((starts < 0) | (stops < starts) | (totals < stops)).any():
            raise damaged_entry()
        return Runs(extents, starts, stops - starts)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not len(indices):
            raise IndexError("a source of tokens cannot read an empty batch.")
        extents, numbers = self.in_extents(indices)
        runs = self._catalog.mending(lambda some: self._runs(extents[some], numbers[some]), extents)
        filled, stored = np.flatnonzero(runs.counts), [[b"", b""] for _ in indices]
        for kind in range(1 + self.has_flags) if len(filled) else ():
            values, starts = self.read_runs(runs.select(filled), flags=bool(kind))
            for row, start in zip(filled.tolist(), starts.tolist()):
                stored[row][kind] = values[start : start + runs.counts[row]].tobytes()
        each = zip(extents.tolist(), numbers.tolist(), stored)
        return Deferred(
            functools.partial(_decode, self.tokenizer.dtype, self.has_flags),
            [Record(n, i, tokens, flags) for n, i, (tokens, flags) in each],
        )

    # Writing.

    def _write(self, extent: int) -> tuple[dict[str, Any], bytes]:
        checks, count = [0, 0, 0], self.extents[extent].examples
        with contextlib.ExitStack() as stack:
            suffixes = (".idx", ".bin", ".mask")[: 2 + self.has_flags]
            index, *files = (
                stack.enter_context(self._catalog.keeping(extent, s)) for s in suffixes
            )
            writer = megatron.IndexWriter(index, self.tokenizer.dtype, count)
            for tokens, lengths, flags in self._encoded(extent):
                writer.add(lengths)
                for file, values in zip(files, (tokens, flags)):
                    file.write(values.data)
                checks = [
                    zlib.crc32(x.data, crc) for x, crc in zip((tokens, lengths, flags), checks)
                ]
                self._advance(len(lengths))
        return {"tokens": writer.tokens, "checks": checks}, b""

    def _encoded(self, extent: int) -> Iterator[_Encoded]:
        coming: collections.deque[Future[_Encoded]] = collections.deque()
        with ThreadPoolExecutor(_BATCHES_AT_ONCE, "tokenize") as pool:
            for first, texts in self._batches(extent):
                coming.append(pool.submit(self._encode, extent, first, texts))
                if len(coming) > _BATCHES_AT_ONCE:
                    yield coming.popleft().result()
            yield from (each.result() for each in coming)

    def _batches(self, extent: int) -> Iterator[tuple[int, list[str]]]:
        """The number of a document, and the texts of that and the next few."""
        first, size, texts = 0, 0, list[str]()
        for number, example in enumerate(self._texts.in_order(extent, self._columns)):
            for column in self._columns:
                text = example.get(column) if type(example) is dict else None
                if type(text) is not str:
                    text = self._as_text(example, column, extent, number)
                texts.append(text)
                size += len(text)
            if size >= _CHARACTERS_AT_ONCE or len(texts) >= _TEXTS_AT_ONCE:
                yield first, texts
                first, size, texts = number + 1, 0, []
        if texts:
            yield first, texts

    def _as_text(self, example: Any, column: str, extent: int, number: int) -> str:
        name = self.extents[extent].record_name(number)
        if isinstance(example, str) and len(self._columns) == 1:
            return str(example)
        if not isinstance(example, Mapping):
            raise SourceError(f"{name} is a {type(example).__name__}, not a dict with {column!r}.")
        if column not in example:
            raise SourceError(f"{name} has no column {column!r}. {suggest(column, example)}")
        text = example[column]
        if not isinstance(text, str | bytes):
            found = "null or missing" if text is None else f"{text!r:.60}, which is not text"
            fix = "Mend or remove that record, or name another column"
            raise SourceError(f"{column!r} of {name} is {found}. {fix}.")
        try:
            return str(text) if isinstance(text, str) else text.decode()
        except UnicodeDecodeError as error:
            raise SourceError(f"{column!r} of {name} is not UTF-8 ({error}). Mend it.") from None

    def _encode(self, extent: int, first: int, texts: list[str]) -> _Encoded:
        try:
            encoded = self.tokenizer.encode(texts)
        except Exception:
            self._blame(extent, first, texts)
            raise
        # The pieces of each document: its bos, its columns and its eos.
        width, columns = len(self._flags), len(self._columns)
        bos, eos = (np.array([] if x is None else [x], np.int64) for x in (self._bos, self._eos))
        pieces = ([bos] * (1 + columns) + [eos]) * (len(texts) // columns)
        for column in range(columns):
            pieces[1 + column :: width] = encoded[column::columns]
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        tokens = np.concatenate(pieces, dtype=self.tokenizer.dtype, casting="unsafe")
        flags = np.tile(self._flags, len(pieces) // width)
        flags = np.repeat(flags, sizes) if self.has_flags else flags[:0]
        return tokens, sizes.reshape(-1, width).sum(1), flags

    def _blame(self, extent: int, first: int, texts: list[str]) -> None:
        for i, text in enumerate(texts):
            try:
                text.encode()  # JSON can hold half of a surrogate pair
                self.tokenizer.encode([text])
            except Exception as error:
                number, column = divmod(i, len(self._columns))
                name = self.extents[extent].record_name(first + number)
                raise SourceError(
                    f"{self._columns[column]!r} of {name} cannot be tokenized ({error!s:.200}). "
                    "Mend or remove that record."
                ) from None


def _decode(dtype: str, has_flags: bool, records: Sequence[Record]) -> Examples:
    return Examples(
        {"tokens": np.frombuffer(record.data, dtype).astype(np.int32)}
        | ({"loss_mask": np.frombuffer(record.note, bool).copy()} if has_flags else {})
        for record in records
    )
