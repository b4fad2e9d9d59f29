"""An explanation as a picture: the global batch beside the mesh, both coloured by host."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import block_shares
from hostglobal.base.errors import ConfigError, array_type, name_hosts, printable
from hostglobal.base.extras import require
from hostglobal.io.storage.files import PathLike

_FEW_HOSTS = 12
_MOST_LABELS = 64
_MOST_STRIPES = 64


def draw(facts: Mapping[str, Any], grid: HostGrid, path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"cannot draw {path}. Give a name that ends in .png or .svg.")
    lifted = [leaf for leaf in facts["leaves"] if leaf["spec"] is not None]
    if not lifted:
        raise ConfigError(
            "there is nothing to draw, since no leaf is lifted. Give some leaf a partition other "
            "than host or skip."
        )
    matplotlib = require("matplotlib", extra="plot")
    with matplotlib.rc_context({"text.parse_math": False}):  # names are text, even with a $
        figure = require("matplotlib.figure", extra="plot").Figure((10, 5), layout="constrained")
        left, right = figure.subplots(1, 2)
        hosts = grid.hosts[-1] + 1
        style = {"cmap": _colours(matplotlib, hosts), "vmin": -0.5, "vmax": hosts - 0.5}
        style |= {"aspect": "auto", "interpolation": "nearest"}
        _draw_batch(left, max(lifted, key=lambda leaf: sum(map(bool, leaf["spec"]))), grid, style)
        image = _draw_mesh(right, grid, style)
        if hosts > _FEW_HOSTS:
            figure.colorbar(image, ax=right, label="host")
        figure.savefig(path, dpi=110)


def _colours(matplotlib: Any, hosts: int) -> Any:
    """For many hosts, a rainbow in which every other is paler, so that neighbours stand apart."""
    if hosts <= _FEW_HOSTS:
        colours = matplotlib.colormaps["Set3"](np.arange(hosts))
    else:
        colours = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, hosts))
        colours[1::2] = 0.6 * colours[1::2] + 0.4
    return matplotlib.colors.ListedColormap(colours)


def _draw_batch(axes: Any, leaf: Mapping[str, Any], grid: HostGrid, style: dict[str, Any]) -> None:
    """Rows run down, and the first later dimension that is split runs across."""
    spec, shape = leaf["spec"], leaf["global"]["shape"]
    across = next((dim for dim in range(1, len(spec)) if spec[dim]), min(1, len(spec) - 1))
    split = (tuple(spec[0]), tuple(spec[across]) if across else ())
    down, over = (grid.shares(axes).count for axes in split)
    height, width = shape[0], shape[across] if across else 1
    shares = block_shares(split, grid)
    order = np.argsort(shares.pair_shards, kind="stable")
    holders = np.split(shares.pair_hosts[order], np.cumsum(np.bincount(shares.pair_shards))[:-1])
    stripes = min(math.lcm(*{len(hosts) for hosts in holders}), _MOST_STRIPES)
    cells = [hosts[np.arange(stripes) * len(hosts) // stripes] for hosts in holders]
    axes.imshow(np.reshape(cells, (down, -1)), extent=(0, width, height, 0), **style)
    xs, ys = np.linspace(0, width, over + 1), np.linspace(0, height, down + 1)
    if down <= 32 and over <= 16:
        _rule(axes, xs, ys)
    if down <= 16 and over <= 4:
        for block, hosts in enumerate(holders):
            row, column = divmod(block, over)
            _label(
                axes,
                xs[column : column + 2].mean(),
                ys[row : row + 2].mean(),
                name_hosts(hosts.tolist()),
            )
    axes.set_xticks(xs[:: max(1, over // 8)] if across else [])
    axes.set_yticks(ys[:: max(1, down // 8)])
    axes.set_ylabel(_dimension("rows", split[0]))
    axes.set_xlabel(_dimension(f"dimension {across}", split[1]) if across else "")
    replicas = "\nstripes are hosts that store the same block" if stripes > 1 else ""
    axes.set_title(
        f"{printable(leaf['name'])}: {array_type(leaf['dtype'], shape)}{replicas}", fontsize=11
    )


def _draw_mesh(axes: Any, grid: HostGrid, style: dict[str, Any]) -> Any:
    """The last axis that has a length runs across, and the others down."""
    names = [name for name, size in grid.shape.items() if size > 1] or list(grid.axis_names[:1])
    down, across = (names[:-1], names[-1]) if len(names) > 1 else (names, "")
    owners = grid.owners.reshape(-1, grid.shape.get(across, 1))
    rows, columns = owners.shape
    image = axes.imshow(owners, **style)
    if owners.size <= _MOST_LABELS and rows <= 16 and columns <= 16:
        _rule(axes, np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5)
        for (row, column), host in np.ndenumerate(owners):
            _label(axes, column, row, f"host {host}" if columns <= 4 else str(host))
    axes.set_xticks(range(0, columns, max(1, columns // 8)) if across else [])
    axes.set_yticks(range(0, rows, max(1, rows // 8)))
    axes.set_xlabel(printable(across))
    axes.set_ylabel(printable(" × ".join(down)))
    sizes = " × ".join(f"{printable(name)} {size}" for name, size in grid.shape.items())
    axes.set_title(f"mesh: {sizes}\neach cell is a device", fontsize=11)
    return image


def _dimension(name: str, axes: tuple[str, ...]) -> str:
    return f"{name}, split over {printable(' × '.join(axes))}" if axes else f"{name}, not split"


def _rule(axes: Any, xs: np.ndarray, ys: np.ndarray) -> None:
    axes.vlines(xs[1:-1], ys[0], ys[-1], color="white", linewidth=2)
    axes.hlines(ys[1:-1], xs[0], xs[-1], color="white", linewidth=2)


def _label(axes: Any, x: float, y: float, text: str) -> None:
    box = {"facecolor": "white", "alpha": 0.7, "edgecolor": "none", "pad": 1.5}
    axes.text(x, y, text, ha="center", va="center", fontsize=9, bbox=box)
