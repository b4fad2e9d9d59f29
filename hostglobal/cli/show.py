"""`hostglobal show` prints one step's examples, and the records behind them, with no cluster.

As text, the examples are as the source gives them. For `--html`, a real loader makes the batch, so
the page shows them after the transform and the padding. With a checkpoint, both lack whatever the
run had excluded by that step.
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
from hostglobal.base.trees import OnHost
from hostglobal.cli import options, page
from hostglobal.cli.decoded import (
    EXCLUDED_ROW,
    Document,
    Image,
    described,
    documents_in,
    images_in,
    other_fields,
    place_of,
)
from hostglobal.cli.saved_run import SavedRun, find_state, saved_run
from hostglobal.config.config import Config
from hostglobal.config.overlap import check_overlap
from hostglobal.config.section import Section
from hostglobal.data.examples.containers import one_by_one
from hostglobal.data.text.images.documents import expanders_of
from hostglobal.loader.mix import with_epochs
from hostglobal.loader.order.positions import Located
from hostglobal.loader.rolling.waves import INDICES_PER_WAVE, Waves
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.steering.exclusions import blanked

# Targets are shown between the brackets U+27E6 and U+27E7.
_ESCAPED_MARKS = {0x27E6: r"\u27e6", 0x27E7: r"\u27e7"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_checkpoint(parser)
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
    found = None if args.checkpoint is None else find_state(section, args.checkpoint)
    check_overlap(section)
    source = section.open().source
    stream = section.stream(source)
    run = None
    if found is not None:
        run = saved_run(section, stream, found)
        stream = run.stream
        stream.check_has_step_at(run.position)

    rows = stream.describe(args.step)
    notes = []
    if stream.steering.skip_at(stream.position_of(args.step)) is not None:
        notes.append("The run skipped this step, and never trained on these rows.")
        rows = [row | {"skipped": True} for row in rows]
    if run is not None and args.step >= run.step:
        notes.append("The checkpoint was saved before this step, so it lacks any later change.")
    if args.json:
        print(json.dumps(rows))
        return

    where = stream.locate(args.step)
    tokenizers = [stream.tokenizer_of(part) for part in where.parts]
    if args.html:
        batch, valid = _batch_at(section, source, args.step, run)
        images = _images_at(stream, where, rows, valid)
        text = page.of_step(args.step, batch, valid, rows, tokenizers, notes, images)
        Path(args.html).write_text(text, "utf-8")
        print(f"wrote {printable(args.html)}")
        return

    examples = _examples_at(stream, where, rows)
    print(f"step {args.step:,}: {len(rows):,} rows", *notes, sep="\n")
    for number, row in enumerate(rows):
        part = "" if row["part"] is None else f", part {printable(row['part'])}"
        wave = f"wave {row['wave']}, " if "wave" in row else ""
        print(
            f"\nrow {number}: position {row['position']}{part}, epoch {row['epoch']}, {wave}"
            f"index {row['index']}"
        )
        if number in examples:
            lines = list(_lines(row["records"], examples[number], tokenizers[number]))
        else:
            lines = [f"  {place_of(record)}" for record in row["records"]]
            lines.append(f"    {EXCLUDED_ROW}")
        for line in lines:
            print(printable(line))


def _batch_at(
    section: Section, source: Any, step: int, run: SavedRun | None
) -> tuple[Any, np.ndarray]:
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
        if run is not None:
            loader.set_state(run.state)
        loader.seek(step)
        batch, valid = jax.device_get(next(loader))
    if valid.ndim == 1:
        return batch, valid

    # The page has one list of rows, so microbatches are put end to end.
    def joined(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return leaf.reshape(valid.size, *leaf.shape[2:])

    return jax.tree.map(joined, batch, is_leaf=lambda node: isinstance(node, OnHost)), valid.ravel()


def _examples_at(
    stream: StreamSpec, where: Located, descriptions: list[dict[str, Any]]
) -> dict[int, Any]:
    """Reads a step's examples, part by part, and gives them by their rows.

    As in a loader, a packed row loses its excluded segments. Any other example with an excluded
    record is left out unread, since damage may be why it was excluded.
    """
    excluded_places = [
        [place for place, record in enumerate(description["records"]) if "excluded" in record]
        for description in descriptions
    ]
    examples: dict[int, Any] = {}
    for part, rows_of_part in rows_by_value(where.parts):
        dataset = stream.parts[part].dataset
        rows = rows_of_part.tolist()
        layout = None
        if any(excluded_places[row] for row in rows):
            layout = dataset.row_layout
        if layout is None:
            rows = [row for row in rows if not excluded_places[row]]
        if not rows:
            continue

        indices = where.indices[rows]
        if layout is None:
            examples.update(zip(rows, dataset.examples_at(indices)))
            continue
        blanks = {place: excluded_places[row] for place, row in enumerate(rows)}
        fetched = blanked(dataset.fetch(indices, np.zeros_like(indices)), blanks, layout)
        examples.update(zip(rows, one_by_one(fetched.part(0, len(rows)))))
    return examples


def _images_at(
    stream: StreamSpec, where: Located, descriptions: list[dict[str, Any]], valid: np.ndarray
) -> dict[int, list[Image]]:
    """Gives the images of each row that has conversations with them, as they are in the source."""
    images = {}
    for row in np.flatnonzero(valid).tolist():
        part = where.parts[row]
        dataset = stream.parts[part].dataset
        if isinstance(dataset, Waves):
            dataset = dataset.open(int(where.indices[row]) // INDICES_PER_WAVE).dataset
        expanders = list(expanders_of(dataset))
        if expanders:
            examples = _examples_at(stream, where.select(np.array([row])), [descriptions[row]])
            images[row] = images_in(examples.get(0), expanders, stream.tokenizer_of(part))
    return images


def _lines(records: list[dict[str, Any]], example: Any, tokenizer: Any) -> Iterator[str]:
    """Yields the lines for one row: the records that it comes from, and what it has."""
    places = [f"  {place_of(record)}" for record in records]
    documents = documents_in(example, tokenizer)

    # A packed row has a span of each of its records, which is shown under that record.
    has_blanks = any("excluded" in record for record in records)
    if (documents or has_blanks) and all("span" in record for record in records):
        for place, record in zip(places, records):
            start, stop = record["span"]
            yield f"{place}, tokens {start}:{stop}"
            if documents and "excluded" not in record:
                yield f"    {_marked(documents.pop(0))}"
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
