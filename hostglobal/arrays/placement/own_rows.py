"""`own_rows`: each row of a step's results, on exactly one host.

Several hosts may hold a row. Its *owner* is the lowest of those that hold it in the mask `valid`.
Every host can tell who that is from the mask's sharding, so there are two steps:

1. If the step left a leaf sharded so that an owner lacks part of one of its rows, that leaf is
   moved. This is the only step that communicates, and most leaves do not need it.
2. Each host copies the valid rows that it owns out of its devices' blocks. A `"host"` leaf has no
   blocks, so it takes some work to find which rows it has.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.arrays.lower import device_blocks, is_partial
from hostglobal.arrays.placement.gather import LeavesByPath, describe_arrays, to_numpy
from hostglobal.arrays.placement.partial import summed
from hostglobal.arrays.placement.shards import Bounds, bounds_of
from hostglobal.arrays.placement.wire import Wire
from hostglobal.arrays.plan.partitions import split_of
from hostglobal.arrays.plan.rows import noted_host_rows
from hostglobal.base import buffers, trees
from hostglobal.base.dtypes import as_array
from hostglobal.base.errors import PartitionError, array_type, name_hosts, ranges
from hostglobal.base.trees import OnHost

# Large results come again at every step, and new memory costs more than the copy into it. So for a
# global array of at least this many bytes, the memory comes from the pool.
_LEAST_POOLED_BYTES = 1 << 20

_HOST_LEAF_ADVICE = 'Pass the batch\'s "host" leaves and its valid as they came.'


@dataclass
class _LocalRows:
    """Rows of the global batch, ascending. Each of these arrays is a part of the one before."""

    held: np.ndarray  # those that this host holds of the mask
    valid: np.ndarray  # those where the mask is true
    owned: np.ndarray  # those that no lower host holds


def own_rows(tree: Any, valid: jax.Array) -> Any:
    """This host's rows of each leaf, as numpy, so that each valid row is on exactly one host.

    Each row goes to the host that holds it in `valid`. If several hosts hold it, the one with the
    lowest index gets it. It may run a collective, so call it on every host of the mesh, on the main
    thread.

    Args:
      tree: Global arrays with a row for each row of the batch, sharded in any way; or `"host"`
        leaves of the batch.
      valid: What `with_valid=True` yields, or a narrower mask.

    Raises:
      PartitionError: A leaf has other rows than `valid`.

    Example:
      >>> batch, valid = next(hg.Loader(np.arange(8), batch_size=8, mesh=mesh, with_valid=True))
      >>> own = hg.own_rows({"id": batch, "score": batch * 0.5}, valid)
    """
    _check_mask(valid)
    leaves, treedef = trees.flatten(tree)
    leaves_by_path = dict(zip(trees.leaf_paths(tree, "tree"), leaves))

    to_move = {path: leaf for path, leaf in leaves_by_path.items() if _must_move(leaf, valid)}
    if to_move and not valid.is_fully_addressable:
        _prepare_to_move(to_move, leaves, valid)
    for path, array in to_move.items():
        leaves_by_path[path] = _move_to_owners(array, path, valid)

    local_rows = _local_rows(valid)
    results = []
    for path, leaf in leaves_by_path.items():
        if isinstance(leaf, OnHost):
            results.append(_own_rows_of_host_leaf(leaf, path, valid, local_rows))
        else:
            results.append(_own_rows_of_array(leaf, path, valid, local_rows))
    return treedef.unflatten(results)


def _check_mask(valid: Any) -> None:
    """Raises unless `valid` is a global array with a bool for each row."""
    if isinstance(valid, jax.core.Tracer):
        raise PartitionError("own_rows gives numpy arrays, so call it outside jit.")
    if isinstance(valid, jax.Array) and valid.ndim == 2 and valid.dtype == bool:
        raise PartitionError(
            f"own_rows takes one batch, but valid has the shape {valid.shape}, as that of "
            "micro-batches has. Leave out microbatches where you keep each row's results."
        )
    if not isinstance(valid, jax.Array) or valid.ndim != 1 or valid.dtype != bool:
        given = array_type(valid.dtype, valid.shape) if hasattr(valid, "dtype") else repr(valid)
        raise PartitionError(
            f"valid must be a global array with a bool for each row, but is {type(valid).__name__} "
            f"{given:.80}. Pass with_valid=True to the stream, and give own_rows what it yields."
        )


# Who holds and who owns. This depends only on shardings and shapes, so it is worked out once.


@functools.lru_cache(maxsize=128)
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[Bounds, dict[int, Any]]:
    """Gives, for each block of an array, the hosts that hold it and a device of each that does."""
    holders: dict[Bounds, dict[int, Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        device_by_host = holders.setdefault(bounds_of(index, shape), {})
        device_by_host[device.process_index] = device
    return holders


@functools.lru_cache(maxsize=128)
def _owners(mask_sharding: Any, mask_shape: tuple[int]) -> tuple[np.ndarray, np.ndarray]:
    """Gives the owner of each row, and whether this host holds that row of the mask."""
    owners = np.zeros(mask_shape, np.int64)
    is_held = np.zeros(mask_shape, bool)
    for bounds, hosts in _holders(mask_sharding, mask_shape).items():
        start, stop = bounds[0]
        owners[start:stop] = min(hosts)
        is_held[start:stop] = jax.process_index() in hosts
    return owners, is_held


@functools.lru_cache(maxsize=128)
def _owners_hold_their_rows(sharding: Any, shape: tuple[int, ...], mask_sharding: Any) -> bool:
    """Whether each block of an array is held by the owners of all the rows in it."""
    owners, _ = _owners(mask_sharding, shape[:1])
    for bounds, hosts in _holders(sharding, shape).items():
        start, stop = bounds[0]
        owners_of_block = set(owners[start:stop].tolist())
        if not owners_of_block.issubset(hosts):
            return False
    return True


# Step 1: moving leaves to the owners of their rows.


def _must_move(leaf: Any, valid: jax.Array) -> bool:
    """Whether some host lacks part of a row that it owns. The answer is the same on every host."""
    # A leaf that has other rows than the mask is refused in step 2.
    if not isinstance(leaf, jax.Array) or leaf.shape[:1] != valid.shape:
        return False
    # An array that is on no mesh counts as the whole.
    if not isinstance(leaf.sharding, NamedSharding):
        return False
    if is_partial(leaf):
        return True
    return not _owners_hold_their_rows(leaf.sharding, leaf.shape, valid.sharding)


def _prepare_to_move(to_move: LeavesByPath, all_leaves: list[Any], valid: Any) -> None:
    """Raises on every host unless all are about to move the same arrays, which could hang."""
    # On CPU, a collective of ours could be mixed up with one that is still computing a leaf.
    jax.block_until_ready([leaf for leaf in all_leaves if isinstance(leaf, jax.Array)])

    wire = Wire(valid.sharding.mesh)
    description = describe_arrays(to_move)
    _, descriptions = wire.exchange("own_rows", lambda: (None, description))
    wire.check_alike(descriptions, "the rows to move")


def _move_to_owners(array: Any, path: str, valid: Any) -> Any:
    """Gives the array's value in a form of which each host has the rows that it owns."""
    mesh = array.sharding.mesh
    if mesh == getattr(valid.sharding, "mesh", None):
        # Split its rows as the mask's are, and no other dimension.
        mask_axes = split_of(valid.sharding.spec, ndim=1)[0]
        reshard = _resharder(NamedSharding(mesh, PartitionSpec(mask_axes)))
        # The caller's ambient mesh may be another.
        with jax.set_mesh(mesh):
            moved = reshard(summed(array))
        # A host that owns no row never reads it, and its next collective could overtake this one.
        return moved.block_until_ready()

    # One `jit` cannot go from one mesh to another, so every host gets the whole value.
    array_hosts = {device.process_index for device in array.sharding.device_set}
    mask_hosts = {device.process_index for device in valid.sharding.device_set}
    if array_hosts != mask_hosts:
        raise PartitionError(
            f"{path} lives on {name_hosts(array_hosts)}, but valid on {name_hosts(mask_hosts)}. "
            "Compute it on the batch's mesh."
        )
    return to_numpy(array)


@functools.lru_cache(maxsize=32)
def _resharder(sharding: NamedSharding) -> Any:
    """Makes the function that gives an array this sharding, to compile once."""
    return jax.jit(lambda array: array, out_shardings=sharding)


# Step 2: reading the rows that this host owns.


def _local_rows(valid: jax.Array) -> _LocalRows:
    owners, is_held = _owners(valid.sharding, valid.shape)
    held_rows = np.flatnonzero(is_held)
    is_valid = _read_rows(valid, held_rows)
    valid_rows = held_rows[is_valid]
    owned_rows = valid_rows[owners[valid_rows] == jax.process_index()]
    return _LocalRows(held=held_rows, valid=valid_rows, owned=owned_rows)


def _own_rows_of_array(leaf: Any, path: str, valid: jax.Array, local_rows: _LocalRows) -> Any:
    """Gives the owned rows of a global array, or of a numpy array that has every row."""
    if not isinstance(leaf, jax.Array):
        leaf = as_array(leaf, path)
    if leaf.shape[:1] != valid.shape:
        raise PartitionError(
            f"on host {jax.process_index()}, {path} is {array_type(leaf.dtype, leaf.shape)}, "
            f"but valid has {len(valid)} rows. Give own_rows only what has a row for each, or "
            'the batch\'s "host" leaves as they came.'
        )
    if isinstance(leaf, np.ndarray):
        return leaf[local_rows.owned]
    return _read_rows(leaf, local_rows.owned)


def _read_rows(array: jax.Array, rows: np.ndarray) -> np.ndarray:
    """Copies some rows of a global array, which must be ascending, from this host's devices."""
    shape = (len(rows), *array.shape[1:])
    if array.nbytes >= _LEAST_POOLED_BYTES:
        result = buffers.empty(shape, array.dtype)
    else:
        result = np.empty(shape, array.dtype)
    if not result.size:
        return result

    host = jax.process_index()
    block_on_device = device_blocks(array)
    elements_filled = 0
    for bounds, device_by_host in _holders(array.sharding, array.shape).items():
        device = device_by_host.get(host)
        if device not in block_on_device:
            continue

        # The wanted rows that are in this block are `rows[first:last]`.
        block_start, block_stop = bounds[0]
        first, last = rows.searchsorted([block_start, block_stop])
        piece = _take_rows(block_on_device[device], rows[first:last] - block_start)

        later_dims = [slice(start, stop) for start, stop in bounds[1:]]
        result[(slice(first, last), *later_dims)] = piece
        elements_filled += piece.size

    if elements_filled != result.size:
        raise PartitionError("own_rows needs arrays on a named mesh. Give the step out_shardings.")
    return result


def _take_rows(block: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Gives some ascending rows of a block. If they have no gap it is a view, to spare a copy."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
        return block[rows[0] : rows[-1] + 1]
    taken: np.ndarray = block[rows]
    return taken


def _own_rows_of_host_leaf(
    leaf: OnHost, path: str, valid: jax.Array, local_rows: _LocalRows
) -> Any:
    """Gives the owned rows of a `"host"` leaf.

    Such a leaf has no padding, and may have rows that this host does not hold of the mask. So its
    values are matched to the mask by their rows in the global batch, and not by position.
    """
    values = leaf.value
    has_rows = isinstance(values, list) or np.ndim(values) > 0
    length = len(values) if has_rows else None
    leaf_has = f"on host {jax.process_index()}, {path} has"

    candidates = _rows_it_may_have(leaf, length, valid, local_rows)
    if not candidates:
        raise PartitionError(
            f"{leaf_has} {length or 'no'} rows, but valid has {len(local_rows.valid)} valid ones "
            f"here. {_HOST_LEAF_ADVICE}"
        )
    rows = candidates[0]
    if not np.isin(local_rows.valid, rows).all():
        raise PartitionError(
            f"{leaf_has} rows {ranges(rows.tolist()) or 'none'}, but valid has rows "
            f"{ranges(local_rows.valid.tolist())} here. {_HOST_LEAF_ADVICE} The batch needs a "
            "lifted leaf whose rows are split as valid's are."
        )

    # Two candidates of one length do no harm if both would pick the same values.
    positions = rows.searchsorted(local_rows.owned)
    other_rows = candidates[-1]
    if not np.array_equal(positions, other_rows.searchsorted(local_rows.owned)):
        raise PartitionError(
            f"{leaf_has} {length} values, which could be rows {ranges(rows.tolist())} or rows "
            f"{ranges(other_rows.tolist())}. {_HOST_LEAF_ADVICE}"
        )

    if isinstance(values, list):
        return [values[position] for position in positions]
    return np.asarray(values)[positions]


def _rows_it_may_have(
    leaf: OnHost, length: int | None, valid: jax.Array, local_rows: _LocalRows
) -> list[np.ndarray]:
    """Lists the sets of rows that a `"host"` leaf with `length` values could stand for."""
    noted_rows = noted_host_rows(leaf, len(valid))
    if noted_rows is not None and len(noted_rows) == length:
        return [noted_rows]

    # The caller made this leaf, so only its length says which rows it has: the valid ones, those
    # and the padding, or the same ones as the "host" leaves that came with this mask.
    possible = [local_rows.valid, local_rows.held, noted_host_rows(valid, len(valid))]
    return [rows for rows in possible if rows is not None and len(rows) == length]
