"""A tiny tokenizer, trained on the spot, and texts for it."""

import collections
import functools
import itertools
import json
from pydoc_data.topics import topics

import tokenizers

END, PAD = "<|endoftext|>", "<|pad|>"
PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]


@functools.cache
def tiny_spec(merges=60):
    """Byte-level BPE, in the format that every version of `tokenizers` reads."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in kept]
    letters = {byte: chr(byte) for byte in kept} | {b: chr(256 + i) for i, b in enumerate(others)}
    text = " ".join(topics.values()).encode()[:8000]
    words = [[letters[byte] for byte in b" " + word] for word in text.split()]
    learnt = []
    for _ in range(merges):
        pairs = collections.Counter(pair for word in words for pair in itertools.pairwise(word))
        learnt.append(best := max(pairs, key=lambda pair: (pairs[pair], pair)))
        for word in words:
            for i in reversed(range(len(word) - 1)):
                if tuple(word[i : i + 2]) == best:
                    word[i : i + 2] = ["".join(best)]
    vocabulary = list(dict.fromkeys([END, PAD, *letters.values(), *map("".join, learnt)]))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True} | flags
            for i, token in enumerate((END, PAD))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(vocabulary)},
            "merges": [" ".join(pair) for pair in learnt],
        },
    }


def write_tokenizer(folder, spec=None, name="tokenizer.json"):
    (folder / name).write_text(json.dumps(spec or tiny_spec()))
    return folder / name


def encoder(spec=None):
    """The oracle: the library itself, on one text at a time."""
    loaded = tokenizers.Tokenizer.from_str(json.dumps(spec or tiny_spec()))
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    return lambda text: loaded.encode(text, add_special_tokens=False).ids


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": each} if isinstance(each, str) else each for each in records)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_parquet(path, texts, others=(), **options):
    import pyarrow
    from pyarrow import parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table({"text": texts} | dict(others)), path, **options)
    return path


def write_texts(folder):
    """What the manual's and the pipeline's configurations read."""
    for i in range(2):
        numbers = range(i, 600, 2)
        others = {"id": [f"doc{n}" for n in numbers], "score": [n % 5 + 1 for n in numbers]}
        write_parquet(folder / f"docs/{i}.parquet", PARAGRAPHS[i:600:2], others, row_group_size=100)
        code = [{"id": f"code{n}", "text": f"x{n} = {n} * y\n" * 9} for n in numbers]
        write_jsonl(folder / f"code/{i}.jsonl", code)


def stand_in_for_the_hub(cache):
    """Makes tiny tokenizers the cache's copies of those that the manual names."""
    from hostglobal.io.cache.entries import Kind
    from tests.data.text.chat.conversations import CHATML, CHATML_WITH_IMAGES, spec_with

    (cache / "tokenizers").mkdir(parents=True, exist_ok=True)
    names = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain, chat = map(Kind("tokenizers").name_of, names)
    write_tokenizer(cache, name=f"{plain}.json")
    spec = spec_with([], special=["<|im_start|>", "<|im_end|>"], merges=60)
    write_tokenizer(cache, spec, f"{chat}.json")
    settings = {"version": 1, "templates": {"default": CHATML}, "tokens": {}}
    (cache / f"{chat}.chat.json").write_text(json.dumps(settings))

    vision = Kind("tokenizers").name_of("HuggingFaceTB/SmolVLM-256M-Instruct")
    special = ["<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>"]
    write_tokenizer(cache, spec_with([], special=special, merges=60), f"{vision}.json")
    settings["templates"] = {"default": CHATML_WITH_IMAGES}
    (cache / f"{vision}.chat.json").write_text(json.dumps(settings))
