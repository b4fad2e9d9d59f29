"""What the opening of a CSV file says of how it is written: its delimiter, and where it starts.

A delimiter is taken only if it is the one that divides the header and the rows below it alike.
Every later row is then held to that header, so a wrong choice cannot pass unnoticed.
"""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.arrow import csv_header
from hostglobal.data.formats.arrow.by_piece import check_is_text
from hostglobal.data.formats.recognise import another_format, recognise
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File
from hostglobal.io.storage.listing import COMPRESSED

_OPENING_BYTES = 1 << 16  # less than the longest cell that Python's reader takes
_HEAD_BYTES = 2048  # enough to recognise a format by
_USUAL_DELIMITERS = ",;\t|"
_NAME_OF_TSV = re.compile(rf"\.tsv{COMPRESSED}", re.IGNORECASE)
_MOST_TITLE_LINES = 8
_EXCELS_DELIMITER_LINE = re.compile(r'"?sep=([\t!#-~])"?[,;\t]*(\r\n|\n|\r)')
_EMPTY_ROWS = re.compile(r'(?:(?:[,;\t| ]|"")*+(?:\r\n|\n|\r))*+')

Rows = list[list[str]]


class Stated(NamedTuple):
    """What the user said of the files. None leaves a matter to be found out."""

    delimiter: str | None
    header: bool | list[str] | None
    quoting: bool | None


class Opening:
    """The first rows of a file."""

    def __init__(self, file: File, stated: Stated) -> None:
        self._file = file
        self._stated = stated
        with contents(file, may_be_compressed=True) as (stream, _):
            data = stream.read(_OPENING_BYTES)
        head = data[:_HEAD_BYTES]
        check_is_text(file, head)
        if recognise(head, text_too=True):
            raise another_format(file.name, head, "CSV")
        self._is_whole_file = len(data) < _OPENING_BYTES

        # The opening may end within a character. A bad byte is reported by the scan, with its line.
        text = data.decode("utf-8-sig", errors="replace")

        # Spreadsheets may put a line that names the delimiter, and empty rows, above the header.
        declaration = _EXCELS_DELIMITER_LINE.match(text)
        self._declared = declaration[1] if declaration else None
        empty_rows = _EMPTY_ROWS.match(text, declaration.end() if declaration else 0)
        assert empty_rows is not None  # it matches no rows too
        self._preamble = text[: empty_rows.end()]
        self._text = text[empty_rows.end() :]

    def facts(self) -> Summary:
        """Its `delimiter`, its `preamble` and its seeming `title`, where they are unusual."""
        delimiter = self._stated.delimiter or self._declared or self._evident_delimiter()
        facts: Summary = {}
        if not isinstance(self._stated.header, list) and self._starts_with_title(delimiter):
            facts["title"] = self._text.splitlines()[0].rstrip(_USUAL_DELIMITERS)[:80]
        if delimiter != usual_delimiter(self._file, self._stated):
            facts["delimiter"] = delimiter
        if self._preamble.strip("\r\n"):  # blank lines are passed over anyway
            facts["preamble"] = [len(self._preamble), len(self._preamble.splitlines())]
        return facts

    def starts_with_data(self, delimiter: str) -> bool:
        """Whether the row that would be taken for the header resembles those below it."""
        if isinstance(self._stated.header, list):
            return False
        return csv_header.starts_with_data(self.rows(delimiter))

    def rows(self, delimiter: str) -> Rows:
        """The whole rows that are not empty, if cells are divided by `delimiter`."""
        quote = None if self._stated.quoting is False else '"'
        lines = io.StringIO(self._text, newline="")
        rows = list(csv.reader(lines, delimiter=delimiter, quotechar=quote))
        if not self._is_whole_file and len(rows) > 1:
            rows.pop()  # it may be cut short
        return [row for row in rows if _filled_cells(row)]

    def _evident_delimiter(self) -> str:
        """The one delimiter that divides the header and the rows alike, or else the usual one."""
        usual = usual_delimiter(self._file, self._stated)
        header = self._stated.header

        def divides_first_row(rows: Rows) -> bool:
            if not rows:
                return False
            if isinstance(header, list):
                return len(rows[0]) == len(header)
            return len(rows[0]) > 1

        readings = {delimiter: self.rows(delimiter) for delimiter in _USUAL_DELIMITERS}
        possible = [delimiter for delimiter, rows in readings.items() if divides_first_row(rows)]
        is_one_column = isinstance(header, list) and len(header) == 1
        is_named_tsv = usual == "\t" and usual in possible
        if not possible or is_one_column or is_named_tsv:
            return usual

        # If none divides all the rows alike, the file is malformed, and reading it will say where.
        even = [delimiter for delimiter in possible if _are_even(readings[delimiter])]
        if not even and usual in possible:
            return usual
        best = even or possible
        if len(best) > 1:
            raise SourceError(
                f"the cells of {self._file.name} may be divided by {best[0]!r} or by {best[1]!r}, "
                f"since its first row has both. Pass delimiter={best[0]!r} or "
                f"delimiter={best[1]!r}."
            )
        return best[0]

    def _starts_with_title(self, delimiter: str) -> bool:
        """Whether some lines that are no part of the table seem to come before its header."""
        rows = self.rows(delimiter)
        if _has_title(rows, even_rows=2):
            return True

        # A title has no delimiter in it, and so may have hidden the one that the table has.
        is_a_table = bool(rows) and len(rows[0]) > 1 and _are_even(rows)
        if is_a_table or self._stated.delimiter is not None:
            return False
        readings = map(self.rows, _USUAL_DELIMITERS)
        return any(_has_title(reading, even_rows=len(reading)) for reading in readings)


def usual_delimiter(file: File, stated: Stated) -> str:
    """The one that the user gave, or else the one that the file's name implies."""
    if stated.delimiter is not None:
        return stated.delimiter
    return "\t" if _NAME_OF_TSV.search(file.name) else ","


def _filled_cells(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _are_even(rows: Rows) -> bool:
    """Whether they all have the same number of cells."""
    return len(set(map(len, rows))) == 1


def _has_title(rows: Rows, *, even_rows: int) -> bool:
    """Whether a table starts below some shorter lines. Up to so many of its rows are compared."""
    for start in range(1, min(_MOST_TITLE_LINES + 1, len(rows) - 1)):
        header = rows[start]
        if _filled_cells(header) < 2 or not _are_even(rows[start : start + even_rows]):
            continue
        # A spreadsheet pads its title with empty cells, to the width of the table.
        return all(len(row) < len(header) or not _filled_cells(row[1:]) for row in rows[:start])
    return False
