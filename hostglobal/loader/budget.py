"""The stream of a loader whose `batch_size` is a `Budget`."""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import Shares
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.base.permutations import derive_key
from hostglobal.data.selection import Selected
from hostglobal.data.views.buckets import bucketed
from hostglobal.loader.mix import options_of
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
from hostglobal.loader.parts import Shuffle, name_part
from hostglobal.loader.spec import StreamSpec
from hostglobal.stream.padding import Pad


class BudgetSizes(Steps):
    """What a `Budget` and a `Pad` say of batches, before any data is read."""

    def __init__(self, budget: Budget, pads: Sequence[Pad]) -> None:
        if not pads:
            raise ConfigError(
                "a Budget takes its length buckets from the lengths of a Pad. Pass one, as in "
                'pad=hg.Pad({"tokens": 0}, lengths=(128, 512, 2048)).'
            )
        self.budget, self.rows = budget, {n: rows_for(budget, n) for n in pads[0]._lengths}
        leaves = sorted(f"len({'.'.join(keys)})" for keys in pads[0]._values)
        self.columns = leaves if budget.by is None else [budget.by]
        super().__init__(max(self.rows.values()))

    def check_mesh(self, shares: Mapping[str, Shares]) -> None:
        unit = int(np.lcm.reduce([1, *(each.count for each in shares.values())]))
        if self.budget.multiple % unit:
            raise ConfigError(
                f"the Budget has multiple={self.budget.multiple}, but this mesh splits rows into "
                f"{unit} shards. Pass multiple={np.lcm(unit, self.budget.multiple)}, for a new run."
            )


def steps_of(batch_size: Any, pads: Sequence[Pad]) -> Steps:
    return BudgetSizes(batch_size, pads) if isinstance(batch_size, Budget) else Steps(batch_size)


def stream_spec(source: Any, steps: Steps, *order: Any, allow: Any = None) -> StreamSpec:
    """The stream of a loader. `order` is its `shuffle`, `seed`, `epochs` and `remainder`."""
    if isinstance(steps, BudgetSizes):
        return BudgetSpec(source, steps, *order, allow=allow)
    return StreamSpec(source, steps, *order, allow=allow)


class BudgetSpec(StreamSpec):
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
        _check_supported(source, shuffle, epochs)
        self.sizes = sizes
        super().__init__(source, sizes, shuffle, seed, epochs, remainder, allow=allow)

    def _lay_out(self) -> None:
        super()._lay_out()
        buckets = [self._bucket(length) for length in self._bucket_lengths]
        self._totals = self._totals_of(buckets)
        first_position = self.resumption.position
        self._end = None if self._totals is None else first_position + sum(self._totals)
        self.steps = BudgetSteps(buckets, self._totals, self.resumption.step, first_position)
        self.order = BudgetOrder(self.steps)

    def _totals_of(self, buckets: Sequence[Bucket]) -> list[int] | None:
        """How many examples each bucket gives, or None if the stream never ends."""
        if self.epochs is None:
            return None
        epochs_left = self.epochs - self.resumption.new_epoch(None).epochs_used
        if epochs_left <= 0:
            raise ConfigError(f"the run has had its {self.epochs} epoch(s) already. Raise epochs.")

        totals = [bucket.members[0].examples * epochs_left for bucket in buckets]
        if self._remainder == "drop":
            totals = [total - total % bucket.rows for total, bucket in zip(totals, buckets)]
        if not any(totals):
            raise ConfigError(
                f'remainder="drop" would drop all {self.total} examples, since no bucket has a '
                'whole batch. Lower the budget, or pass remainder="pad" and with_valid=True.'
            )
        return totals

    @property
    def _bucket_lengths(self) -> list[int]:
        return sorted({length for views in self._views.values() for length in views})

    @functools.cached_property
    def shares(self) -> dict[int, Fraction]:
        """Of the stream's examples, by the part's number; only those that are positive."""
        endless = [part.name for part in self.parts if part.dataset.is_endless]
        if endless:
            raise ConfigError(
                f"a Budget needs every example's length, but {name_part(endless[0])} is infinite. "
                "Leave out its .repeat(), and pass epochs=None."
            )
        if self.mix is None:
            return {0: Fraction(1)}
        weights = self.mix.in_examples(self.part_sizes)[0]
        return {number: Fraction(x) / sum(weights.values()) for number, x in weights.items()}

    @functools.cached_property
    def _views(self) -> dict[int, dict[int, Selected]]:
        """Each part's buckets, by length. One with less than a batch joins the next longer."""

        def sort(lengths: list[int]) -> dict[int, dict[int, Selected]]:
            columns = self.sizes.columns
            return {n: bucketed(self.parts[n].dataset, columns, lengths) for n in self.shares}

        lengths = list(self.sizes.rows)
        views = sort(lengths)
        kept: list[int] = []
        count = 0
        for length, rows in self.sizes.rows.items():
            count += sum(len(each[length]) for each in views.values() if length in each)
            if count >= rows or length == lengths[-1]:
                kept.append(length)
                count = 0
        return views if all(each.keys() <= set(kept) for each in views.values()) else sort(kept)

    def _bucket(self, length: int) -> Bucket:
        views = {n: each[length] for n, each in sorted(self._views.items()) if length in each}
        weights = [self.shares[n] * len(x) / len(self.parts[n].dataset) for n, x in views.items()]
        members = [
            Members(n, len(x), x.subset.to_source, functools.partial(x.subset.back, 0))
            for n, x in views.items()
        ]
        keys = [derive_key(self.seed, f"bucket/{length}/{self.parts[n].name or ''}") for n in views]
        stages = Stages(len(views), {0: dict(enumerate(weights))})
        epochs = [self.resumption.new_epoch(self.parts[n].name).number for n in views]
        first_epochs = FirstEpochs(np.zeros(len(views), np.int64), np.array(epochs, np.int64))
        lengths = [each.examples for each in members]
        order = Order(lengths, keys if self.shuffle else None, stages, first_epochs)
        return Bucket(
            length, self.sizes.rows[length], Fraction(sum(weights)), members, stages, order
        )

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

    def real_rows(self, start: int) -> int:
        return self.steps.batch_at(start).real_rows

    def length_at(self, start: int) -> int:
        return self.steps.buckets[self.steps.batch_at(start).bucket].length

    def shapes(self) -> list[tuple[int, int | None]]:
        buckets = self.steps.buckets
        return [(buckets[n].rows, buckets[n].length) for n in self.steps.turns.active[0]]

    def counts(self, position: int) -> np.ndarray:
        counts = self.stages.counts(self.resumption.position)
        for bucket, given in zip(
            self.steps.buckets, self.steps.given(self.steps.step_at(position))
        ):
            counts[[each.part for each in bucket.members]] += bucket.stages.counts(given)
        return counts

    def parts_at(self, position: int) -> dict[str | None, dict[str, float]]:
        figures_by_part = super().parts_at(position)
        if self.resumption.position and len(self.shares) > 1:
            # A state has each bucket's count, and only the earlier data could tell each part's.
            for figures in figures_by_part.values():
                figures["examples_are_estimated"] = True
        return figures_by_part

    def _is_whole(self, part: int, count: int) -> bool:
        # Buckets finish their epochs at different steps, and only the end brings them level.
        is_at_the_end = self.mix is None and count == self.total
        return count == 0 or is_at_the_end

    def steps_taken(self, given: Sequence[int]) -> int:
        """The steps in which buckets gave these numbers of examples, perhaps from other data.

        A state lists only the buckets that had examples, and not their lengths. If there are as
        many now, they are taken to be the same; otherwise, the shortest that fit the numbers.
        """
        if len(given) == len(self.steps.buckets):
            rows = [bucket.rows for bucket in self.steps.buckets]
        else:
            rows = _rows_that_fit(given, list(self.sizes.rows.values()))
        return sum(-(-count // size) for count, size in zip(given, rows))

    @functools.cached_property
    def _members_digest(self) -> str:
        by_name = {self.parts[n].name or "": each for n, each in self._views.items()}
        return digest_of({k: [[n, x.digest] for n, x in v.items()] for k, v in by_name.items()})

    def budget_at(self, position: int) -> dict[str, Any]:
        return {
            "rows": {str(length): rows for length, rows in self.sizes.rows.items()},
            "members": self._members_digest,
            "given": self.steps.given(self.steps.step_at(min(position, LAST_START))),
        }


def _rows_that_fit(given: Sequence[int], rows: Sequence[int]) -> list[int]:
    """As many of the buckets' `rows` as there are counts, in order, and dividing them if may be."""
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


def _check_supported(source: Any, shuffle: Shuffle, epochs: int | None) -> None:
    if isinstance(shuffle, Blocks):
        raise ConfigError(
            "a Budget cannot shuffle by Blocks, since a batch takes examples of one length from "
            "all over the source. Pass shuffle=True, with a source that is read by record or fits "
            "in memory."
        )
    if (mix := options_of(source)) is None:
        return
    if len(mix.written) > 1:
        raise ConfigError(
            "a Budget cannot follow a schedule of weights. Make a loader for each stage, each with "
            "another seed or with other parts."
        )
    if mix.max_epochs or epochs is not None:
        raise ConfigError(
            "a Budget cannot end a Mix, by max_epochs or by epochs. To read each part once, give "
            "it hg.sources.concat of the parts. To train, pass epochs=None and count the steps."
        )
