import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.io.storage import folders
from hostglobal.loader.results import results as results_module
from hostglobal.loader.results import writer
from tests.helpers import FIXTURES, ROOT, logged, make_mesh, outcome

COUNT = 37


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Apart from `tmp_path`, which has the results."""
    monkeypatch.setenv("HOSTGLOBAL_CACHE", str(tmp_path_factory.mktemp("cache")))


def load(**options):
    usual = {"batch_size": 4, "mesh": make_mesh(data=min(4, jax.device_count()))}
    usual |= {"remainder": "pad", "with_valid": True, "shuffle": True}
    return hg.Loader(options.pop("source", np.arange(COUNT)), **usual | options)


def run(path, steps=None, loader=None, columns=lambda batch: {"id": batch}, **options):
    """How many steps were written."""
    done = 0
    with hg.Results(path, loader or load(), **{"every": 2, "version": None} | options) as results:
        for batch, _ in results:
            if done == steps:
                break
            results.write(columns(batch))
            done += 1
    return done


def ids_in(path):
    return sorted(int(row["id"]) for row in hg.sources.parquet(f"{path}/*.parquet"))


def listing(path):
    return {x: x.is_file() and x.read_bytes() for x in path.rglob("*")}


def test_a_break_keeps_what_was_committed_and_the_rest_is_written_once(tmp_path):
    out = tmp_path / "out"
    assert run(out, steps=5) == 5
    assert len(ids_in(out)) == 16 and not (out / "_SUCCESS").exists()
    assert run(out, loader=load(batch_size=8)) == 3
    found = parquet.read_table(out).sort_by("position").to_pydict()
    assert found["position"] == list(range(COUNT))
    assert found["id"] == [row["index"] for step in range(10) for row in load().describe(step)]
    before = listing(out)
    with logged() as lines:
        assert run(out) == 0
    assert not lines and listing(out) == before
    assert not (out / "_pending").exists()


def test_an_exception_commits_nothing_more_and_a_newer_job_wins(tmp_path):
    with (
        pytest.raises(ZeroDivisionError),
        hg.Results(tmp_path, load(), every=3, version=1) as results,
    ):
        for step, (batch, _) in enumerate(results):
            results.write({"id": batch + 0 * (1 // (5 - step))})
    assert len(ids_in(tmp_path)) == 12
    with pytest.raises(hg.StateError, match="another job has opened"):
        run(tmp_path, version=1, columns=lambda batch: [run(tmp_path, version=1), {"id": batch}][1])
    assert ids_in(tmp_path) == list(range(COUNT))


def test_every_kind_of_column_comes_back_on_real_hosts(run_hosts, tmp_path):
    def example(i):
        return {"id": i, "name": f"é{i}", "words": np.arange(i % 3), "tags": {"raw": b"\xff" * i}}

    def host():
        partition = {"id": "batch", "*": "host"}
        loader = load(
            source=list(map(example, range(COUNT))),
            partition=partition,
            mesh=make_mesh(data=2, model=2),
        )
        split = jax.NamedSharding(make_mesh(data=2, model=2), jax.P(None, "data"))
        cube = jax.jit(
            lambda x: (x[:, None, None] + jnp.eye(2, 3) / 8).astype(jnp.bfloat16),
            out_shardings=split,
        )
        with hg.Results(tmp_path / "out", loader, every=4, version=1) as results:
            for batch, valid in results:
                own = [f"<{i}>" for i in hg.own_rows(batch["id"], valid)]
                results.write(batch | {"model": {"cube": cube(batch["id"]), "text": own}})
        return results.summary

    assert run_hosts(host, hosts=2, devices=2) == [{"rows": COUNT, "lost_rows": 0}] * 2
    rows = sorted(hg.sources.parquet(tmp_path / "out/*.parquet"), key=lambda row: row["id"])
    for i, row in enumerate(rows):
        cube = (i + np.eye(2, 3) / 8).astype(jnp.bfloat16)
        assert (
            row["model"]["cube"].dtype == cube.dtype
            and row["model"].pop("cube").tolist() == cube.tolist()
        )
        np.testing.assert_equal(
            row, example(i) | {"model": {"text": f"<{i}>"}, "position": row["position"]}
        )
    assert len(parquet.read_table(tmp_path / "out")) == len(rows) == COUNT


def test_positions_are_right_under_blocks_and_under_a_budget(tmp_path):
    ragged = [{"id": i, "x": [1] * (1 + i % 4)} for i in range(COUNT)]
    budget = {"batch_size": hg.Budget(16, multiple=4), "pad": hg.Pad({"x": 0}, lengths=(2, 4))}
    for name, options in {"blocks": {"shuffle": hg.Blocks(2, size=5)}, "budget": budget}.items():
        loader = load(source=ragged, **{"pad": hg.Pad({"x": 0}, lengths=4)} | options)
        run(tmp_path / name, 3, loader, columns=dict)
        run(tmp_path / name, loader=loader, columns=dict)
        rows = [row for step in range(len(loader)) for row in loader.describe(step)]
        found = hg.sources.parquet(tmp_path / name / "*.parquet")
        assert sorted((x["position"], x["id"]) for x in found) == sorted(
            (x["position"], x["index"]) for x in rows
        )


def test_memory_is_bounded_however_rare_commits_are(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 100)
    monkeypatch.setattr(results_module, "_QUEUED_BYTES", 100)
    real = folders._OnDisk.write
    is_free = threading.Event()
    steps = []

    def stuck(folder, name, data):
        if name.endswith(".parquet") and not is_free.wait(0.5):
            steps.append("the disk has been stuck until now")
            is_free.set()
        real(folder, name, data)

    monkeypatch.setattr(folders._OnDisk, "write", stuck)
    run(tmp_path, every=10**6, columns=lambda batch: steps.append(0) or {"id": batch})
    assert steps.index("the disk has been stuck until now") <= 6
    assert len(list(tmp_path.glob("*.parquet"))) >= 3 and ids_in(tmp_path) == list(range(COUNT))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "v2"}, "their version is 'v1', not 'v2'"),
        ({"loader": {"seed": 1}}, "the seed was 0"),
        ({"loader": {"epochs": 2}}, "37 examples, not 74"),
        ({"loader": {"source": np.arange(50)}}, "37 examples, not 50. Read the same. Or give"),
        ({"loader": {"epochs": None}}, "a loader that ends"),
        ({"loader": {"with_valid": False, "remainder": "drop"}}, "with_valid=True"),
        ({"stray": "notes.txt"}, "has notes.txt, which is not from these results"),
        ({"stray": "part-000001-00007-0000.parquet"}, "2 files of results, but 1 were committed"),
    ],
)
def test_other_results_are_refused_and_left_alone(tmp_path, options, message):
    run(tmp_path, steps=3, version="v1")
    if "stray" in options:
        (tmp_path / options["stray"]).write_text("someone's")
    before = listing(tmp_path)
    with pytest.raises((hg.ConfigError, hg.StateError), match=message):
        run(
            tmp_path, loader=load(**options.get("loader", {})), version=options.get("version", "v1")
        )
    assert listing(tmp_path) == before


def test_mistakes_in_the_loop_are_refused(tmp_path):
    loader = load()
    with hg.Results(tmp_path, loader, version=None) as results:
        batch, _ = next(results)
        with pytest.raises(hg.StateError, match="has not been written"):
            next(results)
        for columns, message in (({"position": batch}, "adds"), ({"x": [1]}, "owns 4 rows")):
            with pytest.raises(ValueError, match=message):
                results.write(columns)
        results.write({"id": batch})
        with pytest.raises(hg.StateError, match="once in each step"):
            results.write({"id": batch})
        next(loader)
        with pytest.raises(hg.StateError, match="the loader has moved"):
            next(results)
    run(tmp_path, steps=3)
    with pytest.raises(
        hg.DtypeError, match="'id' is int32 in earlier steps, but float in this step"
    ):
        run(tmp_path, columns=lambda batch: {"id": batch / 2})


def test_a_folder_that_hosts_do_not_share_is_refused_and_left_alone(run_hosts, tmp_path):
    def host():
        own_folder = tmp_path / str(jax.process_index())
        own_folder.mkdir()
        os.chdir(own_folder)
        with mock.patch("hostglobal.loader.results.opening._SECONDS_TO_APPEAR", 0.2):
            return outcome(lambda: run("/proc/self/cwd")), os.listdir(own_folder)

    for error, left in run_hosts(host, hosts=2, devices=2):
        assert type(error) is hg.ConfigError and "all hosts share" in str(error) and not left


@pytest.mark.parametrize("operation", ["write", "create", "move"])
def test_a_full_disk_raises_on_every_host_at_one_step_and_loses_nothing(
    run_hosts, tmp_path, operation
):
    def host():
        real = getattr(folders._OnDisk, operation)
        steps = []

        def failing(folder, name, other):
            is_chosen = (
                "_commits/000002" in name if operation == "create" else "-000002-00001" in name
            )
            with mock.patch.object(
                os, "fsync", side_effect=OSError(errno.ENOSPC, "No space") if is_chosen else None
            ):
                real(folder, name, other)

        with mock.patch.object(folders._OnDisk, operation, failing):
            error = outcome(lambda: run(tmp_path, columns=lambda x: steps.append(0) or {"id": x}))
        return str(error), len(steps), run(tmp_path)

    (error, steps, rest), (other, same, _) = run_hosts(host, hosts=2, devices=2)
    assert "No space" in error and "No space" in other and steps == same < 10
    assert rest == (6 if operation == "move" else 8) and ids_in(tmp_path) == list(range(COUNT))


def test_frozen_results_of_format_1_are_finished_by_a_later_release(tmp_path):
    """The fixture is never edited. One of its committed files has not yet been moved."""
    out = tmp_path / "out"
    shutil.copytree(FIXTURES / "results_v1", out)
    assert run(out, version="v1", columns=lambda x: {"id": x, "half": x.astype(jnp.bfloat16)}) == 6
    rows = list(hg.sources.parquet(out / "*.parquet"))
    assert sorted(row["half"] for row in rows) == list(range(COUNT))
    assert {row["half"].dtype.name for row in rows} == {"bfloat16"}


@pytest.mark.program
def test_a_slice_of_the_jobs_that_are_killed_and_frozen():
    command = [sys.executable, "-m", "tests.campaign.interruptions", "0", "5"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.stdout.startswith("{"), done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] and report["stops"]


def test_columns_that_are_still_being_computed_are_waited_for(run_hosts, tmp_path):
    """Gloo aborts the job if a collective that moves rows overtakes one that computes a column."""

    def host():
        mesh = make_mesh(data=2, model=2)
        by_columns = jax.NamedSharding(mesh, jax.P(None, "data"))
        widened = jax.jit(lambda ids: jnp.tile(ids[:, None], (1, 64)), out_shardings=by_columns)
        loader = load(source=np.arange(80), mesh=mesh, partition="batch")
        with hg.Results(tmp_path, loader, version=None) as results:
            for ids, _ in results:
                results.write({name: widened(ids) for name in "abc"})

    run_hosts(host, hosts=2, devices=2)
    found = parquet.read_table(tmp_path).to_pydict()
    assert found["a"] == found["c"] and sorted(found["a"]) == [[i] * 64 for i in range(80)]
