"""`prepare` on groups of files, in several processes or on several machines."""

import gzip
import json
import shutil
import sys

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import filling, main
from hostglobal.config import functions
from hostglobal.config.section import load_section
from hostglobal.data.text import planner, plans
from tests.data.text import corpus
from tests.data.text.chat import chatml
from tests.io.cache.corpus import builds, files_of

STEPS = """
batch_size: 8
source:
  kind: jsonl
  paths: "*.jsonl.gz"
  then:
    - filter: [[score, ">=", 1]]
    - tokenize: {tokenizer: tokenizer.json, eos: 0}
    - split: {sizes: {train: 0.8, eval: 0.2}, by: id}
    - pack: {seq_len: 16}
loaders: {train: {}, eval: {}}
"""


def write(path, records):
    path.write_bytes(gzip.compress("".join(json.dumps(x) + "\n" for x in records).encode()))


def records(file, count=40):
    """The filter keeps nothing of file 0."""
    texts = (np.random.default_rng([file, i]).bytes(40).hex() for i in range(count))
    return [{"id": f"{file}-{i}", "score": file * (i % 3), "text": x} for i, x in enumerate(texts)]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "_GROUP_BYTES", 1)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # so that it is put back afterwards
    for file in range(4):
        write(tmp_path / f"{file}.jsonl.gz", records(file))
    corpus.write_tokenizer(tmp_path)
    (path := tmp_path / "data.yaml").write_text(STEPS)
    return str(path)


def built_by_a_run(config):
    with builds() as built:
        for name in ("train", "eval"):
            hg.load_config(config).loader(name, remainder="drop").close()
    return built


def entries_in(cache):
    return {path: content for path, content in files_of(cache).items() if path.name != "locks"}


@pytest.mark.parametrize("workers", ["1", "2"])
def test_the_cache_is_what_a_run_would_have_built(config, cache_folder, capsys, workers):
    assert built_by_a_run(config)
    expected = entries_in(cache_folder)
    shutil.rmtree(cache_folder)
    assert main(["prepare", config, "--workers", workers]) == 0
    assert entries_in(cache_folder) == expected
    said = capsys.readouterr().out
    assert "indexed 4 files" in said and "tokens, or" in said
    assert main(["prepare", config, "--check", "--workers", "1"]) == 0


def test_shares_take_each_file_once_and_leave_little_to_do(config, capsys):
    for share in ("0/3", "1/3", "2/3"):
        assert main(["prepare", config, "--share", share, "--workers", "1"]) == 0
    said = capsys.readouterr().out
    assert (said.count("indexed 2 files"), said.count("indexed 1 files")) == (1, 2)
    assert main(["prepare", config, "--workers", "1"]) == 0
    assert "tokens, or" not in capsys.readouterr().out
    assert not built_by_a_run(config)


def test_a_file_may_lack_an_optional_key_that_others_have(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(filling, "_GROUP_BYTES", 1)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # so that it is put back afterwards
    write(tmp_path / "0.jsonl.gz", [{"instruction": "Add", "input": "1, 2", "output": "3"}])
    write(tmp_path / "1.jsonl.gz", [{"instruction": "Count", "output": "3"}])
    chatml.TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    path = tmp_path / "data.yaml"

    def prepare(*column):
        chat = {"tokenizer": "tokenizer.json", "template": chatml.CHATML, "column": column}
        source = {"kind": "jsonl", "paths": "*.jsonl.gz", "then": [{"chat": chat}]}
        path.write_text(json.dumps({"batch_size": 2, "source": source}))
        return main(["prepare", str(path), "--workers", "1"])

    assert prepare("instruction", "input", "output") == 0
    assert "source: 2 examples" in capsys.readouterr().out
    assert main(["prepare", str(path), "--check", "--workers", "1"]) == 0
    assert prepare("instruction", "inptu", "output") == 1
    assert "has no column 'inptu'" in capsys.readouterr().err


@pytest.fixture
def with_function(config, tmp_path, monkeypatch):
    """Puts a function of that name, from a module beside the file, before the file's steps."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(functions, "_folders", [])
    (tmp_path / "prepared_steps.py").write_text(
        "def titled(x): return x | {'text': (x['title'] or '') + x['text']}\n"
        "def broken(x): return 1 / 0\n"
    )

    def with_function(name):
        step = f"    - map: {{function: 'prepared_steps:{name}', version: 1}}\n"
        (tmp_path / "data.yaml").write_text(STEPS.replace("  then:\n", f"  then:\n{step}"))
        return config

    yield with_function
    sys.modules.pop("prepared_steps", None)


@pytest.mark.parametrize("shares", [[], ["0/2", "1/2"]])
def test_each_file_is_tokenized_once_though_a_map_sees_the_key_of_another(
    with_function, tmp_path, cache_folder, capsys, shares
):
    config = with_function("titled")
    write(tmp_path / "2.jsonl.gz", [x | {"title": "On "} for x in records(2)])
    built_by_a_run(config)
    expected = sorted(cache_folder.glob("tokenized/*"))
    shutil.rmtree(cache_folder)

    for share in shares:
        assert main(["prepare", config, "--share", share, "--workers", "1"]) == 0
    capsys.readouterr()
    assert main(["prepare", config, "--workers", "1"]) == 0
    assert ("tokens, or" in capsys.readouterr().out) == (not shares)
    assert sorted(cache_folder.glob("tokenized/*")) == expected
    assert main(["prepare", config, "--check", "--workers", "1"]) == 0
    assert not built_by_a_run(config)


TOKENIZE = {"tokenize": {"tokenizer": "tokenizer.json", "eos": 0}}
COPY = {"map": {"function": "builtins:dict", "version": 1}}


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("csv", [{"filter": [["id", ">", 2]]}, TOKENIZE, {"pack": {"seq_len": 8}}]),
        ("parquet", [{"filter": {"function": "builtins:len", "version": 1}}, TOKENIZE]),
        ("parquet", [COPY, {"windows": {"size": 2, "by": "run"}}]),
    ],
)
def test_some_shards_of_a_table_get_the_entries_of_the_whole(
    config, tmp_path, cache_folder, capsys, kind, steps
):
    import pyarrow.csv
    import pyarrow.parquet

    write_table = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}[kind]
    for file in range(3):
        rows = [{"id": 10 * file + i, "run": file, "text": f"the end of {i}"} for i in range(6)]
        write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{file}.{kind}")
    source = {"kind": kind, "paths": f"*.{kind}", "then": steps}
    (tmp_path / "data.yaml").write_text(json.dumps({"source": source}))

    def entries():
        folders = ("views", "tokenized", "packed")
        return {
            path: x for path, x in files_of(cache_folder).items() if path.parent.name in folders
        }

    load_section(config).open()
    expected = entries()
    shutil.rmtree(cache_folder)
    for share in ("0/2", "1/2"):
        assert main(["prepare", config, "--share", share, "--workers", "1"]) == 0
    assert entries() == expected != {}
    assert "left for the whole source" not in capsys.readouterr().out


def test_a_part_that_is_added_to_a_concat_is_the_only_one_tokenized(config, tmp_path, capsys):
    for count, tokenized in ((3, 3), (4, 1)):
        parts = [{"kind": "jsonl", "paths": f"{file}.jsonl.gz"} for file in range(count)]
        source = {"kind": "concat", "sources": parts, "then": [COPY, TOKENIZE]}
        (tmp_path / "data.yaml").write_text(json.dumps({"source": source}))
        assert main(["prepare", config, "--workers", "1"]) == 0
        assert f"tokenized {tokenized}," in capsys.readouterr().out


def test_a_share_says_what_it_puts_off_and_fails_where_a_function_does(
    config, with_function, capsys
):
    share = ["--share", "0/2", "--workers", "1"]
    assert main(["prepare", config, *share]) == 0
    said = capsys.readouterr().out
    assert "0.jsonl.gz: " in said and "leaves nothing" in said

    assert main(["prepare", with_function("absent"), *share]) == 1
    assert "prepared_steps:absent cannot be imported" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        main(["prepare", with_function("broken"), *share])


def test_a_bad_record_stops_all_workers_and_is_named(config, tmp_path, capsys):
    write(tmp_path / "2.jsonl.gz", [*records(2), {"id": "x", "score": 1, "text": None}])
    assert main(["prepare", config, "--workers", "2"]) == 1
    assert f"record 40 of {tmp_path}/2.jsonl.gz is null" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "first", "second", "types"),
    [
        ("jsonl", '{"x": 1}', '{"x": 0.5}', ("int64", "float64")),
        ("csv", "x\n1", "x\none", ("int64", "str")),
    ],
)
def test_a_view_is_built_again_if_another_file_changes_its_types(
    tmp_path, suffix, first, second, types
):
    def kept(expected):
        source = getattr(hg.sources, suffix)(tmp_path / f"*.{suffix}")
        return len(source.filter(lambda x: type(x["x"]).__name__ == expected, version=1))

    (tmp_path / f"a.{suffix}").write_text(first)
    assert kept(types[0]) == 1
    (tmp_path / f"b.{suffix}").write_text(second)
    with pytest.raises(hg.SourceError, match="keeps none"):
        kept(types[0])
    assert kept(types[1]) == 2


@pytest.mark.parametrize("options", [{}, {"method": "fit", "too_long": "split"}])
def test_a_plan_that_is_made_in_pieces_is_the_same(tmp_path, cache_folder, monkeypatch, options):
    import pyarrow.parquet

    lengths = np.random.default_rng(0).integers(12, size=3 * plans.WINDOW + 7)
    lengths[plans.WINDOW - 2 : 2 * plans.WINDOW + 2] = 1  # so that one piece has no pairs at all
    table = pyarrow.table({"tokens": [[1] * length for length in lengths]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", 1000)
    found = []
    for at_once in (plans.WINDOW, 4 * plans.WINDOW):
        monkeypatch.setattr(planner, "_PLANNED_AT_ONCE", at_once)
        hg.Pack(hg.sources.parquet(tmp_path / "a.parquet"), seq_len=7, **options)
        found.append(entries_in(cache_folder))
        shutil.rmtree(cache_folder)
    assert found[0] == found[1]
