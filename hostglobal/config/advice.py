"""Says how to follow an error's advice in a YAML file.

Errors name their fixes as Python writes them, such as `special="text"` or `by=None`.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hostglobal.base.errors import HostGlobalError

if TYPE_CHECKING:
    from hostglobal.config.document import Document, Keys

_ARGUMENT = re.compile(r"""\b(\w+)=("[^"]*"|'[^']*'|\[[^\]]*\]|None|True|False|\d+\b)""")
_WORDS = {"None": "null", "True": "true", "False": "false"}


@contextlib.contextmanager
def advising(document: "Document", settings: Any, keys: "Keys") -> Iterator[None]:
    """Adds a note to an error that names arguments which `settings`, at `keys`, has as keys."""
    try:
        yield
    except HostGlobalError as error:
        own_keys = getattr(type(settings), "model_fields", ())
        spellings = [
            f"`{key}: {_WORDS.get(value, value)}`"
            for key, value in _ARGUMENT.findall(str(error))
            if key in own_keys
        ]
        if spellings:
            listed = ", ".join(dict.fromkeys(spellings))
            error.add_note(f"(In YAML that is {listed}, {document.where(keys)}.)")
        raise
