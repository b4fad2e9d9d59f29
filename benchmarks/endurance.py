"""Agreement over many steps, and among many hosts."""

import itertools
import sys
import threading
import time

import jax
import numpy as np

import hostglobal as hg
from benchmarks.timing import all_devices, resident_mib
from hostglobal.base._jax import coordinator_client
from hostglobal.stream.agreement.contents import is_sampled
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.reports import StepReport
from hostglobal.stream.agreement.rounds import Rounds


def usage():
    """What would grow, if anything leaked."""
    keys = len(coordinator_client().key_value_dir_get("hostglobal"))
    return {
        "resident MiB": round(resident_mib(), 1),
        "keys": keys,
        "threads": threading.active_count(),
    }


def growth(samples_by_host):
    """From the first of each host's ten samples to the last. Host 0 is also the coordinator."""
    hosts = []
    grown = []
    for samples in samples_by_host:
        series = {name: [sample[name] for sample in samples] for name in samples[0]}
        hosts.append(series)
        grown.append(round(series["resident MiB"][-1] - series["resident MiB"][0], 1))
    return {"hosts": hosts, "growth MiB": grown, "passed": max(grown) < 5}


def soak_on_host(steps):
    def batches():
        for step in itertools.count():
            period, step_in_period = divmod(step, 5000)
            if step_in_period == 2500 and period % 2 == jax.process_index():
                time.sleep(0.7)  # long enough for the other host's blocking get to time out
            yield {"x": np.full((2, 8), step + jax.process_index()), "step": step}

    samples = []
    partition = {"x": "full", "step": "replicated"}
    with hg.GlobalIterator(batches(), mesh=all_devices(), partition=partition) as stream:
        for step in range(1, steps + 1):
            next(stream)
            if step % (steps // 10) == 0:
                samples.append(usage())
    return samples


def soak(steps=100_000):
    by_host = hg.testing.run_hosts(soak_on_host, hosts=2, args=(steps,), timeout=1200)
    return {"steps": steps} | growth(by_host)


def churn(iterators=5000):
    """Iterators that are dropped after one step, with no `close`."""

    def host():
        samples = []
        for i in range(1, iterators + 1):
            batches = itertools.repeat(np.ones((2, 4096), np.float32))
            next(hg.GlobalIterator(batches, mesh=all_devices(), prefetch=i % 3))
            if i % (iterators // 10) == 0:
                samples.append(usage())
        return samples

    by_host = hg.testing.run_hosts(host, hosts=2, timeout=1200)
    return {"iterators": iterators} | growth(by_host)


def report_of(host, step):
    """A healthy step, of a host that has one replica."""
    digests = (("x", host // 2, f"{step:016}"),) if is_sampled(step) else ()
    return StepReport("batch", "0" * 16, replica_digests=digests)


def steps_a_second(hosts, ready, rounds):
    """Each host is a thread that runs the real protocol, with `ready` steps in every round."""
    round_ends = []

    def simulate(host):
        store = Rounds(lambda _: f"simulated/{ready}", 0, host, range(hosts), timeout=600)
        agreement = Member(store, host, step=0, settings={"check": "sampled"}, remainder=None)
        for _ in range(rounds + 1):
            steps = range(agreement.step, agreement.step + ready)
            verdict = agreement.offer([report_of(host, step) for step in steps])
            while verdict is None:
                time.sleep(agreement.pause(0))
                verdict = agreement.poll()
            assert verdict.actions == "d" * ready, verdict
            if host == 0:
                round_ends.append(time.perf_counter())
        agreement.leave()

    threads = [threading.Thread(target=simulate, args=(host,)) for host in range(hosts)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return round(rounds * ready / (round_ends[rounds] - round_ends[0]), 1)


def crowd(hosts=1000):
    """One process is the coordinator; the other has all the hosts, on one connection."""

    def process():
        # By default, each thread that wants the GIL wakes every 5 ms to ask for it. With a thousand
        # of them, that takes more time than the protocol, and real hosts do not share a GIL.
        sys.setswitchinterval(10)
        if jax.process_index() == 1:
            return {ready: steps_a_second(hosts, ready, rounds=24) for ready in (1, 8, 16, 32, 64)}

    _, rates = hg.testing.run_hosts(process, hosts=2, timeout=280)
    return {
        "hosts": hosts,
        "steps a second, by steps a round": rates,
        "passed": max(rates.values()) >= 30,
    }
