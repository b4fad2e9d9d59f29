"""Moves bytes between the hosts of a mesh by device collectives, on the caller's thread.

A collective that one host never enters leaves the others waiting for ever. So each public call
first does all that can fail inside `Wire.exchange`, which tells every host how the others fared.
Only then does it move data, with `Wire.gather` or `Wire.scatter`. Every host of the mesh must make
the same calls in the same order.

The data is a stream of bytes, whatever arrays it came from. `_chunks` cuts arrays into chunks of
one width, a collective moves each chunk, and an `Inbox` pours the chunks into arrays again. That
bounds the memory that a device needs, and few shapes are ever compiled.

It uses one device of each host. Bytes travel as uint32 and are added only to zeros, so every bit
arrives as it left.
"""

import functools
import json
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hostglobal.arrays.mesh import grid_of
from hostglobal.base import _jax
from hostglobal.base.errors import (
    HostFailedError,
    HostMismatchError,
    PartitionError,
    host_table,
    name_hosts,
    summarise,
    with_machines,
)

CHUNK_BYTES = 8 << 20  # about the most that one collective puts on a device
_LEAST_WIDTH = 512  # bytes; most messages of an exchange fit in one chunk of this width
_LENGTH_BYTES = 8  # a message is sent after its length, in this many bytes
_WORD = np.dtype(np.uint32)

_Collective = Literal["gather", "scatter", "broadcast"]
_Result = TypeVar("_Result")


class Wire:
    """This host's connection to the other hosts of a mesh.

    Attributes:
      grid: The mesh, as host numbers.
      host: This host.
      hosts: All the mesh's hosts, ascending. What is given for each host is in this order.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.grid = grid_of(mesh)
        self.host = jax.process_index()
        self.grid.check_has_host(self.host)
        self.hosts = self.grid.hosts
        self._host_mesh = _one_device_per_host(mesh)
        self._machines: dict[int, str] = {}

    def exchange(
        self, call: str, prepare: Callable[[], tuple[_Result, Any]]
    ) -> tuple[_Result, dict[int, Any]]:
        """Runs `prepare` on every host, and raises on all of them if it raises on any.

        Args:
          call: The public call that this host is in. It is an error if hosts are in different ones.
          prepare: Gives a result for this host, and a *note* for all hosts that JSON can carry.

        Returns:
          This host's result, and each host's note.
        """
        try:
            result, note = prepare()
            message = _message(call, note=note, error=None)
        except Exception as error:
            # The others are waiting in this collective, so enter it before raising.
            self._share(_message(call, note=None, error=summarise(error)))
            raise

        calls = {}
        notes = {}
        errors = {}
        for host, received in zip(self.hosts, self._share(message)):
            calls[host], notes[host], host_error, self._machines[host] = json.loads(received)
            if host_error:
                errors[host] = host_error

        if errors:
            raise HostFailedError(
                self.with_machines(f"{call} failed on other hosts:\n{host_table(errors)}")
            )
        self.check_alike(calls, "which call they are in")
        return result, notes

    def check_alike(self, text_by_host: dict[int, str], subject: str) -> None:
        """Raises unless every host said the same about `subject`."""
        if len(set(text_by_host.values())) > 1:
            raise HostMismatchError(
                self.with_machines(
                    f"hosts disagree on {subject}:\n{host_table(text_by_host)}\n"
                    "Make the same call, with alike arguments, on every host of the mesh."
                )
            )

    def with_machines(self, message: str) -> str:
        """Adds to an error's message the machines of its hosts, which an exchange has told."""
        return with_machines(message, self._machines.get)

    def _share(self, message: bytes) -> list[bytes]:
        """Sends a message of any length to every host, and gives each host's."""
        length_prefix = len(message).to_bytes(_LENGTH_BYTES, "little")
        framed = np.frombuffer(length_prefix + message, np.uint8)

        # Hosts must agree on a collective's shape before they know each other's lengths. So each
        # first sends a chunk of a fixed width, which is usually its whole message.
        first_chunk = next(_chunks([framed], size=_LEAST_WIDTH, width=_LEAST_WIDTH))
        rows = self._run("gather", first_chunk[None])
        lengths = [int.from_bytes(row[:_LENGTH_BYTES].tobytes(), "little") for row in rows]

        # If one was cut short, every host sees that, and all send theirs again in full.
        longest_frame = _LENGTH_BYTES + max(lengths)
        if longest_frame > _LEAST_WIDTH:
            chunks = list(self.gather([framed], longest_frame))
            rows = np.concatenate(chunks, axis=1)

        return [
            row[_LENGTH_BYTES : _LENGTH_BYTES + length].tobytes()
            for row, length in zip(rows, lengths)
        ]

    def gather(self, arrays: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        """Sends the bytes of `arrays` to every host, and yields all hosts' bytes in chunks.

        Each chunk has a row for each host. `size` is the most bytes that any host sends, and a host
        that has fewer is padded with zeros.
        """
        width = _chunk_width(size, rows=len(self.hosts))
        for chunk in _chunks(arrays, size, width):
            yield self._run("gather", chunk[None])

    def scatter(self, streams: Sequence[Iterable[np.ndarray]], size: int) -> Iterator[np.ndarray]:
        """Sends each host its bytes from one host, the root, and yields this host's in chunks.

        Args:
          streams: On the root, the arrays for each host, or a single stream of arrays that goes to
            all. The other hosts pass as many streams, all empty.
          size: The bytes in the longest stream.
        """
        collective: _Collective = "broadcast" if len(streams) == 1 else "scatter"
        width = _chunk_width(size, rows=len(streams))
        chunked_streams = [_chunks(stream, size, width) for stream in streams]
        for rows in zip(*chunked_streams):
            received = self._run(collective, np.stack(rows))
            yield received[0]

    def _run(self, collective: _Collective, rows: np.ndarray) -> np.ndarray:
        """Runs one collective on this host's rows of bytes, and gives the rows that it receives."""
        if len(self.hosts) == 1:
            return rows
        words = rows.view(_WORD)
        row_count, words_per_row = words.shape
        global_shape = (len(self.hosts) * row_count, words_per_row)
        sharding = NamedSharding(self._host_mesh, PartitionSpec("hosts"))

        # The caller's ambient mesh may be another.
        with jax.set_mesh(self._host_mesh):
            put = _jax.make_put(sharding, global_shape, _WORD)
            received = _jitted(collective, self._host_mesh)(put([words]))
        return np.asarray(received.addressable_data(0)).view(np.uint8)


def check_root(root: int, hosts: Sequence[int]) -> None:
    """Raises unless the host that data is to come from, or to go to, is one of `hosts`."""
    if root not in hosts:
        raise PartitionError(
            f"host={root!r} is not a host of this mesh. Pass the index of one of "
            f"{name_hosts(hosts)}."
        )


def _message(call: str, *, note: Any, error: str | None) -> bytes:
    """Encodes what a host says in an exchange."""
    return json.dumps([call, note, error, socket.gethostname()]).encode()


@functools.lru_cache(maxsize=32)
def _one_device_per_host(mesh: Mesh) -> Mesh:
    """Makes a mesh whose one axis, "hosts", has the first device of each host, in their order."""
    first_device: dict[int, Any] = {}
    for device in sorted(mesh.devices.flat, key=lambda device: device.id):
        first_device.setdefault(device.process_index, device)
    devices = [first_device[host] for host in sorted(first_device)]
    return Mesh(np.array(devices), ("hosts",))


@functools.lru_cache(maxsize=64)
def _jitted(collective: _Collective, host_mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    """Makes the function that runs a collective. It is kept, so that each shape compiles once."""

    def move(rows: jax.Array) -> Any:
        if collective == "gather":
            return jax.lax.all_gather(rows, "hosts", tiled=True)
        # Every host but the root passes zeros, so a sum over hosts is just the root's bytes.
        if collective == "scatter":
            return jax.lax.psum_scatter(rows, "hosts", tiled=True)
        return jax.lax.psum(rows, "hosts")

    spec = PartitionSpec("hosts")
    mapped = jax.shard_map(move, mesh=host_mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped)


def _chunk_width(size: int, rows: int) -> int:
    """Chooses the bytes in each row of a chunk, for streams of `size` bytes.

    It is a power of two, so that few shapes are ever compiled.
    """
    bytes_allowed = max(CHUNK_BYTES // rows, 1)
    widest_allowed = 1 << (bytes_allowed.bit_length() - 1)  # rounded down to a power of two
    wide_enough = 1 << max(size - 1, 0).bit_length()  # `size`, rounded up to one
    return max(_LEAST_WIDTH, min(widest_allowed, wide_enough))


def _chunks(arrays: Iterable[np.ndarray], size: int, width: int) -> Iterator[np.ndarray]:
    """Yields the bytes of `arrays` and then zeros, in as many chunks of `width` as cover `size`."""
    # An array is made contiguous only when its turn comes, so at most one copy is alive.
    arrays_left = iter(arrays)
    unsent = np.empty(0, np.uint8)
    for _ in range(0, size, width):
        chunk = np.zeros(width, np.uint8)
        filled = 0
        while filled < width:
            if not unsent.size:
                array = next(arrays_left, None)
                if array is None:
                    break
                unsent = _bytes_of(np.ascontiguousarray(array))
            count = min(len(unsent), width - filled)
            chunk[filled : filled + count] = unsent[:count]
            unsent = unsent[count:]
            filled += count
        yield chunk


class Inbox:
    """Pours a stream of bytes into arrays, one after another. Bytes past the last are padding."""

    def __init__(self, targets: Iterable[np.ndarray]) -> None:
        self._targets_left = (target for target in targets if target.size)
        self._target = np.empty(0)  # the array that is being filled
        self._buffer = self._target  # where its bytes go: itself, or a contiguous stand-in
        self._room = np.empty(0, np.uint8)  # the bytes of `_buffer` that are still to be filled

    def write(self, data: np.ndarray) -> None:
        """Takes the next bytes of the stream."""
        while data.size:
            if not self._room.size:
                target = next(self._targets_left, None)
                if target is None:
                    return
                self._start_filling(target)

            count = min(len(self._room), len(data))
            self._room[:count] = data[:count]
            self._room = self._room[count:]
            data = data[count:]

            if not self._room.size and self._buffer is not self._target:
                self._target[...] = self._buffer
                # Free the stand-in now, since there is an inbox for each host.
                self._buffer = self._target
                self._room = np.empty(0, np.uint8)

    def _start_filling(self, target: np.ndarray) -> None:
        self._target = target
        # A block that is a view into a larger array may have gaps, and then has no view as bytes.
        if target.flags.c_contiguous:
            self._buffer = target
        else:
            self._buffer = np.empty(target.shape, target.dtype)
        self._room = _bytes_of(self._buffer)


def _bytes_of(contiguous: np.ndarray) -> np.ndarray:
    """Gives a flat view of an array's bytes."""
    return contiguous.reshape(-1).view(np.uint8)
