"""What a wrapped iterator's state remembers of its last batch, in order to notice other data.

Such a state is often only a count of batches. It restores without complaint over another batch
size, shard or shuffle, and then skips some examples and repeats others. So a state also has a
`Summary` of the last batch before it, and a restore reads that batch again and compares.

Taking a `Sample` is all that happens on each step. It is digested only when a state is asked for.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.partitions import row_axes
from hostglobal.base.digest import digest_of
from hostglobal.stream.agreement import variety

_SAMPLED_VALUES = 32
_MANY_ROWS = 8  # distinct ones, which another batch does not have in the same order by chance


class Summary(NamedTuple):
    """A batch as a state has it. Leaves have no names here, so renaming one is no change."""

    rows: int | None  # on this host; None if no lifted leaf has any
    digests: list[str]  # of each sampled leaf


@dataclasses.dataclass
class Sample:
    """A copy of a few values from each lifted leaf of a batch."""

    treedef: PyTreeDef
    values: list[Any]  # for each leaf, a flat array; or the leaf itself, if it is not lifted
    shapes: list[tuple[int, ...]]  # () for a leaf that is not lifted
    padded: Collection[int]  # the leaves that `Pad` made, whose values depend on its arguments

    @classmethod
    def of(cls, leaves: Sequence[Any], treedef: PyTreeDef, padded: Collection[int]) -> "Sample":
        """Samples a batch, whose arrays may then be reused."""
        values = list(leaves)
        shapes: list[tuple[int, ...]] = [()] * len(leaves)
        for index, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray:
                # The spacing is odd, so that it seldom falls on the same column of each row.
                spacing = (leaf.size // _SAMPLED_VALUES) | 1
                values[index] = leaf.flat[::spacing]
                shapes[index] = leaf.shape
        return cls(treedef=treedef, values=values, shapes=shapes, padded=padded)

    def summary(self, lifter: Lifter) -> Summary:
        """The sample as a state has it."""
        row_counts = self.row_counts(lifter)
        rows = row_counts[0] if row_counts else None
        return Summary(rows=rows, digests=list(self.digests(lifter).values()))

    def row_counts(self, lifter: Lifter) -> list[int]:
        """The rows of each leaf that holds examples."""
        return [self.shapes[index][0] for index in self._leaves_with_rows(lifter)]

    def digests(self, lifter: Lifter) -> dict[int, str]:
        """A digest of each leaf that holds examples, by its index among the leaves."""
        return {
            index: digest_of(repr(self.values[index].tolist()))
            for index in self._leaves_with_rows(lifter)
            if index not in self.padded
        }

    def _leaves_with_rows(self, lifter: Lifter) -> list[int]:
        """The indices of the leaves that are split by rows, or else of all that have rows."""
        partitions = lifter.partitions(self.values, self.treedef)
        with_rows = [index for index, shape in enumerate(self.shapes) if shape]
        split_by_rows = []
        for index in with_rows:
            _, partition = partitions[index]
            if row_axes(partition, lifter.grid.axis_names):
                split_by_rows.append(index)
        return split_by_rows if split_by_rows else with_rows


def names_examples(leaf: np.ndarray) -> bool:
    """Whether a leaf is so varied that a batch with the same values has the same examples."""
    if variety.is_constant(leaf) or variety.is_layout(leaf):
        return False
    distinct_rows = len(set(variety.row_hashes(leaf)))
    return distinct_rows >= min(len(leaf), _MANY_ROWS)
