"""The dataset of `Pack`: documents as rows of one length."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError, printable
from hostglobal.data.dataset import (
    BlockLayout,
    Schema,
    Shard,
    Storage,
)
from hostglobal.data.examples.containers import Columns, Unstacked
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.identity import Identity
from hostglobal.data.index_map import NO_INDICES, IndexMap, Link, first_at_least
from hostglobal.data.keys import Key
from hostglobal.data.text import plan_tables, plans
from hostglobal.data.text.documents import Documents, Segments
from hostglobal.data.text.mask_survey import sees_all_files, survey
from hostglobal.data.text.masks import LOSS_MASK, OR_NO_MASK
from hostglobal.data.text.planner import Packing, Planner, with_method
from hostglobal.data.text.rows import make_rows
from hostglobal.data.view import View
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Entries

logger = logging.getLogger("hostglobal")

_COUNTS = ("documents", "rows", "split", "truncated", "dropped", "empty")
_BYTES_A_PAIR = 17  # in a row
_TOLERATED_REREADING = 1.25
_COUNTED_AT_ONCE = 1 << 16  # rows
_PLACES_SEARCHED_AT_ONCE = 1 << 20


class _Plan(IndexMap):
    """From rows to the documents of their segments, by the packing plan in the cache."""

    def __init__(self, entries: Entries, documents: Documents, method: str | None) -> None:
        self._entries = entries
        self._documents = documents
        self._is_fit = method == "fit"
        self.counts: list[int] = [summary["rows"] for summary in entries.summaries]
        self._starts = np.cumsum([0, *self.counts])

    def segments(self, rows: np.ndarray) -> tuple[np.ndarray, Segments]:
        """How many segments each of these rows has, and all of them."""
        shards = self._starts.searchsorted(rows, side="right") - 1
        return plan_tables.segments_at(self._entries, shards, rows - self._starts[shards])

    def forward(self, indices: np.ndarray) -> list[Link]:
        counts, segments = self.segments(indices)
        places = np.repeat(np.arange(len(indices)), counts)
        return [Link(0, self._documents.indices_of(segments), places)]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        # Rows are in the order of their first documents, so only a few can have a document. With
        # "concat", those begin at the first row that ends with it or a later one. "fit" reorders
        # documents within a window, so they begin at that window's first row.
        row_count = int(self._starts[-1])
        if self._is_fit:
            _, numbers = self._documents.dataset.locate(indices)
            window_starts = indices - numbers % plans.WINDOW
            firsts = first_at_least(self._first_documents, row_count, window_starts)
        else:
            firsts = first_at_least(self._last_documents, row_count, indices)
        stops = first_at_least(self._first_documents, row_count, indices + 1)

        candidates = np.unique(np.concatenate([NO_INDICES, *map(np.arange, firsts, stops)]))
        if not len(candidates):
            return candidates
        (link,) = self.forward(candidates)
        return np.asarray(candidates[link.places][np.isin(link.indices, indices)])

    def _first_documents(self, rows: np.ndarray) -> np.ndarray:
        counts, segments = self.segments(rows)
        return np.asarray(self._documents.indices_of(segments)[np.cumsum(counts) - counts])

    def _last_documents(self, rows: np.ndarray) -> np.ndarray:
        counts, segments = self.segments(rows)
        return np.asarray(self._documents.indices_of(segments)[np.cumsum(counts) - 1])


class _PackedShard(Shard["PackedDataset"]):
    """The rows that are made from one shard of documents."""

    __slots__ = ()

    @property
    def file(self) -> str | None:
        return self.dataset.sources[0].shard(self.number).file

    @property
    def key(self) -> Key | None:
        return self.dataset.keys[self.number]

    def token_lengths(self) -> np.ndarray:
        """The places in each row that are not padding."""
        stop = self.start + self.examples
        lengths = [np.zeros(0, np.int64)]
        for first in range(self.start, stop, _COUNTED_AT_ONCE):
            rows = np.arange(first, min(first + _COUNTED_AT_ONCE, stop))
            counts, segments = self.dataset.plan.segments(rows)
            lengths.append(np.add.reduceat(segments.tokens - 1, np.cumsum(counts) - counts))
        return np.concatenate(lengths)


class PackedDataset(View):
    """`given` and `asked` are as the user stated them, so the mask and the method may be None."""

    shard_type = _PackedShard
    joins_records = "packed rows"

    def __init__(self, given: Documents, asked: Packing, keep: Sequence[str]) -> None:
        source = given.dataset
        self._keep = keep
        self._kept = given.dataset.lookup(keep) if keep else None
        if self._kept is not None:
            self._kept(np.array([0]))  # a misspelt name shows at once

        found = survey(given, is_method_known=asked.method is not None)
        self._documents = documents = found.documents
        self._packing = packing = with_method(asked, found)
        self._earlier_defaults = []
        # The options of "fit" do not go with "concat", so no earlier run had both.
        if asked.method is None and packing.method == "fit" and not asked.has_options_of_fit:
            self._earlier_defaults.append('method="concat"')
        if documents.mask != given.mask:
            self._earlier_defaults.append("mask=False")

        recipe = Planner(documents, packing, found.measured).recipe()
        self._entries = build(recipe)
        found.measured.clear()  # of shards whose plans were in the cache
        summaries = self._entries.summaries
        shard_with = {each["has_flags"]: shard for shard, each in enumerate(summaries)}
        if True in shard_with and False in shard_with:
            places = (shard_with[True], 0), (shard_with[False], 0)
            raise documents.only_one_has_a_mask(LOSS_MASK, *places)
        self._has_loss_mask = True in shard_with

        counts = {name: sum(each[name] for each in summaries) for name in _COUNTS}
        if not counts["rows"]:
            raise SourceError(
                f"there is nothing to pack: of {counts['documents']} documents, {counts['empty']} "
                f"have fewer than two tokens, and {counts['dropped']} are dropped as too long. "
                f"Check the column of tokens, or raise seq_len."
            )
        pairs = sum(each["pairs"] for each in summaries)
        places = counts["rows"] * packing.seq_len
        self._summary = counts | {"fill": pairs / places}
        self._pairs: int = pairs

        self.plan = _Plan(self._entries, documents, packing.method)
        super().__init__([source], self.plan)
        self.keys: list[Key | None] = []
        for shard, plan_key in zip(source.shards, recipe.keys):
            key = shard.key
            self.keys.append(key and Key([plan_key, packing.pad_id], [key.options, keep]))

        storage = source.storage
        is_remote = storage.remote_bytes or self._entries.is_remote
        self.schema = Schema()
        self.storage = Storage(
            storage.files,
            remote_bytes=places * _BYTES_A_PAIR if is_remote else 0,
            is_read_by_block=storage.is_read_by_block,
            blocking=None if storage.blocking is None else "by plan",
            refuses_blocks=storage.refuses_blocks if storage.is_read_by_block else "",
        )

        has_lost_tokens = counts["truncated"] or counts["dropped"]
        surely_has_a_target = found.has_seen_a_target and not has_lost_tokens
        if self._has_loss_mask and not surely_has_a_target and sees_all_files():
            self._check_has_a_target()
        for warning in (*self._loss_warnings(), *self._rereading_warnings()):
            logger.warning("%s", printable(warning))

    @property
    def counts(self) -> list[int]:
        return self.plan.counts

    @property
    def summary(self) -> dict[str, Any]:
        return self._summary

    @property
    def token_count(self) -> int:
        return self._pairs

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        of_documents = self.sources[0].blocks
        if of_documents is None:
            return None
        summaries = self._entries.summaries
        rows = None
        if of_documents.rows is not None:
            rows = np.array([rows for summary in summaries for rows in summary["blocks"]])
        spread = max(summary["spread"] for summary in summaries)
        return BlockLayout(of_documents.decoded, rows, spread)

    def forget_stale_keys(self) -> None:
        """Its plan is stored, under the keys that the documents had then."""

    @property
    def identity(self) -> Identity:
        summaries = self._entries.summaries
        inner = self._documents.dataset.identity
        checks = [each["check"] for each in summaries]
        made = [[each["rows"], each["digest"]] for each in summaries]
        return Identity(
            digest_of([*self._packing, self._has_loss_mask, made, inner.metadata_digest]),
            lambda: digest_of(checks) if any(checks) else inner.content_digest() or "",
            tokenizer=inner.tokenizer,
            documents_digest=digest_of([inner.metadata_digest, checks, [x for _, x in made]]),
            earlier_defaults=(*inner.earlier_defaults, *self._earlier_defaults),
            row_digests=inner.row_digests,
        )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        if not len(indices):
            raise IndexError("a Pack cannot read an empty batch.")
        counts, segments = self.plan.segments(indices)
        tokens, mask = self._documents.read(segments, self._has_loss_mask)
        seq_len, pad_id = self._packing.seq_len, self._packing.pad_id
        rows: dict[str, Any] = make_rows(counts, segments.tokens - 1, tokens, mask, seq_len, pad_id)
        if self._kept is not None:
            stops = np.cumsum(counts).tolist()
            for name, values in zip(
                self._keep, zip(*self._kept(self._documents.indices_of(segments)))
            ):
                rows[name] = Unstacked(list(values[a:b]) for a, b in zip([0, *stops], stops))
        return Columns(rows, len(indices))

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        counts, segments = self.plan.segments(indices)
        spans = np.stack([segments.starts, segments.starts + segments.tokens], 1).tolist()
        found = self._documents.dataset.origins(self._documents.indices_of(segments))
        records = iter(each[0] | {"span": span} for each, span in zip(found, spans))
        return [[next(records) for _ in range(count)] for count in counts.tolist()]

    def _check_has_a_target(self) -> None:
        """Reads rows until one has a target, which the first nearly always has."""
        seq_len = self._packing.seq_len
        most_rows = max(1, _PLACES_SEARCHED_AT_ONCE // seq_len)
        start = 0
        while start < len(self):
            stop = min(2 * start + 1, start + most_rows, len(self))
            counts, segments = self.plan.segments(np.arange(start, stop))
            tokens, mask = self._documents.read(segments, has_mask=True)
            rows = make_rows(counts, segments.tokens - 1, tokens, mask, seq_len, pad_id=0)
            if rows["loss_mask"].any():
                return
            start = stop

        fix = "Mend that column, or name another with mask="
        if self.summary["truncated"] or self.summary["dropped"]:
            fix = "If the targets are lost to too_long, raise seq_len. Otherwise mend that column"
        raise SourceError(
            f"there is nothing to train on: {self._documents.mask or LOSS_MASK!r} leaves no target "
            f"in the rows of {self.summary['documents']:,} documents. {fix}, or pass {OR_NO_MASK}"
        )

    def _loss_warnings(self) -> Iterator[str]:
        """Says how much the arguments that the user chose have cost. No default loses anything."""
        summary = self.summary
        of_all = f"of {summary['documents']:,} documents"
        too_long = f"have more than {self._packing.seq_len + 1:,} tokens"
        if summary["dropped"]:
            yield f"{summary['dropped']:,} {of_all} {too_long}, and are dropped."
        if summary["truncated"]:
            message = f"{summary['truncated']:,} {of_all} {too_long}, and are truncated."
            if self._has_loss_mask:
                message += " Some may have lost all their targets."
            yield message
        if summary["split"] and self._has_loss_mask:
            fix = 'Raise seq_len, or set too_long="drop"'
            if self._packing.method == "concat":
                fix = 'Pass method="fit", which keeps documents whole'
            yield (
                f"{summary['split']:,} {of_all} with a mask are cut between rows, so some answers "
                f"are trained on without their prompts. {fix}."
            )

    def _rereading_warnings(self) -> Iterator[str]:
        """A document that is no range of stored tokens is read whole for each row that it is in."""
        storage = self.storage
        is_read_by_record = self._documents.stored is None and not storage.is_read_by_block
        if is_read_by_record and storage.files and self.summary["split"]:
            segments = self.plan.segments(sampled_indices(len(self)))[1]
            if (times := segments.lengths.sum() / segments.tokens.sum()) > _TOLERATED_REREADING:
                yield (
                    f"An epoch of these rows reads {storage.files[0].name} and the other files "
                    f"about {times:.2g} times over, since each row reads all of its documents. To "
                    "read only a row's own tokens, pack the result of hg.sources.tokenized, with "
                    "any map or zip before the tokenizing; or write the ids as Megatron's files "
                    "for hg.sources.documents."
                )
