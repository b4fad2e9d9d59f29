"""`Settings`: what the top level of a file may say, and the JSON Schema that editors get from it.

Where a key has several forms, each has a `Tag`, and a `Discriminator` picks one by the look of the
value. So an error is about the form that was meant, and not about all of them.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from hostglobal.arrays.plan.named_partitions import KINDS
from hostglobal.base import arguments
from hostglobal.base.settings import check_stores, parse_size
from hostglobal.config.signatures import default_of
from hostglobal.config.sources import AnySource
from hostglobal.config.values import (
    TEXTS_SCHEMA,
    AxisSizes,
    ByPosition,
    Count,
    FunctionName,
    Lengths,
    Lower,
    Model,
    Null,
    Numbered,
    PadValues,
    Place,
    Positive,
    Rows,
    Text,
    Texts,
)
from hostglobal.loader import spec
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import Budget
from hostglobal.stream.pad import Pad

TRAIN_EVAL_OVERLAP = "train-eval-overlap"  # the one name in `allow` that only a file has


def _as_bytes(size: str | int) -> int:
    return parse_size("it", str(size))


def _check_allow(names: list[str] | None) -> list[str] | None:
    known = [*spec.ALLOW_NAMES, *arguments.ITERATOR_ALLOW_NAMES, TRAIN_EVAL_OVERLAP]
    arguments.allowed(names, list(dict.fromkeys(known)))
    return names


class BlocksShuffle(Model):
    """A shuffle that reads few blocks at a time."""

    lanes: Annotated[Positive, AfterValidator(lambda lanes: Blocks(lanes).lanes)]
    """A power of two: four times the largest number of hosts."""
    size: Annotated[Positive | None, Null] = None
    """The examples in a block, for a source that has no blocks of its own."""


class ByLength(Model):
    """Batches of examples of like length. The lengths of the first pad are its buckets."""

    budget: Positive
    """The most places in a global batch: its rows times its length."""
    by: Annotated[Text | None, Null] = None
    """The column that has each example's length; by default, the longest padded leaf's."""
    multiple: Positive = default_of(Budget, "multiple")
    """What a batch's rows are rounded down to."""


def _tag_of_batch_size(value: Any) -> str:
    if not isinstance(value, dict):
        return "<constant>"
    return "<budget>" if value.keys() & ByLength.model_fields else "<schedule>"


class Padding(Model):
    """Pads some leaves to a width that hosts agree on."""

    values: PadValues
    """For each leaf, the number to pad with."""
    lengths: Lengths
    """The widths that a batch may have."""
    side: Annotated[Literal["right", "left"], Lower] = default_of(Pad, "side")


# Its defaults repeat those of `Loader`, which cannot be imported without JAX. A test compares them.
class Settings(Model):
    """A hostglobal configuration."""

    mesh: AxisSizes = Field({"data": -1}, min_length=1)
    """The size of each axis, in order. -1 takes the remaining devices."""
    dcn_mesh: AxisSizes = {}
    """Axes across slices. One that mesh has too is multiplied; the others come first."""
    axis_types: Annotated[Literal["auto", "explicit"], Lower] = "auto"
    partition: Any = "full"
    """A kind, a list of axes for each dimension, or a mapping of those in which "*" is the rest."""
    batch_axes: Texts | None = None
    """The axes over which "batch" splits rows; data and fsdp by default."""
    seq_axes: Texts | None = None
    """The axes over which "batch" splits dimension 1; seq by default."""
    holds: Annotated[Annotated[Literal["examples", "blocks"], Lower] | None, Null] = None
    """Whether a host supplies whole rows, or only its own piece of each dimension."""
    source: AnySource | None = None
    batch_size: Annotated[
        Annotated[Rows | None, Null, Tag("<constant>")]
        | Annotated[dict[str, Rows], ByPosition, Numbered, Tag("<schedule>")]
        | Annotated[ByLength, Tag("<budget>")],
        Discriminator(_tag_of_batch_size),
    ] = None
    """The global number of rows, those by position, or {budget: 65536} for batches by length."""
    shuffle: Annotated[
        Annotated[bool, Tag("a flag")] | Annotated[BlocksShuffle, Tag("by blocks")],
        Discriminator(lambda value: "by blocks" if isinstance(value, dict) else "a flag"),
    ] = False
    """true, false, or {lanes: 256} for data that is read a block at a time."""
    seed: Count = 0
    epochs: Annotated[Positive | None, Null] = 1
    """null repeats for ever."""
    remainder: Annotated[Literal["error", "drop", "pad"], Lower] = "error"
    transform: Annotated[FunctionName | None, Null] = None
    """package.module:function, which is imported when a loader is built."""
    read_threads: Positive = 1
    workers: Annotated[Count, Field(le=arguments.MOST_WORKERS)] = 0
    """Processes that decode and transform examples."""
    skip_bad: Count = 0
    """How many rows of a global batch may be lost to errors in decoding or in the transform."""
    microbatches: Annotated[Positive | None, Null] = None
    """Into how many to cut each batch, for gradient accumulation."""
    pad: Annotated[
        Annotated[Padding | None, Null, Tag("<pad>")] | Annotated[list[Padding], Tag("<pads>")],
        Discriminator(lambda value: "<pads>" if isinstance(value, list) else "<pad>"),
    ] = None
    """For leaves whose rows differ in length; a list if they have lengths of their own."""
    prefetch: Count = 2
    check: Annotated[Literal["none", "shapes", "sampled", "all"], Lower] = "sampled"
    timeout: float = Field(600.0, gt=0)
    """Seconds that one step may be waited for."""
    name: Text = "input"
    """Pairs iterators across hosts."""
    allow: Annotated[Texts | None, Null, AfterValidator(_check_allow)] = None
    """The names of refusals to waive, as their errors give them."""
    cache: Annotated[Place | None, Null] = None
    """The folder or URL for indexes and tokens, in place of $HOSTGLOBAL_CACHE."""
    memory: Annotated[Annotated[str | int, AfterValidator(_as_bytes)] | None, Null] = None
    """The limit on decoded blocks, such as 16GiB, in place of $HOSTGLOBAL_MEMORY."""
    stores: Annotated[dict[Text, dict[Text, Any]], AfterValidator(check_stores)] = {}
    """obstore's options for each URL prefix. ${NAME} in a value comes from the environment."""
    loaders: dict[Text, dict[str, Any]] = {}
    """For each name, keys that take the place of those above."""


def json_schema() -> dict[str, Any]:
    """Gives the JSON Schema of a file."""
    schema = Settings.model_json_schema()
    properties = schema["properties"]

    # `Settings` takes anything for two keys, which are checked elsewhere. One is the partition.
    partition = {"$ref": "#/$defs/Partition"}
    kinds = [spell(kind) for spell in (str.lower, str.upper, str.title) for kind in KINDS]
    properties["partition"] |= partition
    schema["$defs"]["Partition"] = {
        "anyOf": [
            {"enum": kinds},
            {"type": "array", "items": {"anyOf": [{"type": "null"}, TEXTS_SCHEMA]}},
            {"type": "object", "additionalProperties": partition},
        ]
    }

    # The other is `loaders`, each of which may have any other key of the top level.
    loader_keys = [key for key in properties if key != "loaders"]
    properties["loaders"]["additionalProperties"] = {
        "type": "object",
        "properties": {key: {"$ref": f"#/properties/{key}"} for key in loader_keys},
        "additionalProperties": False,
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
