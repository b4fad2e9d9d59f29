"""Checks the `partition`, `batch_axes` and `seq_axes` of a file, which together make a partition.

The result is a `partition=` argument, but that it has a `Spec` wherever that has a `PartitionSpec`.
So it needs no JAX, and config.py makes the real specs.
"""

from typing import Any, NamedTuple

from hostglobal.arrays.plan.named_partitions import KINDS, Axes, BatchAxes, batch_axes_in
from hostglobal.base.errors import PartitionError, suggest
from hostglobal.config.document import Document
from hostglobal.config.schema import Settings
from hostglobal.config.yaml_data import Keys


class Spec(NamedTuple):
    """The mesh axes that split each dimension of a leaf."""

    axes_by_dim: list[Axes]


def read_partition(settings: Settings, document: Document) -> Any:
    """Gives a file's partition, if it fits the axes of the file's mesh."""
    return _Reader(settings, document).read(settings.partition, ("partition",))


class _Reader:
    def __init__(self, settings: Settings, document: Document) -> None:
        self._document = document
        self._mesh_axes = tuple(settings.dcn_mesh | settings.mesh)

        named_axes = {}
        if settings.batch_axes is not None:
            named_axes["rows"] = self._axes(settings.batch_axes, ("batch_axes",))
        if settings.seq_axes is not None:
            named_axes["seq"] = self._axes(settings.seq_axes, ("seq_axes",))
        self._batch = BatchAxes(**named_axes)

    def read(self, node: Any, keys: Keys) -> Any:
        if isinstance(node, dict) and node:
            return {_as_key(key): self.read(child, (*keys, key)) for key, child in node.items()}
        if isinstance(node, list):
            return self._spec(node, keys)
        return self._named(node, keys)

    def _spec(self, entries: list[Any], keys: Keys) -> Spec:
        axes_by_dim = [self._entry(entry, (*keys, dim)) for dim, entry in enumerate(entries)]
        used = [name for axes in axes_by_dim for name in axes]
        for name in used:
            if used.count(name) > 1:
                raise self._document.error(keys, f'names "{name}" twice. Use each axis once.')
        return Spec(axes_by_dim)

    def _named(self, node: Any, keys: Keys) -> str | BatchAxes:
        kind = node.strip().lower() if isinstance(node, str) else ""
        if kind not in KINDS:
            problem = f"{node!r} is not a partition" if node else "has no value"
            advice = suggest(node, KINDS)
            if node in self._mesh_axes:
                advice = f"To split rows over it, write [{node}]."
            raise self._document.error(keys, f"{problem}. {advice}")
        if kind != "batch":
            return kind

        try:
            batch_axes_in(self._batch, self._mesh_axes, "the batch")
        except PartitionError as error:
            raise self._document.error(keys, str(error)) from None
        return kind if self._batch == BatchAxes() else self._batch

    def _entry(self, entry: Any, keys: Keys) -> Axes:
        """Gives the axes of one dimension, which is written as null, a name or a list of names."""
        is_pythons_none = entry in ("None", "none") and entry not in self._mesh_axes
        if entry is None or is_pythons_none:
            return ()
        return self._axes(entry if isinstance(entry, list) else [entry], keys)

    def _axes(self, names: list[Any], keys: Keys) -> Axes:
        for name in names:
            if name not in self._mesh_axes:
                message = f"the mesh has no axis {name!r}. {suggest(name, self._mesh_axes)}"
                raise self._document.error(keys, message)
        return tuple(map(str, names))


def _as_key(text: str) -> str | int:
    """Takes a plain number for an index into a batch that is a tuple."""
    is_number = text.isascii() and text.isdigit() and len(text) < 10 and str(int(text)) == text
    return int(text) if is_number else text
