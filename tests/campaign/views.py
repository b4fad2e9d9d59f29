"""One run on a chain of views, in phases on other topologies, while its cache or store fails.

tests/data/views/chains.py draws the chain, and applies each of its steps to a plain list too. That
list says what the rows must be.
"""

import contextlib
import errno
import itertools
import json
import math
import os
import random
import resource
from unittest import mock

import numpy as np

import hostglobal as hg
from hostglobal.io.storage import requests
from hostglobal.loader.read_ahead import RANGE_STEPS_AHEAD
from tests.campaign.store import Store
from tests.campaign.trial import (
    Errors,
    choose_layout,
    hosts_in,
    is_right,
    outcome,
    victim_raises,
    worst_of,
)
from tests.data.text.corpus import encoder, write_tokenizer
from tests.data.views import chains, data
from tests.io.cache.corpus import HARMS
from tests.loader.order import oracle

WIDTH = 24
# A run must outlast most of these faults.
GOES_ON = Errors(StopIteration, StopIteration)
FAILS = victim_raises(hg.SourceError)
FAULTS = {
    **{f"cache {harm}": GOES_ON for harm in HARMS},
    "full cache": GOES_ON,
    "full disk, and a cache to mend": FAILS,
    "store down for a while": GOES_ON,
    "store down for good": FAILS,
}
FULL_FAULTS = ("full cache", "full disk, and a cache to mend")
STORE_FAULTS = ("store down for a while", "store down for good")


def as_row(example, rng=None):
    """A packed row or any other example, in one shape."""
    if "inputs" in example:
        return {"x": example["inputs"], "id": np.int32(example["id"][0])}
    return {"x": np.resize(np.int32(example["tokens"]), WIDTH), "id": np.int32(example["id"])}


def file_of(item):
    _, place = item
    return place[0]


def packed(items):
    """What `Pack` must give: each file's tokens end to end, with their documents' ids."""
    rows = []
    for _, file_items in itertools.groupby(items, key=file_of):
        pairs = []
        for example, _ in file_items:
            pairs += [(token, example["id"]) for token in example["tokens"][:-1]]
        for start in range(0, len(pairs), WIDTH):
            inputs, ids = zip(*pairs[start : start + WIDTH])
            rows.append({"inputs": np.pad(np.int32(inputs), (0, WIDTH - len(ids))), "id": ids})
    return rows


class Plan:
    """The stream, which is the same in every phase."""

    def __init__(self, trial, kind):
        self.trial = trial
        self.is_remote = kind in STORE_FAULTS
        self.form = "jsonl"
        if not self.is_remote:
            self.form = trial.pick("views of", ["parquet", "jsonl", "jsonl.gz"])
        # Tokens lie in the cache, so a fault there needs them, and one in the store must not.
        self.is_text = not self.is_remote and (bool(kind) or trial.has("views of tokens", 0.5))
        self.is_packed = self.is_text and trial.has("packed views", 0.5)
        self.shuffle = trial.shared.random() < 0.7
        if trial.me == 0:
            data.write(trial.folder, self.form)
            write_tokenizer(trial.folder)

    def open(self, root):
        """The source, and the rows that it must have."""
        paths = [f"{root}/{number}.{self.form}" for number in range(len(data.COUNTS))]
        open_files = hg.sources.parquet if self.form == "parquet" else hg.sources.jsonl
        source = open_files(paths)
        items = data.items_in(paths)
        if self.is_text:
            tokenizer = self.trial.folder / "tokenizer.json"
            source = hg.sources.tokenized(source, tokenizer=tokenizer, eos=0, bos=1, keep=["id"])
            encode = encoder()
            items = [
                (example | {"tokens": [1, *encode(example["text"]), 0]}, place)
                for example, place in items
            ]

        rng = random.Random(self.trial.seed)
        if self.is_packed:
            source, items = chains.chain(rng, source, items, ["conditions", "split"])
            return hg.Pack(source, seq_len=WIDTH, keep=["id"]), list(map(as_row, packed(items)))
        if self.is_text:
            source, items = chains.chain(rng, source, items, chains.STEPS)
        else:
            source, items = chains.chain(rng, source, items)
        return source, [as_row(example) for example, _ in items]


def run(trial, kind):
    trial.traits.add("a chain of views")
    if kind:
        trial.traits.add(f"fault: {kind}")
    plan = Plan(trial, kind)
    phases = trial.shared.choice([2, 3])
    # A phase that fails saves no state, so it must be the last.
    faulty_phase = phases - 1 if FAULTS.get(kind) == FAILS else trial.shared.randrange(phases)

    outcomes = []
    position = 0
    for number in range(phases):
        fault = kind if number == faulty_phase else None
        phase = Phase(trial, plan, number, fault=fault, position=position)
        trial.meet()
        if trial.me in phase.hosts:
            with contextlib.ExitStack() as undo:
                outcomes.append(phase.run(undo))
        position += phase.steps * phase.size
    return worst_of(outcomes)


class Phase:
    """One loader's life: it restores the state of the phase before, takes some steps, and saves."""

    def __init__(self, trial, plan, number, *, fault, position):
        shared = trial.shared
        self.trial = trial
        self.plan = plan
        self.number = number
        self.fault = fault
        self.position = position
        self.layout = choose_layout(shared, has_fault=bool(fault))
        self.hosts = hosts_in(self.layout)
        victim = shared.choice(self.hosts)
        self.own_fault = fault if trial.me == victim else None
        self.size = shared.choice([4, 8])
        self.stop = shared.randrange(1, 4)  # the step at which the fault is injected
        # A store's failure shows only after the steps that were requested before it.
        self.slack = RANGE_STEPS_AHEAD + 1 if fault and plan.is_remote else 0
        self.steps = self.stop + self.slack + 2
        self.is_fatal = FAULTS.get(fault) == FAILS
        # Hosts share a cache, but one that another could mend would hide a full disk.
        self.cache = trial.folder / ("own" if self.own_fault in FULL_FAULTS else "cache")

    def _inject(self, store, undo):
        if self.own_fault.startswith("cache "):
            self._harm(self.own_fault.removeprefix("cache "))
        elif self.own_fault == "full disk, and a cache to mend":
            for path in self.cache.glob("*/*"):
                HARMS["zeroed"](path, path.stat().st_size)
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            undo.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        elif self.is_fatal:
            undo.enter_context(mock.patch.object(requests, "OUTAGE_SECONDS", 0))
            store.outage = math.inf
        elif store:
            store.outage = 1.0  # longer than obstore's own retries

    def _harm(self, harm):
        """Harms one file of each entry, while the other hosts read on."""
        paths = sorted(path for path in self.cache.glob("*/*") if path.parent.name != "drafts")
        paths = [path for path in paths if path.stat().st_size]  # a file may have no tokens
        for _, files in itertools.groupby(paths, key=lambda path: path.with_suffix("")):
            path = self.trial.own.choice(list(files))
            HARMS[harm](path, path.stat().st_size)

    def _loader(self, source):
        trial = self.trial
        return hg.Loader(
            source,
            batch_size=self.size,
            mesh=trial.mesh(self.layout),
            partition="batch",
            shuffle=self.plan.shuffle,
            seed=trial.seed,
            epochs=None,
            transform=as_row,
            read_threads=1 if self.own_fault else trial.own.choice([1, 1, 3]),
            prefetch=0 if self.own_fault else trial.own.choice([0, 1, 2, 4]),
            timeout=30.0,
            name=f"{trial.seed}-{self.number}",
        )

    def _state_file(self, number):
        return self.trial.folder / f"state-{number}.json"

    def _is_right(self, batch, rows, step):
        parts = [(None, len(rows), 1)]
        first = self.position + step * self.size
        expected = []
        for position in range(first, first + self.size):
            _, index = oracle.locate(position, parts, self.trial.seed, self.plan.shuffle)
            expected.append(rows[index])
        whole = {key: np.stack([row[key] for row in expected]) for key in ("x", "id")}
        has_right_tokens = is_right(batch["x"], whole["x"])
        return has_right_tokens and is_right(batch["id"], whole["id"], collective=False)

    def run(self, undo):
        trial = self.trial
        hg.configure(cache=self.cache)
        undo.callback(hg.configure, cache="")
        if self.own_fault == "full cache":  # as a network's file system reports it
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            undo.enter_context(mock.patch.object(os, "fsync", side_effect=full))
        store = undo.enter_context(Store(trial.folder)) if self.plan.is_remote else None
        source, rows = self.plan.open(store.url if store else trial.folder)

        steps = 0
        is_wrong = False
        with self._loader(source) as loader:
            try:
                if self.number > 0:
                    loader.set_state(json.loads(self._state_file(self.number - 1).read_text()))
                while steps < self.steps:
                    if self.own_fault and steps == self.stop:
                        self._inject(store, undo)
                    is_wrong |= not self._is_right(trial.next(loader), rows, steps)
                    steps += 1
                error = StopIteration()
            except Exception as raised:
                error = raised
            if trial.me == self.hosts[0] and not self.is_fatal:
                self._state_file(self.number).write_text(json.dumps(loader.get_state()))
        trial.endings.append((self.number, steps))

        if is_wrong:
            return "wrong batch"
        if self.own_fault and store and not store.first_refusal:
            return "missed: no request met the outage"
        if not self.is_fatal:
            return outcome(error, StopIteration, steps, [self.steps], faulty=False)
        expected = FAULTS[self.fault].on(is_victim=bool(self.own_fault))
        allowed_steps = range(self.stop, self.stop + self.slack + 1)
        return outcome(error, expected, steps, allowed_steps, faulty=True)
