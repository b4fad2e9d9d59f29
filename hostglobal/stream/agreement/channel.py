"""Pairs a stream with the same stream on the other hosts: by mesh, name and order of creation."""

import collections
import contextlib
import functools
import itertools
import math
from typing import Self

import jax
from jax.sharding import Mesh

from hostglobal.arrays.mesh import grid_of
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import summarise
from hostglobal.stream.agreement import messages, roster
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.rounds import Rounds, check_usable

_made: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Channel:
    """Make it before anything else of a stream can fail, and build the stream within it.

    Otherwise a host that failed would pair its next stream with its peers' present one.
    """

    def __init__(self, mesh: Mesh, name: str, check: str) -> None:
        self.mesh = mesh
        self._host, self._hosts = jax.process_index(), grid_of(mesh).hosts
        self._is_shared = check != "none" and len(self._hosts) > 1 and self._host in self._hosts
        if self._is_shared:
            check_usable(len(self._hosts))
            self._digest = digest_of([_mesh_digest(mesh), str(name)])
            self._join(0)
            roster.sign_in()

    def _join(self, generation: int) -> None:
        self._generation, self._run = generation, 0
        streams = f"hostglobal/{generation}/{self._digest}"
        self._stream = f"{streams}/{next(_made[streams])}"

    def _keys(self, generation: int) -> str:
        """Where the present run's keys are.

        A host that has started again has made none of its peers' old streams. So in a later
        generation, streams are counted anew, in the order in which they come to their first step.
        """
        if generation != self._generation:
            self._join(generation)
        return f"{self._stream}/{self._run}"

    def rounds(self, timeout: float) -> Rounds | None:
        """This host's side of the present run, or None if it has nobody to agree with."""
        if not self._is_shared:
            return None
        return Rounds(self._keys, self._generation, self._host, self._hosts, timeout)

    def next_run(self) -> None:
        if self._is_shared:
            self._run += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Tells the peers if the stream could not be made."""
        if error is not None and (rounds := self.rounds(math.inf)) is not None:
            with contextlib.suppress(Exception):  # the first error is the one to report
                rounds.follow_restarts()
                member = Member(rounds, self._host, step=0, settings={}, remainder=None)
                member.leave(messages.not_made(self._host, summarise(error)))


@functools.lru_cache(maxsize=32)
def _mesh_digest(mesh: Mesh) -> str:
    return digest_of([list(map(str, mesh.axis_names)), mesh.device_ids.tolist()])
