"""A loader that nobody closed, whose parts the collector may finalize in any order."""

import psutil

import hostglobal as hg
from tests.helpers import make_mesh


def test_no_descriptor_is_closed_twice():
    loader = hg.Loader(list(range(8)), batch_size=8, mesh=make_mesh(), workers=1, prefetch=0)
    (worker,) = loader._feed.parallel._workers._workers.values()
    worker._lifeline[0].__del__()
    loader.close()
    assert not psutil.pid_exists(worker._process.pid)
