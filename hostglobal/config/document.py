"""Reads YAML into plain data that remembers its lines.

Scalars stay text, for the schema to convert: `no` can name an axis, `010` is ten and `1e3` is a
number, whatever YAML 1.1 makes of them. No tag ever builds an object.
"""

import codecs
import copy
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from hostglobal.base.errors import ConfigError

MOST_BYTES = 1 << 20
MOST_DEPTH = 32
MOST_CHARACTERS = 4096  # in one value; no path is longer
MOST_NODES = 10_000  # with aliases expanded

NUMBER_OR_FLAG = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|true|false|yes|no|on|off", re.IGNORECASE)

Keys = tuple[str | int, ...]
_SET = "--set "  # starts the place of an override
_TOO_DEEP = f"nested more than {MOST_DEPTH} deep. Flatten it."
_NULLS = ("~", "null", "Null", "NULL")
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool", "null", "map", "seq")
}
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What a word processor or a web page puts in place of plain spaces, quotes and minus signs.
_LOOKALIKES = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff\u2018\u2019\u201c\u201d\u2212]")
_QUOTE_OPERATOR = 'Put an operator in quotes, as in [score, ">=", 3].'
_HINTS = (
    (r",\s*(>=?|!=)\s*,", _QUOTE_OPERATOR),
    (r"(^|[\s{,])\*\s*:", 'Put the key * in quotes: "*".'),
    (r"[\s\[]\*\W", "Put a pattern that starts with * in quotes."),
    (r"^```", "Remove the Markdown fence, ```."),
    (r"\t", "Use spaces, not tabs."),
    (r'"[^"]*\\', "A backslash escapes within double quotes; use / or single quotes."),
    (r"^\s*\w+(:\S|\s*=)", "Write `key: value`, with a space after the colon."),
)


class _Quoted(str):
    """Text that would be a number or a flag, but for its quotes."""


class Document:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.absolute().parent
        self.loader, self.own_keys = "", set[str]()
        self.data, self._places = _Builder(_read_text(path), str(path)).build()
        if not isinstance(self.data, dict) or not self.data:
            raise ConfigError(
                f"{path}:1: found no settings. Write each as `key: value`, such as "
                "`mesh: {data: -1}`, with a space after the colon."
            )

    def override(self, assignment: str) -> None:
        """Applies `a.b=value`, where the value is YAML. It may be secret, so no error quotes it."""
        name, equals, text = assignment.partition("=")
        keys = tuple(name.strip().split("."))
        if not equals:  # so we cannot tell where the key ends
            start = re.split(r"[^\w.]", name.strip())[0]
            raise ConfigError(f"{_SET}{_short(start)}...: write key=value, such as mesh.data=4.")
        origin = _SET + _short(name.strip())
        if "" in keys or len(keys) > MOST_DEPTH or len(text) > MOST_BYTES:
            raise ConfigError(f"{origin}: write key=value, such as mesh.data=4.")

        node = self.data
        for depth, key in enumerate(keys[:-1], start=1):
            self._places.setdefault(keys[:depth], origin)
            child = node.get(key, {})
            if not isinstance(child, dict):
                raise ConfigError(f"{origin}: {key} is not a mapping. Set the whole of it.")
            node[key] = dict(child)  # a copy, since an alias may share it
            node = node[key]
        try:
            node[keys[-1]], _ = _Builder(text, origin).build()
        except ConfigError:
            raise ConfigError(
                f"{origin}: the value is not plain YAML. Check its brackets, and put text that has "
                "punctuation in single quotes, within the shell's own."
            ) from None
        self._places = {k: at for k, at in self._places.items() if k[: len(keys)] != keys}
        self._places[keys] = origin

    def may_be_secret(self, keys: Keys) -> bool:
        """Whether the value at these keys is an option of a store, or comes from an override."""
        return "stores" in keys[:3] or self._place_of(self._from_the_top(keys)).startswith(_SET)

    def for_loader(self, name: str) -> "Document":
        """With the keys of one of `loaders` in place of those at the top."""
        own, variant = self.data["loaders"][name], copy.copy(self)
        variant.loader, variant.own_keys = name, set(own)
        if "loaders" in own:
            raise variant.error(["loaders"], "cannot be nested. Move these to the top level.")
        variant.data = {"name": name} | self.data | own | {"loaders": {}}
        return variant

    def error(self, keys: Sequence[str | int], message: str) -> ConfigError:
        """An error that names the file, the line and the key."""
        if self.loader and not (keys and keys[0] in self.own_keys):
            message = f"{message} (For the loader {self.loader!r}.)"
        keys = self._from_the_top(tuple(keys))
        place = self._place_of(keys)
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return ConfigError(
            _short(f"{_short(place)}: {_short(name.removeprefix('.'))}: {message}", 700)
        )

    def where(self, keys: Keys) -> str:
        """Where to add a key to the mapping at these keys, as a phrase."""
        if keys:
            return f"in the mapping at {self._place_of(self._from_the_top(keys))}"
        if self.loader:
            return f"in the loader {self.loader!r} of {self.path}"
        return f"at the top level of {self.path}"

    def _from_the_top(self, keys: Keys) -> Keys:
        """The keys as the file has them, where a loader's own are under `loaders`."""
        if keys and keys[0] in self.own_keys:
            return ("loaders", self.loader, *keys)
        return keys

    def _place_of(self, keys: Keys) -> str:
        """The file and line of these keys, or of the nearest above them; or else their override."""
        for depth in range(len(keys), 0, -1):
            if keys[:depth] in self._places:
                return self._places[keys[:depth]]
        return f"{self.path}:1"


def _short(text: str, most: int = 250) -> str:
    """Without its middle, if it is long. The place is at the start, and the fix at the end."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(raw) > MOST_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB. Is it really a configuration file?")
    encoding = next((name for mark, name in _ENCODINGS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding).rstrip("\x1a\0")  # DOS's end-of-file mark, or padding
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ConfigError(
            f"{path}:{line}: the byte {raw[error.start]:#x} is not valid here. "
            "Save the file with the encoding UTF-8."
        ) from None


class _Builder:
    """Builds data from the parser's events, so that it can stop as soon as a limit is passed."""

    def __init__(self, text: str, origin: str) -> None:
        self._text = text
        self._origin = origin
        self._places: dict[Keys, str] = {}
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}  # value, nodes, text, depth
        self._nodes = self._characters = self._deepest = 0

    def build(self) -> tuple[Any, dict[Keys, str]]:
        data = None
        try:
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
            self._events: Iterator[Any] = yaml.parse(self._text, loader)
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    value = self._node(event, ())
                    if data and value:
                        raise self._error(event.start_mark, "a second document. Remove the ---.")
                    data = data or value
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self._text.encode()[: error.position].count(b"\n") + 1
            message = f"{self._origin}:{line}: found a control character. Save it as plain text."
            raise ConfigError(message) from None
        return data, self._places

    def _node(self, event: Any, keys: Keys) -> Any:
        mark, nodes_before, deepest_before = event.start_mark, self._nodes, self._deepest
        characters_before = self._characters
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    mark,
                    f"*{event.anchor} has no &{event.anchor} above it. Quote it if it is text.",
                )
            value, nodes, characters, depth = self._anchors[event.anchor]
            self._count(mark, nodes, characters, len(keys) + depth)
            return value
        self._deepest = 0
        self._count(mark, 1, len(getattr(event, "value", "")), len(keys))
        if event.tag in ("!=", "!=,"):
            raise self._error(mark, f"YAML takes != for a tag. {_QUOTE_OPERATOR}")
        if event.tag not in (None, "!", *_PLAIN_TAGS):
            raise self._error(mark, f"the tag {event.tag} is not allowed. Write plain values.")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                self._places[(*keys, len(value))] = self._place(item.start_mark)
                value.append(self._node(item, (*keys, len(value))))
        else:
            value = self._mapping(keys)
        if event.anchor:
            self._anchors[event.anchor] = (
                value,
                self._nodes - nodes_before,
                self._characters - characters_before,
                self._deepest - len(keys),
            )
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _scalar(self, event: Any) -> str | None:
        if len(event.value) > MOST_CHARACTERS:
            found = f"{event.value[:20]!r}... has {len(event.value):,} characters"
            raise self._error(
                event.start_mark, f"{found}, but the most is {MOST_CHARACTERS:,}. Is a quote open?"
            )
        if "\0" in event.value:
            raise self._error(
                event.start_mark,
                f"{event.value!r:.80} has a NUL character. Within double quotes, write \\\\0 for "
                "a backslash and a zero.",
            )
        if not event.style and (odd := _LOOKALIKES.search(event.value)):
            raise self._error(event.start_mark, _retype(odd.group()))
        if event.style and NUMBER_OR_FLAG.fullmatch(event.value):
            return _Quoted(event.value)
        return None if not event.style and event.value in _NULLS else str(event.value)

    def _mapping(self, keys: Keys) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, (*keys, ""))
            if not isinstance(key, str):
                raise self._error(event.start_mark, f"a key must be a name, not {key!r}.")
            if key in own:
                name = ".".join(map(str, (*keys, key)))
                first = self._places[(*keys, key)].rpartition(":")[2]
                raise self._error(
                    event.start_mark, f"{name}: repeats the key on line {first}. Keep one of them."
                )
            self._places[(*keys, key)] = self._place(event.start_mark)
            own[key] = self._node(next(self._events), (*keys, key))
        bases = own.pop("<<", [])
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            if not isinstance(base, dict):
                raise ConfigError(f"{self._places[(*keys, '<<')]}: << merges only mappings.")
            merged |= base
        return merged | own

    def _count(self, mark: Any, nodes: int, characters: int, depth: int) -> None:
        self._nodes += nodes
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MOST_DEPTH:
            raise self._error(mark, _TOO_DEEP)
        if self._characters > MOST_BYTES:
            raise self._error(mark, "more than 1 MiB of text, with aliases expanded. Use a glob.")
        if self._nodes > MOST_NODES:
            raise self._error(
                mark,
                f"more than {MOST_NODES:,} values, with aliases expanded. Use a glob or fewer.",
            )

    def _place(self, mark: Any) -> str:
        return f"{self._origin}:{mark.line + 1}"

    def _error(self, mark: Any, message: str) -> ConfigError:
        return ConfigError(f"{_short(self._place(mark))}: {_short(message, 500)}")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        mark: Any = error.problem_mark or error.context_mark
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit too
            return self._error(mark, _TOO_DEEP)
        near = "\n".join(self._text.splitlines()[max(0, mark.line - 1) : mark.line + 1])
        hints = [hint for pattern, hint in _HINTS if re.search(pattern, near[:2000], re.MULTILINE)]
        if odd := _LOOKALIKES.search(near):
            return self._error(mark, _retype(odd.group()))
        context = f" {error.context}" if error.context else ""
        if error.context_mark is not None and error.context_mark.line != mark.line:
            context += f" from line {error.context_mark.line + 1}"
        hint = hints[0] if hints else "Check the indentation, brackets and quotes."
        return self._error(mark, f"not valid YAML: {error.problem}{context}. {hint}")


def _retype(character: str) -> str:
    return (
        f"found a {unicodedata.name(character).lower()} (U+{ord(character):04X}). "
        "Retype it in plain text, or put the value in quotes if it is meant."
    )
