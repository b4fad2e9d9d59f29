"""Opens the data that a file names, and applies its steps."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hostglobal import sources
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.base.settings import configure, is_url, use_cache_of_file
from hostglobal.config.advice import advising
from hostglobal.config.functions import import_function
from hostglobal.data.formats.arrow import csv, ipc, parquet, text
from hostglobal.data.formats.records import jsonl, records, tars
from hostglobal.data.sources.of_text import Pack
from hostglobal.data.sources.source import Source, applied
from hostglobal.data.text.chat.templates import is_source
from hostglobal.data.text.tokenizer import names_a_file
from hostglobal.data.views.split import Split
from hostglobal.io.storage.files import File
from hostglobal.io.storage.listing import local_matches
from hostglobal.loader.mix import Mix

if TYPE_CHECKING:
    from hostglobal.config.document import Document, Keys

# For the kinds of source whose files take long to go through, a way to list those alone.
LISTERS: dict[str, Callable[[Any], list[File]]] = {
    "arrow": ipc.files_of,
    "csv": csv.files_of,
    "jsonl": jsonl.files_of,
    "parquet": parquet.files_of,
    "records": records.files_of,
    "tars": tars.files_of,
    "text": text.files_of,
}
_TOKENIZING_STEPS: dict[str, Callable[..., Source]] = {
    "tokenize": sources.tokenized,
    "chat": sources.chats,
    "preferences": sources.preferences,
}

Step = tuple[str, Any, "Keys"]  # its name, its settings, and its place in the file


class Stage(NamedTuple):
    """A source as it is after one step."""

    part: str | None  # of a mix
    depth: int  # within a concat or a zip
    step: str
    source: Source


class Opener:
    """`side` is the one that a split takes by default, which is the loader's name."""

    def __init__(self, document: "Document", side: str | None = None) -> None:
        self._document, self._side = document, side
        self.stages: list[Stage] = []

    def configure(self, settings: Any) -> None:
        """Applies the file's `cache`, `memory` and `stores` to the process."""
        cache = settings.cache and self._path(settings.cache, ("cache",))
        configure(memory=settings.memory, stores=self._options(settings.stores))
        use_cache_of_file(cache)

    def _options(self, value: Any) -> Any:
        """obstore takes text for nearly every option, flags and durations too."""
        if isinstance(value, dict):
            return {key: self._options(part) for key, part in value.items()}
        return self._filled(value, ("stores",)) if isinstance(value, str) else value

    def source(self, node: Any, keys: "Keys") -> Any:
        """A loader's source or mix, after all its steps."""
        if node.kind != "mix":
            return self.part(node, keys, steps_of(node, keys, None))
        parts = {}
        for name, part in node.sources.items():
            part_keys = (*keys, "sources", name)
            parts[name] = self.part(part, part_keys, steps_of(part, part_keys, node), name)
        with advising(self._document, node, keys):
            return Mix(parts, **node.given("kind", "sources", "then"))

    def part(
        self,
        node: Any,
        keys: "Keys",
        steps: Iterable[Step],
        part_name: str | None = None,
        depth: int = 0,
    ) -> Source:
        """A source that is no mix, after these steps. The name and depth are for `stages`."""
        source: Source
        if node.kind in ("concat", "zip"):
            inner_sources = []
            for number, inner in enumerate(node.sources):
                inner_keys = (*keys, "sources", number)
                inner_steps = steps_of(inner, inner_keys, None)
                inner_sources.append(
                    self.part(inner, inner_keys, inner_steps, part_name, depth + 1)
                )
            join = getattr(sources, node.kind)
            with advising(self._document, node, keys):
                source = join(inner_sources, **node.given("kind", "sources", "then"))
        else:
            source = self.files(node, keys)
        self.stages.append(Stage(part_name, depth, node.kind, source))

        for name, settings, place in steps:
            source = self.step(source, name, settings, place)
            label = f"split {self.side_of(settings)}" if name == "split" else name
            self.stages.append(Stage(part_name, depth, label, source))
        return source

    def step(self, source: Source, name: str, settings: Any, keys: "Keys") -> Source:
        """Applies one step. Errors give its place in the file."""
        apply = self._function_of(name, settings, keys)
        try:
            with advising(self._document, settings, keys):
                return apply(source)
        except ConfigError as error:  # such as a token that the tokenizer lacks
            placed = self._document.error(keys, str(error))
            for note in getattr(error, "__notes__", ()):
                placed.add_note(note)
            raise placed from None

    def _function_of(self, name: str, settings: Any, keys: "Keys") -> Callable[[Source], Source]:
        """What a step does to a source, with its paths and functions found."""
        from hostglobal.config.steps import Function, as_conditions

        if isinstance(settings, Function):
            function = import_function(settings.function, self._document, (*keys, "function"))
            return operator.methodcaller(name, function, **settings.given("function"))
        if name == "filter":
            conditions = as_conditions(settings, lambda x: {"file": self._path(x, keys)})
            return operator.methodcaller("filter", conditions)
        if name == "select":
            return operator.itemgetter(slice(settings.start, settings.stop, settings.step))
        if name == "split":
            return functools.partial(self._split, settings=settings)
        if name == "windows":
            return operator.methodcaller("windows", **settings.given())
        if name == "pack":
            return functools.partial(Pack, **settings.given())
        return functools.partial(_TOKENIZING_STEPS[name], **self._tokenizing(settings, keys))

    def _tokenizing(self, settings: Any, keys: "Keys") -> dict[str, Any]:
        """The arguments of a step that tokenizes, with their files found beside this one."""
        arguments: dict[str, Any] = settings.given()
        template = arguments.get("template")
        if template and not is_source(template):
            arguments["template"] = self._path(template, (*keys, "template"))
        tokenizer = self._filled(settings.tokenizer, (*keys, "tokenizer"))
        is_file = names_a_file(tokenizer, self._document.folder)
        arguments["tokenizer"] = self._beside(tokenizer) if is_file else tokenizer
        return arguments

    def side_of(self, settings: Any) -> str:
        """The side that a split takes."""
        return str(settings.take or self._side or "train")

    def _split(self, source: Source, settings: Any) -> Source:
        side = self.side_of(settings)
        if side not in settings.sizes:
            whose = "the loader's name" if self._side else "which a loader with no name takes"
            raise ConfigError(
                f"has no side {side!r}, {whose}. {suggest(side, settings.sizes)} Name the loader "
                "after a side, or name the side with `take`."
            )
        return applied(Split(settings.sizes, settings.by, settings.seed, take=side), source)

    def files(self, node: Any, keys: "Keys", only: Sequence[File] = ()) -> Source:
        """A source of files, before any step; or of `only` some of them."""
        arguments = node.given("kind", "path", "paths", "name", "data_dir", "then")
        if node.kind == "tfds" and node.data_dir:
            first = node.name or node.path
            arguments["data_dir"] = self._path(node.data_dir, (*keys, "data_dir"))
        else:
            first = list(only) or self.paths(node, keys)
        with advising(self._document, node, keys):
            source: Source = getattr(sources, node.kind)(first, **arguments)
        return source

    def paths(self, node: Any, keys: "Keys") -> Any:
        """The first argument of a format's function. Local patterns match beside the file."""
        if "paths" not in type(node).model_fields:  # it takes one folder
            return self._path(node.path, (*keys, "path"))

        key = "paths" if node.paths else "path"
        given = getattr(node, key)
        folder = self._document.folder
        if isinstance(given, str):
            path = self._filled(given, (*keys, key))
            return path if is_url(path) else local_matches(path, folder, is_alone=True)
        found: list[Any] = []
        for each in given:
            path = self._filled(each, (*keys, key))
            found += [path] if is_url(path) else local_matches(path, folder)
        return found

    def _path(self, written: str, keys: "Keys") -> str:
        return self._beside(self._filled(written, keys))

    def _beside(self, path: str) -> str:
        return (
            path if is_url(path) else os.path.join(self._document.folder, os.path.expanduser(path))
        )

    def _filled(self, path: str, keys: "Keys") -> str:
        from hostglobal.config.values import VARIABLE

        for name in VARIABLE.findall(path):
            if not os.environ.get(name):
                raise self._document.error(
                    keys, f"${{{name}}} is not set. Export it, on every host."
                )
        return VARIABLE.sub(lambda found: os.environ[found[1]], path)


def steps_of(node: Any, keys: "Keys", mix: Any) -> Iterator[Step]:
    """Those that apply to a source, in order."""
    for owner, place in [(node, keys), *([] if mix is None else [(mix, keys[:1])])]:
        for number, step in enumerate(owner.then):
            yield step.name, step.settings, (*place, "then", number, step.name)


def splits_in(node: Any) -> Iterator[Any]:
    """The settings of each split that takes the side of the loader's name."""
    yield from (step.split for step in node.then if step.split and step.split.take is None)
    inner = getattr(node, "sources", [])
    for each in inner.values() if isinstance(inner, dict) else inner:
        yield from splits_in(each)
