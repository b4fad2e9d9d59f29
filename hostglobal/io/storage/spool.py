"""Temporary copies of files' contents, so that several passes fetch and decompress them once.

`prepare` may go through a file to index it, to filter it and to tokenize it. It names its files to
`spooling`. The first time that `compression.contents` opens one of those, it has us `keep` a copy,
and from then on it reads that.
"""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from hostglobal.io.storage.files import File, SeekableFile, Stamp

_CHUNK_BYTES = 1 << 20
# So many times a file's size must be free, since it may expand, and others need room too.
_FREE_SPACE_RATIO = 16


class Copy(File):
    """A file's decompressed contents. It has no name on disk, so a killed process leaves none."""

    def __init__(self, temporary: BinaryIO, original: File, was_compressed: bool) -> None:
        super().__init__(Stamp(original.name, size=temporary.tell(), version=0), is_cached=True)
        self.was_compressed = was_compressed
        self._temporary = temporary

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        descriptor = self._temporary.fileno()
        return [os.pread(descriptor, size, start) for start, size in zip(starts, sizes)]

    def reading(self) -> BinaryIO:
        return io.BufferedReader(SeekableFile(self), _CHUNK_BYTES)

    def close(self) -> None:
        self._temporary.close()


_wanted: set[Stamp] = set()  # the files to copy when they are first read
_copies: dict[Stamp, Copy] = {}


@contextlib.contextmanager
def spooling(files: Sequence[File]) -> Iterator[None]:
    """Copies each of these files when it is first read inside, and drops the copies at the end."""
    _wanted.update(file.stamp for file in files)
    try:
        yield
    finally:
        for file in files:
            _wanted.discard(file.stamp)
            copy = _copies.pop(file.stamp, None)
            if copy is not None:
                copy.close()


def wants(file: File) -> bool:
    """Whether a file should be copied, and that has not been tried yet."""
    return file.stamp in _wanted


def copy_of(file: File) -> Copy | None:
    return _copies.get(file.stamp)


def keep(file: File, contents: BinaryIO, is_compressed: bool) -> None:
    """Copies a file's contents, unless that would gain nothing or cannot be done.

    It is tried only once. A file that gets no copy is read where it lies.
    """
    _wanted.discard(file.stamp)
    if not is_compressed and not file.is_remote:
        return
    if shutil.disk_usage(tempfile.gettempdir()).free < _FREE_SPACE_RATIO * file.size:
        return

    with contextlib.ExitStack() as cleanup:
        temporary = cleanup.enter_context(tempfile.TemporaryFile(buffering=0))
        if _copy_all(contents, temporary):
            _copies[file.stamp] = Copy(temporary, file, is_compressed)
            cleanup.pop_all()  # `spooling` closes it from here on


def _copy_all(contents: BinaryIO, temporary: BinaryIO) -> bool:
    """Copies a stream, and says whether there was room. An error in reading it is raised."""
    while True:
        chunk = contents.read(_CHUNK_BYTES)
        if not chunk:
            return True
        try:
            written = temporary.write(chunk)
        except OSError:
            return False
        if written < len(chunk):
            return False
