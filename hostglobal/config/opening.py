"""`Node`: one source of a file with all the steps that apply to it, and the one way to open it.

`parts_of` walks a file's `source` once, and gives a tree of nodes for each part. A node can be cut
short after any step, or opened on only some of its files. That is all that `prepare` and the check
of overlap need, so they go through the same code as a loader.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hostglobal.base.errors import ConfigError, suggest
from hostglobal.base.settings import is_url
from hostglobal.config.document import Document
from hostglobal.config.sources import FUNCTIONS, NOT_OPTIONS, is_rolling
from hostglobal.config.steps import resolved
from hostglobal.config.values import NamedFunction
from hostglobal.config.yaml_data import Keys
from hostglobal.data.sources.registry import LISTERS
from hostglobal.data.sources.source import Source, applied
from hostglobal.data.step import Division, Step
from hostglobal.io.storage.files import File, ListedPath
from hostglobal.io.storage.listing import find, local_matches
from hostglobal.loader.rolling.source import Rolling, check_one_format, one_of_each_pair

DEFAULT_SIDE = "train"  # which a split takes for a loader that has no name


class Stage(NamedTuple):
    """A source as it is when it has just been opened, or after one of its steps."""

    label: str  # the source's kind, or the step's label
    source: Source
    depth: int = 0  # within a concat or a zip


@dataclasses.dataclass(frozen=True)
class PlacedStep:
    """A step as a file has written it. Two are equal if they do the same, wherever they stand.

    Attributes:
      step: The step. A `Division` takes no side yet.
      side: For a `Division`, the side to take: the one that the file names, or else the loader's.
      keys: Where the file has it.
      loader: The name of the loader, if it has one.
      stated: The names of the arguments that the file gives it.
    """

    step: Step
    side: str | None
    document: Document = dataclasses.field(compare=False)
    keys: Keys = dataclasses.field(compare=False)
    loader: str | None = dataclasses.field(compare=False)
    stated: frozenset[str] = dataclasses.field(compare=False)

    @property
    def has_function(self) -> bool:
        """Whether it runs a function of the user's."""
        return any(isinstance(value, NamedFunction) for value in vars(self.step).values())

    def resolve(self) -> Step:
        """Gives the step that Python would apply, with its functions, its files and its side."""
        step = resolved(self.step, self.document, self.keys)
        if not isinstance(step, Division):
            return step

        names = step.side_names
        if names is not None and self.side not in names:
            whose = "the loader's name" if self.loader else "which a loader with no name takes"
            raise self.document.error(
                self.keys,
                f"has no side {self.side!r}, {whose}. {suggest(self.side, names)} Name the loader "
                "after a side, or name the side with `take`.",
            )
        return dataclasses.replace(step, take=self.side)

    def apply(self, source: Source) -> Stage:
        """Applies the step. A mistake in its arguments is given its place in the file."""
        step = self.resolve()
        argument_names = [field.name for field in dataclasses.fields(step)]
        try:
            with self.document.advising(self.keys, argument_names):
                return Stage(step.label, applied(step, source, self.stated))
        except ConfigError as error:  # such as a token that the tokenizer lacks
            placed_error = self.document.error(self.keys, str(error))
            for note in getattr(error, "__notes__", ()):
                placed_error.add_note(note)
            raise placed_error from None


@dataclasses.dataclass(frozen=True)
class Node:
    """A source that is no mix, and its steps. Equal nodes of one file give equal examples.

    Attributes:
      values: Its keys with their defaults, but for `then` and `sources`.
      inner: The sources of a concat or a zip.
      steps: Its own, and then those of the mix that it is a part of.
      settings: Its model, which knows the keys that the file has set.
      keys: Where the file has it.
    """

    values: dict[str, Any]
    inner: tuple["Node", ...]
    steps: tuple[PlacedStep, ...]
    settings: Any = dataclasses.field(compare=False)
    document: Document = dataclasses.field(compare=False)
    keys: Keys = dataclasses.field(compare=False)

    @property
    def kind(self) -> str:
        return str(self.values["kind"])

    def after(self, step_count: int) -> "Node":
        """Gives the same source with only its first steps."""
        return dataclasses.replace(self, steps=self.steps[:step_count])

    def walk(self) -> Iterator["Node"]:
        """Yields this node, and all that are within it."""
        yield self
        for node in self.inner:
            yield from node.walk()

    def open(self, only: Sequence[File | str] = ()) -> Source:
        """Opens the source, or `only` some of its `files`, and applies its steps."""
        return self.open_by_stages(only)[-1].source

    def open_by_stages(self, only: Sequence[File | str] = ()) -> list[Stage]:
        """As `open`, but it gives every stage on the way. The last is the result."""
        stages: list[Stage] = []
        options = self.settings.given(*NOT_OPTIONS)
        first_argument: Any
        if self.inner:
            first_argument = []
            for node in self.inner:
                inner_stages = node.open_by_stages()
                first_argument.append(inner_stages[-1].source)
                stages += [stage._replace(depth=stage.depth + 1) for stage in inner_stages]
        elif self.kind == "tfds":
            name = options.pop("name", None)
            if self.settings.data_dir:
                # TFDS looks for the dataset within that folder, and not beside this file.
                first_argument = name or self.settings.path
                options["data_dir"] = self._path_at("data_dir")
            else:
                first_argument = self.paths()
        else:
            first_argument = list(only) or self.paths()

        with self.document.advising(self.keys, self.values):
            stages.append(Stage(self.kind, FUNCTIONS[self.kind](first_argument, **options)))
        for step in self.steps:
            stages.append(step.apply(stages[-1].source))
        return stages

    @property
    def is_rolling(self) -> bool:
        return is_rolling(self.settings)

    def open_rolling(self) -> Rolling:
        """Gives the `Rolling` whose function opens one wave of its files, and applies its steps."""
        for placed in self.steps:
            placed.resolve()  # so that a function which cannot be imported shows at once

        # Only the format knows which of a folder's files are its own.
        paths = self.paths()
        with self.document.advising(self.keys, self.values):
            files = self.files() if self.can_list_files else one_of_each_pair(find(paths))
            if isinstance(self.values["paths"] or self.values["path"], str):
                check_one_format(files)
            listed = [ListedPath.of(file) for file in files]
            return Rolling(listed, self.open, **self.settings.rolling.given())

    @property
    def can_list_files(self) -> bool:
        """Whether its format can list its `files` without reading them."""
        return self.kind in LISTERS

    def files(self) -> list[File]:
        return LISTERS[self.kind](self.paths())

    def paths(self) -> Any:
        """Gives the first argument of its format's function. Patterns match beside the file."""
        takes_one_folder = "paths" not in self.values
        if takes_one_folder:
            return self._path_at("path")

        key = "paths" if self.values["paths"] else "path"
        written = self.values[key]
        folder = self.document.folder
        if isinstance(written, str):
            path = self.document.with_variables(written, (*self.keys, key))
            return path if is_url(path) else local_matches(path, folder, is_alone=True)

        paths: list[Any] = []
        for text in written:
            path = self.document.with_variables(text, (*self.keys, key))
            paths += [path] if is_url(path) else local_matches(path, folder)
        return paths

    def _path_at(self, key: str) -> str:
        return self.document.resolve_path(self.values[key], (*self.keys, key))


def parts_of(source: Any, document: Document, loader: str | None) -> dict[str | None, Node]:
    """Gives a node for each part of a file's mix, by its name; or for any other source, by None."""
    if source.kind != "mix":
        return {None: _node(source, document, ("source",), loader)}

    steps_of_mix = _steps(source, document, ("source",), loader)
    parts: dict[str | None, Node] = {}
    for name, settings in source.sources.items():
        node = _node(settings, document, ("source", "sources", name), loader)
        parts[name] = dataclasses.replace(node, steps=node.steps + steps_of_mix)
    return parts


def _node(settings: Any, document: Document, keys: Keys, loader: str | None) -> Node:
    values = dict(settings)
    del values["then"]
    inner = [
        _node(inner_settings, document, (*keys, "sources", number), loader)
        for number, inner_settings in enumerate(values.pop("sources", ()))
    ]
    steps = _steps(settings, document, keys, loader)
    return Node(values, tuple(inner), steps, settings=settings, document=document, keys=keys)


def _steps(
    settings: Any, document: Document, keys: Keys, loader: str | None
) -> tuple[PlacedStep, ...]:
    steps = []
    for number, entry in enumerate(settings.then):
        step = entry.as_step()
        side = None
        if isinstance(step, Division):
            side = step.take or loader or DEFAULT_SIDE
            step = dataclasses.replace(step, take=None)
        step_keys = (*keys, "then", number, step.name)
        steps.append(PlacedStep(step, side, document, step_keys, loader, stated=entry.stated()))
    return tuple(steps)
