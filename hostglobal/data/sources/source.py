"""`Source`: the face that users see of a dataset.

Each operation on a source is a `Step` (data/step.py), and its method here is made from that step.
"""

import functools
import importlib
import inspect
import operator
import pkgutil
from collections.abc import Callable, Collection
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.base.collector import collecting_seldom
from hostglobal.base.errors import summarise
from hostglobal.data import views, within_waves
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.column_arrays import array_of
from hostglobal.data.examples.columns import joined, no_column
from hostglobal.data.examples.digests import Fingerprint
from hostglobal.data.examples.stacking import stack_examples
from hostglobal.data.selection import Selection
from hostglobal.data.sources import looking, wrappers
from hostglobal.data.step import STEP_TYPES, Division, Step
from hostglobal.data.views.filter import Filter
from hostglobal.data.views.map import Map
from hostglobal.data.views.select import Select, Slice, checked_indices
from hostglobal.data.views.split import Groups, Split
from hostglobal.data.views.unique import Unique
from hostglobal.data.views.windows import Windows

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])


def described_by(step_type: Any, *first: str) -> Callable[[Function], Function]:
    """Gives a function a step's docstring, and the step's arguments after those named `first`."""
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in first
    ]
    for parameter in inspect.signature(step_type).parameters.values():
        is_only_for_yaml = issubclass(step_type, Division) and parameter.name == "take"
        if not is_only_for_yaml:
            parameters.append(parameter)

    def describe(function: Function) -> Function:
        function.__doc__ = step_type.__doc__
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return function

    return describe


@overload
def _method_of(  # type: ignore[overload-overlap]
    step_type: Callable[Arguments, Division],
) -> Callable[Concatenate["Source", Arguments], dict[str, "Source"]]: ...
@overload
def _method_of(
    step_type: Callable[Arguments, Step],
) -> Callable[Concatenate["Source", Arguments], "Source"]: ...
def _method_of(step_type: Any) -> Any:
    """The method of `Source` that applies a step."""

    @described_by(step_type, "self")
    def method(self: "Source", *args: Any, **kwargs: Any) -> Any:
        step = step_type(*args, **kwargs)
        if not isinstance(step, Division):
            return applied(step, self)
        with collecting_seldom():
            sides = within_waves.sides_of(step, _examples_of(self))
        return {name: self._view(dataset) for name, dataset in sides.items()}

    method.__name__ = step_type.name
    method.__qualname__ = f"Source.{step_type.name}"
    vars(method)["step_type"] = step_type
    return method


class Source:
    """Examples by index. It has a `len`, and `source[i]` is an example, which is yours to edit.

    A slice, such as `source[:1000]`, is a view, as are the results of the methods below. A view is
    a source too, and copies no data.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int | slice) -> Any:
        """An example; or for a slice, a view."""
        if isinstance(index, slice):
            return applied(Slice(index.start, index.stop, index.step), self)
        if isinstance(index, str):
            raise TypeError(
                f"a source is indexed by example, as in source[0][{index!r}]. For all the values, "
                f"call source.column({index!r})."
            )
        index = operator.index(index)
        length = len(self._dataset)
        wanted = checked_indices([index + length if index < 0 else index], length)
        wrappers.note_read(wanted)
        return self._dataset.examples_at(wanted)[0]

    def read_batch(self, indices: ArrayLike) -> Any:
        """The examples at some indices, stacked into arrays.

        Args:
          indices: Integers from 0.

        Raises:
          IndexError: One is outside the source.
        """
        wanted = checked_indices(indices, len(self._dataset))
        wrappers.note_read(wanted)
        examples = self._dataset.fetch(wanted, np.zeros_like(wanted)).part(0, len(wanted))
        return stack_examples(examples)

    def column(self, name: str) -> np.ndarray:
        """One column of all the examples, as an array. Of Parquet, no other is fetched.

        Numbers, and arrays of one shape, are stacked. Text, arrays of several shapes, and any
        column that has a null give an array of objects, in which a null is None.

        Args:
          name: A key, a dotted path into nested values, or `len(name)`.

        Raises:
          SourceError: No example has that column.

        Example:
          >>> mean_length = texts.column("len(text)").mean()
        """
        if not isinstance(name, str):
            raise TypeError(f"column takes the name of one column, not {name!r:.80}.")
        shards = _examples_of(self).filled_shards
        if not shards:  # a wave in which a step has kept nothing
            return np.zeros(0, object)

        with collecting_seldom():
            column = joined([piece for shard in shards for piece in shard.stream_column(name)])
            if column.alternatives is not None:
                raise no_column(name, column.alternatives)
            return array_of(column)

    def __repr__(self) -> str:
        # A user's subclass may have no dataset, or give other examples than those of its dataset.
        has_own_length = type(self).__len__ is not Source.__len__
        has_own_examples = type(self).__getitem__ is not Source.__getitem__
        if has_own_length or has_own_examples or "_dataset" not in vars(self):
            return f"{type(self).__name__}(a subclass of Source)"
        return f"{type(self).__name__}({looking.outline(self._dataset)})"

    def _repr_html_(self) -> str:
        """What a notebook shows: the `repr`, and a table of the first few examples."""
        title = looking.paragraph(repr(self))
        try:
            examples = [self[index] for index in range(min(len(self), looking.SHOWN_ROWS))]
        except Exception as error:  # to show a source is no reason for a cell to fail
            problem = f"Its first examples cannot be read ({summarise(error, most=300)})."
            return title + looking.paragraph(problem)
        return title + looking.table(examples)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Text that changes when the examples do, and not when their files are copied."""
        identity = self._dataset.identity
        sample = identity.content_digest() or ""
        return Fingerprint(identity.metadata_digest or "", sample, identity.row_digests())

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The counts that `tokenized`, `chats`, `preferences`, `Pack` and `windows` give."""
        summary = self._dataset.summary
        if summary is None:
            raise AttributeError("only the result of tokenizing, packing or windows has a summary.")
        return summary

    # Every step becomes a method at the end of this module. Naming one here shows it to editors.
    select = _method_of(Select)
    filter = _method_of(Filter)
    map = _method_of(Map)
    split = _method_of(Split)
    groups = _method_of(Groups)
    unique = _method_of(Unique)
    windows = _method_of(Windows)

    def _view(self, dataset: Dataset) -> "Source":
        return Source(dataset)


class ImageSource(Source):
    """Images in a folder for each class. It and its views have `classes`: each label's name."""

    def __init__(self, dataset: Dataset, classes: list[str] | None = None) -> None:
        super().__init__(dataset)
        self.classes: list[str] = classes or dataset.classes  # type: ignore[attr-defined]

    def _view(self, dataset: Dataset) -> Source:
        return ImageSource(dataset, self.classes)


class RobotSource(Source):
    """The frames of a LeRobot dataset. It and its views have that dataset's `fps` and `stats`."""

    def __init__(self, dataset: Dataset, whole: Any = None) -> None:
        super().__init__(dataset)
        self._whole: Any = dataset if whole is None else whole

    @property
    def fps(self) -> float:
        """The frames in a second."""
        fps: float = self._whole.fps
        return fps

    @property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """Each column's statistics over the whole dataset, such as `stats["action"]["mean"]`."""
        stats: dict[str, dict[str, np.ndarray]] = self._whole.stats.values
        return stats

    def _view(self, dataset: Dataset) -> Source:
        return RobotSource(dataset, self._whole)


def dataset_of(source: Source) -> Dataset:
    """The dataset of a source that is about to be used."""
    source._dataset.forget_stale_keys()
    return source._dataset


def applied(step: Step, source: Source, stated: Collection[str] = ()) -> Source:
    """A source after one step. `stated` has the names of the arguments that the user wrote."""
    examples = _examples_of(source)
    with collecting_seldom():
        result = within_waves.apply_step(step, examples, stated)

    only_chooses = result is examples or isinstance(result, Selection | within_waves.Nothing)
    if step.chooses_records and not only_chooses:
        raise TypeError(f"{step.name} may change examples, so its chooses_records must be False.")
    return source._view(result)


def _examples_of(source: Source) -> Dataset:
    """What a step applies to. A user's subclass may give other examples than its own dataset."""
    from hostglobal.data.sources.adapters import as_finite_dataset

    return as_finite_dataset(source, "the source of a view")


def _add_methods() -> None:
    """Finds the steps in every module of views/, and makes each a method of `Source`."""
    for module in pkgutil.iter_modules(views.__path__):
        importlib.import_module(f"{views.__name__}.{module.name}")
    for step_type in STEP_TYPES:
        if not step_type.is_method:
            continue
        member = getattr(Source, step_type.name, None)
        if member is None:
            setattr(Source, step_type.name, _method_of(step_type))
        elif getattr(member, "step_type", None) is not step_type:
            raise TypeError(f"a source has a {step_type.name!r} already. Rename that step.")


_add_methods()
