"""Combines small per-host values, such as metrics and counts, exactly.

A sum on the devices would be in 32 bits unless x64 is on, and would count replicas twice. So every
host is sent every host's values as bytes, and does the same arithmetic on them in numpy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from hostglobal.arrays.mesh import resolve_mesh
from hostglobal.arrays.placement.wire import Inbox, Wire
from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.partitions import Partition, is_lifted, row_axes
from hostglobal.arrays.plan.rules import leaf_partitions, parse_rule
from hostglobal.base import arguments, trees
from hostglobal.base.digest import digest_of_arrays
from hostglobal.base.dtypes import as_array, device_dtype
from hostglobal.base.errors import (
    DtypeError,
    HostMismatchError,
    PartitionError,
    array_type,
    host_table,
)


@dataclass
class _Operand:
    """This host's value of one leaf."""

    path: str
    value: np.ndarray
    shares: Shares  # of the rows that the value came from, which say who its replicas are

    def describe(self) -> str:
        value_type = array_type(self.value.dtype, self.value.shape)
        return f"{self.path} {value_type} over {list(self.shares.axes)}"


def all_reduce(
    tree: Any, op: str = "sum", *, mesh: Mesh | None = None, partition: Any = "full"
) -> Any:
    """Combines each host's numbers, and gives every host the result as numpy.

    The arithmetic is numpy's, so int64 and float64 stay exact with x64 off.

    Args:
      tree: This host's numbers or small arrays.
      op: `"sum"`, `"mean"`, `"min"` or `"max"`.
      mesh: Its hosts take part. By default, that of `jax.set_mesh`.
      partition: That of the rows which the values came from. Hosts that hold the same rows must
        pass equal values, which count once.

    Raises:
      HostMismatchError: Hosts pass different trees or shapes, or replicas different values.

    Example:
      >>> totals = hg.all_reduce({"tokens": 4096, "loss": 2.5}, mesh=mesh)
    """
    wire = Wire(resolve_mesh(mesh, partition))
    (operands, treedef), descriptions = wire.exchange(
        f"all_reduce(op={op!r})", lambda: _announce(tree, op, partition, wire.grid)
    )
    wire.check_alike(descriptions, "the values to reduce")

    stacks = _gather_stacks([operand.value for operand in operands], wire)
    results = []
    for operand, stack in zip(operands, stacks):
        distinct_values = _without_replicas(stack, operand, wire)
        results.append(_reduce(distinct_values, op, operand.path))
    return treedef.unflatten(results)


def _announce(
    tree: Any, op: str, partition: Any, grid: HostGrid
) -> tuple[tuple[list[_Operand], PyTreeDef], str]:
    """Checks this host's arguments, and gives its values and a description for hosts to compare."""
    arguments.one_of("op", op, ("sum", "mean", "min", "max"))
    leaves, treedef = trees.flatten(tree)
    partitions = leaf_partitions(tree, parse_rule(partition), "tree")
    operands = [
        _operand(leaf, path, leaf_partition, grid)
        for leaf, (path, leaf_partition) in zip(leaves, partitions)
    ]
    description = ", ".join(operand.describe() for operand in operands)
    return (operands, treedef), description


def _operand(leaf: Any, path: str, partition: Partition, grid: HostGrid) -> _Operand:
    if not is_lifted(partition):
        raise PartitionError(f"{path} has the partition {partition!r}. Leave it out of tree.")
    shares = grid.shares(row_axes(partition, grid.axis_names, path))

    is_global = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    if is_global and shares.crosses_hosts:
        raise PartitionError(
            f"{path} is a global array, which would count once for each host. Read it "
            "with hg.to_numpy instead."
        )

    # This refuses what is not a number, and settles the byte order. Nothing is narrowed.
    value = as_array(leaf, path)
    dtype = device_dtype(value.dtype, x64=True, path=path)
    return _Operand(path, value.astype(dtype), shares)


def _gather_stacks(values: Sequence[np.ndarray], wire: Wire) -> list[np.ndarray]:
    """Gives, for each of this host's values, every host's stacked along a new first dimension."""
    host_count = len(wire.hosts)
    stacks = [np.empty((host_count, *value.shape), value.dtype) for value in values]

    # A host's bytes fill its row of each stack. The ellipsis makes a row a view even of a scalar.
    inboxes = []
    for row in range(host_count):
        inboxes.append(Inbox([stack[row, ...] for stack in stacks]))

    size = sum(value.nbytes for value in values)
    for chunk in wire.gather(values, size):
        for inbox, host_bytes in zip(inboxes, chunk):
            inbox.write(host_bytes)
    return stacks


def _without_replicas(stack: np.ndarray, operand: _Operand, wire: Wire) -> np.ndarray:
    """Keeps one row of the stack for each set of replicas, which must have passed equal values."""
    if operand.shares.overlaps:
        raise PartitionError(
            f"hosts hold partly the same rows under the partition of {operand.path}, so some would "
            'count twice. Reduce inside jit, or pass partition="full" if the values do not overlap.'
        )
    row_of_host = {host: row for row, host in enumerate(wire.hosts)}
    kept_rows = []
    for replicas in operand.shares.hosts_by_share.values():
        if len(replicas) > 1:
            value_by_host = {host: stack[row_of_host[host], ...] for host in replicas}
            _check_replicas_agree(value_by_host, operand.path, wire)
        kept_rows.append(row_of_host[replicas[0]])
    return stack[kept_rows]


def _check_replicas_agree(value_by_host: dict[int, np.ndarray], path: str, wire: Wire) -> None:
    # Digests are compared, and not values, so that a NaN equals itself.
    digests = {digest_of_arrays([value]) for value in value_by_host.values()}
    if len(digests) > 1:
        texts = {host: np.array2string(value, threshold=6) for host, value in value_by_host.items()}
        raise HostMismatchError(
            wire.with_machines(
                f"replicas passed different values for {path}:\n{host_table(texts)}\n"
                'If each host\'s value is its own, pass partition="full".'
            )
        )


def _reduce(stack: np.ndarray, op: str, path: str) -> Any:
    """Combines the rows of a stack."""
    if op == "min":
        return stack.min(axis=0)
    if op == "max":
        return stack.max(axis=0)
    if stack.dtype.kind in "biu":
        return _sum_or_mean_of_integers(stack, op, path)
    return _sum_or_mean_of_floats(stack, op)


def _sum_or_mean_of_integers(stack: np.ndarray, op: str, path: str) -> Any:
    # Python's integers cannot overflow, where numpy's would wrap around in silence.
    total = stack.astype(object).sum(axis=0, initial=0)

    # Indexing by `()` turns an array of no dimensions into a scalar, and leaves others as they are.
    if op == "mean":
        return np.asarray(total / len(stack), np.float64)[()]
    dtype = np.uint64 if stack.dtype == np.uint64 else np.int64
    try:
        return np.asarray(total, dtype)[()]
    except OverflowError:
        raise DtypeError(f"the sum of {path} does not fit 64 bits. Pass it as float64.") from None


def _sum_or_mean_of_floats(stack: np.ndarray, op: str) -> Any:
    wide = stack.astype(np.complex128 if stack.dtype.kind == "c" else np.float64)
    result = wide.sum(axis=0) if op == "sum" else wide.mean(axis=0)
    # A sum soon outgrows a float of 16 bits or fewer, so those give float32.
    dtype = stack.dtype if stack.itemsize >= 4 else np.float32
    return result.astype(dtype)
