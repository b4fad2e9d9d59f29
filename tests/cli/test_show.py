"""`show` and `prepare` on conversations, and the page that `show --html` writes."""

import base64
import html.parser
import io

import numpy as np
import pytest
from PIL import Image

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text.chat.conversations import (
    CHATML,
    assistant,
    pieces,
    spec_with,
    tokenizer_for,
    user,
)
from tests.data.text.corpus import write_jsonl, write_tokenizer

END = "<|im_end|>"
CHAT = "tokenizer: tokenizer.json, template: chat.jinja"
HOSTILE = "<script>alert(1)</script> &amp; \x1b[2J \u202e ⟧"
PIXELS = np.arange(10 * 12 * 3).astype(np.uint8).reshape(10, 12, 3)


@pytest.fixture
def config(tmp_path):
    def write(records, steps, more=""):
        write_jsonl(tmp_path / "data.jsonl", records)
        source = f"source: {{kind: jsonl, paths: data.jsonl, then: [{steps}]}}"
        (tmp_path / "run.yaml").write_text(f"batch_size: 2\nremainder: pad\n{source}\n{more}")
        return str(tmp_path / "run.yaml")

    write_tokenizer(tmp_path, spec_with([], special=["<|im_start|>", END]))
    (tmp_path / "chat.jinja").write_text(CHATML)
    return write


def chat(question, answer):
    return {"messages": [user(question), assistant(answer)]}


class Page(html.parser.HTMLParser):
    """What a browser would make of the page of step 0."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.pictures, self.tag = {}, [], None
        assert main(["show", path, "--step", "0", "--html", f"{path}.html"]) == 0
        with open(f"{path}.html", encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tag = tag
        self.texts.setdefault(tag, [])
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/png;base64,"))
            self.pictures.append(np.asarray(Image.open(io.BytesIO(data))))

    def handle_endtag(self, tag):
        self.tag = None

    def handle_data(self, data):
        self.texts.setdefault(self.tag, []).append(data)


def test_each_segment_has_a_line_with_its_targets_marked(config, capsys):
    path = config([chat("a", "b"), chat("c", "d")], f"chat: {{{CHAT}}}, pack: {{seq_len: 64}}")
    assert main(["show", path, "--step", "0"]) == 0
    lines = [x.strip() for x in capsys.readouterr().out.splitlines() if "<|" in x]
    assert lines == [
        rf"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n⟦{answer}{END}⟧\n"
        for question, answer in ("ab", "cd")
    ]


def test_text_stays_text_in_the_terminal_and_on_the_page(config, capsys):
    record = chat(HOSTILE, HOSTILE) | {HOSTILE: HOSTILE}
    path = config(
        [record],
        f"chat: {{{CHAT}}}",
        "pad: {values: {tokens: 0, loss_mask: false}, lengths: [256]}",
    )
    assert main(["show", path, "--step", "0"]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\u202e" not in printed
    assert printed.count("⟧") == 1
    page = Page(path)
    assert "script" not in page.texts
    assert page.texts["mark"][1:] == [rf"<script>alert(1)</script> &amp; \x1b[2J \u202e ⟧{END}"]
    names = config([record], "", "partition: host")
    assert "script" not in Page(names).texts


def test_the_page_has_both_sides_of_a_pair_and_counts_their_padding(config):
    pad = "pad: {values: {chosen: &x {tokens: 0, loss_mask: false}, rejected: *x}, lengths: [32]}"
    pair = {"prompt": "q", "chosen": "yes", "rejected": "no"}
    page = Page(config([pair], f"preferences: {{{CHAT}}}", pad))
    assert page.texts["mark"][1:] == [f"yes{END}", f"no{END}"]
    used = len("[user\nq]\n[assistant\nyes]\n")  # a token for each byte and each tag
    assert page.texts["small"][1:] == [
        *("chosen", f"then {32 - used} × <|endoftext|>"),
        *("rejected", f"then {33 - used} × <|endoftext|>"),
    ]
    assert "1 more rows are padding." in page.texts["p"]


def with_pictures(example, rng):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    flipped = np.moveaxis(PIXELS[::-1], -1, 0).astype(np.float32) / 255
    return {"a": PIXELS, "b": flipped, "c": file.getvalue(), "d": b"\x89PNG, but not really"}


def test_the_page_shows_what_the_transform_gave_as_pictures(config):
    more = f"transform: {__name__}:with_pictures\npartition: {{'*': full, c: host, d: host}}"
    pictures = Page(config([{"id": 0}], "", more)).pictures
    np.testing.assert_allclose(pictures, [PIXELS, PIXELS[::-1], PIXELS], atol=1)


def test_prepare_counts_targets_and_dropped_records(config, capsys):
    records = [chat("a", "bcd"), {"messages": [user("alone")]}]
    assert main(["prepare", config(records, f"chat: {{{CHAT}, bad: drop}}")]) == 0
    assert "tokens, 4 targets, 1 records dropped" in capsys.readouterr().out


def test_variables_in_yaml_have_their_types_unless_quoted(config, tmp_path):
    (tmp_path / "chat.jinja").write_text(template := "{{ x | tojson }}" + CHATML)
    steps = f"chat: {{{CHAT}, variables: {{x: [false, 'false', 3, '3', null, word]}}}}"
    loader = hg.load_config(config([chat("a", "b")], steps, "partition: host")).loader(
        with_valid=True
    )
    example = {key: each.value[0] for key, each in next(loader)[0].items()}
    tokenizer = tokenizer_for(template).from_file(str(tmp_path / "tokenizer.json"))
    assert pieces(example, tokenizer)[0].startswith('[false, "false", 3, "3", null, "word"]<|im')
