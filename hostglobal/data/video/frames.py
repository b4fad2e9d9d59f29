"""`hg.video.open`, and the readables that give a video's frames.

A readable holds its file, and no more. Its track is the process's (scanning.py), so a readable is
cheap to make for each example, and to send to a worker.
"""

import abc
import collections
import contextlib
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import BadRecordError, ConfigError
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.lazy.readable import Readable, Selection, as_slices
from hostglobal.data.video import decoding, scanning
from hostglobal.data.video.track import Track
from hostglobal.io.storage import listing
from hostglobal.io.storage.files import File, ListedPath, PathLike, Stamp


def open(video: bytes | PathLike, *, size: int | tuple[int, int] | None = None) -> Lazy:
    """A video's frames in the order in which they are shown: `uint8[frames, height, width, 3]`.

    They are upright RGB. Slice the result before reading it: only the frames that are read are
    decoded, each from the key frame before it, and only those bytes are fetched.

    Args:
      video: The bytes, the path or the URL of an MP4, MOV, WebM, MKV or AVI file. Of several video
        streams, the first is taken.
      size: The height and width, or one side of a square, to which whole frames are resized.

    Raises:
      SourceError: It is no such video, is cut short or damaged, or has more than 4,194,304 frames,
        or 8,192 × 8,192 pixels in one. Damage within a frame is found when that is read.

    Example:
      >>> def clip(example, rng):
      ...     frames = hg.video.open(example["mp4"], size=224)
      ...     start = rng.integers(len(frames) - 15)
      ...     return {"video": frames[start : start + 16]}
    """
    resized = None if size is None else arguments.height_and_width(size)
    decoding.library()
    return Lazy(_WholeVideo(_file_of(video), resized))


def _file_of(video: Any) -> File:
    if isinstance(video, ListedPath):
        return video.file
    if isinstance(video, str | os.PathLike):
        return listing.one(video)
    if video is None:
        raise BadRecordError("the video is None. Mend or remove that example.")

    # Some formats keep a file's bytes as a flat array.
    is_flat_array = isinstance(video, np.ndarray) and video.ndim == 1 and video.dtype == np.uint8
    if not is_flat_array and not isinstance(video, bytes | bytearray | memoryview):
        raise ConfigError(
            f"video must be the bytes of a video file, a path or a URL, but is a "
            f'{type(video).__name__}. Pass the field that has it, such as example["mp4"] or '
            'example["video"]["bytes"].'
        )
    if not len(video):
        raise BadRecordError("the video has no bytes. Mend or remove that example.")
    return _InMemory(bytes(video))


class _InMemory(File):
    """The bytes of a file."""

    def __init__(self, content: bytes) -> None:
        super().__init__(Stamp(f"a video of {len(content):,} bytes", len(content), 0), False)
        self._content = content

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return [self._content[start : start + size] for start, size in zip(starts, sizes)]

    def reading(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return io.BytesIO(self._content)


class Frames(Readable):
    """Some frames of one video file. A subclass says which frame each of its indices stands for.

    Args:
      file: The video.
      shape: The number of indices, and the height and the width of what they give.
      is_resized: Whether frames are resized to that. Otherwise they must have it.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, file: File, shape: tuple[int, int, int], *, is_resized: bool) -> None:
        self.file = file
        self.name = file.name
        self.shape = (*shape, 3)
        self.waits_for_store = file.is_remote
        self._resized = shape[1:] if is_resized else None

    @abc.abstractmethod
    def frames_at(self, track: Track, indices: np.ndarray) -> np.ndarray:
        """The number of each index's frame."""

    def track(self) -> Track:
        return scanning.track_of(self.file)

    def read(self, selections: Sequence[Selection]) -> Iterable[np.ndarray]:
        track = self.track()
        results = [np.empty(tuple(map(len, selection)), self.dtype) for selection in selections]

        # A frame is decoded once, however many selections have a part of it.
        places = self._places(track, selections)
        cuts = [as_slices(selection[1:]) for selection in selections]
        for frame, pixels in decoding.pictures(self.file, track, sorted(places), self._resized):
            for number, row in places[frame]:
                results[number][row] = pixels[cuts[number]]
        return results

    def stored_bytes(self, selections: Sequence[Selection]) -> int:
        track = self.track()
        runs = decoding.runs_of(track, sorted(self._places(track, selections)))
        return sum(int(track.sizes[run.packets].sum()) for run in runs)

    def _places(
        self, track: Track, selections: Sequence[Selection]
    ) -> Mapping[int, list[tuple[int, int]]]:
        """For each frame that is wanted, the numbers of its selections, with its row in each."""
        places = collections.defaultdict(list)
        for number, selection in enumerate(selections):
            frames = self.frames_at(track, np.array(selection[0]))
            for row, frame in enumerate(frames.tolist()):
                places[frame].append((number, row))
        return places


class _WholeVideo(Frames):
    """All the frames of a video, by their numbers."""

    def __init__(self, file: File, resized: tuple[int, int] | None) -> None:
        # Bytes have no stamp by which the process could keep their track.
        self._own_track = scanning.scan(file) if isinstance(file, _InMemory) else None
        track = self._own_track or scanning.track_of(file)
        shape = (len(track.packets), *(resized or track.shape))
        super().__init__(file, shape, is_resized=resized is not None)

    def track(self) -> Track:
        return self._own_track or super().track()

    def frames_at(self, track: Track, indices: np.ndarray) -> np.ndarray:
        return indices

    # A transform may open one file anew for each example.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WholeVideo) and other._key() == self._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.file if self._own_track else self.file.stamp, self._resized
