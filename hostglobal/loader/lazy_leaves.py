"""Reads the `Lazy` leaves of examples, and of each only the blocks that this host's devices hold.

It runs just after the transform, on whichever thread or worker ran that. A leaf's partition says
which blocks this host holds, and an example's *seat* says which of those have its row.

Usually every host holds the whole of each of its rows, and a `Lazy` simply becomes an array.
Otherwise it becomes a `HeldPart`, which arrays/plan/cutting.py lays out. collate.py stacks those,
and the lifter is told that the leaf is `PartlyRead`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import NamedSharding

from hostglobal.arrays.plan.cutting import Cutting, Padded, cutting_of, uncut
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.keys import Keys, node_at
from hostglobal.arrays.plan.leaves import PartlyRead, Shape
from hostglobal.arrays.plan.partitions import Partition, fit_spec, split_of
from hostglobal.arrays.plan.rows import host_leaf_rows, row_shares
from hostglobal.arrays.plan.rules import Branch, Rule, leaf_partitions
from hostglobal.base import buffers, trees
from hostglobal.data.examples.containers import Columns, Examples, has_lazy, one_by_one
from hostglobal.data.lazy.array import Lazy, requests_for
from hostglobal.data.lazy.pieces import Request
from hostglobal.data.lazy.reading import Filling
from hostglobal.loader.processing import Failure, Processed, Seats
from hostglobal.stream.padding import PaddedTo


@dataclasses.dataclass
class HeldPart:
    """What a host holds of one example's leaf.

    Attributes:
      values: That part.
      shape: Of the whole leaf.
      leaf: What the lifter must know of a batch of these.
      indices: For each dimension that is cut, which of its indices `values` has.
    """

    values: np.ndarray
    shape: Shape
    leaf: PartlyRead
    indices: Mapping[int, np.ndarray]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def same_part_of(self, whole: np.ndarray) -> np.ndarray:
        """Cuts the leaf of an example that was not lazy in the same way."""
        for dim, indices in self.indices.items():
            whole = whole.take(indices, axis=dim)
        return whole


class _Seat(NamedTuple):
    """One example's part of `Seats`."""

    row: int
    size: int
    length: int | None


class LazyReader:
    """Reads the `Lazy` leaves of one host's examples. Workers get a copy of it.

    Args:
      rule: The partition of each leaf.
      grid: The mesh.
      host: This host.
      pads: What each padded leaf may be padded to, by its keys.
    """

    def __init__(
        self, rule: Rule, grid: HostGrid, host: int, pads: Mapping[Keys, PaddedTo]
    ) -> None:
        self._rule = _without_meshes(rule)
        self._grid = grid
        self._host = host
        self._pads = pads

    def start(self, processed: Processed, seats: Seats | None) -> None:
        """Puts an array in the place of each `Lazy`, which is filled by `processed.finish()`.

        With no seats, the arrays are zeros.
        """
        stored = processed.examples
        if not has_lazy(stored.tree if isinstance(stored, Columns) else list(stored)):
            return

        # An example that has failed has a seat, but is not among these.
        places = (place for place in itertools.count() if place not in processed.failures)
        examples = Examples()
        requests: list[Request] = []
        owners: list[tuple[int, str]] = []  # of each request: its example's place, and its leaf
        for example, place in zip(one_by_one(stored), places):
            leaves, treedef = trees.flatten(example)
            seat = None if seats is None else _Seat(int(seats.rows[place]), *seats[1:])
            for number, (path, cutting) in self._cuttings(example, leaves, seat).items():
                leaves[number], of_leaf = _to_fill(leaves[number], cutting)
                requests += of_leaf
                owners += [(place, path)] * len(of_leaf)
            examples.append(treedef.unflatten(leaves))
        processed.examples = examples
        processed.unfinished = functools.partial(_failures_of, Filling(requests), owners)

    def _cuttings(
        self, example: Any, leaves: Sequence[Any], seat: _Seat | None
    ) -> dict[int, tuple[str, Cutting | None]]:
        """The path and the cutting of each `Lazy` among an example's leaves, by its number there.

        One that is skipped has no cutting.
        """
        if Lazy not in map(type, leaves):
            return {}
        pads = {node_at(example, keys)[1]: pad for keys, pad in self._pads.items()}

        cuttings: dict[int, tuple[str, Cutting | None]] = {}
        for number, (path, partition) in enumerate(leaf_partitions(example, self._rule)):
            lazy = leaves[number]
            if type(lazy) is not Lazy:
                continue
            is_in_a_padded_list = any(path.startswith(f"{padded}[") for padded in pads)
            is_blank_row = path in pads and lazy.shape == (0,)
            if partition == "skip":
                cutting = None
            elif partition == "host" or lazy.dtype.kind in "mM":  # times stay on the host
                cutting = uncut(lazy.shape, is_read=self._has_on_host(seat))
            elif is_in_a_padded_list or is_blank_row:
                cutting = uncut(lazy.shape, is_read=seat is not None)
            else:
                cutting = self._lifted(path, partition, lazy.shape, seat, pads.get(path))
            cuttings[number] = (path, cutting)
        return cuttings

    def _has_on_host(self, seat: _Seat | None) -> bool:
        """Whether this host's `"host"` leaves have a row."""
        if seat is None:
            return False
        lifted = tuple(row_shares(self._rule, self._grid).values())
        return seat.row in host_leaf_rows(lifted, self._grid, self._host, seat.size)

    def _lifted(
        self,
        path: str,
        partition: Partition,
        shape: Shape,
        seat: _Seat | None,
        pad: PaddedTo | None,
    ) -> Cutting:
        """The cutting of a leaf that goes to the devices."""
        ndim = len(shape) + 1
        split = split_of(fit_spec(partition, self._grid.axis_names, ndim, path), ndim)

        row_shard = None
        if seat is not None:
            row_shard = seat.row * self._grid.shares(split[0]).count // seat.size

        padded = None
        if pad is not None and shape:
            fixed_length = seat.length if seat is not None and pad.is_first else None
            lengths = pad.lengths if fixed_length is None else (fixed_length,)
            padded = Padded(lengths, pad.is_left)
        return cutting_of(self._grid, self._host, path, split, shape, row_shard, padded)


def _failures_of(filling: Filling, owners: Sequence[tuple[int, str]]) -> dict[int, Failure]:
    """Waits for some reads. Gives the failure of any, by the place of the example to blame."""
    failed = filling.wait()
    if failed is None:
        return {}
    suspects = sorted({owners[number] for number in failed.numbers})
    place, path = suspects[0]
    stage = f"reading {path} of"
    if len(suspects) > 1:
        stage += " several examples, among them"
    return {place: Failure(failed.error, stage, is_on_every_host=False)}


def _without_meshes(rule: Rule) -> Rule:
    """The same rule with bare specs, since a mesh cannot be sent to a worker."""
    if isinstance(rule, Branch):
        return Branch(tuple((key, _without_meshes(child)) for key, child in rule.entries))
    return rule.spec if isinstance(rule, NamedSharding) else rule


def _to_fill(lazy: Lazy, cutting: Cutting | None) -> tuple[Any, list[Request]]:
    """What takes the place of a `Lazy`, and the requests that will fill it."""
    if cutting is None:
        return None, []

    covered = sum(math.prod(cut.stop - cut.start for cut in kept) for _, kept in cutting.regions)
    if covered == math.prod(cutting.shape) and not lazy.dtype.hasobject:
        values = buffers.empty(cutting.shape, lazy.dtype)
    else:
        values = np.zeros(cutting.shape, lazy.dtype)

    requests: list[Request] = []
    for region, kept in cutting.regions:
        as_a_view: Any = (*kept, ...)  # even if it has no dimensions
        requests += requests_for(lazy[region], values[as_a_view])
    if cutting.leaf is None:
        return values, requests
    return HeldPart(values, lazy.shape, cutting.leaf, cutting.indices), requests
