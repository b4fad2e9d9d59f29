"""`own_rows`: each row of a step's results, on exactly one host."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.arrays.lower import device_blocks, is_partial
from hostglobal.arrays.placement.gather import describe_array, to_numpy
from hostglobal.arrays.placement.partial import reduced
from hostglobal.arrays.placement.wire import Wire
from hostglobal.arrays.plan import host_rows
from hostglobal.arrays.plan.partitions import split_of
from hostglobal.base import buffers, trees
from hostglobal.base.dtypes import as_array
from hostglobal.base.errors import PartitionError, array_type, name_hosts, ranges
from hostglobal.base.trees import OnHost

Bounds = tuple[tuple[int, int], ...]

_WORTH_REUSING = 1 << 20  # bytes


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
    if isinstance(valid, jax.core.Tracer):
        raise PartitionError("own_rows gives numpy arrays, so call it outside jit.")
    if not isinstance(valid, jax.Array) or valid.ndim != 1 or valid.dtype != bool:
        found = array_type(valid.dtype, valid.shape) if hasattr(valid, "dtype") else repr(valid)
        raise PartitionError(
            f"valid must be a global array with a bool for each row, but is {type(valid).__name__} "
            f"{found:.80}. Pass with_valid=True to the stream, and give own_rows what it yields."
        )
    leaves, treedef = trees.flatten(tree)
    named = dict(zip(trees.leaf_paths(tree, "tree"), leaves))
    far = {path: x for path, x in named.items() if _is_far(x, valid)}
    if far and not valid.is_fully_addressable:
        # On CPU, a collective of ours could be mixed up with one that is still computing a leaf.
        jax.block_until_ready([x for x in leaves if isinstance(x, jax.Array)])
        wire = Wire(valid.sharding.mesh)  # type: ignore[attr-defined]
        described = ", ".join(f"{path} {describe_array(x)}" for path, x in far.items())
        wire.check_alike(
            wire.exchange("own_rows", lambda: (None, described))[1], "the rows to move"
        )
    named |= {path: _brought(path, x, valid) for path, x in far.items()}

    owners, is_held = _owners(valid.sharding, valid.shape)
    held = np.flatnonzero(is_held)
    is_valid = _rows_of(valid, held)
    is_own = is_valid & (owners[held] == jax.process_index())

    def own(path: str, leaf: Any) -> Any:
        if isinstance(leaf, OnHost):
            return _own_of_host(path, leaf, valid, held, is_valid, is_own)
        leaf = leaf if isinstance(leaf, jax.Array) else as_array(leaf, path)
        if leaf.shape[:1] != valid.shape:
            raise PartitionError(
                f"on host {jax.process_index()}, {path} is {array_type(leaf.dtype, leaf.shape)}, "
                f"but valid has {len(valid)} rows. Give own_rows only what has a row for each, or "
                'the batch\'s "host" leaves as they came.'
            )
        return _rows_of(leaf, held[is_own])

    return treedef.unflatten([own(path, leaf) for path, leaf in named.items()])


@functools.lru_cache(maxsize=128)
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[Bounds, dict[int, Any]]:
    """For each block, a device on each host that stores it."""
    found: dict[Bounds, dict[int, Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, shape))
        found.setdefault(bounds, {})[device.process_index] = device
    return found


@functools.lru_cache(maxsize=128)
def _owners(sharding: Any, shape: tuple[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's host, and whether this host holds it."""
    owners, is_held = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for (rows,), hosts in _holders(sharding, shape).items():
        owners[slice(*rows)], is_held[slice(*rows)] = min(hosts), jax.process_index() in hosts
    return owners, is_held


@functools.lru_cache(maxsize=128)
def _is_at_hand(sharding: Any, shape: tuple[int, ...], by: Any) -> bool:
    """Whether every host stores the whole of its own rows."""
    owners = _owners(by, shape[:1])[0]
    blocks = _holders(sharding, shape).items()
    return all(hosts.keys() >= set(owners[slice(*at[0])].tolist()) for at, hosts in blocks)


def _is_far(x: Any, valid: jax.Array) -> bool:
    """The same on every host. An array that is on no mesh counts as the whole."""
    if not isinstance(x, jax.Array) or x.shape[:1] != valid.shape:
        return False
    if not isinstance(x.sharding, NamedSharding):
        return False
    return is_partial(x) or not _is_at_hand(x.sharding, x.shape, valid.sharding)


def _brought(path: str, x: Any, valid: Any) -> Any:
    """`x`, where its rows' hosts have it."""
    if x.sharding.mesh == getattr(valid.sharding, "mesh", None):
        rows = PartitionSpec(split_of(valid.sharding.spec, 1)[0])
        with jax.set_mesh(x.sharding.mesh):  # the caller's ambient mesh may be another
            moved = _mover(NamedSharding(x.sharding.mesh, rows))(reduced(x))
        # A host that owns no row never reads it, and its next collective could overtake this one.
        return moved.block_until_ready()
    theirs, ours = ({d.process_index for d in each.sharding.device_set} for each in (x, valid))
    if theirs != ours:
        raise PartitionError(
            f"{path} lives on {name_hosts(theirs)}, but valid on {name_hosts(ours)}. Compute it on "
            "the batch's mesh."
        )
    return to_numpy(x)


@functools.lru_cache(maxsize=32)
def _mover(sharding: NamedSharding) -> Any:
    return jax.jit(lambda x: x, out_shardings=sharding)


def _rows_of(x: Any, rows: np.ndarray) -> np.ndarray:
    if isinstance(x, np.ndarray):
        found: np.ndarray = x[rows]
        return found
    # Large results come again in every step, and new memory costs more than the copy.
    empty: Any = buffers.empty if x.nbytes >= _WORTH_REUSING else np.empty
    found, filled = np.asarray(empty((len(rows), *x.shape[1:]), x.dtype)), 0
    stored = device_blocks(x) if found.size else {}
    for ((start, stop), *rest), hosts in _holders(x.sharding, x.shape).items():
        if (device := hosts.get(jax.process_index())) in stored:
            first, last = rows.searchsorted([start, stop])
            own = rows[first:last] - start
            is_run = len(own) and own[-1] - own[0] == len(own) - 1  # then one copy is enough
            block = stored[device][slice(own[0], own[-1] + 1) if is_run else own]
            found[(slice(first, last), *(slice(*bounds) for bounds in rest))] = block
            filled += block.size
    if filled != found.size:
        raise PartitionError("own_rows needs arrays on a named mesh. Give the step out_shardings.")
    return found


def _own_of_host(
    path: str, leaf: OnHost, valid: Any, held: np.ndarray, is_valid: np.ndarray, is_own: np.ndarray
) -> Any:
    """A "host" leaf has no padding, and may have rows that this host does not hold of `valid`."""
    values, found = leaf.value, f"on host {jax.process_index()}, {path} has"
    advice = 'Pass the batch\'s "host" leaves and its valid as they came.'
    count = len(values) if isinstance(values, list) or np.ndim(values) else None
    noted = host_rows.recall(leaf, len(valid))
    if noted is not None and len(noted) == count:
        choices = [noted]
    else:  # the caller made this leaf, so only its length says which rows it has
        possible = held[is_valid], held, host_rows.recall(valid, len(valid))
        choices = [rows for rows in possible if rows is not None and len(rows) == count]
    if not choices:
        raise PartitionError(
            f"{found} {count or 'no'} rows, but valid has {is_valid.sum()} valid ones here. "
            f"{advice}"
        )
    rows, other = choices[0], choices[-1]
    if not np.isin(held[is_valid], rows).all():
        raise PartitionError(
            f"{found} rows {ranges(rows.tolist()) or 'none'}, but valid has rows "
            f"{ranges(held[is_valid].tolist())} here. {advice} The batch needs a lifted leaf whose "
            "rows are split as valid's are."
        )
    kept = rows.searchsorted(held[is_own])
    if not np.array_equal(kept, other.searchsorted(held[is_own])):
        raise PartitionError(
            f"{found} {count} values, which could be rows {ranges(rows.tolist())} or rows "
            f"{ranges(other.tolist())}. {advice}"
        )
    return [values[i] for i in kept] if isinstance(values, list) else np.asarray(values)[kept]
