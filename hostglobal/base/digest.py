"""Short digests that are the same in every process and on every version."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest_of(data: Any) -> str:
    """A digest of JSON-able data."""
    return digest_of_json(json.dumps(data, sort_keys=True))


def digest_of_json(text: str) -> str:
    """The same, for data that is JSON already."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def stable_repr(value: Any) -> str:
    """`repr`, without the addresses that differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def digest_of_arrays(arrays: Iterable[np.ndarray]) -> str:
    """A digest of values, whatever their layout in memory. All NaNs are equal, as are zeros."""
    running = hashlib.sha256()
    for array in arrays:
        if array.dtype.kind in "fcV" and array.dtype.names is None:
            with np.errstate(invalid="ignore"):
                zero, nan = np.zeros((), array.dtype), np.array(np.nan).astype(array.dtype)
                array = np.where(array != array, nan, array + zero)
        values = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        running.update(values.reshape(-1).view(np.uint8).data)
    return running.hexdigest()[:16]
