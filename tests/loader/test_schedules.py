"""Weights and batch sizes that change; and `step`, `seek` and `describe`."""

import ast
import itertools
import json
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostglobal as hg
from tests import writers
from tests.helpers import FIXTURES, check_resumes_exactly, make_mesh, outcome, whole_of

PARTS = {"a": np.arange(100), "b": np.arange(100, 200), "c": np.arange(200, 300)}


def load(source, batch_size=4, **options):
    options = {"mesh": make_mesh(data=1), "epochs": None, "prefetch": 0} | options
    return hg.Loader(source, batch_size=batch_size, **options)


def mixed(weights, names="ab", **options):
    return load(hg.Mix({name: PARTS[name] for name in names}, weights=weights), **options)


def take(loader, steps=None):
    return [batch.tolist() for batch in itertools.islice(loader, steps)]


def state_after(loader, steps):
    take(loader, steps)
    return json.loads(json.dumps(loader.get_state()))


def test_a_stage_added_at_the_states_position_goes_on_from_each_parts_count():
    state = state_after(mixed({"a": 1, "b": 1}), 2)
    loader = mixed({0: {"a": 1, "b": 1}, 8: {"a": 3, "b": 1}})
    loader.set_state(state)
    assert sorted(*take(loader, 1)) == [4, 5, 6, 104]


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.integers(1, 50), st.tuples(*[st.integers(0, 3)] * 3).filter(any), max_size=4
    ),
    st.dictionaries(st.integers(1, 60), st.integers(1, 9), max_size=3),
    st.booleans(),
)
def test_without_exact_stages_are_plain_mixes_whatever_the_batch_sizes(stages, sizes, shuffle):
    weights = {at: dict(zip("abc", each)) for at, each in ({0: (1, 2, 0)} | stages).items()}
    own = {
        name: iter(*take(mixed(None, name, batch_size=100, shuffle=shuffle), 1)) for name in "abc"
    }
    expected, ratios = [], None
    for position in range(90):
        given = weights.get(position)
        if given and ratios != (ratios := [w / max(given.values()) for w in given.values()]):
            positive = {name: weight for name, weight in given.items() if weight}
            turns = iter(*take(mixed(positive, positive, batch_size=90), 1))
        expected.append(next(own["abc"[next(turns) // 100]]))

    sizes = {0: 4} | sizes
    loader = load(hg.Mix(PARTS, weights=weights, exact=False), batch_size=sizes, shuffle=shuffle)
    position = 0
    while position < 80:
        size = sizes[max(start for start in sizes if start <= position)]
        described = loader.describe(loader.step)
        assert next(loader).tolist() == expected[position : position + size]
        assert [PARTS[x["part"]][x["index"]] for x in described] == expected[position:][:size]
        position += size
        counts = np.bincount(np.array(expected[:position]) // 100, minlength=3).tolist()
        assert loader.stats.parts == {
            name: {"examples": count, "epochs": count / 100} for name, count in zip("abc", counts)
        }


def test_the_future_may_change_and_the_past_may_not():
    history = {0: {"a": 1, "b": 1}, 6: {"a": 1}}
    state = state_after(mixed(history | {12: {"b": 1}}), 3)
    assert [stage["start"] for stage in state["fingerprint"]["stages"]] == [0, 6]
    mixed(history | {12: {"c": 1}}, "abc").set_state(state)
    mixed({0: {"a": 2, "b": 2, "c": 0}, 3: {"a": 0.5, "b": 0.5}, 6: {"a": 7}}, "abc").set_state(
        state
    )
    for other in ({0: history[0]}, history | {11: {"b": 1}}, {0: history[0], 7: {"a": 1}}):
        with pytest.raises(hg.StateError, match="from position"):
            mixed(other).set_state(state)
    with pytest.raises(hg.StateError, match='length of part "b"'):
        load(hg.Mix({"a": PARTS["a"], "b": range(5)}, weights=history)).set_state(state)


def test_following_the_advice_on_other_weights_repeats_nothing():
    first = mixed({"a": 0.7, "b": 0.3}, shuffle=True)
    seen, state = take(first, 10), first.get_state()
    with pytest.raises(hg.StateError) as caught:
        mixed({"a": 1, "b": 2, "c": 1}, "abc", shuffle=True).set_state(state)
    advice = ast.literal_eval(re.search(r"weights=(\{.*\})", str(caught.value))[1])
    assert advice == {0: {"a": 7, "b": 3}, 40: {"a": 1, "b": 2, "c": 1}}
    second = mixed(advice, "abc", shuffle=True)
    second.set_state(state)
    assert len(set(itertools.chain(*seen, *take(second, 30)))) == 160


def test_a_bare_source_cannot_become_a_mix_but_a_mix_of_one_can_grow():
    grown = mixed({0: {"a": 1}, 8: {"a": 1, "b": 1}})
    grown.set_state(state_after(mixed(None, "a"), 2))
    with pytest.raises(hg.StateError, match="Mix of one"):
        grown.set_state(state_after(load(PARTS["a"]), 2))


def test_a_version_1_state_is_checked_against_the_first_stage():
    def mix(later):
        parts = {"only": np.arange(20), "new": np.arange(5)}
        return load(
            hg.Mix(parts, weights={0: {"only": 1}, later: {"new": 1}}), shuffle=True, seed=11
        )

    state = json.loads((FIXTURES / "release_1.json").read_text())["mix of one, plain"]["state"]
    assert state["version"] == 1
    mix(state["position"]).set_state(state)
    with pytest.raises(hg.StateError, match="add a stage at position"):
        mix(state["position"] - 1).set_state(state)


def test_parts_of_other_shapes_may_follow_each_other_only_between_batches():
    def mix(start):
        parts = {"short": np.ones((9, 2)), "long": np.ones((9, 3))}
        return load(hg.Mix(parts, weights={0: {"short": 1}, start: {"long": 1}}))

    assert [np.shape(batch) for batch in take(mix(8), 3)] == [(4, 2), (4, 2), (4, 3)]
    with pytest.raises(hg.SourceError, match="not alike"):
        next(mix(1001))


@pytest.mark.parametrize(("remainder", "last"), [("drop", []), ("pad", [[18, 19, 20, 0, 0, 0]])])
def test_a_batch_has_the_size_in_force_at_its_first_position(remainder, last):
    options = {"epochs": 1, "remainder": remainder, "with_valid": True}
    loader = load(np.arange(21), {0: 2, 3: 8, 5: 1, 7: 6}, **options)
    expected = [[0, 1], [2, 3], list(range(4, 12)), list(range(12, 18)), *last]
    assert [batch.tolist() for batch, _ in loader] == expected
    assert len(loader) == loader.step == len(expected)
    assert loader.stats.rows == sum(map(len, expected))
    assert loader.element_spec[1].shape == (6,)
    with pytest.raises(hg.ConfigError, match="3 over in batches of 6"):
        load(np.arange(21), {0: 2, 3: 8, 7: 6}, epochs=1)


@pytest.mark.parametrize("shuffle", [True, hg.Blocks(4, size=5)])
def test_schedules_and_seeks_give_the_same_batches_on_any_topology(run_hosts, shuffle):
    def make():
        weights = {0: {"a": 1, "b": 2}, 30: {"c": 1, "b": 1}, 70: {"a": 1}}
        options = {"batch_size": {0: 8, 20: 16}, "mesh": make_mesh(), "prefetch": 2}
        return mixed(weights, "abc", shuffle=shuffle, **options)

    def host():
        steps = check_resumes_exactly(make, lambda x: whole_of(x).tolist(), steps=8, after=3)
        loader = make()
        for step in (5, 1, 7, 0):
            loader.seek(step)
            assert loader.step == step
            assert whole_of(next(loader)).tolist() == steps[step]
        if jax.process_index() == 0:  # by itself, and without moving
            assert [PARTS[x["part"]][x["index"]] for x in loader.describe(4)] == steps[4]
        assert whole_of(next(loader)).tolist() == steps[1]
        return steps

    assert run_hosts(host, hosts=2, devices=2) == [host()] * 2


def test_hosts_with_other_futures_or_other_steps_are_found_at_once(run_hosts):
    def host():
        me, options = jax.process_index(), {"mesh": make_mesh()}
        sought = mixed(None, **options)
        sought.seek(me)
        streams = [
            mixed({0: {"a": 1}, 1000 + me: {"b": 1}}, **options),
            mixed(None, batch_size={0: 4, 1000 + me: 8}, **options),
            sought,
        ]
        return [type(outcome(each.__next__)) for each in streams]

    assert run_hosts(host) == [[hg.HostMismatchError] * 3] * 2


def test_sizes_that_the_mesh_does_not_divide_may_lie_in_the_past():
    history, mesh = {0: 2, 4: 8}, make_mesh()
    larger = load(PARTS["a"], history, mesh=mesh)
    larger.set_state(state_after(load(PARTS["a"], history), 2))
    assert (larger.step, next(larger).tolist()) == (2, list(range(4, 12)))
    with pytest.raises(hg.PartitionError, match="batch of 2 rows"):
        next(load(PARTS["a"], history, mesh=mesh))
    with pytest.raises(hg.PartitionError, match="batch of 2 rows"):
        load(PARTS["a"], {0: 8, 80: 2, 160: 8}, mesh=mesh)


def test_a_state_off_the_grid_restores_and_its_steps_need_the_schedule():
    state, loader = state_after(load(PARTS["a"], 2), 3), load(PARTS["a"], 4)
    loader.set_state(state)
    for ask in (lambda: loader.step, lambda: loader.seek(0), lambda: loader.describe(0)):
        with pytest.raises(hg.StateError, match=re.escape("batch_size={0: 2, 6: 4}")):
            ask()
    assert next(loader).tolist() == [6, 7, 8, 9]
    mended = load(PARTS["a"], {0: 2, 6: 4})
    mended.set_state(state)
    assert mended.step == 3


@pytest.mark.parametrize("step", [-1, 2.0, True, 26, 10**30])
def test_a_step_outside_the_stream_is_refused_and_nothing_moves(step):
    loader = load(PARTS["a"], epochs=1)
    next(loader)
    for ask in (loader.seek, loader.describe):
        with pytest.raises(hg.ConfigError):
            ask(step)
    assert next(loader).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mixed({5: {"a": 1}}), "include 0"),
        (lambda: mixed({0: {"a": 1}, 1.5: {"b": 1}}), "whole number"),
        (lambda: mixed({0: {"a": 1}, 5: {"a": 0}}), "no part has a weight above 0 at position 5"),
        (lambda: mixed({0: {"aa": 1}}), 'Did you mean "a"'),
        (lambda: mixed({0: {"a": 1}, 5: 1}), "must map names"),
        (lambda: load(PARTS["a"], {0: 4, 8: 0}), "batch_size must be"),
        (lambda: load(PARTS["a"], {}), "include 0"),
    ],
)
def test_bad_schedules_are_refused(make, message):
    with pytest.raises(hg.ConfigError, match=message):
        make()


@pytest.mark.parametrize("suffix", writers.FORMATS)
def test_describe_names_each_rows_file_and_record(tmp_path, suffix):
    source = writers.read(writers.write(tmp_path, suffix), suffix)
    loader = load(source, 32, shuffle=True, transform=writers.id_of)
    described = json.loads(json.dumps(loader.describe(1)))
    assert [row["epoch"] for row in described] == [0] * 16 + [1] * 16
    for position, row, found in zip(range(32, 64), described, take(loader, 2)[1]):
        file = int(found >= 20) + int(found >= 27)
        name = tmp_path / f"{file:05}.{suffix.replace('idx', 'bin')}"
        records = [{"file": str(name), "record": found - (0, 20, 27)[file]}]
        expected = {"position": position, "part": None, "index": found, "records": records}
        assert row == expected | {"epoch": row["epoch"]}
