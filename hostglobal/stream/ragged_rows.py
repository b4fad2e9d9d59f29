"""The rows of one ragged leaf, as one array.

`Padder` makes a `RaggedRows` of each leaf that a `Pad` names. That checks the rows and finds their
lengths. Once the lengths of all the leaves have decided the width, `padded` makes the array.

A row's *form* is its dtype and its dimensions after the first. All rows must have the same, but
`[]` has none, and fits any.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.dtypes import as_array, common_dtype, device_dtype
from hostglobal.base.errors import DtypeError, SourceError, array_type

NameRow = Callable[[int], str]  # from a row's index in the host batch, to what errors call it


class LeafPadding(NamedTuple):
    """How a leaf is padded."""

    pad_index: int  # of its `Pad`, among the stream's
    value: Any
    is_left: bool

    def columns(self, length: int, width: int) -> slice:
        """Where the values of a row of that length go, in a row of that width."""
        return slice(width - length, width) if self.is_left else slice(length)


class RaggedRows:
    """One leaf's rows, which must be alike but for their lengths.

    Args:
      node: A list, a tuple or an array of objects, with an item for each row; or an array whose
        rows have one length already.
      path: What errors call the leaf.
      name_row: What they call a row.
      x64: Whether devices keep 64-bit dtypes.

    Attributes:
      lengths: Of each row.
      longest: The largest of those.
      is_untyped: Whether the rows are lists of Python numbers alone, and so have no dtype.
      is_blank: Whether the rows are all `[]`.
    """

    def __init__(self, node: Any, path: str, name_row: NameRow, x64: bool) -> None:
        self.path = path
        self._name_row = name_row
        self._x64 = x64

        # The values are in one of these two.
        self._stacked: np.ndarray | None = None
        self._rows: list[np.ndarray] = []

        self._dtype: np.dtype | None = None  # None if nothing shows it
        self._inner_shape: tuple[int, ...] = ()  # the dimensions after the padded one

        is_object_array = isinstance(node, np.ndarray) and node.dtype.hasobject
        if is_object_array or isinstance(node, list | tuple):
            self._take_rows(node)
        else:
            self._take_stacked(as_array(node, path))
        self.longest = max(self.lengths, default=0)

    def _take_stacked(self, stacked: np.ndarray) -> None:
        if stacked.ndim < 2:
            raise self._has_no_length(row=0)
        self._stacked = stacked
        self._dtype = stacked.dtype
        self._inner_shape = stacked.shape[2:]
        self.lengths: list[int] = [stacked.shape[1]] * len(stacked)
        self.is_untyped = False
        self.is_blank = stacked.shape[1:] == (0,)

    def _take_rows(self, given_rows: Any) -> None:
        self._rows = [
            row if type(row) is np.ndarray else as_array(row, self.path) for row in given_rows
        ]
        ndims = [row.ndim for row in self._rows]
        if 0 in ndims:
            raise self._has_no_length(row=ndims.index(0))
        self.lengths = list(map(len, self._rows))
        self.is_untyped = all(type(row) in (list, tuple) for row in given_rows)

        with_form = [index for index, row in enumerate(self._rows) if row.shape != (0,)]
        self.is_blank = not with_form
        if self.is_blank:  # an empty array, unlike an empty list, still suggests a dtype
            with_dtype = [index for index, row in enumerate(given_rows) if hasattr(row, "dtype")]
            with_form = with_dtype[:1]
        if with_form:
            self._settle_form(with_form, given_rows)

    def _settle_form(self, indices: Sequence[int], given_rows: Any) -> None:
        """Sets the dtype and the inner shape from the rows at `indices`, or raises."""
        first_row_with: dict[tuple[np.dtype, tuple[int, ...]], int] = {}  # by form
        for index in reversed(indices):  # so that the first row of each form is written last
            row = self._rows[index]
            first_row_with[row.dtype, row.shape[1:]] = index
        self._dtype, self._inner_shape = next(iter(first_row_with))
        if len(first_row_with) == 1:
            return

        # Dtypes may differ if they are the same on the devices, or if the rows that differ are
        # untyped, as `[1]` is beside `[0.5]`.
        kinds = {(self._rows[i].dtype, type(given_rows[i]) in (list, tuple)) for i in indices}
        kinds_on_device = set()
        for dtype, is_untyped in kinds:
            kinds_on_device.add((device_dtype(dtype, self._x64, self.path).name, is_untyped))
        common = common_dtype(kinds_on_device)

        inner_shapes = {shape for _, shape in first_row_with}
        if common is None or len(inner_shapes) > 1:
            first, other = sorted(first_row_with.values())[:2]
            raise SourceError(
                f"the rows of {self.path} may differ only in length, but are "
                f"{self._describe(first)}, and {self._describe(other)}. Make them alike."
            )
        # No row is narrowed here, so that lifting still finds a value that does not fit.
        dtypes = [dtype for dtype, _ in first_row_with]
        self._dtype = np.result_type(*dtypes, common)

    def _describe(self, index: int) -> str:
        row = self._rows[index]
        return f"{array_type(row.dtype, row.shape)} at {self._name_row(index)}"

    def _has_no_length(self, row: int) -> SourceError:
        return SourceError(
            f"{self.path} is a single value or a null at {self._name_row(row)}, so it has no "
            "length to pad. Give it a list, or leave it out of pad."
        )

    def name_longest(self) -> str:
        """What errors call the longest row."""
        return self._name_row(self.lengths.index(self.longest))

    def padded(self, width: int, padding: LeafPadding) -> np.ndarray:
        """A new array with every row padded to `width`."""
        shape = (len(self.lengths), width, *self._inner_shape)
        padded = filled(shape, self._dtype_that_holds(padding.value), padding.value)
        if self._stacked is not None and len(padded):
            padded[:, padding.columns(self._stacked.shape[1], width)] = self._stacked
        for padded_row, row, length in zip(padded, self._rows, self.lengths):
            if length:  # `[]` would not broadcast to an inner shape
                padded_row[padding.columns(length, width)] = row
        return padded

    def _dtype_that_holds(self, value: Any) -> np.dtype:
        """The dtype of the padded array. Only untyped rows give way to the padding's value."""
        dtype = np.asarray(value).dtype if self._dtype is None else self._dtype
        _check_devices_take(dtype, self.path)
        if self.is_untyped and not _holds(dtype, value):
            dtype = np.result_type(dtype, value)
        if not _holds(dtype, value):
            raise DtypeError(
                f"{self.path} is {dtype}, which cannot hold its padding, {value!r}. Cast it "
                "to another dtype, or pad with another value."
            )
        return dtype


def _check_devices_take(dtype: np.dtype, path: str) -> None:
    """Raises lifting's own error for a dtype that no device has, such as strings."""
    device_dtype(dtype, True, path)


@functools.lru_cache(maxsize=256)
def _holds(dtype: np.dtype, value: Any) -> bool:
    """Whether a dtype can store a value: exactly, or for floats without overflow."""
    with np.errstate(all="ignore"):
        stored = np.asarray(value).astype(dtype)
    if dtype.kind in "biu":  # booleans and integers
        return bool(stored == value)
    return bool(np.isfinite(stored) == np.isfinite(value))


def filled(shape: tuple[int, ...], dtype: np.dtype, value: Any) -> np.ndarray:
    """As `np.full`, but in memory that can be lifted without another copy."""
    array = buffers.empty(shape, dtype)
    array[...] = value
    return array
