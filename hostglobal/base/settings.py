"""Settings of the whole process: the cache, the limit on memory, and the options of stores.

`configure` writes them into `configured`, which is plain data so that workers can be sent it. The
functions `cache`, `memory` and `store_options` read them, and fall back on the environment.
"""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hostglobal.base.errors import ConfigError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(
    r"\s*(?P<number>\d+\.?\d*(?:e\+?\d\d?)?)"
    r"\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?(?P<bytes>b?)\s*"
)
_URL = re.compile(r"[A-Za-z][\w+.-]*://")

# An empty string means "not set". `cache_of_file` is the cache of the YAML file in use.
configured: dict[str, Any] = {"cache": "", "cache_of_file": "", "memory": "", "stores": {}}
_cache_of_thread = contextvars.ContextVar[str | None]("cache", default=None)


def configure(
    *,
    cache: str | os.PathLike[str] | None = None,
    memory: str | int | None = None,
    stores: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """Sets, for this process and its workers, what the environment would otherwise.

    Call it on every host, before opening data. An argument that is None changes nothing.

    Args:
      cache: The folder or URL for indexes and tokens, in place of `$HOSTGLOBAL_CACHE`. An empty
        string goes back to the environment.
      memory: The limit on decoded blocks, in bytes or as text such as `"16GiB"`, in place of
        `$HOSTGLOBAL_MEMORY`. An empty string goes back to the environment.
      stores: obstore's options for each URL prefix. A URL gets those of its longest prefix.
        Prefixes from earlier calls stay, unless they are given again.

    Raises:
      ConfigError: An argument has the wrong form. No setting is changed then.

    Example:
      >>> hg.configure(memory="16GiB", stores={"s3://commoncrawl": {"skip_signature": True}})
    """
    changes: dict[str, Any] = {}  # applied together, once all are known to be valid
    if cache is not None:
        if not isinstance(cache, str | os.PathLike):
            raise ConfigError(f"cache must be a folder or a URL, but is {cache!r}.")
        changes["cache"] = _absolute(os.fspath(cache))
        changes["cache_of_file"] = ""
    if memory == "":
        changes["memory"] = ""
    elif memory is not None:
        changes["memory"] = str(parse_size("memory", str(memory)))
    if stores is not None:
        changes["stores"] = configured["stores"] | check_stores(stores)
    configured.update(changes)


def use_cache_of_file(cache: str | None) -> None:
    """Uses a YAML file's cache in place of the last file's; or with None, the program's own."""
    configured["cache_of_file"] = _absolute(cache or "")


def _absolute(location: str) -> str:
    """Makes a folder's path absolute, so that it means the same after a change of directory."""
    if not location or is_url(location):
        return location
    return os.path.abspath(os.path.expanduser(location))


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether a path starts with a scheme, such as `s3://`."""
    return bool(_URL.match(os.fspath(path)))


def parse_size(name: str, text: str) -> int:
    """The bytes in a size such as `16GiB`. `name` is what the error calls it."""
    match = _SIZE.fullmatch(text.lower())
    size = 0
    if match is not None:
        # GB counts in thousands. GiB counts in 1024s, and so does a bare G.
        is_decimal = match["bytes"] and not match["binary"]
        base = 1000 if is_decimal else 1024
        power = _POWERS[match["prefix"] or ""]
        size = int(float(match["number"]) * base**power)
    if size == 0:
        raise ConfigError(f"{name} is {text!r}. Write a size, such as 16GiB or 500MB.")
    return size


def check_stores(stores: Any) -> dict[str, dict[str, Any]]:
    """Checks a `stores` argument, and returns a copy whose prefixes end in no slash."""
    is_valid = isinstance(stores, Mapping) and all(
        isinstance(prefix, str) and is_url(prefix) and isinstance(options, Mapping)
        for prefix, options in stores.items()
    )
    if not is_valid:
        # The error quotes nothing, since options and URLs may hold keys.
        raise ConfigError(
            "stores must map each URL prefix to obstore's options, as "
            '{"s3://commoncrawl": {"skip_signature": True}} does.'
        )
    return {prefix.removesuffix("/"): dict(options) for prefix, options in stores.items()}


@contextlib.contextmanager
def using_cache(cache: str | None) -> Iterator[None]:
    """Has this thread use what `cache` once gave, whichever has been configured since."""
    token = _cache_of_thread.set(cache or "")
    try:
        yield
    finally:
        _cache_of_thread.reset(token)


def cache() -> str | None:
    """The cache that the user chose, if any."""
    of_thread = _cache_of_thread.get()
    if of_thread is not None:
        return of_thread or None
    chosen = configured["cache_of_file"] or configured["cache"]
    return chosen or os.environ.get("HOSTGLOBAL_CACHE") or None


def memory() -> int:
    """The limit on decoded blocks, in bytes."""
    text = configured["memory"] or os.environ.get("HOSTGLOBAL_MEMORY") or "4GiB"
    return parse_size("HOSTGLOBAL_MEMORY", text)


def name_of(setting: str) -> str:
    """What a message must call "cache" or "memory", for its advice to have an effect."""
    if configured[setting] or configured.get(f"{setting}_of_file"):
        return f"the `{setting}` of hg.configure or of the YAML file"
    return f"HOSTGLOBAL_{setting.upper()}"


def store_options(url: str) -> dict[str, Any]:
    """The options that were configured for the longest prefix of a URL."""
    stores = configured["stores"]
    # The slashes keep `s3://data` from matching `s3://data-2`.
    prefixes = [prefix for prefix in stores if f"{url}/".startswith(f"{prefix}/")]
    return stores[max(prefixes, key=len)] if prefixes else {}
