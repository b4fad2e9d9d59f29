"""Parquet's footers, which are needed for every row group and may be larger than its columns.

The last few are kept parsed. All are also kept compressed, for as long as their sources live and
they fit in a sixteenth of the limit on memory.
"""

import functools
import io
import logging
import threading
import weakref
from typing import Any

from zlib_ng import zlib_ng

from hostglobal.base import settings
from hostglobal.base.errors import printable
from hostglobal.base.extras import require_for
from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File

logger = logging.getLogger("hostglobal")

_SHARE_OF_MEMORY = 1 / 16
_FASTEST = 1  # of zlib's levels

# Footers are worth a warning only once they are more than both of these.
_TOLERATED_SHARE = 0.25  # of the bytes of the columns
_TOLERATED_BYTES = 1 << 20


class _Footers:
    """The compressed footers of all of a process's sources."""

    def __init__(self) -> None:
        self._kept = weakref.WeakKeyDictionary[File, bytes]()
        self._bytes = 0
        self._locks = weakref.WeakKeyDictionary[File, threading.Lock]()

        # For each file whose footer does not fit, the bytes of all fetches of it but the first.
        self._refetched = weakref.WeakKeyDictionary[File, int]()

    def read(self, file: File, size: int) -> bytes:
        """The last `size` bytes of a file."""
        # Several threads start on one file's row groups at once, and only one should fetch this.
        with self._locks.setdefault(file, threading.Lock()):
            return self._kept_or_fetched(file, size)

    def _kept_or_fetched(self, file: File, size: int) -> bytes:
        compressed = self._kept.get(file)
        if compressed is not None:
            return zlib_ng.decompress(compressed)

        (footer,) = spool.if_copied(file).read([file.size - size], [size])
        if self._bytes < settings.memory() * _SHARE_OF_MEMORY:
            self._keep(file, zlib_ng.compress(footer, _FASTEST))
        elif file in self._refetched:
            self._refetched[file] += size
        else:
            self._refetched[file] = 0
        return footer

    def _keep(self, file: File, compressed: bytes) -> None:
        self._kept[file] = compressed
        self._count(len(compressed))
        weakref.finalize(file, self._count, -len(compressed))

    def _count(self, size: int) -> None:
        self._bytes += size

    def take_refetched(self, file: File) -> int:
        """The bytes of a file's footer that have been fetched again since the last call."""
        refetched = self._refetched.get(file, 0)
        if refetched:
            self._refetched[file] = 0
        return refetched


_footers = _Footers()


@functools.lru_cache(maxsize=128)
def metadata_of(file: File, size: int) -> Any:
    """A file's footer, which has so many bytes, as pyarrow's `FileMetaData`."""
    library = require_for(file.name, "pyarrow.parquet", extra="parquet")
    # After the magic bytes that start a file, a footer is all that pyarrow looks at.
    return library.read_metadata(io.BytesIO(b"PAR1" + _footers.read(file, size)))


class Overhead:
    """Warns once if a source's footers add more than a quarter to the bytes of its columns."""

    def __init__(self) -> None:
        self._column_bytes = 0
        self._footer_bytes = 0
        self._refetched_bytes = 0  # which are among the footers'
        self._has_warned = False

    def count(self, file: File, column_bytes: int, footer_bytes: int) -> None:
        """Notes the loading of a row group: its columns, and its share of the file's footer."""
        refetched = _footers.take_refetched(file)
        self._column_bytes += column_bytes
        self._footer_bytes += footer_bytes + refetched
        self._refetched_bytes += refetched

        tolerated = max(_TOLERATED_SHARE * self._column_bytes, _TOLERATED_BYTES)
        if self._footer_bytes > tolerated and not self._has_warned:
            self._has_warned = True
            self._warn(file)

    def _warn(self, file: File) -> None:
        if 2 * self._refetched_bytes > self._footer_bytes:
            advice = f"Raise {settings.name_of('memory')}, in a sixteenth of which they are kept"
        else:
            advice = "Write larger row groups, or files that have only the columns that you read"
        logger.warning(
            "%s and the other files are read at %.2g times the bytes of the wanted columns, "
            "because of their footers. %s.",
            printable(file.name),
            1 + self._footer_bytes / self._column_bytes,
            advice,
        )
