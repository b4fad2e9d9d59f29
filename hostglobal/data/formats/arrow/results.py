"""`results`: the rows that `hg.Results` wrote, in the order of their positions.

Each commit has the rows of one stretch of the loader's stream, in a file or more for each host.
Taken in the order of their names, the files so have the commits in order, and only the rows within
a commit need sorting. A commit is therefore a shard and a block here. Its order is found from its
column `position` when it is first read, and the rows themselves are read as any Parquet is.

The last commit has the loader's state, which says what was read and how. By that, a zip can tell
whether the results line up with a source.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import BlockLayout, Dataset, Shard
from hostglobal.data.examples.columns import Column, joined, top_key
from hostglobal.data.examples.containers import Columns
from hostglobal.data.formats.arrow.by_block import BlockDataset
from hostglobal.data.formats.arrow.parquet import ParquetFormat
from hostglobal.data.identity import Identity
from hostglobal.data.keys import all_known, joined_key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.storage import commit_files
from hostglobal.io.storage.commit_files import Commit
from hostglobal.io.storage.files import File, PathLike
from hostglobal.io.storage.folders import folder_at
from hostglobal.io.storage.listing import below

POSITION = "position"
_UNFINISHED = "unfinished-results"


def results(
    path: PathLike,
    *,
    columns: Sequence[str] | None = None,
    allow: str | Sequence[str] | None = None,
) -> Dataset:
    """A source of the rows that `hg.Results` wrote, in the order of their positions.

    `zip` accepts it beside the source that it was computed from by one unshuffled pass.

    Args:
      path: The folder that `Results` was given; local, or a URL.
      columns: Those to read; all by default, with `position`.
      allow: `"unfinished-results"` reads the rows that a job has committed so far.

    Raises:
      SourceError: The job has not finished, or the folder lacks some of its files.
    """
    wanted = arguments.names("columns", columns)
    may_be_unfinished = _UNFINISHED in arguments.allowed(allow, [_UNFINISHED])
    folder = folder_at(path)
    numbers = [commit_files.number_in(name, "commit") for name in folder.names()]
    commit_numbers = [number for number in numbers if number is not None]
    if not commit_numbers:
        raise SourceError(
            f"{folder.name} has no commit of hg.Results. Give the folder that Results was given, "
            "with its _commits; or open other files with hg.sources.parquet."
        )

    last = commit_files.read(folder, max(commit_numbers))
    if not last.rows:
        raise SourceError(f"{folder.name} has no committed rows. Run its job to the end.")
    if not last.is_last and not may_be_unfinished:
        raise SourceError(
            f"{folder.name} is not finished, and has {last.rows:,} of {last.examples:,} rows. Run "
            f'its job again to get the rest, or pass allow="{_UNFINISHED}" to read just these.'
        )
    return ResultsDataset(folder.name, last, _files_by_commit(path, folder.name, last), wanted)


def _files_by_commit(path: PathLike, folder_name: str, last: Commit) -> dict[int, list[File]]:
    """The files of each commit that has any, by its number, ascending."""
    listing = below(path)

    # A job may have been killed between its last commit and the moving of that commit's files.
    places = {name: commit_files.pending(last.opening, name) for name in last.files}
    places |= {name: name for name in listing}

    files: dict[int, list[File]] = {}
    for name in sorted(places):
        number = commit_files.number_in(name, "part")
        # A job that still runs may have made another commit since `last`.
        if number is not None and number <= last.number and places[name] in listing:
            files.setdefault(number, []).append(listing[places[name]]())

    file_count = sum(map(len, files.values()))
    if file_count != last.file_count:
        raise _changed(folder_name, f"{file_count:,} files", last.file_count)
    return dict(sorted(files.items()))


def _changed(folder_name: str, found: str, committed: int) -> SourceError:
    return SourceError(
        f"{folder_name} has {found} of results, but {committed:,} were committed. Put its files "
        "back as they were."
    )


class _CommitShard(RootShard):
    __slots__ = ()
    dataset: "ResultsDataset"

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        order = self.dataset.order_of(self.number)
        pieces = [shard.read_columns(names) for shard in self.dataset.files_of(self.number)]
        columns = {name: joined([piece[name] for piece in pieces]).take(order) for name in names}

        # The files are always opened with `position`, even if the examples are not to have it.
        known = list(self.dataset.schema.columns or ())
        for name in names:
            if top_key(name, known) is None:
                columns[name] = Column(np.zeros(len(order)), np.ones(len(order), bool), known)
        return columns


class ResultsDataset(Root):
    """The rows of a folder of results, with a shard for each commit.

    Args:
      name: What errors call the folder.
      last: Its latest commit.
      files: Those of each commit, by its number, ascending.
      wanted: The columns that the user named, if any.
    """

    shard_type = _CommitShard

    def __init__(
        self, name: str, last: Commit, files: dict[int, list[File]], wanted: list[str] | None
    ) -> None:
        self.name = name
        self.last = last
        self._hides_position = wanted is not None and POSITION not in wanted
        read_columns = [*(wanted or ()), POSITION] if self._hides_position else wanted

        # The rows as they are stored. A commit has the same range of indices there as here.
        all_files = [file for of_commit in files.values() for file in of_commit]
        format = ParquetFormat(all_files, read_columns)
        format.has_folder_columns = False
        self._stored = BlockDataset(format)
        if len(self._stored) != last.rows:
            raise _changed(name, f"{len(self._stored):,} rows", last.rows)
        self._first_files = np.cumsum([0, *map(len, files.values())]).tolist()
        self._orders: dict[int, np.ndarray] = {}  # by shard, for those that have been read

        extents = []
        for shard, commit_number in enumerate(files):
            stored_shards = self.files_of(shard)
            keys = all_known(stored.key for stored in stored_shards)
            assert keys is not None
            key = joined_key(["results", [key.values for key in keys]], keys)
            key.options = [key.options, wanted]
            examples = sum(stored.examples for stored in stored_shards)
            extents.append(Extent(examples, f"{name}/{commit_files.path_of(commit_number)}", key))

        schema = self._stored.schema
        schema = dataclasses.replace(schema, columns=wanted or schema.columns)
        storage = dataclasses.replace(self._stored.storage, blocking="by commit")
        super().__init__(extents, schema, storage)

    def files_of(self, shard: int) -> list[Shard[BlockDataset]]:
        """The files of one commit, as shards of the stored rows."""
        numbers = range(self._first_files[shard], self._first_files[shard + 1])
        return [self._stored.shard(number) for number in numbers]

    def order_of(self, shard: int) -> np.ndarray:
        """For each example of a commit, the number of its row in the commit's files."""
        order = self._orders.get(shard)
        if order is None:
            pieces = [stored.read_columns([POSITION])[POSITION] for stored in self.files_of(shard)]
            order = np.argsort(joined(pieces).values, kind="stable")
            order = order.astype(np.min_scalar_type(len(order)))
            self._orders[shard] = order
        return order

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        shards, numbers = self.locate(indices)
        stored_indices = self.starts[shards]
        for shard, places in rows_by_value(shards):
            stored_indices[places] += self.order_of(shard)[numbers[places]].astype(np.int64)

        fetched = self._stored.fetch(stored_indices, epochs)
        if self._hides_position:
            del fetched.tree[POSITION]
        return fetched

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        # Finding the order would wait for a read, so every block of these commits is asked for.
        shards, _ = self.locate(indices)
        is_wanted = np.isin(self._commit_of_each_block, shards)
        block_starts = self._stored.blocks.starts[is_wanted]
        self._stored.prefetch(block_starts, np.zeros_like(block_starts))

    @functools.cached_property
    def _commit_of_each_block(self) -> np.ndarray:
        """The shard that has each of the stored blocks."""
        shards, _ = self.locate(self._stored.blocks.starts)
        return shards

    @functools.cached_property
    def blocks(self) -> BlockLayout:
        most_blocks = int(np.bincount(self._commit_of_each_block).max())
        return BlockLayout(self._stored.blocks.decoded, np.array(self.counts), spread=most_blocks)

    @property
    def identity(self) -> Identity:
        return self._stored.identity.derived(["results", self._hides_position])

    # Whether it lines up with another dataset. Each reason completes "these results ...".

    def why_not_one_pass(self) -> str | None:
        """The reason, unless its example i was computed from example i of one source."""
        last = self.last
        stream = last.state["fingerprint"]
        parts = stream["parts"]
        if not last.is_last:
            return f"are not finished, and have {last.rows:,} of {last.examples:,} rows"
        if stream["shuffle"]:
            return "were computed with shuffle"
        if "budget" in stream:
            return "were computed under a Budget, which orders examples by their lengths"
        if len(parts) != 1 or parts[0]["name"] is not None:
            return "were computed from a Mix"
        if "steered" in stream or "resumed" in stream:
            return "were computed by a loader that was steered, or whose data changed on the way"
        if last.summary["lost_rows"]:
            return f"lack {last.summary['lost_rows']:,} of their rows, which skip_bad left out"
        if last.rows != parts[0]["length"]:
            return f"have {last.rows:,} rows for {parts[0]['length']:,} examples, so not one epoch"
        return None

    def why_not_from(self, dataset: Dataset) -> str | None:
        """The reason, unless its example i was computed from example i of that dataset."""
        reason = self.why_not_one_pass()
        if reason is not None:
            return reason
        (recorded,) = self.last.state["fingerprint"]["parts"]
        if recorded["outline"] is None and recorded["sample"] is None:
            return "were computed from a source that has no fingerprint"

        # Other results are in the order of what they were computed from, and stand for that.
        if isinstance(dataset, ResultsDataset) and dataset.why_not_one_pass() is None:
            (described,) = dataset.last.state["fingerprint"]["parts"]
            if _is_same_source(recorded, described):
                return None

        identity = dataset.identity
        if (len(dataset), identity.metadata_digest) == (recorded["length"], recorded["outline"]):
            described = recorded | {
                "sample": identity.content_digest(),
                "selection": identity.wrapper_digest(),
                "rows": identity.row_digests(),
            }
            if _is_same_source(recorded, described):
                return None
        return "were computed from another source, or from other columns or another view of it"


def _is_same_source(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two descriptions, as a loader's state has them, are of the same examples."""
    if any(one.get(key) != other.get(key) for key in ("length", "outline", "sample", "selection")):
        return False

    # As when a state is restored, only a sample that both have is compared.
    for key in ("rows", "leaves"):
        for sample, digest in one.get(key, {}).items():
            other_digest = other.get(key, {}).get(sample)
            if None not in (digest, other_digest) and digest != other_digest:
                return False
    return True
