"""Show who holds what for a configuration, with no cluster."""

import argparse
import json
import re
from typing import Any

import jax
import numpy as np

from hostglobal.cli import options
from hostglobal.config.objects import Config, assumed_grid, load_config, open_source, setting
from hostglobal.errors import ConfigError
from hostglobal.explaining.explanation import Explanation
from hostglobal.loading.parts import open_parts
from hostglobal.sources.examples import one_by_one

_MOST_DEVICES = 1 << 20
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
    parser.add_argument("--json", action="store_true", help="print everything, for scripts")
    parser.add_argument("--plot", metavar="FILE", help="draw it too, as .png or .svg")


def main(args: argparse.Namespace) -> None:
    config, devices = load_config(args.config, overrides=args.set), args.devices or 1
    if config.batch_size is None:
        raise ConfigError(f"{args.config} has no batch_size. Add one, or pass --set batch_size=N.")
    if args.hosts * devices > _MOST_DEVICES:
        raise ConfigError(f"explain takes at most {_MOST_DEVICES:,} devices in all.")
    explanation = Explanation(
        _nest(args.leaf) if args.leaf else _first_example(config, args.config),
        config.batch_size,
        assumed_grid(config, args.hosts, devices),
        config.partition,
        setting(config, "holds"),
        _ORDER,
    )
    if args.plot:
        explanation.plot(args.plot)
    print(json.dumps(explanation.as_dict()) if args.json else explanation)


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


def _first_example(config: Config, path: str) -> Any:
    if setting(config, "source") is None:
        raise ConfigError(
            f"{path} has no source to take shapes from. Describe one example's leaves, as in "
            "--leaf 'tokens=int32[2048]'."
        )
    first, zero = open_parts(open_source(config), shuffle=False, repeats=False)[0], np.zeros(1, int)
    return one_by_one(first.source.fetch(zero, zero).part(0, 1))[0]
