"""`Lazy` leaves on real hosts and random meshes, held against the batches of eager arrays.

Every stored value is a different number above 0. So the values that a host's devices get from the
eager loader are just those that the lazy one should have read.
"""

import dataclasses
import random

import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.data.lazy.arrays import Logged
from tests.helpers import make_mesh

SIDE = 8
MESHES = [{"a": 2, "b": 4}, {"a": 4, "b": 2}, {"a": 2, "b": 2, "c": 2}, {"a": 8}]


@dataclasses.dataclass
class Case:
    sizes: dict
    device_order: list
    partition: dict
    count: int
    window: int | None
    pad_lengths: tuple | None
    pad_side: str
    flips: bool
    mixes_with_eager: bool
    options: dict


def random_spec(rng, names, ndim):
    dims = [rng.randrange(ndim + 1) for _ in names]  # the last stands for replicas
    order = rng.sample(names, len(names))
    return jax.P(*(tuple(n for n, d in zip(order, dims) if d == dim) for dim in range(ndim)))


def random_case(seed):
    rng = random.Random(seed)
    sizes = rng.choice(MESHES)
    names = list(sizes)
    pad_lengths = rng.choice([None, None, None, (8,), (16,), (8, 16, 24)])
    window = None if pad_lengths else rng.choice([None, None, SIDE])
    microbatches = rng.choice([None, None, 2])
    options = {
        "batch_size": 8 * (microbatches or 1),
        "microbatches": microbatches,
        "shuffle": rng.random() < 0.5,
        "check": "all",
        "prefetch": rng.choice([0, 2]),
        "read_threads": rng.choice([1, 1, 3]),
        "workers": int(seed % 20 == 7),
    }
    return Case(
        sizes=sizes,
        device_order=rng.sample(range(8), 8) if rng.random() < 0.6 else list(range(8)),
        partition={
            "x": random_spec(rng, names, 4 if window else 3),
            "id": random_spec(rng, names, 1),
            "unused": "skip",
        },
        count=rng.choice([16, 19, 25]),
        window=window,
        pad_lengths=pad_lengths,
        pad_side=rng.choice(["left", "right"]),
        flips=rng.random() < 0.4,
        mixes_with_eager=not window and rng.random() < 0.25,
        options=options,
    )


class Fields:
    fingerprint = "fields"

    def __init__(self, case, log):
        longest = case.pad_lengths[-1] if case.pad_lengths else SIDE
        values = 1 + np.arange(case.count * longest * SIDE, dtype=np.int32)
        self.values = values.reshape(case.count, longest, SIDE)
        self.stored = self.values if log is None else hg.Lazy(Logged(self.values, log))
        self.lengths = np.full(case.count, longest)
        if case.pad_lengths:
            self.lengths = np.random.default_rng(case.count).integers(1, longest + 1, case.count)
            self.lengths[: case.count // 2] //= 3  # so that steps differ, and some rows are empty
        self.is_lazy = np.arange(case.count) % 3 > 0 if case.mixes_with_eager else [1] * case.count

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        array = self.stored if self.is_lazy[index] else self.values
        return {"x": array[index, : self.lengths[index]], "id": index, "unused": self.stored}


def flip(example, rng):
    return example | {"x": example["x"][..., ::-1]} if rng.random() < 0.5 else example


def steps_of(case, log):
    """The blocks of each step on this host, by their leaf and their place in the global array."""
    source = Fields(case, log)
    if case.window:
        unskipped = hg.sources.of(source).map(lambda example: example | {"unused": 0})
        source = unskipped.windows(case.window)
    pad = None
    if case.pad_lengths:
        pad = hg.Pad({"x": 0}, lengths=case.pad_lengths, side=case.pad_side)
    loader = hg.Loader(
        source,
        mesh=make_mesh(case.device_order, **case.sizes),
        partition=case.partition,
        transform=flip if case.flips else None,
        pad=pad,
        remainder="pad",
        with_valid=True,
        **(case.options if log else case.options | {"workers": 0}),
    )
    steps = []
    with loader:
        for batch, valid in loader:
            blocks = {}
            for name, leaf in (batch | {"valid": valid}).items():
                for shard in leaf.addressable_shards:
                    blocks[name, leaf.shape, str(shard.index)] = np.asarray(shard.data)
            steps.append(blocks)
    return steps


def check_on_host(seeds, folder):
    """Gives how many of the cases left this host with only a part of its rows."""
    split_cases = 0
    for seed in seeds:
        case = random_case(seed)
        log = folder / f"{seed}-{jax.process_index()}"
        log.touch()
        expected = steps_of(case, None)
        np.testing.assert_equal(steps_of(case, log), expected, err_msg=f"{seed}: {case}")

        stored = Fields(case, None)
        bins = stored.values.size + 1
        blocks = [block for step in expected for key, block in step.items() if key[0] == "x"]
        held = np.bincount(np.concatenate([block.ravel() for block in blocks]), minlength=bins)
        held = held[1:].reshape(stored.values.shape) * np.reshape(stored.is_lazy, (-1, 1, 1))
        read = np.bincount(np.fromfile(log, np.int64), minlength=bins)[1:].reshape(held.shape)
        if case.pad_lengths and len(case.pad_lengths) > 1:
            # It cannot know the step's length in time. But it reads no other row or column.
            held = np.broadcast_to(held.any(axis=1, keepdims=True), held.shape)
            may_be_split_by_length = bool(case.partition["x"][1])
            assert may_be_split_by_length or (read <= held).all(), (seed, case)
            assert read.max() <= 1, (seed, case)
        else:
            assert (read <= held).all(), (seed, case)  # overlapping windows may share a read
            assert np.array_equal(read > 0, held > 0), (seed, case)
        split_cases += bool((read.any(axis=(1, 2)) & ~read.all(axis=(1, 2))).any())
    return split_cases


@pytest.mark.parametrize(
    ("hosts", "seeds"), [(2, range(24)), pytest.param(4, range(24, 44), marks=pytest.mark.program)]
)
def test_lazy_leaves_give_the_eager_batches_and_only_held_blocks_are_read(
    run_hosts, tmp_path, hosts, seeds
):
    split_cases = run_hosts(check_on_host, hosts=hosts, devices=8 // hosts, args=(seeds, tmp_path))
    assert min(split_cases) >= len(seeds) / 3
