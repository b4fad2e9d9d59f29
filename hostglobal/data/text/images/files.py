"""One image as a record gives it: where its bytes are, how large it is, and reading it.

A record has an image's bytes, bare or wrapped in some way, or the path of its file. `source_of`
makes either into a `Source`. Records are not to be trusted, so a path must stay in the folder of
the record's own file, and nothing else is ever opened or fetched.

The functions that read take many images at once, so that requests to a bucket go out together. They
give an `ImageError` in the place of each image that fails. A fault of the store itself is no fault
of an image, and is raised.
"""

import base64
import os
import posixpath
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.base.errors import BadRecordError, SourceError, printable
from hostglobal.base.extras import is_a
from hostglobal.base.settings import is_url
from hostglobal.data.media.picture import Picture
from hostglobal.data.text.images.folders import DataFiles, folders_of
from hostglobal.io.storage import remote
from hostglobal.io.storage.files import File, MissingError
from hostglobal.io.storage.listing import one
from hostglobal.io.storage.ranges import read_ranges
from hostglobal.io.storage.urls import Url

_MOST_BYTES = 1 << 30
_FIRST_READ = 1024  # which has most headers. Each further read ends four times as far on
# JPEG, PNG, GIF and BMP. Their size and orientation come before the pixels, and Pillow refuses a
# header that is cut short.
_HEADER_FIRST = (b"\xff\xd8", b"\x89PNG", b"GIF8", b"BM")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class ImageError(Exception):
    """One image cannot be used. The message goes on from words such as "image 2 of record 5"."""


class Size(NamedTuple):
    """That of an image when it is upright, and of its file.

    The `checksum` tells it from other images of that size. It is part of the dataset's identity.
    """

    height: int
    width: int
    nbytes: int
    checksum: int = 0  # which fits an int32


class ImageFile(NamedTuple):
    """The file of an image."""

    name: str  # in full, with links followed
    path: str  # from the folder of its data, and so the same wherever that is copied


Source = bytes | ImageFile


def source_of(value: Any, data_files: DataFiles) -> Source:
    """Where the bytes of an image are. One of `data_files` gives it as `value`."""
    if isinstance(value, Mapping):  # Hugging Face's struct, or OpenAI's `image_url`
        given = [value[key] for key in ("bytes", "path", "url") if value.get(key) is not None]
        value = given[0] if given else None

    is_flat_array = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8
    if is_flat_array or isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if is_a(value, "PIL.Image", "Image"):
        raise ImageError(
            "is decoded already, but only encoded images are passed on. Give its file's bytes; "
            "with datasets, cast the column to Image(decode=False)."
        )
    if not isinstance(value, str | os.PathLike) or not value:
        raise ImageError(f"is {value!r:.60}, which is neither an image's bytes nor its path")

    text = os.fspath(value)
    prefix = _DATA_URL.match(text)
    if prefix is None:
        return _file_beside(data_files, text)
    try:
        return base64.b64decode(text[prefix.end() :])
    except ValueError as error:
        raise ImageError(f"is a data URL that is not base64 ({error})") from None


def _file_beside(data_files: DataFiles, path: str) -> ImageFile:
    """The file at a path, if that lies under the folder of the `data_files`."""
    if not data_files:
        raise ImageError(
            f"is at {path!r:.100}, but a path must lie under the folder of its record's file, and "
            "this record has no file. Open the records from their file, or give the image's bytes."
        )
    folder, *other_folders = folders_of(data_files)
    if other_folders:
        # Every record is like this one, so it is no `ImageError`, which could be dropped.
        raise SourceError(
            f"the image {path!r:.100} could be under {printable(folder)} or under "
            f"{printable(other_folders[0])}, since its record is zipped from both. Let only one "
            "source of the zip have its column, and put any map before the zip."
        )

    data_file = data_files[0]
    file = _within_bucket(folder, path) if is_url(data_file) else _within_disk(data_file, path)
    if file is None:
        raise ImageError(
            f"is at {path!r:.100}, which is not under {printable(folder)}, the folder of its data. "
            "Nothing else is opened or fetched, even through a link. Copy the images there, and "
            "give their paths from that folder on."
        )
    return file


def _within_disk(data_file: str, path: str) -> ImageFile | None:
    if is_url(path) or not _can_be_a_name(path):
        return None
    folder = os.path.realpath(os.path.dirname(data_file))
    prefix = os.path.join(folder, "")

    # `entry` is the name in its own folder, which may still be a link.
    parent, base_name = os.path.split(os.path.join(folder, path))
    entry = os.path.normpath(os.path.join(os.path.realpath(parent), base_name))
    target = os.path.realpath(entry) if os.path.islink(entry) else entry
    if not entry.startswith(prefix):
        return ImageFile(target, target.removeprefix(prefix)) if target.startswith(prefix) else None

    # In a snapshot of Hugging Face's cache, the data and its images all link into one folder. A
    # record can only name a link that is there already, and nothing else in that folder.
    is_inside = target.startswith(prefix)
    if is_inside or os.path.dirname(target) == os.path.dirname(os.path.realpath(data_file)):
        return ImageFile(target, entry.removeprefix(prefix))
    raise ImageError(
        f"is at {path!r:.100}, a link to {printable(target)}, which is not under "
        f"{printable(folder)}, the folder of its data. Put a copy of the image in the link's place."
    )


def _within_bucket(folder: str, path: str) -> ImageFile | None:
    relative = path.removeprefix(f"{folder}/")
    if is_url(relative) or not _can_be_a_name(relative):
        return None
    relative = posixpath.normpath(relative)
    if relative.partition("/")[0] in ("", ".", ".."):
        return None
    # In a web address, `%2e%2e` would mean `..`, and a `?` would end the path.
    spelled = urllib.parse.quote(relative) if Url.parse(folder).is_http else relative
    return ImageFile(f"{folder}/{spelled}", relative)


def _can_be_a_name(path: str) -> bool:
    """False if it has a control character, or half of a surrogate pair."""
    return re.search(r"[\x00-\x1f\ud800-\udfff]", path) is None


# Counting.


def size_of_bytes(data: bytes) -> Size:
    """The size of an image that is at hand. It also checks that the image is not cut short."""
    try:
        picture = Picture(data)
        picture.check_is_whole()
    except BadRecordError as error:
        raise _damage(error) from None
    return Size(picture.height, picture.width, len(data))


def measure_bytes(data: bytes) -> Size:
    """As `size_of_bytes`, with a checksum of them all."""
    return size_of_bytes(data)._replace(checksum=_checksum(data))


def measure_files(images: Sequence[ImageFile]) -> list[Size | ImageError]:
    """The size of each image. A file is read no further than is needed to find that.

    So its checksum is only of its path and of the bytes that were read.
    """
    opened = _open_all([image.name for image in images])
    results: dict[int, Size | ImageError] = {}
    files: dict[int, File] = {}
    for number, file in enumerate(opened):
        if isinstance(file, ImageError):
            results[number] = file
        else:
            files[number] = file

    # Each round reads some more of every file whose header is not whole yet.
    heads = dict.fromkeys(files, b"")
    while heads:
        ranges = [_next_range(files[number], head) for number, head in heads.items()]
        for number, more in zip(list(heads), read_ranges(ranges)):
            head = heads.pop(number) + more
            result = _size_in_head(head, files[number])
            if result is None:
                heads[number] = head
            elif isinstance(result, ImageError):
                results[number] = result
            else:
                checksum = _checksum(os.fsencode(images[number].path) + head)
                results[number] = result._replace(checksum=checksum)
    return [results[number] for number in range(len(images))]


def _checksum(data: bytes) -> int:
    return crc32(data) >> 1


def _next_range(file: File, head: bytes) -> tuple[File, int, int]:
    stop = file.size
    if not head or head.startswith(_HEADER_FIRST):
        stop = min(stop, max(_FIRST_READ, 4 * len(head)))
    return file, len(head), stop - len(head)


def _size_in_head(head: bytes, file: File) -> Size | ImageError | None:
    """What the first bytes of a file show, or None if more are needed."""
    is_all = len(head) == file.size
    if not is_all and not head.startswith(_HEADER_FIRST):
        sides = _sides_of_webp(head)
        return None if sides is None else Size(*sides, file.size)
    try:
        picture = Picture(head)
    except BadRecordError as error:
        return _damage(error, file.name) if is_all else None
    return Size(picture.height, picture.width, file.size)


def _sides_of_webp(head: bytes) -> tuple[int, int] | None:
    """The height and width of a WebP that states no orientation. Pillow would read all of it."""
    if head[:4] != b"RIFF" or head[8:12] != b"WEBP":
        return None

    def number(start: int, stop: int) -> int:
        return int.from_bytes(head[start:stop], "little")

    fourteen_bits = 0x3FFF
    exif_or_xmp = 0b1100  # among the flags of the extended form
    match head[12:16]:
        case b"VP8 " if head[23:26] == b"\x9d\x01\x2a":
            sides = number(28, 30) & fourteen_bits, number(26, 28) & fourteen_bits
            return sides if all(sides) else None
        case b"VP8L" if head[20] == 0x2F:
            both = number(21, 25)
            return (both >> 14 & fourteen_bits) + 1, (both & fourteen_bits) + 1
        case b"VP8X" if not head[20] & exif_or_xmp:
            return number(27, 30) + 1, number(24, 27) + 1
    return None


def _damage(error: BadRecordError, file_name: str | None = None) -> ImageError:
    """The error for an image that cannot be decoded, with the decoder's reason but no advice."""
    reason = str(error).partition(" (")[2].rpartition("). ")[0]
    where = "" if file_name is None else f"is {printable(file_name)}, which "
    return ImageError(f"{where}cannot be decoded ({reason})")


# Reading.


def read_all(sources: Sequence[Source]) -> list[bytes | ImageError]:
    """The bytes of each image."""
    names = list(dict.fromkeys(source.name for source in sources if isinstance(source, ImageFile)))
    opened = dict(zip(names, _open_all(names)))
    files = {name: file for name, file in opened.items() if isinstance(file, File)}

    contents: dict[str, Any] = dict(opened)
    contents.update(zip(files, read_ranges([(file, 0, file.size) for file in files.values()])))
    return [source if isinstance(source, bytes) else contents[source.name] for source in sources]


def _open_all(names: Sequence[str]) -> list[File | ImageError]:
    urls = {name: Url.parse(name) for name in names if is_url(name)}
    in_buckets = {name: url for name, url in urls.items() if not url.is_on_hub}
    opened: dict[str, File | SourceError] = {}
    if in_buckets:
        opened.update(zip(in_buckets, remote.open_all(list(in_buckets.values()))))

    results: list[File | ImageError] = []
    for name in names:
        file = opened[name] if name in opened else _open_one(name)
        if isinstance(file, MissingError):
            results.append(ImageError(f"is {printable(name)}, which is missing"))
        elif isinstance(file, SourceError):
            results.append(ImageError(f"cannot be opened: {file}"))
        elif file.size > _MOST_BYTES:
            results.append(ImageError(f"is {printable(name)}, which has more than 1 GiB"))
        else:
            results.append(file)
    return results


def _open_one(name: str) -> File | SourceError:
    try:
        return one(name)
    except SourceError as error:
        if is_url(name) and not isinstance(error, MissingError):
            raise
        return error
