"""Sources whose files differ in their types, so that release 0.1 spelled their keys otherwise.

That release ran this to write the fixture. The text of the function is in its keys, and must stay.
"""

import hostglobal as hg

FORMATS = ("jsonl", "csv", "parquet", "arrow")


def with_score(example):
    return {"text": f"{example['text']} {example['score']}"}


def tokens_of(fixtures, kind):
    texts = getattr(hg.sources, kind)(fixtures / f"widened_keys/data/*.{kind}")
    mapped = texts.filter([("score", ">", 1)]).map(with_score, version=1)
    documents = hg.sources.tokenized(mapped, tokenizer=fixtures / "text_v1/tokenizer.json", eos=0)
    return [example["tokens"].tolist() for example in documents]
