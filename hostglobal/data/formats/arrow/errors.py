"""The errors that Parquet and Arrow files share.

pyarrow's own errors name neither the file nor a way out, so they are caught and worded again.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from hostglobal.base.errors import SourceError, summarise
from hostglobal.io.storage.files import File

# What pyarrow raises for a sound file that it has no means to read.
_NOT_DAMAGE = ("ArrowNotImplementedError", "ArrowCapacityError", "ArrowTypeError")


@contextlib.contextmanager
def naming_errors(file: File, part: str) -> Iterator[None]:
    """Makes a `SourceError` of whatever is raised while some `part` of a file is read."""
    try:
        yield
    except (SourceError, MemoryError):
        raise
    except Exception as error:
        cause = summarise(error, most=300)
        if type(error).__name__ in _NOT_DAMAGE:
            raise SourceError(
                f"pyarrow cannot read {part} of {file.name} ({cause}). Leave that column out with "
                "columns=, or write it with a plainer type."
            ) from None
        raise SourceError(
            f"{part} of {file.name} is damaged ({cause}). Write or copy the file again."
        ) from None


def check_names(file: File, names: Sequence[str], wanted: Sequence[str] | None) -> None:
    """Raises if a column that is to be read shares its name with another."""
    for name, count in collections.Counter(names).items():
        if count > 1 and (wanted is None or name in wanted):
            raise SourceError(
                f"{file.name} has {count} columns named {name!r}. Rename them, or leave them out "
                "with columns=."
            )
