"""`Loader`: global batches that depend on the source and the seed alone."""

import inspect
from typing import Any, Self

from jax.sharding import Mesh

from hostglobal import arguments
from hostglobal.agreement.channel import Channel
from hostglobal.arrays.lifter import lifter_for
from hostglobal.errors import ConfigError, StateError
from hostglobal.loading.feed import LoaderFeed
from hostglobal.loading.mix import Mix
from hostglobal.loading.parts import check_memory, epoch_length, open_parts, order_of
from hostglobal.loading.read import Reader, Transform
from hostglobal.loading.state import Identity
from hostglobal.mesh import resolve_mesh
from hostglobal.order.blocks import Blocks
from hostglobal.streaming.options import Options
from hostglobal.streaming.remainder import Rows
from hostglobal.streaming.stream import Stream


class Loader(Stream[LoaderFeed]):
    """Each batch is the next `batch_size` examples of one stream, on any mesh and host count.

    Args:
      source: Anything with `__len__` and `__getitem__`, a mapping of arrays, or a `Mix`. Every host
        passes the whole of it, and reads only its own rows.
      batch_size: The global number of rows.
      shuffle: Whether each epoch has a random order of its own; `Blocks` for one that reads few
        blocks at a time.
      epochs: None repeats for ever. Batches straddle epochs.
      remainder: `"error"`, `"drop"` or `"pad"`, for a last batch that the stream does not fill.
      transform: Called as `transform(example, rng)`. The generator depends only on the seed and on
        the example's position in the stream.
      read_threads: Threads that decode and transform a batch. They change no result.

    The other arguments are `GlobalIterator`'s.
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int,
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
    ) -> None:
        with Channel(resolve_mesh(mesh, partition), name, check) as channel:
            batch_size = arguments.batch_size(batch_size)
            options = Options(prefetch, batch_size, remainder, with_valid, check, timeout, name)
            # Each leaf is read for the rows that it needs, so they need not be the same.
            lifter = lifter_for(partition, channel.mesh, None, "examples", same_rows=False)
            rows = Rows(lifter, batch_size)
            feed = _open(source, shuffle, seed, epochs, transform, read_threads, rows, options)
            super().__init__(feed, feed.start, rows, options, channel)

    def __len__(self) -> int:
        """The number of steps in the whole stream, at this batch size."""
        end = self._feed.end_from(0)
        if end is None:
            raise TypeError("this loader never ends, so it has no length.")
        return -(-end // self._feed.batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        position = self._place.cursor
        if position == self._feed.end_from(position):
            raise StateError(
                f"this loader is exhausted, at position {position}, so a loop over it would run "
                "no steps. Call reset() to go through it again, or raise epochs."
            )
        return self


def _open(
    source: Any,
    shuffle: bool | Blocks,
    seed: int,
    epochs: int | None,
    transform: Transform | None,
    read_threads: int,
    rows: Rows,
    options: Options,
) -> LoaderFeed:
    seed = arguments.whole_number("seed", seed, least=0)
    threads = arguments.whole_number("read_threads", read_threads, least=1)
    if epochs is not None:
        epochs = arguments.whole_number("epochs", epochs, least=1)
        if isinstance(source, Mix):
            raise ConfigError("a Mix never ends, so it has no epochs. Pass epochs=None.")
    if not isinstance(shuffle, Blocks) and shuffle not in (True, False):
        raise ConfigError(f"shuffle must be True, False or hg.Blocks, but is {shuffle!r}.")
    if transform is not None:
        _check_transform(transform)

    shuffle, lifter = shuffle if isinstance(shuffle, Blocks) else bool(shuffle), rows.lifter
    parts = open_parts(source, shuffle=shuffle, repeats=epochs != 1)
    length = epoch_length(parts)
    total = None if length is None or epochs is None else length * epochs
    compares_contents = options.check in ("sampled", "all")
    identity = Identity(parts, seed=seed, shuffle=shuffle, compares_contents=compares_contents)
    read = Reader(
        parts, lifter.rule, x64=lifter.x64, seed=seed, transform=transform, threads=threads
    )
    feed = LoaderFeed(
        order_of(parts, shuffle=shuffle, seed=seed), read, identity, total, rows, options
    )
    check_memory(parts, shuffle, feed.share)
    if problem := feed.remainder_problem(0):
        raise ConfigError(problem)
    if feed.end_from(0) == 0:
        raise ConfigError(
            f'remainder="drop" would drop all {total} examples, since batch_size is '
            f'{feed.batch_size}. Lower it, or pass remainder="pad" and with_valid=True.'
        )
    if len(lifter.grid.hosts) > 1:
        identity.warn_if_unknown("all hosts have the same data")
    return feed


def _check_transform(transform: Transform) -> None:
    try:
        inspect.signature(transform).bind("example", "rng")
    except TypeError:
        raise ConfigError(
            f"transform must be a function of two arguments, (example, rng), but is {transform!r}."
        ) from None
    except ValueError:  # a built-in that does not tell its signature
        pass
