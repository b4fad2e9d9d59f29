"""A template is a stranger's code, and its files are as people save them."""

import json

import psutil
import pytest

import hostglobal as hg
from tests.data.text.chat.conversations import (
    CHATML,
    assistant,
    pieces,
    spec_with,
    tokenizer_for,
    user,
)
from tests.data.text.corpus import write_tokenizer

TOKENIZER, CHAT = tokenizer_for(CHATML), [user("go"), assistant("b")]
ERRORS = (hg.ConfigError, hg.SourceError)


def when_the_user_says_go(code):
    return CHATML + "{% if messages[0].content == 'go' %}" + code + "{% endif %}"


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("{{ messages.__class__.__mro__ }}", "may not use '__class__'"),
        ("{{ range.__globals__ }}", "may not use '__globals__'"),
        ("{{ messages | attr('__len__') }}", "may not use '__len__'"),
        ("{{ '{0.__class__}'.format(messages) }}", "may not use '__class__'"),
        ("{{ messages.clear() }}", "may not use 'clear'"),
        ("{% include 'SECRET' %}", "no loader"),
        ("{% import 'SECRET' as x %}", "no loader"),
        ("{{ raise_exception('No.') }}", "No."),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ messages[0].content * 10**12 }}", "grows without end"),
        ("{{ messages[0].content * 10**7 }}", "grows without end"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "never end",
        ),
        ("{{ 9 ** (9 ** 9) }}", "never end"),
    ],
)
def test_a_template_reaches_nothing_and_cannot_run_for_ever(tmp_path, code, problem):
    (tmp_path / "secret").write_text("hidden")
    template = when_the_user_says_go(code.replace("SECRET", str(tmp_path / "secret")))
    with pytest.raises(ERRORS, match=problem):
        hg.sources.chats([CHAT], tokenizer=TOKENIZER, template=template)
    assert not [x for x in psutil.Process().children() if "sandbox.py" in " ".join(x.cmdline())]


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{% for m in messages %}", "no Jinja template .* line 1"),
        (CHATML + " " * 2**18, "more than 262,144 characters"),
        ("{{ bos_token }}" + CHATML, "writes bos_token, but the tokenizer does not say"),
        (None, "template is missing"),
        ("nowhere.jinja", "nowhere.jinja"),
    ],
    ids=["syntax", "long", "bos", "none", "path"],
)
def test_a_template_that_cannot_be_used_says_why(template, problem):
    with pytest.raises(ERRORS, match=problem):
        hg.sources.chats([CHAT], tokenizer=TOKENIZER, template=template)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "\ufeff{{ bos_token }}" + CHATML.replace("\n", "\r\n")},
        {"chat_template.json": json.dumps({"chat_template": "{{ bos_token }}" + CHATML})},
    ],
    ids=["jinja", "json"],
)
def test_a_folder_gives_the_template_and_the_tokens_names(tmp_path, files):
    write_tokenizer(
        tmp_path, spec_with([], special=["<bos>", "<eos>", "<|im_end|>", "<|im_start|>"])
    )
    files |= {"tokenizer_config.json": json.dumps({"bos_token": {"content": "<bos>"}})}
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    (found,) = hg.sources.chats([CHAT], tokenizer=tmp_path)
    before = "<bos><|im_start|>user\ngo<|im_end|>\n<|im_start|>assistant\n"
    assert pieces(found, TOKENIZER) == [before, "b<|im_end|>", "\n"]
