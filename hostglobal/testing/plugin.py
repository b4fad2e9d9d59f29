"""A pytest plugin. Turn it on with `pytest_plugins = ["hostglobal.testing.plugin"]`."""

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
            clusters.pop(next(iter(clusters))).close()
        clusters[hosts, devices] = cluster
        return results(cluster.run(job, timeout, last=False))

    yield run
    for cluster in clusters.values():
        cluster.close()
