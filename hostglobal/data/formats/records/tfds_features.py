"""Decodes TFDS records a batch at a time, with the result that TFDS gives record by record.

A record is a `tf.train.Example`: a flat map from keys such as `"nested/values"` to lists of
numbers or bytes. The dataset's tree of *features* says what those mean.

Most of TFDS's time for a small record goes into walking that tree. For tensors, labels, text and
images, the walk is done once here, and gives a function for each column. Any other feature sends
the whole batch to TFDS. Either way, we first mend how TFDS decodes some images.
"""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.extras import require
from hostglobal.data.examples.containers import Columns, Examples, Unstacked
from hostglobal.data.examples.stacking import stack_column

_MODE_BY_CHANNELS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # as Pillow names them
_PLAIN_PNG = (b"\x08\0", b"\x08\2", b"\x08\6")  # 8 bits of grey, RGB or RGBA

# From each record's map of `tf.train.Feature`s to one column, or a dict of them.
_DecodeColumn = Callable[[Sequence[Any]], Any]


class _Uncommon(Exception):
    """A feature or a record that is left to TFDS."""


class Decoder:
    """Decodes the records of one dataset. It edits `features`, which must be our own copy."""

    def __init__(self, features: Any) -> None:
        self._features = features
        self._kinds = require("tensorflow_datasets", extra="tfds").features
        self._message = require("tensorflow_datasets.proto", extra="tfds").tf_example_pb2.Example
        self._mend_images(features)

        self._decode_columns: _DecodeColumn | None = None
        if type(features) is self._kinds.FeaturesDict:
            with contextlib.suppress(_Uncommon):
                self._decode_columns = self._column_decoder(features, key="")

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._features,)  # its functions cannot be pickled

    def decode(self, records: Sequence[bytes]) -> Examples | Columns:
        """Makes examples of records: by column if it can, and otherwise one by one."""
        if self._decode_columns is not None:
            try:
                return Columns(self._decode_columns(self._parse(records)), len(records))
            except _Uncommon:
                pass
        deserialize = self._features.deserialize_example_np
        return Examples(_as_numpy(deserialize(record)) for record in records)

    def stored_values(self, records: Sequence[bytes]) -> list[dict[str, list[Any]]]:
        """What records hold, undecoded. Their bytes would not do: keys come in any order."""
        return [
            {key: _stored_list(feature_map[key]) for key in feature_map}
            for feature_map in self._parse(records)
        ]

    def _parse(self, records: Sequence[bytes]) -> list[Any]:
        """Each record's map of `tf.train.Feature`s."""
        return [self._message.FromString(record).features.feature for record in records]

    def _column_decoder(self, feature: Any, key: str) -> _DecodeColumn:
        """Makes the function that decodes one feature of a batch, or raises `_Uncommon`."""
        kinds = self._kinds
        kind = type(feature)  # a subclass may decode in a way of its own
        if kind is kinds.FeaturesDict:
            decoders = {}
            for name, inner in feature.items():
                decoders[name] = self._column_decoder(inner, f"{key}/{name}" if key else name)
            return functools.partial(_decode_dict, decoders)
        if kind not in (kinds.Tensor, kinds.Scalar, kinds.ClassLabel, kinds.Text, kinds.Image):
            raise _Uncommon

        # A tensor whose shape varies is stored under several keys, or as a list of any length.
        stored = feature.get_serialized_info()
        if isinstance(stored, dict) or None in stored.shape:
            raise _Uncommon
        dtype = np.dtype(stored.np_dtype)
        if dtype.kind in "biuf":
            return functools.partial(_decode_numbers, key, dtype, tuple(stored.shape))
        if stored.shape:
            raise _Uncommon
        return functools.partial(_decode_bytes, key, feature)

    def _mend_images(self, feature: Any) -> None:
        """Makes each image of 8 bits, in a tree of features, decode by `_decode_image`."""
        kinds = self._kinds
        if isinstance(feature, kinds.FeaturesDict):
            for inner in feature.values():
                self._mend_images(inner)
        elif isinstance(feature, kinds.Sequence):
            self._mend_images(feature.feature)
        elif isinstance(feature, kinds.Image) and feature.np_dtype == np.uint8:
            feature.decode_example_np = functools.partial(_decode_image, feature)


def _stored_list(stored_feature: Any) -> list[Any]:
    """The numbers or bytes in a `tf.train.Feature`, which has one list, or none."""
    values: list[Any] = []
    for _, stored_list in stored_feature.ListFields():
        values += stored_list.value
    return values


def _decode_dict(decoders: dict[str, _DecodeColumn], maps: Sequence[Any]) -> dict[str, Any]:
    return {name: decode(maps) for name, decode in decoders.items()}


def _decode_numbers(
    key: str, dtype: np.dtype, shape: tuple[int, ...], maps: Sequence[Any]
) -> np.ndarray:
    field = "float_list" if dtype.kind == "f" else "int64_list"
    values = _values_end_to_end(maps, key, field, count=math.prod(shape))
    column = np.array(values, dtype).reshape(len(maps), *shape)
    if shape:
        return column
    return np.array(column.tolist())  # TFDS gives scalars as Python's numbers, which are 64 bits


def _decode_bytes(key: str, feature: Any, maps: Sequence[Any]) -> Unstacked:
    """Decodes a feature that is one string of bytes, such as text or an image."""
    values = _values_end_to_end(maps, key, "bytes_list", count=1)
    return Unstacked(_as_numpy(feature.decode_example_np(value)) for value in values)


def _values_end_to_end(maps: Sequence[Any], key: str, field: str, count: int) -> list[Any]:
    """All the records' values for one key. Each record must have `count` of them."""
    lists = [getattr(feature_map[key], field).value for feature_map in maps]
    if any(len(values) != count for values in lists):
        raise _Uncommon
    return list(itertools.chain.from_iterable(lists))


def _as_numpy(decoded: Any) -> Any:
    """What TFDS decoded, with numpy's numbers for Python's, and arrays that can be written to."""
    if isinstance(decoded, np.ndarray | bytes):  # the usual case, which needs no walk
        return _leaf_as_numpy(decoded)
    return trees.tree_map(_leaf_as_numpy, decoded)


def _leaf_as_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value if value.flags.writeable else value.copy()
    if isinstance(value, int | float | list):
        return stack_column([value])[0]
    return value


def _decode_image(feature: Any, data: bytes) -> np.ndarray:
    """Decodes an image as TFDS does under TensorFlow.

    Its numpy reader takes a palette's indices for colours, and a 1-bit pixel for 0 or 1. It also
    leaves a file's channels as they are, whatever the feature declares.
    """
    channels = feature.shape[-1]
    is_jpeg = data[:2] == b"\xff\xd8"
    is_plain_png = data[:4] == b"\x89PNG" and data[24:26] in _PLAIN_PNG
    if (is_jpeg or is_plain_png) and channels in (1, 3):
        # The instance's method is this function, and the class still has TFDS's own.
        pixels: np.ndarray = type(feature).decode_example_np(feature, data)
        if pixels.shape[-1] == channels:
            return pixels

    pillow = require("PIL.Image", extra="tfds")
    with pillow.open(io.BytesIO(data)) as image:
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.array(image.convert(_mode_for(channels, image.mode)))
    return pixels if pixels.ndim == 3 else pixels[..., None]


def _mode_for(channels: int | None, mode_of_file: str) -> str:
    """Pillow's mode for a feature's channels; or if it declares none, the nearest to the file's."""
    if channels in _MODE_BY_CHANNELS:
        return _MODE_BY_CHANNELS[channels]
    if mode_of_file == "1":
        return "L"
    return mode_of_file if mode_of_file in _MODE_BY_CHANNELS.values() else "RGB"
