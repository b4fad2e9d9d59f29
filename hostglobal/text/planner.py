"""`Pack`'s options, and the entry that it needs for each shard of documents."""

from typing import Any, NamedTuple

import numpy as np

from hostglobal import arguments
from hostglobal.cache.entries import Contents, Job, Kind, Recipe
from hostglobal.digest import digest_of_arrays
from hostglobal.errors import ConfigError, SourceError
from hostglobal.text import plan_tables, plans
from hostglobal.text.documents import Documents

METHODS = ("concat", "fit")
TOO_LONG = ("error", "split", "truncate", "drop")
LONGEST_ROW = 1 << 24
_KIND = Kind("packed", 1, "packing")
_PLANNED_AT_ONCE = 64 * plans.WINDOW  # documents


class Packing(NamedTuple):
    seq_len: int
    method: str
    too_long: str
    max_segments: int | None
    pad_id: int


def check_packing(
    seq_len: Any, method: Any, too_long: Any, max_segments: Any, pad_id: Any
) -> Packing:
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
    return Packing(seq_len, method, too_long, max_segments, pad_id)


class Planner:
    def __init__(self, documents: Documents, packing: Packing) -> None:
        self._documents, self._packing, self._layout = documents, packing, documents.reader.layout

    def recipe(self) -> Recipe:
        documents, layout = self._documents, self._layout
        key: list[Any] = [1, *self._packing[:-1], documents.column, documents.mask]
        if layout.columns is not None:  # the same file may be opened with or without its masks
            key.append([name in layout.columns for name in documents.columns])
        keys = [x.key and [key, x.key, self._cuts(n)] for n, x in enumerate(layout.shards)]
        return Recipe(_KIND, keys, self._plan, plan_tables.verify)

    def _cuts(self, shard: int) -> list[int]:
        """Where the documents' own blocks start within a shard."""
        cuts = self._layout.block_cuts(shard)
        return [0] if cuts is None else cuts

    def _plan(self, shard: int, job: Job) -> Contents:
        seq_len, method, too_long, _, _ = self._packing
        offsets, lengths, has_loss_mask, checksum = self._documents.measure(shard)
        is_long = lengths > seq_len + 1
        if method == "fit" and too_long == "error" and is_long.any():
            raise SourceError(
                f"{self._documents.name(shard, int(is_long.argmax()))} has {lengths[is_long][0]} "
                f"tokens, but a row of seq_len={seq_len} holds {seq_len + 1}. Set too_long to "
                '"split", "truncate" or "drop", or raise seq_len.'
            )
        writer, blocks = plan_tables.TableWriter(job.drafts.new()), _Blocks(self._cuts(shard))
        rows = pairs = split = 0
        for first in range(0, len(lengths), _PLANNED_AT_ONCE):
            some = lengths[first : first + _PLANNED_AT_ONCE]
            filled = pairs % seq_len if method == "concat" else 0
            if method == "concat":
                plan = plans.concat(some, seq_len, filled)
            else:
                plan = plans.fit(some, seq_len, too_long, self._packing.max_segments)
            split += int(np.count_nonzero(np.bincount(plan.documents) > 1))
            plan = plan._replace(documents=first + plan.documents)
            firsts = np.flatnonzero(np.diff(plan.rows, prepend=0 if filled else -1))
            writer.add(plan, firsts, offsets, lengths)
            blocks.add(plan.documents, firsts, plans.WINDOW if method == "fit" else 1)
            rows, pairs = rows + len(firsts), pairs + int(plan.pairs.sum())
        summary = {
            "documents": len(lengths),
            "rows": rows,
            "pairs": pairs,
            "split": split,
            "truncated": int(is_long.sum()) if too_long == "truncate" else 0,
            "dropped": int(is_long.sum()) if too_long == "drop" else 0,
            "empty": int(np.count_nonzero(lengths < 2)),
            "has_flags": has_loss_mask,
            "digest": digest_of_arrays([np.asarray(lengths, "<i8")]),
            "check": checksum,
            "blocks": blocks.rows[blocks.rows > 0].tolist(),
            "spread": blocks.spread,
        }
        return summary, writer.table()


class _Blocks:
    """A block of rows is those that begin, or whose window does, in one block of documents."""

    def __init__(self, cuts: list[int]) -> None:
        self._cuts, self.rows = cuts, np.zeros(len(cuts) + 1, np.int64)
        self.spread = 1  # the most blocks of documents that one block of rows draws on
        self._latest = 0  # the block of the latest row, which the next piece may go on with

    def add(self, documents: np.ndarray, firsts: np.ndarray, window: int) -> None:
        """The document of each segment in a piece of the plan, and the segments that begin rows."""
        own = np.searchsorted(self._cuts, documents[firsts] // window * window, side="right")
        self.rows += np.bincount(own, minlength=len(self.rows))
        own = np.append(self._latest, own)
        of_rows = np.repeat(own, np.diff(firsts, prepend=0, append=len(documents)))
        reach = np.searchsorted(self._cuts, documents, side="right") - of_rows
        self.spread, self._latest = max(self.spread, int(reach.max(initial=0)) + 1), own[-1]
