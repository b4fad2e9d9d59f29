"""Decoding no more of a JPEG than is needed: at a smaller scale, and only down to some row.

No library with wheels skips the rows above a region or the columns beside it. But a decoder stops
at the height that the header states, so a copy with a lesser height saves the rows below.
"""

import re

import numpy as np

from hostglobal.base.extras import require

_SEQUENTIAL_FRAMES, _RESTARTS, _SCAN, _END = (0xC0, 0xC1), 0xDD, 0xDA, b"\xff\xd9"
# Of libjpeg's warnings: those after which pixels are made up, and one that follows the last row.
_DAMAGE = re.compile(
    "(?i)premature end|bad (huffman|arithmetic) code|instead of RST|marker 0xd[0-7]"
)
_ONLY_MORE_DATA = "extraneous bytes before marker 0xd9"
_CONTEXT_ROWS = 4  # below a row, which the upsampling of its colours looks at
_LEAST_SHRUNK = 64  # pixels of a side. With fewer, two of the decoder's scales give one size


def shrink_for(step: float, shorter_side: int) -> int:
    """By how much the decoder may scale down, if one pixel is wanted for each `step` of them."""
    fitting = (n for n in (8, 4, 2) if n <= step and shorter_side >= _LEAST_SHRUNK)
    return next(fitting, 1)


def check_whole(data: bytes) -> None:
    """The decoder would fill what is missing with grey. A thumbnail's end does not count."""
    if data.rfind(_END, _places(data)[1]) < 0:
        raise ValueError("it is cut short")


def decode(data: bytes, size: tuple[int, int], rows: int, shrink: int) -> np.ndarray | None:
    """None if Pillow must do it, as for a rare sampling of colours. Damage that shows raises."""
    width, height = size
    frame, rows = _places(data)[0], max(rows + _CONTEXT_ROWS * shrink, _LEAST_SHRUNK)
    if frame is not None and rows < height:
        data, height = b"".join([data[: frame + 5], rows.to_bytes(2), data[frame + 7 :]]), rows
    pixels = np.empty((-(-height // shrink), -(-width // shrink), 3), np.uint8)
    least = {"min_height": len(pixels), "min_width": pixels.shape[1]} if shrink > 1 else {}
    try:
        require("simplejpeg", extra="images").decode_jpeg(data, buffer=pixels, **least)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise
        if _ONLY_MORE_DATA not in str(error):
            return None
    return pixels


def _places(data: bytes) -> tuple[int | None, int]:
    """Of the frame's header, if it is sequential and has no restarts; and of the first scan."""
    at, frame, has_restarts = 2, None, False
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 3 and data[at + 1] != _SCAN:
        if data[at + 1] in _SEQUENTIAL_FRAMES:
            frame = at
        has_restarts |= data[at + 1] == _RESTARTS
        is_filler = data[at + 1] in (0, 0xFF)
        at += 1 if is_filler else 2 + int.from_bytes(data[at + 2 : at + 4])
    return None if has_restarts else frame, at
