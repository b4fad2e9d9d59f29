"""Finds where the records of CSV end, and checks its quotes.

A line break within quotes ends no record, so a file can be cut only by following its quotes. They
are checked here too, since pyarrow lets a stray quote swallow all the rows up to the next one.
"""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.arrow.by_piece import Piece
from hostglobal.data.formats.arrow.library import pc
from hostglobal.io.storage.files import File

_OPEN_CELL = re.compile(rb'"(?:[^"]++|"")*+')  # a quoted cell, without its closing quote


class QuoteError(SourceError):
    """A cell starts with a quote, and does not end with one."""


class _Patterns(NamedTuple):
    cells: re.Pattern[bytes]  # those of one record, without its line break
    records: re.Pattern[bytes]  # any number of whole ones


def size_of_whole_records(file: File, piece: Piece, delimiter: str) -> int:
    """How many of a piece's bytes are whole records, given that more of the file follows."""
    patterns = _patterns(delimiter)
    size = _end_of(patterns.records, piece.data)

    # All that may be left is cells, of which the last may still be open.
    end_of_cells = _end_of(patterns.cells, piece.data, size)
    if end_of_cells < len(piece.data) and not _OPEN_CELL.fullmatch(piece.data, end_of_cells):
        raise _bad_quote(file, piece, end_of_cells)
    return size


def first_record(data: bytes, delimiter: str) -> bytes:
    """The record that some bytes start with, without its line break."""
    return data[: _end_of(_patterns(delimiter).cells, data)]


def check_quotes_close(file: File, piece: Piece, delimiter: str) -> None:
    """Raises unless each cell of a piece that starts with a quote also ends with one."""
    patterns = _patterns(delimiter)
    end_of_records = _end_of(patterns.records, piece.data)
    end_of_cells = _end_of(patterns.cells, piece.data, end_of_records)
    if end_of_cells < len(piece.data):
        raise _bad_quote(file, piece, end_of_cells)


def cell_of_joined_rows(batch: Any) -> str | None:
    """A cell of TSV that has line breaks, and just the tabs that rows would have, if there is one.

    Two stray quotes in a file with no quoting make such a cell of all that lies between them.
    """
    tabs_in_a_row = batch.num_columns - 1
    for cells in batch.columns:
        breaks = np.asarray(pc.count_substring_regex(cells, r"\r\n|\n|\r"))
        tabs = np.asarray(pc.count_substring(cells, "\t"))
        suspects = np.flatnonzero((breaks > 0) & (tabs == breaks * tabs_in_a_row))
        if len(suspects):
            return str(cells[suspects[0]].as_py())
    return None


@functools.cache
def _patterns(delimiter: str) -> _Patterns:
    # Every repeat is possessive, so a match takes linear time whatever the file has.
    cell_ends = re.escape(delimiter.encode()) + rb"\r\n"
    plain_text = rb'[^"\r\n]++'
    quoted_cell = rb'(?<![^%s])"(?:[^"]++|"")*+"(?![^%s])' % (cell_ends, cell_ends)
    # A quote opens only at the start of a cell. Elsewhere it is a character, as in 5" disk.
    inner_quote = rb'(?<=[^%s])"' % cell_ends

    cells = rb"(?:%s|%s|%s)*+" % (plain_text, quoted_cell, inner_quote)
    records = rb"(?:%s(?:\r\n|\n|\r))*+" % cells
    return _Patterns(cells=re.compile(cells), records=re.compile(records))


def _end_of(pattern: re.Pattern[bytes], data: bytes, start: int = 0) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start


def _bad_quote(file: File, piece: Piece, offset: int) -> QuoteError:
    excerpt = piece.data[offset : offset + 40].decode(errors="replace")
    return QuoteError(
        f"{file.name}, line {piece.line_at(offset)}: a cell starts with a quote, but does not end "
        f'with one: {excerpt!r}. Quote the whole cell and write each quote in it as "", or check '
        "delimiter=. If a quote is only a character there, pass quoting=False."
    )
