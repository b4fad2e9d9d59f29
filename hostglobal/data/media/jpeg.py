"""Decoding no more of a JPEG than is needed: at a smaller scale, and only down to some row.

No library with wheels skips the rows above a region or the columns beside it. But a decoder stops
at the height that the header states, so a copy with a lesser height saves the rows below.
"""

import math
import re

import numpy as np

from hostglobal.base.extras import require

# A JPEG is a series of segments. Each has 0xFF, a marker, two bytes of length, and its content.
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_RESTART_INTERVAL = 0xDD
_START_OF_SCAN = 0xDA
_FILLERS = (0x00, 0xFF)  # after 0xFF, these start no segment
_END_OF_IMAGE = b"\xff\xd9"
_HEIGHT_OFFSET = 5  # of its two bytes, in a frame's segment

# Of libjpeg's warnings: those after which pixels are made up, and one that follows the last row.
_DAMAGE = re.compile(
    "(?i)premature end|bad (huffman|arithmetic) code|instead of RST|marker 0xd[0-7]"
)
_ONLY_MORE_DATA = "extraneous bytes before marker 0xd9"

_CONTEXT_ROWS = 4  # below a row, which the upsampling of its colours looks at
_LEAST_SHRUNK = 64  # pixels of a side. With fewer, two of the decoder's scales give one size


def shrink_for(step: float, shorter_side: int) -> int:
    """By how much the decoder may scale down, if one pixel is wanted for each `step` of them."""
    if shorter_side >= _LEAST_SHRUNK:
        for shrink in (8, 4, 2):
            if shrink <= step:
                return shrink
    return 1


def check_whole(data: bytes) -> None:
    """Raises if the file is cut short. The decoder would fill what is missing with grey."""
    _, first_scan = _find_segments(data)
    # An end that comes before the scan is a thumbnail's.
    if data.rfind(_END_OF_IMAGE, first_scan) < 0:
        raise ValueError("it is cut short")


def decode(data: bytes, size: tuple[int, int], rows: int, shrink: int) -> np.ndarray | None:
    """Decodes at least the first `rows` rows to RGB, at 1/`shrink` of their size.

    Returns None if Pillow must do it, as for a rare sampling of colours. Damage that shows raises.
    """
    width, height = size
    frame, _ = _find_segments(data)
    rows = max(rows + _CONTEXT_ROWS * shrink, _LEAST_SHRUNK)
    if frame is not None and rows < height:
        height = rows
        offset = frame + _HEIGHT_OFFSET
        data = b"".join([data[:offset], height.to_bytes(2), data[offset + 2 :]])

    shrunk_height = math.ceil(height / shrink)
    shrunk_width = math.ceil(width / shrink)
    # The decoder takes no scale, but picks the smallest one that gives at least this size.
    least_size = {"min_height": shrunk_height, "min_width": shrunk_width} if shrink > 1 else {}
    # With a buffer of our own, the pixels survive a warning, which the decoder raises.
    pixels = np.empty((shrunk_height, shrunk_width, 3), np.uint8)
    try:
        require("simplejpeg", extra="images").decode_jpeg(data, buffer=pixels, **least_size)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise
        if _ONLY_MORE_DATA not in str(error):
            return None
    return pixels


def _find_segments(data: bytes) -> tuple[int | None, int]:
    """The offsets of the frame's header and of the first scan.

    The first is None unless the height may be lessened: the frame is sequential, with no restarts.
    """
    frame = None
    has_restarts = False
    offset = data.find(b"\xff", 2)  # after the marker that starts the file
    while 0 <= offset < len(data) - 3:
        marker = data[offset + 1]
        if marker == _START_OF_SCAN:
            break
        if marker in _SEQUENTIAL_FRAMES:
            frame = offset
        elif marker == _RESTART_INTERVAL:
            has_restarts = True

        if marker in _FILLERS:
            offset += 1
        else:
            offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
        offset = data.find(b"\xff", offset)

    if has_restarts:
        frame = None
    return frame, offset
