"""From text to packed rows, on one host: planning, reading, and a huge corpus."""

import functools
import itertools
import json
import os
import sysconfig
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import hostglobal as hg
from benchmarks.loaders import lifted, ours, per_batch
from benchmarks.timing import allocated_mib, compare, in_turns, per_call
from benchmarks.transforms import COUNTS, race
from hostglobal.data.formats.records.megatron import IndexWriter
from hostglobal.data.text import plans
from hostglobal.io.cache import checksums
from hostglobal.io.storage.ranges import read_joined

TOKENIZER, LENGTH, ROWS, FILES = "openai-community/gpt2", 2048, 256, 8


def web_lengths(count, seed=0):
    """Log-normal, with a median of 270 tokens and a mean of 490."""
    return np.random.default_rng(seed).lognormal(5.6, 1.1, count).astype(np.int64) + 2


def python_source(most):
    """The standard library's and then the installed packages', in documents of 2,000 characters."""
    folders, texts = dict.fromkeys(map(sysconfig.get_path, ("stdlib", "purelib"))), {}
    for path in (x for folder in folders for x in sorted(Path(folder).rglob("*.py"))):
        if (text := path.read_text("utf-8", "ignore")) not in texts:
            texts[text], most = None, most - len(text)
        if most <= 0:
            break
    whole = "".join(texts)
    return [whole[start : start + 2000] for start in range(0, len(whole), 2000)]


def write_documents(prefix, lengths, tokens=None):
    """With no tokens, the .bin is a hole that takes no space."""
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as file:
        IndexWriter(index, "<u2", len(lengths)).add(lengths)
        file.truncate(2 * lengths.sum()) if tokens is None else tokens.tofile(file)


def planning(rounds, folder):
    lengths = web_lengths(1_000_000)
    write_documents(folder / "web", lengths)
    documents, cache = hg.sources.documents(folder / "web"), os.environ["HOSTGLOBAL_CACHE"]

    def pack():
        with tempfile.TemporaryDirectory() as os.environ["HOSTGLOBAL_CACHE"]:
            return hg.Pack(documents, seq_len=LENGTH, method="fit", too_long="split").summary

    plan = functools.partial(plans.fit, lengths, LENGTH, "split", None)
    samplers = {"hostglobal": per_call(pack, 1), "plan": per_call(plan, 1), "2 s": lambda: 2.0}
    samples, fill = in_turns(samplers, min(rounds, 5)), pack()["fill"]
    os.environ["HOSTGLOBAL_CACHE"] = cache
    results = compare('"fit" on a million documents, into the cache', samples, {"2 s": 1})
    return results, f'"fit" with "split" fills {fill:.3%} at {LENGTH} (target 99.5%)'


class Documents:
    """The same tokens as Grain takes them. They are in memory, and none is too long."""

    def __init__(self, tokens, lengths):
        self.tokens, self.stops = tokens, np.append(0, np.cumsum(lengths)).tolist()

    def __len__(self):
        return len(self.stops) - 1

    def __getitem__(self, index):
        tokens = self.tokens[self.stops[index] : self.stops[index + 1]].astype(np.int32)
        return {"inputs": tokens[:-1], "targets": tokens[1:]}


def with_grain(documents, packer, threads=0, workers=0):
    import grain

    shuffled = grain.MapDataset.source(documents).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=500 * bool(threads))
    shape = {"inputs": LENGTH, "targets": LENGTH}
    packed = packer(shuffled.to_iter_dataset(options), length_struct=shape).batch(ROWS)
    packed = packed.map(four_leaves)
    if workers:
        packed = packed.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
    return lifted(iter(packed))


def four_leaves(batch):
    kept = {"inputs": "inputs", "targets": "targets"}
    kept |= {key: f"inputs_{key}" for key in ("segment_ids", "positions")}
    return {key: batch[name] for key, name in kept.items()}


def reading(rounds, folder):
    import grain

    lengths = np.minimum(web_lengths(80_000), LENGTH + 1)
    tokens = np.random.default_rng(0).integers(50_000, size=lengths.sum(), dtype=np.uint16)
    parts = np.array_split(lengths, FILES)
    for i, own in enumerate(np.split(tokens, np.cumsum([each.sum() for each in parts[:-1]]))):
        write_documents(folder / f"rows-{i}", parts[i], own)
    documents = Documents(tokens, lengths)
    first_fit = grain.experimental.FirstFitPackIterDataset
    packers = {
        "fit": {
            f"first-fit, {n} bins": functools.partial(first_fit, num_packing_bins=n)
            for n in (8, 128)
        },
        "concat": {"concat-then-split": grain.experimental.ConcatThenSplitIterDataset},
    }
    settings, results, lines = (
        [{}, {"threads": 2}, {"threads": 16}, *({"workers": n} for n in COUNTS)],
        [],
        [],
    )
    for method, choices in packers.items():
        start = time.perf_counter()
        pack = hg.Pack(hg.sources.documents(folder / "rows-*"), seq_len=LENGTH, method=method)
        planned = time.perf_counter() - start
        contenders = {"hostglobal": (functools.partial(ours, pack, batch_size=ROWS), [{}])}
        for name, packer in choices.items():
            contenders[f"Grain's {name}"] = (
                functools.partial(with_grain, documents, packer),
                settings,
            )
        work, shape = f'{ROWS} shuffled rows of {LENGTH}, by "{method}"', (ROWS, LENGTH)
        results += race(work, contenders, shape, rounds, dict.fromkeys(contenders), "inputs")
        epoch = results[-1]["ours_ms"] / 1e3 * len(pack) / ROWS
        lines.append(f'"{method}" plans once in {planned:.2f} s; an epoch takes {epoch:.2f} s')
    return results, lines


def checking(rounds, folder):
    """What the checksums of tokens cost. Documents have about the lengths of `web_lengths`."""
    text, lengths = "".join(python_source(8 << 20)), np.minimum(2 * web_lengths(40_000), 100_000)
    starts = np.random.default_rng(0).integers(len(text) - 100_000, size=len(lengths))
    lines = (json.dumps({"text": text[a : a + n]}) for a, n in zip(starts, lengths))
    (folder / "web.jsonl").write_text("\n".join(lines))
    texts = hg.sources.jsonl(folder / "web.jsonl")
    documents, results = hg.sources.tokenized(texts, tokenizer=TOKENIZER, eos=0), []

    def read_unchecked(files, *ranges):
        return read_joined(lambda number: files[number].file, *ranges)

    for options in ({"method": "concat"}, {"method": "fit", "too_long": "split"}):
        pack = hg.Pack(documents, seq_len=LENGTH, **options)
        epoch = per_batch(functools.partial(ours, pack, batch_size=ROWS), len(pack) // ROWS)
        unchecked = mock.patch.object(checksums, "read_checked", read_unchecked)(epoch)
        samples = in_turns({"hostglobal": epoch, "no checksums": unchecked}, 4 * rounds)
        work = f'an epoch of rows by "{options["method"]}"'
        results += compare(work, samples, {"no checksums": 0.95})
    return results


def huge_corpus(rounds, folder):
    """100 files, whose tokens are holes. Repeating a step leaves the system's cache out of it."""

    def start(count):
        pack = hg.Pack(hg.sources.documents(folder / f"{count}-*"), seq_len=LENGTH)
        return ours(pack, batch_size=ROWS, prefetch=0)

    def restore(loader, step=None):
        loader.set_state(loader.get_state() | {"position": ROWS * (step or next(steps))})
        return next(loader)

    jobs, steps = {}, itertools.count(10**6, 1000)
    for count in (10**6, 10**8):
        for i in range(100):
            write_documents(folder / f"{count}-{i}", web_lengths(count // 100, i))
        began, loader = time.perf_counter(), start(count)
        cold = time.perf_counter() - began
        jobs[count] = {
            "a warm start and a batch": lambda count=count: next(start(count)),
            "a restore and a batch": functools.partial(restore, loader),
            "describe": lambda loader=loader: len(loader.describe(next(steps))),
            "the same restore again": functools.partial(restore, loader, 10**5),
            "the same describe again": lambda loader=loader: len(loader.describe(10**5)),
        }
    os.sync()
    results, lines = [], [f"indexing and planning 10^8 documents takes {cold:.0f} s"]
    for name, small in jobs[10**6].items():
        large, peer = jobs[10**8][name], "the same on 10^6"
        samples = in_turns({"hostglobal": per_call(large, 3), peer: per_call(small, 3)}, rounds)
        results += compare(f"{name}, on 10^8 documents", samples, {peer: 0.67})
        sizes = allocated_mib(large), allocated_mib(small)
        lines.append(f"{name} allocates {sizes[0]:.1f} MiB, and {sizes[1]:.1f} on 10^6")
    return results, lines


def run(rounds, folder):
    planned, fill = planning(rounds, folder)
    read, costs = reading(rounds, folder)
    results = planned + read + checking(rounds, folder)
    huge, lines = huge_corpus(rounds, folder)
    return results + huge, [fill, *costs, *lines]
