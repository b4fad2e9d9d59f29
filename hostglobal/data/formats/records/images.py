"""A folder for each class, with its images at any depth.

A label is a class's place in a sorted list, so one missing folder shifts every later label. Unless
the user states the classes, they are therefore checked against what else can be seen: folders with
no images, and the folders of the other splits.
"""

import collections
import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.base.settings import is_url
from hostglobal.data.dataset import (
    Storage,
)
from hostglobal.data.examples.columns import Column, columns_in, top_key
from hostglobal.data.examples.containers import Columns, Unstacked
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.records.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.storage.files import File, PathLike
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
    classes = _checked(classes)
    allowed = arguments.allowed(allow, [_UNREAD_IMAGES, _SEVERAL_SPLITS])
    path, part = _folder_and_part(path)
    listed = below(path)
    names = _in_class_folders(listed, _SUFFIXES)
    if not names:
        raise SourceError(
            f"{shown(path)} has no folder with images in it. Give the folder that has one for each "
            "class."
        )

    unread = _in_part(_in_class_folders(listed, _OTHER_PICTURES), part)
    if unread and _UNREAD_IMAGES not in allowed:
        raise SourceError(
            f"{shown(path)} has {len(unread):,} picture(s) in formats that are not read, such as "
            f'{unread[0]!r}. Convert them, or pass allow="{_UNREAD_IMAGES}" to leave them out.'
        )

    filled = {name.partition("/")[0] for name in names}
    if classes is None:
        classes = sorted(filled)
        _refuse_splits_as_classes(path, classes)
        _refuse_empty_classes(path, listed, filled)
        _refuse_classes_of_other_splits(path, filled)
    unnamed = sorted(filled - set(classes))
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
    return ImageDataset(chosen, [listed[name] for name in chosen], classes)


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
    inner_by_class = collections.defaultdict[str, list[str]](list)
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


def _in_class_folders(listed: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    fitting = [name for name in listed if "/" in name and name.lower().endswith(suffixes)]
    return [name for name in fitting if not _is_litter(name)]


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


def _refuse_empty_classes(path: PathLike, listed: Iterable[str], filled: Set[str]) -> None:
    folders = {name.partition("/")[0] for name in listed if "/" in name}
    if not is_url(path):  # a listing has only files, and so no empty folder
        folders.update(folders_in(path))
    empty = sorted(name for name in folders - filled if not _is_litter(name))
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
        theirs = set(_visible_folders(f"{parent}/{sibling}"))
        # With no class in common, it is unlabelled, as `test/unknown/` is, or of another task.
        if not theirs & classes:
            continue
        for lacking in sorted(theirs - classes):
            files = below(f"{parent}/{sibling}/{lacking}")
            if _in_class_folders((f"{lacking}/{file}" for file in files), _SUFFIXES):
                raise SourceError(
                    f"{shown(path)} lacks the class {lacking!r}, which {sibling} beside it has, so "
                    "their labels would differ. Pass the same classes= for every split, as in "
                    "images(..., classes=train.classes)."
                )


def _visible_folders(folder: str) -> list[str]:
    """Empty for a folder that cannot be listed: a user may have access to only their own split."""
    try:
        return [name for name in folders_in(folder) if not _is_litter(name)]
    except SourceError:
        return []


def _is_litter(name: str) -> bool:
    steps = name.split("/")
    return steps[-1].lower() in _LITTER or any(s.startswith(".") or s == "__MACOSX" for s in steps)


class _ImagesShard(RootShard):
    __slots__ = ()
    dataset: "ImageDataset"

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        if any(top_key(name, ["image"]) for name in names):
            return super().read_columns(names)
        return columns_in(self.dataset.without_images(), names)


class ImageDataset(Root):
    shard_type = _ImagesShard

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
        key = Key(digest_of([classes, [file.stamp for file in files]]))
        storage = Storage(
            files,
            remote_bytes=sum(file.size for file in files if file.is_remote),
            refuses_blocks="its images are sorted by class, so a batch would have few classes",
        )
        super().__init__([Extent(len(files), key=key)], storage=storage)

    @property
    def identity(self) -> Identity:
        sampled = sampled_indices(len(self), 8).tolist()
        digest = digest_of(
            [self._names, [file.size for file in self.storage.files], *self._other_labels]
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
        return [[{"file": self.storage.files[i].name, "record": 0}] for i in indices.tolist()]

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return np.flatnonzero([each.name == file and not record for each in self.storage.files])

    def without_images(self) -> Iterator[dict[str, Any]]:
        """Its examples, with None for each image, so that no file is read."""
        for label, name in zip(self._labels, self._names):
            yield {"image": None, "label": label, "path": name}

    def _read(self, indices: Sequence[int]) -> list[bytes]:
        files = self.storage.files
        return read_ranges([(files[i], 0, files[i].size) for i in indices])
