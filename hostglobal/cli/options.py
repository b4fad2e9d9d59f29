"""Arguments that several commands take."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def add_topology(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--hosts", type=positive, metavar="N", required=required, help="processes")
    parser.add_argument("--devices", type=positive, metavar="D", help="for each host (default: 1)")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the file, such as mesh.data=4; may be repeated",
    )
