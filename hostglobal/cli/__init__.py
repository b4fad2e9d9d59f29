"""The `hostglobal` command."""

import argparse
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Sequence

from hostglobal.base.errors import HostGlobalError, HostTimeoutError, printable
from hostglobal.cli import explain, find, launch, prepare, run, schema, show
from hostglobal.testing import HostExitError

_TIMED_OUT = 124  # as timeout(1) has it


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("hostglobal", description="Input for multi-host JAX.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (launch, prepare, run, show, find, explain, schema):
        name, about = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch system's locale may be plain ASCII
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # such as `--sett key=value`, whose value may be secret
        parser.error(f"unrecognized arguments: {printable(unknown[0].partition('=')[0])}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the hosts are ended too
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for `command &`
    try:
        args.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (HostGlobalError, ModuleNotFoundError, OSError) as error:
        print(
            f"hostglobal: {error}",
            *map(printable, getattr(error, "__notes__", ())),
            file=sys.stderr,
        )
        if isinstance(error, HostExitError):
            return error.exit_code
        return _TIMED_OUT if isinstance(error, HostTimeoutError) else 1
    return 0


def _version() -> str:
    try:
        return importlib.metadata.version("hostglobal")
    except importlib.metadata.PackageNotFoundError:
        return "unknown, since it is not installed"
