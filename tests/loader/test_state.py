"""Telling one stream from another: between hosts, and in a saved state."""

import dataclasses
import json
import pathlib
import random
import shutil

import datasets
import grain
import jax
import numpy as np
import pyarrow
import pytest

import hostglobal as hg
from tests.helpers import FIXTURES, logged, make_mesh, outcome

NAMES = [f"image-{i:03}.jpg" for i in range(100)]


@dataclasses.dataclass
class Record:
    name: str


class Own:
    def __init__(self, inner, **attributes):
        self.inner = inner
        vars(self).update(attributes)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def load(source, **options):
    defaults = {"mesh": make_mesh(data=2), "batch_size": 4, "transform": lambda example, rng: 0}
    return hg.Loader(source, **defaults | options)


def numbered(names):
    return np.array([int(name[6:9]) for name in names])


# Each makes a source from names, whose order is all that tells two of them apart.
KINDS = {
    "strings": lambda names: {"path": names},
    "fixed-width strings": lambda names: {"path": np.array(names)},
    "bytes": lambda names: {"path": [name.encode() for name in names]},
    "paths": lambda names: [pathlib.Path(name) for name in names],
    "objects": lambda names: {"record": [Record(name) for name in names]},
    "nested objects": lambda names: [{"a": [Record(name), None]} for name in names],
    "ragged rows": lambda names: {"ids": [np.arange(n) for n in numbered(names)]},
    "rows that open with padding": lambda names: np.pad(
        numbered(names)[:, None], [(0, 0), (300, 0)]
    ),
    "a table": lambda names: pyarrow.table({"path": names}),
    "hugging face": lambda names: datasets.Dataset.from_dict({"path": names}),
    "grain": lambda names: grain.MapDataset.source(names),
}


def test_hosts_with_the_same_examples_in_another_order_are_found(run_hosts):
    def host():
        names = NAMES[:: 1 - 2 * jax.process_index()]
        same = [outcome(load(make(NAMES)).__next__) for make in KINDS.values()]
        assert not [each for each in same if isinstance(each, Exception)]
        return {kind: type(outcome(load(make(names)).__next__)) for kind, make in KINDS.items()}

    assert run_hosts(host) == [dict.fromkeys(KINDS, hg.HostMismatchError)] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_from_another_order_is_refused_unless_that_is_meant(kind):
    state = json.loads(json.dumps(load(KINDS[kind](NAMES)).get_state()))
    load(KINDS[kind](list(NAMES))).set_state(state)
    middle_swapped = NAMES[:1] + NAMES[49:0:-1] + NAMES[50:]  # the first, middle and last stay
    for other in (NAMES[::-1], middle_swapped):
        with pytest.raises(hg.StateError, match='another order.*check="shapes"'):
            load(KINDS[kind](other)).set_state(state)
    load(KINDS[kind](middle_swapped), check="shapes").set_state(state)


def test_a_state_from_a_dataset_shuffled_otherwise_is_refused():
    table = datasets.Dataset.from_dict({"path": NAMES})
    state = load(table.shuffle(seed=1)).get_state()
    load(table.shuffle(seed=1).flatten_indices()).set_state(state)
    with pytest.raises(hg.StateError):
        load(table.shuffle(seed=2)).set_state(state)


def test_files_are_told_apart_by_contents_and_not_by_name_or_time(tmp_path):
    def tokens(name, values):
        np.asarray(values, np.uint16).tofile(tmp_path / name)
        return hg.sources.tokens(tmp_path / name, seq_len=100, dtype="uint16")

    first, copy = tokens("a.bin", range(2001)), tokens("b.bin", range(2001))
    other = tokens("c.bin", [*range(64), *range(2000, 63, -1)])
    assert first.fingerprint == copy.fingerprint != other.fingerprint
    for wrap in (lambda x: x, lambda x: Own(x, fingerprint={"of": x.fingerprint})):
        state = load(wrap(first)).get_state()
        load(wrap(copy)).set_state(state)
        with pytest.raises(hg.StateError):
            load(wrap(other)).set_state(state)


def test_a_tfds_dataset_with_the_same_metadata_and_other_records_is_refused(tmp_path):
    folder = shutil.copytree(
        FIXTURES / "tfds/squares", tmp_path / "squares", copy_function=shutil.copy
    )
    state = load(hg.sources.tfds(FIXTURES / "tfds/squares", split="train")).get_state()
    load(hg.sources.tfds(folder, split="train")).set_state(state)
    first, second, _ = sorted(folder.glob("*/*-train.*"))
    first.write_bytes(second.read_bytes())
    with pytest.raises(hg.StateError):
        load(hg.sources.tfds(folder, split="train")).set_state(state)


def test_a_source_that_is_random_by_design_still_resumes(caplog):
    noisy = grain.MapDataset.range(8).map(lambda i: i + random.random())
    load(noisy).set_state(load(noisy).get_state())
    assert "other examples each time" in caplog.text


class Augmented(Own):
    """A label that is steady, beside noise that is added to one in `every` reads."""

    def __getitem__(self, index):
        self.reads += 1
        noise = random.random() if self.reads % self.every == 0 else 0.0
        return {"name": self.inner[index], "image": np.float32([index, noise])}


class Noise(Own):
    def __getitem__(self, index):
        return random.random()


def test_hosts_compare_the_steady_leaves_of_a_class_with_no_fingerprint(run_hosts):
    def host():
        me = jax.process_index()
        own_order = NAMES[:: 1 - 2 * me]
        alike = [
            Own(NAMES),
            Augmented(NAMES, reads=0, every=1),
            Augmented(NAMES, reads=0, every=40 if me else 1000),  # only one host sees any noise
        ]
        unlike = [
            Own(own_order),
            Own(NAMES, fingerprint=own_order),
            Augmented(own_order, reads=0, every=1),
            hg.sources.concat([NAMES, hg.sources.of(Own(own_order))[:48]]),
        ]
        with logged() as lines:
            for source in alike:
                next(load(source))
            next(load(Own(own_order), check="shapes"))
            errors = [type(outcome(load(source).__next__)) for source in unlike]
            refusal = outcome(lambda: load(Noise(NAMES)))
            next(load(Noise(NAMES, fingerprint=NAMES)))
        return errors, refusal, lines

    for errors, refusal, lines in run_hosts(host):
        assert errors == [hg.HostMismatchError] * 4 and not lines
        assert type(refusal) is hg.ConfigError and "a `fingerprint` attribute" in str(refusal)


def test_a_random_map_is_refused_and_the_same_change_in_a_transform_is_not():
    numbers = hg.sources.of([{"x": np.zeros(2)} for _ in range(16)])
    with pytest.raises(hg.ConfigError, match="gives two results.*transform"):
        load(numbers.map(lambda example: example["x"] + np.random.rand()))
    next(load(numbers, transform=lambda example, rng: example["x"] + rng.random()))

    def edits_its_example(example):
        example["x"] += 1
        return example

    assert next(load(numbers.map(edits_its_example), transform=None))["x"].min() == 1


def test_a_state_compares_the_steady_leaves_of_a_class_with_no_fingerprint(caplog):
    def augmented(names, every):
        return load(Augmented(names, reads=0, every=every))

    state = json.loads(json.dumps(augmented(NAMES, 1000).get_state()))
    augmented(NAMES, 1).set_state(state)
    with pytest.raises(hg.StateError, match="another order"):
        augmented(NAMES[::-1], 1).set_state(state)
    assert not caplog.text


def test_an_example_that_cannot_be_read_is_not_taken_for_other_data():
    class Failing(Own):
        def __getitem__(self, index):
            if index == 0:
                raise ValueError("a bad one")
            return super().__getitem__(index)

    state = load(Failing(NAMES)).get_state()
    load(Own(NAMES)).set_state(state)
    with pytest.raises(hg.StateError, match="another order"):
        load(Failing(NAMES[::-1])).set_state(state)


def test_telling_sources_apart_reads_no_more_of_a_large_one():
    def reads(length, wrap):
        seen = []
        source = grain.MapDataset.range(length).map(lambda i: seen.append(i) or i)
        load(wrap(source), transform=None).close()
        return len(seen)

    assert reads(10**3, lambda x: x) == reads(10**12, lambda x: x) == 32
    assert reads(10**3, Own) == reads(10**12, Own) == 48


@pytest.mark.parametrize("value", [2**63 - 3, True, 2.5, -5, "4", None, float("nan")])
def test_a_position_or_step_that_is_no_count_is_refused(value):
    wrapped = hg.GlobalIterator(grain.MapDataset.range(8).batch(2), mesh=make_mesh(data=2))
    for stream, key in ((load(range(8), epochs=None), "position"), (wrapped, "step")):
        with pytest.raises(hg.StateError, match=f"its {key} is"):
            stream.set_state(stream.get_state() | {key: value})


@pytest.mark.parametrize("fingerprint", [None, "abc", {}, {"seed": 0, "stages": [1], "parts": 2}])
def test_a_damaged_fingerprint_is_refused(fingerprint):
    loader = load(range(8))
    with pytest.raises(hg.StateError, match="damaged"):
        loader.set_state(loader.get_state() | {"fingerprint": fingerprint})


def test_other_weights_are_named_and_equal_ratios_are_equal():
    def mix(**weights):
        return load(hg.Mix({"a": range(8), "b": range(9)}, weights=weights), epochs=None)

    state = mix(a=1, b=3).get_state()
    mix(a=0.25, b=0.75).set_state(state)
    with pytest.raises(
        hg.StateError, match="'a', 'b' in the ratio 1/3 : 1 and is now .* ratio 1 : "
    ):
        mix(a=1, b=1).set_state(state)
