"""`Step`: one operation on a dataset, such as a filter or tokenizing, with its arguments.

Each operation is a frozen dataclass, and that is its only definition. Its fields are the arguments
of the method of `Source`, and the keys of the step in a YAML file. Its docstring is that method's,
and describes those keys in the schema. `prepare` and `explain` go by the facts that it states.

Defining a subclass registers it, and every module in views/ is imported, so no list names them.
"""

import abc
import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data.dataset import Dataset


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """An operation with its arguments. A subclass checks them in `__post_init__`, reading nothing.

    Attributes:
      name: That of its method of `Source`, and of its step in YAML.
      is_method: Whether `Source` has it as a method.
      is_in_yaml: Whether a YAML file may have it.
      treats_files_alone: Whether what it makes of one file does not depend on the others. Then
        `prepare` may share its work among processes.
      chooses_records: Whether it only leaves records out, and changes none. Two loaders of the same
        files may then have none in common.
      joins_records: Whether each of its examples is made of several records.
    """

    name: ClassVar[str]
    is_method: ClassVar[bool] = True
    is_in_yaml: ClassVar[bool] = True
    chooses_records: ClassVar[bool] = False
    joins_records: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            STEP_TYPES.append(cls)

    @abc.abstractmethod
    def apply(self, dataset: Dataset) -> Dataset:
        """The result of the step on a dataset that is finite, and has examples."""

    @property
    def treats_files_alone(self) -> bool:
        return False

    @property
    def label(self) -> str:
        """What reports call it."""
        return self.name

    @property
    def key(self) -> Any:
        """Its name and its arguments, for the key of an entry. The arguments must be JSON."""
        return [self.name, dataclasses.asdict(self)]


@dataclasses.dataclass(frozen=True)
class Division(Step):
    """A step that gives several views by name. Its method gives them all, and YAML takes one.

    Args:
      take: The side to read. By default, it is the one that is named as the loader is.
    """

    take: str | None = dataclasses.field(default=None, kw_only=True)

    chooses_records = True

    @property
    def side_names(self) -> Collection[str] | None:
        """The names of its views, if its arguments alone decide them."""
        return None

    @abc.abstractmethod
    def sides(self, dataset: Dataset) -> dict[str, Dataset]:
        """Each view by its name. If there is one to `take`, the others may be left out."""

    def apply(self, dataset: Dataset) -> Dataset:
        sides = self.sides(dataset)
        if self.take not in sides:
            raise ConfigError(f"the {self.name} has no {self.take!r}. {suggest(self.take, sides)}")
        return sides[self.take]

    @property
    def label(self) -> str:
        return f"{self.name} {self.take}"


# Every kind of step whose module has been imported.
STEP_TYPES: list[type[Step]] = []
