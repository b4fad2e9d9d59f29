"""The part of planning a shard (../planner.py) that is only for documents with images.

It refuses or drops each document that cannot lie whole in a row, has the rest arranged by plans.py,
and keeps the counts for the summary.
"""

from typing import TYPE_CHECKING

import numpy as np

from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text.images import plans
from hostglobal.data.text.images.documents import tally_images
from hostglobal.data.text.plans import Plan, fit_by
from hostglobal.io.cache.entries import Summary

if TYPE_CHECKING:
    from hostglobal.data.text.planner import PackOptions


class ImagePlanning:
    """Plans one shard, whose documents have these `lengths`, and whose blocks start at `cuts`.

    Attributes:
      group_starts: The documents with which its groups of blocks start.
    """

    def __init__(
        self, shard: Shard[Dataset], lengths: np.ndarray, cuts: list[int], options: "PackOptions"
    ) -> None:
        self._options = options
        tally = tally_images(shard)
        self._counts = tally.counts
        self._images_check = digest_of_arrays([np.asarray(values, "<i8") for values in tally])

        has_too_many = np.zeros(len(lengths), bool)
        if options.max_images is not None:
            has_too_many = self._counts > options.max_images
        is_too_long = lengths > options.seq_len + 1
        does_not_fit = has_too_many | (is_too_long & (self._counts > 0))
        if does_not_fit.any() and options.too_long != "drop":
            number = int(does_not_fit.argmax())
            raise self._does_not_fit(shard.record_name(number), number, int(lengths[number]))

        self._dropped = 0
        if options.too_long == "drop":
            self._dropped = int(np.count_nonzero(has_too_many | is_too_long))
        self._lengths = np.where(does_not_fit, 0, lengths)
        kept_counts = np.where(does_not_fit, 0, self._counts)

        self.group_starts = plans.group_starts(
            cuts, self._lengths, kept_counts, options.seq_len, options.max_images
        )
        self._windows = plans.windows_of(self.group_starts, len(lengths))
        first_blocks = np.searchsorted(cuts, self.group_starts)
        self._spread = int(np.diff(first_blocks, append=len(cuts)).max(initial=1))

        self._image_count = 0
        self._most_images = 0
        self._digests: list[str] = []

    def plan(self, start: int, stop: int) -> Plan:
        """The plan of some consecutive documents, which it numbers from 0."""
        options = self._options
        counts = self._counts[start:stop]

        def arrange(sizes: np.ndarray, documents: np.ndarray) -> list[int]:
            return plans.arrange(
                sizes.tolist(),
                counts[documents].tolist(),
                options.seq_len,
                options.max_images,
                options.max_segments,
            )

        lengths = self._lengths[start:stop]
        plan = fit_by(
            arrange, self._windows[start:stop], lengths, options.seq_len, options.too_long
        )

        by_row = np.bincount(plan.rows, weights=counts[plan.documents])
        self._image_count += int(by_row.sum())
        self._most_images = max(self._most_images, int(by_row.max(initial=0)))
        columns = (plan.rows, plan.documents, counts)
        self._digests.append(digest_of_arrays([np.asarray(values, "<i8") for values in columns]))
        return plan

    def summary(self) -> Summary:
        """What it adds to the entry's summary, or changes there, once all is planned."""
        return {
            "dropped": self._dropped,
            "spread": self._spread,
            "images": self._image_count,
            "most_images": self._most_images,
            "images_check": self._images_check,
            "arrangement": digest_of(self._digests),
        }

    def _does_not_fit(self, record_name: str, number: int, length: int) -> SourceError:
        seq_len = self._options.seq_len
        problem = f"has {self._counts[number]} images, but max_images is {self._options.max_images}"
        argument = "max_images"
        if length > seq_len + 1:
            problem = f"has {length} tokens, but a row of seq_len={seq_len} holds {seq_len + 1}"
            argument = "seq_len"
        return SourceError(
            f"{record_name} {problem}. A document with images is never cut, so raise {argument}, "
            'or set too_long to "drop".'
        )
