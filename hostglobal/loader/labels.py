"""A mix's `label`: each example gets a key with its part's number."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.combining import Make, StableMake
from hostglobal.data.examples.containers import Columns, Deferred, Examples
from hostglobal.loader.read_ahead import Wrapper


@dataclasses.dataclass(frozen=True)
class Label:
    key: str
    number: int
    part: str

    def added_to(self, given: Examples | Columns) -> Examples | Columns:
        if isinstance(given, Columns):
            column = np.full(given.rows, self.number, np.int32)
            return Columns({**self._checked(given.tree), self.key: column}, given.rows)
        label = {self.key: np.int32(self.number)}
        labelled = Examples({**self._checked(example), **label} for example in given)
        if (as_given := getattr(given, "first_as_given", None)) is not None:
            # A view, so that threads still notice a source which reuses its dict.
            labelled.first_as_given = collections.ChainMap(label, as_given)
        return labelled

    def _checked(self, example: Any) -> Mapping[Any, Any]:
        if not isinstance(example, Mapping):
            raise SourceError(
                f'label adds a key to each example, but those of part "{self.part}" are not dicts: '
                f'found {type(example).__name__}. Give them keys, as in {{"x": array}}.'
            )
        if self.key in example:
            raise SourceError(
                f'the examples of part "{self.part}" have a key {self.key!r} already, which the '
                "mix's label would overwrite. Choose another label."
            )
        return example


class Labelled(Wrapper):
    def __init__(self, inner: Dataset, label: Label) -> None:
        super().__init__(inner)
        self._label = label
        self._make = StableMake(functools.partial(_MakeLabelled, label))

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        self.inner.prefetch(indices, epochs)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        given = self.inner.fetch(indices, epochs)
        if isinstance(given, Deferred):
            return Deferred(self._make.around(given.make), given.items)
        labelled = self._label.added_to(given)
        assert isinstance(labelled, Columns)
        return labelled


class _MakeLabelled:
    def __init__(self, label: Label, make: Make) -> None:
        self._label, self._make = label, make

    def __call__(self, items: Any) -> Examples | Columns:
        return self._label.added_to(self._make(items))
