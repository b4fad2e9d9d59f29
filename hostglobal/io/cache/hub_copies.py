"""The cache's copies of small files from the hub, so that a later change there changes no run.

A file beside each copy has its SHA-256. A copy from an earlier release gets one when it is read. A
damaged copy is downloaded again, but only the same bytes may take its place.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import TypeVar

from hostglobal.base.errors import SourceError
from hostglobal.io.cache import drafts, preparation
from hostglobal.io.cache.entries import Kind
from hostglobal.io.cache.store import Store

_COPIES = Kind("tokenizers")
Parsed = TypeVar("Parsed")


def load(
    name: str, suffix: str, download: Callable[[], bytes], parse: Callable[[bytes, str], Parsed]
) -> Parsed:
    """Parses the cache's copy of a model's file, and downloads it first if need be.

    Args:
      name: The model's, on the hub.
      suffix: Tells this file from the model's others.
      download: Fetches its content from the hub.
      parse: Takes the content, and what errors should call it. It raises `SourceError` at a fault.
    """
    store = Store()
    copy_name = _COPIES.name_of(name) + suffix
    checksum_name = f"{copy_name}.sha256"
    copy = _read(store, copy_name)
    checksum = _read(store, checksum_name)
    description = f"{store.place(copy_name)}, the copy of {name!r},"
    if copy and checksum == _sha256(copy):
        return parse(copy, description)

    prepared = preparation.current()
    if copy and checksum is None and _can_parse(parse, copy):
        content = copy  # an earlier release kept it, and parsing is the only check that it has
    else:
        preparation.refuse_if_checking(prepared, f"{store.place(copy_name)} is missing or damaged.")
        content = download()

        # Either the copy or its checksum is damaged. The other must vouch for the download.
        had_both = copy is not None and checksum is not None
        if had_both and content != copy and _sha256(content) != checksum:
            raise SourceError(
                f"{description} is damaged or edited, and the hub now has another. Delete it to "
                "use the hub's, or name a file as the tokenizer."
            )

    # Parsing comes first, so that nothing unusable is kept.
    parsed = parse(content, f"the tokenizer.json of {name!r}")
    if not preparation.is_checking():
        _keep(store, checksum_name, _sha256(content))
        if content != copy:
            _keep(store, copy_name, content)
    return parsed


def _keep(store: Store, name: str, content: bytes) -> None:
    """Writes a file to the cache as it is, with none of an entry's header."""
    prepared = preparation.current()
    write = functools.partial(drafts.Drafts.write, name=name, contents=[content])
    drafts.write_or_warn(store, write, must_keep=prepared is not None)
    if prepared is not None:
        prepared.built[_COPIES.folder] += 1


def _read(store: Store, name: str) -> bytes | None:
    content_and_size = store.read(name)
    return None if content_and_size is None else content_and_size[0]


def _can_parse(parse: Callable[[bytes, str], object], content: bytes) -> bool:
    try:
        parse(content, "the copy")
    except SourceError:
        return False
    return True


def _sha256(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
