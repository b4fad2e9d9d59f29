"""Stages with caps and carried rounding, and the inverse of every order."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import BlockOrder, Order

ONE = 2**32  # an example, as a debt
WEIGHTS = st.dictionaries(st.integers(0, 4), st.integers(1, 9) | st.just(10**90), min_size=1)
SCHEDULES = st.builds(
    lambda first, later: dict(sorted(({0: first} | later).items())),
    WEIGHTS,
    st.dictionaries(st.integers(1, 60), WEIGHTS, max_size=6),
)
CAPS = st.dictionaries(st.integers(0, 4), st.integers(1, 25))


def turn(n, weights, debts):
    """The part that gives example n: each split gives its first half its share, and its debt."""
    if len(weights) == 1:
        return 0
    half = len(weights) // 2
    share = Fraction(sum(weights[:half]), sum(weights))
    lead = (sum(debts[:half]) - share * sum(debts)) / ONE
    before, after = (
        min(max(math.floor(i * share + lead + Fraction(1, 2)), 0), i) for i in (n, n + 1)
    )
    if after > before:
        return turn(before, weights[:half], debts[:half])
    return half + turn(n - before, weights[half:], debts[half:])


def shared(amount, weights):
    if len(weights) == 1:
        return [amount]
    half = len(weights) // 2
    first = amount * sum(weights[:half]) // sum(weights)
    return shared(first, weights[:half]) + shared(amount - first, weights[half:])


def restated(schedule, caps, exact, length):
    """The part at each position, one at a time."""
    stream = []
    resting = set()
    debts = [0] * 5
    start = 0
    now = {}

    def begin(weights):
        nonlocal start, now
        given = stream[start:]
        for part, due in zip(now, shared(len(given) * ONE, list(now.values())) if now else ()):
            debts[part] += due - given.count(part) * ONE
        start = len(stream)
        now = {p: weights[p] for p in sorted(weights) if p not in resting}

    while len(stream) < length:
        if len(stream) in schedule:
            begin(schedule[len(stream)])
            debts[:] = debts if exact else [0] * 5
        while now:
            mean = sum(debts[part] for part in now) // len(now)
            owed = [debts[part] - mean for part in now]
            part = list(now)[turn(len(stream) - start, list(now.values()), owed)]
            if stream.count(part) != caps.get(part):
                break
            resting.add(part)
            begin(now)
        else:
            break
        stream.append(part)
    return stream


@settings(max_examples=150)
@given(SCHEDULES, CAPS, st.booleans())
def test_stages_follow_their_restatement_both_ways(schedule, caps, exact):
    if exact or caps:  # debts are kept to 32 bits, of shares that are kept to 132
        schedule = {at: {p: min(w, 1000) for p, w in x.items()} for at, x in schedule.items()}
    expected = restated(schedule, caps, exact, 90)
    stages = Stages(5, schedule, caps, exact)
    assert min(90 if stages.end is None else stages.end, 90) == len(expected)
    parts, places = stages.locate(np.arange(len(expected)))
    assert parts.tolist() == expected
    assert places.tolist() == [expected[:i].count(part) for i, part in enumerate(expected)]
    for stop in (0, len(expected) // 2, len(expected)):
        assert stages.counts(stop).tolist() == [expected[:stop].count(part) for part in range(5)]
    for part in range(5):
        own = [position for position, each in enumerate(expected) if each == part]
        assert stages.positions(part, np.arange(len(own))).tolist() == own
        if len(own) == caps.get(part):
            assert stages.exhausted_at[part] == own[-1] + 1


def test_the_orders_with_caps_and_carried_rounding_are_frozen():
    def parts(stages, count):
        return "".join(map(str, stages.locate(np.arange(count))[0]))

    schedule = {at: {0: 5 + at % 2, 1: 3, 2: 1} for at in range(0, 24, 3)}
    assert parts(Stages(3, schedule, exact=True), 24) == "010201001010200101001020"
    assert parts(Stages(3, {0: {0: 5, 1: 3, 2: 2}}, {0: 4, 1: 7}), 24) == "010201021121211222222222"


@pytest.mark.parametrize(("count", "length"), [(3, 1), (3, 256), (40, 7), (40, 256)])
def test_carried_rounding_keeps_every_part_within_a_few_examples(count, length):
    rng = random.Random(count + length)
    schedule = {}
    due = np.zeros(count)
    for stage in range(300):
        parts = rng.sample(range(count), rng.randint(1, count))
        schedule[stage * length] = {part: rng.choice([1, 3, 40, 1000]) for part in parts}
    stages = Stages(count, schedule, exact=True)
    for start, weights in schedule.items():
        due[list(weights)] += np.array(list(weights.values())) * length / sum(weights.values())
        assert np.abs(stages.counts(start + length) - due).max() < 3


def test_parts_keep_their_ratios_while_many_others_reach_their_caps():
    weights = dict.fromkeys(range(60), 100) | {60: 1, 61: 99}
    stages = Stages(62, {0: weights}, {part: 1 + part for part in range(60)})
    rare, common = stages.counts(max(stages.exhausted_at.values()) + 300)[60:]
    assert abs(rare - common / 99) < 2


def test_an_order_is_inverted_far_into_a_huge_source():
    stages = Stages(2, {0: {0: 1, 1: 1}, 10**15 + 1: {0: 3, 1: Fraction(1, 7)}}, exact=True)
    order = Order([2**55 + 3, 2**50], [1, 2], stages)
    for position, part, _, index in zip(*order.locate(np.array([5, 10**15 + 9, 2**58 + 22]))):
        found = order.find(part, np.array([index]), 2**59)
        assert position in found
        assert (order.locate(found).indices == index).all()


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 9) | st.just(1100), min_size=1, max_size=5),
    st.sampled_from(["none", "perfect", 1, 4, 64]),
    st.randoms(),
)
def test_find_gives_the_positions_that_locate_gives_those_indices(sizes, shuffle, rng):
    stages = Stages(2, {0: {0: 3, 1: 1}, 17: {0: 1}})
    blocks = [np.array(sizes), np.array([5])]
    if isinstance(shuffle, int):
        order = BlockOrder(blocks, [7, 8], shuffle, stages)
    else:
        order = Order([sum(sizes), 5], [7, 8] if shuffle == "perfect" else None, stages)
    stop = rng.randint(0, 3 * sum(sizes))
    wanted = rng.sample(range(sum(sizes)), len(sizes))
    _, parts, _, indices = order.locate(np.arange(stop))
    expected = np.flatnonzero((parts == 0) & np.isin(indices, wanted))
    assert sorted(order.find(0, np.array(wanted), stop)) == expected.tolist()
