"""A transform must take its random numbers from its `rng`."""

import io
import os
import random
import threading

import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import logged, make_mesh


def load(transform, source=range(8), **options):
    mesh = make_mesh(data=1)
    return hg.Loader(source, mesh=mesh, batch_size=4, transform=transform, prefetch=0, **options)


def with_its_own_generator():
    generator = np.random.default_rng(0)
    return lambda i, rng: -1 - i if generator.random() < 0.5 else i


@pytest.fixture(autouse=True)
def seeded_global_generators():
    np.random.seed(0)
    random.seed(0)


@pytest.mark.parametrize(
    "transform",
    [
        lambda i, rng: {"id": i, "noise": np.random.rand(2)},
        lambda i, rng: i + random.random(),
        lambda i, rng: i + np.random.default_rng().random(),
        lambda i, rng: -1 if np.random.rand() < 0.01 else i,
        with_its_own_generator(),
    ],
    ids=["numpy", "python", "unseeded", "rarely", "a flip"],
)
def test_a_transform_that_draws_from_elsewhere_is_refused_unless_that_is_allowed(transform):
    with pytest.raises(hg.ConfigError, match='two results.*`rng`.*allow="random-transform"'):
        load(transform)
    with logged() as lines:
        assert len(list(load(transform, allow="random-transform"))) == 2
    assert not lines


def seeds_numpy(i, rng):
    np.random.seed(rng.integers(2**32))
    return np.random.rand()


def edits_in_place(example, rng):
    example["x"] += 1
    return example


class Noisy:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return random.random()


class Files(Noisy):
    def __getitem__(self, index):
        return io.BytesIO(bytes([index, 1]))


@pytest.mark.parametrize(
    ("transform", "source"),
    [
        (lambda i, rng: i + rng.random(), range(8)),
        (seeds_numpy, range(8)),
        (lambda i, rng: np.float32("nan"), range(8)),
        (edits_in_place, {"x": np.zeros((8, 2))}),
        (edits_in_place, [{"x": np.zeros(2)}] * 8),
        (lambda value, rng: 2 * value, Noisy()),
        (lambda file, rng: len(file.read()), Files()),
    ],
    ids=["rng", "seeded from rng", "nan", "edits columns", "edits a list", "noisy source", "files"],
)
def test_a_transform_that_repeats_passes_with_no_message(transform, source):
    with logged() as lines:
        assert len(list(load(transform, source))) == 2
    assert not lines


def test_with_workers_the_users_code_is_tried_in_a_worker():
    class OpensLazily:
        """As a class around an HDF5 file does. Once it is open, it cannot be pickled."""

        handle = None

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.handle = self.handle or threading.Lock()
            return index

    host = os.getpid()
    unused = np.random.default_rng(0)

    def transform(i, rng):
        assert unused and os.getpid() != host
        return i

    source = OpensLazily()
    with logged() as lines, load(transform, source, workers=1) as loader:
        assert next(loader).tolist() == [0, 1, 2, 3]
        assert loader.get_state()["fingerprint"]["parts"][0]["leaves"]
    assert source.handle is None
    assert not lines
    with pytest.raises(hg.ConfigError, match="two results"):
        load(with_its_own_generator(), workers=1)
