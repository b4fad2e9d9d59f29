"""The cache's copies of small files from the hub, so that a later change there changes no run.

A file beside each copy has its SHA-256. A copy from an earlier release gets one when it is read.
"""

import contextlib
import hashlib
from collections.abc import Callable
from typing import TypeVar

from hostglobal.base.errors import SourceError
from hostglobal.io.cache import preparation
from hostglobal.io.cache.builder import keep_file
from hostglobal.io.cache.entries import Kind
from hostglobal.io.cache.store import Store

_COPIES = Kind("tokenizers")
Parsed = TypeVar("Parsed")


def load(
    name: str, suffix: str, download: Callable[[], bytes], parse: Callable[[bytes, str], Parsed]
) -> Parsed:
    """A file of the model `name`. `parse` takes its content, and what errors should call it."""
    store, copy, prepared = Store(), _COPIES.name_of(name) + suffix, preparation.current()
    kept, expected = (found and found[0] for found in map(store.read, (copy, f"{copy}.sha256")))
    if kept and expected == _sha256(kept):
        return parse(kept, f"{store.place(copy)}, the copy of {name!r},")
    content = None
    if kept and expected is None:
        with contextlib.suppress(SourceError):
            parse(kept, copy)
            content = kept
    if content is None:
        preparation.refuse_if_checking(prepared, f"{store.place(copy)} is missing or damaged.")
        content = download()
        if kept is not None and expected not in (None, _sha256(content)) and content != kept:
            raise SourceError(
                f"{store.place(copy)}, the copy of {name!r}, is damaged or edited, and the hub now "
                "has another. Delete it to use the hub's, or name a file as the tokenizer."
            )
    parsed = parse(content, f"the tokenizer.json of {name!r}")
    if prepared is None or not prepared.only_checks:
        keep_file(store, f"{copy}.sha256", _sha256(content))
        if content != kept:
            keep_file(store, copy, content)
    return parsed


def _sha256(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
