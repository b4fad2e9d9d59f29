"""The stream of a loader whose `batch_size` is a `Budget`.

Each part is sorted by length into *buckets*, which are views that the cache keeps. A bucket is a
small mix of its own, of the parts that have examples of its length, and each step takes a whole
batch from one bucket. order/budget.py has the arithmetic, and this module fits it to the data.

`steps_of` and `stream_spec` choose between these classes and the ordinary ones.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import Shares
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.base.permutations import derive_key
from hostglobal.data.selection import SubsetView
from hostglobal.data.views.buckets import bucketed
from hostglobal.loader.mix import MixOptions, as_mix, name_part
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.budget import (
    Bucket,
    Budget,
    BudgetOrder,
    BudgetSteps,
    Members,
    rows_for,
)
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import FirstEpochs, Order
from hostglobal.loader.order.schedule import LAST_START, Steps
from hostglobal.loader.parts import Shuffle
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import Figures, StreamSpec
from hostglobal.loader.steering.changes import Steering
from hostglobal.stream.pad import Pad

_Views = dict[int, dict[int, SubsetView]]  # by the part's number, and then by the bucket's length


class BudgetSizes(Steps):
    """What a `Budget` and a `Pad` say of batches, before any data is read.

    Attributes:
      rows: The rows of a batch, for each of the first `Pad`'s lengths, from the shortest.
      columns: The columns of which the largest is an example's length.
    """

    def __init__(self, budget: Budget, pads: Sequence[Pad]) -> None:
        if not pads:
            raise ConfigError(
                "a Budget takes its length buckets from the lengths of a Pad. Pass one, as in "
                'pad=hg.Pad({"tokens": 0}, lengths=(128, 512, 2048)).'
            )
        pad = pads[0]
        self.budget = budget
        self.rows = {length: rows_for(budget, length) for length in pad._lengths}
        if budget.by is None:
            self.columns = sorted(f"len({'.'.join(keys)})" for keys in pad._values)
        else:
            self.columns = [budget.by]
        super().__init__(max(self.rows.values()))

    def check_mesh(self, shares: Mapping[str, Shares]) -> None:
        """Refuses a mesh among whose devices the rows of some bucket might not divide."""
        multiple = self.budget.multiple
        shards = math.lcm(*(split.count for split in shares.values()))
        if multiple % shards:
            raise ConfigError(
                f"the Budget has multiple={multiple}, but this mesh splits rows into {shards} "
                f"shards. Pass multiple={math.lcm(shards, multiple)}, for a new run."
            )


def steps_of(batch_size: Any, pads: Sequence[Pad]) -> Steps:
    """What a loader's `batch_size` says of its steps."""
    return BudgetSizes(batch_size, pads) if isinstance(batch_size, Budget) else Steps(batch_size)


def stream_spec(
    source: Any, steps: Steps, *order: Any, allow: Any = None, microbatches: int | None = None
) -> StreamSpec:
    """The stream of a loader. `order` is its `shuffle`, `seed`, `epochs` and `remainder`."""
    if isinstance(steps, BudgetSizes):
        check_is_not_stacked(steps, microbatches)
        return BudgetSpec(source, steps, *order, allow=allow)
    if as_mix(source, epochs=None).rolling_names:
        return RollingSpec(source, steps, *order, allow=allow, microbatches=microbatches)
    return StreamSpec(source, steps, *order, allow=allow, microbatches=microbatches)


def check_is_not_stacked(steps: Steps, microbatches: int | None) -> None:
    if microbatches is not None and isinstance(steps, BudgetSizes):
        raise ConfigError(
            "microbatches cannot go with a Budget, whose batches differ in their shapes. Give "
            "batch_size a number of rows, or accumulate gradients over several steps."
        )


class BudgetSpec(StreamSpec):
    """A stream whose batches each come from one length bucket."""

    steps: BudgetSteps

    def __init__(
        self,
        source: Any,
        sizes: BudgetSizes,
        shuffle: Shuffle,
        seed: int,
        epochs: int | None,
        remainder: str,
        *,
        allow: Any = None,
    ) -> None:
        _check_supported(as_mix(source, epochs), shuffle)
        self.sizes = sizes
        super().__init__(source, sizes, shuffle, seed, epochs, remainder, allow=allow)

    def _lay_out(self) -> None:
        super()._lay_out()
        lengths = sorted({length for by_length in self._views.values() for length in by_length})
        buckets = [self._bucket(length) for length in lengths]

        first_position = self.resumption.position
        self._totals = self._totals_of(buckets)
        self._end = None if self._totals is None else first_position + sum(self._totals)
        self.steps = BudgetSteps(buckets, self._totals, self.resumption.step, first_position)
        self.order = BudgetOrder(self.steps)

    # The buckets.

    @functools.cached_property
    def shares(self) -> dict[int, Fraction]:
        """Each part's share of the stream's examples, by its number; only the positive ones."""
        endless = [part.name for part in self.parts if part.dataset.is_endless]
        if endless:
            raise ConfigError(
                f"a Budget needs every example's length, but {name_part(endless[0])} is infinite. "
                "Leave out its .repeat(), and pass epochs=None."
            )
        weights = self.mix.in_examples(self.part_sizes)[0]
        total_weight = sum(weights.values())
        return {part: weight / total_weight for part, weight in weights.items()}

    @functools.cached_property
    def _views(self) -> _Views:
        """Each part's examples in each bucket in which it has some."""
        lengths = list(self.sizes.rows)
        views = self._sorted_into(lengths)

        # A bucket with less than one batch joins the next longer one.
        kept_lengths = []
        examples = 0
        for length, rows in self.sizes.rows.items():
            examples += sum(len(view) for view in _in_bucket(views, length).values())
            if examples >= rows or length == lengths[-1]:
                kept_lengths.append(length)
                examples = 0

        filled_lengths = {length for by_length in views.values() for length in by_length}
        if filled_lengths.issubset(kept_lengths):
            return views
        return self._sorted_into(kept_lengths)

    def _sorted_into(self, lengths: list[int]) -> _Views:
        columns = self.sizes.columns
        return {part: bucketed(self.parts[part].dataset, columns, lengths) for part in self.shares}

    def _bucket(self, length: int) -> Bucket:
        """The mix of the parts' examples that are padded to one length."""
        members = []
        weights = []
        keys = []
        epoch_numbers = []
        for part, view in _in_bucket(self._views, length).items():
            name = self.parts[part].name
            to_ranks = functools.partial(view.subset.back, 0)
            members.append(Members(part, len(view), view.subset.to_source, to_ranks))
            # A part's share is spread over the buckets as its examples are.
            weights.append(self.shares[part] * len(view) / len(self.parts[part].dataset))
            keys.append(derive_key(self.seed, f"bucket/{length}/{name or ''}"))
            epoch_numbers.append(self.resumption.new_epoch(name).number)

        stages = Stages(len(members), {0: dict(enumerate(weights))})
        first_epochs = FirstEpochs(
            counts=np.zeros(len(members), np.int64), numbers=np.array(epoch_numbers, np.int64)
        )
        examples = [member.examples for member in members]
        return Bucket(
            length=length,
            rows=self.sizes.rows[length],
            share=Fraction(sum(weights)),
            members=members,
            stages=stages,
            order=Order(examples, keys if self.shuffle else None, stages, first_epochs),
        )

    # Where it ends. Each bucket has a last batch of its own.

    def _totals_of(self, buckets: Sequence[Bucket]) -> list[int] | None:
        """How many examples each bucket gives, or None if the stream never ends."""
        epochs = self.mix.epochs
        if epochs is None:
            return None

        # Only a bare source may have `epochs` here, so each bucket has one member.
        epochs_left = epochs - self.resumption.new_epoch(None).epochs_used
        if epochs_left <= 0:
            raise ConfigError(f"the run has had its {epochs} epoch(s) already. Raise epochs.")
        totals = [bucket.members[0].examples * epochs_left for bucket in buckets]
        if self._remainder == "drop":
            totals = [total - total % bucket.rows for total, bucket in zip(totals, buckets)]
        if not any(totals):
            raise ConfigError(
                f'remainder="drop" would drop all {self.total} examples, since no bucket has a '
                'whole batch. Lower the budget, or pass remainder="pad" and with_valid=True.'
            )
        return totals

    def end_from(self, position: int) -> int | None:
        return self._end

    def remainder_problem(self, position: int) -> str | None:
        for total, bucket in zip(self._totals or (), self.steps.buckets):
            if self._remainder == "error" and total % bucket.rows:
                return (
                    f"the {total} examples of length {bucket.length} leave {total % bucket.rows} "
                    f'over in batches of {bucket.rows}. Set remainder to "drop" to lose them, or '
                    'to "pad" to keep them (in code, together with with_valid=True).'
                )
        return None

    # What a batch is like.

    def real_rows(self, start: int) -> int:
        return self.steps.batch_at(start).real_rows

    def misplaced_change(self, steering: Steering, start: int) -> str | None:
        return None  # a state needs the same Budget, so its batches begin where they did

    def length_at(self, start: int) -> int:
        return self.steps.buckets[self.steps.batch_at(start).bucket].length

    def shapes(self) -> list[tuple[int, int | None]]:
        buckets = [self.steps.buckets[number] for number in self.steps.turns.active[0]]
        return [(bucket.rows, bucket.length) for bucket in buckets]

    # How much each part has given.

    def counts(self, position: int) -> np.ndarray:
        counts = self.stages.counts(self.resumption.position)
        given_by_bucket = self.steps.given(self.steps.step_at(position))
        for bucket, given in zip(self.steps.buckets, given_by_bucket):
            parts = [member.part for member in bucket.members]
            counts[parts] += bucket.stages.counts(given)
        return counts

    def parts_at(self, position: int) -> dict[str | None, Figures]:
        figures_by_part = super().parts_at(position)
        if self.resumption.position and len(self.shares) > 1:
            # A state has each bucket's count, and only the earlier data could tell each part's.
            for figures in figures_by_part.values():
                figures["examples_are_estimated"] = True
        return figures_by_part

    def _is_whole(self, part: int, count: int) -> bool:
        # Buckets finish their epochs at different steps, and only the end brings them level.
        return count in (0, self.total)

    # What a state has of it.

    def budget_at(self, position: int) -> dict[str, Any]:
        step = self.steps.step_at(min(position, LAST_START))
        return {
            "rows": {str(length): rows for length, rows in self.sizes.rows.items()},
            "members": self._members_digest,
            "given": self.steps.given(step),
        }

    @functools.cached_property
    def _members_digest(self) -> str:
        """A digest of which examples are in which bucket."""
        digests = {}
        for part, by_length in self._views.items():
            name = self.parts[part].name or ""
            digests[name] = [[length, view.digest] for length, view in by_length.items()]
        return digest_of(digests)

    def steps_taken(self, given: Sequence[int]) -> int:
        """The steps in which buckets gave these numbers of examples, perhaps from other data.

        A state lists only the buckets that had examples, and not their lengths. If there are as
        many now, they are taken to be the same; otherwise, the shortest that fit the numbers.
        """
        if len(given) == len(self.steps.buckets):
            rows = [bucket.rows for bucket in self.steps.buckets]
        else:
            rows = _rows_that_fit(given, list(self.sizes.rows.values()))
        # A bucket's last batch may be short, and is a step all the same.
        return sum((count + size - 1) // size for count, size in zip(given, rows))


def _in_bucket(views: _Views, length: int) -> dict[int, SubsetView]:
    """The views of one bucket, by the part's number, ascending."""
    return {part: views[part][length] for part in sorted(views) if length in views[part]}


def _rows_that_fit(given: Sequence[int], rows: Sequence[int]) -> list[int]:
    """Guesses the rows in a batch of each bucket that has `given` so many examples.

    It takes `rows` in order. While it can spare one, it passes over any that does not divide the
    next count.
    """
    spare = len(rows) - len(given)
    chosen: list[int] = []
    for size in rows:
        if len(chosen) == len(given):
            break
        if spare > 0 and given[len(chosen)] % size:
            spare -= 1
        else:
            chosen.append(size)
    return chosen


def _check_supported(mix: MixOptions, shuffle: Shuffle) -> None:
    """Refuses what cannot go with a `Budget`."""
    if mix.rolling_names:
        raise ConfigError(
            f"a Budget needs every example's length, but {name_part(mix.rolling_names[0])} is a "
            "Rolling. Open all its files as one source, or Pack it and give a number of rows."
        )
    if isinstance(shuffle, Blocks):
        raise ConfigError(
            "a Budget cannot shuffle by Blocks, since a batch takes examples of one length from "
            "all over the source. Pass shuffle=True, with a source that is read by record or fits "
            "in memory."
        )
    if len(mix.written) > 1:
        raise ConfigError(
            "a Budget cannot follow a schedule of weights. Make a loader for each stage, each with "
            "another seed or with other parts."
        )
    if mix.max_epochs or (mix.epochs is not None and not mix.is_bare):
        raise ConfigError(
            "a Budget cannot end a Mix, by max_epochs or by epochs. To read each part once, give "
            "it hg.sources.concat of the parts. To train, pass epochs=None and count the steps."
        )
