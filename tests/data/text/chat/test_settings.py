"""The special tokens that a template sees, where a tokenizer's files disagree about them."""

import json

from hostglobal.data.text.chat.templates import DEFAULT, load_templates
from tests.data.text.chat import oracle
from tests.data.text.chat.conversations import spec_with
from tests.data.text.corpus import write_tokenizer

DECODER = {"added_tokens_decoder": {}}
# What `tokenizer_config.json` has, and what `special_tokens_map.json` has.
FILES = [
    ({"eos_token": "<config>"}, {"eos_token": "<map>"}),
    ({"eos_token": "<config>"}, {"eos_token": {"content": "<map>"}}),
    ({"eos_token": "<config>"}, {"eos_token": None}),
    ({"eos_token": "<config>"}, {"bos_token": "<map>"}),
    ({"eos_token": None}, {"eos_token": "<map>"}),
    (None, {"eos_token": "<map>"}),
    ({"eos_token": "<config>"}, None),
    ({"eos_token": "<config>"} | DECODER, {"eos_token": "<map>"}),
    ({"eos_token": "<config>", "bos_token": None} | DECODER, {"bos_token": "<map>"}),
    ({"eos_token": "<config>"} | DECODER, {"pad_token": "<map>"}),
    ({"image_token": "<config>"}, {"image_token": "<map>"}),
    ({"eos_token": "<config>"}, {"image_token": "<map>"}),
    ({"extra_special_tokens": {"image_token": "<config>"}} | DECODER, None),
    ({"extra_special_tokens": {"image_token": "<extra>"}, "image_token": "<config>"}, None),
    ({"image_token": "<config>"}, {"extra_special_tokens": {"image_token": "<map>"}}),
    ({"extra_special_tokens": ["<extra>"], "add_bos_token": True}, None),
]


def test_the_special_tokens_are_those_that_transformers_finds(tmp_path):
    folders = []
    for number, contents in enumerate(FILES):
        folder = tmp_path / str(number)
        folder.mkdir()
        write_tokenizer(folder, spec_with([], special=["<config>", "<map>", "<extra>"]))
        for name, content in zip(("tokenizer_config", "special_tokens_map"), contents):
            if content is not None:
                (folder / f"{name}.json").write_text(json.dumps(content))
        folders.append(str(folder))

    expected = oracle.ask(oracle.named_tokens, [{"tokenizer": folder} for folder in folders])
    assert expected[0] == {"eos_token": "<map>"}
    found = []
    for folder in folders:
        variables = load_templates(folder, "{{ messages }}", None)[DEFAULT].variables
        found.append({name: text for name, text in variables.items() if text is not None})
    assert found == expected
