"""Columns that live in the names of folders, such as `lang=en/`, as Hive and Spark write them.

Every row of a file has the same value for such a column, which is text. It is added to each record
batch as that is read.
"""

import re
import urllib.parse
from collections.abc import Container, Iterable
from typing import Any

from hostglobal.data.formats.arrow.library import pa
from hostglobal.io.storage.files import File

_FOLDER = re.compile(r"/([\w.%-]+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"  # the value of a folder whose rows have none


def columns_in_path(file: File) -> dict[str, str | None]:
    """The value that each KEY=VALUE folder gives its key, however far above the file it is."""
    columns: dict[str, str | None] = {}
    for key, quoted in _FOLDER.findall(file.name):
        value = urllib.parse.unquote(quoted)
        columns[urllib.parse.unquote(key)] = None if value == _NULL else value
    return columns


def partition_columns(files: Iterable[File]) -> list[str]:
    """The keys of the KEY=VALUE folders that lie directly above some file, as partitions do.

    One that is further up, as in `seed=3/data/a.parquet`, is not part of the table.
    """
    keys: dict[str, None] = {}
    for path in dict.fromkeys(file.name.rpartition("/")[0] for file in files):
        own_keys: list[str] = []
        for folder in reversed(path.split("/")):
            partition = _FOLDER.match(f"/{folder}/")
            if partition is None:
                break
            own_keys.insert(0, urllib.parse.unquote(partition[1]))
        keys.update(dict.fromkeys(own_keys))
    return list(keys)


def with_folder_columns(
    batch: Any, file: File, names: Iterable[str], or_else_null: Container[str]
) -> Any:
    """Adds those of `names` that a record batch lacks, and that the file's path has.

    Those in `or_else_null` are added in any case, since other files' paths have them.
    """
    present = set(batch.schema.names)
    missing = [name for name in names if name not in present]
    if not missing:
        return batch

    values = columns_in_path(file)
    for name in missing:
        if name in values or name in or_else_null:
            value = pa.scalar(values.get(name), pa.string())
            batch = batch.append_column(name, pa.repeat(value, len(batch)))
    return batch
