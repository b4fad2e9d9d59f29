"""`hostglobal find` gives the steps and rows that have some records, with no cluster.

It first finds the records that meet the conditions, and then asks the stream where each one is.
Of a `Rolling`, it searches only the waves that those steps read. With a checkpoint, it leaves out
the places at which the run skipped or excluded a record.
"""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from hostglobal.base.errors import SourceError, printable
from hostglobal.cli import options
from hostglobal.cli.saved_run import find_state, saved_run
from hostglobal.config.opening import Stage
from hostglobal.config.overlap import check_overlap
from hostglobal.config.section import Section
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.views.condition_values import Unparsed
from hostglobal.data.views.filter import matches
from hostglobal.data.within_waves import making_a_wave
from hostglobal.io.storage.files import Stamp
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec

_MOST_RECORDS = 1000
_DEFAULT_STEPS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_checkpoint(parser)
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
        metavar="N",
        help="how many steps to search (default: those before --checkpoint, or else 100,000)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def main(args: argparse.Namespace) -> None:
    section = options.section_of(args)
    options.note_if_top_level(section)
    found = None if args.checkpoint is None else find_state(section, args.checkpoint)
    check_overlap(section)
    opened = section.open()
    stream = section.stream(opened.source)
    steps = _DEFAULT_STEPS
    if found is not None:
        run = saved_run(section, stream, found)
        stream = run.stream
        steps = run.step
        _note_forgotten_steps(stream)
    if args.steps is not None:
        steps = args.steps

    stages: Iterable[Stage] = [stage for of_part in opened.stages.values() for stage in of_part]
    if isinstance(stream, RollingSpec):
        stages = itertools.chain(stages, _stages_of_waves(section, stream, steps))
    records = _matching_records(stages, args.where)
    if not records:
        raise _no_match(steps if isinstance(stream, RollingSpec) else None)

    results: list[dict[str, Any]] = [
        {"file": file, "record": record, "found": stream.find(file, record, steps)}
        for file, record in records
    ]
    if args.json:
        print(json.dumps(results))
        return

    searched = "the steps that were searched"
    if not stream.first_position:
        searched = f"the first {steps:,} steps"
    reason = "a view may leave it out"
    if stream.steering.skips or stream.steering.exclusions.calls:
        reason += ", or the run may have skipped or excluded it"
    for result in results:
        print(printable(f"{result['file']}, record {result['record']}"))
        for place in result["found"]:
            print(f"  step {place['step']}, row {place['row']}")
        if not result["found"]:
            print(f"  in none of {searched}; {reason}")


def _note_forgotten_steps(stream: StreamSpec) -> None:
    """Says so if the run's first steps cannot be searched, since a record may have been in them."""
    if stream.first_position:
        first_step = stream.steps.steps_before(stream.first_position)
        print(
            f"The steps before {first_step:,} are not searched, since this checkpoint no longer "
            "knows their examples. Give an earlier checkpoint for those.",
            file=sys.stderr,
        )


def _condition(text: str) -> tuple[str, str, Unparsed | None]:
    match = re.fullmatch(r"([^=!<>]+)(==?|!=|<=?|>=?)(.*)", text, re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not like id=doc57 or 'score>=3'")
    column, operator, value = map(str.strip, match.groups())
    return column, operator, None if value == "null" else Unparsed(value)


def _stages_of_waves(section: Section, stream: RollingSpec, steps: int) -> Iterator[Stage]:
    """Yields the stages of each wave that the first steps read, opening one wave at a time."""
    nodes = section.parts()
    for part, numbers in stream.waves_before(steps).items():
        node = nodes[stream.parts[part].name]
        listing = stream.timelines[part].waves.listing
        for number in numbers:
            with making_a_wave():
                stages = node.open_by_stages(listing.paths_of(number))
            yield from stages


def _matching_records(stages: Iterable[Stage], conditions: list[Any]) -> list[tuple[str, int]]:
    """Gives the file and number of each record that meets the conditions.

    Each source is searched at its first stage that has their columns, since a map may add one.
    """
    records: dict[tuple[str, int], None] = {}  # an ordered set
    searched_files: set[Stamp] = set()
    missing_column = None
    for stage in stages:
        dataset = dataset_of(stage.source)
        files = {file.stamp for file in dataset.storage.files}
        if files <= searched_files:
            continue
        try:
            indices = matches(dataset, conditions)
        except NoColumnError as error:
            missing_column = missing_column or error
            continue
        searched_files |= files

        if len(indices):
            for origins in dataset.origins(indices[: _MOST_RECORDS + 1]):
                records |= dict.fromkeys((origin["file"], origin["record"]) for origin in origins)
        if len(records) > _MOST_RECORDS:
            raise SourceError(f"more than {_MOST_RECORDS:,} records match. Add a --where.")

    if missing_column is not None and not searched_files:
        raise missing_column
    return list(records)


def _no_match(steps_in_waves: int | None) -> SourceError:
    message = (
        "no record matches --where. Check the column and the value; a record that a filter left "
        "out is in no step."
    )
    if steps_in_waves is not None:
        message += f" Only the waves of the first {steps_in_waves:,} steps were searched."
    return SourceError(message)
