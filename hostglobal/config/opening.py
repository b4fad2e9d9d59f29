"""Opens the data that a file names, and applies its steps."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hostglobal import sources
from hostglobal.config.functions import import_function
from hostglobal.errors import ConfigError, suggest
from hostglobal.formats.listing import local_matches
from hostglobal.loading.mix import Mix
from hostglobal.settings import configure, is_url, use_cache_of_file
from hostglobal.sources.of_text import Pack
from hostglobal.sources.source import Source, reader_of
from hostglobal.storage.files import File
from hostglobal.text.chat.templates import is_source
from hostglobal.text.tokenizer import names_a_file
from hostglobal.views.split import split

if TYPE_CHECKING:
    from hostglobal.config.document import Document, Keys

_NOT_ARGUMENTS = {"kind", "path", "paths", "name", "data_dir", "then"}
_MIX_KEYS = ("weights", "temperature", "unit", "max_epochs", "label", "exact")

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
        cache = settings.cache and self._beside(self._filled(settings.cache, ("cache",)))
        configure(memory=settings.memory, stores=self._options(settings.stores))
        use_cache_of_file(cache)

    def _options(self, value: Any) -> Any:
        """obstore takes text for nearly every option, flags and durations too."""
        if isinstance(value, dict):
            return {key: self._options(part) for key, part in value.items()}
        return self._filled(value, ("stores",)) if isinstance(value, str) else value

    def source(self, node: Any, keys: "Keys") -> Any:
        if node.kind != "mix":
            return self._part(node, keys, None, None, 0)
        parts = {
            n: self._part(x, (*keys, "sources", n), node, n, 0) for n, x in node.sources.items()
        }
        return Mix(parts, **{key: getattr(node, key) for key in _MIX_KEYS})

    def _part(self, node: Any, keys: "Keys", mix: Any, part: str | None, depth: int) -> Source:
        """Each kind is the function of that name, and its keys are that function's arguments."""
        source: Source
        if node.kind in ("concat", "zip"):
            inner = enumerate(node.sources)
            parts = [self._part(x, (*keys, "sources", i), None, part, depth + 1) for i, x in inner]
            source = getattr(sources, node.kind)(parts)
        else:
            source = self.files(node, keys)
        self.stages.append(Stage(part, depth, node.kind, source))
        for name, settings, place in steps_of(node, keys, mix):
            source = self.step(source, name, settings, place)
            label = f"split {self._side_of(settings)}" if name == "split" else name
            self.stages.append(Stage(part, depth, label, source))
        return source

    def step(self, source: Source, name: str, settings: Any, keys: "Keys") -> Source:
        from hostglobal.config.steps import Function, Tokenizing, as_conditions

        arguments: dict[str, Any] = {}
        if isinstance(settings, Function):
            function = import_function(settings.function, self._document, (*keys, "function"))
        elif name == "filter":
            settings = as_conditions(
                settings, lambda x: {"file": self._beside(self._filled(x, keys))}
            )
        elif isinstance(settings, Tokenizing):
            arguments = settings.model_dump(exclude_unset=True)
            if (template := arguments.get("template")) and not is_source(template):
                arguments["template"] = self._beside(self._filled(template, (*keys, "template")))
            given = self._filled(settings.tokenizer, (*keys, "tokenizer"))
            is_file = names_a_file(given, self._document.folder)
            arguments["tokenizer"] = self._beside(given) if is_file else given
        try:
            match name:
                case "filter" | "map" if isinstance(settings, Function):
                    return getattr(source, name)(function, settings.version)  # type: ignore[no-any-return]
                case "filter":
                    return source.filter(settings)
                case "select":
                    return source[settings.start : settings.stop : settings.step]  # type: ignore[no-any-return]
                case "split":
                    return self._split(source, settings)
                case "windows":
                    return source.windows(**settings.model_dump())
                case "tokenize":
                    return sources.tokenized(source, **arguments)
                case "chat":
                    return sources.chats(source, **arguments)
                case "preferences":
                    return sources.preferences(source, **arguments)
            return Pack(source, **settings.model_dump())
        except ConfigError as error:  # such as a token that the tokenizer lacks
            raise self._document.error(keys, str(error)) from None

    def _side_of(self, settings: Any) -> str:
        return str(settings.take or self._side or "train")

    def _split(self, source: Source, settings: Any) -> Source:
        if (side := self._side_of(settings)) not in settings.sizes:
            whose = "the loader's name" if self._side else "which a loader with no name takes"
            raise ConfigError(
                f"has no side {side!r}, {whose}. {suggest(side, settings.sizes)} Name the loader "
                "after a side, or name the side with `take`."
            )
        found = split(reader_of(source), settings.sizes, settings.by, settings.seed, take=side)
        return Source(found[side])

    def files(self, node: Any, keys: "Keys", only: Sequence[File] = ()) -> Source:
        """A source of files, before any step; or of `only` some of them."""
        arguments = node.model_dump(exclude=_NOT_ARGUMENTS)
        if node.kind == "tfds" and node.data_dir:
            first = node.name or node.path
            arguments["data_dir"] = self._beside(self._filled(node.data_dir, (*keys, "data_dir")))
        else:
            first = list(only) or self.paths(node, keys)
        source: Source = getattr(sources, node.kind)(first, **arguments)
        return source

    def paths(self, node: Any, keys: "Keys") -> Any:
        if isinstance(node.path, str):
            return self._beside(self._filled(node.path, (*keys, "path")))
        key, folder = "paths" if node.paths else "path", self._document.folder
        given = [self._filled(path, (*keys, key)) for path in node.paths or node.path]
        return [x for p in given for x in ([p] if is_url(p) else local_matches(p, folder))]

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
