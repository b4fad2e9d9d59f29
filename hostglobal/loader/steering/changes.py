"""`Steering`: the changes that have been made to a running loader, each at its position.

It never changes. Each of the `with_` methods gives a new one, from which the weights and skips
after that position are gone. There are such changes only after a seek back, and they belong to a
future that the new change replaces. But no change undoes an exclusion: a later one then holds from
that position on.
"""

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from hostglobal.base.digest import digest_of
from hostglobal.loader.order.mix import Origin
from hostglobal.loader.steering.exclusions import Counts, Exclusion, Exclusions, Mark

MOST_WEIGHT_CHANGES = 1000

WholeWeights = Mapping[str, int]  # the positive ones, as the smallest whole numbers, by name


class WeightChange(NamedTuple):
    position: int
    weights: WholeWeights


class Skip(NamedTuple):
    """Some steps that were never trained on."""

    start: Mark
    stop: Mark


class Fold(NamedTuple):
    """An `Origin` of the mix's turns, with its parts by name. A change of weights begins there."""

    position: int
    counts: Counts
    debts: Mapping[str | None, int]
    exhausted_at: Mapping[str | None, int]
    withheld: Mapping[str | None, int]

    @classmethod
    def of(cls, origin: Origin, names: Sequence[str | None]) -> "Fold":
        assert origin.debts is not None
        return cls(
            origin.position,
            counts=dict(zip(names, origin.counts)),
            debts=dict(zip(names, origin.debts)),
            exhausted_at={names[part]: at for part, at in origin.exhausted_at.items()},
            withheld={names[part]: at for part, at in origin.withheld.items()},
        )

    def origin(self, names: Sequence[str | None]) -> Origin:
        numbers = {name: number for number, name in enumerate(names)}
        return Origin(
            self.position,
            counts=[self.counts.get(name, 0) for name in names],
            exhausted_at={numbers[name]: at for name, at in self.exhausted_at.items()},
            debts=[self.debts.get(name, 0) for name in names],
            withheld={numbers[name]: at for name, at in self.withheld.items()},
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Steering:
    """A run's changes. The default has none.

    Attributes:
      weights: The latest changes of weights, in order.
      fold: What stands for any earlier ones.
      first_read: For each part to which a change has given a weight, where the first one did.
      skips: In order. No two touch.
      uncounted: The parts that may have lost records to exclusions which are now forgotten.
      digest: Of the calls that have led to it, by which hosts compare it. Each call adds to the
        digest before it, so that a call costs no more as the record grows.
    """

    weights: tuple[WeightChange, ...] = ()
    fold: Fold | None = None
    first_read: Mapping[str | None, int] = dataclasses.field(default_factory=dict)
    skips: tuple[Skip, ...] = ()
    exclusions: Exclusions = dataclasses.field(default_factory=Exclusions)
    uncounted: frozenset[str | None] = frozenset()
    digest: str = ""

    @property
    def is_empty(self) -> bool:
        has_changes = self.weights or self.fold or self.skips or self.exclusions.calls
        return not (has_changes or self.uncounted)

    def _after(self, call: Any, **changes: Any) -> Self:
        return dataclasses.replace(self, digest=digest_of([self.digest, call]), **changes)

    def _up_to(self, position: int) -> Self:
        """Without the changes after a position, whose exclusions hold from there on instead."""
        weights = self.weights
        if weights and weights[-1].position > position:
            weights = tuple(change for change in weights if change.position <= position)
        return dataclasses.replace(
            self,
            weights=weights,
            first_read={name: at for name, at in self.first_read.items() if at <= position},
            skips=self.skips[: self._skips_before(position)],
            exclusions=self.exclusions.brought_forward(position),
        )

    def _skips_before(self, position: int) -> int:
        """How many skips start before a position."""
        return bisect.bisect_left(self.skips, position, key=lambda skip: skip.start.position)

    # The changes.

    def without_weights_from(self, position: int) -> Self:
        """Makes way for a change of weights, which also replaces one at the very same position."""
        kept = self._up_to(position)
        weights = kept.weights
        if weights and weights[-1].position == position:
            weights = weights[:-1]
        first_read = {name: at for name, at in kept.first_read.items() if at < position}
        return kept._after(["no weights", position], weights=weights, first_read=first_read)

    def with_weights(self, position: int, weights: WholeWeights) -> Self:
        """Adds a change of weights after all the others."""
        return self._after(
            ["weights", position, weights],
            weights=(*self.weights, WeightChange(position, weights)),
            first_read=dict.fromkeys(weights, position) | dict(self.first_read),
        )

    def with_skip(self, start: int, stop: int) -> Self:
        kept = self._up_to(start)
        skips = list(kept.skips)
        first = Mark(start)
        if skips and skips[-1].stop.position == start:
            first = skips.pop().start
        return kept._after(["skip", start, stop], skips=(*skips, Skip(first, Mark(stop))))

    def with_exclusion(self, exclusion: Exclusion, digest: str) -> Self:
        """Adds some records. Their `digest` must not depend on where the files lie."""
        kept = self._up_to(exclusion.at.position)
        exclusions = kept.exclusions.adding(exclusion)
        return kept._after(["exclude", exclusion.at.position, digest], exclusions=exclusions)

    def carrying(self, exclusion: Exclusion, digest: str) -> Self:
        """As `with_exclusion`, for records that outlast a restore. The later changes stay."""
        exclusions = self.exclusions.carrying(exclusion)
        return self._after(["exclude", exclusion.at.position, digest], exclusions=exclusions)

    # Skipped positions.

    def skip_at(self, position: int) -> Skip | None:
        """The skip that has a position, if there is one."""
        earlier = self._skips_before(position + 1)
        if earlier and position < self.skips[earlier - 1].stop.position:
            return self.skips[earlier - 1]
        return None

    def first_unskipped(self, position: int) -> int:
        """That position; or if it is skipped, the first one after it that is not."""
        skip = self.skip_at(position)
        return position if skip is None else skip.stop.position

    def next_skip(self, position: int) -> int | None:
        """Where the first skip after a position starts."""
        earlier = self._skips_before(position + 1)
        return self.skips[earlier].start.position if earlier < len(self.skips) else None

    def reading_from(self, position: int) -> Self:
        """For a seek to a position. If that was skipped, the rest of its skip is read after all."""
        skip = self.skip_at(position)
        if skip is None:
            return self
        skips = [other for other in self.skips if other is not skip]
        if skip.start.position < position:
            bisect.insort(skips, Skip(skip.start, Mark(position)), key=lambda s: s.start.position)
        return self._after(["unskip", position], skips=tuple(skips))

    # Forgetting the turns before some position.

    def _with_counts(self, position: int, counts_at: Callable[[int], Counts]) -> Self:
        """Writes the parts' counts into each mark before a position, while they can be had."""

        def counted(mark: Mark) -> Mark:
            if mark.counts is not None or mark.position >= position:
                return mark
            return Mark(mark.position, counts_at(mark.position))

        skips = tuple(Skip(counted(skip.start), counted(skip.stop)) for skip in self.skips)
        return dataclasses.replace(self, skips=skips, exclusions=self.exclusions.marked(counted))

    def folded(self, fold: Fold, counts_at: Callable[[int], Counts]) -> Self:
        """The same stream, with a fold in place of the changes of weights before it."""
        weights = tuple(change for change in self.weights if change.position >= fold.position)
        counted = self._with_counts(fold.position, counts_at)
        return dataclasses.replace(counted, weights=weights, fold=fold)

    def resumed_at(
        self, position: int, counts_at: Callable[[int], Counts], last_written_start: int
    ) -> Self:
        """The record for a run whose data has changed, and whose turns begin anew at a position.

        `last_written_start` is that of the latest written stage up to there.
        """
        earlier = [change for change in self.weights if change.position <= position]
        weights = list(self.weights[len(earlier) :])
        if earlier and earlier[-1].position >= last_written_start:
            weights.insert(0, WeightChange(position, earlier[-1].weights))
        counted = self._with_counts(position, counts_at)
        return counted._after(["resumed", position], weights=tuple(weights), fold=None)

    def only_exclusions(self) -> "Steering":
        """The record for a new run, in which the same records are excluded from the start."""
        exclusions = self.exclusions.marked(lambda _: Mark(0))
        return Steering(exclusions=exclusions, digest=self.digest)._after("anew")


NO_STEERING = Steering()
