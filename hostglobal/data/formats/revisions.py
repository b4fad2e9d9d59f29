"""How a file's examples differ from those that release 0.1 gave for it.

That release's cache entries and states are still found by the same keys and digests. Where a file
now gives other values, these functions change them, so that nothing stale is handed back.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hostglobal.base.digest import digest_of
from hostglobal.data.formats.arrow.common_types import prints_as_released, settled_type
from hostglobal.data.formats.arrow.values import json_paths_in
from hostglobal.data.keys import Key


class Revision(NamedTuple):
    """The columns of one file that are not as they were."""

    changed: tuple[str, ...] = ()  # their values are not equal to those that it gave
    respelled: tuple[str, ...] = ()  # equal, but it sorted nested keys, or made 3.0 of 3
    json_paths: frozenset[tuple[str, ...]] = frozenset()  # where it gave JSON as text


def revision_of_types(own: Mapping[str, Any], common: Mapping[str, Any]) -> Revision:
    """That of a file whose columns have these Arrow types, among files that have `common`."""
    json_paths = json_paths_in(own)
    changed = {path[0] for path in json_paths}
    respelled = [
        name
        for name, kind in own.items()
        if not prints_as_released(settled_type(kind, common.get(name, kind)))
    ]
    return Revision(tuple(sorted(changed)), tuple(sorted(respelled)), json_paths)


def revised_key(key: Key, revision: Revision) -> Key:
    """A file's key, which is another if any of its values has changed."""
    values = [key.values, {"changed": revision.changed}] if revision.changed else key.values
    return Key(values, key.options, revision.respelled)


def revised_digest(digest: str, revisions: Sequence[Revision]) -> str:
    """A source's digest, which is another if any of its values has changed."""
    changed = sorted({name for revision in revisions for name in revision.changed})
    return digest_of([digest, {"changed": changed}]) if changed else digest
