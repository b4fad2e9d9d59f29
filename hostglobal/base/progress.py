"""Shows how far a long job has come, such as indexing or tokenizing files.

On a terminal that is a bar. In a log it is a line now and then. A quick job shows nothing.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any, Protocol

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LOG_LINES = 30.0


class Advance(Protocol):
    def __call__(self, amount: int, tokens: int = 0, /) -> object:
        """Says that so much more is done, and how many tokens that made."""


@contextlib.contextmanager
def progress_bar(what: str, total: int, unit: str, *, is_shown: bool = True) -> Iterator[Advance]:
    """Opens a bar for `total` units of work, and gives the function that advances it.

    It shows the time that is left, and the tokens a second if there are any.
    """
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
