"""The steps under a source's `then`: what a file may say of them, and how that becomes a `Step`.

Nothing here lists the steps. Each one in `STEP_TYPES` gets a model, whose keys are its fields.

When a file is loaded, each of its steps is made *as written*, with the names of its functions and
the text of its paths. That runs the step's own checks, and tells `prepare` and the check of overlap
what they need to know. `resolved` finds the functions and the paths, when the data is opened.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

import hostglobal.sources  # noqa: F401, since importing it defines every step
from hostglobal.base.arguments import Template, Tokenizer
from hostglobal.config import values
from hostglobal.config.document import Document
from hostglobal.config.functions import import_function
from hostglobal.config.signatures import Fields, fields_of, make_model
from hostglobal.config.values import Model, NamedFunction
from hostglobal.config.yaml_data import Keys
from hostglobal.data.step import STEP_TYPES, Division, Step
from hostglobal.data.text.chat.templates import is_source
from hostglobal.data.text.images.slots import ImageSlots
from hostglobal.data.text.tokenizer import names_a_file
from hostglobal.data.views import conditions
from hostglobal.data.views.condition_values import Unparsed
from hostglobal.data.views.filter import Filter
from hostglobal.data.views.map import Map


class StepSettings(Model):
    """The keys of one step."""

    step_type: ClassVar[type[Step]]

    @pydantic.model_validator(mode="after")
    def _passes_the_steps_checks(self) -> Self:
        self.as_step()
        return self

    def as_step(self) -> Step:
        arguments = self.given()
        if self.step_type is Filter:  # see `_filter_value`
            arguments["conditions"] = arguments.pop("function")
        return self.step_type(**arguments)


class _OneStep(Model):
    """An item of `then`. Its subclass has a key for each step, of which a file gives one."""

    @pydantic.model_validator(mode="after")
    def _has_one_key(self) -> Self:
        given = list(self.given().values())
        if len(given) != 1 or given[0] is None:
            raise ValueError(
                "a step is one name and its settings, such as `- select: {stop: 1000}`. Start each "
                "step with a dash, and indent its settings further."
            )
        return self

    def as_step(self) -> Step:
        """Gives the step as it is written."""
        (settings,) = self.given().values()
        if isinstance(settings, StepSettings):
            return settings.as_step()
        return Filter(settings)

    def stated(self) -> frozenset[str]:
        """Gives the names of the arguments that the step is written with."""
        (settings,) = self.given().values()
        return frozenset(settings.given() if isinstance(settings, StepSettings) else ())


# From each `Step` to its model.


def _docstring_of(step_type: type[Step]) -> str:
    docstring = inspect.getdoc(step_type) or ""
    if issubclass(step_type, Division):
        return f"{docstring}\n{inspect.getdoc(Division)}"  # which describes `take`
    return docstring


def _model_of(step_type: type[Step]) -> type[StepSettings]:
    docstring = _docstring_of(step_type)
    fields = fields_of(step_type, docstring)
    if step_type is Filter:
        function = values.Function, Field(description="A pure function from an example to a bool.")
        fields = {"function": function, "version": fields["version"]}

    model = make_model(f"{step_type.name.title()}Step", StepSettings, docstring, fields)
    model.step_type = step_type
    return model


def _value_of(model: type[StepSettings]) -> Any:
    """Gives the type of what a file may write after a step's name."""
    if model.step_type is Filter:
        return _filter_value(model)
    if model.step_type is Map:
        return Annotated[model | None, BeforeValidator(_as_function_settings)]
    return model | None


def _as_function_settings(value: Any) -> Any:
    """Takes `map: module:name` for `map: {function: module:name}`."""
    return {"function": value} if isinstance(value, str) else value


def _filter_value(model: type[StepSettings]) -> Any:
    """A filter's one argument has two forms in YAML: a bare list of conditions, or a `function`."""

    def check(written: Any) -> Any:
        conditions.parse(_as_conditions(written, values_in_file=lambda _: []))
        return written

    def as_settings_if_a_name(value: Any) -> Any:
        # Other text, such as `id > 3`, is more likely meant for conditions, and is refused as such.
        return _as_function_settings(value) if ":" in str(value) else value

    return Annotated[
        Annotated[list[Any] | None, AfterValidator(check), Tag("<list>")]
        | Annotated[model, Tag("<function>")],
        Discriminator(lambda value: "<function>" if isinstance(value, dict) else "<list>"),
        BeforeValidator(as_settings_if_a_name),
    ]


def _entry_model() -> type[_OneStep]:
    fields: Fields = {}
    for name, model in STEP_MODELS.items():
        fields[name] = _value_of(model), Field(None, description=model.__doc__)
    return make_model("Step", _OneStep, "One step, named after its function.", fields)


# They are sorted, so that the schema does not depend on the order in which modules were imported.
STEP_MODELS = {
    step_type.name: _model_of(step_type)
    for step_type in sorted(STEP_TYPES, key=lambda step_type: step_type.name)
    if step_type.is_in_yaml
}
if TYPE_CHECKING:
    StepEntry = _OneStep
else:
    StepEntry = _entry_model()


class WithSteps(Model):
    then: list[StepEntry] = []
    """Steps, in order. A mix's follow those of each of its parts."""


# From a step as it is written to one that can be applied.


def resolved(step: Step, document: Document, keys: Keys) -> Step:
    """Gives the step at these keys with its functions imported, and its files found."""
    annotations = typing.get_type_hints(type(step), include_extras=True)
    arguments = {}
    for field in dataclasses.fields(step):
        value = getattr(step, field.name)
        value_keys = (*keys, field.name)
        if isinstance(value, NamedFunction):
            value = import_function(value.name, document, (*keys, value.key))
        elif isinstance(value, ImageSlots) and isinstance(value.expand, NamedFunction):
            expand = import_function(value.expand.name, document, (*value_keys, value.expand.key))
            value = dataclasses.replace(value, expand=expand)
        elif isinstance(step, Filter) and field.name == "conditions":
            value = _as_conditions(value, lambda path: {"file": document.resolve_path(path, keys)})
        elif annotations[field.name] == Tokenizer:
            value = document.with_variables(value, value_keys)
            if names_a_file(value, document.folder):  # and not a model on the hub
                value = document.beside(value)
        elif annotations[field.name] == Template and value and not is_source(value):
            value = document.resolve_path(value, value_keys)
        arguments[field.name] = value
    return type(step)(**arguments)


def _as_conditions(written: Any, values_in_file: Callable[[str], Any]) -> Any:
    """Gives a file's conditions as Python has them. `parse` refuses whatever is malformed.

    Their values are text, so each is marked to be parsed as its column's type. `values_in_file`
    gives what stands for `{file: PATH}`.
    """

    def as_value(item: Any) -> Any:
        if isinstance(item, dict) and isinstance(item.get("file"), str) and len(item) == 1:
            return values_in_file(item["file"])
        if isinstance(item, list):
            return [as_value(member) for member in item]
        return Unparsed(item) if isinstance(item, str) else item

    if not isinstance(written, list) or not written:
        return written
    is_one_condition = isinstance(written[0], str)
    if is_one_condition:
        column_and_operator = written[:2]
        return [*column_and_operator, *map(as_value, written[2:])]
    return [_as_conditions(member, values_in_file) for member in written]
