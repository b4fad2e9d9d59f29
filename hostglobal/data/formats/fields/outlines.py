"""What an example has of one `Stored`, and whether several of those fit together.

Files of one source are one array cut along `dim`. So they must have the same variables, in the same
units, on the same grid: a file whose latitudes run the other way would else be read upside down.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.formats.fields.coordinate import uneven_steps
from hostglobal.data.formats.fields.stored import Stored, absent_chunk, chunks_of
from hostglobal.io.storage.background import in_parallel

_CHUNKS_AT_ONCE = 16


class Form(NamedTuple):
    """One variable of one file, with its dimensions in their stored order."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype  # once it is decoded. All text is objects
    chunks: tuple[int, ...] | None
    units: str | None


class Outline(NamedTuple):
    """What is known of one file without reading a field.

    Attributes:
      stored: The file.
      length: Its size along `dim`.
      forms: Of the variables that examples have.
      coordinate: The values of `dim`, if it has any.
      grid: The values of the other dimensions that have any, if there are files to compare.
    """

    stored: Stored
    length: int
    forms: dict[str, Form]
    coordinate: np.ndarray | None
    grid: dict[str, np.ndarray]


def outline_of(
    stored: Stored,
    dim: str,
    variables: Sequence[str] | None,
    *,
    allows_absent: bool,
    is_alone: bool,
) -> Outline:
    """Chooses the variables of a file, checks them, and reads its coordinate."""
    dataset = stored.dataset
    if dim not in dataset.sizes:
        raise SourceError(
            f"{stored.name} has no dimension {dim!r}. {suggest(dim, list(dataset.sizes))} Give "
            "dim= the one of which each index is an example."
        )
    names = _chosen(stored, dim, variables)
    forms = {name: _form_of(dataset.variables[name]) for name in names}
    length = int(dataset.sizes[dim])

    coordinate = None
    if _has_coordinate(dataset, dim):
        coordinate = _read_coordinate(stored, dim)
        # The first time is often stored as 0, and a chunk that has only that is left out. Any
        # other that is absent puts the values out of step.
        absent = stored.first_absent(dim)
        if absent is not None and not allows_absent:
            is_text = coordinate.dtype.hasobject and isinstance(coordinate[0], str | bytes)
            if is_text or uneven_steps(coordinate).any():
                raise absent_chunk(f"{absent} is missing")

    grid = {}
    if not is_alone:
        other_dims = {name for form in forms.values() for name in form.dims} - {dim}
        for name in sorted(other_dims):
            if _has_coordinate(dataset, name):
                grid[name] = _read_coordinate(stored, name)

    stored.use(names, allows_absent=allows_absent)
    return Outline(stored, length, forms, coordinate, grid)


def _chosen(stored: Stored, dim: str, variables: Sequence[str] | None) -> list[str]:
    """The names of the variables that examples have, besides the coordinate."""
    dataset = stored.dataset
    if variables is None:
        variables = [name for name in dataset.data_vars if dim in dataset.variables[name].dims]
        if not variables:
            raise SourceError(f"no variable of {stored.name} has the dimension {dim!r}. Check dim.")

    for name in variables:
        if name not in dataset.variables:
            choices = list(dataset.variables)
            raise SourceError(f"{stored.name} has no variable {name!r}. {suggest(name, choices)}")
        dims = dataset.variables[name].dims
        if dim not in dims:
            raise SourceError(
                f"{name!r} of {stored.name} has the dimensions {list(dims)}, and not {dim!r}, so "
                "it is the same for every example. Leave it out of variables, and read it once "
                "with xarray."
            )
    return sorted(name for name in variables if name != dim or not _has_coordinate(dataset, dim))


def _has_coordinate(dataset: Any, dim: str) -> bool:
    return dim in dataset.variables and dataset.variables[dim].dims == (dim,)


def _form_of(variable: Any) -> Form:
    units = variable.attrs.get("units")
    return Form(
        dims=variable.dims,
        shape=variable.shape,
        dtype=_plain(variable.dtype),
        chunks=chunks_of(variable),
        units=None if units is None else str(units),
    )


def _plain(dtype: Any) -> np.dtype:
    """One dtype for all text, since its width differs between files. pandas has further kinds."""
    if not isinstance(dtype, np.dtype) or dtype.kind in "OSUT":
        return np.dtype(object)
    return np.dtype(dtype.str).newbyteorder("=") if dtype.kind != "V" else dtype


def _read_coordinate(stored: Stored, dim: str) -> np.ndarray:
    form = _form_of(stored.dataset.variables[dim])
    (length,) = form.shape
    if not length:
        return np.zeros(0, form.dtype)

    # Appending may have left a chunk for each value, so they are read side by side.
    step = length if form.chunks is None or stored.file is None else form.chunks[0]
    regions = [(slice(start, min(start + step, length)),) for start in range(0, length, step)]
    at_once = min(len(regions), _CHUNKS_AT_ONCE)
    pieces = in_parallel(lambda region: stored.read(dim, region), regions, at_once)
    return np.concatenate([piece.astype(form.dtype) for piece in pieces])


def check_alike(outlines: Sequence[Outline], dim: str) -> None:
    """Raises unless all files have what the first has, but for their sizes along `dim`."""
    first = outlines[0]
    for other in outlines[1:]:
        difference = _difference(first, other, dim)
        if difference is not None:
            raise SourceError(
                f"{first.stored.name} and {other.stored.name} are not parts of one dataset: "
                f"{difference}. Write them alike, or name only what they share in variables=."
            )


def _difference(one: Outline, other: Outline, dim: str) -> str | None:
    unshared = one.forms.keys() ^ other.forms.keys()
    if unshared:
        return f"only one has the variables {sorted(unshared)}"
    if (one.coordinate is None) != (other.coordinate is None):
        return f"only one has values for {dim!r}"

    for name, form in one.forms.items():
        other_form = other.forms[name]
        sizes = _sizes_of_example(form, dim)
        other_sizes = _sizes_of_example(other_form, dim)
        if list(sizes.items()) != list(other_sizes.items()):
            return f"{name!r} has the sizes {sizes} in one, and {other_sizes} in the other"
        # Packed values decode to floats of either width, and the wider holds both.
        are_floats = form.dtype.kind == other_form.dtype.kind == "f"
        if form.dtype != other_form.dtype and not are_floats:
            return f"{name!r} is {form.dtype} in one, and {other_form.dtype} in the other"
        if None not in (form.units, other_form.units) and form.units != other_form.units:
            return f"{name!r} is in {form.units!r} in one, and in {other_form.units!r} in the other"

    for name in itertools.chain(one.grid, other.grid):
        is_in_both = name in one.grid and name in other.grid
        if not is_in_both or not _are_same(one.grid[name], other.grid[name]):
            return f"they have other values for {name!r}"
    return None


def _sizes_of_example(form: Form, dim: str) -> dict[str, int]:
    return {name: size for name, size in zip(form.dims, form.shape) if name != dim}


def _are_same(values: np.ndarray, others: np.ndarray) -> bool:
    if values.dtype.kind == "f" and others.dtype.kind in "fiu":
        # One writer may have rounded them to float32.
        return np.allclose(values, others, rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(values, others)
