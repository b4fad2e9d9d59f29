"""Finding files, keeping few open, and noticing when they change."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.io.storage import listing
from tests.helpers import FIXTURES, drain, make_mesh
from tests.tfds_builder import prepare


def tokens(paths):
    return hg.sources.tokens(paths, seq_len=2, dtype="uint16")


def write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.asarray(values, np.uint16).tofile(path)
    return path


def opened(kind, folder):
    """A source of at least 8 examples, and one of its files."""
    if kind == "npy":
        np.save(folder / "x.npy", np.ones((8, 4096)))
        return hg.sources.arrays(folder), folder / "x.npy"
    if kind == "tfrecord":
        shutil.copytree(FIXTURES / "tfds/squares/1.0.0", folder / "1.0.0")
        return hg.sources.tfds(folder, split="train"), min(folder.glob("*/*-train.*"))
    if kind == "array_record":
        path = prepare(folder, {"x": np.int64}, lambda i: {"x": i}).data_path
        return hg.sources.tfds(path, split="train"), min(path.glob("*-of-*"))
    for i in range(1 if kind == "tokens" else 8):
        write(folder / f"{i}.bin", range(1, 20000 if kind == "tokens" else 4))
    return tokens(folder / "*.bin"), folder / "0.bin"


def replace(path):
    path.with_name("new").write_bytes(path.read_bytes()[::-1])
    path.with_name("new").replace(path)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(2))


@pytest.mark.parametrize("kind", ["tokens", "many tokens", "npy", "tfrecord", "array_record"])
@pytest.mark.parametrize("change", [replace, overwrite, lambda p: os.truncate(p, 2), os.unlink])
def test_a_file_that_changes_while_a_run_reads_it_is_named(tmp_path, kind, change):
    source, path = opened(kind, tmp_path)
    options = {"mesh": make_mesh(data=2), "partition": "host", "epochs": None, "prefetch": 0}
    loader = hg.Loader(source, batch_size=len(source) // 2 * 2, **options)
    next(loader)
    change(path)
    steps, error = drain(loader.__next__() for _ in range(3))
    assert (steps, type(error)) == ([], hg.SourceError)
    assert f"{path} has changed" in str(error)


@pytest.mark.parametrize("link", [lambda a, b: b.symlink_to(a), lambda a, b: b.hardlink_to(a)])
def test_a_file_that_a_link_leads_to_again_is_not_read_twice(tmp_path, link):
    link(write(tmp_path / "v2/a.bin", range(5)), tmp_path / "v2/b.bin")
    with pytest.raises(hg.SourceError, match=r"a.bin twice, once through a link as .*b.bin"):
        tokens(tmp_path / "v2/*.bin")


def test_a_linked_folder_is_not_read_twice(tmp_path):
    write(tmp_path / "v2/a.bin", range(5))
    (tmp_path / "latest").symlink_to("v2")
    with pytest.raises(hg.SourceError, match="twice"):
        tokens(tmp_path / "**/*.bin")
    assert len(tokens(tmp_path / "latest/*.bin")) == 2


@pytest.mark.parametrize("given", ["data", "data/*.bin", ".//data/./{0..2}.bin"])
def test_listing_takes_one_stat_of_each_file_by_its_plain_absolute_path(
    tmp_path, monkeypatch, given
):
    paths = [str(write(tmp_path / f"data/{i}.bin", range(5))) for i in range(3)]
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(os, "stat", wraps=os.stat) as stat:
        files = listing.find(given)
    looked_up = [os.fspath(call.args[0]) for call in stat.call_args_list]
    assert [path for path in looked_up if path in paths] == paths
    assert [file.stamp.location for file in files] == paths


def test_brackets_in_a_name_never_lead_to_another_file(tmp_path):
    for name, value in {"t1.bin": 1, "t2.bin": 2, "run1/a.bin": 3, "run[1]/a.bin": 4}.items():
        write(tmp_path / name, [value] * 3)
    with pytest.raises(hg.SourceError, match=r"t\[1\].bin is missing"):
        tokens(tmp_path / "t[1].bin")
    assert [x["inputs"][0] for x in tokens(tmp_path / "t[1-2].bin")] == [1, 2]
    assert [x["inputs"][0] for x in tokens(tmp_path / "run[1]/*.bin")] == [4]


@pytest.mark.parametrize(
    "opener", [tokens, hg.sources.arrays, lambda p: hg.sources.tfds(p, split="a")]
)
def test_a_nul_in_a_path_is_named(opener):
    with pytest.raises(hg.SourceError, match=r"a\\x00b has a NUL"):
        opener("a\0b")


def test_all_sources_share_one_limit_on_open_files(tmp_path):
    for i in range(1200):
        write(tmp_path / f"{i % 10}/{i:04}.bin", [i] * 19)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import jax, numpy as np, hostglobal as hg
paths = {str(i): f"{sys.argv[1]}/{i}/*.bin" for i in range(10)}
mix = hg.Mix({k: hg.sources.tokens(v, seq_len=2, dtype="uint16") for k, v in paths.items()})
for size in (1080, 10800):  # a few rows of each file, and then all of them
    options = dict(mesh=jax.make_mesh((1,), ("data",)), epochs=None, shuffle=True)
    with hg.Loader(mix, batch_size=size, **options) as loader:
        rows = np.concatenate([next(loader)["inputs"][:, 0] for _ in range(10800 // size)])
    assert np.bincount(rows).tolist() == [9] * 1200
spare = [open(sys.executable, "rb") for _ in range(400)]
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)


def test_a_source_that_is_dropped_closes_its_files(tmp_path):
    def open_here():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return [link for link in links if link.startswith(str(tmp_path))]

    source = tokens(write(tmp_path / "a.bin", range(100)))
    source.read_batch([0])
    assert open_here()
    del source
    assert not open_here()
