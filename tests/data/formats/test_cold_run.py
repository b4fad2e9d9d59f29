"""On an empty cache, each file is fetched once and parsed once, however many steps read it."""

import collections
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hostglobal as hg
from hostglobal.cli import filling, guesses, main
from hostglobal.config import functions
from hostglobal.config.section import load_section
from hostglobal.data.formats import json_parser
from hostglobal.data.formats.arrow.values import nulls_of, numbers_of
from hostglobal.data.text.tokenizer import Tokenizer, load_tokenizer
from hostglobal.io.storage import remote, scratch, spool
from hostglobal.io.storage.copies import Copy
from tests import writers
from tests.data.text.corpus import write_tokenizer
from tests.helpers import eventually, make_mesh
from tests.io.cache.corpus import files_of
from tests.io.storage.servers import ranged, serving

FILES = 4


class Web:
    """Serves a folder, and counts the bytes that it sends of each file."""

    def __init__(self, folder):
        self.folder = folder
        self.sizes = []  # the name of the file, and the bytes sent, for each request

    def __call__(self, request):
        name = urllib.parse.urlsplit(request.path).path.lstrip("/")
        status, headers, body = ranged(request, (self.folder / name).read_bytes())
        self.sizes.append((name, len(body)))  # appending is safe on any thread
        return status, headers, body

    def urls(self):
        return [f"{self.address}/{path.name}" for path in sorted(self.folder.iterdir())]

    def times_fetched(self):
        """For each file, the bytes that were sent over its size."""
        sent = collections.Counter()
        for name, size in self.sizes:
            sent[name] += size
        paths = sorted(self.folder.iterdir())
        return [round(sent[path.name] / path.stat().st_size, 1) for path in paths]


@pytest.fixture
def web(tmp_path):
    web = Web(tmp_path / "served")
    web.folder.mkdir()
    with serving(web) as web.address:
        yield web


@pytest.fixture
def tokenizer(tmp_path):
    return str(write_tokenizer(tmp_path))


def write(folder, suffix):
    """Writes some files of 30 examples each, and gives the kind of their source."""
    if not suffix.startswith("txt"):
        writers.write(folder, suffix, [30] * FILES, size=1000)
        return writers.FORMATS[suffix][0]
    for number in range(FILES):
        lines = [np.random.default_rng([number, i]).bytes(500).hex() for i in range(30)]
        content = "\n".join(lines).encode()
        is_compressed = suffix.endswith(".gz")
        path = folder / f"{number}.{suffix}"
        path.write_bytes(gzip.compress(content) if is_compressed else content)
    return "text"


def as_text(example):
    """Every format's example, as some text that depends on all of it."""
    return {"text": str(sorted(example.items()))[-200:]}


def is_kept(example):
    return len(as_text(example)["text"].split("a")) % 3 > 0


def first_batch(texts, tokenizer):
    documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0)
    rows = hg.Pack(documents, seq_len=16)
    with hg.Loader(rows, mesh=make_mesh(data=1), batch_size=2, epochs=None) as loader:
        return np.asarray(next(loader)["inputs"]).tolist()


def limit_copies(monkeypatch, most_bytes):
    monkeypatch.setattr(spool, "FOR_COPIES", scratch.Allowance(most_bytes, share_of_free=1))


def without_room(monkeypatch):
    limit_copies(monkeypatch, 0)
    monkeypatch.setattr(spool, "FOR_TAPES", scratch.Allowance(0, share_of_free=1))


TEXT_FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "csv", "tsv.gz", "parquet", "arrow"]
OTHER_FORMATS = ["txt", "txt.gz", "tar", "tar.gz", "tfrecord", "tfrecord.gz"]


@pytest.mark.parametrize("suffix", TEXT_FORMATS + OTHER_FORMATS)
def test_a_run_with_functions_fetches_each_file_once(web, tokenizer, suffix):
    opener = getattr(hg.sources, write(web.folder, suffix))

    def run(paths):
        texts = opener(paths).filter(is_kept, version=1).map(as_text, version=1)
        return first_batch(texts, tokenizer)

    assert run(web.urls()) == run(web.folder)
    assert max(web.times_fetched()) <= 1.1


def test_two_loaders_of_a_file_fetch_it_once_between_them(web, tokenizer, tmp_path):
    write(web.folder, "jsonl.gz")
    steps = [
        {"filter": [["id", ">", 2]]},
        {"split": {"sizes": {"train": 0.7, "eval": 0.3}, "by": "id"}},
        {"tokenize": {"tokenizer": tokenizer, "eos": 0, "keep": ["id"]}},
        {"pack": {"seq_len": 16}},
    ]
    source = {"kind": "jsonl", "paths": web.urls(), "then": steps}
    path = tmp_path / "data.yaml"
    loaders = {"train": {}, "eval": {}}
    path.write_text(json.dumps({"source": source, "batch_size": 8, "loaders": loaders}))
    config = hg.load_config(path)
    with config.loader("train", remainder="drop") as train:
        next(train)
        with config.loader("eval", remainder="drop") as evaluation:
            next(evaluation)
    assert web.times_fetched() == [1.0] * FILES


@pytest.fixture
def prepare(web, tokenizer, tmp_path, monkeypatch):
    """Runs the command on the served files, one at a time, with a map before the tokenizer."""
    monkeypatch.setattr(filling, "_GROUP_BYTES", 1)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # so that it is put back afterwards
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(functions, "_folders", [])
    (tmp_path / "cold_steps.py").write_text(
        "def cut(x): return {'text': x['text'][:100]}\n"
        "def count_keys(x): return {'text': 'a' * len(x)}\n"
        "def titled(x): return {'text': x['title'] or 'no title'}\n"
    )

    def prepare(kind, *options, function="cut"):
        steps = [
            {"map": {"function": f"cold_steps:{function}", "version": 1}},
            {"tokenize": {"tokenizer": tokenizer, "eos": 0}},
        ]
        source = {"kind": kind, "paths": web.urls(), "then": steps}
        (tmp_path / "data.yaml").write_text(json.dumps({"source": source}))
        assert main(["prepare", str(tmp_path / "data.yaml"), *options]) == 0

    yield prepare
    sys.modules.pop("cold_steps", None)


@pytest.mark.parametrize(
    ("suffix", "workers"),
    [("jsonl", "1"), ("csv", "1"), ("parquet", "1"), ("txt.gz", "1"), ("jsonl.gz", "2")],
)
def test_prepare_with_a_function_fetches_each_file_once(web, prepare, suffix, workers):
    prepare(write(web.folder, suffix), "--workers", workers)
    assert max(web.times_fetched()) <= 1.1


@pytest.mark.parametrize("suffix", ["jsonl.gz", "csv"])
def test_shares_with_a_function_fetch_each_file_once_between_them(
    web, prepare, monkeypatch, capsys, suffix
):
    monkeypatch.setattr(guesses, "_MOST_FIRST_FILES", 1)
    kind = write(web.folder, suffix)
    for share in ("0/2", "1/2"):
        prepare(kind, "--workers", "1", "--share", share)
    assert web.times_fetched() == [1.0] * FILES

    capsys.readouterr()
    prepare(kind, "--workers", "1")
    assert "tokens, or" not in capsys.readouterr().out


def test_prepare_needs_room_for_only_some_of_the_files(web, prepare, monkeypatch):
    writers.write(web.folder, "jsonl.gz", [30] * 12, size=1000)
    monkeypatch.setattr(guesses, "_MOST_FIRST_FILES", 1)

    size = max(path.stat().st_size for path in web.folder.iterdir())
    limit_copies(monkeypatch, 3 * size)
    fetched_at_the_end = []
    fill = filling.Work.fill

    def fill_and_count(*args):
        put_off = fill(*args)
        fetched_at_the_end.extend(web.times_fetched())
        return put_off

    monkeypatch.setattr(filling.Work, "fill", fill_and_count)
    prepare("jsonl", "--workers", "1")
    assert fetched_at_the_end == [1.0] * 12

    # Opening the whole source then tries the function on three files, and the loader on one.
    assert sum(web.times_fetched()) <= 12 + 4


@pytest.mark.parametrize("function", ["count_keys", "titled"])
def test_a_late_column_is_seen_in_every_file_though_the_first_lack_it(
    web, prepare, tmp_path, cache_folder, monkeypatch, function
):
    for number in range(FILES):
        record = {"text": "the end"} | ({"title": "On"} if number == 2 else {})
        (web.folder / f"{number}.jsonl").write_text(json.dumps(record))
    monkeypatch.setattr(guesses, "_MOST_FIRST_FILES", 1)
    without_room(monkeypatch)

    # Nothing is left for the end, where one process would do it all.
    fill = filling.Work.fill
    after_filling = []

    def fill_and_list(*args):
        put_off = fill(*args)
        after_filling.extend(sorted(cache_folder.glob("tokenized/*")))
        return put_off

    with monkeypatch.context() as patch:
        patch.setattr(filling.Work, "fill", fill_and_list)
        prepare("jsonl", "--workers", "1", function=function)
    assert sorted(cache_folder.glob("tokenized/*")) == after_filling
    prepare("jsonl", "--workers", "1", "--check", function=function)

    def tokens():
        source = load_section(tmp_path / "data.yaml").open().source
        return [document["tokens"].tolist() for document in source]

    prepared = tokens()
    shutil.rmtree(cache_folder)
    assert prepared == tokens()


# Parsing once.


@pytest.fixture
def parsed(monkeypatch):
    """The texts that the parser of JSON has been given."""
    texts = []
    parse = json_parser._fast_parser()

    def counting(data, **options):
        texts.append(data)
        return parse(data, **options)

    monkeypatch.setattr(json_parser, "_fast_parser", lambda: counting)
    return texts


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_each_record_is_parsed_once_and_the_cache_is_the_same(
    tmp_path, tokenizer, parsed, monkeypatch, suffix
):
    folder = writers.write(tmp_path / "data", suffix, [300, 30], size=1000)

    def cache_of_a_run(name):
        monkeypatch.setenv("HOSTGLOBAL_CACHE", str(tmp_path / name))
        first_batch(hg.sources.jsonl(folder).filter([("id", ">", 2)]), tokenizer)
        return {
            path.relative_to(tmp_path / name): content
            for path, content in files_of(tmp_path / name).items()
        }

    expected = cache_of_a_run("parsed once")
    assert len(parsed) == 330

    parsed.clear()
    for earlier in spool._state.spools():
        earlier.empty()
    without_room(monkeypatch)
    assert cache_of_a_run("parsed for each step") == expected
    assert len(parsed) == 3 * 330


def test_a_step_sees_what_a_loader_does_whatever_an_earlier_step_did_to_it(tmp_path):
    lines = [
        r'{"a": 1, "b": {"z": 3, "y": [1, 2]}, "c": "\ud800é", "d": [{"x": 1}, "s"]}',
        '{"a": 0.5, "b": {"z": NaN}, "c": null, "e": 123456789012345678901234567890}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    source = hg.sources.jsonl(tmp_path / "a.jsonl")
    seen = []

    def note_and_spoil(example):
        seen.append(repr(example))
        example["b"].clear()
        return True

    source.filter(note_and_spoil).filter(note_and_spoil)
    assert seen == [repr(source[0]), repr(source[1])] * 2


def test_a_file_that_changes_between_two_steps_is_named(tmp_path):
    folder = writers.write(tmp_path / "data", "jsonl", [5])
    source = hg.sources.jsonl(folder)
    writers.write(folder, "jsonl", [6])
    with pytest.raises(hg.SourceError, match="00000.jsonl has changed"):
        source.filter([("id", ">", 2)])


# What is kept, and for how long.


@pytest.fixture
def held_bytes(tmp_path, monkeypatch):
    """Gives the disk that this process's temporary files take. None of them may have a name."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def held_bytes():
        assert not list(folder.iterdir())
        total = 0
        for descriptor in os.listdir("/proc/self/fd"):
            link = f"/proc/self/fd/{descriptor}"
            if os.path.realpath(link).startswith(str(folder)):
                assert os.stat(link).st_mode & 0o077 == 0
                total += os.stat(link).st_size
        return total

    if not psutil.LINUX:
        pytest.skip("only Linux lists a process's files that have no name")
    return held_bytes


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])
def test_what_is_kept_goes_with_its_source(web, tokenizer, held_bytes, suffix):
    opener = getattr(hg.sources, write(web.folder, suffix))
    documents = hg.sources.tokenized(opener(web.urls()), tokenizer=tokenizer, eos=0)
    assert held_bytes() > 0
    del documents
    eventually(lambda: held_bytes() == 0)


def test_what_is_kept_goes_when_no_pass_has_needed_it_for_a_while(web, held_bytes, monkeypatch):
    write(web.folder, "jsonl.gz")
    source = hg.sources.jsonl(web.urls())
    spool._state.sweep()
    assert held_bytes() > 0

    monkeypatch.setattr(spool, "_IDLE_SECONDS", 0)
    with spool.in_use():
        spool._state.sweep()
    assert held_bytes() > 0
    spool._state.sweep()
    eventually(lambda: held_bytes() == 0)

    # A loader's reads are not kept, and a later pass fetches the files again.
    assert len(list(source)) == 30 * FILES
    assert held_bytes() == 0
    assert len(source.filter([("id", "<", 7)])) == 7
    assert web.times_fetched() == [3.0] * FILES


def test_files_that_find_no_room_are_fetched_again(web, held_bytes, monkeypatch):
    write(web.folder, "jsonl")
    size = max(path.stat().st_size for path in web.folder.iterdir())
    without_room(monkeypatch)
    limit_copies(monkeypatch, 2 * size)
    kept = hg.sources.jsonl(web.urls()).filter([("id", "<", 100)])
    assert len(kept) == 100
    assert size < held_bytes() <= 2 * size
    assert [times > 2 for times in sorted(web.times_fetched())] == [False, False, True, True]


def test_an_older_source_makes_room_for_a_newer_one(web, held_bytes, monkeypatch):
    write(web.folder, "csv")
    size = max(path.stat().st_size for path in web.folder.iterdir())
    limit_copies(monkeypatch, size)
    sources = [hg.sources.csv(url).filter([("id", ">=", 1)]) for url in web.urls()]
    assert list(map(len, sources)) == [29, 30, 30, 30]
    assert held_bytes() <= size
    assert web.times_fetched() == [1.0] * FILES


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])
def test_a_full_disk_changes_no_result(web, tokenizer, monkeypatch, suffix):
    opener = getattr(hg.sources, write(web.folder, suffix))
    expected = first_batch(opener(web.folder), tokenizer)
    monkeypatch.setattr(scratch.Scratch, "write", lambda *_: False)
    assert first_batch(opener(web.urls()), tokenizer) == expected


def test_threads_build_different_sources_side_by_side(web, tokenizer):
    write(web.folder, "jsonl.gz")

    def tokens_of(path):
        texts = hg.sources.jsonl(path).filter([("id", "!=", 2)])
        documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0)
        return [document["tokens"].tolist() for document in documents]

    with ThreadPoolExecutor(FILES) as pool:
        side_by_side = list(pool.map(tokens_of, web.urls()))
    assert side_by_side == list(map(tokens_of, sorted(web.folder.iterdir())))
    assert web.times_fetched() == [1.0] * FILES


RANGES = st.tuples(st.integers(0, 12), st.integers(1, 6)).map(lambda pair: (pair[0], sum(pair)))


@given(st.lists(RANGES, max_size=6), RANGES)
def test_a_copy_lacks_just_the_bytes_that_were_not_written(written, wanted):
    copy = Copy(scratch=None, place=0)
    lacking = set(range(*wanted))
    for start, stop in written:
        copy.note(start, stop)
        lacking -= set(range(start, stop))
    gaps = copy.gaps(*wanted)
    assert [byte for gap in gaps for byte in range(*gap)] == sorted(lacking)
    assert all(start < stop for start, stop in gaps)


# What a small cold build does not wait for.


def test_a_second_build_compiles_no_tokenizer(tmp_path, tokenizer, monkeypatch):
    special = load_tokenizer(tokenizer).special[0]

    def tokens_of(name):
        (tmp_path / name).write_text(json.dumps({"text": f"the {special} end"}))
        texts = hg.sources.jsonl(tmp_path / name)
        documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0, special="text")
        return documents[0]["tokens"].tolist()

    expected = tokens_of("a.jsonl")
    monkeypatch.setattr(Tokenizer, "__init__", None)
    assert tokens_of("b.jsonl") == expected


def test_the_way_from_parquet_to_packed_rows_does_not_import_pandas(tmp_path, tokenizer):
    folder = writers.write(tmp_path / "data", "parquet")
    script = f"""
import sys, hostglobal as hg
texts = hg.sources.parquet({str(folder)!r}).filter([("id", ">", 2), ("text", "!=", "")])
hg.Pack(hg.sources.tokenized(texts, tokenizer={tokenizer!r}, eos=0), seq_len=8)[0]
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32"])
@pytest.mark.parametrize(("start", "stop"), [(0, 20), (3, 13), (9, 20), (20, 20)])
def test_numbers_and_nulls_are_taken_from_any_slice_of_an_arrow_array(dtype, start, stop):
    numbers = (np.arange(20) % 3).astype(dtype)
    is_null = np.arange(20) % 7 == 4
    array = pyarrow.array(numbers, mask=is_null)[start:stop]
    is_valid = ~is_null[start:stop]
    assert (~nulls_of(array)).tolist() == is_valid.tolist()
    np.testing.assert_array_equal(
        numbers_of(array)[is_valid], numbers[start:stop][is_valid], strict=True
    )


def test_a_remote_files_row_groups_are_asked_for_together(web, monkeypatch):
    ids = np.arange(4000)
    table = pyarrow.table({"id": ids, "text": [f"{i:0100}" for i in ids]})
    pyarrow.parquet.write_table(table, web.folder / "a.parquet", 200, compression="none")
    source = hg.sources.parquet(web.urls())
    assert source._dataset.blocks  # measuring them is not counted

    waits = []
    read = remote.NetworkFile.read
    monkeypatch.setattr(remote.NetworkFile, "read", lambda *args: waits.append(1) or read(*args))
    assert len(source.filter([("id", ">=", 1000)])) == 3000
    assert len(waits) == 1
    assert web.times_fetched()[0] < 0.5  # which leaves out most of the text
