"""`Lazy` by itself, held against numpy."""

import copy
import pickle

import h5py
import netCDF4
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import hostglobal as hg
from tests.data.lazy.arrays import Counted

VALUES = np.arange(4 * 5 * 6, dtype=np.int32).reshape(4, 5, 6)


def indices_for(shape):
    basic = arrays.basic_indices(shape, allow_newaxis=True)
    dims = [dim for dim, size in enumerate(shape) if size]
    if not dims:
        return basic

    def listed(dim):
        picks = st.lists(st.integers(-shape[dim], shape[dim] - 1), min_size=1, max_size=4)
        return st.tuples(*(st.slices(size) for size in shape[:dim]), picks)

    return basic | st.sampled_from(dims).flatmap(listed)


@settings(max_examples=300)
@given(st.data())
def test_slices_of_slices_read_nothing_and_then_only_their_own_values(data):
    stored = Counted(VALUES)
    lazy = hg.Lazy(stored)
    eager = VALUES
    for _ in range(3):
        index = data.draw(indices_for(eager.shape))
        lazy = lazy[index]
        eager = eager[index]
        assert (type(lazy), lazy.shape, lazy.dtype) == (hg.Lazy, eager.shape, eager.dtype)
    assert not stored.reads
    np.testing.assert_array_equal(np.asarray(lazy), eager, strict=True)
    assert stored.values_read == len(np.unique(eager))


@pytest.mark.parametrize(
    "index",
    [VALUES > 50, (0, slice(None), [1, 2]), ([0, 1], [2, 3]), np.array([[0], [1]]), [], True],
    ids=["mask", "moved", "paired", "nested", "empty", "true"],
)
def test_any_other_index_means_what_it_does_to_numpy(index):
    np.testing.assert_array_equal(hg.Lazy(VALUES)[index], VALUES[index], strict=True)


@pytest.mark.parametrize("index", [4, -5, (0, 5), [0, 4], (0, 0, 0, 0), (..., ...), 1.5])
def test_an_index_that_numpy_refuses_is_refused(index):
    with pytest.raises(IndexError):
        hg.Lazy(VALUES)[index]


def test_arithmetic_and_methods_give_arrays():
    lazy = hg.Lazy(VALUES)
    for function in (
        lambda x: (x - 1) / 2,
        lambda x: VALUES * x,
        lambda x: np.sqrt(x),
        lambda x: x.astype(np.float16).mean(axis=0),
        lambda x: np.stack([x, x], -1),
        lambda x: np.where(x > 9, x, 0).T,
        lambda x: np.asarray(int(x[1, 2, 3]) + float(x[0, 0, 1])),
    ):
        np.testing.assert_array_equal(function(lazy), function(VALUES), strict=True)

    lazy += 1
    assert type(lazy) is np.ndarray
    assert (lazy[0, 0, 0], VALUES[0, 0, 0]) == (1, 0)


def test_an_edit_that_would_be_lost_raises():
    lazy = hg.Lazy(VALUES)
    with pytest.raises(TypeError, match="np.asarray"):
        lazy[0] = 1
    with pytest.raises(TypeError, match="np.asarray"):
        lazy[0] += 1
    with pytest.raises(AttributeError, match="np.asarray"):
        lazy.fill(0)


def test_a_copy_shares_what_it_wraps_and_a_pickle_has_its_slice():
    stored = Counted(VALUES)
    np.asarray(copy.deepcopy({"x": hg.Lazy(stored)[1]})["x"])
    assert stored.values_read == 30
    unpickled = pickle.loads(pickle.dumps(hg.Lazy(stored)[[2, 0], ::-1]))
    np.testing.assert_array_equal(unpickled, VALUES[[2, 0], ::-1])


def test_it_wraps_the_arrays_of_real_libraries(tmp_path):
    in_zarr = zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(1, 2, 6))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        in_hdf5 = file.create_dataset("x", data=VALUES.astype(">i4"))
        for array in (in_zarr, in_hdf5, tensorstore.array(VALUES)):
            np.testing.assert_array_equal(hg.Lazy(array)[::-2, 1:, 3], VALUES[::-2, 1:, 3])
    # This one's indices start at 2.
    np.testing.assert_array_equal(hg.Lazy(tensorstore.array(VALUES)[2:])[0], VALUES[2])


def test_an_array_that_gives_other_values_than_it_states_is_refused(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 3)
        scaled = file.createVariable("scaled", "i2", ["t"])
        scaled.scale_factor = 0.5
        scaled[:] = [0.5, 1.0, 1.5]
        with pytest.raises(hg.SourceError, match=r"gave float64\[3\].* make int16\[3\]"):
            np.asarray(hg.Lazy(scaled))

        holed = file.createVariable("holed", "f4", ["t"])
        holed[:2] = [1, 2]
        assert np.asarray(hg.Lazy(holed)[:2]).tolist() == [1, 2]
        with pytest.raises(hg.SourceError, match="masked"):
            np.asarray(hg.Lazy(holed))

    shrunk = Counted(VALUES)
    shrunk.values = VALUES[:1]
    with pytest.raises(hg.SourceError, match=r"gave int32\[1, 5, 6\]"):
        np.asarray(hg.Lazy(shrunk))
    with pytest.raises(hg.SourceError, match="was given a list"):
        hg.Lazy([1, 2])


def test_views_keep_it_lazy_and_a_window_is_one_read():
    stored = Counted(VALUES)
    source = hg.sources.of({"x": hg.Lazy(stored), "run": np.array([0, 1, 1, 1])})
    windows = hg.sources.concat([source, source]).filter([("run", "==", 1)])[:3].windows(2)
    stored.reads.clear()
    window = windows[1]["x"][:, 1:3]
    batch = source.read_batch([3, 0])["x"]
    assert not stored.reads

    np.testing.assert_array_equal(window, VALUES[2:4, 1:3])
    assert stored.reads == [(slice(2, 4), slice(1, 3), slice(0, 6))]
    np.testing.assert_array_equal(batch, VALUES[[3, 0]])


def test_a_column_of_it_can_be_filtered_and_looked_at():
    source = hg.sources.of({"x": hg.Lazy(VALUES), "score": hg.Lazy(np.array([3, 1, 4, 1]))})
    kept = source.filter([("score", ">", 2)])
    assert kept.column("score").tolist() == [3, 4]
    np.testing.assert_array_equal(kept.column("x"), VALUES[[0, 2]])
    one_by_one = hg.sources.of([source[index] for index in range(4)])
    assert len(one_by_one.filter([("score", "==", 1)])) == 2


@pytest.mark.parametrize("form", [lambda lazy: {"x": lazy}, list], ids=["columns", "examples"])
def test_a_fingerprint_takes_few_values_and_tells_data_apart(form):
    values = np.arange(100 * 64 * 64).reshape(100, 64, 64)
    stored = Counted(values)
    fingerprint = hg.sources.of(form(hg.Lazy(stored))).fingerprint
    assert stored.values_read < 64 * 64 / 4
    assert fingerprint == hg.sources.of(form(hg.Lazy(values.copy()))).fingerprint
    assert fingerprint != hg.sources.of(form(hg.Lazy(values + 1))).fingerprint
