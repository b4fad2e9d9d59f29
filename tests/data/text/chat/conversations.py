"""Conversations for every template, and a tokenizer that shows its masks as text."""

import itertools
import json
import re

import numpy as np
import tokenizers

from tests.data.text.corpus import tiny_spec

TAG = r"<[^<>\s'\"{}%]{1,40}>|\[/?[A-Za-z_]{3,30}\]"
NAMES = {"bos_token": "<bos>", "eos_token": "<eos>"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}</call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATML_WITH_IMAGES = CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}",
)


def user(text, **more):
    return {"role": "user", "content": text} | more


def assistant(text, **more):
    return {"role": "assistant", "content": text} | more


def call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def reply(number, name, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": name, "content": text}


def tool(name):
    properties = {"city": {"type": "string", "description": "Where"}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": "Looks it up", "parameters": parameters}
    return {"type": "function", "function": function}


def spec_with(tokens, *, special=(), merges=0):
    """Byte-level BPE with those added tokens."""
    spec = json.loads(json.dumps(tiny_spec(merges)))
    vocabulary, added = spec["model"]["vocab"], spec["added_tokens"]
    for token in dict.fromkeys([*special, *tokens]):
        if token not in vocabulary:
            vocabulary[token] = len(vocabulary)
            own = {"id": vocabulary[token], "content": token, "special": token in special}
            added.append(added[0] | own)
    return spec


def tokenizer_for(template):
    """It has a token for each tag in the template, and otherwise one for each byte."""
    tags = set(re.findall(TAG, template))
    if "<|' + " in template or "<|{{" in template:  # it makes a tag of each role
        tags |= {f"<|{role}|>" for role in ("user", "assistant", "system", "tool")}
    special = [*NAMES.values(), *sorted(tags & {"<|im_start|>", "<|im_end|>"})]
    return tokenizers.Tokenizer.from_str(json.dumps(spec_with(sorted(tags), special=special)))


def pieces(example, tokenizer):
    """Its text, cut where the mask changes: no target, a target, no target, and so on."""
    loaded = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    tokens = example["tokens"].tolist()
    mask = example.get("loss_mask", np.zeros(len(tokens), bool))
    edges = [0, *np.flatnonzero(np.diff(mask, prepend=False)), len(tokens)]
    spans = itertools.pairwise(edges)
    return [loaded.decode(tokens[a:b], skip_special_tokens=False) for a, b in spans]
