"""The consumer's side of a stream of global batches, for iterators and loaders alike."""

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
from jax.sharding import Mesh

from hostglobal.arrays.lifter import Lifter
from hostglobal.digest import digest_of
from hostglobal.errors import HostTimeoutError, StateError, summarise
from hostglobal.mesh import grid_of, resolve_mesh
from hostglobal.streaming import faults, store
from hostglobal.streaming.agreement import Agreement
from hostglobal.streaming.options import Options
from hostglobal.streaming.prefetch import Prefetcher
from hostglobal.streaming.remainder import Rows
from hostglobal.streaming.reports import Verdict
from hostglobal.streaming.signature import Signature
from hostglobal.streaming.stats import Recorder, Stats
from hostglobal.streaming.steps import HostBatch, StepReader
from hostglobal.streaming.verdict import Remainder

_made: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Stream:
    """Its threads never refer to it, so dropping it closes it."""

    _run: Prefetcher | None = None

    @contextlib.contextmanager
    def _constructing(self, mesh: Mesh | None, name: str, check: str) -> Iterator[Mesh]:
        """Takes this stream's place in the order of creation, before anything else can fail.

        Otherwise a host that failed would pair its next stream with its peers' present one.
        """
        mesh = resolve_mesh(mesh)
        self._host, self._hosts = jax.process_index(), grid_of(mesh).hosts
        self._restarts = 0
        self._channel = None
        if check != "none" and len(self._hosts) > 1 and self._host in self._hosts:
            store.check_usable(len(self._hosts))
            channel = digest_of([_mesh_digest(mesh), str(name)])
            self._channel = f"hostglobal/{channel}/{next(_made[channel])}"
        try:
            yield mesh
        except Exception as error:
            if (rounds := self._rounds(math.inf)) is not None:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    ending = faults.not_made(self._host, summarise(error))
                    rounds.conclude(Verdict(ending=ending).encode())
                    rounds.leave()
            raise

    def _rounds(self, timeout: float) -> store.Rounds | None:
        if self._channel is None:
            return None
        return store.Rounds(f"{self._channel}/{self._restarts}", self._host, self._hosts, timeout)

    def _configure(self, lifter: Lifter, options: Options) -> None:
        self._lifter = lifter
        self._options = options
        self._rows = Rows(lifter, options.batch_size)
        self._recorder = Recorder()
        self._signature: Signature | None = None
        self._closed = False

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
        rounds, remainder = self._rounds(options.timeout), None
        if options.remainder != "error":
            assert options.batch_size is not None
            remainder = Remainder(options.remainder, options.batch_size, self._rows.shares)
        common = {
            "batch_size option": options.batch_size,
            "remainder option": options.remainder,
            "with_valid option": bool(options.with_valid),
            "check option": options.check,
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
