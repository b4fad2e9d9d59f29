"""A pass over all documents, to find their mask where `Pack` is given none.

The mask decides the default method, so it must be known for all files before any is planned. One
pass over each file checks that each document is one sequence (boundaries.py), and gathers evidence
about its columns (mask_choice.py). That evidence is the summary of the file's entry in the cache.
The pass also measures the documents, so that planning need not read them again.
"""

import array
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text import boundaries, mask_choice, masks
from hostglobal.data.text.documents import Documents, Measured, as_mapping, checksum_with
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.io.cache import preparation
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe

_KIND = Kind("masks", 1, "looking for masks")
_MOST_LENGTHS_KEPT = 1 << 23  # for planning; the documents of any further files are read twice


class Survey(NamedTuple):
    """What is known of some documents before they are planned."""

    documents: Documents  # which read the mask that was found
    has_mask: bool
    measured: dict[int, Measured]  # by number, those shards that have just been read
    has_labels: bool = False  # even if they leave nothing out, and so are no mask
    has_seen_a_target: bool = False


def survey(documents: Documents, *, is_method_known: bool) -> Survey:
    """Finds the documents' mask. It reads them only if their arguments and columns leave doubt."""
    if documents.stored is not None:
        return Survey(documents, has_mask=documents.uses_stored_mask, measured={})
    if documents.mask is not None:
        return Survey(documents, has_mask=documents.mask is not False, measured={})

    columns = documents.dataset.schema.columns
    if columns is not None:
        others = [
            name
            for name in columns
            if name != documents.column and name not in _no_masks(documents)
        ]
        if not others:
            return Survey(documents, has_mask=False, measured={})
        # That column may be all nulls, but only the default method depends on it.
        if others == [masks.LOSS_MASK] and is_method_known:
            return Survey(documents, has_mask=True, measured={})
    return _Surveyor(documents).run()


def sees_all_files() -> bool:
    """False while `hostglobal prepare` works on a share of the files, which proves too little."""
    prepared = preparation.current()
    return prepared is None or not prepared.is_partial


class _Measurements(NamedTuple):
    """What a pass learns of a shard's documents, before it is known whether their mask counts."""

    lengths: np.ndarray
    checksum_with_mask: int
    checksum_without_mask: int


class _Surveyor:
    """Reads all columns of the documents, for each shard that the cache has no evidence on."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._measurements: dict[int, _Measurements] = {}
        self._lengths_kept = 0

    def run(self) -> Survey:
        documents = self._documents
        dataset = documents.dataset
        keys = [_key_of_evidence(shard, documents) for shard in dataset.shards]
        summaries = build(Recipe(_KIND, keys, self._read_shard)).summaries

        # The errors of the choice advise stating a mask, which ends all checks. So they wait until
        # no document has turned out to be padded or packed.
        choice = mask_choice.choose(dataset, summaries, sees_all_files=sees_all_files())
        if choice.name == masks.LABELS:
            documents = Documents(dataset, documents.column, masks.LABELS, documents.aligned)

        has_mask = choice.name is not None
        measured = {}
        for number, (lengths, with_mask, without_mask) in self._measurements.items():
            checksum = with_mask if has_mask else without_mask
            measured[number] = Measured.of_lengths(lengths, has_mask, checksum)
        return Survey(
            documents,
            has_mask=has_mask,
            measured=measured,
            has_labels=choice.has_labels,
            has_seen_a_target=choice.has_seen_a_target,
        )

    def _read_shard(self, shard_number: int, job: Job) -> Contents:
        """Makes one shard's entry."""
        shard = self._documents.dataset.shard(shard_number)
        column = self._documents.column
        no_masks = _no_masks(self._documents)
        evidence = mask_choice.ShardEvidence()
        lengths = array.array("q")
        with_mask = 0
        without_mask = 0
        for number, example in enumerate(shard.stream()):
            document = as_mapping(example, column)
            if no_masks:
                document = {name: document[name] for name in document if name not in no_masks}
            try:
                tokens = masks.tokens_in(document, column)
                boundaries.check_is_one_sequence(document, column, tokens)
            except UnusableRecordError as error:
                raise error.for_users(shard.record_name(number)) from None

            mask = evidence.add(number, document, column, tokens)
            if mask is None:
                continue

            # Only labels need both checksums, since other files decide whether they are a mask.
            lengths.append(len(tokens))
            if mask.name != masks.LOSS_MASK:
                without_mask = checksum_with(without_mask, tokens, None)
            if mask.name is not None:
                with_mask = checksum_with(with_mask, tokens, mask.is_target)

        if self._lengths_kept + len(lengths) <= _MOST_LENGTHS_KEPT:
            self._lengths_kept += len(lengths)
            self._measurements[shard_number] = _Measurements(
                np.asarray(lengths), with_mask, without_mask
            )
        return evidence.summary(), b""


def _no_masks(documents: Documents) -> list[str]:
    """Columns that are not suspected of being masks, since rows pass them on to the loss."""
    names = [name for name in documents.aligned if name != documents.column]
    return [name for name in names if not masks.is_known_mask(name)]


def _key_of_evidence(shard: Shard[Dataset], documents: Documents) -> Any:
    """The key of a shard's entry, or None if the shard has no key.

    It has the parts of a `Shard.derived_key`, as stored entries spell them.
    """
    key = shard.key
    if key is None:
        return None
    columns = shard.dataset.schema.columns
    step = {"column": documents.column, "columns": columns, "options": key.options}
    if _no_masks(documents):
        step["no masks"] = _no_masks(documents)
    return [step, key.values]
