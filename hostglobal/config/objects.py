"""`Config`: the mesh, partition, source and loader that a file describes."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from hostglobal.arrays.lift import host_shard
from hostglobal.arrays.mesh import build_mesh, resolve_mesh
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.layout import lay_out, pretended_slices
from hostglobal.arrays.plan.rows import HostShard
from hostglobal.base.arguments import ITERATOR_ALLOW_NAMES, allowed
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.config import overlap
from hostglobal.config.advice import advising
from hostglobal.config.functions import import_function
from hostglobal.config.opening import Opener, Stage, splits_in
from hostglobal.config.overlap import TRAIN_EVAL_OVERLAP
from hostglobal.io.storage.files import PathLike
from hostglobal.loader import spec, trials
from hostglobal.loader.budget import steps_of, stream_spec
from hostglobal.loader.loader import Loader
from hostglobal.loader.mix import label_order, with_epochs, with_labels
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import Budget
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.weights import weight_schedule
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.iterator import GlobalIterator
from hostglobal.stream.pad import Pad

if TYPE_CHECKING:
    from hostglobal.config.document import Document

BatchSize = int | dict[int, int] | Budget

_STREAM_KEYS = ("remainder", "prefetch", "check", "timeout", "name")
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

    def __init__(self, document: "Document", top: "Config | None" = None) -> None:
        from hostglobal.config.partition import read_partition
        from hostglobal.config.schema import validate

        self._document = document
        self._top = top or self  # the whole file, of which this may be one of the `loaders`
        self._settings = settings = validate(document)
        self.partition: Any = read_partition(settings, document)
        size: Any = settings.batch_size
        is_budget = hasattr(size, "budget")
        self.batch_size: BatchSize | None = Budget(**size.given()) if is_budget else size
        is_mix = settings.source is not None and settings.source.kind == "mix"
        if is_mix and "epochs" not in settings.model_fields_set:
            self._settings = settings.model_copy(update={"epochs": None})
        self._loaders = {name: Config(document.for_loader(name), self) for name in settings.loaders}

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
        allow = _allowed(self._settings.allow, ITERATOR_ALLOW_NAMES)
        arguments = self._arguments(("holds",), {"allow": allow} | overrides)
        with advising(self._document, self._settings, ()):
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
        if "batch_size" not in overrides:
            _batch_size(self)
        arguments = self._arguments(_LOADER_KEYS, overrides)
        name = arguments.get("name", self._settings.name)
        try:
            allow = _allow_of(self, overrides)
            arguments["allow"] = _allowed(allow, spec.ALLOW_NAMES)
            configure_process(self)
            if "transform" not in arguments:
                arguments["transform"] = open_transform(self)
            if "source" not in arguments:
                name_in_code = overrides.get("name") or _implied_name(self)
                check_overlap(self, name_in_code, allow=allow)
                source, _ = _opened(self, overrides.get("name"))
                epochs = arguments.get("epochs", self._settings.epochs)
                arguments["source"], arguments["epochs"] = with_epochs(source, epochs)
        except Exception:  # or the peers would wait for this loader until their timeout
            mesh = resolve_mesh(arguments["mesh"], arguments["partition"])
            with Channel(mesh, name, arguments.get("check", self._settings.check)):
                raise
        with advising(self._document, self._settings, ()):
            return Loader(**arguments)

    def _arguments(self, keys: Sequence[str], overrides: dict[str, Any]) -> dict[str, Any]:
        """Those of a stream, from the file and then the overrides. Python supplies the rest."""
        given = self._settings.given()
        arguments = {key: given[key] for key in (*_STREAM_KEYS, *keys) if key in given}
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


def open_source(config: Config) -> Any:
    return open_by_stages(config)[0]


def open_by_stages(config: Config) -> tuple[Any, list[Stage]]:
    """The source as the file's loader would open it, and what it is after each step."""
    check_overlap(config)
    return _opened(config, None)


def _opened(config: Config, name: str | None) -> tuple[Any, list[Stage]]:
    """`name` is the loader's, if code gives it one."""
    if config._settings.source is None:
        raise _missing(config, "source", "Add one, such as `source: {kind: arrays, path: data}`.")
    opener = opener_of(config, name)
    source = opener.source(config._settings.source, ("source",))

    # A label must mean the same part in every loader, or scores by part would be misread.
    top = config._top
    train_mix = top._loaders.get("train", top)._settings.source
    if train_mix is not None and train_mix.kind == "mix":
        schedule = weight_schedule(train_mix.sources, train_mix.weights)
        source = with_labels(source, label_order(train_mix.sources, schedule))
    return source, opener.stages


def check_overlap(
    config: Config,
    name: str | None = None,
    *,
    allow: Collection[str] | None = None,
    may_open: bool = True,
) -> None:
    """Refuses an evaluation loader that reads records of `train`, if `config` is either of them.

    Args:
      config: One of a file's `loaders`, or its top level.
      name: The loader's name, if code gives it one.
      allow: Its `allow`, if that may not be the file's.
      may_open: Whether to open data where listings and steps do not decide, or to let that pass.
    """
    own_name = _side(config, name)
    if own_name is None or config._settings.source is None:
        return
    top = config._top
    every_loader = {_side(top): top} | top._loaders | {own_name: config}
    loaders = {key: each for key, each in every_loader.items() if key and setting(each, "source")}
    # A top level with no name is what trains, if the evaluation has a source of its own.
    has_own_source = setting(config, "source") != setting(top, "source")
    if _implied_name(top) and has_own_source and setting(top, "source"):
        loaders.setdefault("train", top)
    allows = {key: setting(each, "allow") or () for key, each in loaders.items()}
    if allow is not None:
        allows[own_name] = allow
    if "train" not in loaders or TRAIN_EVAL_OVERLAP in allows["train"]:
        return

    configure_process(config)
    train_readings = _readings_of(loaders["train"], "train")
    candidates = list(loaders) if own_name == "train" else [own_name]
    for key in filter(overlap.is_for_evaluation, candidates):
        if TRAIN_EVAL_OVERLAP in allows[key]:
            continue
        readings = _readings_of(loaders[key], key)
        found = overlap.find_overlap(readings, train_readings, may_open=may_open)
        if found is not None:
            raise loaders[key]._document.error(
                found.keys,
                f"the loaders {key!r} and 'train' both read {found.what}, so the model would be "
                "evaluated on what it has trained on. Give each its own files, or give both the "
                f"step `split: {{sizes: {{train: 0.9, {key}: 0.1}}, by: COLUMN}}`. If you mean it, "
                f"write `allow: {TRAIN_EVAL_OVERLAP}` in the loader {key!r}.",
            )


def _implied_name(config: Config) -> str | None:
    """`train`, for a top level with no name whose `loaders` are all for evaluation."""
    if _side(config) is None and all(map(overlap.is_for_evaluation, config._loaders)):
        return "train"
    return None


def _readings_of(config: Config, name: str) -> list[overlap.Reading]:
    return overlap.readings_of(Opener(config._document, name), config._settings.source)


def _allow_of(config: Config, overrides: Mapping[str, Any]) -> frozenset[str]:
    """A loader's `allow`: the override, or else the file's."""
    if "allow" in overrides:
        return allowed(overrides["allow"], [*spec.ALLOW_NAMES, TRAIN_EVAL_OVERLAP])
    return frozenset(config._settings.allow or ())


def _allowed(names: Iterable[str] | None, known: Sequence[str]) -> list[str]:
    """Those of a file's names that one kind of stream takes. Some have a value after a colon."""
    prefixes = {name.partition(":")[0] for name in known}
    return sorted(name for name in names or () if name.partition(":")[0] in prefixes)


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


def spec_of(config: Config, source: Any = None, batch_size: BatchSize | None = None) -> StreamSpec:
    """The stream of the file's loader, with no mesh. It refuses the data that a loader would.

    `source` is its own, if that is open. `batch_size` is for a file that has none.
    """
    settings = config._settings
    steps = steps_of(config.batch_size or batch_size or _batch_size(config), pads_of(config))
    source, epochs = with_epochs(open_source(config) if source is None else source, settings.epochs)
    order = _shuffle(settings.shuffle), settings.seed, epochs, settings.remainder
    allow = _allowed(settings.allow, spec.ALLOW_NAMES)
    with advising(config._document, settings, ()):
        stream = stream_spec(source, steps, *order, allow=allow)
        if spec.RANDOM_TRANSFORM not in allow:
            _check_transform(config, stream)
    return stream


def _check_transform(config: Config, stream: StreamSpec) -> None:
    """Refuses a transform that cannot be repeated, by trying it on the stream's first rows."""
    try:
        transform = open_transform(config)
    except ConfigError:  # a machine that only prepares data may lack the model's libraries
        return
    if transform is None:
        return
    trials.check_transform(stream, transform)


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
    return [Pad(**each.given()) for each in (given if isinstance(given, list) else [given])]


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
