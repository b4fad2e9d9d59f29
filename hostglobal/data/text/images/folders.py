"""Which data file an image's path starts from.

A path is relative to the folder of the file that has it. A record usually comes from one file, but
after a `zip` it comes from several, and then the one that supplies the column counts. A `map` hides
which that is, so all its record's files are given, and files.py refuses a path if those lie apart.
"""

from collections.abc import Mapping

import numpy as np

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import top_key
from hostglobal.data.selection import Selection
from hostglobal.data.views.lineage import chain_of, inputs_of
from hostglobal.data.views.zip import Zipped

DataFiles = tuple[str, ...]  # each file that a value may have come from

_FOUND_AT_ONCE = 256  # records


def files_with(dataset: Dataset, indices: np.ndarray, column: str) -> list[DataFiles]:
    """For the records at some indices, the files that may have supplied a column."""
    if isinstance(dataset, Selection):
        by_record: list[DataFiles] = [() for _ in indices]
        for source, source_indices, places in inputs_of(dataset, indices):
            if len(source_indices):
                rows = np.arange(len(indices))[places].tolist()
                for row, names in zip(rows, files_with(source, source_indices, column)):
                    by_record[row] = names
        return by_record

    all_files = [
        tuple(origin["file"] for origin in origins if origin["file"] is not None)
        for origins in dataset.origins(indices)
    ]
    if not isinstance(dataset, Zipped) or all(len(folders_of(names)) < 2 for names in all_files):
        return all_files

    suppliers: list[DataFiles] = [() for _ in indices]
    for part in dataset.sources:
        rows = np.flatnonzero(_has_column(part, indices, column)).tolist()
        if rows:
            for row, names in zip(rows, files_with(part, indices[rows], column)):
                suppliers[row] += names
    # A part that is in memory has no folder of its own.
    return [names or of_all for names, of_all in zip(suppliers, all_files)]


def folders_of(data_files: DataFiles) -> list[str]:
    return list(dict.fromkeys(name.rpartition("/")[0] for name in data_files))


def _has_column(dataset: Dataset, indices: np.ndarray, column: str) -> list[bool]:
    if dataset.schema.columns:
        return [top_key(column, dataset.schema.columns) is not None] * len(indices)
    return [
        isinstance(example, Mapping) and top_key(column, example) is not None
        for example in dataset.examples_at(indices)
    ]


class ShardFiles:
    """`files_with` for a pass over one shard, which asks about a record at a time."""

    def __init__(self, shard: Shard[Dataset]) -> None:
        self.shard = shard
        has_a_zip = any(isinstance(view, Zipped) for view in chain_of(shard.dataset))
        self._only_file = None if has_a_zip else shard.file
        self._first = 0  # the number of the first record that `_by_column` has
        self._by_column: dict[str, list[DataFiles]] = {}

    def of_record(self, number: int, column: str) -> DataFiles:
        if self._only_file is not None:
            return (self._only_file,)

        first = number - number % _FOUND_AT_ONCE
        if first != self._first:
            self._first = first
            self._by_column = {}
        if column not in self._by_column:
            numbers = np.arange(first, min(first + _FOUND_AT_ONCE, self.shard.examples))
            indices = self.shard.start + numbers
            self._by_column[column] = files_with(self.shard.dataset, indices, column)
        return self._by_column[column][number - first]
