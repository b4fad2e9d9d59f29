"""`images`: a folder for each class, with its images at any depth.

The opener lists the files and decides on the classes. `ImageDataset` then reads whole files, and
leaves them undecoded. Here a *name* is an image's path below the folder, such as `cat/0001.jpg`.

A label is a class's place in a sorted list, so one missing folder shifts every later label. Unless
the user states the classes, they are therefore checked against what else can be seen: folders with
no images, and the folders of the other splits.
"""

import collections
import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.base.settings import is_url
from hostglobal.data.dataset import Origin, Records, Storage
from hostglobal.data.examples.columns import Column, columns_in, top_key
from hostglobal.data.examples.containers import Columns, Unstacked
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.records.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.storage.files import Listing, PathLike
from hostglobal.io.storage.listing import below, folders_in, shown
from hostglobal.io.storage.ranges import read_ranges
from hostglobal.io.storage.split_names import (
    is_only_a_split,
    may_name_splits,
    one_of_each_split,
    pattern_of_split,
    splits_named_in,
)

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".jp2", ".jxl"),
)
# Pictures too, but in formats that are not taken for a class's images.
_OTHER_PICTURES = (
    *(".raw", ".dng", ".cr2", ".nef", ".arw", ".heif", ".exr", ".hdr", ".tga", ".psd", ".ico"),
    *(".svg", ".dcm", ".nii", ".nii.gz"),
)
_LITTER = ("thumbs.db", "desktop.ini")
_UNREAD_IMAGES = "unread-images"
_SEVERAL_SPLITS = "several-splits"
_SAMPLED_IMAGES = 8  # for the content digest


def images(
    path: PathLike,
    *,
    classes: Sequence[str] | None = None,
    allow: str | Sequence[str] | None = None,
) -> "ImageDataset":
    """A source of `{"image": bytes, "label": int, "path": str}`; `classes` names the labels.

    Args:
      path: The folder that has a folder of images for each class. If each class has the splits
        inside it, name one after a star, as in `"pets/*/train"`.
      classes: The folders' names, in the order of their labels, so that splits agree even if one
        lacks a class. By default they are its folders, sorted.
      allow: `"unread-images"` passes over pictures in formats that are not read, such as SVG.
        `"several-splits"` reads all of classes that have several splits inside them.

    Raises:
      SourceError: There are no images, a folder of images is not in `classes`, the classes have
        several splits inside them, or without `classes` the labels might differ from those of
        another split.
    """
    classes = _checked_classes(classes)
    allowed = arguments.allowed(allow, [_UNREAD_IMAGES, _SEVERAL_SPLITS])
    path, part = _folder_and_part(path)
    listing = below(path)
    names = _in_class_folders(listing, _SUFFIXES)
    if not names:
        raise SourceError(
            f"{shown(path)} has no folder with images in it. Give the folder that has one for each "
            "class."
        )

    unread = _in_part(_in_class_folders(listing, _OTHER_PICTURES), part)
    if unread and _UNREAD_IMAGES not in allowed:
        raise SourceError(
            f"{shown(path)} has {len(unread):,} picture(s) in formats that are not read, such as "
            f'{unread[0]!r}. Convert them, or pass allow="{_UNREAD_IMAGES}" to leave them out.'
        )

    filled_folders = set(map(_class_of, names))
    if classes is None:
        classes = sorted(filled_folders)
        _refuse_splits_as_classes(path, classes)
        _refuse_empty_classes(path, listing, filled_folders)
        _refuse_classes_of_other_splits(path, filled_folders)
    unnamed = sorted(filled_folders - set(classes))
    if unnamed:
        raise SourceError(
            f"{shown(path)} has images in {len(unnamed)} folder(s) that classes does not name, "
            f"such as {unnamed[0]!r}. {suggest(unnamed[0], classes)} Add them to classes, or move "
            "them away."
        )

    # The classes are those of all the parts, so a label means the same in each.
    chosen = _in_part(names, part)
    if not chosen:
        raise SourceError(f"no class in {shown(path)} has images in {part!r}. Check that name.")
    if _SEVERAL_SPLITS not in allowed:
        _refuse_splits_inside_classes(path, chosen)
    return ImageDataset(listing, chosen, classes)


def _class_of(name: str) -> str:
    return name.partition("/")[0]


def _folder_and_part(path: PathLike) -> tuple[PathLike, str | None]:
    """Divides `pets/*/train` into the folder of the classes, and what to take of each class."""
    folder, star, part = os.fspath(path).partition("/*/")
    if not star:
        return path, None
    return folder, part.rstrip("/") or None


def _in_part(names: list[str], part: str | None) -> list[str]:
    """The files that the pattern `part` matches inside their class, or whose folder it does."""
    if part is None:
        return names
    pattern = re.compile(f"{fnmatch.translate(part)}|{fnmatch.translate(part + '/*')}")
    return [name for name in names if pattern.match(name.partition("/")[2])]


def _refuse_splits_inside_classes(path: PathLike, names: Sequence[str]) -> None:
    """Refuses `cat/train/` beside `cat/test/`, and `cat/train_1.jpg` beside `cat/test_1.jpg`."""
    inner_by_class: dict[str, list[str]] = collections.defaultdict(list)
    for name in names:
        class_name, _, inner = name.partition("/")
        inner_by_class[class_name].append(inner)

    # Data that was split anew keeps its files' old names, so those say nothing within a split.
    is_one_split = bool(splits_named_in(posixpath.basename(shown(path).rstrip("/"))))
    for class_name, inner_names in inner_by_class.items():
        folders = sorted({inner.rpartition("/")[0] for inner in inner_names})
        examples = one_of_each_split(folders, counts_unlabelled=True)
        if not examples and not is_one_split and may_name_splits(inner_names):
            examples = one_of_each_split(inner_names, counts_unlabelled=False)
        if not examples:
            continue

        parts = [pattern_of_split(example) for example in examples]
        globs = [posixpath.join(shown(path), "*", part) for part in parts if part]
        raise SourceError(
            f"the classes in {shown(path)} have several splits inside them, such as "
            f"{class_name}/{examples[0]} and {class_name}/{examples[1]}, so held-out data could "
            f"reach training. Name one, as in {' or '.join(map(repr, globs[:3]))}. To read them "
            f'as one source, pass allow="{_SEVERAL_SPLITS}".'
        )


def _in_class_folders(names: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    """Those files that have one of some suffixes, and lie in a folder that may be a class."""
    fitting = [name for name in names if "/" in name and name.lower().endswith(suffixes)]
    return [name for name in fitting if not _is_litter(name)]


def _checked_classes(classes: Sequence[str] | None) -> list[str] | None:
    """Checks the argument `classes`. A set will not do, since its order differs between hosts."""
    if classes is None:
        return None
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | Set)
    names = list(classes) if is_ordered else []
    are_text = all(isinstance(name, str) for name in names)
    if not names or not are_text or len(set(names)) < len(names):
        raise ConfigError(
            "classes must be a list of the folders' names, each once and in the order of their "
            f"labels, but is {classes!r:.200}."
        )
    return list(map(str, names))


def _refuse_splits_as_classes(path: PathLike, folders: Sequence[str]) -> None:
    """Refuses the folder above the splits. One class among others may still be called "train"."""
    named = [folder for folder in folders if splits_named_in(folder)]
    distinct_splits = {splits_named_in(folder)[-1] for folder in named}
    are_mostly_splits = len(distinct_splits) > 1 and 2 * len(named) > len(folders)
    if are_mostly_splits or all(map(is_only_a_split, folders)):
        raise SourceError(
            f"the folders in {shown(path)} are named as splits are: {', '.join(named[:5])}. Give "
            f"one of them, as in {posixpath.join(shown(path), named[-1])}; or if they are the "
            "classes, name them with classes=."
        )


def _refuse_empty_classes(path: PathLike, listing: Listing, filled_folders: Set[str]) -> None:
    """Refuses a folder with no images, which may or may not be meant to take up a label."""
    folders = {_class_of(name) for name in listing if "/" in name}
    if not is_url(path):  # a listing has only files, and so no empty folder
        folders.update(folders_in(path))
    empty = sorted(name for name in folders - filled_folders if not _is_litter(name))
    if empty:
        raise SourceError(
            f"{shown(path)} has {len(empty)} folder(s) with no images, such as {empty[0]!r}, and "
            "the labels depend on whether those are classes. Name the classes with classes=, the "
            "same for every split."
        )


def _refuse_classes_of_other_splits(path: PathLike, classes: Set[str]) -> None:
    """Refuses a split that lacks a class which a split beside it has.

    The split that has them all is left alone, since it is the one to take `classes` from.
    """
    folder = os.fspath(path).rstrip("/") if is_url(path) else os.path.normpath(shown(path))
    parent, name = posixpath.split(folder)
    if not splits_named_in(name):
        return

    for sibling in _visible_folders(parent):
        if sibling == name or not splits_named_in(sibling):
            continue
        sibling_classes = set(_visible_folders(f"{parent}/{sibling}"))
        # With no class in common, it is unlabelled, as `test/unknown/` is, or of another task.
        if not sibling_classes & classes:
            continue
        for lacking in sorted(sibling_classes - classes):
            files = below(f"{parent}/{sibling}/{lacking}")
            if _in_class_folders((f"{lacking}/{file}" for file in files), _SUFFIXES):
                raise SourceError(
                    f"{shown(path)} lacks the class {lacking!r}, which {sibling} beside it has, so "
                    "their labels would differ. Pass the same classes= for every split, as in "
                    "images(..., classes=train.classes)."
                )


def _visible_folders(folder: str) -> list[str]:
    """The folders in one; or none if it cannot be listed, as another user's split may not be."""
    try:
        return [name for name in folders_in(folder) if not _is_litter(name)]
    except SourceError:
        return []


def _is_litter(name: str) -> bool:
    """Whether a file or a folder is hidden, or is something that Windows or macOS leaves."""
    parts = name.split("/")
    if parts[-1].lower() in _LITTER:
        return True
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


class _ImagesShard(RootShard):
    __slots__ = ()
    dataset: "ImageDataset"

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        # A filter or a split usually goes by the label or the path, and need then read no file.
        if any(top_key(name, ["image"]) for name in names):
            return super().read_columns(names)
        return columns_in(self.dataset.without_images(), names)


class ImageDataset(Root):
    """Images, sorted by their classes' names. Each is a file.

    They are all one shard, or a view would need an entry in the cache for each image.

    Args:
      listing: The files below the folder.
      names: Those of them to read.
      classes: The name of each label.
    """

    shard_type = _ImagesShard

    def __init__(self, listing: Listing, names: Sequence[str], classes: list[str]) -> None:
        self.classes = classes
        self._names = sorted(names, key=_class_of)
        label_of_class = {name: label for label, name in enumerate(classes)}
        self._labels = np.array([label_of_class[_class_of(name)] for name in self._names])

        files = [listing[name]() for name in self._names]
        for file in files:
            if file.size > MOST_RECORD_BYTES:
                raise too_large(file, "which is all of it")

        key = Key(digest_of([classes, [file.stamp for file in files]]))
        storage = Storage(
            files,
            remote_bytes=sum(file.size for file in files if file.is_remote),
            refuses_blocks="its images are sorted by class, so a batch would have few classes",
        )
        super().__init__([Extent(len(files), key=key)], storage=storage)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        wanted = indices.tolist()
        columns = {
            "image": Unstacked(self._read(wanted)),
            "label": self._labels[indices],
            "path": Unstacked(self._names[index] for index in wanted),
        }
        return Columns(columns, len(wanted))

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        files = self.storage.files
        return [[{"file": files[index].name, "record": 0}] for index in indices.tolist()]

    def indices_of(self, records: Records) -> np.ndarray:
        return np.flatnonzero([0 in records.get(image.name, ()) for image in self.storage.files])

    def record_counts(self) -> Iterator[tuple[str | None, int]]:
        return ((file.name, 1) for file in self.storage.files)

    def without_images(self) -> Iterator[dict[str, Any]]:
        """Its examples, with None for each image, so that no file is read."""
        for label, name in zip(self._labels, self._names):
            yield {"image": None, "label": label, "path": name}

    @property
    def identity(self) -> Identity:
        return Identity(self._metadata_digest, lambda: self._content_digest)

    @functools.cached_property
    def _metadata_digest(self) -> str:
        outline: list[Any] = [self._names, [file.size for file in self.storage.files]]

        # Labels enter the digest only where they are not those that the names imply.
        used_labels = list(dict.fromkeys(self._labels.tolist()))
        if used_labels != list(range(len(used_labels))):
            outline.append({self.classes[label]: label for label in used_labels})
        return digest_of(outline)

    @functools.cached_property
    def _content_digest(self) -> str:
        sampled = sampled_indices(len(self), _SAMPLED_IMAGES)
        return digest_of_examples(self._read(sampled.tolist()))

    def _read(self, indices: Sequence[int]) -> list[bytes]:
        files = self.storage.files
        return read_ranges([(files[index], 0, files[index].size) for index in indices])
