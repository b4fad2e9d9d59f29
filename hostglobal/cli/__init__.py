"""The `hostglobal` command.

Each subcommand is the module of that name in this package, which has `add_arguments(parser)` and
`main(args)`. Only the one that runs is imported, so `--help` is quick, and `prepare` loads no JAX.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from hostglobal.base.errors import HostGlobalError, HostTimeoutError, printable

_COMMANDS = {
    "launch": "Run a script as several real JAX hosts on this machine's CPU.",
    "prepare": "Fill and verify the cache for a configuration's data, so a job builds nothing.",
    "cache": "List what the cache holds, or remove some of it.",
    "run": "Stream a configuration's data, and report its speed and a digest of its batches.",
    "show": "Print the examples of one step, and the records that they come from, with no cluster.",
    "find": "Find the steps and rows that have some records, with no cluster.",
    "seen": "Count what a run had trained on by a checkpoint, with no cluster.",
    "explain": "Show which host would read which rows of a batch. It needs no cluster.",
    "schema": "Print the JSON Schema of the YAML files, for editors.",
}
_TIMED_OUT = 124  # as timeout(1) has it
_ENDED_BY_SIGNAL = 128  # plus the signal's number, as shells have it


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch system's locale may be plain ASCII
    args = _parse(sys.argv[1:] if argv is None else argv)
    _unwind_on_signals()

    try:
        args.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _ENDED_BY_SIGNAL + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python flushes again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _ENDED_BY_SIGNAL + signal.SIGPIPE
    except (HostGlobalError, ModuleNotFoundError, OSError) as error:
        notes = map(printable, getattr(error, "__notes__", ()))
        print(f"hostglobal: {error}", *notes, file=sys.stderr)
        return _exit_code_for(error)
    return 0


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Parses the command line. The result's `main` is that of the command."""
    parser = argparse.ArgumentParser("hostglobal", description="Input for multi-host JAX.")
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="show program's version number and exit"
    )

    # No option before the command takes a value, so the command is the first plain word.
    chosen = next((word for word in words if not word.startswith("-")), None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, about in _COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)

    args, unknown = parser.parse_known_args(words)
    if unknown:
        # argparse would quote all of `--sett key=value`, whose value may be secret.
        parser.error(f"unrecognized arguments: {printable(unknown[0].partition('=')[0])}")
    return args


class _PrintVersion(argparse.Action):
    """As argparse's own action, but the version is looked up only if it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata

        try:
            print(metadata.version("hostglobal"))
        except metadata.PackageNotFoundError:
            print("unknown, since it is not installed")
        parser.exit()


def _unwind_on_signals() -> None:
    """Turns signals into exceptions, so that the processes which a command started are ended."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(_ENDED_BY_SIGNAL + received))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for `command &`


def _exit_code_for(error: Exception) -> int:
    from hostglobal.testing import HostExitError  # here, since `--help` needs none of that package

    if isinstance(error, HostExitError):
        return error.exit_code
    if isinstance(error, HostTimeoutError):
        return _TIMED_OUT
    return 1
