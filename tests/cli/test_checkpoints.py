"""`seen`, and `--checkpoint` of the other commands, against the batches that a loader gave."""

import collections
import json
from itertools import pairwise

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.integrations import trainers
from tests.cli.test_show import CHAT, chat
from tests.data.text.chat.conversations import CHATML, spec_with
from tests.data.text.corpus import write_jsonl, write_tokenizer
from tests.helpers import make_mesh
from tests.io.cache.corpus import builds

# Records of part a have the ids 0 to 23, and those of part b 100 to 123.
ROWS = """
batch_size: 4
shuffle: true
epochs: null
partition: {id: full, text: skip}
source:
  kind: mix
  sources:
    a: {kind: jsonl, paths: a ROLLING}
    b: {kind: jsonl, paths: b}
"""
PACKED = """
batch_size: 4
shuffle: true
epochs: null
source:
  kind: mix
  label: part
  sources:
    a: {kind: jsonl, paths: a ROLLING}
    b: {kind: jsonl, paths: b}
  then:
    - tokenize: {tokenizer: tokenizer.json, eos: 0, special: text, bad: error}
    - pack: {seq_len: 16, method: fit, too_long: drop}
"""
WITH_AND_WITHOUT_WAVES = pytest.mark.parametrize("rolling", ["", ", rolling: {files: 1}"])
STEPS = [0, 1, 2, *range(5, 30)]  # that `steered_run` takes


def write_config(folder, text=ROWS, rolling=""):
    for part, first in (("a", 0), ("b", 100)):
        for file in range(3):
            ids = range(first + 8 * file, first + 8 * file + 8)
            write_jsonl(folder / f"{part}/{file}.jsonl", [{"id": n, "text": f"<{n}>"} for n in ids])
    write_tokenizer(folder, spec_with([]))
    (folder / "run.yaml").write_text(text.replace(" ROLLING", rolling))
    return folder / "run.yaml"


def open_loader(config, **options):
    options = {"mesh": make_mesh(data=2), "with_valid": True} | options
    return hg.load_config(config).loader(**options)


def steered_run(config, **options):
    """Saves a run in state.json, and gives its batches by step and its excluded records."""
    batches = {}
    with open_loader(config, **options) as loader:
        for step in STEPS:
            if step == 2:
                loader.set_weights({"a": 3, "b": 1})
            if step == 5:
                loader.skip(2)
            if step == 6:
                excluded = [row["records"][0] for row in loader.describe(7)[:2]]
                loader.exclude(excluded)
            batches[step] = jax.device_get(next(loader))
        config.with_name("state.json").write_text(json.dumps(loader.get_state()))
    return batches, excluded


def id_of(record):
    part, file = record["file"].removesuffix(".jsonl").split("/")[-2:]
    return {"a": 0, "b": 100}[part] + 8 * int(file) + record["record"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command on run.yaml. It gives what that printed, which is its error if it `fails`."""
    monkeypatch.chdir(tmp_path)

    def run(command, *words, fails=False):
        code = main([command, "run.yaml", *map(str, words)])
        printed = capsys.readouterr()
        assert code == int(fails), printed.err
        if fails:
            return printed.err
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


@pytest.mark.parametrize("check", ["none", "shapes", "all"])
def test_seen_counts_the_rows_that_were_trained_on_under_any_check(tmp_path, run, check):
    batches, _ = steered_run(write_config(tmp_path), check=check)
    ids = np.concatenate([batch["id"][valid] for batch, valid in batches.values()])
    counts = {"a": int((ids < 100).sum()), "b": int((ids >= 100).sum())}
    assert len(ids) < 4 * len(STEPS)

    for own_check in ("sampled", "none"):
        assert run("seen", "state.json", "--json", "--set", f"check={own_check}") == {
            "position": 120,
            "step": 30,
            "first_known_position": 0,
            "weight_changes": 1,
            "skips": [{"positions": [12, 20], "steps": [3, 5]}],
            "excluded_records": 2,
            "parts": [
                {"part": name, "examples": n, "tokens": None, "targets": None, "epochs": n / 24}
                for name, n in counts.items()
            ],
        }
    lines = run("seen", "state.json").splitlines()
    assert lines[1].split()[:4] == ["a", str(counts["a"]), "unknown", "unknown"]
    assert "skipped: steps 3-4" in lines


@WITH_AND_WITHOUT_WAVES
def test_seen_counts_tokens_with_any_batch_size_or_none(tmp_path, run, rolling):
    batches, _ = steered_run(write_config(tmp_path, PACKED, rolling))
    tokens = collections.Counter()
    for batch, _ in batches.values():
        for label, segment_ids in zip(batch["part"], batch["segment_ids"]):
            tokens["ab"[label]] += np.count_nonzero(segment_ids)

    for size, step in (("4", 30), ("7", None), ("null", None)):
        seen = run("seen", "state.json", "--json", "--set", f"batch_size={size}")
        assert {part["part"]: part["tokens"] for part in seen["parts"]} == tokens
        assert seen["step"] == step
    assert "skipped: positions 12-19" in run("seen", "state.json", "--set", "batch_size=null")


def save(loader, folder, how):
    """Saves step 1 beside another item of JSON, and gives a function that restores it."""
    if how == "v1":
        v1.save_checkpointables(folder / "1", {"data": loader, "other": {"n": 3}})
        return lambda into: v1.load_checkpointables(folder / "1", {"data": into})

    item = hg.checkpoint.Save(loader) if how == "ours" else ocp.args.JsonSave(loader.get_state())
    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=ocp.args.Composite(data=item, other=ocp.args.JsonSave({"n": 3})))

    def restore(into):
        item = hg.checkpoint.Restore(into) if how == "ours" else ocp.args.JsonRestore()
        with ocp.CheckpointManager(folder) as manager:
            restored = manager.restore(1, args=ocp.args.Composite(data=item))
        if how == "json":
            into.set_state(restored["data"])

    return restore


@pytest.mark.parametrize("how", ["ours", "v1", "json"])
def test_changes_survive_each_of_orbaxs_handlers(tmp_path, run, how):
    config = write_config(tmp_path)
    with open_loader(config) as loader, open_loader(config, mesh=make_mesh(data=4)) as resumed:
        loader.set_weights({"b": 1})
        loader.skip(2)
        next(loader)
        loader.exclude([{"file": str(tmp_path / "b/0.jsonl"), "record": n} for n in range(8)])
        save(loader, tmp_path / "saved", how)(resumed)
        steps = jax.device_get([next(resumed) for _ in range(15)])

    # Steps 3 to 5 end the first epoch of b, and the next twelve are two whole ones.
    ids = np.concatenate([batch["id"][valid] for batch, valid in steps[3:]])
    assert sorted(ids) == sorted([*range(108, 124)] * 2)
    for path in ("saved", "saved/1", "saved/1/data/"):
        seen = run("seen", path, "--json")
        assert [part["examples"] for part in seen["parts"]] == [0, 4]
        assert seen["excluded_records"] == 8


def test_seen_reads_the_trainers_checkpoints(tmp_path, run):
    """These are laid out as the trainers do it. tests/trainers has the real ones."""
    import tensorstore

    with open_loader(write_config(tmp_path)) as loader:
        stream = trainers.InStep(loader, lambda loader, step: loader.skip(1))
        next(stream)
        state = stream.state()
    array = trainers.as_array(state)

    (tmp_path / "maxtext/iter").mkdir(parents=True)
    (tmp_path / "maxtext/iter/process_0.json").write_text(json.dumps(state))
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/axlearn/gda/input_iter/hostglobal"}
    store = tensorstore.open(spec, create=True, dtype="uint8", shape=array.shape).result()
    store.write(array).result()
    tree = {"input_iter": {"hostglobal": array}, "model": np.zeros(2)}
    ocp.PyTreeCheckpointer().save(tmp_path / "with_orbax/state", tree)

    for path in ("maxtext", "maxtext/iter/process_0.json", "axlearn", "with_orbax"):
        seen = run("seen", path, "--json")
        assert (seen["step"], [part["examples"] for part in seen["parts"]]) == (2, [2, 2])


def test_a_wrong_or_ambiguous_checkpoint_is_refused(tmp_path, run):
    with open_loader(write_config(tmp_path)) as loader:
        text = json.dumps({"version": 1, "state": loader.get_state()})
    files = {
        "run/1/train/loader.json": text,
        "run/1/eval/loader.json": text,
        "saving/1/data/loader.json": text,
        "saving/2.orbax-checkpoint-tmp/data/loader.json": "",
        "wrapped/data/shard-00000-of-00002.json": "{}",
        "cut/data/loader.json": text[:40],
        "other.json": '{"loss": 3}',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    messages = {
        "nowhere": "does not exist",
        "a": "has no loader's state; it has ['0.jsonl',",
        "run/1": f"several steps or loaders: {tmp_path}/run/1/eval/loader.json, ",
        "wrapped": "the state of a wrapped iterator",
        "cut": "is not JSON, or is damaged",
        "other.json": "this is not a Loader's state",
    }
    for path, message in messages.items():
        assert message in run("seen", path, fails=True)
    assert run("seen", "run/1/train") == run("seen", "saving")
    error = run("seen", "saving", "--set", "seed=1", fails=True)
    assert "the seed was 0 and is now 1" in error and "the same --loader and --set" in error


@WITH_AND_WITHOUT_WAVES
def test_show_has_the_rows_that_the_loader_gave(tmp_path, run, rolling):
    batches, excluded = steered_run(write_config(tmp_path, rolling=rolling))

    def show(step, *words):
        return run("show", "--checkpoint", "state.json", "--step", step, *words)

    batch, valid = batches[7]
    records = [row["records"][0] for row in show(7, "--json")]
    assert ["excluded" not in record for record in records] == valid.tolist()
    assert [id_of(record) for record in records[2:]] == batch["id"][2:].tolist()

    show(7, "--html", "page.html")
    for text in (show(7), (tmp_path / "page.html").read_text()):
        assert text.count("is excluded, so its row is padding") == text.count("(excluded)") == 2
        assert "skipped" not in text
    assert f"<{batch['id'][2]}>" in show(7) and f"<{id_of(excluded[0])}>" not in show(7)

    assert all(row["skipped"] for row in show(4, "--json"))
    show(4, "--html", "page.html")
    for text in (show(4), (tmp_path / "page.html").read_text()):
        assert "The run skipped this step" in text
    assert "saved before this step" in show(30) and "saved before this step" not in show(29)


@WITH_AND_WITHOUT_WAVES
def test_show_blanks_only_the_excluded_segments_of_a_packed_row(tmp_path, run, rolling):
    batches, _ = steered_run(write_config(tmp_path, PACKED, rolling))
    words = "show", "--checkpoint", "state.json", "--step", 7
    records = [record for row in run(*words, "--json") for record in row["records"]]
    kept = [id_of(record) for record in records if "excluded" not in record]
    assert len(kept) == batches[7][0]["segment_ids"].max(axis=1).sum() <= len(records) - 2

    # Each document is under its own record.
    lines = run(*words).replace("⟦", "").splitlines()
    documents = [(place, line) for place, line in pairwise(lines) if line.startswith("    <")]
    assert [int(line.strip(" <").partition(">")[0]) for _, line in documents] == kept
    assert all(f"record {n % 100 % 8}, tokens" in place for n, (place, _) in zip(kept, documents))

    run(*words, "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [id_of(r) for r in records if f"<mark>{id_of(r)}&gt;" in page] == kept


@WITH_AND_WITHOUT_WAVES
def test_find_gives_the_places_at_which_a_record_was_trained_on(tmp_path, run, rolling):
    batches, _ = steered_run(write_config(tmp_path, rolling=rolling))
    places = collections.defaultdict(list)
    for step, (batch, valid) in batches.items():
        for row in np.flatnonzero(valid).tolist():
            places[batch["id"][row]].append({"step": step, "row": row})

    words = "find", "--checkpoint", "state.json", "--where", "id>=0", "--json"
    results = run(*words)
    assert len(results) == 48
    assert {id_of(result): result["found"] for result in results if result["found"]} == places
    further = run(*words, "--steps", 40)
    assert max(place["step"] for result in further for place in result["found"]) == 39


@WITH_AND_WITHOUT_WAVES
def test_explain_has_steered_weights_as_stages(tmp_path, run, rolling):
    config = write_config(tmp_path, rolling=rolling)
    config.write_text(config.read_text() + "  weights: {0: {a: 1, b: 1}, 80: {a: 1, b: 4}}")
    steered_run(config)
    words = "explain", "--hosts", 2, "--checkpoint", "state.json"
    facts = run(*words, "--json")
    assert [(x["step"], x["shares"]["a"], x["steered"], x["saved"]) for x in facts["stages"]] == [
        (0, 0.5, False, False),
        (2, 0.75, True, False),
        (20, 0.2, False, False),
        (30, 0.2, False, True),
    ]
    assert facts["stages"][2]["epochs"]["b"] == (4 + 18) / 24
    text = run(*words, "--leaf", "id=int32", "--leaf", "text=int32")
    assert "set_weights" in text and "skipped: steps 3-4\nexcluded records: 2" in text
    assert "no step begins there" in run(*words, "--set", "batch_size=14", fails=True)


def refusing_id_0(example, rng):
    if example["id"] == 0:
        raise ValueError("this record is damaged")
    return example


def test_a_damaged_record_that_the_run_excluded_stops_no_command(tmp_path, run):
    config = write_config(tmp_path, f"{ROWS}transform: {__name__}:refusing_id_0")
    with open_loader(config) as loader:
        file = str(tmp_path / "a/0.jsonl")
        (place, *_) = loader.find(file, 0, steps=12)
        loader.exclude([{"file": file, "record": 0}])
        (tmp_path / "state.json").write_text(json.dumps(loader.get_state()))

    given = "--checkpoint", "state.json"
    assert "excluded records: 1" in run("explain", "--hosts", 1, *given)
    assert "wrote" in run("show", *given, "--step", place["step"], "--html", "page.html")


def test_commands_say_what_a_state_has_forgotten(tmp_path, run, monkeypatch):
    monkeypatch.setattr("hostglobal.loader.spec.MOST_WEIGHT_CHANGES", 40)
    with open_loader(write_config(tmp_path), check="none", prefetch=0) as loader:
        for step in range(50):
            loader.set_weights({"ba"[step % 2]: 1})
            last_batch, _ = next(loader)
        (tmp_path / "state.json").write_text(json.dumps(loader.get_state()))

    assert [x["examples"] for x in run("seen", "state.json", "--json")["parts"]] == [100, 100]
    given = "--checkpoint", "state.json"
    stages = run("explain", "--hosts", 1, *given, "--json")["stages"]
    assert [stage["step"] for stage in stages] == list(range(10, 51))
    text = run("explain", "--hosts", 1, *given)
    assert "18 more; --json lists them all" in text and "Before position 40," in text
    found = run("find", *given, "--where", f"id={last_batch['id'][0]}")
    assert "step 49, row 0" in found and "steps before 10 are not searched" in found
    assert "Give step 10 or a later one" in run("show", *given, "--step", 9, fails=True)


def test_a_file_may_weigh_by_targets(tmp_path, run):
    write_tokenizer(tmp_path, spec_with([], special=["<|im_start|>", "<|im_end|>"]))
    (tmp_path / "chat.jinja").write_text(CHATML)
    # The rows are equally long, and have 2 and 6 targets with the end of the turn.
    write_jsonl(tmp_path / "short.jsonl", [chat(f"qqqq{n}", "a") for n in range(8)])
    write_jsonl(tmp_path / "long.jsonl", [chat(f"{n}", "aaaaa") for n in range(8)])
    (tmp_path / "run.yaml").write_text(
        f"""
        batch_size: 4
        epochs: null
        source:
          kind: mix
          unit: targets
          weights: {{short: 1, long: 1}}
          sources:
            short: {{kind: jsonl, paths: short.jsonl}}
            long: {{kind: jsonl, paths: long.jsonl}}
          then: [chat: {{{CHAT}}}, pack: {{seq_len: 32, method: fit, too_long: drop}}]
        """
    )
    run("prepare")
    run("prepare", "--check")
    with builds() as built, open_loader(tmp_path / "run.yaml") as loader:
        targets = [next(loader)[0]["loss_mask"].sum(axis=1).tolist() for _ in range(8)]
        (tmp_path / "state.json").write_text(json.dumps(loader.get_state()))
    assert not built
    assert collections.Counter(np.ravel(targets).tolist()) == {2: 24, 6: 8}

    stage = run("explain", "--hosts", 1, "--steps", 8, "--json")["stages"][-1]
    assert (stage["shares"], stage["epochs"]) == (
        {"short": 0.5, "long": 0.5},
        {"short": 3, "long": 1},
    )
    assert [part["targets"] for part in run("seen", "state.json", "--json")["parts"]] == [48, 48]
