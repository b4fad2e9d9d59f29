"""What `tokenized` does about start tokens, special tokens in a text, and joints."""

import gzip
import json
import shutil

import numpy as np
import pytest
import sentencepiece

import hostglobal as hg
from tests.data.text.corpus import (
    END,
    PAD,
    PARAGRAPHS,
    encoder,
    tiny_spec,
    write_jsonl,
    write_tokenizer,
)
from tests.helpers import logged, make_mesh
from tests.io.cache.corpus import builds, files_of

FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
SPECIAL = ["<s>", "</s>", "<unk>"]
#                   3    4     5        6          7    8    9    10   11
PIECES = [*SPECIAL, "▁", "▁un", "▁happy", "happy", "<", "/", "s", ">", "▁a"]
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
# Like T5's, it puts a space before each text, and has its special tokens in its vocabulary too.
UNIGRAM = {
    "version": "1.0",
    "added_tokens": [
        {"id": i, "content": token, "special": True} | FLAGS for i, token in enumerate(SPECIAL)
    ],
    "normalizer": {"type": "NFKC"},
    "pre_tokenizer": SPACES,
    "decoder": SPACES,
    "model": {"type": "Unigram", "unk_id": 2, "vocab": [[piece, -1.0] for piece in PIECES]},
}
FULL_WIDTH_END = "a\uff1c/s\uff1e"  # which NFKC makes "a</s>"


def template(*pieces):
    """A post-processor that writes these tokens, with the text in place of "A"."""
    single = [{"Sequence" if x == "A" else "SpecialToken": {"id": x, "type_id": 0}} for x in pieces]
    tokens = {x: {"id": x, "ids": [i], "tokens": [x]} for i, x in enumerate(SPECIAL)}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


@pytest.fixture
def tokenize(tmp_path):
    def tokenize(texts, spec=UNIGRAM, **options):
        options = {"tokenizer": write_tokenizer(tmp_path, spec), "eos": "</s>"} | options
        return hg.sources.tokenized(texts, **options)

    return tokenize


def tokens_of(source):
    return [example["tokens"].tolist() for example in source]


ROBERTA = {"type": "RobertaProcessing", "sep": ["</s>", 1], "cls": ["<s>", 0]}
ROBERTA |= {"trim_offsets": True, "add_prefix_space": False}


@pytest.mark.parametrize(
    ("post_processor", "start"),
    [
        (None, []),
        (ROBERTA, [0]),
        (template("A", "</s>"), []),
        ({"type": "Sequence", "processors": [template("<s>", "A")]}, [0]),
        (template("<s>", "<unk>", "A", "</s>"), [0, 2]),
    ],
)
def test_bos_is_by_default_what_the_tokenizer_adds(tmp_path, tokenize, post_processor, start):
    texts = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", ["a"]))
    spec = UNIGRAM | {"post_processor": post_processor}
    (document,) = tokenize(texts, spec, train_on="text")
    assert document["tokens"].tolist() == [*start, 11, 1]
    assert document["loss_mask"].tolist() == [False] * len(start) + [True, True]
    assert tokens_of(tokenize(texts, spec, bos=None)) == [[11, 1]]
    assert tokens_of(tokenize(texts, spec, bos="</s>")) == [[1, 11, 1]]


@pytest.mark.parametrize(
    ("text", "name"),
    [("a</s> a", "</s>"), ("<s>a</s>", "<s>"), ("a <unk>", "<unk>"), (FULL_WIDTH_END, "</s>")],
)
def test_a_special_token_in_any_text_is_refused(tokenize, text, name):
    with pytest.raises(hg.SourceError, match=f"example 99 .* '{name}'.*special=\"text\""):
        tokenize(["a"] * 99 + [text], bos="<s>")


def test_an_unknown_character_or_half_a_special_token_is_no_special_token(tokenize):
    with logged() as lines:
        found = tokens_of(tokenize(["a\u4e2d", "a</s", ""], bos="<s>"))
    assert (found, lines) == ([[0, 11, 2, 1], [0, 11, 7, 8, 9, 1], [0, 1]], [])


def test_a_special_token_can_be_text_or_a_token_or_dropped(tokenize):
    texts = ["a", "a</s>", "un", FULL_WIDTH_END, "a"]
    as_text = [11, 7, 8, 9, 10, 1]
    assert tokens_of(tokenize(texts, special="text")) == [
        [11, 1],
        as_text,
        [4, 1],
        as_text,
        [11, 1],
    ]
    assert tokens_of(tokenize(["<s>a</s>"], special="token", bos=None, eos=None)) == [[0, 11, 1]]
    with logged() as lines:
        assert tokens_of(tokenize([5, *texts], bad="drop")) == [[11, 1], [4, 1], [11, 1]]
    assert lines[0].startswith("3 of 6 records are dropped")


@pytest.mark.parametrize("joined", [True, False])
def test_a_special_token_as_text_has_its_columns_mask(tokenize, joined):
    records = [{"q": "x", "a": "y"}, {"q": f"{PAD}?", "a": f"z{END}"}, {"q": "x", "a": "y"}]
    options = {"column": ["q", "a"], "train_on": "a", "joined": joined, "special": "text"}
    plain, special, plain_again = tokenize(records, tiny_spec(0), eos=END, **options)
    encode = encoder(tiny_spec(0))
    assert special["tokens"].tolist() == [*(encode(x)[0] for x in f"{PAD}?z{END}"), 0]
    assert special["loss_mask"].tolist() == [False] * len(f"{PAD}?") + [True] * len(f"z{END}.")
    assert plain["loss_mask"].tolist() == plain_again["loss_mask"].tolist() == [False, True, True]


def test_special_tokens_as_text_leave_a_model_that_states_no_type_as_it_is(tokenize):
    words = [*SPECIAL, "un", "##happy", "u", "##n", "<", "/", "s", ">"]
    model = {"vocab": {word: i for i, word in enumerate(words)}, "unk_token": "<unk>"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    spec = {"version": "1.0", "added_tokens": UNIGRAM["added_tokens"], "model": model}
    spec["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    assert tokens_of(tokenize(["unhappy</s>"], spec, special="text")) == [[3, 4, 7, 8, 9, 10, 1]]


def test_an_end_token_is_special_even_if_the_tokenizer_does_not_mark_it(tokenize):
    added = [token | {"special": False} for token in tiny_spec()["added_tokens"]]
    spec = tiny_spec() | {"added_tokens": added}
    assert tokens_of(tokenize([PAD], spec, eos=END)) == [[1, 0]]
    with pytest.raises(hg.SourceError, match="special="):
        tokenize([END], spec, eos=END)


def test_a_sentencepiece_model_reads_a_special_token_only_as_text(tmp_path):
    options = {"model_prefix": tmp_path / "a", "vocab_size": 120, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PARAGRAPHS[:40]), **options)
    oracle = sentencepiece.SentencePieceProcessor(f"{tmp_path}/a.model")

    def tokenize(text, **options):
        return hg.sources.tokenized([text], tokenizer=tmp_path / "a.model", eos=None, **options)

    for special in ("error", "token"):
        assert tokens_of(tokenize("a <b>", special=special)) == [oracle.encode("a <b>")]
        with pytest.raises(hg.SourceError, match='special="text".*tokenizer.json'):
            tokenize("a </s>", special=special)
    assert tokens_of(tokenize("a </s>", special="text")) == [oracle.encode("a </s>")]


def test_columns_are_joined_if_the_tokenizer_would_add_a_space_between_them(tokenize):
    records = [{"q": "un", "a": "happy"}]
    options = {"column": ["q", "a"], "train_on": "a"}
    with logged() as lines:
        (joined,) = tokenize(records, **options)
        (apart,) = tokenize(records, joined=False, **options)
    assert [PIECES[i] for i in joined["tokens"]] == ["▁un", "happy", "</s>"]
    assert [PIECES[i] for i in apart["tokens"]] == ["▁un", "▁happy", "</s>"]
    assert joined["loss_mask"].tolist() == [False, True, True]
    assert lines == []


def test_an_error_for_a_state_names_the_old_rules_that_would_give_other_tokens(tokenize):
    def load(**options):
        spec = UNIGRAM | {"post_processor": ROBERTA}
        documents = tokenize([{"q": "un", "a": "happy</s>"}], spec, column=["q", "a"], **options)
        rows = hg.Pack(documents, seq_len=4)
        return hg.Loader(rows, batch_size=8, mesh=make_mesh(), epochs=None)

    state = load(bos=None, joined=False, special="token").get_state()
    with pytest.raises(hg.StateError) as refusal:
        load(special="text").set_state(state)
    for edit in ("bos=None", "joined=False", 'special="token"'):
        assert edit in str(refusal.value)
    assert "method=" not in str(refusal.value)


# Entries made with special="token" have the keys and the contents of released ones.


@pytest.mark.parametrize("text", ["a</s>", "a <unk>", FULL_WIDTH_END])
def test_released_tokens_are_used_only_for_files_with_no_special_token(tmp_path, tokenize, text):
    def make(**options):
        return tokenize(hg.sources.jsonl(tmp_path / "*.jsonl"), bos="<s>", bad="drop", **options)

    write_jsonl(tmp_path / "0.jsonl", ["un", {"text": None}, "a\u4e2d"])
    write_jsonl(tmp_path / "1.jsonl", ["a", text])
    make(special="token")
    with builds() as built:
        assert tokens_of(make()) == [[0, 4, 1], [0, 11, 2, 1], [0, 11, 1]]
    assert built["tokenized"] == 1
    assert len(make(special="token")) == 4


def test_the_verdict_on_released_tokens_is_cached_and_their_plans_are_kept(
    tmp_path, tokenize, cache_folder, monkeypatch
):
    def rows(**options):
        documents = tokenize(hg.sources.jsonl(tmp_path / "a.jsonl"), **options)
        return [row["targets"].tolist() for row in hg.Pack(documents, seq_len=4)]

    write_jsonl(tmp_path / "a.jsonl", ["un happy", "a"])
    expected = rows(special="token")
    released = files_of(cache_folder)
    with builds() as built:
        assert rows() == expected == [[5, 1, 1, 0]]
    assert not built
    assert released.items() < files_of(cache_folder).items()

    monkeypatch.setattr("hostglobal.data.text.encoding.TextEncoder.matches_released", None)
    shutil.rmtree(cache_folder / "manifests")
    assert rows() == expected
    for path in cache_folder.glob("tokenized/*.bin"):
        path.write_bytes(np.zeros(path.stat().st_size, np.uint8).tobytes())
    assert rows() == expected


def test_kept_integers_among_floats_stay_as_written(tmp_path, tokenize):
    records = [{"text": "a", "meta": {"weight": weight}} for weight in (3, 2.5)]
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    documents = tokenize(hg.sources.jsonl(path), keep=["meta", "meta.weight"])
    assert [json.dumps(each["meta"]) for each in documents] == ['{"weight": 3}', '{"weight": 2.5}']
    assert documents.read_batch(np.array([0]))["meta.weight"].dtype == np.float64
