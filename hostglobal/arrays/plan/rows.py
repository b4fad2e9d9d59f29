"""Which rows of the global batch a host supplies.

The rows are dimension 0, so a host supplies those of the row shards that it holds. If 64 rows are
split into 8 shards and a host holds shards 2 and 3, it supplies rows 16 to 31. The checks here
make sure that there is one answer for all the leaves of a batch.

A leaf with the partition `"host"` has no sharding to say which rows it has. The last part of this
module settles that, and keeps the answer for `own_rows`.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.partitions import is_lifted, row_axes
from hostglobal.arrays.plan.rules import Rule, partitions_in
from hostglobal.base.arguments import whole_number
from hostglobal.base.errors import PartitionError, nearest_multiples, ranges


def row_shares(rule: Rule, grid: HostGrid) -> dict[str, Shares]:
    """Says how rows are shared out under each lifted partition in a rule, by its path."""
    return {
        path: grid.shares(row_axes(partition, grid.axis_names, path))
        for path, partition in partitions_in(rule)
        if is_lifted(partition)
    }


def leading_shares(shares_by_path: Mapping[str, Shares], grid: HostGrid) -> Shares:
    """Gives the shares that stand for a whole batch: those of the first leaf whose rows are split.

    If there is no such leaf, every host holds every row.
    """
    for shares in shares_by_path.values():
        if shares.axes:
            return shares
    return grid.shares(())


def full_shares(grid: HostGrid) -> Shares:
    """Gives the shares of `"full"`, by which hosts divide the rows when no leaf is lifted."""
    return grid.shares(grid.axis_names)


def check_same_rows(shares_by_path: Mapping[str, Shares]) -> None:
    """Raises, on every host alike, unless each host holds the same rows of all the leaves.

    A host passes the same examples in every leaf. If two leaves put them in different rows, an
    image would be paired with another's label. A leaf whose rows are not split is not compared.
    """
    split_leaves = [(path, shares) for path, shares in shares_by_path.items() if shares.axes]
    for (path, shares), (other_path, other_shares) in itertools.pairwise(split_leaves):
        if shares is other_shares or np.array_equal(shares.runs, other_shares.runs):
            continue

        # They differ. Find a host that shows it, on the smallest batch that both can split.
        size = math.lcm(shares.count, other_shares.count)
        for host in shares.grid.hosts:
            rows = shares.indices(host, size).tolist()
            other_rows = other_shares.indices(host, size).tolist()
            if rows != other_rows:
                raise PartitionError(
                    f"{path} and {other_path} hold different rows, so an example's parts would "
                    f"go to different rows. Of every {size} rows, host {host} holds "
                    f"{ranges(rows)} of the first (split over {list(shares.axes)}) and "
                    f"{ranges(other_rows)} of the second (over {list(other_shares.axes)}). Split "
                    "their rows over the same axes, or use hg.Loader, which reads what each needs."
                )


def check_batch_size(
    batch_size: int, shares_by_path: Mapping[str, Shares], microbatches: int | None = None
) -> None:
    """Raises unless a batch, or each of its micro-batches, divides into every leaf's row shards."""
    shard_count = math.lcm(*(shares.count for shares in shares_by_path.values()))
    rows = whole_number("batch_size", batch_size, least=0)
    if microbatches is not None and rows % (microbatches * shard_count):
        raise PartitionError(
            f"a global batch of {batch_size} rows does not divide into {microbatches} "
            f"micro-batches, each with the mesh's {shard_count} row shards. Use a batch_size of "
            f"{nearest_multiples(batch_size, microbatches * shard_count)}, or other microbatches."
        )
    if rows % shard_count:
        raise PartitionError(
            f"a global batch of {batch_size} rows does not divide into the mesh's {shard_count} "
            f"row shards. Use a batch_size of {nearest_multiples(batch_size, shard_count)}."
        )


@functools.lru_cache(maxsize=32)
def host_leaf_rows(lifted: tuple[Shares, ...], grid: HostGrid, host: int, size: int) -> np.ndarray:
    """Gives the rows that a `"host"` leaf has, in a full batch of `size` rows.

    It has every row that this host holds of a lifted leaf, so that it can be paired with any of
    them. A leaf whose rows are not split counts only if all are like that.

    Args:
      lifted: How the rows are shared out under each lifted partition of the batch.
      grid: The mesh.
      host: This host.
      size: The rows of the global batch.
    """
    split = [shares for shares in lifted if shares.axes]
    if split:
        followed = split
    elif lifted:
        followed = list(lifted)
    else:
        followed = [full_shares(grid)]
    rows_of_each = [shares.indices(host, size) for shares in followed]
    return np.unique(np.concatenate(rows_of_each))


# A short batch, or one that lost a bad example, has fewer rows in its "host" leaves, and their
# length does not say which. So a stream notes them here, as (size of the batch, rows, a weak
# reference to the leaf). The key is the leaf's `id`, since no `OnHost` or `jax.Array` has a hash.
_noted_rows: dict[int, tuple[int, np.ndarray, weakref.ref[Any]]] = {}


def note_host_rows(leaves: Iterable[Any], size: int, rows: np.ndarray) -> None:
    """Notes, for as long as each leaf lives, that its batch's `"host"` leaves have these rows."""
    for leaf in leaves:
        # The note must go when the leaf does, before another object takes its `id`. This callback
        # runs no line of Python, so Ctrl-C cannot interrupt it.
        forget = functools.partial(_noted_rows.pop, id(leaf))
        _noted_rows[id(leaf)] = (size, rows, weakref.ref(leaf, forget))


def noted_host_rows(leaf: Any, size: int) -> np.ndarray | None:
    """Gives the rows noted for a leaf, or None unless a stream yielded it in a batch of `size`."""
    note = _noted_rows.get(id(leaf))
    if note is None:
        return None
    noted_size, rows, _ = note
    return rows if noted_size == size else None
