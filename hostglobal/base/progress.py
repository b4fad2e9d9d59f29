"""A progress bar on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Protocol

_QUIET_AT_FIRST, _BETWEEN_LINES = 1.0, 30.0  # seconds


class Advance(Protocol):
    def __call__(self, amount: int, tokens: int = 0, /) -> object:
        """Says that so much more is done, and how many tokens that made."""


@contextlib.contextmanager
def progress_bar(what: str, total: int, unit: str, *, is_shown: bool = True) -> Iterator[Advance]:
    """It shows the time that is left, and the tokens a second if there are any."""
    from tqdm import tqdm

    pace = {"delay": _QUIET_AT_FIRST, "disable": not is_shown}
    if not (sys.stderr and sys.stderr.isatty()):
        pace["mininterval"] = pace["maxinterval"] = _BETWEEN_LINES
    start, all_tokens = time.monotonic(), 0

    def advance(amount: int, tokens: int = 0) -> None:
        nonlocal all_tokens
        if all_tokens := all_tokens + tokens:
            rate = tqdm.format_sizeof(all_tokens / (time.monotonic() - start))
            bar.set_postfix_str(f"{rate} tokens/s", refresh=False)
        bar.update(amount)

    with tqdm(desc=what, total=total, unit=unit, unit_scale=True, **pace) as bar:  # type: ignore[call-overload]
        yield advance
