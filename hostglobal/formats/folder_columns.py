"""Columns that live in the names of folders, such as `lang=en/`, as Hive and Spark write them."""

import re
import sys
import urllib.parse
from collections.abc import Iterable
from typing import Any

from hostglobal.storage.files import File

_FOLDER = re.compile(r"/([\w.%-]+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def columns_in_path(file: File) -> dict[str, str | None]:
    found = (map(urllib.parse.unquote, each) for each in _FOLDER.findall(file.name))
    return {key: None if value == _NULL else value for key, value in found}


def with_folder_columns(batch: Any, file: File, names: Iterable[str]) -> Any:
    """Adds those that a record batch lacks, and that the file's path has."""
    missing = [name for name in names if name not in batch.schema.names]
    pyarrow, values = sys.modules["pyarrow"], columns_in_path(file) if missing else {}
    for name in (each for each in missing if each in values):
        column = pyarrow.repeat(pyarrow.scalar(values[name], pyarrow.string()), len(batch))
        batch = batch.append_column(name, column)
    return batch
