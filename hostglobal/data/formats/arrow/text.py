"""Plain text: an example for each line, paragraph or file.

by_piece.py reads the files. This module says where a record ends, and splits a piece into records.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal

from hostglobal.base import arguments
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.by_piece import Piece, PieceFormat
from hostglobal.data.formats.arrow.library import pa
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find

# A carriage return at the very end of a piece may be half of a CRLF, so it ends no line yet.
_LINE_END = rb"(?:\r\n|\n|\r(?=[^\n]))"
# All up to the last end of a record, but no blank lines after it: they may end the file.
_WHOLE_RECORDS = {
    "line": re.compile(rb".*[^\r\n]" + _LINE_END, re.DOTALL),
    "paragraph": re.compile(rb".*[^\r\n]" + _LINE_END + rb"[ \t]*" + _LINE_END, re.DOTALL),
}
_BLANK_LINES = re.compile(r"\n(?:[ \t]*\n)+")


def text(paths: Paths, *, by: Literal["line", "paragraph", "file"] = "line") -> Dataset:
    """A source of `{"text": str}`, from files in UTF-8. They may be plain, `.gz` or `.zst`.

    Every kind of line ending becomes a line feed.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      by: What one example is: a `"line"`, a `"paragraph"` between blank lines, or a whole `"file"`.

    Raises:
      SourceError: A file is missing or damaged, or is not UTF-8.
    """
    arguments.one_of("by", by, ("line", "paragraph", "file"))
    return BlockDataset(TextFormat(files_of(paths), by))


def files_of(paths: Paths) -> list[File]:
    return find(paths, rf"\.(txt|text|md){COMPRESSED}")


class TextFormat(PieceFormat):
    name = "text"
    columns = ("text",)
    has_folder_columns = False

    def __init__(self, files: Sequence[File], by: str) -> None:
        super().__init__(files)
        self.options = by
        self._by = by

    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        if self._by == "file":
            return 0
        whole_records = _WHOLE_RECORDS[self._by].match(piece.data)
        return whole_records.end() if whole_records else 0

    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        text = piece.data.decode().replace("\r\n", "\n").replace("\r", "\n")
        if self._by == "line":
            records = _lines(text)
        elif self._by == "paragraph":
            records = _paragraphs(text)
        else:
            records = [text]
        return pa.record_batch({"text": pa.array(records, pa.large_string())})


def _lines(text: str) -> list[str]:
    """Each line, blank ones too, but for those at the end."""
    text = text.rstrip("\n")
    return text.split("\n") if text else []


def _paragraphs(text: str) -> list[str]:
    # With a line end on each side, blank lines at either end are found as any others are.
    parts = _BLANK_LINES.split(f"\n{text}\n")
    return [part.strip("\n") for part in parts if part.strip()]
