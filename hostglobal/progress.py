"""A progress bar on a terminal, and a line now and then in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_QUIET_AT_FIRST, _BETWEEN_LINES = 1.0, 30.0  # seconds


@contextlib.contextmanager
def progress_bar(what: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A function to call with each amount that is done."""
    from tqdm import tqdm

    pace = {"delay": _QUIET_AT_FIRST}
    if not (sys.stderr and sys.stderr.isatty()):
        pace["mininterval"] = pace["maxinterval"] = _BETWEEN_LINES
    with tqdm(desc=what, total=total, unit=unit, unit_scale=True, **pace) as bar:  # type: ignore[call-overload]
        yield bar.update
