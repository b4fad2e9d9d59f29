"""`Loader`: global batches that depend on the source and the seed alone."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any, Self

from jax.sharding import Mesh

from hostglobal import arguments
from hostglobal.arrays.lifter import lifter_for
from hostglobal.errors import ConfigError, StateError
from hostglobal.loading import state as states
from hostglobal.loading.batches import HostBatches
from hostglobal.loading.examples import Examples, Transform
from hostglobal.loading.mix import Mix
from hostglobal.streaming.options import Options
from hostglobal.streaming.stream import Stream

logger = logging.getLogger("hostglobal")


class Loader(Stream):
    """Each batch is the next `batch_size` examples of one stream, on any mesh and host count.

    Args:
      source: Anything with `__len__` and `__getitem__`, a mapping of arrays, or a `Mix`. Every host
        passes the whole of it, and reads only its own rows.
      batch_size: The global number of rows.
      shuffle: Whether each epoch has a random order of its own.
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
        shuffle: bool = False,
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
        with self._constructing(mesh, name, check) as mesh:
            self._batch_size = arguments.whole_number("batch_size", batch_size, least=1)
            options = Options(prefetch, batch_size, remainder, with_valid, check, timeout, name)
            self._configure(lifter_for(partition, mesh, None, "own rows"), options)
            self._open(source, shuffle, seed, epochs, transform, read_threads)
            self._resume(0)

    def _open(
        self,
        source: Any,
        shuffle: bool,
        seed: int,
        epochs: int | None,
        transform: Transform | None,
        read_threads: int,
    ) -> None:
        seed = arguments.whole_number("seed", seed, least=0)
        threads = arguments.whole_number("read_threads", read_threads, least=1)
        if epochs is not None:
            epochs = arguments.whole_number("epochs", epochs, least=1)
            if isinstance(source, Mix):
                raise ConfigError("a Mix never ends, so it has no epochs. Pass epochs=None.")
        if shuffle not in (True, False):
            raise ConfigError(f"shuffle must be True or False, but is {shuffle!r}.")
        if transform is not None:
            _check_transform(transform)
        self._examples = Examples(
            source, shuffle=bool(shuffle), seed=seed, transform=transform, threads=threads
        )
        length = self._examples.length
        compares_contents = self._options.check in ("sampled", "all") and len(self._hosts) > 1
        sample = self._examples.sample() if compares_contents else None
        self._settings = {"epochs": epochs, "source's first, middle and last examples": sample}
        self._total = None if length is None or epochs is None else length * epochs
        self._fingerprint = {
            "length": length,
            "seed": seed,
            "shuffle": bool(shuffle),
            "source": self._examples.fingerprint,
        }
        if problem := self._remainder_problem(0):
            raise ConfigError(problem)
        if self._end_from(0) == 0:
            raise ConfigError(
                f'remainder="drop" would drop all {self._total} examples, since batch_size is '
                f'{self._batch_size}. Lower it, or pass remainder="pad" and with_valid=True.'
            )

    def __len__(self) -> int:
        """The number of steps in the whole stream, at this batch size."""
        end = self._end_from(0)
        if end is None:
            raise TypeError("this loader never ends, so it has no length.")
        return -(-end // self._batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        if self._state == self._end_from(self._state):
            raise StateError(
                f"this loader is exhausted, at position {self._state}, so a loop over it would run "
                "no steps. Call reset() to go through it again, or raise epochs."
            )
        return self

    def get_state(self) -> dict[str, Any]:
        """A small JSON-able dict, the same on every host, as of the last batch consumed."""
        return states.make_state(self._state, self._fingerprint)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state saved on any topology and batch size. Call it on every host."""
        # Even a host that refuses the state starts over, from where it is, to meet its peers.
        position = self._state
        try:
            position = self._position_in(state)
        finally:
            self._stop()
            self._resume(position)

    def _position_in(self, state: Mapping[str, Any]) -> int:
        position = states.read_position(state, self._fingerprint)
        if self._total is not None and position > self._total:
            raise StateError(
                f"this state is at position {position}, but the stream ends at {self._total}. "
                "Raise epochs."
            )
        if problem := self._remainder_problem(position):
            raise StateError(problem)
        return position

    def reset(self) -> None:
        """Rewinds to the start of the stream. Call it on every host."""
        self._stop()
        self._resume(0)

    def _resume(self, position: int) -> None:
        end = self._end_from(position)
        if end is not None and self._total is not None and end < self._total:
            dropped = self._total - end
            logger.info(
                '%s: remainder="drop" drops the last %d examples.', self._options.name, dropped
            )
        batches = HostBatches(self._examples, self._lifter, self._batch_size, position, end)
        self._start(
            batches.fetch,
            state=position,
            step=position // self._batch_size,
            settings=states.settings(position, self._fingerprint) | self._settings,
        )

    def _end_from(self, position: int) -> int | None:
        if self._total is None or self._options.remainder != "drop":
            return self._total
        return self._total - (self._total - position) % self._batch_size

    def _remainder_problem(self, position: int) -> str | None:
        if self._total is None or self._options.remainder != "error":
            return None
        left = (self._total - position) % self._batch_size
        if not left:
            return None
        return (
            f"{self._total - position} examples leave {left} over in batches of "
            f'{self._batch_size}. Set remainder to "drop" to lose them, or to "pad" to keep them '
            "(in code, together with with_valid=True)."
        )


def _check_transform(transform: Transform) -> None:
    try:
        inspect.signature(transform).bind("example", "rng")
    except TypeError:
        raise ConfigError(
            f"transform must be a function of two arguments, (example, rng), but is {transform!r}."
        ) from None
    except ValueError:  # a built-in that does not tell its signature
        pass
