"""Makes a request, and tries it again for as long as an outage may last.

A store that is down for a minute should not end a run of days. obstore's own pauses barely grow, so
its retries end within seconds, and the long wait is ours. A server that limits our rate, or asks
for a pause, is not down. That time is counted apart, and may be much longer.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from hostglobal.base.errors import SourceError, printable
from hostglobal.io.storage import credentials, event_loop
from hostglobal.io.storage.clients import Client, client_for
from hostglobal.io.storage.failures import Action, Cause, Failure, diagnose, explain, naming_errors
from hostglobal.io.storage.urls import Url as Url

logger = logging.getLogger("hostglobal")

# All of these are in seconds.
OUTAGE_SECONDS = 180.0  # how long a request is tried again for, from its first failure
_MOST_ASKED_WAIT = 3600.0  # for one request, beside that
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 10.0
_LONGEST_RETRY_AFTER = 600.0
_BETWEEN_WARNINGS = 60.0

Result = TypeVar("Result")

_jitter = random.SystemRandom()  # a program that seeds `random` must not see us draw from it

# Only the event loop's thread uses these.
_quiet_until = 0.0
_roots_reached: set[str] = set()  # the buckets that have answered a request


def ask(
    url: Url, request: Callable[[Client], Awaitable[Result]], action: Action = "read"
) -> Result:
    """Makes one request of the URL's client, and waits for its result."""
    client = client_for(url, action)

    def job() -> Awaitable[Result]:
        return retrying(url, lambda: request(client), client, action)

    return event_loop.run([job])[0]


async def retrying(
    url: Url,
    attempt: Callable[[], Awaitable[Result]],
    client: Client = None,
    action: Action = "read",
) -> Result:
    """Awaits `attempt` until it works. Raises a `SourceError` once waiting cannot help.

    Args:
      url: What errors name.
      attempt: Makes the request, anew at each call.
      client: The one that `attempt` uses, if any, so that its keys can be renewed.
      action: What errors say could not be done.
    """
    provider = credentials.provider_of(client)
    patience = _Patience()
    has_renewed_keys = False

    with naming_errors(url, action):
        while True:
            started_at = time.monotonic()
            try:
                result = await attempt()
            except SourceError:
                raise
            except Exception as error:
                failure = diagnose(error)
            else:
                _roots_reached.add(url.root)
                return result

            problem = explain(url, failure, action)
            may_pass = failure.is_transient
            if failure.cause is Cause.NO_CREDENTIALS and url.root not in _roots_reached:
                may_pass = False  # outside a cloud, the service that gives keys never answers

            if failure.keys_were_refused and provider is not None:
                # Keys that could not be renewed are an outage of the service that renews them.
                renewal_failure = provider.failure_since(started_at)
                if renewal_failure is not None:
                    problem = SourceError(f"{url} cannot be {action}, since {renewal_failure}")
                    may_pass = True
                    provider.search_again()
                elif not has_renewed_keys:
                    has_renewed_keys = True
                    provider.search_again()
                    await asyncio.sleep(_FIRST_PAUSE)
                    continue

            pause = patience.pause_after(failure) if may_pass else None
            if pause is None:
                raise problem
            _warn_of_wait(problem, failure)
            await asyncio.sleep(pause)


class _Patience:
    """How long one request is to pause after each failure, and when it is to give up."""

    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE
        self._outage_seconds = 0.0
        self._asked_seconds = 0.0
        self._failed_at: float | None = None
        self._pause_was_asked = False

    def pause_after(self, failure: Failure) -> float | None:
        """The seconds to wait before the next try, or None if there should be none."""
        # The time since the previous failure goes to the account of that one.
        now = time.monotonic()
        elapsed = 0.0 if self._failed_at is None else now - self._failed_at
        if self._pause_was_asked:
            self._asked_seconds += elapsed
        else:
            self._outage_seconds += elapsed
        self._failed_at = now
        self._pause_was_asked = _asks_for_pause(failure)

        if self._pause_was_asked:
            is_spent = self._asked_seconds >= _MOST_ASKED_WAIT
        else:
            is_spent = self._outage_seconds >= OUTAGE_SECONDS
        if is_spent:
            return None

        # The pause is random, so that hosts do not all come back at the same moment.
        own_pause = _jitter.uniform(self._pause / 2, self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return min(failure.retry_after, _LONGEST_RETRY_AFTER) + own_pause


def _asks_for_pause(failure: Failure) -> bool:
    # obstore shows no headers, so through it a 429 is all that we learn.
    return failure.cause is Cause.RATE_LIMIT or failure.retry_after > 0


def _warn_of_wait(problem: SourceError, failure: Failure) -> None:
    """Logs a warning, but seldom, since a hundred requests may be failing at once."""
    global _quiet_until
    now = time.monotonic()
    if now < _quiet_until:
        return
    _quiet_until = now + _BETWEEN_WARNINGS

    text = printable(str(problem))
    if failure.retry_after:
        text += f" It asks for a pause of {failure.retry_after:g} s."
    most_seconds = _MOST_ASKED_WAIT if _asks_for_pause(failure) else OUTAGE_SECONDS
    logger.warning("%s Trying again, for up to %g s in all.", text, most_seconds)
