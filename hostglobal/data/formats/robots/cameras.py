"""The pictures of a camera, which are frames of a video, or image files inside Parquet."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import BadRecordError, SourceError
from hostglobal.data.lazy.readable import Readable, Selection, as_slices
from hostglobal.data.media.picture import Box, Picture
from hostglobal.data.video.frames import Frames
from hostglobal.data.video.track import Track
from hostglobal.io.storage.files import File

TOLERANCE = 1e-4  # seconds between a frame and its timestamp, which is LeRobot's own default
LONGER_VIDEOS = "longer-videos"
_ANY_LENGTH = 1 << 40


class Camera(NamedTuple):
    """A camera's key, the height and width of what it gives, and whether that takes resizing."""

    key: str
    shape: tuple[int, int]
    is_resized: bool

    def check_shape(self, name: str, stored_shape: tuple[int, int]) -> None:
        """Raises unless something that is called `name` has pictures of the stated shape."""
        if not self.is_resized and stored_shape != self.shape:
            raise SourceError(
                f"{name} has a height and width of {stored_shape}, but meta/info.json gives "
                f"{self.shape} for {self.key!r}. Mend that, or pass size= to resize all pictures."
            )


class Ending(NamedTuple):
    """When a video file must end, by the episodes that the metadata puts in it.

    Attributes:
      last_row: The earliest time that the last of their rows can have.
      stop: The time from which it may have no frame, or infinity if that is not known.
    """

    last_row: float
    stop: float


class EpisodeVideo(Frames):
    """An episode in a video. Its index i is the frame that is shown i / fps after `start`."""

    def __init__(
        self, camera: Camera, file: File, start: float, fps: float, ending: Ending
    ) -> None:
        super().__init__(file, (_ANY_LENGTH, *camera.shape), is_resized=camera.is_resized)
        self._camera = camera
        self._start = start
        self._fps = fps
        self._ending = ending

    def frames_at(self, track: Track, indices: np.ndarray) -> np.ndarray:
        self._camera.check_shape(self.name, track.shape)
        tick = float(track.time_base)
        wanted = self._start + indices / self._fps

        # The nearest frame is the first at or after the wanted time, or the one before it.
        ticks = np.clip(np.ceil(wanted / tick), track.times[0], track.times[-1])
        later = track.times.searchsorted(ticks.astype(track.times.dtype))
        earlier = np.maximum(later - 1, 0)
        is_earlier = wanted - track.times[earlier] * tick < track.times[later] * tick - wanted
        frames: np.ndarray = np.where(is_earlier, earlier, later)

        # A container rounds times to its ticks. If those are whole frames, it has not had to.
        shown = track.times[frames] * tick
        rounding = tick / 2 if tick * self._fps < 0.25 else 0
        is_missed = np.abs(shown - wanted) > TOLERANCE + rounding
        if is_missed.any():
            row = is_missed.argmax()
            raise SourceError(
                f"{self.name} has no frame at {wanted[row]:.4f} s, where the dataset's timestamps "
                f"put one. The nearest is at {shown[row]:.4f} s. Copy the dataset again, or encode "
                f"that video with a frame for each row, at {self._fps} a second."
            )
        self._check_ending(float(track.times[-1]) * tick)
        return frames

    def _check_ending(self, last_shown: float) -> None:
        """Another episode's video has frames at the same times, and only its length shows that."""
        slack = 0.1 / self._fps
        if last_shown < self._ending.last_row - slack:
            raise SourceError(
                f"{self.name} has its last frame at {last_shown:.4f} s, but the dataset has rows "
                f"for it up to {self._ending.last_row:.4f} s. Copy the dataset again."
            )
        if last_shown > self._ending.stop - slack:
            raise SourceError(
                f"{self.name} has frames up to {last_shown:.4f} s, but its episodes end before "
                f"{self._ending.stop:.4f} s, so it may be the video of others. Copy the dataset "
                f'again; or if rows were left out on purpose, pass allow="{LONGER_VIDEOS}".'
            )

    # Each fetch makes its own, and a task may have several.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EpisodeVideo) and other._key() == self._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.file.stamp, self._camera, self._start, self._fps, self._ending


class StoredImage(Readable):
    """One image file. Its `content` is a buffer of Arrow's, so that no unused image is copied."""

    dtype = np.dtype(np.uint8)

    def __init__(self, camera: Camera, content: Any, name: str) -> None:
        self.shape = (*camera.shape, 3)
        self.name = name
        self._camera = camera
        self._content = content

    def read(self, selections: Sequence[Selection]) -> Iterable[np.ndarray]:
        if self._content is None:
            raise SourceError(f"{self.name} has no bytes. Write the dataset with its images in it.")
        try:
            picture = Picture(self._content.to_pybytes())
            self._camera.check_shape(self.name, (picture.height, picture.width))
            if self._camera.is_resized:
                whole = Box(top=0, bottom=picture.height, left=0, right=picture.width)
                pixels = picture.resized(whole, self._camera.shape, is_mirrored=False)
            else:
                pixels = picture.whole()
        except BadRecordError as error:
            raise SourceError(f"in {self.name}, {error}") from None
        return [pixels[as_slices(selection)] for selection in selections]
