"""A pytest plugin. Turn it on with `pytest_plugins = ["hostglobal.testing.plugin"]`.

Starting hosts takes far longer than most tests. So the `run_hosts` fixture keeps a cluster running
for each number of hosts and devices, and ends the least recently used when there are too many.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from hostglobal.testing.functions import TIMEOUT, function_job, results
from hostglobal.testing.processes import Hosts

_MOST_CLUSTERS = 6


@pytest.fixture(scope="session")
def run_hosts() -> Iterator[Callable[..., list[Any]]]:
    """`hg.testing.run_hosts`, on hosts that tests share. A failure replaces them."""
    clusters: dict[tuple[int, int], Hosts] = {}  # the most recently used comes last

    def run(
        fn: Callable[..., Any],
        *,
        hosts: int = 2,
        devices: int = 1,
        args: Sequence[Any] = (),
        timeout: float | None = TIMEOUT,
    ) -> list[Any]:
        job = function_job(fn, args)
        cluster = clusters.pop((hosts, devices), None)
        if cluster is None or not cluster.running:
            cluster = Hosts(hosts, devices)
        if len(clusters) >= _MOST_CLUSTERS:
            least_recent = next(iter(clusters))
            clusters.pop(least_recent).close()
        clusters[hosts, devices] = cluster
        answers = cluster.run(job, timeout, last=False)
        return results(answers)

    yield run
    for cluster in clusters.values():
        cluster.close()
