"""Which values can go to a device, and as what."""

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hostglobal.base import trees
from hostglobal.base.errors import DtypeError, PartitionError
from hostglobal.base.extras import is_a

_ASIDE = 'Give it the partition "host" to keep it on the host, or "skip" to leave it out.'
_X64 = "or turn on jax_enable_x64"
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_EXACT_IN_FLOAT32 = 2**24  # every whole number up to this size
_EXACT_IN_FLOAT64 = 2**53
_PYTHON_NUMBERS = (
    ("bool", "int32", "float32", "complex64"),
    ("bool", "int64", "float64", "complex128"),
)


def as_array(leaf: Any, path: str) -> np.ndarray:
    """A leaf as a plain numpy array, with no copy where that is possible."""
    if isinstance(leaf, jax.Array):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise DtypeError(f"{path} is a random key. Lift jax.random.key_data(key) instead.")
        if isinstance(leaf, jax.core.Tracer):
            raise PartitionError(f"{path} is being traced. Lift batches outside jit.")
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise PartitionError(f"{path} is already a global array. Pass this host's own data.")
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise DtypeError(f"{path} has masked values, which JAX cannot mask. Pass its .filled(...).")
    if isinstance(leaf, Mapping):
        raise DtypeError(
            f"{path} is a {type(leaf).__name__}, which JAX does not know as a pytree. "
            "Convert it with dict(...)."
        )
    if dataclasses.is_dataclass(leaf):
        raise DtypeError(f"{path} is a {type(leaf).__name__}. {trees.REGISTER}")
    try:
        return convert(leaf)
    except (ValueError, TypeError) as error:
        raise DtypeError(
            f"{path} is not one array ({error}). If its rows differ in length, pass the stream "
            f"pad=hg.Pad(...). {_ASIDE}"
        ) from None


def convert(value: Any) -> np.ndarray:
    """`np.asarray`, also for the tensors that numpy refuses and the lists that it would round."""
    if is_a(value, "torch", "Tensor"):
        value, name = value.detach(), str(value.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):  # numpy has these only through JAX
            bits = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
            return np.asarray(value.view(bits)).view(np.dtype(name))
    array = np.asarray(value)
    if type(value) is list and array.dtype == np.float64 and (array >= 2.0**63).any():
        exact = np.array(value, object)
        if all(isinstance(item, int) for item in exact.flat):
            return exact if exact.min() < 0 else exact.astype(np.uint64)
    return array


def common_dtype(found: Collection[tuple[str, bool]]) -> str | None:
    """The device dtype for values of these, each with whether it is only a Python number's.

    Those widen from bool to int to float to complex. An array's dtype never changes.
    """
    names, fixed = {name for name, _ in found}, {name for name, loose in found if not loose}
    for ladder in _PYTHON_NUMBERS:
        if names <= set(ladder) and fixed <= {widest := max(names, key=ladder.index)}:
            return widest
    return next(iter(names)) if len(names) == 1 else None


def x64_enabled() -> bool:
    """The setting on the calling thread."""
    return bool(jax.enable_x64.value)


def device_dtype(dtype: np.dtype, x64: bool, path: str) -> np.dtype:
    """The dtype that a leaf has on a device."""
    numeric = dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))
    if not numeric or dtype.char in "gG":
        what = {"S": "byte strings", "U": "strings", "T": "strings", "O": "Python objects"}
        raise DtypeError(
            f"{path} holds {what.get(dtype.kind, 'values')} of dtype {dtype}, which cannot go to "
            f"a device. {_ASIDE}"
        )
    return np.dtype(dtype.name if x64 else _NARROWED.get(dtype.name, dtype.name))


def check_whole_numbers(pieces: Sequence[np.ndarray], dtype: np.dtype, path: str) -> None:
    """Raises if `dtype` would make a float64 leaf's ids or times into other ones.

    That is so if all its values are whole and one would change, or if many that lie whole units
    apart would become equal.

    Args:
      pieces: The leaf's values, in one array or several.
      dtype: Its dtype on the device.
      path: Its name.
    """
    if dtype.char != "f" or pieces[0].dtype.char != "d":
        return

    # Most leaves are let through by one small value that has a fraction, or else by their range.
    pieces = [piece for piece in pieces if piece.size]
    middles = [piece.item(piece.size // 2) for piece in pieces]
    if any(value % 1 > 0 and abs(value) < _EXACT_IN_FLOAT32 for value in middles):
        return
    if all(x.min() >= -_EXACT_IN_FLOAT32 and x.max() <= _EXACT_IN_FLOAT32 for x in pieces):
        return

    # A column of integers becomes float64 when some are missing, so NaNs say nothing against it.
    values = np.concatenate([piece[np.isfinite(piece)] for piece in pieces])
    largest = np.abs(values).max(initial=0)
    if largest >= _EXACT_IN_FLOAT64:
        return
    if np.any(values != np.floor(values)):
        _check_stay_apart(values, path)
        return
    changed = values[values.astype(np.float32) != values]
    if not changed.size:
        return

    if largest <= np.iinfo(np.int32).max:
        to_keep = "cast it with .astype(np.int32)"
    else:
        to_keep = "subtract an offset and cast it with .astype(np.int32)"
    raise DtypeError(
        f"{path} holds whole numbers as float64, such as {changed[0]:.0f}, which float32 on the "
        f"device would turn into {np.float32(changed[0]):.0f}. To keep them exact, {to_keep}, give "
        f'it the partition "host", {_X64}. If they may be rounded, cast it with '
        ".astype(np.float32)."
    )


def _check_stay_apart(values: np.ndarray, path: str) -> None:
    """Raises if float32 would merge a quarter of the neighbours, as it does seconds since 1970."""
    distinct = np.unique(values)
    rounded = distinct.astype(np.float32)
    is_merged = (np.diff(rounded) == 0) & (np.diff(distinct) >= 1)
    # Measurements that are merely large meet only now and then.
    if is_merged.sum() < max(2, len(distinct) / 4):
        return
    first = int(is_merged.argmax())
    raise DtypeError(
        f"{path} holds {distinct[first]} and {distinct[first + 1]}, which float32 on the device "
        f"would both turn into {rounded[first]:.0f}. To keep them apart, subtract an offset, give "
        f'it the partition "host", {_X64}. If they may be rounded, cast it with '
        ".astype(np.float32)."
    )


def narrow(target: np.ndarray, source: np.ndarray, path: str) -> None:
    """Copies `source` into `target`, whose dtype may be narrower, or raises if a value is lost.

    Floats round as usual, but a finite one must stay finite.
    """
    if source.dtype.kind in "iu":
        if source.size and source.itemsize > target.itemsize:
            limits = np.iinfo(target.dtype)
            for value in (int(source.max()), int(source.min())):
                if not limits.min <= value <= limits.max:
                    raise DtypeError(
                        f"{path} holds {value}, which does not fit {target.dtype}, the device "
                        f'dtype of {source.dtype}. Give it the partition "host", {_X64}.'
                    )
        np.copyto(target, source, casting="unsafe")
        return
    try:
        with np.errstate(all="ignore", over="raise"):
            np.copyto(target, source, casting="unsafe")
    except FloatingPointError:
        largest = np.abs(source[np.isfinite(source)]).max(initial=0)
        raise DtypeError(
            f"{path} holds a value of size {largest:g}, which would be infinite as {target.dtype}, "
            f"the device dtype of {source.dtype}. Scale or clip it, {_X64}."
        ) from None
