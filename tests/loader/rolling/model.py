"""Small corpora, and what a `Rolling` makes of them, in plain Python."""

import itertools
import json
import math

import jax
import numpy as np

import hostglobal as hg
from tests.helpers import make_mesh, whole_of
from tests.loader.order import oracle


def write(folder, sizes, first=0):
    """A file for each size, with so many good records and one bad. Gives each one's good ids."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = []
    for number, size in enumerate(sizes):
        good = [first + 100 * number + row for row in range(size)]
        records = [{"id": id_, "good": True} for id_ in good] + [{"id": -1, "good": False}]
        lines = [json.dumps(record) + "\n" for record in records]
        (folder / f"{number:02}.jsonl").write_text("".join(lines))
        ids.append(good)
    return ids


def good_rows(files):
    return hg.sources.jsonl(files).filter([("good", "==", True)])


class Recorded:
    """A function for a `Rolling` that notes the numbers of the files in each of its calls."""

    def __init__(self, function=good_rows):
        self.function = function
        self.calls = []

    def __call__(self, files):
        self.calls.append([number_of(file) for file in files])
        return self.function(files)


def number_of(file):
    return int(file.rpartition("/")[2].partition(".")[0])


def _permutation(key, length):
    return sorted(range(length), key=lambda i: oracle.scramble(key + (i + 1) * oracle.GOLDEN))


def waves_of(file_count, files, seed=0):
    """The numbers of the files in each wave."""
    shuffled = _permutation(oracle.key(seed, "waves"), file_count)
    wave_count = math.ceil(file_count / files)
    waves = [[] for _ in range(wave_count)]
    for place, file in enumerate(shuffled):
        waves[place * wave_count // file_count].append(file)
    return [sorted(wave) for wave in waves]


def rows_of_waves(ids, files, seed=0):
    return [[row for file in wave for row in ids[file]] for wave in waves_of(len(ids), files, seed)]


def stream(waves, *, shuffle=False, seed=0, name=None, epoch=0, wave=0):
    """Yields the epoch, the wave and the row at each count, from the start of one wave on."""
    part_key = oracle.key(seed, "order" if name is None else f"order/{name}")
    for turn in itertools.count(epoch * len(waves) + wave):
        epoch, wave = divmod(turn, len(waves))
        rows = waves[wave]
        if shuffle:
            key = oracle.scramble(oracle.key(part_key, f"wave/{wave}") + epoch * oracle.GOLDEN)
            rows = [rows[index] for index in _permutation(key, len(rows))]
        yield from ((epoch, wave, row) for row in rows)


def expected(waves, count, **options):
    return [row for _, _, row in itertools.islice(stream(waves, **options), count)]


def load(source, **options):
    defaults = {"batch_size": 4, "epochs": None}
    if "mesh" not in options:
        defaults["mesh"] = make_mesh(data=2)
    return hg.Loader(source, **defaults | options)


def take(loader, steps, key="id"):
    """The rows of the next steps, one after another."""
    read = whole_of if jax.process_count() > 1 else np.asarray
    return [row for _ in range(steps) for row in read(next(loader)[key]).tolist()]


def through_json(state):
    return json.loads(json.dumps(state))
