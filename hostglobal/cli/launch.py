"""`hostglobal launch` runs a script as several real JAX hosts on this machine's CPU."""

import argparse
import os

from hostglobal.base.errors import ConfigError
from hostglobal.cli import options
from hostglobal.testing.processes import Hosts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_topology(parser, required=True)
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="end every host after this many seconds"
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, as for python -m")
    parser.add_argument("script", metavar="SCRIPT", help="the Python file that each host runs")
    parser.add_argument(
        "args", nargs=argparse.REMAINDER, metavar="ARGS", help="arguments for the script"
    )


def main(args: argparse.Namespace) -> None:
    if not args.m and not os.path.isfile(args.script):
        raise ConfigError(f"there is no script {args.script}. Give the path of a Python file.")
    kind = "module" if args.m else "script"
    with Hosts(args.hosts, args.devices or 1) as hosts:
        hosts.run((kind, args.script, args.args), args.timeout, last=True)
