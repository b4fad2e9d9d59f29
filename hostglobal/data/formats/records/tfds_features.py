"""Decodes TFDS records a batch at a time, with the result that TFDS gives record by record.

Most of TFDS's time for a small record goes into walking the feature tree. For tensors, labels,
text and images that walk is done once here. Any other feature sends the whole batch to TFDS.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.extras import require
from hostglobal.data.examples.containers import Columns, Examples, Unstacked
from hostglobal.data.examples.stacking import stack_column
from hostglobal.data.formats.records.tfds_images import mend_images

# From each record's map of `tf.train.Feature`s to one column, or a dict of them.
_Decode = Callable[[Sequence[Any]], Any]


class _Uncommon(Exception):
    """A feature or a record that is left to TFDS."""


class Decoder:
    def __init__(self, features: Any) -> None:
        self._features = features
        mend_images(features)
        self._kinds = require("tensorflow_datasets", extra="tfds").features
        self._parse = require("tensorflow_datasets.proto", extra="tfds").tf_example_pb2.Example
        try:
            is_dict = type(features) is self._kinds.FeaturesDict
            self._decode = self._compile(features, "") if is_dict else None
        except _Uncommon:
            self._decode = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._features,)

    def __call__(self, records: Sequence[bytes]) -> Examples | Columns:
        if self._decode is not None:
            try:
                return Columns(self._decode(self._maps(records)), len(records))
            except _Uncommon:
                pass
        return Examples(_as_numpy(self._features.deserialize_example_np(r)) for r in records)

    def stored_values(self, records: Sequence[bytes]) -> list[dict[str, list[Any]]]:
        """What records hold, undecoded. Their bytes would not do: keys come in any order."""
        return [
            {key: [v for _, found in each[key].ListFields() for v in found.value] for key in each}
            for each in self._maps(records)
        ]

    def _maps(self, records: Sequence[bytes]) -> list[Any]:
        return [self._parse.FromString(record).features.feature for record in records]

    def _compile(self, feature: Any, key: str) -> _Decode:
        kinds, kind = self._kinds, type(feature)
        if kind is kinds.FeaturesDict:
            parts = {
                name: self._compile(part, f"{key}/{name}" if key else name)
                for name, part in feature.items()
            }
            return lambda maps: {name: decode(maps) for name, decode in parts.items()}
        if kind not in (kinds.Tensor, kinds.Scalar, kinds.ClassLabel, kinds.Text, kinds.Image):
            raise _Uncommon
        stored = feature.get_serialized_info()
        if isinstance(stored, dict) or None in stored.shape:
            raise _Uncommon
        dtype = np.dtype(stored.np_dtype)
        if dtype.kind in "biuf":
            return lambda maps: _numbers(maps, key, dtype, tuple(stored.shape))
        if stored.shape:
            raise _Uncommon
        return lambda maps: Unstacked(
            _as_numpy(feature.decode_example_np(x)) for x in _values(maps, key, "bytes_list", 1)
        )


def _as_numpy(example: Any) -> Any:
    """With numpy's numbers for Python's, and arrays that a transform can write to."""

    def leaf(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value if value.flags.writeable else value.copy()
        return stack_column([value])[0] if isinstance(value, int | float | list) else value

    if isinstance(example, np.ndarray | bytes):
        return leaf(example)
    return trees.tree_map(leaf, example)


def _values(maps: Sequence[Any], key: str, field: str, size: int) -> list[Any]:
    lists = [getattr(features[key], field).value for features in maps]
    if any(len(values) != size for values in lists):
        raise _Uncommon
    return list(itertools.chain.from_iterable(lists))


def _numbers(maps: Sequence[Any], key: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    field = "float_list" if dtype.kind == "f" else "int64_list"
    values = _values(maps, key, field, math.prod(shape))
    column = np.array(values, dtype).reshape(len(maps), *shape)
    return column if shape else np.array(column.tolist())  # TFDS gives scalars as Python numbers
