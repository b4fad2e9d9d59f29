"""Windows with offsets by column, and with padded edges."""

import itertools
import random

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text.corpus import encoder, write_jsonl, write_tokenizer
from tests.data.views import data, model
from tests.data.views.chains import chain
from tests.data.views.test_chains import first_id, load
from tests.data.views.test_windows import files
from tests.helpers import make_mesh, whole_of

COLUMNS = ("id", "episode", "text", "tokens")


def without_nulls(example):
    return {name: example[name] for name in COLUMNS}


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(child) for key, child in value.items()}
    if isinstance(value, np.ndarray | np.generic | hg.Lazy):
        value = np.asarray(value).tolist()
    return list(map(as_lists, value)) if isinstance(value, list) else value


def random_size(rng):
    if rng.random() < 0.25:
        return rng.choice([1, 2, 4, 9])
    reach = rng.choice([range(-2, 3), range(1, 4), range(-3, 0), range(-9, 10)])
    names = rng.sample(COLUMNS, rng.choice([1, 2, 4]))
    return {name: rng.choices(reach, k=rng.choice([1, 2, 4])) for name in names}


def long_runs(items, by):
    """Runs that go on across files, in which only a missing id is a gap."""
    renumbered = [(example, (None, example["id"] % 100)) for example, _ in items]
    remaining = iter(items)
    return [list(itertools.islice(remaining, len(run))) for run in model.runs_of(renumbered, by)]


@pytest.mark.parametrize("form", ["parquet", "jsonl", "list"])
def test_windows_of_any_shape_are_those_of_plain_python(tmp_path, form):
    opened = data.write(tmp_path, form)
    for seed in range(30):
        rng = random.Random(seed)
        source, items = opened
        if rng.random() < 0.6:
            source, items = chain(rng, source, items, steps=["conditions", "forward slice"])
        if rng.random() < 0.4:
            source = source.map(without_nulls, version=1)
            items = [(without_nulls(example), place) for example, place in items]

        size = random_size(rng)
        by = rng.choice([None, "episode"])
        stride = rng.choice([1, 1, 2, 3, 7])
        options = {"edge": rng.choice(["drop", "pad"]), "across_files": rng.random() < 0.5}
        runs = long_runs(items, by) if options["across_files"] else model.runs_of(items, by)
        expected = model.shaped_windows(runs, size, stride, options["edge"])
        if not expected:
            with pytest.raises(hg.SourceError, match="there is no window"):
                source.windows(size, by, stride, **options)
            continue

        view = source.windows(size, by, stride, **options)
        for window, (wanted, _) in zip(view, expected, strict=True):
            assert window.keys() == wanted.keys()
            for name in wanted.keys() - {"score", "meta"}:
                assert as_lists(window[name]) == wanted[name]
        ids = [wanted["id"] for wanted, _ in expected]
        assert view.read_batch(range(len(view)))["id"].tolist() == ids

        used = {place for _, places in expected for place in places}
        unused = len(items) - len(used)
        assert view.summary == {"windows": len(ids), "examples": len(items), "unused": unused}

        loader = load(view, transform=first_id)
        rows = [row for step in range(len(loader)) for row in loader.describe(step)]
        described = [[(at["file"], at["record"]) for at in row["records"]] for row in rows]
        assert described == [places for _, places in expected]
        for _, place in [*rng.choice(runs)[:1], *rng.choice(runs)[-1:], rng.choice(items)]:
            holding = [i for i, (_, places) in enumerate(expected) if place in places]
            assert [5 * at["step"] + at["row"] for at in loader.find(*place)] == holding


def test_padding_repeats_the_nearest_example_of_the_episode(tmp_path):
    windows = files(tmp_path, "aaabb").windows({"id": [1, -1, 2]}, by="user", edge="pad")
    assert as_lists(windows.read_batch([0, 2, 3])) == {
        "user": ["a", "a", "b"],
        "id": [[1, 0, 2], [2, 1, 2], [4, 3, 4]],
        "id_is_pad": [[False, True, False], [True, False, True], [False, True, True]],
    }


@pytest.mark.parametrize("is_deferred", [False, True])
def test_lazy_columns_stay_lazy_and_only_their_own_offsets_are_read(is_deferred):
    class Frames:
        shape = (40, 3)
        dtype = np.dtype(np.int32)

        def __getitem__(self, key):
            read.update(range(40)[key[0]])
            return np.arange(120, dtype=np.int32).reshape(40, 3)[key]

    read = set()
    steps = hg.sources.of({"action": np.arange(40), "camera": hg.Lazy(Frames())})
    steps = steps.map(dict) if is_deferred else steps
    read.clear()
    both = steps.windows({"action": range(20), "camera": [-1, 0]}, edge="pad")[30]["camera"]
    alone = steps.windows({"action": range(20)}, edge="pad")[7]["camera"]
    plain = steps.windows(2)[3]["camera"]
    assert {type(both), type(alone), type(plain)} == {hg.Lazy}
    assert not read
    assert as_lists(both) == [[87, 88, 89], [90, 91, 92]]
    assert as_lists(alone) == [21, 22, 23]
    assert as_lists(plain) == [[9, 10, 11], [12, 13, 14]]
    assert read == {29, 30, 7, 3, 4}


def test_an_example_is_made_once_for_a_window():
    made = []
    steps = hg.sources.of({"x": np.arange(9), "y": np.arange(9)})
    noted = steps.map(lambda example: made.append(int(example["x"])) or example)
    windows = noted.windows({"x": [5, 1, 1, 6, 7], "y": [-3, 1]}, edge="pad")
    made.clear()
    assert windows[3]["x"].tolist() == [8, 4, 4, 8, 8]
    assert made == [0, 4, 8]


@pytest.mark.parametrize("form", ["table", "list"])
def test_an_edit_of_one_place_changes_no_other(tmp_path, form):
    source, _ = data.write(tmp_path, form)
    batch = source.windows({"tokens": [-1, 0, 1]}, edge="pad").read_batch([0, 0, 1])
    batch["tokens"][0][0][0] = -1
    batch["tokens_is_pad"][0] = True
    assert as_lists(batch["tokens"][0]) == [[-1, 1], [1, 1], [2, 2, 2]]
    assert as_lists(batch["tokens"][1]) == [[1, 1], [1, 1], [2, 2, 2]]
    assert as_lists(batch["tokens"][2][0]) == [1, 1]
    assert batch["tokens_is_pad"][1].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("size", "edge", "message"),
    [
        ({"acton": [0]}, "drop", 'no such column. Did you mean "action"'),
        ({"state": [0]}, "pad", "adds the column 'state_is_pad'"),
        (2, "pad", "adds the column 'is_pad'"),
        (2, "wrap", "edge cannot be 'wrap'"),
        ({}, "drop", "must name some columns"),
        ([-1, 0], "drop", "Name the columns"),
        ({"action": 50}, "drop", r"list of offsets.*range\(50\)"),
        ({"action": []}, "drop", "list of offsets"),
        ({"action": [0.1]}, "drop", "For seconds"),
        ({"action": range(10**30)}, "drop", "at most 1,048,576"),
        ({"action": [-(2**70)]}, "pad", "at most 1,048,576"),
    ],
)
def test_a_wrong_shape_is_refused(size, edge, message):
    steps = hg.sources.of(dict.fromkeys(["action", "state", "state_is_pad", "is_pad"], np.ones(4)))
    with pytest.raises(hg.ConfigError, match=message):
        steps.windows(size, edge=edge)
    assert len(steps.windows({"action": np.arange(2)}, edge="pad")) == 4
    assert len(steps.windows({"state": (0, 1)})) == 3


def test_columns_are_needed_but_not_in_every_example():
    with pytest.raises(hg.ConfigError, match="need examples that are dicts"):
        hg.sources.of(np.arange(4)).windows(2, edge="pad")
    late = hg.sources.of([{"id": 0}, {"id": 1, "note": "x"}]).windows({"note": [0, 1]})
    assert as_lists(late[0]) == {"id": 0, "note": [None, "x"]}

    masked = hg.sources.of([{"id": i, "x": np.ma.masked_equal([i], 1)} for i in range(3)])
    assert masked.windows({"id": [0, 1]})[1]["x"].mask.all()
    with pytest.raises(hg.SourceError, match="example 1 has masked values"):
        masked.windows({"x": [0, 1]})


def test_each_shape_has_its_own_fingerprint(tmp_path):
    source = files(tmp_path, "aaabb", "bbbcc")
    shapes = itertools.product([2, {"id": [0, 1]}, {"id": [1, 0]}], [None, "user"], [False, True])
    views = [
        source.windows(size, by, edge=edge, across_files=across_files)
        for size, by, across_files in shapes
        for edge in ("drop", "pad")
    ]
    assert len({view.fingerprint for view in views}) == 24

    listed = source.windows({"user": [0], "id": [0, 1]})
    assert listed.fingerprint == source.windows({"id": range(2), "user": (0,)}).fingerprint


def spoken(window):
    return {"text": " ".join(window["word"])}


def test_what_is_cached_of_a_padded_window_follows_the_file_before_and_its_runs(tmp_path):
    write_jsonl(tmp_path / "1.jsonl", [{"word": "last", "run": 1}])
    for word, by, expected in [("a", None, "a"), ("b", None, "b"), ("b", "run", "last")]:
        if by is None:
            write_jsonl(tmp_path / "0.jsonl", [{"word": word, "run": 0}])
        words = hg.sources.jsonl(tmp_path / "*.jsonl")
        windows = words.windows({"word": [-1, 0]}, by, edge="pad", across_files=True)
        texts = windows.map(spoken, version=1)
        documents = hg.sources.tokenized(texts, tokenizer=write_tokenizer(tmp_path), eos=0)
        assert documents[1]["tokens"].tolist() == [*encoder()(f"{expected} last"), 0]


def test_padded_windows_are_the_same_on_threads_and_workers_and_can_be_excluded(tmp_path):
    source, items = data.write(tmp_path, "parquet")
    size = {"id": [-5, 0, 2]}
    expected = model.shaped_windows(long_runs(items, None), size, 1, "pad")
    excluded = items[19][1]
    kept = [window["id"] for window, places in expected if excluded not in places]

    def run(steps, **options):
        windows = steps.windows(size, edge="pad", across_files=True)
        partition = {"id": "full", "id_is_pad": "full", "*": "skip"}
        settings = {"mesh": make_mesh(), "batch_size": 8, "partition": partition, "prefetch": 2}
        with load(windows, shuffle=hg.Blocks(2, 3), **settings, **options) as loader:
            loader.exclude([{"file": excluded[0], "record": excluded[1]}])
            rows = [whole_of(batch["id"])[whole_of(valid)] for batch, valid in loader]
            (seen,) = loader.seen().values()
        assert seen["examples"] == len(kept) == 45
        return np.concatenate(rows).tolist()

    ids = run(source)
    assert sorted(ids) == kept
    assert ids == run(source, read_threads=2) == run(source.map(without_nulls), workers=1)


def test_a_file_gives_offsets_as_lists_or_ranges(tmp_path, capsys):
    def config(size, more=""):
        (tmp_path / "run.yaml").write_text(
            "batch_size: 8\npartition: {id: full, '*': skip}\n"
            "source:\n  kind: jsonl\n  paths: '*.jsonl'\n"
            f"  then: [windows: {{size: {size}, by: user, {more}}}]\n"
        )
        return hg.load_config(tmp_path / "run.yaml")

    files(tmp_path, "aaaaabbb")
    for offsets in ("[-2, 0, 2]", "{start: -2, stop: 3, step: 2}"):
        with config(f"{{id: {offsets}}}", "edge: pad").loader() as loader:
            assert whole_of(next(loader)["id"])[3:6].tolist() == [[1, 3, 4], [2, 4, 4], [5, 5, 7]]
    assert main(["explain", str(tmp_path / "run.yaml"), "--hosts", "2"]) == 0

    config("{id: {stop: 4}}", "stride: 2")
    assert main(["prepare", str(tmp_path / "run.yaml")]) == 0
    assert "4 in no window" in capsys.readouterr().out

    for size, message in [
        ("{id: 50}", r"size.id.*a range, such as \{start"),
        ("{id: {end: 5}}", "offsets are a list"),
        ("{id: {start: 5}}", "has a `stop`"),
        ("{id: [0.5]}", r"size.id\[0\]"),
        ("{id: {stop: 1e20}}", "at most 1,048,576"),
    ]:
        with pytest.raises(hg.ConfigError, match=message):
            config(size)


def test_a_rolling_source_pads_each_wave(tmp_path):
    def chunks(paths):
        return hg.sources.jsonl(paths).windows({"id": [0, 2]}, by="user", edge="pad")

    files(tmp_path, "aaab", "ccdd")
    waves = hg.Rolling(tmp_path / "*.jsonl", chunks, files=1)
    options = {"mesh": make_mesh(), "partition": {"id": "full", "*": "skip"}, "epochs": None}
    with hg.Loader(waves, batch_size=8, **options) as loader:
        ids = sorted(whole_of(next(loader)["id"]).tolist())
    assert ids == [[0, 2], [1, 2], [2, 2], [3, 3], [4, 5], [5, 5], [6, 7], [7, 7]]
