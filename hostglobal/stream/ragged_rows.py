"""The rows of one ragged leaf, as one array."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.dtypes import as_array, common_dtype, device_dtype
from hostglobal.base.errors import DtypeError, SourceError, array_type

Name = Callable[[int], str]  # what errors call a row


class Padded(NamedTuple):
    """How a leaf is padded."""

    pad: int  # the number of its `Pad`
    value: Any
    is_left: bool


class RaggedRows:
    """One leaf's rows, which must be alike but for their lengths."""

    def __init__(self, node: Any, path: str, name: Name, x64: bool) -> None:
        self.path = path
        self._dtype: np.dtype | None  # None if nothing shows it
        is_objects = isinstance(node, np.ndarray) and node.dtype.hasobject
        is_listed = is_objects or isinstance(node, list | tuple)
        self._whole = None if is_listed else as_array(node, path)
        self.is_loose = is_listed and all(type(row) in (list, tuple) for row in node)
        self._rows = [_as_row(row, path) for row in node] if is_listed else []
        dimensions = [x.ndim for x in self._rows] if self._whole is None else [self._whole.ndim - 1]
        if min(dimensions, default=1) < 1:
            row = dimensions.index(min(dimensions))
            raise SourceError(
                f"{path} is a single value or a null at {name(row)}, so it has no length to pad. "
                "Give it a list, or leave it out of pad."
            )
        if self._whole is not None:
            self.lengths = [self._whole.shape[1]] * len(self._whole)
            self._dtype, self._rest = self._whole.dtype, self._whole.shape[2:]
            self.is_blank = self._whole.shape[1:] == (0,)
        else:
            self.lengths = list(map(len, self._rows))
            telling = [i for i, row in enumerate(self._rows) if row.shape != (0,)]
            self.is_blank = not telling
            typed = [i for i, row in enumerate(node) if hasattr(row, "dtype")]
            self._settle(telling or typed[:1], node, name, x64)
        self.longest = max(self.lengths, default=0)

    def _settle(self, telling: list[int], given: Any, name: Name, x64: bool) -> None:
        """Finds the dtype and the further dimensions."""
        forms = {(self._rows[i].dtype, self._rows[i].shape[1:]): i for i in reversed(telling)}
        self._dtype, self._rest = next(iter(forms), (None, ()))
        if len(forms) < 2:
            return
        kinds = {(self._rows[i].dtype, type(given[i]) in (list, tuple)) for i in telling}
        common = common_dtype({(device_dtype(d, x64, self.path).name, loose) for d, loose in kinds})
        if common is None or len({rest for _, rest in forms}) > 1:
            first, other = (
                f"{array_type(self._rows[i].dtype, self._rows[i].shape)} at {name(i)}"
                for i in sorted(forms.values())[:2]
            )
            raise SourceError(
                f"the rows of {self.path} may differ only in length, but are {first}, and {other}. "
                "Make them alike."
            )
        self._dtype = np.result_type(*(dtype for dtype, _ in forms), common)

    def padded(self, width: int, leaf: Padded) -> np.ndarray:
        dtype = np.asarray(leaf.value).dtype if self._dtype is None else self._dtype
        device_dtype(dtype, True, self.path)
        if self.is_loose and not _holds(dtype, leaf.value):
            dtype = np.result_type(dtype, leaf.value)
        if not _holds(dtype, leaf.value):
            raise DtypeError(
                f"{self.path} is {dtype}, which cannot hold its padding, {leaf.value!r}. Cast it "
                "to another dtype, or pad with another value."
            )
        padded = filled((len(self.lengths), width, *self._rest), dtype, leaf.value)
        if self._whole is not None and len(padded):
            padded[:, columns_for(self._whole.shape[1], width, leaf)] = self._whole
        for target, row, length in zip(padded, self._rows, self.lengths):
            if length:
                target[columns_for(length, width, leaf)] = row
        return padded


def _as_row(row: Any, path: str) -> np.ndarray:
    return row if type(row) is np.ndarray else as_array(row, path)


@functools.lru_cache(maxsize=256)
def _holds(dtype: np.dtype, value: Any) -> bool:
    with np.errstate(all="ignore"):
        stored = np.asarray(value).astype(dtype)
    is_exact = dtype.kind in "biu"
    return bool(stored == value if is_exact else np.isfinite(stored) == np.isfinite(value))


def columns_for(length: int, width: int, leaf: Padded) -> slice:
    return slice(width - length, width) if leaf.is_left else slice(length)


def filled(shape: tuple[int, ...], dtype: np.dtype, value: Any) -> np.ndarray:
    array = buffers.empty(shape, dtype)
    array[...] = value
    return array
