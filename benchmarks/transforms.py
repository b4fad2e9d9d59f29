"""The same source and transform to global arrays on one host, each loader at its best setting."""

import contextlib
import functools
import importlib.util
import io
import itertools
import multiprocessing
import os
import time

import jax
import numpy as np
from PIL import Image

import hostglobal as hg
from benchmarks.loaders import lifted, ours
from benchmarks.timing import compare, fastest, in_turns
from hostglobal.data.media.crops import random_box

CORES = len(os.sched_getaffinity(0))
COUNTS = sorted({max(2, CORES // 2), CORES})  # of threads or workers
SIDE, ROWS = 224, 8 * CORES  # of images, and of a batch of them
SECONDS = 0.4  # of a sample


class Listed:
    def __init__(self, key, values, length):
        self.key, self.values, self.length = key, values, length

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
    width, step = image.width, min(bottom - top, right - left) / SIDE
    image.draft("RGB", (int(image.width / step), int(image.height / step)))
    box = [x * image.width / width for x in (left, top, right, bottom)]
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return {"x": np.asarray(image)}


def crop(example, rng):
    return {"x": hg.images.random_crop(example["jpg"], rng, size=SIDE, flip=True)}


def photos(count, size):
    """Parts of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    for i, pixels in zip(range(count), itertools.cycle(load_sample_images().images)):
        photo = Image.fromarray(pixels[i % 32 :, i:]).resize(size)
        photo.save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def jpegs(count):
    """500 × 375 and about 70 KB, as in ImageNet."""
    for i in range(count):
        coarse = np.random.default_rng(i).integers(256, size=(75, 100, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=80)
        yield file.getvalue()


class WithGenerator:
    """A peer's form of a transform. It keeps one generator, which is the cheapest way."""

    def __init__(self, transform, source=None):
        self.transform, self.source, self.rng = transform, source, np.random.default_rng(0)

    def __call__(self, example):
        return self.transform(example, self.rng)

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.transform(self.source[index], self.rng)


def with_grain(source, transform, rows, threads=0, workers=0):
    import grain

    examples = (
        grain.MapDataset.source(source).shuffle(seed=0).repeat().map(WithGenerator(transform))
    )
    batches = examples.batch(rows).to_iter_dataset(grain.ReadOptions(threads, threads))
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    return lifted(iter(batches.mp_prefetch(options) if workers else batches))


def stack(examples):
    return {"x": np.stack([example["x"] for example in examples])}


def with_torch(dataset, rows, workers=0, collate="default"):
    from torch.utils import data

    context = multiprocessing.get_context("forkserver")  # JAX must not be forked
    context.set_forkserver_preload(["torch", __name__])  # or each worker imports them in turn
    options = {"multiprocessing_context": context, "persistent_workers": True} if workers else {}
    options |= {"collate_fn": stack} if collate == "numpy" else {}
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
        steps = spdl.pipeline.PipelineBuilder().add_source(examples())
        steps = (
            steps.pipe(WithGenerator(crop_by_pillow).__call__, concurrency=threads)
            .aggregate(rows)
            .pipe(stack)
        )
        pipeline = steps.add_sink(2).build(num_threads=threads + 1, max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline

    return lifted(batches())


def sampler(batches, shape, hands, leaf):
    """Seconds a batch of a running stream, once what it had made ahead is used up.

    Workers that each make whole batches deliver them in bursts, so it counts whole bursts.
    """
    assert next(batches)[leaf].shape == shape

    def take(seconds):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or count % hands:
            jax.block_until_ready(next(batches))
            count += 1
        return count, elapsed

    def sample():
        first, _ = take(SECONDS / 2)  # what is ready comes at once, so this goes past it
        count, elapsed = take(SECONDS)
        time.sleep(min(first, 6 * hands) * elapsed / count)  # it fills up again, and is then idle
        return elapsed / count

    return sample


def race(work, contenders, shape, rounds, targets=(), leaf="x"):
    """Each contender has a function that makes its stream, and settings to choose from."""
    samplers, names = {}, {}
    with contextlib.ExitStack() as stack:
        for name, (make, settings) in contenders.items():
            streams, tried = {}, {}
            for setting in settings:
                words = ", ".join(f"{key}={value}" for key, value in setting.items())
                streams[words] = stack.enter_context(contextlib.closing(make(**setting)))
                most = max([2, *(n for n in setting.values() if isinstance(n, int))])
                tried[words] = sampler(streams[words], shape, most, leaf)
            words, samplers[name] = fastest(tried)
            names[name] = f"{name} ({words or 'no threads'})"
            for other in streams.keys() - {words}:
                streams[other].close()
        samplers = {names[name]: sample for name, sample in samplers.items()}
        samples = in_turns(samplers, rounds)
    own = next(iter(samplers))
    print(work, {name: f"{1e3 * np.median(each):.3g} ms" for name, each in samples.items()})
    targets = {names[name]: dict(targets).get(name, 1) for name in list(contenders)[1:]}
    return compare(f"{work}: {own}", samples, targets, ours=own)


def each(*keys, **fixed):
    return [{key: count} | fixed for key in keys for count in COUNTS]


MISSING = [name for name in ("grain", "torch", "spdl") if not importlib.util.find_spec(name)]
COLLATED = [*each("workers"), *each("workers", collate="numpy")]


def run(rounds, folder):
    results = []
    rows = np.random.default_rng(0).random((4096, 512), np.float32)
    pictures = list(jpegs(128))
    for work, source, transform, shape in [
        ("add a random number to 2 KB", Listed("x", rows, 1 << 20), add_noise, (1024, 512)),
        ("4,000 steps of Python", Listed("x", rows, 1 << 20), plain_python, (256, 512)),
        (
            "decode and resize a JPEG",
            Listed("jpg", pictures, 1 << 20),
            resize,
            (ROWS, SIDE, SIDE, 3),
        ),
    ]:
        own = functools.partial(ours, source, batch_size=shape[0], transform=transform)
        contenders = {"hostglobal": (own, [{}, *each("read_threads", "workers")])}
        if "grain" not in MISSING:
            make = functools.partial(with_grain, source, transform, shape[0])
            contenders["Grain"] = make, [{}, *each("threads", "workers")]
        if "torch" not in MISSING:
            make = functools.partial(with_torch, WithGenerator(transform, source), shape[0])
            contenders["DataLoader"] = make, [{}, {"collate": "numpy"}, *COLLATED]
        targets = {"DataLoader": 1.2} if transform is add_noise else {}
        results += race(work, contenders, shape, rounds, targets)
    return results, [f"skipped {name}, which is not installed" for name in MISSING]


def random_crops(rounds, folder):
    """We read tars, and so do webdataset and SPDL. The DataLoader has the JPEGs in memory."""
    import webdataset

    results, paths = [], [str(folder / f"{i}.tar") for i in range(2 * CORES)]
    for size in ((500, 375), (2000, 1500)):
        pictures = list(photos(64, size))
        for path in paths:
            with webdataset.TarWriter(path) as writer:
                for i, picture in enumerate(pictures * 4):
                    writer.write({"__key__": f"{i:05}", "jpg": picture})
        own = functools.partial(ours, hg.sources.tars(paths), batch_size=ROWS, transform=crop)
        contenders = {"hostglobal": (own, each("read_threads", "workers"))}
        for name, transform in (("Pillow", crop_by_pillow), ("hg.images", crop)):
            dataset = WithGenerator(transform, Listed("jpg", pictures, 1 << 20))
            if "torch" not in MISSING:
                make = functools.partial(with_torch, dataset, ROWS)
                contenders[f"DataLoader with {name}"] = make, COLLATED
        if "torch" not in MISSING and size[0] == 500:
            contenders["webdataset"] = functools.partial(with_webdataset, paths, ROWS), COLLATED
        if "spdl" not in MISSING and size[0] == 500:
            threads = [*each("threads"), {"threads": 2 * CORES}]
            contenders["SPDL"] = functools.partial(with_spdl, paths, ROWS), threads
        kilobytes = np.mean([*map(len, pictures)]) / 1e3
        work = f"crops of {size[0]} × {size[1]} photos of {kilobytes:.0f} KB"
        shape = (ROWS, SIDE, SIDE, 3)
        results += race(work, contenders, shape, rounds, {"DataLoader with Pillow": 2})
    return results, []
