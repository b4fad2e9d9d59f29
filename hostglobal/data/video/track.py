"""`Track`: all that must be known of a video to decode any of its frames, with no file open."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

MOST_PIXELS = 1 << 26  # of one frame: 8,192 × 8,192
MOST_FRAMES = 1 << 22  # 38 hours, at 30 a second


class Turn(NamedTuple):
    """What makes stored pixels upright, in this order."""

    transposes: bool = False
    flips_rows: bool = False
    flips_columns: bool = False


@dataclasses.dataclass(frozen=True)
class Track:
    """A video's packets, as PyAV's demuxer gives them, and the settings of its decoder.

    Attributes:
      codec: The decoder's name.
      settings: Attributes of PyAV's codec context, by their names.
      headers: The codec's own header, by the number of the packet from which it holds.
      stored_shape: The height and the width of a frame, before `turn`.
      turn: What the video asks a player to do.
      starts: Each packet's place in the file.
      sizes: Each packet's bytes.
      keys: The numbers of the key packets.
      key_frames: For each key, the first frame that is not shown before it.
      packets: Each frame's packet. An edit list may leave a packet with no frame.
      times: When each frame is shown, in units of `time_base`.
      time_base: Seconds.
    """

    codec: str
    settings: dict[str, Any]
    headers: dict[int, bytes | None]
    stored_shape: tuple[int, int]
    turn: Turn
    starts: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray
    key_frames: np.ndarray
    packets: np.ndarray
    times: np.ndarray
    time_base: Fraction

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of an upright frame."""
        height, width = self.stored_shape
        return (width, height) if self.turn.transposes else (height, width)

    @property
    def nbytes(self) -> int:
        arrays = [self.starts, self.sizes, self.keys, self.key_frames, self.packets, self.times]
        return sum(array.nbytes for array in arrays)

    def group_of(self, frame: int) -> int:
        """The last group from whose key a frame can be decoded."""
        group = int(self.keys.searchsorted(self.packets[frame], side="right")) - 1
        # In an open group, a frame that is shown before the key needs the group before too.
        if frame < self.key_frames[group]:
            group -= 1
        return max(0, group)
