"""One run of a loader with `Rolling`s, in phases on other topologies and caches.

A fault is in one late wave. The phases before the last stop short of that wave, though they may
build it ahead. The last must give every step before the wave's first row, and none from there on.
"""

import contextlib
import json
import math
import shutil
import threading
import time
from unittest import mock

import hostglobal as hg
from hostglobal.base.progress import progress_bar
from hostglobal.io.storage import requests
from tests.campaign.store import Store
from tests.campaign.trial import (
    AS_EXPECTED,
    MISMATCH,
    Errors,
    choose_layout,
    hosts_in,
    is_right,
    outcome,
    victim_raises,
    worst_of,
)
from tests.campaign.wave_plan import Plan
from tests.io.cache.corpus import overwrite

GOES_ON = Errors(StopIteration, StopIteration)
# Where several hosts meet a fault, each may hear of another's before it meets its own.
ALL_FAIL = (hg.SourceError, hg.HostFailedError)
FAULTS = {
    "late wave has a damaged file": Errors(ALL_FAIL, ALL_FAIL),
    "late wave has a damaged file on one host": victim_raises(hg.SourceError),
    "late wave's function raises": victim_raises(OSError),
    "late wave's store is down for a while": GOES_ON,
    "late wave's store is down for good": victim_raises(hg.SourceError),
    "late wave lacks a record": MISMATCH,
    "late wave has another record": MISMATCH,
    "late wave is slow": GOES_ON,
    # The victim's own wait may time out first, and it then tells the others.
    "late wave is stuck": Errors(hg.HostTimeoutError, (hg.HostTimeoutError, hg.HostFailedError)),
}
SHORT_TIMEOUT = 3.0  # seconds, where a wave is slow or stuck
CACHES = ["shared", "shared, and new", "one for each pair of hosts", "one for each host"]


def run(trial, kind):
    trial.traits.add("waves")
    if kind:
        trial.traits.add(f"fault: {kind}")
    plan = Plan(trial)
    wave_starts, second_epoch = plan.first_epoch()
    late_wave = trial.shared.choice(list(wave_starts)[1:])
    fault = Fault(trial, plan, kind, late_wave)
    if trial.me == 0:
        fault.write_files()

    # The last phase has this position in its last step, or if it is to fail, in the next.
    goal = wave_starts[late_wave]
    if not kind:
        goal = trial.shared.randrange(goal, second_epoch + second_epoch // 2)

    outcomes = []
    position = 0
    phases = trial.shared.choice([1, 2, 3])
    for number in range(phases):
        phase = Phase(
            trial, fault, number, position=position, goal=goal, is_last=number == phases - 1
        )
        trial.meet()
        if trial.me in phase.hosts:
            with contextlib.ExitStack() as undo:
                outcomes.append(phase.run(undo))
        position += phase.steps * phase.size
    return worst_of(outcomes)


class Fault:
    """What is wrong with one wave of the plan's target. In a healthy run, `kind` is empty."""

    def __init__(self, trial, plan, kind, wave):
        self.plan = plan
        self.kind = kind or ""
        self.wave = wave
        part = plan.parts[plan.target]
        file = trial.shared.choice([n for n in part.waves[wave] if len(part.records[n]) > 1])
        self.file_name = plan.file_name(part, file)
        self.records = part.records[file]
        self.is_remote = "store" in self.kind or trial.has("waves from a store", 0.2)
        self.is_fatal = FAULTS.get(kind, GOES_ON) != GOES_ON

    def write_files(self):
        """Writes the files, and a copy of them in which one is damaged but has its size."""
        folder = self.plan.folder
        self.plan.write(folder / "sound")
        shutil.copytree(folder / "sound", folder / "damaged")
        path = folder / "damaged" / self.file_name
        overwrite(path, path.stat().st_size - 9, b"x" * 8)

    def build(self, files, dropped_ids, store, release):
        """Builds the wave as the victim does."""
        if self.kind == "late wave's function raises":
            raise OSError("injected")
        if self.kind == "late wave's store is down for a while":
            store.outage = 1.0  # longer than obstore's own retries
        elif self.kind == "late wave's store is down for good":
            store.outage = math.inf
        elif self.kind == "late wave lacks a record":
            dropped_ids = [*dropped_ids, self.records[0]["id"]]
        elif self.kind == "late wave has another record":
            dropped_ids = [*dropped_ids, self.records[0]["id"]]
            dropped_ids.remove(self.records[-1]["id"])
        elif self.kind == "late wave is stuck":
            release.wait()
        elif self.kind == "late wave is slow":
            with progress_bar("tokenizing", 50, "file") as advance:
                for _ in range(50):
                    time.sleep(1.4 * SHORT_TIMEOUT / 50)
                    advance(1)
        return self.plan.build(files, dropped_ids)

    def words_in_error(self):
        """What every host's error must say, so that a user can find the cause."""
        if "damaged" in self.kind:
            return self.file_name
        if "record" in self.kind:
            return f"wave {self.wave}"
        if "store" in self.kind:
            return "503"
        return "injected" if "raises" in self.kind else ""


class Phase:
    """One loader's life: it goes on from the phase before, takes some steps, and saves."""

    def __init__(self, trial, fault, number, *, position, goal, is_last):
        shared = trial.shared
        self.trial = trial
        self.fault = fault
        self.plan = fault.plan
        self.number = number
        self.position = position
        self.kind = fault.kind if is_last else ""
        self.is_fatal = is_last and fault.is_fatal
        self.layout = choose_layout(shared, has_fault=bool(self.kind))
        self.hosts = hosts_in(self.layout)
        self.is_victim = trial.me == shared.choice(self.hosts) and bool(self.kind)
        self.cache = trial.pick("waves' cache", CACHES)

        self.size = shared.choice([4, 8])
        self.goal_step = (goal - position) // self.size
        self.steps = self.goal_step + 1 if is_last else shared.randint(0, self.goal_step)
        self.seeks = number > 0 and position % self.size == 0 and trial.has("waves sought", 0.2)
        self.interrupts = trial.has("interrupts", 0.2)
        self.prefetch = trial.own.choice([0, 1, 2, 4])
        self.release = threading.Event()

    def _cache_folder(self):
        me = self.trial.me
        names = ["shared", f"new-{self.number}", f"pair-{me // 2}", f"host-{me}"]
        return self.trial.folder / "caches" / names[CACHES.index(self.cache)]

    def _state_file(self, number):
        return self.trial.folder / f"state-{number}.json"

    def _data_folder(self):
        # A file that all hosts find damaged is so from the start, and must not stop earlier phases.
        is_damaged = self.fault.kind == "late wave has a damaged file"
        is_damaged |= self.is_victim and "damaged" in self.kind
        return self.trial.folder / ("damaged" if is_damaged else "sound")

    def _loader(self, store):
        trial = self.trial

        def build_late_wave(files, dropped_ids):
            if not self.is_victim:
                return self.plan.build(files, dropped_ids)
            return self.fault.build(files, dropped_ids, store, self.release)

        has_short_timeout = self.kind in ("late wave is slow", "late wave is stuck")
        return self.plan.loader(
            store.url if store else self._data_folder(),
            self.fault.wave,
            build_late_wave,
            batch_size=self.size,
            mesh=trial.mesh(self.layout),
            read_threads=trial.own.choice([1, 1, 3]),
            prefetch=self.prefetch,
            timeout=SHORT_TIMEOUT if has_short_timeout else 60.0,
            name=f"{trial.seed}-{self.number}",
        )

    def _allowed_steps(self):
        """How many steps may be delivered before the fault shows."""
        # An outage begins as the wave is built ahead. Earlier waves need the store too, unless
        # they are built already, and their tokens lie in the cache.
        is_read_from_cache = self.plan.is_text and not self.plan.is_mix
        if "store" in self.kind and not is_read_from_cache:
            return range(self.goal_step + 1)
        return [self.goal_step]

    def run(self, undo):
        trial = self.trial
        hg.configure(cache=self._cache_folder())
        undo.callback(hg.configure, cache="")
        undo.callback(self.release.set)
        store = undo.enter_context(Store(self._data_folder())) if self.fault.is_remote else None
        if self.is_victim and self.kind == "late wave's store is down for good":
            undo.enter_context(mock.patch.object(requests, "OUTAGE_SECONDS", 0))

        interrupts = self.interrupts and self.prefetch > 0
        steps = 0
        is_wrong = False
        with self._loader(store) as loader:
            try:
                if self.seeks:
                    loader.seek(self.position // self.size)
                elif self.number > 0:
                    loader.set_state(json.loads(self._state_file(self.number - 1).read_text()))
                while steps < self.steps:
                    batch = trial.next(loader, interrupts=interrupts)
                    whole = self.plan.batch(self.position + steps * self.size, self.size)
                    is_wrong |= not is_right(batch[self.plan.key], whole)
                    steps += 1
                error = StopIteration()
            except Exception as raised:
                error = raised
            if trial.me == self.hosts[0]:
                self._state_file(self.number).write_text(json.dumps(loader.get_state()))
        trial.endings.append((self.number, steps))

        if is_wrong:
            return "wrong batch"
        if self.is_victim and "store" in self.kind and not store.first_refusal:
            return "missed: no request met the outage"
        if not self.is_fatal:
            return outcome(error, StopIteration, steps, [self.steps], faulty=False)
        expected = FAULTS[self.kind].on(self.is_victim)
        result = outcome(error, expected, steps, self._allowed_steps(), faulty=True)
        if result == AS_EXPECTED and self.fault.words_in_error() not in str(error):
            return f"wrong error: it does not name the cause: {error!r}"
        return result
