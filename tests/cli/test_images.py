"""Conversations with images in YAML, and in `prepare` and `show`."""

import re

import pytest

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.planner import Planner
from tests.cli.test_show import Page
from tests.data.text.chat.conversations import CHATML_WITH_IMAGES
from tests.data.text.corpus import write_jsonl
from tests.data.text.images.pictures import TOKENIZER, picture, record

FUNCTION = "expand: {function: 'tests.data.text.images.pictures:by_height'}, version: 1"
PACK = "pack: {seq_len: 128, max_images: 3}"


@pytest.fixture
def config(tmp_path):
    def write(slots, then=PACK, step="chat", source="", more=""):
        chat = (
            f"tokenizer: tokenizer.json, template: chat.jinja, images: {{token: <image>, {slots}}}"
        )
        steps = f"[{step}: {{{chat}, special: error, bad: error}}, {then}]"
        (tmp_path / "run.yaml").write_text(
            "batch_size: 1\npartition: {'*': batch, images: host}\nmesh: {data: 1, other: -1}\n"
            f"source: {{kind: jsonl, paths: '*.jsonl', {source}then: {steps}}}\n{more}"
        )
        return str(tmp_path / "run.yaml")

    (tmp_path / "tokenizer.json").write_text(TOKENIZER.to_str())
    (tmp_path / "chat.jinja").write_text(CHATML_WITH_IMAGES)
    for height in (3, 4, 9):
        (tmp_path / f"{height}.png").write_bytes(picture(height))
    records = [record(["9.png", "3.png"], "one"), record([], "two"), record(["4.png"], "three")]
    for each in records:
        each |= {"prompt": each["messages"][:1], "chosen": "yes", "rejected": "no"}
    write_jsonl(tmp_path / "a.jsonl", records)
    return write


def texts_of_page(path):
    """Each document of step 0, with `{height}` for each picture."""
    heights = iter(len(pixels) for pixels in Page(path).pictures)
    with open(f"{path}.html", encoding="utf-8") as file:
        page = re.sub("<img [^>]*>", lambda _: f"{{{next(heights)}}}", file.read())
    texts = re.findall(r"user\n(.*?)&lt;\|im_end", page, re.S)
    return [re.sub("</?span>", "", text).replace("&lt;image&gt;", "#") for text in texts]


@pytest.mark.parametrize("is_rolling", [False, True])
def test_the_page_has_each_image_at_its_place(config, is_rolling):
    options = {}
    if is_rolling:
        options = {"source": "rolling: {files: 1}, ", "more": "epochs: null"}
        options["then"] = PACK.replace("}", ", too_long: drop}")
    texts = texts_of_page(config(FUNCTION, **options))
    assert texts == ["{9}# × 9 -{3}# × 3 -one", "two", "{4}# × 4 -three"]


def test_both_sides_of_a_pair_show_its_images(config):
    path = config("expand: '(<image>)'", then="select: {stop: 1}", step="preferences")
    assert texts_of_page(path) == ["{9}(#)-{3}(#)-one"] * 2


def test_prepare_builds_all_that_a_run_needs(config, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "b.jsonl", [record([])])
    path = config(FUNCTION)
    assert main(["prepare", path]) == 0
    monkeypatch.setattr(Encoder, "encode", None)
    monkeypatch.setattr(Planner, "_plan", None)
    assert main(["prepare", path, "--check"]) == 0
    batch = next(hg.load_config(path).loader())
    assert list(batch["images"].value) == [[picture(9), picture(3), picture(4)]]


@pytest.mark.parametrize(
    ("slots", "problem"),
    [
        ("expand: 0", r"images.expand: found 0"),
        ("expand: 'sizes:patches'", r"images.expand: .*write \{function: sizes:patches\}"),
        ("expand: {funtion: 'a:b'}", 'Did you mean "function"'),
        ("expand: 2, colum: a", 'Did you mean "column"'),
        ("column: a", "images.expand: is missing"),
    ],
)
def test_a_mistake_in_the_slots_is_named(config, slots, problem):
    with pytest.raises(hg.ConfigError, match=problem):
        hg.load_config(config(slots))
