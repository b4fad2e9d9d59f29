"""From a step's rows to Arrow, and on to Parquet."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.errors import DtypeError, SourceError, summarise
from hostglobal.extras import require
from hostglobal.formats.arrow import VENDOR
from hostglobal.formats.arrow_types import common_types, filled


def arrow() -> Any:
    return require("pyarrow", extra="parquet")


def batch_of(columns: Mapping[str, Any]) -> Any:
    return arrow().record_batch({name: _column(x, name) for name, x in columns.items()})


def _column(rows: Any, name: str) -> Any:
    pyarrow = arrow()
    if isinstance(rows, Mapping):
        fields = [_column(each, f"{name}.{key}") for key, each in rows.items()]
        return pyarrow.StructArray.from_arrays(fields, list(rows))
    try:
        if isinstance(rows, np.ndarray) and rows.dtype.kind not in "OUS":
            return _numbers(rows)
        if all(
            isinstance(row, np.ndarray | np.generic) and row.dtype.kind not in "OUS" for row in rows
        ):
            return pyarrow.concat_arrays([_numbers(np.asarray(row)[None]) for row in rows])
        return pyarrow.array(rows.tolist() if isinstance(rows, np.ndarray) else rows)
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DtypeError(
            f"the result {name!r} cannot be written ({summarise(error, most=200)}). Give each row "
            "real numbers, text, bytes, or lists or dicts of those, and all rows the same."
        ) from None


def _numbers(rows: np.ndarray) -> Any:
    """Parquet lacks bfloat16 and its kin, so they are float32, in a type that names them."""
    pyarrow, is_foreign = arrow(), rows.dtype.type.__module__.startswith("ml_dtypes")
    array = pyarrow.array((rows.astype(np.float32) if is_foreign else rows).reshape(-1))
    for depth in reversed(range(1, rows.ndim)):
        offsets = np.arange(np.prod(rows.shape[:depth]) + 1) * rows.shape[depth]
        array = pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), array)
    if not is_foreign:
        return array
    kind = pyarrow.opaque(array.type, rows.dtype.name, VENDOR)
    return pyarrow.ExtensionArray.from_storage(kind, array)


def common_schema(schemas: Mapping[str, Any]) -> Any:
    """Of some schemas, by what to call each. A number must keep its dtype."""
    try:
        named = [(at, dict(zip(x.names, x.types))) for at, x in schemas.items()]
        types = common_types(named, widens=False)
    except SourceError as error:
        found = str(error).partition(". ")[0]
        raise DtypeError(f"{found}. Write the same columns and dtypes throughout.") from None
    return arrow().schema(types)


def to_text(schema: Any) -> str | None:
    return schema and base64.b64encode(schema.serialize()).decode()


def from_text(text: str | None) -> Any:
    return text and arrow().ipc.read_schema(arrow().py_buffer(base64.b64decode(text)))


def parquet_of(batches: Sequence[Any], schema: Any) -> Any:
    pyarrow, types = arrow(), dict(zip(schema.names, schema.types))
    alike = [filled(each, types).select(schema.names) for each in batches]
    table, sink = pyarrow.Table.from_batches(alike), pyarrow.BufferOutputStream()
    parquet = require("pyarrow.parquet", extra="parquet")
    parquet.write_table(table, sink, use_dictionary=False, write_page_checksum=True)
    return sink.getvalue()
