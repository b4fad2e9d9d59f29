"""The records of a JSON file as its index parsed them, kept so that later passes parse none again.

They lie on a tape of the source's spool, some hundreds to a piece, in `marshal`'s form. Reading
that back takes a sixth of the time of parsing. Only the process that wrote a tape ever reads it.
"""

import marshal
from collections.abc import Iterator
from typing import Any

from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File

_PIECE_BYTES = 1 << 18  # of JSON
_MOST_RECORD_BYTES = 1 << 24  # a second copy of a larger one would take too much memory


class Recorder:
    """Takes a file's records in order. If they do not all fit, it keeps none.

    `field` is the key under which the file has them, if any.
    """

    def __init__(self, file: File, field: str | None) -> None:
        self._file = file
        self._field = field
        self._tape = spool.new_tape(file, expected_size=file.size)
        self._records: list[Any] = []
        self._bytes = 0

    def add(self, record: Any, size: int) -> None:
        """Adds a record whose JSON has so many bytes."""
        if size > _MOST_RECORD_BYTES:
            self._tape = None
        if self._tape is None:
            return
        self._records.append(record)
        self._bytes += size
        if self._bytes >= _PIECE_BYTES:
            self._write_piece()

    def finish(self) -> None:
        """Says that the file has no more records."""
        self._write_piece()
        if self._tape is not None:
            spool.keep_tape(self._file, _name_of_tape(self._field), self._tape)

    def _write_piece(self) -> None:
        try:
            if self._tape is not None and not self._tape.append(marshal.dumps(self._records)):
                self._tape = None
        except ValueError:  # a record is nested too deeply
            self._tape = None
        self._records = []
        self._bytes = 0


def recorded(file: File, field: str | None) -> Iterator[Any] | None:
    """A file's records, if a `Recorder` has kept them. They are new objects each time."""
    tape = spool.tape_of(file, _name_of_tape(field))
    if tape is None:
        return None

    def records() -> Iterator[Any]:
        with spool.in_use():
            for piece in tape:
                yield from marshal.loads(piece)

    return records()


def _name_of_tape(field: str | None) -> tuple[str, str | None]:
    return "json", field
