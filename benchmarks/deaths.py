"""How long one host lasts when the other raises, is killed or is frozen, with no launcher."""

import concurrent.futures
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time

TIMEOUT = 10
TOGETHER = "an exception under fail_together"


def host(address, me, victim, fate, where):
    import jax
    import numpy as np

    import hostglobal as hg
    from hostglobal.base import _jax

    jax.config.update("jax_platforms", "cpu")
    _jax.keep_cpu_collectives_on_loopback()
    jax.distributed.initialize(
        address, 2, int(me), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = hg.make_mesh({"data": -1})
    batches = hg.GlobalIterator(itertools.repeat(np.ones(2)), mesh=mesh, timeout=TIMEOUT)
    try:
        with hg.fail_together() if fate == TOGETHER else contextlib.nullcontext():
            for step, batch in enumerate(batches):
                if step == 5 and me == victim:
                    time.sleep(1)  # so that the other host is already waiting
                    print("at", time.time(), flush=True)
                    assert fate.startswith("SIG"), "the loop body fails on this host alone"
                    os.kill(os.getpid(), signal.Signals[fate])
                if where == "a collective":
                    float(batch.sum())
    except Exception as error:
        print("at", time.time(), type(error).__name__, flush=True)
        raise


def scenario(delay, victim, fate, where):
    time.sleep(delay)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.deaths", address, str(me), str(victim), fate, where],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for me in (0, 1)
    ]
    try:
        start = float(next(line for line in hosts[victim].stdout if line[:3] == "at ").split()[1])
        output = hosts[1 - victim].communicate(timeout=400)[0]
        ended = time.time() - start
    finally:
        for process in hosts:
            process.kill()
            process.wait()
    raised = [line.split()[1:] for line in output.splitlines() if line[:3] == "at "]
    return {
        "victim": victim,
        "fate": fate,
        "survivor is in": where,
        "raises": [(name, round(float(at) - start, 1)) for at, name in raised],
        "ends after seconds": round(ended, 1),
        "exit code": hosts[1 - victim].returncode,
    }


def run():
    cases = list(itertools.product((1, 0), ("SIGKILL", "SIGSTOP"), ("next()", "a collective")))
    cases.insert(0, (1, "an exception", "a collective"))
    cases += itertools.product((1, 0), [TOGETHER], ("next()", "a collective"))
    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:  # they mostly wait
        found = list(pool.map(lambda i: scenario(4 * i, *cases[i]), range(len(cases))))
    in_time = all(c["ends after seconds"] < 5 for c in found if c["fate"] == TOGETHER)
    passed = in_time and all(c["exit code"] for c in found)
    return {"timeout": TIMEOUT, "cases": found, "passed": passed}


if __name__ == "__main__":
    host(*sys.argv[1:])
