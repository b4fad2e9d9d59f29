"""Which example of which wave a `Rolling` has at each count. Saved states rely on this order.

The waves come round and round in one order. A `Timeline` has their lengths so far, from a state or
from building them, and builds more as later counts are asked for. Once it has all, any count is
only arithmetic.

It begins with wave 0, unless the run's data has changed. It then begins anew with the wave that
the run had reached, so that no length from before the change is ever used.
"""

import bisect
import itertools
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import StateError
from hostglobal.base.permutations import derive_key, epoch_keys, permute, unpermute
from hostglobal.data.dataset import one_record
from hostglobal.loader.order.blocks import Blocks, Lanes
from hostglobal.loader.rolling.building import Build, Wait
from hostglobal.loader.rolling.waves import INDICES_PER_WAVE, Facts, Wave, Waves

# A wave whose mean length is closer than this to the first wave's is counted by that mean.
_LIKE_THE_FIRST = Fraction(1, 100)


class History(NamedTuple):
    """What a state knows of a timeline. The default is that of a new run."""

    first_wave: int = 0
    lengths: tuple[int, ...] = ()  # of the waves in turn, from that one on
    first_tokens: int | None = None  # of the first of those that has examples
    other_tokens: tuple[tuple[int, int], ...] = ()  # the turn and tokens of each with another mean

    @property
    def mean_tokens(self) -> Fraction | None:
        if not self.first_tokens:
            return None
        return Fraction(self.first_tokens, next(filter(None, self.lengths)))


class Visit(NamedTuple):
    """One reading of a wave that has examples."""

    epoch: int
    number: int  # of the wave
    start: int  # the count of its first example
    stop: int


class Timeline:
    """The order of one part that is a `Rolling`. Any thread may use it.

    Args:
      waves: The part's dataset.
      history: What is known already.
      first_count: The part's count at the start of the history's first wave.
      first_epoch: The epoch there.
      shuffle: The loader's.
      key: Picks the shuffles.
    """

    def __init__(
        self,
        waves: Waves,
        history: History,
        *,
        first_count: int,
        first_epoch: int,
        shuffle: bool | Blocks,
        key: int,
    ) -> None:
        self.waves = waves
        self.first_count = first_count
        self._wave_count = waves.listing.wave_count
        self._first_wave = history.first_wave
        self._first_tokens = history.first_tokens
        self._other_tokens = list(history.other_tokens)
        self._first_epoch = first_epoch
        self._shuffle = shuffle
        self._key = key

        # The examples before each wave in turn, and then in all the known ones. It only grows.
        self._starts = [0, *itertools.accumulate(history.lengths)]
        self._growing = threading.Lock()

    # From counts to visits.

    def visit_at(self, count: int, wait: Wait | None = None) -> Visit:
        """The visit that has a count. It builds the waves up to there that have no known length."""
        wait = wait or Wait(self.waves.wait_options)
        while True:
            visit = self.known_visit_at(count)
            if visit is not None:
                return visit
            self._learn_next_length(wait)

    def known_visit_at(self, count: int) -> Visit | None:
        """The same, or None if that would take a build."""
        known_waves = len(self._starts) - 1
        known_examples = self._starts[known_waves]
        place = count - self.first_count
        if place >= known_examples and known_waves < self._wave_count:
            return None
        if not known_examples:
            raise self.waves.empty_epoch_error()

        rounds, offset = divmod(place, known_examples)
        turn = bisect.bisect_right(self._starts, offset) - 1  # which passes over the empty ones
        epochs, number = divmod(self._first_wave + turn, self._wave_count)
        start = count - offset + self._starts[turn]
        length = self._starts[turn + 1] - self._starts[turn]
        return Visit(self._first_epoch + rounds + epochs, number, start, start + length)

    def _learn_next_length(self, wait: Wait) -> None:
        turn = len(self._starts) - 1
        if turn == self._wave_count:  # another thread has just learnt the last
            return
        number = (self._first_wave + turn) % self._wave_count
        facts = self.waves.facts.get(number) or self.waves.open(number, wait).facts
        with self._growing:
            if len(self._starts) - 1 == turn:
                if not self._starts[-1]:
                    self._first_tokens = facts.tokens
                elif self._has_another_mean(facts):
                    self._other_tokens.append((turn, facts.tokens or 0))
                self._starts.append(self._starts[-1] + facts.length)

    def _has_another_mean(self, facts: Facts) -> bool:
        mean = self.known_mean_tokens()
        if mean is None or facts.tokens is None:
            return False
        expected = mean * facts.length
        return abs(facts.tokens - expected) > _LIKE_THE_FIRST * expected

    def visits(self, start: int, stop: int, wait: Wait | None = None) -> Iterator[Visit]:
        """Yields the visits that have the counts from `start` up to `stop`."""
        while start < stop:
            visit = self.visit_at(start, wait)
            yield visit
            start = visit.stop

    def present_visit(self, count: int, wait: Wait | None = None) -> Visit:
        """The visit of the latest of so many examples; or before any, the first visit."""
        return self.visit_at(max(count - 1, self.first_count), wait)

    def is_ready(self, start: int, stop: int) -> bool:
        """Whether the counts from `start` up to `stop` all lie in waves that are open."""
        for _ in range(self._wave_count):
            if start >= stop:
                break
            visit = self.known_visit_at(start)
            if visit is None or not self.waves.is_open(visit.number):
                return False
            start = visit.stop
        return True

    def wave_after(self, number: int) -> int:
        """The next wave that is not known to be empty."""
        for later in range(number + 1, number + self._wave_count):
            candidate = later % self._wave_count
            facts = self.waves.facts.get(candidate)
            length = self._known_length(candidate) if facts is None else facts.length
            if length != 0:
                return candidate
        return number

    def _known_length(self, number: int) -> int | None:
        turn = (number - self._first_wave) % self._wave_count
        if turn + 1 >= len(self._starts):
            return None
        return self._starts[turn + 1] - self._starts[turn]

    # Its waves, which must be as long as it has taken them to be.

    def request(self, count: int) -> Build[Wave]:
        """Starts on the wave that `present_visit` would wait for first."""
        visit = self.known_visit_at(max(count - 1, self.first_count))
        first_unknown = (self._first_wave + len(self._starts) - 1) % self._wave_count
        return self.waves.request(first_unknown if visit is None else visit.number)

    def open(self, number: int, wait: Wait | None = None) -> Wave:
        wave = self.waves.open(number, wait)
        self.check_length(wave)
        return wave

    def check_length(self, wave: Wave) -> None:
        """Refuses a wave that has changed since the run first read it.

        A restore builds only the present wave, so a change to an earlier one shows only now.
        """
        known_length = self._known_length(wave.number)
        if known_length is None or known_length == wave.facts.length:
            return
        allow_name = allow_name_for(self.waves, wave.number, known_length)
        raise StateError(
            f"{self.waves.name_of(wave.number)} had {known_length:,} examples when this run first "
            f"read it, and has {wave.facts.length:,} now. Use the files and the function that it "
            f'had then. To go on with the data as it is now, pass allow="{allow_name}" to the '
            "loader, and restore the run's latest state."
        )

    # From counts to examples, and back.

    def locate(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The epoch of each count, and the index of its example in `waves`."""
        epochs, indices = np.empty((2, len(counts)), np.int64)
        in_order = np.argsort(counts)
        sorted_counts = counts[in_order]
        done = 0
        while done < len(counts):
            visit = self.visit_at(int(sorted_counts[done]))
            stop = int(sorted_counts.searchsorted(visit.stop))
            rows = in_order[done:stop]
            in_wave = self._shuffled(visit, counts[rows] - visit.start, backwards=False)
            epochs[rows] = visit.epoch
            indices[rows] = visit.number * INDICES_PER_WAVE + in_wave
            done = stop
        return epochs, indices

    def _shuffled(self, visit: Visit, values: np.ndarray, *, backwards: bool) -> np.ndarray:
        """The indices at some places of a visit; or `backwards`, the places of some indices."""
        wave = self.open(visit.number)
        if not self._shuffle:
            return values
        key = derive_key(self._key, f"wave/{visit.number}")
        if isinstance(self._shuffle, Blocks):
            assert wave.block_rows is not None
            lanes = Lanes(wave.block_rows, self._shuffle.lanes, key)
            return (lanes.places if backwards else lanes.indices)(visit.epoch, values)

        keys = epoch_keys(np.full(len(values), key, np.uint64), np.full(len(values), visit.epoch))
        lengths = np.full(len(values), wave.facts.length)
        return (unpermute if backwards else permute)(values, lengths, keys)

    def counts_of(self, file: str | None, record: int, start: int, stop: int) -> np.ndarray:
        """The counts from `start` up to `stop` whose examples are made from a record."""
        own_wave = self.waves.listing.wave_of(file)
        indices_by_wave: dict[int, np.ndarray] = {}
        found = [np.zeros(0, np.int64)]
        for visit in self.visits(start, stop):
            if own_wave in (visit.number, None):
                if visit.number not in indices_by_wave:
                    dataset = self.open(visit.number).dataset
                    indices_by_wave[visit.number] = np.unique(
                        dataset.indices_of(one_record(file, record))
                    )
                indices = indices_by_wave[visit.number]
                if len(indices):
                    found.append(visit.start + self._shuffled(visit, indices, backwards=True))
                elif own_wave is not None or not self.waves.reads_other_files:
                    break  # no other wave can have it, so none is built in vain

        counts = np.concatenate(found)
        return np.asarray(counts[(start <= counts) & (counts < stop)])

    def times_given(
        self, visit: Visit, indices: np.ndarray, ranges: Sequence[tuple[int, int]]
    ) -> np.ndarray:
        """For some indices of a visit's wave, 1 if it gives them within these ranges of counts."""
        if any(start <= visit.start and visit.stop <= stop for start, stop in ranges):
            return np.ones(len(indices), np.int64)
        counts = visit.start + self._shuffled(visit, indices, backwards=True)
        edges = np.array(ranges, np.int64).ravel()
        return np.asarray(edges.searchsorted(counts, side="right") % 2)

    # What states and figures have of it.

    def history_at(self, count: int) -> History:
        """All that the first `count` examples depend on, whichever later waves are known."""
        visit = self.present_visit(count)
        turns = bisect.bisect_left(self._starts, visit.stop - self.first_count)
        starts = self._starts[: turns + 1]
        lengths = tuple(stop - start for start, stop in itertools.pairwise(starts))
        other_tokens = tuple((turn, tokens) for turn, tokens in self._other_tokens if turn < turns)
        return History(self._first_wave, lengths, self._first_tokens, other_tokens)

    def mean_tokens(self) -> Fraction | None:
        """The tokens in an example of its first wave, if it counts them. It may build that wave."""
        self.visit_at(self.first_count)
        return self.known_mean_tokens()

    def known_mean_tokens(self) -> Fraction | None:
        """The same, or None if that would take a build."""
        first_length = next(filter(None, self._starts), None)
        if not first_length or not self._first_tokens:
            return None
        return Fraction(self._first_tokens, first_length)

    def tokens_at(self, count: int) -> int | None:
        """About how many tokens so many examples have, by each wave's mean. It builds nothing."""
        first_mean = self.known_mean_tokens()
        if first_mean is None:
            return None
        starts = list(self._starts)  # another thread may add to them
        rounds = 0
        offset = count - self.first_count
        if len(starts) > self._wave_count:
            rounds, offset = divmod(offset, starts[-1])

        surplus = 0.0
        for turn, tokens in self._other_tokens:
            if turn + 1 < len(starts):
                length = starts[turn + 1] - starts[turn]
                given = rounds * length + min(max(offset - starts[turn], 0), length)
                surplus += given * (tokens / length - float(first_mean))
        return round(count * first_mean) + round(surplus)

    def epoch_length(self) -> int | None:
        """The examples in all its waves, once the length of each is known."""
        return self._starts[-1] if len(self._starts) > self._wave_count else None

    def epochs_at(self, count: int) -> float:
        """About how many epochs so many examples make. Each wave counts as an equal part of one.

        It builds nothing. Beyond the known waves, it goes by their mean length.
        """
        visit = self.known_visit_at(max(count - 1, self.first_count))
        if visit is not None:
            waves_done = visit.number + (count - visit.start) / (visit.stop - visit.start)
            return visit.epoch + waves_done / self._wave_count

        known_waves = len(self._starts) - 1
        known_examples = self._starts[known_waves]
        waves_done = self._first_wave
        if known_examples:
            waves_done += (count - self.first_count) * known_waves / known_examples
        return self._first_epoch + waves_done / self._wave_count


def allow_name_for(waves: Waves, number: int, earlier_length: int) -> str:
    """What `allow` must have, for a wave that has turned out not to have its earlier length."""
    change = [waves.name_of(number), waves.listing.names_digest, earlier_length]
    return f"changed-data:{digest_of(change)}"
