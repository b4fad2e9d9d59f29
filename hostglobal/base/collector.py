"""Keeps Python's garbage collector from slowing down the opening of a large source.

Opening one makes a few containers for each of its files, and they stay. The collector runs after
every 700 new containers, and now and then searches all that there are, to find no garbage. With
30,000 files that is a third of a warm start.
"""

import contextlib
import gc
from collections.abc import Iterator

_RAISED_THRESHOLD = 200_000  # new containers. Any garbage among so many takes little memory


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Makes the collector run far less often within the context."""
    threshold, *older_thresholds = gc.get_threshold()

    # The user has turned it off or raised it, or another such context has, and will undo that.
    if threshold == 0 or threshold >= _RAISED_THRESHOLD:
        yield
        return

    gc.set_threshold(_RAISED_THRESHOLD, *older_thresholds)
    try:
        yield
    finally:
        gc.set_threshold(threshold, *older_thresholds)
