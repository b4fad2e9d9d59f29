"""Lifts batches under one partition and mesh, planning once for each tree, shape and dtype."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from hostglobal.arrays.mesh import grid_of, mesh_for
from hostglobal.arrays.plan.leaves import Holds, plan_leaves
from hostglobal.arrays.plan.partitions import Partition, memory_of
from hostglobal.arrays.plan.rules import Rule, assign, parse_rule, set_aside
from hostglobal.arrays.staging import StagedLeaf
from hostglobal.base import arguments, trees
from hostglobal.base.dtypes import as_array, check_whole_numbers, device_dtype, x64_enabled
from hostglobal.base.errors import DtypeError, PartitionError
from hostglobal.base.trees import OnHost

_MOST_PLANS = 128
_Value = TypeVar("_Value")
_cache_lock = threading.RLock()


class BatchPlan:
    """How each leaf of a flattened batch is lifted; None for one that stays on the host."""

    def __init__(self, leaves: Sequence[StagedLeaf | None]) -> None:
        self.leaves = tuple(leaves)
        self.lifted = tuple(leaf for leaf in leaves if leaf is not None)

    def check_whole_numbers(self, arrays: Sequence[Any]) -> None:
        """Raises if lifting would round a leaf of whole numbers that are stored as floats."""
        for leaf, array in zip(self.leaves, arrays):
            if leaf is not None and array.dtype.char == "d":
                check_whole_numbers([array], leaf.dtype, leaf.plan.path)

    def lift(self, arrays: Sequence[Any], copy: bool) -> list[Any]:
        return [x if leaf is None else leaf.lift(x, copy) for leaf, x in zip(self.leaves, arrays)]

    def structs(self, arrays: Sequence[Any]) -> list[Any]:
        return [x if leaf is None else leaf.struct for leaf, x in zip(self.leaves, arrays)]


class Lifter:
    """Safe on any thread: it reads the ambient mesh and the x64 setting only when it is made."""

    def __init__(
        self, rule: Rule, mesh: Mesh, holds: Holds, x64: bool, same_rows: bool = True
    ) -> None:
        self._same_rows = same_rows
        self.rule = rule
        self.mesh = mesh
        self.holds = holds
        self.x64 = x64
        self.grid = grid_of(mesh)
        self.host = jax.process_index()
        self.grid.devices_of(self.host)
        self._naming_host = _NamingHost(self.host)
        self._plans: dict[Hashable, BatchPlan] = {}
        self._partitions: dict[Hashable, list[tuple[str, Partition]]] = {}

    def flatten(self, batch: Any, *, copy: bool) -> tuple[list[Any], PyTreeDef]:
        """Leaves as numpy arrays, `OnHost`s or `ShapeDtypeStruct`s, without the skipped ones."""
        leaves, treedef = trees.flatten(set_aside(batch, self.rule, copy=copy))
        for i, leaf in enumerate(leaves):
            if type(leaf) is not np.ndarray and not isinstance(leaf, OnHost | jax.ShapeDtypeStruct):
                leaves[i] = as_array(leaf, self.partitions(leaves, treedef)[i][0])
        return leaves, treedef

    def partitions(self, leaves: Sequence[Any], treedef: PyTreeDef) -> list[tuple[str, Partition]]:
        """The name and partition of each leaf."""
        found = self._partitions.get(treedef)
        if found is None:
            found = assign(treedef.unflatten(leaves), self.rule)
            _remember(self._partitions, treedef, found)
        return found

    def plan(self, leaves: Sequence[Any], treedef: PyTreeDef) -> BatchPlan:
        key = (treedef, *[None if type(x) is OnHost else (x.shape, x.dtype) for x in leaves])
        plan = self._plans.get(key)
        if plan is None:
            plan = self._make_plan(leaves, treedef)
            _remember(self._plans, key, plan)
        return plan

    def _make_plan(self, leaves: Sequence[Any], treedef: PyTreeDef) -> BatchPlan:
        named = self.partitions(leaves, treedef)
        lifted = [i for i, leaf in enumerate(leaves) if type(leaf) is not OnHost]
        dtypes = [device_dtype(leaves[i].dtype, self.x64, named[i][0]) for i in lifted]
        shapes = [(*named[i], leaves[i].shape) for i in lifted]
        plans = plan_leaves(shapes, self.grid, self.host, self.holds, same_rows=self._same_rows)
        staged = {
            i: StagedLeaf(p, dtype, self.mesh, memory_of(named[i][1]))
            for i, p, dtype in zip(lifted, plans, dtypes)
        }
        return BatchPlan([staged.get(i) for i in range(len(leaves))])

    def naming_host(self) -> "_NamingHost":
        """Says on which host a batch was refused."""
        return self._naming_host


class _NamingHost:
    def __init__(self, host: int) -> None:
        self._host = host

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and isinstance(error, PartitionError | DtypeError):
            error.args = (f"on host {self._host}, {error}",)


def _remember(cache: dict[Hashable, _Value], key: Hashable, value: _Value) -> None:
    with _cache_lock:
        if len(cache) >= _MOST_PLANS:
            del cache[next(iter(cache))]
        cache[key] = value


_shared_lifter = functools.lru_cache(maxsize=32)(Lifter)


def lifter_for(
    partition: Any, mesh: Mesh | None, holds: Any, default: Holds, *, same_rows: bool = True
) -> Lifter:
    """The lifter for a caller's arguments. `default` stands for `holds=None`."""
    if holds is not None:
        arguments.one_of("holds", holds, ("examples", "blocks"))
    rule = parse_rule(partition)
    return _shared_lifter(rule, mesh_for(rule, mesh), holds or default, x64_enabled(), same_rows)
