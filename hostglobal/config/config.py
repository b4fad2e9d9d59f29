"""`Config`: the mesh, the partition and the loaders that a YAML file describes.

It is what users see of a `Section` (section.py), and adds the parts that need JAX.
"""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from hostglobal.arrays.lift import host_shard
from hostglobal.arrays.mesh import build_mesh, resolve_mesh
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.host_shard import HostShard
from hostglobal.arrays.plan.layout import lay_out, pretended_slices
from hostglobal.base.arguments import ITERATOR_ALLOW_NAMES, allowed
from hostglobal.base.errors import ConfigError
from hostglobal.config.overlap import check_overlap, implied_name
from hostglobal.config.partition import Spec
from hostglobal.config.schema import TRAIN_EVAL_OVERLAP, Settings
from hostglobal.config.section import BatchSize, Section, allowed_among, load_section
from hostglobal.io.storage.files import PathLike
from hostglobal.loader import spec
from hostglobal.loader.loader import Loader
from hostglobal.loader.mix import with_epochs
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.iterator import GlobalIterator

# A file's key goes as it is to the stream's argument of that name, but for these, which are made
# into objects first.
_CONVERTED = {"source", "mesh", "partition", "batch_size", "shuffle", "transform", "pad", "allow"}


def load_config(path: PathLike, *, overrides: Sequence[str] = ()) -> "Config":
    """Reads and checks a YAML file. It touches no device, and opens no data.

    Args:
      path: The file.
      overrides: Each is `key=value`, such as `"mesh.data=4"`, as for `--set`.

    Raises:
      ConfigError: The file is missing or invalid. The message has the line and the key.
    """
    if isinstance(overrides, Mapping):
        raise ConfigError('overrides is a list such as ["seed=1"], not a mapping.')
    return Config(load_section(path, [overrides] if isinstance(overrides, str) else overrides))


class Config:
    """What a YAML file describes. `load_config` makes it.

    Attributes:
      partition: The file's partition.
      batch_size: The file's batch size, or None.
    """

    def __init__(self, section: Section) -> None:
        self.partition: Any = _with_jax_specs(section.partition)
        self.batch_size: BatchSize | None = section.batch_size
        self._section = section
        self._loaders = {loader: Config(loader) for loader in section.loaders.values()}

    @functools.cached_property
    def mesh(self) -> Mesh:
        """Built from all devices on first use, which must follow `jax.distributed.initialize`."""
        settings = self._section.settings
        refuse = functools.partial(_mesh_error, self._section)
        return build_mesh(settings.mesh, settings.dcn_mesh, settings.axis_types, refuse)

    def host_shard(self) -> HostShard:
        """Says which part of the data this host should read, as `hg.host_shard` does."""
        return host_shard(partition=self.partition, mesh=self.mesh)

    def wrap(
        self, host_batches: Iterable[Any], which: str | None = None, **overrides: Any
    ) -> GlobalIterator:
        """Makes a `GlobalIterator` with the file's settings.

        Args:
          host_batches: This host's batches.
          which: The name of one of the file's `loaders`, as for `loader`.
          **overrides: Arguments of `GlobalIterator`, which win over the file's.

        Raises:
          ConfigError: An argument is invalid, or the mesh does not fit the devices.
        """
        if which is not None:
            return variant(self, which).wrap(host_batches, **overrides)

        section = self._section
        if section.settings.microbatches is not None:
            raise section.document.error(
                ["microbatches"], "is set, but only a loader cuts its batches. Leave it out."
            )
        arguments = self._arguments(GlobalIterator, overrides)
        arguments.setdefault("allow", allowed_among(section.settings.allow, ITERATOR_ALLOW_NAMES))
        with section.document.advising((), Settings.model_fields):
            return GlobalIterator(host_batches, **arguments)

    def loader(self, which: str | None = None, /, **overrides: Any) -> Loader:
        """Opens the file's data, and makes a `Loader` with the file's settings.

        Args:
          which: The name of one of the file's `loaders`. By default the top level is used as it is.
          **overrides: Arguments of `Loader`, which win over the file's. `source` may be one.

        Raises:
          ConfigError: A key is missing or invalid, or the mesh does not fit the devices.
          SourceError: The data cannot be opened.
        """
        if which is not None:
            return variant(self, which).loader(**overrides)

        section = self._section
        if "batch_size" not in overrides and self.batch_size is None:
            raise section.no_batch_size_error()
        arguments = self._arguments(Loader, overrides)
        arguments.setdefault("shuffle", section.shuffle)
        try:
            arguments |= self._open(overrides)
        except Exception:
            # The other hosts would wait for this loader until their timeout. An error that leaves
            # a channel reaches them at once.
            mesh = resolve_mesh(arguments["mesh"], arguments["partition"])
            name = arguments.get("name", section.settings.name)
            with Channel(mesh, name, arguments.get("check", section.settings.check)):
                raise
        with section.document.advising((), Settings.model_fields):
            return Loader(**arguments)

    def _arguments(self, stream_type: type, overrides: dict[str, Any]) -> dict[str, Any]:
        """Gives a stream's arguments, from the file and the overrides. Python supplies the rest."""
        in_file = self._section.settings.given(*_CONVERTED)
        parameters = inspect.signature(stream_type).parameters
        arguments = {key: value for key, value in in_file.items() if key in parameters}
        arguments["pad"] = self._section.pads
        arguments["batch_size"] = self.batch_size
        arguments["partition"] = self.partition
        if "mesh" not in overrides:  # the file's may not even fit the devices
            arguments["mesh"] = self.mesh
        return arguments | overrides

    def _open(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Gives those arguments of a loader whose making may fail on one host alone."""
        section = self._section
        allow = frozenset(section.settings.allow or ())
        if "allow" in overrides:
            allow = allowed(overrides["allow"], [*spec.ALLOW_NAMES, TRAIN_EVAL_OVERLAP])
        arguments: dict[str, Any] = {"allow": allowed_among(allow, spec.ALLOW_NAMES)}

        section.configure_process()
        if "transform" not in overrides:
            arguments["transform"] = section.open_transform()
        if "source" not in overrides:
            name = overrides.get("name")
            check_overlap(section, name or implied_name(section), allow)
            epochs = overrides.get("epochs", section.settings.epochs)
            source = section.open(name).source
            arguments["source"], arguments["epochs"] = with_epochs(source, epochs)
        return arguments

    def __repr__(self) -> str:
        return f"Config({str(self._section.document.path)!r})"


def section_of(config: Config) -> Section:
    """Gives the section behind a `Config`, for the adapters of trainers."""
    return config._section


def variant(config: Config, name: str | None) -> Config:
    """Gives the file as it is for one of its `loaders`."""
    if name is None:
        return config
    return config._loaders[config._section.loader_named(name)]


def assumed_grid(section: Section, hosts: int, devices: int) -> HostGrid:
    """Gives a file's mesh on a cluster that need not exist, with devices in order.

    It has as many slices as `dcn_mesh` asks for, or with a -1 there, one for each host.
    """
    settings = section.settings
    slices = pretended_slices(settings.dcn_mesh, hosts, hosts * devices)
    refuse = functools.partial(_mesh_error, section)
    layout = lay_out(settings.mesh, settings.dcn_mesh, hosts * devices, slices, refuse)
    return HostGrid(layout.axis_names, layout.hosts_in_order(hosts, devices))


def _mesh_error(section: Section, argument: str, problem: str) -> ConfigError:
    """Places a problem with an argument of `make_mesh` at the key that stands for it."""
    return section.document.error(["dcn_mesh" if argument == "dcn" else "mesh"], problem)


def _with_jax_specs(partition: Any) -> Any:
    if isinstance(partition, dict):
        return {key: _with_jax_specs(child) for key, child in partition.items()}
    if isinstance(partition, Spec):
        return PartitionSpec(*partition.axes_by_dim)
    return partition
