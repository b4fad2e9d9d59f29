"""The consumer's side of a stream of global batches, for iterators and loaders alike."""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, Self, TypeVar

import jax

from hostglobal.base.errors import HostTimeoutError, StateError, summarise
from hostglobal.stream import ambient, orbax_v1, state_files, waiting
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.verdict import Remainder
from hostglobal.stream.feed import Feed, MeteredFeed, Place
from hostglobal.stream.options import Options
from hostglobal.stream.padding import Padder
from hostglobal.stream.prefetch import Prefetcher
from hostglobal.stream.remainder import Rows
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
        self._place = start
        self._rows = rows
        self._options = options
        self._channel = channel
        self._padder = padder
        self._settings = ambient.capture()
        self._recorder = Recorder(rows.lifter.host)
        self._latest: Shapes | None = None  # of the last step consumed
        self._owed: Step | None = None  # taken by a `next` that was then interrupted
        self._closed = False
        self._exhausted = False  # whether `next` has raised StopIteration in this run
        self._maker: StepMaker | None = None  # of the present run
        self._run = self._last_to_read = self._new_run(start)
        self._process = os.getpid()

    def _new_run(self, place: Place, failure: Exception | None = None) -> Prefetcher:
        options = self._options
        rows = self._rows
        remainder = None
        if options.remainder != "error":
            assert options.batch_size is not None
            remainder = Remainder(options.remainder, options.batch_size, rows.shares)
        member = Member(
            self._channel.rounds(options.timeout),
            rows.lifter.host,
            step=place.step,
            settings=options.settings()
            | {"pad option": repr(self._padder)}
            | self._feed.settings(place),
            remainder=remainder,
            skip_bad=options.skip_bad,
        )
        maker = StepMaker(
            rows,
            options,
            self._padder,
            self._recorder,
            self._feed.knows_rows,
            failure,
            has_lifted=self._maker is not None and self._maker.has_lifted,
        )
        self._maker = maker
        return Prefetcher(
            self._feed, place.cursor, maker, member, options, self._recorder, self._settings
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._check_process()
        start, step, before = time.perf_counter(), self._owed, self._place
        try:
            step = step or self._run.head()
            self._run.release(step)
            self._place, self._owed = Place(step.cursor, before.step + 1), None
            self._latest = latest = step.shapes()
            self._recorder.consumed(latest.rows, latest.signature.nbytes, step.counts, start)
            return step.element
        except StopIteration:
            self._exhausted = True
            raise
        except BaseException:  # at whichever line Ctrl-C strikes, the batch is not lost
            self._place, self._owed = before, step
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

    def _restore(self, read_state: Callable[[], Any]) -> None:
        self._move(lambda: self._feed.load(read_state()))

    def _move(self, find_place: Callable[[], Place]) -> None:
        # Even a host that refuses the place starts over, from where it is, to meet its peers.
        place = self._place
        try:
            place = find_place()
        finally:
            self._restart(place)

    def reset(self) -> None:
        """Rewinds to the start of the stream. Call it on every host."""
        self._restart(None)

    async def save(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax's v1 API save the stream. You do not call it yourself.

        Args:
          directory: Where Orbax wants the state.
        """
        return orbax_v1.write_in_background(snapshot(self), directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Lets Orbax's v1 API restore the stream. You do not call it yourself.

        Args:
          directory: Where Orbax has the state.
        """

        async def in_background() -> None:
            restore_from(self, directory)

        return in_background()

    def _restart(self, place: Place | None) -> None:
        """Begins one new run, whatever fails, so that this host still pairs with its peers."""
        self._check_process()
        # A run of which peers have heard nothing hands its keys on. So a host that restores
        # before its first step, or tries again, still meets one that does not.
        heard = self._run.agreeing or self._closed
        self._run.close(tell_peers=heard)
        if heard:
            self._channel.next_run()
        self._owed = None
        self._closed = False
        self._exhausted = False
        try:
            if not waiting.join(self._last_to_read.read_thread, self._options.timeout):
                raise HostTimeoutError(
                    f"host {self._rows.lifter.host} cannot restore: its loader has been reading "
                    f"one batch for {self._options.timeout:g} s. Look there for what is stuck, or "
                    "raise timeout."
                )
            place = self._feed.seek(place)
        except BaseException as error:
            failure = StateError(
                f"host {self._rows.lifter.host} does not know where it is, since its last restore "
                f"failed ({summarise(error)}). Call set_state again, or reset."
            )
            self._run = self._new_run(place or self._place._replace(step=0), failure)
            raise
        self._place = place
        self._run = self._last_to_read = self._new_run(place)

    @property
    def element_spec(self) -> Any:
        """The `ShapeDtypeStruct`s of the latest batch, or else the first. It consumes nothing."""
        shapes = self._latest
        if shapes is None:
            self._check_process()
            # Where a host may be short or dry, only its peers can tell it the shapes.
            uneven = self._options.remainder != "error" and not self._feed.knows_rows
            uneven |= self._padder is not None
            with contextlib.suppress(StopIteration):
                step = self._owed or self._run.head(agreed=uneven)
                shapes = step.shapes() if step.signature else None
            if shapes is None:
                raise StateError(
                    "this stream has no batch, so it has no element_spec. Check that its iterator "
                    "yields something."
                )
        if not self._options.with_valid:
            return shapes.signature.element_spec()
        sharding = jax.NamedSharding(self._rows.lifter.mesh, jax.P(self._rows.shares.axes))
        valid = jax.ShapeDtypeStruct((shapes.rows,), bool, sharding=sharding)
        return shapes.signature.element_spec(), valid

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
        """Closes the run, unless the constructor failed or this is a forked child."""
        if getattr(self, "_process", None) != os.getpid():
            return False
        self._owed, self._closed = None, True
        self._run.close()
        return True

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise StateError(
                f"this stream belongs to process {self._process}, but is used in its forked child "
                f"{os.getpid()}. Read it only in the parent, and start workers by spawning them."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._abandon()


def snapshot(stream: Stream[Any]) -> state_files.Snapshot:
    """This host's part of the present state. Every host takes one, so that all refuse alike."""
    name, writer = stream._feed.state_file()
    return state_files.Snapshot(name, state_files.to_text(stream.get_state()), writer)


def restore_from(stream: Stream[Any], folder: Any) -> None:
    stream._restore(lambda: state_files.read(folder, stream._feed.state_file()[0]))
