"""A source of JSON records.

`json_records` finds them in a file, `json_numbers` gives their numbers types, and `json_tables`
tells a record from a whole table. This module indexes each file, and settles what depends on all of
them: the columns, and the paths that have floats. Indexing parses every record, and `json_tape`
keeps those for the steps that follow.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.data.formats.json_parser import parse_json
from hostglobal.data.formats.records import json_numbers, json_tables, json_tape
from hostglobal.data.formats.records.by_record import (
    Record,
    RecordDataset,
    RecordFormat,
    undecodable,
)
from hostglobal.data.formats.records.json_numbers import as_example_value
from hostglobal.data.formats.records.json_records import is_one_array, records_in
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.io.cache.index import Span
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find

_MOST_COLUMNS = 10_000  # past which the keys are likely data, such as ids
_SECOND_LOOK = Kind("jsonl-facts", 1, "checking")  # what a released index does not say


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
    files = files_of(paths)
    return RecordDataset(JsonFormat(files, arguments.names("columns", columns), field))


def files_of(paths: Paths) -> list[File]:
    # Hugging Face writes its dataset_info.json beside the data.
    return find(paths, rf"(?<!dataset_info)(?<!dataset_infos)\.(jsonl?|ndjson){COMPRESSED}")


class JsonFormat(RecordFormat):
    """A file's summary has its `keys`, the paths of its numbers, and what `json_tables` notes."""

    name = "jsonl"
    describes_itself = True
    columns: list[str]

    def __init__(
        self, files: Sequence[File], columns: list[str] | None, field: str | bool | None
    ) -> None:
        super().__init__(files)
        self._wanted = columns
        self._field = field if isinstance(field, str) else None
        self._refuses_tables = field is None
        if self._field is not None:
            self.options = {"field": field}
            self.selection = self.options

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterator[Span]:
        file = self.files[number]
        count = 0
        keys: dict[str, None] = {}
        numbers = json_numbers.NumbersSeen()
        recorder = json_tape.Recorder(file, self._field)
        for span, record, line in records_in(file, stream, self._field):
            if type(record) is not dict:
                raise SourceError(
                    f"{file.name}, line {line()}: found {json.dumps(record):.40}, but a record is "
                    'an object, such as {"text": ...}.'
                )
            if not record.keys() <= keys.keys():
                keys |= dict.fromkeys(record)
            numbers.note(record)
            if len(keys) + len(numbers.floats) > _MOST_COLUMNS:
                raise SourceError(
                    f"{file.name}, line {line()}: more than {_MOST_COLUMNS:,} different keys. "
                    "Write one record to a line, with the same keys."
                )
            recorder.add(record, span.size)
            yield span
            count += 1
        recorder.finish()

        summary["keys"] = list(keys)
        summary.update(numbers.summary())
        if count == 1 and json_tables.has_nested_values(record):
            summary.update(json_tables.summary_of(file, record, is_one_array(stream)))

    def settle(self, summaries: Sequence[Summary]) -> None:
        names = [file.name for file in self.files]
        keys, all_floats = json_numbers.settle(list(zip(names, summaries)))
        self.columns = self._wanted or keys
        chosen = set(self.columns)
        floats = {path for path in all_floats if path[0] in chosen}

        filled = [summary for summary in summaries if summary["count"]]
        if any(len(summary["floats"]) < len(all_floats) for summary in filled):
            self.settled_types = sorted(all_floats)
            self.type_changes = [
                json_numbers.floats_from_other_files(summary, floats) for summary in summaries
            ]

        summaries = self._completed(summaries, has_floats=bool(floats))
        if self._refuses_tables:
            json_tables.refuse_tables(self.files, summaries)
        self._floats = json_numbers.floats_in(summaries, floats)
        if floats:
            self.revisions = [
                json_numbers.revision_of_numbers(summary, floats) for summary in summaries
            ]

        for name in self._wanted or ():
            if name not in keys:
                raise NoColumnError(
                    f"no record of {self.files[0].name}, or of the other files, has the key "
                    f"{name!r}. {suggest(name, keys)}"
                )

    def _completed(self, summaries: Sequence[Summary], *, has_floats: bool) -> list[Summary]:
        """The summaries, with what an index of release 0.1 does not say, where that is needed.

        Such a file is scanned once more, and the cache keeps what was found.
        """
        completed = list(summaries)
        lacking = []
        for number, summary in enumerate(summaries):
            is_released = "long_integers" not in summary
            if is_released and (has_floats or "may_be_a_table" in summary):
                lacking.append(number)
        if not lacking:
            return completed

        def scan_again(place: int, _job: Job) -> Contents:
            number = lacking[place]
            facts: Summary = {}
            with contents(self.files[number], self.may_be_compressed) as (stream, _):
                for _span in self.scan(number, stream, facts):
                    pass  # the index has the spans already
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
        return functools.partial(self._decode, self._columns_for(columns))

    def scanned_examples(self, number: int, columns: Sequence[str]) -> Iterator[Any] | None:
        file = self.files[number]
        records = json_tape.recorded(file, self._field)
        if records is None:
            return None
        return self._examples_of(file, records, self._columns_for(columns))

    def _columns_for(self, needed: Sequence[str]) -> Sequence[str]:
        """The columns to give a pass that needs only some."""
        return needed if needed and set(needed) <= set(self.columns) else self.columns

    def _decode(self, columns: Sequence[str], record: Record) -> dict[str, Any]:
        return self._example_of(parse_json(record.data), columns)

    def _examples_of(
        self, file: File, records: Iterator[Any], columns: Sequence[str]
    ) -> Iterator[dict[str, Any]]:
        for number, parsed in enumerate(records):
            try:
                example = self._example_of(parsed, columns)
            except Exception as error:
                raise undecodable(file, number, error) from error
            yield example

    def _example_of(self, parsed: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
        example = {}
        for name in columns:
            value = parsed.get(name)
            if type(value) is not str:  # text, which is the usual case, costs no call
                value = as_example_value(value, (name,), self._floats)
            example[name] = value
        return example
