"""Random records with texts and tool calls, and their tokens, for the laws about formats."""

import json

import pyarrow as pa
from pyarrow import feather, parquet

import hostglobal as hg
from tests.data.text.chat.conversations import CHATML, spec_with
from tests.data.text.corpus import write_jsonl, write_tokenizer

WORDS = ["the", "port", "é", "日本", '"quoted"', "a,b", "{", "\\", "\n", "null", "007", "1.50"]
# A struct has one order and one type for each key. This order is not the alphabet's.
ARGUMENT_TYPES = {
    "to": pa.string(),
    "port": pa.int64(),
    "body": pa.struct({"z": pa.bool_(), "a": pa.list_(pa.int64())}),
    "scale": pa.float64(),
}


def random_text(rng):
    return " ".join(["see", *rng.choices(WORDS, k=rng.randint(1, 5))])


def typed_arguments(rng):
    """Some arguments that a struct of `ARGUMENT_TYPES` can store."""
    arguments = {
        "to": random_text(rng),
        "port": rng.choice([0, 8080, 2**60 + 1]),
        "body": {"z": rng.random() < 0.5, "a": [1, 2][: rng.randint(0, 2)]},
        "scale": rng.choice([2.0, 0.1]),
    }
    chosen = rng.sample(list(arguments), rng.randint(1, 3))
    return {key: value for key, value in arguments.items() if key in chosen}


def free_arguments(rng):
    """Some arguments in any order and of any type, which only JSON can store."""
    values = [3, 2.5, 2.0, 2**60 + 1, True, None, "3", [1, 2], [1, 2.5], [[1], [0.5]], {"z": 1}]
    return {key: rng.choice(values) for key in rng.sample(["to", "n", "body"], rng.randint(1, 3))}


def random_messages(rng, make_arguments):
    call = {"type": "function", "function": {"name": "send", "arguments": make_arguments(rng)}}
    question = {"role": "user", "content": random_text(rng)}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    reply = {"role": "tool", "content": random_text(rng)}
    answer = {"role": "assistant", "content": random_text(rng)}
    return [question, calling, reply, answer] if rng.random() < 0.8 else [question, answer]


def messages_type(arguments_type):
    function = pa.struct({"name": pa.string(), "arguments": arguments_type})
    calls = pa.list_(pa.struct({"type": pa.string(), "function": function}))
    return pa.list_(pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": calls}))


def write(path, records):
    """Writes the format that the suffix names: JSONL from a list, and the others from a table."""
    if path.suffix == ".jsonl":
        write_jsonl(path, records)
    elif path.suffix == ".parquet":
        parquet.write_table(records, path, row_group_size=5)
    else:
        feather.write_feather(records, path, chunksize=5)
    return path


def printed(value):
    """A value as JSON, which shows the order of keys and whether a number is a float."""
    return json.dumps(value, default=lambda numbers: numbers.tolist(), ensure_ascii=False)


def byte_tokenizer(folder):
    """It has a token for each byte, and those of ChatML."""
    return write_tokenizer(folder, spec_with([], special=["<|im_start|>", "<|im_end|>"]))


def text_tokens(source, tokenizer, **options):
    documents = hg.sources.tokenized(source, tokenizer=tokenizer, eos="<|im_end|>", **options)
    return _as_lists(documents)


def chat_tokens(source, tokenizer):
    return _as_lists(hg.sources.chats(source, tokenizer=tokenizer, template=CHATML))


def _as_lists(documents):
    return [{key: array.tolist() for key, array in each.items()} for each in documents]
