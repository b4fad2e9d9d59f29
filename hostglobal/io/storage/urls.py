"""A URL, split as obstore needs it, and shown without its secrets."""

import re
import urllib.parse
from typing import NamedTuple

from hostglobal.base.digest import digest_of

# Parameters that sign a URL and change each time that it is signed: S3's, Google's, CloudFront's,
# and those of Azure's shared access signatures.
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|s(v|e|t|p|r|ig|pr|i|ip|s|rt|k(oid|tid|t|e|s|v))",
    re.IGNORECASE,
)
_UNESCAPED_BY_OBSTORE = "/!$&'()*+,:;=@[]^|"


class Url(NamedTuple):
    """A file or a folder. Its `root` may hold secrets, but its `str` and `repr` never do."""

    root: str  # the scheme and the bucket; for HTTP, with any credentials and signed query
    key: str  # the path from the root on, not escaped

    @classmethod
    def parse(cls, url: str) -> "Url":
        scheme, _, address = url.partition("://")
        scheme = scheme.lower()
        if scheme not in ("http", "https"):
            bucket, _, key = address.partition("/")
            return cls(f"{scheme}://{bucket}", key)

        parts = urllib.parse.urlsplit(url)._replace(fragment="")
        path = urllib.parse.unquote(parts.path)

        # obstore escapes a key in its own way, but sends a root as it is written. So a path that
        # it would change, such as one with `%2F`, goes into the root.
        if "%" in parts.path and urllib.parse.quote(path, _UNESCAPED_BY_OBSTORE) != parts.path:
            return cls(parts.geturl(), "")
        return cls(parts._replace(path="/").geturl(), path.removeprefix("/"))

    @property
    def is_http(self) -> bool:
        return self.root.startswith("http")

    @property
    def is_on_s3(self) -> bool:
        return self.root.startswith(("s3:", "s3a:"))

    @property
    def is_on_gcs(self) -> bool:
        return self.root.startswith("gs:")

    @property
    def is_on_hub(self) -> bool:
        return self.root.startswith("hf:")

    def __str__(self) -> str:
        """The URL without its credentials or its query."""
        parts = urllib.parse.urlsplit(self.root)

        # In `abfs://container@account`, what stands before the @ is a name and no secret.
        user, _, host = parts.netloc.rpartition("@")
        has_secret = self.is_http or ":" in user
        shown_host = host if has_secret else parts.netloc

        path = self.key or urllib.parse.unquote(parts.path[1:])
        return f"{parts.scheme}://{shown_host}/{path}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> "Url":
        return Url(self.root, f"{self.key.rstrip('/')}/{name}".lstrip("/"))

    def query_digest(self) -> str:
        """Tells `get?file=a` from `get?file=b`. It is empty for a query that only signs the URL."""
        if "?" not in self.root:
            return ""
        parameters = urllib.parse.urlsplit(self.root).query.split("&")
        names = [parameter.partition("=")[0].lower() for parameter in parameters]

        # Names as short as Azure's `sp` and `se` may mean anything where there is no signature.
        is_signed = any(name == "sig" or name.endswith("signature") for name in names)
        if is_signed:
            parameters = [
                parameter
                for parameter, name in zip(parameters, names)
                if not _SIGNING_PARAMETER.fullmatch(name)
            ]
        return f"?{digest_of(parameters)}" if parameters else ""
