"""Requests to object stores, many at once. obstore makes them, and retries them."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import datetime
import functools
import os
import re
import threading
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from hostglobal.errors import SourceError
from hostglobal.extras import require
from hostglobal.storage.files import MissingError

RETRIES = 10  # with pauses that grow from 0.1 to 10 s
_AT_ONCE = 128
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
Result = TypeVar("Result")


class Url(NamedTuple):
    root: str  # the scheme and the bucket; for HTTP, with any credentials and signed query
    key: str

    @classmethod
    def parse(cls, url: str) -> "Url":
        scheme, _, rest = url.partition("://")
        if scheme.lower() not in ("http", "https"):
            bucket, _, key = rest.partition("/")
            return cls(f"{scheme.lower()}://{bucket}", key)
        parts = urllib.parse.urlsplit(url)
        root = parts._replace(path="/", fragment="").geturl()
        return cls(root, urllib.parse.unquote(parts.path).removeprefix("/"))

    @property
    def is_http(self) -> bool:
        return self.root.startswith("http")

    def __str__(self) -> str:
        """Without credentials or query."""
        parts = urllib.parse.urlsplit(self.root)
        has_secret = self.is_http or ":" in parts.netloc.rpartition("@")[0]
        host = parts.netloc.rpartition("@")[2] if has_secret else parts.netloc
        return f"{parts.scheme}://{host}/{self.key}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> "Url":
        return Url(self.root, f"{self.key.rstrip('/')}/{name}".lstrip("/"))


def store_of(url: Url) -> Any:
    """Its credentials and endpoint are those of the environment as it is now."""
    if not url.root.startswith(("s3:", "s3a:", "gs:", "az:", "abfs", "http:", "https:")):
        raise SourceError(
            f"{url} cannot be read: a URL starts with s3://, gs://, az:// or https://."
        )
    settings = tuple(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    _requests.check_process()
    with naming_errors(url):
        return _store(url.root, settings, RETRIES)


@functools.lru_cache(maxsize=64)
def _store(root: str, _: object, retries: int) -> Any:
    pauses = {"init_backoff": _seconds(0.1), "max_backoff": _seconds(10), "base": 2}
    retry = {"max_retries": retries, "backoff": pauses, "retry_timeout": _seconds(180)}
    stores = require("obstore.store", extra="remote")
    if root.startswith("http"):
        client = {"allow_http": root.startswith("http://")}
        return stores.HTTPStore.from_url(root, retry_config=retry, client_options=client)
    # Any client option given here would hide all those of the environment.
    return stores.from_url(root, retry_config=retry)


def _seconds(count: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=count)


@contextlib.contextmanager
def naming_errors(url: Url) -> Iterator[None]:
    """obstore's own words are not passed on: they can have signed URLs and the ids of keys."""
    try:
        yield
    except SourceError:
        raise
    except ImportError as error:
        raise SourceError(f"{url} cannot be read: {error}") from None
    except Exception as error:
        raise _explained(url, error) from None


def _explained(url: Url, error: Exception) -> SourceError:
    text = str(error)
    status = re.search(r"status code: (\d{3})", text)
    code = re.search(r"<Code>(\w+)</Code>", text)
    answer = " ".join(found[1] for found in (status, code) if found)
    if isinstance(error, FileNotFoundError) or answer.startswith("404"):
        return MissingError(f"{url} is missing ({answer or 404}). Check the URL and the endpoint.")
    if answer.startswith("416"):
        return SourceError(f"{url} is empty, or has changed and is now shorter.")
    if answer.startswith(("401", "403")) or type(error).__name__.startswith(
        ("Permission", "Unauth")
    ):
        return SourceError(
            f"{url} cannot be read: permission is denied ({answer or 403}). Check the credentials "
            "in the environment, on every host."
        )
    if not answer:
        first = text.partition("\n")[0]
        answer = re.sub(r"\w+://\S+", "its URL", first)[:300] or type(error).__name__
    return SourceError(
        f"{url} cannot be read ({answer}). Check that its store is up, and that the endpoint and "
        "region in the environment are right."
    )


class _Requests:
    """One thread with an event loop, started at the first request."""

    def __init__(self) -> None:
        self._process: int | None = None
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._is_closed = False

    def check_process(self) -> None:
        if self._process not in (None, os.getpid()):
            raise SourceError(
                "this process was forked from one that had read a URL, and so would hang on its "
                "own. Start workers by spawning them."
            )

    def run(self, jobs: Sequence[Callable[[], Awaitable[Result]]]) -> list[Result]:
        async def in_turn(job: Callable[[], Awaitable[Result]]) -> Result:
            async with self._slots:
                return await job()

        async def together() -> list[Result]:
            tasks = [asyncio.ensure_future(in_turn(job)) for job in jobs]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        self.check_process()
        with self._lock:
            if self._is_closed:
                raise concurrent.futures.CancelledError
            if self._loop is None:
                self._process, self._loop = os.getpid(), asyncio.new_event_loop()
                threading.Thread(
                    target=self._loop.run_forever, name="requests", daemon=True
                ).start()
                atexit.register(self._close)
            future = asyncio.run_coroutine_threadsafe(together(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _close(self) -> None:
        """obstore's threads must not call back into an interpreter that is finalizing."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await asyncio.sleep(0.05 * bool(others))

        if self._loop is not None and self._process == os.getpid():
            with self._lock:
                self._is_closed = True
            with contextlib.suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result(2.0)


_requests = _Requests()
run = _requests.run
