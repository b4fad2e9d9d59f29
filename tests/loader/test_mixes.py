"""A mix's temperature, unit, caps, label and exactness; its refusals, and its state."""

import collections
import copy
import itertools
import json
import logging
import random
import re
from fractions import Fraction

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostglobal as hg
from hostglobal.base import arguments
from hostglobal.loader.mix import with_labels
from hostglobal.loader.weights import by_temperature, weight_schedule
from tests.data.text import corpus
from tests.helpers import logged, make_mesh, outcome, whole_of

PARTS = {"a": np.arange(10), "b": np.arange(100, 140), "c": np.arange(200, 290)}


def load(mix, batch_size=1, **options):
    defaults = {"mesh": make_mesh(data=1), "epochs": None, "prefetch": 0}
    return hg.Loader(mix, batch_size=batch_size, **defaults | options)


def mixed(names="abc", **options):
    return hg.Mix({name: PARTS[name] for name in names}, **options)


def stream(loader, steps=None):
    return [value for batch in itertools.islice(loader, steps) for value in batch.tolist()]


def state_at(loader, step):
    loader.seek(step)
    return json.loads(json.dumps(loader.get_state()))


def figures_at(loader, step, key="examples"):
    loader.seek(step)
    return [part.get(key) for part in loader.stats.parts.values()]


def documents(folder, words, count, spec=None):
    """Texts of so many tokens, since the tokenizer has no merges."""
    folder.mkdir(exist_ok=True)
    tokenizer = corpus.write_tokenizer(folder, spec or corpus.tiny_spec(0))
    texts = [{"text": f"{i:0{words}}"} for i in range(count)]
    return hg.sources.tokenized(texts, tokenizer=tokenizer, eos=None)


@given(
    st.floats(0, 2000)
    | st.integers(0, 10**30)
    | st.builds(lambda a, b: a / b, st.integers(0, 10**7), st.integers(1, 2 * 10**6))
)
def test_the_quick_way_to_read_a_weight_gives_the_same_fraction(value):
    (weights,) = weight_schedule("ab", {"a": value, "b": 10**31}).values()
    assert weights.get("a", 0) * 10**31 == arguments.weight("it", value)


@pytest.mark.parametrize(
    ("temperature", "weights"), [(1, (1, 4, 9)), (2, (1, 2, 3)), (0.5, (1, 16, 81))]
)
def test_a_temperature_weighs_each_part_by_a_power_of_its_size(temperature, weights):
    counts = figures_at(load(mixed(temperature=temperature), sum(weights)), 1000)
    assert counts == [1000 * weight for weight in weights]


def test_a_temperatures_weights_are_frozen():
    found = by_temperature({"a": 1000, "b": 10**9 + 7}, Fraction(10, 3))
    assert found == {"a": Fraction("7.94328234724") / Fraction("501.187234680"), "b": 1}


def test_weights_in_tokens_go_through_each_parts_mean(tmp_path):
    parts = {"long": documents(tmp_path, 40, 5), "short": documents(tmp_path, 4, 200)}

    def loader(**options):
        return load(hg.Mix(parts, **options), 11, partition="host")

    in_tokens = loader(unit="tokens")
    lengths = collections.Counter(map(len, next(in_tokens)["tokens"].value))
    assert lengths == {4: 10, 40: 1}
    assert figures_at(in_tokens, 7, "tokens") == [280, 280]
    assert "7 examples, 1.4 epochs, about 280 tokens" in str(in_tokens.stats)
    assert figures_at(loader(unit="tokens", temperature=2), 42, "tokens") == [880, 1760]
    with pytest.raises(hg.StateError, match="unit was 'tokens' and is now 'examples'"):
        loader().set_state(in_tokens.get_state())


def test_a_part_whose_tokens_a_map_may_have_changed_cannot_be_weighed_by_them(tmp_path):
    def truncate(example):
        return {"tokens": example["tokens"][:2]}

    whole = documents(tmp_path, 9, 8)
    cut = whole.map(truncate)
    for part in (cut, cut.filter(lambda example: True)):
        with pytest.raises(hg.ConfigError, match='part "cut" has none.*Map before you'):
            load(hg.Mix({"whole": whole, "cut": part}, unit="tokens"))

    packs = {"whole": hg.Pack(whole, seq_len=8), "cut": hg.Pack(cut, seq_len=4)}
    batch = next(load(hg.Mix(packs, unit="tokens"), 3, partition="host"))
    assert sorted(int(mask.sum()) for mask in batch["loss_mask"].value) == [4, 4, 8]


def test_a_packs_tokens_leave_out_its_padding():
    full, half = (hg.Pack([[1] * n] * 8, seq_len=8, method="fit", max_segments=1) for n in (9, 5))
    loader = load(hg.Mix({"full": full, "half": half}, unit="tokens"), 30)
    assert int(next(loader)["loss_mask"].sum()) == 160
    assert figures_at(loader, 1) == [10, 20]


def test_a_part_rests_from_exactly_its_cap_and_the_others_keep_their_ratios(caplog):
    caplog.set_level(logging.INFO, "hostglobal")
    loader = load(mixed(weights={"a": 4, "b": 1, "c": 3}, max_epochs={"a": 1.5}), 4)
    values = stream(loader, 30)
    assert [value for value in values if value < 100] == [*range(10), *range(5)]
    rest = len(values) - values[::-1].index(4)
    assert figures_at(loader, 30, "rests_at") == [rest, None, None]
    assert figures_at(loader, 30) == [15, 26, 79]
    assert caplog.text.count('part "a" has reached its max_epochs, with 15 examples') == 1
    assert f"rests from position {rest}." in caplog.text


def test_a_mix_that_ends_has_a_length_and_gives_each_example_once():
    mix = mixed(max_epochs=1)
    options = {"shuffle": True, "remainder": "pad", "with_valid": True}
    loader = hg.Loader(mix, batch_size=16, mesh=make_mesh(), **options)
    assert (len(mix), len(loader)) == (140, 9)
    values = [value for batch, valid in loader for value in np.asarray(batch)[valid]]
    assert sorted(values) == np.concatenate(list(PARTS.values())).tolist()
    with pytest.raises(hg.ConfigError, match="140 examples leave 12 over"):
        load(mix, 16)
    with pytest.raises(TypeError, match="never ends"):
        len(mixed(max_epochs={"a": 1}))
    assert mixed()


def test_caps_count_over_all_stages_and_may_not_cut_one_off():
    def mix(start):
        return mixed("ab", weights={0: {"a": 1}, start: {"a": 1, "b": 1}}, max_epochs=1)

    assert len(mix(6)) == len(mix(10)) == 50
    with pytest.raises(hg.ConfigError, match="ends at position 10.*stage at position 11 would"):
        load(mix(11))


def test_a_grain_split_that_cannot_repeat_may_be_read_once():
    split = grain.MapDataset.range(10).shuffle(0)[:4]
    assert stream(load(hg.Mix({"a": split}, max_epochs=1))) == list(split)
    with pytest.raises(hg.SourceError, match="sliced after a shuffle"):
        load(hg.Mix({"a": split}, max_epochs=2), epochs=1)


CAPS = st.dictionaries(st.sampled_from("ab"), st.sampled_from([0.1, 0.2, 0.3, 0.5, 1]))


@settings(max_examples=60)
@given(CAPS, CAPS, st.integers(0, 30), st.booleans())
def test_a_state_accepts_just_the_caps_that_leave_its_past_unchanged(then, now, position, exact):
    weights = {0: {"a": 2, "b": 3, "c": 1}, 9: {"a": 1, "b": 1, "c": 1}}
    old, new = (load(mixed(weights=weights, max_epochs=x, exact=exact)) for x in (then, now))
    pasts = [
        [(x["part"], x["index"]) for i in range(position) for x in each.describe(i)]
        for each in (old, new)
    ]
    error = outcome(lambda: new.set_state(state_at(old, position)))
    assert type(error) is (type(None) if pasts[0] == pasts[1] else hg.StateError)


def test_following_the_advice_on_a_changed_cap_restores():
    state = state_at(load(mixed(max_epochs={"c": 1 / 7})), 100)
    with pytest.raises(hg.StateError, match='"c" has rested since it gave 12 examples') as caught:
        load(mixed()).set_state(state)
    advice = float(re.search(r"must stay (\d+\.\d+)", str(caught.value))[1])
    load(mixed(max_epochs={"c": advice})).set_state(state)
    with pytest.raises(hg.StateError, match='"a" has given more than the 10 examples'):
        load(mixed(max_epochs={"c": advice, "a": 1})).set_state(state)


def with_label(example, rng):
    return example["x"] * 10 + example["from"]


@pytest.mark.parametrize("options", [{}, {"read_threads": 2}, {"workers": 1}])
def test_a_label_numbers_parts_by_first_stage_and_reaches_the_transform(options):
    parts = {"z": {"x": np.array([1])}, "m": [{"x": np.int64(2)}], "a": [{"x": np.int64(3)}]}
    weights = {0: {"z": 1, "m": 1}, 2: {"a": 1}}
    mix = hg.Mix(parts, weights=weights, label="from")
    assert mix.labels == ["m", "z", "a"]
    with logged() as lines, load(mix, 4, transform=with_label, **options) as loader:
        assert stream(loader, 1) == [20, 11, 32, 32]
    assert not lines
    labelled = load(mix, 4)
    labelled.set_state(load(hg.Mix(parts, weights=weights)).get_state())
    assert next(labelled)["from"].dtype == np.int32
    assert {name: x["label"] for name, x in labelled.stats.parts.items()} == {
        "m": 0,
        "z": 1,
        "a": 2,
    }


def test_a_label_hides_no_reused_dict_from_threads(caplog):
    class Reusing(list):
        def __getitem__(self, index):
            example["x"] = np.int32(index)
            return example

    example = {}
    loader = load(hg.Mix({"a": Reusing(range(8))}, label="from"), 8, read_threads=2)
    assert next(loader)["x"].tolist() == list(range(8))
    assert "reuses one buffer" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [(np.arange(4), "not dicts"), ([{"x": 1}], "'x' already"), ({"x": [1]}, "'x' already")],
)
def test_a_label_with_no_room_says_so(source, message):
    with pytest.raises(hg.SourceError, match=message):
        next(load(hg.Mix({"a": source}, label="x")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 2, "weights": {"a": 1}}, "only one of them"),
        ({"temperature": 0}, "0.01 or more"),
        ({"unit": "token"}, 'Did you mean "tokens"'),
        ({"unit": "tokens"}, 'part "a" has none'),
        ({"max_epochs": {"aa": 1}}, 'Did you mean "a"'),
        ({"max_epochs": 0}, "weight 0"),
        ({"max_epochs": 0.05}, "less than one of its 10"),
        ({"max_epochs": "1"}, "finite number"),
        ({"label": True}, "must be a key"),
        ({"exact": "no"}, "True or False"),
    ],
)
def test_bad_options_say_why(options, message):
    with pytest.raises(hg.ConfigError, match=message):
        load(mixed("a", **options))


@pytest.mark.parametrize(("caps", "epochs"), [({"a": 1}, 1), (1, 2)])
def test_only_a_mix_that_ends_takes_the_default_epochs(caps, epochs):
    with pytest.raises(hg.ConfigError, match=f"epochs=None.*max_epochs={epochs}"):
        load(mixed(max_epochs=caps), epochs=epochs)


def many_stages(rare):
    return {256 * i: {"a": 500 + i % 2, "b": 500 - rare - i % 2, "c": rare} for i in range(1000)}


@pytest.mark.parametrize(("rare", "rounded"), [(1, 0), (3, 1000)])
def test_many_short_stages_give_a_rare_part_its_share_unless_exact_is_off(rare, rounded):
    with logged() as lines:
        exact = load(mixed(weights=many_stages(rare)), 256)
        assert not lines
        plain = load(mixed(weights=many_stages(rare), exact=False), 256)
    assert abs(figures_at(exact, 1000)[2] - 256 * rare) <= 1
    assert figures_at(plain, 1000)[2] == rounded
    (line,) = lines
    assert re.search(r'part "c" gives \d+ examples.*exact=False', line)


@pytest.mark.parametrize("saved_as", ["exact", "not exact", "version 2"])
def test_a_state_selects_its_own_order_and_passes_it_on(saved_as):
    weights = {3 * i: {"a": 5 + i % 2, "b": 5, "c": 1} for i in range(20)}
    is_exact = saved_as == "exact"
    expected = stream(load(mixed(weights=weights, exact=is_exact), 3), 20)
    state = state_at(load(mixed(weights=weights, exact=is_exact), 3), 5)
    if saved_as == "version 2":
        del state["fingerprint"]["exact"], state["fingerprint"]["unit"]
        state["version"] = 2

    loader = load(mixed(weights=weights, exact=not is_exact), 3, prefetch=2)
    assert stream(loader, 20) != expected
    with logged() as lines:
        loader.set_state(state)
    assert stream(loader, 15) == expected[15:]
    assert len(lines) == (0 if is_exact else 1)  # of the part that such a run starves
    assert loader.get_state()["fingerprint"]["exact"] is is_exact
    loader.reset()
    assert stream(loader, 20) == expected


def test_a_part_that_no_stage_names_is_refused_and_a_weight_of_0_is_not():
    with pytest.raises(hg.ConfigError, match=r"no stage of weights names \['c'\].*weight 0"):
        mixed(weights={0: {"a": 1}, 2: {"b": 1}})
    with logged() as lines:
        staged = load(mixed(weights={0: {"a": 1}, 2: {"b": 1, "c": 0}}), 4)
        constant = load(mixed(weights={"a": 1, "b": 0, "c": 0}), 4)
    assert stream(staged, 1) == [0, 1, 100, 101]
    assert stream(constant, 1) == [0, 1, 2, 3]
    assert not lines


def test_the_same_documents_packed_twice_are_refused():
    def two_packs(first, second, weights=None, **options):
        parts = {"short": hg.Pack(first, seq_len=8), "long": hg.Pack(second, seq_len=64)}
        return load(hg.Mix(parts, weights=weights or {0: {"short": 1}, 8: {"long": 1}}), **options)

    texts = [list(range(1, 20 + i)) for i in range(20)]
    message = r'"long" and part "short" pack the same.*\.split\(.*allow="repeated-documents"'
    with pytest.raises(hg.ConfigError, match=message):
        two_packs(texts, list(texts))
    sides = hg.sources.of(texts).split({"short": 0.9, "long": 0.1}, by=None)
    with logged() as lines:
        two_packs(texts, texts, allow="repeated-documents")
        two_packs(sides["short"], sides["long"])
        two_packs(texts, [[token + 1 for token in text] for text in texts])
        two_packs(texts, texts, {"short": 1, "long": 0})
    assert not lines


def test_parts_in_which_an_id_is_other_text_are_refused(tmp_path):
    spec = corpus.tiny_spec(0)
    swapped = copy.deepcopy(spec)
    vocabulary = swapped["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    specs = {"one": spec, "copy": spec | {"decoder": None}, "other": swapped}
    parts = {name: documents(tmp_path / name, 4, 3, each) for name, each in specs.items()}
    parts["other"] = hg.Pack(parts["other"], seq_len=3)

    with pytest.raises(hg.ConfigError, match='"other" have different.*allow="mixed-tokenizers"'):
        load(hg.Mix(parts))
    with logged() as lines:
        load(hg.Mix(parts), allow=["mixed-tokenizers"])
        load(hg.Mix(parts, weights={"one": 1, "copy": 1, "other": 0}))
    assert not lines
    with pytest.raises(hg.ConfigError, match='Did you mean "mixed-tokenizers"'):
        load(hg.Mix(parts), allow="mixed-tokenizer")


def test_a_mix_can_take_the_label_numbers_of_another():
    parts = {name: {"x": values} for name, values in PARTS.items()}
    mix = with_labels(hg.Mix(parts, label="from"), ["c", "gone", "a"])
    assert mix.labels == ["c", "gone", "a", "b"]
    batch = next(load(mix, 3))
    assert dict(zip(batch["x"].tolist(), batch["from"].tolist())) == {0: 2, 100: 3, 200: 0}


SHAPES = {"short": {"x": np.ones((9, 2), np.int32)}, "long": {"x": np.ones((9, 3), np.int32)}}


@pytest.mark.parametrize(
    "weights",
    [
        {0: {"short": 1}, 1001: {"long": 1}},
        {0: {"short": 1}, 1000: {"long": 1}, 2002: {"short": 1}},
        {0: {"short": 1}, 1000: {"long": 1, "short": 1}},
        {"short": 999, "long": 1},
    ],
)
def test_parts_that_a_transform_leaves_unlike_are_refused_at_construction(weights):
    mix = hg.Mix(SHAPES, weights=weights)
    with pytest.raises(hg.SourceError, match=r"(?s)not alike.*Step \d+ would have both"):
        load(mix, 4, transform=lambda x, rng: x)
    next(load(mix, 4, transform=lambda x, rng: {"x": x["x"][:2]}))
    next(load(mix, 4, transform=lambda x, rng: x, pad=hg.Pad({"x": 0}, lengths=3)))
    next(load(mix, 4, transform=lambda x, rng: x, partition="host"))


def test_a_longer_stage_may_begin_where_the_error_says_and_no_transform_is_called_in_vain():
    def loader(parts, start):
        mix = hg.Mix(parts, weights={0: {"short": 1}, start: {"long": 1}})
        return load(mix, 4, transform=lambda x, rng: calls.append(x) or x, allow="random-transform")

    calls = []
    with pytest.raises(hg.SourceError, match="Move the stage at position 6 to 8"):
        loader(SHAPES, 6)
    calls.clear()
    mended = loader(SHAPES, 8)
    loader(dict.fromkeys(SHAPES, SHAPES["short"]), 6)
    assert not calls
    assert [next(mended)["x"].shape for _ in range(3)] == [(4, 2), (4, 2), (4, 3)]


def test_a_state_grows_with_parts_plus_stages_and_still_finds_a_changed_one():
    def loader():
        return load(hg.Mix(parts, weights=weights), 64, check="shapes")

    rng, parts = random.Random(0), {f"part-{i:03}": range(i + 1) for i in range(500)}
    names = list(parts)
    weights = {64 * i: {n: rng.random() for n in rng.sample(names, 20)} for i in range(1000)}
    state = state_at(loader(), 1000)
    assert len(json.dumps(state)) < 200_000
    weights[64_000] = {"part-000": 1}
    loader().set_state(state)
    weights[64 * 700] = {"part-000": 1}
    with pytest.raises(hg.StateError, match="position 44800.*add a stage at position 64000"):
        loader().set_state(state)


def test_a_mix_that_ends_resumes_on_other_hosts_and_finds_its_records(run_hosts):
    def make():
        weights = {0: {"a": 5, "c": 2}, 10: {"a": 1, "b": 2, "c": 2}}
        parts = {name: {"x": x} for name, x in PARTS.items()}
        mix = hg.Mix(parts, weights=weights, max_epochs=1, label="from", exact=True)
        options = {"remainder": "pad", "with_valid": True, "shuffle": hg.Blocks(4, size=5)}
        return hg.Loader(mix, batch_size=24, mesh=make_mesh(), **options)

    def host(state, steps):
        loader = make()
        if state:
            loader.set_state(state)
        batches = [
            list(zip(*(whole_of(batch[key])[whole_of(valid)].tolist() for key in ("x", "from"))))
            for batch, valid in itertools.islice(loader, steps)
        ]
        return batches, loader.get_state(), loader.find(None, 7)

    (before, state, found), _ = run_hosts(host, hosts=2, args=(None, 2))
    batches = before + run_hosts(host, hosts=3, args=(state, None))[2][0]
    assert batches == host(None, None)[0]
    expected = [(x, "acb".index(name)) for name, values in PARTS.items() for x in values]
    assert sorted(itertools.chain(*batches)) == expected
    assert sorted(batches[x["step"]][x["row"]][0] for x in found) == [7, 107, 207]
