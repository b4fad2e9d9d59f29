"""What reading from a bucket or a hub on loopback costs, in bytes, requests, delay and memory."""

import functools
import hashlib
import os
import time
from unittest import mock

import jax
import numpy as np

import hostglobal as hg
from benchmarks import blocks
from benchmarks.files import tokens_of, write_parquet, write_tars
from benchmarks.loaders import ours
from benchmarks.timing import all_devices, allocated_mib, compare, in_turns, resident_mib
from tests import writers
from tests.buckets import Bucket, Proxy
from tests.io.storage.servers import ROOT, Hub, pointed_at, serving


def digest_of_an_epoch(open_source, **options):
    digest = hashlib.sha256()
    for batch in ours(open_source(), batch_size=192, epochs=1, **options):
        first_leaf = jax.tree.leaves(hg.to_numpy(batch))[0]
        digest.update(first_leaf.tobytes())
    return digest.hexdigest()


def share_fetched(bucket, folder):
    """The bytes that the proxy has passed since its reset, over those of a folder's files."""
    return bucket.proxy.bytes() / sum(path.stat().st_size for path in folder.iterdir())


def parquet_bytes(bucket, folder):
    write_parquet(folder / "parquet", files=8, groups=24, rows=128)
    url = bucket.upload(folder / "parquet", "parquet")
    open_source = functools.partial(hg.sources.parquet, f"{url}/*")
    open_source()  # so that indexing is not counted
    epoch = functools.partial(digest_of_an_epoch, open_source, shuffle=hg.Blocks(16))
    digests = set()
    for hosts in (1, 3, 4):
        bucket.proxy.reset()
        digests.update(hg.testing.run_hosts(epoch, hosts=hosts))
        assert len(digests) == 1, "the batches depend on the hosts"
        share = share_fetched(bucket, folder / "parquet")
        yield {"work": f"Parquet by 16 lanes on {hosts} hosts", "fetched ÷ size": share}


def range_bytes(bucket, folder):
    for suffix in ("jsonl", "tar", "tfrecord", "idx", "u16"):
        url = bucket.upload(writers.write(folder / suffix, suffix, [480] * 4, 2000), suffix)
        open_source = functools.partial(writers.read, url, suffix, 2000)
        open_source()  # so that indexing is not counted
        bucket.proxy.reset()
        digest_of_an_epoch(open_source, transform=writers.id_of)
        share = share_fetched(bucket, folder / suffix)
        yield {"work": f"{suffix} with shuffle=True", "fetched ÷ size": share}


def with_delay(endpoints, rounds):
    """Seconds a step through each endpoint. It runs in a process apart from the proxies'."""
    works = {
        "Parquet by Blocks": (hg.sources.parquet, "parquet", {"shuffle": hg.Blocks(16)}),
        "tars with shuffle=True": (hg.sources.tars, "tars", {"transform": tokens_of}),
    }

    def epoch(endpoint, open_files, prefix, options):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        start = time.perf_counter()
        source = open_files(f"s3://data/{prefix}/*")
        steps = sum(1 for _ in ours(source, batch_size=256, epochs=1, **options))
        return (time.perf_counter() - start) / steps

    targets = {"no delay": 0.5, "no delay and no proxy": None}
    results = []
    for title, work in works.items():
        samplers = {name: functools.partial(epoch, url, *work) for name, url in endpoints.items()}
        results += compare(f"{title}, 30 ms a request", in_turns(samplers, rounds), targets)
    return results


def delay(bucket, folder):
    write_tars(folder / "tars", files=4, rows=512)
    bucket.upload(folder / "tars", "tars")
    slow_proxy = Proxy(bucket.port)
    slow_proxy.reset(delay=0.03)
    ports = {
        "hostglobal": slow_proxy.port,
        "no delay": bucket.proxy.port,
        "no delay and no proxy": bucket.port,
    }
    endpoints = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    (results,) = hg.testing.run_hosts(with_delay, hosts=1, args=(endpoints, 3))
    return results


def warm_start(bucket):
    """The requests that it takes to open many files again, with a cache that is in the bucket."""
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


def epoch_from_the_hub(endpoint, suffix, cache, shuffle):
    with pointed_at(endpoint), mock.patch.dict(os.environ, HOSTGLOBAL_CACHE=str(cache)):
        open_source = functools.partial(writers.read, ROOT, suffix, 2000)
        return digest_of_an_epoch(open_source, transform=writers.id_of, shuffle=shuffle)


def hub_requests(folder, hosts=4, files=16):
    """The requests that count against the hub's limit, with an empty cache and then a warm one."""
    works = {
        "parquet": ("Parquet behind signed links, by Blocks", hg.Blocks(8)),
        "jsonl": ("JSONL that the hub sends itself, with shuffle=True", True),
    }
    for suffix, (title, shuffle) in works.items():
        written = writers.write(folder / f"hub-{suffix}", suffix, [240] * files, 2000)
        hub = Hub()
        hub.commit({path.name: path.read_bytes() for path in written.iterdir()})
        figure = {"work": f"{title}: /resolve/ requests for each of {files} files on {hosts} hosts"}
        with serving(hub) as endpoint, serving(hub.storage) as hub.storage_url:
            for start in ("cold", "warm"):
                hub.requests.clear()
                args = (endpoint, suffix, folder / f"hub-cache-{suffix}", shuffle)
                digests = hg.testing.run_hosts(epoch_from_the_hub, hosts=hosts, args=args)
                assert len(set(digests)) == 1, "the hosts saw different batches"
                figure[start] = len(hub.resolves) / (files * hosts)
        yield figure


def more_examples(folder):
    def start(count):
        begun = time.perf_counter()
        with ours(hg.sources.jsonl(folder / f"{count}-*.jsonl")) as loader:
            next(loader)
        return time.perf_counter() - begun

    few = 5_000
    many = 50_000
    for count in (few, many):
        for i in range(20):
            (folder / f"{count}-{i}.jsonl").write_text('{"id": 1}\n' * count)
    samplers = {count: functools.partial(start, count) for count in (few, many)}
    samples = in_turns(samplers, rounds=11)
    peaks = {count: allocated_mib(sampler) for count, sampler in samplers.items()}
    return {
        "work": "a warm start and a batch, on 1,000,000 examples ÷ on 100,000",
        "time": np.median(samples[many] / samples[few]),
        "allocated": peaks[many] / peaks[few],
    }


def peak_memory(paths):
    os.environ["HOSTGLOBAL_MEMORY"] = "256MiB"
    next(ours(hg.sources.parquet(paths[0]), mesh=all_devices(), shuffle=False))  # loads libraries
    before = resident_mib()
    peak = 0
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
    figures += hub_requests(folder)
    paths = write_parquet(folder / "large", files=16, groups=16, rows=2048)
    figures += hg.testing.run_hosts(peak_memory, hosts=1, args=(paths,))
    return results, [*figures, more_examples(folder), blocks.many_hosts(), *blocks.quality()]
