"""`Config`: the mesh, partition, source and loader that a file describes."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from hostglobal import sources
from hostglobal.agreement.channel import Channel
from hostglobal.arrays.lift import host_shard
from hostglobal.errors import ConfigError
from hostglobal.loading.loader import Loader
from hostglobal.loading.mix import Mix
from hostglobal.mesh import build_mesh, resolve_mesh
from hostglobal.order.blocks import Blocks
from hostglobal.plan.grid import HostGrid
from hostglobal.plan.layout import lay_out, pretended_slices
from hostglobal.plan.rows import HostShard
from hostglobal.storage.files import PathLike, is_url
from hostglobal.storage.listing import local_matches
from hostglobal.streaming.iterator import GlobalIterator

if TYPE_CHECKING:
    from hostglobal.config.document import Document

_STREAM_KEYS = ("batch_size", "remainder", "prefetch", "check", "timeout", "name")
_LOADER_KEYS = ("shuffle", "seed", "epochs", "read_threads")


def load_config(path: PathLike, *, overrides: Sequence[str] = ()) -> "Config":
    """Reads and checks a YAML file. It touches no device and opens no data.

    Each of `overrides` is `key=value`, such as `"mesh.data=4"`, as for `--set`.
    """
    from hostglobal.config.document import Document

    document = Document(Path(path).expanduser())
    if isinstance(overrides, Mapping):
        raise ConfigError(f'overrides is a list such as ["seed=1"], not the mapping {overrides}.')
    document.data.setdefault("mesh", {"data": "-1"})  # so that `mesh.model=2` adds to the default
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        document.override(assignment)
    return Config(document)


class Config:
    """Made by `load_config`."""

    def __init__(self, document: "Document") -> None:
        from hostglobal.config.partition import read_partition
        from hostglobal.config.schema import validate

        self._document = document
        self._folder = document.path.absolute().parent
        self._settings = settings = validate(document)
        self.partition: Any = read_partition(settings, document)
        self.batch_size: int | None = settings.batch_size
        if settings.source is not None and settings.source.kind == "mix":
            if "epochs" in settings.model_fields_set and settings.epochs is not None:
                raise document.error(["epochs"], "a mix never ends. Write null, or leave it out.")
            self._settings = settings.model_copy(update={"epochs": None})

    @functools.cached_property
    def mesh(self) -> Mesh:
        """Built from all devices on first use, which must follow `jax.distributed.initialize`."""
        settings = self._settings
        return build_mesh(settings.mesh, settings.dcn_mesh, settings.axis_types, self._refuse)

    def host_shard(self) -> HostShard:
        """Which part of the data this host should read."""
        return host_shard(partition=self.partition, mesh=self.mesh)

    def wrap(self, host_batches: Iterable[Any], **overrides: Any) -> GlobalIterator:
        """A `GlobalIterator` with this file's settings, and then `overrides`."""
        return GlobalIterator(host_batches, **self._arguments(("holds",), overrides))

    def loader(self, **overrides: Any) -> Loader:
        """A `Loader` with this file's settings, and then `overrides`, which may have a `source`."""
        if self.batch_size is None and "batch_size" not in overrides:
            raise self._document.error(["batch_size"], "is missing, and a loader needs it. Add it.")
        arguments = self._arguments(_LOADER_KEYS, overrides)
        try:
            source = arguments.pop("source") if "source" in arguments else open_source(self)
        except Exception:  # or the peers would wait for this loader until their timeout
            mesh = resolve_mesh(arguments["mesh"], arguments["partition"])
            with Channel(mesh, arguments["name"], arguments["check"]):
                raise
        return Loader(source, **arguments)

    def _arguments(self, keys: Sequence[str], overrides: dict[str, Any]) -> dict[str, Any]:
        arguments = {key: getattr(self._settings, key) for key in (*_STREAM_KEYS, *keys)}
        if not isinstance(shuffle := arguments.get("shuffle", False), bool):
            arguments["shuffle"] = Blocks(shuffle.lanes, shuffle.size)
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


def assumed_grid(config: Config, hosts: int, devices: int) -> HostGrid:
    """The file's mesh on a cluster that need not exist, with devices in order.

    It has as many slices as `dcn_mesh` asks for, or with a -1 there, one for each host.
    """
    sizes, dcn = config._settings.mesh, config._settings.dcn_mesh
    slices = pretended_slices(dcn, hosts, hosts * devices)
    layout = lay_out(sizes, dcn, hosts * devices, slices, config._refuse)
    return HostGrid(layout.axis_names, layout.hosts_in_order(hosts, devices))


def open_source(config: Config) -> Any:
    if config._settings.source is None:
        raise config._document.error(
            ["source"], "is missing. Add one, such as `source: {kind: arrays, path: data}`."
        )
    return _open(config, config._settings.source, ("source",))


def _open(config: Config, source: Any, keys: tuple[str, ...]) -> Any:
    """Each kind is the function of that name, and its keys are that function's arguments."""
    if source.kind == "mix":
        parts = {
            n: _open(config, part, (*keys, "sources", n)) for n, part in source.sources.items()
        }
        return Mix(parts, weights=source.weights)

    def place(key: str, path: str) -> str:
        return _with_variables(config, path, (*keys, key))

    def beside(path: str) -> str:
        return path if is_url(path) else os.path.join(config._folder, os.path.expanduser(path))

    arguments = source.model_dump(exclude={"kind", "path", "paths", "name", "data_dir"})
    first: Any
    if source.kind == "tfds" and source.data_dir:
        first, arguments["data_dir"] = (
            source.name or source.path,
            beside(place("data_dir", source.data_dir)),
        )
    elif isinstance(source.path, str):
        first = beside(place("path", source.path))
    else:
        given = [place("paths" if source.paths else "path", p) for p in source.paths or source.path]
        first = [x for p in given for x in ([p] if is_url(p) else local_matches(p, config._folder))]
    return getattr(sources, source.kind)(first, **arguments)


def _with_variables(config: Config, path: str, keys: Sequence[str]) -> str:
    from hostglobal.config.schema import VARIABLE

    for name in VARIABLE.findall(path):
        if not os.environ.get(name):
            raise config._document.error(keys, f"${{{name}}} is not set. Export it, on every host.")
    return VARIABLE.sub(lambda found: os.environ[found[1]], path)
