"""What tokenizing finds beside tokens: records that it cannot use, and grounds for warnings.

Code that looks at one record does not know that record's name, which may be costly to find. So it
raises an `UnusableRecordError`, which is a sentence with a gap for the name. Those errors, and any
notes that deserve a warning, are gathered in `Findings` and kept in each file's entry, so that a
warm start says what a cold one did. `report` fills in the names. A bad record is stored as an empty
document.
"""

import collections
import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Self

from hostglobal.base.errors import NothingUsableError, SourceError, printable
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.io.cache.entries import Summary

logger = logging.getLogger("hostglobal")

# Entries store each reason and each note as one text, so these spellings cannot change.
RECORD = "\0"  # marks the gap for the record's name
DROPPED = "dropped: "  # starts a note that names some text which a template leaves out
_NO_COLUMN = " has no column "

_REASONS_KEPT = 3

_HAS_AN_IMAGE = (
    "has an image. Say how images become tokens, with images=hg.ImageSlots(...). To train without "
    "them, take them out with map, or leave out their records with filter."
)
# How releases that took no images spelled the reason for dropping a record with one.
_RELEASED_IMAGE_REASON = re.compile(r" has the part \{.*'(input_)?image(_url)?'.*, but only text")


class UnusableRecordError(Exception):
    """One record cannot be used.

    A sentence that ends with a full stop has advice of its own. Any other gets the usual advice
    when it is raised as a `SourceError`.

    Attributes:
      before: The words before the record's name.
      after: The words after it.
      public_type: That of the error which users get.
    """

    def __init__(
        self, before: str, after: str, public_type: type[SourceError] = SourceError
    ) -> None:
        super().__init__(before, after, public_type)
        self.before = before
        self.after = after
        self.public_type = public_type

    @classmethod
    def of_record(cls, problem: str) -> Self:
        """Such as: record 3 of a.jsonl *has no messages*."""
        return cls("", f" {problem}")

    @classmethod
    def of_part(cls, part: str, problem: str) -> Self:
        """Such as: *message 2* of record 3 of a.jsonl *has no content*."""
        return cls(f"{part} of ", f" {problem}")

    @classmethod
    def of_column(cls, name: str, problem: str) -> Self:
        """Such as: *'text'* of record 3 of a.jsonl *is null*."""
        return cls.of_part(repr(name), problem)

    @classmethod
    def of_missing_column(cls, name: str, advice: str) -> Self:
        """Such as: record 3 of a.jsonl has no column *'txet'*. *Did you mean 'text'?*"""
        return cls("", f"{_NO_COLUMN}{name!r}. {advice}", NoColumnError)

    @classmethod
    def from_stored(cls, reason: str) -> Self:
        """The inverse of `stored`."""
        before, _, after = reason.partition(RECORD)
        return cls(before, after, NoColumnError if after.startswith(_NO_COLUMN) else SourceError)

    def stored(self) -> str:
        """The *reason* that an entry keeps: the sentence, with `RECORD` in the gap."""
        return self.sentence(RECORD)

    def within(self, part: str) -> "UnusableRecordError":
        """The same problem, said of one part of the record."""
        return type(self)(f"{self.before}{part} of ", self.after)

    def sentence(self, record_name: str) -> str:
        return f"{self.before}{record_name}{self.after}"

    def for_users(self, record_name: str) -> SourceError:
        """The error to raise, once the record's name is known."""
        return self.public_type(self.sentence(record_name))


class UnexpectedImageError(UnusableRecordError):
    """A record has an image or the like that nothing reads. It is sound, so is never dropped."""

    def __init__(
        self,
        before: str = "",
        after: str = f" {_HAS_AN_IMAGE}",
        public_type: type[SourceError] = SourceError,
    ) -> None:
        super().__init__(before, after, public_type)


@dataclasses.dataclass
class Findings:
    """What was found in some of a file's records. An entry's summary stores these fields.

    Attributes:
      bad: How many records cannot be used.
      reasons: The number and the reason of each of the first few of those.
      notes: For each note, how many records have it, and the number of the first.
    """

    bad: int = 0
    reasons: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    notes: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def refuse(self, number: int, error: UnusableRecordError) -> None:
        """Counts the record of that number as bad."""
        self.add(Findings(bad=1, reasons=[(number, error.stored())]))

    def note(self, number: int, text: str, count: int = 1) -> None:
        """Counts so many records that deserve a warning, of which `number` is the first."""
        if text in self.notes:
            self.notes[text][0] += count
        else:
            self.notes[text] = [count, number]

    def add(self, later: "Findings") -> None:
        """Takes in the findings of some more records."""
        self.bad += later.bad
        self.reasons = sorted(self.reasons + later.reasons)[:_REASONS_KEPT]
        for text, (count, first_number) in later.notes.items():
            self.note(first_number, text, count)

    def summary(self) -> Summary:
        """The fields that are not empty."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value}


def refusal(shard: Shard[Dataset], number: int, reason: str) -> SourceError:
    """The error for a bad record of some text, with advice."""
    error = UnusableRecordError.from_stored(reason)
    message = error.sentence(shard.record_name(number))
    if message.endswith("."):
        return error.public_type(message)
    if not message.endswith("?"):
        message += "."
    advice = 'Mend that record, or pass bad="drop" to leave out all such.'
    return error.public_type(f"{message} {advice}")


def report(texts: Dataset, summaries: Sequence[Summary], *, drops: bool) -> None:
    """Raises if a record is bad, unless it `drops` those; and logs the warnings."""
    reasons = []
    for shard_number, summary in enumerate(summaries):
        for number, reason in summary.get("reasons", ()):
            reasons.append((texts.shard(shard_number), number, reason))
    for shard, number, reason in reasons:
        if _RELEASED_IMAGE_REASON.search(reason):
            raise UnexpectedImageError().for_users(shard.record_name(number))
    if reasons and not drops:
        raise refusal(*reasons[0])

    errors = []
    sentences = []
    for shard, number, reason in reasons[:_REASONS_KEPT]:
        error = UnusableRecordError.from_stored(reason)
        errors.append(error)
        sentences.append(error.sentence(shard.record_name(number)).removesuffix("."))

    bad_count = sum(summary.get("bad", 0) for summary in summaries)
    if bad_count == len(texts):
        lacks_a_column = errors[0].public_type is NoColumnError
        error_type = NoColumnError if lacks_a_column else NothingUsableError
        raise error_type(f"none of {bad_count:,} records can be used: {sentences[0]}.")

    warnings = []
    if bad_count:
        warnings.append(
            f"{bad_count:,} of {len(texts):,} records are dropped. "
            f"The first: {'; '.join(sentences)}."
        )
    warnings += _warnings_of_notes(texts, summaries)
    for warning in warnings:
        logger.warning("%s", printable(warning))


def _warnings_of_notes(texts: Dataset, summaries: Sequence[Summary]) -> list[str]:
    """A warning for each kind of note, which names its first record; and one for dropped text."""
    counts: collections.Counter[str] = collections.Counter()
    first_records: dict[str, str] = {}
    for shard_number, summary in enumerate(summaries):
        for note, (count, number) in summary.get("notes", {}).items():
            counts[note] += count
            if note not in first_records:
                first_records[note] = texts.shard(shard_number).record_name(number)

    warnings = []
    dropped = []
    for note, count in counts.items():
        records = first_records[note]
        if count > 1:
            records += f" and {count - 1:,} more"
        if note.startswith(DROPPED):
            dropped.append(f"{note.removeprefix(DROPPED)} in {records}")
        else:
            warnings.append(note.replace(RECORD, records, 1))
    if dropped:
        warnings.append(
            f"The chat template leaves some text out, so the model never sees it: "
            f"{'; '.join(dropped)}. If it should, pass another template, or variables."
        )
    return warnings
