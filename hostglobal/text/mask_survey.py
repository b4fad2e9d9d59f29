"""Which mask some documents have, where `Pack` is given none.

That decides the default method, so it must be known for all files before any is planned. One pass
over each file checks every document (see `masks.default_mask`), and its result is cached. The pass
also measures the documents, so that planning need not read them again.
"""

import array
from typing import NamedTuple

import numpy as np

from hostglobal.cache.builder import build
from hostglobal.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.errors import SourceError
from hostglobal.text import masks
from hostglobal.text.documents import Documents, Measured, as_mapping, checksum_with
from hostglobal.text.findings import BadTextError

_KIND = Kind("masks", 1, "looking for masks")
_MOST_LENGTHS_KEPT = 1 << 23  # for planning; the documents of any further files are read twice


class Survey(NamedTuple):
    documents: Documents  # which read the mask that was found
    has_mask: bool
    has_labels: bool  # even if they leave nothing out, and so are no mask
    measured: dict[int, Measured]  # for those shards that have just been read


def survey(documents: Documents, *, is_method_known: bool) -> Survey:
    """Finds the documents' mask. It reads them only if their arguments and columns leave doubt."""
    if documents.stored is not None:
        has_mask = documents.stored.has_loss_mask and documents.mask is not False
        return Survey(documents, has_mask, has_labels=False, measured={})
    if documents.mask is not None:
        return Survey(documents, documents.mask is not False, has_labels=False, measured={})

    columns = documents.reader.layout.columns
    if columns is None:
        return _Surveyor(documents, []).run()
    suspects = [name for name in columns if name != documents.column and masks.may_be_a_mask(name)]
    if not suspects or (is_method_known and suspects == [masks.LOSS_MASK]):
        return Survey(documents, bool(suspects), has_labels=False, measured={})
    return _Surveyor(documents, [documents.column, *suspects]).run()


class _Read(NamedTuple):
    """What a pass learns of a shard's documents, before it is known whether their mask counts."""

    lengths: np.ndarray
    checksum_with_mask: int
    checksum_without_mask: int


class _Surveyor:
    """Reads the documents' `columns`, or all of them if that is empty.

    A shard's summary has `first_with`, the number of the first document for each name of a mask,
    where "" is no mask; and `first_ignoring`, that of the first whose labels have a -100, or None.
    """

    def __init__(self, documents: Documents, columns: list[str]) -> None:
        self._documents = documents
        self._columns = columns
        self._reads: dict[int, _Read] = {}
        self._lengths_kept = 0

    def run(self) -> Survey:
        documents = self._documents
        layout = documents.reader.layout
        how = [documents.column, self._columns, layout.options]
        keys = [shard.key and [how, shard.key] for shard in layout.shards]
        summaries = build(Recipe(_KIND, keys, self._read)).summaries

        first_with: dict[str, tuple[int, int]] = {}
        for shard, summary in enumerate(summaries):
            for name, number in summary["first_with"].items():
                first_with.setdefault(name, (shard, number))
        name = self._mask_of_all(summaries, first_with)
        if name == masks.LABELS:
            documents = Documents(documents.reader, documents.column, name)

        has_mask = name is not None
        measured = {}
        for shard, read in self._reads.items():
            checksum = read.checksum_with_mask if has_mask else read.checksum_without_mask
            measured[shard] = Measured.of_lengths(read.lengths, has_mask, checksum)
        return Survey(documents, has_mask, masks.LABELS in first_with, measured)

    def _mask_of_all(
        self, summaries: list[Summary], first_with: dict[str, tuple[int, int]]
    ) -> str | None:
        """The name of the mask, which every document must have if any has."""
        ignoring = [
            (shard, summary["first_ignoring"])
            for shard, summary in enumerate(summaries)
            if summary["first_ignoring"] is not None
        ]
        if masks.LOSS_MASK in first_with:
            name = masks.LOSS_MASK
            place = first_with[name]
        elif ignoring:
            name = masks.LABELS
            place = ignoring[0]
        else:
            return None

        lacking = [other_place for other, other_place in first_with.items() if other != name]
        if lacking:
            raise self._documents.only_one_has_a_mask(name, place, min(lacking))
        return name

    def _read(self, shard: int, job: Job) -> Contents:
        documents = self._documents
        first_with: dict[str, int] = {}
        first_ignoring = None
        lengths = array.array("q")
        with_mask = without_mask = 0
        for number, example in enumerate(documents.reader.stream(shard, self._columns)):
            document = as_mapping(example, documents.column)
            try:
                tokens = masks.tokens_in(document, documents.column)
                name, mask = masks.default_mask(document, documents.column, tokens)
            except BadTextError as error:
                raise SourceError(documents.named(error, shard, number)) from None

            first_with.setdefault(name or "", number)
            if first_ignoring is None and name == masks.LABELS and not np.all(mask):
                first_ignoring = number
            lengths.append(len(tokens))
            if name != masks.LOSS_MASK:
                without_mask = checksum_with(without_mask, tokens, None)
            if name is not None:
                with_mask = checksum_with(with_mask, tokens, mask)

        if self._lengths_kept + len(lengths) <= _MOST_LENGTHS_KEPT:
            self._lengths_kept += len(lengths)
            self._reads[shard] = _Read(np.asarray(lengths), with_mask, without_mask)
        return {"first_with": first_with, "first_ignoring": first_ignoring}, b""
