"""bfloat16 and its kin in Parquet, which has no such types.

In a file they are float32, so that every dataset can open it, and their field's metadata names the
dtype. In memory they have an opaque Arrow type of that name, from which examples get the dtype.
"""

from collections.abc import Callable
from typing import Any

from hostglobal.data.formats.arrow.library import pa
from hostglobal.data.formats.arrow.values import VENDOR

_KEY = b"hostglobal.dtype"


def schema_in_file(schema: Any) -> Any:
    """The schema with each opaque type of ours replaced by its storage and a note."""

    def stored(field: Any) -> Any:
        if getattr(field.type, "vendor_name", None) != VENDOR:
            return field
        note = {_KEY: field.type.type_name}
        return field.with_type(field.type.storage_type).with_metadata(note)

    return pa.schema([_changed(field, stored) for field in schema])


def restored(batch: Any) -> Any:
    """A record batch from a file, with the opaque type for each field that has a note."""

    def named(field: Any) -> Any:
        if _KEY not in (field.metadata or {}):
            return field
        opaque = pa.opaque(field.type, field.metadata[_KEY].decode(), VENDOR)
        return field.with_type(opaque).remove_metadata()

    for place, field in enumerate(batch.schema):
        wanted = _changed(field, named)
        if wanted is not field:
            batch = batch.set_column(place, wanted, batch.column(place).cast(wanted.type))
    return batch


def _changed(field: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to a column, or to each field in its structs.

    If that changes nothing, the result is the very same field.
    """
    if not pa.types.is_struct(field.type):
        return change(field)
    children = list(field.type)
    new_children = [_changed(child, change) for child in children]
    if all(new is old for new, old in zip(new_children, children)):
        return field
    return field.with_type(pa.struct(new_children))
