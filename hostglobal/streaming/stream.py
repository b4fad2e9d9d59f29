"""The consumer's side of a stream of global batches, for iterators and loaders alike."""

import collections
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.sharding import Mesh

from hostglobal.arrays.lifter import Lifter
from hostglobal.digest import digest_of
from hostglobal.errors import ConfigError, HostTimeoutError, StateError
from hostglobal.streaming import store
from hostglobal.streaming.agreement import Agreement
from hostglobal.streaming.options import Options
from hostglobal.streaming.prefetch import Prefetcher
from hostglobal.streaming.remainder import Rows
from hostglobal.streaming.signature import Signature
from hostglobal.streaming.stats import Recorder, Stats
from hostglobal.streaming.steps import HostBatch, StepReader
from hostglobal.streaming.verdict import Remainder

_PATIENCE = 0.5  # the longest that one call to the store waits for peers
_made: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Stream:
    """Its threads never refer to it, so dropping it closes it."""

    _run: Prefetcher | None = None

    def __init__(self, lifter: Lifter, options: Options) -> None:
        self._lifter = lifter
        self._options = options
        self._rows = Rows(lifter, options.batch_size)
        self._recorder = Recorder()
        self._signature: Signature | None = None
        self._restarts = 0
        self._closed = False
        self._channel = None
        if options.check != "none" and len(lifter.grid.hosts) > 1:
            store.connect()
            if len(lifter.grid.hosts) > store.MOST_HOSTS:
                raise ConfigError(f'at most {store.MOST_HOSTS} hosts can agree. Pass check="none".')
            self._channel = digest_of([_mesh_digest(lifter.mesh), options.name])

    def _start(
        self,
        fetch: Callable[[], HostBatch | None],
        *,
        state: Any,
        step: int,
        settings: dict[str, Any],
    ) -> None:
        """Begins a run at `step`. Hosts compare `settings` before it."""
        lifter, options = self._lifter, self._options
        self._state, self._step = state, step
        rounds = remainder = None
        if self._channel is not None:
            if self._run is None:
                self._order = next(_made[self._channel])
            prefix = f"hostglobal/{self._channel}/{self._order}/{self._restarts}"
            patience = min(_PATIENCE, options.timeout / 4)
            rounds = store.Rounds(prefix, lifter.host, lifter.grid.hosts, patience)
        if options.remainder != "error":
            assert options.batch_size is not None
            remainder = Remainder(options.remainder, options.batch_size, self._rows.shares)
        common = {
            "batch_size": options.batch_size,
            "remainder": options.remainder,
            "with_valid": bool(options.with_valid),
            "check": options.check,
        }
        agreement = Agreement(
            rounds, lifter.host, step=step, settings=common | settings, remainder=remainder
        )
        reader = StepReader(fetch, lifter, self._rows, options, self._recorder, state)
        self._run = Prefetcher(reader, agreement, options, self._recorder)

    def _stop(self) -> None:
        """Ends the run, so that another can start, and waits until its reader is at rest."""
        assert self._run is not None
        # A run of which peers have heard nothing hands its keys on. So a host that restores
        # before its first step still meets one that does not, and they find the difference.
        heard = self._run.agreeing or self._closed
        self._run.close(tell_peers=heard)
        self._restarts += heard
        self._closed = False
        if not self._run.join(self._options.timeout, reader=True):
            raise HostTimeoutError(
                f"host {self._lifter.host} cannot restore: its loader has been reading one batch "
                f"for {self._options.timeout:g} s. Look there for what is stuck, or raise timeout."
            )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        assert self._run is not None
        start = time.perf_counter()
        step = self._run.take()
        self._state, self._signature = step.state, step.signature
        self._step += 1
        assert step.signature is not None
        waited = time.perf_counter() - start
        self._recorder.consumed(step.signature.rows, step.signature.nbytes, waited)
        return step.element

    @property
    def element_spec(self) -> Any:
        """The `ShapeDtypeStruct`s of the latest element; before the first, it reads that ahead."""
        assert self._run is not None
        signature = self._signature
        if signature is None:
            # Where a host may be short or dry, only its peers can tell it the shapes.
            uneven = self._options.remainder != "error" and self._lifter.holds != "own rows"
            step = self._run.peek(with_peers=uneven)
            if step is None or step.signature is None:
                raise StateError("this stream has no batch, so it has no element_spec.")
            signature = step.signature
        if not self._options.with_valid:
            return signature.element_spec()
        sharding = jax.NamedSharding(self._lifter.mesh, jax.P(self._rows.shares.axes))
        valid = jax.ShapeDtypeStruct((signature.rows,), bool, sharding=sharding)
        return signature.element_spec(), valid

    @property
    def stats(self) -> Stats:
        """Steps, rows and bytes consumed, where the time went, and which hosts arrive last."""
        return self._recorder.snapshot()

    def close(self) -> None:
        """Stops reading and frees what was prefetched. It never waits for other hosts."""
        if self._run is not None:
            self._closed = True
            self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


@functools.lru_cache(maxsize=32)
def _mesh_digest(mesh: Mesh) -> str:
    return digest_of([list(map(str, mesh.axis_names)), mesh.device_ids.tolist()])
