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

COUNT = 10_000_000
FILES = 20
CHARACTERS = 200  # in each text
GOOD = [("score", ">=", 3)]
SIZES = {"train": 0.99, "eval": 0.01}


def write_corpus(folder, count, files=FILES):
    """Each row has an id, a score from 0 to 5, and a random piece of Python's source."""
    import pyarrow as pa
    from pyarrow import parquet

    folder.mkdir()
    text = np.frombuffer("".join(python_source(8 << 20)).encode("ascii", "ignore"), np.uint8)
    pieces = np.lib.stride_tricks.sliding_window_view(text, CHARACTERS)
    rows = count // files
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
            start = time.perf_counter()
            source = hg.sources.parquet(folder / "*.parquet")
            if not counts_indexing:
                start = time.perf_counter()
            source.filter(conditions)
            return time.perf_counter() - start

    return sample


def beside_dataset_filter(rounds, folder, dataset, *, work, conditions, tests, target):
    """Compares our `conditions` with the peer's `tests`: a function for each of its formats."""
    ((column, _, _),) = conditions

    def theirs(form, batch_size, processes):
        kept = dataset.with_format(form).filter(
            tests[form],
            batched=True,
            batch_size=batch_size,
            num_proc=processes,
            input_columns=column,
            load_from_cache_file=False,
        )
        return len(kept)

    batch_size = 500_000
    choices = {}
    for form, processes in itertools.product(tests, (None, 2)):
        name = f"format {form}, batches of {batch_size:,}, num_proc={processes}"
        choices[name] = functools.partial(theirs, form, batch_size, processes)
    best_name, best = fastest({name: per_call(choice, 1) for name, choice in choices.items()})
    assert len(hg.sources.parquet(folder / "*.parquet").filter(conditions)) == choices[best_name]()

    as_it_comes = functools.partial(theirs, form=None, batch_size=1000, processes=None)
    peers = {
        f"Dataset.filter ({best_name})": best,
        "Dataset.filter(batched=True), otherwise as it comes": per_call(as_it_comes, 1),
    }
    own = {
        "hostglobal": time_to_filter(folder, conditions),
        "cold": time_to_filter(folder, conditions, counts_indexing=True),
    }
    samples = in_turns(own | peers, min(rounds, 5))
    return [
        *compare(f"{work}, on {COUNT:,} rows", samples, dict.fromkeys(peers, target)),
        *compare("the same, with our indexing", samples, dict.fromkeys(peers), ours="cold"),
    ]


def filtering(rounds, folder):
    """Both have opened the files already: we have indexed them, and the peer has copied them."""
    import datasets
    from pyarrow import array, compute

    datasets.disable_progress_bars()
    start = time.perf_counter()
    dataset = datasets.Dataset.from_parquet(
        str(folder / "*.parquet"), cache_dir=str(folder.parent / "theirs")
    )
    copying = f"datasets first copies the files to Arrow, in {time.perf_counter() - start:.0f} s"

    banned = [str(i) for i in range(0, COUNT, 10)]
    banned_set = set(banned)
    banned_array = array(banned)
    beside = functools.partial(beside_dataset_filter, rounds, folder, dataset)
    results = beside(
        work="a filter on a number",
        conditions=GOOD,
        tests={
            None: lambda scores: [score >= 3 for score in scores],
            "numpy": lambda scores: scores >= 3,
            "arrow": lambda scores: compute.greater_equal(scores, 3),
        },
        target=5,
    )
    results += beside(
        work="`not in` a million ids",
        conditions=[("id", "not in", banned)],
        tests={
            None: lambda ids: [row_id not in banned_set for row_id in ids],
            "arrow": lambda ids: compute.invert(compute.is_in(ids, banned_array)),
        },
        target=None,
    )
    return results, [copying, shares_read(folder)]


def shares_read(folder):
    """A figure for how much of the files indexing and a filter read."""
    sizes = []
    real_read = LocalFile.read

    def counted_read(file, starts, lengths):
        pieces = real_read(file, starts, lengths)
        if str(folder) in file.name:
            sizes.extend(map(len, pieces))
        return pieces

    with mock.patch.object(LocalFile, "read", counted_read), empty_cache():
        source = hg.sources.parquet(folder / "*.parquet")
        indexing_bytes = sum(sizes)
        source.filter(GOOD)
    filter_bytes = sum(sizes) - indexing_bytes
    whole = sum(path.stat().st_size for path in folder.iterdir())
    return (
        f"indexing reads {indexing_bytes / whole:.2%} of the files; "
        f"the filter, {filter_bytes / whole:.2%}"
    )


def documents_of(folder):
    texts = hg.sources.parquet(folder / "*.parquet")
    return hg.sources.tokenized(texts, tokenizer=TOKENIZER, eos="<|endoftext|>")


def shaped(folder):
    """The usual chain: tokenize, filter, split and pack."""
    sides = documents_of(folder).filter(GOOD).split(SIZES, by="id")
    return hg.Pack(sides["train"], seq_len=LENGTH)


def reading(rounds, folder):
    """A row of kept documents lies in many pieces, and the more the more are left out."""
    documents = documents_of(folder)
    with mock.patch.object(Encoder, "encode", side_effect=AssertionError("it tokenizes again")):
        views = {
            share: documents_of(folder).filter([("score", "<", 5 * share)]) for share in (0.9, 0.4)
        }

    results = []
    for method in ("concat", "fit"):
        sources = {"no views": documents}
        for share, view in views.items():
            sources[share] = view.split(SIZES, by="id")["train"]
        samplers = {}
        for name, source in sources.items():
            pack = hg.Pack(source, seq_len=LENGTH, method=method)
            samplers[name] = per_batch(functools.partial(ours, pack, batch_size=ROWS), steps=40)
        samples = in_turns(samplers, rounds)
        for share in views:
            work = f'rows by "{method}" through a filter that keeps {share:.0%}, and a split'
            results += compare(work, samples, {"no views": 0.9}, ours=share)
    return results


def ten_times(rounds, small, large):
    """Work that should take no longer on a corpus of ten times the size."""
    new_steps = itertools.count(10**6, 1000)

    def start(folder):
        return ours(shaped(folder), batch_size=ROWS, prefetch=0)

    def restore(loader):
        loader.set_state(loader.get_state() | {"position": ROWS * next(new_steps)})
        return next(loader)

    def find(loader):
        record = loader.describe(0)[0]["records"][-1]
        steps = 3 * round(1 / loader.stats.parts[None]["epochs"])  # three epochs, after one step
        return len(loader.find(record["file"], record["record"], steps))

    def jobs_on(folder):
        restored = start(folder)
        searched = start(folder)
        next(searched)
        return {
            "a warm start and a batch": lambda: next(start(folder)),
            "a restore and a batch": lambda: restore(restored),
            "find, over three epochs": lambda: find(searched),
        }

    small_jobs = jobs_on(small)
    large_jobs = jobs_on(large)
    peer = "the same on a tenth"
    results = []
    figures = []
    for name, on_small in small_jobs.items():
        on_large = large_jobs[name]
        samplers = {"hostglobal": per_call(on_large, 3), peer: per_call(on_small, 3)}
        results += compare(f"{name}, through views", in_turns(samplers, rounds), {peer: 0.67})
        large_mib = allocated_mib(on_large)
        small_mib = allocated_mib(on_small)
        figures.append(f"{name} allocates {large_mib:.1f} MiB; on a tenth, {small_mib:.1f}")
    return results, figures


def building_mib(paths):
    """The growth of a new process's peak resident memory."""
    with empty_cache():
        hg.sources.parquet(paths[0])[0]  # loads libraries
        before = resident_mib("VmRSS")
        hg.sources.parquet(paths).filter(GOOD).split(SIZES, by="id")
        return resident_mib("VmHWM") - before


def run(rounds, folder):
    small = write_corpus(folder / str(COUNT // 10), COUNT // 10)
    large = write_corpus(folder / str(COUNT), COUNT)
    results, figures = filtering(rounds, large)
    paths = sorted(large.iterdir())
    for count in (2, FILES):
        (added,) = hg.testing.run_hosts(building_mib, hosts=1, args=(paths[:count],))
        figures.append(f"building a filter and a split of {count} files adds {added:.0f} MiB")
    results += reading(rounds, large)
    growth_results, growth_figures = ten_times(rounds, small, large)
    return results + growth_results, figures + growth_figures
