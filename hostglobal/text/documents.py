"""What `Pack` asks of documents: their lengths, and the tokens of some segments."""

import array
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.dtypes import convert
from hostglobal.errors import SourceError, suggest
from hostglobal.sources.runs import FlatTokens, Found, Runs
from hostglobal.sources.source import Source

_USUAL_MASK = "loss_mask"


class Measured(NamedTuple):
    """An extent's documents."""

    lengths: np.ndarray
    has_flags: bool | None  # None if it has no documents
    check: int  # a CRC-32 of all that was read


class Segments(NamedTuple):
    """Of each: its extent, its document in that, and its tokens, which are one more than pairs."""

    extents: np.ndarray
    documents: np.ndarray
    lengths: np.ndarray  # of the whole documents
    offsets: np.ndarray  # of the documents' first tokens in their extents
    starts: np.ndarray
    tokens: np.ndarray


class Documents:
    """Any source's examples, each read whole."""

    def __init__(self, source: Source, column: str, mask: str | None) -> None:
        self.source, self._column, self._mask = source, column, mask
        self.columns = [column, mask or _USUAL_MASK]

    def measure(self, extent: int) -> Measured:
        lengths, has_flags, check = array.array("q"), None, 0
        for number, example in enumerate(self.source.in_order(extent, self.columns)):
            tokens, flags = self._parts(example, extent, number)
            if has_flags == (flags is None):
                raise self.unlike(extent, number, extent)
            has_flags = flags is not None
            lengths.append(len(tokens))
            check = zlib.crc32(tokens.astype("<i4").data, check)
            check = check if flags is None else zlib.crc32(flags.data, check)
        return Measured(np.asarray(lengths), has_flags, check)

    def unlike(self, extent: int, number: int, other: int) -> SourceError:
        extents = self.source.extents
        return SourceError(
            f"only one of {extents[extent].record_name(number)} and "
            f"{extents[other].record_name(0)} has {_USUAL_MASK!r}. Give it to all, or to none."
        )

    def indices_of(self, segments: Segments) -> np.ndarray:
        indices: np.ndarray = self.source.extent_starts[segments.extents] + segments.documents
        return indices

    def read(self, segments: Segments, has_flags: bool) -> tuple[Found, Found | None]:
        """Each segment's tokens, and their flags."""
        distinct, which = np.unique(self.indices_of(segments), return_inverse=True)
        places = self.source.places(distinct)
        found = [self._parts(x, *at) for x, at in zip(self.source.examples_at(distinct), places)]
        all_tokens, all_flags = list[np.ndarray](), list[Any]()
        columns = which, segments.lengths, segments.starts, segments.starts + segments.tokens
        for i, length, start, stop in zip(*(each.tolist() for each in columns)):
            tokens, flags = found[i]
            if len(tokens) != length or (flags is not None) != has_flags:
                raise SourceError(
                    f"{self.source.extents[places[i][0]].record_name(places[i][1])} had {length} "
                    f"tokens when it was packed, and now has {len(tokens)}, or another mask. "
                    "Documents must be the same each time that they are read."
                )
            all_tokens.append(tokens[start:stop])
            all_flags.append(None if flags is None else flags[start:stop])
        starts = np.cumsum(segments.tokens) - segments.tokens
        joined = Found(np.concatenate(all_tokens, dtype=np.int32, casting="unsafe"), starts)
        return joined, Found(np.concatenate(all_flags), starts) if has_flags else None

    def _parts(self, example: Any, extent: int, number: int) -> tuple[np.ndarray, Any]:
        """Its tokens, and their flags or None."""

        def refused(problem: str) -> SourceError:
            return SourceError(f"{self.source.extents[extent].record_name(number)} {problem}")

        columns = example if isinstance(example, Mapping) else {self._column: example}
        for name in filter(None, (self._column, self._mask)):
            if name not in columns:
                raise refused(f"has no column {name!r}. {suggest(name, columns)} {_FOR_TEXT}")
        tokens = _whole_numbers(columns[self._column], "iu", 1 << 31)
        if tokens is None:
            found = f"{columns[self._column]!r:.60}"
            raise refused(f"has {found} for {self._column!r}, not a list of token ids. {_FOR_TEXT}")
        name = self.columns[1]
        if (given := columns.get(name)) is None and self._mask is None:
            return tokens, None
        flags = _whole_numbers(given, "biuf", 2)
        if flags is None or len(flags) != len(tokens):
            raise refused(
                f"has {given!r:.60} for {name!r}, but needs a 0 or a 1 for each of its "
                f"{len(tokens)} tokens."
            )
        return tokens, flags.astype(bool)


_FOR_TEXT = "Text goes through hg.sources.tokenized first."


def _whole_numbers(value: Any, kinds: str, bound: int) -> np.ndarray | None:
    try:
        values = convert(value)
    except (ValueError, TypeError):
        return None
    if values.shape == (0,):
        return np.zeros(0, np.int32)
    if values.ndim != 1 or values.dtype.kind not in kinds:
        return None
    is_whole = values.dtype.kind != "f" or not (values % 1).any()
    return values if is_whole and 0 <= int(values.min()) <= int(values.max()) < bound else None


class FlatDocuments(Documents):
    """Documents of which only the wanted tokens are read."""

    source: FlatTokens

    def measure(self, extent: int) -> Measured:
        return Measured(self.source.lengths(extent), self.source.has_flags, 0)

    def read(self, segments: Segments, has_flags: bool) -> tuple[Found, Found | None]:
        runs = Runs(segments.extents, segments.offsets + segments.starts, segments.tokens)
        flags = self.source.read_runs(runs, flags=True) if has_flags else None
        return self.source.read_runs(runs), flags


def documents_of(source: Source, column: str, mask: str | None) -> Documents:
    if not isinstance(source, FlatTokens) or column != "tokens":
        return Documents(source, column, mask)
    is_flat = mask is None or (mask == _USUAL_MASK and source.has_flags)
    return (FlatDocuments if is_flat else Documents)(source, column, mask)
