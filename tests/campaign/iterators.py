"""One run of a `GlobalIterator`.

A *read* is one batch that each host takes from its own iterator. It becomes a step unless it is
dropped. A `Plan` fixes every read, and works out by plain rules which of them must be delivered.
"""

import threading
from typing import NamedTuple

import numpy as np

import hostglobal as hg
from tests.campaign.trial import (
    AS_EXPECTED,
    LAYOUTS,
    MISMATCH,
    TIMEOUT,
    hosts_in,
    is_right,
    outcome,
    shard_of,
    victim_raises,
)
from tests.helpers import interrupted_at_line

READS = 18
ROWS = 8
DRY = -1  # in place of a number of rows, once an iterator has ended
SAMPLED = (0, 1, 2, 4, 8, 16)  # the reads whose values check="sampled" compares
# Faults that make a wrong batch of a host's rows.
SPOILERS = {
    "short batch": lambda x: {"x": x[:1]},
    "longer rows": lambda x: {"x": np.tile(x, 2)},
    "other dtype": lambda x: {"x": x.astype(np.float32)},
    "renamed key": lambda x: {"y": x},
    "extra key": lambda x: {"x": x, "y": x},
    "unequal replica": lambda x: {"x": x + 1},
    "overflow": lambda x: {"x": x + 2**32},
}
FAULTS = {
    "short batch": MISMATCH,
    "longer rows": MISMATCH,
    "other dtype": MISMATCH,
    "renamed key": MISMATCH,
    "extra key": MISMATCH,
    "unequal replica": MISMATCH,
    "overflow": victim_raises(hg.DtypeError),
    "drift": MISMATCH,  # a replicated leaf differs from this read on
    "early end": MISMATCH,
    "not sharded": MISMATCH,  # every host has the same rows
    "other option": MISMATCH,
    "exception": victim_raises(OSError),
    "closed": victim_raises(hg.StateError),
    "stuck": TIMEOUT,
    "interrupt with no thread": victim_raises(hg.StateError),
}
SECOND_FAULTS = ["longer rows", "other dtype", "renamed key", "overflow", "exception"]
# What a kind needs in order to be a fault at all.
REMAINDERS = {"short batch": ["error"], "early end": ["error"], "drift": ["drop", "drop", "error"]}
LAYOUT_NUMBERS = {"unequal replica": [0, 2, 4], "not sharded": [0, 1, 2, 3]}
FIXED_READS = {"not sharded": 2, "other option": 0}  # at which these are noticed


class Fault(NamedTuple):
    kind: str
    victim: int


class Batches:
    """Makes each read by `make`, has a state, and may fail to restore once."""

    def __init__(self, make, fails_to_restore):
        self.make = make
        self.fails_to_restore = fails_to_restore
        self.read = 0

    def __iter__(self):
        return self

    def __next__(self):
        batch = self.make(self.read)
        self.read += 1
        return batch

    def get_state(self):
        return self.read

    def set_state(self, state):
        if self.fails_to_restore:
            self.fails_to_restore = False
            self.read = -1  # a failure may leave an iterator anywhere
            raise OSError("injected")
        self.read = state


class Plan:
    """What each host will do, and by plain rules, what must come of it."""

    def __init__(self, trial, kind):
        shared = trial.shared
        self.kind = kind
        self.layout = LAYOUTS[shared.choice(LAYOUT_NUMBERS.get(kind, range(len(LAYOUTS))))]
        self.hosts = hosts_in(self.layout)
        self.remainder = trial.pick("remainder", REMAINDERS.get(kind, ["error", "drop", "pad"]))
        self.check = "all" if kind == "unequal replica" else shared.choice(["all", "sampled"])
        self.whole = np.random.default_rng(trial.seed).integers(1, 1000, size=(READS, ROWS, 3))

        shards = len(self.layout)
        self.shard_rows = ROWS // shards
        self.rows = np.full((READS + 1, shards), self.shard_rows)  # by read and shard
        self.rows[READS] = DRY
        self.faults = {}  # by read
        if kind:
            self._add_faults(trial, kind)
        if self.remainder != "error":
            self._add_short_reads(trial, kind)

    def _add_faults(self, trial, kind):
        shared = trial.shared
        trial.traits.add(f"fault: {kind}")
        any_read = shared.randrange(READS - 2)
        self.faults[FIXED_READS.get(kind, any_read)] = Fault(kind, shared.choice(self.hosts))
        if kind == "not sharded":
            self.whole[:] = np.tile(self.whole[:, : self.shard_rows], (1, len(self.layout), 1))
        elif kind in (*SPOILERS, "exception", "drift") and trial.has("a second fault", 0.4):
            second = Fault(shared.choice(SECOND_FAULTS), shared.choice(self.hosts))
            self.faults.setdefault(shared.randrange(READS), second)

    def _add_short_reads(self, trial, kind):
        """These are no faults, under a `remainder` that drops or pads."""
        shared = trial.shared
        if trial.has("short steps", 0.8):
            free_reads = [read for read in range(READS) if read not in self.faults]
            if kind == "not sharded":
                free_reads = free_reads[:1]
            (read,) = shared.sample(free_reads, 1)
            rows = shared.randrange(self.shard_rows)
            shard = shared.randrange(len(self.layout))
            self.rows[read, shard] = rows
        if not kind and trial.has("a dry host", 0.5):
            first_read = shared.randrange(READS)
            shard = shared.randrange(len(self.layout))
            self.rows[first_read:, shard] = DRY

    def expected(self):
        """The reads that are delivered, then the fault that ends the stream, if any."""
        is_full = (self.rows == self.shard_rows).all(1)
        # If one of only two shards is short at the start, they are not seen to be the same there.
        spoils_opening = len(self.layout) == 2 and not is_full[:3].all()
        drops = self.remainder == "drop"

        delivered = []
        drift = None
        for read, rows in enumerate(self.rows):
            fault = self.faults.get(read)
            if fault is None:
                pass
            elif fault.kind == "drift":
                drift = fault
            elif fault.kind == "not sharded" and read == 2 and spoils_opening:
                self.faults[16] = fault  # the second try, at 4, 8 and 16
            else:
                return delivered, fault

            is_dry = rows == DRY
            if is_dry.all() or (drops and is_dry.any()):
                return delivered, None
            if drops and not is_full[read]:
                continue
            if drift and (self.check == "all" or read in SAMPLED):
                return delivered, drift
            delivered.append(read)
        raise AssertionError("the last read is dry")

    def faults_of(self, host):
        """The kinds of fault that a host has, by read."""
        return {read: fault.kind for read, fault in self.faults.items() if fault.victim == host}

    def valid(self, read):
        """Which rows of a read's global batch are real."""
        return (np.arange(self.shard_rows) < self.rows[read][:, None]).ravel()


def _maker(trial, plan, release, *, reuses_a_buffer):
    """The function that makes this host's batch for a read. A stuck one waits for `release`."""
    own_faults = plan.faults_of(trial.me)
    shard = shard_of(trial.me, plan.layout)
    buffer = np.empty((plan.shard_rows, 3), np.int64)

    def make(read):
        trial.jitter()
        rows = plan.rows[read, shard]
        kind = own_faults.get(read)
        if rows == DRY or kind == "early end":
            raise StopIteration
        if kind == "exception":
            raise OSError("injected")
        if kind == "stuck":
            release.wait()

        start = shard * plan.shard_rows
        x = plan.whole[read, start : start + rows]
        if reuses_a_buffer:
            buffer[:rows] = x
            x = buffer[:rows]
        batch = SPOILERS[kind](x) if kind in SPOILERS else {"x": x}
        # A leaf that stays on the host may have another structure on each.
        batch["id"] = [None] * trial.me if trial.me else None
        if plan.remainder != "pad":
            drifts = any(own == "drift" and first <= read for first, own in own_faults.items())
            batch["common"] = read + 1 if drifts else read
        return batch

    return make


def _choose_prefetch(trial, own_kinds):
    prefetch = trial.own.choice([0, 1, 2, 4, 8])
    # A host cannot time out of its own thread, nor take back steps that it has agreed to.
    if "closed" in own_kinds or "interrupt with no thread" in own_kinds:
        return 0
    if "stuck" in own_kinds:
        return max(prefetch, 1)
    return prefetch


def run(trial, kind):
    plan = Plan(trial, kind)
    delivered, fault = plan.expected()
    reuses_a_buffer = trial.has("a reused buffer", 0.3)
    interrupts = trial.has("interrupts", 0.3)
    restore_at = None
    restore_fails = False
    if not kind and delivered and trial.has("a restore", 0.4):
        restore_at = trial.shared.randrange(len(delivered))
        restore_fails = trial.has("a restore that fails once", 0.5)
    failing_host = trial.shared.choice(plan.hosts)
    trial.meet()
    if trial.me not in plan.hosts:
        return AS_EXPECTED

    own_kinds = set(plan.faults_of(trial.me).values())
    release = threading.Event()
    make = _maker(trial, plan, release, reuses_a_buffer=reuses_a_buffer)
    prefetch = _choose_prefetch(trial, own_kinds)
    partition = {"*": "batch", "id": "host"}
    if plan.remainder != "pad":
        partition["common"] = "replicated"
    stream = hg.GlobalIterator(
        Batches(make, fails_to_restore=restore_fails and trial.me == failing_host),
        mesh=trial.mesh(plan.layout),
        partition=partition,
        prefetch=prefetch,
        batch_size=ROWS,
        remainder=plan.remainder,
        with_valid=True,
        check="shapes" if "other option" in own_kinds else plan.check,
        timeout=1.5 if kind == "stuck" else 30.0,
        name=str(trial.seed),
    )

    # A host that is interrupted as it agrees leaves its peers a step that it never gets.
    in_lockstep = kind != "interrupt with no thread"
    steps = 0
    is_wrong = False
    try:
        while True:
            if steps == len(delivered) and "closed" in own_kinds:
                stream.close()
            if steps == len(delivered) and "interrupt with no thread" in own_kinds:
                _interrupt(stream, trial.own.randrange(60, 220))
            if steps == restore_at:
                _restore(stream)
            batch, valid = trial.next(stream, interrupts=interrupts and prefetch > 0)
            if steps < len(delivered):
                is_real = plan.valid(delivered[steps])
                whole = plan.whole[delivered[steps]] * is_real[:, None]
                is_wrong |= not is_right(batch["x"], whole, collective=in_lockstep)
                is_wrong |= not is_right(valid, is_real, collective=False)
            steps += 1
    except Exception as raised:
        error = raised
    release.set()
    stream.close()

    if is_wrong:
        return "wrong batch"
    allowed_steps = [len(delivered)]
    if in_lockstep:
        trial.endings.append((0, steps))
    else:
        allowed_steps.append(len(delivered) + 1)
    if fault is None:
        return outcome(error, StopIteration, steps, allowed_steps, faulty=False)
    if fault.kind == "stuck" and f"host {fault.victim} had no batch" not in str(error):
        return f"wrong error: {error!r}"
    expected = FAULTS[fault.kind].on(is_victim=trial.me == fault.victim)
    return outcome(error, expected, steps, allowed_steps, faulty=True)


def _interrupt(stream, line):
    """Presses Ctrl-C so many lines into a step."""
    try:
        with interrupted_at_line(line):
            next(stream)
    except KeyboardInterrupt:
        return
    raise AssertionError(f"a step with no thread took fewer than {line} lines")


def _restore(stream):
    """Puts a stream where it is already, with a second try if the first fails."""
    state = stream.get_state()
    try:
        stream.set_state(state)
    except OSError:
        stream.set_state(state)
