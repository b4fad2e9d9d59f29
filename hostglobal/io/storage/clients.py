"""obstore's client for each bucket or web server, made from the environment and the settings.

A client holds open connections and keys, so it is kept and shared. A new one is made when anything
that it was made from has changed.
"""

import datetime
import functools
import os
from collections.abc import Sequence
from typing import Any

from hostglobal.base import settings
from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require
from hostglobal.io.storage import credentials, event_loop, given_keys
from hostglobal.io.storage.failures import Action, naming_errors
from hostglobal.io.storage.urls import Url

Client = Any  # one of `obstore.store`'s classes. obstore is optional, so they cannot be named

_SCHEMES = ("s3:", "s3a:", "gs:", "az:", "abfs", "http:", "https:")
_VARIABLE_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
# obstore's own retries, for each request or part of an upload. They take under a second in all,
# and `requests.retrying` waits out anything longer.
_QUICK_RETRIES = {
    "max_retries": 3,
    "backoff": {
        "init_backoff": datetime.timedelta(seconds=0.1),
        "max_backoff": datetime.timedelta(seconds=1),
        "base": 2,
    },
    "retry_timeout": datetime.timedelta(seconds=60),
}


def client_for(url: Url, action: Action = "read") -> Client:
    """The client for a URL, with the environment and the configured options as they are now."""
    if not url.root.startswith(_SCHEMES):
        raise SourceError(
            f"{url} cannot be {action}: a URL starts with s3://, gs://, az://, hf:// or https://."
        )
    event_loop.refuse_if_forked()

    environment = tuple(
        (name, value) for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES)
    )
    options = _Options(settings.store_options(str(url)))
    with naming_errors(url, action):
        return _client(url.root, environment, options)


def clients_for(urls: Sequence[Url]) -> list[Client]:
    """The client for each of many URLs. Those that share a root and options cost only one look."""
    keys = [(url.root, _options_identity(url)) for url in urls]
    url_by_key = dict(zip(keys, urls))
    client_by_key = {key: client_for(url) for key, url in url_by_key.items()}
    return [client_by_key[key] for key in keys]


def _options_identity(url: Url) -> int | None:
    """A value that is equal for URLs below the same configured prefix."""
    if not settings.configured["stores"]:
        return None
    options = settings.store_options(str(url))
    return id(options) if options else None


class _Options(dict[str, Any]):
    """Options that can be the key of a cache. Only names are hashed, as values may be dicts."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


@functools.lru_cache(maxsize=64)
def _client(root: str, environment: object, configured: _Options) -> Client:
    """Makes a client. obstore reads the `environment` itself: here it is only part of the key."""
    stores = require("obstore.store", extra="remote")
    options = dict(configured)
    options["retry_config"] = _QUICK_RETRIES | configured.get("retry_config", {})

    # Only a web server gets a client option from us. For a bucket, any one that is given would
    # hide all those of the environment.
    if root.startswith("http"):
        defaults = {"allow_http": root.startswith("http://")}
        options["client_options"] = defaults | configured.get("client_options", {})
        return stores.HTTPStore.from_url(root, **options)

    bucket = Url(root, "")
    provider = None if given_keys.are_given(bucket, options) else credentials.provider_for(bucket)
    if provider is not None:
        provider.check()
        options = provider.options() | options
        options["credential_provider"] = provider
    with given_keys.overriding_addresses(bucket, options) as final_options:
        return stores.from_url(root, **final_options)
