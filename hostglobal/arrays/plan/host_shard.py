"""`HostShard`: tells users who split their own data which rows, or blocks, a host supplies."""

from typing import Any

import jax
import numpy as np

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import Shape, block_shape_of, check_product
from hostglobal.arrays.plan.partitions import Partition, fit_spec, split_of
from hostglobal.arrays.plan.rows import (
    check_batch_size,
    check_same_rows,
    full_shares,
    leading_shares,
    row_shares,
)
from hostglobal.arrays.plan.rules import Branch, Rule, leaf_partitions
from hostglobal.base import arguments, trees
from hostglobal.base.errors import ConfigError, PartitionError, ranges

Index = tuple[slice | np.ndarray, ...]


class HostShard:
    """The part of the data that one host reads. Made by `host_shard`."""

    def __init__(self, rule: Rule, grid: HostGrid, host: int) -> None:
        grid.check_has_host(host)
        self._rule = rule
        self._grid = grid
        self._host = host
        self._shares_by_path = row_shares(rule, grid)
        check_same_rows(self._shares_by_path)
        if self._shares_by_path:
            self._shares = leading_shares(self._shares_by_path, grid)
        else:
            self._shares = full_shares(grid)

    @property
    def index(self) -> int:
        """Which of `count` parts to read. Replicas share one; parts are numbered in row order."""
        return self._distinct_shares().index(self._own_share())

    @property
    def count(self) -> int:
        """Into how many parts to split the data."""
        return len(self._distinct_shares())

    def batch_size(self, global_batch_size: int) -> int:
        """How many rows of each batch this host supplies.

        Args:
          global_batch_size: The rows of the global batch.

        Raises:
          PartitionError: They do not divide among the devices.
        """
        return len(self.rows(global_batch_size))

    def rows(self, global_batch_size: int) -> np.ndarray:
        """Which rows of each global batch this host supplies, in ascending order.

        Args:
          global_batch_size: The rows of the global batch.

        Raises:
          PartitionError: They do not divide among the devices.
        """
        check_batch_size(global_batch_size, self._shares_by_path)
        return self._shares.indices(self._host, global_batch_size)

    def slices(self, global_shape: Any) -> Any:
        """Which part of a global array this host supplies with `holds="blocks"`, as an index.

        Args:
          global_shape: The shape of a leaf of the global batch, rows included. If `partition` is a
            tree, pass a dict of shapes, or any tree of `ShapeDtypeStruct`s.

        Returns:
          For each shape, a tuple with a slice for each dimension. Where this host's shards of a
          dimension are not neighbours, an array of indices takes the place of the slice.

        Raises:
          PartitionError: A shape does not divide among the devices, or this host's blocks do not
            make one array.
        """
        return _own_indices(global_shape, self._rule, self._grid, self._host)

    def _own_share(self) -> tuple[int, ...]:
        return tuple(self._shares.held(self._host).tolist())

    def _distinct_shares(self) -> list[tuple[int, ...]]:
        """Lists the distinct shares, one for each part of the data.

        An index and a count can only describe parts that are equal and have no row in common.
        """
        distinct_shares = list(self._shares.hosts_by_share)
        if self._shares.overlaps:
            problem = "overlap in part"
        elif len({len(share) for share in distinct_shares}) > 1:
            problem = "are unequal"
        else:
            return distinct_shares
        raise PartitionError(
            f"hosts' shares of the rows {problem} (host {self._host} holds row shards "
            f"{ranges(self._own_share())} of {self._shares.count}), so no index and "
            "count describe them. Read by .rows(global_batch_size), or use hg.Loader."
        )

    def __repr__(self) -> str:
        held = ranges(self._own_share())
        return f"HostShard(host {self._host}, row shards {held} of {self._shares.count})"


def first_replica(shard: HostShard) -> int:
    """Gives the lowest of the hosts that read the same part of the data as `shard` does."""
    replicas_of_each_part = list(shard._shares.hosts_by_share.values())
    return replicas_of_each_part[shard.index][0]


def _own_indices(shapes: Any, rule: Rule, grid: HostGrid, host: int) -> Any:
    """Gives a tree like `shapes`, with an index in place of each shape."""
    # A shape is a tuple, which would pass for a tree.
    structs = jax.tree.map(_as_struct, shapes, is_leaf=_is_a_shape)
    leaves, treedef = trees.flatten(structs)
    if isinstance(rule, Branch) and isinstance(structs, dict):
        # The user need give no shape for a leaf that they do not ask about.
        asked = {"*", *map(str, structs)}
        rule = Branch(tuple(entry for entry in rule.entries if str(entry[0]) in asked))
    indices = [
        _own_index(struct.shape, path, partition, grid, host)
        for struct, (path, partition) in zip(leaves, leaf_partitions(structs, rule))
    ]
    return treedef.unflatten(indices)


def _is_a_shape(node: Any) -> bool:
    return type(node) in (tuple, list) and all(isinstance(size, int | np.integer) for size in node)


def _as_struct(leaf: Any) -> jax.ShapeDtypeStruct:
    shape = getattr(leaf, "shape", leaf)
    if not _is_a_shape(shape):
        raise ConfigError(f"global_shape must be a tuple of sizes, but has {leaf!r:.80}.")
    sizes = [arguments.whole_number("global_shape", size, least=0) for size in shape]
    return jax.ShapeDtypeStruct(sizes, np.uint8)


def _own_index(shape: Shape, path: str, partition: Partition, grid: HostGrid, host: int) -> Index:
    if partition in ("host", "skip"):
        raise PartitionError(
            f'{path} has the partition "{partition}", so it has no blocks. Give only the shapes of '
            "leaves that are lifted, and read a host leaf by .rows(global_batch_size)."
        )
    split = split_of(fit_spec(partition, grid.axis_names, len(shape), path), len(shape))
    block_shape_of(path, shape, split, grid)  # which raises unless it divides
    check_product(path, split, grid)

    held = [grid.shares(axes).indices(host, size) for axes, size in zip(split, shape)]
    dims_with_gaps = [dim for dim, indices in enumerate(held) if (np.diff(indices) > 1).any()]
    index: list[slice | np.ndarray] = [
        slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0)
        for indices in held
    ]

    # numpy takes every combination of arrays only if they have a dimension each. And it leaves
    # those dimensions in their place only if no slice lies between them.
    if dims_with_gaps:
        listed = slice(dims_with_gaps[0], dims_with_gaps[-1] + 1)
        index[listed] = np.ix_(*held[listed])
    return tuple(index)
