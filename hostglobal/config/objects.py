"""`Config`: the mesh, partition, source and loader that a file describes."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from hostglobal.agreement.channel import Channel
from hostglobal.arrays.lift import host_shard
from hostglobal.config.functions import import_function
from hostglobal.config.opening import Opener, Stage, splits_in
from hostglobal.errors import ConfigError, suggest
from hostglobal.loading.budget import steps_of, stream_spec
from hostglobal.loading.loader import Loader
from hostglobal.loading.mix import with_epochs
from hostglobal.loading.spec import StreamSpec
from hostglobal.mesh import build_mesh, resolve_mesh
from hostglobal.order.blocks import Blocks
from hostglobal.order.budget import Budget
from hostglobal.plan.grid import HostGrid
from hostglobal.plan.layout import lay_out, pretended_slices
from hostglobal.plan.rows import HostShard
from hostglobal.storage.files import PathLike
from hostglobal.streaming.iterator import GlobalIterator
from hostglobal.streaming.ragged import Pad

if TYPE_CHECKING:
    from hostglobal.config.document import Document

BatchSize = int | dict[int, int] | Budget

_STREAM_KEYS = ("remainder", "prefetch", "check", "timeout", "name", "pad")
_LOADER_KEYS = ("shuffle", "seed", "epochs", "read_threads", "workers", "skip_bad")


def load_config(path: PathLike, *, overrides: Sequence[str] = ()) -> "Config":
    """Reads and checks a YAML file. It touches no device, and opens no data.

    Args:
      path: The file.
      overrides: Each is `key=value`, such as `"mesh.data=4"`, as for `--set`.

    Raises:
      ConfigError: The file is missing or invalid. The message has the line and the key.
    """
    from hostglobal.config.document import Document

    document = Document(Path(path).expanduser())
    if isinstance(overrides, Mapping):
        raise ConfigError('overrides is a list such as ["seed=1"], not a mapping.')
    document.data.setdefault("mesh", {"data": "-1"})  # so that `mesh.model=2` adds to the default
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        document.override(assignment)
    return Config(document)


class Config:
    """What a YAML file describes. `load_config` makes it.

    Attributes:
      partition: The file's partition.
      batch_size: The file's batch size, or None.
    """

    def __init__(self, document: "Document") -> None:
        from hostglobal.config.partition import read_partition
        from hostglobal.config.schema import validate

        self._document = document
        self._settings = settings = validate(document)
        self.partition: Any = read_partition(settings, document)
        size: Any = settings.batch_size
        is_budget = hasattr(size, "budget")
        self.batch_size: BatchSize | None = Budget(**size.model_dump()) if is_budget else size
        is_mix = settings.source is not None and settings.source.kind == "mix"
        if is_mix and "epochs" not in settings.model_fields_set:
            self._settings = settings.model_copy(update={"epochs": None})
        self._loaders = {name: Config(document.for_loader(name)) for name in settings.loaders}

    @functools.cached_property
    def mesh(self) -> Mesh:
        """Built from all devices on first use, which must follow `jax.distributed.initialize`."""
        settings = self._settings
        return build_mesh(settings.mesh, settings.dcn_mesh, settings.axis_types, self._refuse)

    def host_shard(self) -> HostShard:
        """Says which part of the data this host should read, as `hg.host_shard` does."""
        return host_shard(partition=self.partition, mesh=self.mesh)

    def wrap(self, host_batches: Iterable[Any], **overrides: Any) -> GlobalIterator:
        """Makes a `GlobalIterator` with the file's settings.

        Args:
          host_batches: This host's batches.
          **overrides: Arguments of `GlobalIterator`, which win over the file's.

        Raises:
          ConfigError: An argument is invalid, or the mesh does not fit the devices.
        """
        return GlobalIterator(host_batches, **self._arguments(("holds",), overrides))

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
        if "batch_size" not in overrides:
            _batch_size(self)
        arguments = self._arguments(_LOADER_KEYS, overrides)
        try:
            configure_process(self)
            if "transform" not in arguments:
                arguments["transform"] = open_transform(self)
            if "source" not in arguments:
                source = open_source(self, overrides.get("name"))
                arguments["source"], arguments["epochs"] = with_epochs(source, arguments["epochs"])
        except Exception:  # or the peers would wait for this loader until their timeout
            mesh = resolve_mesh(arguments["mesh"], arguments["partition"])
            with Channel(mesh, arguments["name"], arguments["check"]):
                raise
        return Loader(**arguments)

    def _arguments(self, keys: Sequence[str], overrides: dict[str, Any]) -> dict[str, Any]:
        arguments = {key: getattr(self._settings, key) for key in (*_STREAM_KEYS, *keys)}
        if "shuffle" in arguments:
            arguments["shuffle"] = _shuffle(arguments["shuffle"])
        arguments |= {"pad": pads_of(self), "batch_size": self.batch_size}
        if "mesh" not in overrides:
            arguments["mesh"] = self.mesh
        return arguments | {"partition": self.partition} | overrides

    def _refuse(self, key: str, problem: str) -> ConfigError:
        return self._document.error(["dcn_mesh" if key == "dcn" else "mesh"], problem)

    def __repr__(self) -> str:
        return f"Config({str(self._document.path)!r})"


# For the command line, which needs more of a file than programs do.


def setting(config: Config, key: str) -> Any:
    return getattr(config._settings, key)


def is_own_key(config: Config, key: str) -> bool:
    """Whether `config` is one of `loaders`, and sets that key for itself."""
    return key in config._document.own_keys


def assumed_grid(config: Config, hosts: int, devices: int) -> HostGrid:
    """The file's mesh on a cluster that need not exist, with devices in order.

    It has as many slices as `dcn_mesh` asks for, or with a -1 there, one for each host.
    """
    sizes, dcn = config._settings.mesh, config._settings.dcn_mesh
    slices = pretended_slices(dcn, hosts, hosts * devices)
    layout = lay_out(sizes, dcn, hosts * devices, slices, config._refuse)
    return HostGrid(layout.axis_names, layout.hosts_in_order(hosts, devices))


def variant(config: Config, name: str | None) -> Config:
    """The file as it is for one of its `loaders`."""
    if name is None:
        return config
    if name not in config._loaders:
        choices = suggest(name, config._loaders)
        raise config._document.error(["loaders"], f"has no {name!r}. {choices}")
    return config._loaders[name]


def with_own_sources(config: Config) -> dict[str | None, Config]:
    """The file itself, and those of its `loaders` that read something else, or cache elsewhere."""
    source = config._settings.source
    splits = list(splits_in(source)) if source else []
    found: dict[str | None, Config] = {None: config}
    if config._loaders and any((_side(config) or "train") not in each.sizes for each in splits):
        found = {}  # it cannot be opened without naming a loader
    for name, each in config._loaders.items():
        has_buckets = isinstance(each.batch_size, Budget) and bool(each._document.own_keys)
        if splits or has_buckets or is_own_key(each, "source") or is_own_key(each, "cache"):
            found[name] = each
    twin = found.get(_side(config) or "train") if splits else None
    if twin is not None and not is_own_key(twin, "source") and not is_own_key(twin, "cache"):
        found.pop(None, None)
    return {name: each for name, each in found.items() if setting(each, "source")} or {None: config}


def open_source(config: Config, name: str | None = None) -> Any:
    """`name` is the loader's, if code gives it one."""
    return open_by_stages(config, name)[0]


def open_by_stages(config: Config, name: str | None = None) -> tuple[Any, list[Stage]]:
    if config._settings.source is None:
        raise _missing(config, "source", "Add one, such as `source: {kind: arrays, path: data}`.")
    opener = opener_of(config, name)
    return opener.source(config._settings.source, ("source",)), opener.stages


def opener_of(config: Config, name: str | None = None) -> Opener:
    configure_process(config)
    return Opener(config._document, _side(config, name))


def _side(config: Config, name: str | None = None) -> str | None:
    settings = config._settings
    own = settings.name if "name" in settings.model_fields_set else None
    return config._document.loader or name or own


def configure_process(config: Config) -> None:
    Opener(config._document).configure(config._settings)


def open_transform(config: Config) -> Any:
    name = config._settings.transform
    return name and import_function(name, config._document, ("transform",))


def spec_of(config: Config, source: Any = None) -> StreamSpec:
    """The stream of the file's loader, with no mesh. `source` is its own, if that is open."""
    settings, steps = config._settings, steps_of(_batch_size(config), pads_of(config))
    source, epochs = with_epochs(open_source(config) if source is None else source, settings.epochs)
    order = _shuffle(settings.shuffle), settings.seed, epochs, settings.remainder
    return stream_spec(source, steps, *order)


def loader_on_one_cpu(config: Config, source: Any) -> Loader:
    """The file's loader, with `valid`, on a mesh whose axes all have size 1."""
    settings = config._settings
    names = tuple(settings.dcn_mesh | settings.mesh)
    mesh = Mesh(np.reshape(jax.local_devices(backend="cpu")[:1], [1] * len(names)), names)
    source, epochs = with_epochs(source, settings.epochs)
    alone = {"mesh": mesh, "workers": 0, "prefetch": 0, "with_valid": True}
    return config.loader(source=source, epochs=epochs, **alone)


def pads_of(config: Config) -> list[Pad]:
    given = config._settings.pad or []
    return [Pad(**each.model_dump()) for each in (given if isinstance(given, list) else [given])]


def _batch_size(config: Config) -> BatchSize:
    if config.batch_size is None:
        raise _missing(config, "batch_size", "A loader needs it: add it.")
    return config.batch_size


def _missing(config: Config, key: str, advice: str) -> ConfigError:
    if having := [name for name, each in config._loaders.items() if setting(each, key)]:
        advice = f"Name a loader: config.loader({having[0]!r}), or --loader {having[0]}."
    return config._document.error([key], f"is missing. {advice}")


def _shuffle(setting: Any) -> bool | Blocks:
    return setting if isinstance(setting, bool) else Blocks(setting.lanes, setting.size)
