"""A `Rolling` gives what a plain source of all its files would, or refuses what that would."""

import functools
import struct
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hostglobal as hg
from tests.data.text.corpus import END, write_jsonl, write_tokenizer
from tests.helpers import drain, logged
from tests.loader.rolling import model
from tests.loader.rolling.model import good_rows, load, take


def write_documents(folder, lengths=(8,) * 6):
    """Files of ten documents, each of which repeats its own id, from 1 on."""
    for file, length in enumerate(lengths):
        ids = range(10 * file + 1, 10 * file + 11)
        table = pa.table({"id": ids, "tokens": [[id_] * length for id_ in ids]})
        pq.write_table(table, folder / f"{file}.parquet")
    return f"{folder}/*.parquet"


# The function's variables.


def test_each_rolling_of_a_loop_keeps_its_own_value(tmp_path):
    model.write(tmp_path, [8] * 3)
    rollings = []
    for parity in (0, 1):

        def is_wanted(example):
            return example["id"] % 2 == parity  # noqa: B023

        def rows(files, _=None):
            return good_rows(files).filter(is_wanted)

        rollings.append(hg.Rolling(tmp_path, functools.partial(rows, _=0), files=1))

    parities = [{row % 2 for row in take(load(rolling), 6)} for rolling in rollings]
    assert parities == [{0}, {1}]


def test_a_script_s_globals_are_kept_too_but_for_those_that_its_functions_set(tmp_path):
    model.write(tmp_path, [8] * 3)
    script = f"""
import hostglobal as hg
calls = 0

def count():
    global calls
    calls += 1

def rows(files):
    count()
    return hg.sources.jsonl(files).filter([("id", "==", wanted)])

rollings = []
for wanted in (3, 104):
    rollings.append(hg.Rolling({str(tmp_path)!r}, lambda files: rows(files), files=3))
rollings.append(hg.Rolling({str(tmp_path)!r}, lambda files: later(files), files=3))
later = rows
for rolling in rollings:
    mesh = hg.make_mesh({{"data": -1}})
    print(next(hg.Loader(rolling, batch_size=8, mesh=mesh, epochs=None, workers=1))["id"][0])
print(calls >= 3)  # a loader may have begun on a next build
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["3", "104", "104", "True"], done.stderr


# The listing.


def test_a_delta_table_and_what_a_map_of_datasets_left_are_refused(tmp_path):
    write_documents(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log/0.json").write_text("{}")
    with pytest.raises(hg.SourceError, match="Delta table"):
        hg.Rolling(tmp_path, hg.sources.parquet)

    for name in ("data-00000-of-00001", "cache-0123456789abcdef"):
        (tmp_path / f"{name}.arrow").write_text("never opened")
    with pytest.raises(hg.SourceError, match="rows would come twice"):
        hg.Rolling(f"{tmp_path}/*.arrow", hg.sources.arrow, files=1)


@pytest.mark.parametrize("pattern", ["", "*", "*.bin", "*.idx"])
def test_a_pair_of_megatron_is_one_file(tmp_path, pattern):
    for file in range(4):
        np.full(2, file, np.uint16).tofile(tmp_path / f"{file}.bin")
        index = b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, 2, 0, 0, 1)
        (tmp_path / f"{file}.idx").write_bytes(index)
    rolling = hg.Rolling(f"{tmp_path}/{pattern}", hg.sources.documents, files=1)
    assert take(load(rolling), 1, "tokens") == [[file] * 2 for (file,) in model.waves_of(4, 1)]


# What is decided over all the files.


def test_the_types_of_csv_must_be_stated_so_that_an_id_keeps_its_side(tmp_path):
    for file in range(4):
        prefix = f"210{file}." if file else "hep-th/"
        lines = [f"{prefix}{row:05},{100 * file + row}\n" for row in range(50)]
        (tmp_path / f"{file}.csv").write_text("paper,id\n" + "".join(lines))

    def sides(files, **options):
        return hg.sources.csv(files, **options).split({"train": 0.5, "eval": 0.5}, by="paper")

    options = {"partition": {"paper": "skip", "id": "full"}}
    rolling = hg.Rolling(f"{tmp_path}/*.csv", lambda files: sides(files)["train"], files=1)
    with pytest.raises(hg.ConfigError, match=r"types=\{'paper': '\w+', 'id': 'int64'\}"):
        next(load(rolling, **options))

    types = {"paper": "str", "id": "int64"}
    rolling = hg.Rolling(
        f"{tmp_path}/*.csv", lambda files: sides(files, types=types)["train"], files=1
    )
    trained_on = set(take(load(rolling, **options), 50))
    assert trained_on == set(sides(tmp_path)["train"].map(lambda example: example["id"]))


def test_a_key_that_one_wave_lacks_is_an_error_whose_advice_works(tmp_path):
    paths = f"{tmp_path}/*.jsonl"
    (tmp_path / "0.jsonl").write_text('{"id": 0}\n')
    (tmp_path / "1.jsonl").write_text('{"id": 1, "spam": false}\n{"id": 2, "spam": true}\n')

    def rows(files):
        return hg.sources.jsonl(files, columns=["id", "spam"]).filter([("spam", "==", False)])

    _, error = drain(load(hg.Rolling(paths, rows, files=1)))
    assert "example.get" in "".join(error.__notes__)

    def as_advised(files):
        examples = hg.sources.jsonl(files).map(lambda x: x | {"spam": bool(x.get("spam"))})
        return examples.filter([("spam", "==", False)])

    assert sorted(take(load(hg.Rolling(paths, as_advised, files=1)), 1)) == [0, 0, 1, 1]


def test_a_wave_with_no_target_is_passed_over(tmp_path):
    for file, mask in enumerate([[0, 0, 0, 1], [0, 1, 1, 1]]):
        table = pa.table({"tokens": [[file + 1] * 4], "loss_mask": [mask]})
        pq.write_table(table, tmp_path / f"{file}.parquet")

    def rows(files):
        return hg.Pack(hg.sources.parquet(files), seq_len=2, too_long="truncate")

    with logged() as lines:
        assert take(load(hg.Rolling(tmp_path, rows, files=1)), 1, "inputs") == [[2, 2]] * 4
    assert any("nothing to train on" in line for line in lines)


def test_a_slow_map_before_the_tokenizer_is_progress(tmp_path):
    write_jsonl(tmp_path / "data/0.jsonl", ["a b"] * 150)
    tokenizer = write_tokenizer(tmp_path)

    def rows(files):
        texts = hg.sources.jsonl(files).map(lambda example: time.sleep(0.02) or example)
        options = {"eos": END, "special": "text", "bad": "drop"}
        return hg.Pack(hg.sources.tokenized(texts, tokenizer=tokenizer, **options), seq_len=4)

    assert len(take(load(hg.Rolling(tmp_path / "data", rows), timeout=2), 1, "inputs")) == 4


# Mixes.


def packing(seq_len, side=None):
    def rows(files):
        documents = hg.sources.parquet(files)
        if side is not None:
            documents = documents.split({"short": 0.5, "long": 0.5}, by="id")[side]
        return hg.Pack(documents, seq_len=seq_len)

    return rows


@pytest.mark.parametrize("other", ["alike", "other waves", "plain"])
def test_the_same_documents_are_refused_whichever_waves_the_parts_are_in(tmp_path, other):
    paths = write_documents(tmp_path)

    def resumed(short, long):
        first = hg.Rolling(paths, short, files=2)
        with load(hg.Mix({"short": first}), shuffle=True) as loader:
            rows = take(loader, 6, "inputs")
            state = loader.get_state()

        second = {
            "alike": hg.Rolling(paths, long, files=2),
            "other waves": hg.Rolling(paths, long, files=3, seed=1),
            "plain": long(paths),
        }[other]
        weights = {0: {"short": 1}, 24: {"long": 1}}
        loader = load(hg.Mix({"short": first, "long": second}, weights=weights), shuffle=True)
        loader.set_state(state)
        return set(np.ravel(rows)) & set(np.ravel(take(loader, 2, "inputs"))) - {0}

    with pytest.raises(hg.ConfigError, match=r'pack the same documents.*by="id"'):
        resumed(packing(8), packing(16))
    assert not resumed(packing(8, "short"), packing(16, "long"))


def test_a_wave_of_longer_examples_than_a_mix_counts_on_is_warned_of_and_counted(tmp_path):
    (first,), _ = model.waves_of(2, 1)
    write_jsonl(tmp_path / f"data/{first}.jsonl", ["a"] * 4)
    write_jsonl(tmp_path / f"data/{1 - first}.jsonl", ["a" * 5] * 4)
    options = {"tokenizer": write_tokenizer(tmp_path), "special": "text", "bad": "drop"}

    def documents(files):
        return hg.sources.tokenized(hg.sources.jsonl(files), eos=END, **options)

    mix = hg.Mix({"web": hg.Rolling(tmp_path / "data", documents, files=1)}, unit="tokens")
    loader, resumed = (load(mix, pad=hg.Pad({"tokens": 0}, lengths=8), prefetch=0) for _ in "ab")
    with logged() as lines:
        take(loader, 2, "tokens")
    (line,) = lines
    assert "wave 1" in line and "3.00 times its share" in line

    # With their end tokens, the waves have 8 and 24. The restore builds only the first.
    take(loader, 1, "tokens")
    resumed.set_state(model.through_json(loader.get_state()))
    for counted in (loader, resumed):
        assert counted.stats.parts["web"]["tokens"] == 8 + 24 + 8
        assert counted.seen()["web"]["tokens"] == 8 + 24 + 8
