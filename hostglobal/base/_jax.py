"""All use of JAX's private API, each with a public fallback or a way to tell that it is gone."""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hostglobal.base.errors import ConfigError

logger = logging.getLogger("hostglobal")

# Takes a block for each local device, in mesh order and already of the device dtype. JAX may
# alias the blocks, and holds a reference to each for as long as it reads or aliases it.
Put = Callable[[Sequence[np.ndarray]], jax.Array]
_COPIES_ANYWAY = ("gpu",)


def _private(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def entries(spec: PartitionSpec) -> tuple[Any, ...]:
    """A spec's entry for each dimension. Newer versions do not iterate over every spec."""
    return tuple(getattr(spec, "partitions", spec))


def _is_registered(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or kind in _private("jax._src.tree_util", "_registry")


# The private registry is asked only on the old versions that have no public way.
is_tree_node: Callable[[type], bool] = getattr(jax.tree_util, "is_tree_node", _is_registered)


def _private_put(
    sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype, copy: bool = False
) -> Put:
    put = _private("jax._src.lib", "xla_client").batched_device_put
    with_sharding = _private("jax._src.core", "update_aval_with_sharding")
    aval = with_sharding(jax.core.ShapedArray(shape, dtype), sharding)
    devices = _local_devices(sharding.mesh)
    guard_of_thread = _private("jax._src.lib", "guard_lib").thread_local_state

    def explicit_put(blocks: Sequence[np.ndarray]) -> Any:
        guard = guard_of_thread()  # the caller asked for this transfer, as with `device_put`
        before = guard.explicit_device_put
        try:
            guard.explicit_device_put = True
            array = put(aval, sharding, blocks, devices, True, copy, enable_x64=True)
            guard.explicit_device_put = before
        except BaseException:  # and not `finally`, whose own line Ctrl-C could interrupt
            guard.explicit_device_put = before
            raise
        return array

    return explicit_put


def _public_put(sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype) -> Put:
    def corner(index: Any) -> tuple[int, ...]:
        return tuple(part.start or 0 for part in index)

    indices = sharding.addressable_devices_indices_map(shape)
    position = {corner(indices[d]): i for i, d in enumerate(_local_devices(sharding.mesh))}

    def put(blocks: Sequence[np.ndarray]) -> jax.Array:
        # The dtype is settled and the transfer is meant, whatever this thread's settings.
        with jax.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
            return jax.make_array_from_callback(
                shape, sharding, lambda index: blocks[position[corner(index)]], dtype=dtype
            )

    return put


@functools.lru_cache(maxsize=32)
def _local_devices(mesh: Any) -> list[Any]:
    return list(mesh.local_devices)


@functools.cache
def _private_put_works() -> bool:
    """Whether the private put exists and builds the array that the public route builds."""
    devices = jax.local_devices()[:2][::-1]
    sharding = NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec("rows"))
    value = np.arange(6 * len(devices), dtype=np.int32).reshape(-1, 3)
    blocks = np.split(value, len(devices))
    expected = _public_put(sharding, value.shape, value.dtype)(blocks)
    try:
        with jax.transfer_guard("allow"):
            found = _private_put(sharding, value.shape, value.dtype)(blocks)
            stored = np.asarray(found)
        if (
            found.aval == expected.aval
            and found.sharding == sharding
            and found.committed
            and np.array_equal(stored, value)
        ):
            return True
        reason = "it built another array"
    except Exception as error:
        reason = repr(error)
    logger.info("JAX's batched put is unusable (%s); lifting takes the public route.", reason)
    return False


def make_put(sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype) -> Put:
    """A function from this host's blocks to the global array. It does not communicate."""
    route = _private_put if _private_put_works() and _is_default_memory(sharding) else _public_put
    return route(sharding, shape, dtype)


def make_copying_put(
    sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype
) -> Put | None:
    """A put that is done with the blocks when it returns, where that saves a copy of our own.

    A GPU's runtime copies every transfer into pinned memory anyway, and `force_copy` has it do so
    during the call (PJRT's `kImmutableOnlyDuringCall`).
    """
    saves = _local_devices(sharding.mesh)[0].platform in _COPIES_ANYWAY
    if saves and _private_put_works() and _is_default_memory(sharding) and _forced_copy_works():
        return _private_put(sharding, shape, dtype, True)
    return None


@functools.cache
def _forced_copy_works() -> bool:
    """Whether a block that is large and aligned, as aliasing needs, can be overwritten at once."""
    sharding = NamedSharding(Mesh(np.array(jax.local_devices()[:1]), ("rows",)), PartitionSpec())
    memory = np.ones((4 << 20) + 64, np.uint8)
    block = memory[-memory.ctypes.data % 64 :][: 4 << 20]
    with jax.transfer_guard("allow"):
        array = _private_put(sharding, block.shape, block.dtype, True)([block])
        block[...] = 0
        return bool(np.asarray(array).all())


def _is_default_memory(sharding: NamedSharding) -> bool:
    return bool(sharding.memory_kind == _local_devices(sharding.mesh)[0].default_memory().kind)


def context_manager_mesh() -> Mesh | None:
    """The mesh of the enclosing `with mesh:`, which no public function shows."""
    try:
        mesh: Mesh = _private("jax._src.mesh", "thread_resources").env.physical_mesh
    except (ImportError, AttributeError):
        return None
    return None if mesh.empty else mesh


_STORE_METHODS = (
    "blocking_key_value_get",
    "key_value_delete",
    "key_value_dir_get",
    "key_value_increment",
    "key_value_set",
    "key_value_try_get",
)


def coordinator_client() -> Any | None:
    """The client of the coordinator's key-value store, or None if it is out of reach."""
    try:
        client = _private("jax._src.distributed", "global_state").client
    except (ImportError, AttributeError):
        return None
    return client if all(hasattr(client, method) for method in _STORE_METHODS) else None


def keep_cpu_collectives_on_loopback() -> None:
    """Makes Gloo listen on 127.0.0.1. Left alone, it takes the address of the machine's name.

    Raises:
      ConfigError: This version of JAX gives no way to.
    """
    try:
        bindings = _private("jax._src.lib", "_jax")
        make_collectives = bindings.make_gloo_tcp_collectives
    except (ImportError, AttributeError):
        raise ConfigError(
            f"with jax {jax.__version__}, CPU collectives cannot be kept on loopback (127.0.0.1), "
            "and they would accept connections from other machines. To run several hosts on this "
            "machine, upgrade hostglobal, or install an earlier version of jax."
        ) from None
    bindings.make_gloo_tcp_collectives = functools.partial(make_collectives, hostname="127.0.0.1")
