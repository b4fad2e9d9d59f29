"""CSV and TSV. pyarrow parses them, and every cell is text until all files have been seen.

`csv_dialect` finds how a file is written, and `csv_types` what its columns hold. This module cuts
a file between records, checks its quotes and its header, and leaves out its empty rows.
"""

import functools
import importlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.arrow import csv_types, released_csv
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.by_piece import Piece, PieceFormat
from hostglobal.data.formats.arrow.csv_dialect import Opening, Stated, usual_delimiter
from hostglobal.data.formats.arrow.csv_header import starts_with_number
from hostglobal.data.formats.arrow.folder_columns import columns_in_path
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find

_FIRST_CELLS = 64
_UNNAMED = "(unnamed column "  # starts our name for each column with none, after the first


def csv(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    delimiter: str | None = None,
    header: bool | Sequence[str] | None = None,
    quoting: bool | None = None,
    types: Mapping[str, str] | None = None,
) -> Dataset:
    """A source whose examples are the rows of CSV or TSV files. They may be plain, `.gz` or `.zst`.

    A column is numbers, or booleans, only if every cell of it in every file is one, or is empty,
    which is then a null. A number has no leading zero. Any other column is text, and has no nulls.
    Empty rows are passed over.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      columns: Those to read; all by default.
      delimiter: The character between cells. By default it is whichever of a comma, a semicolon, a
        tab and a bar divides a file's header and rows alike.
      header: The columns' names, for files that have no header. By default the first row has them,
        and is refused if it looks like data or a title; True says that it is the header.
      quoting: False if a quote is only a character, and True if quotes enclose cells. By default
        they do, except in a TSV file where they do not pair up.
      types: For some columns, `"str"`, `"int"`, `"float"`, `"bool"` or a dtype such as `"float32"`.

    Raises:
      ConfigError: An argument is invalid.
      SourceError: A file is missing or malformed, it can be read in two ways, or a cell is not of
        its column's type.
    """
    if delimiter in (r"\t", "tab"):
        delimiter = "\t"
    is_character = isinstance(delimiter, str) and re.fullmatch(r"[\t !#-~]", delimiter)
    if delimiter is not None and not is_character:
        raise ConfigError(f'delimiter must be one character, such as ";", but is {delimiter!r}.')
    if not isinstance(quoting, bool | None):
        raise ConfigError(f"quoting must be True or False, but is {quoting!r:.80}.")

    stated = Stated(delimiter, _checked_header(header), quoting)
    wanted = arguments.names("columns", columns)
    return BlockDataset(CsvFormat(files_of(paths), wanted, stated, csv_types.checked(types)))


def _checked_header(header: bool | Sequence[str] | None) -> bool | list[str] | None:
    if header is None or header is True:
        return header
    if isinstance(header, bool | str) or not arguments.names("header", header):
        raise ConfigError(
            f"header must be True, or for files that have none, a list of names; not {header!r}."
        )
    return list(header)


def files_of(paths: Paths) -> list[File]:
    return find(paths, rf"\.[ct]sv{COMPRESSED}")


class _QuoteError(SourceError):
    """A cell starts with a quote, and does not end with one."""


class CsvFormat(PieceFormat):
    """A file's facts are those of its `Opening`, and:

    - `names`, of its columns, and `first`, the start of the piece that has the header;
    - `censuses`, of each column's cells;
    - `bare`, if a quote in it is only a character;
    - `has_spaces`, if its header shows that a space follows each delimiter;
    - `has_empty_row`, if any was left out;
    - `starts_with_data`, if its first row resembles those below it.
    """

    name = "csv"
    version = 2

    def __init__(
        self,
        files: Sequence[File],
        columns: list[str] | None,
        stated: Stated,
        types: dict[str, str],
    ) -> None:
        super().__init__(files)
        self.wanted = columns
        self._stated = stated
        self._names = stated.header if isinstance(stated.header, list) else None
        self._types = types
        # `header=True` and `quoting=True` only waive or add refusals, and so change no row.
        self.options = [columns, stated.delimiter, self._names, types]
        if stated.quoting is False:
            self.options.append("bare")

    def released_summaries(self) -> list[Summary] | None:
        return released_csv.usable_summaries(
            self.files, self.options, self._stated, self.arrow, has_all_columns=not self.wanted
        )

    def key_of(self, summary: Summary) -> Any:
        return "without empty rows" if summary.get("has_empty_row") else None

    def _delimiter_of(self, file: File, facts: Summary) -> str:
        return str(facts.get("delimiter") or usual_delimiter(file, self._stated))

    # Scanning a file.

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        opening = Opening(file, self._stated)
        facts = opening.facts()
        self._refuse_title(file, facts)  # before its rows are found to be uneven
        if opening.starts_with_data(self._delimiter_of(file, facts)):
            facts["starts_with_data"] = True
        if self._stated.quoting is not False:
            try:
                return self.scan_with(number, dict(facts))
            except _QuoteError:
                # Much TSV is written with no quoting, and then its quotes need not pair up.
                if self._delimiter_of(file, facts) != "\t":
                    raise
        return self.scan_with(number, facts | {"bare": True})

    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        if facts.get("bare") or b'"' not in piece.data:
            return max(piece.data.rfind(b"\n"), piece.data.rfind(b"\r", 0, -1)) + 1
        whole, cells = _patterns(self._delimiter_of(file, facts))
        size = _end_of(whole, piece.data)
        # All that may be left is cells, of which the last may still be open.
        rest = piece.data[_end_of(cells, piece.data, size) :]
        if rest and not _OPEN_CELL.fullmatch(rest):
            raise _bad_quote(file, piece, len(piece.data) - len(rest))
        return size

    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        delimiter = self._delimiter_of(file, facts)
        must_check_quotes = "groups" not in facts and not facts.get("bare") and b'"' in piece.data
        if must_check_quotes:
            _check_quotes_close(file, piece, delimiter)
        if "names" not in facts:
            if not piece.data.strip():
                return self.arrow.record_batch({})
            facts["names"] = self._names_in(file, facts, piece)
            facts["first"] = piece.start

        # Only the wanted columns are converted, unless a question needs whole rows.
        names = facts["names"]
        wanted = [name for name in self.wanted or () if name in names] or names
        may_have_joined_rows = must_check_quotes and delimiter == "\t"
        batch = self._cells(file, facts, piece, names if may_have_joined_rows else wanted)
        if not len(batch):
            return batch
        if may_have_joined_rows and "joined_rows" not in facts:
            _note_joined_rows(facts, batch)

        if len(names) > 1 and _empty_rows(batch).any():
            if batch.num_columns < len(names):
                batch = self._cells(file, facts, piece, names)
            is_empty = _empty_rows(batch)
            if is_empty.any():
                facts["has_empty_row"] = True
                batch = batch.filter(~is_empty)
        return batch.select(wanted)

    def _parse_options(self, file: File, facts: Summary, **more: Any) -> Any:
        return importlib.import_module("pyarrow.csv").ParseOptions(
            delimiter=self._delimiter_of(file, facts),
            quote_char=False if facts.get("bare") else '"',
            newlines_in_values=True,
            **more,
        )

    def _cells(self, file: File, facts: Summary, piece: Piece, columns: Sequence[str]) -> Any:
        """Some columns of a piece's rows as text, without the header."""
        library = importlib.import_module("pyarrow.csv")
        delimiter = self._delimiter_of(file, facts)
        uneven_rows = []

        def on_uneven(row: Any) -> str:
            uneven_rows.append(row)
            return "error" if row.text.replace(delimiter, "").strip() else "skip"

        names = facts["names"]
        data = piece.data if piece.data.endswith(b"\n") else piece.data + b"\n"
        try:
            table = library.read_csv(
                self.arrow.py_buffer(data),
                library.ReadOptions(use_threads=False, block_size=len(data), column_names=names),
                self._parse_options(file, facts, invalid_row_handler=on_uneven),
                library.ConvertOptions(
                    column_types=dict.fromkeys(names, self.arrow.large_string()),
                    include_columns=columns,
                    check_utf8=False,
                ),
            )
        except self.arrow.ArrowInvalid as error:
            if uneven_rows:
                raise _uneven(file, piece, uneven_rows[-1], delimiter) from None
            raise SourceError(f"{file.name}: {error}.") from None

        if self._names is None and piece.start == facts["first"]:
            table = table[1:]
        batches = table.combine_chunks().to_batches()
        if not batches:
            return self.arrow.record_batch({})
        return _without_spaces(file, batches[0]) if facts.get("has_spaces") else batches[0]

    def _names_in(self, file: File, facts: Summary, piece: Piece) -> list[str]:
        """The names of a file's columns, which must have all that the user named."""
        names = self._names
        if names is None:
            delimiter = self._delimiter_of(file, facts)
            data = piece.data.lstrip(b"\r\n")
            first_row = re.compile(rb"[^\r\n]*") if facts.get("bare") else _patterns(delimiter)[1]
            line = data[: _end_of(first_row, data)] + b"\n"
            library = importlib.import_module("pyarrow.csv")
            whole_line = library.ReadOptions(use_threads=False, block_size=len(line))
            options = self._parse_options(file, facts)
            header = library.read_csv(self.arrow.py_buffer(line), whole_line, options).column_names
            if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
                facts["has_spaces"] = True
                header = [name.lstrip(" ") for name in header]
            names = _distinct_names(file, header)

        for name in [*(self.wanted or ()), *self._types]:
            if name not in names and name not in columns_in_path(file):
                raise SourceError(f"{file.name} has no column {name!r}. {suggest(name, names)}")
        return list(names)

    def note(self, file: File, facts: Summary, batch: Any, first: int) -> None:
        censuses = facts.setdefault("censuses", {})
        for name, cells in zip(batch.schema.names, batch.columns):
            census = censuses.setdefault(name, csv_types.new_census())
            if name not in self._types:
                # The first few cells mostly prove a column to be text, which spares the rest.
                for part in (cells[:_FIRST_CELLS], cells[_FIRST_CELLS:]):
                    if len(part) and csv_types.TEXT not in census["kinds"]:
                        csv_types.count_cells(census, part)
                continue
            csv_types.check(cells, self._types[name], name, file.name, first)
            if self._types[name].startswith("float"):  # to learn what its commas mean
                csv_types.count_cells(census, cells)

    # Settling what all the files have.

    def settle(self, summaries: Sequence[Summary]) -> None:
        super().settle(summaries)
        filled = [(file, facts) for file, facts in zip(self.files, summaries) if facts["groups"]]
        for file, facts in filled:
            self._refuse_doubts(file, facts)

        first_file, first_facts = filled[0]
        self.columns = self._columns_of(first_file, first_facts)
        for file, facts in filled:
            unshared = set(self._columns_of(file, facts)) ^ set(self.columns)
            if unshared:
                raise SourceError(
                    f"{first_file.name} and {file.name} differ in the columns {sorted(unshared)}. "
                    "Pass columns= with those that all files have."
                )

        seen = {name: self._seen_of(name, filled) for name in self.columns}
        self.settled_types = self._types_of(seen)

        once_text = {
            name: "str"
            for name, kind in self.settled_types.items()
            if name not in self._types and csv_types.was_once_text(kind, seen[name])
        }
        if once_text:
            self.earlier_defaults += (f"types={self._types | once_text}",)
        if self.wanted is None and self.columns != first_facts["names"]:
            self.earlier_defaults += (f"columns={first_facts['names']}",)

    def _refuse_doubts(self, file: File, facts: Summary) -> None:
        """Refuses what a scan found to be ambiguous, unless an argument has settled it."""
        self._refuse_title(file, facts)
        if self._stated.header is None and self._seems_to_lack_header(facts):
            raise SourceError(
                f"{file.name} seems to have no header, since its first row is "
                f"{facts['names']!r:.80}. Pass header= with a list of the columns' names; or if "
                "those are the names, header=True."
            )
        if self._stated.quoting and facts.get("bare"):
            raise SourceError(
                f"the quotes in {file.name} do not pair up. Mend them, or leave out quoting=True."
            )
        if self._stated.quoting is None and "joined_rows" in facts:
            raise SourceError(
                f"{file.name} has a quoted cell that looks like several rows: "
                f"{facts['joined_rows']!r}. Pass quoting=False if a quote in it is only a "
                "character, or quoting=True if that is one cell."
            )

    def _seems_to_lack_header(self, facts: Summary) -> bool:
        if starts_with_number(facts["names"]):
            return True
        # A user who asks for a column by a name in the first row has said what that row is.
        is_named = not set(facts["names"]).isdisjoint([*(self.wanted or ()), *self._types])
        return "starts_with_data" in facts and not is_named

    def _refuse_title(self, file: File, facts: Summary) -> None:
        if self._stated.header is None and "title" in facts:
            raise SourceError(
                f"{file.name} starts with {facts['title']!r}, which seems to be a title, since the "
                "rows below have more cells. Delete the lines above the header; or if that is the "
                "header, pass header=True."
            )

    def _columns_of(self, file: File, facts: Summary) -> list[str]:
        names = facts["names"]
        if self.wanted:
            return [name for name in self.wanted if name in names]

        # A delimiter at the end of each line makes a column that has no name and no values.
        unnamed = [name for name in names if not name or name.startswith(_UNNAMED)]
        empty = {name for name in unnamed if csv_types.is_empty(facts["censuses"][name])}
        empty -= self._types.keys()
        if set(unnamed) - empty - {""}:
            raise SourceError(
                f"{file.name} has several columns with no name. Name them in the file, or pass "
                "columns= with the others."
            )
        return [name for name in names if name not in empty] or names

    def _seen_of(self, name: str, filled: Sequence[tuple[File, Summary]]) -> list[csv_types.Seen]:
        seen = []
        for file, facts in filled:
            has_semicolons = self._delimiter_of(file, facts) == ";"
            seen.append(csv_types.Seen(file.name, facts["censuses"][name], has_semicolons))
        return seen

    def _types_of(self, seen: Mapping[str, Sequence[csv_types.Seen]]) -> dict[str, str]:
        types = {name: csv_types.type_for(name, seen[name], self._types.get(name)) for name in seen}
        if any(kind.endswith(csv_types.DECIMAL_COMMAS) for kind in types.values()):
            for name, kind in types.items():
                if kind == "float64" and name not in self._types:
                    csv_types.refuse_doubtful_points(name, seen[name])
        return types

    def settled(self, batch: Any) -> Any:
        typed = {
            name: csv_types.cast(batch[name], kind) for name, kind in self.settled_types.items()
        }
        return self.arrow.record_batch(typed) if typed else batch.select([])


# Rows and headers.


def _empty_rows(batch: Any) -> np.ndarray:
    """Whether each row's cells are all empty."""
    compute = importlib.import_module("pyarrow.compute")
    is_empty = np.ones(len(batch), bool)
    for cells in batch.columns:
        is_empty &= np.asarray(compute.equal(cells, ""))
        if not is_empty.any():
            break
    return is_empty


def _without_spaces(file: File, batch: Any) -> Any:
    """The cells of a file that has a space after each delimiter, without those spaces."""
    compute = importlib.import_module("pyarrow.compute")
    for place, name in enumerate(batch.schema.names):
        cells = batch.column(place)
        if compute.any(compute.match_substring_regex(cells, '^ +"')).as_py():
            raise SourceError(
                f"the column {name!r} of {file.name} has a space before a quote, which then does "
                "not enclose its cell. Save the file with no spaces after its delimiters."
            )
        batch = batch.set_column(place, name, compute.ascii_ltrim(cells, " "))
    return batch


def _note_joined_rows(facts: Summary, batch: Any) -> None:
    """Notes a cell of TSV that has line breaks, and just the tabs that rows would have.

    Two stray quotes in a file with no quoting make such a cell of all that lies between them.
    """
    compute = importlib.import_module("pyarrow.compute")
    for cells in batch.columns:
        breaks = np.asarray(compute.count_substring_regex(cells, r"\r\n|\n|\r"))
        tabs = np.asarray(compute.count_substring(cells, "\t"))
        suspects = np.flatnonzero((breaks > 0) & (tabs == breaks * (batch.num_columns - 1)))
        if len(suspects):
            facts["joined_rows"] = cells[suspects[0]].as_py()[:60]
            return


def _distinct_names(file: File, header: list[str]) -> list[str]:
    """The names in a header, with one of ours for each column with none, after the first."""
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        if name and name in names:
            raise SourceError(
                f"{file.name} has two columns named {name!r}. Rename one; or if its first row is "
                "no header, pass header= with the names."
            )
        names[f"{_UNNAMED}{number})" if name in names else name] = None
    return list(names)


# Quotes.

_OPEN_CELL = re.compile(rb'"(?:[^"]++|"")*+')


@functools.cache
def _patterns(delimiter: str) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """For whole records, and for the cells of one. A quote opens only at the start of a cell."""
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    quoted = rb'(?<![^%s])"(?:[^"]++|"")*+"(?![^%s])' % (ends, ends)
    cells = rb'(?:[^"\r\n]++|%s|(?<=[^%s])")*+' % (quoted, ends)
    return re.compile(rb"(?:%s(?:\r\n|\n|\r))*+" % cells), re.compile(cells)


def _end_of(pattern: re.Pattern[bytes], data: bytes, start: int = 0) -> int:
    found = pattern.match(data, start)
    return found.end() if found else start


def _check_quotes_close(file: File, piece: Piece, delimiter: str) -> None:
    whole, cells = _patterns(delimiter)
    end = _end_of(cells, piece.data, _end_of(whole, piece.data))
    if end < len(piece.data):
        raise _bad_quote(file, piece, end)


def _bad_quote(file: File, piece: Piece, offset: int) -> SourceError:
    found = piece.data[offset : offset + 40].decode(errors="replace")
    return _QuoteError(
        f"{file.name}, line {piece.line_at(offset)}: a cell starts with a quote, but does not end "
        f'with one: {found!r}. Quote the whole cell and write each quote in it as "", or check '
        "delimiter=. If a quote is only a character there, pass quoting=False."
    )


def _uneven(file: File, piece: Piece, row: Any, delimiter: str) -> SourceError:
    found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), piece.data)
    return SourceError(
        f"{file.name}, line {piece.line_at(found.start() if found else 0)}: {row.text!r:.80} has "
        f"{row.actual_columns} cells, but there are {row.expected_columns} columns. Quote any cell "
        f"that has {delimiter!r} or a line break in it, or check delimiter=, header= and quoting=."
    )
