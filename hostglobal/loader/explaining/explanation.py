"""`explain`: what each host and device would have of a batch.

The facts come from the functions in arrays/plan/ that real lifting uses, so what is refused here
would be refused there. Those need only a `HostGrid`, which `hostglobal explain` makes up for a
cluster that is not there.
"""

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
from hostglobal.data.lazy.array import Lazy
from hostglobal.io.storage.files import PathLike
from hostglobal.loader.explaining import fetching, picture, text

REPORT_VERSION = 1  # of the facts' keys, which users' scripts read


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
        For a `Lazy`, it also says how many bytes a host fetches.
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
    return Explanation(
        example,
        batch_size,
        grid,
        partition=partition,
        holds=holds,
        device_order="that of the live mesh",
    )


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

        example = set_aside(example, rule, copy=False)
        partitions = leaf_partitions(example, rule)
        leaves, _ = trees.flatten(example)
        leaf_facts = [
            _leaf_facts(leaf, path, leaf_partition, batch_size=batch_size, grid=grid, holds=holds)
            for leaf, (path, leaf_partition) in zip(leaves, partitions)
        ]
        notes = [] if holds == "blocks" else _notes(shares)
        for leaf in leaf_facts:
            if "lazy" in leaf:
                notes += fetching.notes(leaf["name"], leaf["lazy"])

        readers = _readers(list(shares.values()) or [full_shares(grid)], batch_size)
        rows_read = 0
        for reader in readers:
            rows = sum(stop - start for start, stop in reader["rows"])
            rows_read += rows * len(reader["hosts"])

        self._grid = grid
        self._facts = {
            "version": REPORT_VERSION,
            "mesh": dict(grid.shape),
            "hosts": len(grid.hosts),
            "devices": len(grid.owners),
            "device_order": device_order,
            "batch_size": batch_size,
            "leaves": leaf_facts,
            "readers": readers,
            "rows_read": rows_read,
            "notes": notes,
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


def _leaf_facts(
    leaf: Any,
    path: str,
    partition: Partition,
    *,
    batch_size: int,
    grid: HostGrid,
    holds: str | None,
) -> dict[str, Any]:
    """How an example's leaf is split once it is batched, and its shape on hosts and devices."""
    if trees.stays_on_host(leaf):
        return {"name": path, "spec": None}
    if not isinstance(leaf, jax.ShapeDtypeStruct | Lazy):
        leaf = as_array(leaf, path)
    dtype = device_dtype(leaf.dtype, x64_enabled(), path)
    shape = (batch_size, *leaf.shape)
    spec = fit_spec(partition, grid.axis_names, len(shape), path)
    split = split_of(spec, len(shape))
    block_shape = block_shape_of(path, shape, split, grid)

    if holds == "blocks":
        check_product(path, split, grid)
        host_split = split
    elif isinstance(leaf, Lazy):
        host_split = split
    else:
        host_split = split[:1]  # a host supplies whole examples, so only the rows are divided
    hosts_by_shape = _hosts_by_shape(shape, block_shape, host_split, grid)

    def sized(shape: Sequence[int]) -> dict[str, Any]:
        return {"shape": list(shape), "bytes": math.prod(shape) * dtype.itemsize}

    facts: dict[str, Any] = {
        "name": path,
        "spec": [list(axes) for axes in split],
        "dtype": dtype.name,
        "global": sized(shape),
        "host": [sized(supplied) | {"hosts": hosts} for supplied, hosts in hosts_by_shape.items()],
        "device": sized(block_shape),
    }
    if isinstance(leaf, Lazy):
        facts["lazy"] = fetching.facts(leaf, path, split, batch_size, grid)
    return facts


def _hosts_by_shape(
    shape: Sequence[int], block_shape: Sequence[int], host_split: Split, grid: HostGrid
) -> dict[tuple[int, ...], list[int]]:
    """Each shape that some hosts supply of a leaf. Dimensions beyond `host_split` are whole."""
    sizes_by_dimension = [
        grid.shares(axes).held_counts * shard_size
        for axes, shard_size in zip(host_split, block_shape)
    ]
    sizes_by_host = np.stack(sizes_by_dimension, axis=1).tolist()
    whole_sizes = shape[len(host_split) :]

    hosts_by_shape = collections.defaultdict(list)
    for host, sizes in zip(grid.hosts, sizes_by_host):
        hosts_by_shape[(*sizes, *whole_sizes)].append(host)
    return hosts_by_shape


def _readers(all_shares: Sequence[Shares], batch_size: int) -> list[dict[str, Any]]:
    """Each distinct set of rows, as half-open ranges, with the hosts that read it.

    A host reads the rows that it holds under any of these shares.
    """
    device_count = len(all_shares[0].grid.owners)
    runs = np.concatenate([shares.runs for shares in set(all_shares)])

    ranges_by_host: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    for host, run_start, run_stop in sorted(runs.tolist()):
        # Runs are measured in devices. Scale them to rows, rounding up.
        start = -(-run_start * batch_size // device_count)
        stop = -(-run_stop * batch_size // device_count)
        ranges = ranges_by_host[host]
        if ranges and start <= ranges[-1][1]:
            # It touches the host's range before, so the two become one.
            start, earlier_stop = ranges.pop()
            stop = max(stop, earlier_stop)
        ranges.append((start, stop))

    hosts_by_ranges = collections.defaultdict(list)
    for host, ranges in ranges_by_host.items():
        hosts_by_ranges[tuple(ranges)].append(host)
    return [
        {"hosts": hosts, "rows": [[start, stop] for start, stop in row_ranges]}
        for row_ranges, hosts in sorted(hosts_by_ranges.items())
    ]


def _notes(shares: dict[str, Shares]) -> list[str]:
    """Warns of a partition that a `Loader` can serve, but a `GlobalIterator` cannot."""
    try:
        check_same_rows(shares)
    except PartitionError as error:
        return [f"GlobalIterator would refuse this: {error}"]
    return []
