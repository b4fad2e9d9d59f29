"""`split` and `groups`: several views that have each example once between them.

Users' held-out sets rely on where an example goes, so that may never change.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.base.grouping import rows_by_value
from hostglobal.base.permutations import derive_key, permute
from hostglobal.data.dataset import Reader, record_name
from hostglobal.data.examples.columns import Column, is_missing
from hostglobal.data.views import lineage
from hostglobal.data.views.filter import no_column
from hostglobal.data.views.partition import Partition
from hostglobal.io.cache.entries import Summary

MOST_GROUPS = 1 << 15
_AT_ONCE = 1 << 16
_Groups = tuple[dict[str, np.ndarray], Summary]


def check_sizes(sizes: Any) -> dict[str, Fraction]:
    """Each side's share, by sorted name."""
    if not isinstance(sizes, Mapping) or not sizes or not all(isinstance(x, str) for x in sizes):
        raise ConfigError(
            f'sizes must map names to fractions, as {{"train": 0.99, "eval": 0.01}} does, but is '
            f"{sizes!r:.100}."
        )
    exact = {name: arguments.weight(f"the size of {name!r}", sizes[name]) for name in sorted(sizes)}
    if not math.isclose(total := sum(exact.values()), 1) or not all(exact.values()):
        raise ConfigError(
            f"sizes are fractions above 0 that add up to 1, but {dict(sizes)!r:.200} add up to "
            f"{float(total):g}."
        )
    return {name: size / total for name, size in exact.items()}


def split(
    reader: Reader, sizes: Any, by: str | None, seed: int, take: str | None = None
) -> dict[str, Reader]:
    """Every side; or only the one to `take`, so that another may be empty."""
    shares = check_sizes(sizes)
    seed = arguments.whole_number("seed", seed, least=0)
    if take is not None and take not in shares:
        raise ConfigError(f"the split has no {take!r}. {suggest(take, shares)}")
    _refuse_leaks(reader, by, seed)

    # Each example gets a place on a line, and each side is a stretch of that line.
    layout = reader.layout
    ends = list(itertools.accumulate(shares.values()))[:-1]
    key: list[Any] = ["split", {name: str(share) for name, share in shares.items()}, by, seed]
    if by is None:
        bounds = np.array([math.floor(end * len(reader) + Fraction(1, 2)) for end in ends], int)
        keys = [[*key, len(reader), start] for start in layout.starts[:-1].tolist()]
        places = functools.partial(_shuffled_places, reader, seed)
    else:
        bounds = np.array([math.ceil(end * 2**63) for end in ends], np.uint64)
        keys = [key] * len(layout.shards)
        places = functools.partial(_hashed_places, reader, by, seed)
    found = Partition(reader, keys, functools.partial(_sides, list(shares), bounds, places))

    views: dict[str, Reader] = {}
    wanted = list(sizes) if take is None else [take]
    for name in wanted:
        if name not in found.names:
            what = f"{len(reader):,} examples" + (f" by {by!r}" if by else "")
            raise SourceError(
                f"splitting {what} leaves none for {name!r}, at {float(shares[name]):g}. Give it a "
                "larger share."
            )
        view = found.view(name)
        view.split_by = by
        if len(shares) > 1:
            view.layout = dataclasses.replace(view.layout, splits=layout.splits | {(by, seed)})
        views[name] = view
    return views


def _refuse_leaks(reader: Reader, by: str | None, seed: int) -> None:
    """Raises if some data would be on two sides, or if the sides would not have their sizes."""
    layout = reader.layout
    if layout.shares_data:
        raise ConfigError(
            f"{layout.shares_data} share data, which would then be on both sides of a split. Split "
            "the source first."
        )
    if by is None:
        repeat = lineage.first_repeat(reader)
        if repeat is not None:
            (place,) = layout.places(np.array(repeat[:1]))
            raise ConfigError(
                f"this source repeats {record_name(reader, *place)}, at the indices {repeat[0]} "
                f"and {repeat[1]}, so by=None could put it on both sides of a split. Give by= a "
                "column such as an id, or split before the concat or the select."
            )
    elif (_column_name(by), seed) in layout.splits:
        raise ConfigError(
            f"this is a side of a split by {by!r} with seed={seed}, and another such split would "
            "not divide it as asked. Give another seed, or name all the sides in one split."
        )


def groups(reader: Reader, by: str) -> dict[str, Reader]:
    """A view for each value of a column, by that value's text."""
    keys = [["groups", _column_name(by)]] * len(reader.layout.shards)
    found = Partition(reader, keys, functools.partial(_groups, reader, by))
    _check_count(len(found.names), by)

    views: dict[str, Reader] = {}
    for name in found.names:
        view = found.view(name)
        view.is_group = True
        views[name] = view
    return views


def _column_name(by: Any) -> str:
    if not isinstance(by, str):
        raise ConfigError(f"by must be the name of a column, but is {by!r:.80}.")
    return by


def _sides(
    names: Sequence[str], bounds: np.ndarray, places: Callable[[int], np.ndarray], shard: int
) -> _Groups:
    sides = bounds.searchsorted(places(shard), side="right")
    return {name: np.flatnonzero(sides == side) for side, name in enumerate(names)}, {}


def _shuffled_places(reader: Reader, seed: int, shard: int) -> np.ndarray:
    """Where each example lies in a permutation of them all."""
    places, key = np.arange(*reader.layout.starts[shard : shard + 2]), derive_key(seed, "split")
    for first in range(0, len(places), _AT_ONCE):
        some = places[first : first + _AT_ONCE]
        some[:] = permute(some, np.full_like(some, len(reader)), np.full(len(some), key, np.uint64))
    return places


def _hashed_places(reader: Reader, by: str, seed: int, shard: int) -> np.ndarray:
    """Of 2**63: the first 8 bytes of the SHA-256 of `SEED/TEXT`, in big-endian, halved."""
    prefix, sha256, pieces = f"{seed}/", hashlib.sha256, []
    for texts in texts_of(reader, shard, by):
        digests = [sha256((prefix + x).encode(errors="surrogatepass")).digest() for x in texts]
        pieces.append(np.frombuffer(b"".join(digests), ">u8")[::4] >> np.uint64(1))
    return np.concatenate(pieces)


def _groups(reader: Reader, by: str, shard: int) -> _Groups:
    numbers, pieces = dict[str, int](), []
    for texts in texts_of(reader, shard, by):
        pieces.append(np.array([numbers.setdefault(text, len(numbers)) for text in texts]))
        _check_count(len(numbers), by)
    names = list(numbers)
    return {names[number]: rows for number, rows in rows_by_value(np.concatenate(pieces))}, {}


def _check_count(count: int, by: str) -> None:
    if count > MOST_GROUPS:
        raise SourceError(
            f"{by!r} has more than {MOST_GROUPS:,} values, and each would be a view. Group by a "
            "column that has fewer."
        )


def texts_of(reader: Reader, shard: int, by: str) -> Iterator[list[str]]:
    """A shard's values of a column as text, some at a time. 7, 7.0 and "7" agree."""
    column: Column = reader.read_columns(shard, [by])[by]
    if column.alternatives is not None:
        raise no_column(by, column.alternatives)
    for first in range(0, len(column.values), _AT_ONCE):
        values, is_null = (each[first : first + _AT_ONCE] for each in column[:2])
        if values.dtype.kind in "iu":
            texts: list[Any] = list(map(str, values.tolist()))
        else:
            texts = [each if type(each) is str else _text_of(each) for each in values]
        if is_null.any() or None in texts:
            row = int(is_null.argmax()) if is_null.any() else texts.index(None)
            found = "null" if is_null[row] else f"{values[row]!r:.60}"
            raise SourceError(
                f"{by!r} is {found} in {record_name(reader, shard, first + row)}, but it takes a "
                f'number or text to place an example. Filter by ({by!r}, "!=", None) first, or '
                "name another column."
            )
        yield texts


def _text_of(value: Any) -> str | None:
    """The text by which a value is placed, or None if it has none."""
    if is_missing(value) or isinstance(value, list | dict | np.ndarray):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float | np.floating | Decimal):
        if math.isfinite(value) and value == int(value):
            return str(int(value))
        return repr(float(str(value)))  # by its own shortest digits, so a float32's 0.1 is 0.1
    return str(value)
