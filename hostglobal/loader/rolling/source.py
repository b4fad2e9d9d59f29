"""`Rolling`, which lists its files and cuts them into waves. It reads none of them.

Saved states rely on which files each wave has.
"""

import copy
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments, settings
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.permutations import derive_key, permute
from hostglobal.data.formats.arrow.ipc import refuse_caches_beside_data
from hostglobal.io.storage.files import File, ListedPath, Paths, common_folder
from hostglobal.io.storage.listing import COMPRESSED, each_of, find
from hostglobal.loader.rolling.freezing import frozen

MOST_WAVES = 1 << 20

# The letters after a name's last dot, as in `a.parquet` or `a.tfrecord-00001-of-00010`.
_SUFFIX = re.compile(r"\.([a-z_]+)[^./]*$")
_SAME_FORMAT = {"jsonl": "json", "ndjson": "json", "pq": "parquet", "tsv": "csv", "tgz": "tar"}


class Rolling:
    """A source that is built a few files at a time, so that training starts at once.

    The files are shuffled, and cut evenly into waves. An epoch is each wave in turn, always in the
    same order, and the loader's `shuffle` orders the examples within a wave. The first step waits
    for one wave, and each next one is built in the background.

    It takes a source's place in a `Loader` or a `Mix`. It has no length, so it needs `epochs=None`.

    Args:
      paths: A glob, a range, or a list of files; local, or URLs.
      function: Takes a list of one wave's paths, and returns a source. It must give `special`,
        `bad`, a fit's `too_long` and a CSV file's `types` to the steps that have them. It cannot
        slice, `select`, or split by position. A loop's variable keeps its present value in it.
      files: The most files in a wave. Examples are shuffled only within a wave, so more files mix
        better, and fewer start sooner.
      seed: It decides which files make each wave.

    Raises:
      ConfigError: An argument is invalid.
      SourceError: No file matches, or a glob matches files of several formats.

    Example:
      >>> def good(files):
      ...     return hg.sources.parquet(files).filter([("score", ">=", 3)])
      >>> web = hg.Rolling("data/docs/*.parquet", good, files=2)
    """

    def __init__(
        self, paths: Paths, function: Callable[[list[str]], Any], *, files: int = 16, seed: int = 0
    ) -> None:
        files = arguments.whole_number("files", files, least=1)
        seed = arguments.whole_number("seed", seed, least=0)
        if not callable(function):
            raise ConfigError(
                f"function must make a source from a list of paths, but is {function!r:.80}. Pass "
                "the function itself, and not what it returns."
            )

        listed = one_of_each_pair(find(paths))
        # No wave has all the files, so what a format would refuse about them is refused here.
        refuse_caches_beside_data([file.name for file in listed if file.name.endswith(".arrow")])
        if not _names_each_of(listed, paths):
            check_one_format(listed)
        self._listing = WaveListing(listed, files, seed)
        self._function = frozen(function)
        self._cache = settings.cache()  # for every wave, even if another is configured meanwhile

    def __repr__(self) -> str:
        listing = self._listing
        return f"Rolling({len(listing.files):,} files in {listing.wave_count:,} waves)"


def one_of_each_pair(files: Sequence[File]) -> list[File]:
    """Leaves out each of Megatron's indexes whose `.bin` is there, since either stands for both."""
    indexes = {
        file.name.removesuffix("bin") + "idx" for file in files if file.name.endswith(".bin")
    }
    return [file for file in files if file.name not in indexes]


def _names_each_of(files: Sequence[File], paths: Paths) -> bool:
    """Whether `paths` is a list that names these files one by one, and so means each of them."""
    return not isinstance(paths, str | os.PathLike) and len(each_of(paths)) >= len(files)


def check_one_format(files: Sequence[File]) -> None:
    """Refuses a stray file, such as a README, which would fail only once its wave had come."""
    first_of_format: dict[str, File] = {}
    for file in files:
        suffix = _SUFFIX.search(re.sub(COMPRESSED, "", file.name.lower()))
        format_name = "" if suffix is None else _SAME_FORMAT.get(suffix[1], suffix[1])
        first_of_format.setdefault(format_name, file)

    if len(first_of_format) > 1:
        one, other, *_ = first_of_format.values()
        raise SourceError(
            f"paths has files of different formats, such as {one.name} and {other.name}. Name the "
            "data alone, with a glob such as *.parquet. If you mean them all, list each."
        )


class WaveListing:
    """The files of a `Rolling`, cut into waves.

    A file is known by its name from the folder that all have in common. So a copy of the files
    gives the same waves, and so does a list in another order.

    Attributes:
      files: All of them, sorted by name.
      names_digest: Of those names. It changes if the waves have other files.
      sizes_digest: Of the files' sizes.
    """

    def __init__(self, files: Sequence[File], files_per_wave: int, seed: int) -> None:
        self.files = sorted(files, key=lambda file: file.name)
        self.files_per_wave = files_per_wave
        self.seed = seed
        self.wave_count = math.ceil(len(files) / files_per_wave)
        if self.wave_count > MOST_WAVES:
            raise ConfigError(f"{len(files):,} files would make over 2**20 waves. Raise files.")

        names = [file.name for file in self.files]
        folder_length = len(common_folder(names))
        self.names_digest = digest_of([name[folder_length:] for name in names])
        self.sizes_digest = digest_of([file.size for file in self.files])

        # Waves take consecutive runs of the shuffled files. Their lengths differ by at most one.
        count = len(files)
        key = np.full(count, derive_key(seed, "waves"), np.uint64)
        shuffled = permute(np.arange(count), np.full(count, count), key)
        self._wave_of_file = np.empty(count, np.int64)
        self._wave_of_file[shuffled] = np.arange(count) * self.wave_count // count
        self._number_of_name = {name: number for number, name in enumerate(names)}

    def files_of(self, wave: int) -> list[File]:
        """A wave's files, sorted. They are copies, so what they gather is freed with the wave."""
        numbers = np.flatnonzero(self._wave_of_file == wave)
        return [copy.copy(self.files[number]) for number in numbers.tolist()]

    def paths_of(self, wave: int) -> list[str]:
        """A wave's files, as the user's function gets them."""
        return [ListedPath.of(file) for file in self.files_of(wave)]

    def wave_of(self, name: str | None) -> int | None:
        """The wave that has the file of that name, or None if it is not listed."""
        number = self._number_of_name.get(name or "")
        return None if number is None else int(self._wave_of_file[number])
