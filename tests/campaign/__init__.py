"""Seeded runs on four real hosts: with faults, alone and in pairs, and healthy ones just as odd.

Every batch is held against numpy on the whole data, on each device and through a jitted collective.

Six modules each make one sort of run: iterators, loaders, ragged, views, steering and waves. Each
has `FAULTS`, its kinds of fault with the errors that they must cause, and `run(trial, kind)`, which
returns an *outcome*: `AS_EXPECTED`, or text that says what went wrong. They share trial.py.

Two campaigns of their own kill hosts: interruptions.py while they write `Results`, and
killed_builds.py while they build a wave.

The report lists the seed of every run that fails. To repeat one, from the repository's root:

    python -m tests.campaign SEED [--healthy] [--times N]

A seed fixes everything but the timing, so a race may take many runs to show again.
"""

import collections
import itertools
import logging
import os
import tempfile
from pathlib import Path

import hostglobal as hg
from tests.campaign import iterators, loaders, ragged, steering, views, waves
from tests.campaign.trial import AS_EXPECTED, HOSTS, Trial, worst_of

# The first fault of each faulty run goes round this list.
MODULES = (iterators, loaders, ragged, views, steering, waves)
KINDS = [(module, kind) for module in MODULES for kind in module.FAULTS]


def on_host(plans, folder):
    """Makes each run, and returns its outcome, traits and endings on this host."""
    logging.getLogger("hostglobal").setLevel(logging.ERROR)
    records = []
    for number, (seed, faulty) in enumerate(plans):
        module, kind = KINDS[seed % len(KINDS)]
        trial = Trial(seed, Path(folder, str(number)))
        trial.folder.mkdir(exist_ok=True)
        outcome = module.run(trial, kind if faulty else None)
        records.append((outcome, trial.traits, trial.endings))
        if outcome != AS_EXPECTED:  # print it now, in case a later run ends the hosts
            print(f"seed {seed}, {faulty=}: {outcome}", flush=True)
    return records


def judge(outcomes_by_host, endings_by_host):
    """One run's outcome: the worst of its hosts', who must also have stopped at the same steps."""
    worst = worst_of(outcomes_by_host)
    stops = collections.defaultdict(set)
    for endings in endings_by_host:
        for phase, steps in endings:
            stops[phase].add(steps)
    if worst == AS_EXPECTED and any(len(steps) > 1 for steps in stops.values()):
        return f"hosts a step apart: {dict(stops)}"
    return worst


def run(runs=2000, first_seed=0, run_hosts=hg.testing.run_hosts, modules=MODULES):
    """`runs` with a fault and as many without, from the seeds that belong to `modules`.

    A hang inside a collective would end it with `run_hosts`'s timeout.
    """
    seeds = (seed for seed in itertools.count(first_seed) if KINDS[seed % len(KINDS)][0] in modules)
    plans = [(next(seeds), number < runs) for number in range(2 * runs)]
    return run_plans(plans, 240 + 10 * runs, run_hosts)


def run_plans(plans, timeout, run_hosts=hg.testing.run_hosts):
    """The report on `plans`, each of which is a seed and whether to inject a fault."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            records_by_host = run_hosts(on_host, hosts=HOSTS, args=(plans, folder), timeout=timeout)
        except Exception as error:
            begun = plans[: len(os.listdir(folder))]  # a host with no part in a run goes ahead
            error.add_note(f"The last runs to begin, as (seed, faulty): {begun[-2:]}")
            raise
    return report_of(plans, records_by_host)


def report_of(plans, records_by_host):
    """Counts the runs' outcomes and traits, and lists every failure."""
    tallies = {"faulty": collections.Counter(), "healthy": collections.Counter()}
    failing_seeds = {"faulty": [], "healthy": []}
    trait_counts = collections.Counter()
    failures = []
    for (seed, faulty), records in zip(plans, zip(*records_by_host)):
        outcomes_by_host, traits_by_host, endings_by_host = zip(*records)
        outcome = judge(outcomes_by_host, endings_by_host)
        traits = set().union(*traits_by_host)
        sort = "faulty" if faulty else "healthy"
        headline, _, _ = outcome.partition(":")
        tallies[sort][headline] += 1
        trait_counts.update(traits)
        if outcome != AS_EXPECTED:
            failing_seeds[sort].append(seed)
            failures.append(f"seed {seed}, {sorted(traits)}: {outcome}")
    return {
        "faulty": dict(tallies["faulty"]),
        "healthy": dict(tallies["healthy"]),
        "failing seeds": failing_seeds,
        "runs with": dict(sorted(trait_counts.items())),
        "failures": failures,
        "passed": not failures,
    }
