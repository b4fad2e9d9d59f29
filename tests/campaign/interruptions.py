"""Seeded jobs that write `Results` on real hosts, and are killed or frozen until one finishes.

Each *life* of a job has from 1 to 3 hosts. One host stops just before or after a chosen operation
on the folder, which may be any of an opening or a commit, or else at a chosen step. The other hosts
are left running. A frozen host is thawed while a later life works, so that two jobs write at once.

    python -m tests.campaign.interruptions [FIRST_SEED [RUNS]]
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
import pyarrow.parquet

import hostglobal as hg
from hostglobal.io.storage import folders
from hostglobal.testing.worker import _join_cluster
from tests.real_hosts import coordinator_port

COUNT = 140
SUPERSEDED = 3  # the exit status of a host whose folder a later job has taken over
FOLDER_OPERATIONS = ("write", "create", "move", "remove", "names")
OPERATIONS = (*FOLDER_OPERATIONS, "step")


class Stop(NamedTuple):
    """How and when a host stops."""

    signal_number: signal.Signals
    operation: str
    after: int  # how many of that operation's starts and ends go by first


def is_bad(number):
    return number % 23 == 5


def transform(number, rng):
    if is_bad(number):
        raise ValueError("injected")
    return {"id": number, "name": f"#{number}"}


def _watch(name, reach):
    """Makes an operation on folders call `reach` at its start, and again at its end."""
    real = getattr(folders._OnDisk, name)

    def watched(*args):
        reach(name)
        result = real(*args)
        reach(name)
        return result

    setattr(folders._OnDisk, name, watched)


def on_host(host, hosts, port, folder, seed, stop):
    """One host's part in a life. Only the victim has a `stop`."""
    log = os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    logging.getLogger("hostglobal").setLevel(logging.ERROR)
    _join_cluster(host, hosts, 1, f"127.0.0.1:{port}")
    passed = itertools.count()

    def reach(operation):
        if stop and operation == stop.operation and next(passed) == stop.after:
            with open(f"{folder}.stops", "a") as file:
                print(stop.signal_number.name, "in", operation, file=file)
            os.kill(os.getpid(), stop.signal_number)

    for name in FOLDER_OPERATIONS:
        _watch(name, reach)
    rng = random.Random(seed)
    loader = hg.Loader(
        range(COUNT),
        batch_size=rng.choice([6, 12]),
        mesh=hg.make_mesh(rng.choice([{"data": -1}] * 3 + [{"data": 1, "model": -1}])),
        partition={"id": "batch", "name": "host"},
        transform=transform,
        shuffle=True,
        remainder="pad",
        with_valid=True,
        skip_bad=6,
        timeout=60,
    )
    status = 0
    try:
        with hg.Results(folder, loader, every=rng.choice([1, 2, 5]), version="v") as results:
            for batch, _ in results:
                reach("step")
                results.write(batch)
    except hg.HostGlobalError as error:
        if "another job" not in str(error):
            raise
        status = SUPERSEDED
    # A forked process skips JAX's exit hook, which keeps the coordinator up for the other hosts.
    jax.distributed.shutdown()
    sys.exit(status)


@functools.cache
def starter():
    """Hosts are forked from a process that has imported JAX, and so start in a moment."""
    context = multiprocessing.get_context("forkserver")
    # `import hostglobal` is lazy, so the modules that a host needs are named.
    ours = ["hostglobal.testing.worker", "hostglobal.sources", "hostglobal.loader.results.results"]
    context.set_forkserver_preload([*ours, "psutil", "pyarrow.parquet", "tests.campaign"])
    return context


def begin_life(folder, rng, lives, *, is_stopped):
    """Starts a life, which is a list of its hosts' processes, and adds it to `lives`."""
    port = coordinator_port()
    hosts = rng.randint(1, 3)
    seed = rng.getrandbits(32)
    stop = Stop(
        signal_number=rng.choice([signal.SIGKILL, signal.SIGSTOP]),
        operation=rng.choice(OPERATIONS),
        after=rng.randrange(10),
    )
    victim = rng.randrange(hosts) if is_stopped else None

    life = []
    for host in range(hosts):
        args = (host, hosts, port, folder, seed, stop if host == victim else None)
        life.append(starter().Process(target=on_host, args=args))
    lives.append(life)
    for process in life:
        process.start()
    return life


def _is_frozen(process):
    try:
        return process.is_alive() and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def _exit_codes(life):
    """They include None if a host is still running."""
    return {process.exitcode for process in life}


def _has_stopped(life):
    """Whether all of its hosts have ended, or one is killed or frozen."""
    codes = _exit_codes(life)
    return None not in codes or -signal.SIGKILL in codes or any(map(_is_frozen, life))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "a hang"
        time.sleep(0.01)


def rows_in(folder):
    """The id and name of each row that a reader would see, sorted. None may be there twice."""
    rows = []
    for path in Path(folder).glob("*.parquet"):
        rows += pyarrow.parquet.read_table(path).to_pylist()
    ids = {row["id"] for row in rows}
    positions = {row["position"] for row in rows}
    assert len(ids) == len(positions) == len(rows), "a repeat"
    return sorted((row["id"], row["name"]) for row in rows)


def _commit_count(folder):
    return len(list(folder.glob("_commits/*")))


def _thaw_during(life, earlier_lives, folder, commits):
    """Thaws the frozen hosts of earlier lives, once `life` has made so many commits or stopped."""
    frozen = [process for process in itertools.chain(*earlier_lives) if _is_frozen(process)]
    if not frozen:
        return
    wanted = _commit_count(folder) + commits
    wait_until(lambda: _has_stopped(life) or _commit_count(folder) >= wanted)
    for process in frozen:
        os.kill(process.pid, signal.SIGCONT)


def one_run(seed, folder):
    """Returns how many lives were superseded. It raises `AssertionError` if anything is wrong."""
    rng = random.Random(seed)
    lives = []
    try:
        # A life that is left alone may still lose the folder to one that is thawed.
        stopped_lives = rng.randint(1, 2)
        for number in range(stopped_lives + 4):
            is_stopped = number < stopped_lives
            life = begin_life(folder, rng, lives, is_stopped=is_stopped)
            _thaw_during(life, lives[:-1], folder, commits=rng.randrange(4))
            wait_until(functools.partial(_has_stopped, life))
            rows_in(folder)  # there is no repeat at any time
            if not is_stopped and _exit_codes(life) == {0}:
                break
        for life in lives:
            if -signal.SIGKILL not in _exit_codes(life):
                wait_until(functools.partial(_has_stopped, life))
                assert _exit_codes(life) <= {0, SUPERSEDED}, "an error"
    finally:
        for process in itertools.chain(*lives):
            process.kill()
            process.join()

    good = [number for number in range(COUNT) if not is_bad(number)]
    assert rows_in(folder) == [(number, f"#{number}") for number in good], "wrong rows"
    summary = {"rows": len(good), "lost_rows": COUNT - len(good)}
    assert json.loads((folder / "_SUCCESS").read_text()) == summary, "a wrong count"
    return sum(life[0].exitcode == SUPERSEDED for life in lives)


def run(runs=200, first_seed=0):
    failures = []
    stops = collections.Counter()
    superseded = 0
    for seed in range(first_seed, first_seed + runs):
        with tempfile.TemporaryDirectory() as root:
            try:
                superseded += one_run(seed, Path(root, "out"))
            except (AssertionError, FileNotFoundError) as error:
                log = Path(root, "out.log").read_text()
                failures.append(f"seed {seed}: {error}\n{log[-1500:]}")
                print(failures[-1], flush=True)
            with contextlib.suppress(FileNotFoundError):  # a life may end before its stop
                stops.update(Path(root, "out.stops").read_text().splitlines())
    return {
        "runs": runs,
        "stops": dict(sorted(stops.items())),
        "superseded jobs": superseded,
        "failures": failures,
        "passed": not failures,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.campaign.interruptions")
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("runs", type=int, nargs="?", default=200)
    args = parser.parse_args()
    print(json.dumps(run(args.runs, args.first_seed), indent=1))
