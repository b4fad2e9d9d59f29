import collections
import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.io.cache.entries import Entries
from hostglobal.loader.order.budget import best_lengths
from tests.data.text.chat.conversations import CHATML, assistant, tokenizer_for, user
from tests.data.text.corpus import write_jsonl
from tests.helpers import FIXTURES, check_resumes_exactly, make_mesh, whole_of

LENGTHS, ROWS = (2, 4, 8), {2: 8, 4: 4, 8: 2}


def examples(lengths, first=0):
    return [{"id": i, "x": np.full(n, i + 1, np.int32)} for i, n in enumerate(lengths, first)]


SOME = examples(np.random.default_rng(0).integers(0, 9, 60))


def load(source=SOME, **options):
    usual = {"batch_size": hg.Budget(16, multiple=2), "pad": hg.Pad({"x": 0}, lengths=LENGTHS)}
    usual |= {"mesh": make_mesh(data=2), "shuffle": True, "remainder": "pad", "with_valid": True}
    return hg.Loader(source, **usual | options)


def read(element):
    """A batch's length, and its valid rows' ids. Each row must have its own values."""
    x, ids, valid = (whole_of(each) for each in (element[0]["x"], element[0]["id"], element[1]))
    assert ((x == ids[:, None] + 1) | (x == 0)).all() and not x[~valid].any()
    return x.shape, ids[valid].tolist()


def buckets_of(lengths):
    """The oracle: each example's bucket, once those with less than a batch have joined."""
    found, waiting = {}, []
    for low, length in itertools.pairwise((-1, *LENGTHS)):
        waiting += [i for i, n in enumerate(lengths) if low < n <= length]
        if len(waiting) >= ROWS[length] or length == LENGTHS[-1]:
            found, waiting = found | dict.fromkeys(waiting, length), []
    return found


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 8), min_size=1, max_size=40),
    st.integers(1, 3),
    st.booleans(),
    st.data(),
)
def test_each_example_comes_once_an_epoch_in_its_bucket_and_any_step_resumes(
    lengths, epochs, shuffle, data
):
    def make(**options):
        return load(examples(lengths), epochs=epochs, shuffle=shuffle, prefetch=0, **options)

    loader, bucket = make(), buckets_of(lengths)
    states, steps = zip(*((loader.get_state(), read(next(loader))) for _ in range(len(loader))))
    assert next(loader, None) is None and loader.get_state()["position"] == epochs * len(lengths)
    by_bucket = collections.defaultdict(list)
    for (rows, length), ids in steps:
        assert rows == ROWS[length] and {bucket[i] for i in ids} == {length}
        by_bucket[length].append(ids)
    for length, batches in by_bucket.items():
        own, given = sorted(i for i in bucket if bucket[i] == length), np.concatenate(batches)
        assert {len(ids) for ids in batches[:-1]} <= {ROWS[length]}
        for epoch in given.reshape(epochs, -1).tolist():
            assert (sorted(epoch) if shuffle else epoch) == own
    step, record = data.draw(st.integers(0, len(steps) - 1)), data.draw(st.sampled_from([*bucket]))
    (other := make(mesh=make_mesh(data=1))).set_state(json.loads(json.dumps(states[step])))
    assert other.step == step and list(map(read, other)) == list(steps[step:])
    assert [row["index"] for row in other.describe(step)] == steps[step][1]
    places = [
        (n, row) for n, (_, ids) in enumerate(steps) for row, i in enumerate(ids) if i == record
    ]
    assert [(x["step"], x["row"]) for x in other.find(None, record)] == places


def test_remainder_applies_to_each_buckets_last_batch():
    source = examples([1] * 11 + [3] * 5 + [8])
    kept = [(shape, len(ids)) for shape, ids in map(read, load(source, remainder="drop"))]
    assert sorted(kept) == [((4, 4), 4), ((8, 2), 8)]
    with pytest.raises(
        hg.ConfigError, match="11 examples of length 2 leave 3 over in batches of 8"
    ):
        load(source, remainder="error")


@pytest.mark.parametrize("sizes", [{"data": 2, "model": 2}, {"model": 2, "data": 1, "seq": 2}])
def test_the_batches_are_the_same_on_any_mesh_even_with_bad_rows(run_hosts, sizes):
    def spoiled(example, rng):
        assert example["id"] % 3
        return example | {"noise": rng.integers(99)}

    def host(sizes=sizes):
        options = {"transform": spoiled, "skip_bad": 8, "partition": "batch", "check": "all"}
        return check_resumes_exactly(
            lambda: load(mesh=make_mesh(**sizes), **options),
            lambda element: (read(element), whole_of(element[0]["noise"]).tolist()),
            steps=len(load(mesh=make_mesh(**sizes), partition="batch")),
            after=3,
        )

    assert run_hosts(host, hosts=2, devices=2) == [host({"data": 1})] * 2


def test_without_an_end_all_examples_come_equally_often_and_any_step_is_near():
    loader = load(epochs=None)
    counts = collections.Counter(x["index"] for step in range(400) for x in loader.describe(step))
    assert len(counts) == 60 and max(counts.values()) - min(counts.values()) <= 2
    loader.seek(10**15)
    assert read(next(loader))[1] == [row["index"] for row in loader.describe(10**15)]
    assert loader.step == 10**15 + 1


def test_a_mixs_parts_keep_their_shares_whatever_their_lengths():
    short, long = examples([1] * 30 + [7] * 10), examples([3] * 5 + [8] * 15, 100)
    loader = load(
        hg.Mix({"short": short, "long": long}, weights={"short": 1, "long": 3}), epochs=None
    )
    rows = [row for step in range(300) for row in loader.describe(step)]
    counts = collections.Counter(row["part"] for row in rows)
    assert counts["long"] / len(rows) == pytest.approx(0.75, abs=0.01)
    each = collections.Counter(row["index"] for row in rows if row["part"] == "short")
    assert max(each.values()) - min(each.values()) <= 2
    loader.seek(300)
    assert {name: x["examples"] for name, x in loader.stats.parts.items()} == counts


def test_a_step_compiles_once_for_each_bucket_and_can_be_compiled_ahead():
    loader, traced = load(), []
    step = jax.jit(lambda batch, valid: traced.append(batch["x"].shape) or batch["x"].sum())
    ahead = {spec[0]["x"].shape: step.lower(*spec).compile() for spec in loader.element_specs}
    for element in loader:
        assert step(*element) == ahead[element[0]["x"].shape](*element)
    assert traced == [(8, 2), (4, 4), (2, 8)]


def test_frames_from_a_transform_go_by_a_column_and_a_longer_row_is_named(tmp_path, monkeypatch):
    records = [{"id": i, "frames": 1 + i % 8} for i in range(64)]
    source = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records))

    def make(extra):
        def decode(example, rng):
            return {"x": np.ones((example["frames"] + extra * (example["id"] == 9), 3), np.float32)}

        return load(source, batch_size=hg.Budget(16, "frames", 2), transform=decode)

    assert {batch["x"].shape for batch, _ in make(0)} == {(8, 2, 3), (4, 4, 3), (2, 8, 3)}
    monkeypatch.setattr(Entries, "build", None)
    with (
        pytest.raises(
            hg.SourceError, match="length 3 at index 9, record 9 of .*a.jsonl.*bucket of 2"
        ),
    ):
        list(make(1))


def test_a_labelled_mix_of_tokens_goes_by_a_column_of_its_text():
    texts = [{"text": "a" * n, "size": n} for n in [2] * 8 + [8] * 2]
    tokens = hg.sources.tokenized(texts, tokenizer=tokenizer_for(""), eos=None)
    options = {
        "batch_size": hg.Budget(16, "size", 2),
        "pad": hg.Pad({"tokens": 0}, lengths=LENGTHS),
    }
    loader = load(hg.Mix({"a": tokens}, label="part"), epochs=None, **options)
    assert {next(loader)[0]["tokens"].shape for _ in range(2)} == {(8, 2), (2, 8)}


def test_a_pair_goes_by_its_longer_side():
    pairs = [{"prompt": "q", "chosen": "a" * (i % 2 * 20), "rejected": "b"} for i in range(16)]
    options = {"tokenizer": tokenizer_for(CHATML), "template": CHATML}
    side = {"tokens": 0, "loss_mask": False}
    pad = hg.Pad({"chosen": side, "rejected": side}, lengths=(32, 64))
    loader = load(
        hg.sources.preferences(pairs, **options), batch_size=hg.Budget(256, multiple=2), pad=pad
    )
    assert sorted(x["rejected"]["tokens"].shape for x, _ in loader) == [(4, 64), (4, 64), (8, 32)]
    chats = hg.sources.chats(
        [[user("q"), assistant("a" * n)] for n in [1] * 8 + [20] * 4], **options
    )
    loader = load(chats, batch_size=hg.Budget(256, multiple=2), pad=hg.Pad(side, lengths=(32, 64)))
    assert sorted(int(x["loss_mask"].sum()) for x, _ in loader) == [8 * 2, 4 * 21]


def test_an_example_that_fits_no_bucket_is_named_with_a_filter_that_works(tmp_path):
    records = [{"id": i, "x": [i + 1] * n} for i, n in enumerate([8, 9, 1])]
    source = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records))
    with pytest.raises(hg.SourceError, match=r"record 1 of .*a.jsonl has length 9") as refusal:
        load(source)
    advice = str(refusal.value).partition("them out with ")[2].removesuffix(".")
    assert sorted(read(next(load(eval(advice))))[1]) == [0, 2]


MIX = {"a": SOME, "b": SOME}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": None}, "lengths of a Pad"),
        ({"batch_size": hg.Budget(16)}, "no room for multiple=8 rows of length 4"),
        ({"mesh": make_mesh(data=4)}, "4 shards. Pass multiple=4"),
        ({"shuffle": hg.Blocks(2, size=4)}, "Pass shuffle=True"),
        ({"source": hg.Mix(MIX, max_epochs=1)}, "hg.sources.concat"),
        (
            {"source": hg.Mix(MIX, weights={0: {"a": 1}, 8: {"b": 1}}), "epochs": None},
            "a loader for each stage",
        ),
        ({"source": [{"y": [1]}]}, "no column 'x'.*with by="),
        ({"source": [{"n": 1.5}], "batch_size": hg.Budget(16, "n", 2)}, "n is 1.5 in example 0"),
        (
            {"source": [{"n": 1}, {"n": None}], "batch_size": hg.Budget(16, "n", 2)},
            "n is None in example 1",
        ),
        ({"source": SOME[:1], "remainder": "drop"}, "would drop all 1"),
    ],
)
def test_what_a_budget_cannot_do_is_refused_with_what_to_do(options, message):
    with pytest.raises((hg.ConfigError, hg.SourceError), match=message):
        load(**options)


def test_a_state_needs_the_same_budget_but_not_the_same_end():
    (loader := load()).seek(3)
    state, expected = loader.get_state(), read(next(loader))
    (endless := load(epochs=None)).set_state(state)
    assert read(next(endless)) == expected
    others = {
        "rows for each length were": {"batch_size": hg.Budget(32, multiple=2)},
        "saved with a Budget": {"batch_size": 8},
    }
    for message, options in others.items():
        with pytest.raises(hg.StateError, match=message):
            load(**options).set_state(state)
    list(loader)
    with pytest.raises(hg.StateError, match="a bucket has had its last batch"):
        endless.set_state(loader.get_state())


def frozen_loader():
    parts = {
        "a": examples([i * 7 % 9 for i in range(50)]),
        "b": examples([i % 5 for i in range(20)], 100),
    }
    return load(hg.Mix(parts, weights={"a": 2, "b": 1}), epochs=None, seed=3)


def test_a_frozen_state_restores_to_its_frozen_batches():
    """The fixture is never edited."""
    frozen, loader = json.loads((FIXTURES / "budget_v1.json").read_text()), frozen_loader()
    loader.set_state(frozen["state"])
    assert [read(next(loader))[1] for _ in frozen["next"]] == frozen["next"]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=12), st.integers(1, 4))
def test_the_best_lengths_pad_no_more_than_any_others(lengths, count):
    def places(widths):
        return sum(min(x for x in widths if x >= n) for n in lengths)

    found = best_lengths(np.array(lengths), np.ones(len(lengths)), count, 1)
    others = itertools.combinations_with_replacement(set(lengths), count - 1)
    assert len(found) <= count
    assert places(found) == min(places([*each, max(lengths)]) for each in others)


def test_a_file_has_a_budget_that_is_prepared_and_explained(tmp_path, capsys, monkeypatch):
    write_jsonl(tmp_path / "a.jsonl", [{"x": [1] * n} for n in [8] * 48 + [24] * 16])
    (path := tmp_path / "run.yaml").write_text(
        "source: {kind: jsonl, paths: a.jsonl}\nbatch_size: {budget: 256}\n"
        "pad: {values: {x: 0}, lengths: [16, 32]}"
    )
    assert main(["prepare", str(path)]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Entries, "build", None)
        assert (
            sorted(x["x"].shape for x in hg.load_config(path).loader())
            == [(8, 32)] * 2 + [(16, 16)] * 3
        )
    capsys.readouterr()
    assert main(["explain", str(path), "--hosts", "2"]) == 0
    lines = [" ".join(x.split()) for x in capsys.readouterr().out.splitlines()]
    assert lines[-1].startswith("The shares are estimates")
    assert lines[-6:-1] == [
        "16 16 75.0% 60.0% 50.0%",
        "32 8 25.0% 40.0% 25.0%",
        "",
        "40.0% of places are padding. The least for so many lengths is 0.0%, with",
        "lengths: [8, 24]",
    ]
    assert main(["explain", str(path), "--hosts", "2", "--set", "batch_size.multipel=2"]) == 1
    assert "multiple" in capsys.readouterr().err
