"""A file's contents, whether it is plain or compressed with gzip, zstd or zlib.

Its first bytes say which, and its name is not trusted. A small file can decompress to more than any
machine holds, so every decompressed stream has a limit.
"""

import contextlib
import io
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import gzip_ng, zlib_ng

from hostglobal.base import settings
from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File, SeekableFile
from hostglobal.io.storage.scratch import Tape

_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, or pzstd's skippable one
_ZLIB_MAGICS = (b"x\x01", b"x^", b"x\x9c", b"x\xda")  # one for each level of compression
_DEFLATE_ERRORS = (gzip_ng.BadGzipFile, EOFError, zlib.error, zlib_ng.error)

_MAX_EXPANSION_RATIO = 32  # real data does not compress better than this
_USUAL_EXPANSION_RATIO = 4
_DECOMPRESSED = "decompressed"  # the name of a tape
_TAPE_PIECE_BYTES = 1 << 20
_HEAD_BYTES = 2048
_BUFFER_BYTES = 1 << 16
_SKIPPED_AT_ONCE = 1 << 20


@contextlib.contextmanager
def contents(
    file: File, may_be_compressed: bool, *, is_kept: bool = False, is_for_fetch: bool = False
) -> Iterator[tuple[BinaryIO, bool]]:
    """Opens a file, and yields a stream of its contents and whether they were compressed.

    Args:
      file: The file to read.
      may_be_compressed: False for a format whose own bytes could be mistaken for compression.
      is_kept: Whether the caller holds all that it reads. Decompressing more than the setting
        `memory` is then an error. Otherwise a file may pass that, if it expands as real data does.
      is_for_fetch: Whether a loader may be the reader, so that the spool must keep nothing more of
        the file. `is_kept` implies it.
    """
    if is_kept or is_for_fetch:
        with _open(spool.if_copied(file), may_be_compressed, is_kept) as (stream, is_compressed):
            yield stream, is_compressed
        return

    # This is a pass over the file, and others may follow. The first leaves its work for them.
    with spool.in_use():
        tape = spool.tape_of(file, _DECOMPRESSED)
        if tape is None:
            with _open(spool.through(file), may_be_compressed, is_kept) as (stream, is_compressed):
                if is_compressed:
                    tape = spool.new_tape(file, expected_size=_USUAL_EXPANSION_RATIO * file.size)
                if tape is None:
                    yield stream, is_compressed
                    return
                has_fitted = _write_to_tape(stream, tape, file)

            # The file is opened anew, since zlib-ng cannot seek back from the middle of one.
            if not has_fitted:
                with _open(spool.through(file), may_be_compressed, is_kept) as (stream, _):
                    yield stream, True
                return
            spool.keep_tape(file, _DECOMPRESSED, tape)

        with io.BufferedReader(SeekableFile(_TapeRanges(tape)), _BUFFER_BYTES) as stream:
            yield stream, True


def _write_to_tape(stream: BinaryIO, tape: Tape, file: File) -> bool:
    """Writes out a file's decompressed contents, and says whether they have all fitted."""
    # A file that expands further is no real data, and is quick to decompress again.
    most_bytes = max(_MAX_EXPANSION_RATIO * file.size, _TAPE_PIECE_BYTES)
    while True:
        piece = stream.read(_TAPE_PIECE_BYTES)
        if not piece:
            return True
        if tape.size + len(piece) > most_bytes or not tape.append(piece):
            return False


class _TapeRanges:
    """The contents that `_write_to_tape` has kept."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.size = tape.size

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return [self._between(start, start + size) for start, size in zip(starts, sizes)]

    def _between(self, position: int, stop: int) -> bytes:
        pieces = []
        while position < min(stop, self.size):
            number, start = divmod(position, _TAPE_PIECE_BYTES)
            piece = self._tape.read(number, start, most=stop - position)
            if not piece:
                break
            pieces.append(piece)
            position += len(piece)
        return b"".join(pieces)


@contextlib.contextmanager
def _open(file: File, may_be_compressed: bool, is_kept: bool) -> Iterator[tuple[BinaryIO, bool]]:
    """As `contents`, but from just this file, and never from a tape."""
    limit = settings.memory()
    if not is_kept:
        limit = max(limit, _MAX_EXPANSION_RATIO * file.size)

    with file.reading() as stream:
        decompressor = _decompressor_for(file, stream) if may_be_compressed else None
        if decompressor is None:
            yield stream, False
            return

        limited = _Limited(decompressor.stream, file, limit)
        try:
            with io.BufferedReader(limited, _BUFFER_BYTES) as decompressed:
                yield decompressed, True
        except decompressor.errors as error:
            raise SourceError(
                f"{file.name} is cut short or damaged ({error}). Write or copy it again."
            ) from None


class _Decompressor(NamedTuple):
    stream: Any  # it has `readinto`, `seek` and `tell`
    errors: tuple[Any, ...]  # what it raises for damaged data


def _decompressor_for(file: File, stream: BinaryIO) -> _Decompressor | None:
    """What decompresses a stream, judging by its first bytes; or None if it is plain."""
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)

    if head.startswith(_GZIP_MAGIC):
        gzip_file = gzip_ng.GzipFile(fileobj=stream)  # type: ignore[no-untyped-call]
        return _Decompressor(gzip_file, _DEFLATE_ERRORS)
    if _is_zlib(head):
        return _Decompressor(_ZlibFile(stream), _DEFLATE_ERRORS)
    if head.startswith(_ZSTD_MAGICS):
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = require_for(file.name, module, extra="zstd")
        options = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long` writes
        return _Decompressor(zstd.ZstdFile(stream, options=options), (zstd.ZstdError, EOFError))
    return None


def _is_zlib(head: bytes) -> bool:
    """Whether a file that starts with these bytes is compressed with zlib."""
    if not head.startswith(_ZLIB_MAGICS):
        return False

    # Two bytes prove little. Text may start with them, and so may a TFRecord, whose first 8 bytes
    # are a length that ends in zeros.
    if head.isascii() or head[4:8] == bytes(4):
        return False
    try:
        return bool(zlib.decompressobj().decompress(head, _BUFFER_BYTES))
    except zlib.error:
        return False


class _ZlibFile:
    """Decompresses what TensorFlow's compression `"ZLIB"` writes. Python has no such class."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._inflater = zlib.decompressobj()
        self._position = 0  # in the decompressed bytes

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position

        # The only way to a position is to decompress all that comes before it.
        if offset < self._position:
            self._stream.seek(0)
            self._inflater = zlib.decompressobj()
            self._position = 0
        while self._position < offset:
            skipped = bytearray(min(offset - self._position, _SKIPPED_AT_ONCE))
            if self.readinto(skipped) == 0:
                break
        return self._position

    def readinto(self, buffer: Any) -> int:
        inflater = self._inflater
        data = b""
        while not data and not inflater.eof:
            compressed = inflater.unconsumed_tail or self._stream.read(_BUFFER_BYTES)
            data = inflater.decompress(compressed, len(buffer))
            if not data and not compressed:
                raise EOFError("it ends before its end marker")

        # Files that were joined end to end would lose all but the first one's rows.
        if not data and (inflater.unused_data or self._stream.read(1)):
            raise zlib.error("it goes on after its end marker")

        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Limited(io.RawIOBase):
    """A decompressed stream that raises once it is read past `limit` bytes."""

    def __init__(self, stream: Any, file: File, limit: int) -> None:
        self._stream = stream
        self._file = file
        self._limit = limit

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._check(offset)
        return int(self._stream.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count = int(self._stream.readinto(buffer))
        self._check(self._stream.tell())
        return count

    def _check(self, position: int) -> None:
        if position > self._limit:
            raise SourceError(
                f"{self._file.name} decompresses to more than {settings.name_of('memory')}, "
                f"{settings.memory():,} bytes, and a compressed file can only be read whole. "
                "Decompress it, split it, or raise that limit."
            )
