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
            all_tokens = np.random.default_rng(i).integers(9, size=(rows, WIDTH))
            for row, tokens in enumerate(all_tokens):
                writer.write({"__key__": f"{i}-{row}", "bin": np.int32(tokens).data.tobytes()})
    return sorted(map(str, folder.iterdir()))


def tokens_of(example, rng=None):
    return np.frombuffer(example["bin"], np.int32)


def per_epoch(make, steps):
    """A sampler of the seconds a batch, opening included, so that nothing decoded is reused."""

    def sample():
        start = time.perf_counter()
        shapes = [_ready_shape(batch) for batch in make()]
        assert shapes == [(ROWS * jax.process_count(), WIDTH)] * steps
        return (time.perf_counter() - start) / steps

    return sample


def _ready_shape(batch):
    leaves = jax.block_until_ready(jax.tree.leaves(batch))
    return leaves[0].shape


def own_share(paths):
    """This host's files. The peers divide the data that way."""
    return paths[jax.process_index() :: jax.process_count()]


def parquet_files(rounds, folder):
    import datasets

    paths = write_parquet(folder / "parquet", 4 * jax.process_count(), groups=4, rows=ROWS // 2)

    def theirs(form):
        stream = datasets.IterableDataset.from_parquet(own_share(paths))
        batches = stream.shuffle(seed=0, buffer_size=BUFFER).with_format(form).iter(ROWS)
        if form == "arrow":
            flat = (batch["tokens"].combine_chunks().flatten() for batch in batches)
            return lifted(tokens.to_numpy().reshape(ROWS, WIDTH) for tokens in flat)
        return lifted(np.asarray(batch["tokens"], np.int32) for batch in batches)

    def own():
        return ours(hg.sources.parquet(paths), shuffle=hg.Blocks(8), epochs=1)

    forms = (None, "numpy", "arrow")
    form, best = fastest({form: per_epoch(functools.partial(theirs, form), 8) for form in forms})
    peer = f"Hugging Face's streaming, format {form}"
    samples = in_turns({"hostglobal": per_epoch(own, 8), peer: best}, rounds)
    return compare("shuffled Parquet", samples, {peer: 3})


def tar_files(rounds, folder):
    import webdataset

    paths = write_tars(folder / "tars", 4 * jax.process_count(), ROWS)

    def theirs():
        tars = own_share(paths)
        examples = webdataset.WebDataset(tars, shardshuffle=len(tars), seed=0).shuffle(BUFFER)
        return lifted(examples.map(tokens_of).batched(ROWS, collation_fn=np.stack))

    def own():
        return ours(hg.sources.tars(paths), transform=tokens_of, epochs=1)

    samplers = {"hostglobal": per_epoch(own, 4), "webdataset": per_epoch(theirs, 4)}
    samples = in_turns(samplers, rounds)
    return compare("shuffled tars, already indexed", samples, {"webdataset": 2})


def run(rounds, folder):
    os.environ["HF_HUB_OFFLINE"] = "1"
    return parquet_files(min(rounds, 5), folder) + tar_files(min(rounds, 5), folder)
