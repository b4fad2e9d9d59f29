"""Input for multi-host JAX: host batches to global arrays, checked on every step."""

import importlib
from typing import TYPE_CHECKING, Any

from hostglobal import images, sources, testing
from hostglobal.arrays.lift import (
    complete_partition_spec_tree,
    data_partition_type_to_spec,
    host_shard,
    host_to_global_array,
    host_to_global_device_array,
    host_to_global_specs,
)
from hostglobal.arrays.lower import global_to_host_array
from hostglobal.arrays.mesh import device_groups, make_mesh
from hostglobal.arrays.placement.gather import gather_to_host, to_numpy
from hostglobal.arrays.placement.partial import to_partial
from hostglobal.arrays.placement.reduce import all_reduce
from hostglobal.arrays.placement.rows import own_rows
from hostglobal.arrays.placement.scatter import empty_on_host, scatter_from_host
from hostglobal.arrays.placement.shards import from_shards, local_shards
from hostglobal.arrays.plan.partitions import BatchAxes, DataPartitionType
from hostglobal.base.errors import (
    ConfigError,
    DtypeError,
    HostFailedError,
    HostGlobalError,
    HostMismatchError,
    HostTimeoutError,
    PartitionError,
    SourceError,
    StateError,
)
from hostglobal.base.settings import configure
from hostglobal.base.trees import OnHost
from hostglobal.config import Config, load_config
from hostglobal.data.sources.of_text import Pack
from hostglobal.loader.explaining.explanation import explain
from hostglobal.loader.loader import Loader
from hostglobal.loader.mix import Mix
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import Budget
from hostglobal.loader.results.results import Results
from hostglobal.stream.failing import fail_together
from hostglobal.stream.iterator import GlobalIterator
from hostglobal.stream.padding import Pad

__all__ = [
    "BatchAxes",
    "Blocks",
    "Budget",
    "Config",
    "ConfigError",
    "DataPartitionType",
    "DtypeError",
    "GlobalIterator",
    "HostFailedError",
    "HostGlobalError",
    "HostMismatchError",
    "HostTimeoutError",
    "Loader",
    "Mix",
    "OnHost",
    "Pack",
    "Pad",
    "PartitionError",
    "Results",
    "SourceError",
    "StateError",
    "all_reduce",
    "complete_partition_spec_tree",
    "configure",
    "data_partition_type_to_spec",
    "device_groups",
    "empty_on_host",
    "explain",
    "fail_together",
    "from_shards",
    "gather_to_host",
    "global_to_host_array",
    "host_shard",
    "host_to_global_array",
    "host_to_global_device_array",
    "host_to_global_specs",
    "images",
    "load_config",
    "local_shards",
    "make_mesh",
    "own_rows",
    "scatter_from_host",
    "sources",
    "testing",
    "to_numpy",
    "to_partial",
]

if TYPE_CHECKING:
    from hostglobal import checkpoint as checkpoint
else:

    def __getattr__(name: str) -> Any:
        if name == "checkpoint":  # on first use, since it imports Orbax
            return importlib.import_module("hostglobal.checkpoint")
        raise AttributeError(f"module 'hostglobal' has no attribute {name!r}")
