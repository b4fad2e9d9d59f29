"""`Document`: a YAML file's data, with its overrides, and the place where each value was written.

Everything that reads a file's values goes through it for two things: errors that name the line, and
paths, which are relative to the file and may have `${VARIABLES}`.
"""

import contextlib
import copy
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hostglobal.base.errors import ConfigError, HostGlobalError
from hostglobal.base.settings import is_url
from hostglobal.config.yaml_data import MOST_BYTES, MOST_DEPTH, Keys, read_yaml, shortened

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")

_OVERRIDE = "--set "  # starts the place of a value that an override gave

# An argument as an error's advice writes it, such as `special="text"` or `by=None`.
_PYTHON_ARGUMENT = re.compile(r"""\b(\w+)=("[^"]*"|'[^']*'|\[[^\]]*\]|None|True|False|\d+\b)""")
_YAML_WORDS = {"None": "null", "True": "true", "False": "false"}


class Document:
    """A file's top level; or after `for_loader`, the file as it is for one of its `loaders`.

    Attributes:
      path: The file.
      folder: The absolute path of its folder.
      data: Its keys and values, with every scalar as text.
      loader: The name of the loader, or "" for the top level.
      loader_keys: The keys that the loader sets for itself.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.absolute().parent
        self.loader = ""
        self.loader_keys: set[str] = set()
        self.data, self._places = read_yaml(_read_text(path), str(path))
        if not isinstance(self.data, dict) or not self.data:
            raise ConfigError(
                f"{path}:1: found no settings. Write each as `key: value`, such as "
                "`mesh: {data: -1}`, with a space after the colon."
            )

    def override(self, assignment: str) -> None:
        """Applies `a.b=value`, where the value is YAML. It may be secret, so no error quotes it."""
        name, equals, text = assignment.partition("=")
        name = name.strip()
        advice = "write key=value, such as mesh.data=4."
        if not equals:
            # Nothing shows where the key ends, so only what must be a key is quoted.
            start = re.split(r"[^\w.]", name)[0]
            raise ConfigError(f"{_OVERRIDE}{shortened(start)}...: {advice}")
        origin = _OVERRIDE + shortened(name)
        keys = tuple(name.split("."))
        if "" in keys or len(keys) > MOST_DEPTH or len(text) > MOST_BYTES:
            raise ConfigError(f"{origin}: {advice}")

        mapping = self.data
        for depth, key in enumerate(keys[:-1], start=1):
            self._places.setdefault(keys[:depth], origin)
            mapping = mapping.setdefault(key, {})
            if not isinstance(mapping, dict):
                raise ConfigError(f"{origin}: {key} is not a mapping. Set the whole of it.")
        try:
            mapping[keys[-1]], _ = read_yaml(text, origin)
        except ConfigError:
            raise ConfigError(
                f"{origin}: the value is not plain YAML. Check its brackets, and put text that has "
                "punctuation in single quotes, within the shell's own."
            ) from None

        # The lines of the value that it replaces no longer apply.
        for replaced in [inner for inner in self._places if inner[: len(keys)] == keys]:
            del self._places[replaced]
        self._places[keys] = origin

    def for_loader(self, name: str) -> "Document":
        """Gives a copy with the keys of one of `loaders` in place of those at the top."""
        loader_data = self.data["loaders"][name]
        document = copy.copy(self)
        document.loader = name
        document.loader_keys = set(loader_data)
        if "loaders" in loader_data:
            raise document.error(["loaders"], "cannot be nested. Move these to the top level.")
        document.data = {"name": name} | self.data | loader_data | {"loaders": {}}
        return document

    # Paths.

    def with_variables(self, text: str, keys: Keys) -> str:
        """Replaces each `${NAME}` in the text at these keys by its value in the environment."""
        for name in VARIABLE.findall(text):
            if not os.environ.get(name):
                raise self.error(keys, f"${{{name}}} is not set. Export it, on every host.")
        return VARIABLE.sub(lambda match: os.environ[match[1]], text)

    def beside(self, path: str) -> str:
        """Makes a local path absolute, counting from the file's folder."""
        if is_url(path):
            return path
        return os.path.join(self.folder, os.path.expanduser(path))

    def resolve_path(self, written: str, keys: Keys) -> str:
        """Gives the path or URL that the text at these keys stands for."""
        return self.beside(self.with_variables(written, keys))

    # Errors.

    def error(self, keys: Sequence[str | int], message: str) -> ConfigError:
        """Makes an error that names the file, the line and the key."""
        keys = tuple(keys)
        if self.loader and not self._is_loaders_own(keys):
            message = f"{message} (For the loader {self.loader!r}.)"
        name = ""
        for key in self._as_in_file(keys):
            name += f"[{key}]" if isinstance(key, int) else f".{key}"
        text = f"{shortened(self._place_of(keys))}: {shortened(name.removeprefix('.'))}: {message}"
        return ConfigError(shortened(text, 700))

    @contextlib.contextmanager
    def advising(self, keys: Keys, accepted: Collection[str]) -> Iterator[None]:
        """Adds a note to an error that is raised inside, on how to follow its advice in YAML.

        Errors give their advice in Python, such as `special="text"`. The note respells each such
        argument that is `accepted` by the mapping at `keys`. It decides nothing else.
        """
        try:
            yield
        except HostGlobalError as error:
            spellings = [
                f"`{name}: {_YAML_WORDS.get(value, value)}`"
                for name, value in _PYTHON_ARGUMENT.findall(str(error))
                if name in accepted
            ]
            if spellings:
                listed = ", ".join(dict.fromkeys(spellings))
                error.add_note(f"(In YAML that is {listed}, {self._where_to_add(keys)}.)")
            raise

    def may_be_secret(self, keys: Keys) -> bool:
        """Whether the value at these keys is an option of a store, or comes from an override."""
        return "stores" in keys[:3] or self._place_of(keys).startswith(_OVERRIDE)

    def _where_to_add(self, keys: Keys) -> str:
        """Says where the mapping at these keys is, as a phrase."""
        if keys:
            return f"in the mapping at {self._place_of(keys)}"
        if self.loader:
            return f"in the loader {self.loader!r} of {self.path}"
        return f"at the top level of {self.path}"

    def _is_loaders_own(self, keys: Keys) -> bool:
        return bool(keys) and keys[0] in self.loader_keys

    def _as_in_file(self, keys: Keys) -> Keys:
        """Gives the keys as the file has them, where a loader's own are under `loaders`."""
        if self._is_loaders_own(keys):
            return ("loaders", self.loader, *keys)
        return keys

    def _place_of(self, keys: Keys) -> str:
        """Gives the line or the override of these keys, or else of the nearest above them."""
        keys = self._as_in_file(keys)
        for depth in range(len(keys), 0, -1):
            if keys[:depth] in self._places:
                return self._places[keys[:depth]]
        return f"{self.path}:1"


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(raw) > MOST_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB. Is it really a configuration file?")

    try:
        # YAML has JSON's rules for telling UTF-8, UTF-16 and UTF-32 apart. PyYAML knows only some.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ConfigError(
            f"{path}:{line}: the byte {raw[error.start]:#x} is not valid here. "
            "Save the file with the encoding UTF-8."
        ) from None
    return text.rstrip("\x1a\0")  # DOS's end-of-file mark, or padding
