"""`xarray`: a source with an example for each index of one dimension of a dataset.

Opening it reads metadata and the coordinates. An example then has a `Lazy` for each
variable, and so making one reads nothing more. Its shards have no keys, since nothing short of
listing every chunk would show that a store has changed; a filter by time needs no cache anyway.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.extras import is_a
from hostglobal.base.settings import is_url
from hostglobal.base.trees import HostText
from hostglobal.data.dataset import BlockLayout, Dataset, Schema, Storage
from hostglobal.data.examples.columns import Column, column_of
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.digests import RowDigests
from hostglobal.data.formats.fields import digests
from hostglobal.data.formats.fields.coordinate import check_order, follows_on, uneven_steps
from hostglobal.data.formats.fields.field import Field
from hostglobal.data.formats.fields.netcdf import NetCdf
from hostglobal.data.formats.fields.outlines import (
    DIFFERING_SCALARS,
    Outline,
    check_alike,
    outline_of,
)
from hostglobal.data.formats.fields.stored import ABSENT_CHUNKS, Stored
from hostglobal.data.formats.fields.zarr_group import ZarrGroup, marker_of
from hostglobal.data.formats.fields.zarr_objects import Objects
from hostglobal.data.identity import Identity
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.data.series import OnGrid, Series
from hostglobal.io.cache.blocks import BlockCache
from hostglobal.io.storage.background import Pool
from hostglobal.io.storage.files import File, ListedPath, Paths
from hostglobal.io.storage.listing import each_of, find, is_folder
from hostglobal.io.storage.listing.patterns import expand_ranges, is_glob
from hostglobal.io.storage.urls import Url

_NETCDF_ENDINGS = (".nc", ".nc4", ".cdf", ".netcdf", ".h5", ".hdf5")
_NETCDF_PATTERN = f"({'|'.join(map(re.escape, _NETCDF_ENDINGS))})$"
_LEAST_BLOCK = 32  # examples, so that most of the windows which share a chunk are in one block

Item = TypeVar("Item")
Result = TypeVar("Result")

# Opening a file, or sampling a field, waits for the shared threads, and so cannot be among them.
_pool = Pool(16, "hostglobal-open")


def xarray(
    dataset: Any,
    *,
    dim: str = "time",
    variables: str | Sequence[str] | None = None,
    gaps: Literal["cut", "span"] | None = None,
    allow: str | Sequence[str] | None = None,
) -> Dataset:
    """A source with an example for each index of `dim`, of which a host reads only its part.

    An example has a `Lazy` for each variable, decoded as xarray decodes it, and the coordinate of
    `dim` as a plain value. Variables of text or of times are plain values too. Times, and a
    coordinate of text, stay on the host unless a transform makes numbers of them.

    Args:
      dataset: The path or URL of a Zarr store; NetCDF-4 files, as a file, a folder or a glob; a
        list of those, in the order of `dim`; or an `xarray.Dataset`. The last is read as it was
        opened, so its chunks are not checked.
      dim: The dimension of which each index is an example.
      variables: Those that an example has. By default, all data variables that have `dim`.
      gaps: What `windows` does where the coordinate skips or repeats a step. With `"cut"`, no
        window crosses such a place, and with `"span"`, windows do. By default it is an error.
      allow: `"absent-chunks"` says that a chunk which is not stored has only the fill value.
        `"differing-scalars"` accepts files that differ in a scalar coordinate, such as `level`.

    Raises:
      SourceError: A chunk is missing, a name is wrong, or files are unlike or out of order.
    """
    if not isinstance(dim, str):
        raise ConfigError(f"dim must be the name of one dimension, but is {dim!r:.80}.")
    if gaps is not None:
        arguments.one_of("gaps", gaps, ("cut", "span"))
    names = arguments.names("variables", variables)
    allowed = arguments.allowed(allow, [ABSENT_CHUNKS, DIFFERING_SCALARS])
    found = _found_in(dataset)

    def outline(one: Stored | File) -> Outline:
        stored = NetCdf(one) if isinstance(one, File) else one
        return outline_of(stored, dim, names, allows_absent=ABSENT_CHUNKS in allowed)

    outlines = _side_by_side(outline, found)
    check_alike(outlines, dim, allows_scalars=DIFFERING_SCALARS in allowed)
    return Fields(outlines, dim, gaps)


def _side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    futures = [_pool.submit(functools.partial(work, item)) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _found_in(dataset: Any) -> Sequence[Stored | File]:
    """The user's dataset; or the Zarr stores, or else the NetCDF files, that some paths name."""
    if is_a(dataset, "xarray", "Dataset"):
        return [Stored(dataset)]
    listed = dataset if isinstance(dataset, list | tuple) else [dataset]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise SourceError(
            "xarray takes an xarray.Dataset, a path or a list of paths, but was given "
            f"{type(dataset).__name__}. Of a DataArray, give .to_dataset(name=...). Join several "
            "Datasets with hg.sources.concat."
        )

    paths: Paths = dataset
    stores = list(_zarr_stores(paths))
    if not stores:
        return find(paths, _NETCDF_PATTERN)
    if len(stores) < len(listed):
        raise SourceError(
            f"{stores[0].name} is a Zarr store, but not all of the paths are. Open each kind "
            "alone, and join them with hg.sources.concat."
        )
    return stores


def _zarr_stores(paths: Paths) -> Iterator[ZarrGroup]:
    """Opens those of some paths that are Zarr stores."""
    for path in each_of(paths):
        if isinstance(path, ListedPath) or not is_folder(path, unless=_NETCDF_ENDINGS):
            continue
        if is_url(path):
            is_pattern = is_glob(Url.parse(path).key) or len(expand_ranges(path)) > 1
            if is_pattern:
                continue

        objects = Objects(path)
        marker = marker_of(objects)
        if marker is not None:
            yield ZarrGroup(objects, marker)
        elif objects.name.endswith(".zarr"):
            raise SourceError(
                f"{objects.name} has no zarr.json and no .zgroup, so it is no Zarr store. Check "
                "the path, and that hidden files were copied too."
            )


class _FieldsShard(RootShard):
    __slots__ = ()
    dataset: "Fields"

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        rows = slice(self.start, self.start + self.examples)
        columns = {}
        for name in names:
            values = self.dataset.flat_column(name, rows)
            if values is not None:
                columns[name] = column_of(list(values))
        other_names = [name for name in names if name not in columns]
        if other_names:
            columns |= super().read_columns(other_names)
        return columns


class Fields(Root, Series, OnGrid):
    """The variables of some files that are alike, with a shard for each file."""

    shard_type = _FieldsShard

    def __init__(self, outlines: Sequence[Outline], dim: str, gaps: str | None) -> None:
        filled = [outline for outline in outlines if outline.length]
        if not filled:
            raise SourceError(f"{outlines[0].stored.name} has no examples: its {dim!r} is empty.")
        self._dim = dim
        self._gaps = gaps
        self._coordinate = _joined_coordinate(filled, dim)
        self.grid = filled[0].grid
        self.grid_name = filled[0].stored.name
        self._outlines_digest = digests.digest_of_outlines(filled)
        self._size_digests = digests.digests_of_file_sizes(filled)

        # What a host keeps of a block depends on the partition, so each field keeps its own chunks.
        # This cache only stands for the blocks, and never loads one.
        rows = np.concatenate([_block_rows(outline, dim) for outline in filled])
        self._blocks = BlockCache(filled[0].stored.name, rows, np.zeros_like(rows), _never_loaded)

        self._fields: dict[str, Field] = {}
        for name in filled[0].forms:
            forms = [(outline.stored, outline.forms[name]) for outline in filled]
            self._fields[name] = Field(name, dim, forms, self._blocks.traffic)

        extents = []
        files = []
        for outline in outlines:
            stored = outline.stored
            extents.append(Extent(outline.length, None if stored.file is None else stored.name))
            if stored.file is not None:
                files.append(stored.file)
        columns = [*self._fields] if self._coordinate is None else [dim, *self._fields]
        storage = Storage(files, is_read_by_block=True, blocking="chunks")
        super().__init__(extents, Schema(columns), storage)

    @property
    def identity(self) -> Identity:
        return Identity(
            self._metadata_digest, lambda: self._sample_digests[0], row_digests=self._row_digests
        )

    @functools.cached_property
    def _metadata_digest(self) -> str:
        forms = [[name, field.dtype.name, field.shape] for name, field in self._fields.items()]
        coordinate = self._coordinate
        coordinate_digest = None if coordinate is None else digests.digest_of_values(coordinate)
        return digest_of(["xarray", self._dim, forms, coordinate_digest, self._outlines_digest])

    @functools.cached_property
    def _sample_digests(self) -> tuple[str, RowDigests]:
        return digests.digests_of_samples(list(self._fields.values()), _side_by_side)

    def _row_digests(self) -> RowDigests:
        _, of_chunks = self._sample_digests
        by_name = {**of_chunks, **self._size_digests}

        # A concat joins digests of one name, and only one of its sources may get other chunks.
        return {f"{name} of {self._metadata_digest}": by_name[name] for name in by_name}

    @property
    def blocks(self) -> BlockLayout:
        return BlockLayout(self._blocks, self._blocks.rows)

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        """Which chunks a step needs is known only once its examples have been transformed."""

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        # A worker is then sent this dataset once, and keeps its open files and its chunks.
        return Deferred(self._examples, indices.tolist())

    def _examples(self, indices: Sequence[int]) -> Examples:
        examples = Examples({} for _ in indices)
        if self._coordinate is not None:
            for example, value in zip(examples, self._coordinate[indices]):
                example[self._dim] = HostText(value) if isinstance(value, str) else value

        for name, field in self._fields.items():
            values: Any = map(field.example, indices)
            if field.dtype.kind in "mMO":  # no device holds a part of these
                values = np.asarray(Lazy(field)[indices])
            for example, value in zip(examples, values):
                example[name] = value
        return examples

    def flat_column(self, name: str, rows: slice) -> np.ndarray | None:
        """Some examples' values, if the name is of a column that has just one for each."""
        if name == self._dim and self._coordinate is not None:
            return self._coordinate[rows]
        if name in self._fields and len(self._fields[name].shape) == 1:
            return np.asarray(Lazy(self._fields[name])[rows])
        return None

    def has_gap_between(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        if self._coordinate is None or self._gaps == "span":
            return np.zeros(len(earlier), bool)

        # Of examples that a sort has brought together, the sort says that they follow on.
        has_gap = later == earlier + 1
        has_gap[has_gap] = self._uneven_steps[earlier[has_gap]]
        if self._gaps is None and has_gap.any():
            index = int(earlier[has_gap.argmax()])
            raise self._unclear_gap(
                index, f"{self._coordinate[index + 1]} in the next", "the source"
            )
        return np.asarray(has_gap)

    def has_gap_at_joint(self, index: int, other: Series | None, other_index: int) -> bool:
        if not isinstance(other, Fields) or other._dim != self._dim:
            return False
        if self._coordinate is None or other._coordinate is None:
            return False
        is_end_to_start = index == len(self) - 1 and other_index == 0
        if not is_end_to_start or follows_on(self._coordinate, other._coordinate):
            return False

        rules = {self._gaps, other._gaps}
        if "cut" not in rules and None in rules:
            after = f"{other._coordinate[0]} in {other.record_name(0)}"
            raise self._unclear_gap(index, after, "both sources")
        return "cut" in rules

    def goes_on_in(self, index: int, other: Series, other_index: int) -> bool:
        if not isinstance(other, Fields) or other._dim != self._dim:
            return False
        if self._coordinate is None or other._coordinate is None:
            return False
        if isinstance(self._coordinate[index], str | bytes):  # labels have no steps
            return False
        if other is self:
            return other_index == index + 1 and not self._uneven_steps[index]
        is_end_to_start = index == len(self) - 1 and other_index == 0
        return is_end_to_start and follows_on(self._coordinate, other._coordinate)

    def _unclear_gap(self, index: int, after: str, whom: str) -> ConfigError:
        assert self._coordinate is not None
        return ConfigError(
            f"{self._dim!r} goes from {self._coordinate[index]} in {self.record_name(index)} to "
            f"{after}, which is not its usual step, so a window there would not be evenly spaced. "
            f'Give {whom} gaps="cut" to have no window cross such a place, or gaps="span" if the '
            "spacing does not matter."
        )

    @functools.cached_property
    def _uneven_steps(self) -> np.ndarray:
        assert self._coordinate is not None
        return uneven_steps(self._coordinate)


def _joined_coordinate(outlines: Sequence[Outline], dim: str) -> np.ndarray | None:
    """The values of `dim` in all the files, if they have any."""
    by_file = [
        (outline.stored.name, outline.coordinate)
        for outline in outlines
        if outline.coordinate is not None
    ]
    if not by_file:
        return None
    check_order(by_file, dim)
    return np.concatenate([values for _, values in by_file])


def _block_rows(outline: Outline, dim: str) -> np.ndarray:
    """The examples in each of a file's blocks. A block is whole chunks of its largest variable."""
    chunk = 1
    chunked = [form for form in outline.forms.values() if form.chunks is not None]
    if chunked:
        # A small variable, such as the bounds of each time, often has one chunk for all examples.
        largest = max(chunked, key=lambda form: np.prod(form.shape, dtype=float))
        assert largest.chunks is not None
        chunk = largest.chunks[largest.dims.index(dim)]
    size = chunk * -(-_LEAST_BLOCK // chunk)
    return np.diff([*range(0, outline.length, size), outline.length])


def _never_loaded(number: int) -> tuple[Any, int]:
    raise AssertionError("fields load their own chunks")
