"""Fetches one range of an object through obstore, however long that takes.

obstore's time limit runs until a response's last byte, so a long range on a slow link never comes
in one. We keep what has come, and ask for the rest. A request that has brought something has not
failed, and so is no part of an outage.
"""

from collections.abc import Callable, Mapping
from typing import Any

from hostglobal.io.storage import requests
from hostglobal.io.storage.clients import Client
from hostglobal.io.storage.urls import Url

_PIECE_BYTES = 1 << 18  # the least that counts as progress

Metadata = Mapping[str, Any]  # what obstore says of an object, in a listing or a response


async def fetch(
    url: Url, client: Client, start: int, stop: int | None, check: Callable[[Metadata], None]
) -> bytes:
    """The bytes from `start` to `stop`, or with None to the end.

    `check` sees each response before its bytes are taken. It raises if the object has changed.
    """
    pieces: list[bytes] = []
    position = start

    async def fetch_more() -> bool:
        """Makes one request for the rest, and says whether all of that came."""
        nonlocal position
        response = await client.get_async(url.key, options=_range_options(position, stop))
        check(response.meta)
        first, end = response.range
        if end - first <= _PIECE_BYTES:  # most ranges are short, and this way is quicker
            pieces.append(bytes(await response.bytes_async()))
            return True

        try:
            async for piece in response.stream(min_chunk_size=_PIECE_BYTES):
                pieces.append(piece)
                position += len(piece)
        except Exception:
            if position == first:
                raise
            return bool(position == end)
        return True

    is_whole = False
    while not is_whole:
        is_whole = await requests.retrying(url, fetch_more, client)
    return b"".join(pieces)


def _range_options(start: int, stop: int | None) -> dict[str, Any]:
    if stop is not None:
        return {"range": (start, stop)}
    # A server refuses any range of an empty object.
    return {"range": {"offset": start}} if start else {}
