"""Checks that a container is whole, from the sizes that its parts state.

FFmpeg is made to play whatever is left of a file. It ends early at a cut, and in Matroska it skips
what is damaged, so that all later frames get other numbers. It reports neither to its caller.
"""

import struct
from typing import NamedTuple

from hostglobal.base.errors import BadRecordError
from hostglobal.io.storage.files import File, SeekableFile

_MP4_STARTS = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")
_MATROSKA_START = bytes.fromhex("1a45dfa3")

# Matroska's elements, by their ids. Blocks lie in groups or clusters, and those in a segment.
_HOLDERS_OF_BLOCKS = {0x18538067, 0x1F43B675, 0xA0}
_IN_FILES = {0x1A45DFA3, 0xEC, 0xBF}
_IN_SEGMENTS = {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
_IN_CLUSTERS = {0xE7, 0x5854, 0xA7, 0xAB, 0xA3}
_IN_GROUPS = {0xA1, 0x75A1, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2, 0x8E}
_ELEMENTS = _HOLDERS_OF_BLOCKS | _IN_FILES | _IN_SEGMENTS | _IN_CLUSTERS | _IN_GROUPS


class Container(NamedTuple):
    """A file's kind.

    Attributes:
      format: FFmpeg's name for it.
      header: The start and the size of a box that lists all the packets, if it has one.
      fragment_bytes: In an MP4 whose fragments each list their own packets, the bytes of those.
    """

    format: str
    header: tuple[int, int] | None = None
    fragment_bytes: int = 0


def damaged(file: File, problem: str) -> BadRecordError:
    return BadRecordError(f"{file.name} is damaged: {problem}. Write or copy the video again.")


def checked_container(file: File, stream: SeekableFile) -> Container:
    """The kind of a video that is whole. No other kind reaches FFmpeg, since some name URLs."""
    head = stream.read(12)
    if head[4:8] in _MP4_STARTS:
        return _checked_mp4(file, stream)
    if head.startswith(_MATROSKA_START):
        _check_matroska(file, stream)
        return Container("matroska")
    if head.startswith(b"RIFF") and head[8:] == b"AVI ":
        _check_ends_within(file, 8 + int.from_bytes(head[4:8], "little"))
        return Container("avi")
    raise BadRecordError(
        f"{file.name} starts with {head!r}, and is no MP4, MOV, WebM, MKV or AVI. Copy a video of "
        "another kind into one of those, as with `ffmpeg -i IN -c copy OUT.mp4`."
    )


def _check_ends_within(file: File, stop: int) -> None:
    if stop > file.size:
        raise damaged(file, f"it is cut short, with {file.size:,} of at least {stop:,} bytes")


def _checked_mp4(file: File, stream: SeekableFile) -> Container:
    """Steps over the boxes at the top of an MP4. Each starts with its size and its type."""
    boxes: dict[bytes, tuple[int, int]] = {}  # the start and the size of the first of each type
    media_bytes = 0
    start = 0
    while start + 8 <= file.size:
        stream.seek(start)
        header = stream.read(16).ljust(16, b"\xff")
        size, box, long_size = struct.unpack(">I4sQ", header)
        header_bytes = 8
        if size == 1:
            size = long_size
            header_bytes = 16
        elif size == 0:
            size = file.size - start

        # Cameras append notes of their own. No frame lies there if the index has been found, and
        # each of its packets is checked against the file's size.
        is_trailer = {b"moov", b"mdat"} <= boxes.keys() and box not in (b"moof", b"mdat")
        if is_trailer and b"moof" not in boxes and not 8 <= size <= file.size - start:
            break
        if size < 8:
            raise damaged(file, f"the box at byte {start:,} has a size of {size}")
        _check_ends_within(file, start + size)
        boxes.setdefault(box, (start, size))
        if box == b"mdat":
            media_bytes += size - header_bytes
        start += size

    if b"moov" not in boxes:
        raise damaged(file, "it has no index of its frames, as when a recording is not closed")
    if b"moof" in boxes:
        return Container("mov", fragment_bytes=media_bytes)
    return Container("mov", header=boxes[b"moov"])


def _check_matroska(file: File, stream: SeekableFile) -> None:
    """Steps over every element down to the blocks. Each starts with its id and its size."""
    start = 0
    while start < file.size:
        stream.seek(start)
        header = stream.read(12).ljust(12, b"\xff")

        # Each of those numbers has one byte more than it has leading zero bits.
        id_bytes = 9 - header[0].bit_length()
        element = int.from_bytes(header[:id_bytes])
        if element not in _ELEMENTS or not header[id_bytes]:
            raise damaged(file, f"what lies at byte {start:,} is no part of a video")
        size_bytes = 9 - header[id_bytes].bit_length()
        unknown_size = (1 << 7 * size_bytes) - 1  # as a live recording states it
        size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown_size

        start += id_bytes + size_bytes
        is_entered = element in _HOLDERS_OF_BLOCKS
        _check_ends_within(file, start if is_entered and size == unknown_size else start + size)
        if not is_entered:
            start += size
