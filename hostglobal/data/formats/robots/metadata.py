"""What a LeRobot dataset says of itself in its folder `meta/`, and the files that this names.

Version 2 has a Parquet file and a video for each episode, and lists the episodes as JSON lines.
Version 3 puts many episodes into each file, and lists them in Parquet, with the time at which each
starts in its video. Both become `Episodes`, which has an array for each fact.

Files are only ever taken from one listing of the folder, so no name in the metadata can leave it.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError, summarise
from hostglobal.data.examples.columns import joined
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.parquet import ParquetFormat
from hostglobal.data.formats.json_parser import parse_json
from hostglobal.io.storage import listing
from hostglobal.io.storage.files import File, MissingError, PathLike

INFO = "meta/info.json"
_VERSIONS = {"v2.0": 2, "v2.1": 2, "v3.0": 3}
_PLAIN_FIELD = re.compile(r"\{\w+(:0?\d?d)?\}")  # str.format could do far more than these do
_PANDAS_INDEX = "__index_level_0__"


class Stored(NamedTuple):
    """Where something of each episode lies.

    Attributes:
      files: In the order of their first episodes.
      file_numbers: Each episode's.
    """

    files: list[File]
    file_numbers: np.ndarray


class Videos(NamedTuple):
    """One camera's videos, and the seconds at which each episode starts and stops in its own."""

    stored: Stored
    starts: np.ndarray
    stops: np.ndarray


class Episodes(NamedTuple):
    """The episodes, in order.

    Attributes:
      listed_in: The name of what lists them.
      indices: Each one's `episode_index`.
      lengths: Its frames.
      first_indices: The `index` of its first frame, if the version states that.
      rows: The Parquet files.
      videos: By camera.
    """

    listed_in: str
    indices: np.ndarray
    lengths: np.ndarray
    first_indices: np.ndarray | None
    rows: Stored
    videos: dict[str, Videos]


class Metadata:
    """A dataset's folder, with what `meta/info.json` says of it."""

    def __init__(self, path: PathLike) -> None:
        self.folder = listing.shown(path).rstrip("/")
        self.listing = listing.below(path)
        if INFO not in self.listing:
            raise MissingError(
                f"{self.folder} has no {INFO}, so it is no LeRobot dataset. Name the folder that "
                "has meta/ and data/; on the hub, that is hf://datasets/OWNER/NAME."
            )
        self.info_file = self.file(INFO)
        self.info = json_in(self.info_file)

        version = self._stated("codebase_version", str)
        if version not in _VERSIONS:
            raise SourceError(
                f"{self.info_file.name} is of version {version!r}, and only {', '.join(_VERSIONS)} "
                "can be read. Convert it with lerobot's scripts."
            )
        self.version = version
        self.fps: float = self._stated("fps", int | float)
        if not 0 < self.fps < math.inf:
            raise malformed(self.info_file, f"its fps is {self.fps}")
        self.features: dict[str, Any] = self._stated("features", dict)
        for name, feature in self.features.items():
            if not isinstance(feature, dict) or "dtype" not in feature:
                raise malformed(self.info_file, f"its feature {name!r} has no dtype")

    def _stated(self, key: str, kind: Any) -> Any:
        value = self.info.get(key) if isinstance(self.info, dict) else None
        if not isinstance(value, kind):
            raise malformed(self.info_file, f"its {key} is {value!r:.80}")
        return value

    def file(self, name: str) -> File:
        """The file with some name from the folder on."""
        if name in self.listing:
            return self.listing[name]()
        if name.startswith("/") or "://" in name or ".." in name.split("/"):
            raise malformed(self.info_file, f"it names {name!r}, which is not in its folder")
        raise MissingError(
            f"{self.folder}/{name} is missing. Copy all of the dataset; or leave out a camera "
            "whose videos you lack, with columns=."
        )

    def picture_shape(self, camera: str) -> tuple[int, int]:
        """The height and the width that it states for a camera."""
        feature = self.features[camera]
        of_video = feature.get("info") or feature.get("video_info") or {}
        sides: list[Any] = [of_video.get("video.height"), of_video.get("video.width")]
        shape = feature.get("shape")
        if None in sides and isinstance(shape, list) and len(shape) == 3:
            # The channels are first or last. Writers often leave `names` as an example had them.
            has_channels_last = shape[2] <= 4 and (shape[0] > 4 or shape[2] == 3)
            sides = shape[:2] if has_channels_last else shape[1:]
        height, width = sides
        if not all(isinstance(side, int) and side > 0 for side in sides):
            raise malformed(self.info_file, f"the camera {camera!r} has the shape {shape!r:.80}")
        return height, width

    def texts(self, kind: str) -> dict[int, str]:
        """The text of each "task" or "subtask", by its index."""
        key = f"{kind}_index"
        if _VERSIONS[self.version] == 2:
            file = self.file(f"meta/{kind}s.jsonl")
            columns = _columns_of_lines(file, [key, kind])
        else:
            # pandas wrote the text as the index of a table, which may have had no name.
            file = self.file(f"meta/{kind}s.parquet")
            table = BlockDataset(ParquetFormat([file], None))
            name = kind if kind in (table.schema.columns or ()) else _PANDAS_INDEX
            columns = _columns_of_table(table, [key, name])
            columns[kind] = columns[name]

        texts = dict(zip(_integers(file.name, columns, key).tolist(), columns[kind].tolist()))
        if len(texts) < len(columns[key]) or set(map(type, texts.values())) != {str}:
            raise malformed(file, f"it has not one text for each {key}")
        return texts

    def episodes(self, cameras: Sequence[str]) -> Episodes:
        """The episodes, with the videos of some cameras."""
        is_version_2 = _VERSIONS[self.version] == 2
        episodes = self._episodes_of_2(cameras) if is_version_2 else self._episodes_of_3(cameras)

        if (np.diff(episodes.indices) == 0).any() or (episodes.lengths < 1).any():
            raise SourceError(
                f"{episodes.listed_in} lists an episode twice, or one with no frames. Mend it."
            )
        totals = {"episodes": len(episodes.indices), "frames": int(episodes.lengths.sum())}
        for unit, listed in totals.items():
            stated = self.info.get(f"total_{unit}", listed)
            if stated != listed:
                raise SourceError(
                    f"{self.info_file.name} says that there are {stated} {unit}, but "
                    f"{episodes.listed_in} lists {listed}. Copy all of the dataset, or mend the "
                    "one that is wrong."
                )
        return episodes

    def _episodes_of_2(self, cameras: Sequence[str]) -> Episodes:
        file = self.file("meta/episodes.jsonl")
        columns = _in_order(file.name, _columns_of_lines(file, ["episode_index", "length"]))
        indices = columns["episode_index"]
        lengths = _integers(file.name, columns, "length")
        chunk_size = max(1, self._stated("chunks_size", int))
        fields = {"episode_chunk": indices // chunk_size, "episode_index": indices}

        videos = {}
        for camera in cameras:
            stored = self._stored("video_path", fields, video_key=camera)
            videos[camera] = Videos(stored, np.zeros(len(indices)), np.full(len(indices), np.inf))
        return Episodes(
            file.name, indices, lengths, None, self._stored("data_path", fields), videos
        )

    def _episodes_of_3(self, cameras: Sequence[str]) -> Episodes:
        listed_in = f"{self.folder}/meta/episodes"
        pattern = re.compile(r"meta/episodes/[^.][^/]*/[^.][^/]*\.parquet")
        files = [self.file(name) for name in filter(pattern.fullmatch, self.listing)]
        if not files:
            raise MissingError(
                f"{listed_in} is missing. Copy all of the dataset. If you recorded it, call its "
                "finalize() at the end."
            )

        file_fields = ["chunk_index", "file_index"]
        names = ["episode_index", "length", "dataset_from_index", "dataset_to_index"]
        names += [f"data/{field}" for field in file_fields]
        for camera in cameras:
            facts = [*file_fields, "from_timestamp", "to_timestamp"]
            names += [f"videos/{camera}/{fact}" for fact in facts]
        table = BlockDataset(ParquetFormat(files, names))
        columns = _in_order(listed_in, _columns_of_table(table, names))
        integers = functools.partial(_integers, listed_in, columns)

        lengths = integers("length")
        first_indices = integers("dataset_from_index")
        is_wrong = integers("dataset_to_index") - first_indices != lengths
        if is_wrong.any():
            raise SourceError(
                f"in {listed_in}, episode {columns['episode_index'][is_wrong.argmax()]} has a "
                "length that its dataset_from_index and dataset_to_index do not span. Mend it."
            )

        videos = {}
        for camera in cameras:
            fields = {field: integers(f"videos/{camera}/{field}") for field in file_fields}
            videos[camera] = Videos(
                self._stored("video_path", fields, video_key=camera),
                starts=columns[f"videos/{camera}/from_timestamp"].astype(float),
                stops=columns[f"videos/{camera}/to_timestamp"].astype(float),
            )
        rows = self._stored("data_path", {name: integers(f"data/{name}") for name in file_fields})
        return Episodes(listed_in, columns["episode_index"], lengths, first_indices, rows, videos)

    def _stored(self, key: str, fields: Mapping[str, np.ndarray], **fixed: str) -> Stored:
        """The files whose names the pattern `info[key]` makes of each episode's fields."""
        pattern = self._stated(key, str)
        if re.search("[{}]", _PLAIN_FIELD.sub("", pattern)):
            raise malformed(self.info_file, f"its {key} is {pattern!r:.200}")

        numbers_by_name: dict[str, int] = {}
        file_numbers: list[int] = []
        previous = None
        for values in zip(*(column.tolist() for column in fields.values())):
            if values != previous:  # in version 3, mostly it is the file of the episode before
                try:
                    name = pattern.format(**dict(zip(fields, values)), **fixed)
                except (LookupError, ValueError):
                    raise malformed(self.info_file, f"its {key} is {pattern!r:.200}") from None
                number = numbers_by_name.setdefault(name.removeprefix("./"), len(numbers_by_name))
                previous = values
            file_numbers.append(number)
        return Stored(list(map(self.file, numbers_by_name)), np.array(file_numbers))


def malformed(file: File, problem: str) -> SourceError:
    return SourceError(f"{file.name} is not as LeRobot writes it: {problem}. Mend that file.")


def json_in(file: File) -> Any:
    return _parsed(file, file.head(file.size))


def json_lines_in(file: File) -> Iterator[Any]:
    with file.reading() as stream:
        for line in stream:
            if line.strip():
                yield _parsed(file, line)


def _parsed(file: File, text: bytes) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise malformed(file, f"it is no JSON ({summarise(error, most=200)})") from None


def _columns_of_lines(file: File, names: Sequence[str]) -> dict[str, np.ndarray]:
    values: dict[str, list[Any]] = {name: [] for name in names}
    for record in json_lines_in(file):
        for name in names:
            if not isinstance(record, dict) or name not in record:
                raise malformed(file, f"the line {record!r:.80} has no {name}")
            values[name].append(record[name])
    return {name: np.fromiter(column, object, len(column)) for name, column in values.items()}


def _columns_of_table(table: BlockDataset, names: Sequence[str]) -> dict[str, np.ndarray]:
    pieces = []
    for shard in table.filled_shards:
        pieces.append(shard.read_columns(names))
        for name, column in pieces[-1].items():
            if column.is_null.any():
                raise malformed(table.format.files[shard.number], f"a row has no {name}")
    return {name: joined([piece[name] for piece in pieces]).values for name in names}


def _integers(where: str, columns: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """A column of whole numbers. pandas may have made floats of them."""
    try:
        numbers = columns[name].astype(np.int64)
        if len(numbers) and (numbers == columns[name]).all():
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    raise SourceError(f"{where} is empty, or has a {name} that is no whole number. Mend it.")


def _in_order(where: str, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The columns of a list of episodes, sorted by `episode_index`."""
    columns["episode_index"] = _integers(where, columns, "episode_index")
    order = np.argsort(columns["episode_index"], kind="stable")
    return {name: column[order] for name, column in columns.items()}
