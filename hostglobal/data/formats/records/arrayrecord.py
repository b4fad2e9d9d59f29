"""Google's ArrayRecord files, which have an index of their own, and so need none of ours.

Its library does the reading, and checks the checksums. `ArrayRecordFile` keeps that reader within
our limit on open files, and turns its errors into ours. Both `records` and `tfds` read through it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require
from hostglobal.io.storage.files import File
from hostglobal.io.storage.local import LocalFile

# For random access, on the calling thread. By default it reads ahead, on threads of its own.
_READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 1 << 15


class ArrayRecordFile:
    """One local file. It is not opened until it is asked for its length or its records."""

    def __init__(self, file: File) -> None:
        if not isinstance(file, LocalFile):
            raise SourceError(
                f"{file.name} is an ArrayRecord file, whose reader takes only local or mounted "
                "files. Mount the bucket, or write the data as TFRecord."
            )
        self.file = file

    def __len__(self) -> int:
        return int(self._with_reader(lambda reader: reader.num_records()))

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        """Reads the data of some records."""
        records: list[bytes] = self._with_reader(lambda reader: reader.read(list(numbers)))
        return records

    def _with_reader(self, use: Callable[[Any], Any]) -> Any:
        try:
            return use(self.file.handle(_open_reader))
        except RuntimeError as error:
            raise SourceError(
                f"{self.file.name} is cut short or damaged ({error}). Copy or prepare it again."
            ) from None
        finally:  # a change outranks whatever else goes wrong, being its likely cause
            self.file.check()


def _open_reader(file: File) -> Any:
    module = require("array_record.python.array_record_module", extra="tfds")
    reader = module.ArrayRecordReader(
        file.name, _READER_OPTIONS, file_reader_buffer_size=_BUFFER_BYTES
    )
    if not reader.ok():
        reader.close()  # the library gives its reason in no other way than by raising here
    return reader
