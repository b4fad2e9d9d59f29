"""Reads YAML text into dicts, lists and strings, and notes the line of each.

PyYAML composes a tree of nodes, and `_Reader` turns that into data. No tag ever builds an object.
Scalars stay text, for the schema to convert: `no` can name an axis, `010` is ten and `1e3` is a
number, whatever YAML 1.1 makes of them.
"""

import re
import unicodedata
from typing import Any

import yaml

from hostglobal.base.errors import ConfigError

MOST_BYTES = 1 << 20
MOST_DEPTH = 32
_MOST_CHARACTERS = 4096  # in one value; no path is longer
_MOST_NODES = 10_000  # with aliases expanded

NUMBER_OR_FLAG = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|true|false|yes|no|on|off", re.IGNORECASE)

Keys = tuple[str | int, ...]  # those that lead from the top of the data to one value
Places = dict[Keys, str]  # where each value was written, such as "run.yaml:7"

_NULLS = ("~", "null", "Null", "NULL")
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")
}
# What a word processor or a web page puts in place of plain spaces, quotes and minus signs.
_LOOKALIKES = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff\u2018\u2019\u201c\u201d\u2212]")

_TOO_DEEP = f"nested more than {MOST_DEPTH} deep. Flatten it."
_QUOTE_OPERATOR = 'Put an operator in quotes, as in [score, ">=", 3].'
# For a syntax error: a pattern to look for in the lines before it, and the advice if it is there.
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


def read_yaml(text: str, origin: str) -> tuple[Any, Places]:
    """Gives the data in some YAML, and the place of each value. `origin` is the text's name."""
    reader = _Reader(origin)
    data = None
    for root in _documents_in(text, origin):
        value = reader.read(root, ())
        if data and value:
            raise _error(origin, root.start_mark, "a second document. Remove the ---.")
        data = data or value
    return data, reader.places


def shortened(text: str, most: int = 250) -> str:
    """Cuts the middle out of a long message. Its place is at the start, and its fix at the end."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} ... {text[-most // 2 :]}"


def _documents_in(text: str, origin: str) -> list[yaml.Node]:
    """Gives the root node of each document in the text."""
    roots = []
    try:
        composer = _Composer(text, origin)
        while composer.check_node():
            roots.append(composer.get_node())
    except RecursionError:
        raise ConfigError(f"{shortened(origin)}:1: {_TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise _error(origin, mark, _about_syntax(error, text, mark)) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        message = f"{origin}:{line}: found a control character. Save it as plain text."
        raise ConfigError(message) from None
    return roots  # type: ignore[return-value]


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """PyYAML's composer, on libyaml's parser if there is one, which also takes tabs within a line.

    The composer in C would overflow the stack on deep nesting, where this one raises.
    """

    def __init__(self, text: str, origin: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text)
        self.check_event = parser.check_event
        self.peek_event = parser.peek_event
        self.get_event = parser.get_event
        self._origin = origin

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        name = event.anchor
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(name, None)  # YAML lets a name be used again, and PyYAML does not
        elif name not in self.anchors or self.anchors[name].end_mark is None:  # or it is within it
            problem = f"*{name} has no &{name} above it. Quote it if it is text."
            raise _error(self._origin, event.start_mark, problem)
        return super().compose_node(parent, index)


class _Reader:
    """Turns nodes into data. Each alias becomes a copy, and counts towards the limits again."""

    def __init__(self, origin: str) -> None:
        self.places: Places = {}
        self._origin = origin
        self._node_count = 0
        self._character_count = 0

    def read(self, node: yaml.Node, keys: Keys) -> Any:
        self._check_limits(node, depth=len(keys))
        if node.tag in ("!=", "!=,"):
            raise self._error(node, f"YAML takes != for a tag. {_QUOTE_OPERATOR}")
        if node.tag not in _PLAIN_TAGS:
            raise self._error(node, f"the tag {node.tag} is not allowed. Write plain values.")

        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return self._sequence(node, keys)
        return self._mapping(node, keys)

    def _scalar(self, node: yaml.ScalarNode) -> str | None:
        text: str = node.value
        if len(text) > _MOST_CHARACTERS:
            raise self._error(
                node,
                f"{text[:20]!r}... has {len(text):,} characters, but the most is "
                f"{_MOST_CHARACTERS:,}. Is a quote open?",
            )
        if "\0" in text:
            raise self._error(
                node,
                f"{text!r:.80} has a NUL character. Within double quotes, write \\\\0 for "
                "a backslash and a zero.",
            )

        is_quoted = bool(node.style)
        if is_quoted:
            return _Quoted(text) if NUMBER_OR_FLAG.fullmatch(text) else text
        lookalike = _LOOKALIKES.search(text)
        if lookalike:
            raise self._error(node, _about_lookalike(lookalike.group()))
        return None if text in _NULLS else text

    def _sequence(self, node: yaml.Node, keys: Keys) -> list[Any]:
        items = []
        for number, item_node in enumerate(node.value):
            self._note_place(item_node, (*keys, number))
            items.append(self.read(item_node, (*keys, number)))
        return items

    def _mapping(self, node: yaml.Node, keys: Keys) -> dict[str, Any]:
        written: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = self.read(key_node, (*keys, ""))
            if not isinstance(key, str):
                raise self._error(key_node, f"a key must be a name, not {key!r}.")
            if key in written:
                name = ".".join(map(str, (*keys, key)))
                first_line = self.places[(*keys, key)].rpartition(":")[2]
                raise self._error(
                    key_node, f"{name}: repeats the key on line {first_line}. Keep one of them."
                )
            self._note_place(key_node, (*keys, key))
            written[key] = self.read(value_node, (*keys, key))

        # `<<` merges other mappings in. An earlier one wins, and a written key wins over all.
        bases = written.pop("<<", [])
        merged: dict[str, Any] = {}
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            if not isinstance(base, dict):
                raise ConfigError(f"{self.places[(*keys, '<<')]}: << merges only mappings.")
            merged |= base
        return merged | written

    def _check_limits(self, node: yaml.Node, depth: int) -> None:
        """Counts one more node. Aliases of aliases could make a small file fill all memory."""
        self._node_count += 1
        if isinstance(node, yaml.ScalarNode):
            self._character_count += len(node.value)

        if depth > MOST_DEPTH:
            raise self._error(node, _TOO_DEEP)
        if self._character_count > MOST_BYTES:
            raise self._error(node, "more than 1 MiB of text, with aliases expanded. Use a glob.")
        if self._node_count > _MOST_NODES:
            raise self._error(
                node,
                f"more than {_MOST_NODES:,} values, with aliases expanded. Use a glob or fewer.",
            )

    def _note_place(self, node: yaml.Node, keys: Keys) -> None:
        self.places[keys] = f"{self._origin}:{node.start_mark.line + 1}"

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return _error(self._origin, node.start_mark, message)


def _error(origin: str, mark: Any, message: str) -> ConfigError:
    place = f"{origin}:{mark.line + 1}"
    return ConfigError(f"{shortened(place)}: {shortened(message, 500)}")


def _about_syntax(error: yaml.MarkedYAMLError, text: str, mark: Any) -> str:
    """Words a syntax error, and guesses at its cause from its line and the one before."""
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit too
        return _TOO_DEEP
    lines = "\n".join(text.splitlines()[max(0, mark.line - 1) : mark.line + 1])
    lookalike = _LOOKALIKES.search(lines)
    if lookalike:
        return _about_lookalike(lookalike.group())

    problem = f"not valid YAML: {error.problem}"
    if error.context:
        problem += f" {error.context}"
    if error.context_mark is not None and error.context_mark.line != mark.line:
        problem += f" from line {error.context_mark.line + 1}"
    for pattern, hint in _HINTS:
        if re.search(pattern, lines[:2000], re.MULTILINE):
            return f"{problem}. {hint}"
    return f"{problem}. Check the indentation, brackets and quotes."


def _about_lookalike(character: str) -> str:
    return (
        f"found a {unicodedata.name(character).lower()} (U+{ord(character):04X}). "
        "Retype it in plain text, or put the value in quotes if it is meant."
    )
