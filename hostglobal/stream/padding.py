"""`Pad`: rows of any length, as arrays whose width every host agrees on.

A host pads to the least length that fits its own rows, and widens that once it knows its peers'.
"""

import bisect
import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.keys import Keys, node_at, replaced
from hostglobal.arrays.plan.partitions import is_lifted, split_of, to_spec
from hostglobal.arrays.plan.rules import Branch, Rule
from hostglobal.base import arguments
from hostglobal.base.dtypes import as_array
from hostglobal.base.errors import ConfigError, PartitionError, SourceError, nearest_multiples
from hostglobal.stream.ragged_rows import Name, Padded, RaggedRows, columns_for, filled

Lengths = tuple[int, ...]  # one for each `Pad`
_LONGEST = 1 << 31


class Pad:
    """Pads dimension 1 of some leaves, to the shortest of `lengths` that fits on every host.

    Args:
      values: For each leaf, by its key, the number to pad with. Nest it as the batch is nested.
      lengths: The lengths that a batch may have. `jit` compiles once for each.
      side: Where the padding goes: `"right"` or `"left"`.

    Raises:
      ConfigError: An argument is invalid.

    Example:
      >>> pad = hg.Pad({"tokens": 0, "loss_mask": False}, lengths=(128, 512, 2048))
    """

    def __init__(
        self, values: Mapping[Any, Any], *, lengths: int | Iterable[int], side: str = "right"
    ) -> None:
        arguments.one_of("side", side, ("right", "left"))
        given = list(lengths) if isinstance(lengths, Iterable) else [lengths]
        if not given:
            raise ConfigError("lengths is empty. Give at least one, as in lengths=(128, 512).")
        checked = {arguments.whole_number("a length", n, least=1, most=_LONGEST) for n in given}
        self._values = dict(_values_in(values, ()))
        self._lengths, self._side = sorted(checked), side

    def __repr__(self) -> str:
        values = {".".join(keys): value for keys, value in sorted(self._values.items())}
        return f"Pad({values}, lengths={self._lengths}, side={self._side!r})"


def _values_in(values: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(values, Mapping) and values:
        for key, value in values.items():
            yield from _values_in(value, (*keys, str(key)))
    elif keys and isinstance(values, numbers.Number | np.bool_):
        yield keys, values.item() if isinstance(values, np.generic) else values
    else:
        raise ConfigError(
            f'Pad needs a number for each leaf, as in {{"tokens": 0}}, but has {values!r:.80}'
            + f" for {'.'.join(keys)}" * bool(keys)
            + "."
        )


class Ragged(NamedTuple):
    """What padding found in a host's batch."""

    values: int  # how many are not padding, counted in dimensions 0 and 1
    loose: frozenset[str]  # the leaves made of Python numbers alone
    blank: frozenset[str]  # those whose rows are all `[]`, and so say nothing of their form


class Padder:
    """The `Pad`s of one stream."""

    def __init__(self, pads: Sequence[Pad], lifter: Lifter) -> None:
        self._pads, self._lifter = pads, lifter
        self.longest = tuple(pad._lengths[-1] for pad in pads)
        self.varies = any(len(pad._lengths) > 1 for pad in pads)
        self._leaves: dict[Keys, Padded] = {}
        for number, pad in enumerate(pads):
            for keys, value in pad._values.items():
                if keys in self._leaves:
                    raise ConfigError(f"pad names {'.'.join(keys)} twice. Give it to one Pad.")
                self._leaves[keys] = Padded(number, value, pad._side == "left")
                self._check_partition(keys, pad._lengths)
        self.keys = frozenset(self._leaves)
        self._places = functools.lru_cache(maxsize=32)(functools.partial(_places, self._leaves))

    def __repr__(self) -> str:
        return repr(list(self._pads))

    def _check_partition(self, keys: Keys, lengths: Sequence[int]) -> None:
        rule: Rule = self._lifter.rule
        name, grid = ".".join(keys), self._lifter.grid
        for key in keys:
            if isinstance(rule, Branch):
                entries = {str(each): part for each, part in rule.entries}
                rule = entries.get(key, entries.get("*"))
        if isinstance(rule, Branch) or not is_lifted(rule):
            raise ConfigError(
                f"pad names {name}, but the partition does not lift it as one array. Give it a "
                'partition such as "batch", or leave it out of pad.'
            )
        axes = split_of(to_spec(rule, grid.axis_names, name), 2)[1]
        shares = grid.shares(axes)
        if self._lifter.holds == "blocks" and shares.crosses_hosts:
            raise ConfigError(f'pad needs whole rows of {name}. Pass holds="examples".')
        for length in lengths:
            if length % shares.count:
                raise PartitionError(
                    f"pad has the length {length} for {name}, which does not divide into the "
                    f"{shares.count} shards of its dimension 1 (over {list(axes)}). Use "
                    f"{nearest_multiples(length, shares.count)}."
                )

    def dense(
        self, batch: Any, name: Name = "row {}".format, length: int | None = None
    ) -> tuple[Any, Ragged]:
        """`batch` with new arrays for its ragged leaves. `length` is that of the first `Pad`."""
        found: dict[Keys, RaggedRows] = {}
        for keys in self._leaves:
            found[keys] = RaggedRows(*node_at(batch, keys), name, self._lifter.x64)
        longest = [length or 0] + [0] * (len(self._pads) - 1)
        for keys, rows in found.items():
            pad = self._leaves[keys].pad
            if length is not None and not pad and rows.longest > length:
                raise SourceError(
                    f"on host {self._lifter.host}, {rows.path} has length {rows.longest} at "
                    f"{name(rows.lengths.index(rows.longest))}, but the Budget had put that in the "
                    f"bucket of {length}. Its `by` must give each row's length after the "
                    "transform, or more."
                )
            if rows.longest > self.longest[pad]:
                raise SourceError(
                    f"on host {self._lifter.host}, {rows.path} has length {rows.longest} at "
                    f"{name(rows.lengths.index(rows.longest))}, but the longest of pad's lengths "
                    f"is {self.longest[pad]}. Add a longer one, or cut the row."
                )
            longest[pad] = max(longest[pad], rows.longest)
        widths = [
            p._lengths[bisect.bisect_left(p._lengths, n)] for p, n in zip(self._pads, longest)
        ]
        for keys, rows in found.items():
            leaf = self._leaves[keys]
            batch = replaced(batch, keys, rows.padded(widths[leaf.pad], leaf))
        return batch, Ragged(
            sum(sum(rows.lengths) for rows in found.values()),
            frozenset(rows.path for rows in found.values() if rows.is_loose),
            frozenset(rows.path for rows in found.values() if rows.is_blank),
        )

    def fills(self, treedef: PyTreeDef) -> dict[int, Any]:
        """What each padded leaf is padded with, by its place among the leaves."""
        return {place: leaf.value for place, leaf in self._places(treedef).items()}

    def lengths_of(self, leaves: Sequence[Any], treedef: PyTreeDef) -> Lengths:
        widths = {leaf.pad: leaves[i].shape[1] for i, leaf in self._places(treedef).items()}
        return tuple(widths[pad] for pad in range(len(self._pads)))

    def shortest(self, first: int | None = None) -> Lengths:
        return (first or self._pads[0]._lengths[0], *(pad._lengths[0] for pad in self._pads[1:]))

    def longest_with(self, first: int | None) -> Lengths:
        return (first or self.longest[0], *self.longest[1:])

    def every_choice(self, first: int | None) -> Iterator[Lengths]:
        own, *others = (pad._lengths for pad in self._pads)
        return itertools.product([first] if first else own, *others)

    def resized(
        self,
        leaves: Sequence[Any],
        treedef: PyTreeDef,
        lengths: Lengths,
        *,
        only_shapes: bool = False,
    ) -> list[Any]:
        """Leaves can only be widened, unless they have no rows."""
        resized = list(leaves)
        for place, leaf in self._places(treedef).items():
            old = leaves[place]
            shape = (old.shape[0], lengths[leaf.pad], *old.shape[2:])
            if only_shapes:
                resized[place] = jax.ShapeDtypeStruct(
                    shape, old.dtype, sharding=getattr(old, "sharding", None)
                )
            elif shape != old.shape:
                resized[place] = new = filled(shape, old.dtype, leaf.value)
                if len(old):
                    new[:, columns_for(old.shape[1], shape[1], leaf)] = old
        return resized


def pads_in(pad: Any) -> list[Pad]:
    pads = list(pad) if isinstance(pad, list | tuple) else [] if pad is None else [pad]
    if not all(isinstance(each, Pad) for each in pads):
        raise ConfigError(f"pad must be an hg.Pad or a list of them, but is {pad!r:.80}.")
    return pads


def padder_for(pad: Any, lifter: Lifter, check: str) -> Padder | None:
    padder = Padder(pads, lifter) if (pads := pads_in(pad)) else None
    if padder and padder.varies and check == "none" and len(lifter.grid.hosts) > 1:
        raise ConfigError(
            'pad has several lengths, and hosts must agree on one, which check="none" forbids. '
            'Pass check="shapes", or give one length.'
        )
    return padder


def at_longest(examples: Iterator[Any], pads: Sequence[Pad]) -> Any:
    """The first example, with the shapes that its ragged leaves have at the longest lengths.

    It reads on while a leaf has only been `[]`, which says nothing of its form.
    """
    first = next(examples)
    blank = {keys: pad for pad in pads for keys in pad._values}
    for example in itertools.chain([first], examples):
        for keys, pad in list(blank.items()):
            row = as_array(*node_at(example, keys))
            struct = jax.ShapeDtypeStruct((pad._lengths[-1], *row.shape[1:]), row.dtype)
            first = replaced(first, keys, struct)
            if row.shape != (0,):
                del blank[keys]
        if not blank:
            break
    return first


def _places(leaves: Mapping[Keys, Padded], treedef: PyTreeDef) -> dict[int, Padded]:
    numbered = treedef.unflatten([np.array([i]) for i in range(treedef.num_leaves)])
    return {int(node_at(numbered, keys)[0][0]): leaf for keys, leaf in leaves.items()}
