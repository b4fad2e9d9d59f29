"""Files on Hugging Face's hub, through `huggingface_hub`, which has the token and the endpoint."""

import asyncio
import re
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require_for
from hostglobal.io.storage import requests
from hostglobal.io.storage.files import MissingError, Stamp
from hostglobal.io.storage.remote import RemoteFile
from hostglobal.io.storage.requests import PassingError, Url

_PATH = re.compile(
    r"(?:(?P<kind>dataset|model|space)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_MOST_REDIRECTS, _TIMEOUT = 8, 60.0
_SENT_WHOLE = 1 << 24  # the most bytes of a file that a server may send in place of a range
Result = TypeVar("Result")


class Place(NamedTuple):
    """A file or a folder of a repository."""

    kind: str
    name: str
    revision: str
    path: str

    @classmethod
    def of(cls, url: Url) -> "Place":
        if (found := _PATH.fullmatch(str(url).removeprefix("hf://"))) is None or found[
            "name"
        ].startswith("datasets/"):
            raise SourceError(f"{url} is not like hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        revision = urllib.parse.unquote(found["revision"] or "main")
        return cls(
            found["kind"] or "model", found["name"], revision, (found["path"] or "").strip("/")
        )

    @property
    def url(self) -> Url:
        """Without the revision, so that a file's name is the same in each that has it."""
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        return Url.parse(f"hf://{kind}{self.name}/{self.path}")


def _library(url: Url) -> Any:
    return require_for(str(url), "huggingface_hub", extra="hub")


def list_folder(folder: Place, *, deep: bool) -> tuple[str, dict[str, tuple[int, str]]]:
    """The commit that its revision is at now, and each file's size and id, by its path."""
    api, repository = (
        _library(folder.url).HfApi(),
        {"repo_id": folder.name, "repo_type": folder.kind},
    )

    def listed() -> tuple[str, dict[str, tuple[int, str]]]:
        commit = api.repo_info(
            **repository, revision=folder.revision, expand=["sha"], timeout=_TIMEOUT
        ).sha
        found = api.list_repo_tree(
            **repository, path_in_repo=folder.path or None, recursive=deep, revision=commit
        )
        return commit, {x.path: (x.size, x.blob_id) for x in found if hasattr(x, "blob_id")}

    return requests.run([lambda: _patiently(folder.url, listed)])[0]


class HubFile(RemoteFile):
    """`place` has a commit as its revision."""

    def __init__(self, place: Place, size: int, blob: str) -> None:
        self._place, self._blob = place, blob
        super().__init__(place.url, Stamp(str(place.url), size, blob), store=self)
        self._signed: str | None = None  # where the hub last sent us. It expires

    def __reduce__(self) -> tuple[Any, ...]:
        return HubFile, (self._place, self.size, self._blob)

    async def get(self, start: int, stop: int) -> bytes:
        return await _patiently(self.url, lambda: self._get(start, stop))

    def _get(self, start: int, stop: int) -> bytes:
        hub, (kind, name, commit, path) = _library(self.url), self._place
        home = hub.hf_hub_url(name, path, repo_type=kind, revision=commit)
        address, is_reused = self._signed or home, self._signed is not None
        for _ in range(_MOST_REDIRECTS):
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            if urllib.parse.urlsplit(address)[:2] == urllib.parse.urlsplit(home)[:2]:
                headers |= hub.utils.build_hf_headers()  # the token goes to no other server
            options = {"headers": headers, "follow_redirects": False, "timeout": _TIMEOUT}
            with hub.get_session().stream("GET", address, **options) as answer:
                if answer.has_redirect_location:
                    address = urllib.parse.urljoin(address, answer.headers["Location"])
                elif is_reused and answer.status_code in (400, 401, 403, 404, 410):
                    address, is_reused = home, False
                else:
                    data = self._range_in(answer.raise_for_status(), start, stop)
                    self._signed = None if address == home else address
                    return data
        raise SourceError(
            f"{self.name} cannot be read: the hub redirects without end. Check HF_ENDPOINT."
        )

    def _range_in(self, answer: Any, start: int, stop: int) -> bytes:
        is_whole = answer.status_code != 206
        if is_whole and self.size > max(_SENT_WHOLE, stop - start):
            raise SourceError(
                f"{self.name} cannot be read: its server sends no ranges. Download it."
            )
        data = answer.read()
        size = len(data) if is_whole else answer.headers.get("Content-Range", "").rpartition("/")[2]
        if str(size) != str(self.size):
            raise self.changed(f"the hub listed {self.size} bytes, and sends {size}")
        return bytes(data[start:stop] if is_whole else data)


async def _patiently(url: Url, attempt: Callable[[], Result]) -> Result:
    def explained() -> Result:
        try:
            return attempt()
        except SourceError:
            raise
        except Exception as error:
            raise _explained(url, error) from None

    return await requests.retrying(url, lambda: asyncio.to_thread(explained))


def _explained(url: Url, error: Exception) -> Exception:
    """The library's own words are not passed on, since they can have signed URLs."""
    kinds = [each.__name__ for each in type(error).__mro__]
    if (answer := getattr(error, "response", None)) is None:
        if "TransportError" in kinds:
            return PassingError(kinds[0])
        return SourceError(
            f"{url} cannot be read ({kinds[0]}). Check HF_ENDPOINT and HF_HUB_OFFLINE."
        )
    if (status := answer.status_code) in (408, 429) or status >= 500:
        said = f"{answer.headers.get('Retry-After', '')} {answer.headers.get('RateLimit', '')}"
        pause = re.search(r"^(\d+) |\bt=(\d+)", said) if status == 429 else None
        return PassingError(f"status code: {status}", float(pause[1] or pause[2]) if pause else 0)
    code = answer.headers.get("X-Error-Code")
    if code == "RevisionNotFound":
        return SourceError(f"{url} has no such revision. Check what follows the @.")
    if status == 404 and code != "RepoNotFound":
        return MissingError(f"{url} is missing. Check the path on the hub.")
    problem = (
        "it is gated" if code == "GatedRepo" else "there is no such repository, or it is private"
    )
    return SourceError(
        f"{url} cannot be read ({status}): {problem}. Check its name, accept any terms on its "
        "page, and set HF_TOKEN on every host."
    )
