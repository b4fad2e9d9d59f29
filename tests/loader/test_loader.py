"""The loader on one host."""

import itertools
import json
import threading

import datasets
import grain
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import FIXTURES, check_resumes_exactly, drain, make_mesh


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=2), "batch_size": 4} | options)


def stream(loader, steps=None):
    return [value for batch in itertools.islice(loader, steps) for value in batch.tolist()]


def noisy(example, rng):
    return example * 1000 + rng.integers(1000)


def mix(**weights):
    return hg.Mix({"small": np.arange(10), "large": range(100, 1100)}, weights=weights or None)


def test_batches_straddle_epochs():
    loader = load(np.arange(6), epochs=2)
    assert len(loader) == 3
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 0, 1], [2, 3, 4, 5]]


def test_the_stream_depends_on_neither_batch_size_nor_threads_nor_kind_of_source():
    options = {"shuffle": True, "seed": 3, "epochs": 2, "transform": noisy}
    expected = stream(load(np.arange(12), **options))
    assert sorted(x // 1000 for x in expected[:12]) == list(range(12))
    assert len({x % 1000 for x in expected}) > 20
    assert stream(load(range(12), batch_size=6, read_threads=4, **options)) == expected
    assert stream(load(np.arange(12), batch_size=2, read_threads=3, **options)) == expected
    assert stream(load(np.arange(12), **options | {"seed": 4})) != expected


def test_a_tuple_of_arrays_is_a_tuple_of_columns():
    ((images, labels),) = load((np.ones((4, 3)), np.arange(4)))
    assert (images.shape, labels.tolist()) == ((4, 3), [0, 1, 2, 3])


def test_read_threads_read_side_by_side():
    meeting = threading.Barrier(4, timeout=20)

    class Meets(list):
        fingerprint = "meets"

        def __getitem__(self, index):
            meeting.wait()
            return index

    assert stream(load(Meets(range(8)), read_threads=4)) == list(range(8))


def test_a_transform_that_writes_in_place_leaves_the_source_alone():
    def double(example, rng):
        example["x"] *= 2
        return example

    source = [{"x": np.ones(1, int)}] * 4
    assert [b["x"].sum() for b in load(source, transform=double, epochs=2)] == [8, 8]


def test_the_remainder_concerns_only_the_end():
    with pytest.raises(hg.ConfigError, match="10 examples leave 2 over"):
        load(np.arange(10))
    assert stream(load(np.arange(5), epochs=2, remainder="drop")) == [0, 1, 2, 3, 4, 0, 1, 2]
    padded = load(np.arange(1, 6), remainder="pad", with_valid=True)
    assert [(b.tolist(), v.tolist()) for b, v in padded][1:] == [([5, 0, 0, 0], [1, 0, 0, 0])]
    assert (len(padded), padded.get_state()["position"]) == (2, 5)


def test_an_exhausted_loader_refuses_a_loop_until_it_is_reset():
    loader = load(np.arange(8), shuffle=True)
    first = stream(loader)
    with pytest.raises(hg.StateError, match=r"reset\(\)"):
        iter(loader)
    loader.reset()
    assert stream(loader) == first


@pytest.mark.parametrize("prefetch", [0, 1, 2, 16])
@pytest.mark.parametrize("source", [np.arange(10), mix(small=1, large=2)])
def test_it_resumes_exactly(prefetch, source):
    options = {"shuffle": True, "epochs": None, "transform": noisy, "prefetch": prefetch}
    check_resumes_exactly(lambda: load(source, **options), lambda x: x.tolist(), steps=8, after=3)


def test_a_restore_may_change_the_batch_size_and_be_far_along():
    options = {"shuffle": True, "epochs": None}
    small, large = load(np.arange(2000), **options), load(np.arange(2000), batch_size=6, **options)
    small.set_state(small.get_state() | {"position": 4 * 10**12})
    next(small)
    large.set_state(json.loads(json.dumps(small.get_state())))
    assert stream(large, 2) == stream(small, 3)


@pytest.mark.parametrize("name", ["arrays", "tokens", "tfds", "mix"])
def test_frozen_states_of_version_1_restore(name, tmp_path):
    frozen = json.loads((FIXTURES / "loader_states_v1.json").read_text())[name]
    loader = frozen_loader(name, tmp_path)
    loader.set_state(frozen["state"])
    assert loader.get_state()["position"] == frozen["state"]["position"]
    assert next(loader).tolist() == frozen["next"]


def frozen_loader(name, folder):
    np.arange(9000, dtype="<u2").tofile(folder / "tokens.bin")
    source, read = {
        "arrays": ({"x": np.arange(3000, dtype=np.float32)}, lambda x: int(x["x"])),
        "tokens": (
            hg.sources.tokens(folder / "tokens.bin", seq_len=4, dtype="<u2"),
            lambda x: x["inputs"][0],
        ),
        "tfds": (hg.sources.tfds(FIXTURES / "tfds/squares", split="train[5:]"), lambda x: x["id"]),
        "mix": (mix(small=0.3, large=0.7), int),
    }[name]
    options = {"shuffle": True, "seed": 11, "epochs": None}
    return load(source, transform=lambda x, rng: noisy(int(read(x)), rng), **options)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 1}, "the seed was 0 and is now 1"),
        ({"shuffle": True}, "shuffle was False"),
        ({"source": np.arange(12)}, "the source's length was 8 and is now 12"),
        ({"source": np.arange(8) + 1}, "fingerprint was"),
        ({"batch_size": 8}, "4 examples leave 4 over"),
    ],
)
def test_state_from_another_stream_says_what_differs(other, message):
    saved = load(np.arange(8))
    next(saved)
    with pytest.raises(hg.StateError, match=message):
        load(**{"source": np.arange(8)} | other).set_state(saved.get_state())


def test_a_mix_keeps_its_weights_in_every_batch_and_a_small_part_repeats():
    values = np.array(
        stream(load(mix(small=1, large=3), batch_size=8, shuffle=True, epochs=None), 30)
    )
    assert ((values < 100).reshape(30, 8).sum(1) == 2).all()
    epochs = values[values < 100].reshape(6, 10)
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) == 6
    assert len(set(values[values >= 100])) == 180


def test_a_mix_of_arrays_equals_a_mix_of_lists_however_it_is_written():
    a, b, options = np.arange(7), np.arange(10, 30), {"shuffle": True, "epochs": None}
    arrays = hg.Mix({"a": a, "b": b}, weights={"a": 0.1, "b": 0.2})
    lists = hg.Mix({"b": b.tolist(), "a": a.tolist()}, weights={"b": 2, "a": 1})
    assert stream(load(arrays, **options), 9) == stream(load(lists, **options), 9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: load(mix()),
        lambda: mix(small=1),
        lambda: mix(small=0, large=0),
        lambda: mix(small=-1, large=1),
        lambda: mix(small=float("inf"), large=1),
        lambda: hg.Mix({"inner": mix()}),
        lambda: load(np.arange(3), remainder="drop"),
        lambda: load(np.arange(4), seed=0.5),
        lambda: load(np.arange(4), shuffle="false"),
        lambda: load(np.arange(4), transform=lambda example: example),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(hg.ConfigError):
        make()


def test_a_grain_dataset_draws_new_numbers_in_each_epoch():
    dataset = grain.MapDataset.range(4).random_map(noisy, seed=0)
    values = stream(load(dataset, epochs=2))
    assert values == [dataset[i] for i in range(8)]
    assert values[:4] != values[4:]
    assert sorted(stream(load(dataset, epochs=2, shuffle=True))) == sorted(values)
    assert stream(load(dataset.repeat(), epochs=None), 2) == values
    with pytest.raises(hg.SourceError, match="infinite"):
        load(dataset.repeat(), shuffle=True)
    with pytest.raises(hg.SourceError, match="None at index 0.*GlobalIterator"):
        next(load(grain.MapDataset.range(4).filter(bool)))


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_hugging_face_dataset_is_a_source(form):
    columns = {
        "ids": [[i, i + 1] for i in range(4)],
        "text": list("abcd"),
        "ragged": [[1] * i for i in range(4)],
    }
    dataset = datasets.Dataset.from_dict(columns).with_format(form)
    (batch,) = load(dataset, partition={"ids": "full", "*": "host"})
    assert batch["ids"].tolist() == columns["ids"]
    assert list(batch["text"].value) == columns["text"]
    assert [list(row) for row in batch["ragged"].value] == columns["ragged"]


def test_read_batch_is_called_once_a_step_and_may_reuse_its_buffer():
    class Batched(list):
        fingerprint = "batched"
        buffer = np.zeros(4, np.int32)

        def read_batch(self, indices):
            calls.append(indices.tolist())
            self.buffer[:] = indices
            return self.buffer

    calls = []
    batches = list(load(Batched([None] * 8)))
    assert [batch.tolist() for batch in batches] == calls == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"x": np.ones(3)},
            r'batch\["x"\] is float64\[2\] at index 4, but float64\[3\] at index 6',
        ),
        ({"x": np.ones(2, np.int8)}, r"int8\[2\] at index 6"),
        ({"y": np.ones(2)}, "differ in structure.*index 6"),
    ],
)
def test_ragged_examples_are_named_by_index(odd, message):
    source = [odd if i == 6 else {"x": np.ones(2)} for i in range(8)]
    loader = load(source)
    next(loader)
    with pytest.raises(hg.SourceError, match=message):
        next(loader)


def test_lists_of_dicts_that_differ_in_length_can_be_padded_as_the_error_says():
    source = [{"boxes": [{"left": 7}] * count} for count in (1, 2, 3, 1)]
    with pytest.raises(hg.SourceError, match="lists differ in length.*array for each field"):
        next(load(source))

    def as_arrays(example, rng):
        return {"left": np.array([box["left"] for box in example["boxes"]])}

    batch = next(load(source, transform=as_arrays, pad=hg.Pad({"left": 0}, lengths=[3])))
    assert batch["left"].tolist() == [[7, 0, 0], [7, 7, 0], [7, 7, 7], [7, 0, 0]]


def test_a_stop_iteration_in_a_transform_is_an_error_and_not_the_end():
    steps, error = drain(load(np.arange(8), transform=lambda x, rng: next(iter([x] * int(x < 5)))))
    assert (len(steps), type(error)) == (1, RuntimeError)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"x": np.ones(4), "y": np.ones(8)}, r'\["x"\] has 4 rows, but source\["y"\] has 8'),
        ([], "0 examples"),
        ({"a": hg.Pack([[1, 2]], seq_len=2)}, "hg.Mix"),
        ("data/train", "hg.sources"),
        (iter([1]), "GlobalIterator"),
    ],
)
def test_what_is_no_source_says_so(source, message):
    with pytest.raises(hg.SourceError, match=message):
        load(source)


def test_a_mix_of_thousands_of_parts_with_awkward_weights_runs_and_resumes():
    sizes = {f"part {i}": 100_003 + 17 * i for i in range(3000)}
    parts = {name: range(size) for name, size in sizes.items()}
    mix = hg.Mix(parts, weights={name: 1 / size for name, size in sizes.items()})
    options = {"shuffle": True, "epochs": None, "check": "shapes"}
    check_resumes_exactly(lambda: load(mix, **options), lambda x: x.tolist(), steps=3, after=1)
