"""`Pack`'s options, and the entry that it needs for each shard of documents."""

from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of_arrays
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.data.text import plan_tables, plans
from hostglobal.data.text.documents import Documents, Measured
from hostglobal.data.text.mask_survey import Survey
from hostglobal.data.text.masks import LOSS_MASK
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, read_entry

METHODS = ("concat", "fit")
TOO_LONG = ("error", "split", "truncate", "drop")
LONGEST_ROW = 1 << 24
_KIND = Kind("packed", 1, "packing")
_PLANNED_AT_ONCE = 64 * plans.WINDOW  # documents


class Packing(NamedTuple):
    seq_len: int
    method: str | None  # None until the documents have decided it
    too_long: str
    max_segments: int | None
    pad_id: int

    @property
    def has_options_of_fit(self) -> bool:
        return self.too_long != "error" or self.max_segments is not None


def check_packing(
    seq_len: Any, method: Any, too_long: Any, max_segments: Any, pad_id: Any
) -> Packing:
    seq_len = arguments.whole_number("seq_len", seq_len, least=1, most=LONGEST_ROW)
    if method is not None:
        arguments.one_of("method", method, METHODS)
    arguments.one_of("too_long", too_long, TOO_LONG)
    if max_segments is not None:
        max_segments = arguments.whole_number("max_segments", max_segments, least=1)
    pad_id = arguments.whole_number("pad_id", pad_id, least=-(1 << 31), most=(1 << 31) - 1)
    packing = Packing(seq_len, method, too_long, max_segments, pad_id)
    if method == "concat" and packing.has_options_of_fit:
        raise ConfigError(
            'method "concat" splits documents wherever a row ends, so it takes neither too_long '
            'nor max_segments. Leave them out, or set method to "fit".'
        )
    return packing


def with_method(packing: Packing, survey: Survey) -> Packing:
    """Settles the default method. An answer is never cut off from its prompt unasked."""
    if packing.method is not None:
        return packing

    # Some files' labels may leave nothing out, and `prepare` may be looking at only those.
    if survey.has_mask or (survey.has_labels and packing.has_options_of_fit):
        return packing._replace(method="fit")
    if packing.has_options_of_fit:
        raise ConfigError(
            'documents with no mask are packed by the method "concat", which takes neither '
            'too_long nor max_segments. Leave them out, or set method to "fit".'
        )
    return packing._replace(method="concat")


class Planner:
    """Makes each shard's plan. `measured` has any shards whose documents were read just now."""

    def __init__(
        self, documents: Documents, packing: Packing, measured: dict[int, Measured]
    ) -> None:
        self._documents = documents
        self._packing = packing
        self._measured = measured
        self._dataset = documents.dataset

    def recipe(self) -> Recipe:
        mask = self._documents.mask
        if mask is False and not self._may_have_loss_mask():
            mask = None  # which is the same, so they share their plans
        keys = [self._key(shard, mask) for shard in range(len(self._dataset.counts))]
        return Recipe(_KIND, keys, self._plan, plan_tables.verify, self._recover)

    def _may_have_loss_mask(self) -> bool:
        if self._documents.stored is not None:
            return self._documents.stored.has_loss_mask
        return self._dataset.schema.columns is None or LOSS_MASK in self._dataset.schema.columns

    def _key(self, shard: int, mask: str | bool | None) -> Any:
        """The key of a shard's plan, or None if its documents have no key."""
        shard_key = self._dataset.shard(shard).key
        if shard_key is None:
            return None
        how: list[Any] = [1, *self._packing[:-1], self._documents.column, mask]
        columns = self._dataset.schema.columns
        if columns is not None:  # the same file may be opened with or without its masks
            how.append([name in columns for name in self._documents.columns])
        return [how, shard_key.values, self._cuts(shard)]

    def _recover(self, shard: int, job: Job) -> Contents | None:
        """For `mask=False`, copies the plan for `mask=None` if that found no mask.

        Earlier releases had only the second, so their plans are used with no pass over the data.
        """
        key = self._key(shard, None)
        if self._documents.mask is not False or key is None or job.previous is not None:
            return None
        name = _KIND.released_name_of(key)
        entry = read_entry(job.store, name, _KIND.version)
        if entry is None or entry.summary["has_flags"]:
            return None
        found = job.store.read(name)
        return found and (entry.summary, found[0][entry.table_start :])

    def _cuts(self, shard: int) -> list[int]:
        """Where the documents' own blocks start within a shard."""
        cuts = self._dataset.shard(shard).block_cuts()
        return [0] if cuts is None else cuts

    def _plan(self, shard: int, job: Job) -> Contents:
        seq_len, method, too_long, _, _ = self._packing
        measured = self._measured.pop(shard, None) or self._documents.measure(shard)
        offsets, lengths, has_loss_mask, checksum = measured
        is_long = lengths > seq_len + 1
        if method == "fit" and too_long == "error" and is_long.any():
            message = (
                f"{self._documents.name(shard, int(is_long.argmax()))} has {lengths[is_long][0]} "
                f"tokens, but a row of seq_len={seq_len} holds {seq_len + 1}. Set too_long to "
                '"split", "truncate" or "drop", or raise seq_len.'
            )
            if has_loss_mask:
                message += ' Documents with a mask are kept whole, unless you pass method="concat".'
            raise SourceError(message)

        writer = plan_tables.TableWriter(job.drafts.new())
        blocks = _Blocks(self._cuts(shard))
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
            rows += len(firsts)
            pairs += int(plan.pairs.sum())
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
