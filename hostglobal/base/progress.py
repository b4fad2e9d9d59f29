"""Shows how far a long job has come, such as indexing or tokenizing files.

On a terminal that is a bar. In a log it is a line now and then. A quick job shows nothing.

Work in the background shows nothing either, since it would break into the training's own log. It
reports to a `Watcher`, from which whoever comes to wait for it can tell that it is not stuck.
"""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterator
from typing import Any, Protocol

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LOG_LINES = 30.0


class Advance(Protocol):
    def __call__(self, amount: int, tokens: int = 0, /) -> object:
        """Says that so much more is done, and how many tokens that made."""


class Abandoned(BaseException):
    """Stops work that nobody wants any more. As with Ctrl-C, no handler takes it for bad data."""


class Watcher:
    """What one piece of background work is doing. Its threads write here without a lock.

    Attributes:
      signs_of_life: A count that grows for as long as the work gets on.
      is_abandoned: Set it to have the work stop, when it next advances.
    """

    def __init__(self) -> None:
        self.signs_of_life = 0
        self.is_abandoned = False
        self._doing = "opening its files"
        self._done = 0
        self._total = 0

    def begin(self, doing: str, total: int) -> None:
        """Says that the work has come to a job with `total` units."""
        self._doing = doing
        self._done = 0
        self._total = total
        self.advance(0)

    def advance(self, amount: int, tokens: int = 0, /) -> None:
        if self.is_abandoned:
            raise Abandoned
        self._done += amount
        self.signs_of_life += 1

    def __str__(self) -> str:
        total = self._total
        return f"{self._doing}, {self._done / total:.0%} done" if total else self._doing


_watcher = contextvars.ContextVar[Watcher | None]("watcher", default=None)
current_watcher = _watcher.get


@contextlib.contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Has this thread's work report to a watcher."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def show_sign_of_life() -> None:
    """Tells this thread's watcher, if it has one, that the work is getting on."""
    watcher = _watcher.get()
    if watcher is not None:
        watcher.signs_of_life += 1


@contextlib.contextmanager
def progress_bar(what: str, total: int, unit: str, *, is_shown: bool = True) -> Iterator[Advance]:
    """Opens a bar for `total` units of work, and gives the function that advances it.

    It shows the time that is left, and the tokens a second if there are any.
    """
    watcher = _watcher.get()
    if watcher is not None:
        watcher.begin(what, total)
        yield watcher.advance
        return

    from tqdm import tqdm

    pace: dict[str, Any] = {"delay": _QUIET_SECONDS, "disable": not is_shown}
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not is_terminal:
        pace["mininterval"] = _SECONDS_BETWEEN_LOG_LINES
        pace["maxinterval"] = _SECONDS_BETWEEN_LOG_LINES
    start = time.monotonic()
    all_tokens = 0

    def advance(amount: int, tokens: int = 0) -> None:
        nonlocal all_tokens
        all_tokens += tokens
        if all_tokens:
            rate = tqdm.format_sizeof(all_tokens / (time.monotonic() - start))
            bar.set_postfix_str(f"{rate} tokens/s", refresh=False)
        bar.update(amount)

    with tqdm(desc=what, total=total, unit=unit, unit_scale=True, **pace) as bar:
        yield advance
