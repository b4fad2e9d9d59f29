"""Opens the data that a file names."""

import os
from typing import TYPE_CHECKING, Any

from hostglobal import sources
from hostglobal.errors import ConfigError
from hostglobal.loading.mix import Mix
from hostglobal.settings import configure, is_url
from hostglobal.sources.of_text import Pack
from hostglobal.storage.listing import local_matches
from hostglobal.text.tokenizer import names_a_file

if TYPE_CHECKING:
    from hostglobal.config.document import Document, Keys

_STEPS = ("tokenize", "pack")  # in the order in which they apply
_NOT_ARGUMENTS = {"kind", "path", "paths", "name", "data_dir", *_STEPS}
_MIX_KEYS = ("weights", "temperature", "unit", "max_epochs", "label", "exact")


class Opener:
    def __init__(self, document: "Document") -> None:
        self._document = document

    def configure(self, settings: Any) -> None:
        """Applies the file's `cache`, `memory` and `stores` to the process."""
        cache = settings.cache and self._beside(self._filled(settings.cache, ("cache",)))
        configure(cache=cache, memory=settings.memory, stores=self._options(settings.stores))

    def _options(self, value: Any) -> Any:
        """obstore takes text for nearly every option, flags and durations too."""
        if isinstance(value, dict):
            return {key: self._options(part) for key, part in value.items()}
        return self._filled(value, ("stores",)) if isinstance(value, str) else value

    def source(self, node: Any, keys: "Keys", mix: Any = None) -> Any:
        """Each kind is the function of that name, and its keys are that function's arguments."""
        if node.kind == "mix":
            parts = {
                n: self.source(x, (*keys, "sources", n), node) for n, x in node.sources.items()
            }
            return Mix(parts, **{key: getattr(node, key) for key in _MIX_KEYS})
        if node.kind == "tokenized":
            source = self._tokenized(self.source(node.source, (*keys, "source")), node, keys)
        else:
            source = self._files(node, keys)
        for step in _STEPS:
            is_own = mix is None or step in node.model_fields_set
            if (settings := getattr(node if is_own else mix, step)) is None:
                continue
            if step == "pack":
                source = Pack(source, **settings.model_dump())
            else:
                source = self._tokenized(source, settings, (*keys[: None if is_own else 1], step))
        return source

    def _files(self, node: Any, keys: "Keys") -> Any:
        arguments, folder = node.model_dump(exclude=_NOT_ARGUMENTS), self._document.folder
        first: Any
        if node.kind == "tfds" and node.data_dir:
            first = node.name or node.path
            arguments["data_dir"] = self._beside(self._filled(node.data_dir, (*keys, "data_dir")))
        elif isinstance(node.path, str):
            first = self._beside(self._filled(node.path, (*keys, "path")))
        else:
            key = "paths" if node.paths else "path"
            given = [self._filled(path, (*keys, key)) for path in node.paths or node.path]
            first = [x for p in given for x in ([p] if is_url(p) else local_matches(p, folder))]
        return getattr(sources, node.kind)(first, **arguments)

    def _tokenized(self, source: Any, settings: Any, keys: "Keys") -> Any:
        name = self._filled(settings.tokenizer, (*keys, "tokenizer"))
        tokenizer = self._beside(name) if names_a_file(name, self._document.folder) else name
        arguments = settings.model_dump(include={"eos", "bos", "column", "train_on"})
        try:
            return sources.tokenized(source, tokenizer=tokenizer, **arguments)
        except ConfigError as error:  # a token that the tokenizer lacks
            raise self._document.error(keys, str(error)) from None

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
