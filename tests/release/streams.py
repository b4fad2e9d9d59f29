"""Streams that the first release (commit f929720) could make, through its public API alone.

`python -m tests.release.streams`, run on that commit, wrote `tests/fixtures/release_1.json`.
That file never changes. The programs here may take only the edits that the changelog gives users.
"""

import collections
import contextlib
import hashlib
import io
import itertools
import json
import os
import tempfile
from pathlib import Path

import jax
import numpy as np

import hostglobal as hg

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEPS, SAVED_AFTER = 12, 3
Pair = collections.namedtuple("Pair", "x y")


def columns(rows=20):
    return {"x": np.arange(3.0 * rows).reshape(rows, 3) / 4, "y": np.arange(rows, dtype=np.int16)}


def records():
    return [{"x": [i, i + 1], "w": i / 2, "odd": i % 2 == 1, "name": f"#{i}"} for i in range(20)]


class Own:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"x": np.full(2, index, np.uint8), "pair": Pair(index, np.float32(index))}


class Batched(Own):
    def read_batch(self, indices):
        return {"x": 2 * indices, "name": [f"#{i}" for i in indices]}


class Plural(Own):
    def __getitems__(self, indices):
        return [{"x": 3 * i} for i in indices]


class Wraps:
    def __init__(self, inner, fingerprint):
        self.inner, self.fingerprint = inner, fingerprint(getattr(inner, "fingerprint", None))

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def npy_folder(folder):
    (folder / "npy").mkdir(exist_ok=True)
    for name, column in (columns() | {"name": np.array([f"#{i}" for i in range(20)])}).items():
        np.save(folder / "npy" / name, np.asfortranarray(column))
    return hg.sources.arrays(folder / "npy")


def one_npy(folder):
    np.save(folder / "one.npy", np.arange(4000, dtype=">i4").reshape(2000, 2))
    return hg.sources.arrays(folder / "one.npy")


def npz(folder):
    np.savez(folder / "both.npz", **columns())
    return hg.sources.arrays(folder / "both.npz")


def raw_tokens(folder, **options):
    for i, count in enumerate([50, 9, 31]):
        ((np.arange(count) + 3 * i) % 11).astype("<u2").tofile(folder / f"raw-{i}.bin")
    return hg.sources.tokens(folder / "raw-*.bin", seq_len=4, dtype="uint16", **options)


def npy_tokens(folder):
    np.save(folder / "tokens.npy", np.arange(9000))
    return hg.sources.tokens(folder / "tokens.npy", seq_len=4)


def llm_c_tokens(folder):
    header = np.array([20240520, 1, 99] + [0] * 253, "<i4")
    (folder / "llm.bin").write_bytes(header.tobytes() + np.arange(99, dtype="<u2").tobytes())
    return hg.sources.tokens(folder / "llm.bin", seq_len=4, dtype="uint16")


def tfrecords(folder):
    return hg.sources.tfds(FIXTURES / "tfds/squares", split="train[3:]+test")


def prepared(folder, sequence=False):
    import tensorflow_datasets as tfds
    from PIL import Image

    def example(i):
        Image.fromarray(np.full((2, 3), i, np.uint8)).save(png := io.BytesIO(), "PNG")
        return {"image": png.getvalue(), "x": i, "w": i / 4, "name": f"#{i}", "ids": [i, i + 1]}

    ids = tfds.features.Tensor(shape=(2,), dtype=np.int32)
    features = {
        "image": tfds.features.Image(shape=(2, 3, 3)),
        "x": np.int64,
        "w": np.float32,
        "name": tfds.features.Text(),
        "ids": tfds.features.Sequence(np.int32) if sequence else ids,
    }
    with tfds.core.registered.skip_registration():

        class Frozen(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                described = tfds.features.FeaturesDict(features)
                return tfds.core.DatasetInfo(builder=self, features=described)

            def _split_generators(self, dl_manager):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return ((i, example(i)) for i in range(20))

    builder = Frozen(data_dir=folder / f"tfds-{sequence}", file_format="array_record")
    locally = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(download_config=locally)
    return builder


def grain_range():
    import grain

    drawn = grain.MapDataset.range(20).shuffle(3)
    return drawn.random_map(lambda i, rng: 1000 * i + int(rng.integers(1000)), seed=1)


def hugging_face():
    import datasets

    return datasets.Dataset.from_list(records()).select(range(19, -1, -1))


def mix(folder):
    parts = {"a": np.arange(7), "b": range(100, 2100), "c": grain_range(), "d": [5, 6, 7]}
    return hg.Mix(parts, weights={"a": 0.3, "b": 1 / 3, "c": 2, "d": 1 / 7})


def wide_mix(folder):
    sizes = {f"p{i}": 1009 + 37 * i * i for i in range(30)}
    parts = {name: np.arange(size) + 10 * size for name, size in sizes.items()}
    return hg.Mix(parts, weights={name: 1 / size for name, size in sizes.items()})


NAMED = {"*": "full", "name": "host"}
ENDLESS = {"shuffle": False, "epochs": None}
# For each kind of source: how to make it in a folder, and what its loader needs beyond OPTIONS.
SOURCES = {
    "array": (lambda _: np.arange(20), {}),
    "long array": (lambda _: np.arange(5000, dtype=np.float32), {}),
    "mapping": (lambda _: columns(), {}),
    "nested mapping": (lambda _: {"a": columns(), "b": Pair(*columns().values())}, {}),
    "mapping of lists": (
        lambda _: {key: [each[key] for each in records()] for key in records()[0]},
        {"partition": NAMED},
    ),
    "mapping with ragged rows": (
        lambda _: {"x": np.arange(20), "name": [np.arange(i % 3) for i in range(20)]},
        {"partition": NAMED},
    ),
    "tuple of arrays": (lambda _: tuple(columns().values()), {}),
    "range": (lambda _: range(20), {}),
    "tuple of examples": (lambda _: tuple((i, [i, 2 * i]) for i in range(20)), {}),
    "list": (lambda _: records(), {"partition": NAMED}),
    "list with a skipped key": (lambda _: records(), {"partition": {"*": "full", "name": "skip"}}),
    "list with a subtree on the host": (
        lambda _: [{"x": i, "name": {"a": f"#{i}", "b": i}} for i in range(20)],
        {"partition": NAMED},
    ),
    "list of whole and broken numbers": (lambda _: [i / 2 if i % 5 else i for i in range(20)], {}),
    "own class": (lambda _: Own(), {}),
    "own class with read_batch": (lambda _: Batched(), {"partition": NAMED}),
    "own class with __getitems__": (lambda _: Plural(), {}),
    "own fingerprint": (lambda _: Wraps(Own(), lambda _: "v3"), {}),
    "own fingerprint in bytes": (lambda _: Wraps(Own(), lambda _: b"\1\2"), {}),
    "own fingerprint from a method": (lambda _: Wraps(Own(), lambda _: lambda: {"v": [3]}), {}),
    "our fingerprint passed on": (lambda f: Wraps(raw_tokens(f), lambda ours: ours), {}),
    "our fingerprint in a list": (lambda f: Wraps(npz(f), lambda ours: [ours, 2]), {}),
    "our fingerprint in a string": (lambda f: Wraps(npz(f), lambda ours: f"{ours}-v2"), {}),
    "our fingerprint hashed": (
        lambda f: Wraps(npz(f), lambda ours: hashlib.sha256(ours.encode()).digest()),
        {},
    ),
    "grain": (lambda _: grain_range(), {}),
    "infinite grain": (lambda _: grain_range().repeat(), ENDLESS),
    "infinite grain in batches": (lambda _: grain_range().repeat().batch(16), ENDLESS),
    "hugging face": (lambda _: hugging_face(), {"partition": NAMED}),
    "hugging face as numpy": (lambda _: hugging_face().with_format("numpy"), {"partition": NAMED}),
    "npy folder": (npy_folder, {"partition": NAMED}),
    "one npy": (one_npy, {}),
    "npz": (npz, {}),
    "raw tokens": (raw_tokens, {}),
    "raw tokens with documents": (lambda f: raw_tokens(f, eod_id=0), {}),
    "npy tokens": (npy_tokens, {}),
    "llm.c tokens": (llm_c_tokens, {}),
    "tfrecord": (tfrecords, {"partition": {"*": "full", "text": "host"}}),
    "array record": (
        lambda f: hg.sources.tfds(prepared(f).data_dir, split="train"),
        {"partition": NAMED},
    ),
    "array record with a sequence": (
        lambda f: hg.sources.tfds(prepared(f, sequence=True).data_dir, split="train"),
        {"partition": NAMED},
    ),
    "tfds data source": (lambda f: prepared(f).as_data_source("train"), {"partition": NAMED}),
    "mix": (mix, {"epochs": None}),
    "mix of one": (lambda _: hg.Mix({"only": np.arange(20)}), {"epochs": None}),
    "mix of files": (
        lambda f: hg.Mix({"raw": raw_tokens(f), "npy": npy_tokens(f)}),
        {"epochs": None},
    ),
    "wide mix": (wide_mix, {"epochs": None}),
    "in order": (lambda _: columns(), {"shuffle": False}),
    "dropped": (lambda _: columns(11), {"remainder": "drop", "epochs": 3}),
    "padded": (
        lambda _: records()[:11],
        {"partition": NAMED, "remainder": "pad", "with_valid": True, "epochs": 3},
    ),
}
OPTIONS = {"batch_size": 4, "shuffle": True, "seed": 11, "epochs": 4}
CASES = [(name, how) for name in SOURCES for how in ("plain", "transformed")]


def transform(example, rng):
    """Keeps the example, and adds a random number and the types that its leaves came as."""
    types = " ".join(type(leaf).__name__ for leaf in jax.tree.leaves(example))
    return {"example": example, "drawn": rng.bit_generator.random_raw() % 1000, "types": types}


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))


def loader(name, how, folder):
    make, options = SOURCES[name]
    options = OPTIONS | options
    if how == "transformed":
        partition = {"example": options.get("partition", "full"), "drawn": "full", "types": "host"}
        options |= {"transform": transform, "partition": partition}
    return hg.Loader(make(folder), mesh=mesh(), **options)


def wrapped_grain():
    return hg.GlobalIterator(grain_range().repeat().batch(4), mesh=mesh())


def digests(stream, steps):
    """For each step, a digest of its tree, and of each leaf's type, shape and values."""

    def plain(leaf):
        leaf = leaf.value if isinstance(leaf, hg.OnHost) else np.asarray(leaf)
        rows = [row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in leaf]
        return str(getattr(leaf, "dtype", "list")), np.shape(leaf), rows

    found = []
    for batch in itertools.islice(stream, steps):
        leaves = jax.tree.leaves_with_path(batch)
        text = repr([(jax.tree_util.keystr(path), plain(leaf)) for path, leaf in leaves])
        found.append(hashlib.sha256(text.encode()).hexdigest()[:10])
    return found


def record(stream):
    with stream:
        first, state = digests(stream, SAVED_AFTER), stream.get_state()
        return {"batches": first + digests(stream, STEPS - SAVED_AFTER), "state": state}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOSTGLOBAL_CACHE"] = scratch
        frozen = {f"{n}, {how}": record(loader(n, how, Path(scratch))) for n, how in CASES}
    frozen["wrapped grain"] = record(wrapped_grain())
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in frozen.items()]
    (FIXTURES / "release_1.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
