"""The last step of lifting: one leaf's values go into its blocks, and the blocks to the devices.

JAX may use the memory that it is given in place, or read it after the call has returned. A caller
may write to its array as soon as we return. So a leaf is usually *staged*: copied into memory of
our own, which is aligned and comes from a pool (`base/buffers.py`). That one copy also cuts it into
blocks, narrows it to the device's dtype, and checks that no value is lost by that.

This runs for every leaf at every step, so all that can be is worked out in `StagedLeaf.__init__`.
"""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from hostglobal.arrays.plan.leaves import LeafPlan
from hostglobal.base import _jax, buffers
from hostglobal.base.dtypes import narrow

# About as many bytes as stay in a core's cache between one pass over them and the next.
_CPU_CACHE_BYTES = 256 << 10


class StagedLeaf:
    """Lifts the arrays of one shape and dtype, by one plan.

    Attributes:
      plan: The leaf's shapes and blocks.
      dtype: Its dtype on the devices.
      sharding: The sharding of the global array.
    """

    def __init__(
        self, plan: LeafPlan, dtype: np.dtype, mesh: Mesh, memory_kind: str | None = None
    ) -> None:
        self.plan = plan
        self.dtype = dtype
        self.sharding = NamedSharding(mesh, plan.spec, memory_kind=memory_kind)

        # A leaf's distinct blocks are staged together, stacked along a new first dimension.
        self._stack_shape = (len(plan.blocks), *plan.block_shape)
        self._lease_stack = buffers.leaser(self._stack_shape, dtype)

        # If only the rows are cut, the host's array becomes that stack by a mere reshape.
        self._cuts_only_rows = plan.block_shape[1:] == plan.local_shape[1:]

        # Usually the first device gets the first block, and so on, and no list need be reordered.
        self._blocks_are_in_device_order = plan.device_blocks == tuple(range(len(plan.blocks)))

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        """The shape, dtype and sharding of the global array."""
        return jax.ShapeDtypeStruct(self.plan.global_shape, self.dtype, sharding=self.sharding)

    # A *put* makes the global array from a block for each local device. Puts are made on first use,
    # since some plans are only ever asked for their shapes.

    @functools.cached_property
    def _put(self) -> _jax.Put:
        """The put that may go on using the blocks' memory after it returns."""
        return _jax.make_put(self.sharding, self.plan.global_shape, self.dtype)

    @functools.cached_property
    def _copying_put(self) -> _jax.Put | None:
        """The put that is done with the blocks when it returns, on platforms that copy anyway."""
        return _jax.make_copying_put(self.sharding, self.plan.global_shape, self.dtype)

    def lift(self, array: np.ndarray, copy: bool) -> jax.Array:
        """Makes the global array. With `copy`, the caller may write to `array` afterwards."""
        # Staging is spared if there is a put that may be given the caller's own memory, and that
        # memory is already laid out as the blocks are.
        put = self._copying_put if copy else self._put
        if (
            put is not None
            and array.dtype == self.dtype
            and self._cuts_only_rows
            and array.flags.c_contiguous
        ):
            blocks = list(array.reshape(self._stack_shape)) if array.ndim else [array]
        else:
            put = self._put
            blocks = self._stage(array)

        if not self._blocks_are_in_device_order:
            blocks = [blocks[index] for index in self.plan.device_blocks]
        return put(blocks)

    def _stage(self, array: np.ndarray) -> list[np.ndarray]:
        """Copies the array into its distinct blocks, in the device's dtype."""
        stack = self._lease_stack()
        # Iterating over a stack of scalars would give their values, and not views to write to.
        blocks = list(stack) if array.ndim else [stack[0, ...]]
        is_same_dtype = array.dtype == self.dtype

        # A small leaf costs more in calls to numpy than in bytes, so where one call can fill every
        # block, it does.
        if self._cuts_only_rows and is_same_dtype:
            stack[...] = array.reshape(self._stack_shape)
        elif self._cuts_only_rows and array.nbytes <= _CPU_CACHE_BYTES:
            narrow(stack, array.reshape(self._stack_shape), self.plan.path)
        elif is_same_dtype:
            for block, region in zip(blocks, self.plan.blocks):
                block[...] = array[region]
        else:
            for block, region in zip(blocks, self.plan.blocks):
                self._narrow_in_pieces(block, array[region])
        return blocks

    def _narrow_in_pieces(self, target: np.ndarray, source: np.ndarray) -> None:
        """Narrows `source` into `target`, a few rows at a time.

        Narrowing reads integers three times: for the largest, for the least, and to copy them. A
        piece that fits the processor's cache is fetched from memory only once.
        """
        rows_per_piece = max(1, _CPU_CACHE_BYTES * len(source) // max(1, source.nbytes))
        for start in range(0, len(source), rows_per_piece):
            stop = start + rows_per_piece
            narrow(target[start:stop], source[start:stop], self.plan.path)
