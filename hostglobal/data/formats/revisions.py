"""How a file's examples, and the spelling of its key, differ from those of release 0.1.

That release's cache entries and states are still found by the same keys and digests. Where a file
now gives other values, a `Revision` changes them, so that nothing stale is handed back. Where only
the spelling of a key differs, `options_by_file` gives both spellings.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from hostglobal.base.digest import digest_of
from hostglobal.data.keys import Key
from hostglobal.io.cache.keys import Reworded, text_of
from hostglobal.io.storage.files import File


class Revision(NamedTuple):
    """The columns of one file that are not as that release gave them."""

    changed: tuple[str, ...] = ()  # their values are not equal to those that it gave
    respelled: tuple[str, ...] = ()  # equal, but it sorted nested keys, or made 3.0 of 3
    json_paths: frozenset[tuple[str, ...]] = frozenset()  # where it gave JSON as text


def revised_key(key: Key, revision: Revision) -> Key:
    """A file's key, which is another if any of its values has changed."""
    values = key.values
    if revision.changed:
        values = [values, {"changed": revision.changed}]
    return Key(values, key.options, revision.respelled)


def revised_digest(digest: str, revisions: Sequence[Revision]) -> str:
    """A source's digest, which is another if any of its values has changed."""
    changed = sorted({name for revision in revisions for name in revision.changed})
    if not changed:
        return digest
    return digest_of([digest, {"changed": changed}])


class SettledFormat(Protocol):
    """A format, once it has settled its types.

    Attributes:
      type_changes: For each file, JSON of how the settled types change its values, which is empty
        or None if they do not. There are none if no file's types can change.
      settled_types: JSON of the types of the whole source, if its files differ in them. Release
        0.1 put this in the key of every file.
    """

    files: Sequence[File]
    type_changes: Sequence[Any]
    settled_types: Any


def options_by_file(
    format: SettledFormat, before: Sequence[Any], after: Sequence[Any] = ()
) -> list[Any]:
    """JSON of how each file is read, for its key: its type changes, between `before` and `after`.

    It has nothing else of other files, so a new file changes only the keys of those whose values
    it changes.
    """

    def spelled(types: Any) -> list[Any]:
        return [*before, types, *after] if types else [*before, *after]

    released = spelled(format.settled_types)
    if not format.type_changes:
        return [released] * len(format.files)

    # Files that are read alike share one object, by which `joined_key` sees that they are.
    options_by_text: dict[str, Any] = {text_of(format.settled_types or None): released}
    options: list[Any] = []
    for changes in format.type_changes:
        text = text_of(changes or None)
        if text not in options_by_text:
            options_by_text[text] = Reworded(spelled(changes), released=released)
        options.append(options_by_text[text])
    return options
