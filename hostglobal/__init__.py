"""Input for multi-host JAX: host batches to global arrays, checked on every step."""

from hostglobal import testing
from hostglobal.arrays.lift import (
    complete_partition_spec_tree,
    data_partition_type_to_spec,
    host_shard,
    host_to_global_array,
    host_to_global_device_array,
    host_to_global_specs,
)
from hostglobal.arrays.lower import global_to_host_array
from hostglobal.errors import (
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
from hostglobal.mesh import device_groups
from hostglobal.plan.partitions import BatchAxes, DataPartitionType
from hostglobal.plan.trees import OnHost
from hostglobal.streaming.iterator import GlobalIterator

__all__ = [
    "BatchAxes",
    "ConfigError",
    "DataPartitionType",
    "DtypeError",
    "GlobalIterator",
    "HostFailedError",
    "HostGlobalError",
    "HostMismatchError",
    "HostTimeoutError",
    "OnHost",
    "PartitionError",
    "SourceError",
    "StateError",
    "complete_partition_spec_tree",
    "data_partition_type_to_spec",
    "device_groups",
    "global_to_host_array",
    "host_shard",
    "host_to_global_array",
    "host_to_global_device_array",
    "host_to_global_specs",
    "testing",
]
