"""What is derived from files and kept between runs. It lives apart from the data."""

import functools
import logging
import os
import tempfile
from pathlib import Path

logger = logging.getLogger("hostglobal")


def entry_path(kind: str, name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HOSTGLOBAL_CACHE") or Path(home, "hostglobal"), kind, name)


def write(path: Path, content: bytes) -> None:
    """Hosts that race write the same bytes, and a rename shows an entry only when it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning(
        "Cannot keep indexes in %s (%s), so each start builds them again. "
        "Point HOSTGLOBAL_CACHE at a folder that can be written.",
        *(folder, reason),
    )
