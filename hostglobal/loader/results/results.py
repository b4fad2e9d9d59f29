"""`Results`: a loop over a loader, whose outputs are written exactly once.

All here runs on the user's thread. `write` copies this host's rows, and queues them for the
`Writer`, which has a thread of its own. Every so many steps, `__next__` queues a *meeting* behind
them, at which all hosts' writers commit. The loop does not wait for a meeting until the next is
due, so the devices keep working while files are written.
"""

import collections
import functools
import logging
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from hostglobal.arrays.placement.own_rows import own_rows
from hostglobal.base import arguments
from hostglobal.base.errors import (
    ConfigError,
    HostTimeoutError,
    PartitionError,
    StateError,
    printable,
)
from hostglobal.data.examples.copying import copy_example
from hostglobal.io.storage.background import Pool
from hostglobal.io.storage.files import PathLike
from hostglobal.io.storage.folders import folder_at
from hostglobal.loader.loader import Loader
from hostglobal.loader.results import tables
from hostglobal.loader.results.commits import Commit
from hostglobal.loader.results.opening import open_together
from hostglobal.loader.results.writer import Writer
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.agreement.meetings import Meetings

logger = logging.getLogger("hostglobal")

_QUEUED_BYTES = 64 << 20  # the most that may wait for the writer, before `write` waits too
_CHECKED_EVERY = 100  # steps, so that a failure shows soon however rare commits are
_GRACE = 3.0  # after an exception, the seconds for a commit that is under way


class _Step(NamedTuple):
    """A step that the loop has yielded."""

    position: int
    valid: jax.Array


class _QueuedRows(NamedTuple):
    """A step's rows, on their way to the writer."""

    job: Future[None]
    nbytes: int


class Results:
    """Goes through a loader, and writes what you compute for each valid row to Parquet, once.

    Every host makes one, and loops over it. If the job is killed, run it again, on any number of
    hosts: it goes on from the last commit.

    Args:
      path: A folder that all hosts share, or a URL. It must be new, empty, or have these results.
      loader: One that ends, and has `with_valid=True`. Its place is set to that of the last commit.
      every: How many steps lie between commits.
      version: Text or a number that names the model, such as its checkpoint's path. Results of
        another version are refused, so that two models never fill one folder. None names no model.
      types: The type of some columns, as pyarrow's types or their names, such as
        `{"note": "string"}`. Any other column's type comes from its values.

    Raises:
      ConfigError: The loader does not suit, or the folder has other files or is not shared.
      StateError: The folder has results of another version or stream, or a newer job takes over.
      SourceError: A file cannot be written. Other hosts then raise `HostFailedError`.

    Example:
      >>> options = {"batch_size": 8, "remainder": "pad", "with_valid": True}
      >>> loader = hg.Loader(np.arange(30), mesh=mesh, **options)
      >>> with hg.Results("squares", loader, version="squares-1") as results:
      ...     for batch, _ in results:
      ...         results.write({"number": batch, "square": batch**2})
    """

    def __init__(
        self,
        path: PathLike,
        loader: Loader,
        every: int = 100,
        *,
        version: str | int | None,
        types: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(loader, Loader):
            raise ConfigError(f"Results needs an hg.Loader, not a {type(loader).__name__}.")
        self._loader = loader
        self._timeout = loader._options.timeout
        self._folder = folder_at(path)
        self._every = every
        self._version = version
        self._types = types

        name = f"the Results of {loader._options.name}"
        rounds = Channel(loader._rows.lifter.mesh, name, check="shapes").rounds(self._timeout)
        self._meetings = Meetings(rounds, name, self._timeout)
        try:
            last = open_together(
                self._folder,
                self._meetings,
                settings=self._checked_settings,
                first=self._first_commit,
                check=self._check_same_results,
            )
            loader.set_state(last.state)
        except BaseException:
            self._meetings.leave()
            raise

        self._writer = Writer(self._folder, self._meetings, last, tables.stated_types(types))
        self._thread = Pool(1, "results")
        self._queued = collections.deque[_QueuedRows]()
        self._meeting: Future[Any] | None = None  # the latest, until it has been waited for
        self._unwritten: _Step | None = None
        self._steps = 0  # of this job
        self._position = last.state["position"]  # where the loader should be
        self._is_closed = False
        if last.is_last:
            logger.info(
                "%s is finished already, so there is nothing to do.", printable(self._folder.name)
            )

    def _checked_settings(self) -> str:
        """Checks the arguments, and describes those that all hosts must have in common."""
        types = tables.stated_types(self._types)
        arguments.whole_number("every", self._every, least=1)
        if not isinstance(self._version, str | int | None):
            raise ConfigError(f"version must be text or a whole number, but is {self._version!r}.")
        if self._loader._spec.total is None or not self._loader._options.with_valid:
            raise ConfigError(
                "Results needs a loader that ends, and that says which rows are valid. Pass it "
                'epochs=1, with_valid=True and remainder="pad".'
            )
        if self._loader._spec.microbatches is not None:
            raise ConfigError("Results takes one batch at a time. Leave out microbatches.")
        return f"{self._folder.name}, every={self._every}, version={self._version!r}, types={types}"

    def _first_commit(self) -> Commit:
        """The commit for a new folder: at the stream's start, wherever the loader may be."""
        feed = self._loader._feed
        return Commit(
            version=self._version,
            examples=self._loader._spec.total or 0,
            state=feed.save(feed.start),
        )

    def _check_same_results(self, commit: Commit) -> None:
        """Raises if a commit is of another model, or another stream."""
        try:
            if commit.version != self._version:
                raise StateError(f"their version is {commit.version!r}, not {self._version!r}.")
            self._check_same_stream(commit)
        except StateError as error:
            raise StateError(
                f"{self._folder.name} has other results: {error} Or give another folder."
            ) from None

    def _check_same_stream(self, commit: Commit) -> None:
        try:
            total = self._loader._feed.load(commit.state).spec.total
        except StateError:
            # The loader's advice on changed data is of no use if the length has changed.
            total = self._loader._spec.total
            if total == commit.examples:
                raise
        if total != commit.examples:
            raise StateError(
                f"their stream has {commit.examples} examples, not {total}. Read the same."
            )

    @property
    def summary(self) -> dict[str, int]:
        """Of all commits so far: the `rows` that are written, and the `lost_rows` of `skip_bad`."""
        return self._writer.last.summary

    def __repr__(self) -> str:
        if "_writer" not in vars(self):  # as a debugger sees one whose constructor has raised
            return "Results(not yet made)"
        last = self._writer.last
        progress = f"{last.rows:,} of {last.examples:,} rows committed"
        return f"Results({self._folder.name!r}, version={self._version!r}, {progress})"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._writer.last.is_last and self._meeting is None:
            raise StopIteration
        if self._is_closed:
            raise StateError("these Results are closed. Open them again, to go on.")
        if self._unwritten is not None:
            raise StateError("a step has not been written. Call write once in each step.")
        start = self._loader._place.cursor
        if start != self._position:
            raise StateError("the loader has moved. Leave it alone while Results go through it.")

        # Every step so far has been written, so the loader's state now matches the rows.
        is_at_end = start == self._loader._spec.end_from(start)
        try:
            if is_at_end:
                self._finish()
            else:
                self._meet_if_due()
        except Exception:
            self._close(seconds=0)
            raise
        if is_at_end:
            raise StopIteration

        element = next(self._loader)
        self._unwritten = _Step(position=start, valid=element[1])
        self._position = self._loader._place.cursor
        self._steps += 1
        return element

    def _meet_if_due(self) -> None:
        """Starts a commit, or else a check for failures, if it is time for one."""
        if self._steps == 0:
            return
        steps_since_commit = self._steps % self._every
        if steps_since_commit == 0:
            self._start_meeting(self._writer.commit, self._loader.get_state())
        elif steps_since_commit % _CHECKED_EVERY == 0:
            self._start_meeting(self._writer.check)

    def _finish(self) -> None:
        """Commits the last rows, gives all files one schema, and marks the results as finished."""
        state = self._loader.get_state()
        self._start_meeting(self._writer.commit, state)

        hosts = self._loader._rows.lifter.grid.hosts
        self._start_meeting(self._writer.files_to_look_at, hosts)
        names = self._await_meeting()
        has_more = True
        while has_more:
            self._start_meeting(self._writer.rewrite_some, names)
            has_more = self._await_meeting()

        self._start_meeting(self._writer.commit, state, is_last=True)
        self._await_meeting()

    def _start_meeting(self, job: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Hands a job to the writer's thread, once the one before is over."""
        self._await_meeting()
        self._meeting = self._thread.submit(functools.partial(job, *args, **kwargs))

    def _await_meeting(self) -> Any:
        """Waits for the latest meeting, if there is one, and gives its result."""
        if self._meeting is None:
            return None
        result = self._await(self._meeting)
        self._meeting = None
        return result

    def _await(self, job: Future[Any]) -> Any:
        """Waits for a job of the writer's thread, and gives its result."""
        # A meeting's own timeout should come first, since its error says which host is late.
        seconds = 2 * self._timeout
        if not _ends_within(job, seconds):
            raise HostTimeoutError(
                f"host {jax.process_index()} has been writing to {self._folder.name} for "
                f"{seconds:g} s. Look for what is stuck, or raise the loader's timeout."
            )
        return job.result()

    def write(self, results: Mapping[str, Any]) -> None:
        """Takes this step's results. Call it once in each step, on every host.

        Args:
          results: A dict of columns, which may be nested. Each is an array with a row for each row
            of the batch, or one of the batch's `"host"` leaves. What you compute on the host from
            `hg.own_rows` may be a list or a numpy array with just those rows.

        Raises:
          PartitionError: A column has other rows than the batch.
          StateError: This step has been written already.
        """
        if self._unwritten is None or self._is_closed:
            raise StateError("there is no step to write. Call write once in each step of the loop.")
        if not isinstance(results, Mapping) or "position" in results:
            raise ConfigError('write takes a dict of columns, to which it adds "position" itself.')
        start, valid = self._unwritten

        # Columns move one at a time, and no move may overlap the computing of a later column.
        _wait_for_arrays(results)
        rows = own_rows(np.arange(len(valid)), valid)
        columns = _copy_own_rows(results, valid, len(rows))
        self._unwritten = None

        if len(rows):
            spec = self._loader._spec
            (positions,) = spec.order.positions_of(np.array([start]), spec.real_rows(start), rows)
            self._queue({"position": positions} | columns)

    def _queue(self, columns: dict[str, Any]) -> None:
        """Hands a step's rows to the writer, once there is room for them."""
        nbytes = sum(map(_size_of, jax.tree.leaves(columns)))
        queued = self._queued
        while queued:
            oldest = queued[0].job
            if not oldest.done() and nbytes + sum(rows.nbytes for rows in queued) <= _QUEUED_BYTES:
                break
            queued.popleft()
            self._await(oldest)
        job = self._thread.submit(functools.partial(self._writer.add, columns))
        queued.append(_QueuedRows(job, nbytes))

    def _close(self, seconds: float) -> None:
        """Ends the writer's thread, after waiting at most so long for a meeting that has begun."""
        is_meeting_over = self._meeting is None or _ends_within(self._meeting, seconds)
        if not self._is_closed:
            self._is_closed = True
            self._thread.close()
            # Only one thread at a time may use the meetings.
            if is_meeting_over:
                self._meetings.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        was_closed = self._is_closed
        self._close(self._timeout if error is None else _GRACE)
        if error is None and not was_closed:
            self._await_meeting()  # which raises, if the last commit has failed


def _ends_within(job: Future[Any], seconds: float) -> bool:
    return not wait([job], seconds).not_done


def _wait_for_arrays(columns: Mapping[str, Any]) -> None:
    for column in columns.values():
        if isinstance(column, Mapping):
            _wait_for_arrays(column)
        elif isinstance(column, jax.Array):
            column.block_until_ready()


def _copy_own_rows(columns: Mapping[str, Any], valid: jax.Array, count: int) -> dict[str, Any]:
    """Copies this host's `count` rows of each column, so that the caller may reuse its buffers."""
    # Finding the rows of an array may take a collective, so all hosts go in one order.
    copies: dict[str, Any] = {}
    for key in sorted(columns, key=str):
        column = columns[key]
        if not isinstance(key, str):
            raise ConfigError(f"the columns of results are named by text, not by {key!r}.")
        if isinstance(column, Mapping):
            copies[key] = _copy_own_rows(column, valid, count)
        elif isinstance(column, list | tuple):
            if len(column) != count:
                raise PartitionError(
                    f"on host {jax.process_index()}, the result {key!r} is a list of "
                    f"{len(column)}, but the host owns {count} rows. Make it from "
                    "hg.own_rows(..., valid)."
                )
            copies[key] = copy_example(list(column))
        elif isinstance(column, np.ndarray) and column.shape[:1] == (count,):
            copies[key] = copy_example(column)
        else:
            # It has the whole batch's rows. With its key, an error can name it.
            rows = own_rows({key: column}, valid)[key]
            copies[key] = rows if isinstance(column, jax.Array) else copy_example(rows)
    return {key: copies[key] for key in columns}  # in the user's order


def _size_of(leaf: Any) -> int:
    return leaf.nbytes if isinstance(leaf, np.ndarray) else sys.getsizeof(leaf)
