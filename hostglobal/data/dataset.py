"""`Dataset` and `Shard`: the protocol between everything that has examples and all that reads them.

A dataset is examples by index, cut into shards, with a schema and an identity. There are two ways
to read one:

- `Dataset.fetch` gives the examples at any indices. A loader calls it once a step.
- A `Shard` gives the examples of one file in order. Steps that fill the cache read that way, such
  as a filter or tokenizing.

A dataset is either a `Root` (root.py), which reads files or memory, or a `View` (view.py) of other
datasets. An *index* counts examples within a dataset, and a *number* within a shard.

Whatever a dataset hands over is the caller's, to keep or to write to.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from hostglobal.base.errors import SourceError, printable, suggest
from hostglobal.base.progress import show_sign_of_life
from hostglobal.data.examples.columns import (
    Column,
    column_in_pieces,
    columns_in,
    paths_in,
    value_in,
)
from hostglobal.data.examples.combining import pop_failed_row
from hostglobal.data.examples.containers import Columns, Deferred, one_by_one
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.stored_tokens import StoredTokens
from hostglobal.io.cache.blocks import BlockCache, BlockSet
from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File

_STREAMED_AT_ONCE = 256

Origin = dict[str, Any]  # the `file` and the `record` of an example, as `describe` gives them
Lookup = Callable[[np.ndarray], list[Any]]  # from indices, to a tuple of some columns for each


@dataclasses.dataclass(frozen=True)
class Schema:
    """What is known of a dataset's examples without reading one.

    Attributes:
      columns: An example's keys, or None if they are not known.
      text_columns: For tokens, the columns of the text behind them, which views may name too.
      fills_nulls: Whether a nested dict's absent keys come as None, as they do from Arrow.
      json_paths: The keys down to each value that is stored as JSON, and so has only the nulls that
        were written.
    """

    columns: Sequence[str] | None = None
    text_columns: Sequence[str] = ()
    fills_nulls: bool = False
    json_paths: frozenset[tuple[str, ...]] = frozenset()


@dataclasses.dataclass(frozen=True)
class Storage:
    """Where a dataset's examples lie, which decides how a loader had best read them.

    Attributes:
      files: All that it draws on.
      is_in_memory: Whether it is a list or the like. Workers are then sent its examples, which is
        cheaper than sending them all of it.
      remote_bytes: The size of what it reads, if each fetch waits for a store; otherwise 0. Any
        thread may fetch from such a dataset.
      is_read_by_block: Whether an example costs the decoding of a whole block, such as a row group.
      blocking: JSON that names the way in which its shards are cut into the units of a shuffle by
        blocks, or None if they are not.
      refuses_blocks: The reason, if a shuffle by blocks would be a poor one.
    """

    files: Sequence[File] = ()
    is_in_memory: bool = False
    remote_bytes: int = 0
    is_read_by_block: bool = False
    blocking: Any = None
    refuses_blocks: str = ""


@dataclasses.dataclass(frozen=True)
class BlockLayout:
    """The blocks of a dataset that is read by block.

    Attributes:
      decoded: The blocks of its files, as they are kept in memory.
      rows: The examples in each unit of a shuffle by blocks. None is empty, and none crosses a
        shard. It is None if the dataset has no `Storage.blocking`.
      spread: How many `decoded` blocks one unit draws on, at most.
    """

    decoded: BlockCache | BlockSet
    rows: np.ndarray | None = None
    spread: int = 1

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The index of the first example of each unit."""
        assert self.rows is not None
        return np.asarray(np.cumsum(self.rows) - self.rows)


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """How a packed row is laid out, so that one of its segments can be turned into padding.

    Attributes:
      padding: For each column that has a value for each place, that value where there is no token.
      by_segment: The columns that are lists, with a value for each segment.
      is_deferred: Whether rows come as a `Deferred` whose items are the rows, with images that are
        yet to be read. Those are by segment only in the items, so it is the items that are changed.
    """

    padding: Mapping[str, Any]
    by_segment: Sequence[str]
    is_deferred: bool = False


Records = Mapping[str | None, np.ndarray]  # the numbers of some records, by their file


def one_record(file: str | None, record: int) -> Records:
    # No file has so many records that an int64 could not number them.
    return {file: np.array([min(record, 1 << 62)])}


Owner = TypeVar("Owner", bound="Dataset", covariant=True)


class Shard(Generic[Owner]):
    """The consecutive examples of a dataset that come from one file. It may have none.

    A shard is only a handle on its dataset, made when it is asked for, so a view of 30,000 files
    costs nothing until its shards are used. Each way of reading works through `Dataset.fetch`,
    unless a subclass has a faster one.
    """

    __slots__ = ("dataset", "number")

    def __init__(self, dataset: Owner, number: int) -> None:
        self.dataset = dataset
        self.number = number

    @property
    def examples(self) -> int:
        return self.dataset.counts[self.number]

    @property
    def start(self) -> int:
        """The index of its first example."""
        return int(self.dataset.starts[self.number])

    @property
    def file(self) -> str | None:
        """The name of its file, or None if it has not just one."""
        return None

    @property
    def key(self) -> Key | None:
        """All that its examples depend on, or None if nothing would show that they have changed."""
        return None

    def derived_key(self, step: Any, *, reads_named_columns: bool = False) -> list[Any] | None:
        """The key of an entry that some step makes from this shard. `step` is JSON of that step.

        It is None, so that the entry is not kept, if `step` is None or the shard has no key. A step
        that `reads_named_columns` and no others, as tokenizing does, keeps its entries whichever
        other columns the source is opened with.
        """
        key = self.key
        if key is None or step is None:
            return None
        if reads_named_columns:
            return [step, key.values]
        return [step, key.values, key.options]

    @property
    def fills_nulls(self) -> bool:
        """As `Schema.fills_nulls`, which may differ between the parts of a concat."""
        return self.dataset.schema.fills_nulls

    @property
    def json_paths(self) -> frozenset[tuple[str, ...]]:
        """As `Schema.json_paths`, which may differ likewise."""
        return self.dataset.schema.json_paths

    @property
    def blocking(self) -> Any:
        """As `Storage.blocking`. Shards that agree in this and in their keys have the same cuts."""
        return self.dataset.storage.blocking

    def block_cuts(self) -> list[int] | None:
        """The numbers of the examples with which its blocks start, or None if it has no blocks."""
        if self.dataset.storage.blocking is None:
            return None
        blocks = self.dataset.blocks
        assert blocks is not None
        first, stop = blocks.starts.searchsorted([self.start, self.start + self.examples])
        return list((blocks.starts[first:stop] - self.start).tolist())

    def record_name(self, number: int) -> str:
        """What errors call one of its examples."""
        return self.dataset.record_name(self.start + number)

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        """Its examples in order, in little memory. They need only have `columns`, if any."""
        stop = self.start + self.examples
        for first in range(self.start, stop, _STREAMED_AT_ONCE):
            indices = np.arange(first, min(first + _STREAMED_AT_ONCE, stop))
            with spool.as_a_pass():
                examples = self.dataset.examples_at(indices)
            yield from examples
            show_sign_of_life()

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """All of its values for some columns. It must have examples."""
        return columns_in(self.stream(), names)

    def stream_column(self, name: str) -> Iterator[Column]:
        """One column as consecutive pieces, in little memory if it can. It must have examples."""
        # A shard that reads columns in a way of its own may have some that its examples lack.
        if type(self).read_columns is not Shard.read_columns:
            return iter([self.read_columns([name])[name]])
        return column_in_pieces(self.stream(), name)

    def token_lengths(self) -> np.ndarray | None:
        """What each example adds to the dataset's `token_count`, or None if that is unknown."""
        if self.dataset.tokens is None:
            return None
        _, lengths = self.dataset.tokens.documents(self.number)
        return lengths


class Dataset(abc.ABC):
    """Examples by index. It never changes once it is made, and workers may get a copy of it."""

    shard_type: ClassVar[type[Shard[Any]]] = Shard
    schema: Schema
    storage: Storage
    is_endless = False  # then its length is only a bound, and it has no epochs

    # What every dataset states.

    @property
    @abc.abstractmethod
    def counts(self) -> Sequence[int]:
        """The number of examples in each shard."""

    @property
    @abc.abstractmethod
    def identity(self) -> Identity: ...

    @abc.abstractmethod
    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        """The examples at these indices, each as it is in its epoch."""

    # What `Root` and `View` answer, for all their subclasses.

    @abc.abstractmethod
    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        """Says what a later step will fetch, so that its reading can begin. It never waits."""

    @abc.abstractmethod
    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        """The records that each example is made from."""

    @abc.abstractmethod
    def indices_of(self, records: Records) -> np.ndarray:
        """The inverse of `origins`: the examples that have any of some records in them."""

    @abc.abstractmethod
    def forget_stale_keys(self) -> None:
        """Takes the keys from its shards, if a map no longer does what it did when it was made."""

    # Facts that are unknown, unless a subclass works them out. No view inherits one unasked.

    @property
    def blocks(self) -> BlockLayout | None:
        """Its blocks, if it is read by block. They may be millions, so ask `storage` first."""
        return None

    @property
    def token_count(self) -> int | None:
        """Its exact number of tokens, without padding."""
        return None

    @property
    def every_token_is_a_target(self) -> bool:
        """Whether its examples are known to have no mask."""
        return self.tokens is not None and not self.tokens.has_loss_mask

    @property
    def row_layout(self) -> RowLayout | None:
        """That of its examples, if they are rows just as `Pack` gave them."""
        return None

    @property
    def tokens(self) -> StoredTokens | None:
        """A way to read any range of its tokens, by which `Pack` spares the rest of a document."""
        return None

    @property
    def summary(self) -> dict[str, Any] | None:
        """Counts that the step which made it reports to users."""
        return None

    def lookup(self, names: Sequence[str]) -> Lookup:
        """A way to read some columns of any examples. Making it may fill the cache."""
        return functools.partial(self._look_up, names)

    # What follows from the above.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The index of each shard's first example, and then the length."""
        return np.cumsum([0, *self.counts])

    def shard(self, number: int) -> Shard[Self]:
        return self.shard_type(self, number)

    @property
    def shards(self) -> list[Shard[Self]]:
        # They are not kept, since a dataset that referred to itself would outlive its last use.
        return [self.shard_type(self, number) for number in range(len(self.counts))]

    @property
    def filled_shards(self) -> list[Shard[Self]]:
        """The shards that have examples."""
        return [self.shard(number) for number, count in enumerate(self.counts) if count]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each example's shard, and the example's number within that."""
        shards = self.starts.searchsorted(indices, side="right") - 1
        return shards, indices - self.starts[shards]

    def fetcher(self, indices: np.ndarray, epochs: np.ndarray) -> Callable[[], Columns | Deferred]:
        """A `fetch` for another thread to make, some time later."""
        return functools.partial(self.fetch, indices, epochs)

    def examples_at(self, indices: np.ndarray) -> list[Any]:
        """The examples at some indices, one by one, as they are in the first epoch."""
        try:
            fetched = self.fetch(indices, np.zeros_like(indices))
            return one_by_one(fetched.part(0, len(indices)))
        except Exception as error:
            failed_row = pop_failed_row(error)
            if failed_row is not None:
                error.add_note(f"(while reading {self.record_name(indices[failed_row])})")
            raise

    def record_name(self, index: int) -> str:
        """What errors call an example: its original file and record."""
        (origins,) = self.origins(np.array([index]))
        first = origins[0]
        if first["file"] is None:
            return f"example {first['record']}"
        return f"record {first['record']} of {printable(first['file'])}"

    def _look_up(self, names: Sequence[str], indices: np.ndarray) -> list[Any]:
        examples = zip(self.examples_at(indices), indices.tolist())
        return [kept_values(self, index, example, names) for example, index in examples]


def column_names(dataset: Dataset) -> list[str]:
    """The columns that a dataset states, or else the keys of its first example."""
    if dataset.schema.columns is not None:
        return list(dataset.schema.columns)
    (first,) = dataset.examples_at(np.array([0]))
    if not isinstance(first, Mapping):
        return []
    return [key for key in first if isinstance(key, str)]


def kept_values(
    dataset: Dataset, index: int, example: Any, names: Sequence[str]
) -> tuple[Any, ...]:
    """The values of the columns that `keep` names, in the example at some index."""
    try:
        return tuple(value_in(example, name) for name in names)
    except KeyError as error:
        raise SourceError(
            f"keep names {error}, but {dataset.record_name(index)} has no such column. "
            + suggest(error.args[0], paths_in(example))
        ) from None
