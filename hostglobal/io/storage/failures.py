"""What a failed request means: whether to try it again, and what to tell the user.

`diagnose` turns an exception into a `Failure`, and everything else decides from that one's fields.
obstore's own words are not passed on, since they can have signed URLs and the ids of keys.
"""

import contextlib
import enum
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.credentials import CredentialsError
from hostglobal.io.storage.files import MissingError
from hostglobal.io.storage.urls import Url

Action = Literal["read", "written"]  # as in "the file cannot be ..."

# What obstore says, by what it means.
_STATUS = re.compile(r"status code: (\d{3})")
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
_IS_TRANSIENT = re.compile(
    r"status code: (5\d\d|408|429)|error sending request|response body error"
)
_ASKED_FOR_KEYS = re.compile(
    r"/latest/(api/token|meta-data)|/computeMetadata/|/oauth2/|//sts\.|token request"
)
_KEYS_WERE_REFUSED = re.compile(
    r"ExpiredToken|InvalidToken|status code: 40[13]|The operation lacked"
)
_SENDS_NO_RANGES = re.compile(
    "non-partial response|Content-Length Header missing|RangeRequestsNotSupported|Range request not"
)
_LONGEST_DETAIL = 300  # characters


class TransientError(Exception):
    """Raised by a request that does not go through obstore, for a failure that may pass."""

    def __init__(self, detail: str, retry_after: float = 0.0) -> None:
        super().__init__(detail)
        self.detail = detail
        self.retry_after = retry_after


class Cause(enum.Enum):
    NO_CREDENTIALS = enum.auto()
    DOUBLE_SLASH = enum.auto()
    NO_RANGES = enum.auto()
    MISSING = enum.auto()
    TOO_SHORT = enum.auto()
    DENIED = enum.auto()
    NO_PAYER = enum.auto()
    RATE_LIMIT = enum.auto()
    OTHER = enum.auto()


class Failure(NamedTuple):
    cause: Cause
    detail: str  # what the server answered, such as "503 SlowDown". It is fit to be shown
    is_transient: bool  # so that the same request may work later
    keys_were_refused: bool = False  # so that newer ones may work
    retry_after: float = 0.0  # the seconds that the server asks us to wait


def diagnose(error: Exception) -> Failure:
    """Works out why a request failed.

    obstore's exceptions have no fields, not even for the status, and most are of one type. So this
    function has to read their text. No other does.
    """
    if isinstance(error, TransientError):
        cause = Cause.RATE_LIMIT if error.detail == "429" else Cause.OTHER
        return Failure(cause, error.detail, is_transient=True, retry_after=error.retry_after)

    text = str(error)
    type_name = type(error).__name__
    status_and_code = [_STATUS.search(text), _ERROR_CODE.search(text)]
    detail = " ".join(match[1] for match in status_and_code if match)

    # This comes first, since a 404 from the service that gives keys says nothing of the file.
    if _ASKED_FOR_KEYS.search(text):
        cause = Cause.NO_CREDENTIALS
    elif "empty path segment" in text:
        cause = Cause.DOUBLE_SLASH
    elif _SENDS_NO_RANGES.search(text):
        cause = Cause.NO_RANGES
    elif isinstance(error, FileNotFoundError) or detail.startswith("404"):
        cause = Cause.MISSING
    elif detail.startswith("416"):
        cause = Cause.TOO_SHORT
    elif detail.startswith("429"):
        cause = Cause.RATE_LIMIT
    elif detail.endswith("UserProjectMissing"):
        cause = Cause.NO_PAYER
    elif detail.startswith(("401", "403")) or type_name.startswith(("Permission", "Unauth")):
        cause = Cause.DENIED
    else:
        cause = Cause.OTHER

    if cause is Cause.OTHER and not detail:
        first_line = text.partition("\n")[0]
        without_urls = re.sub(r"\w+://\S+", "its URL", first_line)
        detail = without_urls[:_LONGEST_DETAIL] or type_name

    is_transient = _IS_TRANSIENT.search(text) is not None
    keys_were_refused = _KEYS_WERE_REFUSED.search(text) is not None
    return Failure(cause, detail, is_transient=is_transient, keys_were_refused=keys_were_refused)


def explain(url: Url, failure: Failure, action: Action) -> SourceError:
    """The error that tells a user of a failure, and how to mend it."""
    detail = failure.detail
    match failure.cause:
        case Cause.NO_CREDENTIALS:
            return SourceError(
                f"{url} cannot be {action}, since no credentials could be had "
                f"({detail or 'no answer'} from the service that gives them). Set keys in the "
                "environment, or install boto3 or google-auth, which find those of the providers' "
                "own tools."
            )
        case Cause.DOUBLE_SLASH:
            return SourceError(
                f"{url} cannot be listed, since a key below it has // in it. Write a pattern that "
                "does not reach that folder, or rename the key."
            )
        case Cause.NO_RANGES:
            return SourceError(
                f"{url} cannot be {action}, since its server does not send it by ranges. If it is "
                "stored with Content-Encoding: gzip, remove that from its metadata; or else "
                "download it."
            )
        case Cause.MISSING:
            return MissingError(
                f"{url} is missing ({detail or 404}). Check the URL and the endpoint."
            )
        case Cause.TOO_SHORT:
            return MissingError(f"{url} is empty, or has changed and is now shorter.")
        case Cause.DENIED:
            message = (
                f"{url} cannot be {action}: permission is denied ({detail or 403}). Check the "
                "credentials on every host."
            )
            # S3 words the refusal of a bucket whose requester pays just as any other.
            if url.is_on_s3:
                message += (
                    " Without the permission s3:ListBucket, S3 says this of a missing key too. If "
                    f"the bucket's requester pays, {_how_to_pay(url)}"
                )
            return SourceError(message)
        case Cause.NO_PAYER:
            return SourceError(
                f"{url} cannot be {action}, since its bucket's requester pays. To do so, "
                f"{_how_to_pay(url)}"
            )
        case Cause.RATE_LIMIT:
            return SourceError(
                f"{url} cannot be {action} ({detail}), since its server limits the rate of "
                "requests. Raise the account's limit, or use a folder or another store."
            )
        case Cause.OTHER:
            message = (
                f"{url} cannot be {action} ({detail}). Check that its store is up, and that the "
                "endpoint and region in the environment are right."
            )
            # The answer to a HEAD has no body, and so no code that would say more.
            if url.is_on_gcs and detail == "400":
                message += f" If the bucket's requester pays, {_how_to_pay(url)}"
            return SourceError(message)


def _how_to_pay(url: Url) -> str:
    """Ends a sentence with the options by which a user agrees to pay for a bucket's requests."""
    bucket = str(Url(url.root, "")).rstrip("/")
    options = '{"request_payer": True}'
    if url.is_on_gcs:
        options = '{"client_options": {"default_headers": {"x-goog-user-project": "PROJECT"}}}'
    return f'give hg.configure stores={{"{bucket}": {options}}}.'


@contextlib.contextmanager
def naming_errors(url: Url, action: Action) -> Iterator[None]:
    """Turns whatever goes wrong inside into a `SourceError` that names the URL."""
    try:
        yield
    except CredentialsError as error:
        raise SourceError(f"{url} cannot be {action}, since {error}") from None
    except SourceError:
        raise
    except ImportError as error:
        raise SourceError(f"{url} cannot be {action}: {error}") from None
    except Exception as error:
        raise explain(url, diagnose(error), action) from None
