"""Notices a local file that was replaced by another of the same size and time of modification.

Container images do that, since they give every file one time. A cache key has a file's *stamp*,
which would then stay the same. The time at which the file's inode last changed, its ctime, cannot
be set, but nor can it be in a key: each host's copy has its own, and a `chmod` changes it. So a new
ctime only makes us read the file again, and the contents decide.

The cache keeps two kinds of entry for this, and works without them if it cannot be written:

- For each stamp, the *original*: the `crc` of the first contents that were seen with it, whether
  that `is_whole` or of some pieces, and their `ctime`. Those contents keep the plain stamp, and so
  the entries of earlier releases. Other contents get their checksum added to the stamp.
- For each list of files with their ctimes, what was added to each stamp, or null. So a warm start
  reads one entry, and no data.
"""

import functools
import random
from collections.abc import Sequence

from zlib_ng.zlib_ng import crc32

from hostglobal.io.cache import generations, preparation
from hostglobal.io.cache.entries import Kind, keep_if_writable, read_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage import background
from hostglobal.io.storage.files import File
from hostglobal.io.storage.local import LocalFile

KIND = Kind("contents")
_READ_WHOLE = 1 << 30  # bytes of all of a source's files, up to which all of them are read
_PIECES = 16  # of each file, if there are more
_PIECE_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_FILES_AT_ONCE = 16
_YEAR_2000 = 946_684_800 * 10**9  # an earlier time is a placeholder, such as 0 or 1980


def restamp(files: Sequence[File]) -> None:
    """Gives a new stamp to each of a source's files that has replaced another with its stamp.

    One whose stamp has changed though its contents have not gets its old one; see `generations`.
    Call it before putting their stamps in any key. A second call does nothing.
    """
    generations.restamp(files)
    unchecked = [file for file in files if isinstance(file, LocalFile) and not file.is_restamped]
    if not unchecked:
        return

    store = Store()
    may_write = store.may_be_writable() and not preparation.is_checking()
    name = KIND.name_of([[file.stamp, file.changed_ns] for file in unchecked])
    has_real_ctimes = all(map(_has_real_ctime, unchecked))
    listed = read_entry(store, name, KIND.version, None) if has_real_ctimes else None
    if listed is not None:
        checksums = listed.summary
    else:
        checksums = _compare_all(store, unchecked, may_write)
        if has_real_ctimes and may_write:
            stamps = [file.stamp for file in unchecked]
            keep_if_writable(store, name, KIND.version, checksums, stamps)

    for file, checksum in zip(unchecked, checksums):
        if checksum is not None:
            file.stamp = file.stamp._replace(version=f"{file.modified_ns}/{checksum:08x}")
        file.is_restamped = True


def _compare_all(store: Store, files: Sequence[LocalFile], may_write: bool) -> list[int | None]:
    """What `_compare` gives for each file."""
    is_small = sum(file.size for file in files) <= _READ_WHOLE

    # Each process takes them in an order of its own, so that hosts share the work.
    shuffled = random.SystemRandom().sample(files, len(files))
    compare = functools.partial(_compare, store, source_is_small=is_small, may_write=may_write)
    checksums = dict(zip(shuffled, background.in_parallel(compare, shuffled, _FILES_AT_ONCE)))
    return [checksums[file] for file in files]


def _compare(
    store: Store, file: LocalFile, *, source_is_small: bool, may_write: bool
) -> int | None:
    """The checksum of a file that differs from the original of its stamp, or else None."""
    name = KIND.name_of(file.stamp)
    entry = read_entry(store, name, KIND.version)
    if entry is None:
        if may_write:
            _keep_original(store, name, file, source_is_small)
        return None

    original = entry.summary
    if original["ctime"] == file.changed_ns and _has_real_ctime(file):
        return None
    checksum = _checksum(file, original["is_whole"])
    return None if checksum == original["crc"] else checksum


def _has_real_ctime(file: LocalFile) -> bool:
    """A read-only image, such as a SquashFS, gives the placeholder for the ctime too."""
    return file.changed_ns >= _YEAR_2000


def _checksum(file: LocalFile, is_whole: bool) -> int:
    """The CRC-32 of all of a file, or of evenly spread pieces, with its start and its end."""
    checksum = 0
    if is_whole or file.size <= _PIECES * _PIECE_BYTES:
        with file.reading() as stream:
            for chunk in iter(functools.partial(stream.read, _CHUNK_BYTES), b""):
                checksum = crc32(chunk, checksum)
        return checksum

    last_start = file.size - _PIECE_BYTES
    starts = [last_start * number // (_PIECES - 1) for number in range(_PIECES)]
    for piece in file.read(starts, [_PIECE_BYTES] * _PIECES):
        checksum = crc32(piece, checksum)
    return checksum


def _keep_original(store: Store, name: str, file: LocalFile, source_is_small: bool) -> None:
    """Notes a file's contents as the first that were seen with its stamp."""
    # A placeholder says nothing of the contents. But with no ctime, we would read at every start.
    is_suspect = file.modified_ns < _YEAR_2000 and _has_real_ctime(file)
    is_whole = source_is_small or is_suspect
    original = {"crc": _checksum(file, is_whole), "is_whole": is_whole, "ctime": file.changed_ns}
    keep_if_writable(store, name, KIND.version, original, file.stamp)
