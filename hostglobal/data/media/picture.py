"""An image that is yet to be decoded, turned upright and resized.

Pillow reads a file's header. simplejpeg decodes it if it can, and else Pillow does. Pixels that
are decoded already are held as a Pillow image too, so that they take the same way from there.
"""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import BadRecordError, ConfigError, array_type, summarise
from hostglobal.base.extras import require
from hostglobal.data.media import jpeg
from hostglobal.data.media.raw import stored_values

# Pillow knows more, but hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_ORIENTATION = 0x0112  # the EXIF tag


@functools.cache
def _library(module: str) -> Any:
    """A module of the `images` extra. It is kept, since each image asks for several."""
    return require(module, extra="images")


class Box(NamedTuple):
    """A part of a picture, in pixels."""

    top: float
    bottom: float
    left: float
    right: float


class _Turn(NamedTuple):
    """What makes stored pixels upright, in this order."""

    transposes: bool = False
    flips_rows: bool = False
    flips_columns: bool = False


# For each value of the EXIF orientation. With 1, the pixels are upright as they are.
_TURNS = {
    2: _Turn(flips_columns=True),
    3: _Turn(flips_rows=True, flips_columns=True),
    4: _Turn(flips_rows=True),
    5: _Turn(transposes=True),
    6: _Turn(transposes=True, flips_columns=True),
    7: _Turn(transposes=True, flips_rows=True, flips_columns=True),
    8: _Turn(transposes=True, flips_rows=True),
}


class Picture:
    """One image, of which only the header is read until pixels are asked for.

    Its `height` and `width`, and any `Box` that it is given, are those of the upright picture.
    """

    def __init__(self, data: Any) -> None:
        if data is None:
            raise BadRecordError("the image is None. Mend or remove that example.")
        self._data = _file_in(data)  # None for an image that is decoded already
        with self._naming_errors():
            self._image = _as_pillow(data) if self._data is None else _opened(self._data)
            self._is_jpeg = self._data is not None and self._image.format in ("JPEG", "MPO")
            self._turn = _turn_of(self._image)

        self.width, self.height = self._image.size
        if self._turn.transposes:
            self.height, self.width = self._image.size

    def check_is_whole(self) -> None:
        """Raises for a JPEG or a PNG that is cut short, without decoding it."""
        with self._naming_errors():
            self._check_is_whole()

    def stored_values(self) -> np.ndarray:
        """The values in the file, with no change but that they are upright."""
        with self._naming_errors():
            self._check_is_whole()
            self._check_jpeg_decodes()
            values = stored_values(self._image, self._data)
        return np.ascontiguousarray(_upright(values, self._turn))

    def whole(self) -> np.ndarray:
        """All of the picture, as upright RGB."""
        pixels = self._decoded(self._image.height, shrink=1)
        return _turned(pixels, self._turn)

    def resized(self, box: Box, shape: tuple[int, int], *, is_mirrored: bool) -> np.ndarray:
        """A part of the picture as upright RGB, resized to that height and width."""
        # It is cut and resized as it is stored, and turned last, when it has the fewest pixels.
        top, bottom, left, right = self._stored_box(box)
        if self._turn.transposes:
            shape = shape[::-1]

        # How many stored pixels make one of the result.
        row_step = (bottom - top) / shape[0]
        column_step = (right - left) / shape[1]
        shrink = 1
        if self._is_fast_jpeg:
            shrink = jpeg.shrink_for(min(row_step, column_step), min(self._image.size))

        rows_needed = math.ceil(bottom + row_step) + shrink  # the filter reaches below the box
        pixels = self._decoded(rows_needed, shrink)
        shrunk_box = Box(top / shrink, bottom / shrink, left / shrink, right / shrink)
        pixels = _resize(pixels, shrunk_box, shape)

        turn = self._turn
        if is_mirrored:
            turn = turn._replace(flips_columns=not turn.flips_columns)
        return _turned(pixels, turn)

    def _stored_box(self, box: Box) -> Box:
        """Where a box of the upright picture lies in the stored pixels: the turn, undone."""
        if self._turn.flips_rows:
            box = box._replace(top=self.height - box.bottom, bottom=self.height - box.top)
        if self._turn.flips_columns:
            box = box._replace(left=self.width - box.right, right=self.width - box.left)
        if self._turn.transposes:
            box = Box(top=box.left, bottom=box.right, left=box.top, right=box.bottom)
        return box

    @property
    def _is_fast_jpeg(self) -> bool:
        """Whether `jpeg.py` can decode it."""
        return self._is_jpeg and self._image.mode in ("RGB", "L")

    def _decoded(self, rows: int, shrink: int) -> np.ndarray:
        """At least so many of the first rows, as they are stored, at 1/`shrink` of their size."""
        with self._naming_errors():
            self._check_is_whole()
            if self._data is not None and self._is_fast_jpeg:
                pixels = jpeg.decode(self._data, self._image.size, rows, shrink)
                if pixels is not None:
                    return pixels
            return _as_rgb(self._image.reduce(shrink) if shrink > 1 else self._image)

    def _check_is_whole(self) -> None:
        """Raises for a file that is cut short, which a decoder may not notice."""
        if self._data is None:
            return
        if self._is_jpeg:
            jpeg.check_whole(self._data)
        elif self._image.format == "PNG":  # decoding would not look at its checksums
            _library("PIL.Image").open(io.BytesIO(self._data), formats=["PNG"]).verify()

    def _check_jpeg_decodes(self) -> None:
        """Raises for damage in a JPEG that simplejpeg notices, and Pillow would paint over."""
        if self._is_fast_jpeg:
            self._decoded(self._image.height, shrink=1)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Turns whatever a decoder raises into a `BadRecordError`, which `skip_bad` can skip."""
        try:
            yield
        except (MemoryError, ImportError, ConfigError, BadRecordError):
            raise  # these are no fault of the image, or say so already
        except Exception as error:
            reason = summarise(error)
            if self._data is not None and isinstance(error, _library("PIL").UnidentifiedImageError):
                reason = f"it starts with {self._data[:12]!r}, and is no {', '.join(_FORMATS)}"
            image = "an image" if self._data is None else f"an image of {len(self._data):,} bytes"
            raise BadRecordError(
                f"{image} cannot be decoded ({reason}). Mend or remove that example; skip_bad lets "
                "a run go on without it."
            ) from None


def _file_in(data: Any) -> bytes | None:
    """The bytes of an image file, if `data` is those. Some formats keep them as a flat array."""
    is_flat_array = isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype == np.uint8
    if is_flat_array or isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    return None


def _opened(data: bytes) -> Any:
    """A Pillow image, of which mostly only the header has been read."""
    pillow = _library("PIL.Image")
    image = pillow.open(io.BytesIO(data), formats=_formats())
    most_pixels = pillow.MAX_IMAGE_PIXELS or math.inf
    if image.width * image.height > most_pixels:
        raise ValueError(
            f"it has {image.width:,} × {image.height:,} pixels, and "
            f"PIL.Image.MAX_IMAGE_PIXELS allows {most_pixels:,}"
        )
    if image.format == "TIFF":  # Pillow turns it upright as it loads it
        image.load()
    return image


def _as_pillow(data: Any) -> Any:
    """A Pillow image of pixels that are decoded already, as TFDS and `datasets` give them."""
    pillow = _library("PIL.Image")
    if isinstance(data, pillow.Image):
        return data
    if not isinstance(data, np.ndarray):
        raise ConfigError(
            f"data must be the bytes of an image file, or its pixels, but is a "
            f'{type(data).__name__}. Pass the field that has them, such as example["jpg"] or '
            'example["image"]["bytes"].'
        )

    has_channels = data.ndim == 3 and 1 <= data.shape[2] <= 4
    if data.dtype not in (np.uint8, np.uint16) or not (data.ndim == 2 or has_channels):
        raise ConfigError(
            f"data is {array_type(data.dtype, data.shape)}, but pixels must be uint8 or uint16, "
            "with the shape [height, width] or [height, width, channels] for up to 4 channels. "
            "Cast or transpose it first."
        )
    if not data.size:
        raise BadRecordError("the image has no pixels. Mend or remove that example.")
    if has_channels and data.shape[2] == 1:
        return pillow.fromarray(data[..., 0])
    if has_channels and data.dtype == np.uint16:  # Pillow has 16 bits only for one channel
        return pillow.fromarray((data >> 8).astype(np.uint8))
    return pillow.fromarray(data)


@functools.cache
def _formats() -> list[str]:
    """Those of our formats that this Pillow can open."""
    pillow = _library("PIL.Image")
    pillow.init()
    return [name for name in _FORMATS if name in pillow.OPEN]


def _turn_of(image: Any) -> _Turn:
    """The turn that a Pillow image's orientation asks for."""
    if "exif" in image.info or "xmp" in image.info:
        # A picture whose EXIF is damaged stays as it is stored, as it does in a viewer.
        with contextlib.suppress(Exception):
            return _TURNS.get(image.getexif().get(_ORIENTATION), _Turn())
    return _Turn()


def _as_rgb(image: Any) -> np.ndarray:
    """Decodes a Pillow image of any mode to 8-bit RGB."""
    # Mode I has room for 32 bits, but only a TIFF uses more than 16 of them.
    is_16_bit_grey = image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")
    if is_16_bit_grey:
        grey = (np.asarray(image) >> 8).astype(np.uint8)  # Pillow would clip it at 255
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode in ("I", "F"):
        raise ValueError("it has 32 bits a pixel, whose range is unknown")
    image.load()
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # A transparent pixel's colour is arbitrary, and mostly black, as a glyph on it may be.
        pillow = _library("PIL.Image")
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _resize(pixels: np.ndarray, box: Box, shape: tuple[int, int]) -> np.ndarray:
    """Resizes a box of RGB pixels, by antialiased bilinear interpolation."""
    resizer = _library("cykooz_resizer")
    rgb = resizer.PixelType.U8x3
    height, width = shape

    # The library takes bytes, so only the pixels that it will look at are copied for it.
    rows, box_top, box_height = _window(box.top, box.bottom, height, pixels.shape[0])
    columns, box_left, box_width = _window(box.left, box.right, width, pixels.shape[1])
    window = pixels[rows, columns]
    # On an array with gaps, `copy` and then `tobytes` are quicker than `tobytes` alone.
    source = resizer.ImageData(window.shape[1], window.shape[0], rgb, window.copy().tobytes())

    bilinear = resizer.ResizeAlg.convolution(resizer.FilterType.bilinear)
    crop_box = resizer.CropBox(box_left, box_top, box_width, box_height)
    target = resizer.ImageData(width, height, rgb)
    resizer.Resizer().resize(source, target, resizer.ResizeOptions(bilinear, crop_box=crop_box))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)


def _window(start: float, stop: float, wanted: int, side: int) -> tuple[slice, float, float]:
    """Along one side: the pixels that the filter reaches, and the box's start and length there."""
    reach = (stop - start) / wanted + 1
    window_start = max(0, int(start - reach))
    window_stop = min(side, math.ceil(stop + reach))
    # Rounding must not take the box past the edge, which the library refuses.
    length = min(stop, window_stop - 1e-9) - start
    return slice(window_start, window_stop), start - window_start, length


def _turned(pixels: np.ndarray, turn: _Turn) -> np.ndarray:
    """RGB pixels, turned, in an array that is contiguous and may be written to."""
    if not any(turn):
        return pixels if pixels.flags.writeable else pixels.copy()
    pixels = _upright(pixels, turn)
    turned = np.empty(pixels.shape, np.uint8)
    for channel in range(3):  # numpy is several times slower on runs of three bytes
        turned[..., channel] = pixels[..., channel]
    return turned


def _upright(pixels: np.ndarray, turn: _Turn) -> np.ndarray:
    """A view of the pixels, turned."""
    if turn.transposes:
        pixels = pixels.swapaxes(0, 1)
    if turn.flips_rows:
        pixels = pixels[::-1]
    if turn.flips_columns:
        pixels = pixels[:, ::-1]
    return pixels
