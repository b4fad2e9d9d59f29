"""Find the steps and rows that have some records, with no cluster."""

import argparse
import json
import re
from typing import Any

from hostglobal.base.errors import SourceError, printable
from hostglobal.cli import options
from hostglobal.config.objects import open_by_stages, spec_of
from hostglobal.config.opening import Stage
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.views.conditions import Unparsed
from hostglobal.data.views.filter import matches

_MOST_RECORDS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--where",
        action="append",
        type=_condition,
        required=True,
        metavar="COLUMN=VALUE",
        help="such as id=doc57, or 'score>=3'; if it is repeated, all must hold",
    )
    parser.add_argument(
        "--steps",
        type=options.positive,
        default=100_000,
        metavar="N",
        help="how many steps to search (default: 100,000)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def main(args: argparse.Namespace) -> None:
    config = options.config_to_look_at(args)
    source, stages = open_by_stages(config)
    spec = spec_of(config, source)
    found: list[dict[str, Any]] = [
        {"file": file, "record": record, "found": spec.find(file, record, args.steps)}
        for file, record in _records(stages, args.where)
    ]
    if args.json:
        print(json.dumps(found))
        return
    for each in found:
        print(printable(f"{each['file']}, record {each['record']}"))
        lines = [f"  step {at['step']}, row {at['row']}" for at in each["found"]]
        nowhere = f"  in none of the first {args.steps:,} steps; a view may leave it out"
        print(*lines or [nowhere], sep="\n")


def _condition(text: str) -> tuple[str, str, Unparsed | None]:
    if (found := re.fullmatch(r"([^=!<>]+)(==?|!=|<=?|>=?)(.*)", text, re.DOTALL)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not like id=doc57 or 'score>=3'")
    value = found[3].strip()
    return found[1].strip(), found[2], None if value == "null" else Unparsed(value)


def _records(stages: list[Stage], where: list[Any]) -> list[tuple[str, int]]:
    """Those that meet the conditions, at the first stage of each source that has their columns."""
    found: dict[tuple[str, int], None] = {}
    searched, missing = set[Any](), None
    for dataset in (dataset_of(stage.source) for stage in stages):
        if (files := {file.stamp for file in dataset.storage.files}) <= searched:
            continue
        try:
            indices = matches(dataset, where)
        except NoColumnError as error:
            missing = missing or error
            continue
        searched |= files
        for records in dataset.origins(indices[: _MOST_RECORDS + 1]) if len(indices) else ():
            found |= dict.fromkeys((each["file"], each["record"]) for each in records)
        if len(found) > _MOST_RECORDS:
            raise SourceError(f"more than {_MOST_RECORDS:,} records match. Add a --where.")
    if not found:
        raise (
            missing
            if missing and not searched
            else SourceError(
                "no record matches --where. Check the column and the value; a record that a filter "
                "left out is in no step."
            )
        )
    return list(found)
