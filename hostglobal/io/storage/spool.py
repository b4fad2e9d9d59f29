"""Temporary copies of files' contents, so that several passes fetch and decompress them once."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from hostglobal.io.storage.files import File, SeekableFile, Stamp

_AT_ONCE = 1 << 20
_ROOM = 16  # times a file's size must be free, since it may swell, and others need room too


class Copy(File):
    """It has no name on disk, so even a killed process leaves nothing."""

    def __init__(self, file: BinaryIO, of: File, was_compressed: bool) -> None:
        super().__init__(Stamp(of.name, file.tell(), 0), is_cached=True)
        self.file, self.was_compressed = file, was_compressed

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return [os.pread(self.file.fileno(), size, start) for start, size in zip(starts, sizes)]

    def reading(self) -> BinaryIO:
        return io.BufferedReader(SeekableFile(self), _AT_ONCE)


# The files to copy when they are first read, and their copies.
copies: dict[Stamp, Copy | None] = {}


@contextlib.contextmanager
def spooling(files: Sequence[File]) -> Iterator[None]:
    copies.update(dict.fromkeys(file.stamp for file in files))
    try:
        yield
    finally:
        for file in files:
            if (copy := copies.pop(file.stamp, None)) is not None:
                copy.file.close()


def keep(file: File, contents: BinaryIO, is_compressed: bool) -> None:
    """Copies a file that `copies` names. If that would gain nothing, or cannot be done, the file
    is read where it lies from now on.
    """
    del copies[file.stamp]
    if not is_compressed and not file.is_remote:
        return
    with contextlib.ExitStack() as unless_kept:
        if shutil.disk_usage(tempfile.gettempdir()).free < _ROOM * file.size:
            return
        copy = unless_kept.enter_context(tempfile.TemporaryFile(buffering=0))
        while data := contents.read(_AT_ONCE):
            try:
                if copy.write(data) < len(data):
                    return
            except OSError:
                return
        copies[file.stamp] = Copy(copy, file, is_compressed)
        unless_kept.pop_all()
