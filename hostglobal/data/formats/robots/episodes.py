"""Checks that each Parquet file has just the episodes that the metadata puts in it.

That takes one pass over a few columns of integers and times. The cache notes each file that has
passed, so later starts read none.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import pieces
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.formats.robots.cameras import TOLERANCE
from hostglobal.data.formats.robots.metadata import Episodes
from hostglobal.io.cache.entries import Summary

CHECKED_COLUMNS = ["episode_index", "frame_index", "index", "timestamp"]


def in_order_of_rows(episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """The episodes' numbers as the files have them, and where those of each file start in that."""
    file_numbers = episodes.rows.file_numbers
    return np.argsort(file_numbers, kind="stable"), np.cumsum([0, *np.bincount(file_numbers)])


@dataclasses.dataclass
class Expected:
    """What the metadata says of the rows.

    Attributes:
      episodes: All of them.
      fps: Their frames in a second.
      text_indices: For a column such as `task_index`, the values that have a text.
    """

    episodes: Episodes
    fps: float
    text_indices: Mapping[str, Collection[int]]

    def check(self, rows: Dataset) -> np.ndarray:
        """Raises unless the Parquet files agree.

        Returns:
          For each episode, whether the rows of its file skip no frame of their videos.
        """
        episodes = self.episodes
        order, bounds = in_order_of_rows(episodes)
        self._check_counts(rows)
        for camera in episodes.videos:
            self._check_spans(camera)

        # A file is checked again only if something that is said of its own episodes changes.
        facts = [episodes.indices, episodes.lengths, self._durations]
        if episodes.first_indices is not None:
            facts.append(episodes.first_indices)
        table = np.column_stack(facts)[order].tolist()
        texts = {name: sorted(indices) for name, indices in self.text_indices.items()}
        common = digest_of([self.fps, bool(episodes.videos), texts])
        keys = []
        for shard, start, stop in zip(rows.shards, bounds.tolist(), bounds[1:].tolist()):
            check = ["lerobot", "skips", common, table[start:stop]]
            keys.append(shard.derived_key(check, reads_named_columns=True))

        def check_file(number: int) -> Summary:
            numbers = order[bounds[number] : bounds[number + 1]]
            return {"skips": self._check_file(rows.shard(number), numbers)}

        is_remote = episodes.rows.files[0].is_remote
        findings = checks.findings(keys, check_file, is_network_bound=is_remote)
        skips_none = np.array([not finding["skips"] for finding in findings])
        return np.asarray(skips_none[episodes.rows.file_numbers])

    @functools.cached_property
    def _durations(self) -> np.ndarray:
        """The frames that each episode has in all its videos, or -1 if they do not say."""
        spans = [videos.stops - videos.starts for videos in self.episodes.videos.values()]
        seconds = np.min([np.full(len(self.episodes.indices), np.inf), *spans], axis=0)
        return np.asarray(np.where(np.isinf(seconds), -1, np.round(seconds * self.fps)), np.int64)

    def _check_counts(self, rows: Dataset) -> None:
        episodes = self.episodes
        stated = np.bincount(episodes.rows.file_numbers, episodes.lengths).astype(np.int64)
        for number in np.flatnonzero(stated != rows.counts)[:1]:
            problem = f"it has {rows.counts[number]:,} frames, and not {stated[number]:,}"
            raise self._disagreement(episodes.rows.files[number].name, problem)

    def _check_spans(self, camera: str) -> None:
        """Raises if two episodes claim the same part of a video, or one claims none."""
        stored, starts, stops = self.episodes.videos[camera]
        order = np.lexsort((starts, stored.file_numbers))
        shares_file = np.diff(stored.file_numbers[order]) == 0
        overlaps = starts[order][1:] < stops[order][:-1] - 0.5 / self.fps
        is_wrong = ~((starts >= 0) & (starts < stops))
        is_wrong[order[1:]] |= shares_file & overlaps
        if is_wrong.any():
            number = is_wrong.argmax()
            raise SourceError(
                f"{self.episodes.listed_in} puts episode {self.episodes.indices[number]} from "
                f"{starts[number]:.4f} s to {stops[number]:.4f} s of "
                f"{stored.files[stored.file_numbers[number]].name}, which is no stretch that it "
                "has to itself. Mend its from_timestamp and to_timestamp."
            )

    def _check_file(self, shard: Shard[Dataset], numbers: np.ndarray) -> bool:
        """Checks a file that should have these episodes, and says whether it skips any frame."""
        episodes = self.episodes
        columns = shard.read_columns([*CHECKED_COLUMNS, *self.text_indices])
        places, ranks = pieces(episodes.lengths[numbers])
        episode_of_row = numbers[places]

        def refuse(is_wrong: np.ndarray, name: str, problem: str) -> None:
            if is_wrong.any():
                row = int(is_wrong.argmax())
                value = None if columns[name].is_null[row] else columns[name].values[row]
                episode = episodes.indices[episode_of_row[row]]
                where = f"its row {row}, which is frame {ranks[row]} of episode {episode}"
                found = f"{where}, has the {name} {value}, which {problem}"
                raise self._disagreement(str(shard.file), found)

        for name, column in columns.items():
            is_no_number = column.is_null | (column.values.dtype.kind not in "iuf")
            refuse(is_no_number, name, "is no number")
        values = {name: column.values for name, column in columns.items()}

        def does_not_rise(numbers: np.ndarray) -> np.ndarray:
            return np.asarray((ranks > 0) & (numbers <= np.roll(numbers, 1)))

        is_of_another = values["episode_index"] != episodes.indices[episode_of_row]
        refuse(is_of_another, "episode_index", "is another episode's")
        refuse(does_not_rise(values["frame_index"]), "frame_index", "is out of order")
        if episodes.first_indices is not None:
            stated = episodes.first_indices[episode_of_row] + ranks
            refuse(values["index"] != stated, "index", "does not follow from dataset_from_index")
        for name, indices in self.text_indices.items():
            refuse(~np.isin(values[name], list(indices)), name, "has no text in meta/")
        if not episodes.videos:
            return False

        # A time must name one frame of the episode's own stretch of video. Most are float32.
        seconds = values["timestamp"].astype(np.float64)
        frames = np.round(seconds * self.fps)
        tolerance = TOLERANCE + np.spacing(seconds.astype(np.float32))
        is_on_time = (np.abs(seconds - frames / self.fps) <= tolerance) & (frames >= 0)
        refuse(~is_on_time, "timestamp", f"is that of no frame at {self.fps} a second")
        refuse(does_not_rise(frames), "timestamp", "is not after that of the frame before")
        durations = self._durations[episode_of_row]
        is_late = (durations >= 0) & (frames >= durations)
        refuse(is_late, "timestamp", "is past the episode's to_timestamp in a video")
        return bool((frames != ranks).any())

    def _disagreement(self, file: str, problem: str) -> SourceError:
        return SourceError(
            f"{file} disagrees with {self.episodes.listed_in}: {problem}. Copy the dataset again, "
            "or mend the one that is wrong."
        )
