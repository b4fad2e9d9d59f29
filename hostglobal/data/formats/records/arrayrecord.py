"""Random access to an ArrayRecord file, whose own reader checks its checksums."""

from collections.abc import Callable, Sequence
from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require
from hostglobal.io.storage.files import File
from hostglobal.io.storage.local import LocalFile


class ArrayRecordFile:
    def __init__(self, file: File) -> None:
        if not isinstance(file, LocalFile):
            raise SourceError(
                f"{file.name} is an ArrayRecord file, whose reader takes only local or mounted "
                "files. Mount the bucket, or write the data as TFRecord."
            )
        self.file = file

    def __len__(self) -> int:
        return int(self._ask(lambda reader: reader.num_records()))

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        records: list[bytes] = self._ask(lambda reader: reader.read(list(numbers)))
        return records

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        try:
            return question(self.file.handle(_open))
        except RuntimeError as error:
            raise SourceError(
                f"{self.file.name} is cut short or damaged ({error}). Copy or prepare it again."
            ) from None
        finally:
            self.file.check()


def _open(file: File) -> Any:
    module = require("array_record.python.array_record_module", extra="tfds")
    options = "readahead_buffer_size:0,max_parallelism:0"  # random access, on the calling thread
    reader = module.ArrayRecordReader(file.name, options, file_reader_buffer_size=32768)
    if not reader.ok():
        reader.close()  # raises the reason
    return reader
