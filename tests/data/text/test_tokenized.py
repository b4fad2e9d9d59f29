"""These also run on tokenizers 0.2x."""

import copy
import gzip
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import tokenizers

import hostglobal as hg
from hostglobal.data.examples.columns import NoColumnError
from hostglobal.data.text import encoding
from tests.data.text import corpus
from tests.data.text.corpus import END, PAD, encoder, tiny_spec, write_jsonl, write_tokenizer
from tests.helpers import eventually, make_mesh

TEXTS = ["", "é 😀\r\n", "a<|b", *corpus.PARAGRAPHS[:40]]


@pytest.fixture
def tokenizer(tmp_path):
    return write_tokenizer(tmp_path)


def tokens_of(source):
    return [example["tokens"].tolist() for example in source]


def in_files(folder, form):
    for i, texts in enumerate((TEXTS[:20], TEXTS[20:])):
        if form == "parquet":
            corpus.write_parquet(folder / f"{i}.parquet", texts, row_group_size=7)
        else:
            plain = write_jsonl(folder / f"{i}.jsonl", texts)
            (folder / f"{i}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    return (hg.sources.parquet if form == "parquet" else hg.sources.jsonl)(folder / f"*.{form}")


@pytest.mark.parametrize("form", ["parquet", "jsonl", "gz", "dicts", "strings", "bytes"])
def test_each_text_gives_the_tokenizers_own_ids_between_bos_and_eos(
    tmp_path, tokenizer, form, monkeypatch
):
    monkeypatch.setattr(encoding, "_TEXTS_AT_ONCE", 3)
    in_memory = {
        "dicts": [{"text": text} for text in TEXTS],
        "strings": TEXTS,
        "bytes": {"text": [text.encode() for text in TEXTS]},
    }
    texts, encode = in_memory.get(form) or in_files(tmp_path, form), encoder()
    source = hg.sources.tokenized(texts, tokenizer=tokenizer, bos=PAD, eos=0)
    assert tokens_of(source) == [[1, *encode(text), 0] for text in TEXTS]
    assert source[-1]["tokens"].dtype == np.int32
    bare = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=None)
    assert tokens_of(pickle.loads(pickle.dumps(bare))) == list(map(encode, TEXTS))


def test_the_tokenizer_cuts_pads_and_drops_nothing_and_ends_no_text(tmp_path):
    spec = copy.deepcopy(tiny_spec())
    spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 999}, "direction": "Right", "pad_id": 1}
    spec["post_processor"] = {"type": "BertProcessing", "sep": [END, 0], "cls": [PAD, 1]}
    spec["model"]["dropout"] = 0.5
    source = hg.sources.tokenized(TEXTS, tokenizer=write_tokenizer(tmp_path, spec), eos=None)
    assert tokens_of(source) == [[1, *tokens] for tokens in map(encoder(), TEXTS)]


def test_columns_are_tokenized_alone_and_only_answers_are_targets(tokenizer):
    chat, encode = [{"prompt": "th", "answer": "e end"}, {"prompt": "a", "answer": ""}], encoder()
    options = {"column": ["prompt", "answer"], "train_on": "answer", "bos": 1, "eos": END}
    first, second = hg.sources.tokenized(chat, tokenizer=tokenizer, **options)
    prompt, answer = encode("th"), encode("e end")
    assert first["tokens"].tolist() == [1, *prompt, *answer, 0]
    assert first["loss_mask"].tolist() == [0] * (1 + len(prompt)) + [1] * (len(answer) + 1)
    assert second["loss_mask"].tolist() == [False, False, True]


@pytest.mark.parametrize(("largest", "width"), [(65535, 2), (65536, 4)])
def test_the_width_follows_the_vocabulary_and_the_files_are_megatrons(
    tmp_path, cache_folder, largest, width
):
    vocabulary = {f"w{i}": i for i in range(largest + 1)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    spec = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    texts = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", [f"w3 w{largest}", "w5"]))
    source = hg.sources.tokenized(texts, tokenizer=write_tokenizer(tmp_path, spec), eos=1)
    expected = [[3, largest, 1], [5, 1]]
    assert (
        tokens_of(source) == tokens_of(hg.sources.documents(cache_folder / "*/*.bin")) == expected
    )
    writers = pytest.importorskip("datatrove.pipeline.tokens.megatron_tokenizer")
    writer = writers.MegatronTokenizedFile(str(tmp_path), "theirs", token_size=width)
    for tokens in expected:
        writer.write(tokens)
    writer.close()
    for suffix in ("bin", "idx"):
        (ours,) = cache_folder.glob(f"*/*.{suffix}")
        assert ours.read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"text": None}, "is null or missing"),
        ({"other": 1}, "is null or missing"),
        ({"text": ["a", "b"]}, "is .*which is not text"),
        ({"text": "half \ud83d"}, "cannot be tokenized.*surrogates"),
    ],
)
def test_what_is_no_text_is_an_error_with_its_file_and_record(tmp_path, tokenizer, record, problem):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    write_jsonl(tmp_path / "b.jsonl", ["a", "b", record])
    with pytest.raises(hg.SourceError, match=f"'text' of record 2 of .*b.jsonl {problem}"):
        hg.sources.tokenized(hg.sources.jsonl(tmp_path / "*.jsonl"), tokenizer=tokenizer, eos=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"eos": "<|endoftxt|>"}, hg.ConfigError, "Did you mean .*endoftext"),
        ({"eos": 10**6}, hg.ConfigError, "an id from 0 to"),
        ({"bos": True}, hg.ConfigError, "bos must be"),
        ({"special": "txt"}, hg.ConfigError, 'Did you mean "text"'),
        ({"joined": "yes"}, hg.ConfigError, "joined must be"),
        ({"column": "txt"}, hg.SourceError, 'record 0 of .*[01].parquet.*Did you mean "text"'),
        ({"train_on": "answer"}, hg.ConfigError, "column does not"),
        ({"tokenizer": 5}, hg.ConfigError, "backend_tokenizer"),
        ({"tokenizer": "./missing.json"}, hg.SourceError, "missing.json is missing"),
        ({"tokenizer": __file__}, hg.SourceError, "cannot be loaded by tokenizers"),
    ],
)
def test_bad_arguments_name_their_fix(tmp_path, tokenizer, options, error, message):
    texts = in_files(tmp_path, "parquet")
    with pytest.raises(error, match=message):
        hg.sources.tokenized(texts, **{"tokenizer": tokenizer, "eos": END} | options)


def test_a_warm_host_neither_calls_the_hub_nor_tokenizes(tmp_path, tokenizer, monkeypatch):
    def make():
        return hg.sources.tokenized(texts, tokenizer="lab/model", eos=END)

    texts = in_files(tmp_path, "jsonl")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **where: tokenizer)
    cold = tokens_of(make())
    monkeypatch.delattr(huggingface_hub, "hf_hub_download")
    monkeypatch.delattr(encoding.Encoder, "encode")
    assert tokens_of(make()) == cold
    assert tokens_of(hg.sources.tokenized(texts, tokenizer=tmp_path, eos=0)) == cold


def test_other_settings_or_texts_are_tokenized_anew(tmp_path, tokenizer):
    def make(**options):
        texts = hg.sources.jsonl(tmp_path / "a.jsonl")
        return tokens_of(
            hg.sources.tokenized(texts, **{"tokenizer": tokenizer, "eos": 0} | options)
        )

    write_jsonl(tmp_path / "a.jsonl", [{"text": "The end", "title": "b"}])
    lower = write_tokenizer(tmp_path, tiny_spec() | {"normalizer": {"type": "Lowercase"}}, "l.json")
    encode = encoder()
    assert make() == [[*encode("The end"), 0]]
    assert make(eos=1) == [[*encode("The end"), 1]]
    assert make(bos=0, eos=None) == [[0, *encode("The end")]]
    assert make(column="title") == [[*encode("b"), 0]]
    assert make(tokenizer=lower) == [[*encode("the end"), 0]]
    write_jsonl(tmp_path / "a.jsonl", ["other"])
    assert make() == [[*encode("other"), 0]]


def test_a_state_follows_the_tokens_and_not_how_they_were_made(tmp_path, tokenizer):
    def load(folder, tokenizer):
        documents = hg.sources.tokenized(in_files(folder, "jsonl"), tokenizer=tokenizer, eos=END)
        return hg.Loader(hg.Pack(documents, seq_len=8), mesh=make_mesh(), batch_size=8, epochs=None)

    state = load(tmp_path / "here", tokenizer).get_state()
    load(tmp_path / "there", tokenizers.Tokenizer.from_file(str(tokenizer))).set_state(state)
    swapped = copy.deepcopy(tiny_spec())
    swapped["model"]["vocab"] |= {a: tiny_spec()["model"]["vocab"][b] for a, b in ("qz", "zq")}
    with pytest.raises(hg.StateError):
        load(tmp_path / "here", write_tokenizer(tmp_path, swapped, "b.json")).set_state(state)


@pytest.mark.parametrize("harm", ["deleted", "cut", "zeroed plan"])
def test_a_cache_that_is_harmed_is_built_again(tmp_path, tokenizer, cache_folder, harm):
    def make():
        options = {"tokenizer": tokenizer, "eos": END, "train_on": "text"}
        documents = hg.sources.tokenized(texts, **options)
        return documents, hg.Pack(documents, seq_len=16, method="concat")

    texts = in_files(tmp_path, "jsonl")
    expected = [list(each) for each in make()]
    sources = make()
    if harm == "deleted":
        shutil.rmtree(cache_folder)
    for path in cache_folder.glob("tokenized/*.*") if harm == "cut" else ():
        path.write_bytes(path.read_bytes()[:-2])
    for path in cache_folder.glob("packed/*") if harm == "zeroed plan" else ():
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    np.testing.assert_equal([list(each) for each in sources], expected)


@pytest.mark.parametrize("form", ["jsonl", "gz", "parquet"])
def test_memory_does_not_grow_with_a_file(tmp_path, tokenizer, monkeypatch, form):
    def peak(count):
        path, random = tmp_path / f"{count}.{form}", np.random.default_rng(0)
        texts = [random.bytes(1000).hex(" ") for _ in range(count)]
        if form == "parquet":
            corpus.write_parquet(path, texts, row_group_size=100)
        elif write_jsonl(path, texts) and form == "gz":
            path.write_bytes(gzip.compress(path.read_bytes(), 1))
        tracemalloc.start()
        source = (hg.sources.parquet if form == "parquet" else hg.sources.jsonl)(path)
        assert len(hg.sources.tokenized(source, tokenizer=tokenizer, eos=0)) == count
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "100kB")  # which the larger file is far beyond
    monkeypatch.setattr(encoding, "_CHARACTERS_AT_ONCE", 10_000)
    peak(1)
    # Both files are large enough to fill the buffers that they are read through.
    assert peak(1300) < peak(800) + 500_000  # it has 1.5 MB more text


def test_a_killed_build_goes_on_with_the_files_that_are_left(tmp_path, tokenizer, cache_folder):
    for i in range(6):
        write_jsonl(tmp_path / f"{i}.jsonl", TEXTS[i::6])
    script = """
import itertools, threading, hostglobal as hg
from hostglobal.data.text.encoding import Encoder
calls, encode = itertools.count(), Encoder.encode
Encoder.encode = lambda *a: encode(*a) if next(calls) < 4 else threading.Event().wait()
hg.sources.tokenized(hg.sources.jsonl("*.jsonl"), tokenizer="tokenizer.json", eos=0)
"""

    def entries():
        found = cache_folder.glob("tokenized/" + "?" * 32)
        return {path.name: path.stat().st_mtime_ns for path in found}

    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as process:
        try:
            eventually(lambda: len(entries()) == 4, 60)
        finally:
            process.kill()
    before = entries()
    texts = hg.sources.jsonl(tmp_path / "*.jsonl")
    source, encode = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0), encoder()
    assert before.items() < entries().items()
    assert tokens_of(source) == [[*encode(x["text"]), 0] for x in texts]


@pytest.mark.parametrize("bad", ["error", "drop"])
def test_a_missing_column_has_its_own_type_of_error(bad, tokenizer, tmp_path):
    write_jsonl(tmp_path / "texts.jsonl", ["a", "b"])
    texts = hg.sources.jsonl(tmp_path / "texts.jsonl")
    for _ in range(2):  # with "drop", the second start has only what the cache kept
        with pytest.raises(NoColumnError, match="has no column 'txet'"):
            hg.sources.tokenized(texts, tokenizer=tokenizer, eos=END, column="txet", bad=bad)
