"""A file's contents, whether it is plain or compressed with gzip or zstd."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from hostglobal import settings
from hostglobal.errors import SourceError
from hostglobal.extras import require_for
from hostglobal.storage.files import File

_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, or the skippable one of pzstd
_MOST_SWELLING = 32


@contextlib.contextmanager
def contents(
    file: File, may_be_compressed: bool, *, is_kept: bool = False
) -> Iterator[tuple[BinaryIO, bool]]:
    """A stream, and whether it is decompressed. It then ends in an error past what memory holds,
    unless nothing of it `is_kept` and it swells no more than real data does.
    """
    most = max(settings.memory(), 0 if is_kept else _MOST_SWELLING * file.size)
    with file.reading() as stream:
        opening = stream.read(4 * may_be_compressed)
        stream.seek(0)
        damage: tuple[type[Exception], ...] = (gzip.BadGzipFile, EOFError, zlib.error)
        if opening[:3] == b"\x1f\x8b\x08":
            inner: Any = gzip.GzipFile(fileobj=stream)
        elif opening in _ZSTD:
            home = "compression" if sys.version_info >= (3, 14) else "backports"
            zstd = require_for(file.name, f"{home}.zstd", extra="zstd")
            longest = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long` writes
            inner, damage = zstd.ZstdFile(stream, options=longest), (zstd.ZstdError, EOFError)
        else:
            yield stream, False
            return
        try:
            with io.BufferedReader(_Bounded(inner, file, most), 1 << 16) as bounded:
                yield bounded, True
        except damage as error:
            raise SourceError(
                f"{file.name} is cut short or damaged ({error}). Write or copy it again."
            ) from None


class _Bounded(io.RawIOBase):
    def __init__(self, inner: Any, file: File, most: int) -> None:
        self._inner, self._file, self._most = inner, file, most

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._check(offset)
        return int(self._inner.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count = int(self._inner.readinto(buffer))
        self._check(self._inner.tell())
        return count

    def _check(self, position: int) -> None:
        if position > self._most:
            raise SourceError(
                f"{self._file.name} decompresses to more than {settings.name_of('memory')}, "
                f"{settings.memory():,} bytes, and a compressed file can only be read whole. "
                "Decompress it, split it, or raise that limit."
            )
