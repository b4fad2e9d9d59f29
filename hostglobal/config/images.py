"""What a file may write for the `images` of a `chat` or `preferences` step.

Its keys are the arguments of `ImageSlots`. But `expand` may be a text or a function, which a file
could not tell apart, so a function is written as `{function: module:name}`.
"""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag

from hostglobal.config import values
from hostglobal.config.values import FunctionName, Model, NamedFunction
from hostglobal.data.text.images.slots import ImageSlots


class ExpandFunction(Model):
    """A function that expands an image's token."""

    function: FunctionName
    """From an image's height and width to a number of copies or a text, as `module:name`."""


def _form_of_expand(value: Any) -> str:
    if isinstance(value, dict):
        return "<expand>"
    is_number = isinstance(value, int) or str(value).lstrip("+-")[:1].isdigit()
    return "<constant>" if is_number else "<text>"


def _refuse_name_of_function(value: Any) -> Any:
    """Refuses `expand: module:name`, which would be taken for the image's text."""
    if values.is_function_name(value):
        raise ValueError(f"to name a function, write {{function: {value}}}.")
    return value


class Images(Model):
    """How images become tokens."""

    token: values.Text
    """What the chat template writes for an image."""
    expand: Annotated[
        Annotated[values.Positive, Tag("<constant>")]
        | Annotated[values.Text, BeforeValidator(_refuse_name_of_function), Tag("<text>")]
        | Annotated[ExpandFunction, Tag("<expand>")],
        Discriminator(_form_of_expand),
    ]
    """What replaces it: a number of copies, a text, or `{function: module:name}`."""
    column: values.Text = ImageSlots.column
    """The key of a record's images, in the order of their parts."""
    version: Annotated[str | int | None, values.Null] = None
    """With a function, tokens are cached only if there is one. Change it to count again."""
    marker: Annotated[values.Text | None, values.Null] = None
    """Text that stands for an image within a message."""


def _as_slots(images: Images | None) -> ImageSlots | None:
    if images is None:
        return None
    arguments = images.given()
    if isinstance(images.expand, ExpandFunction):
        arguments["expand"] = NamedFunction(images.expand.function, key="expand")
    return ImageSlots(**arguments)


ImagesValue = Annotated[Images | None, values.Null, AfterValidator(_as_slots)]
