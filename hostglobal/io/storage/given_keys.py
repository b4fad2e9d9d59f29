"""What a user has told obstore about signing requests, in its options or in the environment.

Only the names that obstore itself reads count. Many others look alike, such as the token of another
of the cloud's services, and those must leave the search for credentials to `credentials`.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.urls import Url

# obstore's names, without their prefix `aws_` or `google_`.
_AWS_KEYS = ("access_key_id", "secret_access_key")
_ACCOUNT_FILE = ("service_account", "service_account_path")
_GOOGLE_KEYS = (*_ACCOUNT_FILE, "service_account_key", "bearer_token")
_TRUE = ("1", "true", "on", "yes", "y")

# obstore takes these for the path of a key. But deployments often put an account's address there.
_ACCOUNT_VARIABLES = ("SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT")
_NO_ACCOUNT = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}


def are_given(bucket: Url, options: Mapping[str, Any]) -> bool:
    """Whether obstore has been given keys for a bucket, or has been told to use none."""
    if options.get("credential_provider") is not None:
        return True
    given = _settings(bucket, options)
    if str(given.get("skip_signature")).lower() in _TRUE:
        return True
    if bucket.is_on_gcs:
        # The variable of this name is google-auth's too, which knows more kinds of such files.
        if "application_credentials" in _options_by_name(options, "google_"):
            return True
        return any(given.get(name) for name in _GOOGLE_KEYS)
    return any(given.get(name) for name in _AWS_KEYS)


def _settings(bucket: Url, options: Mapping[str, Any]) -> dict[str, Any]:
    """The values that obstore will see, by name, but for those that are an account's address."""
    prefix = "google_" if bucket.is_on_gcs else "aws_"
    passed_over = _variables_with_addresses()

    settings = {}
    if bucket.is_on_gcs and "SERVICE_ACCOUNT" not in passed_over:
        settings["service_account"] = os.environ.get("SERVICE_ACCOUNT")
    for name, value in os.environ.items():
        if name.startswith(prefix.upper()) and name not in passed_over:
            settings[name.lower().removeprefix(prefix)] = value
    return settings | _options_by_name(options, prefix)


def _options_by_name(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flattened = {**options, **(options.get("config") or {})}
    return {name.lower().removeprefix(prefix): value for name, value in flattened.items()}


def _variables_with_addresses() -> list[str]:
    """Those that obstore would take for the path of a key, and that are plainly something else."""
    names = []
    for name in _ACCOUNT_VARIABLES:
        value = os.environ.get(name)
        if value is None or os.path.isfile(value):
            continue
        # Under Google's own prefix, a path that leads nowhere is a mistake, which obstore reports.
        if name == "SERVICE_ACCOUNT" or "@" in value or not value:
            names.append(name)
    return names


@contextlib.contextmanager
def overriding_addresses(bucket: Url, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the options to make a client with, so that it does not open an address as a file.

    An option overrides a variable, but cannot unset it. So obstore gets the file of an account with
    no key, which it reads as the client is made, and never uses if it has another way to sign.
    """
    variables = _variables_with_addresses() if bucket.is_on_gcs else []
    if not variables:
        yield dict(options)
        return

    given = _settings(bucket, options)
    account_file = given.get("service_account_path") or given.get("service_account")
    if account_file:
        is_an_option = not _options_by_name(options, "google_").keys().isdisjoint(_ACCOUNT_FILE)
        yield dict(options) if is_an_option else {**options, "service_account": account_file}
        return

    signs_otherwise = (
        options.get("credential_provider") is not None
        or given.get("bearer_token")
        or str(given.get("skip_signature")).lower() in _TRUE
    )
    if given.get("service_account_key") or not signs_otherwise:
        raise SourceError(
            f"{bucket} cannot be opened, since obstore takes {variables[0]} for the path of a key, "
            "and there is no such file. Unset it for this program; or install "
            "google-auth[requests], and leave the credentials to that."
        )

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(_NO_ACCOUNT, file)
        file.flush()
        yield {**options, "service_account": file.name}
