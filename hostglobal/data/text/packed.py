"""The dataset of `Pack`: documents as rows of one length.

Making it finds the documents' mask (mask_survey.py), and then a plan for each shard (planner.py).
Both are cached, and no row is ever stored. To fetch rows is to read their segments from the plan
(plan_tables.py), to read those segments' tokens (documents.py), and to lay them out (rows.py).

Rows with images are fetched with a list of unread images for each segment. A thread or a worker
then reads those, and joins them into one list. In between, a segment can be left out unread.
"""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, NothingUsableError, array_type, printable
from hostglobal.data.dataset import BlockLayout, Lookup, Origin, RowLayout, Schema, Shard, Storage
from hostglobal.data.examples.containers import Columns, Deferred, Examples, Unstacked, one_by_one
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.identity import Identity
from hostglobal.data.index_map import NO_INDICES, IndexMap, Link, first_at_least
from hostglobal.data.keys import Key
from hostglobal.data.text import plan_tables, plans
from hostglobal.data.text.aligned import AlignedColumns
from hostglobal.data.text.documents import Documents, Segments, only_one_has_a_mask
from hostglobal.data.text.images.documents import has_images, images_at, images_in
from hostglobal.data.text.images.slots import IMAGES
from hostglobal.data.text.images.stored import read_images
from hostglobal.data.text.mask_survey import sees_all_files, survey
from hostglobal.data.text.masks import LOSS_MASK, OR_NO_MASK
from hostglobal.data.text.planner import PackOptions, Planner, with_images, with_method
from hostglobal.data.text.rows import ROW_COLUMNS, make_rows
from hostglobal.data.view import View
from hostglobal.data.within_waves import is_in_a_wave
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Entries

logger = logging.getLogger("hostglobal")

_COUNTS = ("documents", "rows", "split", "truncated", "dropped", "empty")
_BYTES_A_PLACE = 17  # of a row: four int32s and a bool
_TOLERATED_REREADING = 1.25
_COUNTED_AT_ONCE = 1 << 16  # rows
_STREAMED_AT_ONCE = 256  # rows
_PLACES_SEARCHED_AT_ONCE = 1 << 20


class _RowsToDocuments(IndexMap):
    """From rows to the documents of their segments, by the packing plan in the cache."""

    def __init__(self, entries: Entries, documents: Documents, options: PackOptions) -> None:
        self._entries = entries
        self._documents = documents
        self._is_fit = options.method == "fit"
        self._has_images = options.has_images
        self.row_counts: list[int] = [summary["rows"] for summary in entries.summaries]
        self._starts = np.cumsum([0, *self.row_counts])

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
        if self._has_images:  # whose windows may start anywhere
            firsts = first_at_least(self._first_documents, row_count, indices - plans.WINDOW + 1)
        elif self._is_fit:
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
        row_of_segment = candidates[link.places]
        return np.asarray(row_of_segment[np.isin(link.indices, indices)])

    def _first_documents(self, rows: np.ndarray) -> np.ndarray:
        counts, segments = self.segments(rows)
        first_segments = np.cumsum(counts) - counts
        return np.asarray(self._documents.indices_of(segments)[first_segments])

    def _last_documents(self, rows: np.ndarray) -> np.ndarray:
        counts, segments = self.segments(rows)
        last_segments = np.cumsum(counts) - 1
        return np.asarray(self._documents.indices_of(segments)[last_segments])


class _PackedShard(Shard["PackedDataset"]):
    """The rows that are made from one shard of documents."""

    __slots__ = ()

    @property
    def file(self) -> str | None:
        return self.dataset.sources[0].shard(self.number).file

    @property
    def key(self) -> Key | None:
        return self.dataset.key_of_shard(self.number)

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        if not self.dataset.has_images or not columns or any(IMAGES in name for name in columns):
            yield from super().stream(columns)
            return
        stop = self.start + self.examples
        for first in range(self.start, stop, _STREAMED_AT_ONCE):
            rows = np.arange(first, min(first + _STREAMED_AT_ONCE, stop))
            yield from one_by_one(self.dataset.without_images(rows))

    def token_lengths(self) -> np.ndarray:
        """The places in each row that are not padding."""
        stop = self.start + self.examples
        lengths = [np.zeros(0, np.int64)]
        for first in range(self.start, stop, _COUNTED_AT_ONCE):
            rows = np.arange(first, min(first + _COUNTED_AT_ONCE, stop))
            counts, segments = self.dataset.plan.segments(rows)
            first_segments = np.cumsum(counts) - counts
            lengths.append(np.add.reduceat(segments.token_counts - 1, first_segments))
        return np.concatenate(lengths)


class PackedDataset(View):
    """Rows that are filled with documents.

    Args:
      given: The documents, with the mask as the user stated it, which may be None.
      asked: The options as the user stated them, whose method may be None.
      keep: Columns of the documents to pass on.
    """

    shard_type = _PackedShard
    joined_name = "packed rows"

    def __init__(self, given: Documents, asked: PackOptions, keep: Sequence[str]) -> None:
        source = given.dataset
        asked = _settle_images(given, asked, keep)
        self.has_images = asked.has_images
        self._keep = keep
        self._look_up_kept = None
        if keep:
            self._look_up_kept = source.lookup(keep)
            self._look_up_kept(np.array([0]))  # so that a misspelt name shows at once

        # The documents settle what the user left open.
        surveyed = survey(given, is_method_known=asked.method is not None)
        self._documents = surveyed.documents
        self._options = with_method(asked, surveyed)
        self._earlier_defaults = []
        # The options of "fit" do not go with "concat", so no earlier run had both.
        if asked.method is None and self._options.method == "fit" and not asked.has_options_of_fit:
            self._earlier_defaults.append('method="concat"')
        if self._documents.mask != given.mask:
            self._earlier_defaults.append("mask=False")

        recipe = Planner(self._documents, self._options, surveyed.measured).recipe()
        self._entries = build(recipe)
        surveyed.measured.clear()  # what is left is of shards whose plans were in the cache
        self._has_loss_mask = self._all_have_a_mask()
        self._pair_count: int = sum(summary["pairs"] for summary in self._entries.summaries)
        self._summary = self._add_up_summaries()

        self._aligned = None
        if given.aligned:
            self._aligned = AlignedColumns(self._documents, self._has_loss_mask)

        self.plan = _RowsToDocuments(self._entries, self._documents, self._options)
        super().__init__([source], self.plan)
        self.schema = Schema()
        self.storage = self._storage_of_rows(source.storage)

        # The keys are taken now, as the plans' were: see `forget_stale_keys`.
        self._plan_keys = recipe.keys
        self._document_keys = [shard.key for shard in source.shards]

        has_lost_tokens = self._summary["truncated"] or self._summary["dropped"]
        surely_has_a_target = surveyed.has_seen_a_target and not has_lost_tokens
        if self._has_loss_mask and not surely_has_a_target and sees_all_files():
            self._check_has_a_target()
        for warning in (*self._loss_warnings(), *self._rereading_warnings()):
            logger.warning("%s", printable(warning))

    def _all_have_a_mask(self) -> bool:
        """Whether the shards' documents have a mask. It raises if only some have."""
        summaries = self._entries.summaries
        last_shard_with = {summary["has_flags"]: number for number, summary in enumerate(summaries)}
        if True in last_shard_with and False in last_shard_with:
            masked = self._documents.dataset.shard(last_shard_with[True])
            unmasked = self._documents.dataset.shard(last_shard_with[False])
            raise only_one_has_a_mask(LOSS_MASK, masked.record_name(0), unmasked.record_name(0))
        return True in last_shard_with

    def _add_up_summaries(self) -> dict[str, Any]:
        """The summary that users see. It raises if there is no row."""
        summaries = self._entries.summaries
        counts = {name: sum(summary[name] for summary in summaries) for name in _COUNTS}
        if not counts["rows"]:
            raise NothingUsableError(
                f"there is nothing to pack: of {counts['documents']} documents, {counts['empty']} "
                f"have fewer than two tokens, and {counts['dropped']} are dropped as too long. "
                f"Check the column of tokens, or raise seq_len."
            )
        if self.has_images:
            counts["images"] = sum(summary["images"] for summary in summaries)
            counts["most_images"] = max(summary["most_images"] for summary in summaries)
        return counts | {"fill": self._pair_count / (counts["rows"] * self._options.seq_len)}

    @property
    def _reads_only_copies(self) -> bool:
        """Whether the cache has all that a row needs of documents whose tokens it did not have."""
        return self._has_copies_of_tokens and not self._keep and not self.has_images

    @property
    def _has_copies_of_tokens(self) -> bool:
        return self._aligned is not None and self._aligned.has_tokens

    def _storage_of_rows(self, of_documents: Storage) -> Storage:
        if self._reads_only_copies:
            of_documents = Storage(of_documents.files)

        remote_bytes = 0
        has_remote_copies = self._aligned is not None and self._aligned.is_remote
        if of_documents.remote_bytes or self._entries.is_remote or has_remote_copies:
            remote_bytes = self._summary["rows"] * self._options.seq_len * _BYTES_A_PLACE
            if self.has_images:
                remote_bytes += of_documents.remote_bytes
        return Storage(
            of_documents.files,
            remote_bytes=remote_bytes,
            is_read_by_block=of_documents.is_read_by_block,
            blocking=None if of_documents.blocking is None else "by plan",
            refuses_blocks=of_documents.refuses_blocks if of_documents.is_read_by_block else "",
        )

    @property
    def method(self) -> str | None:
        return self._options.method

    @property
    def counts(self) -> list[int]:
        return self.plan.row_counts

    @property
    def summary(self) -> dict[str, Any]:
        return self._summary

    @property
    def token_count(self) -> int:
        return self._pair_count

    @property
    def every_token_is_a_target(self) -> bool:
        return not self._has_loss_mask

    @property
    def row_layout(self) -> RowLayout:
        pad_id = self._options.pad_id
        padding = dict.fromkeys([*ROW_COLUMNS, *self._documents.aligned], 0)
        padding |= {"inputs": pad_id, "targets": pad_id}
        if self.has_images:
            return RowLayout(padding, by_segment=(*self._keep, IMAGES), is_deferred=True)
        return RowLayout(padding, by_segment=tuple(self._keep))

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        of_documents = self.sources[0].blocks
        if of_documents is None or self._reads_only_copies:
            return None
        rows = None
        if of_documents.rows is not None:
            summaries = map(self._entries.whole_summary, range(len(self.counts)))
            rows = np.array([count for summary in summaries for count in summary["blocks"]])
        spread = max(summary["spread"] for summary in self._entries.summaries)
        if self.has_images:
            spread *= of_documents.spread
        return BlockLayout(of_documents.decoded, rows, spread)

    def key_of_shard(self, number: int) -> Key | None:
        document_key = self._document_keys[number]
        if document_key is None:
            return None
        values = [self._plan_keys[number], self._options.pad_id]
        options = [document_key.options, self._keep]
        if self._aligned is not None:
            options.append(self._documents.aligned)
        return Key(values, options)

    def forget_stale_keys(self) -> None:
        """Its plan is stored, under the keys that the documents had then."""

    @property
    def identity(self) -> Identity:
        summaries = self._entries.summaries
        of_documents = self._documents.dataset.identity
        checks = [summary["check"] for summary in summaries]
        length_digests = [summary["digest"] for summary in summaries]
        outlines = [[summary["rows"], summary["digest"]] for summary in summaries]
        documents = [of_documents.metadata_digest, checks, length_digests]

        # Documents with the same tokens may have other images.
        images_digest = None
        if self.has_images:
            images_checks = [summary["images_check"] for summary in summaries]
            images_digest = digest_of([of_documents.metadata_digest, images_checks])
            documents.append(images_digest)

        def content_digest() -> str:
            # Stored tokens are not read for a plan, so they have no checks here.
            of_tokens = digest_of(checks) if any(checks) else of_documents.content_digest() or ""
            return of_tokens if images_digest is None else digest_of([of_tokens, images_digest])

        metadata: list[Any] = [*self._options.outline, self._has_loss_mask, outlines]
        metadata.append(of_documents.metadata_digest)
        choices: dict[str, Any] = {
            "seq_len": self._options.seq_len,
            "method of packing": self.method,
            "use of a mask": self._has_loss_mask,
        }
        if self.has_images:
            metadata += [[summary["arrangement"] for summary in summaries], images_digest]
        if self._aligned is not None:
            metadata += [self._documents.aligned, self._aligned.checks]
            for name, form in self._aligned.forms.items():
                choices[f"type of {name!r}"] = array_type(*form)

        return Identity(
            metadata_digest=digest_of(metadata),
            content_digest=content_digest,
            row_digests=of_documents.row_digests,
            tokenizer=of_documents.tokenizer,
            documents_digest=digest_of(documents),
            earlier_defaults=(*of_documents.earlier_defaults, *self._earlier_defaults),
            choices=lambda: choices,
        )

    def keys_of_documents(self) -> Iterator[Any]:
        """Yields JSON for each shard of documents that has a key, however they are packed."""
        for shard in self.sources[0].filled_shards:
            key = shard.derived_key(self._documents.column, reads_named_columns=True)
            if key is not None:
                yield key

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        if not len(indices):
            raise IndexError("a Pack cannot read an empty batch.")
        if not self.has_images:
            return self.without_images(indices)

        # Documents that are read whole for their tokens bring their images with them.
        counts, segments = self.plan.segments(indices)
        source = self._documents.dataset
        documents = self._documents.indices_of(segments)
        examples = None
        if self._documents.stored is None and not self._has_copies_of_tokens:
            examples = self._documents.examples_of(segments)
            images = [images_in(examples[index], source, index) for index in documents.tolist()]
        else:
            images = images_at(source, documents)

        columns = self._columns_of(counts, segments, examples) | {IMAGES: _by_row(images, counts)}
        return Deferred(_with_images_read, one_by_one(Columns(columns, len(indices))))

    def without_images(self, indices: np.ndarray) -> Columns:
        """The rows at some indices, with all their columns but any images."""
        counts, segments = self.plan.segments(indices)
        return Columns(self._columns_of(counts, segments), len(indices))

    def lookup(self, names: Sequence[str]) -> Lookup:
        if self.has_images and all(name in ROW_COLUMNS for name in names):
            return functools.partial(self._look_up_arrays, names)
        return super().lookup(names)

    def _look_up_arrays(self, names: Sequence[str], indices: np.ndarray) -> list[Any]:
        arrays = self._read_rows(*self.plan.segments(indices))
        return list(zip(*(arrays[name] for name in names)))

    def _columns_of(
        self, counts: np.ndarray, segments: Segments, examples: dict[int, Any] | None = None
    ) -> dict[str, Any]:
        """As `_read_rows`, with the kept columns."""
        columns: dict[str, Any] = self._read_rows(counts, segments, examples)
        if self._look_up_kept is not None:
            by_segment = self._look_up_kept(self._documents.indices_of(segments))
            for name, values in zip(self._keep, zip(*by_segment)):
                columns[name] = _by_row(values, counts)
        return columns

    def _read_rows(
        self, counts: np.ndarray, segments: Segments, examples: dict[int, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """The arrays of some rows, each of which has its count of the segments.

        `examples` are the segments' documents, if those have been read already.
        """
        aligned = self._aligned
        copies = [] if aligned is None else aligned.read(segments)
        if aligned is not None and aligned.has_tokens:
            tokens, mask = aligned.tokens_in(copies, segments)
        elif examples is not None:
            tokens, mask = self._documents.tokens_in(examples, segments, self._has_loss_mask)
        else:
            tokens, mask = self._documents.read(segments, self._has_loss_mask)

        seq_len = self._options.seq_len
        pairs = segments.token_counts - 1
        rows = make_rows(counts, pairs, tokens, mask, seq_len, self._options.pad_id)
        if aligned is not None:
            rows |= aligned.laid_out(copies, counts, seq_len)
        return rows

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        """For each segment of each row, its document's record and the `span` of its tokens."""
        counts, segments = self.plan.segments(indices)
        spans = np.stack([segments.starts, segments.starts + segments.token_counts], axis=1)
        of_documents = self._documents.dataset.origins(self._documents.indices_of(segments))
        by_segment = [
            records[0] | {"span": span} for records, span in zip(of_documents, spans.tolist())
        ]
        row_spans = itertools.pairwise([0, *np.cumsum(counts).tolist()])
        return [by_segment[start:stop] for start, stop in row_spans]

    # What users are told when it is made.

    def _check_has_a_target(self) -> None:
        """Raises if no row has a target."""
        # The first row nearly always has one, so the search starts small and doubles.
        most_rows = max(1, _PLACES_SEARCHED_AT_ONCE // self._options.seq_len)
        start = 0
        while start < len(self):
            stop = min(2 * start + 1, start + most_rows, len(self))
            counts, segments = self.plan.segments(np.arange(start, stop))
            if self._read_rows(counts, segments)["loss_mask"].any():
                return
            start = stop

        advice = "Mend that column, or name another with mask="
        if self.summary["truncated"] or self.summary["dropped"]:
            advice = (
                "If the targets are lost to too_long, raise seq_len. Otherwise mend that column"
            )
        raise NothingUsableError(
            f"there is nothing to train on: {self._documents.mask or LOSS_MASK!r} leaves no target "
            f"in the rows of {self.summary['documents']:,} documents. {advice}, or pass "
            f"{OR_NO_MASK}"
        )

    def _loss_warnings(self) -> Iterator[str]:
        """Says how much the arguments that the user chose have cost. No default loses anything."""
        summary = self.summary
        of_all = f"of {summary['documents']:,} documents"
        too_long = f"have more than {self._options.seq_len + 1:,} tokens"
        if summary["dropped"]:
            max_images = self._options.max_images
            or_too_many = "" if max_images is None else f" or more than {max_images:,} images"
            yield f"{summary['dropped']:,} {of_all} {too_long}{or_too_many}, and are dropped."
        if summary["truncated"]:
            message = f"{summary['truncated']:,} {of_all} {too_long}, and are truncated."
            if self._has_loss_mask:
                message += " Some may have lost all their targets."
            yield message
        if summary["split"] and self._has_loss_mask:
            advice = 'Raise seq_len, or set too_long="drop"'
            if self._options.method == "concat":
                advice = 'Pass method="fit", which keeps documents whole'
            yield (
                f"{summary['split']:,} {of_all} with a mask are cut between rows, so some answers "
                f"are trained on without their prompts. {advice}."
            )

    def _rereading_warnings(self) -> Iterator[str]:
        """Says if an epoch reads much more than the files, as a sample of rows shows.

        A document that is no range of stored tokens is read whole for each row that it is in.
        """
        storage = self.storage
        has_ranges = self._documents.stored is not None or self._reads_only_copies
        is_read_by_record = not has_ranges and not storage.is_read_by_block
        if not is_read_by_record or not storage.files or not self.summary["split"]:
            return
        _, segments = self.plan.segments(sampled_indices(len(self)))
        times_over = segments.document_lengths.sum() / segments.token_counts.sum()
        if times_over > _TOLERATED_REREADING:
            yield (
                f"An epoch of these rows reads {storage.files[0].name} and the other files "
                f"about {times_over:.2g} times over, since each row reads all of its documents. To "
                "read only a row's own tokens, pack the result of hg.sources.tokenized, with "
                "any map or zip before the tokenizing; or write the ids as Megatron's files "
                "for hg.sources.documents."
            )


def _settle_images(documents: Documents, asked: PackOptions, keep: Sequence[str]) -> PackOptions:
    """The options, once it is known whether the documents have images."""
    if has_images(documents.dataset):
        asked = with_images(asked)
        if documents.mask is False:
            raise ConfigError(
                "mask=False would make the images' tokens targets. Leave it out. To train on all "
                'the text, pass train_on="all" to chats.'
            )
    elif asked.has_images and documents.stored is not None:
        raise ConfigError(
            "max_images is given, but these documents have no images. Make them with "
            "hg.sources.chats(..., images=hg.ImageSlots(...)), or leave max_images out."
        )
    if not asked.has_images:
        return asked

    if IMAGES in (*keep, *documents.aligned):
        raise ConfigError(f"keep or align names {IMAGES!r}, which rows have already. Leave it out.")
    if is_in_a_wave() and asked.too_long in ("split", "truncate"):
        raise ConfigError(
            f'a document with images is never cut, so with too_long="{asked.too_long}" a long one '
            'in a late wave would end the run. Inside a Rolling, pass too_long="drop", or "error".'
        )
    return asked


def _by_row(values: Sequence[Any], counts: np.ndarray) -> Unstacked:
    """From a value for each segment, a list of those for each row."""
    row_spans = itertools.pairwise([0, *np.cumsum(counts).tolist()])
    return Unstacked(list(values[start:stop]) for start, stop in row_spans)


def _with_images_read(rows: Sequence[dict[str, Any]]) -> Examples:
    """The deferred work of rows with images. It changes none, since they may be used again."""
    joined = [list(itertools.chain.from_iterable(row[IMAGES])) for row in rows]
    examples = Examples()
    for row, images in zip(rows, read_images(joined)):
        examples.append(copy_example(row | {IMAGES: images}))
    return examples
