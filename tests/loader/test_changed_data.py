"""A run goes on with changed data, if `allow` has the digest of that change."""

import dataclasses
import itertools
import json
import random
import re

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.formats.in_memory import ArrayDataset
from hostglobal.data.sources.source import Source
from tests.helpers import FIXTURES, make_mesh, whole_of


def load(source, **options):
    defaults = {"mesh": make_mesh(data=1), "batch_size": 4, "epochs": None, "prefetch": 0}
    return hg.Loader(source, **defaults | options)


def take(loader, steps=None):
    return [value for batch in itertools.islice(loader, steps) for value in batch.tolist()]


def saved(loader):
    return json.loads(json.dumps(loader.get_state()))


def state_at(loader, step):
    loader.seek(step)
    return saved(loader)


def allow_for(state, loader):
    """The name that the loader's refusal of the state gives."""
    with pytest.raises(hg.StateError) as caught:
        loader.set_state(state)
    return re.search(r'allow="(changed-data:\w+)"', str(caught.value))[1]


def going_on(state, source, make=load, **options):
    """A loader that has followed the advice."""
    loader = make(source, allow=allow_for(state, make(source, **options)), **options)
    loader.set_state(state)
    return loader


def test_a_source_of_the_same_length_goes_on_from_its_count():
    state = state_at(load(np.arange(10)), 1)
    loader = going_on(state, np.arange(100, 110))
    assert take(loader, 2) == [104, 105, 106, 107, 108, 109, 100, 101]
    assert saved(loader) == state_at(load(np.arange(100, 110)), 3)


def test_a_source_of_another_length_starts_a_new_epoch_and_has_all_its_epochs_left():
    state = state_at(load(np.arange(8), epochs=3), 3)  # half of the way through the second
    loader = going_on(state, np.arange(100, 106), epochs=3, remainder="drop")
    assert (loader.step, len(loader)) == (3, 6)
    assert [row["epoch"] for row in loader.describe(4)] == [2, 2, 3, 3]
    assert loader.find(None, 0) == [{"step": 3, "row": 0}, {"step": 4, "row": 2}]
    assert take(loader) == [*range(100, 106)] * 2
    assert loader.stats.parts == {None: {"examples": 24, "epochs": 3}}

    with pytest.raises(hg.ConfigError, match="step 2 had the data from before.*step 3 or a later"):
        loader.seek(2)
    loader.seek(3)
    assert take(loader, 1) == [100, 101, 102, 103]
    loader.reset()
    assert "resumed" not in saved(loader)["fingerprint"]
    assert loader.describe(0)[0]["epoch"] == 0


def test_a_digest_allows_one_change_at_any_position():
    old = load([*range(10)])
    new = [*range(12)]
    name = allow_for(state_at(old, 1), load(new))
    load(new, allow=name).set_state(state_at(old, 7))
    for other in ([*range(13)], [*range(1, 13)]):
        assert allow_for(saved(old), load(other, allow=name)) != name

    with pytest.raises(hg.StateError, match="the seed was 0") as caught:
        load(new, seed=1, allow=name).set_state(saved(old))
    assert "changed-data" not in str(caught.value)


def test_the_error_names_the_defaults_that_have_changed_for_the_parts_that_differ():
    def with_defaults(values, *arguments):
        class Dataset(ArrayDataset):
            @property
            def identity(self):
                return dataclasses.replace(super().identity, earlier_defaults=arguments)

        return Source(Dataset(values))

    def mix(length):
        changed = with_defaults(np.arange(length), "bos=None", "mask=False")
        return hg.Mix({"changed": changed, "same": with_defaults(np.arange(5), 'method="concat"')})

    with pytest.raises(hg.StateError, match=r"earlier examples: bos=None, mask=False\. To go on"):
        load(mix(9)).set_state(state_at(load(mix(8)), 1))

    # No release with other defaults could have saved a state of version 4.
    state = state_at(going_on(state_at(load(mix(7)), 1), mix(8)), 2)
    assert state["version"] == 4
    with pytest.raises(hg.StateError, match="changed-data") as caught:
        load(mix(9)).set_state(state)
    assert "before hostglobal 0.2" not in str(caught.value)


MIXES = {
    "constant": {"weights": {"a": 1, "b": 2, "c": 3}},
    "stages": {"weights": {0: {"a": 1, "b": 2}, 7: {"a": 3, "c": 1}, 30: {"b": 1, "c": 1}}},
    "inexact": {"weights": {0: {"a": 1, "b": 2}, 5: {"a": 3, "b": 1, "c": 1}}, "exact": False},
    "temperature": {"temperature": 2},
    "a cap": {"max_epochs": {"a": 1.5}},
    "an end": {"max_epochs": 12},
}


@pytest.mark.parametrize(
    ("kind", "shuffle"),
    [*itertools.product(MIXES, [False, True]), ("an end", hg.Blocks(1, size=3))],
    ids=str,
)
def test_each_part_goes_on_or_starts_an_epoch_and_later_states_restore(kind, shuffle):
    def loader_of(lengths, **options):
        parts = {name: 100 * i + np.arange(n) for i, (name, n) in enumerate(zip("abc", lengths))}
        return load(hg.Mix(parts, **MIXES[kind]), shuffle=shuffle, remainder="drop", **options)

    rng = random.Random(f"{kind} {shuffle}")
    lengths = [rng.randint(2, 9) for _ in range(3)]
    epoch_so_far = [[], [], []]  # what each part has given of its present epoch
    counts = [0, 0, 0]
    loader = loader_of(lengths)
    for _ in range(3):
        state_at_once = saved(loader)
        values = take(loader, rng.randint(1, 5))
        for value in values:
            part, index = divmod(value, 100)
            assert index not in epoch_so_far[part]
            assert shuffle or index == len(epoch_so_far[part])
            epoch_so_far[part].append(index)
            counts[part] += 1
            if len(epoch_so_far[part]) == lengths[part]:
                epoch_so_far[part] = []
        assert [part["examples"] for part in loader.stats.parts.values()] == counts

        # The program needs no `allow` for a state that was saved after the change.
        state = saved(loader)
        following = take(loader, 1)
        unedited = loader_of(lengths)
        unedited.set_state(state_at_once)
        assert take(unedited, len(values) // 4) == values
        unedited.set_state(state)
        assert take(unedited, 1) == following

        changed = rng.choice([part for part in range(3) if counts[part]])
        lengths[changed] = rng.choice([n for n in range(2, 10) if n != lengths[changed]])
        epoch_so_far[changed] = []
        loader = going_on(state, lengths, loader_of)


def test_a_part_that_has_reached_its_cap_rests_and_one_that_has_not_is_read_whole():
    def mix(a, b, max_epochs=1):
        return hg.Mix({"a": np.arange(a), "b": np.arange(100, 100 + b)}, max_epochs=max_epochs)

    state = state_at(load(mix(2, 10)), 2)
    loader = going_on(state, mix(4, 8))
    assert [part["rests_at"] for part in loader.stats.parts.values()] == [3, 16]
    assert take(loader) == [*range(100, 108)]

    with pytest.raises(hg.StateError, match='"a" has rested since .* must stay 1\\.'):
        load(mix(4, 8, {"a": 2, "b": 1})).set_state(saved(loader))


def packed(document_length, documents=6):
    tokens = [[document_length] * (document_length + 1)] * documents
    return hg.Pack(tokens, seq_len=8, method="fit", max_segments=1)


def tokens_by_document_length(loader, steps):
    inputs = np.concatenate([batch["inputs"] for batch in itertools.islice(loader, steps)])
    lengths, tokens = np.unique(inputs[inputs > 0], return_counts=True)
    return dict(zip(lengths.tolist(), tokens.tolist()))


def test_a_mix_by_tokens_keeps_its_counts_and_takes_its_new_means():
    def mix(length):
        return hg.Mix({"a": packed(8), "b": packed(length)}, unit="tokens")

    state = state_at(load(mix(4)), 3)
    loader = going_on(state, mix(2))
    assert [part["examples"] for part in loader.stats.parts.values()] == [4, 8]
    assert tokens_by_document_length(loader, 5) == {8: 32, 2: 32}


def test_a_mix_by_tokens_that_a_part_no_longer_knows_goes_on_by_examples():
    state = state_at(load(hg.Mix({"a": packed(8), "b": packed(4)}, unit="tokens")), 3)
    parts = {"a": packed(8), "b": packed(4).map(dict)}
    loader = going_on(state, hg.Mix(parts, weights={"a": 1, "b": 3}))
    assert [part["examples"] for part in loader.stats.parts.values()] == [4, 8]
    assert tokens_by_document_length(loader, 1) == {8: 8, 4: 12}


def test_a_state_of_version_1_goes_on_too():
    fingerprint = {"seed": 0, "shuffle": False, "length": 10, "source": "0123456789abcdef"}
    state = {"version": 1, "position": 4, "fingerprint": fingerprint}
    assert take(going_on(state, np.arange(10)), 1) == [4, 5, 6, 7]
    assert take(going_on(state, np.arange(12)), 1) == [0, 1, 2, 3]

    mix = hg.Mix({"a": np.arange(10), "b": np.arange(100, 110)})
    with pytest.raises(hg.StateError, match="was one source, and is now a mix"):
        load(mix).set_state(state)
    fingerprint["length"] = None
    assert take(going_on(state, mix), 1) == [2, 102, 3, 103]


def ragged(lengths, first_id=0):
    return [{"id": i, "x": np.ones(n, np.int32)} for i, n in enumerate(lengths, first_id)]


def load_by_budget(source, **options):
    pad = hg.Pad({"x": 0}, lengths=(2, 4, 8))
    padded = {"remainder": "pad", "with_valid": True, "shuffle": True}
    return load(source, batch_size=hg.Budget(16, multiple=2), pad=pad, **padded | options)


def ids_by_step(loader, steps=None):
    return [batch["id"][valid].tolist() for batch, valid in itertools.islice(loader, steps)]


@pytest.mark.parametrize("old_lengths", [[1, 3, 7] * 12, [3, 7] * 18])
def test_under_a_budget_every_bucket_starts_a_new_epoch(old_lengths):
    state = state_at(load_by_budget(ragged(old_lengths), epochs=1), 3)
    new = ragged([2, 4, 8, 8] * 9)
    loader = going_on(state, new, load_by_budget, epochs=1)
    assert loader.step == 3
    (place,) = loader.find(None, 3)

    steps = ids_by_step(loader, 2)
    later = saved(loader)
    steps += ids_by_step(loader)
    assert sorted(itertools.chain(*steps)) == [*range(36)]
    assert len(loader) == 3 + len(steps)
    assert steps[place["step"] - 3][place["row"]] == 3

    unedited = load_by_budget(new, epochs=1)
    unedited.set_state(later)
    assert unedited.step == 5
    assert ids_by_step(unedited) == steps[2:]
    assert going_on(later, new[:30], load_by_budget, epochs=1).step == 5


def test_a_mix_under_a_budget_goes_on_and_says_that_its_counts_are_estimates():
    def mix(count):
        return hg.Mix({"a": ragged([3, 7] * 8), "b": ragged([7] * count, first_id=100)})

    loader = going_on(state_at(load_by_budget(mix(8)), 6), mix(10), load_by_budget)
    assert all(part["examples_are_estimated"] for part in loader.stats.parts.values())
    unedited = load_by_budget(mix(10))
    unedited.set_state(saved(loader))
    assert ids_by_step(unedited, 9) == ids_by_step(loader, 9)


def test_hosts_go_on_alike_and_their_state_restores_on_another_topology(run_hosts):
    def make(length, **options):
        mix = hg.Mix({"a": np.arange(length), "b": np.arange(9000)}, temperature=2)
        return load(mix, mesh=make_mesh(data=2), shuffle=hg.Blocks(2, size=3), **options)

    state = state_at(make(1000), 4)
    name = allow_for(state, make(1500))

    def host():
        loader = make(1500, allow=name, prefetch=2)
        loader.set_state(state)
        next(loader)
        return saved(loader), [whole_of(next(loader)).tolist() for _ in range(3)]

    (later, batches), other_hosts = run_hosts(host)
    assert other_hosts == (later, batches)
    for allow in (None, name):
        loader = make(1500, allow=allow)
        loader.set_state(later)
        assert take(loader, 3) == list(itertools.chain(*batches))


class Anonymous:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return {"id": np.int32(200 + index)}


def with_ids(first, stop):
    return {"id": np.arange(first, stop, dtype=np.int32)}


def frozen_mix(length):
    parts = {"a": with_ids(0, length), "b": with_ids(100, 102), "own": Anonymous()}
    return load(hg.Mix(parts, max_epochs={"b": 1}), shuffle=True)


def frozen_budget(length):
    return load_by_budget(ragged([1, 3, 7] * length), epochs=2)


@pytest.mark.parametrize("make", [frozen_mix, frozen_budget])
def test_a_frozen_state_of_version_4_restores_and_is_written_again(make):
    frozen = json.loads((FIXTURES / "loader_states_v4.json").read_text())[make.__name__]
    loader = make(11)
    loader.set_state(frozen["state"])
    assert saved(loader) == frozen["state"]
    assert [[row["index"] for row in loader.describe(step)] for step in (6, 7)] == frozen["next"]


def test_a_state_whose_counts_do_not_add_up_is_refused():
    state = json.loads((FIXTURES / "loader_states_v4.json").read_text())["frozen_mix"]["state"]
    state["fingerprint"]["resumed"]["parts"][0]["count"] += 1
    with pytest.raises(hg.StateError, match="damaged"):
        frozen_mix(11).set_state(state)
