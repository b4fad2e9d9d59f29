"""`Lazy`: an array whose values are read only when they are needed."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from hostglobal.base.errors import array_type
from hostglobal.data.lazy import reading
from hostglobal.data.lazy.pieces import Piece, Request, Slab, stack_of
from hostglobal.data.lazy.readable import Readable, Wrapped

_SAMPLED_VALUES = 8

# Those of numpy's methods that only read. Any other would edit a copy, which is then lost.
_READING_METHODS = frozenset({
    "all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumprod", "cumsum",
    "dot", "flatten", "item", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat",
    "reshape", "round", "squeeze", "std", "sum", "swapaxes", "take", "tobytes", "tolist",
    "transpose", "var", "view",
})  # fmt: skip


class Lazy(NDArrayOperatorsMixin):
    """An array that is read as late as possible, and then only in part.

    A source or a transform may give one in place of any array. A loader reads only the blocks of it
    that this host's devices hold, and none if its partition is `"skip"`.

    Slicing gives another `Lazy`, and reads nothing; so does a list of indices for one dimension.
    `np.asarray`, arithmetic and methods such as `astype` read all of it, and give numpy's arrays.

    Args:
      array: Anything with a `shape`, a numpy `dtype` and slicing, such as an array of Zarr, h5py or
        TensorStore. It is given a tuple with a slice for each dimension. It is never copied, so
        its values must not change.

    Raises:
      SourceError: It lacks one of those.

    Example:
      >>> fields = hg.Lazy(np.zeros((100, 32, 64), np.float32))
      >>> tropics = fields[7, 12:20]
      >>> assert np.asarray(tropics).shape == (8, 64)
    """

    __slots__ = ("_piece",)

    # Until then, no example need be searched for one.
    has_been_made = False

    def __init__(self, array: Any) -> None:
        if isinstance(array, Lazy):
            piece = array._piece
        elif isinstance(array, Piece):
            piece = array
        else:
            piece = Slab.of(array if isinstance(array, Readable) else Wrapped(array))
        self._piece: Piece = piece
        Lazy.has_been_made = True

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return self._piece.shape

    @property
    def dtype(self) -> np.dtype:
        """That of its values."""
        return self._piece.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that they would take."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Lazy with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Lazy"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Lazy({array_type(self.dtype, self.shape)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (self._piece,)

    def __copy__(self) -> "Lazy":
        return self

    def __deepcopy__(self, _: object) -> "Lazy":
        return self

    def __getitem__(self, key: Any) -> Any:
        entries = _spelled_out(key, self.ndim)
        piece = None if entries is None else _indexed(self._piece, entries)
        if piece is None:
            return np.asarray(self)[key]
        return Lazy(piece)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a Lazy cannot be written to. Read it first, with np.asarray.")

    # All the rest reads.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        reading.fill(list(self._piece.requests(values)))
        return values if dtype is None else values.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" and isinstance(inputs[0], Lazy):
            return NotImplemented
        # `x += 1` gives a new array, as it gives a new number.
        if any(isinstance(output, Lazy) for output in options.get("out", ())):
            options["out"] = tuple(map(_read_if_lazy, options["out"]))
        options = {name: _read_if_lazy(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_read_if_lazy, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return np.asarray(self).T
        if name not in _READING_METHODS:
            raise AttributeError(f"a Lazy has no {name!r}. To read it as an array, use np.asarray.")
        return lambda *args, **options: getattr(np.asarray(self), name)(*args, **options)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"{self!r} is not one integer")
        return int(self)


def _read_if_lazy(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Lazy) else value


# One entry of an index. An array has the integers that it picks, and None adds a dimension.
_Entry = int | slice | np.ndarray | None


def _spelled_out(key: Any, ndim: int) -> list[_Entry] | None:
    """An index with an entry for every dimension, or None if only numpy can tell what it means."""
    given = key if isinstance(key, tuple) else (key,)
    entries: list[Any] = []
    for entry in given:
        if entry is not None and entry is not ... and not isinstance(entry, slice):
            picked = np.asarray(entry)
            if picked.dtype.kind not in "iu" or picked.ndim > 1 or not picked.size:
                return None
            entry = picked if picked.ndim else operator.index(picked)
        entries.append(entry)

    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    given_dims = sum(entry is not None for entry in entries) - len(ellipses)
    if len(ellipses) > 1 or given_dims > ndim:
        raise IndexError(f"the index {key!r} does not fit a Lazy of {ndim} dimensions")

    # numpy pairs a list with any other list or integer, and may then move its dimension.
    picks = [entry for entry in entries if isinstance(entry, int | np.ndarray)]
    if len(picks) > 1 and any(isinstance(entry, np.ndarray) for entry in picks):
        return None

    place = ellipses[0] if ellipses else len(entries)
    entries[place : place + 1] = [slice(None)] * (ndim - given_dims)
    return entries


def _indexed(piece: Piece, entries: Sequence[_Entry]) -> Piece:
    """What an index makes of a piece. It has at most one array, and then no integer."""
    cuts: list[Any] = [entry for entry in entries if entry is not None]
    for dim, (cut, size) in enumerate(zip(cuts, piece.shape)):
        if isinstance(cut, slice):
            continue
        extremes = (cut,) if isinstance(cut, int) else (cut.min(), cut.max())
        for index in extremes:
            if not -size <= index < size:
                raise IndexError(f"index {index} is outside dimension {dim}, of size {size}")

    listed_dims = [dim for dim, cut in enumerate(cuts) if isinstance(cut, np.ndarray)]
    if listed_dims:
        (dim,) = listed_dims
        members = [
            piece.cut([*cuts[:dim], index, *cuts[dim + 1 :]]) for index in cuts[dim].tolist()
        ]
        piece = stack_of(members, dim)
    else:
        piece = piece.cut(cuts)

    remaining_entries = [entry for entry in entries if not isinstance(entry, int)]
    for axis, entry in enumerate(remaining_entries):
        if entry is None:
            piece = stack_of([piece], axis)
    return piece


def requests_for(lazy: Lazy, target: np.ndarray) -> Iterator[Request]:
    """Yields what would fill an array of its shape."""
    return lazy._piece.requests(target)


def stacked(values: Sequence[Any]) -> Lazy | None:
    """As `np.stack`, but it reads nothing. None unless all are arrays of one shape and dtype."""
    if not all(isinstance(value, Lazy | np.ndarray | np.generic) for value in values):
        return None
    pieces = [Lazy(value)._piece for value in values]
    if len({(piece.shape, piece.dtype) for piece in pieces}) > 1:
        return None
    return Lazy(stack_of(pieces, 0))


def sample_of(lazy: Lazy) -> np.ndarray:
    """Reads a few values that lie together. They are in the middle, since edges are often blank."""
    if not lazy.size or not lazy.shape:
        return np.asarray(lazy)
    *middle, last = (size // 2 for size in lazy.shape)
    return np.asarray(lazy[(*middle, slice(last, last + _SAMPLED_VALUES))])


def outline_of(lazy: Lazy) -> list[Any]:
    """JSON of where its values lie in their readables, though not in which. It reads nothing."""

    def places_of(piece: Piece) -> list[Any]:
        if isinstance(piece, Slab):
            return [[indices.start, indices.stop, indices.step] for indices in piece.ranges]
        return [piece.axis, *map(places_of, piece.members)]

    return [lazy.dtype.name, lazy.shape, places_of(lazy._piece)]
