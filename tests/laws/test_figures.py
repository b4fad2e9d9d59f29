"""Every figure that we report equals a count of the batches, or says that it is an estimate."""

import collections
import itertools
import json
import random

import jax
import numpy as np
import pytest
import yaml

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text import corpus
from tests.helpers import make_mesh

PADDING = -1
PAD = hg.Pad({"tokens": PADDING}, lengths=(4, 8, 16))
EVERY_ROW = {"remainder": "pad", "with_valid": True}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It has no merges, so each letter is a token."""
    return corpus.write_tokenizer(tmp_path_factory.mktemp("tokenizer"), corpus.tiny_spec(0))


def texts(rng, letter):
    return [{"text": letter * rng.randint(2, 16)} for _ in range(rng.randint(8, 14))]


def some_view(rng, source):
    views = [
        lambda: source,
        lambda: source[1:],
        lambda: source.select([0, 0, len(source) - 1]),
        lambda: hg.sources.concat([source, source[:1]]),
    ]
    return rng.choice(views)()


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=1), "prefetch": 0} | options)


def tokens_in_each_row(batch):
    if "inputs" in batch:
        return (np.asarray(batch["segment_ids"]) > 0).sum(axis=1)
    return (np.asarray(batch["tokens"]) != PADDING).sum(axis=1)


def assert_is_counted_or_an_estimate(figures, key, count):
    assert figures[key] == count or figures.get(f"{key}_are_estimated"), (key, figures, count)


def shortened(example, rng):
    if len(example["tokens"]) % 5 == 0:
        raise ValueError("a bad one")
    return example | {"tokens": example["tokens"][:3]}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["documents", "packed rows", "a budget", "a lossy transform"])
def test_a_loaders_stats_count_its_batches(kind, seed, tokenizer):
    rng = random.Random(f"{kind} {seed}")
    parts = {}
    for letter in "ab":
        part = hg.sources.tokenized(texts(rng, letter), tokenizer=tokenizer, eos=None)
        if kind == "packed rows":
            part = hg.Pack(part, seq_len=8, method="fit", too_long="truncate")
        parts[letter] = some_view(rng, part)

    mixing = {"weights": {"a": rng.randint(1, 3), "b": 1}, "label": "part"}
    mixing["unit"] = rng.choice(["examples", "tokens"])
    options = {"batch_size": 3, "shuffle": True, "seed": seed, "epochs": None}
    if kind != "packed rows":
        options["pad"] = PAD
    if kind == "a budget":
        options["batch_size"] = hg.Budget(32, multiple=1)
    else:
        mixing["max_epochs"] = rng.choice([1, 2])
    if kind == "a lossy transform":
        options |= {"transform": shortened, "skip_bad": 3}
    loader = load(hg.Mix(parts, **mixing), **EVERY_ROW, **options)

    counted = collections.Counter()
    for batch, valid in itertools.islice(loader, 20):
        counted["steps"] += 1
        counted["rows"] += len(valid)
        counted["bytes"] += sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
        stats = loader.stats
        for key in ("steps", "rows", "bytes"):
            assert getattr(stats, key) == counted[key]

        for name, figures in stats.parts.items():
            is_of_part = np.asarray(valid) & (np.asarray(batch["part"]) == figures["label"])
            counted[name, "examples"] += int(is_of_part.sum())
            counted[name, "tokens"] += int(tokens_in_each_row(batch)[is_of_part].sum())
            assert_is_counted_or_an_estimate(figures, "examples", counted[name, "examples"])
            assert_is_counted_or_an_estimate(figures, "tokens", counted[name, "tokens"])
            assert figures["epochs"] == figures["examples"] / len(parts[name])
            if figures["tokens_are_estimated"]:
                assert f"about {figures['tokens']:,} tokens" in str(stats)

    # Calling everything an estimate would satisfy the law, so whole epochs must be counts.
    given = sum(figures["examples"] for figures in stats.parts.values())
    assert given - stats.lost_rows == counted["a", "examples"] + counted["b", "examples"]
    for name, figures in stats.parts.items():
        if kind in ("documents", "packed rows") and figures["epochs"].is_integer():
            assert not figures["tokens_are_estimated"]
            assert figures["tokens"] == counted[name, "tokens"]


@pytest.mark.parametrize("seed", range(4))
def test_summaries_count_an_epochs_batches(seed, tokenizer):
    rng = random.Random(seed)
    records = [{"q": "q" * rng.randint(1, 8), "a": "a" * rng.randint(1, 8)} for _ in range(12)]
    columns = {"column": ["q", "a"], "train_on": "a"}
    documents = hg.sources.tokenized(records, tokenizer=tokenizer, eos=None, **columns)
    pad = hg.Pad({"tokens": PADDING, "loss_mask": False}, lengths=16)
    ((batch, valid),) = load(documents, batch_size=16, pad=pad, **EVERY_ROW)
    assert documents.summary["documents"] == valid.sum()
    assert documents.summary["tokens"] == tokens_in_each_row(batch)[valid].sum()
    assert documents.summary["targets"] == batch["loss_mask"].sum()

    packing = rng.choice([{"too_long": "truncate"}, {"too_long": "drop"}])
    rows = hg.Pack(documents, seq_len=8, **({"method": "concat"} if seed == 0 else packing))
    ((batch, valid),) = load(rows, batch_size=32, **EVERY_ROW)
    segment_ids = np.asarray(batch["segment_ids"])[valid]
    assert rows.summary["rows"] == valid.sum()
    assert rows.summary["fill"] == (segment_ids > 0).mean()
    if seed:
        segments = segment_ids.max(axis=1).sum()
        assert rows.summary["documents"] - rows.summary["dropped"] == segments


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_explain_counts_the_batches_of_the_run(remainder, seed, tmp_path, capsys):
    rng = random.Random(seed)
    lengths = {"a": rng.randint(9, 14), "b": rng.randint(9, 14)}
    for number, (name, length) in enumerate(lengths.items()):
        corpus.write_jsonl(tmp_path / f"{name}.jsonl", [{"part": number}] * length)
    source = {
        "kind": "mix",
        "sources": {name: {"kind": "jsonl", "paths": f"{name}.jsonl"} for name in lengths},
        "weights": {0: {"a": 1, "b": 1}, rng.randint(1, 8): {"a": 1, "b": 3}},
        "max_epochs": 1,
    }
    settings = {"source": source, "batch_size": {0: 2, 6: 4}, "remainder": remainder}
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(settings))
    assert main(["explain", str(path), "--hosts", "1", "--steps", "100", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)

    loader = hg.load_config(path).loader(mesh=make_mesh(data=1), with_valid=True)
    batches = [batch["part"][valid].tolist() for batch, valid in loader]
    parts = list(itertools.chain(*batches))
    for stage in facts["stages"]:
        before = parts[: stage["position"]]
        for number, (name, length) in enumerate(lengths.items()):
            assert stage["epochs"][name] == before.count(number) / length
    assert facts["stages"][-1]["position"] == len(parts)
    assert facts["stages"][-1]["step"] == len(batches) == len(loader)


def test_explain_gives_the_shapes_and_bytes_of_a_batch():
    mesh = make_mesh(data=2, model=2)
    source = {"x": np.zeros((8, 6), np.float64), "y": np.zeros(8, np.uint8)}
    options = {
        "batch_size": 4,
        "mesh": mesh,
        "partition": {"x": jax.P("data", "model"), "*": "batch"},
    }
    facts = hg.explain({key: column[0] for key, column in source.items()}, **options).as_dict()
    batch = next(hg.Loader(source, **options))
    for leaf, array in zip(facts["leaves"], jax.tree.leaves(batch), strict=True):
        stored = array.addressable_shards[0].data
        assert leaf["global"] == {"shape": list(array.shape), "bytes": array.nbytes}
        assert leaf["device"] == {"shape": list(stored.shape), "bytes": stored.nbytes}
