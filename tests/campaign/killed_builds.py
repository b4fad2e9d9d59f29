"""Seeded jobs with `Rolling`s, of which one host is killed while it builds a wave.

The victim dies just before or after it publishes one of the wave's files in the cache. Every other
host must then stop, and give no wrong batch meanwhile. The job is resumed from its latest state on
other hosts, with the caches as they were left, and must give the right batches into a second epoch.

    python -m tests.campaign.killed_builds [FIRST_SEED [RUNS]]
"""

import argparse
import collections
import itertools
import json
import logging
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

import hostglobal as hg
from hostglobal.base.progress import current_watcher, progress_bar
from hostglobal.io.cache.drafts import Drafts
from hostglobal.testing.worker import _join_cluster
from tests.campaign.interruptions import starter, wait_until
from tests.campaign.trial import Trial, is_right
from tests.campaign.wave_plan import Plan
from tests.real_hosts import coordinator_port

LAYOUTS = [[[0], [1]], [[1, 0]], [[2, 0, 1]], [[0, 1], [2, 3]], [[3], [1], [0], [2]]]
TIMEOUT = 4.0  # seconds, after which the survivors give up on the victim


def _die_within_this_build(after, folder):
    """Kills this process once so many starts and ends of the build's publications have gone by."""
    build = current_watcher()
    passed = itertools.count()
    publish = Drafts.publish

    def reach():
        if current_watcher() is build and next(passed) == after:
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(*args):
        reach()
        publish(*args)
        reach()

    Drafts.publish = watched


def _wait_for_the_kill(folder):
    """Holds up a build that would otherwise leave the victim nothing to do, in a shared cache."""
    with progress_bar("waiting", 1, "kill") as advance:

        def is_killed():
            advance(0)
            return (folder / "killed").exists()

        wait_until(is_killed)


def _write_whole(path, value):
    """Writes JSON so that a kill leaves the old file or the new."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def on_host(host, layout, port, folder, seed, victim):
    """One host's part in a life. It reports how it ended in a file, and then waits to be killed."""
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    logging.getLogger("hostglobal").setLevel(logging.ERROR)
    _join_cluster(host, sum(map(len, layout)), 1, f"127.0.0.1:{port}")
    is_resumed = victim is None

    trial = Trial(seed, folder)
    plan = Plan(trial)
    wave_starts, second_epoch = plan.first_epoch()
    fatal_wave = trial.shared.choice(list(wave_starts))
    # Any wave publishes at least an entry and a manifest, for its files and then for its filter.
    kill_after = trial.shared.randrange(16 if plan.is_text else 8)
    shares_cache = trial.has("a shared cache", 0.7)
    hg.configure(cache=folder / "caches" / ("shared" if shares_cache else str(host)))
    size = random.Random(f"{seed}/{is_resumed}").choice([4, 8])
    if host == 0 and not is_resumed:
        plan.write(folder / "data")
        _write_whole(folder / "traits.json", sorted(trial.traits))
    trial.meet()

    def build_fatal_wave(files, dropped_ids):
        if host == victim:
            _die_within_this_build(kill_after, folder)
        elif shares_cache:
            _wait_for_the_kill(folder)
        return plan.build(files, dropped_ids)

    loader = plan.loader(
        folder / "data",
        fatal_wave,
        build_fatal_wave,
        batch_size=size,
        mesh=trial.mesh(layout),
        prefetch=trial.own.choice([0, 1, 2, 4]),
        timeout=60.0 if is_resumed else TIMEOUT,
    )
    checkpoint = folder / "checkpoint.json"
    position = 0
    ending = "finished"
    try:
        if is_resumed and checkpoint.exists():
            position, state = json.loads(checkpoint.read_text())
            loader.set_state(state)
        while position < second_epoch + size:
            # A collective with a dead host would end in Gloo's error, and so hide the loader's.
            whole = plan.batch(position, size)
            if not is_right(trial.next(loader)[plan.key], whole, collective=is_resumed):
                ending = f"a wrong batch at position {position}"
                break
            position += size
            if host == 0 and not is_resumed:
                _write_whole(checkpoint, [position, loader.get_state()])
    except Exception as error:
        when = "" if (folder / "killed").exists() else "before the kill, "
        ending = f"{when}{type(error).__name__}: {error}"
    _write_whole(folder / f"ending-{port}-{host}.json", ending)
    threading.Event().wait()  # since the end of host 0 would end the others


def live(folder, seed, layout, victim):
    """Runs one life. Gives each host's ending, or its exit code if it died before it had one."""
    port = coordinator_port()
    processes = [
        starter().Process(target=on_host, args=(host, layout, port, folder, seed, victim))
        for host in range(sum(map(len, layout)))
    ]

    def ending_of(host):
        path = folder / f"ending-{port}-{host}.json"
        return json.loads(path.read_text()) if path.exists() else processes[host].exitcode

    for process in processes:
        process.start()
    try:
        wait_until(lambda: None not in map(ending_of, range(len(processes))))
        return list(map(ending_of, range(len(processes))))
    finally:
        for process in processes:
            process.kill()
            process.join()


def one_run(seed, folder):
    """Returns the run's traits. It raises `AssertionError` if anything is wrong."""
    rng = random.Random(f"{seed}/lives")
    layout = rng.choice(LAYOUTS)
    victim = rng.randrange(sum(map(len, layout)))
    endings = live(folder, seed, layout, victim)
    assert endings.pop(victim) == -signal.SIGKILL, f"host {victim} was not killed: {endings}"
    for ending in endings:
        # JAX ends a host as soon as it loses the coordinator, which the loader may notice first.
        is_ended_by_jax = isinstance(ending, int) and ending != 0
        has_noticed = str(ending).startswith("HostFailedError: lost the coordinator")
        if not (victim == 0 and (is_ended_by_jax or has_noticed)):
            assert str(ending).startswith("HostTimeoutError"), f"a survivor ended with {ending}"

    traits = json.loads((folder / "traits.json").read_text())
    if list(folder.glob("caches/*/drafts/*")):
        traits.append("drafts left behind")
    if (folder / "checkpoint.json").exists():
        traits.append("a state to resume from")
    if victim == 0:
        traits.append("the coordinator killed")

    other_layout = rng.choice([other for other in [*LAYOUTS, [[0]]] if other != layout])
    endings = live(folder, seed, other_layout, victim=None)
    assert set(endings) == {"finished"}, f"the resumed job ended with {endings}"
    return traits


def run(runs=100, first_seed=0):
    failures = []
    trait_counts = collections.Counter()
    for seed in range(first_seed, first_seed + runs):
        with tempfile.TemporaryDirectory() as folder:
            try:
                trait_counts.update(one_run(seed, Path(folder)))
            except AssertionError as error:
                log = Path(folder, "log").read_text()
                failures.append(f"seed {seed}: {error}\n{log[-1500:]}")
                print(failures[-1], flush=True)
    return {
        "runs": runs,
        "runs with": dict(sorted(trait_counts.items())),
        "failures": failures,
        "passed": not failures,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.campaign.killed_builds")
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("runs", type=int, nargs="?", default=100)
    args = parser.parse_args()
    print(json.dumps(run(args.runs, args.first_seed), indent=1))
