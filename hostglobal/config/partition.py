"""The `partition`, `batch_axes` and `seq_axes` of a file, as a `partition=` argument."""

from typing import Any

from jax.sharding import PartitionSpec

from hostglobal.arrays.plan.named_partitions import KINDS, BatchAxes
from hostglobal.arrays.plan.partitions import to_spec
from hostglobal.base.errors import PartitionError, suggest
from hostglobal.config.document import Document, Keys
from hostglobal.config.schema import Settings


def read_partition(settings: Settings, document: Document) -> Any:
    return _Reader(settings, document).read(settings.partition, ("partition",))


class _Reader:
    def __init__(self, settings: Settings, document: Document) -> None:
        self._document = document
        self._axes = tuple({**settings.dcn_mesh, **settings.mesh})
        renamed = {}
        for field, key in (("rows", "batch_axes"), ("seq", "seq_axes")):
            if (names := getattr(settings, key)) is not None:
                renamed[field] = [self._axis(name, (key,)) for name in names]
        self._batch = BatchAxes(**renamed)

    def read(self, node: Any, keys: Keys) -> Any:
        if isinstance(node, dict) and node:
            return {_key(key): self.read(part, (*keys, key)) for key, part in node.items()}
        if isinstance(node, list):
            entries = [self._entry(entry, (*keys, i)) for i, entry in enumerate(node)]
            used = [name for entry in entries for name in entry]
            if twice := [name for name in used if used.count(name) > 1]:
                raise self._document.error(keys, f'names "{twice[0]}" twice. Use each axis once.')
            return PartitionSpec(*entries)
        kind = node.strip().lower() if isinstance(node, str) else None
        if kind not in KINDS:
            advice = f"To split rows over it, write [{node}]." if node in self._axes else ""
            found = f"{node!r} is not a partition" if node else "has no value"
            raise self._document.error(keys, f"{found}. {advice or suggest(node, KINDS)}")
        if kind != "batch":
            return kind
        try:
            to_spec(self._batch, self._axes, "the batch")
        except PartitionError as error:
            raise self._document.error(keys, str(error)) from None
        return kind if self._batch == BatchAxes() else self._batch

    def _entry(self, entry: Any, keys: Keys) -> tuple[str, ...]:
        if entry is None or (entry in ("None", "none") and entry not in self._axes):
            return ()
        return tuple(self._axis(name, keys) for name in (entry if type(entry) is list else [entry]))

    def _axis(self, name: Any, keys: Keys) -> str:
        if name not in self._axes:
            raise self._document.error(
                keys, f"the mesh has no axis {name!r}. {suggest(name, self._axes)}"
            )
        return str(name)


def _key(text: str) -> str | int:
    """A number addresses a tuple batch."""
    is_number = text.isascii() and text.isdigit() and len(text) < 10 and str(int(text)) == text
    return int(text) if is_number else text
