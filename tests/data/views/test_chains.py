"""Random chains of views, against plain Python lists."""

import collections
import pickle
import random

import numpy as np
import pytest

import hostglobal as hg
from tests.data.text.corpus import encoder, write_tokenizer
from tests.data.views import data, model
from tests.data.views.chains import STEPS, chain, shifted
from tests.helpers import make_mesh, outcome, whole_of


def first_id(example, rng):
    return np.int32(np.ravel(example["id"])[0])


def load(source, **options):
    defaults = {"mesh": make_mesh(data=1), "batch_size": 5, "prefetch": 0}
    return hg.Loader(source, remainder="pad", with_valid=True, **defaults | options)


@pytest.mark.parametrize("form", data.FORMATS)
def test_a_chain_gives_what_a_list_does_and_knows_each_record(tmp_path, form):
    opened = data.write(tmp_path, form)
    for seed in range(25):
        source, items = chain(rng := random.Random(seed), *opened)
        ids = [example["id"] for example, _ in items]
        assert data.ids(source) == ids == source.read_batch(range(len(ids)))["id"].tolist()
        assert [x["tokens"][0] for x in pickle.loads(pickle.dumps(source))] == [
            example["tokens"][0] for example, _ in items
        ]
        assert chain(random.Random(seed), *opened)[0].fingerprint == source.fingerprint
        loader = outcome(lambda: load(source, shuffle=hg.Blocks(2, 3), transform=first_id))  # noqa: B023
        if isinstance(loader, hg.ConfigError):
            assert "do not ascend" in str(loader)
            loader = load(source, shuffle=True, transform=first_id)
        rows = [
            (step, *each)
            for step in range(len(loader))
            for each in enumerate(loader.describe(step))
        ]
        found = [i for batch, valid in loader for i in whole_of(batch)[whole_of(valid)].tolist()]
        assert sorted(row["index"] for _, _, row in rows) == list(range(len(ids)))
        assert found == [ids[row["index"]] for _, _, row in rows]
        places = [(row["records"][0]["file"], row["records"][0]["record"]) for _, _, row in rows]
        assert places == [items[row["index"]][1] for _, _, row in rows]
        wanted = rng.choice(opened[1])[1]
        expected = [{"step": s, "row": r} for (s, r, _), at in zip(rows, places) if at == wanted]
        assert loader.find(*wanted) == expected


@pytest.mark.parametrize("form", ["parquet", "jsonl", "list"])
def test_windows_of_a_chain_never_cross_a_file_a_gap_or_an_episode(tmp_path, form):
    opened = data.write(tmp_path, form)
    for seed in range(20):
        steps = ["conditions", "map", "forward slice"]
        source, items = chain(rng := random.Random(seed), *opened, steps=steps)
        options = rng.choice([1, 2, 3]), rng.choice([None, "episode"]), rng.choice([1, 2])
        expected = model.windows(items, *options)
        if not expected:
            with pytest.raises(hg.SourceError, match="there is no window"):
                source.windows(*options, across_files=False)
            continue
        view = source.windows(*options, across_files=False)
        assert [x["id"].tolist() for x in view] == [[x["id"] for x, _ in each] for each in expected]
        assert list(view[0]["episode"]) == [x["episode"] for x, _ in expected[0]]
        loader, wanted = load(view, transform=first_id), rng.choice(items)[1]
        holding = [i for i, each in enumerate(expected) if wanted in [at for _, at in each]]
        assert [5 * at["step"] + at["row"] for at in loader.find(*wanted)] == holding


def test_windows_after_a_sort_are_those_of_records_that_were_written_so(tmp_path):
    source, _ = data.write(tmp_path, "list")
    for seed in range(10):
        rng = random.Random(seed)
        shuffled = rng.sample(data.RECORDS, len(data.RECORDS))
        records = sorted(shuffled, key=lambda record: record["episode"])
        ordered = source.select([record["id"] for record in records])
        items = [(record, (None, number)) for number, record in enumerate(records)]

        view, items = chain(rng, ordered, items, steps=["conditions", "map"])
        expected = [[x["id"] for x, _ in each] for each in model.windows(items, 2, "episode", 1)]
        if expected:
            assert [x["id"].tolist() for x in view.windows(2, by="episode")] == expected
        else:
            with pytest.raises(hg.SourceError, match="there is no window"):
                view.windows(2, by="episode")


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
@pytest.mark.parametrize("order", ["views of tokens", "tokens of views", "no tokenizer"])
def test_packed_rows_of_a_chain_have_each_kept_pair_once_beside_its_id(tmp_path, form, order):
    def tokenized(source):
        return hg.sources.tokenized(source, tokenizer=tokenizer, eos=0, bos=1, keep=["id"])

    (texts, all_items), tokenizer, encode = (
        data.write(tmp_path, form),
        write_tokenizer(tmp_path),
        encoder(),
    )
    if order != "no tokenizer":
        all_items = [(x | {"tokens": [1, *encode(x["text"]), 0]}, at) for x, at in all_items]
    for seed in range(10):
        rng = random.Random(seed)
        if order == "tokens of views":
            source, items = chain(rng, texts, data.write(tmp_path, "list")[1], STEPS)
            source, items = tokenized(source), [all_items[x["id"]] for x, _ in items]
        else:
            source = tokenized(texts) if order == "views of tokens" else texts
            source, items = chain(rng, source, all_items, STEPS)
        options = rng.choice([{}, {"method": "fit", "too_long": "split"}])
        rows, pairs = hg.Pack(source, seq_len=12, keep=["id"], **options), collections.Counter()
        for row in rows:
            assert len(row["id"]) == row["segment_ids"].max()
            for x, y, segment in zip(row["inputs"], row["targets"], row["segment_ids"]):
                pairs[row["id"][segment - 1], x, y] += bool(segment)
        expected = [
            (x["id"], *pair) for x, _ in items for pair in zip(x["tokens"], x["tokens"][1:])
        ]
        assert +pairs == collections.Counter(expected)
        if order != "no tokenizer":
            assert source._dataset.token_count == sum(len(x["tokens"]) for x, _ in items)
        example, place = rng.choice(items)
        loader = load(rows, partition={"id": "host", "*": "full"})
        holding = [i for i, row in enumerate(rows) if example["id"] in row["id"]]
        assert [5 * at["step"] + at["row"] for at in loader.find(*place)] == holding


def test_a_mix_of_chains_is_the_same_with_threads_and_workers(tmp_path):
    opened = {form: data.write(tmp_path, form) for form in data.FORMATS}
    parts = {
        f"{form} {seed}": chain(random.Random(seed), *opened[form])[0]
        for form in data.FORMATS
        for seed in (1, 2)
    }
    first, second = (parts[f"{form} 1"] for form in ("parquet", "jsonl"))
    parts["zip"] = hg.sources.zip([first, second]).map(shifted)
    parts["concat"] = hg.sources.concat(list(parts.values())).map(shifted)
    parts["windows"] = opened["jsonl"][0].map(shifted).windows(2)

    def run(**options):
        settings = {"mesh": make_mesh(), "batch_size": 32, "shuffle": True, "epochs": None}
        with hg.Loader(hg.Mix(parts), transform=first_id, **settings, **options) as loader:
            return [next(loader).tolist() for _ in range(8)]

    assert run() == run(read_threads=3) == run(workers=2)
