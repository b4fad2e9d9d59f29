import json
import os
import sys
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from PIL import Image

import hostglobal as hg
from hostglobal.cli import main
from tests.helpers import command


@pytest.fixture
def config(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    (tmp_path / "run.yaml").write_text("""
        mesh: {seq: 2, data: -1}
        partition: batch
        source: {kind: tokens, path: train.bin, dtype: uint16, seq_len: 16, eod_id: 7}
        batch_size: 8
        shuffle: true
        remainder: pad
    """)
    return tmp_path / "run.yaml"


@pytest.fixture
def cli(capsys):
    def cli(*args, code=0):
        assert main(list(map(str, args))) == code
        output = capsys.readouterr()
        return output.err if code else output.out

    return cli


def test_the_digest_is_the_same_on_every_topology_and_sees_every_token(config, cli):
    here = cli("run", config)
    assert here.startswith("8 steps, 64 rows")
    digest = here.splitlines()[-1]
    elsewhere = command("run", config, "--hosts", 2, "--devices", 2)
    assert elsewhere.stdout.splitlines()[-1] == digest
    assert "8/8" in elsewhere.stderr
    assert cli("run", config, "--set", "partition=replicated").splitlines()[-1] == digest
    assert digest not in cli("run", config, "--set", "seed=1")
    assert digest not in cli("run", config, "--steps", 7)
    np.r_[0:500, 501, 500, 502:1000].astype(np.uint16).tofile(config.parent / "train.bin")
    assert digest not in cli("run", config)


def test_a_digest_says_what_it_leaves_out(config, cli):
    assert cli("run", config, "--set", "partition=host").endswith("no leaf is lifted\n")
    assert "not digested" in cli("run", config, "--set", "partition={inputs: host, '*': full}")


def test_a_mistake_is_one_line_and_no_traceback(config, cli):
    message = cli("run", config, "--hosts", 2, "--set", "source.path=none.bin", code=1)
    assert message.startswith("hostglobal: ")
    assert message.endswith("none.bin is missing. Check the path, on every host.\n")


@pytest.mark.parametrize(
    ("hosts", "devices", "overrides"),
    [
        (2, 2, []),
        (2, 3, ["mesh={data: 3, model: 2}", "batch_size=6"]),
        (4, 1, ["mesh={data: 2, model: 2}"]),
        (4, 1, ["partition={inputs: full, '*': batch}"]),
    ],
)
def test_explain_tells_what_real_hosts_do(run_hosts, config, cli, hosts, devices, overrides):
    sets = [word for override in overrides for word in ("--set", override)]
    facts = json.loads(
        cli("explain", config, "--hosts", hosts, "--devices", devices, "--json", *sets)
    )

    def host():
        loaded, read = hg.load_config(config, overrides=overrides), []
        source = hg.sources.tokens(
            config.parent / "train.bin", seq_len=16, dtype="uint16", eod_id=7
        )

        def note(example, rng):
            read.append(int(example["inputs"][0]) // 16)
            return example

        loader = loaded.loader(shuffle=False, transform=note, prefetch=0, with_valid=True)
        read.clear()  # of the trials of the transform, which come before any step
        batch, _ = next(loader)
        live = hg.explain(
            source[0], batch_size=loaded.batch_size, mesh=loaded.mesh, partition=loaded.partition
        )
        x = batch["inputs"]
        rows = {row for shard in x.addressable_shards for row in range(len(x))[shard.index[0]]}
        return live.as_dict(), read, x.shape, x.addressable_data(0).shape, len(rows)

    found = run_hosts(host, hosts=hosts, devices=devices)
    inputs = facts["leaves"][0]
    assert facts["rows_read"] == sum(len(read) for _, read, *_ in found)
    for number, (live, read, shape, block, rows) in enumerate(found):
        assert live | {"device_order": ""} == facts | {"device_order": ""}
        (reader,) = [each for each in facts["readers"] if number in each["hosts"]]
        assert [row for start, stop in reader["rows"] for row in range(start, stop)] == read
        assert (inputs["global"]["shape"], inputs["device"]["shape"]) == (list(shape), list(block))
        assert [each["shape"] for each in inputs["host"] if number in each["hosts"]] == [[rows, 16]]


def test_4096_hosts_fit_one_screen(config, cli):
    args = ["--hosts", 4096, "--devices", 8, "--set", "batch_size=32768"]
    text = cli("explain", config, *args, "--leaf", "tokens=int32[2048]", "--leaf", "meta.y=int64")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert len(lines) <= 24
    assert (
        "tokens [data, seq] int32[32768, 2048] 256 MiB [16, 2048] 128 KiB [2, 1024] 8 KiB" in lines
    )
    assert "0, 2048 0-15 2 replicas" in lines
    assert "2 times the data" in lines[-1]


def test_a_size_that_does_not_divide_gets_the_nearest_that_do(config, cli):
    assert "6 or 12" in cli("explain", config, "--hosts", 12, code=1)
    assert "14 or 16" in cli("explain", config, "--hosts", 2, "--leaf", "x=int32[15]", code=1)


def test_the_plot_shows_each_host_and_a_missing_extra_is_named(config, cli, tmp_path, monkeypatch):
    from matplotlib import colormaps

    cli("explain", config, "--hosts", 4, "--plot", tmp_path / "plan.png")
    left = np.asarray(Image.open(tmp_path / "plan.png").convert("RGBA"))[:, :500]
    areas = [(left == colormaps["Set3"](host, bytes=True)).all(-1).sum() for host in range(5)]
    assert areas[4] == 0
    assert min(areas[:4]) > 20_000
    cli("explain", config, "--hosts", 4, "--leaf", r"$\x$=int8", "--plot", tmp_path / "plan.svg")
    assert "<svg" in (tmp_path / "plan.svg").read_text()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert ".[plot]" in cli("explain", config, "--hosts", 4, "--plot", tmp_path / "x.png", code=1)


def test_explain_prints_in_an_ascii_locale(config):
    done = command("explain", config, "--hosts", 4, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout.startswith("mesh: seq 2 ? data 2")


def test_explain_takes_structs():
    example = {"x": jax.ShapeDtypeStruct((3,), np.float32), "id": "a"}
    mesh, partition = jax.make_mesh((8,), ("data",)), {"x": "full", "id": "host"}
    text = str(hg.explain(example, batch_size=16, mesh=mesh, partition=partition))
    assert "float32[16, 3] 192 B" in text
    assert "stays on the host" in text


def test_names_with_control_characters_stay_text(tmp_path, cli):
    path, picture, odd = tmp_path / "run.yaml", tmp_path / "plan.svg", r'"d\e[2J\nFAKE"'
    path.write_text(f"mesh: {{{odd}: -1}}\nbatch_size: 8\npartition: [{odd}]")
    options = ["explain", path, "--hosts", 2, "--leaf", "x\x9b2J=int32[3]"]
    texts = [
        cli(*options, "--plot", picture),
        cli(*options, "--set", "partition=[other]", code=1),
        cli(*options, "--set", f"mesh={{{odd}: 0}}", code=1),
        picture.read_text(),
    ]
    for text in texts:
        assert r"d\x1b[2J\nFAKE" in text
        assert not {"\x1b", "\x9b"} & set(text)
        assert "\nFAKE" not in text
    ElementTree.parse(picture)
