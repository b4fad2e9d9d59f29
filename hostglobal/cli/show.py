"""`hostglobal show` prints one step's examples, and the records behind them, with no cluster.

As text, the examples are as the source gives them. For `--html`, a real loader makes the batch, so
the page shows them after the transform and the padding.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from hostglobal.base.errors import printable
from hostglobal.base.grouping import rows_by_value
from hostglobal.cli import options, page
from hostglobal.cli.decoded import Document, described, documents_in, other_fields
from hostglobal.config.config import Config
from hostglobal.config.overlap import check_overlap
from hostglobal.config.section import Section
from hostglobal.loader.mix import with_epochs
from hostglobal.loader.order.positions import Located
from hostglobal.loader.spec import StreamSpec

# Targets are shown between the brackets U+27E6 and U+27E7.
_ESCAPED_MARKS = {0x27E6: r"\u27e6", 0x27E7: r"\u27e7"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--step",
        type=options.count,
        metavar="N",
        required=True,
        help="the step to show, counting from 0",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--json", action="store_true", help="print only each row's files and records, as JSON"
    )
    form.add_argument(
        "--html",
        metavar="FILE",
        help="write the batch as a web page, after the transform and padding",
    )


def main(args: argparse.Namespace) -> None:
    section = options.section_of(args)
    options.note_if_top_level(section)
    check_overlap(section)
    source = section.open().source
    stream = section.stream(source)
    rows = stream.describe(args.step)
    if args.json:
        print(json.dumps(rows))
        return

    where = stream.locate(args.step)
    tokenizers = [stream.tokenizer_of(part) for part in where.parts]
    if args.html:
        batch, valid = _batch_at(section, source, args.step)
        text = page.of_step(args.step, batch, valid, rows, tokenizers)
        Path(args.html).write_text(text, "utf-8")
        print(f"wrote {printable(args.html)}")
        return

    examples = _examples_at(stream, where)
    print(f"step {args.step:,}: {len(rows):,} rows")
    for number, row in enumerate(rows):
        part = "" if row["part"] is None else f", part {printable(row['part'])}"
        wave = f"wave {row['wave']}, " if "wave" in row else ""
        print(
            f"\nrow {number}: position {row['position']}{part}, epoch {row['epoch']}, {wave}"
            f"index {row['index']}"
        )
        for line in _lines(row["records"], examples[number], tokenizers[number]):
            print(printable(line))


def _batch_at(section: Section, source: Any, step: int) -> tuple[Any, np.ndarray]:
    """Gives a step's batch and its `valid`, from the file's loader on a mesh of one CPU."""
    settings = section.settings
    axis_names = tuple(settings.dcn_mesh | settings.mesh)
    one_cpu = np.reshape(jax.local_devices(backend="cpu")[:1], [1] * len(axis_names))
    source, epochs = with_epochs(source, settings.epochs)
    loader = Config(section).loader(
        source=source,
        epochs=epochs,
        mesh=Mesh(one_cpu, axis_names),
        workers=0,
        prefetch=0,
        with_valid=True,
    )
    with loader:
        loader.seek(step)
        batch, valid = jax.device_get(next(loader))
    return batch, valid


def _examples_at(stream: StreamSpec, where: Located) -> dict[int, Any]:
    """Reads a step's examples, part by part, and gives them by their rows."""
    examples: dict[int, Any] = {}
    for part, rows in rows_by_value(where.parts):
        of_part = stream.parts[part].dataset.examples_at(where.indices[rows])
        examples.update(zip(rows.tolist(), of_part))
    return examples


def _lines(records: list[dict[str, Any]], example: Any, tokenizer: Any) -> Iterator[str]:
    """Yields the lines for one row: the records that it comes from, and what it has."""
    places = [f"  {record['file']}, record {record['record']}" for record in records]
    documents = documents_in(example, tokenizer)

    # A packed row has a span of each of its records, which is shown under that record.
    if documents and all("span" in record for record in records):
        for place, record, document in zip(places, records, documents):
            start, stop = record["span"]
            yield f"{place}, tokens {start}:{stop}"
            yield f"    {_marked(document)}"
        return

    yield from places
    if not tokenizer:
        documents = []  # their tokens are shown as any other array is
    for document in documents:
        name = f"{document.name}: " if document.name else ""
        yield f"    {name}{_marked(document)}"
    for key, value in other_fields(example, documents).items():
        yield f"    {key}: {described(value)}"


def _marked(document: Document) -> str:
    """Gives a document's text, with its targets in brackets."""
    pieces = []
    for run in document.runs:
        text = run.text.translate(_ESCAPED_MARKS)  # so that no text can pass for a mark
        pieces.append(f"\u27e6{text}\u27e7" if run.is_target else text)
    return "".join(pieces)
