"""A file's contents, whether it is plain or compressed with gzip, zstd or zlib."""

import contextlib
import io
import sys
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from zlib_ng import gzip_ng, zlib_ng

from hostglobal.base import settings
from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File

_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, or the skippable one of pzstd
_MOST_SWELLING = 32


@contextlib.contextmanager
def contents(
    file: File, may_be_compressed: bool, *, is_kept: bool = False
) -> Iterator[tuple[BinaryIO, bool]]:
    """A stream, and whether it is decompressed. It then ends in an error past what memory holds,
    unless nothing of it `is_kept` and it swells no more than real data does.
    """
    may_be_copied = may_be_compressed and not is_kept and file.stamp in spool.copies
    if may_be_copied and spool.copies[file.stamp] is None:
        with _contents(file, True, is_kept=False) as opened:
            spool.keep(file, *opened)
    if may_be_copied and (copy := spool.copies.get(file.stamp)):
        with copy.reading() as stream:
            yield stream, copy.was_compressed
    else:
        with _contents(file, may_be_compressed, is_kept) as opened:
            yield opened


@contextlib.contextmanager
def _contents(
    file: File, may_be_compressed: bool, is_kept: bool
) -> Iterator[tuple[BinaryIO, bool]]:
    most = max(settings.memory(), 0 if is_kept else _MOST_SWELLING * file.size)
    with file.reading() as stream:
        head = stream.read(2048 * may_be_compressed)
        opening = head[:4]
        stream.seek(0)
        damage: tuple[Any, ...] = (
            gzip_ng.BadGzipFile,
            EOFError,
            zlib.error,
            zlib_ng.error,
        )
        if opening[:3] == b"\x1f\x8b\x08":
            inner: Any = gzip_ng.GzipFile(fileobj=stream)  # type: ignore[no-untyped-call]
        elif _is_zlib(head):
            inner = _ZlibFile(stream)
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


def _is_zlib(head: bytes) -> bool:
    """Text may start so too, and so may a TFRecord's length, but neither goes on as it does."""
    if head[:2] not in (b"x\x01", b"x^", b"x\x9c", b"x\xda") or head[4:8] == bytes(4):
        return False
    try:
        return not head.isascii() and bool(zlib.decompressobj().decompress(head, 1 << 16))
    except zlib.error:
        return False


class _ZlibFile:
    """As TensorFlow's compression `"ZLIB"` writes. Python has no such class."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._inflater, self._position = stream, zlib.decompressobj(), 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        if (offset := offset + whence * self._position) < self._position:
            self._inflater, self._position = zlib.decompressobj(), self._stream.seek(0)
        while self._position < offset and self.readinto(
            bytearray(min(offset - self._position, 1 << 20))
        ):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        data, inflater = b"", self._inflater
        while not data and not inflater.eof:
            more = inflater.unconsumed_tail or self._stream.read(1 << 16)
            if not (data := inflater.decompress(more, len(buffer))) and not more:
                raise EOFError("it ends before its end marker")
        if not data and (inflater.unused_data or self._stream.read(1)):
            raise zlib.error("it goes on after its end marker")
        buffer[: len(data)], self._position = data, self._position + len(data)
        return len(data)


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
