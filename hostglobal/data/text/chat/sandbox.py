"""The process that runs a chat template. It is a script, and imports nothing of this package.

A template is a stranger's code. Jinja's sandbox keeps it from files and attributes, but cannot stop
`9 ** 9 ** 9` or `"a" * 10 ** 12`. So it runs here, where the system limits its time and memory.

Requests and replies are pickled. The first request has the template, and each later one has a list
of conversations, as variables. Each reply is `("ok", value)`, `("error", text)` if the template
refuses one conversation, or `("limit", text)`.
"""

import contextlib
import datetime
import json
import pickle
import re
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

SECONDS, MEMORY = 2.0, 2 << 30  # of the processor for a short conversation; and bytes
_SECONDS_A_MESSAGE, _SECONDS_A_BYTE = 0.01, 1e-6
_CHARACTERS, _CHARACTERS_A_BYTE = 1 << 20, 16  # of output
_TODAY = datetime.datetime(2026, 1, 1)


class _TooLongError(Exception):
    pass


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.path[:], source, variables = pickle.load(requests)
    environment, compiled = _environment(), list[Any]()
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))

    def start() -> tuple[list[str], list[str]]:
        compiled.append(environment.from_string(source))
        return _inspect(environment.parse(source))

    def render(request: bytes) -> tuple[str, Any]:
        given = variables | pickle.loads(request)
        seconds = _SECONDS_A_MESSAGE * len(given["messages"]) + _SECONDS_A_BYTE * len(request)
        most = _CHARACTERS + _CHARACTERS_A_BYTE * len(request)
        return _limited(lambda: _at_most(most, compiled[0].render(given)), SECONDS + seconds)

    reply: Any = _limited(start, SECONDS + 20 * _SECONDS_A_BYTE * len(source))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            reply = []
            for request in pickle.load(requests):
                reply.append(render(request))
                if reply[-1][0] == "limit":
                    break


def _limited(work: Callable[[], Any], seconds: float) -> tuple[str, Any]:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return "ok", work()
    except (MemoryError, _TooLongError):
        return "limit", "grows without end"
    except Exception as error:
        line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
        return "error", f"{type(error).__name__}{line}: {error!s:.300}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _at_most(characters: int, text: str) -> str:
    if len(text) > characters:
        raise _TooLongError
    return str.__str__(text)


def _environment() -> Any:
    """It has what `transformers` gives a template, but for the date and random numbers."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks targets for `transformers`. We only print what it encloses."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], True))

    class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
        def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
            """Jinja would print nothing, and go on."""
            raise jinja2.exceptions.SecurityError(f"a template may not use {attribute!r}")

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def namespace(*args: Any, **values: Any) -> Any:
        return jinja2.utils.Namespace(*args, **values)

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    del environment.filters["random"]
    environment.filters["tojson"] = tojson
    # Functions, since a class would let a template reach its methods.
    environment.globals = {
        "range": jinja2.sandbox.safe_range,
        "dict": lambda *args, **values: dict(*args, **values),
        "namespace": namespace,
        "cycler": lambda *items: jinja2.utils.Cycler(*items),
        "joiner": lambda sep=", ": jinja2.utils.Joiner(sep),
        "raise_exception": raise_exception,
        "strftime_now": lambda form: _TODAY.strftime(form),
    }
    return environment


def _inspect(tree: Any) -> tuple[list[str], list[str]]:
    """The names that a template reads, and the marks, such as `</think>`, that it looks for."""
    from jinja2 import nodes

    names = {each.name for each in tree.find_all(nodes.Name) if each.ctx == "load"}
    names -= {each.name for each in tree.find_all(nodes.Name) if each.ctx != "load"}
    operands = [each.expr for each in tree.find_all((nodes.Compare, nodes.Operand))]
    operands += [x for each in tree.find_all((nodes.Call, nodes.Filter)) for x in each.args]
    texts = {x.value for x in operands if isinstance(x, nodes.Const) and isinstance(x.value, str)}
    return sorted(names), sorted(x for x in texts if re.fullmatch(r"[<\[/]\S{2,60}", x.strip()))


if __name__ == "__main__":
    main()
