"""What a worker gets of an array that is mapped from a file."""

import mmap
import os

import numpy as np
import psutil
import pytest

import hostglobal as hg
from hostglobal.loader.workers import ipc
from tests.helpers import make_mesh


def stored_and_loaded(value, meanwhile=lambda: None):
    """What a worker gets of `value`, and how many bytes were copied for it."""
    stored = ipc.Stored(value)
    meanwhile()
    return ipc.load(os.dup(stored.file.fileno()), stored.sizes), sum(stored.sizes)


def mapped_range(path, mode="r", first=0):
    np.save(path, np.arange(first, first + 100_000).reshape(-1, 100))
    return np.load(path, mmap_mode=mode)


VIEWS = {
    "whole": lambda x: x,
    "slice": lambda x: x[300:900],
    "strided and reversed": lambda x: x[::-2, 5::3],
    "transposed": lambda x: x[1:].T,
    "plain array": lambda x: np.asarray(x[7:]),
    "column": lambda x: x.view([("a", "i4"), ("b", "i4")])["a"],
    "records": lambda x: x.view([("a", "i8")]).view(np.recarray),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel()[9:], 3),
    "through a buffer": lambda x: np.frombuffer(x[3:].data, np.uint16),
    "far into the file": lambda x: np.memmap(x.filename, "i8", "r", 3 * mmap.PAGESIZE + 8)[1:],
}


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("kind", VIEWS)
def test_views_of_a_memmap_are_shared_unless_it_is_copy_on_write(tmp_path, kind, mode):
    mapped = mapped_range(tmp_path / "x.npy", mode)
    if mode != "r":
        mapped[500] = -1
    view = VIEWS[kind](mapped)
    found, copied = stored_and_loaded(view)
    np.testing.assert_array_equal(found, view, strict=True)
    assert type(found) is type(view)
    assert (copied < view.nbytes / 10) == (mode != "c" or kind == "far into the file")


def test_a_workers_edits_reach_neither_a_mapped_file_nor_its_host(tmp_path):
    mapped = mapped_range(tmp_path / "x.npy", "r+")
    (rows, same_rows), _ = stored_and_loaded([mapped[1:], mapped[1:]])
    rows[0, 0] = -1
    assert (same_rows[0, 0], mapped[1, 0], rows.filename) == (-1, 100, mapped.filename)


@pytest.mark.parametrize("kind", ["whole", "slice"])
@pytest.mark.parametrize("when", ["before pickling", "before a worker starts"])
@pytest.mark.parametrize("change", ["deleted", "replaced", "renamed"])
def test_a_memmap_keeps_its_contents_whatever_becomes_of_its_name(tmp_path, change, when, kind):
    path = tmp_path / "x.npy"
    view = VIEWS[kind](mapped_range(path))

    def change_file():
        if change == "renamed":
            path.rename(tmp_path / "y.npy")
        else:
            path.unlink()
        if change != "deleted":
            mapped_range(path, first=1)

    if when == "before pickling":
        change_file()
        found, _ = stored_and_loaded(view)
    else:
        found, _ = stored_and_loaded(view, change_file)
    np.testing.assert_array_equal(found, view)


def test_workers_map_the_files_of_a_source_and_a_transform(tmp_path):
    class Column:
        def __init__(self):
            self.values = mapped_range(tmp_path / "source.npy")[2:, 1]

        def __len__(self):
            return len(self.values)

        def __getitem__(self, index):
            return self.values[index]

    table = np.asarray(mapped_range(tmp_path / "table.npy")).ravel()[5:]

    def look_up(index, rng):
        return table[index], os.getpid()

    options = {"mesh": make_mesh(data=2), "batch_size": 8, "epochs": None}
    with hg.Loader(Column(), transform=look_up, workers=1, **options) as loader:
        values, pids = next(loader)
        paths = {each.path for each in psutil.Process(pids[0].item()).memory_maps()}
    assert values.tolist() == [206, 306, 406, 506, 606, 706, 806, 906]
    assert {str(tmp_path / "source.npy"), str(tmp_path / "table.npy")} <= paths
