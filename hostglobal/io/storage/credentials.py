"""Keys for a bucket, from the provider's own library, which finds them as its tools do.

obstore reads keys from the environment, but not `~/.aws`, SSO, or Google's federated credentials.
So where it has been given none, and botocore or google-auth is installed, its client gets a
`Provider` to call. That searches once for the library's *credentials*, an object that can renew
itself, and takes the current *keys* from it at each call.

The libraries renew keys some minutes before they expire, and raise if that fails. A provider then
goes on giving the keys that it has, and leaves it to the store to say when they are too old.
"""

import abc
import datetime
import importlib
import math
import os
import threading
import time
from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.urls import Url

# The library knows when keys really expire. By giving them this short a life, we have obstore ask
# us again and again, which it then does ten times a second at most.
_STATED_LIFETIME = datetime.timedelta(minutes=1)
_SECONDS_BETWEEN_SEARCHES = 1.0
_SECONDS_BETWEEN_RENEWALS = 10.0  # that fail. Every request waits while one is tried
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class CredentialsError(SourceError):
    """No keys could be had. The message never has a library's words, which may quote a secret."""


class Provider(abc.ABC):
    """Gives obstore its keys. obstore calls it from threads of its own."""

    library: str  # the module that finds credentials
    advice: str  # for a user who has none

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._keys: dict[str, Any] = {}  # the last that could be had
        self._searched_at = 0.0
        self._next_renewal_at = 0.0

        # Why keys could not be renewed, the last time that happened, and until when that lasted.
        self._failure: CredentialsError | None = None
        self._failed_until = 0.0

    def __call__(self) -> dict[str, Any]:
        with self._lock:
            if time.monotonic() >= self._next_renewal_at:
                self._renew()
            expiry = datetime.datetime.now(datetime.UTC) + _STATED_LIFETIME
            return self._keys | {"expires_at": expiry}

    def _renew(self) -> None:
        """Takes the library's current keys. A failure is raised only if there never were any."""
        try:
            self._keys = self._keys_of(self._current_credentials())
        except Exception as error:
            self._credentials = None
            self._failure = CredentialsError(
                f"{self.library} gets no credentials ({type(error).__name__}). {self.advice}"
            )
            if not self._keys:
                raise self._failure from None
            self._failed_until = math.inf
            self._next_renewal_at = time.monotonic() + _SECONDS_BETWEEN_RENEWALS
        else:
            self._failed_until = min(self._failed_until, time.monotonic())

    def failure_since(self, moment: float) -> CredentialsError | None:
        """Why keys could not be renewed, if that was so at any time since `moment`."""
        return self._failure if self._failed_until >= moment else None

    def _current_credentials(self) -> Any:
        credentials = self._credentials
        if credentials is None:
            self._searched_at = time.monotonic()
            credentials = self._search()
            self._credentials = credentials
        return credentials

    def check(self) -> None:
        """Raises now if no keys can be had, so that the failure is explained by us."""
        self()

    def search_again(self) -> None:
        """Forgets credentials that were refused. Another program may have replaced their file."""
        # Many requests are refused at once, and one search serves them all.
        if time.monotonic() - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            self._credentials = None
            self._next_renewal_at = 0.0

    def options(self) -> dict[str, Any]:
        """Options for obstore from the library's own configuration."""
        return {}

    @abc.abstractmethod
    def _search(self) -> Any:
        """Finds the library's credentials, or raises."""

    @abc.abstractmethod
    def _keys_of(self, credentials: Any) -> dict[str, Any]:
        """The keys, by obstore's names for them. They are renewed if they are about to expire."""


class _Aws(Provider):
    library = "botocore"
    advice = (
        "Check that `aws sts get-caller-identity` works on every host. For a public bucket, give "
        'hg.configure stores={"s3://BUCKET": {"skip_signature": True}}.'
    )

    def _new_session(self) -> Any:
        return importlib.import_module("botocore.session").Session()

    def _search(self) -> Any:
        credentials = self._new_session().get_credentials()
        if credentials is None:
            raise importlib.import_module("botocore.exceptions").NoCredentialsError()
        return credentials

    def _keys_of(self, credentials: Any) -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
        }

    def options(self) -> dict[str, Any]:
        """The profile's region and endpoint, unless the environment gives them."""
        profile = self._new_session().get_scoped_config()
        has_region = "AWS_REGION" in os.environ or "AWS_DEFAULT_REGION" in os.environ
        has_endpoint = any(name.startswith("AWS_ENDPOINT") for name in os.environ)

        options = {}
        if "region" in profile and not has_region:
            options["region"] = profile["region"]
        if "endpoint_url" in profile and not has_endpoint:
            options["endpoint"] = profile["endpoint_url"]
        return options


class _Google(Provider):
    library = "google.auth"
    advice = (
        "Check that `gcloud auth application-default print-access-token` works on every host, or "
        "set GOOGLE_APPLICATION_CREDENTIALS."
    )

    def _search(self) -> Any:
        # Given scopes, `default` would also ask Google which project they belong to.
        credentials, _project = importlib.import_module("google.auth").default()
        scoping = importlib.import_module("google.auth.credentials")
        return scoping.with_scopes_if_required(credentials, _GOOGLE_SCOPES)

    def _keys_of(self, credentials: Any) -> dict[str, Any]:
        if not credentials.valid:
            transport = importlib.import_module("google.auth.transport.requests")
            credentials.refresh(transport.Request())
        return {"token": credentials.token}


def provider_for(bucket: Url) -> Provider | None:
    """A provider for a bucket, or None if its cloud's library is not installed or not known."""
    provider: Provider
    if bucket.is_on_s3:
        provider = _Aws()
    elif bucket.is_on_gcs:
        provider = _Google()
    else:
        return None

    try:
        importlib.import_module(provider.library)
    except ImportError:
        return None
    return provider


def provider_of(client: object) -> Provider | None:
    """The provider that one of obstore's clients calls, if it is one of ours."""
    provider = getattr(client, "credential_provider", None)
    return provider if isinstance(provider, Provider) else None
