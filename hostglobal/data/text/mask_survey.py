"""Which mask some documents have, where `Pack` is given none.

That decides the default method, so it must be known for all files before any is planned. One pass
over each file checks every document (see `masks.default_mask`, `boundaries` and `unnamed_masks`),
and its result is cached. The pass also measures the documents, so that planning need not read them
again.
"""

import array
import dataclasses
from typing import NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.text import boundaries, masks, unnamed_masks
from hostglobal.data.text.documents import Documents, Measured, as_mapping, checksum_with
from hostglobal.data.text.findings import BadTextError
from hostglobal.io.cache import preparation
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary

_KIND = Kind("masks", 1, "looking for masks")
_MOST_LENGTHS_KEPT = 1 << 23  # for planning; the documents of any further files are read twice


class Survey(NamedTuple):
    documents: Documents  # which read the mask that was found
    has_mask: bool
    has_labels: bool  # even if they leave nothing out, and so are no mask
    measured: dict[int, Measured]  # for those shards that have just been read
    has_seen_a_target: bool = False


def sees_all_files() -> bool:
    """False while `hostglobal prepare` works on a share of the files, which proves too little."""
    prepared = preparation.current()
    return prepared is None or not prepared.is_partial


def survey(documents: Documents, *, is_method_known: bool) -> Survey:
    """Finds the documents' mask. It reads them only if their arguments and columns leave doubt."""
    if documents.stored is not None:
        has_mask = documents.stored.has_loss_mask and documents.mask is not False
        return Survey(documents, has_mask, has_labels=False, measured={})
    if documents.mask is not None:
        return Survey(documents, documents.mask is not False, has_labels=False, measured={})

    columns = documents.dataset.schema.columns
    if columns is not None:
        others = [name for name in columns if name != documents.column]
        if not others or (is_method_known and others == [masks.LOSS_MASK]):
            return Survey(documents, bool(others), has_labels=False, measured={})
    return _Surveyor(documents).run()


class _Read(NamedTuple):
    """What a pass learns of a shard's documents, before it is known whether their mask counts."""

    lengths: np.ndarray
    checksum_with_mask: int
    checksum_without_mask: int


class _Surveyor:
    """Reads all columns of all documents. A shard's summary has:

    - `first_with`: the number of the first document for each name of a mask, where "" is no mask.
    - `first_ignoring`: that of the first whose labels have a -100, or None.
    - `doubt`: the number of the first whose mask is in doubt, and the error for it; or None.
    - `has_target`: whether any document's mask keeps a target.
    - `columns`: the `unnamed_masks.Evidence` about each other column.
    """

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._reads: dict[int, _Read] = {}
        self._lengths_kept = 0

    def run(self) -> Survey:
        documents = self._documents
        how = {"column": documents.column, "columns": documents.dataset.schema.columns}
        shard_keys = [shard.key for shard in documents.dataset.shards]
        keys = [key and [how | {"options": key.options}, key.values] for key in shard_keys]
        summaries = build(Recipe(_KIND, keys, self._read)).summaries

        # These errors advise stating a mask, which ends all checks. So they wait until no document
        # has turned out to be padded or packed.
        for shard, summary in enumerate(summaries):
            if summary["doubt"] is not None:
                number, message = summary["doubt"]
                raise SourceError(documents.named(BadTextError(message), shard, number))

        first_with: dict[str, tuple[int, int]] = {}
        for shard, summary in enumerate(summaries):
            for name, number in summary["first_with"].items():
                first_with.setdefault(name, (shard, number))
        name = self._mask_of_all(summaries, first_with)
        if sees_all_files():
            self._check_other_columns(summaries, name)
        if name == masks.LABELS:
            documents = Documents(documents.dataset, documents.column, name)

        has_mask = name is not None
        measured = {}
        for shard, read in self._reads.items():
            checksum = read.checksum_with_mask if has_mask else read.checksum_without_mask
            measured[shard] = Measured.of_lengths(read.lengths, has_mask, checksum)
        return Survey(
            documents,
            has_mask,
            has_labels=masks.LABELS in first_with,
            measured=measured,
            has_seen_a_target=any(summary["has_target"] for summary in summaries),
        )

    def _check_other_columns(self, summaries: list[Summary], chosen: str | None) -> None:
        """Raises if a column holds a mask that leaves out a target of the `chosen` one."""
        evidence: dict[str, list[unnamed_masks.Evidence]] = {}
        first_at_odds: dict[str, tuple[int, int]] = {}
        for shard, summary in enumerate(summaries):
            for name, fields in summary["columns"].items():
                of_shard = unnamed_masks.Evidence(**fields)
                evidence.setdefault(name, []).append(of_shard)
                if of_shard.first_at_odds is not None:
                    first_at_odds.setdefault(name, (shard, of_shard.first_at_odds))

        for name, place in first_at_odds.items():
            error = unnamed_masks.refusal(name, evidence[name], chosen)
            if error is not None:
                raise SourceError(self._documents.named(error, *place))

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
        doubt = None
        has_target = False
        evidence: dict[str, unnamed_masks.Evidence] = {}
        lengths = array.array("q")
        with_mask = without_mask = 0
        for number, example in enumerate(documents.dataset.shard(shard).stream()):
            document = as_mapping(example, documents.column)
            try:
                tokens = masks.tokens_in(document, documents.column)
                boundaries.check_is_one_sequence(document, documents.column, tokens)
            except BadTextError as error:
                raise SourceError(documents.named(error, shard, number)) from None

            try:
                name, mask = masks.default_mask(document, documents.column, tokens)
            except BadTextError as error:
                doubt = doubt or [number, str(error)]
                continue
            unnamed_masks.gather(evidence, number, document, documents.column, tokens, mask)

            if mask is not None and not has_target:
                has_target = bool(mask[1:].any())  # nothing predicts the first token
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
        summary = {
            "first_with": first_with,
            "first_ignoring": first_ignoring,
            "doubt": doubt,
            "has_target": has_target,
            "columns": {name: dataclasses.asdict(each) for name, each in evidence.items()},
        }
        return summary, b""
