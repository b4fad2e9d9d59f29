"""The parts of a loader's stream, opened and checked, and the order that they are read in."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from hostglobal.errors import SourceError
from hostglobal.loading.mix import parts_of
from hostglobal.order.positions import Order
from hostglobal.order.shuffle import LONGEST, derive_key
from hostglobal.sources.adapters import as_source
from hostglobal.sources.source import Source


class Part(NamedTuple):
    name: str | None  # None outside a mix
    source: Source
    weight: Fraction


def label(name: str | None) -> str:
    return "the source" if name is None else f'part "{name}"'


def open_parts(given: Any, *, shuffle: bool, repeats: bool) -> list[Part]:
    parts = []
    for name, each, weight in parts_of(given):
        source = as_source(each, label(name), repeats=repeats)
        if source.endless and shuffle:
            raise SourceError(
                f"{label(name)} is an infinite Grain dataset, which cannot be shuffled. Leave out "
                "its .repeat() and pass epochs=None, or pass shuffle=False."
            )
        if not source.endless and not 0 < len(source) <= LONGEST:
            raise SourceError(
                f"{label(name)} has {len(source)} examples; it needs from 1 to 2**60."
            )
        parts.append(Part(name, source, weight))
    return parts


def epoch_length(parts: Sequence[Part]) -> int | None:
    """None for a stream that has no epochs."""
    name, source, _ = parts[0]
    return len(source) if name is None and not source.endless else None


def order_of(parts: Sequence[Part], *, shuffle: bool, seed: int) -> Order:
    purposes = ("order" if part.name is None else f"order/{part.name}" for part in parts)
    keys = [derive_key(seed, purpose) for purpose in purposes] if shuffle else None
    return Order([len(part.source) for part in parts], [part.weight for part in parts], keys)
