"""Sources whose keys release 0.1 spelled otherwise. That release ran this, to write the fixture.

The functions' text is in their keys, so it may not change.
"""

import hostglobal as hg
from hostglobal import SourceError
from hostglobal.images import decode

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"


def with_text(example):
    if "image" in example:
        return decode(example["image"])
    if "id" not in example:
        raise SourceError("no id")
    text = f"record {example['id']}"
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    return {"id": example["id"], "text": text, "messages": messages}


def sources(fixtures):
    tokenizer = fixtures / "text_v1/tokenizer.json"
    log = hg.sources.jsonl(fixtures / "checks_v1/log-*.jsonl")
    scores = hg.sources.jsonl(fixtures / "checks_v1/scores.jsonl")
    table = hg.sources.parquet(fixtures / "cache_v1/data/*.parquet", columns=["id"])

    joined = hg.sources.concat([log, table]).map(with_text, version=1).filter([("id", "!=", 1)])
    documents = hg.sources.tokenized(joined, tokenizer=tokenizer, eos=0)
    return {
        "packed": hg.Pack(documents, seq_len=16, keep=["id"]),
        "chats": hg.sources.chats(joined, tokenizer=tokenizer, template=TEMPLATE),
        "zip": hg.sources.zip([log, scores]).filter([("score", ">", 10)]),
    }
