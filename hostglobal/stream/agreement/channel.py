"""Pairs a stream with the same stream on the other hosts: by mesh, name and order of creation.

Hosts exchange nothing to find each other. Each works out the same folder of the store:

    hostglobal/GENERATION/DIGEST/STREAM/RUN

GENERATION counts restarts of hosts (see `roster`), and DIGEST is of the mesh and the stream's name.
STREAM counts the streams that this process has made with that digest. RUN counts that stream's
restores and resets, so that rounds from before one never mix with rounds from after it.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Self

import jax
from jax.sharding import Mesh

from hostglobal.arrays.mesh import grid_of
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import summarise
from hostglobal.stream.agreement import messages, roster
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.rounds import Rounds, check_usable

# For each generation and digest, the numbers for this process's streams.
_stream_numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Channel:
    """One stream's place in the store, from which each of its runs gets its `Rounds`.

    Make it before anything else of a stream can fail, and build the stream in its `with` block.
    Otherwise a host that failed would not count this stream, and would pair its next one with its
    peers' present one.
    """

    def __init__(self, mesh: Mesh, name: str, check: str) -> None:
        self.mesh = mesh
        self._host = jax.process_index()
        self._hosts = grid_of(mesh).hosts
        self._has_peers = check != "none" and len(self._hosts) > 1 and self._host in self._hosts
        if self._has_peers:
            check_usable(len(self._hosts))
            self._digest = digest_of([_mesh_digest(mesh), str(name)])
            # The number is taken before any call that could fail. If the job is in a later
            # generation, the first round finds that out.
            self._take_number(generation=0)
            roster.sign_in()

    def rounds(self, timeout: float) -> Rounds | None:
        """This host's side of the present run, or None if it has nobody to agree with."""
        return self._rounds_in(self._folder_of_run, timeout)

    def rounds_after_run(self, timeout: float) -> Rounds | None:
        """The same, for one meeting with which the present run ends."""
        return self._rounds_in(lambda generation: f"{self._folder_of_run(generation)}-end", timeout)

    def _rounds_in(self, folder_in: Callable[[int], str], timeout: float) -> Rounds | None:
        if not self._has_peers:
            return None
        return Rounds(
            folder_in=folder_in,
            generation=self._generation,
            host=self._host,
            hosts=self._hosts,
            timeout=timeout,
        )

    def next_run(self) -> None:
        """Moves to fresh keys, as every host must when the stream is restored or reset."""
        if self._has_peers:
            self._run += 1

    def _take_number(self, generation: int) -> None:
        """Makes this the process's next stream in a generation."""
        self._generation = generation
        self._run = 0
        folder = f"hostglobal/{generation}/{self._digest}"
        number = next(_stream_numbers[folder])
        self._folder_of_stream = f"{folder}/{number}"

    def _folder_of_run(self, generation: int) -> str:
        """Where the present run's keys are."""
        # A host that has restarted has made none of its peers' old streams. So in a later
        # generation, streams are counted anew, in the order in which they come to their first step.
        if generation != self._generation:
            self._take_number(generation)
        return f"{self._folder_of_stream}/{self._run}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Tells the peers if the stream could not be made, so that they need not time out."""
        if error is None:
            return
        rounds = self.rounds(timeout=math.inf)
        if rounds is None:
            return
        with contextlib.suppress(Exception):  # the first error is the one to report
            rounds.follow_restarts()
            member = Member(rounds, self._host, step=0, settings={}, remainder=None)
            member.leave(messages.not_made(self._host, summarise(error)))


@functools.lru_cache(maxsize=32)
def _mesh_digest(mesh: Mesh) -> str:
    axis_names = [str(name) for name in mesh.axis_names]
    return digest_of([axis_names, mesh.device_ids.tolist()])
