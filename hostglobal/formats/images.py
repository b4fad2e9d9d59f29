"""A folder for each class, with its images at any depth."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import SourceError, printable
from hostglobal.examples.containers import Columns, Unstacked
from hostglobal.examples.digests import digest_of_examples, sampled_indices
from hostglobal.examples.reader import Identity, Layout, Reader, shards_of
from hostglobal.formats.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.storage.files import File, PathLike
from hostglobal.storage.listing import below, shown
from hostglobal.storage.ranges import read_ranges

logger = logging.getLogger("hostglobal")

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".jp2", ".jxl"),
)
_LITTER = ("thumbs.db", "desktop.ini")


def images(path: PathLike) -> "ImageReader":
    """A source of `{"image": bytes, "label": int, "path": str}`; `classes` names the labels.

    Args:
      path: The folder that has a folder of images for each class.
    """
    found = {name: opener for name, opener in below(path).items() if not _is_litter(name)}
    names = [name for name in found if "/" in name and name.lower().endswith(_SUFFIXES)]
    if not names:
        raise SourceError(
            f"{shown(path)} has no folder with images in it. Give the folder that has one for each "
            "class."
        )
    if others := sorted(found.keys() - set(names)):
        text = f"{shown(path)} has {len(others)} file(s) that are not images of a class, such as"
        logger.warning("%s %r; they are not read.", printable(text), others[0])
    return ImageReader(names, [found[name] for name in names])


def _is_litter(name: str) -> bool:
    steps = name.split("/")
    return steps[-1].lower() in _LITTER or any(s.startswith(".") or s == "__MACOSX" for s in steps)


class ImageReader(Reader):
    def __init__(self, names: Sequence[str], openers: Sequence[Callable[[], File]]) -> None:
        folders = [name.partition("/")[0] for name in names]
        self.classes = sorted(set(folders))
        labels = {name: label for label, name in enumerate(self.classes)}
        order = sorted(range(len(names)), key=folders.__getitem__)
        self._labels = np.array([labels[folders[i]] for i in order])
        self._names = [names[i] for i in order]
        files = [openers[i]() for i in order]
        for file in files:
            if file.size > MOST_RECORD_BYTES:
                raise too_large(file, "which is all of it")
        self.layout = Layout(
            shards_of(files, [1] * len(files)),
            files,
            remote_bytes=sum(file.size for file in files if file.is_remote),
            refuses_blocks="its images are sorted by class, so a batch would have few classes",
        )

    @property
    def identity(self) -> Identity:
        sampled = sampled_indices(len(self), 8).tolist()
        digest = digest_of([self._names, [file.size for file in self.layout.files]])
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

    def _read(self, indices: Sequence[int]) -> list[bytes]:
        files = self.layout.files
        return read_ranges([(files[i], 0, files[i].size) for i in indices])
