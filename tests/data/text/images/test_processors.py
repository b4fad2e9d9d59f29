"""With the manual's `ImageSlots`, tokens are those of each model's processor in `transformers`."""

import json
import re

import pytest

import hostglobal as hg
from tests.data.text.chat.conversations import TAG, assistant, spec_with, user
from tests.data.text.chat.oracle import TEMPLATES
from tests.data.text.corpus import write_jsonl, write_tokenizer
from tests.data.text.images import processors
from tests.data.text.images.pictures import picture, slots_of_the_manual, text

pytestmark = pytest.mark.program

GRID = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SMOLVLM = ["<fake_token_around_image>", "<global-img>", *GRID]
GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
GEMMA["image_token"] = "<image_soft_token>"
# By the name of its slots in the manual: a model's template, and the tokens that this lacks.
MODELS = {
    "llava": ("llava_next", []),
    "gemma3": ("gemma3", list(GEMMA.values())),
    "qwen2_vl": ("qwen2_5_vl", []),
    "smolvlm": ("smolvlm", SMOLVLM),
    "smolvlm_whole": ("smolvlm", SMOLVLM),
}
PICTURES = {
    "small.png": picture(20, 30),
    "tall.png": picture(700, 130),
    "large.jpg": picture(1100, 1500, "JPEG"),
    "turned.jpg": picture(100, 390, "JPEG", orientation=6),
}


def image(name):
    return {"type": "image", "path": name}


def said(speaker, *parts):
    return speaker([text(part) if isinstance(part, str) else part for part in parts])


CHATS = [
    [said(user, "No image"), said(assistant, "None")],
    [said(user, image("turned.jpg"), "What is it?"), said(assistant, "A wall")],
    [
        said(user, "Compare\n", image("small.png"), image("tall.png"), " the two"),
        said(assistant, "Grey"),
        said(user, image("large.jpg")),
        said(assistant, "Grey too"),
    ],
]


def write_model(folder, model):
    """A small tokenizer that starts a text with `<s>`, as Llama's does, and the real template."""
    name, more_tokens = MODELS[model]
    template = (TEMPLATES / f"{name}.jinja").read_text()
    special = ["<s>", *sorted(set(re.findall(TAG, template)) - {"<<SYS>>"}), *more_tokens]
    spec = spec_with([], special=special, merges=60)
    config = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    if model in ("llava", "gemma3"):
        first = {"SpecialToken": {"id": "<s>", "type_id": 0}}
        own = {"Sequence": {"id": "A", "type_id": 0}}
        other = {"Sequence": {"id": "B", "type_id": 1}}
        bos = {"id": "<s>", "ids": [spec["model"]["vocab"]["<s>"]], "tokens": ["<s>"]}
        spec["post_processor"] = {"type": "TemplateProcessing", "special_tokens": {"<s>": bos}}
        spec["post_processor"] |= {"single": [first, own], "pair": [first, own, other]}
    if model == "gemma3":
        config["extra_special_tokens"] = GEMMA

    folder.mkdir()
    write_tokenizer(folder, spec)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return str(folder)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The folder, and for each model, the tokens of each of `CHATS` and then of a prompt."""
    folder = tmp_path_factory.mktemp("models")
    for name, content in PICTURES.items():
        (folder / name).write_bytes(content)
    chats = [{"messages": messages} for messages in CHATS]
    chats.append({"messages": CHATS[1][:1], "is_prompt": True})
    with_full_paths = json.loads(json.dumps(chats).replace('"path": "', f'"path": "{folder}/'))
    requests = [
        {"model": model, "folder": write_model(folder / model, model), "chats": with_full_paths}
        for model in MODELS
    ]
    return folder, dict(zip(MODELS, processors.ask(requests)))


@pytest.mark.parametrize("model", MODELS)
def test_the_manuals_slots_give_the_processors_tokens(expected, model):
    folder, tokens = expected
    *of_chats, of_prompt = tokens[model]
    options = {"tokenizer": folder / model, "images": slots_of_the_manual()[model]}
    path = write_jsonl(folder / f"{model}.jsonl", [{"messages": messages} for messages in CHATS])
    records = hg.sources.jsonl(path)

    chats = hg.sources.chats(records, **options)
    assert [each["tokens"].tolist() for each in chats] == of_chats
    assert chats[2]["images"] == [PICTURES[name] for name in ("small.png", "tall.png", "large.jpg")]

    prompts = hg.sources.chats(records, train_on=None, **options)
    assert prompts[1]["tokens"].tolist() == of_prompt

    sides = {"chosen": CHATS[1], "rejected": [CHATS[1][0], said(assistant, "No")]}
    pairs = hg.sources.jsonl(write_jsonl(folder / f"{model}-pairs.jsonl", [sides]))
    (pair,) = hg.sources.preferences(pairs, **options)
    assert pair["chosen"]["tokens"].tolist() == of_chats[1]
    assert pair["chosen"]["loss_mask"].tolist() == chats[1]["loss_mask"].tolist()
