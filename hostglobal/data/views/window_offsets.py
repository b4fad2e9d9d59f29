"""The shape of a window: which examples it holds, and in which columns.

A window belongs to one example of a run, its *anchor*. An *offset* counts examples from there. A
`size` that is a number stands for the offsets from 0 up to it, in every column.

This module checks what a user gave, and does the arithmetic that needs no data.
"""

import itertools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data.dataset import Dataset, column_names

_MOST_SIZE = 1 << 20
_SEARCHED_FOR_A_COLUMN = 4096  # examples

Size = int | dict[str, tuple[int, ...]]


def checked_size(size: object) -> Size:
    """Gives the `size` of windows in one plain form, which shares nothing with the user's."""
    if isinstance(size, list | tuple | range):
        raise ConfigError(
            f"size is a number, or has offsets for each column, but is {size!r:.80}. Name the "
            'columns, as in {"state": [-1, 0]}.'
        )
    if not isinstance(size, Mapping):
        return arguments.whole_number("size", size, least=1, most=_MOST_SIZE)
    if not size or not all(isinstance(name, str) for name in size):
        raise ConfigError(
            f'size must name some columns, as in {{"state": [-1, 0]}}, but is {size!r:.80}.'
        )
    return {str(name): _checked_offsets(name, size[name]) for name in sorted(size)}


def _checked_offsets(name: str, given: object) -> tuple[int, ...]:
    if hasattr(given, "tolist") and getattr(given, "ndim", 0) == 1:
        given = given.tolist()
    if not isinstance(given, list | tuple | range) or not given:
        raise ConfigError(
            f"size[{name!r}] must be a list of offsets, such as [-1, 0] or range(50), but is "
            f"{given!r:.80}."
        )

    offsets = tuple(given[: _MOST_SIZE + 1])
    for offset in offsets:
        if isinstance(offset, bool) or not isinstance(offset, numbers.Integral):
            raise ConfigError(
                f"size[{name!r}] has {offset!r:.40}, but an offset is a whole number of examples. "
                "For seconds, give round(seconds * fps)."
            )
    if len(offsets) > _MOST_SIZE or max(map(abs, map(int, offsets))) >= _MOST_SIZE:
        raise ConfigError(
            f"size[{name!r}] can have at most {_MOST_SIZE:,} offsets, each nearer to 0 than that, "
            f"but is {given!r:.80}."
        )
    return tuple(map(int, offsets))


class Offsets:
    """The offsets of a window's columns.

    Args:
      size: As `checked_size` gives it.
      is_padded: Whether a window may reach past the ends of its run.
      columns: Those of the source. A number as `size` needs none.

    Attributes:
      held: The distinct offsets of all columns, ascending.
      slots: For each column that `size` names, where its offsets are in `held`.
      before: How far a window reaches back from its anchor.
      after: How far it reaches on.
    """

    def __init__(self, size: Size, is_padded: bool, columns: Collection[str] = ()) -> None:
        self.size = size
        self.is_padded = is_padded
        self.slots: dict[str, np.ndarray] = {}
        if isinstance(size, int):
            self.held = np.arange(size)
        else:
            has_other_columns = any(name not in size for name in columns)
            of_other_columns = [0] if has_other_columns else []
            self.held = np.unique([*of_other_columns, *itertools.chain(*size.values())])
            self.slots = {name: self.held.searchsorted(size[name]) for name in size}
        self.before = max(0, -int(self.held[0]))
        self.after = max(0, int(self.held[-1]))

    def stacks(self, column: str) -> bool:
        """Whether a window has several values of a column, and not just that at offset 0."""
        return isinstance(self.size, int) or column in self.size

    @property
    def span(self) -> int:
        """The length of the shortest run in which a window needs no padding."""
        return self.before + 1 + self.after

    @property
    def key(self) -> Any:
        """JSON of the shape, for keys and identities. Plain windows have only their size there."""
        if isinstance(self.size, int) and not self.is_padded:
            return self.size
        return {"size": self.size, "edge": "pad" if self.is_padded else "drop"}

    @property
    def flags(self) -> dict[str, np.ndarray | slice]:
        """Each column that padding adds, with the places in `held` that it tells of."""
        if not self.is_padded:
            return {}
        if not self.slots:
            return {"is_pad": slice(None)}
        return {f"{name}_is_pad": slots for name, slots in self.slots.items()}

    def stretches(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last of each stretch of consecutive offsets."""
        gaps = np.flatnonzero(np.diff(self.held) > 1)
        return self.held[np.append(0, gaps + 1)], self.held[np.append(gaps, -1)]

    def count_held(self, windows: int, stride: int, within: range) -> int:
        """How many places of a range some windows hold, if their anchors are 0, `stride` and so on.

        From window to window, an offset steps through places that are `stride` apart. They are new
        until it comes to where the next offset with the same remainder began.
        """
        first_steps, remainders = np.divmod(self.held, stride)
        order = np.lexsort([first_steps, remainders])
        first_steps = first_steps[order]
        remainders = remainders[order]

        stop_steps = first_steps + windows
        has_next = np.flatnonzero(np.diff(remainders) == 0)
        stop_steps[has_next] = np.minimum(stop_steps[has_next], first_steps[has_next + 1])

        # Both divisions round up.
        first_steps = np.maximum(first_steps, -((remainders - within.start) // stride))
        stop_steps = np.minimum(stop_steps, -((remainders - within.stop) // stride))
        return int(np.maximum(stop_steps - first_steps, 0).sum())


def offsets_on(dataset: Dataset, size: Size, is_padded: bool) -> Offsets:
    """The offsets of windows of a dataset. It raises unless they suit the dataset's columns."""
    if isinstance(size, int) and not is_padded:
        return Offsets(size, is_padded)

    named = [] if isinstance(size, int) else list(size)
    columns = _columns_of(dataset, named)
    if not columns:
        raise ConfigError(
            'offsets by column and edge="pad" need examples that are dicts, but '
            f'{dataset.record_name(0)} has no column. Map each example to {{"x": example}}.'
        )
    for name in named:
        if name not in columns:
            raise ConfigError(
                f"size names {name!r}, but the source has no such column. {suggest(name, columns)}"
            )

    offsets = Offsets(size, is_padded, columns)
    for flag in offsets.flags:
        if flag in columns:
            raise ConfigError(flag_clash(flag))
    return offsets


def flag_clash(flag: str) -> str:
    """What to say of a source that has a column which padding would add."""
    return (
        f'edge="pad" adds the column {flag!r}, but the source has one of that name. Rename it with '
        "a map, or leave it out with columns=."
    )


def _columns_of(dataset: Dataset, wanted: Sequence[str]) -> list[str]:
    """Its columns. If it states none, those that its first example lacks may be in later ones."""
    columns = dict.fromkeys(column_names(dataset))
    if dataset.schema.columns is None and not columns.keys() >= set(wanted):
        for example in itertools.islice(dataset.filled_shards[0].stream(), _SEARCHED_FOR_A_COLUMN):
            if isinstance(example, Mapping):
                columns |= dict.fromkeys(example)
            if columns.keys() >= set(wanted):
                break
    return list(columns)
