"""Arguments that several commands take, and the loading of the file that they name."""

import argparse
import re
import sys
from typing import TYPE_CHECKING, NamedTuple

from hostglobal.base.errors import printable

if TYPE_CHECKING:
    from hostglobal.config.section import Section

ABOUT_CHECKPOINT = "a step's folder, an item in it, or a JSON file of get_state(); local or a URL"


class ConfigChoice(NamedTuple):
    """The file, the overrides and the loader of a command line. Another process can load it too."""

    path: str
    overrides: list[str]
    loader: str | None

    def load(self) -> "Section":
        from hostglobal.config.section import load_section  # here, since `launch` reads no file

        section = load_section(self.path, self.overrides).loader_named(self.loader)

        # A key that the loader sets for itself would hide an override of the top level's, so such
        # an override goes to the loader.
        overrides = []
        for override in self.overrides:
            top_key = re.split("[.=]", override)[0].strip()
            if top_key in section.document.loader_keys:
                override = f"loaders.{self.loader}.{override.strip()}"
            overrides.append(override)
        if overrides == self.overrides:
            return section
        return load_section(self.path, overrides).loader_named(self.loader)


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


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar="PATH",
        help=f"follow the changes that were made to a run, as saved in {ABOUT_CHECKPOINT}",
    )


def choice_of(args: argparse.Namespace) -> ConfigChoice:
    return ConfigChoice(args.config, args.set, args.loader)


def section_of(args: argparse.Namespace) -> "Section":
    """Loads what the arguments of `add_config` name."""
    return choice_of(args).load()


def note_if_top_level(section: "Section") -> None:
    """Says so if the steps that a command reports are not those of any of the file's `loaders`."""
    if section.loaders:
        names = printable(" or ".join(section.loaders))
        print(
            f"This is the file's top level. For a loader's steps, add --loader {names}.",
            file=sys.stderr,
        )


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


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.replace("_", "").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)
