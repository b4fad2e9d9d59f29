"""What a file may say of a mix."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Discriminator, Field, Tag

from hostglobal.config.sources import PARTS, Part, kind_of
from hostglobal.config.steps import WithSteps
from hostglobal.config.values import ByPosition, Lower, Model, Null, Numbered, Text, default_of
from hostglobal.loader.mix import Mix, checked_max_epochs, checked_temperature
from hostglobal.loader.weights import weight_schedule

Weights = dict[Text, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _is_schedule(weights: Any) -> str:
    has_stages = isinstance(weights, dict) and any(type(x) is dict for x in weights.values())
    return "<schedule>" if has_stages else "<constant>"


class MixSource(WithSteps):
    """Several sources, interleaved evenly."""

    kind: Annotated[Literal["mix"], Lower]
    sources: dict[Text, Annotated[Part, Discriminator(kind_of)]] = Field(min_length=1)
    weights: Annotated[
        Annotated[Weights | None, Tag("<constant>")]
        | Annotated[dict[str, Weights], ByPosition, Numbered, Tag("<schedule>")],
        Discriminator(_is_schedule),
    ] = None
    """For each of the sources, or those by position. They are equal by default."""
    temperature: Annotated[AboveZero | None, Null] = None
    """In place of weights, weighs each part by its size to the power 1 / temperature."""
    unit: Annotated[Literal["examples", "tokens"], Lower] = default_of(Mix, "unit")
    """What weights and sizes count."""
    max_epochs: Annotated[
        Annotated[AboveZero | None, Null, Tag("<constant>")]
        | Annotated[dict[Text, AboveZero], Tag("<schedule>")],
        Discriminator(lambda value: "<schedule>" if isinstance(value, dict) else "<constant>"),
    ] = None
    """After how many epochs a part rests: one number for all parts, or one for some by name."""
    label: Annotated[Text | None, Null] = None
    """A key to add to each example, with its part's number."""
    exact: bool = default_of(Mix, "exact")
    """Carry what rounding leaves a part owed into the next stage."""

    @pydantic.field_validator("weights")
    @classmethod
    def _weighs_each(cls, weights: Any, info: pydantic.ValidationInfo) -> Any:
        if "sources" in info.data:
            weight_schedule(info.data["sources"], weights)
        return weights

    @pydantic.field_validator("temperature")
    @classmethod
    def _replaces_weights(cls, temperature: Any, info: pydantic.ValidationInfo) -> Any:
        checked_temperature(temperature, info.data.get("weights"))
        return temperature

    @pydantic.field_validator("max_epochs")
    @classmethod
    def _caps_its_parts(cls, max_epochs: Any, info: pydantic.ValidationInfo) -> Any:
        if "sources" in info.data:
            checked_max_epochs(info.data["sources"], max_epochs)
        return max_epochs

    @pydantic.model_validator(mode="after")
    def _suits_each_part(self) -> Self:
        """Refuses a step of the mix that one of its parts has had already."""
        for name, part in self.sources.items():
            history = [part.kind, *(step.name for step in part.then)]
            for step in self.then:
                if history[-1] in _ALREADY_DONE.get(step.name, ()):
                    raise ValueError(
                        f"its step `{step.name}` would apply to {name!r}, which needs none after "
                        f"`{history[-1]}`. Move the step to the `then` of each part that needs it."
                    )
                history.append(step.name)
        return self


# For a step, the kinds of source and the other steps that leave nothing for it to do.
_ALREADY_DONE = {
    "tokenize": ("tokens", "documents", "tokenize", "chat", "preferences", "pack"),
    "pack": ("tokens", "pack"),
}
Source = Annotated[Part | Annotated[MixSource, Tag("kind: mix")], Discriminator(kind_of)]
SOURCES: dict[str, type[Model]] = PARTS | {"kind: mix": MixSource}
