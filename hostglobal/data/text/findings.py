"""What tokenizing finds beside tokens: records that it cannot use, and grounds for warnings.

Both are kept in each file's entry, so that a warm start says what a cold one did. A bad record is
stored as an empty document.
"""

import collections
import dataclasses
import logging
from collections.abc import Sequence

from hostglobal.base.errors import SourceError, printable
from hostglobal.data.dataset import Dataset
from hostglobal.io.cache.entries import Summary

logger = logging.getLogger("hostglobal")

RECORD = "\0"  # stands for the record's name, in a reason or a warning
DROPPED = "dropped: "  # starts a note that names some text which a template leaves out
_REASONS_KEPT = 3


class BadTextError(Exception):
    """One record cannot be used. Its message has `RECORD` in it.

    Unless it ends with a full stop, it gets the usual advice when it is raised as a `SourceError`.
    """

    @classmethod
    def of_record(cls, problem: str) -> "BadTextError":
        return cls(f"{RECORD} {problem}")


@dataclasses.dataclass
class Findings:
    """About some of a file's records, by their numbers."""

    bad: int = 0
    reasons: list[tuple[int, str]] = dataclasses.field(default_factory=list)  # of the first few
    notes: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # how many; the first

    def refuse(self, number: int, error: BadTextError) -> None:
        self.add(Findings(1, [(number, str(error))]))

    def note(self, number: int, text: str) -> None:
        self.notes.setdefault(text, [0, number])[0] += 1

    def add(self, other: "Findings") -> None:
        self.bad += other.bad
        self.reasons = sorted(self.reasons + other.reasons)[:_REASONS_KEPT]
        for text, (count, first) in other.notes.items():
            self.notes.setdefault(text, [0, first])[0] += count

    def summary(self) -> Summary:
        return {key: value for key, value in dataclasses.asdict(self).items() if value}


def refusal(texts: Dataset, shard: int, number: int, reason: str) -> SourceError:
    """The error for a bad record. A reason that ends with a full stop has advice of its own."""
    message = _named(texts, shard, number, reason)
    if message.endswith("."):
        return SourceError(message)
    if not message.endswith("?"):
        message += "."
    return SourceError(f'{message} Mend that record, or pass bad="drop" to leave out all such.')


def report(texts: Dataset, summaries: Sequence[Summary], *, drops: bool) -> None:
    """Raises if a record is bad, unless it `drops` those; and logs the warnings."""
    reasons = [
        (shard, number, reason)
        for shard, summary in enumerate(summaries)
        for number, reason in summary.get("reasons", ())
    ]
    if reasons and not drops:
        raise refusal(texts, *reasons[0])

    bad = sum(each.get("bad", 0) for each in summaries)
    first_reasons = [_named(texts, *each).removesuffix(".") for each in reasons[:_REASONS_KEPT]]
    if bad == len(texts):
        raise SourceError(f"none of {bad:,} records can be used: {first_reasons[0]}.")

    warnings = _warnings_of_notes(texts, summaries)
    if bad:
        first = "; ".join(first_reasons)
        warnings.insert(0, f"{bad:,} of {len(texts):,} records are dropped. The first: {first}.")
    for warning in warnings:
        logger.warning("%s", printable(warning))


def _warnings_of_notes(texts: Dataset, summaries: Sequence[Summary]) -> list[str]:
    """One for each kind of note, which names its first record; and one for all dropped text."""
    counts: collections.Counter[str] = collections.Counter()
    first_places: dict[str, tuple[int, int]] = {}
    for shard, summary in enumerate(summaries):
        for text, (count, number) in summary.get("notes", {}).items():
            counts[text] += count
            first_places.setdefault(text, (shard, number))

    warnings = []
    dropped = []
    for text, count in counts.items():
        records = _named(texts, *first_places[text], RECORD)
        if count > 1:
            records += f" and {count - 1:,} more"
        if text.startswith(DROPPED):
            dropped.append(f"{text.removeprefix(DROPPED)} in {records}")
        else:
            warnings.append(text.replace(RECORD, records, 1))
    if dropped:
        warnings.append(
            f"The chat template leaves some text out, so the model never sees it: "
            f"{'; '.join(dropped)}. If it should, pass another template, or variables."
        )
    return warnings


def _named(texts: Dataset, shard: int, number: int, text: str) -> str:
    return text.replace(RECORD, texts.shard(shard).record_name(number), 1)
