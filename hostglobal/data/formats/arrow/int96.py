"""Parquet's INT96 timestamps, as Spark, Hive and Impala write them.

pyarrow reads them as 64 bits of nanoseconds, which wrap around outside the years 1677 to 2262.
A column that has such a date in a row group is read as microseconds there.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError

_MOST_MICROSECONDS = (1 << 63) // 1000 - 1


def far_columns(
    open_reader: Callable[[str], Any], group: int, columns: Sequence[str] | None, file_name: str
) -> set[str]:
    """Those of `columns` that need microseconds. `open_reader` takes the unit to read INT96 in."""
    reader = open_reader("us")
    leaves = [
        (leaf, name, np.abs(_counts(reader, group, leaf)) <= _MOST_MICROSECONDS)
        for leaf, (name, *_) in enumerate(reader.reader.column_paths)
        if (columns is None or name in columns)
        and reader.schema.column(leaf).physical_type == "INT96"
    ]
    far = {name for _, name, is_near in leaves if not is_near.all()}
    for leaf, name, is_near in leaves:
        if name in far and (_counts(open_reader("ns"), group, leaf)[is_near] % 1000).any():
            raise SourceError(
                f"column {name!r} of {file_name} has times with nanoseconds, and also dates "
                "outside the years 1677 to 2262, and no type holds both. Write it in "
                "microseconds, or leave it out with columns=."
            )
    return far


def _counts(reader: Any, group: int, leaf: int) -> np.ndarray:
    """The timestamps of one leaf of the schema as integers, without its nulls."""
    types = sys.modules["pyarrow"].types
    array = reader.reader.read_row_group(group, [leaf], use_threads=False)[0].combine_chunks()
    while not types.is_timestamp(array.type):
        array = array.flatten()[0] if types.is_struct(array.type) else array.flatten()
    counts: np.ndarray = array.drop_null().cast("int64").to_numpy()
    return counts
