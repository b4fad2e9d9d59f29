"""Fields in Zarr: what a host fetches of one that is split, and windows from a slow bucket.

The peer is xarray under PyTorch's DataLoader, in an environment of its own.
"""

import functools
import importlib.metadata
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import hostglobal as hg
from benchmarks.timing import all_devices, compare, in_turns, resident_mib
from tests.buckets import Bucket

PEER = Path(__file__).parent.parent / ".venv-xarray"
HOSTS = 4
WINDOW = 4
ROWS = 16
TIMES = 32 * ROWS + WINDOW - 1

# It reads one epoch of shuffled windows, and prints the seconds of a step. Its workers have started
# and have opened the store by then. "rows" reads each window alone, and "batches" all in one call.
_DATA_LOADER = """
import sys, time, numpy as np, torch, xarray, zarr
from obstore.store import from_url

url, by, workers, count, window, rows = *sys.argv[1:3], *map(int, sys.argv[3:])
zarr.config.set({"async.concurrency": 64})

def open_store(_):
    global fields
    store = zarr.storage.ObjectStore(from_url(url), read_only=True)
    fields = xarray.open_zarr(store, chunks=None, consolidated=False)

class Windows:
    def __getitems__(self, firsts):
        if by == "rows":
            parts = [fields.isel(time=slice(first, first + window)) for first in firsts]
            return {name: np.stack([part[name].values for part in parts]) for name in fields}
        times, places = np.unique(np.add.outer(firsts, range(window)), return_inverse=True)
        part = fields.isel(time=times)
        return {name: part[name].values[places] for name in fields}

batches = [[0]] * workers
loader = torch.utils.data.DataLoader(
    Windows(), batch_sampler=batches, num_workers=workers, persistent_workers=True,
    worker_init_fn=open_store, collate_fn=torch.utils.data.default_convert,
)
list(loader)
batches[:] = np.load(sys.stdin.readline().strip()).reshape(count // rows, rows).tolist()
start = time.perf_counter()
steps = sum(1 for _ in loader)
print((time.perf_counter() - start) / steps)
"""


def install_peer():
    """The peer gets the versions of xarray, zarr and obstore that we use."""
    shared = [
        f"{name}=={importlib.metadata.version(name)}" for name in ("xarray", "zarr", "obstore")
    ]
    wanted = ["torch==2.13.0", *shared]
    done = PEER / ".installed"
    if not done.exists() or done.read_text() != repr(wanted):
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run([PEER / "bin/pip", "install", "--quiet", *wanted], check=True)
        done.write_text(repr(wanted))


def write(path, shape, chunks, names):
    """Writes fields of noise, which hardly compress."""
    import xarray as xr

    rng = np.random.default_rng(0)
    fields = {name: (("time", "lat", "lon"), rng.random(shape, np.float32)) for name in names}
    dataset = xr.Dataset(fields, {"time": xr.date_range("2020", periods=shape[0], freq="6h")})
    encoding = {name: {"chunks": chunks, "compressors": None} for name in names}
    dataset.to_zarr(path, encoding=encoding, consolidated=False)
    return path


def read_whole(example, rng):
    return example | {"t2m": np.asarray(example["t2m"])}


def split_epoch(url, transform):
    """Reads an epoch as one host. Gives the bytes that its devices held, and its peak MiB."""
    source = hg.sources.xarray(url)
    options = {"mesh": hg.make_mesh({"lat": -1}), "partition": P(None, "lat"), "batch_size": 8}
    before = resident_mib()
    peak = 0
    held_bytes = 0
    for batch in hg.Loader(source, shuffle=hg.Blocks(2), epochs=1, transform=transform, **options):
        held_bytes += sum(shard.data.nbytes for shard in batch["t2m"].addressable_shards)
        peak = max(peak, resident_mib() - before)
    return held_bytes, peak


def split_over_hosts(bucket, folder):
    path = write(folder / "split.zarr", (64, 512, 1024), (2, 512 // HOSTS, 1024), ["t2m"])
    url = bucket.upload(path, "split.zarr")
    for how, transform in {"lazy": None, "read whole by a transform": read_whole}.items():
        bucket.proxy.reset()
        by_host = hg.testing.run_hosts(split_epoch, hosts=HOSTS, devices=1, args=(url, transform))
        held_bytes, peaks = zip(*by_host)
        yield {
            "work": f"128 MiB with latitude over {HOSTS} hosts, {how}",
            "fetched ÷ held": bucket.proxy.bytes() / sum(held_bytes),
            "peak added, MiB": max(peaks),
        }


def our_loader(url, shuffle, **options):
    windows = hg.sources.xarray(url).windows(WINDOW)
    return hg.Loader(
        windows, batch_size=ROWS, mesh=all_devices(), shuffle=shuffle, epochs=1, **options
    )


def our_epoch(url, shuffle):
    """The seconds of a step. The source is new, and so has no chunk in memory."""
    with our_loader(url, shuffle, read_threads=4) as loader:
        start = time.perf_counter()
        steps = sum(1 for batch in loader if jax.block_until_ready(batch["t2m"]) is not None)
        return (time.perf_counter() - start) / steps


def peer_epoch(url, order_file, by, workers):
    numbers = (workers, TIMES - WINDOW + 1, WINDOW, ROWS)
    command = [PEER / "bin/python", "-W", "ignore", "-c", _DATA_LOADER, url, by, *map(str, numbers)]
    done = subprocess.run(
        command, input=str(order_file), stdout=subprocess.PIPE, text=True, check=True
    )
    return float(done.stdout)


def with_delay(url, rounds, folder):
    """Both read the same windows in the same order. It runs in a process apart from the proxy's."""
    hg.configure(memory="48MiB")  # so that most of the store's 129 MiB cannot simply be kept
    results = []
    for shuffle, target in ((hg.Blocks(4), 2), (True, None)):
        only_times = {"time": "host", "*": "skip"}
        batches = our_loader(url, shuffle, partition=only_times)
        times = np.concatenate([batch["time"].value[:, 0] for batch in batches])
        np.save(folder / "order.npy", (times - times.min()) // np.timedelta64(6, "h"))

        peer = functools.partial(peer_epoch, url, folder / "order.npy")
        samplers = {"hostglobal": functools.partial(our_epoch, url, shuffle)}
        targets = {}
        for by, choices in (("rows", (8, 16)), ("batches", (2, 4, 8))):
            workers = min(choices, key=functools.partial(peer, by))
            name = f"xarray by {by}, under a DataLoader with {workers} workers"
            samplers[name] = functools.partial(peer, by, workers)
            targets[name] = target
        work = f"windows of {WINDOW} from Zarr, shuffle={shuffle}, 30 ms a request"
        results += compare(work, in_turns(samplers, rounds, warm=0), targets)
    return results


def run(rounds, folder):
    """Comparisons, and other figures."""
    install_peer()
    (folder / "store").mkdir()
    bucket = Bucket(folder / "store")
    try:
        with mock.patch.dict(os.environ, bucket.environment):
            figures = list(split_over_hosts(bucket, folder))

            path = write(folder / "windows.zarr", (TIMES, 128, 256), (1, 128, 256), ["t2m", "wind"])
            args = (bucket.upload(path, "windows.zarr"), rounds, folder)
            bucket.proxy.reset(delay=0.03)
            (results,) = hg.testing.run_hosts(with_delay, hosts=1, args=args, timeout=1800)
    finally:
        bucket.close()
    return results, figures
