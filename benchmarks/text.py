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
from benchmarks.transforms import COUNTS, Contender, race
from hostglobal.data.formats.records.megatron import IndexWriter
from hostglobal.data.text import plans
from hostglobal.io.cache import checksums
from hostglobal.io.storage.ranges import read_joined

TOKENIZER = "openai-community/gpt2"
LENGTH = 2048
ROWS = 256
FILES = 8


def web_lengths(count, seed=0):
    """Log-normal, with a median of 270 tokens and a mean of 490."""
    return np.random.default_rng(seed).lognormal(5.6, 1.1, count).astype(np.int64) + 2


def python_files():
    """Yields the standard library's files, and then the installed packages'."""
    folders = dict.fromkeys([sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")])
    for folder in folders:
        yield from sorted(Path(folder).rglob("*.py"))


def python_source(characters):
    """About so many characters of distinct Python files, in documents of 2,000."""
    texts = {}  # as a set that keeps its order
    total = 0
    for path in python_files():
        text = path.read_text("utf-8", "ignore")
        if text not in texts:
            texts[text] = None
            total += len(text)
        if total >= characters:
            break
    whole = "".join(texts)
    return [whole[start : start + 2000] for start in range(0, len(whole), 2000)]


def write_documents(prefix, lengths, tokens=None):
    """Writes Megatron's pair of files. With no tokens, the .bin is a hole that takes no space."""
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as file:
        IndexWriter(index, "<u2", len(lengths)).add(lengths)
        if tokens is None:
            file.truncate(2 * lengths.sum())
        else:
            tokens.tofile(file)


def planning(rounds, folder):
    lengths = web_lengths(1_000_000)
    write_documents(folder / "web", lengths)
    documents = hg.sources.documents(folder / "web")

    def pack():
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, HOSTGLOBAL_CACHE=cache),
        ):
            return hg.Pack(documents, seq_len=LENGTH, method="fit", too_long="split").summary

    plan = functools.partial(plans.fit, lengths, LENGTH, "split", None)
    samplers = {"hostglobal": per_call(pack, 1), "plan": per_call(plan, 1), "2 s": lambda: 2.0}
    samples = in_turns(samplers, min(rounds, 5))
    results = compare('"fit" on a million documents, into the cache', samples, {"2 s": 1})
    fill = pack()["fill"]
    return results, [f'"fit" with "split" fills {fill:.3%} at {LENGTH} (target 99.5%)']


class Documents:
    """The same tokens as Grain takes them. They are in memory, and none is too long."""

    def __init__(self, tokens, lengths):
        self.tokens = tokens
        self.stops = np.append(0, np.cumsum(lengths)).tolist()

    def __len__(self):
        return len(self.stops) - 1

    def __getitem__(self, index):
        tokens = self.tokens[self.stops[index] : self.stops[index + 1]].astype(np.int32)
        return {"inputs": tokens[:-1], "targets": tokens[1:]}


def with_grain(documents, packer, threads=0, workers=0):
    import grain

    shuffled = grain.MapDataset.source(documents).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=500 if threads else 0)
    shape = {"inputs": LENGTH, "targets": LENGTH}
    packed = packer(shuffled.to_iter_dataset(options), length_struct=shape).batch(ROWS)
    packed = packed.map(four_leaves)
    if workers:
        packed = packed.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
    return lifted(iter(packed))


def four_leaves(batch):
    """Only the leaves that our rows have, so that both lift as much."""
    return {
        "inputs": batch["inputs"],
        "targets": batch["targets"],
        "segment_ids": batch["inputs_segment_ids"],
        "positions": batch["inputs_positions"],
    }


def reading(rounds, folder):
    import grain

    lengths = np.minimum(web_lengths(80_000), LENGTH + 1)
    tokens = np.random.default_rng(0).integers(50_000, size=lengths.sum(), dtype=np.uint16)
    start = 0
    for i, file_lengths in enumerate(np.array_split(lengths, FILES)):
        stop = start + file_lengths.sum()
        write_documents(folder / f"rows-{i}", file_lengths, tokens[start:stop])
        start = stop

    documents = Documents(tokens, lengths)
    first_fit = grain.experimental.FirstFitPackIterDataset
    packers = {
        "fit": {
            f"first-fit, {n} bins": functools.partial(first_fit, num_packing_bins=n)
            for n in (8, 128)
        },
        "concat": {"concat-then-split": grain.experimental.ConcatThenSplitIterDataset},
    }
    grain_settings = [{}, {"threads": 2}, {"threads": 16}]
    grain_settings += [{"workers": count} for count in COUNTS]

    results = []
    figures = []
    for method, choices in packers.items():
        began = time.perf_counter()
        pack = hg.Pack(hg.sources.documents(folder / "rows-*"), seq_len=LENGTH, method=method)
        planned = time.perf_counter() - began

        contenders = {"hostglobal": Contender(functools.partial(ours, pack, batch_size=ROWS), [{}])}
        for name, packer in choices.items():
            make = functools.partial(with_grain, documents, packer)
            contenders[f"Grain's {name}"] = Contender(make, grain_settings)
        work = f'{ROWS} shuffled rows of {LENGTH}, by "{method}"'
        no_targets = dict.fromkeys(contenders)
        results += race(work, contenders, (ROWS, LENGTH), rounds, no_targets, leaf="inputs")

        epoch = results[-1]["ours_ms"] / 1e3 * len(pack) / ROWS
        figures.append(f'"{method}" plans once in {planned:.2f} s; an epoch takes {epoch:.2f} s')
    return results, figures


def checking(rounds, folder):
    """What the checksums of tokens cost. Documents have about the lengths of `web_lengths`."""
    text = "".join(python_source(8 << 20))
    lengths = np.minimum(2 * web_lengths(40_000), 100_000)
    starts = np.random.default_rng(0).integers(len(text) - 100_000, size=len(lengths))
    lines = [
        json.dumps({"text": text[start:stop]}) for start, stop in zip(starts, starts + lengths)
    ]
    (folder / "web.jsonl").write_text("\n".join(lines))
    texts = hg.sources.jsonl(folder / "web.jsonl")
    documents = hg.sources.tokenized(texts, tokenizer=TOKENIZER, eos=0)

    def read_unchecked(files, *ranges):
        return read_joined(lambda number: files[number].file, *ranges)

    results = []
    for options in ({"method": "concat"}, {"method": "fit", "too_long": "split"}):
        pack = hg.Pack(documents, seq_len=LENGTH, **options)
        epoch = per_batch(functools.partial(ours, pack, batch_size=ROWS), len(pack) // ROWS)
        without_checksums = mock.patch.object(checksums, "read_checked", read_unchecked)
        unchecked = without_checksums(epoch)  # the patch holds during each call
        samples = in_turns({"hostglobal": epoch, "no checksums": unchecked}, 4 * rounds)
        work = f'an epoch of rows by "{options["method"]}"'
        results += compare(work, samples, {"no checksums": 0.95})
    return results


def huge_corpus(rounds, folder):
    """100 files, whose tokens are holes. Repeating a step leaves the system's cache out of it."""

    def start(count):
        pack = hg.Pack(hg.sources.documents(folder / f"{count}-*"), seq_len=LENGTH)
        return ours(pack, batch_size=ROWS, prefetch=0)

    new_steps = itertools.count(10**6, 1000)

    def restore(loader, step):
        loader.set_state(loader.get_state() | {"position": ROWS * step})
        return next(loader)

    def jobs_on(count, loader):
        return {
            "a warm start and a batch": lambda: next(start(count)),
            "a restore and a batch": lambda: restore(loader, next(new_steps)),
            "describe": lambda: len(loader.describe(next(new_steps))),
            "the same restore again": lambda: restore(loader, 10**5),
            "the same describe again": lambda: len(loader.describe(10**5)),
        }

    jobs = {}
    cold_seconds = {}
    for count in (10**6, 10**8):
        for i in range(100):
            write_documents(folder / f"{count}-{i}", web_lengths(count // 100, seed=i))
        began = time.perf_counter()
        loader = start(count)
        cold_seconds[count] = time.perf_counter() - began
        jobs[count] = jobs_on(count, loader)
    os.sync()

    peer = "the same on 10^6"
    results = []
    figures = [f"indexing and planning 10^8 documents takes {cold_seconds[10**8]:.0f} s"]
    for name, small in jobs[10**6].items():
        large = jobs[10**8][name]
        samples = in_turns({"hostglobal": per_call(large, 3), peer: per_call(small, 3)}, rounds)
        results += compare(f"{name}, on 10^8 documents", samples, {peer: 0.67})
        large_mib = allocated_mib(large)
        small_mib = allocated_mib(small)
        figures.append(f"{name} allocates {large_mib:.1f} MiB, and {small_mib:.1f} on 10^6")
    return results, figures


def run(rounds, folder):
    planning_results, planning_figures = planning(rounds, folder)
    reading_results, reading_figures = reading(rounds, folder)
    checking_results = checking(rounds, folder)
    huge_results, huge_figures = huge_corpus(rounds, folder)
    results = planning_results + reading_results + checking_results + huge_results
    return results, planning_figures + reading_figures + huge_figures
