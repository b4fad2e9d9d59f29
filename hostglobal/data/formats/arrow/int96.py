"""Parquet's INT96 timestamps, as Spark, Hive and Impala write them.

pyarrow reads them as 64 bits of nanoseconds, which wrap around outside the years 1677 to 2262.
A column that has such a date in a row group is read as microseconds there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.arrow.library import pa

# From 1970, either way, for a time that 64 bits of nanoseconds can hold.
_MOST_MICROSECONDS = (1 << 63) // 1000 - 1


def far_columns(
    open_reader: Callable[[str], Any], group: int, columns: Sequence[str] | None, file_name: str
) -> set[str]:
    """Those of `columns` that need microseconds. `open_reader` takes the unit to read INT96 in."""
    reader = open_reader("us")
    leaves = []  # the number of each leaf of timestamps, its column, and which of them are near
    for leaf, path in enumerate(reader.reader.column_paths):
        name = path[0]
        is_wanted = columns is None or name in columns
        if is_wanted and reader.schema.column(leaf).physical_type == "INT96":
            is_near = np.abs(_timestamps(reader, group, leaf)) <= _MOST_MICROSECONDS
            leaves.append((leaf, name, is_near))
    far = {name for _, name, is_near in leaves if not is_near.all()}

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
