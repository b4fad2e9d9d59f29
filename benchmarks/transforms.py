"""The same source and transform to global arrays on one host, each loader at its best setting."""

import contextlib
import functools
import importlib.util
import io
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

import hostglobal as hg
from benchmarks.loaders import lifted, ours
from benchmarks.timing import compare, fastest, in_turns
from hostglobal.data.media.crops import random_box

CORES = len(os.sched_getaffinity(0))
COUNTS = sorted({max(2, CORES // 2), CORES})  # of threads or workers
SIDE = 224  # of an image
ROWS = 8 * CORES  # of a batch of images
SECONDS = 0.4  # of a sample
MISSING = [name for name in ("grain", "torch", "spdl") if not importlib.util.find_spec(name)]


class Contender(NamedTuple):
    make: Callable  # its stream of batches, from one of the settings
    settings: list[dict]  # keywords, of which its fastest are used


class Listed:
    """A source of any length, which goes round a few values."""

    def __init__(self, key, values, length):
        self.key = key
        self.values = values
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {self.key: self.values[index % len(self.values)]}


def add_noise(example, rng):
    return {"x": example["x"] + rng.random()}


def plain_python(example, rng):
    total = 0
    for i in range(4000):
        total += i & 3
    return {"x": example["x"] + total}


def resize(example, rng):
    return {"x": np.asarray(Image.open(io.BytesIO(example["jpg"])).resize((SIDE, SIDE)))}


def crop_by_pillow(example, rng):
    """What torchvision does, but with the decoder scaling down where it can."""
    image = Image.open(io.BytesIO(example["jpg"]))
    top, bottom, left, right = random_box(image.height, image.width, rng, (0.08, 1), (3 / 4, 4 / 3))
    full_width = image.width
    shrink = min(bottom - top, right - left) / SIDE
    image.draft("RGB", (int(image.width / shrink), int(image.height / shrink)))
    box = [edge * image.width / full_width for edge in (left, top, right, bottom)]
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return {"x": np.asarray(image)}


def crop(example, rng):
    return {"x": hg.images.random_crop(example["jpg"], rng, size=SIDE, flip=True)}


def jpeg_of(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def photos(count, size):
    """Parts of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    for i, pixels in zip(range(count), itertools.cycle(load_sample_images().images)):
        photo = Image.fromarray(pixels[i % 32 :, i:]).resize(size)
        yield jpeg_of(photo, quality=90)


def jpegs(count):
    """500 × 375 and about 70 KB, as in ImageNet."""
    for i in range(count):
        coarse = np.random.default_rng(i).integers(256, size=(75, 100, 3), dtype=np.uint8)
        yield jpeg_of(Image.fromarray(coarse).resize((500, 375)), quality=80)


class WithGenerator:
    """A peer's form of a transform. It keeps one generator, which is the cheapest way."""

    def __init__(self, transform, source=None):
        self.transform = transform
        self.source = source
        self.rng = np.random.default_rng(0)

    def __call__(self, example):
        return self.transform(example, self.rng)

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.transform(self.source[index], self.rng)


def with_grain(source, transform, rows, threads=0, workers=0):
    import grain

    shuffled = grain.MapDataset.source(source).shuffle(seed=0).repeat()
    examples = shuffled.map(WithGenerator(transform))
    batches = examples.batch(rows).to_iter_dataset(grain.ReadOptions(threads, threads))
    if workers:
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
        batches = batches.mp_prefetch(options)
    return lifted(iter(batches))


def stack(examples):
    return {"x": np.stack([example["x"] for example in examples])}


def with_torch(dataset, rows, workers=0, collate="default"):
    from torch.utils import data

    context = multiprocessing.get_context("forkserver")  # JAX must not be forked
    context.set_forkserver_preload(["torch", __name__])  # or each worker imports them in turn
    options = {}
    if workers:
        options |= {"multiprocessing_context": context, "persistent_workers": True}
    if collate == "numpy":
        options["collate_fn"] = stack
    shuffle = not isinstance(dataset, data.IterableDataset)
    loader = data.DataLoader(dataset, rows, shuffle, num_workers=workers, drop_last=True, **options)
    return lifted(itertools.chain.from_iterable(itertools.repeat(loader)))


def without_keys(examples):
    return ({"x": example["x"]} for example in examples)


def with_webdataset(paths, rows, **options):
    import webdataset

    examples = webdataset.WebDataset(paths, resampled=True, shardshuffle=False).shuffle(1000)
    decoded = examples.map(WithGenerator(crop_by_pillow)).compose(without_keys)
    return with_torch(decoded, rows, **options)


def with_spdl(paths, rows, threads):
    import spdl.io
    import spdl.pipeline

    def examples():
        for path in itertools.cycle(paths):
            with open(path, "rb") as file:
                yield from ({"jpg": content} for _, content in spdl.io.iter_tarfile(file))

    def batches():
        builder = spdl.pipeline.PipelineBuilder().add_source(examples())
        builder = builder.pipe(WithGenerator(crop_by_pillow).__call__, concurrency=threads)
        builder = builder.aggregate(rows).pipe(stack).add_sink(2)
        pipeline = builder.build(num_threads=threads + 1, max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline

    return lifted(batches())


def running_sampler(batches, shape, burst, leaf):
    """Seconds a batch of a running stream, once what it had made ahead is used up.

    Workers that each make whole batches deliver them in bursts, so it counts whole bursts.
    """
    assert next(batches)[leaf].shape == shape

    def take(seconds):
        count = 0
        start = time.perf_counter()
        while True:
            elapsed = time.perf_counter() - start
            if elapsed >= seconds and count % burst == 0:
                return count, elapsed
            jax.block_until_ready(next(batches))
            count += 1

    def sample():
        first_count, _ = take(SECONDS / 2)  # what is ready comes at once, so this goes past it
        count, elapsed = take(SECONDS)
        # It fills up again, and is then idle while the others are sampled.
        time.sleep(min(first_count, 6 * burst) * elapsed / count)
        return elapsed / count

    return sample


def at_its_best(contender, shape, leaf, open_streams):
    """Tries each setting, and returns the fastest in words, with a sampler of its open stream."""
    streams = {}
    samplers = {}
    for setting in contender.settings:
        words = ", ".join(f"{key}={value}" for key, value in setting.items()) or "no threads"
        streams[words] = open_streams.enter_context(contextlib.closing(contender.make(**setting)))
        counts = [value for value in setting.values() if isinstance(value, int)]
        samplers[words] = running_sampler(streams[words], shape, max([2, *counts]), leaf)
    best_words, best = fastest(samplers)
    for words, stream in streams.items():
        if words != best_words:
            stream.close()
    return best_words, best


def race(work, contenders, shape, rounds, targets, leaf="x"):
    """Compares the first contender with the others, each at its best. A target is 1 by default."""
    titles = {}
    samplers = {}
    with contextlib.ExitStack() as open_streams:
        for name, contender in contenders.items():
            words, sampler = at_its_best(contender, shape, leaf, open_streams)
            titles[name] = f"{name} ({words})"
            samplers[titles[name]] = sampler
        samples = in_turns(samplers, rounds)
    print(work, {title: f"{1e3 * np.median(times):.3g} ms" for title, times in samples.items()})

    own, *peers = contenders
    peer_targets = {titles[peer]: targets.get(peer, 1) for peer in peers}
    return compare(f"{work}: {titles[own]}", samples, peer_targets, ours=titles[own])


def settings_of(*keys, **fixed):
    """A setting for each of these keywords, at each of `COUNTS`."""
    return [{key: count} | fixed for key in keys for count in COUNTS]


TORCH_SETTINGS = settings_of("workers") + settings_of("workers", collate="numpy")


def run(rounds, folder):
    rows = Listed("x", np.random.default_rng(0).random((4096, 512), np.float32), 1 << 20)
    pictures = Listed("jpg", list(jpegs(128)), 1 << 20)
    results = []
    for work, source, transform, shape in [
        ("add a random number to 2 KB", rows, add_noise, (1024, 512)),
        ("4,000 steps of Python", rows, plain_python, (256, 512)),
        ("decode and resize a JPEG", pictures, resize, (ROWS, SIDE, SIDE, 3)),
    ]:
        batch_size = shape[0]
        own = functools.partial(ours, source, batch_size=batch_size, transform=transform)
        contenders = {"hostglobal": Contender(own, [{}, *settings_of("read_threads", "workers")])}
        if "grain" not in MISSING:
            make = functools.partial(with_grain, source, transform, batch_size)
            contenders["Grain"] = Contender(make, [{}, *settings_of("threads", "workers")])
        if "torch" not in MISSING:
            make = functools.partial(with_torch, WithGenerator(transform, source), batch_size)
            contenders["DataLoader"] = Contender(make, [{}, {"collate": "numpy"}, *TORCH_SETTINGS])
        targets = {"DataLoader": 1.2} if transform is add_noise else {}
        results += race(work, contenders, shape, rounds, targets)
    return results, [f"skipped {name}, which is not installed" for name in MISSING]


def random_crops(rounds, folder):
    """We read tars, and so do webdataset and SPDL. The DataLoader has the JPEGs in memory."""
    import webdataset

    paths = [str(folder / f"{i}.tar") for i in range(2 * CORES)]
    results = []
    for width, height in ((500, 375), (2000, 1500)):
        pictures = list(photos(64, (width, height)))
        for path in paths:
            with webdataset.TarWriter(path) as writer:
                for i, picture in enumerate(pictures * 4):
                    writer.write({"__key__": f"{i:05}", "jpg": picture})

        own = functools.partial(ours, hg.sources.tars(paths), batch_size=ROWS, transform=crop)
        contenders = {"hostglobal": Contender(own, settings_of("read_threads", "workers"))}
        if "torch" not in MISSING:
            for name, transform in (("Pillow", crop_by_pillow), ("hg.images", crop)):
                dataset = WithGenerator(transform, Listed("jpg", pictures, 1 << 20))
                make = functools.partial(with_torch, dataset, ROWS)
                contenders[f"DataLoader with {name}"] = Contender(make, TORCH_SETTINGS)
        if "torch" not in MISSING and width == 500:
            make = functools.partial(with_webdataset, paths, ROWS)
            contenders["webdataset"] = Contender(make, TORCH_SETTINGS)
        if "spdl" not in MISSING and width == 500:
            make = functools.partial(with_spdl, paths, ROWS)
            contenders["SPDL"] = Contender(make, [*settings_of("threads"), {"threads": 2 * CORES}])

        kilobytes = np.mean([len(picture) for picture in pictures]) / 1e3
        work = f"crops of {width} × {height} photos of {kilobytes:.0f} KB"
        shape = (ROWS, SIDE, SIDE, 3)
        results += race(work, contenders, shape, rounds, {"DataLoader with Pillow": 2})
    return results, []
