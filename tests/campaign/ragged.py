"""One run with `Pad` and `own_rows`: an iterator, or a loader with bad examples or workers.

An example is only its id. The transform makes a row that repeats that id, to a length of its own.
"""

import itertools
import os
import signal
import time

import jax
import numpy as np
import psutil

import hostglobal as hg
from tests.campaign.trial import (
    AS_EXPECTED,
    LAYOUTS,
    MISMATCH,
    Errors,
    hosts_in,
    is_right,
    outcome,
    shard_of,
    victim_raises,
)
from tests.loader.order import oracle

ROWS = 8
STEPS = 6
LENGTHS = (2, 4, 8, 16)
SKIP_BAD = 3
FAULTS = {
    "row too long": victim_raises(hg.SourceError),
    "other lengths": MISMATCH,
    "too many bad examples": Errors(hg.SourceError, hg.SourceError),
    "bad on one replica": MISMATCH,
    "failed read beside skip_bad": victim_raises(OSError),
    "worker dies": victim_raises(hg.SourceError),
    "worker is killed": victim_raises(hg.SourceError),
    "worker is stuck": victim_raises(hg.HostTimeoutError),
}
WORKER_FAULTS = ("worker dies", "worker is killed", "worker is stuck")
OF_ITERATORS_TOO = (None, "row too long", "other lengths")
# The ways in which the results that `own_rows` gets are split.
SPECS = [jax.P(), jax.P("data"), jax.P("model"), jax.P(("model", "data")), jax.P(None, "data")]


class Plan:
    """What every host will read.

    Attributes:
      ids: For each step and row, the id of its example, or None where there is padding.
      stop: The step of the fault, or else the one after which there may be a seek.
      spoiled: The id of the victim's example at which the fault strikes.
      bad: The ids for which the transform raises on every host.
    """

    def __init__(self, trial, kind):
        shared = trial.shared
        with_replicas = [layout for layout in LAYOUTS if len(layout[0]) > 1]
        self.layout = shared.choice(with_replicas if kind == "bad on one replica" else LAYOUTS)
        self.hosts = hosts_in(self.layout)
        self.shard_rows = ROWS // len(self.layout)
        self.victim = shared.choice(self.hosts)
        self.stop = shared.randrange(STEPS - 1)
        self.side = shared.choice(["right", "left"])
        self.is_iterator = kind in OF_ITERATORS_TOO and trial.has("Pad on an iterator", 0.4)
        self.count = ROWS * STEPS - shared.randrange(ROWS)
        self.lengths = [min(int(shared.expovariate(0.6)), 16) for _ in range(self.count)]

        order = oracle.permutation(trial.seed, None, self.count, 0) + [None] * ROWS
        self.ids = [order[step * ROWS : (step + 1) * ROWS] for step in range(STEPS)]
        if self.is_iterator and not kind and trial.has("a dry host", 0.5):
            dry_shard = shared.randrange(len(self.layout))
            first_step = shared.randrange(STEPS)
            for ids in self.ids[first_step:]:
                ids[self.rows_of(dry_shard)] = [None] * self.shard_rows
            self.ids = [ids for ids in self.ids if ids != [None] * ROWS]

        candidates = [None]
        if kind:
            candidates = self.ids[self.stop][self.rows_of(shard_of(self.victim, self.layout))]
        self.spoiled = shared.choice(candidates)

        self.bad = set()
        if not self.is_iterator and trial.has("bad examples", 0.7):
            for ids in self.ids:
                self.bad.update(shared.sample(ids, shared.randrange(SKIP_BAD + 1)))
            self.bad -= {self.spoiled, None}
        if kind == "too many bad examples":
            self.bad.update(shared.sample(self.ids[self.stop], SKIP_BAD + 1))

    def rows_of(self, shard):
        return slice(shard * self.shard_rows, (shard + 1) * self.shard_rows)

    def batch(self, step):
        """The ids with 0 for padding, the padded rows, and which are valid."""
        ids = [None if i in self.bad else i for i in self.ids[step]]
        rows = [[] if i is None else [i] * self.lengths[i] for i in ids]
        longest = max(map(len, rows))
        width = min(length for length in LENGTHS if length >= longest)
        padded = []
        for row in rows:
            fill = [-1] * (width - len(row))
            padded.append(row + fill if self.side == "right" else fill + row)
        return np.array([i or 0 for i in ids]), np.array(padded), np.not_equal(ids, None)


def make_transform(lengths, bad, spoiled, own_fault):
    def transform(i, rng=None):
        fault = own_fault if i == spoiled else None
        if i in bad or fault == "bad on one replica":
            raise ValueError("injected")
        if fault == "failed read beside skip_bad":
            raise OSError(5, "injected")
        if fault == "worker dies":
            os.kill(os.getpid(), signal.SIGSEGV if i % 2 else signal.SIGKILL)
        if fault == "worker is stuck":
            time.sleep(999)
        length = LENGTHS[-1] + 1 if fault == "row too long" else lengths[i]
        return {"id": i, "x": [i] * length, "name": str(i)}

    return transform


def make_stream(trial, plan, kind, workers):
    own_fault = kind if trial.me == plan.victim else None
    transform = make_transform(plan.lengths, plan.bad, plan.spoiled, own_fault)
    lengths = LENGTHS[1:] if own_fault == "other lengths" else LENGTHS
    options = {
        "mesh": trial.mesh(plan.layout),
        "partition": {"*": "batch", "name": "host"},
        "pad": hg.Pad({"x": -1}, lengths=lengths, side=plan.side),
        "prefetch": trial.own.choice([0, 1, 2, 4]),
        "check": trial.shared.choice(["sampled", "all"]),
        "timeout": 3.0 if own_fault == "worker is stuck" else 30.0,
        "name": str(trial.seed),
        "batch_size": ROWS,
        "remainder": "pad",
        "with_valid": True,
    }
    if not plan.is_iterator:
        return hg.Loader(
            range(plan.count),
            transform=transform,
            shuffle=True,
            seed=trial.seed,
            skip_bad=SKIP_BAD,
            workers=workers,
            read_threads=trial.own.choice([1, 1, 3]),
            **options,
        )

    def batches():
        own_rows = plan.rows_of(shard_of(trial.me, plan.layout))
        for ids in plan.ids:
            trial.jitter()
            examples = [transform(i) for i in ids[own_rows] if i is not None]
            if not examples:
                return
            yield {key: [example[key] for example in examples] for key in ("id", "x", "name")}

    return hg.GlobalIterator(batches(), **options)


def is_step_right(trial, plan, step, batch, valid):
    """Checks a batch, and what `own_rows` makes of some results for it."""
    ids, padded, is_real = plan.batch(step)
    # Every check is made, even after one fails, so that no host misses a collective.
    checks = [
        is_right(batch["x"], padded),
        is_right(batch["id"], ids, collective=False),
        is_right(valid, is_real, collective=False),
    ]

    scores = (ids[:, None] * 10 + np.arange(4)).astype(np.int32)
    sharding = jax.NamedSharding(valid.sharding.mesh, SPECS[(trial.seed + step) % len(SPECS)])
    placed = jax.make_array_from_callback(scores.shape, sharding, scores.__getitem__)
    own_scores, own_names = hg.own_rows((placed, batch["name"]), valid)
    # Of the replicas that hold a row, the first owns it.
    owners = np.repeat([min(replicas) for replicas in plan.layout], plan.shard_rows)
    is_own = is_real & (owners == trial.me)
    checks.append(np.array_equal(own_scores, scores[is_own]))
    checks.append(list(own_names) == [str(i) for i in ids[is_own]])
    return all(checks)


def run(trial, kind):
    plan = Plan(trial, kind)
    trial.traits.add("Pad and own_rows")
    if kind:
        trial.traits.add(f"fault: {kind}")
    has_workers = kind in WORKER_FAULTS or (not plan.is_iterator and trial.has("workers", 0.1))
    seeks = not kind and not plan.is_iterator and trial.has("a seek", 0.4)
    if seeks:
        # After the step `stop`, it jumps back or ahead.
        planned_steps = [*range(plan.stop + 1), *range(trial.shared.randrange(STEPS), STEPS)]
    else:
        planned_steps = range(len(plan.ids))
    trial.meet()
    if trial.me not in plan.hosts:
        return AS_EXPECTED

    # Workers are slow to start, so only one host has any.
    is_victim = trial.me == plan.victim
    workers = trial.own.choice([1, 2])
    if not (has_workers and is_victim):
        workers = 0

    steps = 0
    is_wrong = False
    with make_stream(trial, plan, kind, workers) as stream:
        try:
            # It goes on asking until the stream raises, if only StopIteration.
            for step in itertools.chain(planned_steps, itertools.count(len(plan.ids))):
                if seeks and step != stream.step:
                    stream.seek(step)
                if kind == "worker is killed" and is_victim and step == 0:
                    for child in psutil.Process().children():
                        child.kill()
                batch, valid = trial.next(stream)
                is_wrong |= not is_step_right(trial, plan, step, batch, valid)
                steps += 1
        except Exception as raised:
            error = raised
    trial.endings.append((0, steps))

    if is_wrong:
        return "wrong batch"
    if not kind:
        return outcome(error, StopIteration, steps, [len(planned_steps)], faulty=False)
    if kind in WORKER_FAULTS and f"of host {plan.victim}" not in str(error):
        return f"wrong error: {error!r}"
    stop = 0 if kind in ("other lengths", "worker is killed") else plan.stop
    return outcome(error, FAULTS[kind].on(is_victim), steps, [stop], faulty=True)
