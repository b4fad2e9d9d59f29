"""Keys for a bucket, from the provider's own library, which finds them as its tools do.

obstore reads keys from the environment, but not `~/.aws`, SSO, or Google's federated credentials.
"""

import contextlib
import datetime
import importlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from hostglobal.base.errors import SourceError

_ASKED_AGAIN_WITHIN = datetime.timedelta(minutes=1)  # obstore then asks ten times a second at most
_LOOKS_APART = 1.0  # seconds
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GIVES_KEYS = ("credential_provider", "skip_signature", "access_key", "service_account", "bearer")
_READ_BY_GOOGLE_AUTH = ("SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS")


class CredentialsError(SourceError):
    """Its message never has a library's own words, which may quote a secret."""


class Provider:
    """obstore calls it for keys, from its own threads."""

    library: str
    advice: str

    def __init__(self) -> None:
        self._lock, self._found_at = threading.Lock(), 0.0
        self._found: Any = None
        self.failure: CredentialsError | None = None  # of the latest call

    def __call__(self) -> dict[str, Any]:
        with self._lock:
            try:
                if self._found is None:
                    self._found, self._found_at = self._find(), time.monotonic()
                keys, self.failure = self._keys(self._found), None
            except Exception as error:
                self._found, reason = None, type(error).__name__
                self.failure = CredentialsError(
                    f"{self.library} gets no credentials ({reason}). {self.advice}"
                )
                raise self.failure from None
        return keys | {"expires_at": datetime.datetime.now(datetime.UTC) + _ASKED_AGAIN_WITHIN}

    def look_again(self) -> None:
        """For keys that were refused. Another program may have replaced them in their file."""
        if time.monotonic() - self._found_at > _LOOKS_APART:
            self._found = None

    def options(self) -> dict[str, Any]:
        return {}

    def _find(self) -> Any:
        raise NotImplementedError

    def _keys(self, found: Any) -> dict[str, Any]:
        """It renews them if they are about to expire."""
        raise NotImplementedError


class _Aws(Provider):
    library = "botocore"
    advice = (
        "Check that `aws sts get-caller-identity` works on every host. For a public bucket, give "
        'hg.configure stores={"s3://BUCKET": {"skip_signature": True}}.'
    )

    def _session(self) -> Any:
        return importlib.import_module("botocore.session").Session()

    def _find(self) -> Any:
        if (found := self._session().get_credentials()) is None:
            raise importlib.import_module("botocore.exceptions").NoCredentialsError()
        return found

    def _keys(self, found: Any) -> dict[str, Any]:
        return dict(
            zip(("access_key_id", "secret_access_key", "token"), found.get_frozen_credentials())
        )

    def options(self) -> dict[str, Any]:
        """What the profile says, unless the environment does."""
        profile, found = self._session().get_scoped_config(), {}
        if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & os.environ.keys():
            found["region"] = profile["region"]
        if "endpoint_url" in profile and not any(x.startswith("AWS_ENDPOINT") for x in os.environ):
            found["endpoint"] = profile["endpoint_url"]
        return found


class _Google(Provider):
    library = "google.auth"
    advice = (
        "Check that `gcloud auth application-default print-access-token` works on every host, or "
        "set GOOGLE_APPLICATION_CREDENTIALS."
    )

    def _find(self) -> Any:
        # Given scopes, `default` would also ask Google which project they belong to.
        found = importlib.import_module("google.auth").default()[0]
        return importlib.import_module("google.auth.credentials").with_scopes_if_required(
            found, _SCOPES
        )

    def _keys(self, found: Any) -> dict[str, Any]:
        if not found.valid:
            found.refresh(importlib.import_module("google.auth.transport.requests").Request())
        return {"token": found.token}


def provider_for(root: str, options: Mapping[str, Any]) -> Provider | None:
    """None if keys are given to obstore itself, or if the provider's library is not installed."""
    kind = _Aws if root.startswith("s3") else _Google if root.startswith("gs") else None
    own = [x for x in os.environ if x.startswith("AWS_" if kind is _Aws else "GOOGLE_")]
    names = " ".join([*options, *options.get("config", ()), *own]).lower()
    if kind is None or any(word in names for word in _GIVES_KEYS):
        return None
    if kind is _Google and os.path.isfile(os.environ.get("SERVICE_ACCOUNT", "")):
        return None
    try:
        importlib.import_module(kind.library)
    except ImportError:
        return None
    return kind()


@contextlib.contextmanager
def hidden_from_obstore(root: str, provider: Provider | None) -> Iterator[None]:
    """It takes both for the path of a key, though the first is often an account's address."""
    names = _READ_BY_GOOGLE_AUTH[: 2 if provider else 1] if root.startswith("gs") else ()
    names = names if provider or not os.path.isfile(os.environ.get("SERVICE_ACCOUNT", "")) else ()
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
