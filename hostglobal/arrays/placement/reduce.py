"""Combines small per-host values, such as metrics and counts, exactly."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from hostglobal.arrays.mesh import resolve_mesh
from hostglobal.arrays.placement.wire import Inbox, Wire
from hostglobal.arrays.plan.grid import Shares
from hostglobal.arrays.plan.partitions import is_lifted, row_axes
from hostglobal.arrays.plan.rules import assign, parse_rule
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

    def announce() -> tuple[Any, str]:
        arguments.one_of("op", op, ("sum", "mean", "min", "max"))
        leaves, treedef = trees.flatten(tree)
        parts = []
        for (path, part), leaf in zip(assign(tree, parse_rule(partition), "tree"), leaves):
            if not is_lifted(part):
                raise PartitionError(f"{path} has the partition {part!r}. Leave it out of tree.")
            shares = wire.grid.shares(row_axes(part, wire.grid.axis_names, path))
            if (
                isinstance(leaf, jax.Array)
                and not leaf.is_fully_addressable
                and shares.crosses_hosts
            ):
                raise PartitionError(
                    f"{path} is a global array, which would count once for each host. Read it "
                    "with hg.to_numpy instead."
                )
            value = as_array(leaf, path)
            parts.append((path, value.astype(device_dtype(value.dtype, True, path)), shares))
        note = [f"{p} {array_type(x.dtype, x.shape)} over {list(s.axes)}" for p, x, s in parts]
        return (parts, treedef), ", ".join(note)

    (parts, treedef), notes = wire.exchange(f"all_reduce(op={op!r})", announce)
    wire.check_alike(notes, "the values to reduce")
    values = [value for _, value, _ in parts]
    stacks = [np.empty((len(wire.hosts), *x.shape), x.dtype) for x in values]
    inboxes = [Inbox([stack[i, ...] for stack in stacks]) for i in range(len(wire.hosts))]
    for rows in wire.gather(values, sum(x.nbytes for x in values)):
        for inbox, row in zip(inboxes, rows):
            inbox.write(row)
    return treedef.unflatten(
        [
            _reduce(_one_for_each_share(stack, shares, path, wire), op, path)
            for (path, _, shares), stack in zip(parts, stacks)
        ]
    )


def _one_for_each_share(stack: np.ndarray, shares: Shares, path: str, wire: Wire) -> np.ndarray:
    if shares.overlaps:
        raise PartitionError(
            f"hosts hold partly the same rows under the partition of {path}, so some would count "
            'twice. Reduce inside jit, or pass partition="full" if the values do not overlap.'
        )
    row = {host: i for i, host in enumerate(shares.grid.hosts)}
    for hosts in shares.groups.values():
        if len(hosts) > 1 and len({digest_of_arrays([stack[row[h], ...]]) for h in hosts}) > 1:
            found = {h: np.array2string(stack[row[h], ...], threshold=6) for h in hosts}
            raise HostMismatchError(
                wire.named(
                    f"replicas passed different values for {path}:\n{host_table(found)}\n"
                    'If each host\'s value is its own, pass partition="full".'
                )
            )
    return stack[[row[hosts[0]] for hosts in shares.groups.values()]]


def _reduce(stack: np.ndarray, op: str, path: str) -> Any:
    if op in ("min", "max"):
        return getattr(stack, op)(axis=0)
    if stack.dtype.kind not in "biu":
        wide = stack.astype(np.complex128 if stack.dtype.kind == "c" else np.float64)
        return getattr(wide, op)(axis=0).astype(stack.dtype if stack.itemsize >= 4 else np.float32)
    exact = stack.astype(object).sum(axis=0, initial=0)
    if op == "mean":
        return np.asarray(exact / len(stack), np.float64)[()]
    try:
        return np.asarray(exact, np.uint64 if stack.dtype == np.uint64 else np.int64)[()]
    except OverflowError:
        raise DtypeError(f"the sum of {path} does not fit 64 bits. Pass it as float64.") from None
