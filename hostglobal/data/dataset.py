"""`Reader`: all that the loader knows of where examples come from."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError, printable, suggest
from hostglobal.data.examples.columns import Column, columns_in, paths_in, value_in
from hostglobal.data.examples.containers import Columns, Deferred, one_by_one
from hostglobal.data.examples.digests import RowDigests, joined_row_digests
from hostglobal.data.stored_tokens import StoredTokens
from hostglobal.io.cache.blocks import BlockCache, BlockSet
from hostglobal.io.storage.files import File

_READ_AT_ONCE = 256

Lookup = Callable[[np.ndarray], list[Any]]  # from indices, to a tuple of some columns for each


class Shard(NamedTuple):
    """Consecutive examples that come from one file. A source without files is one shard."""

    examples: int
    file: str | None = None  # its name
    key: Any = None  # JSON that changes when the examples do; None if nothing shows that
    first_record: int = 0
    # Columns whose values equal those that release 0.1 gave, but print otherwise: it sorted their
    # keys, or made 3.0 of 3. What is cached from their text needs another key than it had then.
    respelled: tuple[str, ...] = ()
    fills_nulls: bool | None = None  # as a `Layout` has it, where that differs between shards


def respelled_in(shards: Iterable[Shard]) -> tuple[str, ...]:
    """The `respelled` columns of a shard that draws on all of these."""
    return tuple(sorted({column for shard in shards for column in shard.respelled}))


def shards_of(files: Sequence[File], counts: Sequence[int], how: Any = None) -> list[Shard]:
    """`how` is JSON of the way in which they are read, if another way would give other values."""
    keys = (file.stamp if how is None else [file.stamp, how] for file in files)
    return [Shard(count, file.name, key) for file, count, key in zip(files, counts, keys)]


def _unknown() -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Identity:
    """What tells one source from another. Hosts compare the digests, and saved states have them."""

    metadata_digest: str | None = None  # of columns, sizes and the like; it reads no example
    content_digest: Callable[[], str | None] = _unknown  # of some whole examples
    selection_digest: Callable[[], str | None] = _unknown  # of which examples a wrapper picks
    tokenizer: Any = None  # which made its tokens, if that is known
    documents_digest: str | None = None  # of what it packs, however that is packed
    is_anonymous: bool = False  # it draws on a source that has no metadata digest
    has_unsampled_class: bool = False  # it draws on a user's class that has no fingerprint
    # Arguments whose defaults have changed since a release, each as it spells the earlier rule,
    # such as `bos=None`. They are in no digest: the error for a state that does not fit lists them.
    earlier_defaults: tuple[str, ...] = ()
    # Of rows from all over its files, where `content_digest` has only the first rows of each.
    row_digests: Callable[[], RowDigests] = dict

    def derived(self, how: Any) -> "Identity":
        """That of a view, which `how` tells from others. It is JSON-able."""
        return dataclasses.replace(
            self,
            metadata_digest=digest_of([self.metadata_digest, how]),
            documents_digest=self.documents_digest and digest_of([self.documents_digest, how]),
            is_anonymous=self.is_anonymous or self.metadata_digest is None,
        )

    @staticmethod
    def of_all(how: str, parts: Sequence[tuple[int, "Identity"]]) -> "Identity":
        """That of a view of several sources, each of which has a length."""
        every = [each for _, each in parts]

        def together(digests: list[str | None]) -> str | None:
            return digest_of(digests) if any(digests) else None

        # A tokenizer that adds tokens to another's can stand for both.
        tokenizers = {x.tokenizer.digest: x.tokenizer for x in every if x.tokenizer is not None}
        tokenizer = next(iter(tokenizers.values()), None)
        if len(tokenizers) > 1:
            tokenizer = max(tokenizers.values(), key=lambda each: len(each.vocabulary))

        return Identity(
            digest_of([how, [[length, each.metadata_digest] for length, each in parts]]),
            lambda: together([each.content_digest() for each in every]),
            lambda: together([each.selection_digest() for each in every]),
            tokenizer,
            has_unsampled_class=any(each.has_unsampled_class for each in every),
            is_anonymous=any(each.is_anonymous or each.metadata_digest is None for each in every),
            earlier_defaults=tuple(sorted({x for each in every for x in each.earlier_defaults})),
            row_digests=lambda: joined_row_digests([each.row_digests() for each in every]),
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a source's examples lie, and what it costs to read them."""

    shards: Sequence[Shard]
    files: Sequence[File] = ()
    columns: Sequence[str] | None = None  # its examples' keys, if they can be chosen
    text_columns: Sequence[str] = ()  # of the text behind its tokens; views may name them too
    endless: bool = False  # then its length is only a bound, and it has no epochs
    is_in_memory: bool = False  # so that examples are cheaper to send to workers than the source is
    remote_bytes: int = 0  # of its files, if each fetch waits for a store; any thread may fetch
    blocks: BlockCache | BlockSet | None = None  # if it can only be read a block at a time
    block_rows: np.ndarray | None = None  # the examples in each unit of a shuffle by blocks
    block_spread: int = 1  # how many of `blocks` one of those units draws on
    refuses_blocks: str = ""  # the reason, if a shuffle by blocks would be a poor one
    token_count: int | None = None  # exact, and without padding; None if that is not known
    fills_nulls: bool = False  # a dict's absent keys come as None, as they do from Arrow
    # The keys down to each value that is stored as JSON, and so has its nulls as they were written.
    json_paths: frozenset[tuple[str, ...]] = frozenset()
    options: Any = None  # JSON of how it was opened, where its shards' keys do not show that
    # What `split` must know, so that no data lands on two sides.
    splits: frozenset[tuple[str | None, int]] = frozenset()  # each `by` and seed it is a side of
    shares_data: str = ""  # what its examples are, if one record may be in several
    has_repeats: bool = False  # a select may have taken an example twice
    # The functions of maps that run when it is read, and that its shards' keys rely on.
    versioned_maps: tuple[Any, ...] = ()

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The index of each shard's first example, and then the length."""
        return np.cumsum([0, *(shard.examples for shard in self.shards)])

    @functools.cached_property
    def filled_shards(self) -> list[int]:
        """The numbers of the shards that have examples."""
        return [number for number, shard in enumerate(self.shards) if shard.examples]

    @functools.cached_property
    def block_starts(self) -> np.ndarray:
        """The index of the first example in each of `block_rows`."""
        assert self.block_rows is not None
        starts: np.ndarray = np.cumsum(self.block_rows) - self.block_rows
        return starts

    def block_cuts(self, shard: int) -> list[int] | None:
        """The numbers of the examples with which a shard's blocks start."""
        if self.block_rows is None:
            return None
        start, stop = self.starts[shard : shard + 2]
        first, last = self.block_starts.searchsorted([start, stop])
        return list((self.block_starts[first:last] - start).tolist())

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each example's shard, and its own number within that."""
        shards = self.starts.searchsorted(indices, side="right") - 1
        return shards, indices - self.starts[shards]

    def places(self, indices: np.ndarray) -> list[tuple[int, int]]:
        """The same, as pairs."""
        return list(zip(*(each.tolist() for each in self.locate(indices))))


class Input(NamedTuple):
    """Examples of another reader, from which some of a view's are made, one from each."""

    reader: "Reader"
    indices: np.ndarray  # in that reader
    places: np.ndarray | slice = slice(None)  # which of the view's examples they go into


class Reader(abc.ABC):
    """Examples by index. Whatever it hands over is the caller's, to keep or to write to."""

    layout: Layout
    tokens: StoredTokens | None = None  # for `Pack`, from a reader that has the ability

    @property
    @abc.abstractmethod
    def identity(self) -> Identity: ...

    def __len__(self) -> int:
        return int(self.layout.starts[-1])

    @abc.abstractmethod
    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        """The examples at these indices, each as it is in its epoch. It is called once a step."""

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        """Says what a later step will fetch. It never waits."""
        if isinstance(self.layout.blocks, BlockCache):
            self.layout.blocks.expect(indices)

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        """The records that each example is made from, as `describe` gives them."""
        shards = self.layout.shards
        return [
            [{"file": shards[shard].file, "record": shards[shard].first_record + number}]
            for shard, number in self.layout.places(indices)
        ]

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        """The inverse of `origins`: the examples that have a record in them."""
        found = [
            start + record - shard.first_record
            for shard, start in zip(self.layout.shards, self.layout.starts.tolist())
            if shard.file == file and 0 <= record - shard.first_record < shard.examples
        ]
        return np.array(found, np.int64)

    def inputs(self, indices: np.ndarray) -> list[Input]:
        """The examples of other readers that these are made from, one step back.

        It names all such readers, even for no indices. A reader of files or of memory has none,
        and nor has one whose examples share data.
        """
        return []

    def token_lengths(self, shard: int) -> np.ndarray | None:
        """What each example of a shard adds to `layout.token_count`, or None if that is unknown."""
        return None if self.tokens is None else self.tokens.documents(shard)[1]

    # For what is made from a reader. Each works by `fetch`, unless the reader has a faster way.

    def stream(self, shard: int, columns: Sequence[str]) -> Iterator[Any]:
        """A shard's examples in order, in little memory. They need only have `columns`, if any."""
        start, stop = self.layout.starts[shard : shard + 2].tolist()
        for first in range(start, stop, _READ_AT_ONCE):
            yield from examples_at(self, np.arange(first, min(first + _READ_AT_ONCE, stop)))

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        """All of a shard's values for some columns. The shard is not empty."""
        return columns_in(self.stream(shard, ()), names)

    def lookup(self, names: Sequence[str]) -> Lookup:
        """A way to read some columns of any examples. Making it may fill the cache."""
        return functools.partial(_look_up, self, names)


def column_names(reader: Reader) -> list[str]:
    """Those that it states, or else the keys of its first example."""
    if reader.layout.columns is not None:
        return list(reader.layout.columns)
    (first,) = examples_at(reader, np.array([0]))
    return [key for key in first if isinstance(key, str)] if isinstance(first, Mapping) else []


def record_name(reader: Reader, shard: int, number: int) -> str:
    """What errors call an example: its original file and record."""
    first = reader.origins(np.array([reader.layout.starts[shard] + number]))[0][0]
    if first["file"] is None:
        return f"example {first['record']}"
    return f"record {first['record']} of {printable(first['file'])}"


def kept_values(
    reader: Reader, names: Sequence[str], example: Any, place: tuple[int, int]
) -> tuple[Any, ...]:
    try:
        return tuple(value_in(example, name) for name in names)
    except KeyError as error:
        raise SourceError(
            f"keep names {error}, but {record_name(reader, *place)} has no such column. "
            + suggest(error.args[0], paths_in(example))
        ) from None


def _look_up(reader: Reader, names: Sequence[str], indices: np.ndarray) -> list[Any]:
    found = zip(examples_at(reader, indices), reader.layout.places(indices))
    return [kept_values(reader, names, example, place) for example, place in found]


def examples_at(reader: Reader, indices: np.ndarray) -> list[Any]:
    try:
        return one_by_one(reader.fetch(indices, np.zeros_like(indices)).part(0, len(indices)))
    except Exception as error:
        if (row := vars(error).pop("failed_row", None)) is not None:
            error.add_note(
                f"(while reading {record_name(reader, *reader.layout.places(indices)[row])})"
            )
        raise
