"""What a stream's threads take from the caller, and when they end."""

import gc
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import eventually, make_mesh


def named(name):
    return [thread for thread in threading.enumerate() if thread.name.endswith(f"-{name}")]


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("read_inside", [False, True])
def test_the_callers_x64_and_default_device_reach_the_iterator(prefetch, read_inside):
    def batches():
        made = jnp.asarray(np.int64([2**40 + 1]))
        devices.append(made.device)
        yield made

    devices = []
    with jax.enable_x64(True), jax.default_device(jax.devices()[3]):
        stream = hg.GlobalIterator(batches(), mesh=make_mesh(data=1), prefetch=prefetch)
        batch = next(stream) if read_inside else None
    assert np.asarray(next(stream) if batch is None else batch).tolist() == [2**40 + 1]
    assert devices == [jax.devices()[3]]


def test_x64_reaches_a_transform_on_every_read_thread():
    options = {"batch_size": 4, "mesh": make_mesh(data=1), "read_threads": 4}
    with jax.enable_x64(True):
        source = np.arange(4) + 2**40
        (batch,) = hg.Loader(source, transform=lambda x, _: jnp.asarray(x), **options)
    assert np.asarray(batch).tolist() == source.tolist()


@pytest.mark.parametrize("kind", ["transform", "source", "generator"])
def test_a_stream_that_leads_back_to_its_owner_ends_with_it(kind):
    class Trainer:
        def __init__(self):
            options = {"mesh": make_mesh(data=2), "name": f"owned-{kind}"}
            if kind == "generator":
                self.stream = hg.GlobalIterator(self.batches(), **options)
            else:
                source = self if kind == "source" else range(8)
                transform = self.augment if kind == "transform" else None
                options |= {"batch_size": 2, "epochs": None, "transform": transform}
                self.stream = hg.Loader(source, **options)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index

        def augment(self, example, rng):
            return example

        def batches(self):
            while True:
                yield np.ones(2)

    next(Trainer().stream)
    eventually(lambda: gc.collect() is not None and not named(f"owned-{kind}"), seconds=5)


def test_no_reader_is_still_at_work_after_close_or_an_error():
    def slow(example, rng):
        if example == fails_at:
            raise OSError("bad")
        busy.add(example)
        time.sleep(0.1)
        busy.remove(example)
        return example

    options = {"batch_size": 2, "mesh": make_mesh(data=2), "transform": slow, "read_threads": 2}
    busy = set()
    fails_at = None
    with hg.Loader(range(8), name="joined", **options) as loader:
        next(loader)
        eventually(lambda: busy)
    assert not busy
    assert not named("joined")
    fails_at = 0
    with pytest.raises(OSError, match="bad"):
        next(hg.Loader(range(8), **options))
    assert not busy
