"""The functions of `hg.images`.

Each checks its arguments and chooses a box of the picture, as torchvision would. The box is known
before any pixel is decoded, which lets `Picture` decode only what that box needs.
"""

import math
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.data.media.picture import Box, Picture

_TRIES = 10  # at a crop that fits, as in torchvision


def decode(data: Any, *, raw: bool = False) -> np.ndarray:
    """Decodes an image to upright RGB, `uint8[height, width, 3]`.

    An EXIF orientation is applied. Grey, CMYK, palettes and 16 bits become 8-bit RGB. What is
    transparent is laid on white, and an animation gives its first frame.

    Args:
      data: The bytes of a JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM file. Or an image that is
        decoded already: Pillow's, or an array of uint8 or uint16 with any channels last.
      raw: Gives the stored values, upright and in their own dtype, as a depth map or a mask of
        classes needs. A palette gives its indices, a file of one channel gives `[height, width]`,
        and an array stays as it is.

    Raises:
      SourceError: The data is no such image, is cut short, or has more pixels than Pillow's
        `Image.MAX_IMAGE_PIXELS`. A loader's `skip_bad` skips these.

    Example:
      >>> pixels = hg.images.decode(hg.sources.tars("data/photos.tar")[0]["jpg"])
    """
    if raw and isinstance(data, np.ndarray) and data.ndim > 1:
        return data.copy()
    picture = Picture(data)
    return picture.stored_values() if raw else picture.whole()


def random_crop(
    data: Any,
    rng: np.random.Generator,
    *,
    size: int | tuple[int, int],
    flip: bool,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> np.ndarray:
    """Decodes a random part of an image, and resizes it to `uint8[height, width, 3]`.

    The part is drawn as by torchvision's `RandomResizedCrop`, and resized by antialiased bilinear
    interpolation.

    Args:
      data: An image, as for `decode`.
      rng: The generator that the transform was given.
      size: The side of the result in pixels, or its height and width.
      flip: Whether to mirror half of the results, left to right. That suits most photographs, but
        not text, digits, or any label that tells left from right.
      scale: The least and the greatest share of the image's area that the part may have.
      ratio: The least and the greatest width of the part, over its height.

    Raises:
      ConfigError: An argument is out of range.
      SourceError: As for `decode`.

    Example:
      >>> def transform(example, rng):
      ...     return {"image": hg.images.random_crop(example["jpg"], rng, size=224, flip=True)}
    """
    shape = arguments.height_and_width(size)
    scale = _positive_range("scale", scale)
    ratio = _positive_range("ratio", ratio)
    if not isinstance(rng, np.random.Generator):
        raise ConfigError(f"rng must be the transform's numpy Generator, but is {rng!r:.60}.")
    if not isinstance(flip, bool | np.bool_):
        raise ConfigError(f"flip must be True or False, but is {flip!r:.60}.")

    picture = Picture(data)
    box = random_box(picture.height, picture.width, rng, scale, ratio)
    is_mirrored = bool(flip) and rng.random() < 0.5
    return picture.resized(box, shape, is_mirrored=is_mirrored)


def center_crop(data: Any, *, size: int | tuple[int, int], resize: int | None = None) -> np.ndarray:
    """Decodes the middle of an image, as `uint8[height, width, 3]`.

    It does what torchvision's `Resize(resize)` and then `CenterCrop(size)` do.

    Args:
      data: An image, as for `decode`.
      size: The side of the result in pixels, or its height and width.
      resize: The length that the image's shorter side is scaled to before it is cropped. By
        default it is the longer side of `size`.

    Raises:
      ConfigError: `resize` is less than `size`.
      SourceError: As for `decode`.

    Example:
      >>> def transform(example, rng):
      ...     return {"image": hg.images.center_crop(example["jpg"], size=224, resize=256)}
    """
    shape = arguments.height_and_width(size)
    if resize is None:
        resize = max(shape)
    resize = arguments.whole_number("resize", resize, least=max(shape))

    picture = Picture(data)
    shorter_side = min(picture.height, picture.width)

    def middle(side: int, wanted: int) -> tuple[float, float]:
        # The crop is placed in the scaled picture and mapped back, so one resize does both steps.
        scaled = resize * side // shorter_side
        start = round((scaled - wanted) / 2)
        return start * side / scaled, (start + wanted) * side / scaled

    top, bottom = middle(picture.height, shape[0])
    left, right = middle(picture.width, shape[1])
    return picture.resized(Box(top, bottom, left, right), shape, is_mirrored=False)


def random_box(
    height: int,
    width: int,
    rng: np.random.Generator,
    scale: tuple[float, float],
    ratio: tuple[float, float],
) -> Box:
    """Draws a box whose area is uniform and whose ratio is log-uniform, among those that fit."""
    least_scale, most_scale = scale
    least_ratio, most_ratio = ratio
    for _ in range(_TRIES):
        scale_draw, ratio_draw, top_draw, left_draw = rng.random(4).tolist()
        area = height * width * (least_scale + scale_draw * (most_scale - least_scale))
        aspect = least_ratio * (most_ratio / least_ratio) ** ratio_draw
        rows = round(math.sqrt(area / aspect))
        columns = round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(top_draw * (height - rows + 1))
            left = int(left_draw * (width - columns + 1))
            return Box(top, top + rows, left, left + columns)

    # None fitted, so take the largest box in the middle that has an allowed ratio.
    rows = max(1, min(height, round(width / least_ratio)))
    columns = max(1, min(width, round(height * most_ratio)))
    top = (height - rows) // 2
    left = (width - columns) // 2
    return Box(top, top + rows, left, left + columns)


def _positive_range(name: str, given: Any) -> tuple[float, float]:
    """Checks an argument that is a least and a greatest number."""
    try:
        least, greatest = map(float, given)
        if 0 < least <= greatest < math.inf:
            return least, greatest
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{name} must be two numbers above 0, the lesser first, but is {given!r}.")
