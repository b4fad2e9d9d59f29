"""Our side of the adapters, with no trainer. `make test-trainers` runs the real ones."""

import json
import re
import shlex
import sys
import types

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.integrations import axlearn_labels, maxtext, maxtext_settings, trainers
from tests.data.text.corpus import END
from tests.helpers import FIXTURES, command, logged, make_mesh
from tests.trainers import data

ROW = hg.Pack(
    [{"tokens": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"tokens": [4, 5], "loss_mask": [1, 1]}],
    seq_len=4,
)[0]
CONFIG = {"max_target_length": data.LENGTH, "steps": 9, "enable_rampup_batch_size": False}
CONFIG |= {
    "enable_checkpointing": True,
    "checkpoint_period": 2,
    "enable_continuous_checkpointing": False,
}


def test_maxtext_attends_by_segment_and_weighs_only_targets():
    found = maxtext.ToMaxText(6, True, -1)(ROW | {"id": "left out"})
    assert {key: each.tolist() for key, each in found.items()} == {
        "inputs": [1, 2, 4, 0],
        "inputs_position": [0, 1, 0, 0],
        "inputs_segmentation": [1, 1, 2, 0],
        "targets": [2, 3, 5, 0],
        "targets_position": [0, 1, 0, 0],
        "targets_segmentation": [0, 1, 2, 0],
    }
    assert {each.dtype for each in found.values()} == {np.dtype(np.int32)}
    window = maxtext.ToMaxText(6, False, -1)({"inputs": [1, 2], "targets": [2, 3]})
    assert (*window["targets_segmentation"], *window["inputs_position"]) == (1, 1, 0, 1)


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        ((5, True, -1), ROW, "the token 5, but MaxText's vocab_size is 5"),
        ((6, False, -1), ROW, "2 documents, but MaxText has packing=false"),
        ((6, True, 1), ROW, "max_segments_per_seq=1"),
        ((6, True, -1), {"tokens": [1]}, "Add a pack step"),
    ],
)
def test_a_row_that_maxtext_would_misread_is_refused(settings, row, message):
    with pytest.raises(hg.ConfigError, match=message):
        maxtext.ToMaxText(*settings)(row)


@pytest.mark.parametrize("name", ["num_epoch", "enable_emergency_checkpoint", "enable_diloco"])
def test_a_setting_is_refused_by_name_with_a_value_that_is_accepted(name):
    with pytest.raises(hg.ConfigError, match=f"{name}=2 cannot") as refusal:
        maxtext_settings.check(types.SimpleNamespace(**CONFIG, **{name: 2}), None)
    advised = json.loads(re.search(r"Set \w+=(\w+)", str(refusal.value))[1].lower())
    maxtext_settings.check(types.SimpleNamespace(**CONFIG, **{name: advised}), None)


def test_the_command_refuses_arguments_for_other_pipelines_and_a_missing_maxtext(tmp_path):
    launch = "launch", "--hosts", 1, "-m", maxtext.__name__, data.write(tmp_path), "base.yml"
    for argument, message in (("hf_path=x", "hf_path would have no"), ("a=1", "not installed")):
        done = command(*launch, argument)
        assert done.returncode == 1 and message in done.stderr


def test_a_version_whose_seams_have_moved_is_refused_with_those_that_were_run(monkeypatch):
    name = "maxtext.trainers.pre_train.train"
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(main=print))
    with pytest.raises(hg.ConfigError, match="has no get_first_step.*0.2.7.*e591f30"):
        maxtext.run(None, [])


@pytest.fixture
def training(tmp_path):
    def make(*overrides, **settings):
        loader = trainers.open_loader(
            hg.load_config(data.write(tmp_path), overrides=overrides),
            "train",
            sharding=jax.NamedSharding(make_mesh(data=2), jax.P("data")),
            batch_size=4,
            convert=maxtext.ToMaxText(data.VOCABULARY, True, -1),
            is_training=True,
        )
        return maxtext.Training(loader, types.SimpleNamespace(**CONFIG | settings), object)

    return make


def test_a_saved_state_goes_on_only_at_its_own_step(training):
    first = training()
    first.start(0, None)
    assert next(first)["inputs"].shape == (4, data.LENGTH)
    state = json.loads(json.dumps(first.local_iterator.get_state()))
    second = training()
    second.local_iterator.set_state(state)
    with pytest.raises(hg.StateError, match="model after 2 steps, but the data after 1"):
        second.start(2, None)
    second.start(1, 5)  # a saved state wins over --start-step
    np.testing.assert_equal(*jax.device_get([next(first), next(second)]))
    with pytest.raises(hg.StateError, match="Set --start-step to 0"):
        training().start(1, None)


def test_what_maxtext_would_take_for_a_good_end_exits_with_an_error(training):
    with pytest.raises(SystemExit, match="does not say at which step"):
        next(training())
    unsaved = training()
    unsaved.start(0, None)
    with pytest.raises(SystemExit, match="does not put the data's state in its checkpoints"):
        list(unsaved)
    short = "loaders.train.epochs=1", "remainder=pad"
    with pytest.raises(hg.ConfigError, match=r"data ends after \d+ steps.*steps=1000"):
        training(*short, steps=1000).start(0, None)
    ending = training(*short, enable_checkpointing=False)
    ending.start(0, None)
    with pytest.raises(SystemExit, match="data ends after"):
        list(ending)


def test_a_frozen_state_of_version_1_restores():
    """The fixture is never edited. It is the array that AXLearn stores, without its padding."""
    text = (FIXTURES / "trainer_state_v1.json").read_bytes()
    state = trainers.state_in(np.frombuffer(text.ljust(1 << 18), np.uint8))
    stream = trainers.InStep(hg.Loader(np.arange(64), batch_size=8, mesh=make_mesh()))
    stream.start(3, state, None, "")
    assert next(stream).tolist() == list(range(24, 32))
    assert trainers.as_array(stream.state()).shape == (1 << 18,)


def open_loader(path, name, batch_size=8):
    return trainers.open_loader(
        hg.load_config(path),
        name,
        sharding=jax.NamedSharding(make_mesh(data=2), jax.P("data")),
        batch_size=batch_size,
        convert=dict,
        is_training=name == "train",
    )


def file_of_30_rows(folder, settings):
    (folder / "rows.jsonl").write_text("".join(f'{{"id": {row}}}\n' for row in range(30)))
    (folder / "data.yaml").write_text(f"source: {{kind: jsonl, paths: rows.jsonl}}\n{settings}")
    return folder / "data.yaml"


def ids_in(loader):
    return [row for batch, valid in loader for row in np.asarray(batch["id"])[np.asarray(valid)]]


def test_a_file_must_say_whether_training_is_shuffled(tmp_path):
    def ids_under(settings):
        return ids_in(open_loader(file_of_30_rows(tmp_path, settings), "train", batch_size=10))

    for settings in ("", "loaders: {train: {}, other: {shuffle: true}}"):
        with pytest.raises(hg.ConfigError, match="shuffle: true.*shuffle: false"):
            ids_under(settings)
    assert ids_under("shuffle: false\nloaders: {train: {}}") == list(range(30))
    shuffled = ids_under("loaders: {train: {shuffle: true}}")
    assert shuffled != sorted(shuffled) == list(range(30))


def test_an_evaluation_counts_every_row_though_training_drops_some(tmp_path):
    settings = "remainder: drop\nloaders: {train: {shuffle: false}}"
    assert len(ids_in(open_loader(file_of_30_rows(tmp_path, settings), "train", 16))) == 16
    settings = "remainder: drop\nloaders: {eval: {}}"
    assert ids_in(open_loader(file_of_30_rows(tmp_path, settings), "eval", 16)) == list(range(30))


def test_two_sizes_for_a_training_batch_are_refused(tmp_path):
    def check(settings, name):
        config = hg.load_config(file_of_30_rows(tmp_path, f"loaders: {{{name}: {{}}}}\n{settings}"))
        maxtext_settings.check_batch_sizes(config, name, 16, None)

    with pytest.raises(hg.ConfigError, match="batch_size: 8, but .*per_device_batch_size.* 16"):
        check("batch_size: 8", "train")
    with logged() as lines:
        check("batch_size: 16", "train")
        check("", "train")
        check("batch_size: 8", "eval")
    assert not lines


@pytest.fixture
def maxtext_files(tmp_path, monkeypatch):
    """A small stand-in for MaxText's folder of settings. It gives the path of a user's file."""
    files = {
        "base.yml": "{dataset_type: synthetic, hf_path: '', tokenizer_path: '', add_bos: true, "
        "train_data_columns: [text], grain_train_files: '', steps: 1}",
        "sft.yml": "{base_config: base.yml, hf_path: a/b, train_data_columns: [messages]}",
        "models/small.yml": "{add_bos: false}",
        "models/engram.yml": "{engram_layers: [1]}",
    }
    (tmp_path / "configs/models").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "configs" / name).write_text(text)
    monkeypatch.setenv("MAXTEXT_CONFIGS_DIR", str(tmp_path / "configs"))

    def write(text):
        (tmp_path / "run.yml").write_text(text)
        return str(tmp_path / "run.yml")

    return write


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{base_config: sft.yml}", r"hf_path \(in .*sft.yml\), train_data_columns"),
        ("{base_config: base.yml, tokenizer_path: t.model}", r"tokenizer_path \(in .*run.yml"),
        ("{base_config: base.yml, dataset_type: grain, grain_train_files: x}", "grain_train_files"),
        ("{base_config: base.yml, add_bos: false}", "add_bos"),
    ],
)
def test_data_settings_in_maxtexts_files_are_refused_with_arguments_that_undo_them(
    maxtext_files, text, named
):
    path = maxtext_files(text)
    with pytest.raises(hg.ConfigError, match=named) as refusal:
        maxtext_settings.completed([path])
    resets = shlex.split(str(refusal.value).partition("arguments: ")[2])
    assert maxtext_settings.completed([path, *resets])[: len(resets) + 1] == [path, *resets]


def test_only_maxtexts_defaults_and_a_models_own_tokenizer_are_accepted(maxtext_files, monkeypatch):
    path = maxtext_files(
        "{base_config: sft.yml, hf_path: null, train_data_columns: text, steps: 9}"
    )
    maxtext_settings.completed([path, "model_name=small"])
    maxtext_settings.completed([path, "model_name=engram", "tokenizer_path=a/b"])
    for argument in ("tokenizer_path=a/b", "add_bos=true"):
        with pytest.raises(hg.ConfigError, match="would have no effect"):
            maxtext_settings.completed([path, "model_name=small", argument])
    monkeypatch.setenv("M_HF_PATH", "a/b")
    with pytest.raises(hg.ConfigError, match=r"hf_path \(in \$M_HF_PATH"):
        maxtext_settings.completed([path])


def test_a_pad_token_that_is_ordinary_text_is_refused_before_any_batch(tmp_path):
    (tokenizer,) = trainers.tokenizers_of(open_loader(data.write(tmp_path), "train"))
    with pytest.raises(hg.ConfigError, match="ordinary text '!'.*pad_token_id"):
        axlearn_labels.PadToken(tokenizer.id_of("pad", "!"), [tokenizer])
    for unused in (tokenizer.id_of("pad", END), data.VOCABULARY):
        axlearn_labels.PadToken(unused, [tokenizer])


def test_a_pad_token_among_the_targets_is_refused_only_while_the_run_is_starting():
    def check(pad_token, labels, valid=(True, True)):
        batch = {"target_labels": np.array(labels)}
        step = hg.host_to_global_array((batch, np.array(valid)), mesh=make_mesh(data=2))
        pad_token.check(step, axlearn_labels.with_padding_marked(batch, np.array(valid)))

    with pytest.raises(hg.ConfigError, match="token 0 is a target.*pad_token_id"):
        check(axlearn_labels.PadToken(0, []), [[1, 2, 3], [4, 0, -1]])

    pad_token = axlearn_labels.PadToken(0, [])
    with logged() as lines:
        for _ in range(20):
            check(pad_token, [[1, 2, -1], [0, 0, 0]], valid=(True, False))
        assert not lines
        for _ in range(2):
            check(pad_token, [[1, 2, 3], [4, 0, -1]])
    assert ["rare target" in line for line in lines] == [True]
