"""Whatever a loader is given becomes a `Dataset` here. No other module asks for its class."""

import os
import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from hostglobal.base import buffers, trees
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError, printable
from hostglobal.base.extras import is_a
from hostglobal.data.dataset import (
    Dataset,
    Schema,
    Storage,
)
from hostglobal.data.examples.containers import Columns, Deferred, Examples
from hostglobal.data.examples.copying import keep, own
from hostglobal.data.examples.digests import (
    Fingerprint,
    digest_of_examples,
    joined_row_digests,
    sampled_indices,
)
from hostglobal.data.formats.arrow.data_frames import DataFrameDataset
from hostglobal.data.formats.arrow.hugging_face import json_paths_of, with_declared_dtypes
from hostglobal.data.formats.arrow.values import TableDataset
from hostglobal.data.formats.in_memory import ArrayDataset
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root
from hostglobal.data.sources import series, wrappers
from hostglobal.data.sources.source import Source, dataset_of

_MOST_COLUMNS = 8
_READING = ("__len__", "__getitem__", "read_batch")


def as_dataset(given: Any, label: str, *, repeats: bool) -> Dataset:
    """`label` names it in errors. Unless it `repeats`, every epoch of it is like the first."""
    if all(getattr(type(given), name, None) is getattr(Source, name) for name in _READING):
        return dataset_of(given)
    _check_is_one_source(given, label)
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
    columns = type(given) is tuple and all(isinstance(x, np.ndarray) for x in given)
    if columns or isinstance(given, np.ndarray):
        return ArrayDataset(given)
    if isinstance(given, tuple) and _look_like_columns(given):
        raise SourceError(
            f"{label} is a tuple of {len(given)} things of length {len(given[0])}, which could be "
            "columns or examples. Pass columns as a dict, and examples as a list."
        )
    indexable = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, str | bytes | os.PathLike) or not indexable:
        raise SourceError(
            f"{label} is a {type(given).__name__}, but a source has __len__ and __getitem__. "
            "Open files with hg.sources, and wrap an iterable in hg.GlobalIterator. A Mix comes "
            "last: tokenize, filter and pack each of its parts."
        )
    if is_a(given, "grain", "MapDataset"):
        return _Grain(given, label, repeats)
    if _stands_for_getitem(given, "read_batch"):
        return _ReadsBatches(given, label)
    if is_a(given, "datasets", "Dataset"):
        stored = given.with_format(None)  # with no random transform
        schema = Schema(fills_nulls=True, json_paths=json_paths_of(given))
        return _Indexable(with_declared_dtypes(given), label, stored, schema)
    stores = type(given) in (list, tuple, range) or _is_tfds(given)
    return _Indexable(given, label, stored=given if stores else None)


def _stands_for_getitem(given: Any, method: str) -> bool:
    """Whether a method that reads many examples is known to give what `__getitem__` does.

    One that comes through `__getattr__`, or from a base whose `__getitem__` is overridden, belongs
    to the source that a subset wraps.
    """
    if method in trees.attributes(given):
        return True
    for owner in map(vars, type(given).__mro__):
        if method in owner or "__getitem__" in owner:
            return owner.get(method) is not None
    return False


def as_finite_dataset(given: Any, label: str) -> Dataset:
    """For what is read from start to end, once."""
    dataset = as_dataset(given, label, repeats=False)
    if dataset.is_endless:
        raise SourceError(f"{label} is infinite. Leave out its .repeat().")
    if not len(dataset):
        raise SourceError(f"{label} has no examples, and a loader needs at least one.")
    return dataset


def _look_like_columns(items: tuple[Any, ...]) -> bool:
    """Whether they are equally long, and either parts of a table or a few long arrays."""
    first_items = items[:_MOST_COLUMNS]
    arrays = [item for item in first_items if series.is_series(item) or series.is_frame(item)]
    if not arrays:
        arrays = [item for item in first_items if getattr(item, "ndim", 0)]
        if not arrays or len(items) > _MOST_COLUMNS or len(arrays[0]) <= len(items):
            return False
    return all(isinstance(item, Sized) and len(item) == len(arrays[0]) for item in items)


def _is_tfds(given: Any) -> bool:
    return is_a(given, "tensorflow_datasets.core.data_sources.base", "BaseDataSource")


def _check_is_one_source(given: Any, label: str) -> None:
    first = given[:1] if type(given) is list else ()
    for item in given.values() if isinstance(given, Mapping) else first:
        is_split = is_a(item, "datasets", "Dataset") or is_a(item, "datasets", "IterableDataset")
        if isinstance(given, Mapping) and (is_split or _is_tfds(item)):
            raise SourceError(
                f"{label} is a whole dataset, with the splits {list(given)}; choose a split, as "
                f"in dataset[{next(iter(given))!r}]."
            )
        if isinstance(item, Source) or is_a(item, "grain", "MapDataset"):
            raise SourceError(
                f"{label} is a collection of sources. Join them by hg.Mix or hg.sources.concat."
            )


class _Indexable(Root):
    """Reads one example at a time, or many through `__getitems__`.

    `stored` is where examples may be read in order to tell the source from others. A class of the
    user's has none, since it may be random by design. If it has no fingerprint either, the loader
    samples it leaf by leaf.
    """

    def __init__(
        self, given: Any, label: str, stored: Any = None, schema: Schema | None = None
    ) -> None:
        self._given = given
        self._label = label
        self._stored = stored
        self._reads_many = _stands_for_getitem(given, "__getitems__")
        storage = Storage(is_in_memory=type(given) in (list, tuple, range))
        super().__init__([Extent(len(given))], schema, storage)
        declared = getattr(given, "fingerprint", None)
        declared = declared() if callable(declared) else declared
        self._digest = _as_text(declared, label)
        fingerprints = [
            x for x in trees.flatten(declared, lambda _: False)[0] if type(x) is Fingerprint
        ]
        self._passed_on = [each.sample for each in fingerprints]
        self._row_digests = joined_row_digests([each.rows for each in fingerprints])

    @property
    def identity(self) -> Identity:
        return Identity(
            self._digest,
            self._content_digest,
            selection_digest=self._selection_digest,
            has_unsampled_class=self._stored is None and self._digest is None,
            row_digests=lambda: self._row_digests,
        )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        return Deferred(self._read, indices.tolist())

    def _content_digest(self) -> str | None:
        if self._stored is None:
            ours = self._passed_on
            return digest_of(ours) if len(ours) > 1 else next(iter(ours), None)
        indices = sampled_indices(min(len(self), 1024) if self.is_endless else len(self))
        try:
            return digest_of_examples(self._stored[i] for i in indices.tolist())
        except Exception:  # it is reported when its step is read
            return None

    def _selection_digest(self) -> str | None:
        if self._stored is not None:
            return None
        parts = [self._given, *trees.attributes(self._given).values()]
        if not self._passed_on and not any(isinstance(part, Source) for part in parts):
            return None
        return wrappers.selection_digest(self._given, lambda i: self.examples_at(np.array([i])))

    def _read(self, indices: list[int]) -> Examples:
        if self._reads_many:  # TFDS and Hugging Face
            examples = keep(self._given.__getitems__(indices))
        else:
            examples = keep(self._each(indices))
        if len(examples) != len(indices):
            raise SourceError(f"{self._label} gave {len(examples)} examples for {len(indices)}.")
        if type(None) in map(type, examples):
            index = next(i for i, example in zip(indices, examples) if example is None)
            raise filtered(f"{self._label} gave None at index {index}")
        return examples

    def _each(self, indices: list[int]) -> Iterator[Any]:
        given = self._given
        try:
            for index in indices:
                yield given[index]
        except StopIteration as error:  # which would be taken for the end
            raise RuntimeError(f"{self._label} raised StopIteration at index {index}") from error
        except Exception as error:
            error.add_note(printable(f"(while reading index {index} of {self._label})"))
            raise


def _as_text(fingerprint: Any, label: str) -> str | None:
    if fingerprint is None or isinstance(fingerprint, str):
        return fingerprint and str.__str__(fingerprint)
    try:
        return fingerprint.hex() if isinstance(fingerprint, bytes) else digest_of(fingerprint)
    except TypeError:
        raise SourceError(
            f"the fingerprint of {label} must be JSON-able. Use text, numbers, or lists or dicts "
            f"of those."
        ) from None


def filtered(found: str) -> SourceError:
    return SourceError(
        f"{found}, as a filter does. A loader needs an example at every index: use "
        "hg.sources.of(source).filter(...), or filter and batch in Grain, and wrap that in "
        "hg.GlobalIterator."
    )


class _ReadsBatches(_Indexable):
    """A class with `read_batch`, which may reuse its buffers."""

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        batch = self._given.read_batch(indices.copy())

        def is_column(node: Any) -> bool:
            return type(node) is list and len(node) == len(indices) and _has_null(node)

        batch = trees.tree_map(
            lambda x: np.fromiter(x, object, len(x)) if is_column(x) else x,
            batch,
            is_leaf=lambda node: is_column(node) or trees.is_value_list(node),
        )
        leaves, treedef = trees.flatten(batch)
        for i, leaf in enumerate(leaves):
            rows = len(leaf) if isinstance(leaf, list) or np.ndim(leaf) else "no"
            if rows != len(indices):
                raise SourceError(
                    f"read_batch of {self._label} gave {trees.leaf_paths(batch)[i]} {rows} rows "
                    f"for {len(indices)} indices, from index {indices[0]}. It must give one row "
                    "for each."
                )
        return Columns(treedef.unflatten(map(_own_column, leaves)), len(indices))


def _has_null(values: list[Any]) -> bool:
    return any(value is None for value in values)


def _own_column(leaf: Any) -> Any:
    return own(leaf) if (column := buffers.copied(leaf)) is leaf else column


class _Grain(_Indexable):
    """Grain takes the epoch from the index, and seeds its shuffles and random maps with it."""

    def __init__(self, given: Any, label: str, repeats: bool) -> None:
        super().__init__(given, label, stored=given)
        self._repeats = repeats
        # Batching or slicing an infinite dataset leaves it a length that is merely huge.
        infinite = (len(step) == sys.maxsize for step in _steps(given))
        endless = len(given) > 1 << 40 and any(infinite)
        self.is_endless = endless
        repeated = [step for step in _steps(given) if _repeats_anew(step)]
        repeated += [given] * (repeats and not endless)
        if any(_cuts_a_shuffle(step) for each in repeated for step in _steps(each)):
            raise SourceError(
                f"{label} is a Grain dataset that is sliced after a shuffle. Grain shuffles anew "
                "in each epoch, so later epochs would take in the rows that the slice leaves out. "
                "Fix the split with grain.MapDataset.source(dataset.shuffle(seed)[:n]), and add "
                "random maps after that; or slice before shuffling."
            )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        shift = epochs * len(self) if self._repeats else 0
        return Deferred(self._read, (shift + indices).tolist())


def _steps(dataset: Any) -> Iterator[Any]:
    """A Grain dataset, and all that it is made from."""
    yield dataset
    for parent in dataset.parents:
        yield from _steps(parent)


def _repeats_anew(dataset: Any) -> bool:
    is_repeat = type(dataset).__name__.startswith("Repeat") and len(dataset) > len(
        dataset.parents[0]
    )
    return is_repeat and getattr(dataset, "_reseed_each_epoch", True)


def _cuts_a_shuffle(dataset: Any) -> bool:
    if not type(dataset).__name__.startswith(("Slice", "Reindex")):
        return False
    parent = dataset.parents[0]
    return len(dataset) < len(parent) and any("Shuffle" in type(s).__name__ for s in _steps(parent))
