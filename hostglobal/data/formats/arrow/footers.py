"""Parquet's footers, which are needed for every row group and may be larger than its columns.

The last few are kept parsed. All are also kept compressed, for as long as their sources live and
they fit in a sixteenth of the limit on memory.
"""

import functools
import io
import logging
import weakref
from typing import Any

from zlib_ng import zlib_ng

from hostglobal.base import settings
from hostglobal.base.errors import printable
from hostglobal.base.extras import require_for
from hostglobal.io.storage.files import File

logger = logging.getLogger("hostglobal")

_SHARE_OF_MEMORY = 1 / 16
_TOLERATED_SHARE, _TOLERATED_BYTES = 0.25, 1 << 20


class _Footers:
    def __init__(self) -> None:
        self._kept = weakref.WeakKeyDictionary[File, bytes]()
        self._bytes = 0
        self.refetched = weakref.WeakKeyDictionary[File, int]()  # bytes, of those that do not fit

    def read(self, file: File, size: int) -> bytes:
        """The last `size` bytes of a file."""
        if (kept := self._kept.get(file)) is not None:
            return zlib_ng.decompress(kept)
        (data,) = file.read([file.size - size], [size])
        if self._bytes < settings.memory() * _SHARE_OF_MEMORY:
            self._kept[file] = kept = zlib_ng.compress(data, 1)
            self._count(len(kept))
            weakref.finalize(file, self._count, -len(kept))
        else:
            self.refetched[file] = self.refetched.get(file, -size) + size
        return data

    def _count(self, size: int) -> None:
        self._bytes += size


_footers = _Footers()


@functools.lru_cache(maxsize=128)
def metadata_of(file: File, size: int) -> Any:
    library = require_for(file.name, "pyarrow.parquet", extra="parquet")
    return library.read_metadata(io.BytesIO(b"PAR1" + _footers.read(file, size)))


class Overhead:
    """Warns once if a source's footers add more than a quarter to the bytes of its columns."""

    def __init__(self) -> None:
        self._columns = self._footers = self._refetched = 0
        self._has_warned = False

    def count(self, file: File, columns: int, footer: int) -> None:
        """A row group was loaded: so many bytes of its `columns`, and its share of the `footer`."""
        if refetched := _footers.refetched.get(file, 0):
            _footers.refetched[file] = 0
        self._columns += columns
        self._footers += footer + refetched
        self._refetched += refetched
        most = max(_TOLERATED_SHARE * self._columns, _TOLERATED_BYTES)
        if self._footers <= most or self._has_warned:
            return
        self._has_warned = True
        fix = "Write larger row groups, or files that have only the columns that you read"
        if 2 * self._refetched > self._footers:
            fix = f"Raise {settings.name_of('memory')}, in a sixteenth of which they are kept"
        logger.warning(
            "%s and the other files are read at %.2g times the bytes of the wanted columns, "
            "because of their footers. %s.",
            *(printable(file.name), 1 + self._footers / self._columns, fix),
        )
