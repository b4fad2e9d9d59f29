"""What `hostglobal prepare` asks of the cache while it opens sources, and what it learns."""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from hostglobal.errors import SourceError


@dataclasses.dataclass
class Preparation:
    """Every entry is verified, and what is built must be kept."""

    only_checks: bool  # then nothing is built
    built: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    recovered: int = 0  # entries that lacked only their checksums
    verified: int = 0
    problems: list[str] = dataclasses.field(default_factory=list)  # if it only checks


class CheckFailedError(SourceError):
    """A source cannot be opened without building what its preparation's `problems` name."""


_current = contextvars.ContextVar[Preparation | None]("preparation", default=None)
current = _current.get


@contextlib.contextmanager
def preparing(*, only_checks: bool) -> Iterator[Preparation]:
    token = _current.set(preparation := Preparation(only_checks))
    try:
        yield preparation
    finally:
        _current.reset(token)


def refuse_if_checking(preparation: Preparation | None, problem: str) -> None:
    """Call it before building anything."""
    if preparation is not None and preparation.only_checks:
        preparation.problems.append(problem)
        raise CheckFailedError(problem)
