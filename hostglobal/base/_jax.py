"""All use of JAX's private API, each with a public fallback or a way to tell that it is gone.

Most of it is the *put*, which builds a global array from this host's blocks. JAX's private put
skips checks that a plan has already made, and so is much faster than the public route. It is used
only after it has passed a self-check in this process. The rest reaches the pytree registry, the
ambient mesh, the coordinator and Gloo's address.

Like all of `base/`, this module imports without JAX: each function imports it for itself.
"""

from __future__ import annotations

import collections
import functools
import importlib
import logging
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hostglobal.base.errors import ConfigError

if TYPE_CHECKING:
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

logger = logging.getLogger("hostglobal")

# Takes a block for each local device, in mesh order and already of the device dtype. JAX may
# alias the blocks, and holds a reference to each for as long as it reads or aliases it.
Put = Callable[[Sequence[np.ndarray]], "jax.Array"]

PLAIN_NODES = frozenset({dict, list, tuple, type(None)})
_USUAL_LEAVES = frozenset({np.ndarray, str, bytes, int, float, bool})
_COPIES_ANYWAY = ("gpu",)  # platforms whose runtime copies each transfer on the host
_STORE_METHODS = (
    "blocking_key_value_get",
    "key_value_delete",
    "key_value_dir_get",
    "key_value_increment",
    "key_value_set",
    "key_value_try_get",
)


def _private(module: str, name: str) -> Any:
    """Looks a private name up when it is needed, so that its loss cannot break an import."""
    return getattr(importlib.import_module(module), name)


def entries(spec: PartitionSpec) -> tuple[Any, ...]:
    """A spec's entry for each dimension. Newer versions do not iterate over every spec."""
    return tuple(getattr(spec, "partitions", spec))


@functools.cache
def tree_util() -> Any:
    """Loads `jax.tree_util`. On a hot path, this is quicker than an import statement."""
    import jax

    return jax.tree_util


def is_tree_node(kind: type) -> bool:
    """Whether JAX looks inside values of this class. It never loads JAX."""
    # Nearly every call is for one of the usual classes, and these two tests are the quickest.
    if kind in _USUAL_LEAVES:
        return False
    if kind in PLAIN_NODES:
        return True
    if "jax" in sys.modules:
        return _registry_lookup()(kind)
    # No class can have been registered yet, so these are all that JAX would know.
    return kind in (collections.OrderedDict, collections.defaultdict) or _is_named_tuple(kind)


@functools.cache
def _registry_lookup() -> Callable[[type], bool]:
    # The private registry is asked only on the old versions that have no public way.
    return getattr(tree_util(), "is_tree_node", _is_in_private_registry)


def _is_in_private_registry(kind: type) -> bool:
    return _is_named_tuple(kind) or kind in _private("jax._src.tree_util", "_registry")


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def make_put(sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype) -> Put:
    """A function from this host's blocks to the global array. It does not communicate."""
    if _private_put_works() and _is_default_memory(sharding):
        return _private_put(sharding, shape, dtype)
    return _public_put(sharding, shape, dtype)


def make_copying_put(
    sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype
) -> Put | None:
    """A put that is done with the blocks when it returns, where that saves a copy of our own.

    A GPU's runtime copies every transfer into pinned memory anyway, and `force_copy` has it do so
    during the call (PJRT's `kImmutableOnlyDuringCall`).
    """
    if _local_devices(sharding.mesh)[0].platform not in _COPIES_ANYWAY:
        return None
    if _private_put_works() and _is_default_memory(sharding) and _forced_copy_works():
        force_copy = True
        return _private_put(sharding, shape, dtype, force_copy)
    return None


def _private_put(
    sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype, force_copy: bool = False
) -> Put:
    """The fast put: one call into the runtime, with all else worked out beforehand."""
    import jax

    put = _private("jax._src.lib", "xla_client").batched_device_put
    with_sharding = _private("jax._src.core", "update_aval_with_sharding")
    guard_of_thread = _private("jax._src.lib", "guard_lib").thread_local_state
    aval = with_sharding(jax.core.ShapedArray(shape, dtype), sharding)
    devices = _local_devices(sharding.mesh)
    committed = True

    def explicit_put(blocks: Sequence[np.ndarray]) -> Any:
        guard = guard_of_thread()  # the caller asked for this transfer, as with `device_put`
        before = guard.explicit_device_put
        try:
            guard.explicit_device_put = True
            # The dtype is settled, so JAX must not narrow it, whatever this thread's settings.
            array = put(aval, sharding, blocks, devices, committed, force_copy, enable_x64=True)
            guard.explicit_device_put = before
        except BaseException:  # and not `finally`, whose own line Ctrl-C could interrupt
            guard.explicit_device_put = before
            raise
        return array

    return explicit_put


def _public_put(sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype) -> Put:
    """The put that needs only JAX's public API."""
    import jax

    # JAX asks for a block by its slices. Their starts tell it apart, and can be hashed.
    def corner(index: Any) -> tuple[int, ...]:
        return tuple(part.start or 0 for part in index)

    index_of = sharding.addressable_devices_indices_map(shape)
    devices = _local_devices(sharding.mesh)
    block_number = {corner(index_of[device]): number for number, device in enumerate(devices)}

    def put(blocks: Sequence[np.ndarray]) -> jax.Array:
        # The dtype is settled and the transfer is meant, whatever this thread's settings.
        with jax.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
            return jax.make_array_from_callback(
                shape, sharding, lambda index: blocks[block_number[corner(index)]], dtype=dtype
            )

    return put


@functools.lru_cache(maxsize=32)
def _local_devices(mesh: Any) -> list[Any]:
    return list(mesh.local_devices)


def _is_default_memory(sharding: NamedSharding) -> bool:
    """Whether a sharding is in the devices' own memory, the only kind that the private put has."""
    device = _local_devices(sharding.mesh)[0]
    return bool(sharding.memory_kind == device.default_memory().kind)


@functools.cache
def _private_put_works() -> bool:
    """Whether the private put exists and builds the array that the public route builds."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    # The devices are reversed, to catch a put that goes by their ids and not by the mesh.
    devices = jax.local_devices()[:2][::-1]
    sharding = NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec("rows"))
    value = np.arange(6 * len(devices), dtype=np.int32).reshape(-1, 3)
    blocks = np.split(value, len(devices))
    expected = _public_put(sharding, value.shape, value.dtype)(blocks)
    try:
        with jax.transfer_guard("allow"):
            array = _private_put(sharding, value.shape, value.dtype)(blocks)
            stored = np.asarray(array)
        if (
            array.aval == expected.aval
            and array.sharding == sharding
            and array.committed
            and np.array_equal(stored, value)
        ):
            return True
        reason = "it built another array"
    except Exception as error:  # a private function may have changed in any way
        reason = repr(error)
    logger.info("JAX's batched put is unusable (%s); lifting takes the public route.", reason)
    return False


@functools.cache
def _forced_copy_works() -> bool:
    """Whether a block that is large and aligned, as aliasing needs, can be overwritten at once."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    sharding = NamedSharding(Mesh(np.array(jax.local_devices()[:1]), ("rows",)), PartitionSpec())
    size = 4 << 20
    memory = np.ones(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    block = memory[start : start + size]
    force_copy = True
    with jax.transfer_guard("allow"):
        array = _private_put(sharding, block.shape, block.dtype, force_copy)([block])
        block[...] = 0  # if the runtime still reads the block, zeros reach the device
        return bool(np.asarray(array).all())


def context_manager_mesh() -> Mesh | None:
    """The mesh of the enclosing `with mesh:`, which no public function shows."""
    try:
        mesh: Mesh = _private("jax._src.mesh", "thread_resources").env.physical_mesh
    except (ImportError, AttributeError):
        return None
    return None if mesh.empty else mesh


def coordinator_client() -> Any | None:
    """The client of the coordinator's key-value store, or None if it is out of reach."""
    try:
        client = _private("jax._src.distributed", "global_state").client
    except (ImportError, AttributeError):
        return None
    return client if all(hasattr(client, method) for method in _STORE_METHODS) else None


def runs_coordinator() -> bool:
    """Whether the coordinator is in this process.

    It is in the one whose `process_id` is 0. That need not be host 0: a TPU's runtime numbers the
    hosts by where their chips are.
    """
    import jax

    try:
        return _private("jax._src.distributed", "global_state").service is not None
    except (ImportError, AttributeError):
        return jax.process_index() == 0


def coordinator_address() -> str | None:
    """The coordinator's machine and port, if JAX still says."""
    try:
        address: str | None = _private("jax._src.distributed", "global_state").coordinator_address
    except (ImportError, AttributeError):
        return None
    return address


def keep_cpu_collectives_on_loopback() -> None:
    """Makes Gloo listen on 127.0.0.1. Left alone, it takes the address of the machine's name.

    Raises:
      ConfigError: This version of JAX gives no way to.
    """
    import jax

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
