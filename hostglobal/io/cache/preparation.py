"""What `hostglobal prepare` asks of the cache while it opens sources, and what it learns.

The command opens a source just as a run does, but inside `preparing`. Whatever fills the cache asks
for the `current` preparation, which is None in a run, and adds its counts to that.
"""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from hostglobal.base.errors import SourceError


@dataclasses.dataclass
class Preparation:
    """The options and the counts of one `prepare`.

    While there is one, every entry is verified, and what is built must be kept.
    """

    only_checks: bool  # then nothing is built
    is_partial: bool = False  # its sources have only some of their files, and so get no manifest
    built: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    recovered: int = 0  # entries of an earlier release that were checked, and are used again
    verified: int = 0
    tokens: int = 0  # that were made
    sound: set[str] = dataclasses.field(default_factory=set)  # the entries built or verified
    problems: list[str] = dataclasses.field(default_factory=list)  # if it only checks
    failure: SourceError | None = None  # what stopped an entry from being built

    def add(self, other: "Preparation") -> None:
        """Adds what another process has done."""
        self.built.update(other.built)
        self.recovered += other.recovered
        self.verified += other.verified
        self.tokens += other.tokens
        self.sound |= other.sound
        self.problems += other.problems


class CheckFailedError(SourceError):
    """A source cannot be opened without building what its preparation's `problems` name."""


_current = contextvars.ContextVar[Preparation | None]("preparation", default=None)
current = _current.get


@contextlib.contextmanager
def preparing(*, only_checks: bool, is_partial: bool = False) -> Iterator[Preparation]:
    """Makes a new preparation the current one."""
    preparation = Preparation(only_checks=only_checks, is_partial=is_partial)
    token = _current.set(preparation)
    try:
        yield preparation
    finally:
        _current.reset(token)


def is_checking() -> bool:
    """Whether `prepare --check` is at work, so that nothing may be written."""
    preparation = current()
    return preparation is not None and preparation.only_checks


def is_partial() -> bool:
    """Whether `prepare` has opened only some of a source's files, and will open all later."""
    preparation = current()
    return preparation is not None and preparation.is_partial


def refuse_if_checking(preparation: Preparation | None, problem: str) -> None:
    """Notes a problem and raises, if the preparation only checks. Call it before building."""
    if preparation is not None and preparation.only_checks:
        preparation.problems.append(problem)
        raise CheckFailedError(problem)
