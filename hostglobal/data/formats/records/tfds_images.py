"""Decodes the images that TFDS's numpy reader gets wrong, as its TensorFlow reader would.

It takes a palette's indices for colours and a 1-bit pixel for 0 or 1, and it leaves a file's
channels as they are, whatever the feature declares.
"""

import functools
import io
from typing import Any

import numpy as np

from hostglobal.base.extras import require

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PLAIN_PNG = (b"\x08\0", b"\x08\2", b"\x08\6")  # 8 bits of grey, RGB or RGBA


def mend_images(feature: Any) -> None:
    """Makes each `Image` in a tree of features, which must be our own copy, decode rightly."""
    kinds = require("tensorflow_datasets", extra="tfds").features
    if isinstance(feature, kinds.FeaturesDict):
        for part in feature.values():
            mend_images(part)
    elif isinstance(feature, kinds.Sequence):
        mend_images(feature.feature)
    elif isinstance(feature, kinds.Image) and feature.np_dtype == np.uint8:
        feature.decode_example_np = functools.partial(_decode, feature)


def _decode(feature: Any, data: bytes) -> np.ndarray:
    channels = feature.shape[-1]
    is_plain = data[:2] == b"\xff\xd8" or (data[:4] == b"\x89PNG" and data[24:26] in _PLAIN_PNG)
    if is_plain and channels in (1, 3):
        pixels: np.ndarray = type(feature).decode_example_np(feature, data)
        if pixels.shape[-1] == channels:
            return pixels
    pillow = require("PIL.Image", extra="tfds")
    with pillow.open(io.BytesIO(data)) as image:
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        own = "L" if image.mode == "1" else image.mode if image.mode in _MODES.values() else "RGB"
        pixels = np.array(image.convert(_MODES.get(channels, own)))
    return pixels if pixels.ndim == 3 else pixels[..., None]
