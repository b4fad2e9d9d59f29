"""One leaf's way to its devices: cut into blocks, narrowed and checked in a single copy."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from hostglobal.arrays.plan.leaves import LeafPlan
from hostglobal.base import _jax, buffers
from hostglobal.base.dtypes import narrow

_CACHE_SIZED = 256 << 10


class StagedLeaf:
    """All that can be worked out about lifting a leaf before its values are known."""

    def __init__(
        self, plan: LeafPlan, dtype: np.dtype, mesh: Mesh, memory_kind: str | None = None
    ) -> None:
        self.plan = plan
        self.dtype = dtype
        self.sharding = NamedSharding(mesh, plan.spec, memory_kind=memory_kind)
        block = plan.block_shape
        self._shape = (len(plan.blocks), *block)
        self._lease = buffers.leaser(self._shape, dtype)
        self._whole_rows = block[1:] == plan.local_shape[1:]
        in_order = plan.device_blocks == tuple(range(len(plan.blocks)))
        self._order = None if in_order else plan.device_blocks

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.plan.global_shape, self.dtype, sharding=self.sharding)

    @functools.cached_property
    def _put(self) -> _jax.Put:
        return _jax.make_put(self.sharding, self.plan.global_shape, self.dtype)

    @functools.cached_property
    def _copying_put(self) -> _jax.Put | None:
        return _jax.make_copying_put(self.sharding, self.plan.global_shape, self.dtype)

    def lift(self, array: np.ndarray, copy: bool) -> jax.Array:
        put = self._copying_put if copy else self._put
        if put and array.dtype == self.dtype and self._whole_rows and array.flags.c_contiguous:
            blocks = list(array.reshape(self._shape)) if array.ndim else [array]
        else:
            put, blocks = self._put, self._stage(array)
        return put(blocks if self._order is None else [blocks[i] for i in self._order])

    def _stage(self, array: np.ndarray) -> list[np.ndarray]:
        staged = self._lease()
        blocks = list(staged) if array.ndim else [staged[0, ...]]
        same = array.dtype == self.dtype
        if self._whole_rows and same:
            staged[...] = array.reshape(self._shape)
        elif self._whole_rows and array.nbytes <= _CACHE_SIZED:
            narrow(staged, array.reshape(self._shape), self.plan.path)
        else:
            for target, region in zip(blocks, self.plan.blocks):
                if same:
                    target[...] = array[region]
                else:
                    self._narrow_in_pieces(target, array[region])
        return blocks

    def _narrow_in_pieces(self, target: np.ndarray, source: np.ndarray) -> None:
        """Checks and copies each piece while it is in the cache, so that memory is read once."""
        rows = max(1, _CACHE_SIZED * len(source) // max(1, source.nbytes))
        for start in range(0, len(source), rows):
            narrow(target[start : start + rows], source[start : start + rows], self.plan.path)
