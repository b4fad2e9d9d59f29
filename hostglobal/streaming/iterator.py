"""`GlobalIterator`: any iterator of host batches, as an iterator of global batches."""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jax.sharding import Mesh

from hostglobal.arrays.lifter import Lifter, lifter_for
from hostglobal.errors import ConfigError, PartitionError, StateError
from hostglobal.plan.rows import HostShard
from hostglobal.streaming.options import Options
from hostglobal.streaming.steps import HostBatch
from hostglobal.streaming.stream import Stream

STATE_VERSION = 1


class GlobalIterator(Stream):
    """Reads, lifts and prefetches host batches. No host gets a step until all have a matching one.

    Args:
      host_batches: This host's batches: a Grain dataset or iterator, or any iterable.
      mesh: The ambient mesh by default.
      partition: A partition, or a prefix tree of them.
      holds: `"examples"` or `"blocks"`; for when a bare spec splits a later axis across hosts.
      prefetch: How many steps to keep ready. With 0, all happens on the caller's thread.
      batch_size: The global number of rows, which every batch must then have.
      remainder: `"error"`, `"drop"` or `"pad"`, for short batches and hosts that run dry early.
      with_valid: Yield `(batch, valid)`, where `valid` is False for each row of padding.
      check: `"shapes"`, `"sampled"` (contents too, now and again), `"all"` or `"none"`.
      timeout: Seconds that one `next` may wait.
      name: Pairs iterators across hosts, together with the mesh and the order of creation.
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
    ) -> None:
        with self._constructing(mesh, name, check) as mesh:
            options = Options(prefetch, batch_size, remainder, with_valid, check, timeout, name)
            _check_arguments(host_batches, options)
            self._configure(lifter_for(partition, mesh, holds, "ask"), options)
            if remainder == "pad":
                self._rows.check_can_pad()
            self._batches: Any = iter(host_batches)
            self._type = type(self._batches).__name__
            self._has_state = all(hasattr(self._batches, m) for m in ("get_state", "set_state"))
            self._resume(0)

    def get_state(self) -> dict[str, Any]:
        """This host's state, just after the last batch that was consumed."""
        self._require_state()
        index, count = self._shard()
        return {
            "version": STATE_VERSION,
            "shard_index": index,
            "shard_count": count,
            "step": self._step,
            "iterator": copy.deepcopy(self._state),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state that a host with the same shard saved. Call it on every host."""
        self._require_state()
        if self._batches is None:
            raise StateError("this iterator is closed. Make a new one, and restore that.")
        # Even a host that refuses the state starts over, from where it is, to meet its peers.
        inner, step = self._state, self._step
        try:
            self._check_is_ours(state)
            inner, step = state["iterator"], int(state["step"])
        finally:
            self._stop()
            self._batches.set_state(copy.deepcopy(inner))
            self._resume(step)

    def _check_is_ours(self, state: Mapping[str, Any]) -> None:
        keys = ("shard_index", "shard_count", "step", "iterator")
        check_state(state, keys, STATE_VERSION, "GlobalIterator")
        index, count = self._shard()
        if (state["shard_index"], state["shard_count"]) != (index, count):
            raise StateError(
                f"this state is from shard {state['shard_index']} of {state['shard_count']}, but "
                f"host {self._lifter.host} reads shard {index} of {count}. Restore each host's own "
                "state on the same topology, or use hg.Loader, whose state restores on any."
            )

    def close(self) -> None:
        """Stops reading and frees what was prefetched. It never waits for other hosts."""
        super().close()
        self._batches = None  # Grain stops its workers once nothing refers to the iterator

    def _resume(self, step: int) -> None:
        state = copy.deepcopy(self._batches.get_state()) if self._has_state else None
        fetch = functools.partial(_fetch, self._batches, self._lifter, self._has_state)
        self._start(fetch, state=state, step=step, settings={"step to start at": step})

    def _shard(self) -> tuple[int, int]:
        grid, host = self._lifter.grid, self._lifter.host
        try:
            shard = HostShard(self._lifter.rule, grid, host)
            if self._lifter.holds != "blocks":
                return shard.index, shard.count
        except PartitionError:
            pass
        return grid.hosts.index(host), len(grid.hosts)  # no index describes the host's part

    def _require_state(self) -> None:
        if not self._has_state:
            raise StateError(
                f"the wrapped {self._type} has no get_state and set_state. Wrap an iterator that "
                "has them, such as Grain's, or use hg.Loader."
            )


def _check_arguments(host_batches: Any, options: Options) -> None:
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


def _fetch(batches: Iterator[Any], lifter: Lifter, has_state: bool) -> HostBatch | None:
    try:
        batch = next(batches)
    except StopIteration:
        return None
    state = copy.deepcopy(batches.get_state()) if has_state else None  # type: ignore[attr-defined]
    with lifter.naming_host():
        return HostBatch(*lifter.flatten(batch, copy=True), state)


def check_state(state: Any, keys: Iterable[str], version: int, owner: str) -> None:
    """Raises unless `state` is a mapping of that version, with those keys."""
    if isinstance(state, Mapping) and state.get("version", version) != version:
        raise StateError(
            f"this state has version {state['version']!r}, but this hostglobal reads version "
            f"{version}. Upgrade hostglobal."
        )
    if not isinstance(state, Mapping) or not {"version", *keys} <= set(state):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else repr(type(state))
        raise StateError(f"this is not a {owner}'s state: found {found}. Pass what get_state gave.")
