"""Writes objects of any size to a bucket, from many hosts at once.

Hosts that fill a cold cache all write the same bytes to the same names. GCS allows one write a
second to each name, so if each host insisted on its own write, they would queue. `put` is content
with an object that already has its bytes.
"""

import asyncio
import math
from pathlib import Path

from hostglobal.base.extras import require
from hostglobal.io.storage import requests
from hostglobal.io.storage.clients import Client
from hostglobal.io.storage.urls import Url

_MOST_PARTS = 10_000  # of one object, on S3 and on GCS
_LEAST_PART_BYTES = 5 << 20  # the same
_MOST_BYTES_UNDER_WAY = 60 << 20  # so that each part is sent within obstore's time limit
_COMPARED_AT_ONCE = 1 << 20  # bytes


class Upload:
    """Sends a file or a buffer of `size` bytes. Each call of `send` is one more try."""

    def __init__(self, content: Path | memoryview, size: int) -> None:
        self._content = content
        self.part_bytes = max(_LEAST_PART_BYTES, math.ceil(size / _MOST_PARTS))
        self._parts_at_once = max(1, _MOST_BYTES_UNDER_WAY // self.part_bytes)

    async def send(self, client: Client, key: str) -> None:
        # On a slow link, parts that share it may all run out of time. So a later try has fewer.
        parts_at_once = self._parts_at_once
        self._parts_at_once = max(1, parts_at_once // 2)
        await client.put_async(
            key, self._content, chunk_size=self.part_bytes, max_concurrency=parts_at_once
        )


def put(url: Url, path: Path) -> None:
    """Makes an object have the bytes of a local file, unless another host just has."""
    size = path.stat().st_size
    upload = Upload(path, size)
    # GCS refuses at once to create what is there. Not all stores like S3 can be asked that, and
    # nor can an upload in parts.
    creates_first = url.is_on_gcs and size <= upload.part_bytes

    async def attempt(client: Client) -> None:
        try:
            if creates_first:
                await client.put_async(url.key, path, mode="create")
            else:
                await upload.send(client, url.key)
        except Exception as error:
            if await _has_same_bytes(client, url.key, path):
                return
            exceptions = require("obstore.exceptions", extra="remote")
            if not isinstance(error, exceptions.AlreadyExistsError):
                raise
            await upload.send(client, url.key)  # what is there is damaged or out of date

    requests.ask(url, attempt, "written")


async def _has_same_bytes(client: Client, key: str, path: Path) -> bool:
    """Whether an object is there, and is known to equal a file."""
    try:
        response = await client.get_async(key)
        if response.meta["size"] != path.stat().st_size:
            return False
        with path.open("rb") as file:
            async for piece in response.stream(min_chunk_size=_COMPARED_AT_ONCE):
                if piece != await asyncio.to_thread(file.read, len(piece)):
                    return False
    except Exception:  # the failure of the write is the one to report
        return False
    return True
