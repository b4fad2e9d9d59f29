"""One run on a chain of views, in phases on other topologies, while its cache or store fails."""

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
from tests.campaign.trial import ALONE, AS_EXPECTED, LAYOUTS, is_right, outcome
from tests.data.text.corpus import encoder, write_tokenizer
from tests.data.views import chains, data
from tests.io.cache.corpus import HARMS
from tests.loader.order import oracle

WIDTH = 24
# For each kind, what the victim raises and what the others do. A run must outlast most of them.
GOES_ON, FAILS = (StopIteration, StopIteration), (hg.SourceError, hg.HostFailedError)
FAULTS = {
    **{f"cache {harm}": GOES_ON for harm in HARMS},
    "full cache": GOES_ON,
    "full disk, and a cache to mend": FAILS,
    "store down for a while": GOES_ON,
    "store down for good": FAILS,
}


def as_row(example, rng=None):
    if "inputs" in example:
        return {"x": example["inputs"], "id": np.int32(example["id"][0])}
    return {"x": np.resize(np.int32(example["tokens"]), WIDTH), "id": np.int32(example["id"])}


def packed(items):
    """Each file's pairs, end to end, with the id of each row's first."""
    rows = []
    for _, own in itertools.groupby(items, key=lambda item: item[1][0]):
        pairs = [(token, example["id"]) for example, _ in own for token in example["tokens"][:-1]]
        for start in range(0, len(pairs), WIDTH):
            inputs, ids = zip(*pairs[start : start + WIDTH])
            rows.append({"inputs": np.pad(np.int32(inputs), (0, WIDTH - len(ids))), "id": ids})
    return rows


class Plan:
    """The stream, which is the same in every phase."""

    def __init__(self, trial, kind):
        self.trial, self.is_remote = trial, str(kind).startswith("store")
        self.form = "jsonl"
        if not self.is_remote:
            self.form = trial.pick("views of", ["parquet", "jsonl", "jsonl.gz"])
        self.is_text = not self.is_remote and (bool(kind) or trial.has("views of tokens", 0.5))
        self.is_packed = self.is_text and trial.has("packed views", 0.5)
        self.shuffle = trial.shared.random() < 0.7
        if trial.me == 0:
            data.write(trial.folder, self.form)
            write_tokenizer(trial.folder)

    def open(self, root):
        """The source, and the rows that it must have."""
        paths = [f"{root}/{number}.{self.form}" for number in range(len(data.COUNTS))]
        source = getattr(hg.sources, self.form.partition(".")[0])(paths)
        items, rng = data.items_in(paths), random.Random(self.trial.seed)
        if not self.is_text:
            source, items = chains.chain(rng, source, items)
            return source, [as_row(example) for example, _ in items]
        tokenizer, encode = self.trial.folder / "tokenizer.json", encoder()
        source = hg.sources.tokenized(source, tokenizer=tokenizer, eos=0, bos=1, keep=["id"])
        items = [(x | {"tokens": [1, *encode(x["text"]), 0]}, place) for x, place in items]
        steps = ["conditions", "split"] if self.is_packed else chains.STEPS
        source, items = chains.chain(rng, source, items, steps)
        if self.is_packed:
            return hg.Pack(source, seq_len=WIDTH, keep=["id"]), list(map(as_row, packed(items)))
        return source, [as_row(example) for example, _ in items]


def run(trial, kind):
    trial.traits |= {"a chain of views"} | ({f"fault: {kind}"} if kind else set())
    plan, shared, found, position = Plan(trial, kind), trial.shared, AS_EXPECTED, 0
    phases = shared.choice([2, 3])
    faulty = phases - 1 if FAULTS.get(kind) == FAILS else shared.randrange(phases)
    for number in range(phases):
        phase = Phase(trial, plan, number, kind if number == faulty else None, position)
        trial.meet()
        if trial.me in phase.hosts:
            with contextlib.ExitStack() as undo:
                found = max(found, phase.run(undo), key=lambda text: text != AS_EXPECTED)
        position += phase.steps * phase.size
    return found


class Phase:
    def __init__(self, trial, plan, number, fault, position):
        shared = trial.shared
        self.trial, self.plan, self.number, self.fault = trial, plan, number, fault
        self.layout, self.position = shared.choice(LAYOUTS + [ALONE] * (not fault)), position
        self.hosts = [host for row in self.layout for host in row]
        self.own = fault if trial.me == shared.choice(self.hosts) else None
        self.size, self.stop = shared.choice([4, 8]), shared.randrange(1, 4)
        # A store's failure shows only after the steps that were requested before it.
        self.slack = RANGE_STEPS_AHEAD + 1 if fault and plan.is_remote else 0
        self.steps = self.stop + self.slack + 2
        self.is_fatal = FAULTS.get(fault) == FAILS
        # Hosts share a cache, but one that another could mend would hide a full disk.
        self.cache = trial.folder / ("own" if str(self.own).startswith("full") else "cache")

    def _inject(self, store, undo):
        if self.own.startswith("cache"):
            self._harm(self.own.removeprefix("cache "))
        elif self.own == "full disk, and a cache to mend":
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
        """One file of each entry, while the other hosts read on."""
        paths = sorted(x for x in self.cache.glob("*/*") if x.parent.name != "drafts")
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
            read_threads=1 if self.own else trial.own.choice([1, 1, 3]),
            prefetch=0 if self.own else trial.own.choice([0, 1, 2, 4]),
            timeout=30.0,
            name=f"{trial.seed}-{self.number}",
        )

    def _is_right(self, batch, rows, step):
        first, parts = self.position + step * self.size, [(None, len(rows), 1)]
        positions = range(first, first + self.size)
        indices = [
            oracle.locate(p, parts, self.trial.seed, self.plan.shuffle)[1] for p in positions
        ]
        whole = {key: np.stack([rows[i][key] for i in indices]) for key in ("x", "id")}
        return is_right(batch["x"], whole["x"]) & is_right(
            batch["id"], whole["id"], collective=False
        )

    def run(self, undo):
        trial, steps, wrong = self.trial, 0, False
        hg.configure(cache=self.cache)
        undo.callback(hg.configure, cache="")
        if self.own == "full cache":  # as a network's file system reports it
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            undo.enter_context(mock.patch.object(os, "fsync", side_effect=full))
        store = undo.enter_context(Store(trial.folder)) if self.plan.is_remote else None
        source, rows = self.plan.open(store.url if store else trial.folder)
        states = [trial.folder / f"state-{n}.json" for n in (self.number - 1, self.number)]
        with self._loader(source) as loader:
            try:
                if self.number:
                    loader.set_state(json.loads(states[0].read_text()))
                while steps < self.steps:
                    if self.own and steps == self.stop:
                        self._inject(store, undo)
                    wrong |= not self._is_right(trial.next(loader, False), rows, steps)
                    steps += 1
                error = StopIteration()
            except Exception as raised:
                error = raised
            if trial.me == self.hosts[0] and not self.is_fatal:
                states[1].write_text(json.dumps(loader.get_state()))
        trial.endings.append((self.number, steps))
        if wrong:
            return "wrong batch"
        if self.own and store and not store.first_refusal:
            return "missed: no request met the outage"
        if not self.is_fatal:
            return outcome(error, StopIteration, steps, [self.steps], faulty=False)
        allowed = range(self.stop, self.stop + self.slack + 1)
        return outcome(error, FAULTS[self.fault][not self.own], steps, allowed, faulty=True)
