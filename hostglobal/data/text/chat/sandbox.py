"""The process that runs a chat template. It is a script, and imports nothing of this package.

A template is a stranger's code. Jinja's sandbox keeps it from files and attributes, but cannot stop
`9 ** 9 ** 9` or `"a" * 10 ** 12`. So it runs here, where the system limits its time and memory.

Requests and replies are pickled. The first request has the template, and each later one has a list
of conversations, as variables. The reply for each is `(OK, value)`, `(ERROR, text)` if the template
refuses it, or `(LIMIT, text)`. A template that runs out of time ends the process by SIGPROF.
"""

import contextlib
import datetime
import functools
import json
import pickle
import re
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

OK = "ok"
ERROR = "error"
LIMIT = "limit"

MEMORY = 2 << 30  # bytes

# The processor's time for one conversation, which grows with its size.
SECONDS = 2.0
_SECONDS_A_MESSAGE = 0.01
_SECONDS_A_BYTE = 1e-6
_SECONDS_A_BYTE_OF_TEMPLATE = 20e-6  # to compile it

# The most output for one conversation, likewise.
_CHARACTERS = 1 << 20
_CHARACTERS_A_BYTE = 16

# Some templates print the date, but tokens must not depend on the day on which they were made.
_TODAY = datetime.datetime(2026, 1, 1)

Reply = tuple[str, Any]


class _TooLongError(Exception):
    """A template has printed more than its conversation can account for."""


def main() -> None:
    """Answers requests until the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    parents_path, source, variables = pickle.load(sys.stdin.buffer)
    sys.path[:] = parents_path
    environment = _environment()
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))

    with contextlib.suppress(EOFError, BrokenPipeError):
        # Compiling is limited too, since Jinja works out constant expressions then.
        seconds = SECONDS + _SECONDS_A_BYTE_OF_TEMPLATE * len(source)
        status, compiled = _limited(functools.partial(_compile, environment, source), seconds)
        if status != OK:
            _send((status, compiled))
            return
        template, names_and_marks = compiled
        _send((OK, names_and_marks))

        while True:
            replies = []
            for request in pickle.load(sys.stdin.buffer):
                status, value = _render(template, variables, request)
                replies.append((status, value))
                if status == LIMIT:
                    break
            _send(replies)


def _send(reply: Any) -> None:
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _compile(environment: Any, source: str) -> tuple[Any, tuple[list[str], list[str]]]:
    """The template, and what the parent needs to know of it."""
    template = environment.from_string(source)
    tree = environment.parse(source)
    return template, (_names_read(tree), _marks_sought(tree))


def _render(template: Any, templates_variables: dict[str, Any], request: bytes) -> Reply:
    """The reply for one pickled conversation."""
    variables = templates_variables | pickle.loads(request)
    seconds = SECONDS + _SECONDS_A_MESSAGE * len(variables["messages"])
    seconds += _SECONDS_A_BYTE * len(request)
    most_characters = _CHARACTERS + _CHARACTERS_A_BYTE * len(request)

    def render() -> str:
        text = template.render(variables)
        if len(text) > most_characters:
            raise _TooLongError
        return str.__str__(text)  # the parent must unpickle no subclass that a template made

    return _limited(render, seconds)


def _limited(work: Callable[[], Any], seconds: float) -> Reply:
    """Does some work, and ends the process if that takes more of the processor than `seconds`."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return OK, work()
    except (MemoryError, _TooLongError):
        return LIMIT, "grows without end"
    except Exception as error:
        line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
        return ERROR, f"{type(error).__name__}{line}: {error!s:.300}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _environment() -> Any:
    """Jinja's sandbox, with what `transformers` gives a template, but for random numbers."""
    # Jinja can be found only once the parent has sent its path.
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks targets for `transformers`. We only print what it encloses."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)  # the tag's own name
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            return jinja2.nodes.Scope(body)

    class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
        def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
            """Raises, where Jinja would print nothing and go on."""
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
        """Unlike Jinja's own filter, it neither escapes HTML nor sorts keys."""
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


def _names_read(tree: Any) -> list[str]:
    """The variables that a template reads and never sets."""
    from jinja2 import nodes

    uses = list(tree.find_all(nodes.Name))
    names_read = {use.name for use in uses if use.ctx == "load"}
    names_set = {use.name for use in uses if use.ctx != "load"}
    return sorted(names_read - names_set)


def _marks_sought(tree: Any) -> list[str]:
    """The marks, such as `</think>`, that a template looks for in messages."""
    from jinja2 import nodes

    # It does so as in `"</think>" in content`, or `content.split("</think>")`.
    operands = [node.expr for node in tree.find_all((nodes.Compare, nodes.Operand))]
    for call in tree.find_all((nodes.Call, nodes.Filter)):
        operands += call.args

    constants = [operand.value for operand in operands if isinstance(operand, nodes.Const)]
    texts = {constant for constant in constants if isinstance(constant, str)}
    return sorted(text for text in texts if re.fullmatch(r"[<\[/]\S{2,60}", text.strip()))


if __name__ == "__main__":
    main()
