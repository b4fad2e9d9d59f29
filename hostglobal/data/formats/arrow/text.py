"""Plain text: an example for each line, paragraph or file."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from hostglobal.base import arguments
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.by_piece import Piece, PieceFormat
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find

_END = rb"(?:\r\n|\n|\r(?=[^\n]))"
# All up to the last end of a record, but no blank lines after it: they may end the file.
_WHOLE_RECORDS = {
    "line": re.compile(rb".*[^\r\n]" + _END, re.DOTALL),
    "paragraph": re.compile(rb".*[^\r\n]" + _END + rb"[ \t]*" + _END, re.DOTALL),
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

    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        found = self.options in _WHOLE_RECORDS and _WHOLE_RECORDS[self.options].match(piece.data)
        return found.end() if found else 0

    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        whole = piece.data.decode().replace("\r\n", "\n").replace("\r", "\n")
        if self.options == "line":
            texts = whole.rstrip("\n").split("\n") if whole.strip("\n") else []
        elif self.options == "paragraph":
            texts = [
                each.strip("\n") for each in _BLANK_LINES.split(f"\n{whole}\n") if each.strip()
            ]
        else:
            texts = [whole]
        return self.arrow.record_batch({"text": self.arrow.array(texts, self.arrow.large_string())})
