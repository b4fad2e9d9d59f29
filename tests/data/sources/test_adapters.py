"""Other libraries' objects as sources."""

import pickle

import cloudpickle
import datasets
import grain
import jax.numpy as jnp
import numpy as np
import pandas
import polars
import pyarrow
import pytest

import hostglobal as hg
from tests.helpers import make_mesh
from tests.release.streams import Pair


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=2), "batch_size": 4} | options)


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


@pytest.mark.parametrize("cut", [np.s_[:32], np.s_[8:], np.s_[::2]])
def test_a_grain_split_of_a_shuffle_never_takes_in_held_out_rows(cut):
    split = grain.MapDataset.range(40).shuffle(1)[cut]
    repeated = [(split, 3), (split.map(int), None), (split.repeat(2), 1), (split.repeat(), None)]
    for source, epochs in [*repeated, (hg.Mix({"a": split}), None)]:
        with pytest.raises(hg.SourceError, match=r"sliced after a shuffle.*MapDataset.source"):
            load(source, epochs=epochs)
    assert values(load(split)) == list(split)
    assert values(load(grain.MapDataset.source(split), epochs=3)) == list(split) * 3
    assert values(load(split.repeat(2, reseed_each_epoch=False))) == list(split) * 2
    before = grain.MapDataset.range(40)[cut].shuffle(1)
    assert sorted(values(load(before, epochs=2))) == sorted([*range(40)[cut]] * 2)


@pytest.mark.parametrize("then", [lambda x: x.batch(16), lambda x: x.batch(16)[::2].map(abs)])
def test_an_infinite_grain_dataset_is_known_whatever_follows(then):
    source = then(grain.MapDataset.range(5).repeat())
    loader = load(source, batch_size=6)
    assert next(loader).tolist() == [source[i].tolist() for i in range(6)]
    with pytest.raises(TypeError, match="never ends"):
        len(loader)
    with pytest.raises(hg.SourceError, match="infinite"):
        load(source, shuffle=True)


def test_a_dataset_with_splits_says_to_choose_one():
    split = datasets.Dataset.from_dict({"x": [1, 2, 3, 4]})
    with pytest.raises(hg.SourceError, match=r"choose a split, as in dataset\['train'\]"):
        load(datasets.DatasetDict({"train": split, "test": split}))


def test_a_pyarrow_table_gives_numpy_text_and_nulls():
    columns = {
        "label": pyarrow.array([1, 2, 3, 4], pyarrow.uint8()),
        "ids": pyarrow.array([[1, 2], [3, 4], [5, 6], [7, 8]], pyarrow.list_(pyarrow.int16())),
        "grid": [[[i, i], [i, i]] for i in range(4)],
        "text": ["a", None, "c", "d"],
        "ragged": [[1], None, [], [2, None]],
        "nested": [{"score": i / 2} for i in range(4)],
    }
    table = pyarrow.table(columns)
    chunked = pyarrow.concat_tables([table[:1], table[:0], table[1:]])
    (batch,) = load(chunked, partition={"*": "full", "text": "host", "ragged": "host"})
    assert (batch["label"].dtype, batch["ids"].dtype) == (np.uint8, np.int16)
    for key in ("label", "ids", "grid"):
        assert batch[key].tolist() == table[key].to_pylist()
    assert batch["nested"]["score"].tolist() == [0, 0.5, 1, 1.5]
    assert list(batch["text"].value) == columns["text"]
    assert [x if x is None else list(x) for x in batch["ragged"].value] == columns["ragged"]


def test_a_data_frames_rows_are_examples_whatever_its_labels():
    frame = pandas.DataFrame(np.arange(16).reshape(4, 4), index=[3, 2, 1, 0])
    assert next(load(frame))[1].tolist() == [1, 5, 9, 13]


def test_a_null_in_a_data_frame_does_not_make_floats_of_its_integers():
    frame = pandas.DataFrame({"x": pandas.array([1, None, 2**60 + 1, 4], dtype="Int64")})
    assert list(next(load(frame, partition="host"))["x"].value) == [1, None, 2**60 + 1, 4]
    with pytest.raises(hg.HostGlobalError, match='"host"'):
        next(load(frame))


@pytest.mark.parametrize(
    "source",
    [(jnp.arange(8), jnp.arange(8)), (np.arange(8), [*range(8)]), Pair(np.ones(8), np.ones(8))],
)
def test_a_tuple_that_may_be_columns_is_not_taken_for_two_examples(source):
    with pytest.raises(hg.SourceError, match="columns as a dict"):
        load(source, epochs=2)


def test_the_read_function_can_be_sent_to_another_process(tmp_path):
    np.arange(17, dtype=np.uint16).tofile(tmp_path / "t.bin")
    np.save(tmp_path / "inputs.npy", np.full((4, 2), 100))
    parts = {
        "tokens": hg.sources.tokens(tmp_path / "t.bin", seq_len=2, dtype="uint16"),
        "npy": hg.sources.arrays(tmp_path / "inputs.npy"),
        "list": [{"inputs": [7, 7]}],
    }
    loader = load(hg.Mix(parts), epochs=None, transform=lambda x, rng: np.int32(x["inputs"]))
    expected, feed = next(loader).tolist(), loader._feed
    read = pickle.loads(cloudpickle.dumps(feed.reader))
    assert read(loader._spec.order.locate(np.arange(4))).batch.tolist() == expected


def test_a_series_is_read_by_position_whatever_its_labels():
    frame = pandas.DataFrame({"x": range(6), "record": [{"y": i} for i in range(6)]})
    for order in ([5, 2, 1, 3, 0, 4], [1, 3, 4, 5]):
        rows = frame.iloc[order]
        for column in (rows.x, rows.index, rows.x.astype("Int64").array):
            assert list(hg.sources.of(column)) == order
        zipped = hg.sources.zip([rows[["x"]], rows.record])
        assert list(zipped) == [{"x": i, "y": i} for i in order]
        assert values(load(rows.x, batch_size=2)) == order
        assert [row["x"] for row in hg.sources.of({"x": rows.x})] == order


def test_a_state_that_read_a_series_by_label_fits_only_if_those_were_the_positions():
    part = {"name": None, "length": 8, "outline": None, "sample": None}
    stages = [{"start": 0, "weights": None}]
    fingerprint = {"seed": 0, "shuffle": True, "stages": stages, "parts": [part]}
    released = {"version": 3, "position": 4, "fingerprint": fingerprint}

    loader = load(pandas.Series(range(8)), shuffle=True)
    loader.set_state(released)
    assert values(loader) == values(load(np.arange(8), shuffle=True))[4:]
    with pytest.raises(hg.StateError, match="changed-data"):
        load(pandas.Series(range(8))[::-1], shuffle=True).set_state(released)


def test_series_whose_labels_are_in_different_orders_are_not_paired_by_guess():
    x = pandas.Series([10, 11, 12])
    with pytest.raises(hg.SourceError, match="'x' and 'y' have the same labels.*reset_index"):
        hg.sources.of({"x": x, "y": x[::-1]})
    assert hg.sources.of({"x": x, "y": x[::-1].reset_index(drop=True)})[0] == {"x": 10, "y": 12}
    assert hg.sources.of(pandas.DataFrame({"x": x, "y": x[::-1]}))[0] == {"x": 10, "y": 10}
    assert hg.sources.of({"x": x[1:], "y": pandas.Series([0, 1])})[0] == {"x": 11, "y": 0}


@pytest.mark.parametrize(
    "make",
    [
        lambda values: pandas.Series(pandas.array(values)),
        lambda values: pandas.arrays.ArrowExtensionArray(pyarrow.array(values)),
        lambda values: pyarrow.chunked_array([values]),
        polars.Series,
    ],
)
def test_a_series_keeps_its_nulls_and_its_integers(make):
    for column in ([2**60 + 1, None], ["a", None], [True, None]):
        series = make(column)
        assert [row["x"] for row in hg.sources.of({"x": series})] == column
        assert list(hg.sources.of(series[:1])) == column[:1]
        with pytest.raises(hg.SourceError, match="a null at position 1"):
            hg.sources.of(series)
        with pytest.raises(hg.SourceError, match="columns as a dict"):
            hg.sources.of((series, series))


def test_the_rows_of_a_polars_frame_are_examples():
    rows = [{"x": 1, "meta": {"lang": "en"}}, {"x": None, "meta": {"lang": "de"}}]
    frame = polars.DataFrame(rows)
    assert list(hg.sources.of(frame)) == rows
    assert list(hg.sources.of({"x": frame["x"], "meta": frame["meta"]})) == rows
