"""What reading from an S3 store on loopback costs, in bytes, requests, delay and memory."""

import functools
import hashlib
import os
import time
import tracemalloc
from unittest import mock

import jax
import numpy as np

import hostglobal as hg
from benchmarks import blocks
from benchmarks.files import tokens_of, write_parquet, write_tars
from benchmarks.loaders import ours
from benchmarks.timing import all_devices, compare, in_turns, resident_mib
from tests import writers
from tests.buckets import Bucket, Proxy


def digest_of_an_epoch(open_source, **options):
    digest = hashlib.sha256()
    for batch in ours(open_source(), batch_size=192, epochs=1, **options):
        digest.update(jax.tree.leaves(hg.to_numpy(batch))[0].tobytes())
    return digest.hexdigest()


def share_fetched(bucket, folder, work):
    bucket.proxy.reset()
    work()
    return bucket.proxy.bytes() / sum(path.stat().st_size for path in folder.iterdir())


def parquet_bytes(bucket, folder):
    write_parquet(folder / "parquet", 8, 24, 128)
    url = bucket.upload(folder / "parquet", "parquet")
    (source := functools.partial(hg.sources.parquet, f"{url}/*"))()
    epoch, digests = functools.partial(digest_of_an_epoch, source, shuffle=hg.Blocks(16)), set()
    for hosts in (1, 3, 4):
        share = share_fetched(
            bucket,
            folder / "parquet",
            lambda hosts=hosts: digests.update(hg.testing.run_hosts(epoch, hosts=hosts)),
        )
        assert len(digests) == 1, "the batches depend on the hosts"
        yield {"work": f"Parquet by 16 lanes on {hosts} hosts", "fetched ÷ size": share}


def range_bytes(bucket, folder):
    for suffix in ("jsonl", "tar", "tfrecord", "idx", "u16"):
        url = bucket.upload(writers.write(folder / suffix, suffix, [480] * 4, 2000), suffix)
        (source := functools.partial(writers.read, url, suffix, 2000))()
        epoch = functools.partial(digest_of_an_epoch, source, transform=writers.id_of)
        share = share_fetched(bucket, folder / suffix, epoch)
        yield {"work": f"{suffix} with shuffle=True", "fetched ÷ size": share}


def with_delay(endpoints, rounds):
    """In a process apart from the proxies'."""
    works = {
        "Parquet by Blocks": (hg.sources.parquet, "parquet", {"shuffle": hg.Blocks(16)}),
        "tars with shuffle=True": (hg.sources.tars, "tars", {"transform": tokens_of}),
    }

    def epoch(endpoint, kind, name, options):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        start = time.perf_counter()
        steps = sum(
            1 for _ in ours(kind(f"s3://data/{name}/*"), batch_size=256, epochs=1, **options)
        )
        return (time.perf_counter() - start) / steps

    results = []
    for name, work in works.items():
        samplers = {k: functools.partial(epoch, url, *work) for k, url in endpoints.items()}
        targets = {"no delay": 0.5, "no delay and no proxy": None}
        results += compare(f"{name}, 30 ms a request", in_turns(samplers, rounds), targets)
    return results


def delay(bucket, folder):
    write_tars(folder / "tars", 4, 512)
    bucket.upload(folder / "tars", "tars")
    (slow := Proxy(bucket.port)).reset(delay=0.03)
    ports = {"hostglobal": slow.port, "no delay": bucket.proxy.port}
    ports["no delay and no proxy"] = bucket.port
    endpoints = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    return hg.testing.run_hosts(with_delay, hosts=1, args=(endpoints, 3))[0]


def warm_start(bucket):
    from obstore.store import from_url

    direct = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.port}"}
    with mock.patch.dict(os.environ, HOSTGLOBAL_CACHE="s3://data/cache"):
        with mock.patch.dict(os.environ, direct):
            store = from_url("s3://data/many")
            for i in range(10_000):
                store.put(f"{i:05}.jsonl", b'{"id": %d}\n' % i)
            hg.sources.jsonl("s3://data/many/*")
        bucket.proxy.reset()
        start = time.perf_counter()
        assert len(hg.sources.jsonl("s3://data/many/*")) == 10_000
    listings = sum("list-type" in line for line, _ in bucket.proxy.requests)
    return {
        "work": "a warm start on 10,000 files",
        "seconds": time.perf_counter() - start,
        "pages of listing": listings,
        "other requests": len(bucket.proxy.requests) - listings,
    }


def more_examples(folder):
    def start(count):
        begun = time.perf_counter()
        with ours(hg.sources.jsonl(folder / f"{count}-*.jsonl")) as loader:
            next(loader)
        return time.perf_counter() - begun

    found = {"work": "a warm start and a batch, on 1,000,000 examples ÷ on 100,000"}
    for count in (5_000, 50_000):
        for i in range(20):
            (folder / f"{count}-{i}.jsonl").write_text('{"id": 1}\n' * count)
    samples = in_turns({n: functools.partial(start, n) for n in (5_000, 50_000)}, 11)
    peaks = []
    for count in samples:
        tracemalloc.start()
        start(count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    time_ratio = np.median(samples[50_000] / samples[5_000])
    return found | {"time": time_ratio, "allocated": peaks[1] / peaks[0]}


def peak_memory(paths):
    os.environ["HOSTGLOBAL_MEMORY"] = "256MiB"
    next(ours(hg.sources.parquet(paths[0]), mesh=all_devices(), shuffle=False))  # loads libraries
    before, peak = resident_mib(), 0
    for _ in ours(hg.sources.parquet(paths), shuffle=hg.Blocks(16), epochs=1):
        peak = max(peak, resident_mib() - before)
    return {"work": "1 GiB of Parquet under 256 MiB, in batches of 2 MiB", "peak added, MiB": peak}


def run(folder):
    """Comparisons, and other figures."""
    (folder / "store").mkdir()
    bucket = Bucket(folder / "store")
    try:
        with mock.patch.dict(os.environ, bucket.environment):
            figures = [{"store": "SeaweedFS" if bucket.is_weed else "moto"}]
            figures += [*parquet_bytes(bucket, folder), *range_bytes(bucket, folder)]
            results = delay(bucket, folder)
            figures.append(warm_start(bucket))
    finally:
        bucket.close()
    paths = write_parquet(folder / "large", 16, 16, 2048)
    figures += hg.testing.run_hosts(peak_memory, hosts=1, args=(paths,))
    return results, [*figures, more_examples(folder), blocks.many_hosts(), *blocks.quality()]
