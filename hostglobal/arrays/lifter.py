"""Lifts batch after batch under one partition and mesh.

A run lifts the same tree, with the same shapes and dtypes, at nearly every step. So a `Lifter`
does all that depends only on those once, and keeps the result as a `BatchPlan`. A step then costs
`Lifter.flatten`, a look-up in `Lifter.plan`, and the copying in `BatchPlan.lift`. Those three are
the hot path: time any change to them with `make bench`.
"""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal.arrays.mesh import grid_of, mesh_for
from hostglobal.arrays.plan.leaves import Holds, PartlyRead, plan_leaves
from hostglobal.arrays.plan.partitions import Partition, memory_of
from hostglobal.arrays.plan.rules import Rule, leaf_partitions, parse_rule, set_aside
from hostglobal.arrays.staging import StagedLeaf
from hostglobal.base import arguments, trees
from hostglobal.base.dtypes import as_array, check_whole_numbers, device_dtype, x64_enabled
from hostglobal.base.errors import DtypeError, PartitionError
from hostglobal.base.trees import OnHost

# Batches whose shapes keep changing would otherwise leave plans behind without end.
_MOST_PLANS = 128

_Value = TypeVar("_Value")
_cache_lock = threading.RLock()


class BatchPlan:
    """How each leaf of a flattened batch is lifted.

    Its methods take the batch's leaves, as `Lifter.flatten` gives them.

    Attributes:
      leaves: An entry for each leaf of the batch. It is None for one that stays on the host.
      lifted: The same, without the Nones.
    """

    def __init__(self, leaves: Sequence[StagedLeaf | None]) -> None:
        self.leaves = tuple(leaves)
        self.lifted = tuple(leaf for leaf in leaves if leaf is not None)

    def check_whole_numbers(self, arrays: Sequence[Any]) -> None:
        """Raises if lifting would round a leaf of whole numbers that are stored as floats."""
        for leaf, array in zip(self.leaves, arrays):
            # "d" is float64, in either byte order.
            if leaf is not None and array.dtype.char == "d":
                check_whole_numbers([array], leaf.dtype, leaf.plan.path)

    def lift(self, arrays: Sequence[Any], copy: bool) -> list[Any]:
        """Makes a global array of each leaf, but for those that stay on the host."""
        return [
            array if leaf is None else leaf.lift(array, copy)
            for leaf, array in zip(self.leaves, arrays)
        ]

    def structs(self, arrays: Sequence[Any]) -> list[Any]:
        """Gives what `lift` would, with a `ShapeDtypeStruct` in place of each global array."""
        return [array if leaf is None else leaf.struct for leaf, array in zip(self.leaves, arrays)]


class Lifter:
    """Flattens and plans the batches of one partition, on one mesh.

    JAX keeps the ambient mesh and the x64 setting for each thread. A lifter is given both when it
    is made, so it does the same on any thread.

    Args:
      rule: The partition of each leaf.
      mesh: The mesh that batches go on.
      holds: What this host supplies of each leaf.
      x64: Whether 64-bit leaves stay so on the devices.
      same_rows: Whether to insist that a host holds the same rows of every leaf. The loader does
        not, since it reads for each leaf the rows that it needs.
    """

    def __init__(
        self, rule: Rule, mesh: Mesh, holds: Holds, x64: bool, same_rows: bool = True
    ) -> None:
        self.rule = rule
        self.mesh = mesh
        self.holds = holds
        self.x64 = x64
        self._same_rows = same_rows

        self.grid = grid_of(mesh)
        self.host = jax.process_index()
        self.grid.check_has_host(self.host)

        self._naming_host = _NamingHost(self.host)
        self._plans: dict[Hashable, BatchPlan] = {}
        self._partitions: dict[Hashable, list[tuple[str, Partition]]] = {}

    def flatten(self, batch: Any, *, copy: bool) -> tuple[list[Any], PyTreeDef]:
        """Flattens a batch, and leaves out what has the partition `"skip"`.

        Each leaf comes back as a numpy array, an `OnHost` or a `ShapeDtypeStruct`. `copy` is about
        the `OnHost`s alone, since lifted leaves are copied when they are lifted.
        """
        batch = set_aside(batch, self.rule, copy=copy)
        leaves, treedef = trees.flatten(batch)
        for index, leaf in enumerate(leaves):
            # Nearly every leaf is a plain array already, so that is tested first.
            if type(leaf) is np.ndarray or isinstance(leaf, OnHost | jax.ShapeDtypeStruct):
                continue
            path, _ = self.partitions(leaves, treedef)[index]
            leaves[index] = as_array(leaf, path)
        return leaves, treedef

    def partitions(self, leaves: Sequence[Any], treedef: PyTreeDef) -> list[tuple[str, Partition]]:
        """Gives the path and the partition of each leaf."""
        partitions = self._partitions.get(treedef)
        if partitions is None:
            partitions = leaf_partitions(treedef.unflatten(leaves), self.rule)
            _remember(self._partitions, treedef, partitions)
        return partitions

    def plan(
        self, leaves: Sequence[Any], treedef: PyTreeDef, partly_read: tuple[PartlyRead, ...] = ()
    ) -> BatchPlan:
        """Finds the plan for a batch of this tree, shapes and dtypes, or else makes it."""
        leaf_types = [None if type(leaf) is OnHost else (leaf.shape, leaf.dtype) for leaf in leaves]
        key = (treedef, partly_read, *leaf_types)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._make_plan(leaves, treedef, partly_read)
            _remember(self._plans, key, plan)
        return plan

    def _make_plan(
        self, leaves: Sequence[Any], treedef: PyTreeDef, partly_read: tuple[PartlyRead, ...]
    ) -> BatchPlan:
        partitions = self.partitions(leaves, treedef)
        lifted_indices = [index for index, leaf in enumerate(leaves) if type(leaf) is not OnHost]

        # Dtypes are settled first, so that a leaf of text is refused for that and not its shape.
        dtypes = []
        to_plan = []
        for index in lifted_indices:
            path, partition = partitions[index]
            dtypes.append(device_dtype(leaves[index].dtype, self.x64, path))
            to_plan.append((path, partition, leaves[index].shape))
        plans = plan_leaves(
            to_plan,
            self.grid,
            self.host,
            self.holds,
            same_rows=self._same_rows,
            partly_read=partly_read,
        )

        staged: list[StagedLeaf | None] = [None] * len(leaves)
        for index, plan, dtype in zip(lifted_indices, plans, dtypes):
            _, partition = partitions[index]
            staged[index] = StagedLeaf(plan, dtype, self.mesh, memory_kind=memory_of(partition))
        return BatchPlan(staged)

    def naming_host(self) -> "_NamingHost":
        """Gives a context in which an error about the batch says on which host it arose."""
        return self._naming_host

    # These are what a stream needs to know of a `StackingLifter`. Here a batch is in one piece.

    microbatches: int | None = None

    def for_rule(self, spec: PartitionSpec) -> "Lifter":
        """A lifter like it, for a leaf with another partition."""
        return Lifter(spec, self.mesh, "examples", self.x64)

    def in_whole_batch(self, rows: np.ndarray, batch_size: int) -> np.ndarray:
        """The rows of a batch that are these rows of each of its pieces."""
        return rows

    def struct_for(self, struct: jax.ShapeDtypeStruct, batch_size: int) -> jax.ShapeDtypeStruct:
        """What it lifts a leaf with these rows to, in a batch of another size."""
        shape = (batch_size, *struct.shape[1:])
        return jax.ShapeDtypeStruct(shape, struct.dtype, sharding=struct.sharding)

    def flat_struct(self, struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """What a leaf that it has lifted would be in one piece."""
        return struct


class _NamingHost:
    """Starts the message of a `PartitionError` or a `DtypeError` with "on host 3, ".

    It is entered at every step, and `contextlib.contextmanager` would make a generator each time.
    """

    def __init__(self, host: int) -> None:
        self._host = host

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, PartitionError | DtypeError):
            error.args = (f"on host {self._host}, {error}",)


def _remember(cache: dict[Hashable, _Value], key: Hashable, value: _Value) -> None:
    """Adds an entry to a cache, in place of the oldest one if it is full."""
    # Threads share lifters. Only writers need the lock, so a step that finds its plan takes none.
    with _cache_lock:
        if len(cache) >= _MOST_PLANS:
            oldest_key = next(iter(cache))
            del cache[oldest_key]
        cache[key] = value


# `host_to_global_array` asks for a lifter at every call, and must find the plans of the last one.
_shared_lifter = functools.lru_cache(maxsize=32)(Lifter)


def lifter_for(
    partition: Any, mesh: Mesh | None, holds: Any, default_holds: Holds, *, same_rows: bool = True
) -> Lifter:
    """Gives the lifter for a user's `partition`, `mesh` and `holds`, with this thread's settings.

    `default_holds` stands for `holds=None`.
    """
    if holds is None:
        holds = default_holds
    else:
        arguments.one_of("holds", holds, ("examples", "blocks"))
    rule = parse_rule(partition)
    mesh = mesh_for(rule, mesh)
    return _shared_lifter(rule, mesh, holds, x64_enabled(), same_rows)
