"""`GlobalIterator`: any iterator of host batches, as an iterator of global batches.

It checks the arguments, and joins a `WrappedFeed` over the user's iterable to a `Stream`, which
does the rest.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from jax.sharding import Mesh

from hostglobal.arrays.lifter import lifter_for
from hostglobal.arrays.mesh import resolve_mesh
from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, StateError
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.options import Options
from hostglobal.stream.pad import Pad
from hostglobal.stream.padding import padder_for
from hostglobal.stream.rows import Rows
from hostglobal.stream.stream import Stream
from hostglobal.stream.wrapped import WrappedFeed


class GlobalIterator(Stream[WrappedFeed]):
    """Turns this host's batches into global ones, and checks that all hosts agree on each.

    It reads and lifts in the background. No host gets a step until every host has a matching one.
    It is an iterator and a context manager.

    Args:
      host_batches: This host's batches: a Grain dataset or iterator, or any other iterable.
      mesh: By default that of a `NamedSharding` in `partition`, or else that of `jax.set_mesh`.
      partition: How each leaf is split among devices, as for `host_to_global_array`.
      holds: `"examples"` or `"blocks"`. It is needed only if a bare `PartitionSpec` splits a
        dimension after the first across hosts.
      prefetch: How many steps to keep ready. With 0, everything happens on your thread.
      batch_size: The rows of a global batch, which every batch must then have.
      remainder: What to do about a short batch, or a host that runs out of data before the others:
        `"error"`, `"drop"` or `"pad"`. The last two need `batch_size`.
      with_valid: Whether to yield `(batch, valid)`, where `valid` is False for each row of padding.
        `remainder="pad"` needs it.
      check: What hosts compare: `"shapes"`; `"sampled"`, which adds the contents now and then;
        `"all"`; or `"none"`.
      timeout: The seconds that one call of `next` may wait.
      name: Tells this stream from others on the same mesh. Give different data different names.
      pad: A `Pad`, or a list of them, for leaves whose rows differ in length.
      allow: A name, or a list of names, of refusals to waive: `"equal-leaves"`, for a leaf that
        hosts with different rows supply alike; and `"changed-data:DIGEST"`, for a state that does
        not lead to the rows that would have followed it. The error gives the name.

    Raises:
      ConfigError: An argument is invalid.
      HostMismatchError: From `next`, on every host, if hosts disagree on a step.
      HostFailedError: From `next`, if another host's iterator has raised or closed.
      HostTimeoutError: From `next`, if some host is stuck.
      StateError: From a second loop with no `reset`; or after a restore, if the data has changed.

    Example:
      >>> for batch in hg.GlobalIterator([np.ones((4, 3))], mesh=mesh):
      ...     print(batch.shape)
    """

    def __init__(
        self,
        host_batches: Iterable[Any],
        *,
        mesh: Mesh | None = None,
        partition: Any = "full",
        holds: str | None = None,
        prefetch: int = 2,
        batch_size: int | None = None,
        remainder: str = "error",
        with_valid: bool = False,
        check: str = "sampled",
        timeout: float = 600.0,
        name: str = "input",
        pad: Pad | Sequence[Pad] | None = None,
        allow: str | Sequence[str] | None = None,
    ) -> None:
        # The checks are inside the block, which tells peers if one of them fails on this host.
        with Channel(resolve_mesh(mesh, partition), name, check) as channel:
            allowed = arguments.allowed(allow, arguments.ITERATOR_ALLOW_NAMES)
            options = Options(
                prefetch=prefetch,
                batch_size=batch_size,
                remainder=remainder,
                with_valid=with_valid,
                check=check,
                timeout=timeout,
                name=name,
                allows_equal_leaves="equal-leaves" in allowed,
            )
            _check_arguments(host_batches, options)

            lifter = lifter_for(partition, channel.mesh, holds, "ask")
            rows = Rows(lifter, options.batch_size)
            if remainder == "pad":
                rows.check_can_pad()
            padder = padder_for(pad, lifter, check)
            feed = WrappedFeed(host_batches, lifter, padder, allowed)
            super().__init__(feed, feed.start, rows, options, channel, padder)

    def __iter__(self) -> Self:
        if self._exhausted:
            raise StateError(
                "this iterator is exhausted, so a loop over it would run no steps. Call reset() to "
                "go through it again, or make a new one if it wraps a generator."
            )
        return self

    def get_state(self) -> dict[str, Any]:
        """The state just after the last batch that your loop took. Prefetched ones do not count.

        Raises:
          StateError: It wraps an iterator that has no state.
        """
        return self._feed.save(self._place, is_exhausted=self._exhausted)

    def _restore(self, read_state: Callable[[], Any]) -> None:
        self._feed.check_restorable()
        super()._restore(read_state)

    def reset(self) -> None:
        """Starts again, by calling `iter` on the wrapped iterable anew. Call it on every host.

        Raises:
          StateError: The iterable cannot start again, as a generator cannot.
        """
        self._feed.iteration.check_can_rewind()
        super().reset()

    def close(self) -> None:
        """Stops reading and frees what was prefetched. It never waits for other hosts."""
        if self._abandon():
            super().close()
            self._feed.close()


def _check_arguments(host_batches: Any, options: Options) -> None:
    """Makes the checks that a loader has no need of."""
    if options.check == "none" and options.remainder != "error":
        raise ConfigError(
            f'remainder="{options.remainder}" needs hosts to tell each other when they run short, '
            'which check="none" forbids. Pass check="shapes".'
        )
    if isinstance(host_batches, Mapping):
        raise ConfigError(
            "host_batches is a mapping, not an iterable of batches. Lift one batch with "
            "hg.host_to_global_array, or batch a mapping of arrays with hg.Loader."
        )
    if inspect.isroutine(host_batches):
        raise ConfigError("host_batches is a function. Call it, and pass what it returns.")
