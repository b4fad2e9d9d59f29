"""`hostglobal explain` shows which host would read which rows of a batch, with no cluster.

It gathers what `hg.explain` would be given on a live mesh: a grid of hosts, from the file's mesh,
and one example's leaves, from the data or from `--leaf`. For a mix, a schedule, a `Budget` or a
`Rolling` it adds a table of the stages, the buckets or the waves. With a checkpoint, the stages
are those that the run really had.
"""

import argparse
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hostglobal.arrays.plan.grid import Shares
from hostglobal.arrays.plan.rows import row_shares
from hostglobal.arrays.plan.rules import parse_rule
from hostglobal.base.errors import ConfigError
from hostglobal.cli import options
from hostglobal.cli.saved_run import find_state, saved_run
from hostglobal.config.config import Config, assumed_grid
from hostglobal.config.overlap import check_overlap
from hostglobal.config.section import Section
from hostglobal.loader.budget import BudgetSizes, BudgetSpec, check_is_not_stacked, steps_of
from hostglobal.loader.explaining import buckets, changes, stages, waves
from hostglobal.loader.explaining.explanation import Explanation
from hostglobal.loader.host_rows import check_sizes
from hostglobal.loader.order.schedule import Steps
from hostglobal.loader.processing import is_examples_fault
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.steering.exclusions import Exclusions
from hostglobal.loader.weights import weight_schedule
from hostglobal.stream.padding import at_longest

_MOST_DEVICES = 1 << 20
_LENGTH_UNIT = 8  # of which the lengths that it suggests are multiples
_MOST_EXAMPLES = 100  # that are read for their shapes
_DEVICE_ORDER = (
    "assumed to fill the mesh host by host, as on CPU and GPU. On TPU, JAX orders devices by the "
    "chips' wiring: call hg.explain on the live mesh there."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_topology(parser, required=True)
    options.add_checkpoint(parser)
    parser.add_argument(
        "--leaf",
        action="append",
        type=_leaf,
        metavar="NAME=TYPE",
        help="a leaf of one example, such as 'tokens=int32[2048]', in place of the file's source",
    )
    parser.add_argument(
        "--steps",
        type=options.positive,
        metavar="N",
        help="also show how many epochs each part has had after N steps",
    )
    parser.add_argument("--json", action="store_true", help="print everything as JSON, for scripts")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="also draw the global batch, coloured by host, as .png or .svg",
    )


def main(args: argparse.Namespace) -> None:
    section = options.section_of(args)
    devices_a_host = args.devices or 1
    device_count = args.hosts * devices_a_host
    if section.batch_size is None:
        raise ConfigError(f"{args.config} has no batch_size. Add one, or pass --set batch_size=N.")
    if device_count > _MOST_DEVICES:
        raise ConfigError(f"explain takes at most {_MOST_DEVICES:,} devices in all.")
    grid = assumed_grid(section, args.hosts, devices_a_host)
    if section.settings.source is None and not args.leaf:
        raise ConfigError(
            f"{args.config} has no source to take shapes from. Describe one example's leaves, as "
            "in --leaf 'tokens=int32[2048]'."
        )

    partition = Config(section).partition
    steps = steps_of(section.batch_size, section.pads)
    shares = row_shares(parse_rule(partition), grid)
    batch_size = max(steps.sizes.values())
    if isinstance(steps, BudgetSizes):
        steps.check_mesh(shares)
        batch_size = min(steps.rows.values())  # the leaves are shown at the longest length
    microbatches = section.settings.microbatches
    check_is_not_stacked(steps, microbatches)
    check_sizes(steps, shares, microbatches)

    found = None if args.checkpoint is None else find_state(section, args.checkpoint)
    stream = None
    run = None
    if found is not None or not args.leaf:
        check_overlap(section)
        stream = section.stream(section.open().source)
        if found is not None:
            run = saved_run(section, stream, found)
            run.stream.check_has_step_at(run.position)

    if args.leaf:
        example = _nested(args.leaf)
    else:
        assert stream is not None
        exclusions = (stream if run is None else run.stream).steering.exclusions
        example = at_longest(_first_examples(stream, section, exclusions), section.pads)

    holds = section.settings.holds
    rows_shown = batch_size // (microbatches or 1)
    explanation = Explanation(example, rows_shown, grid, partition, holds, _DEVICE_ORDER)
    if args.plot:
        explanation.plot(args.plot)
    facts = explanation.as_dict()
    texts = [str(explanation)]
    if microbatches is not None:
        facts["microbatches"] = microbatches
        texts.append(f"That is one micro-batch. Each step is a stack of {microbatches}.")

    if run is None:
        stage_facts = _stage_facts(section, steps, stream, args.steps)
    else:
        steered = run.stream
        stage_facts = stages.facts(
            steered.steps, steered.weights, steered, args.steps, saved_at=run.position
        )
    if section.is_mix or len(stage_facts) > 1:
        facts["stages"] = stage_facts
        texts.append(stages.render(stage_facts))
    if run is not None:
        facts["checkpoint"] = changes.facts(run.stream, run.position)
        texts.append(changes.render(facts["checkpoint"]))
    if isinstance(stream, BudgetSpec):
        facts["budget"] = buckets.facts(stream, _length_unit(stream, shares, device_count))
        texts.append(buckets.render(facts["budget"]))
    if isinstance(stream, RollingSpec):
        facts["waves"] = waves.facts(stream)
        texts.append(waves.render(facts["waves"]))
    print(json.dumps(facts) if args.json else "\n\n".join(texts))


def _stage_facts(
    section: Section, steps: Steps, stream: StreamSpec | None, last_step: int | None
) -> list[Any]:
    """Gives the table of stages. With no stream, it has only the weights that are written."""
    if stream is not None:
        return stages.facts(stream.steps, stream.weights, stream, last_step)
    source: Any = section.settings.source
    weights = None
    if section.is_mix and source.temperature is None:  # which would need the parts' sizes
        weights = weight_schedule(source.sources, source.weights)
    return stages.facts(steps, weights, None, last_step)


def _length_unit(stream: BudgetSpec, shares: Mapping[str, Shares], device_count: int) -> int:
    """Gives what suggested lengths are multiples of, so that they split as the present ones do."""
    row_shards = math.lcm(1, *(of_leaf.count for of_leaf in shares.values()))
    length_shards = math.gcd(*stream.sizes.rows, device_count // row_shards)
    return math.lcm(_LENGTH_UNIT, length_shards)


def _leaf(text: str) -> tuple[str, jax.ShapeDtypeStruct]:
    """Parses the value of `--leaf`."""
    mistake = argparse.ArgumentTypeError(
        f"{text!r} is not like 'tokens=int32[2048]', 'image=uint8[224,224,3]' or 'label=int32'"
    )
    match = re.fullmatch(r"([^=]+)=\s*(\w+)\s*(?:\[([\d\s,x×]*)\])?\s*", text)
    if match is None:
        raise mistake
    name, dtype_name, dimensions = match.groups(default="")
    try:
        dtype = np.dtype(dtype_name.lower())
    except TypeError:
        raise mistake from None
    shape = tuple(map(int, re.findall(r"\d+", dimensions)))
    return name.strip(), jax.ShapeDtypeStruct(shape, dtype)


def _nested(leaves: list[tuple[str, jax.ShapeDtypeStruct]]) -> dict[str, Any]:
    """Makes an example of some leaves, in which `a.b` is the key `b` within `a`."""
    example: dict[str, Any] = {}
    for name, leaf in leaves:
        *parents, last = name.split(".")
        node = example
        for parent in parents:
            if isinstance(node, dict):
                node = node.setdefault(parent, {})
        if not isinstance(node, dict) or last in node:
            raise ConfigError(f"--leaf {name} clashes with another. Name each leaf once.")
        node[last] = leaf
    return example


def _first_examples(stream: StreamSpec, section: Section, exclusions: Exclusions) -> Iterator[Any]:
    """Yields some examples after the transform, without any bad ones that a run would get past."""
    if isinstance(stream, RollingSpec):
        stream = stream.stand_in(0)
    first_part = stream.stages.active[0][0]
    name, dataset = stream.parts[first_part][:2]
    transform = section.open_transform()
    count = min(len(dataset), _MOST_EXAMPLES)
    bad_count = 0
    for index in range(count):
        try:
            (example,) = dataset.examples_at(np.array([index]))
            if transform is not None:
                example = transform(example, np.random.default_rng(0))
        except Exception as error:
            bad_count += 1
            may_skip = section.settings.skip_bad and is_examples_fault(error)
            if exclusions.calls and not may_skip:
                (origins,) = dataset.origins(np.array([index]))
                may_skip = any(exclusions.among(origins, name))
            if bad_count == count or not may_skip:
                raise
        else:
            yield example
