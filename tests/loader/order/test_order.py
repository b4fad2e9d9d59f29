"""The permutation and the mix. The frozen values are part of what saved states mean."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostglobal.base.permutations import derive_key, example_rng
from hostglobal.loader.order.interleaving import Interleaving
from hostglobal.loader.order.positions import Order
from tests.loader.order import oracle


def shuffled(positions, length, key):
    return Order([length], [key]).locate(positions).indices


def interleave(positions, weights):
    return Interleaving(weights).locate(positions)


def epochs_of(length, epochs, seed=0):
    positions = np.arange(length * epochs)
    return shuffled(positions, length, derive_key(seed, "order")).reshape(epochs, length)


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (10, [6, 4, 3, 9, 3, 8]),
        (1024, [155, 323, 932, 195, 33, 170]),
        (1025, [347, 878, 91, 248, 978, 961]),
        (
            2**40,
            [375182074734, 381090078426, 249329545838, 399131839815, 566099753556, 197225476575],
        ),
    ],
)
def test_the_order_is_frozen(length, expected):
    positions = np.array([0, 1, 2, 3, length, length + 1])
    assert shuffled(positions, length, derive_key(0, "order")).tolist() == expected


def test_a_transforms_generator_is_frozen():
    key = derive_key(0, "transform")
    raw = example_rng(key, 5).bit_generator.random_raw(2).tolist()
    assert raw == [3004065153147827698, 18183454618816518100]
    rng = example_rng(key, 5)
    assert (rng.integers(1000), rng.random()) == (185, 0.9857270500506223)
    assert rng.normal() == pytest.approx(-0.11000603596296356, abs=1e-15)


def test_the_mix_is_frozen():
    parts, places = interleave(np.arange(10), [5, 3, 2])
    assert parts.tolist() == [0, 1, 0, 2, 0, 1, 0, 2, 0, 1]
    assert places.tolist() == [0, 0, 1, 0, 2, 1, 3, 1, 4, 2]


@given(st.integers(1, 40) | st.integers(1000, 5000), st.integers(0, 2**70))
def test_every_epoch_is_a_permutation_with_random_access(length, seed):
    order = epochs_of(length, 3, seed)
    assert (np.sort(order) == np.arange(length)).all()
    some = np.random.default_rng(0).integers(3 * length, size=5)
    assert (shuffled(some, length, derive_key(seed, "order")) == order.ravel()[some]).all()


def test_a_huge_source_gets_distinct_indices_from_all_over_it():
    length = 2**40 - 3
    indices = shuffled(np.arange(100_000) + 7 * length, length, derive_key(1, "order"))
    assert len(np.unique(indices)) == 100_000
    assert np.abs(np.bincount(indices * 10 // length) - 10_000).max() < 400


def test_no_two_seeds_and_epochs_share_an_order():
    orders = np.concatenate([epochs_of(2000, 10, seed) for seed in range(10)])
    agreement = (orders[:, None] == orders).sum(-1) - 2000 * np.eye(100)
    assert agreement.max() < 12  # Poisson with mean 1


def chi_square(values, bins):
    """Per degree of freedom, so about 1 for uniform values."""
    counts = np.bincount(values.ravel(), minlength=bins)
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum() / (bins - 1)


def measures(orders):
    length = orders.shape[1]
    labels = orders * 10 // length  # data sorted by label
    batches = labels[:, : length // 50 * 50].reshape(-1, 50)
    return {
        "position bias": chi_square(
            np.arange(length) * 25 // length * 25 + orders * 25 // length, 625
        ),
        "first places": chi_square(np.arange(25) * 25 + orders[:, :25] * 25 // length, 625),
        "neighbours": chi_square((np.diff(orders) % length - 1), length - 1),
        "class balance": np.var([(batches == label).sum(1) for label in range(10)]) / 4.5,
    }


@pytest.mark.parametrize("length", [500, 1050, 5000])
def test_it_shuffles_as_well_as_numpy(length):
    rng = np.random.default_rng(0)
    theirs = measures(np.stack([rng.permutation(length) for _ in range(400)]))
    ours = measures(epochs_of(length, 400))
    assert ours == pytest.approx(theirs, abs=0.25)
    assert ours["class balance"] == pytest.approx(theirs["class balance"], abs=0.03)
    stride = measures((np.arange(length) * 11 + np.arange(400)[:, None]) % length)
    assert stride != pytest.approx(theirs, abs=0.25)  # the measures can tell a bad shuffle


def test_every_order_of_four_records_is_equally_likely():
    _, which = np.unique(epochs_of(4, 24_000), axis=0, return_inverse=True)
    assert chi_square(which, 24) < 2


@given(
    st.lists(st.integers(1, 20) | st.integers(1, 10**18), min_size=1, max_size=8),
    st.sampled_from([0, 10**6, 10**15]),
)
def test_a_mix_takes_each_part_in_turn_and_never_drifts(weights, start):
    positions = np.arange(start, start + 200)
    parts, places = interleave(positions, weights)
    for part, weight in enumerate(weights):
        own = places[parts == part].tolist()
        assert np.diff(own).tolist() == [1] * (len(own) - 1)
        assert start or own[:1] in ([], [0])
        share = Fraction(weight, sum(weights))
        for position, place in zip(positions[parts == part].tolist(), own):
            assert abs(place - position * share) <= 1.5
        assert abs(len(own) - 200 * share) <= 3
    assert [x.tolist() for x in interleave(positions[77:78], weights)] == [
        [parts[77]],
        [places[77]],
    ]


@pytest.mark.parametrize("start", [0, 2**61])
@pytest.mark.parametrize(
    "weights",
    [
        [Fraction(1, 1000 + 7 * i * i) for i in range(300)],
        [1, 5],  # a share of exactly a half, again and again
        [10**40 - 1, 5 * 10**40 + 1],
        [10**40 + 1, 5 * 10**40 - 1],
    ],
    ids=["1/size", "ties", "just below ties", "just above ties"],
)
def test_weights_of_many_digits_interleave_exactly(weights, start):
    parts, places = interleave(np.arange(start, start + 30), weights)
    expected = [oracle.part_at(position, weights) for position in range(start, start + 30)]
    assert list(zip(parts.tolist(), places.tolist())) == expected
