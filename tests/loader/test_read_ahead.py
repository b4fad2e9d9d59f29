"""Requests for a remote source's records go out some steps early, and each serves one step."""

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.dataset import Storage
from hostglobal.data.examples.containers import Columns
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root
from hostglobal.data.sources.source import Source
from hostglobal.loader.read_ahead import RANGE_STEPS_AHEAD
from tests.helpers import eventually, make_mesh, whole_of


class Remote(Root):
    """Four examples, each of which is its epoch. It notes the epoch of each request."""

    identity = Identity("remote")

    def __init__(self):
        super().__init__([Extent(4)], storage=Storage(remote_bytes=4))
        self.requested = []

    def fetch(self, indices, epochs):
        self.requested.append(int(epochs[0]))
        return Columns(epochs.astype(np.int32), len(indices))


def load(dataset, **options):
    return hg.Loader(Source(dataset), batch_size=4, mesh=make_mesh(data=2), **options)


@pytest.mark.parametrize("threads", [1, 3])
def test_each_step_is_requested_once_and_gets_its_own_answer(threads):
    dataset = Remote()
    batches = [whole_of(batch).tolist() for batch in load(dataset, epochs=20, read_threads=threads)]
    assert batches == [[epoch] * 4 for epoch in range(20)]
    assert sorted(dataset.requested) == list(range(20))


def test_requests_go_out_ahead_of_their_steps_and_a_seek_drops_them():
    dataset = Remote()
    loader = load(dataset, epochs=None, prefetch=0)
    next(loader)
    eventually(lambda: sorted(dataset.requested) == list(range(RANGE_STEPS_AHEAD + 1)))

    loader.seek(3)
    assert whole_of(next(loader)).tolist() == [3] * 4
    assert dataset.requested.count(3) == 2
