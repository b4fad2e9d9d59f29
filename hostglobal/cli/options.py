"""Arguments that several commands take."""

import argparse
import re
import sys

from hostglobal.base.errors import printable
from hostglobal.config.objects import Config, is_own_key, load_config, setting, variant


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.replace("_", "").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def add_topology(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--hosts",
        type=positive,
        metavar="N",
        required=required,
        help="how many hosts, each of which is one JAX process",
    )
    parser.add_argument(
        "--devices", type=positive, metavar="D", help="how many devices each host has (default: 1)"
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file that describes the data")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the file, such as mesh.data=4; may be repeated",
    )
    parser.add_argument("--loader", metavar="NAME", help="use this one of the file's `loaders`")


def config_to_look_at(args: argparse.Namespace) -> Config:
    """It says so if the steps are not those of any of the file's `loaders`."""
    config = config_of(args.config, args.set, args.loader)
    if names := list(setting(config, "loaders")):
        hint = printable(" or ".join(names))
        print(
            f"This is the file's top level. For a loader's steps, add --loader {hint}.",
            file=sys.stderr,
        )
    return config


def config_of(path: str, overrides: list[str], loader: str | None) -> Config:
    config = variant(load_config(path, overrides=overrides), loader)
    # What the loader sets for itself would otherwise hide an override.
    hidden = [each for each in overrides if is_own_key(config, re.split("[.=]", each)[0].strip())]
    if not hidden:
        return config
    moved = [f"loaders.{loader}.{each.strip()}" if each in hidden else each for each in overrides]
    return variant(load_config(path, overrides=moved), loader)
