"""What a configuration file may say, and what to tell its writer when it says something else."""

import re
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, Discriminator, Field, Tag

from hostglobal.arrays.plan.layout import MOST_AXES
from hostglobal.arrays.plan.named_partitions import KINDS
from hostglobal.base import arguments
from hostglobal.base.arguments import MOST_WORKERS
from hostglobal.base.errors import suggest
from hostglobal.base.settings import check_stores, parse_size
from hostglobal.config.document import Document, Keys
from hostglobal.config.mix import SOURCES, MixSource, Source
from hostglobal.config.overlap import TRAIN_EVAL_OVERLAP
from hostglobal.config.steps import (
    Chat,
    Function,
    Packing,
    Preferences,
    Select,
    Split,
    Step,
    Tokenize,
    Windows,
)
from hostglobal.config.values import (
    TEXTS,
    Allow,
    ByPosition,
    Count,
    FunctionName,
    Lengths,
    Lower,
    Model,
    Null,
    Numbered,
    Place,
    Positive,
    Rows,
    Sizes,
    Text,
    Texts,
    default_of,
    lower,
    numbers,
)
from hostglobal.loader import spec
from hostglobal.loader.loader import Loader
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import Budget
from hostglobal.stream.pad import Pad

_IN_CODE_ONLY = {
    "with_valid": "It changes the loop, so it is set in code: config.loader(with_valid=True).",
}
_TOKENIZED_IS_A_STEP = (
    "cannot be 'tokenized'. Give the kind of the text, and tokenize it in a step: "
    "`{kind: jsonl, paths: ..., then: [tokenize: {tokenizer: ..., eos: ...}]}`."
)
_SPLIT_NEEDS_BY = (
    "is missing. Name a column, such as `by: id`, and each example keeps its side when the data "
    "changes. `by: null` splits by position, so that any change moves examples between sides."
)
_TAGS = {*SOURCES, "[key]", "a flag", "by blocks", "<constant>", "<schedule>", "<pad>", "<pads>"}
_TAGS |= {"<list>", "<function>", "<mapping>", "<budget>"}


def _check_size(size: str | int) -> int:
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


def _kind_of_size(value: Any) -> str:
    if not isinstance(value, dict):
        return "<constant>"
    return "<budget>" if value.keys() & ByLength.model_fields else "<schedule>"


class Padding(Model):
    """Pads some leaves to a width that hosts agree on."""

    values: Annotated[dict[Text, Any], Field(min_length=1), AfterValidator(numbers)]
    """For each leaf, the number to pad with."""
    lengths: Lengths
    """The widths that a batch may have."""
    side: Annotated[Literal["right", "left"], Lower] = default_of(Pad, "side")


class Settings(Model):
    """A hostglobal configuration."""

    mesh: Sizes = Field({"data": -1}, min_length=1)
    """The size of each axis, in order. -1 takes the remaining devices."""
    dcn_mesh: Sizes = {}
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
    source: Source | None = None
    batch_size: Annotated[
        Annotated[Rows | None, Null, Tag("<constant>")]
        | Annotated[dict[str, Rows], ByPosition, Numbered, Tag("<schedule>")]
        | Annotated[ByLength, Tag("<budget>")],
        Discriminator(_kind_of_size),
    ] = None
    """The global number of rows, those by position, or {budget: 65536} for batches by length."""
    shuffle: Annotated[
        Annotated[bool, Tag("a flag")] | Annotated[BlocksShuffle, Tag("by blocks")],
        Discriminator(lambda value: "by blocks" if isinstance(value, dict) else "a flag"),
    ] = default_of(Loader, "shuffle")
    """true, false, or {lanes: 256} for data that is read a block at a time."""
    seed: Count = default_of(Loader, "seed")
    epochs: Annotated[Positive | None, Null] = default_of(Loader, "epochs")
    """null repeats for ever."""
    remainder: Annotated[Literal["error", "drop", "pad"], Lower] = default_of(Loader, "remainder")
    transform: Annotated[FunctionName | None, Null] = None
    """package.module:function, which is imported when a loader is built."""
    read_threads: Positive = default_of(Loader, "read_threads")
    workers: Annotated[Count, Field(le=MOST_WORKERS)] = default_of(Loader, "workers")
    """Processes that decode and transform examples."""
    skip_bad: Count = default_of(Loader, "skip_bad")
    """How many rows of a global batch may be lost to errors in decoding or in the transform."""
    pad: Annotated[
        Annotated[Padding | None, Null, Tag("<pad>")] | Annotated[list[Padding], Tag("<pads>")],
        Discriminator(lambda value: "<pads>" if isinstance(value, list) else "<pad>"),
    ] = None
    """For leaves whose rows differ in length; a list if they have lengths of their own."""
    prefetch: Count = default_of(Loader, "prefetch")
    check: Annotated[Literal["none", "shapes", "sampled", "all"], Lower] = default_of(
        Loader, "check"
    )
    timeout: float = Field(default_of(Loader, "timeout"), gt=0)
    """Seconds that one step may be waited for."""
    name: Text = default_of(Loader, "name")
    """Pairs iterators across hosts."""
    allow: Annotated[Allow, AfterValidator(_check_allow)] = None
    """The names of refusals to waive, as their errors give them."""
    cache: Annotated[Place | None, Null] = None
    """The folder or URL for indexes and tokens, in place of $HOSTGLOBAL_CACHE."""
    memory: Annotated[Annotated[str | int, AfterValidator(_check_size)] | None, Null] = None
    """The limit on decoded blocks, such as 16GiB, in place of $HOSTGLOBAL_MEMORY."""
    stores: Annotated[dict[Text, dict[Text, Any]], AfterValidator(check_stores)] = {}
    """obstore's options for each URL prefix. ${NAME} in a value comes from the environment."""
    loaders: dict[Text, dict[str, Any]] = {}
    """For each name, keys that take the place of those above."""


_MODELS: dict[str, type[Model]] = {
    **SOURCES,
    "by blocks": BlocksShuffle,
    "<budget>": ByLength,
    "tokenize": Tokenize,
    "chat": Chat,
    "preferences": Preferences,
    "pack": Packing,
    "<pad>": Padding,
    "select": Select,
    "<function>": Function,
    "map": Function,
    "split": Split,
    "windows": Windows,
}


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema()
    partition = {"$ref": "#/$defs/Partition"}
    schema["properties"]["partition"] |= partition
    own = {key: part for key, part in schema["properties"].items() if key != "loaders"}
    schema["properties"]["loaders"]["additionalProperties"] = {
        "type": "object",
        "properties": {key: {"$ref": f"#/properties/{key}"} for key in own},
        "additionalProperties": False,
    }
    schema["$defs"]["Partition"] = {
        "anyOf": [
            {
                "enum": [
                    spell(kind) for spell in (str.lower, str.upper, str.title) for kind in KINDS
                ]
            },
            {"type": "array", "items": {"anyOf": [{"type": "null"}, TEXTS]}},
            {"type": "object", "additionalProperties": partition},
        ]
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def validate(document: Document) -> Settings:
    try:
        settings = Settings.model_validate(document.data)
    except pydantic.ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the better thing to report.
        problem = min(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise document.error(*_explain(problem, document)) from None
    if (axes := len(settings.dcn_mesh | settings.mesh)) > MOST_AXES:
        raise document.error(["mesh"], f"has {axes} axes, but the most is {MOST_AXES}. Use fewer.")
    return settings


def _explain(problem: Any, document: Document) -> tuple[Keys, str]:
    keys = tuple(key for key in problem["loc"] if key not in _TAGS)
    kind, found, context = problem["type"], problem["input"], problem.get("ctx", {})
    if kind == "extra_forbidden":
        return keys, _about_unknown_key(problem["loc"], keys)
    if kind == "missing" and keys[-1] == "eos":
        return keys, "is missing. Give the token that ends a document, or null to add none."
    if kind == "missing" and keys[-2:] == ("split", "by"):
        return keys, _SPLIT_NEEDS_BY
    if kind == "missing":
        return keys, "is missing. Add it."
    if kind == "value_error":
        return keys, str(context["error"])
    if kind.startswith("union_tag"):
        kinds = [
            tag.removeprefix("kind: ") for tag in SOURCES if len(keys) == 1 or "mix" not in tag
        ]
        if not isinstance(found, dict) or not isinstance(found.get("kind"), str):
            return keys, f"needs to be a mapping with a `kind`, one of: {', '.join(kinds)}."
        if lower(found["kind"]) == "tokenized":
            return (*keys, "kind"), _TOKENIZED_IS_A_STEP
        return (*keys, "kind"), f"cannot be {found['kind']!r}. {suggest(found['kind'], kinds)}"
    if found == "" and ":" in str(keys[-1]):
        return keys, "has no value. Put a space after the colon."
    if found == "":
        return keys, "has no value. Give it one, or remove the line."
    is_scalar = not isinstance(found, dict)  # a mapping may be a mistyped override, with a secret
    if keys == ("epochs",) and is_scalar:
        return keys, f"cannot be {found!r}. Give a whole number from 1, or null to repeat for ever."
    if kind == "literal_error" and is_scalar:
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return keys, f"cannot be {found!r}. {suggest(found, choices)}"
    wanted = problem["msg"].partition(", unable to")[0].replace("Input should", "it should")
    wanted = re.sub(r" or instance of \w+", "", wanted)
    wanted = wanted.replace("a valid dictionary", "a mapping, such as {name: value}")
    wanted = wanted[0].lower() + wanted[1:]
    if document.may_be_secret(keys):
        return keys, f"has a value that does not fit: {wanted}."
    return keys, f"found {found!r:.80}, but {wanted}."


def _about_unknown_key(location: Keys, keys: Keys) -> str:
    """Says where a key belongs. `location` is its `keys`, with pydantic's tags among them."""
    key = str(keys[-1])
    model = _model_at(location, keys)
    is_in_source = model in SOURCES.values()

    if model is Step and any(key in each.model_fields for each in _MODELS.values()):
        return "unknown step. If it is a setting of the step above, indent it further."
    if is_in_source and key in Step.model_fields:
        return f"unknown key. It is a step: write `then: [{key}: ...]`. {_order_of(key, model)}"
    if model is Settings and key in Step.model_fields:
        return f"unknown key. It is a step: under `source`, write `then: [{key}: ...]`."
    if keys[-4:-3] == ("then",) and key in Step.model_fields:
        return "unknown key. It is a step of its own: start it with a dash, and indent it less."

    if is_in_source and key != "column":  # which is more likely a misspelling of `columns`
        for step in ("tokenize", "pack"):
            if key in _MODELS[step].model_fields:
                return f"unknown key. It belongs to a step: write `then: [{step}: {{{key}: ...}}]`."
    if model is Settings and any(key in each.model_fields for each in SOURCES.values()):
        return "unknown key. It belongs under `source`: indent it."
    if model is not Settings and key in Settings.model_fields:
        return "unknown key. It belongs at the top level: remove its indentation."
    advice = _IN_CODE_ONLY.get(key) or suggest(key, model.model_fields)
    return f"unknown key. {advice}"


def _model_at(location: Keys, keys: Keys) -> type[Model]:
    """The model of the mapping that has the last of these keys."""
    if keys[-3:-2] == ("then",):
        return Step
    if "<pads>" in location:
        return Padding
    if len(keys) == 1:
        return Settings
    return _MODELS.get(str(location[-2]), Settings)


def _order_of(step: str, source: type[Model]) -> str:
    """Says where in `then` a step goes."""
    if source is MixSource:
        return "A mix's steps apply to every part, after the part's own."
    if step in ("tokenize", "pack"):
        return "Steps run in the order written, so put `pack` after `tokenize`."
    return "Steps run in the order written."
