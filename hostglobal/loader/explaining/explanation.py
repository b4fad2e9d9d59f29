"""Works out, from `plan`, the facts that `explain` shows."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from hostglobal.arrays.mesh import grid_of, resolve_mesh
from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.leaves import block_shape_of, check_product
from hostglobal.arrays.plan.partitions import Partition, Split, fit_spec, split_of
from hostglobal.arrays.plan.rows import check_batch_size, check_same_rows, full_shares, row_shares
from hostglobal.arrays.plan.rules import leaf_partitions, parse_rule, set_aside
from hostglobal.base import arguments, trees
from hostglobal.base.dtypes import as_array, device_dtype, x64_enabled
from hostglobal.base.errors import PartitionError
from hostglobal.base.trees import OnHost
from hostglobal.io.storage.files import PathLike
from hostglobal.loader.explaining import picture, text

REPORT_VERSION = 1


def explain(
    example: Any,
    *,
    batch_size: int,
    mesh: Mesh | None = None,
    partition: Any = "full",
    holds: str | None = None,
) -> "Explanation":
    """Says which host would hold what of a batch, on a real mesh. It does not communicate.

    Args:
      example: One example, with no batch dimension: a pytree of arrays or `ShapeDtypeStruct`s.
      batch_size: The rows of a global batch.
      mesh: By default, that of `jax.set_mesh`.
      partition: As for `host_to_global_array`.
      holds: The same.

    Returns:
      An object to print, which also has `as_dict()` and `plot(path)`.

    Raises:
      PartitionError: The batch, the partition and the mesh do not fit each other.

    Example:
      >>> print(hg.explain({"tokens": np.zeros(2048, np.int32)}, batch_size=64, mesh=mesh))
    """
    grid = grid_of(resolve_mesh(mesh, partition))
    return Explanation(example, batch_size, grid, partition, holds, "that of the live mesh")


class Explanation:
    """Print it, or call `as_dict` or `plot`."""

    def __init__(
        self,
        example: Any,
        batch_size: int,
        grid: HostGrid,
        partition: Any,
        holds: str | None,
        device_order: str,
    ) -> None:
        batch_size = arguments.batch_size(batch_size)
        if holds is not None:
            arguments.one_of("holds", holds, ("examples", "blocks"))
        rule = parse_rule(partition)
        shares = row_shares(rule, grid)
        check_batch_size(batch_size, shares)
        kept = set_aside(example, rule, copy=False)
        leaves = [
            _leaf(path, part, leaf, batch_size, grid, holds)
            for (path, part), leaf in zip(leaf_partitions(kept, rule), trees.flatten(kept)[0])
        ]
        readers = _readers(list(shares.values()) or [full_shares(grid)], batch_size)
        read = sum(len(r["hosts"]) * sum(b - a for a, b in r["rows"]) for r in readers)
        self._grid = grid
        self._facts = {
            "version": REPORT_VERSION,
            "mesh": dict(grid.shape),
            "hosts": len(grid.hosts),
            "devices": len(grid.owners),
            "device_order": device_order,
            "batch_size": batch_size,
            "leaves": leaves,
            "readers": readers,
            "rows_read": read,
            "notes": [] if holds == "blocks" else _notes(shares),
        }

    def as_dict(self) -> dict[str, Any]:
        """Everything as JSON-able data, with no list cut short."""
        return self._facts

    def plot(self, path: PathLike) -> None:
        """Draws the global batch, coloured by host, beside the mesh. It needs the `plot` extra.

        Args:
          path: A `.png` or `.svg` file to write.

        Raises:
          ConfigError: The path has another suffix.
        """
        picture.draw(self._facts, self._grid, path)

    def __str__(self) -> str:
        return text.render(self._facts)

    __repr__ = __str__


def _leaf(
    path: str, partition: Partition, leaf: Any, rows: int, grid: HostGrid, holds: str | None
) -> dict[str, Any]:
    if isinstance(leaf, OnHost):
        return {"name": path, "spec": None}
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = as_array(leaf, path)
    dtype = device_dtype(leaf.dtype, x64_enabled(), path)
    shape = (rows, *leaf.shape)
    split = split_of(fit_spec(partition, grid.axis_names, len(shape), path), len(shape))
    block = block_shape_of(path, shape, split, grid)
    if holds == "blocks":
        check_product(path, split, grid)
    on_hosts = _host_shapes(shape, block, split if holds == "blocks" else split[:1], grid)

    def sized(shape: Sequence[int]) -> dict[str, Any]:
        return {"shape": list(shape), "bytes": math.prod(shape) * dtype.itemsize}

    return {
        "name": path,
        "spec": [list(axes) for axes in split],
        "dtype": dtype.name,
        "global": sized(shape),
        "host": [sized(each) | {"hosts": hosts} for each, hosts in on_hosts.items()],
        "device": sized(block),
    }


def _host_shapes(
    shape: Sequence[int], block: Sequence[int], supplied: Split, grid: HostGrid
) -> dict[tuple[int, ...], list[int]]:
    sizes = np.stack([grid.shares(axes).held_counts * n for axes, n in zip(supplied, block)], 1)
    shapes = collections.defaultdict(list)
    for host, leading in zip(grid.hosts, sizes.tolist()):
        shapes[(*leading, *shape[len(leading) :])].append(host)
    return shapes


def _readers(all_shares: Sequence[Shares], batch_size: int) -> list[dict[str, Any]]:
    """Each distinct set of rows, as half-open ranges, with the hosts that read it."""
    devices = len(all_shares[0].grid.owners)
    runs = np.concatenate([shares.runs for shares in set(all_shares)])
    rows: dict[int, list[list[int]]] = collections.defaultdict(list)
    for host, start, stop in sorted(runs.tolist()):
        start, stop, own = (
            -(-start * batch_size // devices),
            -(-stop * batch_size // devices),
            rows[host],
        )
        if own and start <= own[-1][1]:
            own[-1][1] = max(own[-1][1], stop)
        else:
            own.append([start, stop])
    groups = collections.defaultdict(list)
    for host, own in rows.items():
        groups[tuple(map(tuple, own))].append(host)
    return [{"hosts": hosts, "rows": list(map(list, own))} for own, hosts in sorted(groups.items())]


def _notes(shares: dict[str, Shares]) -> list[str]:
    try:
        check_same_rows(shares)
    except PartitionError as error:
        return [f"GlobalIterator would refuse this: {error}"]
    return []
