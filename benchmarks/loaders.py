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

ROWS, WIDTH, RECORDS = 1024, 512, 65536  # a host's batch is 1,024 rows of 2 KB
DEEP = 16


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
    sharding = jax.NamedSharding(all_devices(), jax.P("data"))
    try:
        for batch in host_batches:
            yield jax.tree.map(
                lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), batch
            )
    finally:
        getattr(host_batches, "close", lambda: None)()


def ours(source, **options):
    size = ROWS * jax.process_count()
    options = {"batch_size": size, "mesh": all_devices(), "shuffle": True, "epochs": None} | options
    return hg.Loader(source, **options)


def with_grain(source, threads):
    import grain

    own = grain.MapDataset.source(source).shuffle(seed=0)[
        jax.process_index() :: jax.process_count()
    ]
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return lifted(iter(own.repeat().batch(ROWS).to_iter_dataset(options)))


def with_torch(source, batched):
    from torch.utils import data

    sampler = data.DistributedSampler(source, jax.process_count(), jax.process_index())
    options = {"sampler": sampler, "batch_size": ROWS}
    if batched:  # the source is indexed once a batch
        options = {"sampler": data.BatchSampler(sampler, ROWS, True), "batch_size": None}
    loader = data.DataLoader(source, **options)
    return lifted(itertools.chain.from_iterable(itertools.repeat(loader)))


def bare_gather(source):
    order = np.random.default_rng(jax.process_index()).permutation(len(source))
    return (
        source[rows]
        for rows in itertools.cycle(order[: len(order) // ROWS * ROWS].reshape(-1, ROWS))
    )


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


def arrays_and_tokens(rounds, folder):
    Tokens.write(path := folder / "tokens.bin")
    results = []
    for name, data in [("2 KB rows in memory", Rows()), ("memory-mapped tokens", Tokens(path))]:

        def sampler(make, *args, steps, data=data, **options):
            make = functools.partial(make, *args, **options)
            check_rows(make, data)
            return per_batch(make, steps)

        settings = {n: sampler(with_grain, data, n, steps=8) for n in (0, 1, 2, 4)}
        threads, best = fastest(settings)
        peers = {
            f"Grain (best: {threads} threads), then JAX": (best, 10),
            "a bare numpy gather, not lifted": (sampler(bare_gather, data, steps=100), None),
        }
        if importlib.util.find_spec("torch"):
            by_example, by_batch = (sampler(with_torch, data, b, steps=20) for b in (False, True))
            peers["DataLoader by example, then JAX"] = by_example, 1
            peers["DataLoader with a batch sampler, then JAX"] = by_batch, 1.1
        else:
            print("skipping DataLoader, which needs torch")
        samplers = {peer: sample for peer, (sample, _) in peers.items()}
        samplers["hostglobal"] = sampler(ours, data.source, steps=150)
        samplers["deep"] = sampler(ours, data.source, steps=300, prefetch=DEEP)
        samples = in_turns(samplers, rounds)
        targets = {peer: target for peer, (_, target) in peers.items()}
        results += compare(f"Loader, {name}", samples, targets)
        results += compare(f"Loader, {name}, prefetch={DEEP}", samples, targets, ours="deep")
    return results


def tfds_records(rounds, folder):
    import tensorflow_datasets as tfds
    from PIL import Image

    from tests.tfds_builder import prepare

    tfds.disable_progress_bar()

    def pixels(i):
        return np.random.default_rng(i).integers(0, 17, (8, 8), np.uint8)

    def png(i):
        Image.fromarray(pixels(i)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    results = []
    for name, feature, encode in [
        ("tensor", tfds.features.Tensor(shape=(8, 8), dtype=np.uint8), pixels),
        ("PNG", tfds.features.Image(shape=(8, 8, 1)), png),
    ]:
        with contextlib.redirect_stdout(io.StringIO()):
            builder = prepare(
                folder / name,
                {"image": feature, "id": np.int64},
                lambda i, encode=encode: {"image": encode(i), "id": i},
                count=4 * ROWS,
            )
        theirs, own = (
            builder.as_data_source("train"),
            hg.sources.tfds(builder.data_dir, split="train"),
        )
        for make in (functools.partial(ours, own), functools.partial(with_grain, theirs, 0)):
            with contextlib.closing(make()) as batches:
                batch = hg.global_to_host_array(next(batches))
            assert np.array_equal(batch["image"].reshape(-1, 8, 8), [*map(pixels, batch["id"])])
        threads, best = fastest(
            {n: per_batch(functools.partial(with_grain, theirs, n), 2) for n in (0, 2)}
        )
        peer = f"Grain (best: {threads} threads) on TFDS's source, then JAX"
        samplers = {"hostglobal": per_batch(functools.partial(ours, own), 8), peer: best}
        results += compare(
            f"Loader, TFDS {name} records", in_turns(samplers, rounds // 2 + 1), {peer: 2}
        )
    return results
