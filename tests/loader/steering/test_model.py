"""Random runs of `next`, `set_weights`, `skip`, `exclude`, `seek` and restores; see model.py."""

import itertools
import random
from fractions import Fraction

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hostglobal as hg
from hostglobal.loader import spec
from tests.helpers import make_mesh
from tests.loader.order import oracle
from tests.loader.rolling import model as rolling_model
from tests.loader.steering import model
from tests.loader.steering.model import BATCH, Part

SEQ_LEN = 6
NAMES = "abc"


class World:
    """Three parts of one kind, as a loader has them and as the model does."""

    def __init__(self, folder, kind, rng):
        self.folder = folder
        self.kind = kind
        self.unit = rng.choice(["examples", "tokens", "targets"]) if "pack" in kind else "examples"
        self.exact = rng.random() < 0.5
        self.max_epochs = rng.choice([{}, {"b": 2}, {"b": 1.5, "c": 1}])
        self.written = rng.choice(
            [
                {0: {"a": 2, "b": 1, "c": 1}},
                {0: {"a": 1, "b": 3}, 16: {"a": 1, "c": 2}, 30: {"a": 1}},
            ]
        )
        self.shuffle = hg.Blocks(2) if kind == "blocks" else True
        self.method = rng.choice(["concat", "fit"])
        self.records = {name: self._write(name, rng) for name in NAMES}

    def _write(self, name, rng):
        (self.folder / name).mkdir(parents=True)
        ids = itertools.count(1 + 100 * NAMES.index(name))
        records = {}
        for file in range(3):
            path = self.folder / f"{name}/{file}.parquet"
            rows = []
            for record in range(rng.randint(2, 5)):
                id_ = next(ids)
                length = rng.randint(2, SEQ_LEN)
                mask = [0, 1] + [rng.randint(0, 1) for _ in range(length - 2)]
                rows.append({"id": id_, "tokens": [id_] * length, "loss_mask": mask})
                records[id_] = {"file": str(path), "record": record}
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
        return records

    def source_of(self, files):
        if "pack" in self.kind:
            too_long = {"too_long": "error"} if self.method == "fit" else {}
            documents = hg.sources.parquet(files)
            return hg.Pack(documents, seq_len=SEQ_LEN, method=self.method, **too_long)
        return hg.sources.parquet(files, columns=["tokens" if self.kind == "pad" else "id"])

    def is_rolling(self, name):
        return "rolling" in self.kind and name == "a"

    def source(self, name):
        paths = f"{self.folder}/{name}/*.parquet"
        if self.is_rolling(name):
            return hg.Rolling(paths, self.source_of, files=1)
        return self.source_of(paths)

    def loader(self, **options):
        mix = hg.Mix(
            {name: self.source(name) for name in NAMES},
            weights=self.written,
            max_epochs=self.max_epochs,
            unit=self.unit,
            exact=self.exact,
        )
        pad = hg.Pad({"tokens": 0}, lengths=(3, SEQ_LEN)) if self.kind == "pad" else None
        common = {"batch_size": BATCH, "epochs": None, "with_valid": True, "partition": "batch"}
        return hg.Loader(mix, shuffle=self.shuffle, pad=pad, **common, **options)

    # The model's side.

    def _examples(self, source):
        if "pack" in self.kind:
            return [model.tokens_of_packed(row) for row in source]
        if self.kind == "pad":
            return [[(int(id_), True) for id_ in row["tokens"]] for row in source]
        return [int(row["id"]) for row in source]

    def _mean(self, examples):
        if self.unit == "examples":
            return Fraction(1)
        tokens = [token for example in examples for token in example if token]
        targets = [token for token in tokens if token[1]]
        return Fraction(len(tokens if self.unit == "tokens" else targets), len(examples))

    def part(self, name):
        options = {"records": self.records[name], "is_packed": "pack" in self.kind}
        if self.is_rolling(name):
            files = [
                self.folder / f"{name}/{file}.parquet" for (file,) in rolling_model.waves_of(3, 1)
            ]
            waves = [self._examples(self.source_of([file])) for file in files]
            rows = rolling_model.expected(waves, 1000, shuffle=True, name=name)
            return Part(rows.__getitem__, None, mean=self._mean(waves[0]), **options)

        examples = self._examples(self.source(name))
        length = len(examples)
        if self.kind == "blocks":
            order = self._order_of_blocks(name)
        else:
            order = [
                index
                for epoch in range(150)
                for index in oracle.permutation(0, name, length, epoch)
            ]
        cap = int(self.max_epochs[name] * length) if name in self.max_epochs else None
        mean = self._mean(examples)
        return Part(lambda count: examples[order[count]], length, mean=mean, cap=cap, **options)

    def _order_of_blocks(self, name):
        """From a loader that reads that part alone, and is not steered."""
        mix = hg.Mix({name: self.source(name)})
        options = {"shuffle": self.shuffle, "epochs": None, "mesh": make_mesh(data=1)}
        with hg.Loader(mix, batch_size=400, **options) as loader:
            rows = sorted(loader.describe(0), key=lambda row: row["position"])
        return [row["index"] for row in rows]

    def script(self, rng, length, *, rolls_back=False, **options):
        parts = {name: self.part(name) for name in NAMES}
        run = model.Run(parts, self.written, exact=self.exact, **options)
        return model.script(rng, run, length, rolls_back=rolls_back)


KINDS = ["plain", "pack", "pad", "blocks", "rolling", "rolling pack"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.program) for seed in (1, 2, 3))]
)
@pytest.mark.parametrize("kind", KINDS)
def test_any_calls_give_the_model_s_batches_and_counts(tmp_path, monkeypatch, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    world = World(tmp_path / "data", kind, rng)

    # Half the runs keep so few changes that they fold many.
    most_changes = 3 if seed % 2 else spec.MOST_WEIGHT_CHANGES
    monkeypatch.setattr(spec, "MOST_WEIGHT_CHANGES", most_changes)
    calls = world.script(rng, 50, rolls_back=seed >= 2, most_changes=most_changes)

    def make_loader():
        mesh = make_mesh(data=rng.choice([1, 2, 4]))
        threads = rng.choice([1, 2])
        return world.loader(mesh=mesh, prefetch=rng.choice([0, 1, 5]), read_threads=threads)

    model.play(make_loader, calls, in_any_order=kind == "blocks")


@pytest.mark.parametrize("kind", ["pad", "rolling pack"])
@pytest.mark.program
def test_a_steered_run_moves_between_topologies_and_workers(run_hosts, tmp_path, kind):
    rng = random.Random(kind)
    world = World(tmp_path / "data", kind, rng)
    calls = world.script(rng, 75)

    def play(calls, state, mesh, options):
        hg.configure(cache=tmp_path / "shared")
        return model.play(lambda: world.loader(mesh=make_mesh(**mesh), **options), calls, state)

    without_restores = [call for call in calls[:20] if call[0] != "restore"]
    state = play(without_restores, None, {"data": 2}, {"workers": 1})
    first, second = run_hosts(play, hosts=2, devices=2, args=(calls[20:50], state, {"data": 4}, {}))
    assert first == second
    arguments = (calls[50:], first, {"model": 2, "data": 2}, {"prefetch": 0})
    states = run_hosts(play, hosts=4, args=arguments)
    assert states == [play(calls, None, {"data": 1}, {})] * 4
