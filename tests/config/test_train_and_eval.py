"""What a file's loaders must have in common, and what they must not."""

import re

import numpy as np
import pytest
import yaml

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.config import overlap
from tests.data.text.corpus import write_jsonl, write_tokenizer
from tests.helpers import logged
from tests.io.cache.corpus import builds

SPLIT = {"split": {"sizes": {"train": 0.75, "eval": 0.25}, "by": "id"}}
BY_POSITION = {"split": {"sizes": {"train": 0.75, "eval": 0.25}, "by": None}}
TOKENIZE = {"tokenize": {"tokenizer": "tokenizer.json", "eos": 0}}
PACK = {"pack": {"seq_len": 8}}


def files(paths, *steps):
    return {"kind": "jsonl", "paths": paths, "then": list(steps)}


def a(*steps):
    return files("a.jsonl", *steps)


def b(*steps):
    return files("b.jsonl", *steps)


def concat(*sources, then=()):
    return {"kind": "concat", "sources": list(sources), "then": list(then)}


def mix(weights=None, **parts):
    return {"kind": "mix", "sources": parts, "weights": weights, "label": "part"}


def select(start, stop):
    return {"select": {"start": start, "stop": stop}}


def where(operator, value):
    return {"filter": [["id", operator, value]]}


def tokens(seq_len, *steps):
    return {"kind": "tokens", "paths": "t.npy", "seq_len": seq_len, "then": list(steps)}


@pytest.fixture
def write(tmp_path):
    def write(train, evaluation, name="eval", **more):
        loaders = {"train": {"source": train}, name: {"source": evaluation, **more}}
        data = {"batch_size": 1, "partition": "host", "loaders": loaders}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(data))
        return tmp_path / "run.yaml"

    for name, first in (("a", 0), ("b", 40)):
        records = [{"id": i, "text": f"the end of {i}"} for i in range(first, first + 40)]
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    (tmp_path / "link.jsonl").symlink_to("a.jsonl")
    np.save(tmp_path / "t.npy", np.arange(65))
    write_tokenizer(tmp_path)
    return write


def make(path, name, **overrides):
    hg.load_config(path).loader(name, prefetch=0, **overrides).close()


OTHER_SEED = {"split": SPLIT["split"] | {"seed": 1}}
WINDOWS = {"windows": {"size": 4}}
# For each way to hold data out: the sources of `train`, of a sound `eval`, and of one that leaks.
HELD_OUT = {
    "other files": (a(), b(), a()),
    "a link": (a(), b(), files("link.jsonl")),
    "a glob": (files("[ab].jsonl", where("<", 40)), b(), files("[ab].jsonl")),
    "a split": (a(SPLIT), a(SPLIT), a()),
    "a split's seed": (a(SPLIT), a(where("<", 30), SPLIT), a(OTHER_SEED)),
    "a split's side": (a(SPLIT), a(SPLIT), a({"split": SPLIT["split"] | {"take": "train"}})),
    "a split by position": (a(BY_POSITION), a(BY_POSITION), a(where(">", 0), BY_POSITION)),
    "slices": (a(select(None, -8)), a(select(-8, None)), a(select(-9, None))),
    "filters": (a(where("<", 30)), a(where(">=", 30)), a(where(">=", 29))),
    "filters on tokens": (
        a(TOKENIZE, where("<", 30), PACK),
        a(where(">=", 30), TOKENIZE, PACK),
        a(where(">=", 29), TOKENIZE, PACK),
    ),
    "packed rows": (
        a(TOKENIZE, PACK, select(4, None)),
        a(TOKENIZE, PACK, select(None, 4)),
        a(TOKENIZE, {"pack": {"seq_len": 16}}, select(None, 4)),
    ),
    "windows": (
        a(select(None, 20), WINDOWS),
        a(select(20, None), WINDOWS),
        a(WINDOWS, select(19, None)),
    ),
    "rows of tokens": (
        tokens(4, select(4, None)),
        tokens(4, select(None, 4)),
        tokens(8, select(None, 4)),
    ),
    "a concat": (
        concat(a(), b(), then=[select(None, 50)]),
        b(select(10, None)),
        b(select(9, None)),
    ),
    "a part of a mix": (
        mix(x=a(SPLIT), y=b(where("<", 70))),
        mix(x=a(SPLIT), y=b(where(">=", 70))),
        mix(x=a(SPLIT), y=b()),
    ),
    "weights": (
        mix({"x": 1, "y": 0}, x=a(), y=b()),
        mix({"x": 0, "y": 1}, x=a(), y=b()),
        mix({0: {"y": 1}, 100: {"x": 1}}, x=a(), y=b()),
    ),
}


@pytest.mark.parametrize("way", HELD_OUT)
def test_both_loaders_are_refused_only_if_they_share_a_record(write, way):
    train, sound, leaking = HELD_OUT[way]
    for name in ("train", "eval"):
        with logged() as lines:
            make(write(train, sound), name)
        assert lines == []
        with pytest.raises(hg.ConfigError, match="loaders.eval.source.*train-eval-overlap"):
            make(write(train, leaking), name)


def test_the_error_names_a_shared_record_and_its_advice_works(write):
    with pytest.raises(hg.ConfigError, match="both read record 29 of .*a.jsonl") as raised:
        make(write(a(where("<", 30)), a(where(">=", 29)), "val"), "train")
    split, allow = map(yaml.safe_load, re.findall("`(.*?)`", str(raised.value)))
    split["split"]["by"] = "id"
    for name in ("train", "val"):
        make(write(a(split), a(split), "val"), name)
        make(write(a(), a(), "val", **allow), name)
        make(write(a(), a(), "val"), name, **allow)


def test_only_a_loader_that_is_named_for_evaluation_is_checked(write):
    for name in ("validation", "dev", "Test_hard"):
        with pytest.raises(hg.ConfigError, match="train-eval-overlap"):
            make(write(a(), a(), name), name)
    make(write(a(), a(), "score"), "train")


def test_an_evaluation_job_needs_none_of_the_training_data(write):
    with builds() as built:
        make(write(a(TOKENIZE, PACK), b()), "eval")
    assert built == {"indexed": 1}
    make(write(files("missing-*.jsonl"), b()), "eval")
    make(write(files("${NOT_SET}/a.jsonl"), b()), "eval")


COMMANDS = [
    ["prepare"],
    ["explain", "--hosts", "1", "--loader", "train"],
    ["show", "--step", "0", "--loader", "eval"],
    ["find", "--where", "id=3", "--steps", "4", "--loader", "train"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_each_command_refuses_what_a_run_does(write, capsys, command):
    rows = a(TOKENIZE, PACK)
    path = write(mix(x=rows, y=rows), a(where("<", 5)))
    arguments = [command[0], str(path), *command[1:]]
    assert main(arguments) == 1
    assert "train-eval-overlap" in capsys.readouterr().err

    path = write(mix(x=rows, y=rows), mix(x=rows, y=rows))
    assert main([*arguments, "--set", "allow=train-eval-overlap"]) == 1
    assert '`allow: "repeated-documents"`' in capsys.readouterr().err
    assert main([*arguments, "--set", "allow=[train-eval-overlap, repeated-documents]"]) == 0


def test_prepare_refuses_a_plain_overlap_before_it_builds_anything(write):
    with builds() as built:
        assert main(["prepare", str(write(a(TOKENIZE), a(TOKENIZE))), "--share", "0/2"]) == 1
    assert not built


def test_prepare_compares_two_loaders_once(write, monkeypatch):
    compared = []
    monkeypatch.setattr(overlap, "first_shared", lambda *both: compared.append(both))
    train = concat(a(), b(), then=[where("<", 30)])
    evaluation = concat(a(), b(), then=[where(">=", 30)])
    assert main(["prepare", str(write(train, evaluation))]) == 0
    assert len(compared) == 1


def test_other_loaders_number_the_parts_of_a_mix_as_train_does(write):
    parts = {"web": a(SPLIT), "code": b(SPLIT)}
    train = mix({0: {"web": 1}, 100: {"web": 1, "code": 1}}, **parts)
    path = write(train, mix(**parts))
    for name in ("train", "eval"):
        with hg.load_config(path).loader(name, batch_size=8, partition={"*": "host"}) as loader:
            loader.seek(20)
            batch = next(loader)
        is_code = np.array(batch["id"].value) >= 40
        assert is_code.any() and not is_code.all()
        assert list(batch["part"].value) == is_code.astype(int).tolist()


def test_a_top_level_with_no_name_is_what_trains(write):
    path = write(a(), a())

    def save(top, evaluation):
        data = {"batch_size": 1, "partition": "host", "source": top}
        path.write_text(yaml.safe_dump(data | {"loaders": {"eval": evaluation}}))

    save(a(), {"source": a(select(None, 5))})
    for name in (None, "eval"):
        with pytest.raises(hg.ConfigError, match="'eval' and 'train' both read"):
            make(path, name)

    # A source that is only inherited may be there for evaluations alone.
    save(a(), {})
    make(path, "eval")
    with pytest.raises(hg.ConfigError, match="'eval' and 'train' both read"):
        make(path, None)

    for top, evaluation in ((a(SPLIT), {}), (a(), {"source": b()})):
        save(top, evaluation)
        make(path, None)
        make(path, "eval")
