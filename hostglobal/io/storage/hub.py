"""Files on Hugging Face's hub, through `huggingface_hub`, which has the token and the endpoint.

`list_folder` pins a revision to its present commit, and lists the files there. A `HubFile` then
reads ranges of one of them, in the way that `hub_links` describes.
"""

import functools
import re
import urllib.parse
from typing import Any, NamedTuple

from hostglobal.base.errors import SourceError
from hostglobal.io.storage import event_loop, hub_requests
from hostglobal.io.storage.files import Stamp
from hostglobal.io.storage.hub_links import HubReader
from hostglobal.io.storage.remote import NetworkFile
from hostglobal.io.storage.urls import Url

_HUB_PATH = re.compile(
    r"(?:(?P<kind>dataset|model|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)


class HubPath(NamedTuple):
    """A file or a folder of a repository. Its fields, in this order, are a key in the cache."""

    kind: str  # "dataset", "model" or "space"
    repository: str  # OWNER/NAME
    revision: str
    path: str

    @classmethod
    def of(cls, url: Url) -> "HubPath":
        if url.root == "hf://buckets":
            raise SourceError(
                f"{url} is in one of the hub's Storage Buckets, which cannot be read yet: only "
                "its repositories can. Copy the files to a folder with `hf buckets sync`."
            )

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


def list_folder(folder: HubPath, *, deep: bool) -> tuple[str, dict[str, tuple[int, str]]]:
    """The commit that a folder's revision is at now, and each file's size and id, by its path."""
    api = hub_requests.library(folder.url).HfApi()

    def attempt() -> tuple[str, dict[str, tuple[int, str]]]:
        info = api.repo_info(
            repo_id=folder.repository,
            repo_type=folder.kind,
            revision=folder.revision,
            expand=["sha"],
            timeout=hub_requests.TIMEOUT_SECONDS,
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

    job = functools.partial(hub_requests.retrying, folder.url, attempt)
    return event_loop.run([job])[0]


class HubFile(NetworkFile):
    """A file of one commit, which `hub_path` must have as its revision."""

    def __init__(self, hub_path: HubPath, size: int, blob_id: str) -> None:
        self.url = hub_path.url
        super().__init__(Stamp(str(self.url), size, blob_id), is_cached=False)
        self._place = hub_path
        self._blob_id = blob_id

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without its reader, whose signed link is a secret."""
        return HubFile, (self._place, self.size, self._blob_id)

    @functools.cached_property
    def _reader(self) -> HubReader:
        kind, repository, commit, path = self._place
        library = hub_requests.library(self.url)
        address = library.hf_hub_url(repository, path, repo_type=kind, revision=commit)
        return HubReader(self, self.url, address)

    async def get(self, start: int, stop: int) -> bytes:
        return await self._reader.get(start, stop)
