"""Keys of entries: JSON of all that an entry depends on. An entry is named by its key's hash.

A few parts of a key were spelled otherwise by release 0.1, at a cost that grew with the source.
Such a part is `Reworded`. An entry is looked for under its key's present spelling, and then under
the released one.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

from hostglobal.io.storage.files import Stamp


@dataclasses.dataclass(eq=False, slots=True)
class Reworded:
    """A part of a key that has two spellings, either of which is enough to tell entries apart."""

    now: Any
    released: Any  # or a function that gives it, which is called only if the entry is not found


def _as_now(part: Any) -> Any:
    if not isinstance(part, Reworded):
        raise TypeError(f"a key must be JSON, but has {part!r:.80}.")
    return part.now


def _as_released(part: Reworded) -> Any:
    return part.released() if callable(part.released) else part.released


# A key's JSON, in either spelling. A start encodes one for each file of each step, so the encoders
# are made once, and spared their search for cycles.
text_of: Callable[[Any], str] = json.JSONEncoder(default=_as_now, check_circular=False).encode
released_text_of: Callable[[Any], str] = json.JSONEncoder(default=_as_released).encode


def stamps_in(key: Any) -> Iterator[Stamp]:
    """The stamps of the files that a key names, at any depth."""
    if isinstance(key, Stamp):
        yield key
    elif isinstance(key, dict):
        yield from stamps_in(list(key.values()))
    elif isinstance(key, list | tuple):
        for part in key:
            yield from stamps_in(part)
