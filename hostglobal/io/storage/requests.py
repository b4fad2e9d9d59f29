"""Requests to object stores, many at once. obstore makes them."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import datetime
import functools
import logging
import os
import random
import re
import threading
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from hostglobal.base import settings
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError, printable
from hostglobal.base.extras import require
from hostglobal.io.storage import credentials
from hostglobal.io.storage.files import MissingError

logger = logging.getLogger("hostglobal")

OUTAGE_SECONDS = 180.0  # how long a request is tried again for
_LONGEST_PAUSE = 10.0
_QUICK_RETRIES = 3  # obstore's own, for each request or part of an upload; they take under a second
_AT_ONCE = 128
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
# Parameters that sign a URL and change each time that it is signed: S3's, Google's, CloudFront's,
# and those of Azure's shared access signatures.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|s(v|e|t|p|r|ig|pr|i|ip|s|rt|k(oid|tid|t|e|s|v))",
    re.IGNORECASE,
)
_PASSING = re.compile(r"status code: (5\d\d|408|429)|error sending request|response body error")
_ASKS_FOR_KEYS = re.compile(
    r"/latest/(api/token|meta-data)|/computeMetadata/|/oauth2/|//sts\.|token request"
)
_STALE_KEYS = re.compile(r"ExpiredToken|InvalidToken|status code: 40[13]|The operation lacked")
_LONGEST_ASKED_PAUSE = 600.0
_AS_OBSTORE_SENDS = "/!$&'()*+,:;=@[]^|"  # the characters that it does not escape in a key
Result = TypeVar("Result")


class PassingError(Exception):
    """A failure that is worth another try. Its `pause` is the seconds that the server asks for."""

    def __init__(self, reason: str, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.pause = pause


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
        key = urllib.parse.unquote(parts.path)
        if "%" in parts.path and urllib.parse.quote(key, _AS_OBSTORE_SENDS) != parts.path:
            return cls(parts._replace(fragment="").geturl(), "")  # a root is sent as it is written
        return cls(parts._replace(path="/", fragment="").geturl(), key.removeprefix("/"))

    @property
    def is_http(self) -> bool:
        return self.root.startswith("http")

    def __str__(self) -> str:
        """Without credentials or query."""
        parts = urllib.parse.urlsplit(self.root)
        has_secret = self.is_http or ":" in parts.netloc.rpartition("@")[0]
        host = parts.netloc.rpartition("@")[2] if has_secret else parts.netloc
        return f"{parts.scheme}://{host}/{self.key or urllib.parse.unquote(parts.path[1:])}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def query_digest(self) -> str:
        """Tells `get?file=a` from `get?file=b`. It is empty for a query that only signs the URL."""
        if "?" not in self.root:
            return ""
        query = urllib.parse.urlsplit(self.root).query.split("&")
        names = [each.partition("=")[0].lower() for each in query]
        is_signed = any(name == "sig" or name.endswith("signature") for name in names)
        kept = [x for x, name in zip(query, names) if not (is_signed and _SIGNING.fullmatch(name))]
        return f"?{digest_of(kept)}" if kept else ""

    def __truediv__(self, name: str) -> "Url":
        return Url(self.root, f"{self.key.rstrip('/')}/{name}".lstrip("/"))


def store_of(url: Url) -> Any:
    """obstore's client, with the environment and the configured options as they are now."""
    if not url.root.startswith(("s3:", "s3a:", "gs:", "az:", "abfs", "http:", "https:")):
        raise SourceError(
            f"{url} cannot be read: a URL starts with s3://, gs://, az://, hf:// or https://."
        )
    environment = tuple(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    _requests.check_process()
    with naming_errors(url):
        return _store(url.root, environment, _Options(settings.store_options(str(url))))


def stores_of(urls: Sequence[Url]) -> list[Any]:
    """The same for many URLs, with one look at the environment for each bucket and prefix."""
    options = settings.configured["stores"]
    keys = [(url.root, id((options and settings.store_options(str(url))) or None)) for url in urls]
    stores = {key: store_of(url) for key, url in dict(zip(keys, urls)).items()}
    return [stores[key] for key in keys]


class _Options(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


@functools.lru_cache(maxsize=64)
def _store(root: str, _: object, options: _Options) -> Any:
    stores = require("obstore.store", extra="remote")
    pauses = {"init_backoff": _seconds(0.1), "max_backoff": _seconds(1), "base": 2}
    retry = {"max_retries": _QUICK_RETRIES, "backoff": pauses, "retry_timeout": _seconds(60)}
    given = options | {"retry_config": retry | options.get("retry_config", {})}
    if root.startswith("http"):
        client = {"allow_http": root.startswith("http://")} | given.get("client_options", {})
        return stores.HTTPStore.from_url(root, **given | {"client_options": client})
    # Any client option given here would hide all those of the environment.
    if (provider := credentials.provider_for(root, given)) is not None:
        provider()  # so that a failure is explained here, and not by obstore
        given = provider.options() | given | {"credential_provider": provider}
    with credentials.hidden_from_obstore(root, provider):
        return stores.from_url(root, **given)


def _seconds(count: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=count)


async def retrying(url: Url, attempt: Callable[[], Awaitable[Result]], store: Any = None) -> Result:
    """Waits an outage out. obstore's pauses barely grow, so its own retries end within seconds."""
    start, pause, has_new_keys = time.monotonic(), 0.5, False
    provider = getattr(store, "credential_provider", None)
    provider = provider if isinstance(provider, credentials.Provider) else None
    with naming_errors(url):
        while True:
            try:
                return await attempt()
            except Exception as error:
                if provider is not None and provider.failure is not None:
                    raise provider.failure from None
                text, asked = str(error), min(getattr(error, "pause", 0.0), _LONGEST_ASKED_PAUSE)
                is_passing = _PASSING.search(text) and not _ASKS_FOR_KEYS.search(text)
                if provider is not None and not has_new_keys and _STALE_KEYS.search(text):
                    has_new_keys = True
                    provider.look_again()
                elif (
                    not (is_passing or isinstance(error, PassingError))
                    or time.monotonic() - start >= OUTAGE_SECONDS
                ):
                    raise
                else:
                    _requests.warn_of_outage(url, error)
            await asyncio.sleep(asked + _jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)


def ask(url: Url, attempt: Callable[[Any], Awaitable[Result]]) -> Result:
    """One request, which `attempt` makes of the URL's store."""
    store = store_of(url)
    return run([lambda: retrying(url, lambda: attempt(store), store)])[0]


@contextlib.contextmanager
def naming_errors(url: Url) -> Iterator[None]:
    """obstore's own words are not passed on: they can have signed URLs and the ids of keys."""
    try:
        yield
    except credentials.CredentialsError as error:
        raise SourceError(f"{url} cannot be read, since {error}") from None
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
    if _ASKS_FOR_KEYS.search(text):
        return SourceError(
            f"{url} cannot be read, since no credentials could be had ({answer or 'no answer'} "
            "from the service that gives them). Set keys in the environment, or install boto3 or "
            "google-auth, which find those of the providers' own tools."
        )
    if "empty path segment" in text:
        return SourceError(
            f"{url} cannot be listed, since a key below it has // in it. Write a pattern that does "
            "not reach that folder, or rename the key."
        )
    if re.search(
        "non-partial response|Content-Length Header missing|RangeRequestsNotSupported|Range "
        "request not",
        text,
    ):
        return SourceError(
            f"{url} cannot be read, since its server does not send it by ranges. If it is stored "
            "with Content-Encoding: gzip, remove that from its metadata; or else download it."
        )
    if isinstance(error, FileNotFoundError) or answer.startswith("404"):
        return MissingError(f"{url} is missing ({answer or 404}). Check the URL and the endpoint.")
    if answer.startswith("416"):
        return MissingError(f"{url} is empty, or has changed and is now shorter.")
    if answer.startswith(("401", "403")) or type(error).__name__.startswith(
        ("Permission", "Unauth")
    ):
        return SourceError(
            f"{url} cannot be read: permission is denied ({answer or 403}). Check the credentials "
            "on every host. Without the permission s3:ListBucket, S3 says this of a missing key "
            "too."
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
        self._quiet_until = 0.0

    def warn_of_outage(self, url: Url, error: Exception) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + 60
            text = printable(str(_explained(url, error)))
            logger.warning("%s Trying again, for up to %g s in all.", text, OUTAGE_SECONDS)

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


_jitter = random.SystemRandom()  # a program that seeds `random` must not see us draw from it
_requests = _Requests()
run = _requests.run
