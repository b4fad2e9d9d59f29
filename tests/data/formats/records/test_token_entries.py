"""What release 0.1 cached about a file of tokens in a bucket is still used."""

import shutil

import numpy as np

import hostglobal as hg
from hostglobal.data.formats.records import token_inspection
from hostglobal.io.storage.local import LocalFile
from tests.helpers import FIXTURES
from tests.io.cache.test_entries import freeze_stamps

FOLDER = FIXTURES / "remote_tokens_v1"


def test_a_frozen_entry_spares_the_inspection_of_its_file(cache_folder, monkeypatch):
    shutil.copytree(FOLDER / "cache", cache_folder)
    freeze_stamps(monkeypatch)
    monkeypatch.setattr(token_inspection, "_inspect", None)

    # A local file stands in, since a URL would have another port each time.
    def read_ranges(ranges):
        return [file.read([start], [size])[0] for file, start, size in ranges]

    with monkeypatch.context() as as_if_remote:
        as_if_remote.setattr(LocalFile, "is_remote", True)
        as_if_remote.setattr(token_inspection, "read_ranges", read_ranges)
        source = hg.sources.tokens(FOLDER / "data/a.bin", seq_len=8, dtype="uint16")
    tokens = np.fromfile(FOLDER / "data/a.bin", "<u2")
    assert source.read_batch(range(4))["inputs"].tolist() == tokens[:32].reshape(4, 8).tolist()
    assert len(source) == 4
