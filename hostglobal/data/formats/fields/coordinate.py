"""The values of `dim`: whether files are in their order, and where they are unevenly spaced.

They may be numbers, numpy's times, cftime's times in any calendar, or text.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import is_a

_TOLERANCE = 0.125  # of the usual step. Months differ by a little less


def uneven_steps(values: np.ndarray) -> np.ndarray:
    """For each value but the last, whether the step to the next is a gap, a repeat or a jump back.

    The usual step is the median one. Text has no steps, and so no uneven ones.
    """
    steps = _steps_in(values)
    if steps is None or not np.isfinite(steps).any():
        return np.full(max(0, len(values) - 1), steps is not None)
    usual = np.nanquantile(steps, 0.5, method="lower")
    is_even = np.abs(steps - usual) < _TOLERANCE * abs(usual)
    return np.asarray(~is_even)


def follows_on(values: np.ndarray, next_values: np.ndarray) -> bool:
    """Whether the step from the end of some values to the start of others is their usual one."""
    kinds = {values.dtype.kind, next_values.dtype.kind}
    if len(kinds) > 1 and not kinds <= set("fiu"):
        return False
    try:
        is_uneven = uneven_steps(np.concatenate([values, next_values]))
    except TypeError:  # they are of two calendars
        return False
    return not is_uneven[len(values) - 1]


def _steps_in(values: np.ndarray) -> np.ndarray | None:
    """The differences as floats, with NaN beside a missing value; or None if they have none."""
    if values.dtype.kind in "mM":
        return np.asarray(np.diff(values) / np.timedelta64(1, "s"))
    if values.dtype.kind in "iu":
        return np.diff(values.astype(np.int64)).astype(float)
    if values.dtype.kind == "f":
        return np.diff(values.astype(float))
    if len(values) and is_a(values[0], "cftime", "datetime"):
        return np.array([step.total_seconds() for step in np.diff(values)], float)
    return None


def check_order(files: Sequence[tuple[str, np.ndarray]], dim: str) -> None:
    """Raises unless each file's values all come after those of the file before.

    Args:
      files: The name of each, and its values, of which it has some.
      dim: What errors call those.
    """
    if isinstance(files[0][1][0], str | bytes):
        _check_labels_differ(files, dim)
        return

    for (name, values), (next_name, next_values) in itertools.pairwise(files):
        try:
            is_in_order = values.max() < next_values.min()
        except TypeError:
            raise SourceError(
                f"{dim!r} is {values[0]!r} in {name}, but {next_values[0]!r} in {next_name}, which "
                "is of another kind or calendar. Write them alike."
            ) from None
        if not is_in_order:
            raise SourceError(
                f"{next_name} follows {name}, but its {dim!r} starts at {next_values.min()}, and "
                f"the other's goes on to {values.max()}. List the files in order, and without "
                "overlap. If they are separate series, such as the members of an ensemble, open "
                "each alone and join them with hg.sources.concat."
            )


def _check_labels_differ(files: Sequence[tuple[str, np.ndarray]], dim: str) -> None:
    """Text has no order that files must keep, but two that share a label overlap."""
    first_files: dict[object, str] = {}
    for name, labels in files:
        for label in labels:
            first_file = first_files.setdefault(label, name)
            if first_file != name:
                raise SourceError(
                    f"{first_file} and {name} both have the {dim!r} {label!r:.60}. Leave one out; "
                    "or open each alone, and join them with hg.sources.concat."
                )
