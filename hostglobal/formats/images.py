"""A folder for each class, with its images at any depth."""

import logging
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import ConfigError, SourceError, printable, suggest
from hostglobal.examples.columns import Column, columns_in, top_key
from hostglobal.examples.containers import Columns, Unstacked
from hostglobal.examples.digests import digest_of_examples, sampled_indices
from hostglobal.examples.reader import Identity, Layout, Reader, Shard
from hostglobal.formats.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.formats.listing import below, shown
from hostglobal.settings import is_url
from hostglobal.storage.files import File, PathLike
from hostglobal.storage.local import local_path
from hostglobal.storage.ranges import read_ranges

logger = logging.getLogger("hostglobal")

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".jp2", ".jxl"),
)
_LITTER = ("thumbs.db", "desktop.ini")


def images(path: PathLike, *, classes: Sequence[str] | None = None) -> "ImageReader":
    """A source of `{"image": bytes, "label": int, "path": str}`; `classes` names the labels.

    Args:
      path: The folder that has a folder of images for each class.
      classes: The folders' names, in the order of their labels, so that splits agree even if one
        lacks a class. By default they are the folders that have images, sorted.

    Raises:
      SourceError: There are no images, or a folder of images is not in `classes`.
    """
    classes, listed = _checked(classes), below(path)
    found = {name: opener for name, opener in listed.items() if not _is_litter(name)}
    names = [name for name in found if "/" in name and name.lower().endswith(_SUFFIXES)]
    if not names:
        raise SourceError(
            f"{shown(path)} has no folder with images in it. Give the folder that has one for each "
            "class."
        )
    if others := sorted(found.keys() - set(names)):
        text = f"{shown(path)} has {len(others)} file(s) that are not images of a class, such as"
        logger.warning("%s %r; they are not read.", printable(text), others[0])
    filled = {name.partition("/")[0] for name in names}
    if classes is None:
        _warn_of_empty_classes(path, listed, filled)
    elif unnamed := sorted(filled - set(classes)):
        raise SourceError(
            f"{shown(path)} has images in {len(unnamed)} folder(s) that classes does not name, "
            f"such as {unnamed[0]!r}. {suggest(unnamed[0], classes)} Add them to classes, or move "
            "them away."
        )
    return ImageReader(names, [found[name] for name in names], classes or sorted(filled))


def _checked(classes: Sequence[str] | None) -> list[str] | None:
    if classes is None:
        return None
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | Set)
    listed = list(classes) if is_ordered else []
    if not listed or not all(isinstance(x, str) for x in listed) or len(set(listed)) < len(listed):
        raise ConfigError(
            "classes must be a list of the folders' names, each once and in the order of their "
            f"labels, but is {classes!r:.200}."
        )
    return list(map(str, listed))


def _warn_of_empty_classes(path: PathLike, listed: Iterable[str], filled: set[str]) -> None:
    folders = {name.partition("/")[0] for name in listed if "/" in name}
    if not is_url(path):  # a listing has only files
        folders |= {each.name for each in local_path(path).iterdir() if each.is_dir()}
    if empty := sorted(name for name in folders - filled if not _is_litter(name)):
        logger.warning(
            "%s has %d folder(s) with no images, such as %r. They get no label, so labels may "
            "differ from those of another split. Pass the same classes= for every split.",
            *(printable(shown(path)), len(empty), empty[0]),
        )


def _is_litter(name: str) -> bool:
    steps = name.split("/")
    return steps[-1].lower() in _LITTER or any(s.startswith(".") or s == "__MACOSX" for s in steps)


class ImageReader(Reader):
    def __init__(
        self, names: Sequence[str], openers: Sequence[Callable[[], File]], classes: list[str]
    ) -> None:
        folders = [name.partition("/")[0] for name in names]
        self.classes = classes
        labels = {name: label for label, name in enumerate(self.classes)}
        # Labels enter the digest only where they are not those that the names imply.
        used = {name: labels[name] for name in sorted(set(folders))}
        self._other_labels = [] if list(used.values()) == [*range(len(used))] else [used]
        order = sorted(range(len(names)), key=folders.__getitem__)
        self._labels = np.array([labels[folders[i]] for i in order])
        self._names = [names[i] for i in order]
        files = [openers[i]() for i in order]
        for file in files:
            if file.size > MOST_RECORD_BYTES:
                raise too_large(file, "which is all of it")
        # One shard, or a view would need an entry in the cache for each image.
        self.layout = Layout(
            [Shard(len(files), key=digest_of([classes, [file.stamp for file in files]]))],
            files,
            remote_bytes=sum(file.size for file in files if file.is_remote),
            refuses_blocks="its images are sorted by class, so a batch would have few classes",
        )

    @property
    def identity(self) -> Identity:
        sampled = sampled_indices(len(self), 8).tolist()
        digest = digest_of(
            [self._names, [file.size for file in self.layout.files], *self._other_labels]
        )
        return Identity(digest, lambda: digest_of_examples(self._read(sampled)))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        wanted = indices.tolist()
        paths = Unstacked(self._names[i] for i in wanted)
        columns = {
            "image": Unstacked(self._read(wanted)),
            "label": self._labels[indices],
            "path": paths,
        }
        return Columns(columns, len(wanted))

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return [[{"file": self.layout.files[i].name, "record": 0}] for i in indices.tolist()]

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return np.flatnonzero([each.name == file and not record for each in self.layout.files])

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        if any(top_key(name, ["image"]) for name in names):
            return super().read_columns(shard, names)
        rows = zip(self._labels, self._names)
        return columns_in(({"image": None, "label": x, "path": y} for x, y in rows), names)

    def _read(self, indices: Sequence[int]) -> list[bytes]:
        files = self.layout.files
        return read_ranges([(files[i], 0, files[i].size) for i in indices])
