"""`hostglobal seen` counts what a run had trained on by a checkpoint, with no cluster.

It prints what `Loader.seen` would give after a restore, and then the changes to the running loader.
"""

import argparse
import json
from typing import Any

from hostglobal.cli import options
from hostglobal.cli.saved_run import find_state, saved_run
from hostglobal.config.overlap import check_overlap
from hostglobal.loader.explaining import changes
from hostglobal.loader.explaining.text import table
from hostglobal.loader.steering.seen import seen_before

_FORMATS = {"examples": ",", "tokens": ",", "targets": ",", "epochs": ",.3f"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=options.ABOUT_CHECKPOINT)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def main(args: argparse.Namespace) -> None:
    section = options.section_of(args)
    options.note_if_top_level(section)
    found = find_state(section, args.checkpoint)
    check_overlap(section)

    # The counts do not depend on the batch size, which a trainer may have supplied. Only the
    # numbers of steps do, and those are left out if the file cannot give them.
    stream = section.stream(section.open().source, default_batch_size=1)
    run = saved_run(section, stream, found)
    has_sizes = section.batch_size is not None
    run_facts = changes.facts(run.stream, run.position, has_sizes=has_sizes)

    seen = seen_before(run.stream, run.position)
    parts = [{"part": name} | counts for name, counts in seen.items()]
    if args.json:
        print(json.dumps(run_facts | {"parts": parts}))
        return
    rows = [_row(part) for part in parts]
    print(table(["part", *_FORMATS], rows, most=len(rows)))
    print(f"\n{changes.render(run_facts)}")


def _row(part: dict[str, Any]) -> list[str]:
    cells = [part["part"] or "source"]
    for name, number_format in _FORMATS.items():
        cells.append("unknown" if part[name] is None else format(part[name], number_format))
    return cells
