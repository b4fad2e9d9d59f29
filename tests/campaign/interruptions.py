"""Seeded jobs that write `Results` on real hosts, and are killed or frozen until one finishes.

Each *life* of a job has from 1 to 3 hosts. One host stops just before or after a chosen operation
on the folder, which may be any of an opening or a commit, or else at a chosen step. The other hosts
are left running. A frozen host is thawed while a later life works, so that two jobs write at once.

    python -m tests.campaign.interruptions [FIRST_SEED [RUNS]]
"""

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
import socket
import sys
import tempfile
import time
from pathlib import Path

import jax
import psutil
import pyarrow.parquet

import hostglobal as hg
from hostglobal.io.storage import folders
from hostglobal.testing.worker import _join_cluster

COUNT, SUPERSEDED = 140, 3
OPERATIONS = ("write", "create", "move", "remove", "names", "step")


def is_bad(number):
    return number % 23 == 5


def transform(number, rng):
    if is_bad(number):
        raise ValueError("injected")
    return {"id": number, "name": f"#{number}"}


def on_host(host, hosts, port, folder, seed, stop):
    """`stop` is a signal, an operation, and how many of its starts and ends go by; or None."""
    os.dup2(log := os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(log, 2)
    logging.getLogger("hostglobal").setLevel(logging.ERROR)
    _join_cluster(host, hosts, 1, f"127.0.0.1:{port}")
    passed, rng = itertools.count(), random.Random(seed)

    def reach(operation):
        if stop and operation == stop[1] and next(passed) == stop[2]:
            with open(f"{folder}.stops", "a") as file:
                print(stop[0].name, "in", operation, file=file)
            os.kill(os.getpid(), stop[0])

    def watched(operation, real, *args):
        reach(operation)
        return real(*args), reach(operation)

    for name in OPERATIONS[:-1]:
        call = functools.partial(watched, name, getattr(folders._OnDisk, name))
        setattr(folders._OnDisk, name, lambda *args, call=call: call(*args)[0])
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
def _starter():
    """Hosts are forked from a process that has imported JAX, and so start in a moment."""
    context = multiprocessing.get_context("forkserver")
    # `import hostglobal` is lazy, so the modules that a host needs are named.
    ours = ["hostglobal.testing.worker", "hostglobal.sources", "hostglobal.loader.results.results"]
    context.set_forkserver_preload([*ours, "psutil", "pyarrow.parquet"])
    return context


def begin_life(folder, rng, lives, is_stopped):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts, seed = rng.randint(1, 3), rng.getrandbits(32)
    stop = rng.choice([signal.SIGKILL, signal.SIGSTOP]), rng.choice(OPERATIONS), rng.randrange(10)
    victim = rng.randrange(hosts) if is_stopped else None
    jobs = ((n, hosts, port, folder, seed, stop if n == victim else None) for n in range(hosts))
    lives.append(life := [_starter().Process(target=on_host, args=job) for job in jobs])
    for process in life:
        process.start()
    return life


def _is_frozen(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_alive() and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def _has_stopped(life):
    ended = [each.exitcode is not None for each in life]
    return all(ended) or any(_is_frozen(x) or x.exitcode == -signal.SIGKILL for x in life)


def _wait(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "a hang"
        time.sleep(0.01)


def rows_in(folder):
    files = [pyarrow.parquet.read_table(path) for path in Path(folder).glob("*.parquet")]
    rows = sorted((x["id"], x["name"], x["position"]) for file in files for x in file.to_pylist())
    assert len({row[0] for row in rows}) == len({row[2] for row in rows}) == len(rows), "a repeat"
    return rows


def _thaw_during(life, earlier, folder, more):
    """Once `life` has made so many `more` commits."""
    frozen = [each for old in earlier for each in old if _is_frozen(each)]
    wanted = len(list(folder.glob("_commits/*"))) + more
    _wait(lambda: not frozen or _has_stopped(life) or len([*folder.glob("_commits/*")]) >= wanted)
    for process in frozen:
        os.kill(process.pid, signal.SIGCONT)


def one_run(seed, folder):
    """It raises `AssertionError` if anything is wrong."""
    rng, lives = random.Random(seed), []
    try:
        for stopped in [True] * rng.randint(1, 2) + [False] * 4:
            life = begin_life(folder, rng, lives, stopped)
            _thaw_during(life, lives[:-1], folder, rng.randrange(4))
            _wait(functools.partial(_has_stopped, life))
            rows_in(folder)
            if not stopped and {each.exitcode for each in life} == {0}:
                break
        for life in (x for x in lives if -signal.SIGKILL not in [each.exitcode for each in x]):
            _wait(functools.partial(_has_stopped, life))
            assert {each.exitcode for each in life} <= {0, SUPERSEDED}, "an error"
    finally:
        for process in itertools.chain(*lives):
            process.kill()
            process.join()
    good = [number for number in range(COUNT) if not is_bad(number)]
    assert [row[:2] for row in rows_in(folder)] == [(n, f"#{n}") for n in good], "wrong rows"
    summary = {"rows": len(good), "lost_rows": COUNT - len(good)}
    assert json.loads((folder / "_SUCCESS").read_text()) == summary, "a wrong count"
    return sum(life[0].exitcode == SUPERSEDED for life in lives)


def run(runs=200, first_seed=0):
    failures, stops, superseded = [], collections.Counter(), 0
    for seed in range(first_seed, first_seed + runs):
        with tempfile.TemporaryDirectory() as root:
            try:
                superseded += one_run(seed, Path(root, "out"))
            except (AssertionError, FileNotFoundError) as error:
                failures.append(
                    f"seed {seed}: {error}\n{Path(root, 'out.log').read_text()[-1500:]}"
                )
                print(failures[-1], flush=True)
            with contextlib.suppress(FileNotFoundError):
                stops.update(Path(root, "out.stops").read_text().splitlines())
    found = {"runs": runs, "stops": dict(sorted(stops.items())), "superseded jobs": superseded}
    return found | {"failures": failures, "passed": not failures}


if __name__ == "__main__":
    first_seed, runs = [*map(int, sys.argv[1:]), None, None][:2]
    print(json.dumps(run(runs or 200, first_seed or 0), indent=1))
