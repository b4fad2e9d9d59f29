"""`lerobot`: a LeRobot dataset, with an example for each frame.

The frames are the rows of Parquet files, and so this is a view of our Parquet dataset. It adds the
task's text, and a `Lazy` for each camera. No video is read until one of those is.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.arguments import Positive
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import SourceError, suggest
from hostglobal.base.extras import require
from hostglobal.base.trees import HostText
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.columns import Column, top_key
from hostglobal.data.examples.containers import Columns, Unstacked
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.parquet import ParquetFormat
from hostglobal.data.formats.arrow.values import joined
from hostglobal.data.formats.robots.cameras import (
    LONGER_VIDEOS,
    Camera,
    Ending,
    EpisodeVideo,
    StoredImage,
)
from hostglobal.data.formats.robots.episodes import CHECKED_COLUMNS, Expected, in_order_of_rows
from hostglobal.data.formats.robots.metadata import Metadata, malformed
from hostglobal.data.formats.robots.stats import StoredStats
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.lazy.pieces import Slab
from hostglobal.data.series import Series
from hostglobal.data.view import View, ViewShard
from hostglobal.io.cache.blocks import BlockCache
from hostglobal.io.storage import background
from hostglobal.io.storage.files import PathLike
from hostglobal.io.storage.ranges import read_ranges

_SAMPLED_BYTES = 4096  # from the middle of a video
_CHECKED_VIDEOS = 3  # of each camera, before training
_PLAIN_DTYPE = re.compile(r"(u?int|b?float)\d*|double|bool|(large_)?string")


def lerobot(
    path: PathLike,
    *,
    columns: Sequence[str] | None = None,
    size: Positive | tuple[Positive, Positive] | None = None,
    allow: str | Sequence[str] | None = None,
) -> Dataset:
    """A source of the frames of a LeRobot dataset, of version 2.0, 2.1 or 3.0.

    An example has the keys and values that `LeRobotDataset` gives, so floats are float32, integers
    are int64, and `task` is text, which stays on the host. But each camera is a `Lazy` of
    `uint8[height, width, 3]`. The source and its views have the dataset's `fps` and `stats`.

    Args:
      path: The folder that has `meta/info.json`; local, or a URL.
      columns: The keys to give; all by default. No video of another camera is needed.
      size: The height and width, or one side of a square, to which whole pictures are resized.
      allow: `"longer-videos"` accepts a video that goes on after the last of its episodes.

    Raises:
      SourceError: A file is missing or damaged, episodes or videos disagree with their metadata, or
        a frame is not where its timestamp says.

    Example:
      >>> def chunks_of_actions(path):
      ...     frames = hg.sources.lerobot(path, size=224)
      ...     return frames.windows({"action": range(50)}, by="episode_index", edge="pad")
    """
    resized = None if size is None else arguments.height_and_width(size)
    allows_longer = LONGER_VIDEOS in arguments.allowed(allow, [LONGER_VIDEOS])
    names = arguments.names("columns", columns)
    return RobotDataset(Metadata(path), names, resized, allows_longer=allows_longer)


class _RobotShard(ViewShard["RobotDataset"]):
    """The frames of one Parquet file."""

    __slots__ = ()

    @property
    def key(self) -> Key | None:
        key = self.source.key
        return key and key.then(self.dataset.what_is_added_to(self.number))

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        dataset = self.dataset
        stored = [name for name in names if top_key(name, dataset.columns) in dataset.plain_columns]
        texts = [name for name in names if name in dataset.texts]
        others = [name for name in names if name not in stored and name not in texts]

        read = self.source.read_columns([*stored, *(f"{name}_index" for name in texts)])
        columns = {name: read[name]._replace(values=_cast(read[name].values)) for name in stored}
        for name in texts:
            indices = read[f"{name}_index"]
            values = map(dataset.texts[name].__getitem__, indices.values.tolist())
            columns[name] = Column(np.fromiter(values, object, self.examples), indices.is_null)
        if others:
            columns |= super().read_columns(others)
        return columns


class RobotDataset(View, Series):
    """The rows of a dataset's Parquet files, with their texts and their cameras.

    Attributes:
      fps: Its frames in a second.
      stats: Of its columns.
      columns: An example's keys.
      plain_columns: Those that are as the Parquet files have them.
      texts: For those that are texts, such as `task`, each text by its index.
    """

    shard_type = _RobotShard

    def __init__(
        self,
        metadata: Metadata,
        columns: list[str] | None,
        resized: tuple[int, int] | None,
        *,
        allows_longer: bool,
    ) -> None:
        self.fps = metadata.fps
        self.stats = StoredStats(metadata)
        kinds = _kinds_of_columns(metadata, columns)
        self.columns = list(kinds)

        def of_kind(kind: str) -> list[str]:
            return [name for name in kinds if kinds[name] == kind]

        def camera(key: str) -> Camera:
            return Camera(key, resized or metadata.picture_shape(key), resized is not None)

        self.plain_columns = of_kind("plain")
        self.texts = {name: metadata.texts(name) for name in of_kind("text")}
        self._video_cameras = list(map(camera, of_kind("video")))
        self._image_cameras = list(map(camera, of_kind("image")))
        if self._video_cameras:
            require("av", extra="video")
        if self._image_cameras:
            require("PIL", extra="images")

        episodes = metadata.episodes(of_kind("video"))
        text_indices = {f"{name}_index": texts for name, texts in self.texts.items()}
        stored = [*self.plain_columns, *of_kind("image"), *CHECKED_COLUMNS, *text_indices]
        self._rows = BlockDataset(ParquetFormat(episodes.rows.files, list(dict.fromkeys(stored))))
        skips_no_frame = Expected(episodes, self.fps, text_indices).check(self._rows)

        super().__init__([self._rows])
        self._episodes = episodes
        self._episode_order, self._episode_bounds = in_order_of_rows(episodes)
        self.schema = dataclasses.replace(self.schema, columns=self.columns)
        self._endings = {
            camera: self._endings_of(camera, skips_no_frame, allows_longer)
            for camera in episodes.videos
        }

    def _endings_of(
        self, camera: str, skips_no_frame: np.ndarray, allows_longer: bool
    ) -> np.ndarray:
        """A row with the values of an `Ending`, for each of a camera's files."""
        stored, starts, stops = self._episodes.videos[camera]
        lengths = self._episodes.lengths

        # Version 2 states no stop. Its video has a frame for each row, unless rows were dropped.
        stops = np.where(np.isinf(stops) & skips_no_frame, lengths / self.fps, stops)
        if allows_longer:
            stops = np.full(len(stops), np.inf)

        by_episode = np.column_stack([starts + (lengths - 1) / self.fps, stops])
        by_file = np.zeros((len(stored.files), 2))
        np.maximum.at(by_file, stored.file_numbers, by_episode)
        return by_file

    # No window leaves its episode.

    def has_gap_between(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        earlier_episodes = self._episode_stops.searchsorted(earlier, side="right")
        later_episodes = self._episode_stops.searchsorted(later, side="right")
        return np.asarray(earlier_episodes != later_episodes)

    def has_gap_at_joint(self, index: int, other: Series | None, other_index: int) -> bool:
        if other is not self:
            return True
        return bool(self.has_gap_between(np.array([index]), np.array([other_index]))[0])

    @functools.cached_property
    def _episode_stops(self) -> np.ndarray:
        """The index after each episode's last, in the order of the rows."""
        return np.cumsum(self._episodes.lengths[self._episode_order])

    # Reading.

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        if self._image_cameras:
            stored = self._rows_with_images(indices)
        else:
            stored = self._rows.fetch(indices, epochs).tree

        columns = {name: _cast(stored[name]) for name in self.plain_columns}
        for camera in self._image_cameras:
            columns[camera.key] = stored[camera.key]
        for camera in self._video_cameras:
            columns[camera.key] = self._frames(camera, stored["episode_index"], stored["timestamp"])
        for name, texts in self.texts.items():
            text_indices = stored[f"{name}_index"].tolist()
            columns[name] = Unstacked(HostText(texts[index]) for index in text_indices)
        return Columns({name: columns[name] for name in self.columns}, len(indices))

    def _frames(self, camera: Camera, episodes: np.ndarray, seconds: np.ndarray) -> Unstacked:
        """A camera's picture at each of some times, in the episodes with these indices."""
        numbers = self._episodes.indices.searchsorted(episodes).tolist()
        videos = {number: self._video_of(camera, number) for number in set(numbers)}
        frames = np.round(seconds.astype(np.float64) * self.fps).astype(np.int64).tolist()
        whole_picture = tuple(map(range, (*camera.shape, 3)))
        return Unstacked(
            Lazy(Slab(videos[number], (range(frame, frame + 1), *whole_picture), kept=(1, 2, 3)))
            for number, frame in zip(numbers, frames)
        )

    def _video_of(self, camera: Camera, episode_number: int) -> EpisodeVideo:
        stored, starts, _ = self._episodes.videos[camera.key]
        file_number = stored.file_numbers[episode_number]
        start = float(starts[episode_number])
        ending = Ending(*self._endings[camera.key][file_number].tolist())
        return EpisodeVideo(camera, stored.files[file_number], start, self.fps, ending)

    def _rows_with_images(self, indices: np.ndarray) -> dict[str, Any]:
        """The stored columns, with a `Lazy` for each image. Windows drop most of those unread."""
        blocks = self._rows.blocks.decoded
        assert isinstance(blocks, BlockCache)
        images = {camera.key: Unstacked([None] * len(indices)) for camera in self._image_cameras}
        shards, numbers = self.locate(indices)
        pieces = []
        for block, places, rows in blocks.pick(indices):
            pieces.append((block.drop_columns(list(images)).take(rows), places))
            file = self._rows.extents[shards[places[0]]].file
            for camera in self._image_cameras:
                contents = _image_files_in(block, camera.key, str(file))
                for place, row in zip(places.tolist(), rows.tolist()):
                    name = f"{camera.key!r} of record {numbers[place]} of {file}"
                    image = StoredImage(camera, contents[row].as_buffer(), name)
                    images[camera.key][place] = Lazy(image)
        return {**joined(pieces).tree, **images}

    # Its keys and digests.

    def what_is_added_to(self, shard: int) -> list[Any]:
        """JSON of all that a shard's examples depend on, beside their Parquet file."""
        numbers = self._episode_order[self._episode_bounds[shard] : self._episode_bounds[shard + 1]]
        added: list[Any] = ["runs end with episodes", self._outline_digest]
        for stored, starts, _ in self._episodes.videos.values():
            file_numbers = dict.fromkeys(stored.file_numbers[numbers].tolist())
            added.append([stored.files[number].stamp for number in file_numbers])
            if len(numbers) > 1 or starts[numbers[0]]:
                added.append(digest_of_arrays([stored.file_numbers[numbers], starts[numbers]]))
        return added

    @functools.cached_property
    def _outline_digest(self) -> str:
        texts = {name: sorted(texts.items()) for name, texts in self.texts.items()}
        cameras = sorted([*self._video_cameras, *self._image_cameras])
        return digest_of(["lerobot", sorted(self.columns), float(self.fps), cameras, texts])

    @property
    def identity(self) -> Identity:
        derived = self._rows.identity.derived([self._outline_digest, self._videos_digest])
        return dataclasses.replace(derived, content_digest=lambda: self._content_digest)

    @functools.cached_property
    def _videos_digest(self) -> str:
        """Of the size of each episode's videos, and where it starts in them."""
        arrays = []
        for _, (stored, starts, _) in sorted(self._episodes.videos.items()):
            sizes = np.array([file.size for file in stored.files], np.int64)
            arrays += [sizes[stored.file_numbers], starts]
        return digest_of_arrays(arrays)

    @functools.cached_property
    def _content_digest(self) -> str:
        """Of some rows, and of stored bytes of some videos, which no decoder's version changes.

        A loader asks for it before its first step, so this is also when a few videos are checked.
        """
        self._check_some_videos()
        ranges = []
        for _, videos in sorted(self._episodes.videos.items()):
            for number in sampled_indices(len(videos.stored.files)):
                file = videos.stored.files[number]
                ranges.append((file, max(0, file.size - _SAMPLED_BYTES) // 2, _SAMPLED_BYTES))
        return digest_of_examples([self._rows.identity.content_digest(), *read_ranges(ranges)])

    def _check_some_videos(self) -> None:
        """Raises unless the last episodes of some videos start and end on frames of theirs."""
        episode_ends = np.zeros_like(self._episodes.lengths)
        episode_ends[self._episode_order] = self._episode_stops

        to_check = []
        for camera in self._video_cameras:
            stored = self._episodes.videos[camera.key].stored
            for file_number in sampled_indices(len(stored.files), _CHECKED_VIDEOS):
                number = np.flatnonzero(stored.file_numbers == file_number)[-1]
                indices = episode_ends[number] - np.array([self._episodes.lengths[number], 1])
                seconds = self._rows.fetch(indices, np.zeros_like(indices)).tree["timestamp"]
                frames = np.round(seconds.astype(np.float64) * self.fps)
                to_check.append((self._video_of(camera, number), frames))

        def check(video_and_frames: tuple[EpisodeVideo, np.ndarray]) -> None:
            video, frames = video_and_frames
            video.frames_at(video.track(), frames)

        list(background.in_parallel(check, to_check, at_once=8))


def _kinds_of_columns(metadata: Metadata, wanted: list[str] | None) -> Mapping[str, str]:
    """For each key of an example, whether it is "plain", a "video", an "image" or a "text"."""
    kinds = {}
    for name, feature in metadata.features.items():
        kinds[name] = feature["dtype"] if feature["dtype"] in ("video", "image") else "plain"
    kinds["task"] = "text"
    if "subtask_index" in kinds and "meta/subtasks.parquet" in metadata.listing:
        kinds["subtask"] = "text"

    for name in wanted or ():
        if name not in kinds:
            raise SourceError(f"{metadata.folder} has no column {name!r}. {suggest(name, kinds)}")

    # A camera whose dtype is misspelled would else be looked for in the Parquet files.
    for name in wanted or kinds:
        if kinds[name] != "plain":
            continue
        dtype = metadata.features[name]["dtype"]
        shape = metadata.features[name].get("shape")
        has_picture_shape = isinstance(shape, list) and len(shape) == 3
        if has_picture_shape and not _PLAIN_DTYPE.fullmatch(str(dtype)):
            problem = (
                f'{name!r} has the dtype {dtype!r:.60}, and not "video", "image" or a number\'s'
            )
            raise malformed(metadata.info_file, problem)
    return {name: kinds[name] for name in wanted or kinds}


def _image_files_in(block: Any, key: str, file: str) -> Any:
    """The Arrow array of the bytes of a column of Hugging Face's images."""
    column = block[key]
    if "bytes" not in getattr(column.type, "names", ()):
        raise SourceError(
            f"{key!r} of {file} is of the type {column.type}, and has no image files. Mend its "
            "dtype in meta/info.json, or leave it out with columns=."
        )
    return column.field("bytes")


def _cast(column: Any) -> Any:
    """A column, or a value in one, with the dtypes that PyTorch gives to Python's numbers."""
    if isinstance(column, list):
        return type(column)(map(_cast, column))
    if not isinstance(column, np.ndarray | np.generic):
        return column
    if isinstance(column, np.ndarray) and column.dtype == object:
        return np.fromiter(map(_cast, column), object, len(column))
    if column.dtype.kind == "f":
        return column.astype(np.float32, copy=False)
    if column.dtype.kind in "iu" and np.can_cast(column.dtype, np.int64):
        return column.astype(np.int64, copy=False)
    return column
