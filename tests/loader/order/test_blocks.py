"""The shuffle by blocks. The frozen values are part of what saved states mean."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hostglobal as hg
from hostglobal.loader.order.positions import BlockOrder
from tests import writers
from tests.helpers import FIXTURES, check_resumes_exactly, make_mesh, whole_of


def load(source, lanes=4, size=5, **options):
    defaults = {"mesh": make_mesh(data=2), "batch_size": 8, "shuffle": hg.Blocks(lanes, size)}
    return hg.Loader(source, **defaults | options)


def batches(loader, steps=None):
    return [whole_of(batch).tolist() for batch in itertools.islice(loader, steps)]


def test_the_order_is_frozen():
    assert batches(load(np.arange(38), epochs=None), 6)[::5] == [
        [31, 30, 35, 36, 17, 16, 9, 5],
        [15, 18, 27, 29, 31, 32, 2, 3],
    ]
    assert batches(load(np.arange(10**7), 2, 3000, epochs=None), 1) == [
        [7751560, 7749630, 7749916, 7750232, 7203516, 7203707, 7204244, 7203493]
    ]
    mix = hg.Mix({"a": np.arange(38), "b": np.arange(100, 200)}, weights={"a": 1, "b": 2})
    assert batches(load(mix, epochs=None), 1) == [[117, 25, 118, 111, 33, 174, 8, 187]]


@given(
    st.lists(st.integers(1, 9) | st.just(1100), min_size=1, max_size=12),
    st.sampled_from([1, 2, 8, 64]),
    st.integers(0, 3),
)
def test_the_lanes_laid_end_to_end_are_whole_blocks_in_a_new_order(sizes, lanes, epoch):
    count = sum(sizes)
    block_of = np.repeat(np.arange(len(sizes)), sizes)
    order = BlockOrder([np.array(sizes)], [7], lanes)
    indices = order.locate(np.arange(count) + epoch * count).indices
    line = np.concatenate([indices[lane::lanes] for lane in range(lanes)])
    assert sorted(line) == list(range(count))
    assert len([block for block, _ in itertools.groupby(block_of[line])]) == len(sizes)


@pytest.mark.parametrize("size", [6, 8, 20])
def test_a_batch_is_the_next_positions_sorted_by_their_lanes_bits_reversed(size):
    def drawn(example, rng):
        return np.array([example, int(rng.bit_generator.state["state"]["key"][1])])

    options = {"remainder": "pad", "with_valid": True, "transform": drawn, "epochs": 2}
    one_by_one = load(np.arange(37), batch_size=1, mesh=make_mesh(data=1), **options)
    stream = [batch[0].tolist() for batch, _ in one_by_one]
    assert [position for _, position in stream] == list(range(74))
    found = [
        np.asarray(b)[np.asarray(v)].tolist()
        for b, v in load(np.arange(37), batch_size=size, **options)
    ]
    assert found == [
        sorted(stream[start : start + size], key=lambda row: f"{row[1] % 37 % 4:02b}"[::-1])
        for start in range(0, 74, size)
    ]


def test_blocks_give_the_same_batches_on_any_topology_and_keep_a_host_to_its_lanes(
    run_hosts, tmp_path
):
    folder = writers.write(tmp_path / "data", "parquet", [64] * 4)

    def make():
        source = hg.sources.parquet(folder / "*.parquet", columns=["id"])
        return hg.Loader(source, batch_size=16, mesh=make_mesh(data=4), shuffle=hg.Blocks(16))

    def host():
        own = [hg.global_to_host_array(batch)["id"] for batch in make()]
        return np.ravel(own) // 8, [whole_of(batch["id"]).tolist() for batch in make()]

    expected = check_resumes_exactly(make, lambda x: x["id"].tolist(), steps=16, after=3)
    assert sorted(np.ravel(expected)) == list(range(256))
    for blocks, found in run_hosts(host, hosts=4):
        assert found == expected
        assert len(set(blocks)) == 8


def test_a_state_knows_the_lanes_and_the_blocks(tmp_path):
    def loader(rows, shuffle):
        writers.write_parquet(tmp_path / f"{rows}", range(32), row_group_size=rows)
        return load(hg.sources.parquet(tmp_path / f"{rows}", columns="id"), shuffle=shuffle)

    loader(8, True).set_state(loader(16, True).get_state())
    state = loader(8, hg.Blocks(2)).get_state()
    for other, words in [
        ((16, hg.Blocks(2)), "blocks' sizes"),
        ((8, hg.Blocks(4)), "lanes"),
        ((8, True), "lanes"),
    ]:
        with pytest.raises(hg.StateError, match=words):
            loader(*other).set_state(state)


def test_an_order_that_would_thrash_is_refused_and_the_advice_works(tmp_path, monkeypatch):
    source = writers.read(writers.write(tmp_path, "jsonl.gz", [8] * 32, size=4000), "jsonl.gz")
    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "300KiB")
    with pytest.raises(hg.ConfigError, match=r"needs 1.3\d* MiB.*300 KiB.*hg.Blocks"):
        load(source, shuffle=True)
    with pytest.raises(hg.ConfigError, match="fewer lanes"):
        load(source, lanes=16)
    loads = []
    real_load = source._dataset.blocks.decoded.load

    def counted_load(block):
        loads.append(block)
        return real_load(block)

    source._dataset.blocks.decoded.load = counted_load
    for shuffle in (hg.Blocks(4), False):
        ids = batches(load(source, shuffle=shuffle, transform=writers.id_of))
        assert sorted(np.ravel(ids)) == list(range(256))
        assert len(loads) <= 32
        loads.clear()
    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "lots")
    with pytest.raises(hg.ConfigError, match="such as 16GiB"):
        load(source)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hg.Blocks(100), "64 or 128"),
        (lambda: hg.Blocks(0), "lanes"),
        (lambda: hg.Blocks(4, size=0), "size"),
        (lambda: load(np.arange(8), size=None), r"no blocks of its own.*size=1000"),
    ],
)
def test_blocks_that_cannot_work_say_why(make, message):
    with pytest.raises(hg.ConfigError, match=message):
        make()


def test_a_stored_state_opens():
    frozen = json.loads((FIXTURES / "blocks_state_v2.json").read_text())
    with load(np.arange(38), epochs=None) as loader:
        loader.set_state(frozen["state"])
        assert next(loader).tolist() == frozen["next"]
