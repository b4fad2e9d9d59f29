"""`Stored`: one dataset as xarray has opened it.

This class serves a user's own `xarray.Dataset`. Its subclasses open a Zarr store or a NetCDF file
through our storage, and so can also tell when a chunk is absent, and which file is at fault.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import HostGlobalError, SourceError, summarise
from hostglobal.io.storage.files import File

ABSENT_CHUNKS = "absent-chunks"
Region = tuple[slice, ...]  # of a variable, with its dimensions in their stored order
Place = tuple[int, ...]

# Without indexes, opening a dataset reads no coordinate. Without a cache, it keeps no values.
OPEN_OPTIONS = {"chunks": None, "cache": False, "create_default_indexes": False}


class FileSizes(NamedTuple):
    """Digests of how a store is cut and compressed, and of the sizes that this gave its files."""

    layout: str
    sizes: str | None  # None where it cannot be listed


class Stored:
    """A dataset whose variables any thread may read.

    Attributes:
      name: What errors call it.
      file: The file that stands for it, unless it is a user's `Dataset`.
      reads_runs: Whether `read` may be given several chunks at once.
    """

    name = "the Dataset"
    file: File | None = None
    reads_runs = False

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @property
    def dataset(self) -> Any:
        """The `xarray.Dataset`, for its metadata. Only `read` may read values from it."""
        return self._dataset

    def use(self, variables: Sequence[str], *, allows_absent: bool) -> None:
        """Says which variables examples have. Refuses absent chunks of those, if it can tell."""
        # A shallow copy, so that workers are sent no more, and the user may change their own.
        self._dataset = self._dataset[list(variables)].copy(deep=False)

    def read(self, variable: str, region: Region) -> np.ndarray:
        """The decoded values of a region, which is whole chunks if the variable has chunks."""
        return np.asarray(self.dataset.variables[variable][region].values)

    def first_absent(self, variable: str) -> str | None:
        """Names an absent chunk that reading has passed over, of a variable that is not in use."""
        return None

    def stored_bytes(self, variable: str, place: Place) -> int | None:
        """The size of a chunk as it is stored, if that is known without a request."""
        return None

    def file_sizes(self) -> FileSizes | None:
        """Of the files of the variables in use, if it has a file for each chunk."""
        return None


def chunks_of(variable: Any) -> tuple[int, ...] | None:
    """The shape of the chunks in which an `xarray.Variable` is stored, or else computed by dask."""
    preferred = variable.encoding.get("preferred_chunks") or {}
    by_dim = dict(variable.chunksizes) | dict(preferred)
    if not all(dim in by_dim for dim in variable.dims):
        return None
    # Uneven chunks come as a list of sizes. Any grid gives the right values.
    return tuple(max(1, int(np.max(by_dim[dim]))) for dim in variable.dims)


def grid_of(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    """The number of chunks along each dimension."""
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks))


def absent_chunk(problem: str) -> SourceError:
    """The error for a chunk that is not there. `problem` starts its first sentence."""
    return SourceError(
        f"{problem}, and would be read as its fill value. If the store was only partly copied or "
        "written, finish that. Writers also leave out a chunk that has only the fill value, such "
        f'as NaN or 0; if this store is whole, pass allow="{ABSENT_CHUNKS}".'
    )


@contextlib.contextmanager
def naming_damage(name: str) -> Iterator[None]:
    """Turns a library's error into one that names a file. Those of our storage do so already."""
    try:
        yield
    except (HostGlobalError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise SourceError(
            f"{name} is damaged, or xarray cannot decode it ({summarise(error, most=300)}). "
            "Write or copy it again."
        ) from error
