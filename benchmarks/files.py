"""An epoch of shuffled local files to global arrays, beside each format's usual loader."""

import functools
import os
import time

import jax
import numpy as np

import hostglobal as hg
from benchmarks.loaders import ROWS, WIDTH, lifted, ours
from benchmarks.timing import compare, fastest, in_turns

BUFFER = 1000  # the peers' default, and a far weaker shuffle than ours


def write_parquet(folder, files, groups, rows):
    """Each row has `WIDTH` random tokens."""
    import pyarrow
    from pyarrow import parquet

    folder.mkdir()
    offsets = np.arange(groups * rows + 1, dtype=np.int32) * WIDTH
    for i in range(files):
        tokens = np.random.default_rng(i).integers(50_000, size=offsets[-1], dtype=np.int32)
        table = pyarrow.table({"tokens": pyarrow.ListArray.from_arrays(offsets, tokens)})
        parquet.write_table(table, folder / f"{i:05}.parquet", rows, use_dictionary=False)
    return sorted(map(str, folder.iterdir()))


def write_tars(folder, files, rows):
    import webdataset

    folder.mkdir()
    for i in range(files):
        with webdataset.TarWriter(str(folder / f"{i:05}.tar")) as writer:
            for row, tokens in enumerate(np.random.default_rng(i).integers(9, size=(rows, WIDTH))):
                writer.write({"__key__": f"{i}-{row}", "bin": np.int32(tokens).data.tobytes()})
    return sorted(map(str, folder.iterdir()))


def tokens_of(example, rng=None):
    return np.frombuffer(example["bin"], np.int32)


def per_epoch(make, steps):
    """A sampler of the seconds a batch, opening included, so that nothing decoded is reused."""

    def sample():
        start = time.perf_counter()
        shapes = [jax.block_until_ready(jax.tree.leaves(batch))[0].shape for batch in make()]
        assert shapes == [(ROWS * jax.process_count(), WIDTH)] * steps
        return (time.perf_counter() - start) / steps

    return sample


def parquet_files(rounds, folder):
    import datasets

    paths = write_parquet(folder / "parquet", 4 * jax.process_count(), 4, ROWS // 2)

    def theirs(form):
        own = datasets.IterableDataset.from_parquet(paths[jax.process_index() :: len(paths) // 4])
        batches = own.shuffle(seed=0, buffer_size=BUFFER).with_format(form).iter(ROWS)
        if form == "arrow":
            flat = (batch["tokens"].combine_chunks().flatten() for batch in batches)
            return lifted(each.to_numpy().reshape(ROWS, WIDTH) for each in flat)
        return lifted(np.asarray(batch["tokens"], np.int32) for batch in batches)

    def own():
        return ours(hg.sources.parquet(paths), shuffle=hg.Blocks(8), epochs=1)

    forms = (None, "numpy", "arrow")
    form, best = fastest({str(f): per_epoch(functools.partial(theirs, f), 8) for f in forms})
    peer = f"Hugging Face's streaming, format {form}"
    samples = in_turns({"hostglobal": per_epoch(own, 8), peer: best}, rounds)
    return compare("shuffled Parquet", samples, {peer: 3})


def tar_files(rounds, folder):
    import webdataset

    paths = write_tars(folder / "tars", 4 * jax.process_count(), ROWS)

    def theirs():
        own = paths[jax.process_index() :: jax.process_count()]
        examples = webdataset.WebDataset(own, shardshuffle=len(own), seed=0).shuffle(BUFFER)
        return lifted(examples.map(tokens_of).batched(ROWS, collation_fn=np.stack))

    def own():
        return ours(hg.sources.tars(paths), transform=tokens_of, epochs=1)

    samples = in_turns(
        {"hostglobal": per_epoch(own, 4), "webdataset": per_epoch(theirs, 4)}, rounds
    )
    return compare("shuffled tars, already indexed", samples, {"webdataset": 2})


def run(rounds, folder):
    os.environ["HF_HUB_OFFLINE"] = "1"
    return parquet_files(min(rounds, 5), folder) + tar_files(min(rounds, 5), folder)
