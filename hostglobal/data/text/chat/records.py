"""A shard's records, whose columns have the values that were written, whatever the format.

A `Record` is one example, and `ShardRecords` knows the two things that only all the records of a
file can show. No other file has a say, so that a file's tokens depend on nothing else.

The first is whether a column's JSON text is messages. An answer to "write a conversation as JSON"
has the same characters as a stored conversation, so the text alone cannot say which it is. Its
column can: by its name, or else by what the column has in the other records.

The second is what Arrow's structs have done to JSON. A struct has every key that any record has,
and a null where a record has none. When pandas reads one, it also makes floats of the integers
under a key that has such a null. Both would be printed in a tool call's arguments, so both are
undone, and a record then gives the same tokens from any format.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import suggest
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import paths_in, top_key, value_in
from hostglobal.data.text.chat.messages import is_filled, is_plain_text
from hostglobal.data.text.findings import UnusableRecordError

# Columns that are used wherever a record has them.
SYSTEM = "system"
SYSTEM_NAMES = (SYSTEM, "system_prompt", "system_message")
TOOLS = "tools"
FUNCTIONS = "functions"  # OpenAI's older name for the schemas of tools
VARIABLES = "chat_template_kwargs"
IMPLIED_COLUMNS = (*SYSTEM_NAMES, TOOLS, FUNCTIONS, VARIABLES)

# By which a JSON object is known for a message.
_SPEAKER_KEYS = ("role", "from")
_USUAL_SPEAKERS = ("system", "user", "assistant", "human", "gpt")
_SPEECH_KEYS = ("content", "value", "tool_calls", "function_call")

_EXACT_BELOW = 2**53  # a float holds every integer under this

# The keys that lead from a record down to a value. Lists on the way add nothing to it.
Path = tuple[str, ...]


class TextCounts(NamedTuple):
    """How many of a column's texts are of each kind. Broken JSON is of neither."""

    conversations: int
    plain_texts: int


class ShardRecords:
    """The records of one shard, and what can be told only from all of them.

    Args:
      shard: The shard of the source.
      columns: The names that the user gave. An example that is no dict is the first one's value.
    """

    def __init__(self, shard: Shard[Dataset], columns: Sequence[str]) -> None:
        self._shard = shard
        self._first_column = columns[0]
        self.stated_columns = shard.dataset.schema.columns or ()
        self._json_paths = shard.json_paths
        self.fills_nulls = shard.fills_nulls

        # Only these columns are read, if the dataset states its own. Otherwise all are.
        keys = [top_key(name, self.stated_columns) for name in (*columns, *IMPLIED_COLUMNS)]
        self._keys_to_read = [key for key in dict.fromkeys(keys) if key]

        # Each of these costs a pass over the shard, which is made only if a record needs it.
        self.any_has = functools.cache(self._any_has)
        self.text_counts = functools.cache(self._text_counts)
        self.filled = functools.cache(self._filled)

    def __iter__(self) -> Iterator["Record"]:
        for number, example in enumerate(self._examples()):
            yield Record(example, number, self)

    def as_written(self, value: Any, name: str) -> Any:
        """The value of a column, without what a struct or pandas did to it."""
        if isinstance(value, float) and math.isnan(value):  # how pandas says null
            return None
        lists = value.values() if type(value) is dict else [value]
        is_from_pandas = any(map(_is_list_from_pandas, lists))
        if not self.fills_nulls and not is_from_pandas:
            return value

        path = tuple(name.split("."))
        value = _without_filled_nulls(value, path, self._json_paths)
        if is_from_pandas:
            value = _with_integers(value, path, self._was_widened)
        return value

    def _examples(self) -> Iterator[Mapping[str, Any]]:
        for example in self._shard.stream(self._keys_to_read):
            is_dict = type(example) is dict or isinstance(example, Mapping)
            yield example if is_dict else {self._first_column: example}

    def _any_has(self, name: str) -> bool:
        """Whether some record has that column. If none does, its name is misspelt."""
        if self.stated_columns and top_key(name, self.stated_columns) is None:
            return False
        return any(True for _ in self._values(name))

    def _filled(self, key: str) -> list[bool]:
        """For each record, whether it has something under a stated key that is not read with it."""
        return [is_filled(example.get(key)) for example in self._shard.stream([key])]

    def _text_counts(self, name: str) -> TextCounts:
        return _count_texts(self._values(name))

    def _values(self, name: str) -> Iterator[Any]:
        """A column's value in each record that has it."""
        for example in self._examples():
            try:
                yield value_in(example, name)
            except KeyError:
                continue

    def _was_widened(self, path: Path) -> bool:
        return path in self._widened_paths

    @functools.cached_property
    def _widened_paths(self) -> set[Path]:
        return _widened_paths(self._examples())


class Record:
    """One conversation's or one pair's columns."""

    def __init__(self, example: Mapping[str, Any], number: int, records: ShardRecords) -> None:
        self.example = example
        self._number = number
        self._records = records

    def column(self, name: str, *, is_optional: bool = False) -> Any:
        """The value of a column that the user named, or None for a null.

        An optional column may be absent from this record, as it is null in a table.
        """
        try:
            value = value_in(self.example, name)
        except KeyError:
            if is_optional and self._records.any_has(name):
                return None
            choices = suggest(name, self.column_names())
            if name == "messages" and "conversations" in self.column_names():
                choices = 'Did you mean "conversations"?'  # as ShareGPT and LLaVA call it
            raise UnusableRecordError.of_missing_column(
                name, f"{choices} If records have another name for it, pass that name instead."
            ) from None
        return self._records.as_written(value, name)

    def get(self, key: str) -> Any:
        """The value of a column that no record needs to have, or None."""
        value = self.example.get(key)
        return None if value is None else self._records.as_written(value, key)

    def has_any(self, keys: frozenset[str]) -> bool:
        """Whether it has one of these columns, be that read or not."""
        return not keys.isdisjoint(self._records.stated_columns or self.example)

    def is_filled(self, key: str) -> bool:
        """Whether a column has more than a null or an empty value, be that read or not."""
        if key in self.example:
            return is_filled(self.example[key])
        return key in self._records.stated_columns and self._records.filled(key)[self._number]

    def text_counts(self, name: str) -> TextCounts:
        """Which kinds of text a column has, in all the records of this one's shard."""
        return self._records.text_counts(name)

    def column_names(self) -> list[str]:
        """The names that an error can offer, which include the columns that were not read."""
        return list(dict.fromkeys([*self._records.stated_columns, *paths_in(self.example)]))


# Telling messages as JSON from plain text.


def _count_texts(values: Iterable[Any]) -> TextCounts:
    """Sorts the values of one column. Those that are empty, or are no text, say nothing."""
    conversations = 0
    plain_texts = 0
    for value in values:
        if not isinstance(value, str | bytes) or not value.strip():
            continue
        # Bytes that are no UTF-8 make their own record bad, and no other.
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if is_plain_text(text):
            plain_texts += 1
        elif _is_conversation(text):
            conversations += 1
    return TextCounts(conversations, plain_texts)


def _is_conversation(text: str) -> bool:
    """Whether a text that starts as a list of objects is JSON, and starts with a message."""
    try:
        first = json.loads(text)[0]
    except (ValueError, RecursionError):
        return False
    speakers = [first[key] for key in _SPEAKER_KEYS if key in first]
    # Messages whose text has an unknown key must be refused, and not be trained on as text.
    if any(speaker in _USUAL_SPEAKERS for speaker in speakers):
        return True
    return bool(speakers) and any(key in first for key in _SPEECH_KEYS)


# Undoing what structs and pandas do.


def _is_list_from_pandas(value: Any) -> bool:
    """Whether `value` is what pandas makes of an Arrow list of structs or of texts."""
    return type(value) is np.ndarray and value.dtype.hasobject and value.ndim > 0


def _without_filled_nulls(value: Any, path: Path, json_paths: frozenset[Path]) -> Any:
    """`value` without the keys that are null. What is stored as JSON, at `json_paths`, stays."""
    if path in json_paths:
        return value
    if type(value) is list or _is_list_from_pandas(value):
        return [_without_filled_nulls(item, path, json_paths) for item in value]
    if type(value) is not dict:
        return value

    present = {}
    for key, item in value.items():
        if type(item) is str:  # as most are, which then cost no call
            present[key] = item
        elif item is not None:
            present[key] = _without_filled_nulls(item, (*path, key), json_paths)
    return present


def _with_integers(value: Any, path: Path, was_widened: Callable[[Path], bool]) -> Any:
    """`value` with an integer for each float that pandas made of one."""
    if type(value) is dict:
        return {key: _with_integers(item, (*path, key), was_widened) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_with_integers(item, path, was_widened) for item in value]
    if not isinstance(value, float) or not value.is_integer() or not was_widened(path):
        return value

    if abs(value) >= _EXACT_BELOW:
        raise UnusableRecordError.of_record(
            f"has {value!r} in {'.'.join(path)!r}, which pandas may have rounded. Pass the "
            "Parquet file or the Arrow table itself."
        )
    return int(value)


def _widened_paths(examples: Iterable[Any]) -> set[Path]:
    """The paths whose integers pandas made floats: all their values are whole, and one is null."""
    nulls: set[Path] = set()
    whole: set[Path] = set()
    fractional: set[Path] = set()

    def visit(value: Any, path: Path) -> None:
        if value is None:
            nulls.add(path)
        elif isinstance(value, float):
            paths = whole if value.is_integer() else fractional
            paths.add(path)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                visit(item, (*path, key))
        elif isinstance(value, list | np.ndarray) and np.iterable(value):
            for item in value:
                if item is not None:
                    visit(item, path)

    for example in examples:
        visit(example, ())

    # A struct that is null has a null under each of its keys.
    return {path for path in whole - fractional if path in nulls or path[:-1] in nulls}
