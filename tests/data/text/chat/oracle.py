"""Asks `transformers`. It needs an older `tokenizers` than ours, so it runs in a process apart.

`make dev` installs it, and TRL's templates, into a folder of their own in the environment.
"""

import datetime
import json
import os
import subprocess
import sys
import types
from pathlib import Path

ORACLES = Path(sys.prefix) / "oracles"
TEMPLATES = ORACLES / "trl/chat_templates"


def ask(function, requests):
    """What that function of this file gives for each dict of arguments."""
    assert TEMPLATES.is_dir(), f"{ORACLES} is missing: run `make dev`"
    environment = os.environ | {"PYTHONPATH": str(ORACLES), "TRANSFORMERS_VERBOSITY": "error"}
    done = subprocess.run(
        [sys.executable, "-P", __file__, function.__name__],
        input=json.dumps(requests),
        env=environment | {"USE_TORCH": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def render(template, chats, variables):
    """For each chat: its text, and what `{% generation %}` marks; or None if it is refused."""
    from transformers.utils import chat_template_utils

    chat_template_utils.datetime = types.SimpleNamespace(now=lambda: datetime.datetime(2026, 1, 1))
    source, found = Path(template).read_text(), []
    for chat in chats:
        try:
            (text,), marked = chat_template_utils.render_jinja_template(
                [chat["messages"]],
                tools=chat.get("tools"),
                chat_template=source,
                return_assistant_tokens_mask="endgeneration" in source,
                add_generation_prompt=chat.get("is_prompt", False),
                **variables,
            )
            found.append({"text": text, "spans": marked[0] if marked else []})
        except Exception:
            found.append(None)
    return found


def tokenize(tokenizer, chats, template=None, variables=None, is_prompt=False):
    """For each chat: its text, its tokens, and where in the text each token lies.

    This class reads `tokenizer.json` as it is. Others replace its pre-tokenizer with their own.
    """
    from transformers import PreTrainedTokenizerFast

    loaded, found = PreTrainedTokenizerFast.from_pretrained(tokenizer), []
    options = {"chat_template": template, "add_generation_prompt": is_prompt} | (variables or {})
    for messages in chats:
        text = loaded.apply_chat_template(messages, tokenize=False, **options)
        tokens = loaded.apply_chat_template(messages, **options)["input_ids"]
        offsets = loaded(text, add_special_tokens=False, return_offsets_mapping=True)
        found.append({"text": text, "tokens": tokens, "offsets": offsets["offset_mapping"]})
    return found


def named_tokens(tokenizer):
    """The special tokens that a template sees, by name."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(tokenizer).special_tokens_map


if __name__ == "__main__":
    json.dump([globals()[sys.argv[1]](**each) for each in json.load(sys.stdin)], sys.stdout)
