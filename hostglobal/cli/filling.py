"""How `prepare` shares files among processes, and takes each file through all its steps at once.

An entry in the cache is about one file, and its key has all else that it depends on. So opening a
source on a few of its files, and applying its steps to those, builds entries that the whole source
will find. Each file is then fetched and unpacked once, however many steps read it.

One thing about a file may depend on the others: the columns of a table, and their types, are
settled over all files. Where that can change what the steps see, every file is indexed first, and
the steps are applied to a few shards of the whole source. A file may then be read by several
processes in turn, so they share their copies of what they fetch. If there is no room for those, or
other machines have some of the files, the columns are guessed instead: see guesses.py.

Some refusals are about a source as a whole, such as that of a filter which keeps nothing. A few
files cannot show those, so they are *put off*: `prepare` ends by opening each whole source, which
does the rest of the work, and raises them again if they hold.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

from hostglobal.base.errors import HostGlobalError, SourceError
from hostglobal.base.progress import progress_bar
from hostglobal.cli import guesses
from hostglobal.cli.options import ConfigChoice
from hostglobal.config.opening import Node
from hostglobal.config.section import Section
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.data.sources.source import Source, dataset_of
from hostglobal.data.views.some_files import ShardsByFile
from hostglobal.io.cache.preparation import CheckFailedError, Preparation, preparing
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage import spool
from hostglobal.io.storage.copies import Copy, Range
from hostglobal.io.storage.files import File, Stamp

# Small files are taken in groups of this many bytes, since opening a source has a fixed cost.
_GROUP_BYTES = 32 << 20
_GROUPS_A_WORKER = 4  # at least, so that the workers end at about the same time

_TABLES = ("arrow", "csv", "jsonl", "parquet")


class _Chain(NamedTuple):
    """A source of files, with those of its first steps that treat each file alone."""

    section: Section
    node: Node

    @property
    def needs_all_files(self) -> bool:
        """Whether what its steps see of one file is likely to depend on the other files."""
        if self.node.kind == "csv":  # where any file may turn a column of numbers into text
            return bool(self.node.steps)
        # A function sees every column, even one that only another file has.
        return self.node.kind in _TABLES and self.has_function

    @property
    def has_function(self) -> bool:
        return any(step.has_function for step in self.node.steps)


class _Task(NamedTuple):
    file: File
    chains: list[int]  # the numbers of those that read it


class _Outcome(NamedTuple):
    """What came of one group of files."""

    done: Preparation
    put_off: list[str]  # the refusals that the whole source must confirm
    fetched: dict[Stamp, list[Range]]  # the parts of its files that the shared copies now have
    is_left: bool  # for a round that does not guess
    has_shown_guess_wrong: bool


class _Result(NamedTuple):
    """What came of one round."""

    put_off: list[str]
    left: list[_Task]


class Work:
    """The files of some sections' sources, and what can be done on each without the others.

    Args:
      choice: The file and the loader, which each worker loads for itself.
      section: What that gives.
      with_rolling: Whether to take the files of sources that come in waves too.

    Attributes:
      files: Each file once, in an order that every machine agrees on.
    """

    def __init__(
        self, choice: ConfigChoice, section: Section, *, with_rolling: bool = True
    ) -> None:
        self._choice = choice
        self._chains = _chains_of(section)
        self._taken = {
            number: chain
            for number, chain in enumerate(self._chains)
            if with_rolling or not chain.node.is_rolling
        }
        self._tasks = _tasks_of(self._taken)
        self.files = [task.file for task in self._tasks]
        self._shared_copies: dict[Stamp, Copy] = {}

    @property
    def is_small(self) -> bool:
        """Whether one process would do it best, with its tokenizer's threads."""
        return len(self._tasks) < 2 or _size(self._tasks) <= _GROUP_BYTES

    @contextlib.contextmanager
    def spooling(self, share: slice) -> Iterator[None]:
        """Keeps what is fetched inside of those files of a share that may be read again.

        They are those that are indexed before their steps, and those on which a function may be
        tried again, when the whole source is opened. Workers write to the same copies.
        """
        read_again = {
            number
            for number, chain in self._taken.items()
            if chain.needs_all_files or chain.has_function
        }
        with spool.spooling(self.files if self.is_small else []) as shared:
            reserved = 0
            for file, _ in _for_chains(self._tasks[share], read_again):
                if not file.is_remote:
                    continue
                # As much again is left for the other files, while each is worked on.
                reserved += file.size
                is_within_half = spool.FOR_COPIES.has_room(file.size + reserved)
                if not is_within_half or shared.make_room_for(file) is None:
                    break
            self._shared_copies = dict(shared.copies)
            try:
                yield
            finally:
                self._shared_copies = {}

    def fill(self, share: slice, cores: int, done: Preparation) -> list[str]:
        """Builds or verifies the entries of some of the files, and adds that to `done`.

        Returns:
          The refusals that were put off.
        """
        settled = {number for number, chain in self._taken.items() if chain.needs_all_files}
        tasks = self._tasks[share]
        first_files = {} if done.only_checks else self._first_files_to_guess_by(settled)
        guessed = set(first_files)
        self._settle(settled - guessed, cores, done)

        put_off: list[str] = []
        if guessed:
            first_stamps = {file.stamp for files in first_files.values() for file in files}
            first_tasks = [task for task in self._tasks if task.file.stamp in first_stamps]
            self._run(_for_chains(first_tasks, guessed), cores, done, only_indexes=True)

            # A file that is indexed already gains nothing by a guess, unless settling the columns
            # would mean indexing the files of other shares.
            guessing = _Guessing(first_files, leaves_indexed_files=len(tasks) == len(self._tasks))
            with contextlib.suppress(guesses.WrongGuessError):
                put_off, tasks = self._run(tasks, cores, done, guessing=guessing)
            if not tasks:
                return put_off
            self._settle(guessed, cores, done)
        return put_off + self._run(tasks, cores, done).put_off

    def _first_files_to_guess_by(self, settled: set[int]) -> dict[int, list[File]]:
        """For each of some chains that would otherwise fetch a file twice, its first files."""
        first_files = {}
        for number in settled:
            section, node = self._chains[number]
            files = {task.file.name: task.file for task in _for_chains(self._tasks, {number})}
            lacks_copies = any(
                file.is_remote and file.stamp not in self._shared_copies for file in files.values()
            )
            if lacks_copies and node.kind != "parquet":  # whose index needs little of a file
                # The tasks are in the order of whichever chain listed a file first.
                section.configure_process()
                listed = [files[file.name] for file in node.files() if file.name in files]
                first_files[number] = guesses.first_of(listed)
        return first_files

    def _settle(self, numbers: set[int], cores: int, done: Preparation) -> None:
        """Indexes all the files of some chains, those of other shares too."""
        if numbers:
            # Other shares may be at the same files. The cache's locks see that each is done once.
            self._run(_for_chains(self._tasks, numbers), cores, done, only_indexes=True)
        for number in numbers:
            # Files whose types cannot be settled are refused here, before any further work.
            with contextlib.suppress(CheckFailedError):
                _open_without_steps(self._chains[number])

    def _run(
        self,
        tasks: Sequence[_Task],
        cores: int,
        done: Preparation,
        *,
        only_indexes: bool = False,
        guessing: "_Guessing | None" = None,
    ) -> _Result:
        groups = _grouped(tasks, min(_GROUP_BYTES, _size(tasks) // (_GROUPS_A_WORKER * cores)))
        random.SystemRandom().shuffle(groups)  # so that other machines seldom take the same at once

        this_round = _Round(
            only_checks=done.only_checks,
            only_indexes=only_indexes,
            guessing=guessing,
            sound=frozenset(done.sound),
            shared_copies=self._shared_copies,
        )
        if min(cores, len(groups)) > 1:
            outcomes = _in_workers(self._choice, this_round, groups, cores)
        else:
            filler = _Filler(self._chains, this_round)
            outcomes = ((group, filler.fill(group)) for group in groups)

        put_off = []
        left = []
        with progress_bar("preparing", _size(tasks), "B") as advance, contextlib.closing(outcomes):
            for group, outcome in outcomes:
                done.add(outcome.done)
                put_off += outcome.put_off
                for stamp, ranges in outcome.fetched.items():
                    for start, stop in ranges:
                        self._shared_copies[stamp].note(start, stop)
                advance(_size(group), outcome.done.tokens)
                if outcome.has_shown_guess_wrong:
                    raise guesses.WrongGuessError
                if outcome.is_left:
                    left += group
        return _Result(put_off, left)


def use_cores(count: int) -> None:
    """Limits the tokenizer's threads. It must be called before the process first tokenizes."""
    os.environ["RAYON_NUM_THREADS"] = str(count)


# What there is to do.


def _chains_of(section: Section) -> list[_Chain]:
    """Gives a chain for each source that can list its files, in an order that workers agree on."""
    chains = []
    for owner in section.with_own_data().values():
        if owner.settings.source is None:
            continue
        nodes = [node for part in owner.parts().values() for node in part.walk()]
        for node in nodes:
            if node.can_list_files:
                steps = itertools.takewhile(
                    lambda placed: placed.step.treats_files_alone, node.steps
                )
                chains.append(_Chain(owner, dataclasses.replace(node, steps=tuple(steps))))
    return chains


def _tasks_of(chains: Mapping[int, _Chain]) -> list[_Task]:
    """Lists the chains' files, and gives a task for each."""
    tasks: dict[Stamp, _Task] = {}
    listings: dict[str, list[File]] = {}  # loaders mostly share a source, which is listed once
    for number, (section, node) in chains.items():
        section.configure_process()
        for step in node.steps:
            step.resolve()  # so that a function which cannot be imported is not put off

        source = repr(node.values)
        if source not in listings:
            listings[source] = node.files()
            restamp(listings[source])  # together: how much of each is read depends on their total
        for file in listings[source]:
            tasks.setdefault(file.stamp, _Task(file, [])).chains.append(number)
    return list(tasks.values())


def _for_chains(tasks: Sequence[_Task], wanted: set[int]) -> list[_Task]:
    """Gives what some tasks have of certain chains."""
    narrowed = [_Task(task.file, sorted(wanted.intersection(task.chains))) for task in tasks]
    return [task for task in narrowed if task.chains]


def _size(tasks: Sequence[_Task]) -> int:
    return sum(task.file.size for task in tasks)


def _grouped(tasks: Sequence[_Task], most_bytes: int) -> list[list[_Task]]:
    """Cuts tasks into runs of at most so many bytes. A larger file is a group alone."""
    groups: list[list[_Task]] = []
    group_bytes = 0
    for task in tasks:
        if not groups or group_bytes + task.file.size > most_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(task)
        group_bytes += task.file.size
    return groups


# Doing it, in any process.


class _Guessing(NamedTuple):
    """Says that a round guesses the columns of some chains."""

    first_files: dict[int, list[File]]  # by the chain's number
    leaves_indexed_files: bool


class _Round(NamedTuple):
    """What holds for every group, in one pass over the files."""

    only_checks: bool
    only_indexes: bool  # and so applies no step
    guessing: _Guessing | None
    sound: frozenset[str]  # the entries that have been built or verified already
    shared_copies: dict[Stamp, Copy]


class _Filler:
    """Takes one group of files after another through their chains."""

    def __init__(self, chains: Sequence[_Chain], this_round: _Round) -> None:
        self._chains = chains
        self._round = this_round
        self._whole_sources: dict[int, ShardsByFile] = {}  # by the chain's number
        self._guesses: dict[int, guesses.Guess] = {}  # likewise

    def fill(self, group: Sequence[_Task]) -> _Outcome:
        files_by_chain: dict[int, list[File]] = {}
        for task in group:
            for number in task.chains:
                files_by_chain.setdefault(number, []).append(task.file)

        shared = self._round.shared_copies
        copies = {
            task.file.stamp: shared[task.file.stamp] for task in group if task.file.stamp in shared
        }

        put_off = []
        is_left = False
        has_shown_guess_wrong = False
        guessing = self._round.guessing
        with (
            _without_warnings(),
            preparing(only_checks=self._round.only_checks, is_partial=True) as done,
            spool.spooling([task.file for task in group], copies),
        ):
            for number, files in sorted(files_by_chain.items()):
                try:
                    if guessing is not None and number in guessing.first_files:
                        is_left |= not self._apply_by_guess(guessing, number, files, done)
                    else:
                        self._apply_chain(number, files, done)
                except guesses.WrongGuessError:
                    has_shown_guess_wrong = True
                    break
                except CheckFailedError:
                    continue  # `done.problems` has it, and a check goes on to find the others
                except HostGlobalError as error:
                    if _is_about_one_file(error, done):
                        raise
                    put_off.append(f"{files[0].name}: {error}")
        return _Outcome(
            done,
            put_off,
            fetched={stamp: copy.ranges() for stamp, copy in copies.items()},
            is_left=is_left,
            has_shown_guess_wrong=has_shown_guess_wrong,
        )

    def _apply_chain(self, number: int, files: Sequence[File], done: Preparation) -> None:
        chain = self._chains[number]
        chain.section.configure_process()
        if self._round.only_indexes:
            _open_without_steps(chain, files)
            return

        if chain.needs_all_files:
            source = Source(self._whole_source(number, done).view_of(files))
        else:
            source = _open_without_steps(chain, files)
        _apply_steps(chain, source)

    def _apply_by_guess(
        self, guessing: _Guessing, number: int, files: Sequence[File], done: Preparation
    ) -> bool:
        """As `_apply_chain`, but it says whether it has, and may raise `WrongGuessError`."""
        chain = self._chains[number]
        first_files = guessing.first_files[number]
        done.sound |= self._round.sound  # or each group would verify the first files again
        try:
            if number not in self._guesses:
                open_files = functools.partial(_dataset_without_steps, chain)
                self._guesses[number] = guesses.Guess(first_files, open_files)
            some_files = self._guesses[number].view_of(files)
        except HostGlobalError as error:
            if _is_about_one_file(error, done):
                raise
            raise guesses.WrongGuessError from None  # such as for a column that only others have

        has_first_file = any(file.stamp == first.stamp for file in files for first in first_files)
        was_indexed_before = not has_first_file and not any(done.built.values())
        if was_indexed_before and guessing.leaves_indexed_files:
            return False

        try:
            _apply_steps(chain, Source(some_files))
        except Exception as error:
            if isinstance(error, HostGlobalError) and not _is_about_one_file(error, done):
                raise  # and it is put off
            # A function may fail for want of a column. If not, it fails again on the whole source.
            raise guesses.WrongGuessError from None
        return True

    def _whole_source(self, number: int, done: Preparation) -> ShardsByFile:
        if number not in self._whole_sources:
            done.sound |= self._round.sound  # or each worker would verify every index again
            source = _open_without_steps(self._chains[number])
            self._whole_sources[number] = ShardsByFile(dataset_of(source))
        return self._whole_sources[number]


def _open_without_steps(chain: _Chain, only: Sequence[File] = ()) -> Source:
    chain.section.configure_process()
    return chain.node.after(0).open(only)


def _dataset_without_steps(chain: _Chain, only: Sequence[File]) -> Dataset:
    return dataset_of(_open_without_steps(chain, only))


def _apply_steps(chain: _Chain, source: Source) -> None:
    if not len(source):
        return  # a step takes only a source that has examples
    for step in chain.node.steps:
        source = step.apply(source).source


def _is_about_one_file(error: HostGlobalError, done: Preparation) -> bool:
    """Whether the whole source is sure to be refused too, so that further work would be in vain.

    That is so if it stopped an entry from being built, since an entry is about one file. The
    exception is a missing column, which is null in this file if another file has it.
    """
    return error is done.failure and not isinstance(error, NoColumnError)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Drops warnings about the data, which the whole source gives again, and then only once."""

    def is_about_a_store(record: logging.LogRecord) -> bool:
        return record.module == "requests"  # such as that it is down

    logger = logging.getLogger("hostglobal")
    logger.addFilter(is_about_a_store)
    try:
        yield
    finally:
        logger.removeFilter(is_about_a_store)


# Worker processes.

_workers_filler: _Filler | None = None  # which each worker makes when it starts


def _in_workers(
    choice: ConfigChoice, this_round: _Round, groups: list[list[_Task]], cores: int
) -> Generator[tuple[list[_Task], _Outcome], None, None]:
    """Yields each group with its outcome, as soon as it is done."""
    process_count = min(cores, len(groups))
    other_children = set(multiprocessing.active_children())
    pool = concurrent.futures.ProcessPoolExecutor(
        process_count,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_start_worker,
        initargs=(choice, this_round, math.ceil(cores / process_count)),
    )
    with pool:
        try:
            group_of = {pool.submit(_fill_in_worker, group): group for group in groups}
            for future in concurrent.futures.as_completed(group_of):
                yield group_of[future], future.result()
            pool.shutdown()
        except concurrent.futures.BrokenExecutor:
            raise SourceError(
                "a worker process has died, perhaps for lack of memory. What was built is kept, so "
                "run this again, with fewer --workers."
            ) from None
        finally:  # or an error or Ctrl-C would wait for the files that they have begun
            for process in set(multiprocessing.active_children()) - other_children:
                process.kill()


def _start_worker(choice: ConfigChoice, this_round: _Round, threads: int) -> None:
    from tqdm import tqdm

    global _workers_filler
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends the workers
    threading.Thread(target=_end_with_parent, daemon=True).start()
    use_cores(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    os.environ["JAX_PLATFORMS"] = "cpu"  # a user's function may load JAX, and must take no device
    _workers_filler = _Filler(_chains_of(choice.load()), this_round)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _fill_in_worker(group: Sequence[_Task]) -> _Outcome:
    assert _workers_filler is not None
    return _workers_filler.fill(group)
