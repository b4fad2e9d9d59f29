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

from hostglobal.base.digest import digest_of_json
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset
from hostglobal.io.cache.keys import text_of


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """An operation with its arguments. A subclass checks them in `__post_init__`, reading nothing.

    Attributes:
      name: That of its method of `Source`, and of its step in YAML.
      is_method: Whether `Source` has it as a method.
      is_in_yaml: Whether a YAML file may have it.
      treats_files_alone: Whether what it makes of one file does not depend on the others. Then
        `prepare` may share its work among processes, and a new file leaves its entries in use.
      chooses_records: Whether it only leaves records out, and changes none. The check that
        evaluation and training are apart relies on this.
      joins_records: Whether each of its examples is made of several records. Its view must then
        have a `joined_name`.
    """

    name: ClassVar[str]
    is_method: ClassVar[bool] = True
    is_in_yaml: ClassVar[bool] = True
    chooses_records: ClassVar[bool] = False
    joins_records: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return

        # One name may stand for two steps, if only Python has the one and only YAML the other.
        for other in STEP_TYPES:
            are_both_methods = cls.is_method and other.is_method
            are_both_in_yaml = cls.is_in_yaml and other.is_in_yaml
            if other.name == cls.name and (are_both_methods or are_both_in_yaml):
                raise TypeError(
                    f"{cls.__name__} and {other.__name__} are both called {cls.name!r}. Rename one."
                )
        STEP_TYPES.append(cls)

    @abc.abstractmethod
    def apply(self, dataset: Dataset) -> Dataset:
        """The result of the step on a dataset that is finite, and has examples."""

    @property
    def treats_files_alone(self) -> bool:
        return False

    def ways_to_go_on(self, result: Dataset | None) -> dict[str, str]:
        """For each argument whose default stops at a bad record, a value that goes on past it.

        It is asked before the step is applied, and again with its `result`.
        """
        return {}

    @property
    def label(self) -> str:
        """What reports call it."""
        return self.name

    @property
    def key(self) -> Any:
        """Its name and its arguments, for the key of an entry. The arguments must be JSON."""
        return [self.name, dataclasses.asdict(self)]

    def key_on(self, dataset: Dataset) -> Any:
        """All that its result for one of a dataset's shards depends on, beside that shard.

        That is its `key`, and all the other shards unless it `treats_files_alone`. It is None if
        one of those has no key.
        """
        if self.treats_files_alone:
            return self.key
        whole = checks.key_of_whole(dataset)
        if whole is None:
            return None
        return [self.key, digest_of_json(text_of(whole))]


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
