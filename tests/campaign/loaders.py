"""One run of a `Loader`, in phases: each restores the last one's state on another topology.

Only the last phase has a fault. Batches are held against tests/loader/order/oracle.py, which works
out the order in plain Python.
"""

import json
import os
import threading
import time
from typing import NamedTuple

import numpy as np

import hostglobal as hg
from tests.campaign.trial import (
    MISMATCH,
    TIMEOUT,
    Errors,
    choose_layout,
    hosts_in,
    is_right,
    outcome,
    victim_raises,
    worst_of,
)
from tests.loader.order import oracle

WIDTH = 4
MOST_STEPS = 6  # in a phase
FILE_FAULTS = ["file replaced", "file rewritten", "file cut", "file deleted"]
FAULTS = {
    **dict.fromkeys(FILE_FAULTS, victim_raises(hg.SourceError)),
    "other seed": MISMATCH,
    "other data": MISMATCH,
    "other position": MISMATCH,
    "refused state": MISMATCH,
    "transform raises": victim_raises(OSError),
    "transform gives longer rows": MISMATCH,
    "transform is stuck": TIMEOUT,
    "state of other data": Errors(hg.StateError, hg.StateError),
}
TRANSFORM_FAULTS = ["transform raises", "transform gives longer rows", "transform is stuck"]
STATE_FAULTS = ["other position", "refused state", "state of other data"]
DATA_FAULTS = ["other data", "state of other data"]  # which only a fingerprint can show
IN_FILES = ["token files", "npy files"]
FINGERPRINTED = [*IN_FILES, "arrays", "list"]
SOURCES = [*FINGERPRINTED, "class that reuses a buffer", "read_batch that reuses a buffer"]
TRANSFORMS = ["returns new arrays", "edits its argument", "reuses a buffer", "gives Python numbers"]


def columns_of(tokens):
    """The windows of some tokens, as a source of token files gives them."""
    return {"inputs": tokens[:-1].reshape(-1, WIDTH), "targets": tokens[1:].reshape(-1, WIDTH)}


class Reuses:
    """A source that gives every example in the same memory."""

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
    """A source that gives every batch in the same memory."""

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
        windows = zip(columns["inputs"], columns["targets"])
        return [{"inputs": inputs.copy(), "targets": targets.copy()} for inputs, targets in windows]
    if kind == "arrays":
        return {key: column.copy() for key, column in columns.items()}
    if kind == "read_batch that reuses a buffer":
        return ReusesBatches(columns)
    return Reuses(columns)


def weight_of(noise, transform_kind):
    """Under one kind of transform, a few examples have a float where the others have an int."""
    if transform_kind != "gives Python numbers":
        return 1
    return noise / 2 if noise < 10 else noise


def note_of(noise):
    """A value that stays on the host: text, or None."""
    return None if noise % 2 else str(noise)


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
        return example | {"weight": weight_of(noise, kind), "note": note_of(noise)}

    return transform


def change_files(kind, folder):
    time.sleep(0.05)  # a cut in the very moment of a copy is a SIGBUS, which the manual says
    for path in sorted(folder.glob("*/*")):
        zeros = bytes(path.stat().st_size)
        if kind == "file replaced":
            path.with_name("new").write_bytes(zeros)
            path.with_name("new").replace(path)
        elif kind == "file rewritten":
            with path.open("r+b") as file:
                file.write(zeros)
        elif kind == "file cut":
            os.truncate(path, 8)
        else:
            path.unlink()


class Part(NamedTuple):
    """A part of the stream, as the oracle takes it. A bare source has no name."""

    name: str | None
    length: int
    weight: int


class Plan:
    """The stream, which is the same in every phase."""

    def __init__(self, trial, kind):
        shared = trial.shared
        self.seed = trial.seed
        self.shuffle = shared.random() < 0.7
        self.is_mix = trial.has("a mix", 0.4)
        names = ["a", "b", "c"][: shared.choice([1, 2, 3])] if self.is_mix else [None]
        self.parts = [
            Part(name, length=shared.randrange(9, 60), weight=shared.randrange(1, 9))
            for name in names
        ]
        rng = np.random.default_rng(trial.seed)
        self.tokens = [
            rng.integers(1, 1000, WIDTH * part.length + 1, np.int32) for part in self.parts
        ]

        if kind in FILE_FAULTS:
            sources = IN_FILES
        elif kind in DATA_FAULTS:
            sources = FINGERPRINTED
        else:
            sources = SOURCES
        self.source_kinds = [trial.pick("source", sources) for _ in names]
        transforms = TRANSFORMS if kind in TRANSFORM_FAULTS else [*TRANSFORMS, None, None]
        self.transform_kind = trial.pick("transform", transforms)
        self.threads = shared.choice([1, 1, 2, 3])

        # A stream with a fault is endless, so that it is sure to reach the fault.
        self.epochs = None
        self.remainder = "error"
        if not self.is_mix and not kind:
            self.epochs = shared.choice([1, 2, 3])
            self.remainder = trial.pick("remainder", ["drop", "pad"])

    def threads_share_a_buffer(self):
        source_reuses = "class that reuses a buffer" in self.source_kinds
        return self.threads > 1 and (source_reuses or self.transform_kind == "reuses a buffer")

    def source(self, folder, reverse):
        """Opens the source or the mix. With `reverse`, it has other data of the same length."""
        folder.mkdir()
        sources = {}
        for part, kind, tokens in zip(self.parts, self.source_kinds, self.tokens):
            part_tokens = tokens[::-1] if reverse else tokens
            sources[part.name] = make_source(kind, part_tokens, folder / str(part.name))
        if not self.is_mix:
            return sources[None]
        return hg.Mix(sources, weights={part.name: part.weight for part in self.parts})

    def steps(self, position, size):
        """The positions of each step from there on, as far as a phase can go."""
        total = self.parts[0].length * self.epochs if self.epochs else position + 30 * size
        least_rows = size if self.remainder == "drop" else 1
        starts = range(position, total - least_rows + 1, size)
        return [range(start, min(start + size, total)) for start in starts]

    def batch(self, positions, size):
        """The whole global batch, and the note of each real row."""
        whole = {key: np.zeros((size, WIDTH), np.int32) for key in ("inputs", "targets")}
        noises = []
        for row, position in enumerate(positions):
            noises.append(int(oracle.generator(self.seed, position).integers(100)))
            part, index = oracle.locate(position, self.parts, self.seed, self.shuffle)
            for key, column in columns_of(self.tokens[part]).items():
                whole[key][row] = column[index]
        if self.transform_kind:
            whole["inputs"][: len(noises)] += np.int32(noises)[:, None]
            weights = [weight_of(noise, self.transform_kind) for noise in noises]
            whole["weight"] = np.array(weights + [0] * (size - len(noises)))
        return whole, [note_of(noise) for noise in noises]


def run(trial, kind):
    plan = Plan(trial, kind)
    if kind:
        trial.traits.add(f"fault: {kind}")
    # A fault in a state needs an earlier phase to save one.
    phases = trial.shared.choice([2, 3] if kind in STATE_FAULTS else [1, 2, 3])

    outcomes = []
    position = 0
    for number in range(phases):
        fault = kind if number == phases - 1 else None
        phase = Phase(trial, plan, number, fault=fault, position=position)
        if number > 0:
            trial.traits.add("a restore on another topology")
        trial.meet()
        if trial.me in phase.hosts:
            outcomes.append(phase.run())
        steps_taken = phase.steps[: phase.stop]
        if steps_taken:
            position = steps_taken[-1].stop
    return worst_of(outcomes)


class Phase:
    """One loader's life: it restores the state of the phase before, takes some steps, and saves."""

    def __init__(self, trial, plan, number, *, fault, position):
        shared = trial.shared
        self.trial = trial
        self.plan = plan
        self.number = number
        self.fault = fault
        self.layout = choose_layout(shared, has_fault=bool(fault))
        self.hosts = hosts_in(self.layout)
        self.victim = shared.choice(self.hosts)
        self.own_fault = fault if trial.me == self.victim else None
        self.size = shared.choice([4, 8])
        self.steps = plan.steps(position, self.size)
        self.stop = shared.randrange(1, MOST_STEPS + 1)  # or the step of the fault
        self.interrupts = trial.has("interrupts", 0.2)
        self.check = shared.choice(["sampled", "all"])
        self.targets_partition = shared.choice(["batch", "batch", "full", "replicated"])
        self.prefetch = trial.own.choice([0, 1, 2, 4])
        if self.own_fault == "transform is stuck":
            self.prefetch = max(self.prefetch, 1)  # a host cannot time out of its own thread
        self.folder = trial.folder / f"{trial.seed}-{number}-{trial.me}"
        self.release = threading.Event()

    def _state_file(self, number):
        return self.trial.folder / f"{self.trial.seed}-{number}.json"

    def _transform(self):
        if self.plan.transform_kind is None:
            return None
        transform = make_transform(self.plan.transform_kind)
        if self.own_fault not in TRANSFORM_FAULTS:
            return transform

        def spoiled(example, rng):
            # A transform is not told its position, but that is a part of its generator's key.
            position = int(rng.bit_generator.state["state"]["key"][1])
            example = transform(example, rng)
            if position not in self.steps[self.stop]:
                return example
            if self.own_fault == "transform raises":
                raise OSError("injected")
            if self.own_fault == "transform is stuck":
                self.release.wait()
            return example | {"inputs": np.tile(example["inputs"], 2)}

        return spoiled

    def _loader(self):
        plan = self.plan
        has_other_data = self.own_fault == "other data" or self.fault == "state of other data"
        partition = {"*": "batch", "targets": self.targets_partition}
        if plan.transform_kind:
            partition["note"] = "host"
        return hg.Loader(
            plan.source(self.folder, reverse=has_other_data),
            batch_size=self.size,
            mesh=self.trial.mesh(self.layout),
            partition=partition,
            shuffle=plan.shuffle,
            seed=plan.seed + 1 if self.own_fault == "other seed" else plan.seed,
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
        if self.own_fault == "other position":
            state["position"] += 1
        elif self.own_fault == "refused state":
            state["position"] = -1
        try:
            loader.set_state(state)
        except hg.StateError:
            # This victim swallows its refusal and goes on, which its peers must notice.
            if self.own_fault not in ("refused state", "other seed", "other data"):
                raise

    def _is_right(self, element, positions):
        batch, valid = element
        whole, notes = self.plan.batch(positions, self.size)
        # Every check is made, even after one fails, so that no host misses the collective.
        checks = [
            is_right(batch[key], whole[key], collective=key == "inputs") for key in sorted(whole)
        ]
        checks.append(is_right(valid, np.arange(self.size) < len(positions), collective=False))
        if "note" in batch:  # of the rows that this host's devices store of `inputs`
            (shard,) = batch["inputs"].addressable_shards
            checks.append(list(batch["note"].value) == notes[shard.index[0]])
        return all(checks)

    def _allowed_steps(self):
        """How many steps may be delivered before the fault shows."""
        if self.fault in FILE_FAULTS:
            # The 12 steps read ahead, and 2 by threads, are still right.
            return range(self.stop, self.stop + 13 + 2)
        if self.fault == "transform is stuck" and self.plan.threads_share_a_buffer():
            return range(self.stop - 2, self.stop + 1)  # going on alone waits for work ahead
        if self.fault in TRANSFORM_FAULTS:
            return [self.stop]
        return [0]

    def run(self):
        trial = self.trial
        interrupts = self.interrupts and self.prefetch > 0
        steps = 0
        is_wrong = False
        with self._loader() as loader:
            try:
                if self.number > 0:
                    self._restore(loader)
                while self.fault or steps < self.stop:
                    if steps == self.stop and self.own_fault in FILE_FAULTS:
                        change_files(self.fault, self.folder)
                    element = trial.next(loader, interrupts=interrupts)
                    is_wrong |= not self._is_right(element, self.steps[steps])
                    steps += 1
                error = StopIteration()
            except Exception as raised:
                error = raised
            self.release.set()
            if trial.me == self.hosts[0]:
                self._state_file(self.number).write_text(json.dumps(loader.get_state()))
        trial.endings.append((self.number, steps))

        if is_wrong:
            return "wrong batch"
        if not self.fault:
            expected_steps = min(self.stop, len(self.steps))
            return outcome(error, StopIteration, steps, [expected_steps], faulty=False)
        expected = FAULTS[self.fault].on(is_victim=trial.me == self.victim)
        return outcome(error, expected, steps, self._allowed_steps(), faulty=True)
