"""`Padder`: rows of any length, as arrays whose width every host agrees on.

The user writes a `Pad` (pad.py), and a `Padder` applies all those of one stream. A host first
pads to the least length that fits its own rows (`Padder.dense`), and reports that. The verdict has
the largest of the hosts' lengths, and a host below it widens its leaves (`Padder.resized`).

`ragged_rows.py` does the work on one leaf. For padding that adds rows, see `padding_rows.py`.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.keys import Keys, node_at, replaced, rule_at
from hostglobal.arrays.plan.partitions import is_lifted, split_of, to_spec
from hostglobal.arrays.plan.rules import Branch
from hostglobal.base.dtypes import as_array
from hostglobal.base.errors import ConfigError, PartitionError, SourceError, nearest_multiples
from hostglobal.stream.pad import Pad
from hostglobal.stream.ragged_rows import LeafPadding, NameRow, RaggedRows, filled

Lengths = tuple[int, ...]  # one for each `Pad`


class Ragged(NamedTuple):
    """What padding found in a host's batch."""

    values: int  # how many are not padding, counted in dimensions 0 and 1
    untyped_leaves: frozenset[str]  # the paths of the leaves that are made of Python numbers alone
    blank: frozenset[str]  # of those whose rows are all `[]`, and so say nothing of their form


class PaddedTo(NamedTuple):
    """The lengths that one leaf may have."""

    lengths: tuple[int, ...]
    is_left: bool
    is_first: bool  # whether its `Pad` is the one whose length a `Budget` fixes


class Padder:
    """The `Pad`s of one stream.

    Under a `Budget`, the order of the rows fixes the length of the first `Pad` at each step. The
    methods take that as `fixed_length`, which is otherwise None.

    Attributes:
      keys: Those that lead to each padded leaf.
      varies: Whether any `Pad` has a choice of lengths.
    """

    def __init__(self, pads: Sequence[Pad], lifter: Lifter) -> None:
        self._pads = pads
        self._lifter = lifter
        self._shortest = tuple(pad._lengths[0] for pad in pads)
        self._longest = tuple(pad._lengths[-1] for pad in pads)
        self.varies = self._shortest != self._longest

        self._paddings: dict[Keys, LeafPadding] = {}
        for pad_index, pad in enumerate(pads):
            for keys, value in pad._values.items():
                if keys in self._paddings:
                    raise ConfigError(f"pad names {'.'.join(keys)} twice. Give it to one Pad.")
                self._paddings[keys] = LeafPadding(pad_index, value, is_left=pad._side == "left")
                self._check_partition(keys, pad._lengths)
        self.keys = frozenset(self._paddings)

        # Every step needs this several times, and a stream has few treedefs.
        by_index = functools.partial(_by_leaf_index, self._paddings)
        self._paddings_by_index = functools.lru_cache(maxsize=32)(by_index)

    def __repr__(self) -> str:
        return repr(list(self._pads))

    def _check_partition(self, keys: Keys, lengths: Sequence[int]) -> None:
        """Raises unless the leaf can be lifted at each of its lengths."""
        name = ".".join(keys)
        grid = self._lifter.grid
        rule = rule_at(self._lifter.rule, keys)
        if isinstance(rule, Branch) or not is_lifted(rule):
            raise ConfigError(
                f"pad names {name}, but the partition does not lift it as one array. Give it a "
                'partition such as "batch", or leave it out of pad.'
            )

        spec = to_spec(rule, grid.axis_names, name)
        column_axes = split_of(spec, 2)[1]
        shares = grid.shares(column_axes)
        if self._lifter.holds == "blocks" and shares.crosses_hosts:
            raise ConfigError(f'pad needs whole rows of {name}. Pass holds="examples".')
        for length in lengths:
            if length % shares.count:
                raise PartitionError(
                    f"pad has the length {length} for {name}, which does not divide into the "
                    f"{shares.count} shards of its dimension 1 (over {list(column_axes)}). Use "
                    f"{nearest_multiples(length, shares.count)}."
                )

    def dense(
        self, batch: Any, name_row: NameRow = "row {}".format, fixed_length: int | None = None
    ) -> tuple[Any, Ragged]:
        """Pads a batch to the least lengths that fit its own rows.

        Returns:
          The batch with a new array for each ragged leaf, and what was found in those leaves.
        """
        leaves: dict[Keys, RaggedRows] = {}
        for keys in self._paddings:
            node, path = node_at(batch, keys)
            leaves[keys] = RaggedRows(node, path, name_row, self._lifter.x64)

        widths = self._widths_for(leaves, fixed_length)
        for keys, rows in leaves.items():
            padding = self._paddings[keys]
            batch = replaced(batch, keys, rows.padded(widths[padding.pad_index], padding))

        return batch, Ragged(
            values=sum(sum(rows.lengths) for rows in leaves.values()),
            untyped_leaves=frozenset(rows.path for rows in leaves.values() if rows.is_untyped),
            blank=frozenset(rows.path for rows in leaves.values() if rows.is_blank),
        )

    def _widths_for(self, leaves: Mapping[Keys, RaggedRows], fixed_length: int | None) -> list[int]:
        """For each `Pad`, the least of its lengths that fits every row of its leaves."""
        needed = [0] * len(self._pads)
        if fixed_length is not None:
            needed[0] = fixed_length

        for keys, rows in leaves.items():
            pad_index = self._paddings[keys].pad_index
            if pad_index == 0 and fixed_length is not None and rows.longest > fixed_length:
                raise SourceError(
                    f"{self._describe_longest(rows)}, but the Budget had put that in the bucket "
                    f"of {fixed_length}. Its `by` must give each row's length after the "
                    "transform, or more."
                )
            if rows.longest > self._longest[pad_index]:
                raise SourceError(
                    f"{self._describe_longest(rows)}, but the longest of pad's lengths is "
                    f"{self._longest[pad_index]}. Add a longer one, or cut the row."
                )
            needed[pad_index] = max(needed[pad_index], rows.longest)
        return [pad._shortest_that_fits(length) for pad, length in zip(self._pads, needed)]

    def _describe_longest(self, rows: RaggedRows) -> str:
        return (
            f"on host {self._lifter.host}, {rows.path} has length {rows.longest} at "
            f"{rows.name_longest()}"
        )

    def choices(self) -> dict[Keys, PaddedTo]:
        """What each padded leaf may be padded to, by its keys."""
        choices = {}
        for keys, padding in self._paddings.items():
            lengths = tuple(self._pads[padding.pad_index]._lengths)
            choices[keys] = PaddedTo(lengths, padding.is_left, is_first=padding.pad_index == 0)
        return choices

    def fills(self, treedef: PyTreeDef) -> dict[int, Any]:
        """What each padded leaf is padded with, by its index among the leaves."""
        paddings = self._paddings_by_index(treedef)
        return {index: padding.value for index, padding in paddings.items()}

    def lengths_of(self, leaves: Sequence[Any], treedef: PyTreeDef) -> Lengths:
        """The lengths that a batch has been padded to."""
        lengths = [0] * len(self._pads)
        for index, padding in self._paddings_by_index(treedef).items():
            lengths[padding.pad_index] = leaves[index].shape[1]
        return tuple(lengths)

    def shortest(self, fixed_length: int | None = None) -> Lengths:
        """The shortest lengths that a batch may have."""
        if fixed_length is None:
            return self._shortest
        return (fixed_length, *self._shortest[1:])

    def longest(self, fixed_length: int | None = None) -> Lengths:
        """The longest lengths that a batch may have."""
        if fixed_length is None:
            return self._longest
        return (fixed_length, *self._longest[1:])

    def every_choice(self, fixed_length: int | None) -> Iterator[Lengths]:
        """Every combination of lengths that a batch may have."""
        choices = [pad._lengths for pad in self._pads]
        if fixed_length is not None:
            choices[0] = [fixed_length]
        return itertools.product(*choices)

    def resized(
        self,
        leaves: Sequence[Any],
        treedef: PyTreeDef,
        lengths: Lengths,
        *,
        only_shapes: bool = False,
    ) -> list[Any]:
        """A batch's leaves, with the padded ones at other lengths.

        An array can only be widened, unless it has no rows. One that has its length already is not
        copied. With `only_shapes`, each padded leaf becomes a `ShapeDtypeStruct`.
        """
        resized = list(leaves)
        for index, padding in self._paddings_by_index(treedef).items():
            leaf = leaves[index]
            width = lengths[padding.pad_index]
            shape = (leaf.shape[0], width, *leaf.shape[2:])
            if only_shapes:
                sharding = getattr(leaf, "sharding", None)
                resized[index] = jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)
            elif shape != leaf.shape:
                resized[index] = filled(shape, leaf.dtype, padding.value)
                if len(leaf):
                    resized[index][:, padding.columns(leaf.shape[1], width)] = leaf
        return resized


def _by_leaf_index(
    paddings: Mapping[Keys, LeafPadding], treedef: PyTreeDef
) -> dict[int, LeafPadding]:
    """The same paddings, by each leaf's index in a flattened batch."""
    # In a batch whose every leaf holds its own index, the keys lead to the answer.
    numbered = treedef.unflatten([np.array([index]) for index in range(treedef.num_leaves)])
    by_index = {}
    for keys, padding in paddings.items():
        leaf, _ = node_at(numbered, keys)
        by_index[int(leaf[0])] = padding
    return by_index


def pads_in(pad: Any) -> list[Pad]:
    """A stream's `pad` argument, as a list."""
    if pad is None:
        return []
    pads = list(pad) if isinstance(pad, list | tuple) else [pad]
    if not all(isinstance(item, Pad) for item in pads):
        raise ConfigError(f"pad must be an hg.Pad or a list of them, but is {pad!r:.80}.")
    return pads


def padder_for(pad: Any, lifter: Lifter, check: str) -> Padder | None:
    """The `Padder` for a stream's `pad` argument, or None if that has no `Pad`."""
    pads = pads_in(pad)
    if not pads:
        return None
    padder = Padder(pads, lifter)
    if padder.varies and check == "none" and len(lifter.grid.hosts) > 1:
        raise ConfigError(
            'pad has several lengths, and hosts must agree on one, which check="none" forbids. '
            'Pass check="shapes", or give one length.'
        )
    return padder


def at_longest(examples: Iterator[Any], pads: Sequence[Pad]) -> Any:
    """The first example, with the shapes that its ragged leaves have at the longest lengths.

    It reads on while a leaf has only been `[]`, which says nothing of its form.
    """
    blank_leaves: dict[Keys, Pad] = {}
    for pad in pads:
        blank_leaves.update(dict.fromkeys(pad._values, pad))

    first = next(examples)
    with_shapes = first
    for example in itertools.chain([first], examples):
        for keys, pad in list(blank_leaves.items()):
            node, path = node_at(example, keys)
            row = as_array(node, path)
            struct = jax.ShapeDtypeStruct((pad._lengths[-1], *row.shape[1:]), row.dtype)
            with_shapes = replaced(with_shapes, keys, struct)
            if row.shape != (0,):
                del blank_leaves[keys]
        if not blank_leaves:
            break
    return with_shapes
