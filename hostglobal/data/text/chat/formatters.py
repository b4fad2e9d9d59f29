"""Gives each conversation to the `Formatter` for its template and its record's variables.

A variable such as `enable_thinking` can change where a turn starts, so each set of variables has a
formatter of its own. Those of one template share its process.
"""

import collections
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base.errors import ConfigError
from hostglobal.data.text.chat.control import ControlTokens
from hostglobal.data.text.chat.formatter import Formatted, Formatter
from hostglobal.data.text.chat.messages import Chat
from hostglobal.data.text.chat.records import VARIABLES
from hostglobal.data.text.chat.renderer import Renderer
from hostglobal.data.text.chat.templates import Template
from hostglobal.data.text.findings import RECORD, BadTextError
from hostglobal.data.text.tokenizer import Tokenizer

_FORMATTERS_KEPT = 32

_Choice = tuple[str, str]  # a template's name, and variables as JSON, or "" for none

_making = threading.Lock()


class Formatters:
    """Each is made on first use, so that a warm start runs no template. Any thread may use it."""

    def __init__(
        self, templates: Mapping[str, Template], tokenizer: Tokenizer, *, special: str, prompt: bool
    ) -> None:
        self._templates = templates
        self._tokenizer = tokenizer
        self._special = special
        self._prompt = prompt
        self._renderers: dict[str, Renderer] = {}
        self._controls: dict[frozenset[str], ControlTokens] = {}
        self._formatters: dict[_Choice, Formatter] = {}  # the last is the latest that was used

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_renderers": {}, "_controls": {}, "_formatters": {}}

    def close(self) -> None:
        """Ends the templates' processes."""
        self._formatters.clear()
        self._controls.clear()
        while self._renderers:
            _, renderer = self._renderers.popitem()
            renderer.close()

    def format(self, chats: Sequence[Chat], *, with_texts: bool) -> list[Formatted | BadTextError]:
        """What `Formatter.format` gives for each."""
        has_tool_template = "tool_use" in self._templates
        places: dict[_Choice, list[int]] = collections.defaultdict(list)
        for place, chat in enumerate(chats):
            name = "tool_use" if has_tool_template and chat.tools else "default"
            variables = json.dumps(chat.variables) if chat.variables else ""
            places[name, variables].append(place)

        results: dict[int, Formatted | BadTextError] = {}
        for choice, own_places in places.items():
            try:
                formatter = self._formatter(choice)
            except BadTextError as error:
                results |= dict.fromkeys(own_places, error)
                continue
            own_chats = [chats[place] for place in own_places]
            results.update(zip(own_places, formatter.format(own_chats, with_texts=with_texts)))
        return [results[place] for place in range(len(chats))]

    def _formatter(self, choice: _Choice) -> Formatter:
        with _making:
            formatter = self._formatters.pop(choice, None) or self._new_formatter(*choice)
            self._formatters[choice] = formatter
            if len(self._formatters) > _FORMATTERS_KEPT:
                least_recent = next(iter(self._formatters))
                del self._formatters[least_recent]
            return formatter

    def _new_formatter(self, name: str, variables: str) -> Formatter:
        if name not in self._renderers:
            self._renderers[name] = Renderer(self._templates[name])
        try:
            return Formatter(
                self._renderers[name],
                self._tokenizer,
                json.loads(variables) if variables else None,
                self._control_tokens,
                special=self._special,
                prompt=self._prompt,
            )
        except ConfigError as error:
            if not variables:
                raise
            raise BadTextError(f"with the {VARIABLES} of {RECORD}, {error}") from None

    def _control_tokens(self, tokens: frozenset[str]) -> ControlTokens:
        """Formatters share these, since each may come to hold a copy of the tokenizer."""
        if tokens not in self._controls:
            self._controls[tokens] = ControlTokens(self._tokenizer, tokens)
        return self._controls[tokens]
