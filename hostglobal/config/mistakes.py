"""Checks a file against the schema, and words its first mistake for the person who wrote it.

pydantic reports each *problem* with a type, and with a *location*: the keys that lead to the value,
among which are the tags of the forms that it chose on the way.
"""

import re
from typing import Any

import pydantic

from hostglobal.arrays.plan.layout import MOST_AXES
from hostglobal.base.errors import suggest
from hostglobal.config.document import Document
from hostglobal.config.images import ExpandFunction, Images
from hostglobal.config.schema import BlocksShuffle, ByLength, Padding, Settings
from hostglobal.config.sources import SOURCE_MODELS, InWaves, MixSource, tag_of
from hostglobal.config.steps import STEP_MODELS, StepEntry
from hostglobal.config.values import Model, lower
from hostglobal.config.yaml_data import Keys

# The model of a mapping, by the tag that it has in a location.
_MODELS_BY_TAG: dict[str, type[Model]] = {
    **{tag_of(kind): model for kind, model in SOURCE_MODELS.items()},
    "by blocks": BlocksShuffle,
    "<budget>": ByLength,
    "<pad>": Padding,
    "<pads>": Padding,
    "<function>": STEP_MODELS["filter"],
    "<expand>": ExpandFunction,
}
_TAGS = {
    *_MODELS_BY_TAG,
    "[key]",
    "a flag",
    "<constant>",
    "<schedule>",
    "<list>",
    "<mapping>",
    "<text>",
}


def validate(document: Document) -> Settings:
    """Gives a document's settings, or raises a `ConfigError` about its first mistake."""
    try:
        settings = Settings.model_validate(document.data)
    except pydantic.ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the better thing to report.
        problem = min(failure.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise document.error(*_explain(problem, document)) from None

    axis_count = len(settings.dcn_mesh | settings.mesh)
    if axis_count > MOST_AXES:
        message = f"has {axis_count} axes, but the most is {MOST_AXES}. Use fewer."
        raise document.error(["mesh"], message)
    return settings


def _explain(problem: Any, document: Document) -> tuple[Keys, str]:
    """Gives the keys that a problem is about, and what to say of them."""
    keys = tuple(key for key in problem["loc"] if key not in _TAGS)
    if problem["type"] == "extra_forbidden":
        return keys, _about_unknown_key(str(keys[-1]), _model_at(problem["loc"], keys))
    if problem["type"] == "missing":
        return keys, f"is missing. {_about_missing_key(keys)}"
    if problem["type"] == "value_error":  # from one of our own checks, which has worded it
        return keys, str(problem["ctx"]["error"])
    if problem["type"].startswith("union_tag"):
        return _about_unknown_kind(problem["input"], keys)
    return keys, _about_wrong_value(problem, keys, document)


def _about_missing_key(keys: Keys) -> str:
    if keys[-1] == "eos":
        return "Give the token that ends a document, or null to add none."
    if keys[-2:] == ("split", "by"):
        return (
            "Name a column, such as `by: id`, and each example keeps its side when the data "
            "changes. `by: null` splits by position, so that any change moves examples between "
            "sides."
        )
    return "Add it."


def _about_unknown_kind(source: Any, keys: Keys) -> tuple[Keys, str]:
    kinds = list(SOURCE_MODELS)
    if keys != ("source",):
        kinds.remove("mix")  # which cannot be a part of another source
    if not isinstance(source, dict) or not isinstance(source.get("kind"), str):
        return keys, f"needs to be a mapping with a `kind`, one of: {', '.join(kinds)}."

    kind = source["kind"]
    if lower(kind) == "tokenized":
        return (*keys, "kind"), (
            "cannot be 'tokenized'. Give the kind of the text, and tokenize it in a step: "
            "`{kind: jsonl, paths: ..., then: [tokenize: {tokenizer: ..., eos: ...}]}`."
        )
    return (*keys, "kind"), f"cannot be {kind!r}. {suggest(kind, kinds)}"


def _about_wrong_value(problem: Any, keys: Keys, document: Document) -> str:
    value = problem["input"]
    if value == "" and ":" in str(keys[-1]):
        return "has no value. Put a space after the colon."
    if value == "":
        return "has no value. Give it one, or remove the line."

    may_be_quoted = not isinstance(value, dict)  # which may be a mistyped override, with a secret
    if may_be_quoted and keys == ("epochs",):
        return f"cannot be {value!r}. Give a whole number from 1, or null to repeat for ever."
    if may_be_quoted and keys[-1:] == ("rolling",) and problem["type"] == "model_type":
        return f"cannot be {value!r}. Give the most files in a wave, as in {{files: 16}}, or null."
    if may_be_quoted and problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        return f"cannot be {value!r}. {suggest(value, choices)}"

    # Otherwise pydantic's own words will do, without those that only Python's users know.
    wanted = problem["msg"].partition(", unable to")[0].replace("Input should", "it should")
    wanted = re.sub(r" or instance of \w+", "", wanted)
    wanted = wanted.replace("a valid dictionary", "a mapping, such as {name: value}")
    wanted = wanted[0].lower() + wanted[1:]
    if document.may_be_secret(keys):
        return f"has a value that does not fit: {wanted}."
    return f"found {value!r:.80}, but {wanted}."


def _about_unknown_key(key: str, model: type[Model]) -> str:
    """Says what to do with a key that a model lacks. Most are known, but wrongly indented."""
    other_models = [*STEP_MODELS.values(), *_MODELS_BY_TAG.values()]
    if model is StepEntry and _is_key_of_any(key, other_models):
        return "unknown step. If it is a setting of the step above, indent it further."
    advice = _where_it_belongs(key, model) or suggest(key, model.model_fields)
    return f"unknown key. {advice}"


def _where_it_belongs(key: str, model: type[Model]) -> str | None:
    """Says where a key should be instead of in this model, if it is known anywhere."""
    is_at_top = model is Settings
    is_in_source = model in SOURCE_MODELS.values()

    if key in STEP_MODELS:
        if is_in_source:
            return f"It is a step: write `then: [{key}: ...]`. {_about_order(key, model)}"
        if is_at_top:
            return f"It is a step: under `source`, write `then: [{key}: ...]`."
        if model in STEP_MODELS.values():
            return "It is a step of its own: start it with a dash, and indent it less."

    if key == "rolling":
        return "It belongs to a source of files, beside its `paths`."
    if is_in_source and key != "column":  # which is more likely a misspelling of `columns`
        for step in ("tokenize", "pack"):
            if key in STEP_MODELS[step].model_fields:
                return f"It belongs to a step: write `then: [{step}: {{{key}: ...}}]`."
    if is_at_top and _is_key_of_any(key, list(SOURCE_MODELS.values())):
        return "It belongs under `source`: indent it."
    if not is_at_top and key in Settings.model_fields:
        return "It belongs at the top level: remove its indentation."
    if key == "with_valid":
        return "It changes the loop, so it is set in code: config.loader(with_valid=True)."
    return None


def _is_key_of_any(key: str, models: list[Any]) -> bool:
    return any(key in model.model_fields for model in models)


def _model_at(location: Keys, keys: Keys) -> type[Model]:
    """Gives the model of the mapping that has the last of these keys."""
    if keys[-3:-2] == ("then",):  # as in then[0].KEY
        return StepEntry
    if keys[-4:-3] == ("then",) and keys[-2] in STEP_MODELS:  # as in then[0].pack.KEY
        return STEP_MODELS[str(keys[-2])]
    if keys[-5:-4] == ("then",) and keys[-2] == "images":  # as in then[0].chat.images.KEY
        return Images
    if keys[-2:-1] == ("rolling",) and location[-2] == "rolling":  # and not a part of that name
        return InWaves
    for tag in reversed(location[:-1]):
        if tag in _MODELS_BY_TAG:
            return _MODELS_BY_TAG[str(tag)]
    return Settings


def _about_order(step: str, source_model: type[Model]) -> str:
    """Says where in `then` a step goes."""
    if source_model is MixSource:
        return "A mix's steps apply to every part, after the part's own."
    if step in ("tokenize", "pack"):
        return "Steps run in the order written, so put `pack` after `tokenize`."
    return "Steps run in the order written."
