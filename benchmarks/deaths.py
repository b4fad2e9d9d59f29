"""How long one host lasts when the other raises, is killed or is frozen, with no launcher.

Each host is this module, run as a program. It prints `at TIME` as it meets its fate, and
`at TIME ERROR` if it raises.
"""

import concurrent.futures
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

from tests.real_hosts import coordinator_port

TIMEOUT = 10
TOGETHER = "an exception under fail_together"


def host(address, me, victim, fate, where):
    """One host's program. The victim meets its `fate` while the other host waits in `where`."""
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
    block = hg.fail_together if fate == TOGETHER else contextlib.nullcontext
    try:
        with block():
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


def reports_in(lines):
    """Yields the words after `at` of each line that a host has printed so."""
    for line in lines:
        if line.startswith("at "):
            yield line.split()[1:]


def scenario(delay, victim, fate, where):
    """Starts two hosts after `delay` seconds, and reports on the survivor's end."""
    time.sleep(delay)
    address = f"127.0.0.1:{coordinator_port()}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.deaths", address, str(me), str(victim), fate, where],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for me in (0, 1)
    ]
    survivor = hosts[1 - victim]
    try:
        first_report = next(reports_in(hosts[victim].stdout))
        start = float(first_report[0])
        output, _ = survivor.communicate(timeout=400)
        ended = time.time() - start
    finally:
        for process in hosts:
            process.kill()
            process.wait()
    raised = reports_in(output.splitlines())
    return {
        "victim": victim,
        "fate": fate,
        "survivor is in": where,
        "raises": [(name, round(float(moment) - start, 1)) for moment, name in raised],
        "ends after seconds": round(ended, 1),
        "exit code": survivor.returncode,
    }


def run():
    victims = (1, 0)  # host 0 is also the coordinator
    places = ("next()", "a collective")
    cases = [
        (1, "an exception", "a collective"),
        *itertools.product(victims, ("SIGKILL", "SIGSTOP"), places),
        *itertools.product(victims, [TOGETHER], places),
    ]
    # They mostly wait, so they run at once. Only their starts are kept apart.
    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:
        jobs = [pool.submit(scenario, 4 * number, *case) for number, case in enumerate(cases)]
    reports = [job.result() for job in jobs]

    together = [report for report in reports if report["fate"] == TOGETHER]
    end_in_time = all(report["ends after seconds"] < 5 for report in together)
    all_fail = all(report["exit code"] for report in reports)
    return {"timeout": TIMEOUT, "cases": reports, "passed": end_in_time and all_fail}


if __name__ == "__main__":
    host(*sys.argv[1:])
