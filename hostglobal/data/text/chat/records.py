"""A shard's records, whose columns have the values that were written, whatever the format."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hostglobal.base.errors import suggest
from hostglobal.data.dataset import (
    Dataset,
    Shard,
)
from hostglobal.data.examples.columns import paths_in, top_key, value_in
from hostglobal.data.text.chat import structs
from hostglobal.data.text.chat.json_text import TextCounts, count_texts
from hostglobal.data.text.findings import BadTextError

# Columns that are used wherever a record has them.
SYSTEM = "system"
SYSTEM_NAMES = (SYSTEM, "system_prompt", "system_message")
TOOLS = "tools"
FUNCTIONS = "functions"  # OpenAI's older name for the schemas of tools
VARIABLES = "chat_template_kwargs"
IMPLIED_COLUMNS = (*SYSTEM_NAMES, TOOLS, FUNCTIONS, VARIABLES)


class ShardRecords:
    """The records of one shard, and what can be told only from all of them.

    Args:
      shard: The shard of the source.
      columns: The names that the user gave. An example that is no dict is the first one's value.
    """

    def __init__(self, shard: Shard[Dataset], columns: Sequence[str]) -> None:
        schema = shard.dataset.schema
        self._shard = shard
        self._first_column = columns[0]
        self.stated_columns = schema.columns or ()
        names = [*columns, *IMPLIED_COLUMNS]
        keys = [top_key(name, self.stated_columns) for name in names]
        self._keys = [key for key in dict.fromkeys(keys) if key]

        self._json_paths = schema.json_paths
        self.fills_nulls = shard.fills_nulls
        self.any_has = functools.cache(self._any_has)
        self.text_counts = functools.cache(self._text_counts)

    def __iter__(self) -> Iterator["Record"]:
        for example in self._examples():
            yield Record(example, self)

    def as_written(self, value: Any, name: str) -> Any:
        """The value of a column, without what a struct or pandas did to it."""
        if isinstance(value, float) and math.isnan(value):  # how pandas says null
            return None
        lists = value.values() if type(value) is dict else [value]
        is_from_pandas = any(map(structs.is_list_from_pandas, lists))
        if not self.fills_nulls and not is_from_pandas:
            return value

        path = tuple(name.split("."))
        value = structs.without_filled_nulls(value, path, self._json_paths)
        return structs.with_integers(value, path, self._was_widened) if is_from_pandas else value

    def _examples(self) -> Iterator[Mapping[str, Any]]:
        for example in self._shard.stream(self._keys):
            is_dict = type(example) is dict or isinstance(example, Mapping)
            yield example if is_dict else {self._first_column: example}

    def _any_has(self, name: str) -> bool:
        """Whether some record has that column. If none does, its name is misspelt."""
        if self.stated_columns and top_key(name, self.stated_columns) is None:
            return False
        return any(True for _ in self._values(name))

    def _text_counts(self, name: str) -> TextCounts:
        return count_texts(self._values(name))

    def _values(self, name: str) -> Iterator[Any]:
        """A column's value in each record that has it."""
        for example in self._examples():
            try:
                yield value_in(example, name)
            except KeyError:
                continue

    def _was_widened(self, path: structs.Path) -> bool:
        return path in self._widened_paths

    @functools.cached_property
    def _widened_paths(self) -> set[structs.Path]:
        return structs.widened_paths(self._examples())


class Record:
    """One conversation's or one pair's columns."""

    def __init__(self, example: Mapping[str, Any], shard: ShardRecords) -> None:
        self.example = example
        self._shard = shard

    def column(self, name: str, *, is_optional: bool = False) -> Any:
        """The value of a column that the user named, or None for a null.

        An optional column may be absent from this record, as it is null in a table.
        """
        try:
            value = value_in(self.example, name)
        except KeyError:
            if is_optional and self._shard.any_has(name):
                return None
            choices = suggest(name, self.column_names())
            raise BadTextError.of_record(
                f"has no column {name!r}. {choices} If records have another name for it, pass "
                "that name instead."
            ) from None
        return self._shard.as_written(value, name)

    def get(self, key: str) -> Any:
        """The value of a column that no record needs to have, or None."""
        value = self.example.get(key)
        return None if value is None else self._shard.as_written(value, key)

    def text_counts(self, name: str) -> TextCounts:
        """Which kinds of text a column has, in all the records of this one's shard."""
        return self._shard.text_counts(name)

    def column_names(self) -> list[str]:
        """Those that an error can offer, which include the columns that were not read."""
        return list(dict.fromkeys([*self._shard.stated_columns, *paths_in(self.example)]))
