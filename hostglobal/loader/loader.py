"""`Loader`: global batches that depend on the source and the seed alone.

A loader is a `Stream` over a `LoaderFeed`. This module checks its arguments, against each other and
against the data, so that a mistake shows before the first step. The methods that a loader has
beyond a stream's, such as `seek` and `describe`, only ask its `StreamSpec`. Those that change it,
such as `set_weights`, go through its `Steerer`.
"""

import copy
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import lifter_for
from hostglobal.arrays.mesh import resolve_mesh
from hostglobal.arrays.plan.rows import row_shares
from hostglobal.arrays.stacking import StackingLifter
from hostglobal.base import arguments, trees
from hostglobal.base.errors import ConfigError, StateError
from hostglobal.base.permutations import derive_key
from hostglobal.data.lazy.readable import UnsendableLazyError
from hostglobal.io.storage.files import PathLike
from hostglobal.loader.alike import check_images_are_not_lifted, check_transformed
from hostglobal.loader.budget import BudgetSizes, check_is_not_stacked, steps_of, stream_spec
from hostglobal.loader.feed import LoaderFeed, RestoredPlace
from hostglobal.loader.host_rows import check_sizes, first_rows, share_of_rows
from hostglobal.loader.lazy_leaves import LazyReader
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import Budget
from hostglobal.loader.order.schedule import LAST_START
from hostglobal.loader.parts import check_memory
from hostglobal.loader.processing import ExampleProcessor, Transform
from hostglobal.loader.read import BatchReader
from hostglobal.loader.rolling.building import WaitOptions
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.sampled_leaves import check_owns_no_generator, sample_leaves
from hostglobal.loader.spec import RANDOM_TRANSFORM, StreamSpec
from hostglobal.loader.state import StreamIdentity
from hostglobal.loader.steering.seen import Seen, seen_before
from hostglobal.loader.steering.steerer import Change, Steerer
from hostglobal.loader.traffic import TrafficMeter
from hostglobal.loader.trials import EXAMPLES_TRIED, Runner, check_repeatable
from hostglobal.loader.workers.parallel import ParallelReader
from hostglobal.loader.workers.processes import Workers
from hostglobal.stream.agreement import heartbeats
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.feed import Place
from hostglobal.stream.options import Options
from hostglobal.stream.pad import Pad
from hostglobal.stream.padding import Padder, padder_for, pads_in
from hostglobal.stream.rows import Rows
from hostglobal.stream.stats import Stats
from hostglobal.stream.stream import Stream
from hostglobal.stream.waiting import READER_GRACE

logger = logging.getLogger("hostglobal")

_INTERRUPTED = (
    "this loader does not know where it is, since a move or a change was interrupted. Call "
    "set_state on every host. Its own get_state() still gives the state from before that call."
)


class Loader(Stream[LoaderFeed]):
    """Reads a source, and gives the same global batches on any mesh and any number of hosts.

    The examples form one stream, epoch after epoch, and each batch is the next `batch_size` of
    them. Every host passes the whole source, and reads only its own rows. It is an iterator and a
    context manager, and has a `len` if it ends.

    Args:
      source: A result of `hg.sources.*`, a `Pack`, a `Rolling` or a `Mix`; a dict of arrays; or
        anything with `__len__` and `__getitem__`.
      batch_size: The rows of a global batch. It may also be a schedule, such as `{0: 256,
        1_000_000: 1024}`, or a `Budget`.
      mesh: By default that of a `NamedSharding` in `partition`, or else that of `jax.set_mesh`.
      partition: How each leaf is split among devices, as for `host_to_global_array`. Text, such as
        an id, needs `"host"` or `"skip"`.
      shuffle: Whether each epoch has a random order of its own. Pass `Blocks` for large Parquet or
        compressed files.
      seed: It decides the shuffle, and the random numbers of `transform`.
      epochs: How often to go through the source. None repeats for ever. A `Rolling` needs None, and
        so does a `Mix`, unless it ends by its `max_epochs`.
      remainder: What to do if the end of the stream does not fill a batch: `"error"`, `"drop"` or
        `"pad"`.
      with_valid: Whether to yield `(batch, valid)`, where `valid` is False for each row of padding.
        `remainder="pad"` and `skip_bad` need it.
      transform: A function `transform(example, rng)` that returns the example to batch. `rng` is a
        numpy `Generator` that depends only on the seed and the example's position, and must be its
        only source of random numbers. It is tried on a few examples before the first step.
      read_threads: How many threads decode and transform examples. It changes no batch.
      prefetch: How many steps to keep ready. With 0, everything happens on your thread.
      check: What hosts compare, as for `GlobalIterator`.
      timeout: The seconds that one call of `next` may wait. Time in which a wave is being built,
        and is getting on, does not count.
      name: Tells this stream from others on the same mesh. Give different data different names.
      pad: A `Pad`, or a list of them, for leaves whose rows differ in length.
      skip_bad: How many rows of one global batch may become padding because decoding or `transform`
        raised.
      workers: How many processes take the place of those threads. It changes no batch either.
      allow: The name of a refusal to waive, or a list of them, as its error gives it:
        `"mixed-tokenizers"`, `"repeated-documents"`, `"random-transform"`,
        `"changed-data:DIGEST"`, `"same-record-numbers:DIGEST"` or `"lost-exclusions:DIGEST"`.
      microbatches: Into how many to cut each batch, for gradient accumulation. Each lifted leaf,
        and `valid`, then has the shape `[microbatches, batch_size / microbatches, ...]`, and
        `partition` is that of one micro-batch.

    Raises:
      ConfigError: An argument is invalid, the parts of a mix do not belong together, `transform`
        gives two results for one `rng`, or the order would not fit in memory.
      PartitionError: The batch size does not divide among the devices.
      SourceError: From `next`, if data cannot be read. Other hosts raise `HostFailedError`.
      HostMismatchError: From `next`, if hosts have different sources or settings.
      HostTimeoutError: From `next`, if some host is stuck.

    Example:
      >>> loader = hg.Loader({"x": np.arange(64)}, batch_size=8, mesh=mesh, shuffle=True)
      >>> batch = next(loader)
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int | Mapping[int, int] | Budget,
        mesh: Mesh | None = None,
        partition: Any = "full",
        shuffle: bool | Blocks = False,
        seed: int = 0,
        epochs: int | None = 1,
        remainder: str = "error",
        with_valid: bool = False,
        transform: Transform | None = None,
        read_threads: int = 1,
        prefetch: int = 2,
        check: str = "sampled",
        timeout: float = 600.0,
        name: str = "input",
        pad: Pad | Sequence[Pad] | None = None,
        skip_bad: int = 0,
        workers: int = 0,
        allow: str | Sequence[str] | None = None,
        microbatches: int | None = None,
    ) -> None:
        with Channel(resolve_mesh(mesh, partition), name, check) as channel:
            steps = steps_of(batch_size, pads_in(pad))
            last_size = steps.size_at(LAST_START)
            options = Options(
                prefetch=prefetch,
                batch_size=last_size,
                remainder=remainder,
                with_valid=with_valid,
                check=check,
                timeout=timeout,
                name=name,
                skip_bad=skip_bad,
            )

            # Each leaf is read for the rows that it needs, so they need not be the same.
            lifter = lifter_for(partition, channel.mesh, None, "examples", same_rows=False)
            if microbatches is not None:
                microbatches = arguments.whole_number("microbatches", microbatches, least=1)
                check_is_not_stacked(steps, microbatches)
                lifter = StackingLifter(lifter, microbatches)
            if isinstance(steps, BudgetSizes):
                steps.check_mesh(row_shares(lifter.rule, lifter.grid))
            rows = Rows(lifter, last_size)
            padder = padder_for(pad, lifter, check)
            threads = arguments.whole_number("read_threads", read_threads, least=1)
            workers = arguments.whole_number(
                "workers", workers, least=0, most=arguments.MOST_WORKERS
            )

            # Only from here on is any data opened.
            spec = stream_spec(
                source,
                steps,
                shuffle,
                seed,
                epochs,
                remainder,
                allow=allow,
                microbatches=microbatches,
            )
            if isinstance(spec, RollingSpec):
                spec.wait_as(WaitOptions(options.timeout, on_sign_of_life=heartbeats.beat))
            _check_arguments(spec, transform, rows, options)
            feed = _make_feed(
                spec, rows, options, padder, transform=transform, threads=threads, workers=workers
            )
            super().__init__(feed, feed.start, rows, options, channel, padder)
            self._steerer = Steerer(feed.reader, rows, options, channel)
            self._has_transform = transform is not None
            self._recorder.parallelism = workers or threads

    @property
    def _spec(self) -> StreamSpec:
        return self._feed.spec

    def close(self) -> None:
        """Stops reading, and ends its threads and workers. It never waits for other hosts."""
        if self._abandon():
            super().close()
            if self._feed.parallel is not None:
                self._feed.parallel.stop(READER_GRACE)

    def _abandon(self) -> bool:
        if not super()._abandon():
            return False
        parallel = self._feed.parallel  # read once, since the reading thread may set it to None
        if parallel is not None:
            parallel.close()
        self._feed.release_waves()
        return True

    def _restart(self, place: Place | None, *, has_met_peers: bool = False) -> None:
        spec_before = self._spec
        place_before = self._place
        try:
            super()._restart(place, has_met_peers=has_met_peers)
        except BaseException as error:
            # A state must never have one stream's changes and another's position.
            self._feed.spec = spec_before
            self._place = place_before
            if not isinstance(error, Exception):  # such as Ctrl-C, which may strike at any line
                self._owed = None
                self._run.close_with(StateError(_INTERRUPTED))
            raise

    def _wait_for_reader(self) -> None:
        self._feed.stop_waiting()  # or it might wait for a wave that the next run does not need
        super()._wait_for_reader()

    @property
    def step(self) -> int:
        """The number of the next step, counting from 0 at the start of the stream."""
        return self._spec.step_at(self._place.cursor)

    def seek(self, step: int) -> None:
        """Makes any step the next one, in constant time. Call it on every host.

        With a `Rolling`, it builds the waves up to that step whose lengths it does not know yet.

        Args:
          step: Its number, counting from 0. Steps keep their numbers, and those that are passed
            over count as `seen`. Changes such as `set_weights` has made stay.

        Raises:
          ConfigError: The stream has no such step.

        Example:
          >>> loader.seek(loader.step + 3)
        """

        def place_of_step() -> Place:
            self._check_steps_have_numbers()
            position = self._spec.position_of(step)
            spec = self._spec.with_steering(self._spec.steering.reading_from(position))
            problem = spec.misplaced_change(spec.steering, position)
            if problem:
                raise ConfigError(problem)
            _open_waves(spec, position)
            return RestoredPlace.at(spec, position)

        self._move(place_of_step)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Changes the mix's weights, from the next step until the next call or written stage.

        Call it on every host, before the same step. It waits for them all, and the state keeps the
        change. It may be called at every step.

        Args:
          weights: A number for each part, in the mix's unit. A part that is left out gets 0.

        Raises:
          ConfigError: There is no such part, or no `Mix`; the batch size is a `Budget`; or every
            part with a weight has reached its `max_epochs`. Nothing is changed then.
          SourceError: A part's examples have another shape than those that are being read.
          HostMismatchError: Hosts have made different calls.
          HostTimeoutError: Some host has made none.

        Example:
          >>> mix = hg.Mix({"web": np.arange(900), "code": np.arange(100)})
          >>> mixed = hg.Loader(mix, batch_size=8, mesh=mesh, epochs=None)
          >>> mixed.set_weights({"web": 3, "code": 1})
        """
        self._steer(self._steerer.set_weights, weights)

    def skip(self, steps: int) -> None:
        """Passes over the next steps, which then do not count as `seen`.

        Call it on every host, as for `set_weights`. Later steps keep their numbers.

        Args:
          steps: How many.

        Raises:
          ConfigError: The stream has not so many steps left.

        Example:
          >>> loader.skip(3)
        """
        self._steer(self._steerer.skip, steps)

    def exclude(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Leaves some records out from the next step on, in every part and epoch.

        Call it on every host, as for `set_weights`. In a packed row, the record's segment becomes
        padding. Any other example becomes a row of padding, which needs `with_valid`. No other row
        moves.

        Args:
          records: Each has a `file` and a `record`, as `describe` gives them. Where several parts
            have no files, it needs its `part` too. A run may exclude 100,000 in all.

        Raises:
          ConfigError: The loader has no such record, or lacks `with_valid`.

        Example:
          >>> padded = hg.Loader({"x": np.arange(64)}, batch_size=8, mesh=mesh, with_valid=True)
          >>> padded.exclude(padded.describe(1)[0]["records"])
        """
        self._steer(self._steerer.exclude, records)

    def _steer(self, call: Callable[[StreamSpec, int, Any], Change], argument: Any) -> None:
        """Makes a change on all hosts, and moves to the stream that it leads to."""

        def place_after_change() -> Place:
            spec = self._spec
            position = self._place.cursor
            change = self._steerer.agree_on(spec, position, lambda: call(spec, position, argument))
            if change.position != position:
                _open_waves(change.spec, change.position)
            return RestoredPlace.at(change.spec, change.position, is_after_a_change=True)

        self._check_process()
        self._move(place_after_change, meets_peers=True)
        self._run.begin_with_one_step()

    def seen(self) -> dict[str | None, Seen]:
        """Counts exactly what the run has had so far, without what was skipped or excluded.

        It counts examples as the source gives them, before the transform. It does not communicate.

        Returns:
          For each part by its name, or by None outside a mix: its `examples`, `tokens`, `targets`
          and `epochs`. What cannot be known is None, such as the tokens of an image.

        Example:
          >>> assert loader.seen()[None]["examples"] == 8 * loader.step
        """
        return seen_before(self._spec, self._place.cursor)

    def _check_steps_have_numbers(self) -> None:
        self._spec.check_has_step_at(self._place.cursor)

    def describe(self, step: int) -> list[dict[str, Any]]:
        """Says where each row of a step comes from. It does not communicate or move the loader.

        Args:
          step: The number of any step, counting from 0.

        Returns:
          A dict for each row that is not padding, with its `position`, `part`, `epoch`, `index` and
          `records`. Each record has its `file` and its number there, as `record`. In a packed row
          it also has a `span`: the start and the stop of these tokens within their document. A row
          of a `Rolling` also has its `wave`, within which its `index` counts. A record that is
          excluded has `excluded`.

        Raises:
          ConfigError: The stream has no such step.

        Example:
          >>> assert loader.describe(2)[0]["position"] == 16
        """
        self._check_steps_have_numbers()
        return self._spec.describe(step)

    def find(
        self, file: PathLike | None, record: int, steps: int = 100_000
    ) -> list[dict[str, int]]:
        """Says which steps and rows have a record. It does not communicate or move the loader.

        Its time grows with the number of epochs, and not with `steps`. But with a `Rolling`, it
        builds the waves of all those steps.

        Args:
          file: The record's file, named as `describe` names it; or None for a source without files.
          record: The number of the record in that file, from 0.
          steps: How many steps to search, from the start of the stream.

        Returns:
          A list such as `[{"step": 41, "row": 7}]`.

        Raises:
          ConfigError: The loader reads no such file.

        Example:
          >>> (place,) = loader.find(None, 57)
        """
        self._check_steps_have_numbers()
        return self._spec.find(file, record, steps)

    @property
    def element_specs(self) -> list[Any]:
        """An `element_spec` for each shape that a batch may have, to compile ahead."""
        with_valid = self._options.with_valid
        element_spec = self.element_spec
        leaves, treedef = trees.flatten(element_spec[0] if with_valid else element_spec)

        lifter = self._rows.lifter
        flat_leaves = [lifter.flat_struct(leaf) if _is_lifted(leaf) else leaf for leaf in leaves]

        specs = []
        for rows, length in self._spec.shapes():
            if rows % (lifter.microbatches or 1):
                continue  # a size that the run had before it was cut in this way
            for padded in _each_padding(self._padder, flat_leaves, treedef, length):
                sized = [
                    lifter.struct_for(leaf, rows) if _is_lifted(leaf) else leaf for leaf in padded
                ]
                element = treedef.unflatten(sized)
                if with_valid:
                    flat_valid = lifter.flat_struct(element_spec[1])
                    element = (element, lifter.struct_for(flat_valid, rows))
                specs.append(element)
        return specs

    @property
    def stats(self) -> Stats:
        """Steps, rows and bytes so far, where the time went, and how much each part has given."""
        stats = super().stats
        parts = self._spec.parts_at(self._place.cursor)
        for figures in parts.values():
            # The figures follow from the order, which does not know what became of each example.
            if self._options.skip_bad:
                figures["examples_are_estimated"] = True
            if "tokens" in figures and (self._options.skip_bad or self._has_transform):
                figures["tokens_are_estimated"] = True
        return dataclasses.replace(stats, parts=parts)

    def __len__(self) -> int:
        """The number of steps in the whole stream, at this batch size."""
        count = self._spec.step_count
        if count is None:
            raise TypeError(
                "this loader never ends, so it has no length. Count the steps yourself, or give it "
                "a number of epochs."
            )
        return count

    def __bool__(self) -> bool:
        # Python would otherwise ask `__len__`, which may raise.
        return True

    def __iter__(self) -> Self:
        position = self._place.cursor
        if position == self._spec.end_from(position):
            raise StateError(
                f"this loader is exhausted, at position {position}, so a loop over it would run "
                "no steps. Call reset() to go through it again, or raise "
                f"{self._spec.mix.end_setting}."
            )
        return self


def steps_left(loader: Loader) -> int | None:
    """How many more steps a loader gives, or None if it never ends."""
    return None if loader._spec.step_count is None else len(loader) - loader.step


def _open_waves(spec: StreamSpec, position: int) -> None:
    """Builds the waves that a state at a position would need, if the stream has any."""
    if isinstance(spec, RollingSpec) and position:
        spec.open_present_waves(position)


def _is_lifted(leaf: Any) -> bool:
    """Whether a leaf of an `element_spec` stands for a global array."""
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _each_padding(
    padder: Padder | None, leaves: list[Any], treedef: PyTreeDef, length: int | None
) -> Iterator[list[Any]]:
    """The leaves of an `element_spec`, once for each set of lengths that they may be padded to."""
    if padder is None:
        yield leaves
        return
    for lengths in padder.every_choice(length):
        yield padder.resized(leaves, treedef, lengths, only_shapes=True)


def _check_arguments(
    spec: StreamSpec, transform: Transform | None, rows: Rows, options: Options
) -> None:
    """Checks a loader's arguments against each other and the data's sizes. It reads no example."""
    if transform is not None:
        _check_transform(transform)
    if options.skip_bad and options.check == "none" and len(rows.lifter.grid.hosts) > 1:
        raise ConfigError(
            'skip_bad needs hosts to tell each other what they lose, which check="none" forbids. '
            'Pass check="shapes".'
        )
    check_sizes(spec.steps, rows.by_partition, spec.microbatches)
    if not isinstance(spec, RollingSpec):  # which has no sizes yet
        check_memory(spec.parts, spec.stages, spec.shuffle, share_of_rows(spec, rows))
        _check_end(spec)


def _check_end(spec: StreamSpec) -> None:
    """Refuses a `remainder` that does not suit the end of the stream."""
    problem = spec.remainder_problem(0)
    if problem:
        raise ConfigError(problem)
    if spec.end_from(0) == 0:
        raise ConfigError(
            f'remainder="drop" would drop all {spec.total} examples, since batch_size is '
            f'{spec.steps.size_at(0)}. Lower it, or pass remainder="pad" and with_valid=True.'
        )


def _check_transform(transform: Transform) -> None:
    """Refuses a transform that cannot be called with an example and a generator."""
    try:
        inspect.signature(transform).bind("example", "rng")
    except TypeError:
        raise ConfigError(
            f"transform must be a function of two arguments, (example, rng), but is {transform!r}."
        ) from None
    except ValueError:  # a built-in that does not tell its signature
        pass


def _make_feed(
    spec: StreamSpec,
    rows: Rows,
    options: Options,
    padder: Padder | None,
    *,
    transform: Transform | None,
    threads: int,
    workers: int,
) -> LoaderFeed:
    """Makes a loader's feed, with its workers, once the user's code has passed its trials."""
    meter = TrafficMeter(spec.parts)  # first, since the trials fetch blocks that steps then use
    lifter = rows.lifter
    transform_key = derive_key(spec.seed, "transform")
    lazy_reader = LazyReader(
        lifter.rule, lifter.grid, lifter.host, padder.choices() if padder else {}
    )
    processor = ExampleProcessor(transform, transform_key, bool(options.skip_bad), lazy_reader)
    ragged = padder.keys if padder else ()
    read = BatchReader(spec.parts, lifter.rule, processor, x64=lifter.x64, ragged=ragged)
    may_be_random = RANDOM_TRANSFORM in spec.allowed
    processes = None
    if workers:
        try:
            processes = Workers(workers, processor, options.timeout, may_be_random=may_be_random)
        except UnsendableLazyError as error:  # the transform has it, and so no worker can help
            logger.warning("%s", error)
            workers = 0

    # The user's own code is tried here, before any thread reads a step.
    try:
        run = Runner(processor, processes)
        sample = None
        if options.check in ("sampled", "all"):
            sample = functools.partial(sample_leaves, run, has_peers=len(lifter.grid.hosts) > 1)
        identity = StreamIdentity(spec, sample)
        if not isinstance(spec, RollingSpec):
            _try_users_code(spec, read, run, rows, workers)
    except BaseException:
        if processes is not None:
            processes.close()
        raise

    feed = LoaderFeed(spec, read, identity, rows, options, padder, meter)
    if workers or threads > 1:
        feed.parallel = ParallelReader(read, threads, processes)
    if isinstance(spec, RollingSpec):
        feed.checks_on_waves = functools.partial(_check_on_waves, read, run, rows, workers)
    return feed


def _try_users_code(
    spec: StreamSpec, read: BatchReader, run: Runner, rows: Rows, workers: int
) -> None:
    """Refuses a source or a transform that cannot be repeated, and parts that cannot be stacked."""
    has_transform = read.processor.transform is not None
    may_be_random = RANDOM_TRANSFORM in spec.allowed
    if workers > 1 and not may_be_random:
        for part in spec.parts:
            check_owns_no_generator(run, part)
    if has_transform and not may_be_random:
        check_repeatable(run, spec.parts, first_rows(spec, rows, EXAMPLES_TRIED))
    if has_transform and len(spec.parts) > 1:
        check_transformed(spec, read)
    if not has_transform:
        check_images_are_not_lifted(spec.parts, rows.lifter.rule)


def _check_on_waves(
    read: BatchReader, run: Runner, rows: Rows, workers: int, spec: RollingSpec, position: int
) -> None:
    """Makes, before the first step, the checks that any other loader makes when it is made."""
    stand_in = spec.stand_in(position)
    check_memory(stand_in.parts, stand_in.stages, spec.shuffle, share_of_rows(spec, rows))
    if not position:  # a restore has checked the end from its own position
        _check_end(spec)

    read_stand_in = copy.copy(read)
    read_stand_in.parts = stand_in.parts
    _try_users_code(stand_in, read_stand_in, run, rows, workers)
