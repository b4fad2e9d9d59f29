"""`hg.sources.results`, and zipping it with the source that it was computed from."""

import pickle
import shutil

import jax
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from tests.helpers import FIXTURES, make_mesh

COUNT = 22


def write_numbers(path, numbers=range(COUNT)):
    parquet.write_table(pyarrow.table({"x": np.array(numbers, np.int32)}), path, 5)
    return hg.sources.parquet(path)


def score(path, source, steps=None, name="y", **options):
    """Writes the negative of each `x`, with a commit at every other step."""
    usual = {"batch_size": 4, "mesh": make_mesh(data=2), "remainder": "pad", "with_valid": True}
    loader = hg.Loader(source, **usual | options)
    with loader, hg.Results(path, loader, every=2, version=None) as results:
        for step, (batch, _) in enumerate(results):
            if step == steps:
                break
            results.write({name: -batch["x"]})
    return path


@pytest.fixture
def numbers(tmp_path):
    return write_numbers(tmp_path / "numbers.parquet")


def test_the_rows_of_several_hosts_come_in_order(run_hosts, tmp_path, numbers):
    def host():
        source = hg.sources.parquet(tmp_path / "numbers.parquet")
        score(tmp_path / "out", source, mesh=make_mesh(data=jax.device_count()))

    run_hosts(host, hosts=2, devices=2)
    stored = parquet.read_table(tmp_path / "out")["y"].to_pylist()
    expected = [-x for x in range(COUNT)]
    assert stored != expected

    results = hg.sources.results(tmp_path / "out")
    assert [row["y"] for row in pickle.loads(pickle.dumps(results))] == expected
    assert results.column("y").tolist() == expected
    assert results.read_batch([21, 2, 9])["position"].tolist() == [21, 2, 9]
    assert [pair["y"].tolist() for pair in results.windows(8)] == [expected[:8], expected[8:16]]
    joined = hg.sources.zip([numbers, results]).filter([("y", ">", -6)])
    assert [(row["x"], row["y"]) for row in joined] == [(x, -x) for x in range(6)]

    # With one lane, a shuffle by blocks goes through one commit of 8 rows after another.
    options = {"batch_size": 8, "mesh": make_mesh(data=1), "shuffle": hg.Blocks(1)}
    with hg.Loader(results[:16], **options) as loader:
        batches = [sorted(batch["position"].tolist()) for batch in loader]
    assert sorted(batches) == [list(range(8)), list(range(8, 16))]


def test_frozen_results_of_format_1_open_with_a_file_that_was_never_moved(tmp_path):
    out = shutil.copytree(FIXTURES / "results_v1", tmp_path / "out")
    tables = [parquet.read_table(path) for path in out.rglob("*.parquet")]
    expected = pyarrow.concat_tables(tables).sort_by("position")["id"].to_pylist()
    with pytest.raises(hg.SourceError, match='16 of 37 rows.*allow="unfinished-results"'):
        hg.sources.results(out)
    results = hg.sources.results(out, allow="unfinished-results")
    config = tmp_path / "data.yaml"
    source = "{kind: results, path: out, columns: [id], allow: unfinished-results}"
    config.write_text(f"batch_size: 2\nsource: {source}")
    with hg.load_config(config).loader(mesh=make_mesh(data=1)) as loader:
        assert len(loader) == 8
    assert results.column("id").tolist() == results.column("half").tolist() == expected
    assert results.column("half").dtype.name == "bfloat16"


def test_a_releases_results_open_though_their_files_differ_in_a_type():
    results = hg.sources.results(FIXTURES / "release_3/results", allow="unfinished-results")
    assert results.column("id").tolist() == list(range(16))
    assert results.column("note").tolist() == [None] * 8 + [f"#{n}" for n in range(8, 16)]


def test_a_folder_that_is_not_whole_results_is_refused(tmp_path, numbers):
    with pytest.raises(hg.SourceError, match="has no commit"):
        hg.sources.results(tmp_path / "nowhere")
    with pytest.raises(hg.SourceError, match="no committed rows"):
        hg.sources.results(score(tmp_path / "out", numbers, steps=0))
    min(score(tmp_path / "out", numbers).glob("*.parquet")).unlink()
    with pytest.raises(hg.SourceError, match="2 files of results, but 3 were committed"):
        hg.sources.results(tmp_path / "out")


def test_zip_accepts_results_beside_their_source(tmp_path, numbers):
    score(tmp_path / "y", numbers, steps=3)
    first = hg.sources.results(score(tmp_path / "y", numbers), columns=["y"])
    second = hg.sources.results(score(tmp_path / "z", numbers, name="z"))
    assert first[3] == {"y": -3}
    with pytest.raises(hg.SourceError, match="no example has the column 'position'"):
        first.column("position")

    copy = hg.sources.parquet(shutil.copy(tmp_path / "numbers.parquet", tmp_path / "copy.parquet"))
    expected = {"x": 3, "y": -3, "z": -3, "position": 3}
    assert hg.sources.zip([first, copy.map(dict), second])[3] == expected
    assert hg.sources.zip([hg.sources.zip([numbers, first]), second])[3] == expected
    assert hg.sources.zip([first, second])[3] == {"y": -3, "z": -3, "position": 3}

    in_memory = {"x": np.arange(COUNT)}
    third = hg.sources.results(score(tmp_path / "w", in_memory, name="w"))
    assert hg.sources.zip([in_memory, third])[3]["w"] == -3

    path = tmp_path / "data.yaml"
    parts = "[{kind: parquet, paths: numbers.parquet}, {kind: results, path: y}]"
    path.write_text(f"batch_size: 2\nsource: {{kind: zip, sources: {parts}}}")
    with hg.load_config(path).loader(mesh=make_mesh(data=1)) as loader:
        assert next(loader)["y"].tolist() == [0, -1]


def fails_at_5(example, rng):
    if example["x"] == 5:
        raise ValueError("a bad record")
    return example


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shuffle": True}, "were computed with shuffle"),
        ({"steps": 3}, "are not finished"),
        ({"skip_bad": 1, "transform": fails_at_5}, "lack 1 of their rows"),
        ({"epochs": 2}, "have 44 rows for 22 examples"),
    ],
)
def test_zip_names_results_that_are_not_one_pass(tmp_path, numbers, options, reason):
    results = hg.sources.results(
        score(tmp_path / "out", numbers, **options), allow="unfinished-results"
    )
    with pytest.raises(hg.HostGlobalError, match=f"results in .*out {reason}"):
        hg.sources.zip([numbers, results])


def test_zip_names_results_of_another_source(tmp_path, numbers):
    results = hg.sources.results(score(tmp_path / "out", numbers))
    changed = write_numbers(tmp_path / "changed.parquet", [*range(COUNT - 1), 99])
    for other in (changed, numbers[::-1], {"position": np.arange(COUNT)}):
        with pytest.raises(hg.ConfigError, match="out were computed from another source"):
            hg.sources.zip([other, results])
    assert len(hg.sources.zip([changed, results], allow="unchecked-rows")) == COUNT

    # Their positions are equal, which shows nothing.
    shuffled = hg.sources.results(score(tmp_path / "z", numbers, name="z", shuffle=True))
    with pytest.raises(hg.ConfigError, match="z were computed with shuffle"):
        hg.sources.zip([results, shuffled])

    mix = hg.Mix({"a": numbers[:11], "b": numbers[11:]}, max_epochs=1)
    mixed = hg.sources.results(score(tmp_path / "mixed", mix, epochs=None))
    with pytest.raises(hg.ConfigError, match="were computed from a Mix"):
        hg.sources.zip([numbers, mixed])


def test_zip_names_results_of_a_budget(tmp_path):
    source = hg.sources.of([{"x": np.ones(1 + i % 9, np.int32)} for i in range(COUNT)])
    budget = hg.Budget(32, multiple=2)
    score(tmp_path / "out", source, batch_size=budget, pad=hg.Pad({"x": 0}, lengths=[4, 16]))
    with pytest.raises(hg.ConfigError, match="were computed under a Budget"):
        hg.sources.zip([source, hg.sources.results(tmp_path / "out")])


def test_results_of_a_steered_pass_cannot_be_zipped(tmp_path, numbers):
    loader = hg.Loader(
        numbers, batch_size=4, mesh=make_mesh(data=2), remainder="pad", with_valid=True
    )
    with loader, hg.Results(tmp_path / "out", loader, version=None) as results:
        for batch, _ in results:
            results.write({"y": -batch["x"]})
            if loader.step == 1:
                loader.exclude({"file": tmp_path / "numbers.parquet", "record": 9})

    written = hg.sources.results(tmp_path / "out")
    assert written.column("y").tolist() == [-x for x in range(COUNT) if x != 9]
    with pytest.raises(hg.HostGlobalError, match="changed on the way"):
        hg.sources.zip([numbers, written])
