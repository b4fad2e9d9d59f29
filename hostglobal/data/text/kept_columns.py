"""Columns of text that `keep` passes on, copied to the cache so that they are read by range.

Tokens can be shuffled whatever the format of their text. Without a copy, one id would cost a whole
row group. An entry's sidecars are `.data`, which has each value in turn; `.ends`, which has a 0
and then where each value ends (int64); and `.crc`, with the range checksums of those two.
"""

import array
import datetime
import functools
import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError, StateError
from hostglobal.base.tagged_json import tagged, untagged
from hostglobal.data.dataset import (
    Dataset,
    kept_values,
)
from hostglobal.data.examples.columns import top_key
from hostglobal.data.examples.json_types import IntegerAmongFloats, with_plain_integers
from hostglobal.data.keys import Key
from hostglobal.io.cache import checksums
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe

_KIND = Kind("kept", 1, "copying kept columns")
_BY_TEXT = {"D": Decimal, "T": datetime.datetime, "d": datetime.date, "t": datetime.time}


class KeptColumns:
    """A `Lookup`."""

    def __init__(self, texts: Dataset, names: Sequence[str]) -> None:
        self._texts = texts
        self._columns = []
        for name in names:
            keys = [_key(shard.key, name) for shard in texts.shards]
            make = functools.partial(_copy, texts, name)
            self._columns.append(build(Recipe(_KIND, keys, make, _verify)))

    def __call__(self, indices: np.ndarray) -> list[Any]:
        shards, numbers = self._texts.locate(indices)
        return list(zip(*(_values(entries, shards, numbers) for entries in self._columns)))


def _key(shard_key: Key | None, name: str) -> Any:
    """The key of one shard's copy of a column, or None if the shard has no key."""
    if shard_key is None:
        return None
    key = [shard_key.values, shard_key.options, name]
    if top_key(name, shard_key.respelled) is not None:
        key.append("respelled")  # a copy from an earlier release has 3.0 for 3, or sorted keys
    return key


def _values(entries: Entries, shards: np.ndarray, numbers: np.ndarray) -> list[Any]:
    sizes = functools.partial(_sizes, entries)
    read = functools.partial(checksums.read_sidecars, entries, sizes)
    data, at = read(".ends", shards, 8 * numbers, np.full_like(numbers, 16))
    starts, stops = np.frombuffer(data, "<i8")[at[:, None] // 8 + np.arange(2)].T
    data, at = read(".data", shards, starts, stops - starts)
    return [_decode(data[a:b]) for a, b in zip(at.tolist(), (at + stops - starts).tolist())]


def _sizes(entries: Entries, shard: int) -> dict[str, int]:
    return dict(entries.summaries[shard]["sizes"])


def _verify(entries: Entries, shard: int) -> None:
    checksums.verify_sidecars(entries, shard, _sizes(entries, shard))


def _copy(texts: Dataset, name: str, shard: int, job: Job) -> Contents:
    data, ends, offsets = job.sidecar(".data"), job.sidecar(".ends"), array.array("q", [0])
    key = top_key(name, texts.schema.columns or ())
    examples = texts.shard(shard).stream([key] if key else ())
    for index, example in enumerate(examples, start=texts.shard(shard).start):
        (value,) = kept_values(texts, index, example, [name])
        offsets.append(offsets[-1] + data.write(_encode(value, name)))
    ends.write(np.asarray(offsets, "<i8").data)
    crcs = checksums.write_sidecar_tables(job, [".data", ".ends"])
    return {"sizes": [[".data", offsets[-1]], [".ends", 8 * len(offsets)]], "checks": crcs}, b""


def _encode(value: Any, name: str) -> bytes:
    """A letter for its type, and then the value."""
    if type(value) is str:
        return b"s" + value.encode(errors="surrogatepass")
    if type(value) is bytes:
        return b"b" + value
    if type(value) is IntegerAmongFloats:
        return b"i" + str(int(value)).encode()
    if isinstance(value, np.number | np.bool_) and len(value.dtype.str) == 3:
        return b"n" + value.dtype.str.encode() + value.tobytes()
    for letter, kind in _BY_TEXT.items():
        if isinstance(value, kind):
            return f"{letter}{value}".encode()
    try:
        return b"j" + json.dumps(tagged(with_plain_integers(value), name)).encode()
    except StateError:
        raise SourceError(
            f"keep cannot pass on {name!r}, which is {value!r:.80}. Keep numbers, text, bytes, or "
            "lists and dicts of those."
        ) from None


def _decode(data: bytes) -> Any:
    match chr(data[0]):
        case "s":
            return data[1:].decode(errors="surrogatepass")
        case "b":
            return data[1:]
        case "i":
            return IntegerAmongFloats(int(data[1:]))
        case "n":
            return np.frombuffer(data, data[1:4].decode(), offset=4)[0]
        case "j":
            return json.loads(data[1:], object_hook=untagged)
        case letter:
            kind: Any = _BY_TEXT[letter]
            return getattr(kind, "fromisoformat", kind)(data[1:].decode())
