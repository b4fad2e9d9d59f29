"""`Source`: the face that users see of a reader."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.data.dataset import Reader, examples_at
from hostglobal.data.examples.collate import collate
from hostglobal.data.examples.digests import Fingerprint
from hostglobal.data.sources import wrappers
from hostglobal.data.views.filter import filtered
from hostglobal.data.views.map import Mapped
from hostglobal.data.views.select import selected, sliced
from hostglobal.data.views.split import groups, split
from hostglobal.data.views.versioned import forget_stale_keys
from hostglobal.data.views.windows import Windows


class Source:
    """Examples by index. It has a `len`, and `source[i]` is an example, which is yours to edit.

    A slice, such as `source[:1000]`, is a view, as are the results of the methods below. A view is
    a source too, and copies no data.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int | slice) -> Any:
        """An example; or for a slice, a view."""
        if isinstance(index, slice):
            return self._view(sliced(self._finite(), index))
        if isinstance(index, str):
            raise TypeError(f"a source is indexed by example, as in source[0][{index!r}].")
        index = operator.index(index)
        wanted = self._checked([index + len(self._reader) if index < 0 else index])
        wrappers.note_read(wanted)
        return examples_at(self._reader, wanted)[0]

    def read_batch(self, indices: ArrayLike) -> Any:
        """The examples at some indices, stacked into arrays.

        Args:
          indices: Integers from 0.

        Raises:
          IndexError: One is outside the source.
        """
        wanted = self._checked(indices)
        wrappers.note_read(wanted)
        examples = self._reader.fetch(wanted, np.zeros_like(wanted)).part(0, len(wanted))
        return collate([(np.arange(len(wanted)), examples)], "host", lambda row: wanted[row]).batch

    @functools.cached_property
    def fingerprint(self) -> str:
        """Text that changes when the examples do, and not when their files are copied."""
        identity = self._reader.identity
        sample = identity.content_digest() or ""
        return Fingerprint(identity.metadata_digest or "", sample, identity.row_digests())

    def select(self, indices: ArrayLike) -> "Source":
        """A view of the examples at these indices, which may repeat.

        Args:
          indices: Integers from 0. If they ever descend, the view has no blocks.

        Raises:
          IndexError: One is outside the source.

        Example:
          >>> each_four_times = texts.select(np.repeat(np.arange(len(texts)), 4))
        """
        reader = self._finite()
        return self._view(selected(reader, self._checked(indices, len(reader)).copy()))

    def filter(self, conditions: Any, version: str | int | None = None) -> "Source":
        """A view of the examples that meet some conditions, or that a function accepts.

        Args:
          conditions: A list of `(column, operator, value)`, which must all hold; a list of such
            lists, of which one must; or a pure function from an example to a bool. The operators
            are `==`, `!=`, `<`, `<=`, `>`, `>=`, `in` and `not in`. `!=` and `not in` keep nulls,
            and `== None` finds them. NaN counts as a null.
          version: For a function, whose result is cached only if it has one. Change it when the
            function's answers change for a reason that its code and its values do not show.

        Raises:
          ConfigError: A value cannot be compared with its column.
          SourceError: No example has some column, or none is kept.

        Example:
          >>> good = texts.filter([("score", ">=", 3), ("id", "not in", ["doc3", "doc4"])])
        """
        return self._view(filtered(self._finite(), conditions, version))

    def map(self, function: Callable[[Any], Any], version: str | int | None = None) -> "Source":
        """A view of what a function makes of each example. The function runs when one is read.

        Args:
          function: A pure function from an example to an example. Random changes belong in the
            loader's `transform`.
          version: What is made from this view, such as tokens, is cached only if it has one.

        Raises:
          ConfigError: `function` cannot be called, or `version` is neither text nor a number.

        Example:
          >>> lower = texts.map(lambda example: {"text": example["text"].lower()}, version=1)
        """
        return self._view(Mapped(self._finite(), function, version))

    def split(
        self, sizes: Mapping[str, float], by: str | None, seed: int = 0
    ) -> dict[str, "Source"]:
        """Splits the examples into sides, such as a training set and a held-out set.

        Args:
          sizes: Each side's share, by its name. They add up to 1.
          by: A column. Examples with equal values there stay together, and stay on their side when
            files are added. `None` splits by position: the sizes are then exact, but any change to
            the source moves examples between sides.
          seed: Another seed gives another split.

        Returns:
          A view for each side, with its examples in the source's order.

        Raises:
          ConfigError: The split would leak data, as that of packed rows or windows would, or one
            by position of a source that repeats a record.
          SourceError: A value of `by` is null, or a side is empty.

        Example:
          >>> train, held_out = texts.split({"train": 0.9, "eval": 0.1}, by="id").values()
        """
        return {k: self._view(x) for k, x in split(self._finite(), sizes, by, seed).items()}

    def groups(self, by: str) -> dict[str, "Source"]:
        """A view for each value of a column, in a dict whose keys are those values as text.

        Args:
          by: The column.

        Raises:
          SourceError: The column is missing, or has a null or more than 32,768 values.

        Example:
          >>> balanced = hg.Mix(texts.groups("score"))
        """
        return {name: self._view(each) for name, each in groups(self._finite(), by).items()}

    def windows(
        self,
        size: int,
        by: str | None = None,
        stride: int = 1,
        *,
        across_files: bool | None = None,
        allow: str | Sequence[str] | None = None,
    ) -> "Source":
        """A view whose examples are `size` consecutive ones, with each column stacked.

        No window crosses a gap that a view left. With `by`, records that `select` has sorted are
        consecutive in their new order.

        Args:
          size: The examples in a window.
          by: A column, such as an episode's id. No window crosses a change in it.
          stride: How far apart windows start.
          across_files: Whether a window may go on into the next file. By default it may not, and
            a value of `by` that goes on there is an error.
          allow: `"scattered-runs"` accepts a value of `by` that comes back after another's, and a
            source whose records a split, `groups` or `select` has scattered.

        Raises:
          ConfigError: Windows would be lost, and neither argument says that this is meant; or they
            would cross files whose numbers are out of order.
          SourceError: No run of examples is long enough.

        Example:
          >>> steps = hg.sources.of({"episode": np.arange(100) // 20, "time": np.arange(100) % 20})
          >>> clips = steps.windows(16, by="episode", stride=4)
        """
        return self._view(Windows(self._finite(), size, by, stride, across_files, allow))

    def _finite(self) -> Reader:
        """A subclass may give other examples than its reader."""
        from hostglobal.data.sources.adapters import as_finite_reader

        return as_finite_reader(self, "the source of a view")

    def _view(self, reader: Reader) -> "Source":
        return Source(reader)

    def _checked(self, indices: ArrayLike, length: int | None = None) -> np.ndarray:
        wanted, length = np.asarray(indices), length or len(self._reader)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r}.")
        for index in (wanted.min(), wanted.max()) if wanted.size else ():
            if not 0 <= index < length:
                raise IndexError(f"index {index} is outside a source of {length} examples.")
        return wanted.astype(np.int64, copy=False)


class ImageSource(Source):
    """Images in a folder for each class. It and its views have `classes`: each label's name."""

    def __init__(self, reader: Reader, classes: list[str] | None = None) -> None:
        super().__init__(reader)
        self.classes: list[str] = classes or reader.classes  # type: ignore[attr-defined]

    def _view(self, reader: Reader) -> Source:
        return ImageSource(reader, self.classes)


def reader_of(source: Source) -> Reader:
    """The reader of a source that is about to be used."""
    forget_stale_keys(source._reader)
    return source._reader
