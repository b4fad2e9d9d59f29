"""`Readable`: the stored array behind a `Lazy`."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hostglobal.base.dtypes import convert
from hostglobal.base.errors import SourceError
from hostglobal.base.extras import is_a

# A range for each dimension. Those that a readable is given ascend, and none is empty.
Selection = tuple[range, ...]


class UnsendableLazyError(Exception):
    """A `Lazy` wraps something that cannot be pickled, such as an open file. The host reads it."""


class Readable(abc.ABC):
    """An array of which any selection can be read. Several threads may read it at once.

    Requests to readables that are equal are made together.

    Attributes:
      shape: Of the whole array.
      dtype: Of what `read` gives.
      name: What errors and `explain` call it.
      chunks: The shape of the least that can be fetched, if it is stored in chunks.
      waits_for_store: Whether a read mostly waits. Such readables are read side by side.
      reads_many: Whether one call of `read` had best be given all of a task's selections, as when
        it can fetch them at once. Otherwise each call has one.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    name: str
    chunks: tuple[int, ...] | None = None
    waits_for_store = False
    reads_many = True

    @abc.abstractmethod
    def read(self, selections: Sequence[Selection]) -> Iterable[np.ndarray]:
        """Gives the values of each selection, with all dimensions. They are only copied from.

        The selections are distinct, and in order of where they start.
        """

    def stored_bytes(self, selections: Sequence[Selection]) -> int | None:
        """About how many bytes reading these would fetch, if `chunks` does not tell."""
        return None


class Wrapped(Readable):
    """A user's array, which is only ever indexed with a slice for each dimension."""

    reads_many = False

    def __init__(self, array: Any) -> None:
        self.name = f"the {type(array).__name__} in a Lazy"
        try:
            self.shape = tuple(int(size) for size in array.shape)
            # TensorStore has dtypes of its own.
            self.dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
            is_sliceable = hasattr(array, "__getitem__")
        except (AttributeError, TypeError):
            is_sliceable = False
        if not is_sliceable:
            raise SourceError(
                f"hg.Lazy needs an array with a shape, a numpy dtype and slicing, but was given a "
                f"{type(array).__name__}. Pass one variable of a Zarr or HDF5 file, for example."
            )

        self.given = array
        self.chunks = _chunks_of(array, len(self.shape))

    def read(self, selections: Sequence[Selection]) -> Iterable[np.ndarray]:
        array = self.given
        # A slice of a TensorStore keeps the indices that it had in the whole.
        if is_a(array, "tensorstore", "TensorStore") and self.shape:
            array = array.translate_to[0]

        for selection in selections:
            values = array[as_slices(selection)]
            if np.ma.is_masked(values):
                raise SourceError(
                    f"{self.name} gave masked values, which JAX cannot mask. Wrap an array that "
                    "fills them in, or open the file with hg.sources.xarray, which gives NaN."
                )
            yield convert(values)

    # A source may wrap one array anew for each example.

    def __eq__(self, other: object) -> bool:
        return type(other) is Wrapped and other.given is self.given

    def __hash__(self) -> int:
        return id(self.given)


def as_slices(selection: Selection) -> tuple[slice, ...]:
    """The same as slices, with no step where it is 1, and no stop past the last index."""
    slices = []
    for indices in selection:
        step = indices.step if len(indices) > 1 and indices.step > 1 else None
        slices.append(slice(indices[0], indices[-1] + 1, step))
    return tuple(slices)


def _chunks_of(array: Any, ndim: int) -> tuple[int, ...] | None:
    """The shape of a chunk, as Zarr and h5py state it."""
    chunks = getattr(array, "chunks", None)
    is_a_shape = isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)
    if chunks is None or not is_a_shape or len(chunks) != ndim:
        return None
    return tuple(chunks)
