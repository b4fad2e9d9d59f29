"""Moves bytes between the hosts of a mesh by device collectives, on the caller's thread.

It uses one device of each host. Bytes travel as uint32 and are added only to zeros, so every bit
arrives as it left. Every host of the mesh must make the same calls in the same order.
"""

import contextlib
import functools
import json
import socket
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hostglobal.arrays.mesh import grid_of
from hostglobal.base import _jax
from hostglobal.base.errors import (
    HostFailedError,
    HostMismatchError,
    host_table,
    summarise,
    with_machines,
)

CHUNK_BYTES = 8 << 20  # about the most that one collective puts on a device
_NOTE_BYTES = 512
_WORD = np.dtype(np.uint32)
Result = TypeVar("Result")


class Wire:
    def __init__(self, mesh: Mesh) -> None:
        self.grid = grid_of(mesh)
        self.host = jax.process_index()
        self.grid.devices_of(self.host)
        self.hosts = self.grid.hosts
        self._line = _line_of(mesh)
        self._machines: dict[int, str] = {}

    def exchange(
        self, call: str, prepare: Callable[[], tuple[Result, Any]]
    ) -> tuple[Result, dict[int, Any]]:
        """Runs `prepare`, which gives a result and a JSON-able note, and collects every note.

        If it raises on any host, or hosts are in different calls, this raises on all of them.
        """
        try:
            result, note = prepare()
            own = json.dumps([call, note, None, socket.gethostname()])
        except Exception as error:
            self._share(json.dumps([call, None, summarise(error), socket.gethostname()]).encode())
            raise
        said = zip(*map(json.loads, self._share(own.encode())))
        calls, notes, errors, self._machines = (dict(zip(self.hosts, each)) for each in said)
        if errors := {host: error for host, error in errors.items() if error}:
            raise HostFailedError(
                self.named(f"{call} failed on other hosts:\n{host_table(errors)}")
            )
        self.check_alike(calls, "which call they are in")
        return result, notes

    def check_alike(self, found: dict[int, str], what: str) -> None:
        if len(set(found.values())) > 1:
            raise HostMismatchError(
                self.named(
                    f"hosts disagree on {what}:\n{host_table(found)}\n"
                    "Make the same call, with alike arguments, on every host of the mesh."
                )
            )

    def named(self, message: str) -> str:
        """`message` with its hosts' machines, which an exchange has told."""
        return with_machines(message, self._machines.get)

    def _share(self, note: bytes) -> list[bytes]:
        """Every host's note: in one collective if all are short, and otherwise in two."""
        framed = np.frombuffer(len(note).to_bytes(8, "little") + note, np.uint8)
        rows = self._run("gather", next(_chunks([framed], _NOTE_BYTES, _NOTE_BYTES))[None])
        sizes = [int.from_bytes(row[:8].tobytes(), "little") for row in rows]
        if max(sizes) + 8 > _NOTE_BYTES:
            rows = np.concatenate(list(self.gather([framed], max(sizes) + 8)), axis=1)
        return [row[8 : 8 + size].tobytes() for row, size in zip(rows, sizes)]

    def gather(self, pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        """Every host's bytes, padded to `size`, in chunks that have a row for each host."""
        for chunk in _chunks(pieces, size, _width(size, len(self.hosts))):
            yield self._run("gather", chunk[None])

    def scatter(self, streams: Sequence[Iterable[np.ndarray]], size: int) -> Iterator[np.ndarray]:
        """This host's bytes, in chunks. The root has pieces in each host's stream, or in one
        stream that goes to all; the other hosts pass as many streams, all empty."""
        width = _width(size, len(streams))
        for rows in zip(*(_chunks(stream, size, width) for stream in streams)):
            yield self._run("broadcast" if len(rows) == 1 else "scatter", np.stack(rows))[0]

    def _run(self, kind: str, rows: np.ndarray) -> np.ndarray:
        if len(self.hosts) == 1:
            return rows
        words = rows.view(_WORD)
        sharding = NamedSharding(self._line, PartitionSpec("hosts"))
        shape = (len(self.hosts) * len(words), words.shape[1])
        with jax.set_mesh(self._line):  # the caller's ambient mesh may be another
            result = _collective(self._line, kind)(_jax.make_put(sharding, shape, _WORD)([words]))
        return np.asarray(result.addressable_data(0)).view(np.uint8)


@functools.lru_cache(maxsize=32)
def _line_of(mesh: Mesh) -> Mesh:
    first: dict[int, Any] = {}
    for device in sorted(mesh.devices.flat, key=lambda device: device.id):
        first.setdefault(device.process_index, device)
    return Mesh(np.array([first[host] for host in sorted(first)]), ("hosts",))


@functools.lru_cache(maxsize=64)
def _collective(line: Mesh, kind: str) -> Callable[[jax.Array], jax.Array]:
    def move(block: jax.Array) -> Any:
        if kind == "gather":
            return jax.lax.all_gather(block, "hosts", tiled=True)
        if kind == "scatter":
            return jax.lax.psum_scatter(block, "hosts", tiled=True)
        return jax.lax.psum(block, "hosts")

    spec = PartitionSpec("hosts")
    return jax.jit(jax.shard_map(move, mesh=line, in_specs=spec, out_specs=spec, check_vma=False))


def _width(size: int, rows: int) -> int:
    """The bytes in a row of a chunk: a power of two, so that few shapes are ever compiled."""
    most = 1 << (max(CHUNK_BYTES // rows, 1).bit_length() - 1)
    return max(_NOTE_BYTES, min(most, 1 << max(size - 1, 0).bit_length()))


def _chunks(pieces: Iterable[np.ndarray], size: int, width: int) -> Iterator[np.ndarray]:
    """The bytes of `pieces`, then zeros, in as many chunks as cover `size`."""
    flat = (np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in pieces)
    rest = np.empty(0, np.uint8)
    for _ in range(0, size, width):
        chunk, filled = np.zeros(width, np.uint8), 0
        while filled < width:
            if not rest.size:
                if (piece := next(flat, None)) is None:
                    break
                rest = piece
            taken, rest = rest[: width - filled], rest[width - filled :]
            chunk[filled : filled + len(taken)] = taken
            filled += len(taken)
        yield chunk


class Inbox:
    """Pours a stream of bytes into arrays, one after another. Bytes past the last are padding."""

    def __init__(self, targets: Iterable[np.ndarray]) -> None:
        self._pouring = self._pour(targets)
        next(self._pouring, None)

    def write(self, data: np.ndarray) -> None:
        with contextlib.suppress(StopIteration):
            self._pouring.send(data)

    @staticmethod
    def _pour(targets: Iterable[np.ndarray]) -> Generator[None, np.ndarray, None]:
        data = np.empty(0, np.uint8)
        for target in targets:
            whole = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
            room = whole.reshape(-1).view(np.uint8)
            while room.size:
                if not data.size:
                    data = yield
                count = min(len(room), len(data))
                room[:count] = data[:count]
                room, data = room[count:], data[count:]
            if whole is not target:
                target[...] = whole
