"""`microbatches`: the batches of a smaller loader, stacked."""

import re

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.integrations import trainers
from tests.helpers import assert_stores, make_mesh, whole_of

P = jax.P


def source(count, first=0):
    ids = first + np.arange(count)
    return {"id": ids, "x": ids[:, None] * 10 + np.arange(4), "y": -ids}


def mix():
    return hg.Mix({"a": source(37), "b": source(11, 100)}, weights={"a": 3, "b": 1})


def stacked(loader, count):
    """So many batches of a plain loader, as one."""
    batches = [jax.tree.map(np.asarray, next(loader)) for _ in range(count)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)


@pytest.mark.parametrize("shuffle", [True, hg.Blocks(2, size=3)], ids=["whole", "blocks"])
def test_they_are_the_batches_of_a_smaller_loader_and_each_has_the_mix_s_shares(shuffle):
    options = {"mesh": make_mesh(data=2, model=2), "shuffle": shuffle, "epochs": None}
    options["partition"] = {"id": "batch", "x": P("data", "model"), "y": "replicated"}
    small = hg.Loader(mix(), batch_size=8, **options)
    loader = hg.Loader(mix(), batch_size=24, microbatches=3, **options)

    for step in range(4):
        batch = next(loader)
        jax.tree.map(assert_stores, batch, stacked(small, 3))
        ids = np.asarray(batch["id"])
        assert (ids >= 100).sum(axis=1).tolist() == [2, 2, 2]
        assert [row["index"] for row in loader.describe(step)] == (ids.ravel() % 100).tolist()
    assert batch["x"].sharding.spec == P(None, "data", "model")
    assert {"step": 3, "row": 13} in loader.find(None, int(ids[1, 5] % 100), steps=4)
    assert loader.stats.rows == 4 * 24

    # Their number is in no state.
    other = hg.Loader(mix(), batch_size=8, **options)
    other.set_state(loader.get_state())
    assert next(other)["id"].tolist() == next(small)["id"].tolist()


def test_padding_is_one_length_for_the_step_and_host_leaves_stay_flat():
    examples = [{"tokens": [n + 1] * (5 if n == 1 else 2), "name": f"n{n}"} for n in range(11)]
    loader = hg.Loader(
        examples,
        batch_size=8,
        microbatches=2,
        mesh=make_mesh(data=2),
        partition={"tokens": "full", "name": "host"},
        pad=hg.Pad({"tokens": 0}, lengths=(2, 8)),
        remainder="pad",
        with_valid=True,
    )
    (first, _), (last, valid) = loader
    assert first["tokens"].shape == (2, 4, 8)
    assert last["tokens"][:, :, 0].tolist() == [[9, 10, 11, 0], [0, 0, 0, 0]]
    assert valid.tolist() == [[True, True, True, False], [False] * 4]
    assert list(last["name"].value) == ["n8", "n9", "n10"]

    def struct_of(array):
        return array.shape, array.dtype, array.sharding

    (short, valid_spec), (long, _) = loader.element_specs
    assert struct_of(short["tokens"]) == struct_of(last["tokens"])
    assert struct_of(long["tokens"]) == struct_of(first["tokens"])
    assert struct_of(valid_spec) == struct_of(loader.element_spec[1]) == struct_of(valid)


def test_a_scan_over_them_needs_no_collective():
    mesh = make_mesh(data=4, model=2)
    batch = next(hg.Loader(source(64), batch_size=32, microbatches=4, mesh=mesh))

    def step(batch):
        return jax.lax.scan(lambda _, one: (None, one["x"].sum(axis=1) + one["id"]), None, batch)[1]

    program = jax.jit(step).lower(batch).compile().as_text()
    assert not re.search("all-(to-all|gather|reduce)|collective-permute", program)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 2, 1]])
def test_real_hosts_have_them_too_with_bad_and_excluded_rows(run_hosts, order):
    def transform(example, rng):
        if example["id"] == 6:
            raise ValueError("bad")
        return example

    def host():
        loader = hg.Loader(
            source(21),
            batch_size=16,
            microbatches=2,
            mesh=make_mesh(order, data=2, model=2),
            partition={"id": "full", "x": P("data", "model"), "y": "replicated"},
            transform=transform,
            skip_bad=1,
            remainder="pad",
            with_valid=True,
            check="all",
        )
        loader.exclude([{"file": None, "record": 9}])
        return [jax.tree.map(whole_of, element) for element in loader]

    is_valid = ~np.isin(np.arange(32), [6, 9]) & (np.arange(32) < 21)
    for steps in run_hosts(host, hosts=2, devices=2):
        assert np.ravel([valid for _, valid in steps]).tolist() == is_valid.tolist()
        for name, whole in source(32).items():
            given = np.stack([batch[name] for batch, _ in steps])
            assert given.shape == (2, 2, 8, *whole.shape[1:])
            np.testing.assert_array_equal(given.reshape(whole.shape).T, whole.T * is_valid)


def test_what_cannot_take_them_refuses_by_name(tmp_path):
    def load(**options):
        common = {"batch_size": 8, "microbatches": 2, "mesh": make_mesh(data=2), "with_valid": True}
        return hg.Loader(source(16), **common | options)

    (tmp_path / "data.yaml").write_text("mesh: {data: -1}\nmicrobatches: 2\n")
    pad = hg.Pad({"x": 0}, lengths=4)
    refused = {
        "into 3 micro-batches.*batch_size of 6 or 12": lambda: load(microbatches=3),
        "microbatches must be": lambda: load(microbatches=0),
        "cannot go with a Budget": lambda: load(batch_size=hg.Budget(32), pad=pad),
        "own_rows takes one batch": lambda: hg.own_rows(*next(load())),
        "Results takes one batch": lambda: hg.Results(tmp_path / "out", load(), version=1),
        "only a loader cuts": lambda: hg.load_config(tmp_path / "data.yaml").wrap([]),
    }
    for message, make in refused.items():
        with pytest.raises(hg.HostGlobalError, match=message):
            make()


def test_a_file_may_have_them_and_the_commands_follow(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(32)))
    path = tmp_path / "data.yaml"
    path.write_text("batch_size: 16\nmicrobatches: 2\nsource: {kind: jsonl, paths: rows.jsonl}\n")
    config = hg.load_config(path)
    assert next(config.loader())["id"].tolist() == [[*range(8)], [*range(8, 16)]]

    assert main(["explain", str(path), "--hosts", "2"]) == 0
    explained = capsys.readouterr().out
    assert "int32[8]" in explained and "stack of 2" in explained
    assert main(["explain", str(path), "--hosts", "16"]) == 1
    assert "into 2 micro-batches" in capsys.readouterr().err
    assert main(["show", str(path), "--step", "1", "--html", str(tmp_path / "step.html")]) == 0
    assert "record 31" in (tmp_path / "step.html").read_text()

    sharding = jax.NamedSharding(config.mesh, P("data"))
    with pytest.raises(hg.ConfigError, match="a trainer takes whole batches"):
        trainers.open_loader(
            config, "train", sharding=sharding, batch_size=16, convert=dict, is_training=False
        )
