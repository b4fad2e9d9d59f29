"""`hg.images` against Pillow's pixels, and torchvision's rule for crops."""

import io
import math
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps
from sklearn.datasets import load_sample_images

import hostglobal as hg
from hostglobal.data.media.crops import random_box

PHOTO = Image.fromarray(load_sample_images().images[0])  # 640 × 427, with fine detail
BILINEAR, DEFAULTS = Image.Resampling.BILINEAR, ((0.08, 1.0), (3 / 4, 4 / 3))


def saved(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def by_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def distance(found, expected):
    assert found.dtype == np.uint8 and found.flags.c_contiguous and found.flags.writeable
    assert found.shape == np.shape(expected)
    return np.abs(found.astype(int) - np.asarray(expected))


KINDS = {
    "plain": saved(PHOTO),
    "full colour": saved(PHOTO, subsampling=0),
    "progressive": saved(PHOTO, progressive=True),
    "restart markers": saved(PHOTO, restart_marker_rows=1),
    "bytes after the end": saved(PHOTO) + b"\0more",
    "grey": saved(PHOTO.convert("L")),
    "CMYK": saved(PHOTO.convert("CMYK")),
    "PNG with alpha": saved(PHOTO.convert("RGBA"), "PNG"),
    "palette": saved(PHOTO.convert("P"), "PNG", transparency=3),
    "GIF": saved(PHOTO, "GIF"),
    "turned by XMP": saved(PHOTO, xmp=b'<x:xmpmeta><a tiff:Orientation="6"/></x:xmpmeta>'),
    "bytes between markers": saved(PHOTO).replace(b"\xff\xdb", b"more\xff\xdb", 1),
    **{f"turned {x}": saved(PHOTO, x, 6) for x in ("PNG", "WEBP", "TIFF")},
    **{f"orientation {n}": saved(PHOTO, orientation=n) for n in range(2, 9)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_those_of_pillow_and_upright(kind):
    data, whole = KINDS[kind], by_pillow(KINDS[kind])
    assert distance(hg.images.decode(data), whole).max() <= 1
    for seed in range(4):
        rng = np.random.default_rng(seed)
        top, bottom, left, right = random_box(whole.height, whole.width, rng, *DEFAULTS)
        expected = np.asarray(whole.resize((330, 300), BILINEAR, (left, top, right, bottom)))
        expected = expected[:, ::-1] if rng.random() < 0.5 else expected
        found = hg.images.random_crop(data, np.random.default_rng(seed), size=(300, 330), flip=True)
        assert distance(found, expected).max() <= 2


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("size", "resize"), [(224, 256), (180, None), (96, 100), (48, None)])
def test_a_center_crop_is_a_resize_and_then_a_crop(orientation, size, resize):
    whole = by_pillow(data := saved(PHOTO, orientation=orientation))
    sides = [(resize or size) * side // min(whole.size) for side in whole.size]
    left, top = (round((side - size) / 2) for side in sides)
    expected = whole.resize(sides, BILINEAR).crop((left, top, left + size, top + size))
    found = distance(hg.images.center_crop(data, size=size, resize=resize), expected)
    is_shrunk_by_the_decoder = 427 / (resize or size) >= 2
    assert found.mean() < 2.5 if is_shrunk_by_the_decoder else found.max() <= 2


def test_sixteen_bits_are_scaled_and_not_clipped():
    data = saved(Image.fromarray(np.array([[0, 256, 65535]], np.uint16)), "PNG")
    assert hg.images.decode(data).tolist() == [[[0] * 3, [1] * 3, [255] * 3]]


def test_a_crop_is_mirrored_only_if_the_caller_says_so():
    data = saved(Image.fromarray(np.uint8([[0, 255], [0, 255]])), "PNG")

    def left_pixels(**options):
        whole = {"size": 2, "scale": (1, 1), "ratio": (1, 1)} | options
        crops = [hg.images.random_crop(data, np.random.default_rng(n), **whole) for n in range(16)]
        return {crop[0, 0, 0] for crop in crops}

    assert left_pixels(flip=False) == {0}
    assert left_pixels(flip=True) == {0, 255}
    with pytest.raises(TypeError, match="flip"):
        left_pixels()


def test_what_is_transparent_is_laid_on_white():
    glyph = Image.fromarray(np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 128]]]))
    for data in (saved(glyph, "PNG"), saved(glyph.convert("LA"), "PNG"), np.asarray(glyph), glyph):
        assert hg.images.decode(data).tolist() == [[[0] * 3, [255] * 3, [127] * 3]]

    indexed = with_palette([[0, 1]])
    for format in ("PNG", "GIF"):
        data = saved(indexed, format, transparency=1)
        assert hg.images.decode(data).tolist() == [[[0, 1, 2], [255] * 3]]


def with_palette(indices):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(list(range(256)) * 3)
    return image


def png_of(depth, colour_type, width, row):
    """A PNG of one row, for depths that Pillow does not write."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


DEPTHS = np.uint16([[0, 300, 65535]])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(Image.fromarray(DEPTHS), "PNG"), DEPTHS),
        (saved(Image.fromarray(DEPTHS), "PNG", orientation=6), DEPTHS.T),
        (saved(Image.fromarray(DEPTHS.astype(">u2")), "TIFF"), DEPTHS),
        (saved(Image.fromarray(np.float32([[0.5, -1]])), "TIFF"), np.float32([[0.5, -1]])),
        (saved(with_palette([[0, 7, 255]]), "PNG", transparency=7), np.uint8([[0, 7, 255]])),
        (saved(with_palette([[0, 3]]), "PNG", bits=2), np.uint8([[0, 3]])),
        (saved(Image.new("RGBA", (1, 1), (1, 2, 3, 0)), "PNG"), np.uint8([[[1, 2, 3, 0]]])),
        (png_of(1, 0, 2, bytes([0b01000000])), np.uint8([[0, 1]])),
        (png_of(2, 0, 4, bytes([0b00011011])), np.uint8([[0, 1, 2, 3]])),
        (b"P5 2 1 # depth\n1000\n" + struct.pack(">HH", 1, 999), np.uint16([[1, 999]])),
        (DEPTHS[..., None], DEPTHS[..., None]),
    ],
    ids=lambda value: "",
)
def test_raw_gives_the_stored_values(data, expected):
    np.testing.assert_array_equal(hg.images.decode(data, raw=True), expected, strict=True)


def test_raw_refuses_colours_whose_low_bits_would_be_lost():
    data = png_of(16, 2, 1, struct.pack(">HHH", 256, 513, 770))
    assert hg.images.decode(data).tolist() == [[[1, 2, 3]]]
    with pytest.raises(hg.ConfigError, match="only 8 of the 16 bits"):
        hg.images.decode(data, raw=True)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decoded_pixels_are_cropped_as_their_file_is(mode):
    image = PHOTO.resize((64, 48)).convert(mode)
    data = saved(image, "PNG")

    def crops(given):
        random = hg.images.random_crop(given, np.random.default_rng(0), size=16, flip=True)
        return [random, hg.images.center_crop(given, size=16)]

    as_tfds_gives = np.atleast_3d(np.asarray(image))
    for given in (as_tfds_gives, np.asarray(image), image, np.frombuffer(data, np.uint8)):
        np.testing.assert_array_equal(crops(given), crops(data))


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 1), (63, 65), (70, 2000)])
def test_an_image_of_any_shape_can_be_cropped(size):
    data = saved(Image.new("RGB", size, (0, 128, 128)))
    for side in (1, 7, 224):
        crops = [
            hg.images.random_crop(data, np.random.default_rng(n), size=side, flip=True)
            for n in range(5)
        ]
        for crop in [*crops, hg.images.center_crop(data, size=side)]:
            assert distance(crop, np.full((side, side, 3), (0, 128, 128))).max() <= 3


def boxes_by_the_rule(height, width, count):
    """torchvision's rule by rejection, on whole arrays: top, left, rows and columns."""
    rng = np.random.default_rng(1)
    area = height * width * rng.uniform(0.08, 1, (count, 10))
    aspect = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), (count, 10)))
    rows, columns = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
    fits = (rows <= height) & (columns <= width)
    first, is_found = (np.arange(count), fits.argmax(1)), fits.any(1)
    rows = np.where(is_found, rows[first], min(height, round(width * 4 / 3)))
    columns = np.where(is_found, columns[first], min(width, round(height * 4 / 3)))
    spare = np.array([height - rows, width - columns], int)
    return [*np.where(is_found, rng.integers(spare + 1), spare // 2), rows, columns]


@pytest.mark.parametrize(("height", "width"), [(375, 500), (600, 100), (9, 12)])
def test_crops_are_drawn_as_torchvision_draws_them(height, width):
    from scipy.stats import ks_2samp

    rng = np.random.default_rng(0)
    boxes = np.array([random_box(height, width, rng, *DEFAULTS) for _ in range(10_000)])
    top, bottom, left, right = boxes.T
    found = top, left, bottom - top, right - left
    for ours, theirs in zip(found, boxes_by_the_rule(height, width, 10_000)):
        assert ks_2samp(ours, theirs).statistic < 0.025


@pytest.mark.parametrize("kind", ["plain", "progressive", "CMYK", "PNG with alpha", "turned WEBP"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
def test_a_picture_that_is_cut_short_raises_whatever_the_crop(kind, share):
    data = KINDS[kind][: int(share * len(KINDS[kind]))]
    for seed in range(5):
        with pytest.raises(hg.SourceError, match="cannot be decoded"):
            hg.images.random_crop(
                data, np.random.default_rng(seed), size=8, flip=True, scale=(0.01, 0.02)
            )


@pytest.mark.parametrize("kind", ["plain", "progressive", "restart markers", "PNG with alpha"])
def test_a_picture_with_a_hole_raises_where_pillow_would_make_up_pixels(kind):
    data = KINDS[kind]
    with pytest.raises(hg.SourceError, match="cannot be decoded"):
        hg.images.decode(data[: len(data) // 3] + data[len(data) // 2 :])
    with pytest.raises(hg.SourceError, match="cannot be decoded"):
        hg.images.center_crop(data[: len(data) // 4] + data[-2:], size=200, resize=400)


def test_neither_a_thumbnail_nor_pillows_setting_hides_a_cut(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = saved(PHOTO, comment=saved(PHOTO.resize((8, 8))))
    assert hg.images.decode(data).shape == (427, 640, 3)
    with pytest.raises(hg.SourceError, match="cut short"):
        hg.images.decode(data[:-2000])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_too_many_pixels_are_refused_by_the_header_alone(side):
    data = bytearray(saved(Image.new("L", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(hg.SourceError, match="pixels"):
        hg.images.decode(data)


def test_skip_bad_skips_a_bad_picture_but_not_a_wrong_argument():
    def load(size):
        source = [KINDS["plain"]] * 5 + [KINDS["plain"][:9000], b"<html>", b""]
        return hg.Loader(
            source,
            batch_size=8,
            mesh=hg.make_mesh({"data": -1}),
            transform=lambda data, rng: hg.images.random_crop(data, rng, size=size, flip=True),
            skip_bad=8,
            with_valid=True,
        )

    assert np.asarray(next(load(8))[1]).tolist() == [True] * 5 + [False] * 3
    with pytest.raises(hg.ConfigError, match="size must be"):
        next(load(0))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: hg.images.decode({"bytes": x}), "is a dict"),
        (lambda x: hg.images.decode(np.zeros((3, 8, 8), np.uint8)), "Cast or transpose"),
        (lambda x: hg.images.decode(np.zeros((8, 8, 3))), "must be uint8 or uint16"),
        (lambda x: hg.images.center_crop(x, size=224, resize=200), "resize must be"),
        (lambda x: hg.images.random_crop(x, 0, size=8, flip=True), "rng must be"),
        (
            lambda x: hg.images.random_crop(x, None, size=8, flip=True, scale=(1, 0.5)),
            "the lesser first",
        ),
    ],
)
def test_a_wrong_argument_is_named(call, words):
    with pytest.raises(hg.ConfigError, match=words):
        call(KINDS["plain"])
