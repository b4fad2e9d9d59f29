"""What a `Budget` makes of the data: each bucket's batches and padding, and better lengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.data.views.buckets import lengths_in
from hostglobal.loader.budget import BudgetSpec
from hostglobal.loader.explaining.text import table
from hostglobal.loader.order.budget import best_lengths

_MOST_BUCKETS = 64


def facts(spec: BudgetSpec, unit: int) -> dict[str, Any]:
    """The best lengths are multiples of `unit`. Rows that pad a last batch are left out."""
    lengths, shares = _histogram(spec)

    def padding(widths: list[int], among: Any = slice(None)) -> float:
        places = shares * np.array(widths)[np.searchsorted(widths, lengths)]
        return float(1 - (shares * lengths)[among].sum() / places[among].sum())

    buckets, given = spec.steps.buckets, list(spec.sizes.rows)
    widths, turns = [x.length for x in buckets], sum(x.share / x.rows for x in buckets)
    best = sorted({min(x, given[-1]) for x in best_lengths(lengths, shares, len(given), unit)})
    return {
        "buckets": [
            {
                "length": each.length,
                "rows": each.rows,
                "examples": float(each.share),
                "steps": float(each.share / each.rows / turns),
                "padding": padding(widths, np.searchsorted(widths, lengths) == number),
            }
            for number, each in enumerate(buckets)
        ],
        "padding": padding(widths),
        "best_lengths": best,
        "best_padding": padding(best),
        "shares_are_estimated": True,  # they are a long run's, with no short last batches
    }


def _histogram(spec: BudgetSpec) -> tuple[np.ndarray, np.ndarray]:
    """The lengths that examples have, and each one's share of the stream."""
    found: dict[int, float] = {}
    for part, share in spec.shares.items():
        dataset = spec.parts[part].dataset
        for shard in dataset.filled_shards:
            own, counts = np.unique(lengths_in(shard, spec.sizes.columns), return_counts=True)
            for length, count in zip(own.tolist(), counts.tolist()):
                found[length] = found.get(length, 0.0) + float(share) * count / len(dataset)
    return np.array(list(found)), np.array(list(found.values()))


def render(found: Mapping[str, Any]) -> str:
    rows = [
        [
            f"{x['length']:,}",
            f"{x['rows']:,}",
            *(f"{x[key]:.1%}" for key in ("examples", "steps", "padding")),
        ]
        for x in found["buckets"]
    ]
    return (
        table(["length", "rows", "of examples", "of steps", "padding"], rows, _MOST_BUCKETS)
        + f"\n\n{found['padding']:.1%} of places are padding. The least for so many lengths is "
        f"{found['best_padding']:.1%}, with\nlengths: {found['best_lengths']}"
        + "\nThe shares are estimates: they are those of a long run."
    )
