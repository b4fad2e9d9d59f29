"""Print the examples of one step, and the records that they come from, with no cluster."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from hostglobal.base.errors import printable
from hostglobal.base.grouping import rows_by_value
from hostglobal.cli import options, page
from hostglobal.cli.decoded import Document, described, documents_in
from hostglobal.config.objects import loader_on_one_cpu, open_source, spec_of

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
    config = options.config_to_look_at(args)
    spec = spec_of(config, source := open_source(config))
    rows, where = spec.describe(args.step), spec.locate(args.step)
    if args.json:
        print(json.dumps(rows))
        return
    tokenizers = [spec.parts[part].dataset.identity.tokenizer for part in where.parts]
    if args.html:
        with loader_on_one_cpu(config, source) as loader:
            loader.seek(args.step)
            batch, valid = jax.device_get(next(loader))
        text = page.of_step(args.step, batch, valid, rows, tokenizers)
        Path(args.html).write_text(text, "utf-8")
        print(f"wrote {printable(args.html)}")
        return
    examples: dict[int, Any] = {}
    for part, own in rows_by_value(where.parts):
        found = spec.parts[part].dataset.examples_at(where.indices[own])
        examples |= zip(own.tolist(), found)
    print(f"step {args.step:,}: {len(rows):,} rows")
    for number, row in enumerate(rows):
        name = "" if row["part"] is None else f", part {printable(row['part'])}"
        print(
            f"\nrow {number}: position {row['position']}{name}, epoch {row['epoch']}, "
            f"index {row['index']}"
        )
        for line in _lines(row["records"], examples[number], tokenizers[number]):
            print(printable(line))


def _lines(records: list[dict[str, Any]], example: Any, tokenizer: Any) -> Iterator[str]:
    places = [f"  {record['file']}, record {record['record']}" for record in records]
    found = documents_in(example, tokenizer)
    if found and all("span" in record for record in records):
        for place, record, document in zip(places, records, found):
            yield "{}, tokens {}:{}".format(place, *record["span"])
            yield f"    {_marked(document)}"
        return
    yield from places
    if not tokenizer:
        found = []
    for document in found:
        yield f"    {document.name + ': ' if document.name else ''}{_marked(document)}"
    shown = {key for document in found for key in document.keys}
    fields = example if isinstance(example, Mapping) else {"example": example}
    yield from (f"    {key}: {described(x)}" for key, x in fields.items() if key not in shown)


def _marked(document: Document) -> str:
    """Brackets in the text itself are escaped, so that none can pass for a mark."""
    texts = ((text.translate(_ESCAPED_MARKS), is_target) for text, is_target in document.runs)
    return "".join(f"\u27e6{text}\u27e7" if is_target else text for text, is_target in texts)
