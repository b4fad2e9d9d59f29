"""`rolling` in a YAML file, and what each command makes of it."""

import json

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text.corpus import END, PARAGRAPHS, write_jsonl, write_parquet, write_tokenizer
from tests.helpers import command, make_mesh
from tests.io.cache.corpus import builds
from tests.loader.rolling import model

CONFIG = f"""
batch_size: 8
shuffle: true
source:
  kind: mix
  unit: tokens
  sources:
    web:
      kind: parquet
      paths: web
      rolling: {{files: 2, seed: 1}}
      then:
        - filter: [[score, ">=", 2]]
    code: {{kind: jsonl, paths: code.jsonl}}
  then:
    - tokenize: {{tokenizer: tokenizer.json, eos: "{END}", special: text, bad: drop}}
    - pack: {{seq_len: 128}}
"""
WAVES = model.waves_of(8, files=2, seed=1)


@pytest.fixture
def config(tmp_path):
    for number in range(8):
        ids = range(number, 160, 8)
        others = {"id": [f"doc{n}" for n in ids], "score": [n % 3 + 1 for n in ids]}
        write_parquet(tmp_path / f"web/{number}.parquet", PARAGRAPHS[number:160:8], others)
    (tmp_path / "web/notes.txt").write_text("no data")
    write_jsonl(tmp_path / "code.jsonl", [f"x = {n}\n" * 9 for n in range(40)])
    write_tokenizer(tmp_path)
    (tmp_path / "data.yaml").write_text(CONFIG)
    return str(tmp_path / "data.yaml")


def inputs(loader, steps):
    with loader:
        return [np.asarray(next(loader)["inputs"]).tolist() for _ in range(steps)]


def test_a_file_gives_the_batches_of_the_same_in_python(config, tmp_path):
    def packed(texts):
        options = {"eos": END, "special": "text", "bad": "drop"}
        documents = hg.sources.tokenized(texts, tokenizer=tmp_path / "tokenizer.json", **options)
        return hg.Pack(documents, seq_len=128)

    def web(files):
        return packed(hg.sources.parquet(files).filter([("score", ">=", 2)]))

    parts = {
        "web": hg.Rolling(f"{tmp_path}/web/*.parquet", web, files=2, seed=1),
        "code": packed(hg.sources.jsonl(tmp_path / "code.jsonl")),
    }
    mix = hg.Mix(parts, unit="tokens")
    in_python = hg.Loader(mix, batch_size=8, mesh=make_mesh(), shuffle=True, epochs=None)
    from_file = hg.load_config(config).loader()
    assert inputs(from_file, 40) == inputs(in_python, 40)
    assert from_file.get_state() == in_python.get_state()


def test_prepare_builds_the_waves_of_so_many_steps_or_else_all(config, cache_folder, capsys):
    assert main(["prepare", config, "--steps", "12"]) == 0
    report = capsys.readouterr().out
    tokenized = len(list(cache_folder.glob("tokenized/*.idx"))) - 1  # one is of the code

    with builds() as built, hg.load_config(config).loader() as loader:
        last_wave = max(row.get("wave", 0) for row in loader.describe(11))
    assert not built and 0 < last_wave < 3
    assert tokenized == 2 * (last_wave + 1)
    assert f"web: {last_wave + 1} of 4 waves" in report

    assert main(["prepare", config, "--steps", "12", "--check"]) == 0
    assert main(["prepare", config, "--check"]) == 1
    assert main(["prepare", config]) == main(["prepare", config, "--check"]) == 0
    assert "web: 4 of 4 waves" in capsys.readouterr().out
    with builds() as built:
        inputs(hg.load_config(config).loader(), 60)
    assert not built


def test_prepare_for_steps_needs_a_batch_size_and_no_jax(config, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = command("prepare", config, "--steps", 1, "--set", "batch_size=null")
    assert "--steps needs the batch size" in result.stderr
    assert " hostglobal.loader.rolling.waves\n" in result.stderr and " jax\n" not in result.stderr


def test_explain_builds_one_wave_and_estimates_the_rest(config, cache_folder, capsys):
    assert main(["explain", config, "--hosts", "2", "--steps", "1000", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert len(list(cache_folder.glob("tokenized/*.idx"))) == 3

    with hg.load_config(config).loader() as loader:
        loader.seek(1000)
        figures = loader.stats.parts["web"]
    (waves,) = facts["waves"]
    assert (waves["part"], waves["files"], waves["waves"]) == ("web", 8, 4)
    epoch = figures["examples"] / figures["epochs"]
    assert waves["estimated_examples"] == pytest.approx(epoch, rel=0.3)
    assert facts["stages"][-1]["epochs"]["web"] == pytest.approx(figures["epochs"], rel=0.5)

    assert main(["explain", config, "--hosts", "2"]) == 0
    assert "the first step waits for" in capsys.readouterr().out


def test_find_leads_to_the_step_at_which_show_has_the_record(config, capsys):
    number = next(n for n in range(WAVES[2][0], 160, 8) if n % 3)
    assert main(["find", config, "--where", f"id=doc{number}", "--steps", "2"]) == 1
    assert "Only the waves of the first 2 steps" in capsys.readouterr().err

    assert main(["find", config, "--where", f"id=doc{number}", "--steps", "60", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert main(["show", config, "--step", str(result["found"][0]["step"])]) == 0
    shown = capsys.readouterr().out
    assert "part web, epoch 0, wave 2, index" in shown
    assert f"{WAVES[2][0]}.parquet, record {number // 8}, tokens" in shown


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ((", special: text", ""), r"(?s)data.yaml.*must be given special.*special: .text"),
        (('- filter: [[score, ">=", 2]]', "- select: {stop: 9}"), "select looks at all"),
        (("batch_size: 8", "batch_size: 8\nepochs: 2"), 'part "web" is a Rolling'),
        (("unit: tokens", "max_epochs: 1"), "max_epochs needs the length"),
        (("files: 2", "file: 2"), 'Did you mean "files"'),
        (("{files: 2, seed: 1}", "true"), r"as in \{files: 16\}"),
        (("unit: tokens", "rolling: {files: 2}"), "beside its `paths`"),
        (("paths: web", "paths: web/*"), "different formats"),
        (
            (
                "{kind: jsonl, paths: code.jsonl}",
                "{kind: concat, sources: [{kind: jsonl, paths: code.jsonl, rolling: {}}]}",
            ),
            "one of its sources has `rolling`",
        ),
    ],
)
def test_a_mistake_in_a_file_is_refused_before_the_first_step(config, tmp_path, edit, message):
    (tmp_path / "data.yaml").write_text(CONFIG.replace(*edit))
    with pytest.raises(hg.HostGlobalError, match=message):
        next(hg.load_config(config).loader())


HELD_OUT = """
batch_size: 8
loaders:
  train:
    source: {kind: jsonl, paths: data, rolling: {files: 1}, then: [filter: [[id, ">", LEAST]]]}
  eval:
    source: {kind: jsonl, paths: data/00.jsonl, then: [filter: [[id, "<", 4]]]}
"""


def test_an_evaluation_is_compared_with_only_the_files_that_it_shares(tmp_path, cache_folder):
    model.write(tmp_path / "data", [8] * 5)
    (tmp_path / "data.yaml").write_text(HELD_OUT.replace("LEAST", "2"))
    with pytest.raises(hg.ConfigError, match="both read record 3"):
        hg.load_config(tmp_path / "data.yaml").loader("train")

    for least in ("3", "50"):  # which keeps nothing of that file
        (tmp_path / "data.yaml").write_text(HELD_OUT.replace("LEAST", least))
        hg.load_config(tmp_path / "data.yaml").loader("train").close()
    assert len(list(cache_folder.glob("jsonl/*"))) == 1
