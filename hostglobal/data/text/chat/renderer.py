"""Renders conversations by a template, in the process of `sandbox.py`."""

import contextlib
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.extras import require
from hostglobal.data.text.chat import sandbox
from hostglobal.data.text.chat.messages import Chat
from hostglobal.data.text.chat.templates import Template
from hostglobal.data.text.findings import BadTextError


class Renderer:
    """Any thread may use it.

    Attributes:
      marks: Text such as `</think>`, which the template looks for in messages.
    """

    def __init__(self, template: Template) -> None:
        require("jinja2", extra="chat")
        self.name, self._lock = template.name, threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", sandbox.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.close = weakref.finalize(self, _end, self._process)
        paths = list(map(str, sys.path))
        status, found = self._ask((paths, template.source, template.variables))
        if status != "ok":
            raise ConfigError(f"{self.name} is no Jinja template that can be run: {found}.")
        names, self.marks = found
        for name in sorted(set(template.unknown_tokens) & set(names)):
            raise ConfigError(
                f"{self.name} writes {name}, but the tokenizer does not say which token that is. "
                f'Pass variables={{"{name}": ...}}, with its text or with "" for none.'
            )

    def render(self, chats: Sequence[Chat], *, prompt: bool = False) -> list[str | BadTextError]:
        """The text of each, or why the template refuses it. `prompt` adds a generation prompt."""
        requests = [pickle.dumps(_variables_of(chat, prompt)) for chat in chats]
        found: list[str | BadTextError] = []
        for status, value in self._ask(requests):
            if status == "limit":
                raise SourceError(f"{self.name} {value}. Use another template.")
            if status != "ok":
                value = BadTextError.of_record(
                    f"is refused by {self.name} ({value}). Use map to give such records the form "
                    "that it takes, or pass another template."
                )
            found.append(value)
        return found

    def _ask(self, request: Any) -> Any:
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with self._lock:
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                code = process.wait()
            except BaseException:  # its reply would be taken for that of the next request
                process.kill()
                raise
        if code == -signal.SIGPROF:
            raise SourceError(
                f"{self.name} ran for over {sandbox.SECONDS:g} s on one conversation, so it may "
                "never end. Use another template."
            )
        raise SourceError(f"the process that ran {self.name} ended with code {code}.")


def _variables_of(chat: Chat, prompt: bool) -> dict[str, Any]:
    """What the template sees of one conversation. These win over the template's own variables."""
    variables = {"messages": chat.messages, "add_generation_prompt": prompt}
    if chat.tools is not None:
        variables["tools"] = chat.tools
    if chat.variables is not None:
        variables.update(chat.variables)
    return variables


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(OSError), process:  # which closes its pipes, and waits
        pass
