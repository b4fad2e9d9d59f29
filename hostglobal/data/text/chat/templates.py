"""Finds a chat template, and the special tokens' names, beside a tokenizer.

Of a model on the hub, the cache keeps them in one JSON file. It has a `version`, `templates` by
name, and `tokens`, which has each special token's text, or null if the model has none.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hostglobal.base.errors import ConfigError, SourceError, summarise
from hostglobal.base.extras import require
from hostglobal.base.settings import is_url
from hostglobal.data.text.chat.messages import plain
from hostglobal.data.text.findings import BadTextError
from hostglobal.data.text.tokenizer import folder_of, on_hub
from hostglobal.io.cache import hub_copies
from hostglobal.io.storage.files import MissingError
from hostglobal.io.storage.listing import one, shown

_VERSION = 1
_MOST_BYTES, _MOST_CHARACTERS = 1 << 26, 1 << 18  # of a file of settings; and of a template
_SETTINGS = ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")  # later wins
_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_RESERVED = ("messages", "add_generation_prompt")


class Template(NamedTuple):
    name: str  # what errors call it
    source: str
    variables: dict[str, Any]
    unknown_tokens: list[str]  # variables that would silently print nothing


def is_source(template: str) -> bool:
    """Rather than the path of a file."""
    return re.search(r"\{[{%]", template) is not None


def load_templates(tokenizer: Any, template: Any, variables: Any) -> dict[str, Template]:
    """The `"default"` one, and `"tool_use"` if conversations with tools have their own."""
    own = _checked_variables(variables)
    settings: dict[str, Any] = {"templates": {}, "tokens": {}}
    if isinstance(tokenizer, str | os.PathLike):
        folder = folder_of(tokenizer)
        settings = _settings_on_hub(str(tokenizer)) if folder is None else _settings_in(folder)
        name = f"the chat template of {tokenizer if folder is None else shown(folder)}"
    else:
        name = "the chat template"
    sources = {key: text for key, text in settings["templates"].items() if key in _FILES}
    if template is not None:
        name, source = _given(template)
        sources = {"default": source}
    if "default" not in sources:
        raise ConfigError(
            f"{name} is missing. Name the tokenizer of a model that was trained to chat, or pass "
            "template=, as a file or as text."
        )
    if max(map(len, sources.values())) > _MOST_CHARACTERS:
        raise ConfigError(
            f"{name} has more than {_MOST_CHARACTERS:,} characters, which is the limit for a "
            f"template. Use a shorter one."
        )
    tokens = {key: text for key, text in settings["tokens"].items() if text is not None}
    unknown = [x for x in ("bos_token", "eos_token") if x not in settings["tokens"] | own]
    given = {"tools": None, "documents": None} | tokens | own
    return {key: Template(name, source, given, unknown) for key, source in sources.items()}


def _checked_variables(variables: Any) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise ConfigError(f"variables must be a dict of names, but is {variables!r:.80}.")
    for name in set(variables) & set(_RESERVED):
        raise ConfigError(f"variables cannot set {name!r}, which comes from the data and train_on.")
    try:
        return dict(plain(variables))
    except BadTextError:
        raise ConfigError(f"variables must be JSON-able, but is {variables!r:.80}.") from None


def _given(template: Any) -> tuple[str, str]:
    if not isinstance(template, str | os.PathLike):
        raise ConfigError(f"template must be a file or Jinja's text, but is {template!r:.80}.")
    if isinstance(template, str) and is_source(template):
        return "the chat template", template
    source = _read(template)
    if source.lstrip().startswith(('{"', "{\n", "{\r", "{ ")) or not is_source(source):
        raise ConfigError(
            f"{shown(template)} is not a chat template: it should be Jinja's text, as in "
            f"{_FILES['default']}."
        )
    return f"the chat template {shown(template)}", source


def _read(path: Any) -> str:
    file = one(path)
    if file.size > _MOST_BYTES:
        raise SourceError(
            f"{file.name} has more than 64 MiB, which is too large for a chat template or a "
            f"tokenizer's settings. Check the path."
        )
    try:
        return file.head(file.size).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SourceError(f"{file.name} is not UTF-8 ({error}). Save it as that.") from None


def _settings_in(folder: str) -> dict[str, Any]:
    def text_of(name: str) -> str | None:
        with contextlib.suppress(MissingError):
            return _read(f"{folder}/{name}" if is_url(folder) else os.path.join(folder, name))
        return None

    templates, tokens = dict[str, str](), dict[str, str | None]()
    for name in _SETTINGS:
        try:
            found = json.loads(text_of(name) or "{}")
            if isinstance(listed := found.get("chat_template"), str):
                listed = [{"name": "default", "template": listed}]
            templates |= {each["name"]: each["template"] for each in listed or ()}
            for key, token in found.items():
                token = token.get("content") if isinstance(token, dict) else token
                if key.endswith("_token") and isinstance(token, str | None):
                    tokens[key] = token or tokens.get(key)
        except (ValueError, AttributeError, TypeError, KeyError) as error:
            raise SourceError(
                f"{name} in {shown(folder)} cannot be read ({summarise(error, most=200)}). Mend it."
            ) from None
    files = {key: text for key, name in _FILES.items() if (text := text_of(name))}
    return {"version": _VERSION, "templates": files or templates, "tokens": tokens}


def _settings_on_hub(name: str) -> dict[str, Any]:
    def download() -> bytes:
        hub = require("huggingface_hub", extra="text")
        try:
            folder = hub.snapshot_download(
                **on_hub(name), allow_patterns=[*_SETTINGS, *_FILES.values()]
            )
        except Exception as error:
            raise SourceError(
                f"the chat settings of {name!r} cannot be fetched from the hub "
                f"({summarise(error, most=300)}). Check the name, and HF_TOKEN if it is gated."
            ) from None
        return json.dumps(_settings_in(folder)).encode()

    def parse(content: bytes, place: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if (settings := json.loads(content))["version"] == _VERSION:
                return dict(settings)
        raise SourceError(f"{place} is damaged, or from a later release. Delete it.")

    return hub_copies.load(name, ".chat.json", download, parse)
