"""What a `Budget` makes of the data: each bucket's batches and padding, and better lengths.

All is worked out from one histogram of the examples' lengths, in which each part of a mix counts
by its share of the stream.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.views.buckets import lengths_in
from hostglobal.loader.budget import BudgetSpec
from hostglobal.loader.explaining.text import table
from hostglobal.loader.order.budget import best_lengths

_MOST_BUCKETS = 64  # that the text shows


class _Histogram(NamedTuple):
    """The lengths that examples have, and each one's share of the stream."""

    lengths: np.ndarray
    shares: np.ndarray


def facts(spec: BudgetSpec, unit: int) -> dict[str, Any]:
    """Describes each bucket, and suggests as many lengths that are multiples of `unit`.

    Rows that pad a last batch are left out.
    """
    histogram = _histogram_of(spec)
    buckets = spec.steps.buckets
    bucket_lengths = [bucket.length for bucket in buckets]
    bucket_numbers = np.searchsorted(bucket_lengths, histogram.lengths)
    steps_per_example = sum(bucket.share / bucket.rows for bucket in buckets)

    bucket_facts = []
    for number, bucket in enumerate(buckets):
        is_in_bucket = bucket_numbers == number
        in_bucket = _Histogram(histogram.lengths[is_in_bucket], histogram.shares[is_in_bucket])
        bucket_facts.append(
            {
                "length": bucket.length,
                "rows": bucket.rows,
                "examples": float(bucket.share),
                "steps": float(bucket.share / bucket.rows / steps_per_example),
                "padding": _padding(in_bucket, bucket_lengths),
            }
        )

    # Rounding up to the unit must not suggest more than the user's longest length.
    stated_lengths = list(spec.sizes.rows)
    suggested = best_lengths(histogram.lengths, histogram.shares, len(stated_lengths), unit)
    best = sorted({min(length, stated_lengths[-1]) for length in suggested})
    return {
        "buckets": bucket_facts,
        "padding": _padding(histogram, bucket_lengths),
        "best_lengths": best,
        "best_padding": _padding(histogram, best),
        "shares_are_estimated": True,  # they are a long run's, with no short last batches
    }


def _histogram_of(spec: BudgetSpec) -> _Histogram:
    share_by_length: dict[int, float] = {}
    for part, part_share in spec.shares.items():
        dataset = spec.parts[part].dataset
        for shard in dataset.filled_shards:
            lengths, counts = np.unique(lengths_in(shard, spec.sizes.columns), return_counts=True)
            for length, count in zip(lengths.tolist(), counts.tolist()):
                share = float(part_share) * count / len(dataset)
                share_by_length[length] = share_by_length.get(length, 0.0) + share
    return _Histogram(np.array(list(share_by_length)), np.array(list(share_by_length.values())))


def _padding(histogram: _Histogram, bucket_lengths: Sequence[int]) -> float:
    """The share of places that are padding, if each example goes to the first length that fits."""
    padded_lengths = np.array(bucket_lengths)[np.searchsorted(bucket_lengths, histogram.lengths)]
    real_places = (histogram.shares * histogram.lengths).sum()
    all_places = (histogram.shares * padded_lengths).sum()
    return float(1 - real_places / all_places)


def render(budget: Mapping[str, Any]) -> str:
    """A budget's facts as text."""
    header = ["length", "rows", "of examples", "of steps", "padding"]
    rows = [
        [
            f"{bucket['length']:,}",
            f"{bucket['rows']:,}",
            f"{bucket['examples']:.1%}",
            f"{bucket['steps']:.1%}",
            f"{bucket['padding']:.1%}",
        ]
        for bucket in budget["buckets"]
    ]
    return (
        f"{table(header, rows, _MOST_BUCKETS)}\n\n"
        f"{budget['padding']:.1%} of places are padding. The least for so many lengths is "
        f"{budget['best_padding']:.1%}, with\n"
        f"lengths: {budget['best_lengths']}\n"
        "The shares are estimates: they are those of a long run."
    )
