"""What an example has of one `Stored`, and whether several of those fit together.

Files of one source are one array cut along `dim`. So they must have the same variables, in the same
units, on the same grid: a file whose latitudes run the other way would else be read upside down.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError, suggest
from hostglobal.base.extras import is_a
from hostglobal.data.formats.fields.coordinate import uneven_steps
from hostglobal.data.formats.fields.stored import Stored, absent_chunk, chunks_of
from hostglobal.io.storage.background import in_parallel

DIFFERING_SCALARS = "differing-scalars"
_CHUNKS_AT_ONCE = 16
_MOST_READ_WHOLE = 4096  # values of a coordinate that is not a dimension's own
_CORNER_VALUES = 256
_UNSTATED = ("[None]", "[nan]")
_DECODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Form(NamedTuple):
    """One variable of one file, with its dimensions in their stored order."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype  # once it is decoded. All text is objects
    chunks: tuple[int, ...] | None
    units: str | None
    decoding: str  # the attributes by which its stored numbers become its values


class Outline(NamedTuple):
    """What is known of one file without reading a field.

    Attributes:
      stored: The file.
      length: Its size along `dim`.
      forms: Of the variables that examples have.
      coordinate: The values of `dim`, if it has any.
      grid: The values of the other dimensions that have any.
      further: Those of the further coordinates that lack `dim`, such as a scalar level or 2-D
        latitudes. Of a large one, only two corners.
    """

    stored: Stored
    length: int
    forms: dict[str, Form]
    coordinate: np.ndarray | None
    grid: dict[str, np.ndarray]
    further: dict[str, np.ndarray]


def outline_of(
    stored: Stored,
    dim: str,
    variables: Sequence[str] | None,
    *,
    allows_absent: bool,
) -> Outline:
    """Chooses the variables of a file, checks them, and reads its coordinates."""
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
    further = {}
    other_dims = {name for form in forms.values() for name in form.dims} - {dim}
    for name in sorted(other_dims):
        if _has_coordinate(dataset, name):
            grid[name] = _read_coordinate(stored, name)
    for name in dataset.coords:
        if name not in grid and set(dataset.variables[name].dims) <= other_dims:
            further[name] = _read_corners(stored, name)

    stored.use(names, allows_absent=allows_absent)
    return Outline(stored, length, forms, coordinate, grid, further)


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
        decoding=_decoding_of(variable),
    )


def _decoding_of(variable: Any) -> str:
    stated = {name: np.ravel(variable.encoding.get(name)).tolist() for name in _DECODING}
    # Writers differ in whether they say that NaN stands for NaN.
    return str({name: value for name, value in stated.items() if str(value) not in _UNSTATED})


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


def _read_corners(stored: Stored, name: str) -> np.ndarray:
    """A small coordinate; or of a large one, the values at two opposite corners.

    Each of thousands of files may have a copy, and a grid that is moved or turned differs there.
    """
    form = _form_of(stored.dataset.variables[name])
    if math.prod(form.shape) <= _MOST_READ_WHOLE:
        return stored.read(name, tuple(slice(0, size) for size in form.shape)).astype(form.dtype)

    side = round(_CORNER_VALUES ** (1 / len(form.shape)))
    first = tuple(slice(0, min(side, size)) for size in form.shape)
    last = tuple(slice(max(0, size - side), size) for size in form.shape)
    return np.stack([stored.read(name, first), stored.read(name, last)]).astype(form.dtype)


def check_alike(outlines: Sequence[Outline], dim: str, *, allows_scalars: bool) -> None:
    """Raises unless all files have what the first has, but for their sizes along `dim`."""
    first = outlines[0]
    for other in outlines[1:]:
        difference = _difference(first, other, dim)
        if difference is not None:
            raise _unlike(first, other, difference, "name only what they share in variables=")

    # Writers differ in which further coordinates they keep, so a file may lack one.
    first_with: dict[str, Outline] = {}
    for outline in outlines:
        for name, values in outline.further.items():
            earlier = first_with.setdefault(name, outline)
            if _are_same(earlier.further[name], values):
                continue
            if values.ndim:
                raise _unlike(earlier, outline, f"they have other values for {name!r}")
            if not allows_scalars and not _is_date(values):
                difference = f"{name!r} is {earlier.further[name]} in one, {values} in the other"
                fix = f'pass allow="{DIFFERING_SCALARS}" if each file rightly has its own'
                raise _unlike(earlier, outline, difference, fix)


def _is_date(value: np.ndarray) -> bool:
    """A date, such as when a forecast was made, is each file's own."""
    return value.dtype.kind == "M" or is_a(value.item(), "cftime", "datetime")


def _unlike(one: Outline, other: Outline, difference: str, fix: str | None = None) -> SourceError:
    fixes = "Write them alike" if fix is None else f"Write them alike, or {fix}"
    return SourceError(
        f"{one.stored.name} and {other.stored.name} are not parts of one dataset: {difference}. "
        f"{fixes}. If the difference does not matter, open them apart and join them with "
        "hg.sources.concat."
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

    for name in [*one.grid, *other.grid]:
        is_in_both = name in one.grid and name in other.grid
        if not is_in_both or not _are_same(one.grid[name], other.grid[name]):
            return f"they have other values for {name!r}"
    return None


def _sizes_of_example(form: Form, dim: str) -> dict[str, int]:
    return {name: size for name, size in zip(form.dims, form.shape) if name != dim}


def _are_same(values: np.ndarray, others: np.ndarray) -> bool:
    if values.shape != others.shape:
        return False
    if values.dtype.kind in "mM" and others.dtype.kind == values.dtype.kind:
        return np.array_equal(values, others, equal_nan=True)
    if values.dtype.kind == "f" and others.dtype.kind in "fiu":
        # One writer may have rounded them to float32.
        return np.allclose(values, others, rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(values, others)
