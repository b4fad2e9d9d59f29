"""Renders conversations by a template, in a process of its own.

sandbox.py is that process. It says why there is one, and what the requests and the replies are.
"""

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
from hostglobal.data.text.findings import UnusableRecordError


class Renderer:
    """The process of one template. Any thread may use it.

    Attributes:
      name: What errors call the template.
      marks: Text such as `</think>`, which the template looks for in messages.
      close: Ends the process. That also happens when this object is collected.
    """

    def __init__(self, template: Template) -> None:
        require("jinja2", extra="chat")
        self.name = template.name
        self._lock = threading.Lock()

        # With -I and -S, Python runs no start-up code. It is sent our path, to find Jinja by.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", sandbox.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.close = weakref.finalize(self, _end, self._process)

        paths = list(map(str, sys.path))
        status, reply = self._ask((paths, template.source, template.variables))
        if status != sandbox.OK:
            raise ConfigError(f"{self.name} is no Jinja template that can be run: {reply}.")
        names_read, self.marks = reply

        unknown_tokens = set(template.unknown_tokens).intersection(names_read)
        if unknown_tokens:
            name = min(unknown_tokens)
            raise ConfigError(
                f"{self.name} writes {name}, but the tokenizer does not say which token that is. "
                f'Pass variables={{"{name}": ...}}, with its text or with "" for none.'
            )

    def render(
        self, chats: Sequence[Chat], *, prompt: bool = False
    ) -> list[str | UnusableRecordError]:
        """The text of each, or why the template refuses it. `prompt` adds a generation prompt."""
        # Each is pickled alone, since its limits go by its size.
        requests = [pickle.dumps(_variables_of(chat, prompt)) for chat in chats]
        results: list[str | UnusableRecordError] = []
        for status, reply in self._ask(requests):
            if status == sandbox.OK:
                results.append(reply)
            elif status == sandbox.LIMIT:
                raise SourceError(f"{self.name} {reply}. Use another template.")
            else:
                refusal = UnusableRecordError.of_record(
                    f"is refused by {self.name} ({reply}). Use map to give such records the form "
                    "that it takes, or pass another template."
                )
                results.append(refusal)
        return results

    def _ask(self, request: Any) -> Any:
        """Sends a request, and waits for its reply. It raises if the process ends instead."""
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with self._lock:
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                exit_code = process.wait()
            except BaseException:  # its reply would be taken for that of the next request
                process.kill()
                raise

        if exit_code == -signal.SIGPROF:
            raise SourceError(
                f"{self.name} ran for over {sandbox.SECONDS:g} s on one conversation, so it may "
                "never end. Use another template."
            )
        raise SourceError(f"the process that ran {self.name} ended with code {exit_code}.")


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
