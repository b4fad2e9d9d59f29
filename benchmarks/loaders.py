"""Shuffled data to global arrays, beside Grain, PyTorch and bare numpy."""

import contextlib
import functools
import importlib.util
import io
import itertools
import time

import jax
import numpy as np

import hostglobal as hg
from benchmarks.timing import all_devices, compare, fastest, in_turns

# A host's batch is 1,024 rows of 2 KB.
ROWS = 1024
WIDTH = 512
RECORDS = 65536
DEEP = 16  # steps of prefetch


def per_batch(make, steps, warm=3):
    """A sampler of a new stream's seconds a batch, after its first few."""

    def sample():
        batches = make()
        for _ in range(warm):
            jax.block_until_ready(next(batches))
        start = time.perf_counter()
        for _ in range(steps):
            jax.block_until_ready(next(batches))
        seconds = (time.perf_counter() - start) / steps
        batches.close()
        return seconds

    return sample


def lifted(host_batches):
    """A peer's batches as global arrays, by JAX's own route."""
    sharding = jax.NamedSharding(all_devices(), jax.P("data"))
    try:
        for batch in host_batches:
            yield jax.tree.map(
                lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), batch
            )
    finally:
        if hasattr(host_batches, "close"):
            host_batches.close()


def ours(source, **options):
    """Our loader: by default shuffled and endless, with `ROWS` for each host."""
    defaults = {
        "batch_size": ROWS * jax.process_count(),
        "mesh": all_devices(),
        "shuffle": True,
        "epochs": None,
    }
    return hg.Loader(source, **(defaults | options))


def with_grain(source, threads):
    import grain

    shuffled = grain.MapDataset.source(source).shuffle(seed=0)
    host_examples = shuffled[jax.process_index() :: jax.process_count()]
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return lifted(iter(host_examples.repeat().batch(ROWS).to_iter_dataset(options)))


def with_torch(source, batched):
    from torch.utils import data

    sampler = data.DistributedSampler(source, jax.process_count(), jax.process_index())
    if batched:  # the source is indexed once a batch
        batch_sampler = data.BatchSampler(sampler, ROWS, drop_last=True)
        loader = data.DataLoader(source, sampler=batch_sampler, batch_size=None)
    else:
        loader = data.DataLoader(source, sampler=sampler, batch_size=ROWS)
    return lifted(itertools.chain.from_iterable(itertools.repeat(loader)))


def bare_gather(source):
    """Endless shuffled batches by numpy's indexing alone, which no loader could beat."""
    order = np.random.default_rng(jax.process_index()).permutation(len(source))
    whole_batches = len(order) // ROWS
    batch_indices = order[: whole_batches * ROWS].reshape(-1, ROWS)
    return (source[indices] for indices in itertools.cycle(batch_indices))


class Rows:
    """Rows in memory, as a peer takes them. Each starts with its own index."""

    def __init__(self):
        self.array = np.arange(RECORDS, dtype=np.int32)[:, None] + np.arange(WIDTH, dtype=np.int32)
        self.source = {"x": self.array}

    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        return {"x": self.array[index]}

    def indices_of(self, batch):
        return batch["x"][:, 0]


class Tokens:
    """Windows of a memory-mapped token file, as a peer takes them."""

    def __init__(self, path):
        tokens = np.asarray(np.memmap(path, np.uint16, "r"))
        self.windows = np.lib.stride_tricks.sliding_window_view(tokens, WIDTH + 1)[::WIDTH]
        self.source = hg.sources.tokens(path, seq_len=WIDTH, dtype="uint16")

    @staticmethod
    def write(path):
        tokens = np.random.default_rng(0).integers(0, 50000, RECORDS * WIDTH + 1, np.uint16)
        tokens[:-1:WIDTH] = np.arange(RECORDS)
        tokens.tofile(path)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        window = self.windows[index]
        return {
            "inputs": window[..., :-1].astype(np.int32),
            "targets": window[..., 1:].astype(np.int32),
        }

    def indices_of(self, batch):
        return batch["inputs"][:, 0]


def check_rows(make, data):
    """Orders differ from one library to the next, so each row is held against the source."""
    with contextlib.closing(make()) as batches:
        batch = hg.global_to_host_array(next(batches))
    indices = data.indices_of(batch)
    assert len(set(indices.tolist())) == ROWS
    assert (np.diff(indices) < 0).any(), "not shuffled"
    np.testing.assert_equal(batch, data[indices])


def beside_other_loaders(work, data, rounds):
    def sampler(loader, *args, steps, **options):
        make = functools.partial(loader, *args, **options)
        check_rows(make, data)
        return per_batch(make, steps)

    threads, best = fastest({n: sampler(with_grain, data, n, steps=8) for n in (0, 1, 2, 4)})
    grain = f"Grain (best: {threads} threads), then JAX"
    gather = "a bare numpy gather, not lifted"
    samplers = {grain: best, gather: sampler(bare_gather, data, steps=100)}
    targets = {grain: 10, gather: None}
    if importlib.util.find_spec("torch"):
        by_example = "DataLoader by example, then JAX"
        by_batch = "DataLoader with a batch sampler, then JAX"
        samplers[by_example] = sampler(with_torch, data, batched=False, steps=20)
        samplers[by_batch] = sampler(with_torch, data, batched=True, steps=20)
        targets |= {by_example: 1, by_batch: 1.1}
    else:
        print("skipping DataLoader, which needs torch")
    samplers["hostglobal"] = sampler(ours, data.source, steps=150)
    samplers["deep"] = sampler(ours, data.source, steps=300, prefetch=DEEP)

    samples = in_turns(samplers, rounds)
    return [
        *compare(work, samples, targets),
        *compare(f"{work}, prefetch={DEEP}", samples, targets, ours="deep"),
    ]


def arrays_and_tokens(rounds, folder):
    path = folder / "tokens.bin"
    Tokens.write(path)
    results = []
    for name, data in [("2 KB rows in memory", Rows()), ("memory-mapped tokens", Tokens(path))]:
        results += beside_other_loaders(f"Loader, {name}", data, rounds)
    return results


def pixels_of(number):
    return np.random.default_rng(number).integers(0, 17, (8, 8), np.uint8)


def png_of(number):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels_of(number)).save(file, "PNG")
    return file.getvalue()


def check_pixels(make):
    with contextlib.closing(make()) as batches:
        batch = hg.global_to_host_array(next(batches))
    expected = [pixels_of(number) for number in batch["id"]]
    assert np.array_equal(batch["image"].reshape(-1, 8, 8), expected)


def tfds_records(rounds, folder):
    import tensorflow_datasets as tfds

    from tests.tfds_builder import prepare

    tfds.disable_progress_bar()
    results = []
    for name, feature, encode in [
        ("tensor", tfds.features.Tensor(shape=(8, 8), dtype=np.uint8), pixels_of),
        ("PNG", tfds.features.Image(shape=(8, 8, 1)), png_of),
    ]:
        with contextlib.redirect_stdout(io.StringIO()):
            builder = prepare(
                folder / name,
                {"image": feature, "id": np.int64},
                lambda i, encode=encode: {"image": encode(i), "id": i},
                count=4 * ROWS,
            )
        their_source = builder.as_data_source("train")
        own = functools.partial(ours, hg.sources.tfds(builder.data_dir, split="train"))
        by_threads = {n: functools.partial(with_grain, their_source, n) for n in (0, 2)}
        check_pixels(own)
        check_pixels(by_threads[0])

        threads, best = fastest({n: per_batch(make, steps=2) for n, make in by_threads.items()})
        peer = f"Grain (best: {threads} threads) on TFDS's source, then JAX"
        samples = in_turns({"hostglobal": per_batch(own, steps=8), peer: best}, rounds // 2 + 1)
        results += compare(f"Loader, TFDS {name} records", samples, {peer: 2})
    return results
