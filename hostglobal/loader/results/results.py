"""`Results`: a loop over a loader, whose outputs are written exactly once."""

import collections
import functools
import logging
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, Self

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
from hostglobal.data.examples.copying import own
from hostglobal.io.storage.background import Pool
from hostglobal.io.storage.files import PathLike
from hostglobal.io.storage.folders import folder_at
from hostglobal.loader.loader import Loader
from hostglobal.loader.results import tables
from hostglobal.loader.results.commits import Commit
from hostglobal.loader.results.opening import open_together
from hostglobal.loader.results.writer import Writer
from hostglobal.stream.agreement.meetings import Meetings

logger = logging.getLogger("hostglobal")

_QUEUED_BYTES = 64 << 20
_CHECKED_EVERY = 100  # steps, so that a failure shows soon however rare commits are
_GRACE = 3.0  # after an exception, the seconds for a commit that is under way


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
        self._meetings = Meetings(loader._rows.lifter.mesh, name, self._timeout)
        try:
            last = open_together(
                self._folder, self._meetings, self._settings, self._first, self._check
            )
            loader.set_state(last.state)
        except BaseException:
            self._meetings.leave()
            raise
        self._writer = Writer(self._folder, self._meetings, last, tables.stated_types(types))
        self._thread = Pool(1, "results")
        self._queued = collections.deque[tuple[Future[None], int]]()  # each with its bytes
        self._meeting: Future[Any] | None = None  # the latest
        self._unwritten: tuple[int, jax.Array] | None = None  # a step's position, and its `valid`
        self._steps = 0
        self._position = last.state["position"]
        self._is_closed = False
        if last.is_last:
            logger.info(
                "%s is finished already, so there is nothing to do.", printable(self._folder.name)
            )

    def _settings(self) -> str:
        types = tables.stated_types(self._types)
        arguments.whole_number("every", self._every, least=1)
        if not isinstance(self._version, str | int | None):
            raise ConfigError(f"version must be text or a whole number, but is {self._version!r}.")
        if self._loader._spec.total is None or not self._loader._options.with_valid:
            raise ConfigError(
                "Results needs a loader that ends, and that says which rows are valid. Pass it "
                'epochs=1, with_valid=True and remainder="pad".'
            )
        return f"{self._folder.name}, every={self._every}, version={self._version!r}, types={types}"

    def _first(self) -> Commit:
        return Commit(
            self._version,
            self._loader._spec.total or 0,
            self._loader._feed.save(self._loader._feed.start),
        )

    def _check(self, commit: Commit) -> None:
        try:
            if commit.version != self._version:
                raise StateError(f"their version is {commit.version!r}, not {self._version!r}.")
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
        except StateError as error:
            raise StateError(
                f"{self._folder.name} has other results: {error} Or give another folder."
            ) from None

    @property
    def summary(self) -> dict[str, int]:
        """Of all commits so far: the `rows` that are written, and the `lost_rows` of `skip_bad`."""
        return self._writer.last.summary

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._writer.last.is_last and self._meeting is None:
            raise StopIteration
        if self._is_closed:
            raise StateError("these Results are closed. Open them again, to go on.")
        if self._unwritten is not None:
            raise StateError("a step has not been written. Call write once in each step.")
        if (start := self._loader._place.cursor) != self._position:
            raise StateError("the loader has moved. Leave it alone while Results go through it.")
        is_last = start == self._loader._spec.end_from(start)
        try:
            if is_last:
                self._finish()
            else:
                self._commit_if_due()
        except Exception:
            self._close(0)
            raise
        if is_last:
            raise StopIteration
        element = next(self._loader)
        self._unwritten, self._position = (start, element[1]), self._loader._place.cursor
        self._steps += 1
        return element

    def _commit_if_due(self) -> None:
        steps_since_commit = self._steps % self._every
        if not self._steps or steps_since_commit % _CHECKED_EVERY:
            return
        if steps_since_commit:
            self._start_meeting(self._writer.check)
        else:
            self._start_meeting(self._writer.commit, self._loader.get_state())

    def _finish(self) -> None:
        """Commits the last rows, gives all files one schema, and marks the results as finished."""
        state = self._loader.get_state()
        self._start_meeting(self._writer.commit, state)
        self._start_meeting(self._writer.files_to_look_at, self._loader._rows.lifter.grid.hosts)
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
        if self._meeting is None:
            return None
        result = self._await(self._meeting)
        self._meeting = None
        return result

    def _await(self, job: "Future[Any]") -> Any:
        if wait([job], 2 * self._timeout).not_done:  # a meeting has its own timeout, and says more
            raise HostTimeoutError(
                f"host {jax.process_index()} has been writing to {self._folder.name} for "
                f"{2 * self._timeout:g} s. Look for what is stuck, or raise the loader's timeout."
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
        columns = _own(results, valid, len(rows))
        self._unwritten = None
        if len(rows):
            real_rows, order = self._loader._spec.real_rows(start), self._loader._spec.order
            positions = order.positions_of(np.array([start]), real_rows, rows)[0]
            self._queue({"position": positions} | columns)

    def _queue(self, columns: dict[str, Any]) -> None:
        queued, size = self._queued, sum(map(_size_of, jax.tree.leaves(columns)))
        while queued and (queued[0][0].done() or size + sum(x for _, x in queued) > _QUEUED_BYTES):
            self._await(queued.popleft()[0])
        queued.append((self._thread.submit(functools.partial(self._writer.add, columns)), size))

    def _close(self, seconds: float) -> bool:
        """It waits so long for a meeting that has begun, and says whether that is over."""
        is_over = self._meeting is None or not wait([self._meeting], seconds).not_done
        if not self._is_closed:
            self._is_closed = True
            self._thread.close()
            if is_over:
                self._meetings.leave()
        return is_over

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        was_closed = self._is_closed
        self._close(self._timeout if error is None else _GRACE)
        if error is None and not was_closed:
            self._await_meeting()


def _wait_for_arrays(columns: Mapping[str, Any]) -> None:
    for column in columns.values():
        if isinstance(column, Mapping):
            _wait_for_arrays(column)
        elif isinstance(column, jax.Array):
            column.block_until_ready()


def _own(tree: Mapping[str, Any], valid: jax.Array, count: int) -> dict[str, Any]:
    """A copy of this host's rows of each column, so that the caller may reuse its buffers."""
    # Finding the rows of an array may take a collective, so all hosts go in one order.
    found: dict[str, Any] = {}
    for key in sorted(tree, key=str):
        value = tree[key]
        if not isinstance(key, str):
            raise ConfigError(f"the columns of results are named by text, not by {key!r}.")
        if isinstance(value, Mapping):
            found[key] = _own(value, valid, count)
        elif isinstance(value, list | tuple):
            if len(value) != count:
                raise PartitionError(
                    f"on host {jax.process_index()}, the result {key!r} is a list of {len(value)}, "
                    f"but the host owns {count} rows. Make it from hg.own_rows(..., valid)."
                )
            found[key] = own(list(value))
        elif isinstance(value, np.ndarray) and value.shape[:1] == (count,):
            found[key] = own(value)
        else:
            rows = own_rows({key: value}, valid)[key]
            found[key] = rows if isinstance(value, jax.Array) else own(rows)
    return {key: found[key] for key in tree}


def _size_of(leaf: Any) -> int:
    return leaf.nbytes if isinstance(leaf, np.ndarray) else sys.getsizeof(leaf)
