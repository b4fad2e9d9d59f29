"""A seeded stream with one or more `Rolling`s in it: its files, its loader and its batches.

waves.py and killed_builds.py both run it. The batches are worked out in plain Python, from the
records that were written, with tests/loader/rolling/model.py and the loader's oracle.
"""

import gzip
import itertools
import json
from typing import NamedTuple

import numpy as np
import pyarrow.parquet

import hostglobal as hg
from tests.campaign import views
from tests.data.text.corpus import PARAGRAPHS, encoder, tiny_spec, write_tokenizer
from tests.loader.order import oracle
from tests.loader.rolling import model

BLOCKS = hg.Blocks(lanes=4, size=3)
SHUFFLES = {"none": False, "whole": True, "blocks": BLOCKS}
BLOCK_KEY_STEP = 0xD1B54A32D192ED03
MERGES = 4  # of the tokenizer, which each new process must train


class Part(NamedTuple):
    """A part of the stream. One that is not rolling has all its files in one wave."""

    name: str | None
    is_rolling: bool
    weight: int
    files_per_wave: int
    records: list[list[dict]]  # of each file. The last one is for the filter to drop
    waves: list[list[int]]  # the numbers of each one's files


class Example(NamedTuple):
    """What is at one position of the stream."""

    part: int
    wave: int
    place: int  # by which a batch is sorted into lanes
    row: np.ndarray


def permutation(key, length):
    return sorted(range(length), key=lambda i: oracle.scramble(key + (i + 1) * oracle.GOLDEN))


def by_blocks(key, length):
    """The indices of an epoch under `BLOCKS`: shuffled blocks end to end, dealt out from lanes."""
    blocks = [range(length)[start : start + BLOCKS.size] for start in range(0, length, BLOCKS.size)]
    line = []
    for number in permutation(key, len(blocks)):
        block = blocks[number]
        block_key = oracle.scramble(key ^ ((number + 1) * BLOCK_KEY_STEP & oracle.WORD))
        line += [block[place] for place in permutation(block_key, len(block))]
    lanes = np.array_split(line, BLOCKS.lanes)
    return [int(lanes[place % BLOCKS.lanes][place // BLOCKS.lanes]) for place in range(length)]


class Plan:
    """The stream, which is the same on every topology.

    Attributes:
      target: The part that a fault strikes. It is rolling, and has several waves with examples.
      key: The leaf of a batch that is checked.
    """

    def __init__(self, trial):
        shared = trial.shared
        self.seed = trial.seed
        self.folder = trial.folder
        self.shuffle = SHUFFLES[trial.pick("waves shuffled", list(SHUFFLES))]
        self.is_text = trial.has("waves that are tokenized and packed", 0.4)
        self.key = "inputs" if self.is_text else "id"

        # The other forms have blocks of their own, which `by_blocks` does not know.
        forms = ["jsonl", "jsonl.gz", "parquet"]
        if self.shuffle is BLOCKS and not self.is_text:
            forms = ["jsonl"]
        self.form = trial.pick("waves of", forms)

        self.is_mix = trial.has("waves in a mix", 0.4)
        names = ["a", "b", "c"][: shared.choice([2, 3])] if self.is_mix else [None]
        self.target = shared.randrange(len(names))
        self.parts = []
        for number, name in enumerate(names):
            is_rolling = number == self.target or shared.random() < 0.5
            self.parts.append(self._draw_part(shared, number, name, is_rolling))

        self._streams = [self._examples_of(part) for part in self.parts]
        self._examples = []

    def _draw_part(self, rng, number, name, is_rolling):
        files_per_wave = rng.randint(1, 3)
        # More files have examples than one wave holds, so at least two waves have some.
        sizes = [rng.randint(1, 9) for _ in range(4)]
        sizes += [rng.choice([0, 0, 1, 5]) for _ in range(rng.randrange(4))]
        rng.shuffle(sizes)

        records = []
        for file, size in enumerate(sizes):
            first_id = 1000 * number + 100 * file
            of_file = [{"id": first_id + row} for row in range(size + 1)]
            if self.is_text:
                for record in of_file:
                    record["text"] = rng.choice(PARAGRAPHS).strip()[: rng.randint(5, 40)]
            records.append(of_file)

        waves = [list(range(len(sizes)))]
        if is_rolling:
            waves = model.waves_of(len(sizes), files_per_wave, self.seed)
        return Part(name, is_rolling, rng.randint(1, 3), files_per_wave, records, waves)

    # Its files, and its loader.

    def file_name(self, part, file):
        return f"{part.name or 'bare'}/{file:02}.{self.form}"

    def write(self, folder):
        write_tokenizer(self.folder, tiny_spec(MERGES))
        for part in self.parts:
            for file, records in enumerate(part.records):
                path = folder / self.file_name(part, file)
                path.parent.mkdir(parents=True, exist_ok=True)
                lines = "".join(json.dumps(record) + "\n" for record in records).encode()
                if self.form == "parquet":
                    table = pyarrow.Table.from_pylist(records)
                    pyarrow.parquet.write_table(table, path, row_group_size=4)
                else:
                    path.write_bytes(lines if self.form == "jsonl" else gzip.compress(lines))

    def dropped_ids(self, part):
        return [records[-1]["id"] for records in part.records]

    def build(self, files, dropped_ids):
        """The source of some files."""
        open_files = hg.sources.parquet if self.form == "parquet" else hg.sources.jsonl
        source = open_files(files).filter([("id", "not in", dropped_ids)])
        if not self.is_text:
            return source
        options = {"eos": 0, "bos": 1, "special": "text", "bad": "error"}
        source = hg.sources.tokenized(source, tokenizer=self.folder / "tokenizer.json", **options)
        return hg.Pack(source, seq_len=views.WIDTH)

    def loader(self, root, faulty_wave, build_faulty_wave, **options):
        """A loader of the files under `root`, with another function for one wave of the target."""

        def source_of(part):
            def function(files):
                is_target = part is self.parts[self.target]
                is_faulty = is_target and model.number_of(files[0]) in part.waves[faulty_wave]
                build = build_faulty_wave if is_faulty else self.build
                return build(files, self.dropped_ids(part))

            paths = [f"{root}/{self.file_name(part, file)}" for file in range(len(part.records))]
            if not part.is_rolling:
                return function(paths)
            return hg.Rolling(paths, function, files=part.files_per_wave, seed=self.seed)

        sources = {part.name: source_of(part) for part in self.parts}
        weights = {part.name: part.weight for part in self.parts}
        source = hg.Mix(sources, weights=weights) if self.is_mix else sources[None]
        order = {"shuffle": self.shuffle, "seed": self.seed, "epochs": None}
        return hg.Loader(source, partition="batch", **order, **options)

    # What it must give.

    def _rows_of(self, part, files):
        kept = [(record, file) for file in files for record in part.records[file][:-1]]
        if not self.is_text:
            return [np.int32(record["id"]) for record, _ in kept]
        encode = encoder(tiny_spec(MERGES))
        items = [
            (record | {"tokens": [1, *encode(record["text"]), 0]}, [file]) for record, file in kept
        ]
        return [row["inputs"] for row in views.packed(items)]

    def _examples_of(self, part):
        """Yields a part's examples, epoch after epoch."""
        number = self.parts.index(part)
        rows_by_wave = [self._rows_of(part, files) for files in part.waves]
        part_key = oracle.key(self.seed, "order" if part.name is None else f"order/{part.name}")
        counts = itertools.count()
        for epoch in itertools.count():
            for wave, rows in enumerate(rows_by_wave):
                key = oracle.key(part_key, f"wave/{wave}") if part.is_rolling else part_key
                key = oracle.scramble(key + epoch * oracle.GOLDEN)
                indices = range(len(rows))
                if self.shuffle:
                    indices = (by_blocks if self.shuffle is BLOCKS else permutation)(key, len(rows))
                for place, index in enumerate(indices):
                    count = next(counts)
                    yield Example(number, wave, count if part.is_rolling else place, rows[index])

    def example_at(self, position):
        weights = [part.weight for part in self.parts]
        while len(self._examples) <= position:
            part, _ = oracle.part_at(len(self._examples), weights)
            self._examples.append(next(self._streams[part]))
        return self._examples[position]

    def batch(self, position, size):
        """The leaf `key` of the global batch that starts at a position."""
        examples = [self.example_at(position + row) for row in range(size)]
        if self.shuffle is BLOCKS:
            examples.sort(key=lambda example: [0, 2, 1, 3].index(example.place % BLOCKS.lanes))
        return np.stack([example.row for example in examples])

    def first_epoch(self):
        """The position at which each wave of the target begins, and that of its second epoch."""
        starts = {}
        for position in itertools.count():
            example = self.example_at(position)
            if example.part != self.target:
                continue
            if starts and example.wave < max(starts):
                return starts, position
            starts.setdefault(example.wave, position)
