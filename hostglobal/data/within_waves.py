"""How steps behave inside the function of a `Rolling`, which sees one wave of files at a time.

A late wave is built hours into a run, and must not surprise it. So two rules differ there:

- A step is refused at once if it would act on each wave alone, as a slice does; or if one of its
  defaults could refuse a late record, as `bad="error"` does.
- A step that keeps nothing is no error, since the other waves may have plenty. It gives `Nothing`,
  and so does each step after it. An exception would not do: the function may go on to use another
  side of the split, or to `concat` the result with one that has examples.

Every public function that opens files or applies a step does so through this module. Outside a
wave, that is just the call.
"""

import collections
import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from hostglobal.base.errors import ConfigError, NothingKeptError, NothingUsableError
from hostglobal.data.dataset import Dataset
from hostglobal.data.identity import Identity
from hostglobal.data.root import Root
from hostglobal.data.step import Division, Step

logger = logging.getLogger("hostglobal")

_is_in_wave = contextvars.ContextVar("is_in_wave", default=False)


@contextlib.contextmanager
def making_a_wave() -> Iterator[None]:
    """Puts the rules of this module in force, on this thread."""
    token = _is_in_wave.set(True)
    try:
        yield
    finally:
        _is_in_wave.reset(token)


def is_in_a_wave() -> bool:
    return _is_in_wave.get()


class Nothing(Root):
    """What is left of a wave once a step has kept nothing. `reason` is that step's own error."""

    def __init__(self, reason: str) -> None:
        super().__init__(extents=[])
        self.reason = reason

    @property
    def identity(self) -> Identity:
        return Identity("nothing")

    @property
    def summary(self) -> dict[str, Any]:
        return collections.defaultdict(int)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> NoReturn:
        raise IndexError(f"this source has no examples: {self.reason}")


def or_nothing(make: Callable[[], Dataset]) -> Dataset:
    """The dataset that `make` gives. In a wave, one that would be empty is `Nothing`."""
    try:
        return make()
    except NothingKeptError as error:
        if not _is_in_wave.get():
            raise
        if isinstance(error, NothingUsableError):
            # These records were meant to be read, so their loss is warned of, as any drop is.
            logger.warning("In one wave, %s", error)
        return Nothing(str(error))


def apply_step(step: Step, dataset: Dataset, stated: Collection[str] = ()) -> Dataset:
    """The result of a step. `stated` has the names of the arguments that the user wrote."""
    if not _is_in_wave.get():
        return step.apply(dataset)

    _check_treats_files_alone(step)
    _check_is_stated(step, stated, result=None)
    if isinstance(dataset, Nothing):
        return dataset
    result = or_nothing(lambda: step.apply(dataset))
    _check_is_stated(step, stated, result)
    return result


def sides_of(step: Division, dataset: Dataset) -> dict[str, Dataset]:
    """Each view of a division, by its name."""
    if not _is_in_wave.get():
        return step.sides(dataset)

    # Each side is taken alone, so that an empty one leaves the others as they are.
    _check_treats_files_alone(step)
    return {
        name: apply_step(dataclasses.replace(step, take=name), dataset)
        for name in step.side_names or ()
    }


def is_in_wave() -> bool:
    return _is_in_wave.get()


def check_types_are_stated(found: Mapping[str, str], stated: Collection[str]) -> None:
    """In a wave, refuses the columns of a CSV file whose types were found from its cells.

    The id 2101.00010 may be text in one wave and a float in another, and change sides in a split.
    """
    if _is_in_wave.get() and not found.keys() <= set(stated):
        raise ConfigError(
            "inside a Rolling, csv must be given the type of each column that it reads, since each "
            f"wave would decide them from its own cells. These files have types={dict(found)}. "
            'Pass that, with "str" for any id; and give the same to other sources of these files.'
        )


def _check_treats_files_alone(step: Step) -> None:
    if not step.treats_files_alone:
        raise ConfigError(
            f"{step.name} looks at all the files together, but inside a Rolling it would act on "
            "each wave alone. Leave it out, or choose records by their own values: with a filter, "
            'or a split by a column, as in by="id".'
        )


def _check_is_stated(step: Step, stated: Collection[str], result: Dataset | None) -> None:
    unstated = {
        name: value for name, value in step.ways_to_go_on(result).items() if name not in stated
    }
    if unstated:
        names = " and ".join(unstated)
        values = " and ".join(f'{name}="{value}"' for name, value in unstated.items())
        raise ConfigError(
            f"inside a Rolling, {step.name} must be given {names}, since by default one record in "
            f'a late wave would end the run. Pass {values} to go on past such records, or "error" '
            "to stop at them."
        )
