"""`split` and `groups`: several views that have each example once between them.

A split gives each example a place on a line, and each side a stretch of that line. The place is a
hash of the value of `by`, or else the example's place in a permutation of them all. Users' held-out
sets rely on where an example goes, so that may never change.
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
from hostglobal.base.arguments import Count
from hostglobal.base.errors import ConfigError, NothingKeptError, SourceError, suggest
from hostglobal.base.grouping import rows_by_value
from hostglobal.base.permutations import derive_key, permute
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import Column, is_missing, no_column
from hostglobal.data.selection import Side
from hostglobal.data.step import Division
from hostglobal.data.views import lineage
from hostglobal.data.views.grouping import Assignment, Grouping

MOST_GROUPS = 1 << 15
_AT_ONCE = 1 << 16


@dataclasses.dataclass(frozen=True)
class Split(Division):
    """Splits the examples into sides, such as a training set and a held-out set.

    Args:
      sizes: Each side's share, by its name. They add up to 1.
      by: A column. Examples with equal values there stay together, and stay on their side when
        files are added. `None` splits by position: the sizes are then exact, but any change to
        the source moves examples between sides.
      seed: Another seed gives another split.

    Returns:
      A view for each side, with its examples in the source's order.

    Raises:
      ConfigError: The split would leak data, as that of packed rows or windows would, or one
        by position of a source that repeats a record.
      SourceError: A value of `by` is null, or a side is empty.

    Example:
      >>> train, held_out = texts.split({"train": 0.9, "eval": 0.1}, by="id").values()
    """

    sizes: Mapping[str, float]
    by: str | None
    seed: Count = 0

    name = "split"

    def __post_init__(self) -> None:
        shares = check_sizes(self.sizes)
        arguments.whole_number("seed", self.seed, least=0)
        if self.by is not None:
            _check_column_name(self.by)
        if self.take is not None and self.take not in shares:
            raise ConfigError(
                f"take is {self.take!r}, which is not a side of the split. "
                f"{suggest(self.take, shares)}"
            )

    @property
    def side_names(self) -> list[str]:
        return list(self.sizes)

    @property
    def treats_files_alone(self) -> bool:
        return self.by is not None

    def sides(self, dataset: Dataset) -> dict[str, Dataset]:
        side = Side(self.by, int(self.seed))
        _refuse_leaks(dataset, side)
        shares = check_sizes(self.sizes)
        grouping = self._grouping(dataset, shares)

        # Only the side that is taken need have examples.
        views: dict[str, Dataset] = {}
        wanted = list(self.sizes) if self.take is None else [self.take]
        for name in wanted:
            if name not in grouping.names:
                what = f"{len(dataset):,} examples"
                if self.by:
                    what += f" by {self.by!r}"
                raise NothingKeptError(
                    f"splitting {what} leaves none for {name!r}, at {float(shares[name]):g}. Give "
                    "it a larger share."
                )
            views[name] = grouping.view(name, side if len(shares) > 1 else None)
        return views

    def _grouping(self, dataset: Dataset, shares: dict[str, Fraction]) -> Grouping:
        seed = int(self.seed)
        names = list(shares)
        key = ["split", {name: str(share) for name, share in shares.items()}, self.by, seed]
        ends = list(itertools.accumulate(shares.values()))[:-1]  # of each side but the last

        if self.by is not None:
            bounds = np.array([math.ceil(end * 2**63) for end in ends], np.uint64)
            places = functools.partial(_hashed_places, self.by, seed)
            return Grouping(dataset, key, functools.partial(_assign_sides, names, bounds, places))

        # By position, a shard's sides depend on where it lies among all the examples.
        length = len(dataset)
        bounds = np.array([math.floor(end * length + Fraction(1, 2)) for end in ends], int)
        places = functools.partial(_shuffled_places, seed)
        assign = functools.partial(_assign_sides, names, bounds, places)
        return Grouping(dataset, lambda shard: [*key, length, shard.start], assign)


@dataclasses.dataclass(frozen=True)
class Groups(Division):
    """A view for each value of a column, in a dict whose keys are those values as text.

    Args:
      by: The column.

    Raises:
      SourceError: The column is missing, or has a null or more than 32,768 values.

    Example:
      >>> balanced = hg.Mix(texts.groups("score"))
    """

    by: str

    name = "groups"
    is_in_yaml = False

    def __post_init__(self) -> None:
        _check_column_name(self.by)

    def sides(self, dataset: Dataset) -> dict[str, Dataset]:
        grouping = Grouping(
            dataset, ["groups", self.by], functools.partial(_assign_groups, self.by)
        )
        _check_group_count(len(grouping.names), self.by)
        side = Side(self.by, seed=None)
        return {name: grouping.view(name, side) for name in grouping.names}


def check_sizes(sizes: Any) -> dict[str, Fraction]:
    """Each side's share as an exact fraction, by sorted name."""
    has_names = isinstance(sizes, Mapping) and all(isinstance(name, str) for name in sizes)
    if not has_names or not sizes:
        raise ConfigError(
            f'sizes must map names to fractions, as {{"train": 0.99, "eval": 0.01}} does, but is '
            f"{sizes!r:.100}."
        )
    exact = {name: arguments.weight(f"the size of {name!r}", sizes[name]) for name in sorted(sizes)}
    total = sum(exact.values())
    if not math.isclose(total, 1) or not all(exact.values()):
        raise ConfigError(
            f"sizes are fractions above 0 that add up to 1, but {dict(sizes)!r:.200} add up to "
            f"{float(total):g}."
        )
    return {name: size / total for name, size in exact.items()}


def _check_column_name(by: Any) -> None:
    if not isinstance(by, str):
        raise ConfigError(f"by must be the name of a column, but is {by!r:.80}.")


def _check_group_count(count: int, by: str) -> None:
    if count > MOST_GROUPS:
        raise SourceError(
            f"{by!r} has more than {MOST_GROUPS:,} values, and each would be a view. Group by a "
            "column that has fewer."
        )


def _refuse_leaks(dataset: Dataset, side: Side) -> None:
    """Raises if some data would be on two sides, or if the sides would not have their sizes."""
    joined = lineage.joined_records(dataset)
    if joined:
        raise ConfigError(
            f"{joined} share data, which would then be on both sides of a split. Split the source "
            "first."
        )

    if side.by is None:
        repeat = lineage.first_repeat(dataset)
        if repeat is not None:
            raise ConfigError(
                f"this source repeats {dataset.record_name(repeat[0])}, at the indices {repeat[0]} "
                f"and {repeat[1]}, so by=None could put it on both sides of a split. Give by= a "
                "column such as an id, or split before the concat or the select."
            )
    elif any(earlier == side for _, earlier in lineage.sides_of_splits(dataset)):
        raise ConfigError(
            f"this is a side of a split by {side.by!r} with seed={side.seed}, and another such "
            "split would not divide it as asked. Give another seed, or name all the sides in one "
            "split."
        )


def _assign_sides(
    names: Sequence[str],
    bounds: np.ndarray,
    places_in: Callable[[Shard[Dataset]], np.ndarray],
    shard: Shard[Dataset],
) -> Assignment:
    sides = bounds.searchsorted(places_in(shard), side="right")
    return {name: np.flatnonzero(sides == side) for side, name in enumerate(names)}, {}


def _shuffled_places(seed: int, shard: Shard[Dataset]) -> np.ndarray:
    """Where each of a shard's examples lies in a permutation of the whole dataset."""
    key = derive_key(seed, "split")
    places = shard.start + np.arange(shard.examples)
    for first in range(0, len(places), _AT_ONCE):
        piece = places[first : first + _AT_ONCE]
        lengths = np.full_like(piece, len(shard.dataset))
        piece[:] = permute(piece, lengths, np.full(len(piece), key, np.uint64))
    return places


def _hashed_places(by: str, seed: int, shard: Shard[Dataset]) -> np.ndarray:
    """A place below 2**63 for each of a shard's examples.

    It is the first 8 bytes of the SHA-256 of `SEED/TEXT`, in big-endian, halved.
    """
    prefix = f"{seed}/"
    sha256 = hashlib.sha256
    pieces = []
    for texts in texts_of(shard, by):
        digests = [
            sha256((prefix + text).encode(errors="surrogatepass")).digest() for text in texts
        ]
        first_words = np.frombuffer(b"".join(digests), ">u8")[::4]
        pieces.append(first_words >> np.uint64(1))
    return np.concatenate(pieces)


def _assign_groups(by: str, shard: Shard[Dataset]) -> Assignment:
    # Each value gets a code as it is first met, so that numpy can do the grouping.
    codes: dict[str, int] = {}
    pieces = []
    for texts in texts_of(shard, by):
        pieces.append(np.array([codes.setdefault(text, len(codes)) for text in texts]))
        _check_group_count(len(codes), by)
    names = list(codes)
    return {names[code]: rows for code, rows in rows_by_value(np.concatenate(pieces))}, {}


def texts_of(shard: Shard[Dataset], by: str) -> Iterator[list[str]]:
    """A shard's values of a column as text, some at a time. 7, 7.0 and "7" agree."""
    return texts_in(shard.read_columns([by])[by], shard, by)


def texts_in(column: Column, shard: Shard[Dataset], by: str) -> Iterator[list[str]]:
    """As `texts_of`, for a column that has been read."""
    if column.alternatives is not None:
        raise no_column(by, column.alternatives)

    for first in range(0, len(column.values), _AT_ONCE):
        values = column.values[first : first + _AT_ONCE]
        is_null = column.is_null[first : first + _AT_ONCE]
        texts: list[Any]
        if values.dtype.kind in "iu":
            texts = list(map(str, values.tolist()))
        else:
            texts = [value if type(value) is str else _text_of(value) for value in values]

        if is_null.any() or None in texts:
            row = int(is_null.argmax()) if is_null.any() else texts.index(None)
            shown = "null" if is_null[row] else f"{values[row]!r:.60}"
            raise SourceError(
                f"{by!r} is {shown} in {shard.record_name(first + row)}, but it takes a number or "
                f'text to place an example. Filter by ({by!r}, "!=", None) first, or name another '
                "column."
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
