"""Lets `prepare` apply a table's steps to some files before the others have been indexed.

What a function sees of one file depends on the columns and types that are settled over all of them.
Indexing them all first means fetching a large corpus twice. But nearly always the first few files
have every column and type already. So we guess that they do, and open each group of files together
with those.

A wrong guess costs only time and room. An entry's key has what the steps saw, so the whole source
never takes an entry that was made from other examples.
"""

from collections.abc import Callable, Sequence

from hostglobal.data.dataset import Dataset
from hostglobal.data.views.some_files import ShardsByFile
from hostglobal.io.cache.keys import text_of
from hostglobal.io.storage.files import File

# The first files are taken until there are so many, or they have so many bytes.
_MOST_FIRST_FILES = 8
_ENOUGH_BYTES = 256 << 20


class WrongGuessError(Exception):
    """The first files do not stand for all, so every file must be indexed before any step."""


def first_of(files: Sequence[File]) -> list[File]:
    """The files that are to stand for all of a source's."""
    first_files = []
    total = 0
    for file in files[:_MOST_FIRST_FILES]:
        first_files.append(file)
        total += file.size
        if total >= _ENOUGH_BYTES:
            break
    return first_files


class Guess:
    """Opens some files of a source as the whole would have them, if its first files stand for all.

    Args:
      first_files: What `first_of` gave.
      open_files: Opens the source on only some of its files, and applies no step.
    """

    def __init__(
        self, first_files: Sequence[File], open_files: Callable[[Sequence[File]], Dataset]
    ) -> None:
        self._first_files = first_files
        self._open_files = open_files
        self._keys_alone = self._keys_of_first_files(open_files(first_files))

    def view_of(self, files: Sequence[File]) -> Dataset:
        """The examples of these files. It raises `WrongGuessError` if they add to the columns."""
        first_names = {file.name for file in self._first_files}
        others = [file for file in files if file.name not in first_names]
        together = self._open_files([*self._first_files, *others])

        # A new column or a wider type changes the examples of the first files, and so their keys.
        if self._keys_of_first_files(together) != self._keys_alone:
            raise WrongGuessError
        return ShardsByFile(together).view_of(files)

    def _keys_of_first_files(self, dataset: Dataset) -> list[str]:
        keys = (shard.key for shard in dataset.shards[: len(self._first_files)])
        return [text_of([key.values, key.options]) for key in keys if key is not None]
