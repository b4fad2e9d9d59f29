"""One run with `Pad` and `own_rows`: an iterator, or a loader with bad examples or workers."""

import itertools
import os
import signal
import time

import jax
import numpy as np
import psutil

import hostglobal as hg
from tests.campaign.trial import AS_EXPECTED, LAYOUTS, is_right, outcome
from tests.loader.order import oracle

ROWS, STEPS, LENGTHS, SKIP_BAD = 8, 6, (2, 4, 8, 16), 3
MISMATCH, FAILED = hg.HostMismatchError, hg.HostFailedError
# For each kind, what the victim raises and what the others do.
FAULTS = {
    "row too long": (hg.SourceError, FAILED),
    "other lengths": (MISMATCH, MISMATCH),
    "too many bad examples": (hg.SourceError, hg.SourceError),
    "bad on one replica": (MISMATCH, MISMATCH),
    "failed read beside skip_bad": (OSError, FAILED),
    "worker dies": (hg.SourceError, FAILED),
    "worker is killed": (hg.SourceError, FAILED),
    "worker is stuck": (hg.HostTimeoutError, FAILED),
}
OF_ITERATORS_TOO = (None, "row too long", "other lengths")
SPECS = [jax.P(), jax.P("data"), jax.P("model"), jax.P(("model", "data")), jax.P(None, "data")]


class Plan:
    """For each step and row, the id of its example, or None where there is padding."""

    def __init__(self, trial, kind):
        shared = trial.shared
        replicated = [each for each in LAYOUTS if len(each[0]) > 1]
        self.layout = shared.choice(replicated if kind == "bad on one replica" else LAYOUTS)
        self.hosts = [host for row in self.layout for host in row]
        self.victim, self.stop = shared.choice(self.hosts), shared.randrange(STEPS - 1)
        self.each, self.side = ROWS // len(self.layout), shared.choice(["right", "left"])
        self.is_iterator = kind in OF_ITERATORS_TOO and trial.has("Pad on an iterator", 0.4)
        self.count = ROWS * STEPS - shared.randrange(ROWS)
        self.lengths = [min(int(shared.expovariate(0.6)), 16) for _ in range(self.count)]
        order = oracle.permutation(trial.seed, None, self.count, 0) + [None] * ROWS
        self.read = [order[step * ROWS :][:ROWS] for step in range(STEPS)]
        if self.is_iterator and not kind and trial.has("a dry host", 0.5):
            dry = shared.randrange(len(self.layout))
            for ids in self.read[shared.randrange(STEPS) :]:
                ids[self.rows_of(dry)] = [None] * self.each
            self.read = [ids for ids in self.read if any(i is not None for i in ids)]
        own = self.read[self.stop][self.rows_of(self.shard_of(self.victim))] if kind else [None]
        self.spoiled, self.bad = shared.choice(own), set()
        if not self.is_iterator and trial.has("bad examples", 0.7):
            for ids in self.read:
                self.bad |= set(shared.sample(ids, shared.randrange(SKIP_BAD + 1)))
            self.bad -= {self.spoiled, None}
        if kind == "too many bad examples":
            self.bad |= set(shared.sample(self.read[self.stop], SKIP_BAD + 1))

    def shard_of(self, host):
        return next(i for i, row in enumerate(self.layout) if host in row)

    def rows_of(self, shard):
        return slice(shard * self.each, (shard + 1) * self.each)

    def batch(self, step):
        """The ids with 0 for padding, the padded rows, and which are valid."""
        ids = [None if i in self.bad else i for i in self.read[step]]
        rows = [[] if i is None else [i] * self.lengths[i] for i in ids]
        width = min(length for length in LENGTHS if length >= max(map(len, rows)))
        fills = [[-1] * (width - len(row)) for row in rows]
        padded = [a + b if self.side == "right" else b + a for a, b in zip(rows, fills)]
        return np.array([i or 0 for i in ids]), np.array(padded), np.not_equal(ids, None)


def make_transform(lengths, bad, spoiled, fault):
    def transform(i, rng=None):
        own = fault if i == spoiled else None
        if i in bad or own == "bad on one replica":
            raise ValueError("injected")
        if own == "failed read beside skip_bad":
            raise OSError(5, "injected")
        if own == "worker dies":
            os.kill(os.getpid(), signal.SIGSEGV if i % 2 else signal.SIGKILL)
        if own == "worker is stuck":
            time.sleep(999)
        return {"id": i, "x": [i] * (17 if own == "row too long" else lengths[i]), "name": str(i)}

    return transform


def make_stream(trial, plan, kind, workers):
    fault = kind if trial.me == plan.victim else None
    transform = make_transform(plan.lengths, plan.bad, plan.spoiled, fault)
    options = {
        "mesh": trial.mesh(plan.layout),
        "partition": {"*": "batch", "name": "host"},
        "pad": hg.Pad({"x": -1}, lengths=LENGTHS[fault == "other lengths" :], side=plan.side),
        "prefetch": trial.own.choice([0, 1, 2, 4]),
        "check": trial.shared.choice(["sampled", "all"]),
        "timeout": 30.0,
        "name": str(trial.seed),
    } | {"batch_size": ROWS, "remainder": "pad", "with_valid": True}
    if not plan.is_iterator:
        options |= {"shuffle": True, "seed": trial.seed, "skip_bad": SKIP_BAD, "workers": workers}
        options |= {"read_threads": trial.own.choice([1, 1, 3])}
        options |= {"timeout": 3.0} if fault == "worker is stuck" else {}
        return hg.Loader(range(plan.count), transform=transform, **options)

    def batches():
        for ids in plan.read:
            trial.jitter()
            own = [i for i in ids[plan.rows_of(plan.shard_of(trial.me))] if i is not None]
            if not own:
                return
            yield {key: [transform(i)[key] for i in own] for key in ("id", "x", "name")}

    return hg.GlobalIterator(batches(), **options)


def is_step_right(trial, plan, step, batch, valid):
    ids, padded, real = plan.batch(step)
    right = [is_right(batch["x"], padded), is_right(batch["id"], ids, collective=False)]
    right.append(is_right(valid, real, collective=False))
    scores = (ids[:, None] * 10 + np.arange(4)).astype(np.int32)
    sharding = jax.NamedSharding(valid.sharding.mesh, SPECS[(trial.seed + step) % len(SPECS)])
    placed = jax.make_array_from_callback(scores.shape, sharding, scores.__getitem__)
    found, names = hg.own_rows((placed, batch["name"]), valid)
    own = real & (np.repeat([min(row) for row in plan.layout], plan.each) == trial.me)
    return (
        all(right) and np.array_equal(found, scores[own]) and list(names) == [*map(str, ids[own])]
    )


def run(trial, kind):
    plan = Plan(trial, kind)
    trial.traits |= {"Pad and own_rows"} | ({f"fault: {kind}"} if kind else set())
    has_workers = str(kind).startswith("worker") or (
        not plan.is_iterator and trial.has("workers", 0.1)
    )
    seeks = not kind and not plan.is_iterator and trial.has("a seek", 0.4)
    order = [*range(plan.stop + 1), *range(trial.shared.randrange(STEPS), STEPS)] if seeks else None
    trial.meet()
    if trial.me not in plan.hosts:
        return AS_EXPECTED
    is_victim, steps, wrong = trial.me == plan.victim, 0, False
    with make_stream(
        trial, plan, kind, trial.own.choice([1, 2]) * has_workers * is_victim
    ) as stream:
        try:
            for step in itertools.chain(order or (), itertools.count(STEPS * seeks)):
                if seeks and step != stream.step:
                    stream.seek(step)
                if kind == "worker is killed" and is_victim and step == 0:
                    for child in psutil.Process().children():
                        child.kill()
                wrong |= not is_step_right(trial, plan, step, *trial.next(stream, False))
                steps += 1
        except Exception as raised:
            error = raised
    trial.endings.append((0, steps))
    if wrong:
        return "wrong batch"
    if not kind:
        return outcome(error, StopIteration, steps, [len(order or plan.read)], faulty=False)
    if kind.startswith("worker") and f"of host {plan.victim}" not in str(error):
        return f"wrong error: {error!r}"
    stop = 0 if kind in ("other lengths", "worker is killed") else plan.stop
    return outcome(error, FAULTS[kind][not is_victim], steps, [stop], faulty=True)
