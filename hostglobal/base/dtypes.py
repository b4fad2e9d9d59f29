"""Which values can go to a device, and as what.

A leaf becomes a numpy array (`as_array`), is given the dtype that it will have on the device
(`device_dtype`), and is copied into that dtype (`narrow`). Unless `jax_enable_x64` is on, 64 bits
become 32, which JAX would do silently; here a value that would be lost raises.

Only `x64_enabled`, and the dtypes that numpy lacks, such as bfloat16, load JAX.
"""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.errors import DtypeError, PartitionError
from hostglobal.base.extras import is_a

_KEEP_OFF_DEVICE = 'Give it the partition "host" to keep it on the host, or "skip" to leave it out.'
_X64 = "or turn on jax_enable_x64"
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_EXACT_IN_FLOAT32 = 2**24  # every whole number up to this size
_EXACT_IN_FLOAT64 = 2**53
# The dtypes that Python's numbers get on a device, narrowest first: without x64, and with it.
_PYTHON_NUMBERS = (
    ("bool", "int32", "float32", "complex64"),
    ("bool", "int64", "float64", "complex128"),
)


def as_array(leaf: Any, path: str) -> np.ndarray:
    """A leaf as a plain numpy array, with no copy where that is possible."""
    if type(leaf) is np.ndarray:
        return leaf
    if is_a(leaf, "jax", "Array"):
        _check_is_host_data(leaf, path)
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
            f"pad=hg.Pad(...). {_KEEP_OFF_DEVICE}"
        ) from None


def _check_is_host_data(array: Any, path: str) -> None:
    """Raises unless a `jax.Array` has ordinary values, all of which this host can read."""
    import jax

    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise DtypeError(f"{path} is a random key. Lift jax.random.key_data(key) instead.")
    if isinstance(array, jax.core.Tracer):
        raise PartitionError(f"{path} is being traced. Lift batches outside jit.")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise PartitionError(f"{path} is already a global array. Pass this host's own data.")


def dtype_named(name: str) -> np.dtype:
    """As `np.dtype`, also for bfloat16 and its kin, which numpy knows only once JAX is loaded."""
    try:
        return np.dtype(name)
    except TypeError:
        importlib.import_module("jax")
        return np.dtype(name)


def convert(value: Any) -> np.ndarray:
    """`np.asarray`, also for the tensors that numpy refuses and the lists that it would round."""
    if is_a(value, "torch", "Tensor"):
        value = value.detach()
        name = str(value.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            # PyTorch hands these to numpy only as integers of the same width.
            integers = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
            return np.asarray(value.view(integers)).view(dtype_named(name))

    array = np.asarray(value)
    # numpy makes floats of a list of integers if only some of them fit int64.
    if type(value) is list and array.dtype == np.float64 and (array >= 2.0**63).any():
        exact = np.array(value, object)
        if all(isinstance(item, int) for item in exact.flat):
            return exact if exact.min() < 0 else exact.astype(np.uint64)
    return array


def common_dtype(dtypes: Collection[tuple[str, bool]]) -> str | None:
    """The one device dtype that several values can share, or None if there is none.

    Python's numbers widen from bool to int to float to complex. An array's dtype never changes.

    Args:
      dtypes: The name of each value's device dtype, and whether the value is only Python numbers.
    """
    names = {name for name, _ in dtypes}
    fixed_names = {name for name, is_untyped in dtypes if not is_untyped}
    for ladder in _PYTHON_NUMBERS:
        if names.issubset(ladder):
            widest = max(names, key=ladder.index)
            if fixed_names <= {widest}:
                return widest
    return names.pop() if len(names) == 1 else None


def x64_enabled() -> bool:
    """Whether `jax_enable_x64` is on for the calling thread."""
    return bool(_x64_setting().value)


@functools.cache
def _x64_setting() -> Any:
    """Kept, since it is read at every step, and an import statement costs more than reading it."""
    return importlib.import_module("jax").enable_x64


def device_dtype(dtype: np.dtype, x64: bool, path: str) -> np.dtype:
    """The dtype that a leaf has on a device."""
    if not _can_go_to_device(dtype):
        what = {"S": "byte strings", "U": "strings", "T": "strings", "O": "Python objects"}
        advice = _KEEP_OFF_DEVICE
        if dtype.kind == "O":
            advice += " If it is numbers with some None among them, fill those in or filter them."
        raise DtypeError(
            f"{path} holds {what.get(dtype.kind, 'values')} of dtype {dtype}, which cannot go to "
            f"a device. {advice}"
        )
    return np.dtype(dtype.name if x64 else _NARROWED.get(dtype.name, dtype.name))


def _can_go_to_device(dtype: np.dtype) -> bool:
    if dtype.kind in "biufc":
        return dtype.char not in "gG"  # long doubles
    if dtype.kind in "mMOSTU":  # times, objects and strings
        return False

    # numpy does not know that bfloat16 and its kin are numbers.
    import jax

    return bool(jax.numpy.issubdtype(dtype, np.number))


def check_whole_numbers(pieces: Sequence[np.ndarray], dtype: np.dtype, path: str) -> None:
    """Raises if `dtype` would make a float64 leaf's ids or times into other ones.

    That is so if all its values are whole and one would change, or if many that lie whole units
    apart would become equal.

    Args:
      pieces: The leaf's values, in one array or several.
      dtype: Its dtype on the device.
      path: Its name.
    """
    is_float64_to_float32 = dtype.char == "f" and pieces[0].dtype.char == "d"
    if not is_float64_to_float32:
        return

    # Most leaves are let through by one small value that has a fraction, or else by their range.
    pieces = [piece for piece in pieces if piece.size]
    middles = [piece.item(piece.size // 2) for piece in pieces]
    if any(value % 1 > 0 and abs(value) < _EXACT_IN_FLOAT32 for value in middles):
        return
    if all(
        piece.min() >= -_EXACT_IN_FLOAT32 and piece.max() <= _EXACT_IN_FLOAT32 for piece in pieces
    ):
        return

    # A column of integers becomes float64 when some are missing, so NaNs say nothing against it.
    values = np.concatenate([piece[np.isfinite(piece)] for piece in pieces])
    largest = np.abs(values).max(initial=0)
    if largest >= _EXACT_IN_FLOAT64:
        return  # every float of this size is whole, so that says nothing of what it stands for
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

    # The cast itself reports an overflow, which spares a pass over the values.
    try:
        with np.errstate(all="ignore", over="raise"):
            np.copyto(target, source, casting="unsafe")
    except FloatingPointError:
        largest = np.abs(source[np.isfinite(source)]).max(initial=0)
        raise DtypeError(
            f"{path} holds a value of size {largest:g}, which would be infinite as {target.dtype}, "
            f"the device dtype of {source.dtype}. Scale or clip it, {_X64}."
        ) from None
