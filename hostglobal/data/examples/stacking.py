"""Keeps a transform's results by stacking them as they come, which saves a copy and a walk."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hostglobal.base import buffers
from hostglobal.data.examples.containers import Columns, Examples, Unstacked, one_by_one
from hostglobal.data.examples.copying import keep

_SCALARS = frozenset({bool, int, float, complex, str, bytes, *np.sctypeDict.values()}) - {np.void}


def keep_stacked(first: Any, rest: Iterator[Any], most: int) -> Examples | Columns:
    """As `keep`. They are stacked if each is one array, or a flat dict, and like the first."""
    is_bare = type(first) is np.ndarray
    flat, results = {0: first} if is_bare else first, itertools.chain([first], rest)
    if type(flat) is not dict or not flat or not all(map(_can_stack, flat.values())):
        return keep(results)
    columns: dict[Any, Any] = {
        key: buffers.empty((most, *x.shape), x.dtype) if type(x) is np.ndarray else Unstacked()
        for key, x in flat.items()
    }
    arrays = [(k, x.shape, x.dtype, columns[k]) for k, x in flat.items() if type(x) is np.ndarray]
    scalars = [(key, columns[key].append) for key, x in flat.items() if type(x) is not np.ndarray]

    def stacked(rows: int) -> Columns:
        return Columns(columns[0] if is_bare else columns, most).part(0, rows)

    row = -1
    for row, result in enumerate(results):
        given = {0: result} if is_bare else result
        if type(given) is dict and len(given) == len(columns):
            for key, shape, dtype, column in arrays:
                x = given.get(key)
                if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                    break
                column[row] = x
            else:
                for key, append in scalars:
                    if type(x := given.get(key)) not in _SCALARS:
                        break
                    append(x)
                else:
                    continue
        return Examples(one_by_one(stacked(row)) + keep(itertools.chain([result], results)))
    return stacked(row + 1)


def _can_stack(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.size > 0 and value.dtype.kind in "biufc"
    return type(value) in _SCALARS
