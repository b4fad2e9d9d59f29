"""`Waves`: the dataset by which a loader reads a `Rolling`.

No wave's length is known ahead, so each has a fixed range of indices, far more than it needs. An
index is the wave's number, and then in its low bits the index within that wave. The dataset knows
nothing of their order, which is timeline.py's job.

A wave is built when it is first asked for, by calling the user's function. It stays open while
somebody holds its `Build`. One that is opened again is built again, which on a warm cache is quick.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import settings
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.base.permutations import LONGEST
from hostglobal.data import targets
from hostglobal.data.dataset import Dataset, Origin, Records, RowLayout, Schema, Storage
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.data.examples.combining import Gatherer
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.identity import Identity
from hostglobal.data.sources.adapters import as_dataset
from hostglobal.data.within_waves import Nothing, making_a_wave
from hostglobal.io.storage.files import File, ListedPath
from hostglobal.loader.rolling import likeness
from hostglobal.loader.rolling.building import Build, Wait, WaitOptions
from hostglobal.loader.rolling.source import MOST_WAVES, Rolling

logger = logging.getLogger("hostglobal")

INDICES_PER_WAVE = LONGEST // MOST_WAVES
_ON_MISSING_KEYS = (
    "A wave has only the keys that its own files have. If some files lack this one, leave it out "
    "of columns=, and begin with a map that gives it, by example.get(...)."
)

# Makes a wave's dataset ready for its loader, and gives the examples in each of its blocks.
MakeReady = Callable[[Dataset], tuple[Dataset, np.ndarray | None]]
# A wave that has some rows of a batch: its dataset, those rows, and their indices in it.
_Rows = tuple[Dataset, np.ndarray, np.ndarray]


class Facts(NamedTuple):
    """What is remembered of a wave, even once it is freed. Hosts and states compare these."""

    length: int
    tokens: int | None = None
    outline: str | None = None  # these three are digests, as a state has them for any other part
    sample: str | None = None
    blocks: str | None = None


class Wave(NamedTuple):
    """A wave that is built. If it has no examples, its dataset is a `Nothing`."""

    number: int
    dataset: Dataset
    block_rows: np.ndarray | None
    facts: Facts


class Waves(Dataset):
    """The waves of one `Rolling`, for one loader. Any thread may use it.

    Args:
      rolling: What the user made.
      part_name: Its name in the mix, if there is one.
      make_ready: Is applied to each wave that has examples.
      count_tokens: Gives those of a wave's tokens that its mix counts.

    Attributes:
      facts: Those of each wave that has been built, by its number.
      reads_other_files: Whether the function has been seen to draw on something that is not listed.
      tokenizer: That of its waves, once one with examples has been built.
    """

    is_endless = True

    def __init__(
        self,
        rolling: Rolling,
        part_name: str | None,
        make_ready: MakeReady,
        count_tokens: Callable[[Dataset], int | None],
    ) -> None:
        self.listing = rolling._listing
        self.schema = Schema()
        self.storage = Storage(self.listing.files)  # until a wave shows how it is read
        self.wait_options = WaitOptions()
        self.facts: dict[int, Facts] = {}
        self.reads_other_files = False
        self.tokenizer: Any = None

        self._rolling = rolling
        self._part_name = part_name
        self._make_ready = make_ready
        self._count_tokens = count_tokens
        self._row_layout: RowLayout | None = None
        self._builds = weakref.WeakValueDictionary[int, Build[Wave]]()
        self._kept: Build[Wave] | None = None
        self._first_form: tuple[int, likeness.Form] | None = None  # after the number of its wave
        self._first_to_read: dict[str, int] = {}  # each set of unlisted files, by its digest
        self._why_empty = ""
        self._totals: dict[int, tuple[int | None, int | None]] = {}

    def name_of(self, number: int) -> str:
        """What messages call a wave."""
        name = f"wave {number}"
        return name if self._part_name is None else f'{name} of part "{self._part_name}"'

    # Opening waves.

    def request(self, number: int) -> Build[Wave]:
        """Starts to build a wave, unless it is open or on its way. It never waits."""
        build = self._builds.get(number)
        if build is None:
            build = Build(self.name_of(number), functools.partial(self._build, number))
            build = self._builds.setdefault(number, build)
        return build

    def is_open(self, number: int) -> bool:
        build = self._builds.get(number)
        return build is not None and build.has_succeeded

    def open(self, number: int, wait: Wait | None = None) -> Wave:
        """A wave, once it is built."""
        build = self._builds.get(number)
        if build is None:
            build = self.request(number)
        elif build.has_succeeded:
            return build.future.result()
        elif build.future.done():
            # What failed in the background may have had a passing cause, such as a store's outage.
            build.start()
        wave = (wait or Wait(self.wait_options)).result_of(build)

        # Whoever has waited for a wave is about to use it, and may have nowhere to hold it.
        self._kept = build
        return wave

    def keep(self, number: int) -> None:
        """Holds a wave that is open, in place of the one that was waited for or kept last."""
        self._kept = self._builds.get(number)

    def release(self) -> None:
        """Lets go of that wave. A finalizer may call it."""
        self._kept = None

    def totals_of(self, number: int) -> tuple[int | None, int | None]:
        """A wave's tokens and targets, where it knows them. It may build that wave, once."""
        if number not in self._totals:
            dataset = self.open(number).dataset
            self._totals[number] = (dataset.token_count, targets.count(dataset))
        return self._totals[number]

    def empty_epoch_error(self) -> SourceError:
        """The error to raise once every wave has turned out to have no examples."""
        subject = "the source" if self._part_name is None else f'part "{self._part_name}"'
        return SourceError(
            f"{subject} has no examples in any of its {self.listing.wave_count:,} wave(s). In the "
            f"last, {self._why_empty}"
        )

    # Building one, on a thread of its own.

    def source_of_one(self, file: File) -> Dataset:
        """What the function makes of one file. It is waited for as a wave is, but is no wave."""

        def make() -> Dataset:
            with self._building(f"a source of {file.name} alone"):
                return self._call_function([ListedPath.of(copy.copy(file))])

        return Wait(self.wait_options).result_of(Build(f"a source of {file.name}", make))

    def _build(self, number: int) -> Wave:
        with self._building(self._describe_files(number)):
            wave = self._make_wave(number)
        self.facts[number] = wave.facts
        return wave

    @contextlib.contextmanager
    def _building(self, what: str) -> Iterator[None]:
        """Puts the `Rolling`'s cache in force, and has any error say where it comes from."""
        try:
            with settings.using_cache(self._rolling._cache):
                yield
        except Exception as error:
            error.add_note(f"(while building {what})")
            if isinstance(error, NoColumnError | KeyError):
                error.add_note(_ON_MISSING_KEYS)
            vars(error)["is_from_a_wave"] = True
            raise

    def _call_function(self, paths: list[str]) -> Dataset:
        with making_a_wave():
            source = self._rolling._function(paths)
        return as_dataset(source, "the result of a Rolling's function", repeats=True)

    def _describe_files(self, number: int) -> str:
        first, *others = self.listing.files_of(number)
        files = f"{first.name} and {len(others):,} more" if others else first.name
        return f"{self.name_of(number)}, from {files}"

    def _make_wave(self, number: int) -> Wave:
        dataset = self._call_function(self.listing.paths_of(number))
        if dataset.is_endless or len(dataset) > INDICES_PER_WAVE:
            raise SourceError(
                "the function of a Rolling gave an endless source, so no other wave would ever be "
                "read. Leave out its .repeat()."
            )

        if not len(dataset):
            if not isinstance(dataset, Nothing):
                dataset = Nothing("the function gave an empty source.")
            self._why_empty = dataset.reason
            logger.info("%s has no examples, and is passed over.", self.name_of(number))
            return Wave(number, dataset, block_rows=None, facts=Facts(length=0))

        self._check_reads_own_files(number, dataset)
        self._check_is_like_the_first(number, likeness.form_of(dataset))
        dataset, block_rows = self._make_ready(dataset)
        self.storage = dataclasses.replace(dataset.storage, files=self.listing.files)

        self._row_layout = dataset.row_layout
        if dataset.token_count is None or dataset.every_token_is_a_target:  # so they cost nothing
            self._totals[number] = (dataset.token_count, dataset.token_count)

        identity = dataset.identity
        self.tokenizer = self.tokenizer or identity.tokenizer
        facts = Facts(
            length=len(dataset),
            tokens=self._count_tokens(dataset),
            outline=identity.metadata_digest,
            sample=identity.content_digest(),
            blocks=None if block_rows is None else digest_of_arrays([block_rows]),
        )
        return Wave(number, dataset, block_rows, facts)

    def _check_reads_own_files(self, number: int, dataset: Dataset) -> None:
        """Refuses a function that ignores its argument, and so would repeat examples."""
        advice = "The function must open the files that it is given, and no glob of its own."
        wave_by_name = {
            file.name: self.listing.wave_of(file.name) for file in dataset.storage.files
        }
        for name, wave in wave_by_name.items():
            if wave not in (number, None):
                raise ConfigError(f"wave {number} reads {name}, which is wave {wave}'s. {advice}")

        # It may well read other files, such as those that lie beside the listed ones, or memory.
        if None in wave_by_name.values() or not wave_by_name:
            self.reads_other_files = True
        if wave_by_name and number not in wave_by_name.values():
            first = self._first_to_read.setdefault(digest_of(sorted(wave_by_name)), number)
            if first != number:
                raise ConfigError(f"waves {first} and {number} read the same files. {advice}")

    def _check_is_like_the_first(self, number: int, form: likeness.Form) -> None:
        if self._first_form is None:
            self._first_form = (number, form)
        first_number, first_form = self._first_form
        difference = likeness.difference(first_form, form)
        if difference is not None:
            what, in_first, in_this = difference
            raise SourceError(
                f"the examples of wave {number} are unlike those of wave {first_number}: the "
                f"{what} is {in_this!s:.200}, and was {in_first!s:.200}. Have the function give "
                "the same from any of the files: name the columns to read, map each example to the "
                "same keys and types, or give Pack its mask and method."
            )

    # As a dataset.

    @property
    def counts(self) -> list[int]:
        return [LONGEST]

    @property
    def identity(self) -> Identity:
        listing = self.listing
        return Identity(digest_of([listing.names_digest, listing.sizes_digest]))

    @property
    def row_layout(self) -> RowLayout | None:
        """That of its waves, once one with examples has been built."""
        return self._row_layout

    def _by_wave(self, indices: np.ndarray) -> Iterator[_Rows]:
        numbers, in_waves = np.divmod(indices, INDICES_PER_WAVE)
        for number, rows in rows_by_value(numbers):
            yield self.open(number).dataset, rows, in_waves[rows]

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        return self.fetcher(indices, epochs)()

    def fetcher(self, indices: np.ndarray, epochs: np.ndarray) -> Callable[[], Columns | Deferred]:
        # It holds its waves, so that it never builds one that the stream has let go of meanwhile.
        return functools.partial(_fetch_from, list(self._by_wave(indices)), epochs)

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        for dataset, rows, in_wave in self._by_wave(indices):
            dataset.prefetch(in_wave, epochs[rows])

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        origins: list[list[Origin]] = [[] for _ in indices]
        for dataset, rows, in_wave in self._by_wave(indices):
            for row, records in zip(rows.tolist(), dataset.origins(in_wave)):
                origins[row] = records
        return origins

    def indices_of(self, records: Records) -> np.ndarray:
        raise NotImplementedError("only a timeline knows which waves are worth searching.")

    def forget_stale_keys(self) -> None:
        """No step is applied to it, so it has no keys."""


def _fetch_from(waves: list[_Rows], epochs: np.ndarray) -> Columns | Deferred:
    pieces = [(rows, dataset.fetch(in_wave, epochs[rows])) for dataset, rows, in_wave in waves]
    if len(pieces) == 1:
        return pieces[0][1]
    # A gatherer remembers what it has been given, so one that was kept would keep every wave.
    return Gatherer()(pieces, len(epochs))


def is_from_a_wave(error: BaseException) -> bool:
    """Whether an error was raised by building a wave, perhaps in the user's own code."""
    return "is_from_a_wave" in vars(error)
