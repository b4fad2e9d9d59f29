"""Finds files that `windows(across_files=True)` would join against the order of their times.

Files are taken in the order of their names, so `feb.csv` comes before `jan.csv`. No argument names
the column of times. So any column of times counts, provided that it never goes back within a file's
runs: that shows it to be the order of the records.
"""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.views.condition_values import time_in

# For each example of a shard: whether it goes on from the one before, in its file or from another.
Links = Callable[[Shard[Dataset]], tuple[np.ndarray, np.ndarray]]


def first_jump_back(dataset: Dataset, links: Links) -> dict[str, Any]:
    """The `column` and the `index` of the first example that a file's end puts back in time."""
    (example,) = dataset.examples_at(np.zeros(1, np.int64))
    columns = example if isinstance(example, Mapping) else {}
    for name, value in columns.items():
        is_time = isinstance(value, datetime.date | np.datetime64) or time_in(value) is not None
        if not is_time or not isinstance(name, str):
            continue
        index = _jump_back_in(dataset, name, links)
        if index is not None:
            return {"column": name, "index": index}
    return {"column": None, "index": None}


def _jump_back_in(dataset: Dataset, name: str, links: Links) -> int | None:
    """Where a column first goes back between files, if it goes only forward within them."""
    first_jump = None
    goes_forward = False
    last_time = None
    for shard in dataset.filled_shards:
        column = shard.read_columns([name])[name]
        # ISO text sorts as its times do. If it does not, it goes back within a file too.
        times = column.values.astype(str)
        earlier = np.append(last_time or times[0], times[:-1])
        is_known = ~column.is_null
        is_known[1:] &= ~column.is_null[:-1]
        last_time = None if column.is_null[-1] else times[-1]

        is_in_file, is_across_files = links(shard)
        goes_back = is_known & (times < earlier)
        if (goes_back & is_in_file).any():
            return None
        goes_forward |= bool((is_known & (times > earlier) & is_in_file).any())

        jumps = np.flatnonzero(goes_back & is_across_files)
        if first_jump is None and len(jumps):
            first_jump = shard.start + int(jumps[0])
    return first_jump if goes_forward else None
