"""`ZarrGroup`: a Zarr store of version 2 or 3, opened by xarray over our storage.

An absent chunk may be one that has only the fill value, or one that was never copied. Nothing in
the store tells which, so it is refused unless the user says that such chunks are empty. That is
found out before training where a listing is cheap. In a larger store a sample of the chunks is
looked for, and each of the others when it is read.

A shard is written whole, and its index says which of its chunks are empty. So only files count.
"""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of, stable_repr
from hostglobal.base.errors import HostGlobalError, SourceError
from hostglobal.base.extras import require_for
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.formats.fields.stored import (
    OPEN_OPTIONS,
    FileSizes,
    Place,
    Region,
    Stored,
    absent_chunk,
    grid_of,
    naming_damage,
)
from hostglobal.data.formats.fields.zarr_objects import Objects
from hostglobal.io.storage.background import in_parallel
from hostglobal.io.storage.files import File

_MOST_LISTED = 30_000  # files, over all variables. A bucket lists 1,000 to a request
_MOST_SAMPLED = 512
_AT_ONCE = 16


def marker_of(objects: Objects) -> File | None:
    """The file that makes a folder a Zarr group, or None if it is none."""
    marker = objects.file("zarr.json") or objects.file(".zgroup")
    if marker is None and objects.file(".zarray") is not None:
        raise _one_array(objects)
    return marker


def _one_array(objects: Objects) -> SourceError:
    return SourceError(
        f"{objects.name} is one Zarr array, and not a group of them. Give the folder above it; or "
        "open it with zarr, and give hg.Lazy(array) to hg.sources.of."
    )


class ZarrGroup(Stored):
    """The group in a folder. Workers get its metadata as it was when it was opened."""

    reads_runs = True

    def __init__(self, objects: Objects, marker: File) -> None:
        self.name = objects.name
        self.file = marker
        xarray = require_for(self.name, "xarray", extra="xarray")
        require_for(self.name, "zarr", extra="xarray")
        from hostglobal.data.formats.fields.zarr_store import ObjectsStore

        self._objects = objects
        self._cheap_to_list: list[str] = []  # variables, which are the same wherever the store lies
        self._store = ObjectsStore(objects, marker)
        with naming_damage(self.name):
            # Told nothing, xarray would try each form in turn, and warn.
            if marker.name.endswith("zarr.json"):
                version = 3
                document = json.loads(self._store.metadata("zarr.json") or b"")
                if document.get("node_type") == "array":
                    raise _one_array(objects)
                is_consolidated = document.get("consolidated_metadata") is not None
            else:
                version = 2
                is_consolidated = self._store.metadata(".zmetadata") is not None

            backend = xarray.backends.ZarrStore.open_group(
                self._store, mode="r", consolidated=is_consolidated, zarr_format=version
            )
            self._arrays = dict(backend.arrays())
            super().__init__(xarray.open_dataset(backend, **OPEN_OPTIONS))
        self._store.blosc = frozenset(filter(self._is_blosc, self._arrays))

    def use(self, variables: Sequence[str], *, allows_absent: bool) -> None:
        super().use(variables, allows_absent=allows_absent)

        # The variables with the fewest files are listed, for as long as that is cheap.
        to_list = []
        to_sample = []
        file_count = 0
        for variable in sorted(variables, key=self._file_count):
            file_count += self._file_count(variable)
            if file_count <= _MOST_LISTED:
                self._cheap_to_list.append(variable)
            is_cheap = self._objects.can_list and file_count <= _MOST_LISTED
            if is_cheap or self._objects.is_listed_already:
                to_list.append(variable)
            else:
                to_sample.append(variable)

        problems = [*in_parallel(self._list, to_list, _AT_ONCE), self._sample(to_sample)]
        problem = next(filter(None, problems), None)
        if problem is not None and not allows_absent:
            raise absent_chunk(problem)

        self._objects.finish_opening()
        if allows_absent:
            self._store.sparse = frozenset(variables)
        else:
            self._store.required = frozenset(variables)

    def read(self, variable: str, region: Region) -> np.ndarray:
        with naming_damage(f"{self.name}/{variable}"):
            try:
                return super().read(variable, region)
            except HostGlobalError:
                raise
            except Exception:
                self._read_each_file(variable, region)  # since zarr does not say which it was
                raise

    def _read_each_file(self, variable: str, region: Region) -> None:
        """Raises the error of the first file of a region that cannot be read."""
        file_shape = _file_shape(self._arrays[variable])
        indices_by_dim = [
            range(cut.start // size, -(-cut.stop // size)) for cut, size in zip(region, file_shape)
        ]
        for place in itertools.product(*indices_by_dim):
            in_file = tuple(
                slice(max(cut.start, index * size), min(cut.stop, (index + 1) * size))
                for cut, index, size in zip(region, place, file_shape)
            )
            # xarray joins characters into text, which then has a dimension less.
            key = self._key(variable, place + (0,) * (len(file_shape) - len(place)))
            with naming_damage(f"{self.name}/{key}"):
                super().read(variable, in_file)

    def first_absent(self, variable: str) -> str | None:
        key = self._store.first_absent.get(variable)
        return None if key is None else f"{self.name}/{key}"

    def stored_bytes(self, variable: str, place: Place) -> int | None:
        files = self._objects.listed.get(variable)
        if files is None or self._arrays[variable].shards is not None:
            return None
        file = files.get(self._key(variable, place))
        return 0 if file is None else file.size

    def file_sizes(self) -> FileSizes | None:
        layouts = []
        for variable in self._cheap_to_list:
            array = self._arrays[variable]
            codecs = stable_repr([array.filters, array.compressors])
            layouts.append([variable, array.chunks, array.shards, codecs])
        if not self._objects.can_list and not self._objects.is_listed_already:
            return FileSizes(digest_of(layouts), None)

        sizes = []
        for variable in self._cheap_to_list:
            files = self._objects.listed[variable]
            sizes.append([files[key].size if key in files else 0 for key in self._keys(variable)])
        return FileSizes(digest_of(layouts), digest_of(sizes))

    def _list(self, variable: str) -> str | None:
        """Lists a variable's files, and says which are missing, if any are."""
        self._objects.list_variable(variable, self._keys(variable))
        files = self._objects.listed[variable]
        total = self._file_count(variable)
        if len(files) == total:
            return None
        first = next(key for key in self._keys(variable) if key not in files)
        return (
            f"{variable!r} lacks {total - len(files):,} of its {total:,} chunks. "
            f"{self.name}/{first} is missing"
        )

    def _sample(self, variables: Sequence[str]) -> str | None:
        """Looks for chunks from all over some variables, and names one that is missing."""
        keys = []
        for variable in variables:
            count = max(2, _MOST_SAMPLED // len(variables))
            for number in sampled_indices(self._file_count(variable), count):
                keys.append(self._key(variable, np.unravel_index(number, self._grid(variable))))

        files = list(in_parallel(self._objects.file, keys, 2 * _AT_ONCE))
        missing = [key for key, file in zip(keys, files) if file is None]
        return f"{self.name}/{missing[0]} is missing" if missing else None

    def _grid(self, variable: str) -> tuple[int, ...]:
        array = self._arrays[variable]
        return grid_of(array.shape, _file_shape(array))

    def _file_count(self, variable: str) -> int:
        return math.prod(self._grid(variable))

    def _keys(self, variable: str) -> Iterator[str]:
        for place in itertools.product(*map(range, self._grid(variable))):
            yield self._key(variable, place)

    def _key(self, variable: str, place: Sequence[Any]) -> str:
        chunk_key = self._arrays[variable].metadata.encode_chunk_key(tuple(map(int, place)))
        return f"{variable}/{chunk_key}"

    def _is_blosc(self, variable: str) -> bool:
        array = self._arrays[variable]
        if array.shards is not None or not array.compressors:
            return False
        return type(array.compressors[-1]).__name__.startswith("Blosc")


def _file_shape(array: Any) -> tuple[int, ...]:
    """The shape of what one file of a Zarr array has: a shard, or else a chunk."""
    return tuple(array.shards or array.chunks)
