"""Seeded runs on four real hosts: with faults, alone and in pairs, and healthy ones just as odd.

Every batch is held against numpy on the whole data, on each device and through a jitted collective.

The report lists the seed of every run that fails. To repeat one, from the repository's root:

    python -m tests.campaign SEED [--healthy] [--times N]

A seed fixes everything but the timing, so a race may take many runs to show again.
"""

import collections
import logging
import os
import tempfile
from pathlib import Path

import hostglobal as hg
from tests.campaign import iterators, loaders, ragged, views
from tests.campaign.trial import AS_EXPECTED, HOSTS, Trial

# The first fault of each faulty run goes round this list.
KINDS = [(each, kind) for each in (iterators, loaders, ragged, views) for kind in each.FAULTS]


def on_host(plans, folder):
    """Runs each of `plans`, which is a seed and whether to inject a fault."""
    logging.getLogger("hostglobal").setLevel(logging.ERROR)
    found = []
    for number, (seed, faulty) in enumerate(plans):
        module, kind = KINDS[seed % len(KINDS)]
        trial = Trial(seed, Path(folder, str(number)))
        trial.folder.mkdir(exist_ok=True)
        found.append((module.run(trial, kind if faulty else None), trial.traits, trial.endings))
        if (outcome := found[-1][0]) != AS_EXPECTED:  # now, in case a later run ends the hosts
            print(f"seed {seed}, {faulty=}: {outcome}", flush=True)
    return found


def judge(by_host):
    """One run's outcome: the worst of its hosts', who must also have stopped at the same steps."""
    outcomes, _, endings = zip(*by_host)
    worst = max(outcomes, key=lambda text: text != AS_EXPECTED)
    stops = collections.defaultdict(set)
    for phase, steps in (ending for each in endings for ending in each):
        stops[phase].add(steps)
    if worst == AS_EXPECTED and any(len(steps) > 1 for steps in stops.values()):
        return f"hosts a step apart: {dict(stops)}"
    return worst


def run(runs=2000, first_seed=0, run_hosts=hg.testing.run_hosts):
    """`runs` of each sort. A hang inside a collective would end it with `run_hosts`'s timeout."""
    plans = [(first_seed + i, i < runs) for i in range(2 * runs)]
    return run_plans(plans, 240 + 2 * runs, run_hosts)


def run_plans(plans, timeout, run_hosts=hg.testing.run_hosts):
    """The report on `plans`, each of which is a seed and whether to inject a fault."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"hosts": HOSTS, "args": (plans, folder), "timeout": timeout}
        try:
            found = list(zip(*run_hosts(on_host, **options)))
        except Exception as error:
            begun = plans[: len(os.listdir(folder))]  # a host with no part in a run goes ahead
            error.add_note(f"The last runs to begin, as (seed, faulty): {begun[-2:]}")
            raise
    outcomes = [judge(each) for each in found]
    traits = [set().union(*(traits for _, traits, _ in each)) for each in found]
    failures = [
        f"seed {seed}, {sorted(had)}: {outcome}"
        for (seed, _), outcome, had in zip(plans, outcomes, traits)
        if outcome != AS_EXPECTED
    ]

    def of_sort(faulty):
        return [(seed, x) for (seed, sort), x in zip(plans, outcomes) if sort == faulty]

    def tally(faulty):
        return dict(collections.Counter(x.partition(":")[0] for _, x in of_sort(faulty)))

    def failing(faulty):
        return [seed for seed, x in of_sort(faulty) if x != AS_EXPECTED]

    return {
        "faulty": tally(True),
        "healthy": tally(False),
        "failing seeds": {"faulty": failing(True), "healthy": failing(False)},
        "runs with": dict(sorted(collections.Counter(t for each in traits for t in each).items())),
        "failures": failures,
        "passed": not failures,
    }
