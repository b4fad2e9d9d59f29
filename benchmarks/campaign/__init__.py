"""Seeded runs on four real hosts: with faults, alone and in pairs, and healthy ones just as odd.

Every batch is held against numpy on the whole data, on each device and through a jitted collective.
"""

import collections
import logging
import tempfile
from pathlib import Path

import hostglobal as hg
from benchmarks.campaign import iterators, loaders, ragged
from benchmarks.campaign.trial import AS_EXPECTED, HOSTS, Trial

# The first fault of each faulty run goes round this list.
KINDS = [(module, kind) for module in (iterators, loaders, ragged) for kind in module.FAULTS]


def on_host(plans, folder):
    logging.getLogger("hostglobal").setLevel(logging.ERROR)
    found = []
    for seed, faulty in plans:
        module, kind = KINDS[seed % len(KINDS)]
        trial = Trial(seed, Path(folder))
        found.append((module.run(trial, kind if faulty else None), trial.traits, trial.endings))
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
    with tempfile.TemporaryDirectory() as folder:
        options = {"hosts": HOSTS, "args": (plans, folder), "timeout": 240 + 2 * runs}
        found = list(zip(*run_hosts(on_host, **options)))
    outcomes = [judge(each) for each in found]
    traits = [set().union(*(traits for _, traits, _ in each)) for each in found]
    failures = [
        f"seed {seed}, {sorted(had)}: {outcome}"
        for (seed, _), outcome, had in zip(plans, outcomes, traits)
        if outcome != AS_EXPECTED
    ]

    def tally(outcomes):
        return dict(collections.Counter(outcome.partition(":")[0] for outcome in outcomes))

    return {
        "faulty": tally(outcomes[:runs]),
        "healthy": tally(outcomes[runs:]),
        "runs with": dict(sorted(collections.Counter(t for each in traits for t in each).items())),
        "failures": failures[:20],
        "passed": not failures,
    }
