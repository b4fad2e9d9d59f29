"""A `Rolling` gives what plain Python says, however it is read and wherever it is restored."""

import collections
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostglobal as hg
from tests.helpers import FIXTURES, make_mesh
from tests.loader.order import oracle
from tests.loader.rolling import model
from tests.loader.rolling.model import Recorded, good_rows, load, take, through_json

SIZES = st.lists(st.sampled_from([0, 0, 1, 2, 5, 9]), min_size=1, max_size=7).filter(any)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Gives a new folder at each call, with an empty cache in force."""
    root = tmp_path_factory.mktemp("rolling")

    def new_folder():
        folder = Path(tempfile.mkdtemp(dir=root))
        hg.configure(cache=folder / "cache")
        return folder

    return new_folder


@settings(max_examples=20)
@given(data=st.data(), sizes=SIZES, files=st.integers(1, 4), seed=st.integers(0, 3))
def test_it_gives_the_models_rows_and_restores_at_any_step(scratch, data, sizes, files, seed):
    folder = scratch()
    ids = model.write(folder / "data", sizes)
    waves = model.rows_of_waves(ids, files, seed)
    order = {"shuffle": data.draw(st.booleans()), "seed": data.draw(st.integers(0, 3))}
    steps = 2 + sum(sizes) // 2  # two epochs, and a little more
    expected = model.expected(waves, 4 * steps, **order)

    def new_loader(function):
        ways = {
            "mesh": make_mesh(data=data.draw(st.sampled_from([1, 2, 4]))),
            "prefetch": data.draw(st.sampled_from([0, 1, 5])),
            "read_threads": data.draw(st.sampled_from([1, 3])),
        }
        rolling = hg.Rolling(f"{folder}/data/*.jsonl", function, files=files, seed=seed)
        return load(rolling, **order, **ways)

    with new_loader(good_rows) as loader:
        states = [loader.get_state()]
        rows = []
        for _ in range(steps):
            rows += take(loader, 1)
            states.append(loader.get_state())
    assert rows == expected
    assert sorted(rows[: sum(sizes)]) == sorted(itertools.chain(*ids))

    step = data.draw(st.integers(0, steps))
    if data.draw(st.booleans()):
        scratch()
    function = Recorded()
    with new_loader(function) as loader:
        loader.set_state(through_json(states[step]))
        visits = list(itertools.islice(model.stream(waves), 4 * step))
        present = [model.waves_of(len(sizes), files, seed)[wave] for _, wave, _ in visits[-1:]]
        assert function.calls == present
        assert loader.get_state() == states[step]
        assert take(loader, steps - step) == expected[4 * step :]
        assert loader.get_state() == states[-1]


@settings(max_examples=15)
@given(data=st.data(), web=SIZES, code=SIZES, files=st.integers(1, 3), shuffle=st.booleans())
def test_in_a_mix_each_part_gives_its_own_rows_in_its_turns(
    scratch, data, web, code, files, shuffle
):
    folder = scratch()
    waves = {
        "code": model.rows_of_waves(model.write(folder / "code", code, first=1000), files),
        "web": model.rows_of_waves(model.write(folder / "web", web, first=2000), files),
    }
    weights = {name: data.draw(st.integers(1, 5)) for name in ("code", "plain", "web")}
    plain = [{"id": row, "good": True} for row in range(7)]

    def new_loader():
        parts = {name: hg.Rolling(folder / name, good_rows, files=files) for name in waves}
        mix = hg.Mix(parts | {"plain": plain}, weights=weights, label="part")
        return load(mix, shuffle=shuffle, prefetch=data.draw(st.sampled_from([0, 3])))

    by_part = {name: model.expected(waves[name], 48, shuffle=shuffle, name=name) for name in waves}
    by_part["plain"] = [
        oracle.locate(count, [("plain", 7, 1)], 0, shuffle)[1] for count in range(48)
    ]
    turns = [oracle.part_at(position, list(weights.values())) for position in range(48)]
    expected = [by_part[list(weights)[part]][count] for part, count in turns]

    step = data.draw(st.integers(0, 11))
    with new_loader() as loader:
        assert take(loader, step) == expected[: 4 * step]
        state = through_json(loader.get_state())
        assert take(loader, 1, "part") == [part for part, _ in turns[4 * step : 4 * step + 4]]
    scratch()
    with new_loader() as loader:
        loader.set_state(state)
        assert take(loader, 12 - step) == expected[4 * step :]


@settings(max_examples=8)
@given(data=st.data(), sizes=SIZES, files=st.integers(1, 3))
def test_seek_describe_and_find_agree_with_the_batches(scratch, data, sizes, files):
    folder = scratch()
    ids = model.write(folder / "data", sizes)
    shuffle = data.draw(st.sampled_from([False, True, hg.Blocks(2, size=3)]))

    def new_loader():
        return load(hg.Rolling(folder / "data", good_rows, files=files), shuffle=shuffle)

    with new_loader() as loader:
        rows = take(loader, 12)

    # Whatever the shuffle, a position has the model's epoch and wave, and a wave has its rows.
    visits = list(itertools.islice(model.stream(model.rows_of_waves(ids, files)), 48))
    described = []
    with new_loader() as loader:
        for step in data.draw(st.permutations(range(12))):
            for row, about in enumerate(loader.describe(step)):
                (record,) = about["records"]
                assert (
                    ids[model.number_of(record["file"])][record["record"]] == rows[4 * step + row]
                )
                assert (about["epoch"], about["wave"]) == visits[about["position"]][:2]
                described.append((about["epoch"], rows[4 * step + row]))
    assert len(set(described)) == 48

    file = data.draw(st.sampled_from([number for number, size in enumerate(sizes) if size]))
    with new_loader() as loader:
        places = [place for place, row in enumerate(rows) if row == ids[file][0]]
        found = loader.find(folder / f"data/{file:02}.jsonl", 0, steps=12)
        assert [4 * match["step"] + match["row"] for match in found] == places
        assert loader.find(folder / f"data/{file:02}.jsonl", sizes[file], steps=12) == []

    with new_loader() as loader:
        for step in data.draw(st.lists(st.integers(0, 11), min_size=1, max_size=3)):
            loader.seek(step)
            state = loader.get_state()
            assert take(loader, 1) == rows[4 * step : 4 * step + 4]
            loader.set_state(state)
            assert take(loader, 1) == rows[4 * step : 4 * step + 4]


def test_under_blocks_a_batch_draws_on_one_block_of_each_lane(tmp_path):
    from pyarrow import parquet, table

    for number in range(6):
        ids = np.arange(32) + 100 * number
        parquet.write_table(table({"id": ids}), tmp_path / f"{number}.parquet", row_group_size=8)
    rolling = hg.Rolling(f"{tmp_path}/*.parquet", hg.sources.parquet, files=2)
    with load(rolling, shuffle=hg.Blocks(2), batch_size=8) as loader:
        rows = np.array(take(loader, 48))
        stats = loader.stats

    every_row = sorted(100 * number + row for number in range(6) for row in range(32))
    assert sorted(rows[:192]) == sorted(rows[192:]) == every_row
    assert rows[:192].tolist() != rows[192:].tolist()
    # Each half of a batch is one lane, and so one host's.
    for half in rows.reshape(-1, 4):
        assert len({(row // 100, row % 100 // 8) for row in half}) == 1
    assert 0 < stats.used_bytes <= stats.fetched_bytes < 1.6 * stats.used_bytes


def test_waves_are_even_and_do_not_depend_on_where_or_how_the_files_are_named(tmp_path):
    model.write(tmp_path / "data", [1] * 10)
    shutil.copytree(tmp_path / "data", tmp_path / "a/copy")
    backwards = sorted((tmp_path / "data").iterdir(), reverse=True)
    spellings = [f"{tmp_path}/data/*", f"{tmp_path}/a/copy/{{00..09}}.jsonl", backwards]

    states = []
    for paths in spellings:
        function = Recorded()
        with load(hg.Rolling(paths, function, files=4), prefetch=0) as loader:
            take(loader, 2)
            states.append(loader.get_state())
        assert function.calls[:3] == model.waves_of(10, 4)
    assert sorted(map(len, model.waves_of(10, 4))) == [3, 3, 4]
    assert states[0] == states[1] == states[2]


def by_tokens(folder, functions):
    """A mix of short and long documents, in which a third part joins later."""
    parts = {name: hg.Rolling(folder / name, functions[name], files=1) for name in functions}
    weights = {0: {"long": 1, "short": 1}, 400: {"long": 1, "short": 1, "late": 1}}
    mix = hg.Mix(parts, weights=weights, unit="tokens", label="part")
    return load(mix, batch_size=8, pad=hg.Pad({"tokens": 0}, lengths=(16,)), shuffle=True)


def test_tokens_are_weighed_by_the_first_waves_mean_which_a_state_keeps(tmp_path):
    from tests.data.text.corpus import write_jsonl, write_tokenizer

    tokenizer = write_tokenizer(tmp_path)
    (first_wave,), *_ = model.waves_of(4, 1)
    for name, length in {"long": 6, "short": 2, "late": 3}.items():
        for number in range(4):
            text = "#" * (length if number == first_wave else 9)  # a token for each
            write_jsonl(tmp_path / f"{name}/{number}.jsonl", [text] * 10)

    def documents(files):
        texts = hg.sources.jsonl(files)
        options = {"eos": None, "special": "text", "bad": "drop"}
        return hg.sources.tokenized(texts, tokenizer=tokenizer, **options)

    functions = {name: Recorded(documents) for name in ("long", "short", "late")}
    with by_tokens(tmp_path, functions) as loader:
        assert iter(loader).get_state()["position"] == loader.stats.steps == 0
        assert not any(function.calls for function in functions.values())
        labels = take(loader, 9, "part")
        state = through_json(loader.get_state())
        later = take(loader, 60, "tokens")
    assert collections.Counter(labels) == {0: 18, 1: 54}  # "long", and three times as many "short"

    functions = {name: Recorded(documents) for name in functions}
    with by_tokens(tmp_path, functions) as loader:
        loader.set_state(state)
        second_wave = model.waves_of(4, 1)[1]
        assert functions["long"].calls == functions["short"].calls == [second_wave]
        assert loader.stats.parts["long"]["epochs"] == pytest.approx(18 / 40)
        assert take(loader, 60, "tokens") == later


def test_a_mix_may_end_with_a_stage_that_has_no_rolling(tmp_path):
    waves = model.rows_of_waves(model.write(tmp_path / "data", [3, 3, 3]), files=1)
    last = [{"id": 900 + row, "good": True} for row in range(4)]
    parts = {"web": hg.Rolling(tmp_path / "data", good_rows, files=1), "last": last}
    mix = hg.Mix(parts, weights={0: {"web": 1}, 8: {"last": 1}}, max_epochs={"last": 1})
    with load(mix) as loader:
        assert len(loader) == 3
        rows = [row for batch in loader for row in np.asarray(batch["id"]).tolist()]
    assert rows == [*model.expected(waves, 8), 900, 901, 902, 903]


def doubled(example, rng):
    return {"id": 2 * example["id"]}


def test_workers_transform_the_rows_of_every_wave(tmp_path):
    waves = model.rows_of_waves(model.write(tmp_path / "data", [3, 0, 5, 6]), files=1)
    rolling = hg.Rolling(tmp_path / "data", good_rows, files=1)
    with load(rolling, shuffle=True, transform=doubled, workers=1) as loader:
        assert take(loader, 8) == [2 * row for row in model.expected(waves, 32, shuffle=True)]


def frozen_loader(folder, name):
    model.write(folder, [5, 0, 9, 2, 7, 4])
    rolling = hg.Rolling(folder, good_rows, files=2, seed=1)
    if name == "bare":
        return load(rolling, shuffle=hg.Blocks(2, size=3), seed=2)
    plain = [{"id": 900 + row, "good": True} for row in range(7)]
    return load(hg.Mix({"web": rolling, "plain": plain}), shuffle=True, seed=2)


@pytest.mark.parametrize("name", ["bare", "mix"])
def test_a_frozen_state_restores_and_is_written_again(tmp_path, name):
    frozen = json.loads((FIXTURES / "loader_states_v5.json").read_text())[name]
    with frozen_loader(tmp_path / "data", name) as loader:
        loader.set_state(frozen["state"])
        assert through_json(loader.get_state()) == frozen["state"]
        assert take(loader, 12) == frozen["next"]
