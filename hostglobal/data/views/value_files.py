"""The file of values that a condition may name, as in `("id", "not in", {"file": PATH})`."""

import json
from collections.abc import Sequence
from typing import Any

from hostglobal.base import utf8
from hostglobal.base.errors import SourceError
from hostglobal.data.views.condition_values import Unparsed
from hostglobal.io.storage.listing import one

_MOST_FILE_BYTES = 1 << 30


def values_in_file(path: Any) -> list[Any]:
    """The value on each line of a file. Blank lines, and spaces around a value, do not count."""
    file = one(path)
    if file.size > _MOST_FILE_BYTES:
        raise SourceError(f"{file.name} has more than 1 GiB. Filter by a column of flags instead.")
    data = file.head(file.size)
    utf8.refuse_utf16(data, file.name)
    text = utf8.decode(data, file.name)
    lines = text.rstrip("\x1a").replace("\r", "\n").split("\n")
    values = [Unparsed(line.strip()) for line in lines if line.strip()]

    # Read as bare values, such a file would match nothing, and `not in` would keep every example.
    other_form = _other_form(file.name, text, values)
    if other_form is not None:
        raise SourceError(
            f"{file.name} is {other_form}, but a file of values has one on each line, with no "
            "quotes, brackets or commas. Write it so; or read it yourself, and pass the list."
        )
    return values


def _other_form(name: str, text: str, lines: Sequence[str]) -> str | None:
    """What a file is, if it is not a bare value on each line."""
    if not lines:
        return None
    if _is_json(text):
        return "JSON"
    # One value may well be in quotes or brackets, as a title may. All of them will not be.
    if all(_is_json(line.removesuffix(",")) for line in lines):
        return "JSON Lines"
    delimiter = {"csv": ",", "tsv": "\t"}.get(name.lower().rpartition(".")[2])
    if delimiter is not None and delimiter in lines[0]:
        return "a table of several columns"
    return None


def _is_json(text: str) -> bool:
    """Whether it is a list, an object or quoted text. A number is a bare value too."""
    if not text.lstrip().startswith(("[", "{", '"')):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
