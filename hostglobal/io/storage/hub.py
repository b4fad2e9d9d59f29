"""Files on Hugging Face's hub, through `huggingface_hub`, which has the token and the endpoint.

`list_folder` pins a revision to its present commit, and lists the files there. A `HubFile` then
reads ranges of one of them. For a large file the hub redirects to a signed URL on another server,
which is used again until it expires, since the hub limits how often it may be asked.
"""

import asyncio
import functools
import re
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.io.storage import event_loop, requests
from hostglobal.io.storage.failures import TransientError
from hostglobal.io.storage.files import MissingError, Stamp
from hostglobal.io.storage.remote import NetworkFile
from hostglobal.io.storage.urls import Url

_HUB_PATH = re.compile(
    r"(?:(?P<kind>dataset|model|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_MOST_REDIRECTS = 8
_TIMEOUT_SECONDS = 60.0
_MOST_SENT_WHOLE = 1 << 24  # bytes of a file that a server may send in place of a range
_STATUSES_OF_EXPIRY = (400, 401, 403, 404, 410)  # servers differ in how they refuse an old URL

Result = TypeVar("Result")


class HubPath(NamedTuple):
    """A file or a folder of a repository. Its fields, in this order, are a key in the cache."""

    kind: str  # "dataset", "model" or "space"
    repository: str  # OWNER/NAME
    revision: str
    path: str

    @classmethod
    def of(cls, url: Url) -> "HubPath":
        parts = _HUB_PATH.fullmatch(str(url).removeprefix("hf://"))
        # `hf://datasets/NAME` lacks its owner, and is no model of an owner called "datasets".
        if parts is None or parts["repository"].startswith("datasets/"):
            raise SourceError(f"{url} is not like hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        return cls(
            kind=parts["kind"] or "model",
            repository=parts["repository"],
            revision=urllib.parse.unquote(parts["revision"] or "main"),
            path=(parts["path"] or "").strip("/"),
        )

    @property
    def url(self) -> Url:
        """Its URL without the revision, so that a file's name is the same in each that has it."""
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return Url.parse(f"hf://{prefix}{self.repository}/{self.path}")


def _library(url: Url) -> Any:
    return require_for(str(url), "huggingface_hub", extra="hub")


def list_folder(folder: HubPath, *, deep: bool) -> tuple[str, dict[str, tuple[int, str]]]:
    """The commit that a folder's revision is at now, and each file's size and id, by its path."""
    api = _library(folder.url).HfApi()

    def attempt() -> tuple[str, dict[str, tuple[int, str]]]:
        info = api.repo_info(
            repo_id=folder.repository,
            repo_type=folder.kind,
            revision=folder.revision,
            expand=["sha"],
            timeout=_TIMEOUT_SECONDS,
        )
        entries = api.list_repo_tree(
            repo_id=folder.repository,
            repo_type=folder.kind,
            revision=info.sha,
            path_in_repo=folder.path or None,
            recursive=deep,
        )
        files = [entry for entry in entries if hasattr(entry, "blob_id")]  # a folder has none
        return info.sha, {file.path: (file.size, file.blob_id) for file in files}

    job = functools.partial(_retrying, folder.url, attempt)
    return event_loop.run([job])[0]


class HubFile(NetworkFile):
    """A file of one commit, which `hub_path` must have as its revision."""

    def __init__(self, hub_path: HubPath, size: int, blob_id: str) -> None:
        self.url = hub_path.url
        super().__init__(Stamp(str(self.url), size, blob_id), is_cached=False)
        self._place = hub_path
        self._blob_id = blob_id
        self._signed_address: str | None = None  # where the hub last sent us

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without its signed address, which is a secret."""
        return HubFile, (self._place, self.size, self._blob_id)

    async def get(self, start: int, stop: int) -> bytes:
        return await _retrying(self.url, lambda: self._fetch(start, stop))

    def _fetch(self, start: int, stop: int) -> bytes:
        """Fetches a range. We follow redirects ourselves, to learn the signed address."""
        library = _library(self.url)
        kind, repository, commit, path = self._place
        hub_address = library.hf_hub_url(repository, path, repo_type=kind, revision=commit)
        may_have_expired = self._signed_address is not None
        address = self._signed_address or hub_address

        for _ in range(_MOST_REDIRECTS):
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            if _server_of(address) == _server_of(hub_address):  # the token goes to no other
                headers |= library.utils.build_hf_headers()

            with library.get_session().stream(
                "GET", address, headers=headers, follow_redirects=False, timeout=_TIMEOUT_SECONDS
            ) as response:
                if response.has_redirect_location:
                    address = urllib.parse.urljoin(address, response.headers["Location"])
                elif may_have_expired and response.status_code in _STATUSES_OF_EXPIRY:
                    address = hub_address
                    may_have_expired = False
                else:
                    response.raise_for_status()
                    data = self._range_in(response, start, stop)
                    self._signed_address = None if address == hub_address else address
                    return data

        raise SourceError(
            f"{self.name} cannot be read: the hub redirects without end. Check HF_ENDPOINT."
        )

    def _range_in(self, response: Any, start: int, stop: int) -> bytes:
        """The wanted bytes of a response, which may have the whole file in place of the range."""
        if response.status_code == 206:
            data = response.read()
            self._check_size(response.headers.get("Content-Range", "").rpartition("/")[2])
            return bytes(data)

        if self.size > max(_MOST_SENT_WHOLE, stop - start):
            raise SourceError(
                f"{self.name} cannot be read: its server sends no ranges. Download it."
            )
        whole = response.read()
        self._check_size(str(len(whole)))
        return bytes(whole[start:stop])

    def _check_size(self, sent_size: str) -> None:
        if sent_size != str(self.size):
            raise self.changed(f"the hub listed {self.size} bytes, and sends {sent_size}")


def _server_of(address: str) -> tuple[str, str]:
    parts = urllib.parse.urlsplit(address)
    return parts.scheme, parts.netloc


async def _retrying(url: Url, attempt: Callable[[], Result]) -> Result:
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
    if status == 429:
        return TransientError(str(status), retry_after=_retry_after(response))
    if status == 408 or status >= 500:
        return TransientError(str(status))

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
    """The seconds until a rate limit ends, from the usual header or the hub's own; or else 0."""
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0.0
