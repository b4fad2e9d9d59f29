"""Makes a request through `huggingface_hub`, and turns that library's errors into ours."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.io.storage import requests
from hostglobal.io.storage.failures import TransientError
from hostglobal.io.storage.files import MissingError
from hostglobal.io.storage.urls import Url

TIMEOUT_SECONDS = 60.0  # without a byte from the server

Result = TypeVar("Result")


def library(url: Url) -> Any:
    return require_for(str(url), "huggingface_hub", extra="hub")


async def retrying(url: Url, attempt: Callable[[], Result]) -> Result:
    """Calls `attempt` until it works. The library blocks, so each call gets a thread."""

    def attempt_with_our_errors() -> Result:
        try:
            return attempt()
        except SourceError:
            raise
        except Exception as error:
            raise _translate(url, error) from None

    return await requests.retrying(url, lambda: asyncio.to_thread(attempt_with_our_errors))


def _translate(url: Url, error: Exception) -> SourceError | TransientError:
    """Our error for one of the library's, without its words, which can have signed URLs."""
    response = getattr(error, "response", None)
    if response is None:
        type_name = type(error).__name__
        # The class belongs to whichever HTTP package the library uses, so we know only its name.
        if any(base.__name__ == "TransportError" for base in type(error).__mro__):
            return TransientError(type_name)
        return SourceError(
            f"{url} cannot be read ({type_name}). Check HF_ENDPOINT and HF_HUB_OFFLINE."
        )

    status = response.status_code
    if status in (408, 429) or status >= 500:
        return TransientError(str(status), retry_after=_retry_after(response))

    code = response.headers.get("X-Error-Code")
    if code == "RevisionNotFound":
        return SourceError(f"{url} has no such revision. Check what follows the @.")
    if status == 404 and code != "RepoNotFound":
        return MissingError(f"{url} is missing. Check the path on the hub.")
    if code == "GatedRepo":
        problem = "it is gated"
    else:
        problem = "there is no such repository, or it is private"
    return SourceError(
        f"{url} cannot be read ({status}): {problem}. Check its name, accept any terms on its "
        "page, and set HF_TOKEN on every host."
    )


def _retry_after(response: Any) -> float:
    """The seconds that a server asks us to wait, by the usual header or the hub's own; or 0."""
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    # The hub's header is in its other answers too, where it only says when the window ends.
    if response.status_code != 429:
        return 0.0
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0.0
