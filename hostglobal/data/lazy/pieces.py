"""Which stored values make up a `Lazy`. Nothing here reads any.

A `Piece` is a `Slab` of one readable, or a `Stack` of other pieces. Slicing either gives another.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.data.lazy.readable import Readable, Selection

Cuts = Sequence[int | slice]  # one for each dimension, already checked against its size


class Request(NamedTuple):
    """Asks for a selection to be copied to `target`, which has the readable's dimensions."""

    readable: Readable
    selection: Selection
    target: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True)
class Slab:
    """Evenly spaced values of one readable.

    Attributes:
      readable: Which has them.
      ranges: Their indices in each of its dimensions. A range may descend, or be empty.
      kept: Those of its dimensions that are left. An integer has picked one index of each other.
    """

    readable: Readable
    ranges: tuple[range, ...]
    kept: tuple[int, ...]

    @classmethod
    def of(cls, readable: Readable) -> "Slab":
        """All of a readable."""
        dims = tuple(range(len(readable.shape)))
        return cls(readable, tuple(map(range, readable.shape)), dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.ranges[dim]) for dim in self.kept)

    @property
    def dtype(self) -> np.dtype:
        return self.readable.dtype

    def cut(self, cuts: Cuts) -> "Slab":
        ranges = list(self.ranges)
        kept = []
        for dim, cut in zip(self.kept, cuts):
            if isinstance(cut, slice):
                ranges[dim] = ranges[dim][cut]
                kept.append(dim)
            else:
                index = ranges[dim][cut]
                ranges[dim] = range(index, index + 1)
        return Slab(self.readable, tuple(ranges), tuple(kept))

    def requests(self, target: np.ndarray) -> Iterator[Request]:
        """Yields what would fill an array of its shape."""
        if not target.size:
            return

        # A readable is read in ascending order, so it is the target that is turned round.
        selection = []
        view: list[slice | None] = []
        for dim, indices in enumerate(self.ranges):
            descends = indices.step < 0
            selection.append(indices[::-1] if descends else indices)
            if dim not in self.kept:
                view.append(None)
            else:
                view.append(slice(None, None, -1 if descends else 1))
        yield Request(self.readable, tuple(selection), target[(*view, ...)])


@dataclasses.dataclass(frozen=True, slots=True)
class Stack:
    """Pieces of one shape and dtype, side by side along a new dimension, which is `axis`."""

    members: "tuple[Piece, ...]"
    axis: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def cut(self, cuts: Cuts) -> "Piece":
        own_cut = cuts[self.axis]
        cuts_before = cuts[: self.axis]
        member_cuts = [*cuts_before, *cuts[self.axis + 1 :]]
        if not isinstance(own_cut, slice):
            return self.members[own_cut].cut(member_cuts)

        members = tuple(member.cut(member_cuts) for member in self.members[own_cut])
        axis = sum(isinstance(cut, slice) for cut in cuts_before)
        shape = tuple(
            len(range(size)[cut]) for size, cut in zip(self.shape, cuts) if isinstance(cut, slice)
        )
        return Stack(members, axis, shape, self.dtype)

    def requests(self, target: np.ndarray) -> Iterator[Request]:
        """Yields what would fill an array of its shape."""
        by_member = np.moveaxis(target, self.axis, 0)
        for number, member in enumerate(self.members):
            yield from member.requests(by_member[number, ...])


Piece = Slab | Stack


def stack_of(members: Sequence[Piece], axis: int) -> Stack:
    """Stacks one or more pieces that are alike."""
    first = members[0]
    shape = (*first.shape[:axis], len(members), *first.shape[axis:])
    return Stack(tuple(members), axis, shape, first.dtype)
