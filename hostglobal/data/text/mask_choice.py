"""Which column is the mask, where the user has named none. All of that judgement is here.

Training on prompts or on padding by mistake shows no symptom. So the rule is: the mask is
`loss_mask`, or else `labels`, or else there is none; and if any other column seems to leave out a
token which that would train on, `Pack` refuses to guess. It is applied in three steps:

1. `_mask_by_name` goes by the names of one document's columns.
2. `ShardEvidence` gathers, over one shard, those answers and what the values of the other columns
   look like. One document proves little: a list of scores may have its length by chance, and its
   tags may all be 0 or 1. mask_survey.py keeps this evidence in the cache.
3. `choose` weighs the evidence of all shards.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.dataset import Dataset
from hostglobal.data.text import masks
from hostglobal.data.text.boundaries import is_about_boundaries
from hostglobal.data.text.documents import only_one_has_a_mask
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.masks import ATTENTION_MASK, IGNORED_LABEL, LABELS, LOSS_MASK, OR_NO_MASK
from hostglobal.io.cache.entries import Summary

# Tokenizers add these, and their zeros are ordinary tokens.
_SPECIAL_TOKENS_MASK = "special_tokens_mask"
_NOT_ABOUT_TARGETS = (_SPECIAL_TOKENS_MASK, "type_ids")

_NO_MASK = ""  # in place of a mask's name

# The number of a shard, and that of a document in it.
_Place = tuple[int, int]


class NamedMask(NamedTuple):
    """The mask that one document has."""

    name: str | None
    is_target: np.ndarray | None


# Step 1: one document, by the names of its columns.


def _mask_by_name(document: Mapping[str, Any], column: str, tokens: np.ndarray) -> NamedMask:
    """A document's `loss_mask`, or else its `labels`, or else no mask.

    It raises if that would make a target of a token that another mask of its leaves out.
    """
    rivals = [
        name for name in document if name not in (column, LOSS_MASK) and _is_named_like_a_mask(name)
    ]
    mask_of_labels = _mask_of_labels(document[LABELS], tokens) if LABELS in rivals else None

    chosen = None
    mask = None
    if document.get(LOSS_MASK) is not None:
        chosen = LOSS_MASK
        mask = masks.stated_mask(document, LOSS_MASK, tokens)
    elif mask_of_labels is not None:
        chosen = LABELS
        mask = mask_of_labels

    # Beside a mask, a name that no trainer knows is taken to be about something else.
    if chosen is not None:
        rivals = [name for name in rivals if name != chosen and masks.is_known_mask(name)]
    at_odds = [name for name in rivals if _leaves_out_a_target(document, name, tokens, mask)]
    if not at_odds:
        return NamedMask(chosen, mask)

    # A mask of attention only leaves out padding, so any other is the likelier to be meant.
    rival = min(at_odds, key=lambda name: name == ATTENTION_MASK)
    if chosen is None:
        raise UnusableRecordError.of_column(
            rival,
            "leaves some tokens out, but Pack has no mask, so it would train on them, even if they "
            f"are prompts or padding. Pass mask={rival!r} to train only on the rest, or "
            f"{OR_NO_MASK}",
        )
    raise UnusableRecordError.of_column(
        rival,
        f"leaves out some tokens that are targets by its {chosen!r}. Say which is right, with "
        f"mask={rival!r} or mask={chosen!r}.",
    )


def _is_named_like_a_mask(name: Any) -> bool:
    if name == _SPECIAL_TOKENS_MASK:
        return False
    return name in masks.LABEL_COLUMNS or str(name).endswith(("mask", "masks"))


def _mask_of_labels(given: Any, tokens: np.ndarray) -> np.ndarray | None:
    """The mask that `labels` give. None if they are about no token, as a class or a translation."""
    labels = masks.whole_numbers(given, "iuf", -masks.ID_BOUND, masks.ID_BOUND)
    if labels is None:
        return None
    is_target: np.ndarray = labels != IGNORED_LABEL
    if len(labels) == len(tokens):
        if not (is_target & (labels != tokens)).any():
            return is_target
        masks.refuse_if_shifted(labels, tokens)
    elif is_target.all():
        return None

    raise UnusableRecordError.of_part(
        "the labels",
        f"are not its {len(tokens)} tokens with -100 in some places, but {given!r:.60}. Name the "
        f"column that says which tokens are targets with mask=, or pass {OR_NO_MASK}",
    )


def _leaves_out_a_target(
    document: Mapping[str, Any], name: str, tokens: np.ndarray, mask: np.ndarray | None
) -> bool:
    """Whether the column `name` leaves out a token that `mask` keeps. None keeps them all."""
    is_kept = masks.kept_by(document, name, tokens)
    if is_kept is None:
        return False
    if mask is None:
        return not is_kept.all()
    return bool((mask & ~is_kept)[1:].any())  # nothing predicts the first token


# Step 2: one shard. The cache stores the fields of these two classes, so their names cannot change.


@dataclasses.dataclass
class _ColumnEvidence:
    """What a shard's documents show about one column whose name `Pack` does not know."""

    first_at_odds: int | None = None  # the first document in which it leaves out a target
    keeps_a_token: bool = False
    has_ignored_label: bool = False  # a -100, which means nothing else
    has_other_values: bool = False  # that no mask could have
    needs_converting: bool = False  # so that `mask=` cannot read it

    def add(
        self, number: int, name: str, given: Any, tokens: np.ndarray, mask: np.ndarray | None
    ) -> None:
        """Takes in one document's value. `mask` is the one that the document has, or None."""
        values = masks.per_token(given, tokens)
        is_kept = None if values is None else self._kept(name, values, tokens, mask is not None)
        if is_kept is None:
            self.has_other_values = True
            return

        self.keeps_a_token |= bool(is_kept.any())
        is_at_odds = ~is_kept if mask is None else mask & ~is_kept
        if self.first_at_odds is None and is_at_odds[1:].any():  # nothing predicts the first token
            self.first_at_odds = number

    def _kept(
        self, name: str, values: np.ndarray, tokens: np.ndarray, has_mask: bool
    ) -> np.ndarray | None:
        """Which tokens the values keep as targets, or None if they are no kind of mask."""
        is_nonzero: np.ndarray = values != 0
        are_flags = (values[is_nonzero] == 1).all()
        if are_flags:
            return is_nonzero

        # Labels repeat the tokens, or the next tokens, and have a filler in other places.
        is_filler = values < 0
        if not is_filler.any():
            is_filler = (values == 0) & (tokens != 0)
        is_ignored = values == IGNORED_LABEL
        if (is_filler | (values == tokens)).all():
            self.has_ignored_label |= bool(is_ignored.any())
            self.needs_converting |= bool((is_filler & ~is_ignored).any())
            return np.asarray(~is_filler)
        is_next = (values[:-1] == tokens[1:]) & ~is_filler[:-1]
        if is_next.any() and (is_filler[:-1] | is_next).all():
            self.has_ignored_label |= bool(is_ignored.any())
            self.needs_converting = True
            return np.append(False, ~is_filler[:-1])

        # Other labels count too. But beside a mask, they are those of a second task.
        if is_ignored.any() and not has_mask and not (values % 1).any():
            self.has_ignored_label = True
            self.needs_converting = True
            return np.asarray(~is_ignored)

        are_weights = values.min() >= 0 and (values.max() <= 1 or _is_named_for_loss(name))
        if are_weights:
            self.needs_converting = True
            return is_nonzero
        return None


@dataclasses.dataclass
class ShardEvidence:
    """What a shard's documents show about their mask. Documents go by their numbers.

    Attributes:
      first_with: The first document that has each name for its mask, where "" is no mask.
      first_ignoring: The first whose labels have a -100.
      doubt: The first whose mask is in doubt, and the reason.
      has_target: Whether any document's mask keeps a target.
      columns: The evidence about each column whose name says nothing.
    """

    first_with: dict[str, int] = dataclasses.field(default_factory=dict)
    first_ignoring: int | None = None
    doubt: tuple[int, str] | None = None
    has_target: bool = False
    columns: dict[str, _ColumnEvidence] = dataclasses.field(default_factory=dict)

    def add(
        self, number: int, document: Mapping[str, Any], column: str, tokens: np.ndarray
    ) -> NamedMask | None:
        """Takes in one document, and gives its mask, or None if that is in doubt."""
        try:
            named_mask = _mask_by_name(document, column, tokens)
        except UnusableRecordError as error:
            if self.doubt is None:
                self.doubt = (number, error.stored())
            return None

        name, mask = named_mask
        self.first_with.setdefault(name or _NO_MASK, number)
        if self.first_ignoring is None and name == LABELS and not np.all(mask):
            self.first_ignoring = number
        if mask is not None and not self.has_target:
            self.has_target = bool(mask[1:].any())  # nothing predicts the first token
        self._add_other_columns(number, document, column, tokens, mask)
        return named_mask

    def _add_other_columns(
        self,
        number: int,
        document: Mapping[str, Any],
        column: str,
        tokens: np.ndarray,
        mask: np.ndarray | None,
    ) -> None:
        for key, given in document.items():
            name = str(key)
            if name == column or given is None or isinstance(given, str | bytes | dict):
                continue
            if name not in self.columns:
                is_known = masks.is_known_mask(name) or is_about_boundaries(name)
                if is_known or name.endswith(_NOT_ABOUT_TARGETS):
                    continue
                self.columns[name] = _ColumnEvidence()
            self.columns[name].add(number, name, given, tokens, mask)

    def summary(self) -> Summary:
        return dataclasses.asdict(self)


def _is_named_for_loss(name: str) -> bool:
    return "weight" in name or "loss_" in name


# Step 3: all shards, each by its `ShardEvidence.summary`.


class Choice(NamedTuple):
    """What the documents say of their mask."""

    name: str | None  # of its column
    has_labels: bool = False  # even if they leave nothing out, and so are no mask
    has_seen_a_target: bool = False


def choose(dataset: Dataset, summaries: Sequence[Summary], *, sees_all_files: bool) -> Choice:
    """The mask of all documents. It raises `SourceError` if there is room for doubt."""
    for shard_number, summary in enumerate(summaries):
        if summary["doubt"] is not None:
            number, reason = summary["doubt"]
            record_name = _record_name(dataset, (shard_number, number))
            raise UnusableRecordError.from_stored(reason).for_users(record_name)

    name = _name_of_mask(dataset, summaries)
    # A column that looks like a mask in some files may turn out to be none in the others.
    if sees_all_files:
        _check_other_columns(dataset, summaries, name)
    return Choice(
        name,
        has_labels=any(LABELS in summary["first_with"] for summary in summaries),
        has_seen_a_target=any(summary["has_target"] for summary in summaries),
    )


def _name_of_mask(dataset: Dataset, summaries: Sequence[Summary]) -> str | None:
    """The name of the mask, which every document must have if any has."""
    first_with: dict[str, _Place] = {}
    first_ignoring = None
    for shard_number, summary in enumerate(summaries):
        for name, number in summary["first_with"].items():
            first_with.setdefault(name, (shard_number, number))
        if first_ignoring is None and summary["first_ignoring"] is not None:
            first_ignoring = (shard_number, summary["first_ignoring"])

    # Labels that never leave a token out are no mask.
    if LOSS_MASK in first_with:
        chosen = LOSS_MASK
        with_it = first_with[LOSS_MASK]
    elif first_ignoring is not None:
        chosen = LABELS
        with_it = first_ignoring
    else:
        return None

    without_it = [place for name, place in first_with.items() if name != chosen]
    if without_it:
        raise only_one_has_a_mask(
            chosen, _record_name(dataset, with_it), _record_name(dataset, min(without_it))
        )
    return chosen


def _record_name(dataset: Dataset, place: _Place) -> str:
    shard_number, number = place
    return dataset.shard(shard_number).record_name(number)


def _check_other_columns(
    dataset: Dataset, summaries: Sequence[Summary], chosen: str | None
) -> None:
    """Raises if a column holds a mask that leaves out a target of the `chosen` one."""
    first_at_odds: dict[str, _Place] = {}
    for shard_number, summary in enumerate(summaries):
        for name, fields in summary["columns"].items():
            if name not in first_at_odds and fields["first_at_odds"] is not None:
                first_at_odds[name] = (shard_number, fields["first_at_odds"])

    for name, place in first_at_odds.items():
        of_shards = [
            _ColumnEvidence(**summary["columns"][name])
            for summary in summaries
            if name in summary["columns"]
        ]
        if _is_a_mask(name, of_shards, chosen):
            raise _refusal(name, of_shards, chosen).for_users(_record_name(dataset, place))


def _is_a_mask(name: str, of_shards: list[_ColumnEvidence], chosen: str | None) -> bool:
    """Whether a column that leaves out a target is a mask, rather than about something else."""
    has_ignored_label = any(evidence.has_ignored_label for evidence in of_shards)
    keeps_a_token = any(evidence.keeps_a_token for evidence in of_shards)
    always_fits = not any(evidence.has_other_values for evidence in of_shards)
    if chosen is None:
        return has_ignored_label or (always_fits and keeps_a_token)

    # Beside a mask, zeros and ones may well mark something else, such as an image's tokens.
    is_about_loss = has_ignored_label or _is_named_for_loss(name)
    return is_about_loss and always_fits and keeps_a_token


def _refusal(
    name: str, of_shards: list[_ColumnEvidence], chosen: str | None
) -> UnusableRecordError:
    advice = f"Pass mask={name!r}"
    if any(evidence.needs_converting for evidence in of_shards):
        advice = (
            "Use map to make a column with a 1 for each token that it keeps and a 0 for the "
            "others, and name that with mask="
        )
    if chosen is None:
        return UnusableRecordError.of_column(
            name,
            "looks like a mask that leaves some tokens out, but Pack would train on them, even if "
            f"they are prompts or padding. {advice} to train only on the rest, or pass "
            f"{OR_NO_MASK}",
        )
    return UnusableRecordError.of_column(
        name,
        f"leaves out some tokens that are targets by its {chosen!r}. {advice} if it is right, or "
        f"pass mask={chosen!r}, or {OR_NO_MASK}",
    )
