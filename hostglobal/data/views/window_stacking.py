"""Makes windows of their members, which window_places.py has found.

Members that came as `Columns` are gathered column by column, and never become examples. Others are
made once for each window, and each column is stacked from them. Neither way reads a `Lazy`.

No two windows share a member, so only a value that one window repeats needs a copy.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import trees
from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.combining import Make, renumbering
from hostglobal.data.examples.containers import Columns, Examples, Unstacked, map_leaves, one_by_one
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.examples.stacking import stack_examples
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.views.window_offsets import Offsets, flag_clash


class Unmade(NamedTuple):
    """One window whose members are deferred. `rows` and `is_pad` are as in `Members`."""

    items: Any
    rows: np.ndarray
    is_pad: np.ndarray


class Stacker:
    """Stacks the windows of one view. Workers get a copy of it."""

    def __init__(self, offsets: Offsets, *, may_have_masks: bool) -> None:
        self._slots = offsets.slots
        self._flags = offsets.flags
        self._may_have_masks = may_have_masks
        anchor_slots = np.flatnonzero(offsets.held == 0)
        self._anchor_slot = int(anchor_slots[0]) if len(anchor_slots) else None

    def of_columns(self, members: Columns, rows: np.ndarray, is_pad: np.ndarray) -> Columns:
        """Several windows, each of which has a row of `rows` and of `is_pad`."""
        if not self._slots:
            windows = self._gathered(members.tree, rows)
        else:
            windows = {}
            for name, column in members.tree.items():
                if name not in self._slots:
                    anchors = rows[:, self._slot_of_unnamed(name)]
                    windows[name] = map_leaves(functools.partial(_picked, rows=anchors), column)
            for name, slots in self._slots.items():
                nulls = Unstacked([None] * members.rows) if name not in members.tree else None
                windows[name] = self._gathered(members.tree.get(name, nulls), rows[:, slots])
        return Columns(self._with_flags(windows, is_pad), len(rows))

    def of_examples(self, members: Sequence[Any], rows: np.ndarray, is_pad: np.ndarray) -> Any:
        """One window."""
        if not self._slots and not self._flags:
            return self._stacked(members, rows)

        # An example that lacks a column has a null there, as it has for a filter.
        names = dict.fromkeys(name for member in members for name in _as_dict(member))
        window = {}
        for name in names | self._slots:
            if self._slots and name not in self._slots:
                anchor = members[rows[self._slot_of_unnamed(name)]]
                if name in anchor:
                    window[name] = anchor[name]
            else:
                values = [member.get(name) for member in members]
                window[name] = self._stacked(values, rows[self._slots.get(name, slice(None))])
        return self._with_flags(window, is_pad)

    def _slot_of_unnamed(self, name: str) -> int:
        """Where offset 0 is, for a column that `size` does not name."""
        if self._anchor_slot is None:
            raise SourceError(
                f"an example of a window has the column {name!r}, which the source's first example "
                "lacks. Give every example the same columns, or add 0 to one column's offsets."
            )
        return self._anchor_slot

    def _gathered(self, column: Any, rows: np.ndarray) -> Any:
        """A column of windows, from that of their members. It may be a tree of further columns."""
        return trees.tree_map(functools.partial(self._gathered_leaf, rows=rows), column)

    def _gathered_leaf(self, leaf: Any, rows: np.ndarray) -> Any:
        if type(leaf) is Lazy:
            return Unstacked(leaf[of_window] for of_window in rows)
        if type(leaf) is not np.ndarray or leaf.dtype.kind not in "biufc":
            return Unstacked(self._stacked(leaf, of_window) for of_window in rows)

        # Numbers that are in order already only need another shape.
        if np.array_equal(rows.ravel(), np.arange(len(leaf))):
            return leaf.reshape(*rows.shape, *leaf.shape[1:])
        return leaf.take(rows, axis=0)

    def _stacked(self, values: Any, rows: np.ndarray) -> Any:
        """The values at some rows, stacked."""
        picked = Examples()
        used_rows = set()
        for row in rows.tolist():
            picked.append(copy_example(values[row]) if row in used_rows else values[row])
            used_rows.add(row)
        if self._may_have_masks and _has_masked_values(picked):
            raise _masked_error("an example of a window")
        return stack_examples(picked)

    def _with_flags(self, window: Any, is_pad: np.ndarray) -> Any:
        for flag, slots in self._flags.items():
            if flag in _as_dict(window):
                raise SourceError(flag_clash(flag))
            window[flag] = is_pad[..., slots].copy()
        return window


class StackLater:
    """The deferred work of windows: makes each one's members, and stacks them."""

    def __init__(self, stacker: Stacker, make: Make) -> None:
        self._stacker = stacker
        self._make = make

    def __call__(self, windows: Sequence[Unmade]) -> Examples:
        return Examples(self._window(row, unmade) for row, unmade in enumerate(windows))

    def _window(self, row: int, unmade: Unmade) -> Any:
        with renumbering(lambda _: row):
            members = self._make(unmade.items)
        if not isinstance(members, Columns):
            return self._stacker.of_examples(members, unmade.rows, unmade.is_pad)
        windows = self._stacker.of_columns(members, unmade.rows[None], unmade.is_pad[None])
        (window,) = one_by_one(windows)
        return window


def _picked(leaf: Any, rows: np.ndarray) -> Any:
    """Some rows of a column, each left as the source gave it."""
    if isinstance(leaf, np.ndarray):
        return leaf[rows]
    return Unstacked(leaf[row] for row in rows.tolist())


def _as_dict(example: Any) -> Mapping[Any, Any]:
    if not isinstance(example, Mapping):
        raise SourceError(
            f"an example of a window is a {type(example).__name__}, but offsets by column and "
            'edge="pad" need dicts. Give every example the form of the first.'
        )
    return example


def refuse_masked_examples(dataset: Dataset, offsets: Offsets) -> None:
    """For a source that is cheap to go through. Any other's masks are found as they are read."""
    for shard in dataset.filled_shards:
        for number, example in enumerate(shard.stream()):
            stacked = map(_as_dict(example).get, offsets.slots) if offsets.slots else [example]
            if _has_masked_values(stacked):
                raise _masked_error(shard.record_name(number))


def _has_masked_values(values: Iterable[Any]) -> bool:
    leaves, _ = trees.flatten(dict(enumerate(values)))
    may_have_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, leaves)))
    return may_have_masks and any(map(np.ma.is_masked, leaves))


def _masked_error(where: str) -> SourceError:
    """Stacking would drop the mask, and leave whatever lies under it as data."""
    return SourceError(
        f"{where} has masked values, and windows keep no mask. Before windows, map each masked "
        "array to its .filled(...), with its mask as another key if you need that."
    )
