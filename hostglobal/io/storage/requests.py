"""Makes a request, and tries it again for as long as an outage may last.

A store that is down for a minute should not end a run of days. obstore's own pauses barely grow, so
its retries end within seconds, and the long wait is ours.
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
from hostglobal.io.storage.failures import Action, diagnose, explain, naming_errors
from hostglobal.io.storage.urls import Url as Url

logger = logging.getLogger("hostglobal")

# All of these are in seconds.
OUTAGE_SECONDS = 180.0  # how long a request is tried again for
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 10.0
_LONGEST_RETRY_AFTER = 600.0
_BETWEEN_WARNINGS = 60.0

Result = TypeVar("Result")

_jitter = random.SystemRandom()  # a program that seeds `random` must not see us draw from it
_quiet_until = 0.0  # only the event loop's thread uses it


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
    deadline = time.monotonic() + OUTAGE_SECONDS
    pause = _FIRST_PAUSE
    has_renewed_keys = False

    with naming_errors(url, action):
        while True:
            try:
                return await attempt()
            except Exception as error:
                # obstore hides an error of our provider inside one of its own.
                if provider is not None and provider.failure is not None:
                    raise provider.failure from None
                if isinstance(error, SourceError):
                    raise

                failure = diagnose(error)
                if failure.keys_were_refused and provider is not None and not has_renewed_keys:
                    provider.search_again()
                    has_renewed_keys = True
                elif failure.is_transient and time.monotonic() < deadline:
                    _warn_of_outage(explain(url, failure, action))
                else:
                    raise

            # The pause is random, so that hosts do not all come back at the same moment.
            retry_after = min(failure.retry_after, _LONGEST_RETRY_AFTER)
            await asyncio.sleep(retry_after + _jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)


def _warn_of_outage(error: SourceError) -> None:
    """Logs a warning, but seldom, since a hundred requests may be failing at once."""
    global _quiet_until
    now = time.monotonic()
    if now < _quiet_until:
        return
    _quiet_until = now + _BETWEEN_WARNINGS
    logger.warning("%s Trying again, for up to %g s in all.", printable(str(error)), OUTAGE_SECONDS)
