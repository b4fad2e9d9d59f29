"""One run of a `Loader`, in phases: each restores the last one's state on another topology."""

import json
import os
import threading
import time

import numpy as np

import hostglobal as hg
from tests.campaign.trial import ALONE, AS_EXPECTED, LAYOUTS, is_right, outcome
from tests.loader.order import oracle

WIDTH, MOST_STEPS = 4, 6
MISMATCH, FAILED = hg.HostMismatchError, hg.HostFailedError
FILE_FAULTS = ["file replaced", "file rewritten", "file cut", "file deleted"]
# For each kind, what the victim raises and what the others do.
FAULTS = {
    **dict.fromkeys(FILE_FAULTS, (hg.SourceError, FAILED)),
    **dict.fromkeys(
        ["other seed", "other data", "other position", "refused state"], (MISMATCH,) * 2
    ),
    "transform raises": (OSError, FAILED),
    "transform gives longer rows": (MISMATCH, MISMATCH),
    "transform is stuck": (hg.HostTimeoutError,) * 2,
    "state of other data": (hg.StateError,) * 2,
}
IN_FILES = ["token files", "npy files"]
FINGERPRINTED = [*IN_FILES, "arrays", "list"]
SOURCES = [*FINGERPRINTED, "class that reuses a buffer", "read_batch that reuses a buffer"]
TRANSFORMS = ["returns new arrays", "edits its argument", "reuses a buffer", "gives Python numbers"]


def columns_of(tokens):
    return {"inputs": tokens[:-1].reshape(-1, WIDTH), "targets": tokens[1:].reshape(-1, WIDTH)}


class Reuses:
    def __init__(self, columns):
        self.columns = columns
        self.buffer = {key: np.empty((64, WIDTH), np.int32) for key in columns}

    def __len__(self):
        return len(self.columns["inputs"])

    def __getitem__(self, index):
        for key, column in self.columns.items():
            self.buffer[key][0] = column[index]
        return {key: rows[0] for key, rows in self.buffer.items()}


class ReusesBatches(Reuses):
    def read_batch(self, indices):
        for key, column in self.columns.items():
            self.buffer[key][: len(indices)] = column[indices]
        return {key: rows[: len(indices)] for key, rows in self.buffer.items()}


def make_source(kind, tokens, folder):
    """A source of the windows of `tokens`. Each host has a copy of its own of any files."""
    columns = columns_of(tokens)
    if kind in IN_FILES:
        folder.mkdir()
    if kind == "token files":
        cut = len(tokens) // WIDTH // 2 * WIDTH
        tokens[: cut + 1].astype(np.uint16).tofile(folder / "0.bin")
        tokens[cut:].astype(np.uint16).tofile(folder / "1.bin")
        return hg.sources.tokens(folder / "*.bin", seq_len=WIDTH, dtype="uint16")
    if kind == "npy files":
        for key, column in columns.items():
            np.save(folder / key, column)
        return hg.sources.arrays(folder)
    if kind == "list":
        return [{"inputs": x.copy(), "targets": y.copy()} for x, y in zip(*columns.values())]
    if kind == "arrays":
        return {key: column.copy() for key, column in columns.items()}
    return (ReusesBatches if kind.startswith("read_batch") else Reuses)(columns)


def make_transform(kind):
    """Each adds a random number to the inputs, in its own way."""
    buffer = np.empty(WIDTH, np.int32)

    def transform(example, rng):
        noise = int(rng.integers(100))
        if kind == "edits its argument":
            example["inputs"] += noise
        elif kind == "reuses a buffer":
            example["inputs"] = np.add(example["inputs"], noise, out=buffer)
        else:
            example["inputs"] = example["inputs"] + noise
        weight = (noise / 2 if noise < 10 else noise) if kind == "gives Python numbers" else 1
        return example | {"weight": weight, "note": None if noise % 2 else str(noise)}

    return transform


def change_files(kind, folder):
    time.sleep(0.05)  # a cut in the very moment of a copy is a SIGBUS, which the manual says
    for path in sorted(folder.glob("*/*")):
        other = bytes(path.stat().st_size)
        if kind == "file replaced":
            path.with_name("new").write_bytes(other)
            path.with_name("new").replace(path)
        elif kind == "file rewritten":
            with path.open("r+b") as file:
                file.write(other)
        elif kind == "file cut":
            os.truncate(path, 8)
        else:
            path.unlink()


class Plan:
    """The stream, which is the same in every phase."""

    def __init__(self, trial, kind):
        shared, rng = trial.shared, np.random.default_rng(trial.seed)
        self.seed, self.shuffle = trial.seed, shared.random() < 0.7
        names = ["a", "b", "c"][: shared.choice([1, 2, 3])] if trial.has("a mix", 0.4) else [None]
        self.parts = [(name, shared.randrange(9, 60), shared.randrange(1, 9)) for name in names]
        self.tokens = [rng.integers(1, 1000, WIDTH * n + 1, np.int32) for _, n, _ in self.parts]
        sources = FINGERPRINTED if "other data" in str(kind) else SOURCES
        self.kinds = [
            trial.pick("source", IN_FILES if kind in FILE_FAULTS else sources) for _ in names
        ]
        transforms = TRANSFORMS + [None] * 2 * (not str(kind).startswith("transform"))
        self.transform = trial.pick("transform", transforms)
        self.threads = shared.choice([1, 1, 2, 3])
        self.epochs, self.remainder = None, "error"
        if names == [None] and not kind:
            self.epochs, self.remainder = (
                shared.choice([1, 2, 3]),
                trial.pick("remainder", ["drop", "pad"]),
            )

    def threads_share_a_buffer(self):
        reuses = "class that reuses a buffer" in self.kinds or self.transform == "reuses a buffer"
        return reuses and self.threads > 1

    def source(self, folder, reverse):
        folder.mkdir()
        parts = {
            name: make_source(kind, tokens[:: -1 if reverse else 1], folder / str(name))
            for (name, _, _), kind, tokens in zip(self.parts, self.kinds, self.tokens)
        }
        weights = {name: weight for name, _, weight in self.parts}
        return parts[None] if None in parts else hg.Mix(parts, weights=weights)

    def steps(self, position, size):
        """The positions of each step from there on, as far as a phase can go."""
        total = self.parts[0][1] * self.epochs if self.epochs else position + 30 * size
        starts = range(position, total - (size - 1) * (self.remainder == "drop"), size)
        return [range(start, min(start + size, total)) for start in starts]

    def batch(self, positions, size):
        """The whole global batch, and the note of each real row."""
        whole = {key: np.zeros((size, WIDTH), np.int32) for key in ("inputs", "targets")}
        noises = [int(oracle.generator(self.seed, p).integers(100)) for p in positions]
        for row, position in enumerate(positions):
            part, index = oracle.locate(position, self.parts, self.seed, self.shuffle)
            for key, column in columns_of(self.tokens[part]).items():
                whole[key][row] = column[index]
        if self.transform:
            whole["inputs"][: len(noises)] += np.int32(noises)[:, None]
            numbers = self.transform == "gives Python numbers"
            weights = [(n / 2 if n < 10 else n) if numbers else 1 for n in noises]
            whole["weight"] = np.array(weights + [0] * (size - len(noises)))
        return whole, [None if noise % 2 else str(noise) for noise in noises]


def run(trial, kind):
    plan, shared, found = Plan(trial, kind), trial.shared, AS_EXPECTED
    trial.traits |= {f"fault: {kind}"} if kind else set()
    phases = shared.choice(
        [2, 3] if "state" in str(kind) or kind == "other position" else [1, 2, 3]
    )
    position = 0
    for number in range(phases):
        fault = kind if number == phases - 1 else None
        layout = shared.choice(LAYOUTS + [ALONE] * (not fault))
        phase = Phase(trial, plan, number, layout, fault, position)
        trial.traits |= {"a restore on another topology"} if number else set()
        trial.meet()
        if trial.me in phase.hosts:
            found = max(found, phase.run(), key=lambda text: text != AS_EXPECTED)
        position = phase.steps[: phase.stop][-1].stop if phase.steps[: phase.stop] else position
    return found


class Phase:
    def __init__(self, trial, plan, number, layout, fault, position):
        shared = trial.shared
        self.trial, self.plan, self.number, self.fault = trial, plan, number, fault
        self.layout, self.hosts = layout, [host for row in layout for host in row]
        self.victim, self.size = shared.choice(self.hosts), shared.choice([4, 8])
        self.own = fault if trial.me == self.victim else None
        self.steps = plan.steps(position, self.size)
        self.stop = shared.randrange(1, MOST_STEPS + 1)  # or the step of the fault
        self.interrupts = trial.has("interrupts", 0.2)
        self.check = shared.choice(["sampled", "all"])
        self.targets = shared.choice(["batch", "batch", "full", "replicated"])
        self.prefetch = trial.own.choice([0, 1, 2, 4]) or int(self.own == "transform is stuck")
        self.folder = trial.folder / f"{trial.seed}-{number}-{trial.me}"
        self.release = threading.Event()

    def _state_file(self, number):
        return self.trial.folder / f"{self.trial.seed}-{number}.json"

    def _transform(self):
        if not (transform := self.plan.transform and make_transform(self.plan.transform)):
            return None

        def spoiled(example, rng):
            position = int(rng.bit_generator.state["state"]["key"][1])
            example = transform(example, rng)
            if position in self.steps[self.stop]:
                if self.own == "transform raises":
                    raise OSError("injected")
                if self.own == "transform is stuck":
                    self.release.wait()
                return example | {"inputs": np.tile(example["inputs"], 2)}
            return example

        return spoiled if str(self.own).startswith("transform") else transform

    def _loader(self):
        plan, reverse = self.plan, self.own == "other data" or self.fault == "state of other data"
        notes = {"note": "host"} if plan.transform else {}
        return hg.Loader(
            plan.source(self.folder, reverse),
            batch_size=self.size,
            mesh=self.trial.mesh(self.layout),
            partition={"*": "batch", "targets": self.targets} | notes,
            shuffle=plan.shuffle,
            seed=plan.seed + (self.own == "other seed"),
            epochs=plan.epochs,
            remainder=plan.remainder,
            with_valid=True,
            transform=self._transform(),
            read_threads=plan.threads,
            prefetch=self.prefetch,
            check=self.check,
            timeout=1.5 if self.fault == "transform is stuck" else 30.0,
            name=f"{self.trial.seed}-{self.number}",
        )

    def _restore(self, loader):
        state = json.loads(self._state_file(self.number - 1).read_text())
        spoiled = {"other position": state["position"] + 1, "refused state": -1}
        try:
            loader.set_state(state | {"position": spoiled.get(self.own, state["position"])})
        except hg.StateError:
            if self.own not in ("refused state", "other seed", "other data"):
                raise

    def _is_right(self, element, positions):
        (batch, valid), (whole, notes) = element, self.plan.batch(positions, self.size)
        right = [is_right(batch[k], whole[k], collective=k == "inputs") for k in sorted(whole)]
        right.append(is_right(valid, np.arange(self.size) < len(positions), collective=False))
        if "note" in batch:  # of the rows that this host's devices store of `inputs`
            (shard,) = batch["inputs"].addressable_shards
            right.append(list(batch["note"].value) == notes[shard.index[0]])
        return all(right)

    def run(self):
        trial, fault, steps, wrong = self.trial, self.fault, 0, False
        with self._loader() as loader:
            try:
                if self.number:
                    self._restore(loader)
                while fault or steps < self.stop:
                    if steps == self.stop and self.own in FILE_FAULTS:
                        change_files(fault, self.folder)
                    element = trial.next(loader, self.interrupts and self.prefetch)
                    wrong |= not self._is_right(element, self.steps[steps])
                    steps += 1
                error = StopIteration()
            except Exception as raised:
                error = raised
            self.release.set()
            if trial.me == self.hosts[0]:
                self._state_file(self.number).write_text(json.dumps(loader.get_state()))
        trial.endings.append((self.number, steps))
        if wrong:
            return "wrong batch"
        if not fault:
            return outcome(
                error, StopIteration, steps, [len(self.steps[: self.stop])], faulty=False
            )
        allowed = [self.stop if fault.startswith("transform") else 0]
        if fault in FILE_FAULTS:  # the 12 steps read ahead, and 2 by threads, are still right
            allowed = range(self.stop, self.stop + 13 + 2)
        if fault == "transform is stuck" and self.plan.threads_share_a_buffer():
            allowed = range(self.stop - 2, self.stop + 1)  # going on alone waits for work ahead
        return outcome(error, FAULTS[fault][trial.me != self.victim], steps, allowed, faulty=True)
