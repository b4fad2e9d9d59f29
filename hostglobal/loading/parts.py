"""Reads examples from one source, whichever kind of object that is."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import SourceError
from hostglobal.loading import order
from hostglobal.plan import trees
from hostglobal.sources.base import BatchSource
from hostglobal.sources.batches import unstack
from hostglobal.sources.memory import ArraySource


class Part:
    """A source with its order. `key` is None to read it in sequence."""

    def __init__(self, source: Any, key: int | None, label: str = "the source") -> None:
        self._source = source = _as_source(source, label)
        self._key = key
        self._label = label
        self._is_grain = _is_a(source, "grain", "MapDataset")
        self.length = len(source)
        self.endless = self._is_grain and self.length == sys.maxsize
        if self.endless and key is not None:
            raise SourceError(
                f"{label} is an infinite Grain dataset, which cannot be shuffled. Leave out its "
                ".repeat() and pass epochs=None, or pass shuffle=False."
            )
        if not self.endless and not 0 < self.length <= order.LONGEST:
            raise SourceError(f"{label} has {self.length} examples; it needs from 1 to 2**60.")
        self.reads_batches = hasattr(source, "read_batch")
        self.gives_new_arrays = isinstance(source, BatchSource)
        self.decodes = source.decodes if isinstance(source, BatchSource) else not self.reads_batches

    @property
    def fingerprint(self) -> str | None:
        found = getattr(self._source, "fingerprint", None)
        found = found() if callable(found) else found
        if found is None or isinstance(found, str):
            return found
        try:
            return found.hex() if isinstance(found, bytes) else digest_of(found)
        except TypeError:
            raise SourceError(f"the fingerprint of {self._label} must be JSON-able.") from None

    def sample(self) -> str | None:
        """A digest of three examples, to show whether hosts were given the same data.

        It is for the kinds of source that have no fingerprint, and that people shard or shuffle
        before passing them. A source of the user's own class is never read beyond the host's rows.
        """
        source = self._source
        if _is_a(source, "datasets", "Dataset"):
            source = source.with_format(None)  # its transform may be random
        elif not (self._is_grain or type(source) in (list, tuple, range)):
            return None
        last = 2 if self.endless else self.length - 1
        try:
            leaves = [x for i in (0, last // 2, last) for x in trees.flatten(source[i])[0]]
            return digest_of_arrays(x for x in map(np.asarray, leaves) if not x.dtype.hasobject)
        except Exception:  # it is reported when its step is read
            return None

    def indices(self, positions: np.ndarray) -> np.ndarray:
        """What to read for these positions of the part's stream."""
        places = positions % self.length
        indices = places if self._key is None else order.shuffled(positions, self.length, self._key)
        # Grain takes the epoch from the index, and seeds its random maps with it.
        return positions - places + indices if self._is_grain else indices

    def read_batch(self, indices: np.ndarray) -> Any:
        batch = self._source.read_batch(indices)
        if not self.gives_new_arrays:
            for path, leaf in zip(trees.leaf_paths(batch), trees.flatten(batch)[0]):
                rows = len(leaf) if isinstance(leaf, list) or np.ndim(leaf) else "no"
                if rows != len(indices):
                    raise SourceError(
                        f"read_batch of {self._label} gave {path} {rows} rows for {len(indices)} "
                        f"indices, from index {indices[0]}. It must give one row for each."
                    )
        return batch

    def read_examples(self, indices: np.ndarray) -> list[Any]:
        if self.reads_batches:
            return unstack(self.read_batch(indices), len(indices))
        wanted = indices.tolist()
        if hasattr(self._source, "__getitems__"):  # TFDS and Hugging Face
            examples = list(self._source.__getitems__(wanted))
        else:
            examples = [self._read_example(index) for index in wanted]
        if len(examples) != len(wanted):
            raise SourceError(f"{self._label} gave {len(examples)} examples for {len(wanted)}.")
        for index, example in zip(wanted, examples):
            check_not_filtered(example, f"{self._label} gave None at index {index}")
        return examples

    def _read_example(self, index: int) -> Any:
        try:
            return snapshot(self._source[index])
        except Exception as error:
            error.add_note(f"(while reading index {index} of {self._label})")
            raise


def _as_source(source: Any, label: str) -> Any:
    first = source[:1] if type(source) is list else ()
    items = source.values() if isinstance(source, Mapping) else first
    if any(isinstance(item, BatchSource) for item in items):
        raise SourceError(f"{label} is a collection of sources. Combine them with hg.Mix.")
    columns = type(source) is tuple and all(isinstance(x, np.ndarray) for x in source)
    if columns or isinstance(source, Mapping | np.ndarray):
        return ArraySource(source)
    indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if isinstance(source, str) or not indexable:
        raise SourceError(
            f"{label} is a {type(source).__name__}, but a source has __len__ and __getitem__. "
            "Open files with hg.sources, and wrap an iterable in hg.GlobalIterator."
        )
    return source


def _is_a(source: Any, package: str, name: str) -> bool:
    """Whether `source` is of an optional package's class. It imports nothing."""
    return isinstance(source, getattr(sys.modules.get(package), name, ()))


def snapshot(example: Any) -> Any:
    """A copy, since a source may reuse its buffer, and a transform may write to its argument."""
    if type(example) is dict:
        return {key: snapshot(value) for key, value in example.items()}
    if isinstance(example, np.ndarray):
        return example.copy()
    if trees.is_leaf(example):
        return example.copy() if type(example) is list else example
    return jax.tree.map(snapshot, example, is_leaf=trees.is_value_list)


def check_not_filtered(example: Any, found: str) -> None:
    if example is None:
        raise SourceError(
            f"{found}, as a filter does. A loader needs an example at every index: filter and "
            "batch in Grain, and wrap that in hg.GlobalIterator."
        )
