"""CSV and TSV. pyarrow parses them, and every cell is text until all files have been seen."""

import functools
import importlib
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hostglobal import arguments
from hostglobal.cache.entries import Summary
from hostglobal.errors import ConfigError, SourceError, printable, suggest
from hostglobal.examples.reader import Reader
from hostglobal.formats import csv_types
from hostglobal.formats.by_block import BlockReader
from hostglobal.formats.by_piece import Piece, PieceFormat
from hostglobal.formats.folder_columns import columns_in_path
from hostglobal.formats.listing import COMPRESSED, find
from hostglobal.formats.recognise import another_format, recognise
from hostglobal.storage.files import File, Paths

logger = logging.getLogger("hostglobal")

_BLANK_LINE = re.compile(rb"\n\r?\n[^\r\n]")
_MOST_WARNINGS = 5
# By the fact that gives each.
_DOUBTS = {
    "has_empty_row": "has rows whose cells are all empty, and each is an example. Delete them, or "
    "filter them out.",
    "has_blank_line": "has one column, and blank lines, which are skipped. If they stand for "
    'nulls, write each as "", or write a second column.',
    "has_rows_in_a_cell": "has a quoted cell that looks like several rows. If it was written with "
    "no quoting, two stray quotes have joined those rows: write it again with quoting.",
}
_USUAL_DELIMITERS = ",;\t|"


def csv(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    delimiter: str | None = None,
    header: bool | Sequence[str] = True,
    types: Mapping[str, str] | None = None,
) -> Reader:
    """A source whose examples are the rows of CSV or TSV files. They may be plain, `.gz` or `.zst`.

    A column is numbers only if every cell of it in every file is a number with no leading zero, or
    is empty, which is then a null. Any other column is text, and has no nulls.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      columns: Those to read; all by default.
      delimiter: The character between cells: by default a comma, or for `.tsv` a tab.
      header: True if each file's first row names the columns. Otherwise, their names.
      types: For some columns, `"str"`, `"int"`, `"float"`, `"bool"` or a dtype such as `"float32"`.

    Raises:
      ConfigError: An argument is invalid.
      SourceError: A file is missing or malformed, or a cell is not of its column's type.
    """
    delimiter = "\t" if delimiter in (r"\t", "tab") else delimiter
    if delimiter is not None and not (
        isinstance(delimiter, str) and re.fullmatch(r"[\t !#-~]", delimiter)
    ):
        raise ConfigError(f'delimiter must be one character, such as ";", but is {delimiter!r}.')
    if header is not True and (
        isinstance(header, bool | str) or not arguments.names("header", header)
    ):
        raise ConfigError(
            f"header must be True, or for files that have none, a list of names; not {header!r}."
        )
    files, names = files_of(paths), None if header is True else list(header)
    wanted = arguments.names("columns", columns)
    return BlockReader(CsvFormat(files, wanted, delimiter, names, csv_types.checked(types)))


def files_of(paths: Paths) -> list[File]:
    return find(paths, rf"\.[ct]sv{COMPRESSED}")


class _QuoteError(SourceError):
    """A cell starts with a quote, and does not end with one."""


class CsvFormat(PieceFormat):
    """Its facts are a file's `names`, each column's `kinds` of cell, and whether it is `bare`."""

    name = "csv"

    def __init__(
        self,
        files: Sequence[File],
        columns: list[str] | None,
        delimiter: str | None,
        names: list[str] | None,
        types: dict[str, str],
    ) -> None:
        super().__init__(files)
        self.wanted, self._delimiter, self._names, self._types = columns, delimiter, names, types
        self.options = [columns, delimiter, names, types]

    def _delimiter_of(self, file: File) -> str:
        return self._delimiter or ("\t" if re.search(rf"(?i)\.tsv{COMPRESSED}", file.name) else ",")

    def scan(self, number: int) -> Summary:
        """Much TSV is *bare*: it has no quoting, so a quote in it is only a character."""
        try:
            return self.scan_with(number, {})
        except _QuoteError:
            if self._delimiter_of(self.files[number]) != "\t":
                raise
        return self.scan_with(number, {"bare": True})

    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        if facts.get("bare") or b'"' not in piece.data:
            return max(piece.data.rfind(b"\n"), piece.data.rfind(b"\r", 0, -1)) + 1
        whole, cells = _patterns(self._delimiter_of(file))
        size = _end_of(whole, piece.data)
        # All that may be left is cells, of which the last may still be open.
        rest = piece.data[_end_of(cells, piece.data, size) :]
        if rest and not _OPEN_CELL.fullmatch(rest):
            raise _bad_quote(file, piece, len(piece.data) - len(rest))
        return size

    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        delimiter, is_scanning = self._delimiter_of(file), "groups" not in facts
        if is_scanning and not facts.get("bare") and b'"' in piece.data:
            whole, cells = _patterns(delimiter)
            if (end := _end_of(cells, piece.data, _end_of(whole, piece.data))) < len(piece.data):
                raise _bad_quote(file, piece, end)
        library, odd = importlib.import_module("pyarrow.csv"), list[Any]()

        def on_uneven(row: Any) -> str:
            odd.append(row)
            return "error" if row.text.strip() else "skip"

        quote = False if facts.get("bare") else '"'
        options = library.ParseOptions(
            delimiter=delimiter,
            quote_char=quote,
            newlines_in_values=True,
            invalid_row_handler=on_uneven,
        )
        data = piece.data if piece.data.endswith(b"\n") else piece.data + b"\n"
        if "names" not in facts:
            if not data.strip():
                return self.arrow.record_batch({})
            facts |= {"names": self._names_in(file, data, options), "first": piece.start}
        names = facts["names"]
        if is_scanning and len(names) == 1 and _BLANK_LINE.search(data):
            facts["has_blank_line"] = True
        try:
            table = library.read_csv(
                self.arrow.py_buffer(data),
                library.ReadOptions(use_threads=False, block_size=len(data), column_names=names),
                options,
                library.ConvertOptions(
                    column_types=dict.fromkeys(names, self.arrow.large_string()),
                    include_columns=[x for x in self.wanted or () if x in names] or names,
                    check_utf8=False,
                ),
            )
        except self.arrow.ArrowInvalid as error:
            raise (
                _uneven(file, piece, odd[-1], delimiter)
                if odd
                else SourceError(f"{file.name}: {error}.")
            ) from None
        has_header = self._names is None and piece.start == facts["first"]
        batches = table[has_header:].combine_chunks().to_batches()
        return batches[0] if batches else self.arrow.record_batch({})

    def _names_in(self, file: File, data: bytes, options: Any) -> list[str]:
        if recognise(data[:2048], text_too=True):
            raise another_format(file.name, data[:2048], "CSV")
        if found := re.match(rb'"?sep=(.)"?\r?\n', data):
            raise SourceError(
                f"{file.name} starts with Excel's line sep=. Delete that line, and pass "
                f"delimiter={found[1].decode('latin-1')!r}."
            )
        names = self._names
        if names is None:
            data, is_quoted = data.lstrip(b"\r\n"), bool(options.quote_char)
            first = _patterns(options.delimiter)[1] if is_quoted else re.compile(rb"[^\r\n]*")
            line = data[: _end_of(first, data)] + b"\n"
            library = importlib.import_module("pyarrow.csv")
            whole = library.ReadOptions(use_threads=False, block_size=len(line))
            names = library.read_csv(self.arrow.py_buffer(line), whole, options).column_names
            _check_header(file, names, options.delimiter, self._delimiter is not None)
        for name in [*(self.wanted or ()), *self._types]:
            if name not in names and name not in columns_in_path(file):
                raise SourceError(f"{file.name} has no column {name!r}. {suggest(name, names)}")
        return list(names)

    def note(self, file: File, facts: Summary, batch: Any, first: int) -> None:
        kinds = facts.setdefault("kinds", {})
        if self.wanted is None and csv_types.has_empty_row(batch):
            facts["has_empty_row"] = True
        if self._delimiter_of(file) == "\t" and csv_types.has_rows_in_a_cell(
            batch, len(facts["names"])
        ):
            facts["has_rows_in_a_cell"] = True
        for name, cells in zip(batch.schema.names, batch.columns):
            if name in self._types:
                csv_types.check(cells, self._types[name], name, file.name, first)
            elif csv_types.TEXT not in kinds.setdefault(name, []):
                kinds[name] = sorted({*kinds[name], *csv_types.kinds_in(cells)})

    def settle(self, summaries: Sequence[Summary]) -> None:
        super().settle(summaries)
        filled = [(file, each) for file, each in zip(self.files, summaries) if each["groups"]]
        first, names = filled[0][0], filled[0][1]["names"]
        self.columns = [x for x in self.wanted if x in names] if self.wanted else names
        for file, facts in filled:
            own = {x for x in facts["names"] if self.wanted is None or x in self.wanted}
            if odd := own ^ set(self.columns):
                raise SourceError(
                    f"{first.name} and {file.name} differ in the columns {sorted(odd)}. Pass "
                    "columns= with those that all files have."
                )
        self.settled_types = {
            name: self._types.get(name)
            or csv_types.type_for({x for _, facts in filled for x in facts["kinds"][name]})
            for name in self.columns
        }
        for doubt in itertools.islice(self._doubts(filled), _MOST_WARNINGS):
            logger.warning("%s", printable(doubt))

    def _doubts(self, filled: Sequence[tuple[File, Summary]]) -> Iterator[str]:
        """What spreadsheets leave in a file, and what may yet be meant."""
        if "" in self.columns and self.wanted is None:
            yield (
                f"{filled[0][0].name} has a column with no name, as an index or a delimiter at the "
                "end of each line makes. Name the others with columns=."
            )
        for file, facts in filled:
            for name in (x for x in self.columns if csv_types.STRAY in facts["kinds"].get(x, ())):
                yield (
                    f"The column {name!r} is read as text, since {file.name} has some text among "
                    "its numbers, such as NA, units or a total. Pass types="
                    f"{ {name: 'float'} } to find that cell, or 'str' to keep it as text."
                )
            yield from (f"{file.name} {text}" for key, text in _DOUBTS.items() if facts.get(key))

    def settled(self, batch: Any) -> Any:
        typed = {
            name: csv_types.cast(batch[name], kind) for name, kind in self.settled_types.items()
        }
        return self.arrow.record_batch(typed) if typed else batch.select([])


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


def _check_header(file: File, names: list[str], delimiter: str, is_given: bool) -> None:
    others = [x for x in _USUAL_DELIMITERS if x != delimiter and x in names[0]]
    if len(names) == 1 and others and not is_given:
        raise SourceError(
            f"{file.name} has only the column {names[0]!r:.80}. Pass delimiter={others[0]!r}; or "
            f"if that is one name, delimiter={delimiter!r}."
        )
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        raise SourceError(
            f"{file.name} has a space after each {delimiter!r}, as in {names[1]!r}, which would be "
            "part of every cell. Save it without those."
        )
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise SourceError(
            f"{file.name} has two columns named {twice!r}. Rename one; or if its first row is no "
            "header, pass header= with the names."
        )


def _bad_quote(file: File, piece: Piece, offset: int) -> SourceError:
    found = piece.data[offset : offset + 40].decode(errors="replace")
    return _QuoteError(
        f"{file.name}, line {piece.line_at(offset)}: a cell starts with a quote, but does not end "
        f'with one: {found!r}. Quote the whole cell and write each quote in it as "", or check '
        "delimiter=."
    )


def _uneven(file: File, piece: Piece, row: Any, delimiter: str) -> SourceError:
    found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), piece.data)
    return SourceError(
        f"{file.name}, line {piece.line_at(found.start() if found else 0)}: {row.text!r:.80} has "
        f"{row.actual_columns} cells, but there are {row.expected_columns} columns. Quote any cell "
        f"that has {delimiter!r} or a line break in it, or check delimiter= and header=."
    )
