"""`hostglobal cache list` and `hostglobal cache remove`. io/cache/inventory.py does the work."""

import argparse
import time
from collections.abc import Sequence

from hostglobal.base import settings
from hostglobal.base.errors import ConfigError, printable, size_of
from hostglobal.io.cache.inventory import Inventory, Item
from hostglobal.io.cache.store import Store

_HEADINGS = ("ID", "kind", "size", "age", "source")
_SECONDS_IN = {"d": 86_400, "h": 3_600, "min": 60}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION", dest="action")
    _add_action(actions, "list", "Show what the cache holds: its kind, size, age and source.")
    remove = _add_action(actions, "remove", "Delete some of it. A later run builds it again.")
    remove.add_argument("ids", nargs="+", metavar="ID", help="as `hostglobal cache list` shows it")


def _add_action(
    actions: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, about: str
) -> argparse.ArgumentParser:
    parser = actions.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.add_argument(
        "--cache",
        metavar="PLACE",
        help="the cache's folder or URL (default: $HOSTGLOBAL_CACHE, or else your own)",
    )
    return parser


def main(args: argparse.Namespace) -> None:
    if args.cache == "":  # as an unset variable gives
        raise ConfigError("--cache is empty. Name a folder or a URL, or leave it out.")
    settings.configure(cache=args.cache)
    store = Store()
    inventory = Inventory(store)
    place = printable(str(store.root))
    if args.action == "list":
        _print_list(inventory, place)
        return

    removal = inventory.remove(args.ids)
    print(f"Removed {size_of(removal.removed)} from {place}.")
    if removal.shared:
        print(f"Kept {size_of(removal.shared)}, which other items use too.")


def _print_list(inventory: Inventory, place: str) -> None:
    if not inventory.items:
        print(f"{place} is empty.")
        return

    now = time.time()
    rows = [
        (item.id, item.kind, size_of(item.size), _age(now - item.written), _source(item))
        for item in inventory.items
    ]
    _print_table([_HEADINGS, *rows])

    print(f"\n{place} holds {size_of(inventory.size)}.")
    if sum(item.size for item in inventory.items) > inventory.size:
        print("Some items share files, as a source does before and after a file is added.")


def _age(seconds: float) -> str:
    """A time in the largest unit that it fills, such as `3 h`."""
    for unit, length in _SECONDS_IN.items():
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(int(seconds), 0)} s"  # a store's clock may be ahead of ours


def _source(item: Item) -> str:
    if item.first_file is None:
        return "(not recorded)"
    first_file = printable(item.first_file)
    if item.file_count == 1:
        return first_file
    return f"{first_file} and {item.file_count - 1:,} more"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths)]
        print("  ".join(cells).rstrip())
