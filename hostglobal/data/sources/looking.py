"""How a source shows itself: in one line as its `repr`, and as a table in a notebook.

The line has only what a dataset knows already. The table reads a few examples. All that comes from
the user's data is escaped, so none of it can become markup.
"""

import html
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import printable
from hostglobal.data.dataset import Dataset

SHOWN_ROWS = 5
_NAMED_COLUMNS = 12
_SHOWN_COLUMNS = 40
_SHOWN_CHARACTERS = 200
_SHOWN_NUMBERS = 6


def outline(dataset: Dataset) -> str:
    """A dataset's length, files and columns, as far as they are known without reading."""
    facts = [counted(len(dataset), "example")]

    files = dataset.storage.files
    if len(files) == 1:
        facts.append(f"from {printable(files[0].name)}")
    elif files:
        facts.append(f"from {len(files):,} files such as {printable(files[0].name)}")

    columns = dataset.schema.columns
    if columns:
        names = [repr(name) for name in columns[:_NAMED_COLUMNS]]
        if len(columns) > _NAMED_COLUMNS:
            names.append(f"and {len(columns) - _NAMED_COLUMNS:,} more")
        facts.append(f"columns=[{', '.join(names)}]")
    return ", ".join(facts)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def paragraph(text: str) -> str:
    """Some text as HTML."""
    return f"<p>{_escaped(text)}</p>"


def table(examples: Sequence[Any]) -> str:
    """HTML with a row for each example, and a column for each key that any of them has."""
    rows = [each if isinstance(each, Mapping) else {"example": each} for each in examples]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    shown_keys = keys[:_SHOWN_COLUMNS]

    headings = ["", *(_shown(str(key)) for key in shown_keys)]
    if len(keys) > len(shown_keys):
        headings.append(f"and {len(keys) - len(shown_keys):,} more")
    lines = [_row("th", headings)]
    for index, row in enumerate(rows):
        cells = [_shown(row[key]) if key in row else "" for key in shown_keys]
        lines.append(_row("td", [str(index), *cells]))
    return f"<table>{''.join(lines)}</table>"


def _row(tag: str, texts: Sequence[str]) -> str:
    cells = [f'<{tag} style="text-align: left">{_escaped(text)}</{tag}>' for text in texts]
    return f"<tr>{''.join(cells)}</tr>"


def _escaped(text: str) -> str:
    # A notebook's MathJax would typeset what lies between two dollar signs, but not within code.
    return f"<code>{html.escape(text)}</code>"


def _shown(value: Any) -> str:
    """A value as short text."""
    if isinstance(value, str):
        text = value
    elif isinstance(value, np.ndarray):
        first_values = [_shown(item) for item in value.flat[:_SHOWN_NUMBERS]]
        if value.size > _SHOWN_NUMBERS:
            first_values.append("…")
        text = f"{value.dtype.name}{list(value.shape)}: {', '.join(first_values)}"
    elif isinstance(value, np.generic):
        text = str(value)
    elif isinstance(value, bytes):
        text = f"{counted(len(value), 'byte')}: {value[:16]!r}"
    else:
        text = reprlib.repr(value)

    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "…"
    # Half of a surrogate pair could not be sent to the browser.
    return text.encode(errors="backslashreplace").decode()
