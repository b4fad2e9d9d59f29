"""CSV and TSV. pyarrow parses them, and every cell is text until all files have been seen.

A file is scanned once, and the cache keeps what was found. `csv_dialect` finds how it is written,
`csv_quotes` where its records end, and `csv_types` what its columns hold. This module reads its
header and its cells, leaves out its empty rows, and refuses whatever could be meant in two ways.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.data import within_waves
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.arrow import csv_quotes, csv_types, released_csv
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.by_piece import Piece, PieceFormat
from hostglobal.data.formats.arrow.csv_dialect import Opening, Stated, usual_delimiter
from hostglobal.data.formats.arrow.csv_header import starts_with_number
from hostglobal.data.formats.arrow.folder_columns import columns_in_path
from hostglobal.data.formats.arrow.library import pa, pa_csv, pc
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find

_FIRST_CELLS = 64  # of a column in a piece, which are counted before the others
_LINE_BREAK = re.compile(rb"[\r\n]")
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
    # Any one character of ASCII that can be seen, but a quote; or a tab, or a space.
    is_character = isinstance(delimiter, str) and re.fullmatch(r"[\t !#-~]", delimiter)
    if delimiter is not None and not is_character:
        raise ConfigError(f'delimiter must be one character, such as ";", but is {delimiter!r}.')
    if not isinstance(quoting, bool | None):
        raise ConfigError(f"quoting must be True or False, but is {quoting!r:.80}.")

    stated = Stated(delimiter, _checked_header(header), quoting)
    wanted = arguments.names("columns", columns)
    files = files_of(paths)
    return BlockDataset(CsvFormat(files, wanted, stated, csv_types.checked(types)))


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


class CsvFormat(PieceFormat):
    """A file's facts are those of its `Opening`, and:

    - `names`, of its columns, and `first`, the start of the piece that has the header;
    - `censuses`, of each column's cells;
    - `bare`, if a quote in it is only a character;
    - `has_spaces`, if its header shows that a space follows each delimiter;
    - `has_empty_row`, if any was left out;
    - `joined_rows`, the start of a quoted cell that looks like several rows;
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
        self._stated_names = stated.header if isinstance(stated.header, list) else None
        self._stated_types = types
        # `header=True` and `quoting=True` only waive or add refusals, and so change no row.
        self.options = [columns, stated.delimiter, self._stated_names, types]
        if stated.quoting is False:
            self.options.append("bare")

    def released_summaries(self) -> list[Summary] | None:
        return released_csv.usable_summaries(
            self.files, self.options, self._stated, has_all_columns=not self.wanted
        )

    def key_of(self, summary: Summary) -> Any:
        # Release 0.1 counted empty rows, so what it made of such a file has other row numbers.
        return "without empty rows" if summary.get("has_empty_row") else None

    def _delimiter_of(self, file: File, facts: Summary) -> str:
        return str(facts.get("delimiter") or usual_delimiter(file, self._stated))

    def _named_columns(self) -> list[str]:
        """The columns that the user named, in `columns` or in `types`."""
        return [*(self.wanted or ()), *self._stated_types]

    # Scanning and parsing a file.

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        opening = Opening(file, self._stated)
        facts = opening.facts()
        self._refuse_title(file, facts)  # before its rows are found to be uneven
        delimiter = self._delimiter_of(file, facts)
        if opening.starts_with_data(delimiter):
            facts["starts_with_data"] = True

        if self._stated.quoting is not False:
            try:
                return self.scan_with(number, dict(facts))
            except csv_quotes.QuoteError:
                # Much TSV is written with no quoting, and then its quotes need not pair up.
                if delimiter != "\t":
                    raise
        return self.scan_with(number, facts | {"bare": True})

    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        if _has_quoting(facts, piece):
            return csv_quotes.size_of_whole_records(file, piece, self._delimiter_of(file, facts))
        # A carriage return at the very end may be half of a CRLF.
        last_break = max(piece.data.rfind(b"\n"), piece.data.rfind(b"\r", 0, -1))
        return last_break + 1

    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        delimiter = self._delimiter_of(file, facts)
        is_being_scanned = "groups" not in facts
        must_check_quotes = is_being_scanned and _has_quoting(facts, piece)
        if must_check_quotes:
            csv_quotes.check_quotes_close(file, piece, delimiter)
        if "names" not in facts:
            if not piece.data.strip():
                return pa.record_batch({})
            facts["names"] = self._stated_names or self._read_header(file, facts, piece)
            facts["first"] = piece.start
            self._check_has_named_columns(file, facts["names"])

        # Only the wanted columns are converted, unless a question needs whole rows.
        names = facts["names"]
        wanted = [name for name in self.wanted or () if name in names] or names
        may_have_joined_rows = must_check_quotes and delimiter == "\t"
        batch = self._cells(file, facts, piece, names if may_have_joined_rows else wanted)
        if not len(batch):
            return batch
        if may_have_joined_rows and "joined_rows" not in facts:
            cell = csv_quotes.cell_of_joined_rows(batch)
            if cell is not None:
                facts["joined_rows"] = cell[:60]

        # In a file of one column, an empty cell is a value.
        if len(names) > 1 and _empty_rows(batch).any():
            if batch.num_columns < len(names):
                batch = self._cells(file, facts, piece, names)
            is_empty = _empty_rows(batch)
            if is_empty.any():
                facts["has_empty_row"] = True
                batch = batch.filter(~is_empty)
        return batch.select(wanted)

    def _parse_options(self, file: File, facts: Summary, **more: Any) -> Any:
        return pa_csv.ParseOptions(
            delimiter=self._delimiter_of(file, facts),
            quote_char=False if facts.get("bare") else '"',
            newlines_in_values=True,
            **more,
        )

    def _read_header(self, file: File, facts: Summary, piece: Piece) -> list[str]:
        """The names in a piece's first row. It notes in `facts` if the file `has_spaces`."""
        data = piece.data.lstrip(b"\r\n")
        if facts.get("bare"):
            row = _LINE_BREAK.split(data, maxsplit=1)[0]
        else:
            row = csv_quotes.first_record(data, self._delimiter_of(file, facts))

        line = row + b"\n"
        table = pa_csv.read_csv(
            pa.py_buffer(line),
            pa_csv.ReadOptions(use_threads=False, block_size=len(line)),
            self._parse_options(file, facts),
        )
        header = table.column_names
        if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
            facts["has_spaces"] = True
            header = [name.lstrip(" ") for name in header]
        return _distinct_names(file, header)

    def _check_has_named_columns(self, file: File, names: Sequence[str]) -> None:
        for name in self._named_columns():
            if name not in names and name not in columns_in_path(file):
                raise SourceError(f"{file.name} has no column {name!r}. {suggest(name, names)}")

    def _cells(self, file: File, facts: Summary, piece: Piece, columns: Sequence[str]) -> Any:
        """Some columns of a piece's rows as text, without the header."""
        delimiter = self._delimiter_of(file, facts)
        uneven_rows = []

        def on_uneven(row: Any) -> str:
            uneven_rows.append(row)
            has_text = row.text.replace(delimiter, "").strip()
            return "error" if has_text else "skip"

        names = facts["names"]
        data = piece.data if piece.data.endswith(b"\n") else piece.data + b"\n"
        try:
            table = pa_csv.read_csv(
                pa.py_buffer(data),
                pa_csv.ReadOptions(use_threads=False, block_size=len(data), column_names=names),
                self._parse_options(file, facts, invalid_row_handler=on_uneven),
                pa_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    include_columns=columns,
                    check_utf8=False,  # the scan does, and names the line
                ),
            )
        except pa.ArrowInvalid as error:
            if uneven_rows:
                raise _uneven_row(file, piece, uneven_rows[-1], delimiter) from None
            raise SourceError(f"{file.name}: {error}.") from None

        has_header = self._stated_names is None and piece.start == facts["first"]
        if has_header:
            table = table[1:]
        batches = table.combine_chunks().to_batches()
        if not batches:
            return pa.record_batch({})
        return _without_spaces(file, batches[0]) if facts.get("has_spaces") else batches[0]

    def note(self, file: File, facts: Summary, batch: Any, first: int) -> None:
        censuses = facts.setdefault("censuses", {})
        for name, cells in zip(batch.schema.names, batch.columns):
            census = censuses.setdefault(name, csv_types.new_census())
            stated_type = self._stated_types.get(name)
            if stated_type is None:
                # The first few cells mostly prove a column to be text, which spares the rest.
                for part in (cells[:_FIRST_CELLS], cells[_FIRST_CELLS:]):
                    if len(part) and csv_types.TEXT not in census["kinds"]:
                        csv_types.count_cells(census, part)
            else:
                csv_types.check(cells, stated_type, column=name, file=file.name, first=first)
                if stated_type.startswith("float"):  # to learn what its commas mean
                    csv_types.count_cells(census, cells)

    # Settling what all the files have.

    def settle(self, summaries: Sequence[Summary]) -> None:
        super().settle(summaries)
        filled = [(file, facts) for file, facts in zip(self.files, summaries) if facts["groups"]]
        for file, facts in filled:
            self._refuse_doubts(file, facts)

        seen_by_file = [self._seen_in(file, facts) for file, facts in filled]
        types = csv_types.settle(seen_by_file, self._stated_types)
        within_waves.check_types_are_stated(
            {
                name: settled.removesuffix(csv_types.DECIMAL_COMMAS)
                for name, settled in types.items()
            },
            self._stated_types,
        )
        self.columns = list(types)
        self.settled_types = types

        # Every cell is text until it is cast, so each of these types decides a file's values.
        # Their order is the first file's, though, and a key has the order of its own file.
        self.type_changes = []
        for facts in summaries:
            own_names = self.wanted or facts.get("names", ())
            self.type_changes.append({name: types[name] for name in own_names if name in types})

        _, first_facts = filled[0]
        self.earlier_defaults = self._released_arguments(seen_by_file, first_facts["names"])

    def _released_arguments(
        self, seen_by_file: Sequence[csv_types.SeenInFile], header: list[str]
    ) -> tuple[str, ...]:
        """The arguments that give the examples of release 0.1, where those differ from today's."""
        once_text = {}
        for name, settled_type in self.settled_types.items():
            seen = [columns[name] for _, columns in seen_by_file]
            if name not in self._stated_types and csv_types.was_once_text(settled_type, seen):
                once_text[name] = "str"

        spellings = []
        if once_text:
            spellings.append(f"types={self._stated_types | once_text}")
        if self.wanted is None and self.columns != header:
            spellings.append(f"columns={header}")
        return tuple(spellings)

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
        is_named = not set(facts["names"]).isdisjoint(self._named_columns())
        return "starts_with_data" in facts and not is_named

    def _refuse_title(self, file: File, facts: Summary) -> None:
        if self._stated.header is None and "title" in facts:
            raise SourceError(
                f"{file.name} starts with {facts['title']!r}, which seems to be a title, since the "
                "rows below have more cells. Delete the lines above the header; or if that is the "
                "header, pass header=True."
            )

    def _columns_of(self, file: File, facts: Summary) -> list[str]:
        """The columns of one file that examples have."""
        names = facts["names"]
        if self.wanted:
            return [name for name in self.wanted if name in names]

        # A delimiter at the end of each line makes a column that has no name and no values.
        unnamed = [name for name in names if not name or name.startswith(_UNNAMED)]
        empty = {name for name in unnamed if csv_types.is_empty(facts["censuses"][name])}
        empty -= self._stated_types.keys()
        # The first with no name, such as pandas' index, may have values. Its name is "".
        if set(unnamed) - empty - {""}:
            raise SourceError(
                f"{file.name} has several columns with no name. Name them in the file, or pass "
                "columns= with the others."
            )
        return [name for name in names if name not in empty] or names

    def _seen_in(self, file: File, facts: Summary) -> csv_types.SeenInFile:
        has_semicolons = self._delimiter_of(file, facts) == ";"
        columns = {}
        for name in self._columns_of(file, facts):
            columns[name] = csv_types.Seen(file.name, facts["censuses"][name], has_semicolons)
        return file.name, columns

    def settled(self, batch: Any) -> Any:
        if not self.settled_types:  # only columns of folders are wanted, but the rows must stay
            return batch.select([])
        columns = {}
        for name, settled_type in self.settled_types.items():
            columns[name] = csv_types.cast(batch[name], settled_type)
        return pa.record_batch(columns)


# Rows and headers.


def _has_quoting(facts: Summary, piece: Piece) -> bool:
    """Whether a piece has a quote that may enclose a cell."""
    return not facts.get("bare") and b'"' in piece.data


def _empty_rows(batch: Any) -> np.ndarray:
    """Whether each row's cells are all empty."""
    is_empty = np.ones(len(batch), bool)
    for cells in batch.columns:
        is_empty &= np.asarray(pc.equal(cells, ""))
        if not is_empty.any():
            break
    return is_empty


def _without_spaces(file: File, batch: Any) -> Any:
    """The cells of a file that has a space after each delimiter, without those spaces."""
    for place, name in enumerate(batch.schema.names):
        cells = batch.column(place)
        if pc.any(pc.match_substring_regex(cells, '^ +"')).as_py():
            raise SourceError(
                f"the column {name!r} of {file.name} has a space before a quote, which then does "
                "not enclose its cell. Save the file with no spaces after its delimiters."
            )
        batch = batch.set_column(place, name, pc.ascii_ltrim(cells, " "))
    return batch


def _distinct_names(file: File, header: list[str]) -> list[str]:
    """The names in a header, with one of ours for each column with none, after the first."""
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        if name and name in names:
            raise SourceError(
                f"{file.name} has two columns named {name!r}. Rename one; or if its first row is "
                "no header, pass header= with the names."
            )
        if name in names:
            name = f"{_UNNAMED}{number})"
        names[name] = None
    return list(names)


def _uneven_row(file: File, piece: Piece, row: Any, delimiter: str) -> SourceError:
    """The error for a row with too many cells, or too few."""
    # pyarrow counts rows and not lines, so the line is found by the row's text.
    whole_line = rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode())
    match = re.search(whole_line, piece.data)
    line = piece.line_at(match.start() if match else 0)
    return SourceError(
        f"{file.name}, line {line}: {row.text!r:.80} has {row.actual_columns} cells, but there "
        f"are {row.expected_columns} columns. Quote any cell that has {delimiter!r} or a line "
        "break in it, or check delimiter=, header= and quoting=."
    )
