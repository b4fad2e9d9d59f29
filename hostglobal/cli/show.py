"""Print the examples of one step, and the records that they come from, with no cluster."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hostglobal.cli import options
from hostglobal.config.objects import spec_of
from hostglobal.errors import array_type, printable
from hostglobal.examples.reader import examples_at
from hostglobal.grouping import rows_by_value

_MOST_VALUES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--step", type=options.count, metavar="N", required=True, help="counting from 0"
    )
    parser.add_argument("--json", action="store_true", help="print what `describe` gives instead")


def main(args: argparse.Namespace) -> None:
    spec = spec_of(options.config_to_look_at(args))
    rows, where = spec.describe(args.step), spec.locate(args.step)
    if args.json:
        print(json.dumps(rows))
        return
    examples: dict[int, Any] = {}
    for part, own in rows_by_value(where.parts):
        found = examples_at(spec.parts[part].reader, where.indices[own])
        examples |= zip(own.tolist(), found)
    tokenizers = [part.reader.identity.tokenizer for part in spec.parts]
    print(f"step {args.step:,}: {len(rows):,} rows")
    for number, row in enumerate(rows):
        name = "" if row["part"] is None else f", part {printable(row['part'])}"
        print(
            f"\nrow {number}: position {row['position']}{name}, epoch {row['epoch']}, "
            f"index {row['index']}"
        )
        tokenizer = tokenizers[where.parts[number]]
        for line in _lines(row["records"], examples[number], tokenizer):
            print(printable(line))


def _lines(records: list[dict[str, Any]], example: Any, tokenizer: Any) -> Iterator[str]:
    for segment, record in enumerate(records, start=1):
        place = f"  {record['file']}, record {record['record']}"
        if "span" in record and isinstance(example, Mapping) and "segment_ids" in example:
            yield "{}, tokens {}:{}".format(place, *record["span"])
            own = example["segment_ids"] == segment
            tokens = np.append(example["inputs"][own], example["targets"][own][-1])
            yield f"    {tokenizer.decode(tokens) if tokenizer else tokens.tolist()}"
        elif segment < len(records):  # of a window or a zip
            yield place
        elif tokenizer and isinstance(example, Mapping) and np.ndim(example.get("tokens", 0)) == 1:
            yield from (place, f"    {tokenizer.decode(example['tokens'])}")
        else:
            fields = example if isinstance(example, Mapping) else {"example": example}
            yield from (place, *(f"    {key}: {_shown(value)}" for key, value in fields.items()))


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        more = " ..." * (value.size > _MOST_VALUES)
        return f"{array_type(value.dtype, value.shape)} {value.flat[:_MOST_VALUES].tolist()}{more}"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"{len(value):,} bytes, from {value[:_MOST_VALUES]!r}"
    return str(value)
