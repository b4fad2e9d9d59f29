"""Reading the frames of videos, for a loader's `transform`. It needs the `video` extra."""

from hostglobal.data.video.frames import open

__all__ = ["open"]
