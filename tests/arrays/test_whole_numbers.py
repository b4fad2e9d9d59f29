"""Whole numbers that are stored as float64 are not rounded on their way to a device."""

import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import make_mesh

IDS = np.float64([20000001, 20000003])


def in_halves(values, mesh):
    pairs = [((slice(0, 1),), values[:1]), ((slice(1, 2),), values[1:])]
    return hg.from_shards(pairs, shape=values.shape, mesh=mesh)


WAYS_IN = {
    "one batch": lambda values, mesh: hg.host_to_global_array(values, mesh=mesh),
    "a list": lambda values, mesh: hg.host_to_global_array(list(values), mesh=mesh),
    "an iterator": lambda values, mesh: next(hg.GlobalIterator([values], mesh=mesh)),
    "a loader": lambda values, mesh: next(hg.Loader(values, batch_size=2, mesh=mesh)),
    "scatter": lambda values, mesh: hg.scatter_from_host(values, mesh=mesh),
    "shards": in_halves,
}


@pytest.mark.parametrize("lift", WAYS_IN.values(), ids=WAYS_IN)
def test_ids_are_refused_and_each_piece_of_advice_works(lift):
    mesh = make_mesh(data=2)
    with pytest.raises(hg.DtypeError, match=r"20000001.*20000000.*np.int32.*np.float32"):
        lift(IDS, mesh)
    assert lift(IDS.astype(np.int32), mesh).tolist() == [20000001, 20000003]
    assert lift(IDS.astype(np.float32), mesh).tolist() == [20000000, 20000004]
    with jax.enable_x64(True):
        assert lift(IDS, mesh).tolist() == [20000001, 20000003]
    assert lift(np.float64([20000001, 0.5]), mesh).tolist() == [20000000, 0.5]


def test_times_with_fractions_are_refused_and_large_measurements_are_not():
    def lift(values):
        return hg.host_to_global_array(values, mesh=make_mesh(data=2))

    times = 1.7e9 + 0.25 + 10 * np.arange(8)
    with pytest.raises(hg.DtypeError, match=r"1700000000.25 and 1700000010.25.*subtract an offset"):
        lift(times)
    assert lift(times - 1.7e9).tolist() == [0.25 + 10 * i for i in range(8)]
    prices = np.random.default_rng(0).uniform(1e8, 1e9, 512)
    assert lift(prices).tolist() == prices.astype(np.float32).tolist()


@pytest.mark.parametrize(
    "values", [[1700000001, 1700000002], [np.nan, 20000001], [-(2**24) - 1, 0], [1.7e12 + 1, 0]]
)
def test_times_and_ids_with_gaps_are_refused(values):
    with pytest.raises(hg.DtypeError, match="whole numbers"):
        hg.host_to_global_array(np.float64(values), mesh=make_mesh(data=1))


@pytest.mark.parametrize(
    "values", [[2**24, 3], [-1e9, 0], [1e30, 20000001], [0.5, 20000001], [np.nan, np.inf], []]
)
def test_other_floats_round_as_usual(values):
    lifted = hg.host_to_global_array(np.float64(values), mesh=make_mesh(data=1))
    np.testing.assert_array_equal(lifted, np.float32(values))


def test_a_stream_judges_only_its_first_batch():
    mesh = make_mesh(data=2)
    loader = hg.Loader(np.float64([0.5, 1, *IDS]), batch_size=2, mesh=mesh)
    assert len(list(loader)) == 2
    loader.seek(1)
    assert next(loader).tolist() == [20000000, 20000004]

    refused = hg.GlobalIterator([IDS], mesh=mesh)
    for _ in range(2):
        with pytest.raises(hg.DtypeError, match="whole numbers"):
            next(refused)
        refused.reset()
