"""Input for multi-host JAX: host batches to global arrays, checked on every step.

Each public name is imported when it is first used, so a program that only prepares data never
loads JAX. To add a name, put it in the table, which Python reads, and among the imports below it,
which type checkers and editors read. A test checks that the two agree.
"""

import importlib
from typing import TYPE_CHECKING

_SUBMODULES = ["checkpoint", "images", "sources", "testing", "video"]
_NAMES_BY_MODULE = {
    "hostglobal.arrays.lift": [
        "complete_partition_spec_tree",
        "data_partition_type_to_spec",
        "host_shard",
        "host_to_global_array",
        "host_to_global_device_array",
        "host_to_global_specs",
    ],
    "hostglobal.arrays.lower": ["global_to_host_array"],
    "hostglobal.arrays.mesh": ["device_groups", "make_mesh"],
    "hostglobal.arrays.placement.gather": ["gather_to_host", "to_numpy"],
    "hostglobal.arrays.placement.partial": ["to_partial"],
    "hostglobal.arrays.placement.reduce": ["all_reduce"],
    "hostglobal.arrays.placement.own_rows": ["own_rows"],
    "hostglobal.arrays.placement.scatter": ["empty_on_host", "scatter_from_host"],
    "hostglobal.arrays.placement.shards": ["from_shards", "local_shards"],
    "hostglobal.arrays.plan.named_partitions": ["BatchAxes", "DataPartitionType"],
    "hostglobal.base.errors": [
        "ConfigError",
        "DtypeError",
        "HostFailedError",
        "HostGlobalError",
        "HostMismatchError",
        "HostTimeoutError",
        "PartitionError",
        "SourceError",
        "StateError",
    ],
    "hostglobal.base.settings": ["configure"],
    "hostglobal.base.trees": ["OnHost"],
    "hostglobal.config.config": ["Config", "load_config"],
    "hostglobal.data.lazy.array": ["Lazy"],
    "hostglobal.data.sources.of_text": ["Pack"],
    "hostglobal.data.text.images.slots": ["ImageSlots"],
    "hostglobal.loader.explaining.explanation": ["explain"],
    "hostglobal.loader.loader": ["Loader"],
    "hostglobal.loader.mix": ["Mix"],
    "hostglobal.loader.order.blocks": ["Blocks"],
    "hostglobal.loader.order.budget": ["Budget"],
    "hostglobal.loader.results.results": ["Results"],
    "hostglobal.loader.rolling.source": ["Rolling"],
    "hostglobal.stream.failing": ["fail_together"],
    "hostglobal.stream.iterator": ["GlobalIterator"],
    "hostglobal.stream.pad": ["Pad"],
}

if TYPE_CHECKING:
    from hostglobal import checkpoint as checkpoint
    from hostglobal import images as images
    from hostglobal import sources as sources
    from hostglobal import testing as testing
    from hostglobal import video as video
    from hostglobal.arrays.lift import complete_partition_spec_tree as complete_partition_spec_tree
    from hostglobal.arrays.lift import data_partition_type_to_spec as data_partition_type_to_spec
    from hostglobal.arrays.lift import host_shard as host_shard
    from hostglobal.arrays.lift import host_to_global_array as host_to_global_array
    from hostglobal.arrays.lift import host_to_global_device_array as host_to_global_device_array
    from hostglobal.arrays.lift import host_to_global_specs as host_to_global_specs
    from hostglobal.arrays.lower import global_to_host_array as global_to_host_array
    from hostglobal.arrays.mesh import device_groups as device_groups
    from hostglobal.arrays.mesh import make_mesh as make_mesh
    from hostglobal.arrays.placement.gather import gather_to_host as gather_to_host
    from hostglobal.arrays.placement.gather import to_numpy as to_numpy
    from hostglobal.arrays.placement.own_rows import own_rows as own_rows
    from hostglobal.arrays.placement.partial import to_partial as to_partial
    from hostglobal.arrays.placement.reduce import all_reduce as all_reduce
    from hostglobal.arrays.placement.scatter import empty_on_host as empty_on_host
    from hostglobal.arrays.placement.scatter import scatter_from_host as scatter_from_host
    from hostglobal.arrays.placement.shards import from_shards as from_shards
    from hostglobal.arrays.placement.shards import local_shards as local_shards
    from hostglobal.arrays.plan.named_partitions import BatchAxes as BatchAxes
    from hostglobal.arrays.plan.named_partitions import DataPartitionType as DataPartitionType
    from hostglobal.base.errors import ConfigError as ConfigError
    from hostglobal.base.errors import DtypeError as DtypeError
    from hostglobal.base.errors import HostFailedError as HostFailedError
    from hostglobal.base.errors import HostGlobalError as HostGlobalError
    from hostglobal.base.errors import HostMismatchError as HostMismatchError
    from hostglobal.base.errors import HostTimeoutError as HostTimeoutError
    from hostglobal.base.errors import PartitionError as PartitionError
    from hostglobal.base.errors import SourceError as SourceError
    from hostglobal.base.errors import StateError as StateError
    from hostglobal.base.settings import configure as configure
    from hostglobal.base.trees import OnHost as OnHost
    from hostglobal.config.config import Config as Config
    from hostglobal.config.config import load_config as load_config
    from hostglobal.data.lazy.array import Lazy as Lazy
    from hostglobal.data.sources.of_text import Pack as Pack
    from hostglobal.data.text.images.slots import ImageSlots as ImageSlots
    from hostglobal.loader.explaining.explanation import explain as explain
    from hostglobal.loader.loader import Loader as Loader
    from hostglobal.loader.mix import Mix as Mix
    from hostglobal.loader.order.blocks import Blocks as Blocks
    from hostglobal.loader.order.budget import Budget as Budget
    from hostglobal.loader.results.results import Results as Results
    from hostglobal.loader.rolling.source import Rolling as Rolling
    from hostglobal.stream.failing import fail_together as fail_together
    from hostglobal.stream.iterator import GlobalIterator as GlobalIterator
    from hostglobal.stream.pad import Pad as Pad
else:
    # Type checkers must not see this part: with a `__getattr__`, they would accept any name.
    _MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

    __all__ = sorted([*_MODULE_OF, *_SUBMODULES])
    __all__.remove("checkpoint")  # it needs Orbax, which `from hostglobal import *` must not

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"hostglobal.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'hostglobal' has no attribute {name!r}")
        value = getattr(importlib.import_module(_MODULE_OF[name]), name)
        globals()[name] = value  # later uses find it without a call
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
