"""Sources and transforms that reuse or edit what they are given."""

import array
import collections
import copy
import dataclasses
import pickle
import threading
import time
import types

import numpy as np
import pytest
from PIL import Image

import hostglobal as hg
from tests.helpers import make_mesh, whole_of


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=2), "batch_size": 4} | options)


def into_one_buffer(pause=0.0):
    buffer = np.zeros((), np.int32)

    def transform(example, rng=None):
        buffer[...] = example
        time.sleep(pause)  # so that another thread writes meanwhile
        return {"x": buffer}

    return transform


def test_a_transform_may_return_the_same_buffer_each_time(run_hosts):
    def batch():
        return whole_of(next(load(range(4), transform=into_one_buffer()))["x"]).tolist()

    assert [batch(), *run_hosts(batch)] == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("where", ["transform", "source"])
def test_threads_that_would_share_one_buffer_across_batches_take_turns(where):
    class Source(list):
        __getitem__ = staticmethod(into_one_buffer(0.02))

    source, transform = (
        (Source(range(4)), None) if where == "source" else (range(4), Source.__getitem__)
    )
    options = {"mesh": make_mesh(data=1), "batch_size": 1, "read_threads": 2}
    assert [x["x"].item() for x in load(source, transform=transform, **options)] == [0, 1, 2, 3]


@pytest.mark.parametrize("where", ["transform", "source"])
def test_threads_that_would_share_one_buffer_take_turns(where, caplog):
    class Source(list):
        __getitem__ = staticmethod(into_one_buffer(0.01))

    source, transform = (
        (Source(range(8)), None) if where == "source" else (range(8), Source.__getitem__)
    )
    loader = load(source, transform=transform, read_threads=2)
    assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "read_threads=1" in caplog.text


def test_no_batch_is_made_in_a_buffer_that_a_stuck_thread_may_yet_write_to():
    write, is_stuck, release = into_one_buffer(), threading.Event(), threading.Event()

    def transform(example, rng):
        if example == 4:
            is_stuck.set()
            release.wait()
        elif example == 0:
            is_stuck.wait(10)
        return write(example)

    # The allow name keeps the constructor from trying the transform.
    with load(
        range(8), transform=transform, read_threads=2, timeout=0.5, allow="random-transform"
    ) as loader:
        with pytest.raises(hg.HostTimeoutError, match="step 0"):
            next(loader)
        release.set()


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    box: list


class Record:
    """It points back at its dataset, as records often do."""

    def __init__(self, box, dataset):
        self.box, self.dataset = box, dataset


class ByAttribute(dict):
    __getattr__ = dict.__getitem__

    def __reduce_ex__(self, _):
        return ByAttribute, (dict(self),)


def in_objects(value):
    column = np.empty(4, object)
    column[:] = [copy.deepcopy(value) for _ in column]
    return column


def records():
    dataset = []
    dataset += [Record([[0]], dataset) for _ in range(4)]
    return dataset


@pytest.mark.parametrize(
    ("source", "reach"),
    [
        ([{"box": [[0, 0]]} for _ in range(4)], lambda x: x["box"][0]),
        ([{"box": [1, [0]]} for _ in range(4)], lambda x: x["box"][1]),
        ([collections.OrderedDict(box=([0],))] * 4, lambda x: x["box"][0]),
        ([collections.UserDict(box=[0])] * 4, lambda x: x["box"]),
        ([bytearray(1)] * 4, lambda x: x),
        ([collections.deque([[0]])] * 4, lambda x: x[0]),
        ([array.array("i", [0])] * 4, lambda x: x),
        ([ByAttribute(box=[0])] * 4, lambda x: x.box),
        ([types.SimpleNamespace(box=np.zeros(1, int))] * 4, lambda x: x.box),
        ([Frozen([[0]])] * 4, lambda x: x.box[0]),
        (records(), lambda x: x.box[0]),
        ({"box": [[[0]] * (i + 1) for i in range(4)]}, lambda x: x["box"][0]),
        ({"box": [np.zeros(i + 1, int) for i in range(4)]}, lambda x: x["box"]),
        ({"box": in_objects({"at": [0]})}, lambda x: x["box"]["at"]),
    ],
)
def test_an_edit_at_any_depth_never_reaches_the_source(source, reach):
    def add_ten(example, rng):
        reach(example)[0] += 10
        return reach(example)[0]

    before = pickle.dumps(source)
    assert [b.tolist() for b in load(source, transform=add_ten, epochs=3)] == [[10] * 4] * 3
    assert pickle.dumps(source) == before


def test_a_label_that_only_equals_itself_is_not_copied():
    class Label:
        def __init__(self, name):
            self.name, self.synonyms = name, [name]

    cat, dog = Label("cat"), Label("dog")
    (batch,) = load([{"y": cat}, {"y": dog}] * 2, transform=lambda x, _: int(x["y"] == dog))
    assert batch.tolist() == [0, 1, 0, 1]


def test_threads_that_would_share_one_dict_take_turns():
    def transform(example, rng):
        result["x"] = [example]
        time.sleep(0.01)
        return result

    result = {}
    assert next(load(range(4), transform=transform, read_threads=2))["x"].tolist() == [
        [0],
        [1],
        [2],
        [3],
    ]


def test_an_image_edited_in_place_stays_as_it_was():
    def brighten(image, rng):
        image.putpixel((0, 0), image.getpixel((0, 0)) + 10)
        return np.asarray(image)

    images = load([Image.new("L", (1, 1))] * 4, transform=brighten, epochs=2)
    assert [int(batch.sum()) for batch in images] == [40, 40]


def test_what_a_batch_has_on_the_host_is_not_the_sources():
    source = [{"x": i, "tags": [["a"]] * (i + 1)} for i in range(4)]
    loader = load(source, partition={"x": "full", "tags": "host"}, epochs=2, prefetch=0)
    next(loader)["tags"].value[0][0][0] = "edited"
    assert next(loader)["tags"].value[0] == [["a"]]


def test_read_threads_change_no_batch_of_a_mix_whose_part_reuses_its_buffer():
    class Batched(list):
        buffer = np.zeros((8, 1), int)

        def read_batch(self, indices):
            self.buffer[: len(indices), 0] = indices
            time.sleep(0.005)
            return self.buffer[: len(indices)]

    def batches(threads):
        mix = hg.Mix({"a": Batched(range(40)), "b": [np.array([100 + i]) for i in range(40)]})
        with load(mix, batch_size=8, epochs=None, read_threads=threads) as loader:
            return [next(loader).ravel().tolist() for _ in range(4)]

    assert batches(2) == batches(1)
    assert batches(2)[0] == [0, 100, 1, 101, 2, 102, 3, 103]
