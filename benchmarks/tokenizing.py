"""From one file and a cold cache to tokens, beside the tokenizer's own batch call.

A compiled tokenizer remembers the words that it has seen. So in every round, each side gets one
that has seen none. Loading it is timed in one comparison, and not in the other.
"""

import functools
import os
import tempfile
import time
from unittest import mock

import numpy as np

import hostglobal as hg
from benchmarks.preparing import write
from benchmarks.text import TOKENIZER, python_source
from benchmarks.timing import compare, fastest, in_turns
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.text import tokenizer as our_tokenizer

KINDS = ("parquet", "jsonl")
TARGET = 0.8


def ours(folder, kind, *, times_loading):
    """The seconds to index and tokenize a file, and the count of its tokens."""
    our_tokenizer._parsed.cache_clear()
    if not times_loading:
        our_tokenizer.load_tokenizer(folder)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, HOSTGLOBAL_CACHE=cache),
    ):
        start = time.perf_counter()
        source = getattr(hg.sources, kind)(folder / f"a.{kind}")
        documents = hg.sources.tokenized(source, tokenizer=folder, eos=None)
        return time.perf_counter() - start, dataset_of(documents).token_count


def theirs(folder, texts, batch_size, *, reads_ids, times_loading):
    """The same for the batch call, which has strings in memory, and keeps nothing."""
    import tokenizers

    start = time.perf_counter()
    loaded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    is_version_1 = hasattr(loaded, "compile")
    encode_batch = loaded.compile().encode_batch if is_version_1 else loaded.encode_batch_fast
    if not times_loading:
        start = time.perf_counter()

    count = 0
    for first in range(0, len(texts), batch_size):
        for encoding in encode_batch(texts[first : first + batch_size], add_special_tokens=False):
            if reads_ids:
                encoding = np.from_dlpack(encoding.ids_dlpack) if is_version_1 else encoding.ids
            count += len(encoding)
    return time.perf_counter() - start, count


def seconds_of(contender, *args, **options):
    return lambda: contender(*args, **options)[0]


def run(rounds, folder):
    import tokenizers

    loaded = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    loaded.save(str(folder / "tokenizer.json"))
    mib = 48 if hasattr(loaded, "compile") else 6  # 0.2x is far slower
    texts = python_source(mib << 20)
    _, count = theirs(folder, texts, 1024, reads_ids=True, times_loading=False)
    for kind in KINDS:
        write(folder / f"a.{kind}", texts)
        assert ours(folder, kind, times_loading=False)[1] == count

    peer = functools.partial(seconds_of, theirs, folder, texts)
    sizes = (1024, len(texts))
    batch_size, _ = fastest({n: peer(n, reads_ids=False, times_loading=False) for n in sizes})

    call_alone = f"the batch call of tokenizers {tokenizers.__version__}"
    with_ids = f"{call_alone}, and reading its ids"
    results = []
    for times_loading in (False, True):
        samplers = {
            call_alone: peer(batch_size, reads_ids=False, times_loading=times_loading),
            with_ids: peer(batch_size, reads_ids=True, times_loading=times_loading),
        }
        for kind in KINDS:
            samplers[kind] = seconds_of(ours, folder, kind, times_loading=times_loading)
        samples = in_turns(samplers, rounds)
        for kind in KINDS:
            work = f"tokenizing {count / 1e6:.0f} million tokens of {kind}"
            if times_loading:
                work += ", with loading the tokenizer"
            results += compare(work, samples, {call_alone: TARGET, with_ids: None}, ours=kind)
    return results, []
