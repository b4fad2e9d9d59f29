"""Filters and splits on one host, beside Hugging Face's datasets, and on ten times the data."""

import contextlib
import functools
import itertools
import tempfile
import time
from unittest import mock

import numpy as np

import hostglobal as hg
from benchmarks.loaders import ours, per_batch
from benchmarks.text import LENGTH, ROWS, TOKENIZER, python_source
from benchmarks.timing import allocated_mib, compare, fastest, in_turns, per_call, resident_mib
from hostglobal.data.text.encoding import Encoder
from hostglobal.io.storage.local import LocalFile

COUNT, FILES, CHARACTERS = 10_000_000, 20, 200
GOOD, SIZES = [("score", ">=", 3)], {"train": 0.99, "eval": 0.01}


def write_corpus(folder, count, files=FILES):
    """Each row has an id, a score from 0 to 5, and a random piece of Python's source."""
    import pyarrow as pa
    from pyarrow import parquet

    folder.mkdir()
    text = np.frombuffer("".join(python_source(8 << 20)).encode("ascii", "ignore"), np.uint8)
    pieces, rows = np.lib.stride_tricks.sliding_window_view(text, CHARACTERS), count // files
    for number in range(files):
        rng = np.random.default_rng(number)
        texts = pieces[rng.integers(len(pieces), size=rows)].view(f"S{CHARACTERS}")[:, 0]
        columns = {
            "id": pa.array(np.arange(rows) + number * rows).cast(pa.string()),
            "score": np.float32(rng.uniform(0, 5, rows)),
            "text": pa.array(texts).cast(pa.string()),
        }
        parquet.write_table(pa.table(columns), folder / f"{number:03}.parquet", 50_000)
    return folder


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder:
        hg.configure(cache=folder)
        try:
            yield
        finally:
            hg.configure(cache="")


def time_to_filter(folder, conditions, *, counts_indexing=False):
    """A sampler, which starts from an empty cache."""

    def sample():
        with empty_cache():
            start, source = time.perf_counter(), hg.sources.parquet(folder / "*.parquet")
            start = start if counts_indexing else time.perf_counter()
            source.filter(conditions)
            return time.perf_counter() - start

    return sample


def filtering(rounds, folder):
    """Both have opened the files already: we have indexed them, and the peer has copied them."""
    import datasets
    from pyarrow import array, compute

    datasets.disable_progress_bars()
    start, pattern = time.perf_counter(), folder / "*.parquet"
    dataset = datasets.Dataset.from_parquet(str(pattern), cache_dir=str(folder.parent / "theirs"))
    lines = [f"datasets first copies the files to Arrow, in {time.perf_counter() - start:.0f} s"]
    banned = [str(i) for i in range(0, COUNT, 10)]
    as_set, as_array = set(banned), array(banned)
    works = {
        "a filter on a number": (
            GOOD,
            {
                None: lambda x: [score >= 3 for score in x],
                "numpy": lambda x: x >= 3,
                "arrow": lambda x: compute.greater_equal(x, 3),
            },
        ),
        "`not in` a million ids": (
            [("id", "not in", banned)],
            {
                None: lambda x: [each not in as_set for each in x],
                "arrow": lambda x: compute.invert(compute.is_in(x, as_array)),
            },
        ),
    }
    results = []
    for (work, (conditions, tests)), target in zip(works.items(), (5, None)):

        def theirs(form, size, processes, tests=tests, column=conditions[0][0]):
            options = {"batched": True, "batch_size": size, "num_proc": processes}
            options |= {"input_columns": column, "load_from_cache_file": False}
            return len(dataset.with_format(form).filter(tests[form], **options))

        choices = {
            f"format {form}, batches of {size:,}, num_proc={n}": functools.partial(
                theirs, form, size, n
            )
            for form, size, n in itertools.product(tests, [500_000], (None, 2))
        }
        name, best = fastest({name: per_call(each, 1) for name, each in choices.items()})
        assert len(hg.sources.parquet(pattern).filter(conditions)) == choices[name]()
        peers = {f"Dataset.filter ({name})": best}
        peers["Dataset.filter(batched=True), otherwise as it comes"] = per_call(
            functools.partial(theirs, None, 1000, None), 1
        )
        own = {"hostglobal": time_to_filter(folder, conditions)}
        own["cold"] = time_to_filter(folder, conditions, counts_indexing=True)
        samples = in_turns(own | peers, min(rounds, 5))
        results += compare(f"{work}, on {COUNT:,} rows", samples, dict.fromkeys(peers, target))
        results += compare("the same, with our indexing", samples, dict.fromkeys(peers), "cold")
    return results, [*lines, shares_read(folder)]


def shares_read(folder):
    sizes, real = [], LocalFile.read

    def counted(file, starts, lengths):
        found = real(file, starts, lengths)
        sizes.extend(map(len, found if str(folder) in file.name else ()))
        return found

    with mock.patch.object(LocalFile, "read", counted), empty_cache():
        source = hg.sources.parquet(folder / "*.parquet")
        indexing = sum(sizes)
        source.filter(GOOD)
    whole = sum(path.stat().st_size for path in folder.iterdir())
    filtering = sum(sizes) - indexing
    return (
        f"indexing reads {indexing / whole:.2%} of the files; the filter, {filtering / whole:.2%}"
    )


def documents_of(folder):
    texts = hg.sources.parquet(folder / "*.parquet")
    return hg.sources.tokenized(texts, tokenizer=TOKENIZER, eos="<|endoftext|>")


def shaped(folder):
    return hg.Pack(documents_of(folder).filter(GOOD).split(SIZES, by="id")["train"], seq_len=LENGTH)


def reading(rounds, folder):
    """A row of kept documents lies in many pieces, and the more the more are left out."""
    documents, results = documents_of(folder), []
    with mock.patch.object(Encoder, "encode", side_effect=AssertionError("it tokenizes again")):
        views = {
            share: documents_of(folder).filter([("score", "<", 5 * share)]) for share in (0.9, 0.4)
        }
    for method in ("concat", "fit"):
        sources = {"no views": documents}
        sources |= {share: x.split(SIZES, by="id")["train"] for share, x in views.items()}
        packs = {name: hg.Pack(x, seq_len=LENGTH, method=method) for name, x in sources.items()}
        loaders = {name: functools.partial(ours, x, batch_size=ROWS) for name, x in packs.items()}
        samples = in_turns({name: per_batch(x, 40) for name, x in loaders.items()}, rounds)
        for share in views:
            work = f'rows by "{method}" through a filter that keeps {share:.0%}, and a split'
            results += compare(work, samples, {"no views": 0.9}, ours=share)
    return results


def ten_times(rounds, small, large):
    def start(folder):
        return ours(shaped(folder), batch_size=ROWS, prefetch=0)

    def restore(loader):
        loader.set_state(loader.get_state() | {"position": ROWS * next(steps)})
        return next(loader)

    def find(loader):
        (record,) = loader.describe(0)[0]["records"][-1:]
        steps = 3 * round(1 / loader.stats.parts[None]["epochs"])  # three epochs, after one step
        return len(loader.find(record["file"], record["record"], steps))

    jobs, steps = [], itertools.count(10**6, 1000)
    for folder in (small, large):
        restored, searched = start(folder), start(folder)
        next(searched)
        jobs.append(
            {
                "a warm start and a batch": lambda folder=folder: next(start(folder)),
                "a restore and a batch": functools.partial(restore, restored),
                "find, over three epochs": functools.partial(find, searched),
            }
        )
    results, lines, peer = [], [], "the same on a tenth"
    for name in jobs[0]:
        few, many = (each[name] for each in jobs)
        samples = in_turns({"hostglobal": per_call(many, 3), peer: per_call(few, 3)}, rounds)
        results += compare(f"{name}, through views", samples, {peer: 0.67})
        lines.append(
            f"{name} allocates {allocated_mib(many):.1f} MiB; on a tenth, {allocated_mib(few):.1f}"
        )
    return results, lines


def building_mib(paths):
    """The growth of a new process's peak resident memory."""
    with empty_cache():
        hg.sources.parquet(paths[0])[0]
        before = resident_mib("VmRSS")
        hg.sources.parquet(paths).filter(GOOD).split(SIZES, by="id")
        return resident_mib("VmHWM") - before


def run(rounds, folder):
    small, large = (write_corpus(folder / f"{n}", n) for n in (COUNT // 10, COUNT))
    results, lines = filtering(rounds, large)
    paths = sorted(large.iterdir())
    for count in (2, FILES):
        (added,) = hg.testing.run_hosts(building_mib, hosts=1, args=(paths[:count],))
        lines.append(f"building a filter and a split of {count} files adds {added:.0f} MiB")
    results += reading(rounds, large)
    flat, more = ten_times(rounds, small, large)
    return results + flat, lines + more
