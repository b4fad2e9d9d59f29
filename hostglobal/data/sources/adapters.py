"""Whatever a loader is given becomes a `Dataset` here. No other module asks for its class.

`as_dataset` sorts an object into one of three kinds:

- One of our own sources has a dataset already.
- Tables and arrays are read by column, through the datasets in formats/.
- Anything else with `__len__` and `__getitem__` is read through those, by `_Indexable` or one of
  its subclasses.

Other libraries' classes are known by `is_a`, which imports none of those libraries.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from hostglobal.base import buffers, trees
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError, printable
from hostglobal.base.extras import is_a
from hostglobal.data.dataset import Dataset, Schema, Storage
from hostglobal.data.examples.containers import Columns, Deferred, Examples
from hostglobal.data.examples.copying import copy_each, copy_example
from hostglobal.data.examples.digests import (
    Fingerprint,
    digest_of_examples,
    joined_row_digests,
    sampled_indices,
)
from hostglobal.data.formats.arrow.hugging_face import json_paths_of, with_declared_dtypes
from hostglobal.data.formats.arrow.tables import DataFrameDataset, TableDataset
from hostglobal.data.formats.in_memory import ArrayDataset
from hostglobal.data.identity import Identity
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.root import Extent, Root
from hostglobal.data.sources import series, wrappers
from hostglobal.data.sources.source import Source, dataset_of
from hostglobal.data.within_waves import Nothing

_MOST_COLUMNS = 8  # a tuple with more arrays than this is taken for examples
_READING_METHODS = ("__len__", "__getitem__", "read_batch")
_PLAIN_SEQUENCES = (list, tuple, range)
_SAMPLED_SPAN_IF_ENDLESS = 1024
_HUGE_LENGTH = 1 << 40


def as_dataset(given: Any, label: str, *, repeats: bool) -> Dataset:
    """The dataset for whatever a user has given as a source.

    Args:
      given: The user's object.
      label: What errors call it.
      repeats: Whether it is read for several epochs, which in Grain may differ from the first.
    """
    if _reads_as_our_source(given):
        return dataset_of(given)
    _refuse_several_sources(given, label)
    dataset = _as_columns(given, label)
    if dataset is not None:
        return dataset
    return _as_indexable(given, label, repeats)


def as_finite_dataset(given: Any, label: str) -> Dataset:
    """As `as_dataset`, for what is read once from start to end, and so must have both."""
    dataset = as_dataset(given, label, repeats=False)
    if dataset.is_endless:
        raise SourceError(f"{label} is infinite. Leave out its .repeat().")
    if not len(dataset) and not isinstance(dataset, Nothing):
        raise SourceError(f"{label} has no examples, and a loader needs at least one.")
    return dataset


def filtered(problem: str) -> SourceError:
    """The error for a source that has no example at some index."""
    return SourceError(
        f"{problem}, as a filter does. A loader needs an example at every index: use "
        "hg.sources.of(source).filter(...), or filter and batch in Grain, and wrap that in "
        "hg.GlobalIterator."
    )


def _reads_as_our_source(given: Any) -> bool:
    """Whether it is a `Source`, and not a user's subclass that gives other examples."""
    return all(
        getattr(type(given), method, None) is getattr(Source, method) for method in _READING_METHODS
    )


def _refuse_several_sources(given: Any, label: str) -> None:
    """Refuses a dict or a list of sources, which would pass for columns or for examples."""
    is_mapping = isinstance(given, Mapping)
    if is_mapping:
        items = list(given.values())
    elif type(given) is list:
        items = given[:1]  # it may have millions
    else:
        return

    for item in items:
        if is_mapping and _is_a_split(item):
            raise SourceError(
                f"{label} is a whole dataset, with the splits {list(given)}; choose a split, as "
                f"in dataset[{next(iter(given))!r}]."
            )
        if isinstance(item, Source) or is_a(item, "grain", "MapDataset"):
            raise SourceError(
                f"{label} is a collection of sources. Join them by hg.Mix or hg.sources.concat."
            )


def _is_a_split(value: Any) -> bool:
    """Whether it is what Hugging Face or TFDS gives for each split of a dataset."""
    if is_a(value, "datasets", "Dataset") or is_a(value, "datasets", "IterableDataset"):
        return True
    return _is_tfds(value)


def _is_tfds(value: Any) -> bool:
    return is_a(value, "tensorflow_datasets.core.data_sources.base", "BaseDataSource")


def _as_columns(given: Any, label: str) -> Dataset | None:
    """The dataset for a table or for arrays, or None for anything else."""
    if is_a(given, "pyarrow", "Table") or is_a(given, "pyarrow", "RecordBatch"):
        return TableDataset(given)
    if is_a(given, "pandas", "DataFrame"):
        return DataFrameDataset(given)
    if is_a(given, "polars", "DataFrame"):
        return TableDataset(series.polars_as_arrow(given))
    if series.is_series(given):
        return series.SeriesDataset(given, label)
    if isinstance(given, Mapping):
        return ArrayDataset(series.as_columns(given, label))
    if isinstance(given, np.ndarray | Lazy):
        return ArrayDataset(given)
    if type(given) is tuple and all(isinstance(item, np.ndarray | Lazy) for item in given):
        return ArrayDataset(given)
    if isinstance(given, tuple) and _look_like_columns(given):
        raise SourceError(
            f"{label} is a tuple of {len(given)} things of length {len(given[0])}, which could be "
            "columns or examples. Pass columns as a dict, and examples as a list."
        )
    return None


def _look_like_columns(items: tuple[Any, ...]) -> bool:
    """Whether they are equally long, and either parts of a table or a few long arrays."""
    first_items = items[:_MOST_COLUMNS]
    table_parts = [item for item in first_items if series.is_series(item) or series.is_frame(item)]
    if table_parts:
        length = len(table_parts[0])
    else:
        arrays = [item for item in first_items if getattr(item, "ndim", 0)]
        if not arrays or len(items) > _MOST_COLUMNS or len(arrays[0]) <= len(items):
            return False
        length = len(arrays[0])
    return all(isinstance(item, Sized) and len(item) == length for item in items)


def _as_indexable(given: Any, label: str, repeats: bool) -> Dataset:
    """The dataset for an object that is read through its own methods."""
    is_indexable = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, str | bytes | os.PathLike) or not is_indexable:
        raise SourceError(
            f"{label} is a {type(given).__name__}, but a source has __len__ and __getitem__. "
            "Open files with hg.sources, and wrap an iterable in hg.GlobalIterator. A Mix comes "
            "last: tokenize, filter and pack each of its parts. A Rolling takes those steps inside "
            "its function."
        )
    if is_a(given, "grain", "MapDataset"):
        return _Grain(given, label, repeats)
    if _stands_for_getitem(given, "read_batch"):
        return _ReadsBatches(given, label)
    if is_a(given, "datasets", "Dataset"):
        stored = given.with_format(None)  # with no random transform
        schema = Schema(fills_nulls=True, json_paths=json_paths_of(given))
        return _Indexable(with_declared_dtypes(given), label, stored=stored, schema=schema)
    if type(given) in _PLAIN_SEQUENCES or _is_tfds(given):
        return _Indexable(given, label, stored=given)
    return _Indexable(given, label)


def _stands_for_getitem(given: Any, method: str) -> bool:
    """Whether a method that reads many examples is known to give what `__getitem__` does.

    One that comes through `__getattr__`, or from a base whose `__getitem__` is overridden, belongs
    to the source that a subset wraps.
    """
    if method in trees.attributes(given):
        return True
    for base in type(given).__mro__:
        defined = vars(base)
        if method in defined or "__getitem__" in defined:
            return defined.get(method) is not None
    return False


class _Indexable(Root):
    """Reads a user's object one example at a time, or many through `__getitems__`.

    Its digests are never kept. The user may change the object, and a loader reads it twice to learn
    whether it is random.

    Args:
      given: The object.
      label: What errors call it.
      stored: Where its examples may be read in order to tell it from others. A class of the user's
        has no such place, since it may be random by design. If that class has no fingerprint
        either, the loader samples it leaf by leaf.
      schema: What is known of its examples.
    """

    def __init__(
        self, given: Any, label: str, *, stored: Any = None, schema: Schema | None = None
    ) -> None:
        self._given = given
        self._label = label
        self._stored = stored
        self._reads_many = _stands_for_getitem(given, "__getitems__")
        storage = Storage(is_in_memory=type(given) in _PLAIN_SEQUENCES)
        super().__init__([Extent(len(given))], schema, storage)

        fingerprint = getattr(given, "fingerprint", None)
        if callable(fingerprint):
            fingerprint = fingerprint()
        self._metadata_digest = _fingerprint_as_text(fingerprint, label)

        # A wrapper may pass on the fingerprints of our sources, which carry their other digests.
        leaves, _ = trees.flatten(fingerprint, is_leaf=lambda _: False)
        passed_on = [leaf for leaf in leaves if type(leaf) is Fingerprint]
        self._passed_on_samples = [inner.sample for inner in passed_on]
        self._row_digests = joined_row_digests([inner.rows for inner in passed_on])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        return Deferred(self._read, indices.tolist())

    @property
    def identity(self) -> Identity:
        return Identity(
            self._metadata_digest,
            self._content_digest,
            wrapper_digest=self._wrapper_digest,
            has_unsampled_class=self._stored is None and self._metadata_digest is None,
            row_digests=lambda: self._row_digests,
        )

    def _content_digest(self) -> str | None:
        if self._stored is None:
            samples = self._passed_on_samples
            if not samples:
                return None
            return samples[0] if len(samples) == 1 else digest_of(samples)

        span = min(len(self), _SAMPLED_SPAN_IF_ENDLESS) if self.is_endless else len(self)
        indices = sampled_indices(span).tolist()
        try:
            return digest_of_examples(self._stored[index] for index in indices)
        except Exception:  # it is reported when its step is read
            return None

    def _wrapper_digest(self) -> str | None:
        """A digest of which examples it picks, if it is a user's wrapper of one of our sources."""
        if self._stored is not None:
            return None
        attributes = trees.attributes(self._given).values()
        has_source = any(isinstance(value, Source) for value in (self._given, *attributes))
        if not has_source and not self._passed_on_samples:
            return None

        def read(index: int) -> list[Any]:
            return self.examples_at(np.array([index]))

        return wrappers.wrapper_digest(self._given, read)

    def _read(self, indices: list[int]) -> Examples:
        if self._reads_many:  # as TFDS and Hugging Face do
            examples = copy_each(self._given.__getitems__(indices))
        else:
            examples = copy_each(self._read_one_by_one(indices))

        if len(examples) != len(indices):
            raise SourceError(f"{self._label} gave {len(examples)} examples for {len(indices)}.")
        if type(None) in map(type, examples):  # `None in examples` would compare arrays
            row = list(map(type, examples)).index(type(None))
            raise filtered(f"{self._label} gave None at index {indices[row]}")
        return examples

    def _read_one_by_one(self, indices: list[int]) -> Iterator[Any]:
        given = self._given
        try:
            for index in indices:
                yield given[index]
        except StopIteration as error:  # which would be taken for the end
            raise RuntimeError(f"{self._label} raised StopIteration at index {index}") from error
        except Exception as error:
            error.add_note(printable(f"(while reading index {index} of {self._label})"))
            raise


def _fingerprint_as_text(fingerprint: Any, label: str) -> str | None:
    if fingerprint is None:
        return None
    if isinstance(fingerprint, str):
        return str.__str__(fingerprint)  # a plain `str`, whatever a subclass prints as
    if isinstance(fingerprint, bytes):
        return fingerprint.hex()
    try:
        return digest_of(fingerprint)
    except TypeError:
        raise SourceError(
            f"the fingerprint of {label} must be JSON-able. Use text, numbers, or lists or dicts "
            "of those."
        ) from None


class _ReadsBatches(_Indexable):
    """Reads a class through its `read_batch`, and copies the result, as it may reuse buffers."""

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        batch = self._given.read_batch(indices.copy())
        batch = _with_arrays_for_nullable_lists(batch, len(indices))

        leaves, treedef = trees.flatten(batch)
        for number, leaf in enumerate(leaves):
            has_rows = isinstance(leaf, list) or np.ndim(leaf) > 0
            rows = len(leaf) if has_rows else "no"
            if rows != len(indices):
                raise SourceError(
                    f"read_batch of {self._label} gave {trees.leaf_paths(batch)[number]} {rows} "
                    f"rows for {len(indices)} indices, from index {indices[0]}. It must give one "
                    "row for each."
                )
        return Columns(treedef.unflatten(map(_copy_of_column, leaves)), len(indices))


def _with_arrays_for_nullable_lists(batch: Any, rows: int) -> Any:
    """Makes an array of each column that is a list with a None, which would pass for a tree."""

    def is_nullable_list(node: Any) -> bool:
        return type(node) is list and len(node) == rows and any(value is None for value in node)

    def is_leaf(node: Any) -> bool:
        return is_nullable_list(node) or trees.is_value_list(node)

    def convert(leaf: Any) -> Any:
        return np.fromiter(leaf, object, rows) if is_nullable_list(leaf) else leaf

    return trees.tree_map(convert, batch, is_leaf=is_leaf)


def _copy_of_column(column: Any) -> Any:
    copy = buffers.copied(column)
    if copy is column:  # which `buffers` does with all but arrays of numbers
        return copy_example(column)
    return copy


class _Grain(_Indexable):
    """Reads a Grain `MapDataset`, at the index `epoch * length + i`.

    Grain takes the epoch from the index, and seeds its shuffles and random maps with it.
    """

    def __init__(self, given: Any, label: str, repeats: bool) -> None:
        super().__init__(given, label, stored=given)
        self._repeats = repeats

        # Batching or slicing an infinite dataset leaves it a length that is merely huge.
        self.is_endless = len(given) > _HUGE_LENGTH and any(map(_is_infinite, _stages(given)))

        names = [type(stage).__name__ for stage in _stages(given)]
        self.has_fixed_records = not any(re.search("Shuffle|Repeat|Mix", name) for name in names)

        # A stage is read for several epochs if Grain repeats it, or if we do.
        repeated = [stage for stage in _stages(given) if _repeats_with_new_seeds(stage)]
        if repeats and not self.is_endless:
            repeated.append(given)
        if any(map(_has_a_cut_shuffle, repeated)):
            raise SourceError(
                f"{label} is a Grain dataset that is sliced after a shuffle. Grain shuffles anew "
                "in each epoch, so later epochs would take in the rows that the slice leaves out. "
                "Fix the split with grain.MapDataset.source(dataset.shuffle(seed)[:n]), and add "
                "random maps after that; or slice before shuffling."
            )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        epoch_starts = epochs * len(self) if self._repeats else 0
        return Deferred(self._read, (epoch_starts + indices).tolist())


# The classes of Grain's stages are private, so these functions go by their names.


def _stages(dataset: Any) -> Iterator[Any]:
    """A Grain dataset, and all that it is made from."""
    yield dataset
    for parent in dataset.parents:
        yield from _stages(parent)


def _is_infinite(stage: Any) -> bool:
    return len(stage) == sys.maxsize


def _repeats_with_new_seeds(stage: Any) -> bool:
    if not type(stage).__name__.startswith("Repeat"):
        return False
    has_several_epochs = len(stage) > len(stage.parents[0])
    return has_several_epochs and getattr(stage, "_reseed_each_epoch", True)


def _has_a_cut_shuffle(dataset: Any) -> bool:
    """Whether some stage of a Grain dataset keeps only a part of what another has shuffled."""
    for stage in _stages(dataset):
        if not type(stage).__name__.startswith(("Slice", "Reindex")):
            continue
        parent = stage.parents[0]
        is_shuffled = any("Shuffle" in type(earlier).__name__ for earlier in _stages(parent))
        if is_shuffled and len(stage) < len(parent):
            return True
    return False
