"""Files of text, which are cut between records into *pieces* of a few megabytes.

A format is a `PieceFormat`, which says where a piece may end, and parses one. This module reads the
file, checks that it is UTF-8, and notes where each piece lies. Each piece of a plain file is a
block. A compressed file cannot be read from the middle, so it is one block, but streams piece by
piece.
"""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from hostglobal.base import utf8
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.formats.arrow.by_block import BlockFormat
from hostglobal.data.formats.arrow.library import pa, require_pyarrow
from hostglobal.data.formats.arrow.values import rows_for_digest
from hostglobal.data.formats.recognise import another_format, recognise
from hostglobal.data.formats.records.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage import spool
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File

PIECE_BYTES = 8 << 20  # saved states of `Blocks` rely on it
_HEAD_BYTES = 2048  # enough to recognise a format by
_SAMPLED_ROWS = 8
_DOS_END_OF_FILE = b"\x1a"


class Piece(NamedTuple):
    """Some consecutive bytes of a file's contents."""

    start: int
    line: int  # the number of its first, from 1
    data: bytes

    def line_at(self, offset: int) -> int:
        """The number in the file of the line that has one of its bytes."""
        return self.line + utf8.count_line_ends(self.data[:offset])


class PieceFormat(BlockFormat):
    """A format of text.

    Its methods are given a file's `facts`, which is the file's summary. While the file is first
    scanned that has no `groups` yet, and they may add to it. This class knows two more facts:

    - `places`, the start, the first line and the size of each piece; none if it is compressed;
    - `preamble`, if a format notes one: the bytes and the lines that come before the records.
    """

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files)
        require_pyarrow(files[0])

    # What a format gives.

    @abc.abstractmethod
    def cut(self, file: File, facts: Summary, piece: Piece) -> int:
        """How many of these bytes are whole records. More of the file follows them."""

    @abc.abstractmethod
    def parse(self, file: File, facts: Summary, piece: Piece) -> Any:
        """A piece's records, as a record batch that does not depend on other files."""

    def note(self, file: File, facts: Summary, batch: Any, first: int) -> None:
        """Adds to `facts` what `settle` needs to know of the records from the number `first`."""

    def settled(self, batch: Any) -> Any:
        """What `parse` gave, with the columns and types that all the files have."""
        return batch

    # Scanning.

    def scan(self, number: int) -> Summary:
        return self.scan_with(number, {})

    def scan_with(self, number: int, facts: Summary) -> Summary:
        """A file's summary, given the `facts` that are known of it beforehand."""
        file = self.files[number]
        groups: list[list[int]] = []
        places: list[list[int]] = []
        sample: list[Any] = []
        rows_so_far = 0
        with contents(file, may_be_compressed=True) as (stream, is_compressed):
            for piece in self._pieces(file, facts, stream):
                if not piece.data.isascii():
                    _check_utf8(file, piece)
                batch = self.parse(file, facts, piece)
                if not len(batch):
                    continue
                self.note(file, facts, batch, rows_so_far)
                rows_so_far += len(batch)
                sample += rows_for_digest(batch[: _SAMPLED_ROWS - len(sample)])

                # A number may take more room than its text did.
                size = batch.nbytes + 4 * len(batch) * batch.num_columns
                groups.append([len(groups), len(batch), size])
                places.append([piece.start, piece.line, len(piece.data)])

        if is_compressed and groups:
            groups = [[0, rows_so_far, sum(size for _, _, size in groups)]]
            places = []
        return facts | {"groups": groups, "places": places, "sample": digest_of_examples(sample)}

    def _pieces(self, file: File, facts: Summary, stream: BinaryIO) -> Iterator[Piece]:
        """All of a file after its preamble, cut between records."""
        head = stream.read(_HEAD_BYTES)
        check_is_text(file, head)
        skipped_bytes, skipped_lines = facts.get("preamble", (0, 0))
        data = head + stream.read(skipped_bytes + PIECE_BYTES)
        start = utf8.bom_size(head) + skipped_bytes
        pending = Piece(start=start, line=1 + skipped_lines, data=data[start:])

        # Each turn gives the whole records of `pending`, and carries the remainder into the next.
        while True:
            # After a short read, one byte is enough to learn that the file has ended.
            more = stream.read(PIECE_BYTES if len(pending.data) >= PIECE_BYTES else 1)
            if not more:
                break
            if len(pending.data) > MOST_RECORD_BYTES + PIECE_BYTES:
                raise too_large(file, f"from line {pending.line}")
            size = self.cut(file, facts, pending)
            if size:
                yield pending._replace(data=pending.data[:size])
            pending = Piece(
                start=pending.start + size,
                line=pending.line_at(size),
                data=pending.data[size:] + more,
            )
        yield pending._replace(data=pending.data.removesuffix(_DOS_END_OF_FILE))

    # Reading.

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries

    def load(self, number: int, group: int, rows: int) -> Any:
        file = self.files[number]
        facts = self._summaries[number]
        if not facts["places"]:
            return pa.concat_batches(list(self._batches(number, is_kept=True)))
        start, line, size = facts["places"][group]
        (data,) = spool.if_in_pass(file).read([start], [size])
        return self.settled(self.parse(file, facts, Piece(start, line, data)))

    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        for batch in self._batches(number, is_kept=False):
            present = [name for name in columns if name in batch.schema.names]
            if present:
                batch = batch.select(present)
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows)

    def _batches(self, number: int, *, is_kept: bool) -> Iterator[Any]:
        """A record batch for each piece of a file that has records."""
        file = self.files[number]
        facts = self._summaries[number]
        with contents(file, may_be_compressed=True, is_kept=is_kept) as (stream, _):
            for piece in self._pieces(file, facts, stream):
                batch = self.parse(file, facts, piece)
                if len(batch):
                    yield self.settled(batch)


def check_is_text(file: File, head: bytes) -> None:
    """Raises if a file's first bytes are those of another format or encoding."""
    # Text may start with anything, even JSON. Only a NUL makes it worth asking what else it is.
    if recognise(head, text_too=b"\0" in head):
        raise another_format(file.name, head, "text")
    utf8.refuse_utf16(head[:64], file.name)


def _check_utf8(file: File, piece: Piece) -> None:
    """Raises for a byte that is not UTF-8. Once a file has passed, no parser need look again."""
    utf8.decode(piece.data, file.name, first_line=piece.line)
