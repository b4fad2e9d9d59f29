"""`ObjectsStore`: the read-only `Store` through which zarr gets the files of `Objects`.

This module imports zarr, and so is imported only once a store is opened.
"""

import asyncio
import collections
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.fields.stored import absent_chunk
from hostglobal.data.formats.fields.zarr_objects import Objects
from hostglobal.io.storage import event_loop
from hostglobal.io.storage.background import Pool
from hostglobal.io.storage.files import File, count_read
from hostglobal.io.storage.remote import NetworkFile

_METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
_MOST_REMEMBERED = 512  # files of shards, and their indexes
_MOST_INDEX_BYTES = 1 << 19  # of one that is remembered

Result = TypeVar("Result")

# Our storage blocks, which zarr's event loop must not. The shared threads wait for these.
_pool = Pool(64, "hostglobal-zarr")


class ObjectsStore(Store):
    """A Zarr store in which an absent chunk of the variables in use is an error.

    Attributes:
      required: The variables of which no chunk may be absent.
      sparse: Those whose absent chunks are empty.
      blosc: Those whose every file is one frame of Blosc.
      first_absent: For any other variable, the key of a chunk that was asked for and is absent.
    """

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, objects: Objects, marker: File) -> None:
        super().__init__(read_only=True)
        self._objects = objects
        self._marker = marker  # the group's own metadata
        self._metadata: dict[str, bytes | None] = {}
        self._remembered: collections.OrderedDict[Hashable, Future[Any]] = collections.OrderedDict()
        self.required: frozenset[str] = frozenset()
        self.sparse: frozenset[str] = frozenset()
        self.blosc: frozenset[str] = frozenset()
        self.first_absent: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remembered": collections.OrderedDict()}

    def __eq__(self, other: object) -> bool:
        return other is self

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return self._objects.name

    def metadata(self, key: str) -> bytes | None:
        """A file of metadata, which is fetched only once."""
        if key not in self._metadata:
            self._metadata[key] = self._objects.read(key)
        return self._metadata[key]

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if key.rpartition("/")[2] in _METADATA:
            content = await _on_a_thread(self.metadata, key)
        elif byte_range is None:
            content = await self._whole_chunk(key)
        else:
            content = await self._part_of_shard(key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def _whole_chunk(self, key: str) -> bytes | None:
        # A request for a file that is known needs no thread to wait for it.
        file = self._objects.listed.get(key.partition("/")[0], {}).get(key)
        content: bytes | None
        if isinstance(file, NetworkFile):
            request = functools.partial(file.get, 0, file.size)
            content = await event_loop.run_for_another_loop(request)
            count_read(file.size)
        else:
            content = await _on_a_thread(self._objects.read, key)

        if content is None:
            await _on_a_thread(self._check_may_be_absent, key)
        elif key.partition("/")[0] in self.blosc:
            # Blosc trusts the length in its header, and would read on past the end of a cut file.
            stated_size = int.from_bytes(content[12:16], "little")
            if len(content) < max(16, stated_size):
                raise _cut_short(f"{self._objects.name}/{key}")
        return content

    async def _part_of_shard(self, key: str, byte_range: ByteRequest) -> bytes | None:
        file = await self._once(key, functools.partial(self._objects.file, key))
        if file is None:
            await _on_a_thread(self._check_may_be_absent, key)
            return None

        if isinstance(byte_range, RangeByteRequest):
            start = byte_range.start
            stop = byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
            stop = file.size
        else:
            start = file.size - byte_range.suffix
            stop = file.size
        if start < 0 or stop > file.size:
            raise _cut_short(file.name)

        # zarr asks for a shard's index again before each of its chunks. It is at one end or the
        # other, and has 16 bytes for each chunk and perhaps a checksum.
        read = functools.partial(file.read, [start], [stop - start])
        is_at_an_end = start == 0 or stop == file.size
        if is_at_an_end and (stop - start) % 16 in (0, 4) and stop - start <= _MOST_INDEX_BYTES:
            (content,) = await self._once((key, start, stop), read)
        else:
            (content,) = await _on_a_thread(read)
        return content

    async def _once(self, what: Hashable, job: Callable[[], Result]) -> Result:
        """Runs a job, unless it has lately been started. Only zarr's one thread calls this."""
        if what not in self._remembered:
            self._remembered[what] = _submit(job)
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.popitem(last=False)
        self._remembered.move_to_end(what)
        try:
            result: Result = await asyncio.shield(asyncio.wrap_future(self._remembered[what]))
        except Exception:
            self._remembered.pop(what, None)  # so that a restore tries again
            raise
        return result

    def _check_may_be_absent(self, key: str) -> None:
        variable = key.partition("/")[0]
        if variable in self.required:
            raise absent_chunk(f"{self._objects.name}/{key} is missing")
        if variable not in self.sparse:
            self.first_absent.setdefault(variable, key)
        elif variable not in self._objects.listed:
            self._marker.head(1)  # a store that is gone, or no longer mounted, lacks every chunk

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await _on_a_thread(self._objects.file, key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Lists the variables. xarray asks for nothing else."""
        assert not prefix
        for name in await _on_a_thread(self._objects.folders):
            yield name

    # zarr needs none of the rest to read.

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError


def _cut_short(name: str) -> SourceError:
    return SourceError(f"{name} is cut short or damaged. Write or copy it again.")


def _submit(job: Callable[[], Result]) -> Future[Result]:
    # The context has the meter that counts the bytes.
    return _pool.submit(functools.partial(contextvars.copy_context().run, job))


async def _on_a_thread(function: Callable[..., Result], *args: Any) -> Result:
    return await asyncio.wrap_future(_submit(functools.partial(function, *args)))
