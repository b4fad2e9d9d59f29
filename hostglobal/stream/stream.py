"""The consumer's side of a stream of global batches, for iterators and loaders alike.

A `Stream` knows the place that its loop has reached, and has one *run* at a time, a `Prefetcher`
that reads on from there. A restore, a seek or a reset closes the run and begins another.

Hosts pair their runs by counting them. So whatever goes wrong in a restore, each host must end up
with exactly one new run, or its peers would wait for it in a run that it never joins.
"""

import contextlib
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, Self, TypeVar

import jax

from hostglobal.base.errors import HostTimeoutError, StateError, summarise
from hostglobal.stream import ambient, state_files, waiting
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.verdict import Remainder
from hostglobal.stream.feed import Feed, MeteredFeed, Place
from hostglobal.stream.options import Options
from hostglobal.stream.padding import Padder
from hostglobal.stream.prefetch import Prefetcher
from hostglobal.stream.rows import Rows
from hostglobal.stream.stats import Recorder, Stats
from hostglobal.stream.steps import Shapes, Step, StepMaker

SomeFeed = TypeVar("SomeFeed", bound=Feed)


class Stream(Generic[SomeFeed]):
    """Reads `feed` from `start` on. Its threads never refer to it, so dropping it closes it."""

    def __init__(
        self,
        feed: SomeFeed,
        start: Place,
        rows: Rows,
        options: Options,
        channel: Channel,
        padder: Padder | None,
    ) -> None:
        self._feed = feed
        self._rows = rows
        self._options = options
        self._channel = channel
        self._padder = padder
        self._jax_settings = ambient.capture()
        self._recorder = Recorder(rows.lifter.host)

        self._place = start  # just after the last step that the loop took
        self._latest_shapes: Shapes | None = None  # of that step
        self._owed: Step | None = None  # taken from the run by a `next` that was then interrupted
        self._closed = False
        self._exhausted = False  # whether `next` has raised StopIteration in this run

        self._maker: StepMaker | None = None  # of the present run
        self._run = self._new_run(start)
        # The last run that could use the feed. One that stands for a failed restore never does.
        self._last_to_read = self._run

        # This is set last, since `_abandon` takes it as the sign that the stream is whole.
        self._process = os.getpid()

    def _new_run(self, place: Place, failure: Exception | None = None) -> Prefetcher:
        """Makes a run from `place`. With a `failure`, it reads nothing, and raises that."""
        has_lifted = self._maker is not None and self._maker.has_lifted
        member = self._new_member(place)
        self._maker = StepMaker(
            rows=self._rows,
            options=self._options,
            padder=self._padder,
            recorder=self._recorder,
            knows_rows=self._feed.knows_rows,
            failure=failure,
            has_lifted=has_lifted,
        )
        return Prefetcher(
            feed=self._feed,
            cursor=place.cursor,
            maker=self._maker,
            member=member,
            options=self._options,
            recorder=self._recorder,
            jax_settings=self._jax_settings,
        )

    def _new_member(self, place: Place) -> Member:
        """This host's part in the agreement of a run from `place`."""
        options = self._options
        remainder = None
        if options.remainder != "error":
            assert options.batch_size is not None
            remainder = Remainder(options.remainder, options.batch_size, self._rows.shares)

        rounds = self._channel.rounds(options.timeout)
        settings = options.settings()
        settings["pad option"] = repr(self._padder)
        settings["microbatches option"] = self._rows.lifter.microbatches
        settings.update(self._feed.settings(place))
        return Member(
            rounds,
            self._rows.lifter.host,
            step=place.step,
            settings=settings,
            remainder=remainder,
            skip_bad=options.skip_bad,
        )

    def __repr__(self) -> str:
        kind = type(self).__name__
        if "_process" not in vars(self):  # as a debugger sees one whose constructor has raised
            return f"{kind}(not yet made)"
        facts = [f"name={self._options.name!r}"]
        if self._options.batch_size is not None:
            facts.append(f"batch_size={self._options.batch_size}")
        facts.append(f"mesh={dict(self._rows.lifter.mesh.shape)}")
        facts.append("closed" if self._closed else f"at step {self._place.step:,}")
        return f"{kind}({', '.join(facts)})"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._check_process()
        asked_at = time.perf_counter()
        place_before = self._place
        step = self._owed

        # At whichever line Ctrl-C strikes, the batch must not be lost, or this host would be a step
        # ahead of its peers. So the step is in hand before the run lets go of it, and the handler
        # undoes the move and keeps the step for the next call. Even the `return` is inside.
        try:
            if step is None:
                step = self._run.head()
            self._run.release(step)
            self._place = Place(step.cursor, place_before.step + 1)
            self._owed = None
            shapes = step.shapes()
            self._latest_shapes = shapes
            self._recorder.consumed(shapes.rows, shapes.signature.nbytes, step.counts, asked_at)
            return step.element
        except StopIteration:
            self._exhausted = True
            raise
        except BaseException:
            self._place = place_before
            self._owed = step
            raise

    def get_state(self) -> dict[str, Any]:
        """The state just after the last batch that your loop took. Prefetched ones do not count.

        Raises:
          StateError: It wraps an iterator that has no state.
        """
        return self._feed.save(self._place)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state. Call it on every host.

        Args:
          state: What `get_state` returned.

        Raises:
          StateError: The state is from other data or other settings.
        """
        self._restore(lambda: state)

    def reset(self) -> None:
        """Rewinds to the start of the stream. Call it on every host."""
        self._restart(None)

    async def save(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax's v1 API save the stream. You do not call it yourself.

        Args:
          directory: Where Orbax wants the state.
        """
        return state_files.write_for_orbax_v1(snapshot(self), directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax's v1 API restore the stream. You do not call it yourself.

        Args:
          directory: Where Orbax has the state.
        """

        async def in_background() -> None:
            restore_from(self, directory)

        return in_background()

    def _restore(self, read_state: Callable[[], Any]) -> None:
        """Moves to a state. It takes a function, because reading the state may fail too."""
        self._move(lambda: self._feed.load(read_state()))

    def _move(self, find_place: Callable[[], Place], *, meets_peers: bool = False) -> None:
        """Begins a new run at the place that `find_place` returns. That may hold a meeting."""
        # Even a host that refuses the place starts over, from where it is, to meet its peers.
        place = self._place
        try:
            place = find_place()
        finally:
            self._restart(place, has_met_peers=meets_peers)

    def _restart(self, place: Place | None, *, has_met_peers: bool = False) -> None:
        """Closes the run and begins one other, whatever fails. None is the stream's start."""
        self._check_process()
        # A run of which peers have heard nothing hands its keys on. So a host that restores
        # before its first step, or tries again, still meets one that does not.
        peers_have_heard = self._run.is_agreeing or self._closed or has_met_peers
        self._run.close(tell_peers=peers_have_heard)
        if peers_have_heard:
            self._channel.next_run()
        self._owed = None
        self._closed = False
        self._exhausted = False

        try:
            self._wait_for_reader()
            place = self._feed.seek(place)
        except BaseException as error:
            # The feed may have moved part of the way, so nothing that it gives can be trusted.
            failure = StateError(
                f"host {self._rows.lifter.host} does not know where it is, since its last restore "
                f"failed ({summarise(error)}). Call set_state again, or reset."
            )
            if place is None:
                place = self._place._replace(step=0)
            self._run = self._new_run(place, failure)
            raise

        self._place = place
        # One statement sets both, so that Ctrl-C cannot leave the next restore to close one run
        # and then wait for another.
        self._run = self._last_to_read = self._new_run(place)

    def _wait_for_reader(self) -> None:
        """Waits for a closed run's last fetch, since the feed must not be moved during one."""
        if not waiting.join(self._last_to_read.read_thread, self._options.timeout):
            raise HostTimeoutError(
                f"host {self._rows.lifter.host} cannot restore: its loader has been reading "
                f"one batch for {self._options.timeout:g} s. Look there for what is stuck, or "
                "raise timeout."
            )

    @property
    def element_spec(self) -> Any:
        """The `ShapeDtypeStruct`s of the latest batch, or else the first. It consumes nothing."""
        shapes = self._latest_shapes
        if shapes is None:
            shapes = self._first_shapes()
        batch_spec = shapes.signature.element_spec()
        if not self._options.with_valid:
            return batch_spec

        sharding = jax.NamedSharding(self._rows.lifter.mesh, jax.P(self._rows.shares.axes))
        valid_spec = jax.ShapeDtypeStruct((shapes.rows,), bool, sharding=sharding)
        return batch_spec, self._rows.lifter.struct_for(valid_spec, shapes.rows)

    def _first_shapes(self) -> Shapes:
        """Waits for the first step, without consuming it, and returns its shapes."""
        self._check_process()
        # Where a host may be short or dry, or its rows narrower than others', only its peers can
        # tell it the shapes. Otherwise they are not involved, so one host alone may ask.
        may_run_short = self._options.remainder != "error" and not self._feed.knows_rows
        needs_peers = may_run_short or self._padder is not None

        step = self._owed
        if step is None:
            with contextlib.suppress(StopIteration):
                step = self._run.head(agreed=needs_peers)
        if step is None or step.signature is None:
            raise StateError(
                "this stream has no batch, so it has no element_spec. Check that its iterator "
                "yields something."
            )
        return step.shapes()

    @property
    def stats(self) -> Stats:
        """Steps, rows and bytes consumed, where the time went, and which hosts arrive last."""
        traffic = self._feed.traffic() if isinstance(self._feed, MeteredFeed) else None
        return self._recorder.snapshot(traffic)

    def close(self) -> None:
        """Stops reading and frees what was prefetched. It never waits for other hosts."""
        if self._abandon():
            waiting.join(self._run.read_thread, waiting.READER_GRACE)

    def _abandon(self) -> bool:
        """Closes the run without waiting, as a finalizer must, and returns whether it did.

        It does nothing if the constructor failed, or in a forked child, whose parent still has the
        stream.
        """
        if getattr(self, "_process", None) != os.getpid():
            return False
        self._owed = None
        self._closed = True
        self._run.close()
        return True

    def _check_process(self) -> None:
        """Raises in a forked child, which has none of the threads and would wait for ever."""
        if self._process != os.getpid():
            raise StateError(
                f"this stream belongs to process {self._process}, but is used in its forked child "
                f"{os.getpid()}. Read it only in the parent, and start workers by spawning them."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # As Python shuts down, the exit hook has closed the run, and this module's globals may be
        # gone already. An argument's default outlives them.
        if not _is_finalizing():
            self._abandon()


# These two are for checkpointers. As methods, they would be part of the public classes.


def snapshot(stream: Stream[Any]) -> state_files.Snapshot:
    """This host's part of the present state. Every host takes one, so that all refuse alike."""
    name, writer = stream._feed.state_file()
    text = state_files.to_text(stream.get_state())
    return state_files.Snapshot(name=name, text=text, writer=writer)


def restore_from(stream: Stream[Any], folder: Any) -> None:
    """Restores a stream from this host's file in a checkpoint's folder."""

    def read_state() -> Any:
        name, _ = stream._feed.state_file()
        return state_files.read(folder, name)

    stream._restore(read_state)
