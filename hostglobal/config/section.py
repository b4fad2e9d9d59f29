"""`Section`: the checked settings of a file's top level, or of one of its `loaders`.

It has all that can be done with a file without a mesh: opening its data, and laying out its stream.
`Config` wraps one for programs, and the commands use one directly.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hostglobal.base.errors import ConfigError, suggest
from hostglobal.base.settings import configure, use_cache_of_file
from hostglobal.config.document import Document
from hostglobal.config.functions import import_function
from hostglobal.config.mistakes import validate
from hostglobal.config.opening import DEFAULT_SIDE, Node, Stage, parts_of
from hostglobal.config.partition import read_partition
from hostglobal.config.schema import ByLength
from hostglobal.config.sources import NOT_OPTIONS, is_rolling
from hostglobal.data.step import Division
from hostglobal.io.storage.files import PathLike
from hostglobal.loader import spec, trials
from hostglobal.loader.budget import steps_of, stream_spec
from hostglobal.loader.mix import Mix, label_order, with_epochs, with_labels
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import Budget
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.weights import weight_schedule
from hostglobal.stream.pad import Pad

BatchSize = int | dict[int, int] | Budget


class Opened(NamedTuple):
    """A section's data."""

    source: Any  # a `Source`, a `Rolling` or a `Mix`
    # Those of each part of a mix by its name, or else by None. A `Rolling` has none.
    stages: dict[str | None, list[Stage]]


def load_section(path: PathLike, overrides: Sequence[str] = ()) -> "Section":
    """Reads and checks a whole file, and gives its top level. Each override is `key=value`."""
    document = Document(Path(path).expanduser())
    document.data.setdefault("mesh", {"data": "-1"})  # so that `mesh.model=2` adds to the default
    for assignment in overrides:
        document.override(assignment)
    return Section(document)


class Section:
    """The settings of one loader.

    Attributes:
      document: The file, as it is for this loader.
      settings: Its checked keys.
      is_mix: Whether its source is a mix.
      partition: As `read_partition` gives it.
      batch_size: As a `Loader` takes it, or None.
      top: The file's top level, which may be this.
      loaders: For the top level, the section of each of its `loaders`.
    """

    def __init__(self, document: Document, top: "Section | None" = None) -> None:
        settings = validate(document)
        self.is_mix = settings.source is not None and settings.source.kind == "mix"
        has_no_length = self.is_mix or is_rolling(settings.source)
        if has_no_length and "epochs" not in settings.model_fields_set:
            settings = settings.model_copy(update={"epochs": None})

        self.document = document
        self.settings = settings
        self.partition = read_partition(settings, document)
        size: Any = settings.batch_size
        self.batch_size: BatchSize | None = size
        if isinstance(size, ByLength):
            self.batch_size = Budget(**size.given())

        self.top = top or self
        self.loaders = {name: Section(document.for_loader(name), self) for name in settings.loaders}

    def loader_named(self, name: str | None) -> "Section":
        """Gives one of its `loaders`; or for None, itself."""
        if name is None:
            return self
        if name not in self.loaders:
            raise self.document.error(
                ["loaders"], f"has no {name!r}. {suggest(name, self.loaders)}"
            )
        return self.loaders[name]

    def name(self, name_in_code: str | None = None) -> str | None:
        """Gives the name by which it takes a side of a split, if the file or the code gives one."""
        name_in_file: str | None = self.settings.given().get("name")
        return self.document.loader or name_in_code or name_in_file

    def with_own_data(self) -> dict[str | None, "Section"]:
        """Gives the sections that between them open all that any of its loaders would, by name.

        Those are itself, as None, and the `loaders` that do not just read what it does.
        """
        splits = self._splits_by_loader_name()
        owners: dict[str | None, Section] = {None: self}
        for name, loader in self.loaders.items():
            own_keys = loader.document.loader_keys
            may_have_own_buckets = isinstance(loader.batch_size, Budget) and bool(own_keys)
            if splits or may_have_own_buckets or own_keys & {"source", "cache"}:
                owners[name] = loader

        # With a split, the top level may have no side to take, or the same as one of its loaders.
        if splits and self.loaders:
            side = self.name() or DEFAULT_SIDE
            twin = self.loaders.get(side)
            has_twin = twin is not None and not twin.document.loader_keys & {"source", "cache"}
            if has_twin or any(side not in (split.side_names or [side]) for split in splits):
                del owners[None]

        with_sources = {name: owner for name, owner in owners.items() if owner.settings.source}
        return with_sources or {None: self}  # whose opening then says that it has none

    def _splits_by_loader_name(self) -> list[Division]:
        """Gives the splits in its source whose side is left to the loader's name."""
        if self.settings.source is None:
            return []
        nodes = [node for part in self.parts().values() for node in part.walk()]
        steps = [entry.as_step() for node in nodes for entry in node.settings.then]
        steps += [entry.as_step() for entry in self.settings.source.then]  # a mix has no node
        return [step for step in steps if isinstance(step, Division) and step.take is None]

    # Its keys, as the arguments of a loader.

    @property
    def shuffle(self) -> bool | Blocks:
        shuffle = self.settings.shuffle
        return shuffle if isinstance(shuffle, bool) else Blocks(shuffle.lanes, shuffle.size)

    @property
    def pads(self) -> list[Pad]:
        written = self.settings.pad or []
        paddings = written if isinstance(written, list) else [written]
        return [Pad(**padding.given()) for padding in paddings]

    def open_transform(self) -> Any:
        """Imports its transform, if it has one."""
        if self.settings.transform is None:
            return None
        return import_function(self.settings.transform, self.document, ("transform",))

    # Its data.

    def configure_process(self) -> None:
        """Applies its `cache`, `memory` and `stores`, which hold for the whole process."""
        cache = self.settings.cache
        if cache is not None:
            cache = self.document.resolve_path(cache, ("cache",))
        configure(memory=self.settings.memory, stores=self._with_variables(self.settings.stores))
        use_cache_of_file(cache)

    def _with_variables(self, options: Any) -> Any:
        """Fills in the stores' options. They stay text, which obstore takes for nearly all."""
        if isinstance(options, dict):
            return {key: self._with_variables(value) for key, value in options.items()}
        if isinstance(options, str):
            return self.document.with_variables(options, ("stores",))
        return options

    def parts(self, name_in_code: str | None = None) -> dict[str | None, Node]:
        """Gives the parts of its source, as `parts_of` does. It opens nothing."""
        if self.settings.source is None:
            advice = "Add one, such as `source: {kind: arrays, path: data}`."
            raise self._missing("source", advice)
        return parts_of(self.settings.source, self.document, self.name(name_in_code))

    def open(self, name_in_code: str | None = None) -> Opened:
        """Opens its source, and applies the steps. The caller checks overlap: see overlap.py."""
        parts = self.parts(name_in_code)
        self.configure_process()
        stages: dict[str | None, list[Stage]] = {}
        sources: dict[Any, Any] = {}
        for name, node in parts.items():
            if node.is_rolling:
                sources[name] = node.open_rolling()
            else:
                stages[name] = node.open_by_stages()
                sources[name] = stages[name][-1].source

        settings: Any = self.settings.source
        if self.is_mix:
            with self.document.advising(("source",), type(settings).model_fields):
                source: Any = Mix(sources, **settings.given(*NOT_OPTIONS))
        else:
            source = sources[None]

        # A label must mean the same part in every loader, or scores by part would be misread.
        train_source = self.top.loaders.get("train", self.top).settings.source
        if train_source is not None and train_source.kind == "mix":
            schedule = weight_schedule(train_source.sources, train_source.weights)
            source = with_labels(source, label_order(train_source.sources, schedule))
        return Opened(source, stages)

    def stream(self, source: Any, default_batch_size: int | None = None) -> StreamSpec:
        """Lays out the stream of its opened source, and refuses what a loader would."""
        settings = self.settings
        batch_size = self.batch_size or default_batch_size
        if batch_size is None:
            raise self.no_batch_size_error()
        steps = steps_of(batch_size, self.pads)
        source, epochs = with_epochs(source, settings.epochs)
        allow = allowed_among(settings.allow, spec.ALLOW_NAMES)
        with self.document.advising((), type(settings).model_fields):
            stream = stream_spec(
                source,
                steps,
                self.shuffle,
                settings.seed,
                epochs,
                settings.remainder,
                allow=allow,
                microbatches=settings.microbatches,
            )
            to_check = stream.stand_in(0) if isinstance(stream, RollingSpec) else stream
            if spec.RANDOM_TRANSFORM not in allow:
                self._check_transform(to_check)
        return stream

    def _check_transform(self, stream: StreamSpec) -> None:
        """Refuses a transform that cannot be repeated, by trying it on the stream's first rows."""
        try:
            transform = self.open_transform()
        except ConfigError:  # a machine that only prepares data may lack the model's libraries
            return
        if transform is not None:
            trials.check_transform(stream, transform)

    def no_batch_size_error(self) -> ConfigError:
        return self._missing("batch_size", "A loader needs it: add it.")

    def _missing(self, key: str, advice: str) -> ConfigError:
        """Makes the error for a key that it lacks, and that one of its `loaders` may have."""
        for name, loader in self.loaders.items():
            if getattr(loader.settings, key):
                advice = f"Name a loader: config.loader({name!r}), or --loader {name}."
                break
        return self.document.error([key], f"is missing. {advice}")


def allowed_among(names: Iterable[str] | None, known: Sequence[str]) -> list[str]:
    """Gives those names of an `allow` that one kind of stream knows. A value may follow a colon."""
    known_prefixes = {name.partition(":")[0] for name in known}
    return sorted(name for name in names or () if name.partition(":")[0] in known_prefixes)
