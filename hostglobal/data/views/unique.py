"""`unique`: the first example of each value of a column, over all files.

One pass reads the column, a little at a time, and keeps a *row* of 20 bytes for each example: 128
bits of the SHA-256 of its value, and then its index in big-endian. Sorting the rows as bytes puts
equal values side by side, with the earliest first. The sort is in place, so the memory depends only
on the number of examples, however long the values are and however many are equal.

The result is a `Grouping`. What a shard keeps depends on the shards before it and on none after, so
a file that is added at the end leaves the others' entries in use.
"""

import dataclasses
import datetime
import functools
import hashlib
import math
import uuid
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from hostglobal.base import settings
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.base.progress import show_sign_of_life
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import is_missing, missing_in
from hostglobal.data.step import Step
from hostglobal.data.views.grouping import Assignment, Grouping
from hostglobal.io.cache.keys import text_of

_DIGEST_BYTES = 16
_ROW = np.dtype([("digest", f"S{_DIGEST_BYTES}"), ("index", ">u4")])
_BYTES_AN_EXAMPLE = _ROW.itemsize + 1  # its row, and the flag that says whether it is kept
_MOST_EXAMPLES = 1 << 32
_COMPARED_AT_ONCE = 1 << 18
_RULE = 1  # in the key of each entry; raise it with any change to which values are equal


@dataclasses.dataclass(frozen=True)
class Unique(Step):
    """A view with the first example of each value of a column, over all files.

    Finding them takes 21 bytes of memory for each example. The default `memory` of 4 GiB so allows
    204 million examples. The result is cached.

    Args:
      by: The column. Its values may be text, bytes, numbers or times, or lists or dicts of those.

    Raises:
      ConfigError: The source has too many examples for `memory`.
      SourceError: The column is missing, or has a null.

    Example:
      >>> distinct = texts.unique(by="text")
    """

    by: str

    name = "unique"
    chooses_records = True

    def __post_init__(self) -> None:
        if not isinstance(self.by, str):
            raise ConfigError(f"by must be the name of a column, but is {self.by!r:.80}.")

    def apply(self, dataset: Dataset) -> Dataset:
        keys = self._key_of_each_shard(dataset)
        firsts = _Firsts(dataset, self.by)
        grouping = Grouping(dataset, lambda shard: keys[shard.number], firsts.assign)
        firsts.forget()
        return grouping.view("kept")

    def _key_of_each_shard(self, dataset: Dataset) -> list[Any]:
        """The step's key with a digest of all earlier shards; or None, once one has no key."""
        keys: list[Any] = [None] * len(dataset.counts)
        earlier_shards = hashlib.sha256()
        for shard in dataset.shards:
            shard_key = shard.key
            if shard_key is None:
                break
            keys[shard.number] = [self.key, _RULE, earlier_shards.hexdigest()]
            earlier_shards.update(text_of([shard_key.values, shard_key.options]).encode())
        return keys


class _Firsts:
    """Which examples are the first of their value. It reads nothing until a shard is asked for."""

    def __init__(self, dataset: Dataset, by: str) -> None:
        self._dataset = dataset
        self._by = by

    def assign(self, shard: Shard[Dataset]) -> Assignment:
        is_first = self._is_first[shard.start : shard.start + shard.examples]
        return {"kept": np.flatnonzero(is_first)}, {}

    def forget(self) -> None:
        """Frees the flags. The view keeps this object, to build an entry again if one is lost."""
        vars(self).pop("_is_first", None)

    @functools.cached_property
    def _is_first(self) -> np.ndarray:
        _check_fits_in_memory(len(self._dataset))
        rows = _rows_of(self._dataset, self._by)
        rows.view(f"S{_ROW.itemsize}").sort()

        # An example is a repeat if the row before its own has the same digest.
        is_first = np.ones(len(rows), bool)
        for start in range(0, len(rows), _COMPARED_AT_ONCE):
            piece = rows[start : start + _COMPARED_AT_ONCE + 1]
            is_repeat = piece["digest"][1:] == piece["digest"][:-1]
            is_first[piece["index"][1:][is_repeat]] = False
        return is_first


def _check_fits_in_memory(count: int) -> None:
    if count > _MOST_EXAMPLES:
        raise ConfigError(
            f"unique takes at most {_MOST_EXAMPLES:,} examples, but the source has {count:,}. "
            "Remove the repeats when you write the files."
        )
    most = settings.memory() // _BYTES_AN_EXAMPLE
    if count > most:
        needed_mib = math.ceil(count * _BYTES_AN_EXAMPLE / 2**20)
        raise ConfigError(
            f"unique has memory for {most:,} examples, but the source has {count:,}. Raise "
            f"{settings.name_of('memory')} to {needed_mib}MiB, or filter first."
        )


def _rows_of(dataset: Dataset, by: str) -> np.ndarray:
    """The row of each example, in the dataset's order."""
    rows = np.empty(len(dataset), _ROW)
    start = 0
    for shard in dataset.filled_shards:
        for column in shard.stream_column(by):
            if column.alternatives is not None:
                raise SourceError(
                    f"unique goes by {by!r}, but {dataset.record_name(start)} has no such column. "
                    + suggest(by, column.alternatives)
                )

            # Examples that lack a value are not copies of each other, so none may be dropped.
            is_null = missing_in(column)
            if is_null.any():
                raise SourceError(
                    f"{by!r} is null in {dataset.record_name(start + int(is_null.argmax()))}, so "
                    f'unique has no value to go by. Filter by ({by!r}, "!=", None) first, or name '
                    "another column."
                )

            digests = [hashlib.sha256(_bytes_of(value)).digest() for value in column.values]
            stop = start + len(digests)
            rows["digest"][start:stop] = digests  # which keeps the first bytes of each
            rows["index"][start:stop] = np.arange(start, stop)
            start = stop
            show_sign_of_life()
    return rows


def _bytes_of(value: Any) -> bytes:
    """Bytes that are the same just for equal values. The first says what sort of value it is."""
    if isinstance(value, str):
        return b"t" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return b"b" + value
    return b"v" + ascii(_plain(value)).encode()


def _plain(value: Any) -> Any:
    """A value in a form that prints alike, whichever types its format gave it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value.tolist()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return _plain(value[()])
    if isinstance(value, np.ndarray | list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        # Arrow gives None for a key that a record lacks, and has its own order of keys.
        items = [(ascii(_plain(key)), item) for key, item in value.items() if item is not None]
        return {key: _plain(item) for key, item in sorted(items, key=lambda pair: pair[0])}

    if is_missing(value):
        return None
    if isinstance(value, np.datetime64):
        return ("time", str(np.datetime_as_string(value, unit="auto")))
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        return ("time", str(value.astimezone(datetime.UTC)))
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | np.timedelta64):
        return ("time", str(value))
    if isinstance(value, uuid.UUID):
        return str(value)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | Decimal):
        if value in (math.inf, -math.inf):
            return float(value)
        # As a ratio, 7 and 7.0 are the same, and nothing is rounded.
        numerator, denominator = value.as_integer_ratio()
        return numerator if denominator == 1 else (numerator, denominator)
    if isinstance(value, str | bytes):
        return value
    raise SourceError(
        f"unique cannot compare a value of type {type(value).__name__}. Name a column of text, "
        "bytes, numbers or times, or map the examples to one."
    )
