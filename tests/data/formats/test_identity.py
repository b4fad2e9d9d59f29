"""A source of files takes its digests once, however many views ask for them."""

import shutil

import numpy as np
import pytest

import hostglobal as hg
from tests import writers
from tests.helpers import FIXTURES


def tokens(folder):
    return writers.read(writers.write(folder, "u16"), "u16")


def arrays(folder):
    np.save(folder / "x.npy", np.arange(8))
    return hg.sources.arrays(folder)


def images(folder):
    for name in ("cat", "dog"):
        (folder / name).mkdir()
        (folder / name / "0.jpg").write_bytes(writers.jpeg("red"))
    return hg.sources.images(folder)


def tfds(folder):
    shutil.copytree(FIXTURES / "tfds/squares", folder, dirs_exist_ok=True)
    return hg.sources.tfds(folder, split="train")


@pytest.mark.parametrize("open_source", [tokens, arrays, images, tfds])
def test_a_view_does_not_sample_the_files_again(tmp_path, open_source):
    folder = tmp_path / "data"
    folder.mkdir()
    source = open_source(folder)
    sample = source.fingerprint.sample

    shutil.rmtree(folder)  # so that any read would fail
    assert source[1:].fingerprint.sample == sample


def test_arrays_in_memory_are_sampled_again_since_they_may_have_been_written_to():
    values = np.arange(8)
    source = hg.sources.of({"x": values})
    sample = source.fingerprint.sample

    values[2] = 100
    assert source[1:].fingerprint.sample != sample
