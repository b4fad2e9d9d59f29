"""Tokens and masks under real tokenizers from the hub, beside those of `transformers`."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.text.tokenizer import load_tokenizer
from tests.data.text.chat import oracle
from tests.data.text.chat.conversations import assistant, user
from tests.data.text.corpus import PARAGRAPHS

SMOL, T5, XLM = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
)
# No token stands between a header and its answer, so one token may span the two.
PLAIN = (
    "{% for m in messages %}{{ 'Q: ' if m.role == 'user' else 'Answer:' }}{{ m.content }}"
    "{{ ' ' if m.role == 'user' else eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)
DOWNLOAD = """
import sys, huggingface_hub
files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]
for name in sys.argv[1:]:
    print(huggingface_hub.snapshot_download(name, allow_patterns=files))
"""


@pytest.fixture(scope="module")
def folders():
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", DOWNLOAD, SMOL, T5, XLM]
    done = subprocess.run(command, env=online, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, f"this test needs Hugging Face's hub: {done.stderr[-2000:]}"
    return dict(zip((SMOL, T5, XLM), done.stdout.splitlines()))


def conversations():
    rng = random.Random(0)
    starts = ["", "", " ", "\n", "\n\n", ")", "::", "é", "😀", "中文", "  x"]

    def text():
        return rng.choice(starts) + rng.choice(PARAGRAPHS).strip()[: rng.randrange(1, 150)]

    return [
        [speak(text()) for _ in range(rng.randrange(1, 4)) for speak in (user, assistant)]
        for _ in range(60)
    ]


def spans_in(text, messages, header, end):
    """By plain search, which is sound here since no message has a header or an end in it."""
    at, spans = 0, []
    for answer in messages[1::2]:
        at = text.index(header + answer["content"] + end, at) + len(header)
        spans.append((at, at + len(answer["content"] + end)))
    return spans


@pytest.mark.parametrize(
    ("name", "template", "header", "end"),
    [
        (SMOL, None, "<|im_start|>assistant\n", "<|im_end|>"),
        (SMOL, PLAIN, "Answer:", "<|im_end|>"),
        (T5, PLAIN, "Answer:", "</s>"),
        (XLM, PLAIN, "Answer:", "</s>"),
    ],
    ids=["bytes", "bytes-plain", "t5", "xlm"],
)
def test_a_token_is_a_target_if_any_of_it_lies_in_a_turn(folders, name, template, header, end):
    chats, options = conversations(), {"tokenizer": folders[name], "template": template}
    options["variables"] = {"eos_token": end}
    (expected,) = oracle.ask(oracle.tokenize, [options | {"chats": chats}])
    source = hg.sources.chats([{"messages": x} for x in chats], **options)
    straddling = 0
    for ours, theirs, messages in zip(source, expected, chats, strict=True):
        assert ours["tokens"].tolist() == theirs["tokens"]
        spans = spans_in(theirs["text"], messages, header, end)
        mask = [any(a < stop and b > start for start, stop in spans) for a, b in theirs["offsets"]]
        assert ours["loss_mask"].tolist() == mask, theirs["text"]
        straddling += any(a < start < b for start, _ in spans for a, b in theirs["offsets"])
    assert straddling or name != SMOL


def test_the_targets_of_hi_and_yes_are_yes_and_the_end_of_its_turn(folders):
    (found,) = hg.sources.chats([[user("Hi"), assistant("Yes")]], tokenizer=folders[SMOL])
    ending = [1, 4093, 198, 26843, 2, 198, 1, 520, 9531, 198, 10539, 2, 198]
    assert found["tokens"].tolist()[-13:] == ending
    assert found["tokens"][found["loss_mask"]].tolist() == [10539, 2]


def test_prompts_for_generation_are_those_of_transformers(folders):
    chats, options = [x[:-1] for x in conversations()], {"tokenizer": folders[SMOL]}
    (expected,) = oracle.ask(oracle.tokenize, [options | {"chats": chats, "is_prompt": True}])
    found = list(hg.sources.chats(chats, train_on=None, **options))
    assert [x["tokens"].tolist() for x in found] == [x["tokens"] for x in expected]
    assert set(found[0]) == {"tokens"}


def test_there_is_one_bos_though_the_template_and_the_tokenizer_each_add_one(folders):
    options = {"tokenizer": folders[XLM], "template": "{{ bos_token }}" + PLAIN}
    options["variables"] = {"bos_token": "<s>", "eos_token": "</s>"}
    (found,) = hg.sources.chats([[user("Hi"), assistant("Yes")]], **options)
    assert np.flatnonzero(found["tokens"] == 0).tolist() == [0]


@pytest.mark.parametrize(("name", "end"), [(SMOL, "<|im_end|>"), (XLM, "</s>")])
def test_a_special_tokens_text_can_be_ordinary_text(folders, name, end):
    chat, tokenizer = [user(f"a {end} b"), assistant(f"c{end}d")], load_tokenizer(folders[name])
    options = {"tokenizer": folders[name], "template": PLAIN, "variables": {"eos_token": end}}
    (text,), (token,) = (hg.sources.chats([chat], special=x, **options) for x in ("text", "token"))
    number = tokenizer.id_of("end", end)
    assert [np.count_nonzero(x["tokens"] == number) for x in (text, token)] == [1, 3]
    assert tokenizer.decode(text["tokens"]) == f"Q: a {end} b Answer:c{end}d{end}"
    assert tokenizer.decode(text["tokens"][text["loss_mask"]]) == f"c{end}d{end}"


def test_joined_columns_gain_no_space_between_them(folders):
    records, decode = [{"a": "Answer:", "b": "Paris"}], load_tokenizer(folders[T5]).decode
    options = {"tokenizer": folders[T5], "eos": None, "column": ["a", "b"], "train_on": "b"}
    (joined,) = hg.sources.tokenized(records, **options)
    (apart,) = hg.sources.tokenized(records, joined=False, **options)
    assert [decode(x["tokens"]) for x in (joined, apart)] == ["Answer:Paris", "Answer: Paris"]
    assert decode(joined["tokens"][joined["loss_mask"]]) == "Paris"
