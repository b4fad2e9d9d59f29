"""Decodes TFDS records a batch at a time, with the result that TFDS gives record by record.

Most of TFDS's time for a small record goes into walking the feature tree. For tensors, labels,
text and images that walk is done once here. Any other feature sends the whole batch to TFDS.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.extras import require
from hostglobal.sources.batches import stack, stack_column

# From each record's map of `tf.train.Feature`s to one stacked leaf, or a dict of them.
_Decode = Callable[[Sequence[Any]], Any]


class _Uncommon(Exception):
    """A feature or a record that is left to TFDS."""


class Decoder:
    def __init__(self, features: Any) -> None:
        self._features = features
        self._kinds = require("tensorflow_datasets", extra="tfds").features
        self._parse = require("tensorflow_datasets.proto", extra="tfds").tf_example_pb2.Example
        try:
            is_dict = type(features) is self._kinds.FeaturesDict
            self._decode = self._compile(features, "") if is_dict else None
        except _Uncommon:
            self._decode = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._features,)

    def __call__(self, records: Sequence[bytes], indices: Sequence[int]) -> Any:
        if self._decode is not None:
            try:
                return self._decode([self._parse.FromString(r).features.feature for r in records])
            except _Uncommon:
                pass
        return stack([self._features.deserialize_example_np(r) for r in records], indices)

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
        return lambda maps: stack_column(
            [feature.decode_example_np(value) for value in _values(maps, key, "bytes_list", 1)]
        )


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
