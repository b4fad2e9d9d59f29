"""A steered run in plain Python, random scripts for it, and a way to play them on a loader.

Every record has an id that is unique over all parts. A document repeats its id as its tokens, so a
row shows which records it has.
"""

import copy
import dataclasses
import json
import math
from fractions import Fraction

import jax
import numpy as np

from tests.helpers import whole_of
from tests.loader.order.test_stages import ONE, shared, turn

BATCH = 4


@dataclasses.dataclass
class Part:
    """`example(count)` is a list of (id, is a target) for each token, or else an id."""

    example: object
    length: int | None
    records: dict  # the argument of `exclude`, by id
    mean: Fraction = Fraction(1)  # of an example, in the mix's unit
    cap: int | None = None
    is_packed: bool = False


def turns(parts, schedule, carrying, exact, length):
    """The name and the count of the part at each position, one at a time."""
    stream = []
    counts = dict.fromkeys(parts, 0)
    debts = dict.fromkeys(parts, 0)
    resting = set()
    start = 0
    now = {}

    def begin(weights):
        nonlocal start, now
        given = [name for name, _ in stream[start:]]
        for name, due in zip(now, shared(len(given) * ONE, list(now.values())) if now else ()):
            debts[name] += due - given.count(name) * ONE
        start = len(stream)
        now = {name: weights[name] for name in sorted(weights) if name not in resting}

    while len(stream) < length:
        position = len(stream)
        if position in schedule:
            stage = schedule[position]
            begin({name: stage[name] / parts[name].mean for name in stage if stage[name]})
            if not exact and position not in carrying:
                debts.update(dict.fromkeys(parts, 0))
        while now:
            mean = sum(debts[name] for name in now) // len(now)
            owed = [debts[name] - mean for name in now]
            name = list(now)[turn(position - start, list(now.values()), owed)]
            if counts[name] != parts[name].cap:
                break
            resting.add(name)
            begin(now)
        else:
            break
        stream.append((name, counts[name]))
        counts[name] += 1
    return stream


def _ratios(weights):
    total = sum(weights.values())
    return {name: Fraction(weight, total) for name, weight in weights.items() if weight}


class Run:
    """What a loader should give. Some part with no cap must have a weight at all times."""

    def __init__(self, parts, written, *, exact, most_changes=math.inf):
        self.parts = parts
        self.position = 0
        self.first_position = 0
        self._written = written
        self._exact = exact
        self._most_changes = most_changes
        self._weights = {}
        self._skipped = set()
        self._excluded = {}  # from which position on, by id

    def _turns(self, length):
        return turns(self.parts, self._written | self._weights, self._weights, self._exact, length)

    def _example(self, position, name, count):
        """With None for each token that is excluded; or None, if all of it is."""
        example = self.parts[name].example(count)

        def is_kept(id_):
            return position < self._excluded.get(id_, math.inf)

        if self.parts[name].is_packed:
            return [token if token and is_kept(token[0]) else None for token in example]
        id_ = example if isinstance(example, int) else example[0][0]
        return example if is_kept(id_) else None

    def next(self):
        stream = self._turns(self.position + BATCH)
        rows = [self._example(at, *stream[at]) for at in range(self.position, len(stream))]
        self.position += BATCH
        while self.position in self._skipped:
            self.position += 1
        return rows

    def seek(self, step):
        self.position = position = step * BATCH
        while position in self._skipped:
            self._skipped.remove(position)
            position += 1

    def _forget_the_future(self):
        here = self.position
        self._weights = {at: weights for at, weights in self._weights.items() if at <= here}
        self._skipped = {at for at in self._skipped if at < here}
        self._excluded = {id_: min(at, here) for id_, at in self._excluded.items()}

    def set_weights(self, weights):
        self._forget_the_future()
        here = self.position
        self._weights.pop(here, None)
        schedule = self._written | self._weights
        in_force = schedule[max(start for start in schedule if start <= here)]
        if _ratios(in_force) != _ratios(weights) or 0 < here == self.first_position:
            self._weights[here] = weights
        kept = sorted(at for at in self._weights if at >= self.first_position)
        if len(kept) > self._most_changes:
            self.first_position = kept[1]

    def skip(self, steps):
        self._forget_the_future()
        self._skipped.update(range(self.position, self.position + steps * BATCH))
        self.position += steps * BATCH

    def exclude(self, ids):
        self._forget_the_future()
        self._excluded = dict.fromkeys(ids, self.position) | self._excluded

    def roll_back(self, earlier):
        """Becomes a copy of an earlier run, and keeps its own exclusions from there on."""
        own = self._excluded
        vars(self).update(vars(earlier.copy()))
        for id_, at in own.items():
            if self._excluded.get(id_, math.inf) > max(at, self.position):
                self._excluded[id_] = self.position

    def copy(self):
        copied = copy.copy(self)
        copied._weights = dict(self._weights)
        copied._skipped = set(self._skipped)
        copied._excluded = dict(self._excluded)
        return copied

    def seen(self):
        """The examples, tokens and targets of each part. Only packed rows know their tokens."""
        seen = {name: [0, 0, 0] for name in self.parts}
        for position, (name, count) in enumerate(self._turns(self.position)):
            example = self._example(position, name, count)
            if position in self._skipped or example is None:
                continue
            tokens = list(filter(None, example)) if self.parts[name].is_packed else []
            amounts = (1, len(tokens), sum(is_target for _, is_target in tokens))
            seen[name] = [total + amount for total, amount in zip(seen[name], amounts)]
        return seen


def script(rng, run, length, *, rolls_back=False):
    """Random calls, each with its argument, what it should give, the next step, and `seen`."""
    parts = run.parts
    records = {id_: record for part in parts.values() for id_, record in part.records.items()}
    endless = [name for name, part in parts.items() if part.cap is None]
    kinds = ["next"] * 5 + ["set_weights"] * 3 + ["skip", "exclude", "seek", "restore"]
    if rolls_back:
        kinds += ["roll back", "exclude"]
    earlier_runs = []  # before each call

    calls = []
    for _ in range(length):
        earlier_runs.append(run.copy())
        kind = rng.choice(kinds)
        argument = None
        rows = None
        if kind == "next":
            rows = run.next()
        elif kind == "set_weights":
            argument = {name: rng.choice([0, 1, 1, 2, 7]) for name in parts}
            argument[rng.choice(endless)] += 1
            run.set_weights(argument)
        elif kind == "skip":
            argument = rng.randint(1, 3)
            run.skip(argument)
        elif kind == "exclude":
            ids = rng.sample(sorted(records), rng.choice([1, 3, 8]))
            argument = [records[id_] for id_ in ids]
            run.exclude(ids)
        elif kind == "seek":
            argument = rng.randint(run.first_position // BATCH, run.position // BATCH + 2)
            run.seek(argument)
        elif kind == "roll back":
            argument = rng.randrange(max(0, len(calls) - 8), len(calls) + 1)
            run.roll_back(earlier_runs[argument])
        calls.append((kind, argument, rows, run.position // BATCH, run.seen()))
    return calls


def _rows_in(batch, valid):
    """A batch, as the model has it."""
    read = whole_of if jax.process_count() > 1 else np.asarray
    columns = {name: read(leaf).tolist() for name, leaf in batch.items() if name != "kept"}
    rows = []
    for row, is_valid in enumerate(read(valid)):
        if not is_valid:
            rows.append(None)
        elif "inputs" in columns:
            rows.append(tokens_of_packed({name: column[row] for name, column in columns.items()}))
        elif "tokens" in columns:
            rows.append([(id_, True) for id_ in columns["tokens"][row] if id_])
        else:
            rows.append(columns["id"][row])
    return rows


def tokens_of_packed(row):
    """Each place of a packed row, once it is checked that padding is padding in every column."""
    segment_ids = [int(segment) for segment in row["segment_ids"]]
    numbered = list(dict.fromkeys(filter(None, segment_ids)))
    assert numbered == list(range(1, len(numbered) + 1))

    tokens = []
    for place, segment in enumerate(segment_ids):
        values = [int(row[name][place]) for name in ("inputs", "targets", "positions", "loss_mask")]
        assert segment or not any(values)
        tokens.append((values[0], bool(values[3])) if segment else None)
    return tokens


def play(make_loader, calls, state=None, *, in_any_order=False):
    """Makes the calls of a script, checks all that they give, and returns the last state."""
    loader = make_loader()
    if state is not None:
        loader.set_state(state)

    earlier_states = []
    for number, (kind, argument, rows, step, seen) in enumerate(calls):
        history = [call[:2] for call in calls[: number + 1]]
        earlier_states.append(loader.get_state())
        if kind == "next":
            given = _rows_in(*next(loader))
            if in_any_order:
                given.sort(key=repr)
                rows = sorted(rows, key=repr)
            assert given == rows, history
        elif kind == "restore":
            state = json.loads(json.dumps(loader.get_state()))
            loader.close()
            loader = make_loader()
            loader.set_state(state)
        elif kind == "roll back":
            loader.set_state(earlier_states[argument])
        else:
            getattr(loader, kind)(argument)

        assert loader.step == step, history
        for name, counts in loader.seen().items():
            counted = [counts["examples"], counts["tokens"] or 0, counts["targets"] or 0]
            assert counted == seen[name], history

    state = json.loads(json.dumps(loader.get_state()))
    loader.close()
    return state
