"""One run of a `GlobalIterator`."""

import threading

import numpy as np

import hostglobal as hg
from tests.campaign.trial import AS_EXPECTED, LAYOUTS, is_right, outcome
from tests.helpers import interrupted_at_line

READS, ROWS = 18, 8
SAMPLED = (0, 1, 2, 4, 8, 16)
MISMATCH, FAILED = hg.HostMismatchError, hg.HostFailedError
SPOILERS = {
    "short batch": lambda x: {"x": x[:1]},
    "longer rows": lambda x: {"x": np.tile(x, 2)},
    "other dtype": lambda x: {"x": x.astype(np.float32)},
    "renamed key": lambda x: {"y": x},
    "extra key": lambda x: {"x": x, "y": x},
    "unequal replica": lambda x: {"x": x + 1},
    "overflow": lambda x: {"x": x + 2**32},
}
# For each kind, what the victim raises and what the others do.
FAULTS = dict.fromkeys(
    [*SPOILERS, "drift", "early end", "not sharded", "other option"], (MISMATCH, MISMATCH)
) | {
    "overflow": (hg.DtypeError, FAILED),
    "exception": (OSError, FAILED),
    "closed": (hg.StateError, FAILED),
    "stuck": (hg.HostTimeoutError, hg.HostTimeoutError),
    "interrupt with no thread": (hg.StateError, FAILED),
}
SECOND_FAULTS = ["longer rows", "other dtype", "renamed key", "overflow", "exception"]
# What a kind needs in order to be a fault at all.
REMAINDERS = {"short batch": ["error"], "early end": ["error"], "drift": ["drop", "drop", "error"]}
MESHES = {"unequal replica": [0, 2, 4], "not sharded": [0, 1, 2, 3]}


class Batches:
    """Makes each read by `make`, has a state, and may fail to restore once."""

    def __init__(self, make, fails):
        self.make, self.fails, self.read = make, fails, 0

    def __iter__(self):
        return self

    def __next__(self):
        batch = self.make(self.read)
        self.read += 1
        return batch

    def get_state(self):
        return self.read

    def set_state(self, state):
        self.read, fails, self.fails = -1 if self.fails else state, self.fails, False
        if fails:
            raise OSError("injected")


class Plan:
    """What each host will do, and by plain rules, what must come of it."""

    def __init__(self, trial, kind):
        shared = trial.shared
        self.layout = LAYOUTS[shared.choice(MESHES.get(kind, range(len(LAYOUTS))))]
        self.hosts = [host for row in self.layout for host in row]
        self.remainder = trial.pick("remainder", REMAINDERS.get(kind, ["error", "drop", "pad"]))
        self.check = "all" if kind == "unequal replica" else shared.choice(["all", "sampled"])
        self.each = ROWS // len(self.layout)
        self.whole = np.random.default_rng(trial.seed).integers(1, 1000, size=(READS, ROWS, 3))
        # The rows that each shard has at each read; -1 once it is dry.
        self.rows = np.full((READS + 1, len(self.layout)), self.each)
        self.rows[READS] = -1
        self.kind, self.faults = kind, {}  # by read, the kind and the victim
        if kind:
            self._add_faults(trial, kind)
        free = [read for read in range(READS) if read not in self.faults]
        if self.remainder != "error" and trial.has("short steps", 0.8):
            for read in shared.sample(free[:1] if kind == "not sharded" else free, 1):
                self.rows[read, shared.randrange(len(self.layout))] = shared.randrange(self.each)
        if self.remainder != "error" and not kind and trial.has("a dry host", 0.5):
            self.rows[shared.randrange(READS) :, shared.randrange(len(self.layout))] = -1

    def _add_faults(self, trial, kind):
        shared = trial.shared
        trial.traits.add(f"fault: {kind}")
        read = {"not sharded": 2, "other option": 0}.get(kind, shared.randrange(READS - 2))
        self.faults[read] = kind, shared.choice(self.hosts)
        if kind == "not sharded":
            self.whole[:] = np.tile(self.whole[:, : self.each], (1, len(self.layout), 1))
        elif kind in (*SPOILERS, "exception", "drift") and trial.has("a second fault", 0.4):
            second = shared.choice(SECOND_FAULTS), shared.choice(self.hosts)
            self.faults.setdefault(shared.randrange(READS), second)

    def expected(self):
        """The reads that are delivered, then the fault that ends the stream, if any."""
        delivered, drift, full = [], None, (self.rows == self.each).all(1)
        spoils_opening = len(self.layout) == 2 and not full[:3].all()
        for read, rows in enumerate(self.rows):
            fault = self.faults.get(read)
            if fault and fault[0] == "drift":
                drift, fault = fault, None
            if fault and fault[0] == "not sharded" and read == 2 and spoils_opening:
                self.faults[16], fault = fault, None  # the second try, at 4, 8 and 16
            if fault:
                return delivered, fault
            if (rows < 0).all() or (self.remainder == "drop" and (rows < 0).any()):
                return delivered, None
            if self.remainder == "drop" and not full[read]:
                continue
            if drift and (self.check == "all" or read in SAMPLED):
                return delivered, drift
            delivered.append(read)
        raise AssertionError("the last read is dry")

    def valid(self, read):
        return (np.arange(self.each) < self.rows[read][:, None]).ravel()


def run(trial, kind):
    plan, me, release = Plan(trial, kind), trial.me, threading.Event()
    delivered, fault = plan.expected()
    reuses, interrupts = trial.has("a reused buffer", 0.3), trial.has("interrupts", 0.3)
    restore_at = None
    if not kind and delivered and trial.has("a restore", 0.4):
        restore_at = trial.shared.randrange(len(delivered))
    fails = restore_at is not None and trial.has("a restore that fails once", 0.5)
    fails &= trial.shared.choice(plan.hosts) == me
    trial.meet()
    if me not in plan.hosts:
        return AS_EXPECTED
    own = {read: name for read, (name, victim) in plan.faults.items() if victim == me}
    shard = next(i for i, row in enumerate(plan.layout) if me in row)
    buffer = np.empty((plan.each, 3), np.int64)

    def make(read):
        trial.jitter()
        rows, name = plan.rows[read, shard], own.get(read)
        if rows < 0 or name == "early end":
            raise StopIteration
        if name == "exception":
            raise OSError("injected")
        if name == "stuck":
            release.wait()
        x = plan.whole[read, shard * plan.each :][:rows]
        if reuses:
            buffer[:rows], x = x, buffer[:rows]
        batch = SPOILERS.get(name, lambda x: {"x": x})(x) | {"id": [None] * me or None}
        drifts = any(name == "drift" and start <= read for start, name in own.items())
        return batch if plan.remainder == "pad" else batch | {"common": read + drifts}

    # A host cannot time out of its own thread, nor take back steps that it has agreed to.
    prefetch = trial.own.choice([0, 1, 2, 4, 8])
    if {"closed", "interrupt with no thread"} & set(own.values()):
        prefetch = 0
    elif "stuck" in own.values():
        prefetch = prefetch or 1
    replicated = {} if plan.remainder == "pad" else {"common": "replicated"}
    stream = hg.GlobalIterator(
        Batches(make, fails),
        mesh=trial.mesh(plan.layout),
        partition={"*": "batch", "id": "host"} | replicated,
        prefetch=prefetch,
        batch_size=ROWS,
        remainder=plan.remainder,
        with_valid=True,
        check="shapes" if "other option" in own.values() else plan.check,
        timeout=1.5 if kind == "stuck" else 30.0,
        name=str(trial.seed),
    )
    # A host that is interrupted as it agrees leaves its peers a step that it never gets.
    lockstep = kind != "interrupt with no thread"
    steps, wrong = 0, False
    try:
        while True:
            if steps == len(delivered) and "closed" in own.values():
                stream.close()
            if steps == len(delivered) and "interrupt with no thread" in own.values():
                _interrupt(stream, trial.own.randrange(60, 220))
            if steps == restore_at:
                _restore(stream)
            batch, valid = trial.next(stream, interrupts and prefetch)
            if steps < len(delivered):
                real = plan.valid(delivered[steps])
                whole = plan.whole[delivered[steps]] * real[:, None]
                wrong |= not is_right(batch["x"], whole, collective=lockstep)
                wrong |= not is_right(valid, real, collective=False)
            steps += 1
    except Exception as raised:
        error = raised
    release.set()
    stream.close()
    if wrong:
        return "wrong batch"
    allowed = [len(delivered)] if lockstep else [len(delivered), len(delivered) + 1]
    trial.endings += [(0, steps)] * lockstep
    if fault and fault[0] == "stuck" and f"host {fault[1]} had no batch" not in str(error):
        return f"wrong error: {error!r}"
    expected = FAULTS[fault[0]][me != fault[1]] if fault else StopIteration
    return outcome(error, expected, steps, allowed, faulty=bool(fault))


def _interrupt(stream, line):
    try:
        with interrupted_at_line(line):
            next(stream)
    except KeyboardInterrupt:
        return
    raise AssertionError(f"a step with no thread took fewer than {line} lines")


def _restore(stream):
    state = stream.get_state()
    try:
        stream.set_state(state)
    except OSError:
        stream.set_state(state)
