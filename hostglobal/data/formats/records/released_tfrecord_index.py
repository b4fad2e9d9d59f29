"""Opens "TFRecord index 1", which releases kept for each local TFRecord file of a TFDS dataset.

Nothing writes one any more. But a file that has one is not scanned again.

Such an index lies in the cache as `tfrecord/NAME.idx`. It is, in little-endian: 8 magic bytes, the
version (uint32), a CRC-32 of the offsets (uint32), and then the offsets: where each record starts,
and the file's size (uint64 each).
"""

import hashlib
import os
import struct
import zlib

import numpy as np

from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File

_HEADER = struct.Struct("<8sII")
_MAGIC = b"HGTFRIDX"
_VERSION = 1
_END_BYTES = 4096  # from each end of a file, that go into its index's name


def released_offsets(file: File, expected_count: int) -> np.ndarray | None:
    """A file's offsets, or None unless the cache has a sound index of so many records."""
    store = Store()
    for name in _possible_names(store, file):
        offsets = _read_offsets(store, name)
        if offsets is not None and offsets[-1] == file.size and len(offsets) == expected_count + 1:
            return offsets
    return None


def _possible_names(store: Store, file: File) -> list[str]:
    """The names that a release may have given to the index of a file as it is now."""
    ends = file.read([0, max(0, file.size - _END_BYTES)], [_END_BYTES] * 2)
    key = os.fsencode(f"{os.path.basename(file.name)}/{file.size}/") + b"".join(ends)
    names = [_name_of(key + f"/{file.stamp.version}".encode())]

    # The first release left the file's time out, so its name may fit an earlier file too.
    name_without_time = _name_of(key)
    if _is_younger(f"{store.root}/{name_without_time}", file):
        names.append(name_without_time)
    return names


def _name_of(key: bytes) -> str:
    return f"tfrecord/{hashlib.sha256(key).hexdigest()[:32]}.idx"


def _is_younger(index_path: str, file: File) -> bool:
    """Whether an index came after a file's last change, by a time that no copy preserves."""
    try:
        return os.stat(index_path).st_ctime_ns >= os.stat(file.name).st_ctime_ns
    except OSError:
        return False


def _read_offsets(store: Store, name: str) -> np.ndarray | None:
    """Reads an index, or gives None if it is missing, damaged or of another version."""
    stored = store.read(name)
    if stored is None:
        return None
    content, _ = stored
    header = content[: _HEADER.size]
    body = content[_HEADER.size :]
    if not body or header != _HEADER.pack(_MAGIC, _VERSION, zlib.crc32(body)):
        return None
    return np.frombuffer(body, "<u8")
