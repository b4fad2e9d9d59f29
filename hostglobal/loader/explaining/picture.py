"""An explanation as a picture: the global batch beside the mesh, both coloured by host.

Each side is an image whose values are hosts' numbers. Lines, labels and ticks are added only where
there is room for them, so that thousands of devices can be drawn too. Here a `panel` is what
matplotlib calls axes, and `axes` are the mesh's.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.leaves import block_shares
from hostglobal.base.errors import ConfigError, array_type, name_hosts, printable
from hostglobal.base.extras import require
from hostglobal.io.storage.files import PathLike

_FEW_HOSTS = 12  # that can each have a distinct colour
_MOST_LABELS = 64
_MOST_STRIPES = 64
_TICKS = 8  # roughly, along one side


def draw(facts: Mapping[str, Any], grid: HostGrid, path: PathLike) -> None:
    """Writes the picture to a file. It shows the leaf that is split in the most dimensions."""
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"cannot draw {path}. Give a name that ends in .png or .svg.")
    lifted = [leaf for leaf in facts["leaves"] if leaf["spec"] is not None]
    if not lifted:
        raise ConfigError(
            "there is nothing to draw, since no leaf is lifted. Give some leaf a partition other "
            "than host or skip."
        )
    leaf = max(lifted, key=lambda leaf: len(_split_dimensions(leaf["spec"])))

    matplotlib = require("matplotlib", extra="plot")
    with matplotlib.rc_context({"text.parse_math": False}):  # names are text, even with a $
        figure = require("matplotlib.figure", extra="plot").Figure((10, 5), layout="constrained")
        left, right = figure.subplots(1, 2)
        host_count = grid.hosts[-1] + 1
        style = {
            "cmap": _colours(matplotlib, host_count),
            "vmin": -0.5,
            "vmax": host_count - 0.5,
            "aspect": "auto",
            "interpolation": "nearest",
        }
        _draw_batch(left, leaf, grid, style)
        image = _draw_mesh(right, grid, style)
        if host_count > _FEW_HOSTS:
            figure.colorbar(image, ax=right, label="host")
        figure.savefig(path, dpi=110)


def _split_dimensions(spec: Sequence[Sequence[str]]) -> list[int]:
    return [dimension for dimension, axes in enumerate(spec) if axes]


def _colours(matplotlib: Any, host_count: int) -> Any:
    """A colour map with one colour for each host."""
    if host_count <= _FEW_HOSTS:
        colours = matplotlib.colormaps["Set3"](np.arange(host_count))
    else:
        # A rainbow in which every other colour is paler, so that neighbours stand apart.
        colours = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, host_count))
        colours[1::2] = 0.6 * colours[1::2] + 0.4
    return matplotlib.colors.ListedColormap(colours)


def _draw_batch(panel: Any, leaf: Mapping[str, Any], grid: HostGrid, style: dict[str, Any]) -> None:
    """Draws a leaf's blocks. Rows run down, and one other dimension, if it has any, runs across."""
    spec = leaf["spec"]
    shape = leaf["global"]["shape"]
    across = _dimension_across(spec)
    row_axes = tuple(spec[0])
    column_axes = () if across is None else tuple(spec[across])
    height = shape[0]
    width = 1 if across is None else shape[across]
    blocks_down = grid.shares(row_axes).count
    blocks_across = grid.shares(column_axes).count

    # A block that several hosts store is drawn in stripes, which they share equally.
    holders = _holders_of_blocks(block_shares((row_axes, column_axes), grid))
    stripes = min(math.lcm(*{len(hosts) for hosts in holders}), _MOST_STRIPES)
    cells = [hosts[np.arange(stripes) * len(hosts) // stripes] for hosts in holders]
    panel.imshow(np.reshape(cells, (blocks_down, -1)), extent=(0, width, height, 0), **style)

    x_edges = np.linspace(0, width, blocks_across + 1)
    y_edges = np.linspace(0, height, blocks_down + 1)
    if blocks_down <= 32 and blocks_across <= 16:
        _draw_lines(panel, x_edges, y_edges)
    if blocks_down <= 16 and blocks_across <= 4:
        for block, hosts in enumerate(holders):
            row, column = divmod(block, blocks_across)
            x = x_edges[column : column + 2].mean()
            y = y_edges[row : row + 2].mean()
            _draw_label(panel, x, y, name_hosts(hosts.tolist()))

    if across is None:
        panel.set_xticks([])
    else:
        panel.set_xticks(x_edges[:: _tick_step(blocks_across)])
        panel.set_xlabel(_describe_dimension(f"dimension {across}", column_axes))
    panel.set_yticks(y_edges[:: _tick_step(blocks_down)])
    panel.set_ylabel(_describe_dimension("rows", row_axes))

    title = f"{printable(leaf['name'])}: {array_type(leaf['dtype'], shape)}"
    if stripes > 1:
        title += "\nstripes are hosts that store the same block"
    panel.set_title(title, fontsize=11)


def _dimension_across(spec: Sequence[Sequence[str]]) -> int | None:
    """The first dimension after the rows that is split, or else just the first, if there is one."""
    if len(spec) == 1:
        return None
    for dimension in range(1, len(spec)):
        if spec[dimension]:
            return dimension
    return 1


def _holders_of_blocks(shares: Shares) -> list[np.ndarray]:
    """For each block in turn, the hosts that store it."""
    by_block = np.argsort(shares.pair_shards, kind="stable")
    boundaries = np.cumsum(np.bincount(shares.pair_shards))[:-1]
    return np.split(shares.pair_hosts[by_block], boundaries)


def _draw_mesh(panel: Any, grid: HostGrid, style: dict[str, Any]) -> Any:
    """Draws a cell for each device, and returns the image.

    Axes of size 1 are left out. Of several others, the last runs across. The rest run down.
    """
    names = [name for name, size in grid.shape.items() if size > 1] or list(grid.axis_names[:1])
    across = names.pop() if len(names) > 1 else ""
    owners = grid.owners.reshape(-1, grid.shape.get(across, 1))
    rows, columns = owners.shape
    image = panel.imshow(owners, **style)

    if owners.size <= _MOST_LABELS and rows <= 16 and columns <= 16:
        _draw_lines(panel, np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5)
        for (row, column), host in np.ndenumerate(owners):
            _draw_label(panel, column, row, f"host {host}" if columns <= 4 else str(host))

    panel.set_xticks(range(0, columns, _tick_step(columns)) if across else [])
    panel.set_yticks(range(0, rows, _tick_step(rows)))
    panel.set_xlabel(printable(across))
    panel.set_ylabel(printable(" × ".join(names)))
    sizes = " × ".join(f"{printable(name)} {size}" for name, size in grid.shape.items())
    panel.set_title(f"mesh: {sizes}\neach cell is a device", fontsize=11)
    return image


def _tick_step(cells: int) -> int:
    return max(1, cells // _TICKS)


def _describe_dimension(name: str, axes: tuple[str, ...]) -> str:
    if not axes:
        return f"{name}, not split"
    return f"{name}, split over {printable(' × '.join(axes))}"


def _draw_lines(panel: Any, x_edges: np.ndarray, y_edges: np.ndarray) -> None:
    """Draws the lines between cells, but none around the outside."""
    panel.vlines(x_edges[1:-1], y_edges[0], y_edges[-1], color="white", linewidth=2)
    panel.hlines(y_edges[1:-1], x_edges[0], x_edges[-1], color="white", linewidth=2)


def _draw_label(panel: Any, x: float, y: float, text: str) -> None:
    box = {"facecolor": "white", "alpha": 0.7, "edgecolor": "none", "pad": 1.5}
    panel.text(x, y, text, ha="center", va="center", fontsize=9, bbox=box)
