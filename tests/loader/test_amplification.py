"""The warning that several hosts will fetch the same blocks."""

import json
import re

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.config.objects import spec_of
from tests.helpers import logged, make_mesh

HOSTS = 16


def write(path, rows, block):
    parquet.write_table(pyarrow.table({"id": np.arange(rows)}), path, row_group_size=block)
    return {"kind": "parquet", "paths": str(path)}


def explain(folder, weights, lanes, size, block):
    """The warnings for 16 hosts, and how many of them read a block in fact."""
    parts = {n: write(folder / f"{n}.parquet", w * 6410, block) for n, w in weights.items()}
    source = {"kind": "mix", "sources": parts, "weights": weights} if "b" in parts else parts["a"]
    keys = {"source": source, "shuffle": {"lanes": lanes}, "batch_size": size, "epochs": None}
    (path := folder / "run.yaml").write_text(json.dumps(keys))
    with logged() as lines:
        assert main(["explain", str(path), "--hosts", str(HOSTS)]) == 0
    spec, hosts = spec_of(hg.load_config(path)), {}
    for step in range(sum(len(part.reader) for part in spec.parts) // size):
        _, parts, _, indices = spec.locate(step)
        for row, read in enumerate(zip(parts.tolist(), (indices // block).tolist())):
            hosts.setdefault(read, set()).add(row * HOSTS // size)
    return lines, np.mean([len(each) for each in hosts.values()])


@pytest.mark.parametrize(
    ("weights", "lanes", "block"), [({"a": 7}, 4, 50), ({"a": 7, "b": 3}, 64, 400)]
)
def test_following_the_advice_on_shared_blocks_mends_it(tmp_path, weights, lanes, block):
    (line,), times = explain(tmp_path, weights, lanes, 1024, block)
    assert float(re.search(r"about ([\d.]+) times", line)[1]) == pytest.approx(times, rel=0.3)
    assert times > 1.5

    def advised(pattern, default=None):
        found = re.search(pattern, line.partition("For a new run")[2])
        return int(found[1]) if found else default

    lanes, size = advised(r"lanes=(\d+)"), advised(r"batch_size=(\d+)", 1024)
    block //= advised(r"(\d+) times smaller", 1)
    lines, times = explain(tmp_path, weights, lanes, size, block)
    assert not lines
    assert times <= 1.25


def test_a_loader_warns_of_too_few_lanes_unless_its_hosts_are_replicas(run_hosts, tmp_path):
    def warnings(source, lanes, **options):
        with logged() as lines:
            shuffle = hg.Blocks(lanes, size=50)
            next(hg.Loader(source, batch_size=8, mesh=make_mesh(), shuffle=shuffle, **options))
        return lines

    def host():
        source = hg.sources.parquet(tmp_path / "a.parquet")
        assert not warnings(source, 8)
        assert not warnings(source, 1, partition="replicated")
        assert not warnings(np.arange(1600), 1)
        return warnings(source, 1)

    write(tmp_path / "a.parquet", 1600, 50)
    for (line,) in run_hosts(host):
        assert re.search(r"2 hosts will fetch about 2.0 times.*use Blocks\(lanes=2\)", line)
