"""Pairs a stream with the same stream on the other hosts: by mesh, name and order of creation."""

import collections
import contextlib
import functools
import itertools
import math
from typing import Self

import jax
from jax.sharding import Mesh

from hostglobal.agreement import messages
from hostglobal.agreement.reports import Verdict
from hostglobal.agreement.rounds import Rounds, check_usable
from hostglobal.digest import digest_of
from hostglobal.errors import summarise
from hostglobal.mesh import grid_of, resolve_mesh

_made: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Channel:
    """Make it before anything else of a stream can fail, and build the stream within it.

    Otherwise a host that failed would pair its next stream with its peers' present one.
    """

    def __init__(self, mesh: Mesh | None, name: str, check: str) -> None:
        self.mesh = resolve_mesh(mesh)
        self._host, self._hosts = jax.process_index(), grid_of(self.mesh).hosts
        self._prefix = None
        self._run = 0
        if check != "none" and len(self._hosts) > 1 and self._host in self._hosts:
            check_usable(len(self._hosts))
            digest = digest_of([_mesh_digest(self.mesh), str(name)])
            self._prefix = f"hostglobal/{digest}/{next(_made[digest])}"

    def rounds(self, timeout: float) -> Rounds | None:
        """This host's side of the present run, or None if it has nobody to agree with."""
        if self._prefix is None:
            return None
        return Rounds(f"{self._prefix}/{self._run}", self._host, self._hosts, timeout)

    def next_run(self) -> None:
        self._run += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Tells the peers if the stream could not be made."""
        if error is not None and (rounds := self.rounds(math.inf)) is not None:
            with contextlib.suppress(Exception):  # the first error is the one to report
                ending = messages.not_made(self._host, summarise(error))
                rounds.conclude(Verdict(ending=ending).encode())
                rounds.leave()


@functools.lru_cache(maxsize=32)
def _mesh_digest(mesh: Mesh) -> str:
    return digest_of([list(map(str, mesh.axis_names)), mesh.device_ids.tolist()])
