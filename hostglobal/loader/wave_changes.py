"""What a state has of a part that is a `Rolling`, and how that differs from the part as it is now.

Such a part's description has `waves`, with:

- `files` and `seed`, as they were given, and digests of the listing's `names` and `sizes`;
- past position 0, the timeline's `first` wave, the `lengths` from there on, the `tokens` of the
  first that has examples, and the `present` visit with its wave's facts;
- in a mix by tokens, if some waves' mean is unlike that first one's: `other_tokens`, with the turn
  and the tokens of each. They decide no order, and keep `stats` true after a restore.

Only the present wave is built to compare it. If the user allows a change, the part goes on within
that wave, or from its start if its length has changed. Other names make other waves, so the part
then starts a new epoch.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hostglobal.loader.resumption import NewEpoch
from hostglobal.loader.rolling.building import Build
from hostglobal.loader.rolling.timeline import History, Timeline, Visit, allow_name_for
from hostglobal.loader.rolling.waves import Facts, Wave, Waves
from hostglobal.stream.state_checks import count_in


def describe_listing(waves: Waves) -> dict[str, Any]:
    """What a state has of a part at any position, and what hosts compare before the first step."""
    listing = waves.listing
    return {
        "files": listing.files_per_wave,
        "seed": listing.seed,
        "names": listing.names_digest,
        "sizes": listing.sizes_digest,
    }


def describe_progress(
    timeline: Timeline, count: int, *, with_sample: bool, with_other_tokens: bool
) -> dict[str, Any]:
    """What a state past position 0 has besides, of a part that has given `count` examples."""
    history = timeline.history_at(count)
    visit = timeline.present_visit(count)
    facts = timeline.waves.facts.get(visit.number) or timeline.open(visit.number).facts
    if not with_sample:
        facts = facts._replace(sample=None)
    progress: dict[str, Any] = {
        "first": history.first_wave,
        "lengths": list(history.lengths),
        "tokens": history.first_tokens,
        "present": {"epoch": visit.epoch, "wave": visit.number, "start": visit.start}
        | facts._asdict(),
    }
    if with_other_tokens and history.other_tokens:
        progress["other_tokens"] = [list(pair) for pair in history.other_tokens]
    return progress


def _turn_and_tokens(saved: Any) -> tuple[int, int]:
    named = dict(zip(("turn", "tokens"), saved, strict=True))
    return count_in(named, "turn"), count_in(named, "tokens")


class Restart(NamedTuple):
    """Where the timeline of a part whose data has changed begins anew."""

    epoch: NewEpoch
    history: History


class SavedWaves:
    """The `waves` of a state. Making it raises if no loader could have saved them.

    Attributes:
      history: That of its timeline.
    """

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        self.history = History()
        self._visit: Visit | None = None
        if "present" not in saved:
            return

        lengths = tuple(count_in({"length": length}, "length") for length in saved["lengths"])
        tokens = None if saved["tokens"] is None else count_in(saved, "tokens")
        other_tokens = tuple(map(_turn_and_tokens, saved.get("other_tokens", ())))
        if not all(lengths[turn] for turn, _ in other_tokens):
            raise ValueError("an empty wave has no mean")
        self.history = History(count_in(saved, "first"), lengths, tokens, other_tokens)

        present = saved["present"]
        self._facts = Facts(*(present[field] for field in Facts._fields))
        start = count_in(present, "start")
        stop = start + count_in(present, "length")
        self._visit = Visit(count_in(present, "epoch"), count_in(present, "wave"), start, stop)

    def differences_in_settings(self, waves: Waves, subject: str) -> list[str]:
        """How the arguments of the `Rolling` differ. `subject` is what errors call its part."""
        now = describe_listing(waves)
        return [
            f"the Rolling of {subject} had {key}={self._saved[key]!r} and now has {key}={now[key]}"
            for key in ("files", "seed")
            if self._saved[key] != now[key]
        ]

    def has_other_names(self, waves: Waves) -> bool:
        return bool(self._saved["names"] != waves.listing.names_digest)

    def request(self, waves: Waves) -> Build[Wave] | None:
        """Starts to build the wave that `changes` will wait for, if there is one."""
        if self._visit is None or self.has_other_names(waves):
            return None
        wave_count = waves.listing.wave_count
        last_named = max(self._visit.number, self.history.first_wave, len(self.history.lengths) - 1)
        if last_named >= wave_count:
            raise ValueError("there is no such wave")
        return waves.request(self._visit.number)

    def changes(self, waves: Waves, subject: str, *, with_sample: bool) -> dict[str, list[Any]]:
        """How the data differs: a sentence for each thing, with its values then and now.

        It builds the present wave, unless the files are others.
        """
        now = describe_listing(waves)
        changes = {}
        if self.has_other_names(waves):
            sentence = f"{subject} has gained, lost or renamed files, so its waves are others"
            return {sentence: [self._saved["names"], now["names"]]}
        if self._saved["sizes"] != now["sizes"]:
            changes[f"some file of {subject} has another size"] = [
                self._saved["sizes"],
                now["sizes"],
            ]
        if self._visit is None:
            return changes

        then = self._facts
        facts = waves.open(self._visit.number).facts
        waves.keep(self._visit.number)
        if not with_sample or then.sample is None:
            then = then._replace(sample=None)
            facts = facts._replace(sample=None)

        name = waves.name_of(self._visit.number)
        if then.length != facts.length:
            changes[f"{name} had {then.length:,} examples and now has {facts.length:,}"] = [
                then,
                facts,
            ]
        elif then != facts:
            changes[f"{name} has other examples, or has them in another order"] = [then, facts]
        return changes

    def has_an_allowed_length(self, waves: Waves, allowed: Collection[str]) -> bool:
        """Whether `allow` names a change to one of its waves, which showed only after a restore."""
        if not any(name.startswith("changed-data:") for name in allowed):
            return False
        for turn, length in enumerate(self.history.lengths):
            number = (self.history.first_wave + turn) % waves.listing.wave_count
            if allow_name_for(waves, number, length) in allowed:
                return True
        return False

    def check_is_at(self, timeline: Timeline, count: int) -> None:
        """Raises unless the lengths and the position lead to the visit that it has as present."""
        if timeline.known_visit_at(max(count - 1, timeline.first_count)) != self._visit:
            raise ValueError("the lengths do not lead to the present wave")

    def restart(self, waves: Waves, count: int) -> Restart:
        """Where a part that has given `count` examples goes on, with its data as it is now."""
        visit = self._visit
        if visit is None:
            raise ValueError("a part that has given examples has a present wave")
        if self.has_other_names(waves):
            return Restart(NewEpoch(count, visit.epoch + 1), History())

        if waves.open(visit.number).facts.length == self._facts.length:
            return Restart(NewEpoch(visit.start, visit.epoch), History(visit.number))

        # A wave of another length has another order, so what is left of it cannot be told.
        turn = visit.number + 1 if count == visit.stop else visit.number
        later_epochs, number = divmod(turn, waves.listing.wave_count)
        return Restart(NewEpoch(count, visit.epoch + later_epochs), History(number))
