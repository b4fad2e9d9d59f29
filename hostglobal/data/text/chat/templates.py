"""Finds a chat template, and the special tokens' names, beside a tokenizer.

Together those are a model's *settings*, which `transformers` has kept in several files over time.
Of a model on the hub, the cache keeps them in one JSON file. It has a `version`, `templates` by
name, and `tokens`, which has each special token's text, or null if the model has none.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hostglobal.base import utf8
from hostglobal.base.errors import ConfigError, SourceError, summarise
from hostglobal.base.extras import require
from hostglobal.base.settings import is_url
from hostglobal.data.text.chat.messages import plain
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.tokenizer import folder_of, hub_arguments
from hostglobal.io.cache import hub_copies
from hostglobal.io.storage.files import MissingError
from hostglobal.io.storage.listing import one, shown

# The names of the templates that are used.
DEFAULT = "default"
TOOL_USE = "tool_use"  # for conversations with tools, if a model has it

_VERSION = 1
_MOST_BYTES = 1 << 26  # of a file of settings
_MOST_CHARACTERS = 1 << 18  # of a template
_RESERVED_VARIABLES = ("messages", "add_generation_prompt")
_USUAL_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

# Of the JSON files' templates, a later one wins. Any Jinja file wins over them all.
_TOKEN_MAP = "special_tokens_map.json"
_CONFIG = "tokenizer_config.json"
_JSON_FILES = (_TOKEN_MAP, "chat_template.json", _CONFIG)
_JINJA_FILES = {
    DEFAULT: "chat_template.jinja",
    TOOL_USE: "additional_chat_templates/tool_use.jinja",
}

_Settings = dict[str, Any]


class Template(NamedTuple):
    """A chat template, with the variables that it sees for every conversation."""

    name: str  # what errors call it
    source: str
    variables: dict[str, Any]
    unknown_tokens: list[str]  # variables that would silently print nothing


def is_source(template: str) -> bool:
    """Whether the argument `template` is Jinja's text, rather than the path of a file."""
    return re.search(r"\{[{%]", template) is not None


def load_templates(tokenizer: Any, template: Any, variables: Any) -> dict[str, Template]:
    """The `DEFAULT` template and any for `TOOL_USE`, by the arguments of `hg.sources.chats`."""
    users_variables = _checked_variables(variables)
    name, settings = _settings_of(tokenizer)
    if template is None:
        sources = {key: text for key, text in settings["templates"].items() if key in _JINJA_FILES}
    else:
        name, source = _users_template(template)
        sources = {DEFAULT: source}

    if DEFAULT not in sources:
        raise ConfigError(
            f"{name} is missing. Name the tokenizer of a model that was trained to chat, or pass "
            "template=, as a file or as text."
        )
    if max(map(len, sources.values())) > _MOST_CHARACTERS:
        raise ConfigError(
            f"{name} has more than {_MOST_CHARACTERS:,} characters, which is the limit for a "
            f"template. Use a shorter one."
        )

    # A token that the settings give as null is known: the model has none.
    stated = settings["tokens"] | users_variables
    unknown_tokens = [key for key in ("bos_token", "eos_token") if key not in stated]
    tokens = {key: text for key, text in settings["tokens"].items() if text is not None}
    all_variables = {"tools": None, "documents": None} | tokens | users_variables
    return {
        key: Template(name, source, all_variables, unknown_tokens)
        for key, source in sources.items()
    }


def _checked_variables(variables: Any) -> dict[str, Any]:
    """The argument `variables`, in JSON's types."""
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise ConfigError(f"variables must be a dict of names, but is {variables!r:.80}.")
    reserved = [name for name in _RESERVED_VARIABLES if name in variables]
    if reserved:
        raise ConfigError(
            f"variables cannot set {reserved[0]!r}, which comes from the data and train_on."
        )
    try:
        return dict(plain(variables))
    except UnusableRecordError:
        raise ConfigError(f"variables must be JSON-able, but is {variables!r:.80}.") from None


def _users_template(template: Any) -> tuple[str, str]:
    """What errors call the argument `template`, and its source."""
    if not isinstance(template, str | os.PathLike):
        raise ConfigError(f"template must be a file or Jinja's text, but is {template!r:.80}.")
    if isinstance(template, str) and is_source(template):
        return "the chat template", template

    # A file of settings has a template in it, and so would pass for one.
    source = _read(template)
    looks_like_json = source.lstrip().startswith(('{"', "{\n", "{\r", "{ "))
    if looks_like_json or not is_source(source):
        raise ConfigError(
            f"{shown(template)} is not a chat template: it should be Jinja's text, as in "
            f"{_JINJA_FILES[DEFAULT]}."
        )
    return f"the chat template {shown(template)}", source


def _settings_of(tokenizer: Any) -> tuple[str, _Settings]:
    """What errors call a tokenizer's own template, and the settings that lie beside it."""
    if not isinstance(tokenizer, str | os.PathLike):
        return "the chat template", {"templates": {}, "tokens": {}}
    folder = folder_of(tokenizer)
    if folder is not None:
        return f"the chat template of {shown(folder)}", _settings_in(folder)

    model = str(tokenizer)
    download = functools.partial(_download_settings, model)
    settings = hub_copies.load(model, ".chat.json", download, _parse_cached_settings)
    return f"the chat template of {model}", settings


def _settings_in(folder: str) -> _Settings:
    """Gathers the settings from whichever of their files a folder has."""
    templates: dict[str, str] = {}
    contents: dict[str, dict[str, Any]] = {}
    for file_name in _JSON_FILES:
        try:
            content = json.loads(_read_if_present(folder, file_name) or "{}")
            templates |= _templates_in(content)
            contents[file_name] = content
        except (ValueError, AttributeError, TypeError, KeyError) as error:
            raise SourceError(
                f"{file_name} in {shown(folder)} cannot be read ({summarise(error, most=200)}). "
                "Mend it."
            ) from None

    from_jinja_files = {}
    for name, file_name in _JINJA_FILES.items():
        source = _read_if_present(folder, file_name)
        if source:
            from_jinja_files[name] = source
    tokens = _special_tokens(contents[_CONFIG], contents[_TOKEN_MAP])
    return {"version": _VERSION, "templates": from_jinja_files or templates, "tokens": tokens}


def _templates_in(content: dict[str, Any]) -> dict[str, str]:
    """The templates of one JSON file, which has a lone one or a list of named ones."""
    given = content.get("chat_template")
    if isinstance(given, str):
        return {DEFAULT: given}
    return {named["name"]: named["template"] for named in given or ()}


def _special_tokens(config: dict[str, Any], token_map: dict[str, Any]) -> dict[str, str | None]:
    """The special tokens by name, chosen between the two files as `transformers` chooses them."""
    # The map is the older way to store them. It counts only where the config is of that age too,
    # and then it wins, but for a model's own tokens, such as `image_token`.
    if "added_tokens_decoder" in config:
        token_map = {}
    tokens = _tokens_in(config) | _tokens_in(token_map)
    for name, text in _tokens_in(config).items():
        if text is not None and name not in _USUAL_TOKENS:
            tokens[name] = text

    # A model's own tokens may also have a table, which wins over the rest.
    for content in (config, token_map):
        table = content.get("extra_special_tokens")
        if isinstance(table, dict):
            tokens |= _tokens_in(table)
    return tokens


def _tokens_in(content: dict[str, Any]) -> dict[str, str | None]:
    """The special tokens of one JSON file, each of which is text, an object with that, or null."""
    tokens = {}
    for key, value in content.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str | None):
            tokens[key] = text or None
    return tokens


def _read_if_present(folder: str, file_name: str) -> str | None:
    path = f"{folder}/{file_name}" if is_url(folder) else os.path.join(folder, file_name)
    try:
        return _read(path)
    except MissingError:
        return None


def _read(path: Any) -> str:
    file = one(path)
    if file.size > _MOST_BYTES:
        raise SourceError(
            f"{file.name} has more than 64 MiB, which is too large for a chat template or a "
            f"tokenizer's settings. Check the path."
        )
    return utf8.decode(file.head(file.size), file.name)


def _download_settings(model: str) -> bytes:
    """The settings of a model on the hub, as the cache keeps them."""
    hub = require("huggingface_hub", extra="text")
    file_names = [*_JSON_FILES, *_JINJA_FILES.values()]
    try:
        folder = hub.snapshot_download(**hub_arguments(model), allow_patterns=file_names)
    except Exception as error:
        raise SourceError(
            f"the chat settings of {model!r} cannot be fetched from the hub "
            f"({summarise(error, most=300)}). Check the name, and HF_TOKEN if it is gated."
        ) from None
    return json.dumps(_settings_in(folder)).encode()


def _parse_cached_settings(content: bytes, place: str) -> _Settings:
    with contextlib.suppress(ValueError):
        settings: _Settings = json.loads(content)
        if settings["version"] == _VERSION:
            return settings
    raise SourceError(f"{place} is damaged, or from a later release. Delete it.")
