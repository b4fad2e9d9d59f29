"""What a file may say of a mix."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Discriminator, Field, Tag

from hostglobal.config.sources import PARTS, Part, kind_of
from hostglobal.config.steps import WithSteps
from hostglobal.config.values import ByPosition, Lower, Model, Numbered, Text
from hostglobal.loading.mix import weight_schedule

Weights = dict[Text, Annotated[float, Field(ge=0, allow_inf_nan=False)]]


def _is_schedule(weights: Any) -> str:
    has_stages = isinstance(weights, dict) and any(type(x) is dict for x in weights.values())
    return "<schedule>" if has_stages else "<constant>"


class MixSource(WithSteps):
    """Several sources, interleaved for ever."""

    kind: Annotated[Literal["mix"], Lower]
    sources: dict[Text, Annotated[Part, Discriminator(kind_of)]] = Field(min_length=1)
    weights: Annotated[
        Annotated[Weights | None, Tag("<constant>")]
        | Annotated[dict[str, Weights], ByPosition, Numbered, Tag("<schedule>")],
        Discriminator(_is_schedule),
    ] = None
    """For each of the sources, or those by position. They are equal by default."""

    @pydantic.field_validator("weights")
    @classmethod
    def _weighs_each(cls, weights: Any, info: pydantic.ValidationInfo) -> Any:
        if "sources" in info.data:
            weight_schedule(info.data["sources"], weights)
        return weights

    @pydantic.model_validator(mode="after")
    def _suits_each_part(self) -> Self:
        for name, part in self.sources.items():
            for key, kinds in _ALREADY_DONE.items():
                if getattr(self, key) and part.kind in kinds and key not in part.model_fields_set:
                    raise ValueError(
                        f"its `{key}` would apply to {name!r}, of kind {part.kind}, which needs "
                        f"none. Write `{key}: null` there."
                    )
        return self


_ALREADY_DONE = {"tokenize": ("tokens", "documents", "tokenized"), "pack": ("tokens",)}
Source = Annotated[Part | Annotated[MixSource, Tag("kind: mix")], Discriminator(kind_of)]
SOURCES: dict[str, type[Model]] = PARTS | {"kind: mix": MixSource}
