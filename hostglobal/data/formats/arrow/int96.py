"""Parquet's INT96 timestamps, as Spark, Hive and Impala write them.

pyarrow reads them as 64 bits of nanoseconds, which wrap around outside the years 1677 to 2262.
A column that has such a date in a row group is read as microseconds there.

Older versions of pyarrow write a time before 1970 *counted back* from the next midnight. It is read
rightly in nanoseconds, but in microseconds it comes 2**64 nanoseconds late, and so looks far.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.arrow.library import pa

# From 1970, either way, for a time that 64 bits of nanoseconds can hold.
_MOST_MICROSECONDS = (1 << 63) // 1000 - 1
_MICROSECONDS_LATE = (1 << 64) // 1000  # of a time that is counted back


def far_columns(
    open_reader: Callable[[str], Any], group: int, columns: Sequence[str] | None, file_name: str
) -> set[str]:
    """Those of `columns` that need microseconds. `open_reader` takes the unit to read INT96 in."""
    reader = open_reader("us")
    leaves = []  # the number of each leaf of timestamps, its column, and which of them are near
    counted_back = set()  # the columns that have such a time
    for leaf, path in enumerate(reader.reader.column_paths):
        name = path[0]
        is_wanted = columns is None or name in columns
        if is_wanted and reader.schema.column(leaf).physical_type == "INT96":
            microseconds = _timestamps(reader, group, leaf)
            is_near = np.abs(microseconds) <= _MOST_MICROSECONDS
            if not is_near.all() and (reader.metadata.created_by or "").startswith("parquet-cpp"):
                # pyarrow cannot write a far time with nanoseconds. One that seems to have some is
                # late, since 2**64 is no multiple of 1000. Both sides here wrap around alike.
                nanoseconds = _timestamps(open_reader("ns"), group, leaf)
                is_late = ~is_near & (nanoseconds != microseconds * 1000)
                is_late &= microseconds < _MICROSECONDS_LATE  # only times before 1970 can be
                if is_late.any():
                    counted_back.add(name)
                on_time = microseconds - is_late * _MICROSECONDS_LATE
                is_near = np.abs(on_time) <= _MOST_MICROSECONDS
            leaves.append((leaf, name, is_near))
    far = {name for _, name, is_near in leaves if not is_near.all()}

    unreadable = far & counted_back
    if unreadable:
        raise SourceError(
            f"column {min(unreadable)!r} of {file_name} has dates outside the years 1677 to 2262, "
            "and times before 1970 that an older pyarrow wrote wrongly. Write it from its source "
            "without INT96, or leave it out with columns=."
        )

    # Microseconds must lose nothing of the other times in such a column.
    for leaf, name, is_near in leaves:
        if name not in far:
            continue
        nanoseconds = _timestamps(open_reader("ns"), group, leaf)[is_near]
        if (nanoseconds % 1000).any():
            raise SourceError(
                f"column {name!r} of {file_name} has times with nanoseconds, and also dates "
                "outside the years 1677 to 2262, and no type holds both. Write it in "
                "microseconds, or leave it out with columns=."
            )
    return far


def _timestamps(reader: Any, group: int, leaf: int) -> np.ndarray:
    """The timestamps of one leaf of the schema as integers, without its nulls."""
    table = reader.reader.read_row_group(group, [leaf], use_threads=False)
    array = table[0].combine_chunks()

    # The leaf comes within the lists and the structs that lead to it, each with that one field.
    while not pa.types.is_timestamp(array.type):
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.flatten()
    integers: np.ndarray = array.drop_null().cast("int64").to_numpy()
    return integers
