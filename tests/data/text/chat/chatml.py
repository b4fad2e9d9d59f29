"""Chats and pairs under a small ChatML template, as text that can be checked by eye."""

import hostglobal as hg
from tests.data.text.chat.conversations import CHATML, assistant, pieces, tokenizer_for, user

TOKENIZER = tokenizer_for(CHATML)
OPTIONS = {"tokenizer": TOKENIZER, "template": CHATML}
END = "<|im_end|>"
TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]


def chats(records, **options):
    return hg.sources.chats(records, **OPTIONS | options)


def texts(source):
    return ["".join(pieces(each, TOKENIZER)) for each in source]


def targets(source):
    return [pieces(each, TOKENIZER)[1::2] for each in source]


def pairs(records, **options):
    found = hg.sources.preferences(records, **OPTIONS | options)
    return [[pieces(each[side], TOKENIZER) for side in ("chosen", "rejected")] for each in found]
