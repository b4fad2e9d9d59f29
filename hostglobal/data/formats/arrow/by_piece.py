"""Files of text, which are cut between records into pieces of a few megabytes.

Each piece of a plain file is a block. A compressed file is one block, but streams piece by piece.
"""

import abc
import codecs
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.formats.arrow.by_block import BlockFormat
from hostglobal.data.formats.arrow.values import rows_for_digest
from hostglobal.data.formats.recognise import another_format, recognise
from hostglobal.data.formats.records.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File

PIECE_BYTES = 8 << 20  # saved states of `Blocks` rely on it
_HEAD_BYTES, _SAMPLED_ROWS = 2048, 8


class Piece(NamedTuple):
    start: int  # in the file's contents
    line: int  # the number of its first, from 1
    data: bytes

    def line_at(self, offset: int) -> int:
        before = self.data[:offset]
        return self.line + (before.count(b"\n") or before.count(b"\r"))


class PieceFormat(BlockFormat):
    """`facts` is a file's summary, to which `parse` may add while the file is first scanned.

    If they have a `preamble`, it is the bytes and the lines that come before the records.
    """

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files)
        self.arrow = require_for(files[0].name, "pyarrow", extra="parquet")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arrow": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, arrow=require_for("a file", "pyarrow", extra="parquet"))

    @abc.abstractmethod
    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        """How many of these bytes are whole records. More of the file follows them."""

    @abc.abstractmethod
    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        """Its records, as a record batch that does not depend on other files."""

    def note(self, file: File, facts: Summary, batch: Any, first: int) -> None:
        """Adds to `facts` what `settle` needs to know of the records from the number `first`."""

    def settled(self, batch: Any) -> Any:
        """What `parse` gave, with the columns and types that all the files have."""
        return batch

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries

    def scan(self, number: int) -> Summary:
        return self.scan_with(number, {})

    def scan_with(self, number: int, facts: Summary) -> Summary:
        file, sampled, count = self.files[number], list[Any](), 0
        groups, places = list[list[int]](), list[list[int]]()
        with contents(file, True) as (stream, is_compressed):
            for piece in self._pieces(file, facts, stream):
                _check_utf8(file, piece)
                if rows := len(batch := self.parse(file, facts, piece)):
                    self.note(file, facts, batch, count)
                    sampled += rows_for_digest(batch[: _SAMPLED_ROWS - len(sampled)])
                    # A number may take more room than its text did.
                    groups.append([len(groups), rows, batch.nbytes + 4 * rows * batch.num_columns])
                    places.append([piece.start, piece.line, len(piece.data)])
                    count += rows
        if is_compressed and groups:
            groups, places = [[0, count, sum(size for _, _, size in groups)]], []
        return facts | {"groups": groups, "places": places, "sample": digest_of_examples(sampled)}

    def _pieces(self, file: File, facts: Summary, stream: BinaryIO) -> Iterator[Piece]:
        head = stream.read(_HEAD_BYTES)
        check_is_text(file, head)
        skipped_bytes, skipped_lines = facts.get("preamble", (0, 0))
        data = head + stream.read(skipped_bytes + PIECE_BYTES)
        start = skipped_bytes + (len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
        rest = Piece(start, 1 + skipped_lines, data[start:])

        # Each turn gives the whole records of `rest`, and carries the remainder into the next.
        while True:
            more = stream.read(PIECE_BYTES if len(rest.data) >= PIECE_BYTES else 1)
            if not more:
                break
            if len(rest.data) > MOST_RECORD_BYTES + PIECE_BYTES:
                raise too_large(file, f"from line {rest.line}")
            size = self.cut(file, facts, rest)
            if size:
                yield rest._replace(data=rest.data[:size])
            rest = Piece(rest.start + size, rest.line_at(size), rest.data[size:] + more)
        yield rest._replace(data=rest.data.removesuffix(b"\x1a"))  # DOS's mark for the end

    def load(self, number: int, group: int, rows: int) -> Any:
        file, facts = self.files[number], self._summaries[number]
        if not facts["places"]:
            return self.arrow.concat_batches(list(self._batches(number, is_kept=True)))
        start, line, size = facts["places"][group]
        return self.settled(
            self.parse(file, facts, Piece(start, line, *file.read([start], [size])))
        )

    def _batches(self, number: int, *, is_kept: bool) -> Iterator[Any]:
        file, facts = self.files[number], self._summaries[number]
        with contents(file, True, is_kept=is_kept) as (stream, _):
            parsed = (self.parse(file, facts, each) for each in self._pieces(file, facts, stream))
            yield from map(self.settled, filter(len, parsed))

    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        for batch in self._batches(number, is_kept=False):
            batch = batch.select(
                [x for x in columns if x in batch.schema.names] or batch.schema.names
            )

            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def check_is_text(file: File, head: bytes) -> None:
    """Raises if a file's first bytes are those of another format or encoding."""
    if recognise(head, text_too=b"\0" in head):
        raise another_format(file.name, head, "text")
    if b"\0" in head[:64] or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SourceError(f"{file.name} is not in UTF-8, but perhaps UTF-16. Save it as UTF-8.")


def _check_utf8(file: File, piece: Piece) -> None:
    try:
        piece.data.isascii() or piece.data.decode()
    except UnicodeDecodeError as error:
        raise SourceError(
            f"{file.name}, line {piece.line_at(error.start)}: the byte "
            f"{piece.data[error.start]:#x} is not UTF-8. Save it as UTF-8."
        ) from None
