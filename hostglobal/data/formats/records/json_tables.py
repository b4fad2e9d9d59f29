"""Tells whether the only object in a file is a record or a table, such as `{"data": [...]}`.

Read as a record, a table would be a single example. So a scan notes what a file's only object looks
like, and once all the files have been seen, one that looks like a table is refused.
"""

import re
from collections.abc import Sequence
from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File
from hostglobal.io.storage.listing import COMPRESSED

_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_NAME_OF_LINES = re.compile(rf"\.(jsonl|ndjson){COMPRESSED}", re.IGNORECASE)


def has_nested_values(record: dict[str, Any]) -> bool:
    """Whether an object has a list or an object in it, without which it is no table."""
    return any(type(part) in (dict, list) for part in record.values())


def summary_of(file: File, record: dict[str, Any], is_in_array: bool) -> Summary:
    """What a summary says of a file's only record, if that has nested values.

    Its `table_keys` are where the rows seem to be, and `record_lists` are those of them that
    `field` could name.
    """
    table_keys = [] if is_in_array else _table_keys(file, record)
    record_lists = [key for key in table_keys if _is_list_of_records(record[key])]
    return {"may_be_a_table": True, "table_keys": table_keys, "record_lists": record_lists}


def refuse_tables(files: Sequence[File], summaries: Sequence[Summary]) -> None:
    """Raises for a file whose one object seems to hold the records, rather than to be one."""
    # A short last file is fine, if the records of the longer ones have the same keys.
    keys_of_records: set[str] = set()
    for summary in summaries:
        if summary["count"] > 1:
            keys_of_records.update(summary["keys"])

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


def _table_keys(file: File, record: dict[str, Any]) -> list[str]:
    """The keys of a file's one object that seem to hold a table's rows or columns."""
    lists = [key for key, value in record.items() if _is_list_of_records(value)]
    is_table = _is_pandas_table(record)
    if not _NAME_OF_LINES.search(file.name):
        is_table = is_table or _has_alike_parts(record)
    elif len(record) > 1:
        # Its name says that a line is a record, so only the usual wrapper is doubted.
        lists = [key for key in lists if key == "data"]
    if lists:
        return lists
    return list(record) if is_table else []


def _is_list_of_records(value: Any) -> bool:
    """Whether it is a list of objects, other than the messages of one conversation."""
    is_objects = type(value) is list and set(map(type, value)) == {dict}
    return is_objects and not all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return type(value) is dict and any(value.keys() >= keys for keys in _MESSAGE_KEYS)


def _has_alike_parts(record: dict[str, Any]) -> bool:
    """Whether its values are all lists of one length, or objects with the same keys."""
    parts = list(record.values())
    first = parts[0]
    if all(type(part) is list and len(part) == len(first) for part in parts):
        return len(first) > 1 and not any(_is_message(part[0]) for part in parts)
    if all(type(part) is dict and part.keys() == first.keys() for part in parts):
        return len(parts) > 1 and not _is_message(first)
    return False


def _is_pandas_table(record: dict[str, Any]) -> bool:
    """Whether it is what `to_json` writes with the orient "split", "columns" or "index"."""
    if record.keys() >= {"columns", "data"}:
        return True
    parts = list(record.values())
    if not all(type(part) is dict for part in parts):
        return False
    # One of the two levels has the numbers of the rows.
    return _is_keyed_by_numbers(record) or _is_keyed_by_numbers(parts[0])


def _is_keyed_by_numbers(value: dict[str, Any]) -> bool:
    return bool(value) and all(key.isdigit() for key in value)
