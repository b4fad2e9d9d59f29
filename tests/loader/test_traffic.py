"""The bytes that `stats` says a host has fetched and used, against counts made from the files."""

import gzip
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import feather, parquet

import hostglobal as hg
from hostglobal.io.cache.index import ROW
from tests.helpers import make_mesh

ROWS = 1600
BLOCK = 50


def table():
    noise = np.random.default_rng(0).random((2, ROWS))
    return pyarrow.table({"id": np.arange(ROWS), "x": noise[0], "unread": noise[1]})


def write_parquet(path):
    """Gives the stored bytes of `id` and `x` in each row group, and those of the footer."""
    parquet.write_table(table(), path, row_group_size=BLOCK)
    metadata = parquet.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    sizes = [sum(group.column(i).total_compressed_size for i in (0, 1)) for group in groups]
    return sizes, metadata.serialized_size + 8


def open_parquet(path):
    return hg.sources.parquet(path, columns=["id", "x"])


def load(source, **options):
    # With no samples to take, the blocks of its steps are all that it reads.
    return hg.Loader(source, batch_size=8, mesh=make_mesh(), check="shapes", **options)


def traffic_of(loader):
    list(loader)
    return loader.stats.fetched_bytes, loader.stats.used_bytes


def test_a_host_fetches_only_the_wanted_columns_and_uses_them_once(tmp_path):
    sizes, footer = write_parquet(tmp_path / "a.parquet")
    source = open_parquet(tmp_path / "a.parquet")
    fetched, used = traffic_of(load(source, shuffle=True, epochs=2))
    assert fetched == used
    assert sum(sizes) <= fetched <= sum(sizes) + footer

    # Its blocks are still in memory.
    assert traffic_of(load(source)) == (0, 0)


def test_compressed_files_count_as_they_are_stored_and_with_their_index(tmp_path):
    lines = "".join(json.dumps({"id": i}) + "\n" for i in range(80))
    paths = [tmp_path / f"{name}.jsonl.gz" for name in "ab"]
    for path in paths:
        path.write_bytes(gzip.compress(lines.encode()))
    stored = sum(path.stat().st_size + 80 * ROW.size for path in paths)
    assert traffic_of(load(hg.sources.jsonl(paths))) == (stored, stored)


def test_an_arrow_file_is_counted(tmp_path):
    feather.write_feather(table(), tmp_path / "a.arrow", compression="uncompressed")
    fetched, _ = traffic_of(load(hg.sources.arrow(tmp_path / "a.arrow")))
    assert fetched == pytest.approx((tmp_path / "a.arrow").stat().st_size, rel=0.05)


def test_nothing_is_known_of_a_source_without_blocks():
    assert traffic_of(load(np.arange(16))) == (None, None)


def test_blocks_that_are_read_ahead_or_still_in_use_are_no_waste(tmp_path):
    write_parquet(tmp_path / "a.parquet")
    loader = load(open_parquet(tmp_path / "a.parquet"), shuffle=hg.Blocks(8), prefetch=0)
    for _ in range(10):
        next(loader)
    fetched, used, ahead, _ = loader._feed.traffic()
    assert fetched > 4 * used  # each of 8 lanes has had 10 rows of its 50
    assert fetched - ahead == pytest.approx(used, rel=0.5)  # a load may end between two counts


def test_two_hosts_that_share_a_lane_each_fetch_twice_what_they_use(run_hosts, tmp_path):
    sizes, footer = write_parquet(tmp_path / "a.parquet")

    def host():
        shuffles = (hg.Blocks(lanes=1), hg.Blocks(lanes=2))
        loaders = [load(open_parquet(tmp_path / "a.parquet"), shuffle=each) for each in shuffles]
        for loader in loaders:
            list(loader)
        return [loader._feed.traffic() for loader in loaders]

    one_lane, two_lanes = zip(*run_hosts(host))
    for fetched, used, ahead, _ in one_lane:
        assert sum(sizes) <= fetched <= sum(sizes) + footer
        assert used == pytest.approx(fetched / 2, rel=0.05)
        assert ahead == 0

    # With a lane for each host, every block goes to one of them.
    assert all(traffic.fetched_bytes == traffic.used_bytes for traffic in two_lanes)
    in_all = sum(traffic.fetched_bytes for traffic in two_lanes)
    assert sum(sizes) <= in_all <= sum(sizes) + 2 * footer
