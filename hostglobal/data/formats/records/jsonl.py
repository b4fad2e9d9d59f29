"""A source of JSON records.

`json_records` finds them in a file, and `json_numbers` gives their numbers types. This module
settles what depends on all the files: the columns, and the paths that have floats.
"""

import codecs
import collections
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.json_parser import parse_json
from hostglobal.data.formats.records.by_record import Record, RecordDataset, RecordFormat
from hostglobal.data.formats.records.json_numbers import (
    NumbersSeen,
    as_example_value,
    floats_in,
    revision_of_numbers,
)
from hostglobal.data.formats.records.json_records import records_in
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.io.cache.index import Span
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find

_MOST_COLUMNS = 10_000
_SECOND_LOOK = Kind("jsonl-facts", 1, "checking")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_NAME_OF_LINES = re.compile(rf"\.(jsonl|ndjson){COMPRESSED}", re.IGNORECASE)


def jsonl(
    paths: Paths, *, columns: Sequence[str] | None = None, field: str | bool | None = None
) -> Dataset:
    """A source whose examples are the files' objects. They may be plain, `.gz` or `.zst`.

    A key that a record lacks is None. A column that has a float anywhere is floats everywhere, and
    nested objects are as written.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      columns: The keys to read; all by default.
      field: The key of the records, in files such as `{"data": [...]}`. False says that a file's
        one object is one record, even if it looks like a table.

    Raises:
      SourceError: A file is missing or damaged, a line is no JSON object, or a file's one object
        looks like a table.
    """
    if not (field is None or field is False or isinstance(field, str)):
        raise ConfigError(f"field must be the key of the records, or False, but is {field!r:.80}.")
    return RecordDataset(JsonFormat(files_of(paths), arguments.names("columns", columns), field))


def files_of(paths: Paths) -> list[File]:
    return find(paths, rf"(?<!dataset_info)(?<!dataset_infos)\.(jsonl?|ndjson){COMPRESSED}")


class JsonFormat(RecordFormat):
    """A file's summary has its `keys`, and the paths of its numbers. If its one object looks like
    a table, `table_keys` are where the rows seem to be, and `record_lists` are the keys that
    `field` could name.
    """

    name = "jsonl"
    columns: list[str]

    def __init__(
        self, files: Sequence[File], columns: list[str] | None, field: str | bool | None
    ) -> None:
        super().__init__(files)
        self._wanted = columns
        self._field = field if isinstance(field, str) else None
        self._refuses_tables = field is None
        if self._field is not None:
            self.options = self.selection = {"field": field}

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterator[Span]:
        file = self.files[number]
        count = 0
        keys: dict[str, None] = {}
        numbers = NumbersSeen()
        for span, value, line in records_in(file, stream, self._field):
            if type(value) is not dict:
                raise SourceError(
                    f"{file.name}, line {line()}: found {json.dumps(value):.40}, but a record is "
                    'an object, such as {"text": ...}.'
                )
            if not value.keys() <= keys.keys():
                keys |= dict.fromkeys(value)
            numbers.note(value)
            if len(keys) + len(numbers.floats) > _MOST_COLUMNS:
                raise SourceError(
                    f"{file.name}, line {line()}: more than {_MOST_COLUMNS:,} different keys. "
                    "Write one record to a line, with the same keys."
                )
            yield span
            count += 1

        summary |= {"keys": list(keys)} | numbers.summary()
        if count == 1 and any(type(part) in (dict, list) for part in value.values()):
            summary["may_be_a_table"] = True
            summary["table_keys"] = [] if _is_array(stream) else _table_keys(file, value)
            summary["record_lists"] = [
                key for key in summary["table_keys"] if _is_list_of_records(value[key])
            ]

    def settle(self, summaries: Sequence[Summary]) -> None:
        known = dict.fromkeys(key for summary in summaries for key in summary["keys"])
        self.columns = self._wanted or list(known)
        floats = {tuple(path) for summary in summaries for path in summary["floats"]}
        if any(each["count"] and len(each["floats"]) < len(floats) for each in summaries):
            self.settled_types = sorted(floats)

        chosen = set(self.columns)
        chosen_floats = {path for path in floats if path[0] in chosen}
        summaries = self._completed(summaries, has_floats=bool(chosen_floats))
        if self._refuses_tables:
            _refuse_tables(self.files, summaries)
        self._floats = floats_in(summaries, chosen_floats)
        if chosen_floats:
            self.revisions = [revision_of_numbers(each, chosen_floats) for each in summaries]

        for name in self.columns:
            if name not in known:
                raise SourceError(
                    f"no record of {self.files[0].name}, or of the other files, has the key "
                    f"{name!r}. {suggest(name, known)}"
                )

    def _completed(self, summaries: Sequence[Summary], *, has_floats: bool) -> list[Summary]:
        """The summaries, with what an index of release 0.1 does not say, where that is needed.

        Such a file is scanned once more, and the cache keeps what was found.
        """
        completed = list(summaries)
        lacking = [
            number
            for number, summary in enumerate(summaries)
            if "long_integers" not in summary and (has_floats or "may_be_a_table" in summary)
        ]
        if not lacking:
            return completed

        def scan_again(place: int, _: Job) -> Contents:
            facts = Summary()
            with contents(self.files[lacking[place]], self.may_be_compressed) as (stream, _kind):
                collections.deque(self.scan(lacking[place], stream, facts), maxlen=0)
            return facts, b""

        # The index is only added to, so `prepare` counts this as recovered, and not as built.
        files = [self.files[number] for number in lacking]
        recipe = Recipe(
            _SECOND_LOOK,
            keys_of(files, self.options),
            make=scan_again,
            recover=scan_again,
            is_network_bound=files[0].is_remote,
        )
        for number, facts in zip(lacking, build(recipe).summaries):
            completed[number] = summaries[number] | facts
        return completed

    def stored(self, record: Record) -> Any:
        return json.dumps(json.loads(record.data), sort_keys=True)

    def decode(self, record: Record) -> dict[str, Any]:
        return self._decode(self.columns, record)

    def decoder_of(self, columns: Sequence[str]) -> Callable[[Record], Any]:
        are_known = columns and set(columns) <= set(self.columns)
        return functools.partial(self._decode, columns) if are_known else self.decode

    def _decode(self, columns: Sequence[str], record: Record) -> dict[str, Any]:
        found = parse_json(record.data)
        return {name: as_example_value(found.get(name), (name,), self._floats) for name in columns}


def _is_array(stream: BinaryIO) -> bool:
    """Whether a file is one array, whose items are records however few they are."""
    stream.seek(0)
    return stream.read(2048).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _table_keys(file: File, record: dict[str, Any]) -> list[str]:
    """The keys of a file's one object that seem to hold a table's rows or columns."""
    lists = [key for key, value in record.items() if _is_list_of_records(value)]
    is_table = _is_pandas_table(record)
    if not _NAME_OF_LINES.search(file.name):
        is_table = is_table or _has_alike_parts(record)
    elif len(record) > 1:
        # Its name says that a line is a record, so only the usual wrapper is doubted.
        lists = [key for key in lists if key == "data"]
    return lists or (list(record) if is_table else [])


def _is_list_of_records(value: Any) -> bool:
    """Whether it is a list of objects, other than the messages of one conversation."""
    is_objects = type(value) is list and set(map(type, value)) == {dict}
    return is_objects and not all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return type(value) is dict and any(value.keys() >= keys for keys in _MESSAGE_KEYS)


def _has_alike_parts(record: dict[str, Any]) -> bool:
    """Whether its values are all lists of one length, or objects with the same keys."""
    parts = list(record.values())
    if all(type(part) is list and len(part) == len(parts[0]) > 1 for part in parts):
        return not any(_is_message(part[0]) for part in parts)
    if all(type(part) is dict and part.keys() == parts[0].keys() for part in parts):
        return len(parts) > 1 and not _is_message(parts[0])
    return False


def _is_pandas_table(record: dict[str, Any]) -> bool:
    """Whether it is what `to_json` writes with the orient "split", "columns" or "index"."""
    if record.keys() >= {"columns", "data"}:
        return True
    parts = list(record.values())
    if not all(type(part) is dict for part in parts):
        return False
    # One of the two levels has the numbers of the rows.
    return any(keys and all(map(str.isdigit, keys)) for keys in (record, parts[0]))


def _refuse_tables(files: Sequence[File], summaries: Sequence[Summary]) -> None:
    """Raises for a file whose one object seems to hold the records, rather than to be one."""
    # A short last file is fine, if the records of the longer ones have the same keys.
    keys_of_records = {key for each in summaries if each["count"] > 1 for key in each["keys"]}
    for file, summary in zip(files, summaries):
        table_keys = summary.get("table_keys", [])
        if keys_of_records.issuperset(table_keys):
            continue

        record_lists = summary.get("record_lists")
        if record_lists:
            advice = f"Name its list of records, as in field={record_lists[0]!r}."
        else:
            advice = (
                "Write an object for each row, as pandas does with "
                'to_json(path, orient="records", lines=True).'
            )
        raise SourceError(
            f"{file.name} is one JSON object, so it would be one example, but it looks like a "
            f"table. {advice} If it is one record, pass field=False."
        )
