"""Show which host would read which rows of a batch. It needs no cluster."""

import argparse
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from hostglobal.arrays.plan.rows import row_shares
from hostglobal.arrays.plan.rules import parse_rule
from hostglobal.base.errors import ConfigError
from hostglobal.cli import options
from hostglobal.config.objects import (
    Config,
    assumed_grid,
    open_transform,
    pads_of,
    setting,
    spec_of,
)
from hostglobal.loader.budget import BudgetSizes, BudgetSpec, steps_of
from hostglobal.loader.explaining import buckets, stages
from hostglobal.loader.explaining.explanation import Explanation
from hostglobal.loader.feed import check_sizes
from hostglobal.loader.processing import is_examples_fault
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.weights import weight_schedule
from hostglobal.stream.padding import at_longest

_MOST_DEVICES = 1 << 20
_LENGTH_UNIT = 8
_MOST_EXAMPLES = 100  # that are read for their shapes
_ORDER = (
    "assumed to fill the mesh host by host, as on CPU and GPU. On TPU, JAX orders devices by the "
    "chips' wiring: call hg.explain on the live mesh there."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_topology(parser, required=True)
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
    config, devices = options.config_of(args.config, args.set, args.loader), args.devices or 1
    if config.batch_size is None:
        raise ConfigError(f"{args.config} has no batch_size. Add one, or pass --set batch_size=N.")
    if args.hosts * devices > _MOST_DEVICES:
        raise ConfigError(f"explain takes at most {_MOST_DEVICES:,} devices in all.")
    grid, source = assumed_grid(config, args.hosts, devices), setting(config, "source")
    if source is None and not args.leaf:
        raise ConfigError(
            f"{args.config} has no source to take shapes from. Describe one example's leaves, as "
            "in --leaf 'tokens=int32[2048]'."
        )
    steps, shares = (
        steps_of(config.batch_size, pads_of(config)),
        row_shares(parse_rule(config.partition), grid),
    )
    size = max(steps.sizes.values())
    if isinstance(steps, BudgetSizes):
        steps.check_mesh(shares)
        size = min(steps.rows.values())  # the leaves are shown at the longest length
    check_sizes(steps, shares)
    spec = None if args.leaf else spec_of(config)
    if spec is None:
        example = _nest(args.leaf)
    else:
        example = at_longest(_first_examples(spec, config), pads_of(config))
    explanation = Explanation(
        example,
        size,
        grid,
        config.partition,
        setting(config, "holds"),
        _ORDER,
    )
    if args.plot:
        explanation.plot(args.plot)
    is_mix = source is not None and source.kind == "mix"
    weights = None if spec is None else spec.weights
    if is_mix and spec is None and source.temperature is None:  # which needs the parts' sizes
        weights = weight_schedule(source.sources, source.weights)
    found = stages.facts(spec.steps if spec else steps, weights, spec, args.steps)
    has_stages = is_mix or len(found) > 1
    facts, texts = explanation.as_dict(), [str(explanation)]
    if has_stages:
        facts["stages"] = found
        texts.append(stages.render(found))
    if isinstance(spec, BudgetSpec):
        # So that the lengths divide among as many shards as the present ones must.
        shards = math.gcd(
            *spec.sizes.rows,
            args.hosts * devices // math.lcm(1, *(x.count for x in shares.values())),
        )
        facts["budget"] = buckets.facts(spec, math.lcm(_LENGTH_UNIT, shards))
        texts.append(buckets.render(facts["budget"]))
    print(json.dumps(facts) if args.json else "\n\n".join(texts))


def _leaf(text: str) -> tuple[str, jax.ShapeDtypeStruct]:
    match = re.fullmatch(r"([^=]+)=\s*(\w+)\s*(?:\[([\d\s,x×]*)\])?\s*", text)
    try:
        if match is None:
            raise TypeError
        dtype = np.dtype(match[2].lower())
    except TypeError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 'tokens=int32[2048]', 'image=uint8[224,224,3]' or 'label=int32'"
        ) from None
    shape = tuple(map(int, re.findall(r"\d+", match[3] or "")))
    return match[1].strip(), jax.ShapeDtypeStruct(shape, dtype)


def _nest(leaves: list[tuple[str, jax.ShapeDtypeStruct]]) -> dict[str, Any]:
    """`a.b` is the key `b` within `a`."""
    tree: dict[str, Any] = {}
    for name, leaf in leaves:
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node:
            raise ConfigError(f"--leaf {name} clashes with another. Name each leaf once.")
        node[last] = leaf
    return tree


def _first_examples(spec: StreamSpec, config: Config) -> Iterator[Any]:
    """Transformed, and without those that `skip_bad` would leave out."""
    source, transform = spec.parts[spec.stages.active[0][0]].dataset, open_transform(config)
    count, bad = min(len(source), _MOST_EXAMPLES), 0
    for index in range(count):
        try:
            (example,) = source.examples_at(np.array([index]))
            yield transform(example, np.random.default_rng(0)) if transform else example
        except Exception as error:
            bad += 1
            if bad == count or not (setting(config, "skip_bad") and is_examples_fault(error)):
                raise
