"""`decode(raw=True)`: the values that a file stores, for images that are data, not pictures.

Pillow is made for pictures. As it decodes, it stretches values of few bits to 0..255, and cuts
colours of 16 bits to 8. The first is undone here. The second cannot be, and so is refused.
"""

import re
from typing import Any

import numpy as np

from hostglobal.base.errors import ConfigError

_PNG_DEPTH_AT = 24  # the byte of the header that has the bits of a sample
_TIFF_DEPTH_TAG = 258
# A PGM's or PPM's header is its kind, its width, its height and its largest value.
_PPM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d++)){3}")


def stored_values(image: Any, data: bytes | None) -> np.ndarray:
    """The values of a Pillow image. `data` is the file that it was opened from, if there is one."""
    values: np.ndarray = np.array(image)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if image.mode == "1":
        return np.asarray(values != 0, np.uint8)
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # which have 16 bits at most
        values = values.astype(np.uint16)

    largest_stored = None if data is None else _largest_value(image, data)
    if largest_stored is None or image.mode == "P" or values.dtype.kind != "u":
        return values
    largest_decoded = np.iinfo(values.dtype).max
    if largest_stored > largest_decoded:
        raise ConfigError(
            f"raw=True cannot give this {image.format}'s values, since Pillow keeps only 8 of the "
            f"{largest_stored.bit_length()} bits where there are several channels. Decode it with "
            "a library that keeps them, such as OpenCV."
        )

    # Pillow stretches a PPM of any range, and other formats only from under 8 bits.
    is_stretched = image.format == "PPM" or largest_stored < 255
    if is_stretched and largest_stored < largest_decoded:
        values = np.rint(values * (largest_stored / largest_decoded)).astype(values.dtype)
    return values


def _largest_value(image: Any, data: bytes) -> int | None:
    """The largest value that the file's header allows, for the formats where that varies."""
    if image.format == "PNG":
        return (1 << data[_PNG_DEPTH_AT]) - 1
    if image.format == "TIFF":
        return (1 << int(np.max(image.tag_v2.get(_TIFF_DEPTH_TAG, 1)))) - 1
    header = _PPM_HEADER.match(data)
    return int(header[1]) if header else None
