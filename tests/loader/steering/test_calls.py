"""What `set_weights`, `skip`, `exclude` and `seen` refuse, and how they meet other features."""

import contextlib
import itertools
import json
import re

import grain
import jax.numpy as jnp
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hostglobal as hg
from hostglobal.loader.steering.changes import MOST_WEIGHT_CHANGES
from tests.data.text.corpus import END, write_jsonl, write_tokenizer
from tests.helpers import FIXTURES, drain, interrupted_at_line, make_mesh
from tests.loader.rolling import model as rolling_model


def load(source, **options):
    return hg.Loader(
        source, **{"batch_size": 4, "epochs": None, "mesh": make_mesh(data=2)} | options
    )


def numbers(**options):
    return hg.Mix({"web": np.arange(100), "code": 100 + np.arange(100)}, **options)


def take(loader, steps):
    return [row for _ in range(steps) for row in next(loader).tolist()]


def write_ids(path, ids):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": ids, "tokens": [[id_] * 3 for id_ in ids]}), path)
    return str(path)


def valid_ids(loader, steps):
    elements = [next(loader) for _ in range(steps)]
    return [id_ for batch, valid in elements for id_ in np.asarray(batch["id"])[valid].tolist()]


# Weights.


def test_weights_hold_from_the_next_step_until_a_written_stage():
    loader = load(numbers(weights={0: {"web": 1}, 12: {"web": 1, "code": 1}}), prefetch=8)
    assert take(loader, 1) == [0, 1, 2, 3]
    loader.set_weights({"code": jnp.float32(0.25), "web": np.float64(0)})
    assert take(loader, 3) == [100, 101, 102, 103, 104, 105, 106, 107, 108, 4, 109, 5]


def test_weights_at_every_step_keep_the_workers_the_labels_and_the_shares():
    parts = {"web": {"x": np.arange(50)}, "code": {"x": np.arange(50)}}
    mix = hg.Mix(parts, weights={"web": 1, "code": 0}, label="part", exact=False)
    with load(mix, workers=1, transform=lambda example, rng: example) as loader:
        next(loader)
        workers = psutil.Process().children()
        labels = []
        for step in range(40):
            loader.set_weights({"web": 1900 + step % 2, "code": 100})
            labels += next(loader)["part"].tolist()
        assert psutil.Process().children() == workers
    # A step is owed a fifth of a row of code, which only carried rounding can give.
    assert labels.count(mix.labels.index("code")) == 8


def test_a_state_folds_old_changes_and_stays_small():
    loader = load(numbers(), prefetch=0)
    for step in range(MOST_WEIGHT_CHANGES + 20):
        loader.set_weights({"web": 2 + step % 5, "code": 1})
        next(loader)
    state = json.dumps(loader.get_state())
    assert len(state) < 20_000

    resumed = load(numbers())
    resumed.set_state(json.loads(state))
    assert take(resumed, 3) == take(loader, 3)
    assert resumed.describe(20) == loader.describe(20)
    for look_back in (resumed.describe, resumed.seek):
        with pytest.raises(hg.ConfigError, match="last 1,000 calls.*step 20 or a later"):
            look_back(19)


def test_unit_targets_weighs_by_the_tokens_that_have_a_loss():
    def rows(targets):
        mask = np.arange(9) >= 9 - targets
        return hg.Pack([{"tokens": np.full(9, targets), "loss_mask": mask}] * 5, seq_len=8)

    loader = load(hg.Mix({"few": rows(2), "many": rows(8)}, unit="targets"), batch_size=10)
    assert np.asarray(next(loader)["loss_mask"]).sum(1).tolist().count(2) == 8
    assert [part["targets"] for part in loader.seen().values()] == [16, 16]


# Mistakes.


def test_a_wrong_call_names_the_nearest_choice_and_changes_nothing(tmp_path):
    file = write_ids(tmp_path / "web-0.parquet", [1, 2, 3])
    parts = {
        "web": hg.sources.parquet(file, columns=["id"]),
        "code": {"id": np.arange(4, 8)},
        "wide": {"id": np.zeros((4, 2), int)},
    }
    mix = hg.Mix(parts, weights={"web": 1, "code": 1, "wide": 0}, max_epochs={"code": 0.5})
    loader = load(mix, with_valid=True)
    assert valid_ids(loader, 1) == [4, 1, 5, 2]
    state = loader.get_state()

    def record(file, number, **more):
        return [{"file": file, "record": number, **more}]

    refused = [
        ('Did you mean "web"', loader.set_weights, {"wbe": 1}),
        ("-1", loader.set_weights, {"web": -1}),
        ("nan", loader.set_weights, {"web": jnp.nan}),
        ("reached their max_epochs", loader.set_weights, {"code": 1}),
        ("wide", loader.set_weights, {"web": 1, "wide": 1}),
        ("steps must be", loader.skip, -1),
        ("Did you mean.*web-0", loader.exclude, record(tmp_path / "web-1.parquet", 0)),
        ("has no record 3. It has 3", loader.exclude, record(file, 0) + record(file, 3)),
        ("must name its part", loader.exclude, record(None, 0)),
        ('Did you mean "code"', loader.exclude, record(None, 0, part="cdoe")),
        ('pass its "records"', loader.exclude, loader.describe(0)),
        ("at most 100,000", loader.exclude, iter(lambda: record(file, 0)[0], None)),
    ]
    for message, call, argument in refused:
        with pytest.raises(hg.HostGlobalError, match=message):
            call(argument)
        assert loader.get_state() == state
    assert valid_ids(loader, 1) == [3, 1, 2, 3]


def test_a_loader_that_cannot_honour_a_call_refuses_it():
    ragged = hg.Mix({"web": [{"tokens": [1, 2]}] * 8})
    by_budget = load(ragged, batch_size=hg.Budget(16), pad=hg.Pad({"tokens": 0}, lengths=2))
    ending = numbers(max_epochs={"code": 0.03})
    refused = {
        "needs a Mix": lambda: load(np.arange(8)).set_weights({"web": 1}),
        "cannot go with a Budget": lambda: by_budget.set_weights({"web": 1}),
        "the mix would end": lambda: load(ending).set_weights({"code": 1}),
        "only 2 are left": lambda: load(np.arange(8), epochs=1).skip(3),
        "Pass with_valid=True": lambda: load(np.arange(8)).exclude({"file": None, "record": 1}),
    }
    for message, call in refused.items():
        with pytest.raises(hg.ConfigError, match=message):
            call()

    with_valid = load(np.arange(8), with_valid=True)
    with_valid.exclude({"file": None, "record": 1})
    with pytest.raises(hg.StateError, match="Pass with_valid=True"):
        load(np.arange(8)).set_state(with_valid.get_state())


# Exclusions.


def test_a_segment_takes_its_kept_values_with_it_and_no_token_moves(tmp_path):
    file = write_ids(tmp_path / "docs.parquet", [1, 2, 3, 4, 5, 6])
    rows = hg.Pack(hg.sources.parquet(file), seq_len=6, method="fit", pad_id=9, keep=["id"])
    partition = dict.fromkeys(rows[0], "full") | {"id": "host"}
    loader = load(rows, batch_size=2, partition=partition)
    loader.exclude([{"file": file, "record": 1}])

    batch = next(loader)
    assert batch["inputs"][0].tolist() == [1, 1, 9, 9, 3, 3]
    assert batch["segment_ids"][0].tolist() == [1, 1, 0, 0, 2, 2]
    assert [list(ids) for ids in batch["id"].value] == [[1, 3], [4, 5, 6]]
    assert rows[0]["inputs"].tolist() == [1, 1, 2, 2, 3, 3]

    marks = [record.get("excluded") for record in loader.describe(0)[0]["records"]]
    assert marks == [None, True, None]
    assert loader.find(file, 1, steps=5) == []
    assert len(loader.find(file, 0, steps=5)) == 5


def test_an_excluded_example_is_never_transformed_in_any_part_or_window(tmp_path):
    file = write_ids(tmp_path / "docs.parquet", [1, 2, 3, 4])
    ids = hg.sources.parquet(file, columns=["id"])
    mix = hg.Mix({"each": ids, "sums": ids.windows(2).map(lambda x: {"id": 10 * x["id"].sum()})})
    transformed = set()

    def transform(example, rng):
        transformed.add(int(example["id"]))
        return example

    loader = load(mix, with_valid=True, transform=transform, prefetch=0)
    loader.exclude([{"file": file, "record": 1}])
    transformed.clear()
    assert set(valid_ids(loader, 6)) == transformed == {1, 3, 4, 70}


def test_exclusions_follow_their_file_into_a_copy_and_a_grown_glob(tmp_path):
    file = write_ids(tmp_path / "old/b.parquet", [1, 2, 3, 4])

    def loader_of(folder, **options):
        source = hg.sources.parquet(tmp_path / folder, columns=["id"])
        return load(source, with_valid=True, **options)

    loader = loader_of("old")
    loader.exclude([{"file": file, "record": 2}])
    loader.skip(1)
    assert valid_ids(loader, 1) == [1, 2, 4]
    state = loader.get_state()
    assert "parquet" not in json.dumps(state)

    write_ids(tmp_path / "new/b.parquet", [1, 2, 3, 4])
    copy = loader_of("new")
    copy.set_state(state)
    assert valid_ids(copy, 1) == [1, 2, 4]

    write_ids(tmp_path / "new/a.parquet", [5, 6, 7, 8])
    with pytest.raises(hg.StateError) as refusal:
        loader_of("new").set_state(state)
    grown = loader_of("new", allow=re.search(r"changed-data:\w+", str(refusal.value))[0])
    grown.set_state(state)
    assert valid_ids(grown, 2) == [5, 6, 7, 8, 1, 2, 4]


def test_weights_outlast_a_change_of_the_data():
    loader = load(numbers())
    loader.set_weights({"code": 1})
    take(loader, 2)
    grown = hg.Mix({"web": np.arange(100), "code": 500 + np.arange(200)})
    advice = "loader.exclude. Add new files as another part, in a stage at position 8"
    with pytest.raises(hg.StateError, match=advice) as refusal:
        load(grown).set_state(loader.get_state())

    resumed = load(grown, allow=re.search(r"changed-data:\w+", str(refusal.value))[0])
    resumed.set_state(loader.get_state())
    assert take(resumed, 1) == [500, 501, 502, 503]
    assert resumed.seen()["code"]["examples"] == 12


@pytest.mark.parametrize(
    ("call", "argument", "expected"),
    [
        ("set_weights", {"web": 1}, [4, 6, 7, 0, 1, 2, 3]),
        ("skip", 1, [0, 1, 2, 3, 4, 6, 7]),
        ("exclude", {"file": None, "record": 7}, [4, 6, 0, 1, 2, 3]),
    ],
)
def test_a_change_after_a_seek_back_brings_later_exclusions_forward(call, argument, expected):
    loader = load(hg.Mix({"web": ids_from(0, 8)}), with_valid=True)
    loader.seek(9)
    loader.exclude({"file": None, "record": 5})
    loader.seek(1)
    getattr(loader, call)(argument)
    assert valid_ids(loader, 2) == expected


def test_weights_cannot_bring_in_rows_of_padding_that_the_loop_is_not_told_of(tmp_path):
    file = write_ids(tmp_path / "docs.parquet", [1, 2])
    parts = {"read": ids_from(0, 8), "unread": hg.sources.parquet(file, columns=["id"])}
    loader = load(hg.Mix(parts, weights={"read": 1, "unread": 0}))
    loader.exclude({"file": file, "record": 0})
    with pytest.raises(hg.ConfigError, match="Pass with_valid=True"):
        loader.set_weights({"unread": 1})


def ids_from(start, stop):
    return hg.sources.of({"id": np.arange(start, stop)})


def test_a_file_or_an_object_is_excluded_in_every_part_under_any_name(tmp_path):
    file = write_ids(tmp_path / "docs.parquet", [1, 2])
    (tmp_path / "link.parquet").symlink_to(file)
    shared = ids_from(3, 5)
    parts = {"a": shared, "b": shared, "c": ids_from(5, 7)}
    for name in ("docs", "link"):
        parts[name] = hg.sources.parquet(tmp_path / f"{name}.parquet", columns=["id"])
    loader = load(hg.Mix(parts), batch_size=10, with_valid=True)

    for row in loader.describe(0):
        if row["part"] in ("a", "docs") and row["index"] == 0:
            loader.exclude(row["records"])
    assert sorted(valid_ids(loader, 1)) == [2, 2, 4, 4, 5, 6]


def test_a_number_that_names_several_records_is_refused(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(65, dtype=np.int32))
    rows = {f"by {n}": hg.sources.tokens(tmp_path / "tokens.npy", seq_len=n) for n in (4, 8)}
    in_grain = grain.MapDataset.source([{"id": n} for n in range(8)]).map(dict)
    refused = {
        "in two ways": hg.Mix(rows, weights={0: {"by 4": 1}, 16: {"by 8": 1}}),
        "joins several sources": hg.sources.concat([ids_from(0, 4), ids_from(4, 8)]),
        "by Grain": in_grain.shuffle(1),
    }
    for message, source in refused.items():
        loader = load(source, with_valid=True, allow="repeated-documents")
        with pytest.raises(hg.ConfigError, match=message):
            loader.exclude(loader.describe(0)[1]["records"])

    zipped = hg.sources.zip([ids_from(0, 8), {"score": np.arange(8)}])
    for source in (in_grain, zipped, hg.sources.concat([zipped[:2], zipped[2:]])):
        loader = load(source, with_valid=True)
        loader.exclude(loader.describe(0)[1]["records"])
        assert valid_ids(loader, 3) == [0, 2, 3, 4, 5, 6, 7, 0, 2, 3]


def test_files_of_one_name_in_other_folders_are_told_apart_when_the_data_changes(tmp_path):
    def loader_of(**options):
        source = hg.sources.parquet(f"{tmp_path}/*/0.parquet", columns=["id"])
        return load(source, with_valid=True, **options)

    write_ids(tmp_path / "en/0.parquet", [1, 2])
    file = write_ids(tmp_path / "fr/0.parquet", [3, 4])
    loader = loader_of()
    loader.exclude({"file": file, "record": 0})
    next(loader)

    write_ids(tmp_path / "de/0.parquet", [5, 6])
    with pytest.raises(hg.StateError) as refusal:
        loader_of().set_state(loader.get_state())
    grown = loader_of(allow=re.search(r"changed-data:\w+", str(refusal.value))[0])
    grown.set_state(loader.get_state())
    assert valid_ids(grown, 2) == [5, 6, 1, 2, 4, 5, 6]


def test_a_restore_keeps_the_loader_s_own_exclusions_and_adds_none_to_a_new_loader():
    def banning(*records):
        loader = load(ids_from(0, 8), with_valid=True)
        loader.exclude({"file": None, "record": record} for record in records)
        return loader

    first = banning(4)
    next(first)
    state = first.get_state()
    same, longer = banning(4), banning(4, 6)
    same.set_state(state)
    longer.set_state(state)
    assert same.get_state() == state
    assert valid_ids(longer, 1) == [5, 7]

    first.exclude({"file": None, "record": 5})
    next(first)
    first.set_state(state)
    resumed, new = banning(), banning()
    resumed.set_state(first.get_state())
    new.set_state(state)
    assert valid_ids(first, 1) == valid_ids(resumed, 1) == [6, 7]
    assert valid_ids(new, 1) == [5, 6, 7]


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        ("set_weights", {"code": 1}),
        ("skip", 2),
        ("exclude", {"part": "web", "file": None, "record": 2}),
        ("seek", 5),
    ],
)
def test_ctrl_c_leaves_a_call_whole_or_unmade_and_says_if_a_restore_is_needed(call, argument):
    def at_step_1():
        mix = hg.Mix({"web": ids_from(0, 8), "code": ids_from(8, 16)})
        loader = load(mix, with_valid=True, prefetch=0, check="none")
        next(loader)
        return loader

    unchanged, changed = at_step_1(), at_step_1()
    getattr(changed, call)(argument)
    states = [unchanged.get_state(), changed.get_state()]
    rows = [valid_ids(unchanged, 1), valid_ids(changed, 1)]

    refusals = 0
    for line in itertools.count(1, 7):
        with at_step_1() as loader:
            with contextlib.suppress(KeyboardInterrupt), interrupted_at_line(line):
                getattr(loader, call)(argument)
                break
            state = loader.get_state()
            try:
                given = valid_ids(loader, 1)
            except hg.StateError as error:
                assert "Call set_state" in str(error)
                refusals += 1
                loader.set_state(state)
                given = valid_ids(loader, 1)
            assert given == rows[states.index(state)]
    assert refusals


def test_a_skip_inside_a_batch_of_another_size_is_never_replayed_in_part():
    loader = load(np.arange(24), epochs=1)
    loader.seek(2)
    loader.skip(1)
    other = load(np.arange(24), epochs=1, batch_size=6)
    other.set_state(loader.get_state())
    with pytest.raises(hg.ConfigError, match="position 8, where no batch begins"):
        other.seek(0)
    other.reset()
    assert take(other, 4) == [*range(24)]
    assert other.seen()[None]["examples"] == 24


# Counts.


@pytest.mark.parametrize("batch_size", [4, hg.Budget(32, multiple=2)], ids=["rows", "budget"])
def test_seen_counts_the_tokens_of_documents_that_are_not_packed(tmp_path, batch_size):
    write_jsonl(tmp_path / "texts.jsonl", ["a" * (1 + n % 14) for n in range(45)])
    texts = hg.sources.jsonl(tmp_path / "texts.jsonl")
    documents = hg.sources.tokenized(texts, tokenizer=write_tokenizer(tmp_path), eos=END)
    pad = hg.Pad({"tokens": -1}, lengths=(8, 16))
    options = {"batch_size": batch_size, "pad": pad, "shuffle": True, "with_valid": True}
    loader = load(documents, epochs=3, remainder="pad", **options)

    examples = 0
    tokens = 0
    for number, (batch, valid) in enumerate(loader):
        examples += int(valid.sum())
        tokens += int((np.asarray(batch["tokens"]) >= 0).sum())
        if number == 2:
            loader.skip(4)
        if number == 9:
            loader.exclude([{"file": tmp_path / "texts.jsonl", "record": n} for n in (3, 13, 40)])
        counts = {"examples": examples, "tokens": tokens, "targets": tokens}
        assert loader.seen() == {None: counts | {"epochs": examples / 45}}


def test_seen_has_none_for_what_it_cannot_know():
    loader = load(np.arange(8), epochs=1)
    drain(loader)
    assert loader.seen() == {None: {"examples": 8, "tokens": None, "targets": None, "epochs": 1}}


# Stored states.


def frozen_loader(folder):
    rolling_model.write(folder / "web", [5, 0, 9, 2])
    file = write_ids(folder / "code.parquet", list(range(900, 907)))
    parts = {
        "web": hg.Rolling(folder / "web", ids_of_good_rows, files=2),
        "code": hg.sources.parquet(file, columns=["id"]),
        "rare": {"id": np.arange(800, 803)},
    }
    return load(hg.Mix(parts, max_epochs={"rare": 2}), shuffle=True, with_valid=True)


def ids_of_good_rows(files):
    return rolling_model.good_rows(files).map(lambda example: {"id": example["id"]})


def test_a_frozen_state_restores_and_is_written_again(tmp_path):
    frozen = json.loads((FIXTURES / "loader_state_v6.json").read_text())
    assert frozen["state"]["version"] == 6
    assert all(frozen["state"]["fingerprint"]["steered"].values())
    with frozen_loader(tmp_path / "data") as loader:
        loader.set_state(frozen["state"])
        written = json.loads(json.dumps(loader.get_state()))
        del written["fingerprint"]["steered"]["contents"]
        assert written == frozen["state"] | {"version": 7}
        assert loader.seen() == frozen["seen"]
        assert valid_ids(loader, 12) == frozen["next"]
