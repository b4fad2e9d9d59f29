"""`Pack`: documents as rows of one length."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import ConfigError, SourceError
from hostglobal.examples.containers import Columns
from hostglobal.progress import progress_bar
from hostglobal.sources.adapters import as_finite_source
from hostglobal.sources.source import BuiltInSource, Extent
from hostglobal.storage.catalog import Catalog
from hostglobal.text import plan_files, plans
from hostglobal.text.documents import Segments, documents_of
from hostglobal.text.rows import make_rows

logger = logging.getLogger("hostglobal")

METHODS = ("concat", "fit")
TOO_LONG = ("error", "split", "truncate", "drop")
LONGEST_ROW = 1 << 24
_COUNTS = ("documents", "rows", "split", "truncated", "dropped", "empty")
_BYTES_A_PAIR = 17  # in a row


class Pack(BuiltInSource):
    """A source of rows, with `inputs`, `targets`, `segment_ids`, `positions` and `loss_mask`.

    What is packed is pairs of an input and its next token, so no target crosses a document, and
    none is lost where one is split. Rows never cross files.

    Args:
      documents: Any source whose `column` is a list of integers.
      method: `"concat"` fills rows in order and splits documents; `"fit"` keeps them whole.
      too_long: For `"fit"`: `"error"`, `"split"`, `"truncate"` or `"drop"`.
      max_segments: For `"fit"`: the most documents in a row.
      mask: The column that flags the tokens that count as targets; `"loss_mask"` if there is one.
    """

    def __init__(
        self,
        documents: Any,
        *,
        seq_len: int,
        method: str = "concat",
        too_long: str = "error",
        max_segments: int | None = None,
        pad_id: int = 0,
        column: str = "tokens",
        mask: str | None = None,
    ) -> None:
        settings = check_packing(seq_len, method, too_long, max_segments, pad_id)
        self._seq_len, self._method, self._too_long, self._max_segments, self._pad_id = settings
        if not isinstance(column, str) or not isinstance(mask, str | None):
            raise ConfigError(f"column and mask are names of columns, not {column!r} and {mask!r}.")
        source = as_finite_source(documents, "the source of documents")
        self._documents = documents_of(source, column, mask)
        self.files, self.blocks = source.files, source.blocks
        self.steps_ahead, self.tokenizer = source.steps_ahead, source.tokenizer

        key: list[Any] = [plan_files.PLAN_VERSION, *settings[:-1], column, mask]
        if source.columns is not None:  # the same file may be opened with or without its masks
            key.append([name in source.columns for name in self._documents.columns])
        keys = [
            each.key and [key, each.key, self._cuts(n)] for n, each in enumerate(source.extents)
        ]
        self._catalog = Catalog("packed", keys, self._plan)
        self._advance: Any = int
        with progress_bar("packing", len(keys), "file") as self._advance:
            found = self._catalog.fill(waits=False, on_found=lambda _: self._advance(1))
        self._advance = int
        self.extents = [Extent(x.file, None, 0, s["rows"]) for x, s in zip(source.extents, found)]
        self._has_flags = self._common_flags(found)
        self._summarise(found)
        plans_made = [[each["rows"], each["digest"]] for each in found]
        self.outline = digest_of([*settings, self._has_flags, plans_made, source.outline])
        if source.remote_bytes or self._catalog.is_remote:
            self.remote_bytes = len(self) * self._seq_len * _BYTES_A_PAIR
        self.block_spread = max(each["spread"] for each in found)

    def _common_flags(self, summaries: Sequence[dict[str, Any]]) -> bool:
        extents = {each["has_flags"]: number for number, each in enumerate(summaries)}
        if True in extents and False in extents:
            raise self._documents.unlike(extents[True], 0, extents[False])
        return True in extents

    def _summarise(self, summaries: Sequence[dict[str, Any]]) -> None:
        counts = {name: sum(each[name] for each in summaries) for name in _COUNTS}
        if not counts["rows"]:
            raise SourceError(
                f"there is nothing to pack: of {counts['documents']} documents, {counts['empty']} "
                f"have fewer than two tokens, and {counts['dropped']} are dropped as too long."
            )
        fill = sum(each["pairs"] for each in summaries) / (counts["rows"] * self._seq_len)
        self.summary: dict[str, Any] = counts | {"fill": fill}
        if counts["truncated"] and self._has_flags:
            logger.warning(
                "%d documents with a mask are truncated, and may have lost all their targets.",
                counts["truncated"],
            )

    def __len__(self) -> int:
        return int(self.extent_starts[-1])

    def sample(self) -> str:
        checks = [each["check"] for each in self._catalog.summaries]
        return digest_of(checks) if any(checks) else self._documents.source.sample() or ""

    # Planning.

    def _cuts(self, extent: int) -> list[int]:
        """Where the documents' own blocks start within an extent."""
        if self.blocks is None:
            return [0]
        bounds = self._documents.source.extent_starts[extent : extent + 2]
        first, last = self.blocks.starts.searchsorted(bounds)
        cuts: list[int] = (self.blocks.starts[first:last] - bounds[0]).tolist()
        return cuts

    def _plan(self, extent: int) -> tuple[dict[str, Any], bytes]:
        lengths, has_flags, check = self._documents.measure(extent)
        is_long = plans.pairs_of(lengths) > self._seq_len
        if self._method == "concat":
            plan = plans.concat(lengths, self._seq_len)
        elif self._too_long == "error" and is_long.any():
            name = self._documents.source.extents[extent].record_name(int(is_long.argmax()))
            raise SourceError(
                f"{name} has {lengths[is_long][0]} tokens, but a row of seq_len={self._seq_len} "
                f'holds {self._seq_len + 1}. Set too_long to "split", "truncate" or "drop", or '
                "raise seq_len."
            )
        else:
            plan = plans.fit(lengths, self._seq_len, self._too_long, self._max_segments)
        rows, table = plan_files.packed(plan, lengths)
        summary = {
            "documents": len(lengths),
            "rows": rows,
            "pairs": int(plan.pairs.sum()),
            "split": int(np.count_nonzero(np.bincount(plan.documents) > 1)),
            "truncated": int(is_long.sum()) * (self._too_long == "truncate"),
            "dropped": int(is_long.sum()) * (self._too_long == "drop"),
            "empty": int(np.count_nonzero(lengths < 2)),
            "has_flags": has_flags,
            "digest": digest_of_arrays([lengths.astype("<i8")]),
            "check": check,
        }
        self._advance(1)
        return summary | self._blocks_of(plan, self._cuts(extent)), table

    def _blocks_of(self, plan: plans.Plan, cuts: list[int]) -> dict[str, Any]:
        """A block of rows is those that begin, or whose window does, in one of documents."""
        if not len(plan.rows):
            return {"blocks": [], "spread": 1}
        firsts = np.flatnonzero(np.diff(plan.rows, prepend=-1))
        anchors = plan.documents[firsts]
        anchors -= anchors % plans.WINDOW if self._method == "fit" else 0
        own = np.searchsorted(cuts, anchors, side="right")
        last = np.searchsorted(cuts, np.maximum.reduceat(plan.documents, firsts), side="right")
        sizes = np.unique(own, return_counts=True)[1]
        return {"blocks": sizes.tolist(), "spread": int((last - own).max()) + 1}

    def block_rows(self) -> np.ndarray | None:
        if self.blocks is None:
            return None
        return np.array([rows for each in self._catalog.summaries for rows in each["blocks"]])

    # Reading.

    def _segments(self, indices: np.ndarray) -> tuple[np.ndarray, Segments]:
        """How many each of these rows has, and all of them."""
        return plan_files.segments_at(self._catalog, *self.in_extents(indices))

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        if self.blocks is not None:
            self.blocks.expect(self._documents.indices_of(self._segments(indices)[1]))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        if not len(indices):
            raise IndexError("a Pack cannot read an empty batch.")
        counts, segments = self._segments(indices)
        tokens, flags = self._documents.read(segments, self._has_flags)
        rows = make_rows(counts, segments.tokens - 1, tokens, flags, self._seq_len, self._pad_id)
        return Columns(rows, len(indices))

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        counts, segments = self._segments(indices)
        spans = np.stack([segments.starts, segments.starts + segments.tokens], 1).tolist()
        found = self._documents.source.origins(self._documents.indices_of(segments))
        records = iter(each[0] | {"span": span} for each, span in zip(found, spans))
        return [[next(records) for _ in range(count)] for count in counts.tolist()]


def check_packing(
    seq_len: Any, method: Any, too_long: Any, max_segments: Any, pad_id: Any
) -> tuple[int, str, str, int | None, int]:
    seq_len = arguments.whole_number("seq_len", seq_len, least=1, most=LONGEST_ROW)
    arguments.one_of("method", method, METHODS)
    arguments.one_of("too_long", too_long, TOO_LONG)
    if max_segments is not None:
        max_segments = arguments.whole_number("max_segments", max_segments, least=1)
    if method == "concat" and (too_long != "error" or max_segments is not None):
        raise ConfigError(
            'method "concat" splits documents wherever a row ends, so it takes neither too_long '
            'nor max_segments. Leave them out, or set method to "fit".'
        )
    pad_id = arguments.whole_number("pad_id", pad_id, least=-(1 << 31), most=(1 << 31) - 1)
    return seq_len, method, too_long, max_segments, pad_id
