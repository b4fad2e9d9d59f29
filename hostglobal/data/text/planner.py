"""`Pack`'s options, and the entry that it needs for each shard of documents.

Each shard is planned alone, so adding a file leaves the other files' rows as they were. An entry's
table is its plan (plan_tables.py), and its summary has:

- the counts of `documents`, `rows` and `pairs`, and of the documents that are `split`, `truncated`,
  `dropped` and `empty`;
- `has_flags`, which says whether the documents have a mask;
- the `digest` of their lengths, and a `check` of their tokens, by which saved states know them;
- `blocks` and `spread`, for a `BlockLayout` of the rows. An abridged summary lacks `blocks`;
- for documents with images, the count of `images` in its rows, the `most_images` in one, an
  `images_check`, and a digest of the `arrangement`, which depends on the shard's blocks too.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of_arrays
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text import plan_tables, plans
from hostglobal.data.text.documents import Documents, Measured
from hostglobal.data.text.images.planning import ImagePlanning
from hostglobal.data.text.mask_survey import Survey
from hostglobal.data.text.masks import LOSS_MASK
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary, read_entry
from hostglobal.io.cache.keys import Reworded

_METHODS = ("concat", "fit")
_TOO_LONG = ("error", "split", "truncate", "drop")
_LONGEST_ROW = 1 << 24
_KIND = Kind("packed", 1, "packing")
_PLANNED_AT_ONCE = 64 * plans.WINDOW  # documents
_MOST_UNABRIDGED_BLOCKS = 16
_ONE_BLOCK = [0]  # the cuts of a shard that is not read by block


class PackOptions(NamedTuple):
    """The arguments of `Pack` that shape its rows. Saved states have a digest of them, in order."""

    seq_len: int
    method: str | None  # None until the documents have decided it
    too_long: str
    max_segments: int | None
    pad_id: int
    max_images: int | None = None
    has_images: bool = False  # which the documents decide too

    @property
    def outline(self) -> list[Any]:
        """What saved states have of them. Those for images are there only if there are any."""
        return list(self) if self.has_images else list(self[:5])

    @property
    def has_options_of_fit(self) -> bool:
        return self.too_long != "error" or self.max_segments is not None


def check_packing(
    seq_len: Any, method: Any, too_long: Any, max_segments: Any, pad_id: Any, max_images: Any
) -> PackOptions:
    """Checks what the user gave for these arguments."""
    seq_len = arguments.whole_number("seq_len", seq_len, least=1, most=_LONGEST_ROW)
    if method is not None:
        arguments.one_of("method", method, _METHODS)
    arguments.one_of("too_long", too_long, _TOO_LONG)
    if max_segments is not None:
        max_segments = arguments.whole_number("max_segments", max_segments, least=1)
    pad_id = arguments.whole_number("pad_id", pad_id, least=-(1 << 31), most=(1 << 31) - 1)

    if max_images is not None:
        max_images = arguments.whole_number("max_images", max_images, least=1)

    options = PackOptions(seq_len, method, too_long, max_segments, pad_id, max_images)
    if max_images is not None:
        options = with_images(options)
    if method == "concat" and options.has_options_of_fit:
        raise ConfigError(
            'method "concat" splits documents wherever a row ends, so it takes neither too_long '
            'nor max_segments. Leave them out, or set method to "fit".'
        )
    return options


def with_images(options: PackOptions) -> PackOptions:
    """The options for documents that have images, which are never cut."""
    if options.method == "concat":
        raise ConfigError(
            'method "concat" splits documents wherever a row ends, which would part an image\'s '
            'tokens. For documents with images, leave method out, or set it to "fit".'
        )
    return options._replace(method="fit", has_images=True)


def with_method(options: PackOptions, survey: Survey) -> PackOptions:
    """Settles the default method. An answer is never cut off from its prompt unasked."""
    if options.method is not None:
        return options

    # Some files' labels may leave nothing out, and `prepare` may be looking at only those.
    if survey.has_mask or (survey.has_labels and options.has_options_of_fit):
        return options._replace(method="fit")
    if options.has_options_of_fit:
        raise ConfigError(
            'documents with no mask are packed by the method "concat", which takes neither '
            'too_long nor max_segments. Leave them out, or set method to "fit".'
        )
    return options._replace(method="concat")


class Planner:
    """Makes each shard's plan. `measured` has any shards whose documents were read just now."""

    def __init__(
        self, documents: Documents, options: PackOptions, measured: dict[int, Measured]
    ) -> None:
        self._documents = documents
        self._options = options
        self._measured = measured
        self._dataset = documents.dataset

    def recipe(self) -> Recipe:
        mask = self._documents.mask
        if mask is False and not self._may_have_loss_mask():
            mask = None  # which is the same, so they share their plans
        step = self._step(mask)
        keys = [_key_of_plan(shard, step) for shard in self._dataset.shards]
        return Recipe(
            _KIND,
            keys,
            make=self._plan,
            verify=plan_tables.verify,
            recover=self._copy_released,
            abridge=_abridge,
        )

    def _may_have_loss_mask(self) -> bool:
        if self._documents.stored is not None:
            return self._documents.stored.has_loss_mask
        columns = self._dataset.schema.columns
        return columns is None or LOSS_MASK in columns

    def _step(self, mask: str | bool | None) -> list[Any]:
        """JSON of all that a plan depends on, beside its shard."""
        options = self._options
        step: list[Any] = [
            1,  # which is in every stored key
            options.seq_len,
            options.method,
            options.too_long,
            options.max_segments,
            self._documents.column,
            mask,
        ]
        # The same file may be opened with or without its masks.
        columns = self._dataset.schema.columns
        if columns is not None:
            step.append([name in columns for name in self._documents.columns])
        if options.has_images:
            step.append({"max_images": options.max_images, "version": 2})
        return step

    def _copy_released(self, shard_number: int, job: Job) -> Contents | None:
        """For `mask=False`, copies the plan for `mask=None` if that found no mask.

        Earlier releases had only the second, so their plans are used with no pass over the data.
        """
        if self._documents.mask is not False or job.previous is not None:
            return None
        key = _key_of_plan(self._dataset.shard(shard_number), self._step(mask=None))
        if key is None:
            return None

        name = _KIND.released_name_of(key)
        entry = read_entry(job.store, name, _KIND.version)
        if entry is None or entry.summary["has_flags"]:
            return None
        content_and_size = job.store.read(name)
        if content_and_size is None:
            return None
        return entry.summary, content_and_size[0][entry.table_start :]

    def _plan(self, shard_number: int, job: Job) -> Contents:
        """Makes one shard's entry."""
        options = self._options
        shard = self._dataset.shard(shard_number)
        measured = self._measured.pop(shard_number, None)
        if measured is None:
            measured = self._documents.measure(shard)
        lengths = measured.lengths
        images = None
        if options.has_images:
            images = ImagePlanning(shard, lengths, _cuts_of(shard), options)
        is_too_long = lengths > options.seq_len + 1
        too_long_count = int(is_too_long.sum())
        if options.method == "fit" and options.too_long == "error" and too_long_count:
            raise self._too_long_error(shard, int(is_too_long.argmax()), measured)

        writer = plan_tables.TableWriter(job.drafts.new(), measured)
        if images is None:
            blocks = _Blocks(_cuts_of(shard), window=plans.WINDOW if options.method == "fit" else 1)
        else:
            blocks = _Blocks(images.group_starts, window=1)
        row_count = 0
        pair_count = 0
        split_count = 0

        # Planning takes many times the memory of the lengths, so it goes a piece at a time. No
        # window of "fit" crosses two pieces, and "concat" goes on with the last piece's last row.
        for first in range(0, len(lengths), _PLANNED_AT_ONCE):
            piece = lengths[first : first + _PLANNED_AT_ONCE]
            if options.method == "concat":
                filled = pair_count % options.seq_len
                plan = plans.concat(piece, options.seq_len, filled)
            elif images is not None:
                filled = 0
                plan = images.plan(first, first + len(piece))
            else:
                filled = 0
                plan = plans.fit(piece, options.seq_len, options.too_long, options.max_segments)
            split_count += int(np.count_nonzero(np.bincount(plan.documents) > 1))
            plan = plan._replace(documents=first + plan.documents)

            previous_row = 0 if filled else -1
            row_starts = np.flatnonzero(np.diff(plan.rows, prepend=previous_row))
            writer.add(plan, row_starts)
            blocks.add(plan.documents, row_starts)
            row_count += len(row_starts)
            pair_count += int(plan.pairs.sum())

        summary = {
            "documents": len(lengths),
            "rows": row_count,
            "pairs": pair_count,
            "split": split_count,
            "truncated": too_long_count if options.too_long == "truncate" else 0,
            "dropped": too_long_count if options.too_long == "drop" else 0,
            "empty": int(np.count_nonzero(lengths < 2)),
            "has_flags": measured.has_loss_mask,
            "digest": digest_of_arrays([np.asarray(lengths, "<i8")]),
            "check": measured.checksum,
            "blocks": blocks.rows[blocks.rows > 0].tolist(),
            "spread": blocks.spread,
        }
        if images is not None:
            summary |= images.summary()
        return summary, writer.table()

    def _too_long_error(
        self, shard: Shard[Dataset], number: int, measured: Measured
    ) -> SourceError:
        seq_len = self._options.seq_len
        message = (
            f"{shard.record_name(number)} has {measured.lengths[number]} tokens, but a row of "
            f"seq_len={seq_len} holds {seq_len + 1}. Set too_long to "
            '"split", "truncate" or "drop", or raise seq_len.'
        )
        if measured.has_loss_mask:
            message += ' Documents with a mask are kept whole, unless you pass method="concat".'
        return SourceError(message)


def _key_of_plan(shard: Shard[Dataset], step: list[Any]) -> Any:
    """The key of a shard's plan, or None if its documents have no key."""
    key = shard.derived_key(step, reads_named_columns=True)
    if key is None:
        return None
    if shard.blocking is None:
        return [*key, _ONE_BLOCK]

    # An entry counts rows by block. Naming how the shard is cut says as much as listing its cuts,
    # which a warm start then need not load. The cuts may depend on any column.
    cutting = shard.derived_key(shard.blocking)
    return [*key, Reworded(cutting, released=functools.partial(_cuts_of, shard))]


def _abridge(summary: Summary) -> Summary:
    """Leaves out the counts of rows by block, if they are long. Only a shuffle needs them."""
    if len(summary["blocks"]) <= _MOST_UNABRIDGED_BLOCKS:
        return summary
    return {key: value for key, value in summary.items() if key != "blocks"}


def _cuts_of(shard: Shard[Dataset]) -> list[int]:
    """The numbers of the documents with which a shard's blocks start."""
    cuts = shard.block_cuts()
    return _ONE_BLOCK if cuts is None else cuts


class _Blocks:
    """Groups a shard's rows into blocks, so that a shuffle by blocks decodes few at a time.

    A block of rows is those that begin, or whose window of documents does, in one block of
    documents. Blocks are numbered from 1 here, as a search of the cuts gives them.

    Attributes:
      rows: How many each block has.
      spread: The most blocks of documents that one block of rows draws on.
    """

    def __init__(self, cuts: list[int], window: int) -> None:
        self._cuts = cuts
        self._window = window
        self._latest_block = 0  # that of the latest row, which the next piece may go on with
        self.rows = np.zeros(len(cuts) + 1, np.int64)
        self.spread = 1

    def add(self, documents: np.ndarray, row_starts: np.ndarray) -> None:
        """Takes a piece of the plan: each segment's document, and the segments that begin rows."""
        window_starts = documents[row_starts] // self._window * self._window
        block_of_row = np.searchsorted(self._cuts, window_starts, side="right")
        self.rows += np.bincount(block_of_row, minlength=len(self.rows))

        # Any segments before the first new row belong to the latest row.
        block_of_row = np.append(self._latest_block, block_of_row)
        segment_counts = np.diff(row_starts, prepend=0, append=len(documents))
        block_of_segment = np.repeat(block_of_row, segment_counts)
        block_of_document = np.searchsorted(self._cuts, documents, side="right")
        farthest = int((block_of_document - block_of_segment).max(initial=0))
        self.spread = max(self.spread, farthest + 1)
        self._latest_block = block_of_row[-1]
