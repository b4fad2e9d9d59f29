"""`Pad`: rows of any length, as arrays whose width every host agrees on.

A host pads to the least length that fits its own rows, and widens that once it knows its peers'.
"""

import bisect
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal import arguments
from hostglobal.arrays import buffers
from hostglobal.arrays.dtypes import as_array, common_dtype, device_dtype
from hostglobal.arrays.lifter import Lifter
from hostglobal.errors import (
    ConfigError,
    DtypeError,
    PartitionError,
    SourceError,
    array_type,
    nearest_multiples,
    suggest,
)
from hostglobal.plan import trees
from hostglobal.plan.partitions import is_lifted, split_of, to_spec
from hostglobal.plan.rules import Branch, Rule

Keys = tuple[str, ...]  # from a batch to one of its leaves
Lengths = tuple[int, ...]  # one for each `Pad`
Name = Callable[[int], str]  # what errors call a row
_LONGEST = 1 << 31


class Pad:
    """Pads dimension 1 of some leaves to the least of `lengths` that fits every host's rows.

    Args:
      values: For each leaf, by its key, the number to pad with. Nest it as the batch is nested.
      lengths: The widths that a batch may have. Each makes `jit` compile once.
      side: `"right"` or `"left"`.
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


class _Leaf(NamedTuple):
    pad: int
    value: Any
    is_left: bool


class Padder:
    """The `Pad`s of one stream."""

    def __init__(self, pads: Sequence[Pad], lifter: Lifter) -> None:
        self._pads, self._lifter = pads, lifter
        self.longest = tuple(pad._lengths[-1] for pad in pads)
        self.varies = any(len(pad._lengths) > 1 for pad in pads)
        self._leaves: dict[Keys, _Leaf] = {}
        for number, pad in enumerate(pads):
            for keys, value in pad._values.items():
                if keys in self._leaves:
                    raise ConfigError(f"pad names {'.'.join(keys)} twice. Give it to one Pad.")
                self._leaves[keys] = _Leaf(number, value, pad._side == "left")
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

    def dense(self, batch: Any, name: Name = "row {}".format) -> tuple[Any, Ragged]:
        """`batch` with new arrays for its ragged leaves."""
        found: dict[Keys, _Rows] = {}
        for keys in self._leaves:
            found[keys] = _Rows(*_node_at(batch, keys), name, self._lifter.x64)
        longest = [0] * len(self._pads)
        for keys, rows in found.items():
            pad = self._leaves[keys].pad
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
            batch = _replaced(batch, keys, rows.padded(widths[leaf.pad], leaf))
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

    def shortest(self) -> Lengths:
        return tuple(pad._lengths[0] for pad in self._pads)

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
            shape = (len(old), lengths[leaf.pad], *old.shape[2:])
            if only_shapes:
                resized[place] = jax.ShapeDtypeStruct(shape, old.dtype)
            elif shape != old.shape:
                resized[place] = new = _filled(shape, old.dtype, leaf.value)
                if len(old):
                    new[:, _columns(old.shape[1], shape[1], leaf)] = old
        return resized


def padder_for(pad: Any, lifter: Lifter, check: str) -> Padder | None:
    pads = list(pad) if isinstance(pad, list | tuple) else [] if pad is None else [pad]
    if not all(isinstance(each, Pad) for each in pads):
        raise ConfigError(f"pad must be an hg.Pad or a list of them, but is {pad!r:.80}.")
    padder = Padder(pads, lifter) if pads else None
    if padder and padder.varies and check == "none" and len(lifter.grid.hosts) > 1:
        raise ConfigError(
            'pad has several lengths, and hosts must agree on one, which check="none" forbids. '
            'Pass check="shapes", or give one length.'
        )
    return padder


def at_longest(example: Any, pads: Sequence[Pad]) -> Any:
    """One example, with the shapes that its ragged leaves have at the longest lengths."""
    for pad in pads:
        for keys in pad._values:
            row = as_array(*_node_at(example, keys))
            struct = jax.ShapeDtypeStruct((pad._lengths[-1], *row.shape[1:]), row.dtype)
            example = _replaced(example, keys, struct)
    return example


class _Rows:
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

    def padded(self, width: int, leaf: _Leaf) -> np.ndarray:
        dtype = np.asarray(leaf.value).dtype if self._dtype is None else self._dtype
        device_dtype(dtype, True, self.path)
        if not _holds(dtype, leaf.value):
            raise DtypeError(
                f"{self.path} is {dtype}, which cannot hold its padding, {leaf.value!r}. Cast it "
                "to another dtype, or pad with another value."
            )
        padded = _filled((len(self.lengths), width, *self._rest), dtype, leaf.value)
        if self._whole is not None and len(padded):
            padded[:, _columns(self._whole.shape[1], width, leaf)] = self._whole
        for target, row, length in zip(padded, self._rows, self.lengths):
            if length:
                target[_columns(length, width, leaf)] = row
        return padded


def _as_row(row: Any, path: str) -> np.ndarray:
    return row if type(row) is np.ndarray else as_array(row, path)


@functools.lru_cache(maxsize=256)
def _holds(dtype: np.dtype, value: Any) -> bool:
    with np.errstate(all="ignore"):
        stored = np.asarray(value).astype(dtype)
    is_exact = dtype.kind in "biu"
    return bool(stored == value if is_exact else np.isfinite(stored) == np.isfinite(value))


def _columns(length: int, width: int, leaf: _Leaf) -> slice:
    return slice(width - length, width) if leaf.is_left else slice(length)


def _filled(shape: tuple[int, ...], dtype: np.dtype, value: Any) -> np.ndarray:
    array = buffers.empty(shape, dtype)
    array[...] = value
    return array


def _step(node: Any, key: str, path: str) -> tuple[list[trees.Child], PyTreeDef, int]:
    """A node's children, its structure, and which child has that key."""
    children, treedef = ([], None) if trees.is_leaf(node) else trees.children(node)
    keys = [str(child.key) for child in children]
    if treedef is None or key not in keys:
        raise PartitionError(f"pad names the key {key!r}, which {path} lacks. {suggest(key, keys)}")
    return children, treedef, keys.index(key)


def _node_at(node: Any, keys: Keys) -> tuple[Any, str]:
    path = "batch"
    for key in keys:
        children, _, place = _step(node, key, path)
        node, path = children[place].node, path + children[place].step
    return node, path


def _replaced(node: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    if type(node) is dict and keys[0] in node:
        return node | {keys[0]: _replaced(node[keys[0]], keys[1:], value)}
    children, treedef, place = _step(node, keys[0], "batch")
    nodes = [child.node for child in children]
    nodes[place] = _replaced(nodes[place], keys[1:], value)
    return treedef.unflatten(nodes)


def _places(leaves: Mapping[Keys, _Leaf], treedef: PyTreeDef) -> dict[int, _Leaf]:
    numbered = treedef.unflatten([np.array([i]) for i in range(treedef.num_leaves)])
    return {int(_node_at(numbered, keys)[0][0]): leaf for keys, leaf in leaves.items()}
