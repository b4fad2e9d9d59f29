"""Keys for a bucket, from the provider's own library, which finds them as its tools do.

obstore reads keys from the environment, but not `~/.aws`, SSO, or Google's federated credentials.
So where it has been given none, and botocore or google-auth is installed, its client gets a
`Provider` to call. That searches once for the library's *credentials*, an object that can renew
itself, and takes the current *keys* from it at each call.
"""

import abc
import contextlib
import datetime
import importlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from hostglobal.base.errors import SourceError

# The library knows when keys really expire. By giving them this short a life, we have obstore ask
# us again and again, which it then does ten times a second at most.
_STATED_LIFETIME = datetime.timedelta(minutes=1)
_SECONDS_BETWEEN_SEARCHES = 1.0
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# An option or a variable with one of these in its name settles how obstore signs requests.
_WORDS_FOR_KEYS = (
    "credential_provider",
    "skip_signature",
    "access_key",
    "service_account",
    "bearer",
)


class CredentialsError(SourceError):
    """No keys could be had. The message never has a library's words, which may quote a secret."""


class Provider(abc.ABC):
    """Gives obstore its keys. obstore calls it from threads of its own."""

    library: str  # the module that finds credentials
    advice: str  # for a user who has none

    def __init__(self) -> None:
        self.failure: CredentialsError | None = None  # of the latest call
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._searched_at = 0.0

    def __call__(self) -> dict[str, Any]:
        with self._lock:
            try:
                keys = self._keys_of(self._current_credentials())
            except Exception as error:
                self._credentials = None
                self.failure = CredentialsError(
                    f"{self.library} gets no credentials ({type(error).__name__}). {self.advice}"
                )
                raise self.failure from None
            self.failure = None
        return keys | {"expires_at": datetime.datetime.now(datetime.UTC) + _STATED_LIFETIME}

    def _current_credentials(self) -> Any:
        credentials = self._credentials
        if credentials is None:
            credentials = self._search()
            self._credentials = credentials
            self._searched_at = time.monotonic()
        return credentials

    def check(self) -> None:
        """Raises now if no keys can be had, so that the failure is explained by us."""
        self()

    def search_again(self) -> None:
        """Forgets credentials that were refused. Another program may have replaced their file."""
        # Many requests are refused at once, and one search serves them all.
        if time.monotonic() - self._searched_at > _SECONDS_BETWEEN_SEARCHES:
            self._credentials = None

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


def provider_for(root: str, options: Mapping[str, Any]) -> Provider | None:
    """A provider for the bucket at `root`.

    It is None if keys are given to obstore itself, or if the provider's library is not installed.
    """
    provider: Provider
    if root.startswith("s3") and not _gives_keys(options, "AWS_"):
        provider = _Aws()
    elif root.startswith("gs") and not _gives_keys(options, "GOOGLE_") and not _has_key_file():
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


def _gives_keys(options: Mapping[str, Any], variable_prefix: str) -> bool:
    """Whether the options, or the variables with this prefix, tell obstore how to sign."""
    variables = [name for name in os.environ if name.startswith(variable_prefix)]
    names = " ".join([*options, *options.get("config", ()), *variables]).lower()
    return any(word in names for word in _WORDS_FOR_KEYS)


def _has_key_file() -> bool:
    return os.path.isfile(os.environ.get("SERVICE_ACCOUNT", ""))


@contextlib.contextmanager
def hidden_from_obstore(root: str, provider: Provider | None) -> Iterator[None]:
    """Takes out of the environment, for a while, the variables that obstore would fail on.

    It takes both for the path of a key that it can read. But SERVICE_ACCOUNT is often an account's
    address, and GOOGLE_APPLICATION_CREDENTIALS may be of a kind that only google-auth knows.
    """
    names = []
    if root.startswith("gs"):
        if provider is not None:
            names = ["SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"]
        elif not _has_key_file():
            names = ["SERVICE_ACCOUNT"]

    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
