"""Columns of text that `keep` passes on, copied to the cache so that they are read by range.

Tokens can be shuffled whatever the format of their text. Without a copy, one id would cost a whole
row group.

There is an entry for each column of each shard. Its sidecars are `.data`, which has each value in
turn; `.ends`, which has a 0 and then where each value ends (int64); and `.crc`, with the range
checksums of those two. A value is a letter for its type, and then its bytes: see `_encode`.
"""

import array
import datetime
import functools
import json
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError, StateError
from hostglobal.base.tagged_json import tagged, untagged
from hostglobal.data.dataset import Dataset, Shard, kept_values
from hostglobal.data.examples.columns import top_key
from hostglobal.data.examples.json_types import IntegerAmongFloats, with_plain_integers
from hostglobal.io.cache import checksums
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe

_KIND = Kind("kept", 1, "copying kept columns")
_END_BYTES = 8

# Types that are stored as they print, by their letters. A datetime is a date too, so it is first.
_PRINTED_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "D": (Decimal, Decimal),
    "T": (datetime.datetime, datetime.datetime.fromisoformat),
    "d": (datetime.date, datetime.date.fromisoformat),
    "t": (datetime.time, datetime.time.fromisoformat),
}


class KeptColumns:
    """A `Lookup` of some columns, which reads their copies in the cache."""

    def __init__(self, texts: Dataset, names: Sequence[str]) -> None:
        self._texts = texts
        self._entries_by_column = []
        for name in names:
            keys = [_key_of_copy(shard, name) for shard in texts.shards]
            make = functools.partial(_copy, texts, name)
            self._entries_by_column.append(build(Recipe(_KIND, keys, make, _verify)))

    def __call__(self, indices: np.ndarray) -> list[Any]:
        shards, numbers = self._texts.locate(indices)
        columns = [_read_values(entries, shards, numbers) for entries in self._entries_by_column]
        return list(zip(*columns))


def _key_of_copy(shard: Shard[Dataset], name: str) -> Any:
    """The key of one shard's copy of a column, or None if the shard has no key.

    It has the parts of `shard.derived_key(name)`, in the order that stored copies have them.
    """
    key = shard.key
    if key is None:
        return None
    # A copy of such a column from an earlier release has 3.0 for 3, or sorted keys.
    if top_key(name, key.respelled) is not None:
        return [key.values, key.options, name, "respelled"]
    return [key.values, key.options, name]


def _copy(texts: Dataset, name: str, shard_number: int, job: Job) -> Contents:
    """Makes the entry for one column of one shard."""
    shard = texts.shard(shard_number)
    data_file = job.sidecar(".data")
    ends_file = job.sidecar(".ends")
    top_column = top_key(name, texts.schema.columns or ())
    examples = shard.stream([top_column] if top_column else ())

    ends = array.array("q", [0])
    for index, example in enumerate(examples, start=shard.start):
        (value,) = kept_values(texts, index, example, [name])
        size = data_file.write(_encode(value, name))
        ends.append(ends[-1] + size)
    ends_file.write(np.asarray(ends, "<i8").data)

    crcs = checksums.write_sidecar_tables(job, [".data", ".ends"])
    sizes = [[".data", ends[-1]], [".ends", _END_BYTES * len(ends)]]
    return {"sizes": sizes, "checks": crcs}, b""


def _read_values(entries: Entries, shards: np.ndarray, numbers: np.ndarray) -> list[Any]:
    """One column's values for the examples with these numbers in these shards."""
    sizes_of = functools.partial(_sidecar_sizes, entries)
    read = functools.partial(checksums.read_sidecars, entries, sizes_of)

    # A value starts where the one before it ends, so two consecutive ends are read for each.
    ends, places = read(
        ".ends", shards, _END_BYTES * numbers, np.full_like(numbers, 2 * _END_BYTES)
    )
    starts, stops = np.frombuffer(ends, "<i8")[places[:, None] // _END_BYTES + np.arange(2)].T
    sizes = stops - starts

    data, places = read(".data", shards, starts, sizes)
    spans = zip(places.tolist(), (places + sizes).tolist())
    return [_decode(data[start:stop]) for start, stop in spans]


def _sidecar_sizes(entries: Entries, shard_number: int) -> dict[str, int]:
    return dict(entries.summaries[shard_number]["sizes"])


def _verify(entries: Entries, shard_number: int) -> None:
    checksums.verify_sidecars(entries, shard_number, _sidecar_sizes(entries, shard_number))


def _encode(value: Any, name: str) -> bytes:
    """A value of the column `name` as it is stored: a letter for its type, and then its bytes."""
    if type(value) is str:
        return b"s" + value.encode(errors="surrogatepass")
    if type(value) is bytes:
        return b"b" + value
    if type(value) is IntegerAmongFloats:
        return b"i" + str(int(value)).encode()
    # A dtype is stored in three characters, such as "<f4".
    if isinstance(value, np.number | np.bool_) and len(value.dtype.str) == 3:
        return b"n" + value.dtype.str.encode() + value.tobytes()
    for letter, (printed_type, _) in _PRINTED_TYPES.items():
        if isinstance(value, printed_type):
            return f"{letter}{value}".encode()
    try:
        return b"j" + json.dumps(tagged(with_plain_integers(value), name)).encode()
    except StateError:
        raise SourceError(
            f"keep cannot pass on {name!r}, which is {value!r:.80}. Keep numbers, text, bytes, or "
            "lists and dicts of those."
        ) from None


def _decode(data: bytes) -> Any:
    """The inverse of `_encode`."""
    match chr(data[0]):
        case "s":
            return data[1:].decode(errors="surrogatepass")
        case "b":
            return data[1:]
        case "i":
            return IntegerAmongFloats(int(data[1:]))
        case "n":
            return np.frombuffer(data, dtype=data[1:4].decode(), offset=4)[0]
        case "j":
            return json.loads(data[1:], object_hook=untagged)
        case letter:
            _, parse = _PRINTED_TYPES[letter]
            return parse(data[1:].decode())
