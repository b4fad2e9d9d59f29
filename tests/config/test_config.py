import json
import subprocess
import sys

import jax
import jsonschema
import numpy as np
import pytest
import yaml
from jax import P

import hostglobal as hg
from hostglobal.config.config import assumed_grid, section_of
from hostglobal.config.schema import json_schema
from tests import writers
from tests.helpers import FIXTURES, ROOT

CLEAN = """\
mesh: {data: -1, seq: 2}
partition:
  "*": batch
  tokens: [data, seq]
  both: [[data, seq], null]
  id: host
batch_size: 1000
shuffle: true
"""
PARTITION = {
    "*": "batch",
    "tokens": P("data", "seq"),
    "both": P(("data", "seq"), None),
    "id": "host",
}


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "run.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return hg.load_config(path, overrides=overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("batch\n", "BATCH\n").replace("host", "Host").replace("true", "Yes"),
        CLEAN.replace("1000", '"1000"').replace("-1", "'-1'"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "01_000.0"),
        CLEAN.replace(": [data, seq]", ": &axes [data, seq]").replace("[[data, seq]", "[*axes"),
        CLEAN.replace('"*": batch', '<<: {"*": batch, id: skip}'),
        f"---\n{CLEAN}...\n---\n",
        CLEAN.encode("utf-32"),
        CLEAN.replace(": 1000", ":\t1000\t"),
        CLEAN.replace("[data, seq]\n", "&same [data, seq]\n").replace("true", "&same true"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(load, content):
    config = load(content)
    assert (config.partition, config.batch_size, section_of(config).shuffle) == (
        PARTITION,
        1000,
        True,
    )
    assert dict(config.mesh.shape) == {"data": 4, "seq": 2}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", ':7: batchsize: unknown key. Did you mean "batch_size"'),
        ("shuffle: true", "batch_size: 8", ":8: batch_size: repeats the key on line 7"),
        ("1000", "many", ":7: batch_size: found 'many', but it should be a valid integer"),
        ("1000", "1.5", ":7: batch_size: found '1.5'"),
        ("1000", "1e999999999", ":7: batch_size: found"),
        ("1000", "", ":7: batch_size: has no value"),
        ("1000", "0", ":7: batch_size: found .*greater than or equal to 1"),
        ("true", "[true]", ":8: shuffle: found"),
        ("shuffle: true", "remainder: dorp", ':8: remainder: .*Did you mean "drop"'),
        ("shuffle", "with_valid", ":8: with_valid: .*set in code"),
        (": [data, seq]", ": [data, sequ]", r':4: partition.tokens\[1\]: .*Did you mean "seq"'),
        (": [data, seq]", ": [data, data]", ":4: partition.tokens: .*twice"),
        (": [data, seq]", ": data", r":4: partition.tokens: .*write \[data\]"),
        ("host", "hots", ':6: partition.id: .*Did you mean "host"'),
        ("{data: -1", "{dp: -1", r":3: partition.\*: .*batch_axes"),
        ("seq: 2", "seq: -1", ":1: mesh: only one axis can be -1"),
        ("seq: 2", "seq: 0", ":1: mesh.seq: an axis has a size"),
        ("seq: 2", "seq: 3", ":1: mesh: .*multiple of 3 devices, but there are 8"),
        ("data: -1", "data: 2", ":1: mesh: .*needs 4 devices, but there are 8.*-1"),
        ('"*"', "*", ':3: .*in quotes: "\\*"'),
        ("mesh:", "```yaml\nmesh:", ":1: .*Markdown fence"),
        ("shuffle: true", "source: {paths: *.bin}", ":8: .*pattern that starts with"),
        ("shuffle: true", "epochs: -1", ":8: epochs: .*null to repeat"),
        ("shuffle: true", "seq_len: 4", ":8: seq_len: .*under `source`"),
        ("seq: 2", "seq:2", ":1: .*space after the colon"),
        ("  id", "\tid", ":6: .*not tabs"),
        ("  id", "\u00a0\u00a0id", ":6: found a no-break space"),
        ("true", "!!python/object/apply:os.getpid []", ":8: the tag .* is not allowed"),
        ("shuffle: true", "---\nseed: 1", ":9: a second document"),
        ("shuffle: true", "source: {kind: token}", ':8: source.kind: .*Did you mean "tokens"'),
        ("shuffle: true", "source:\n  kind: tfds\n  pth: x", ':10: source.pth: .*mean "path"'),
        ("shuffle: true", "source: {kind: tokens, paths: x}", ":8: source.seq_len: is missing"),
    ],
)
def test_a_mistake_gets_the_file_the_line_the_key_and_a_fix(load, old, new, message):
    with pytest.raises(hg.ConfigError, match=f"run.yaml{message}"):
        _ = load(CLEAN.replace(old, new)).mesh


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20)
)
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(50))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "#" * (1 << 20), "larger than 1 MiB"),
        ("mesh: " + "[" * 500_000, "more than 32 deep"),
        (CHAIN, "more than 32 deep"),
        (LAUGHS, "more than 10,000 values"),
        ("mesh: &a [*a]", "has no &a above it"),
        ("# caf\xe9\n".encode("cp1252"), "UTF-8"),
        ("# nothing", "no settings"),
    ],
    ids=range(7),
)
def test_a_file_past_a_limit_is_refused(load, content, message):
    with pytest.raises(hg.ConfigError, match=message):
        load(content)


def test_loading_touches_no_device_and_importing_needs_only_jax_and_numpy():
    script = """
import sys, hostglobal as hg
assert not {"yaml", "pydantic", "grain", "tqdm", "matplotlib", "pytest"} & set(sys.modules)
hg.load_config(sys.argv[1]).partition
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script, ROOT / "configs/tokens.yaml"], check=True)


def test_wrap_follows_the_file_and_then_its_arguments(load):
    config = load(
        "mesh: {dp: 2, no: 4}\naxis_types: Explicit\nbatch_axes: dp\nseq_axes: [no]\n"
        "partition: {0: batch, 1: replicated}\nbatch_size: 4\nremainder: drop"
    )
    batches = [(np.ones((4, 4)), 1), (np.ones((2, 4)), 2)]
    ((tokens, scale),) = config.wrap(batches)
    assert (jax.typeof(tokens).sharding.spec, scale.sharding.spec) == (P("dp", "no"), P())
    assert len(list(config.wrap(batches, remainder="error", batch_size=None))) == 2
    assert config.host_shard().batch_size(config.batch_size) == 4


def test_wrap_takes_the_settings_of_one_of_the_files_loaders(load):
    config = load("batch_size: 8\nloaders: {train: {}, eval: {remainder: pad}}")
    ((_, valid),) = config.wrap([np.arange(5)], "eval", with_valid=True)
    assert valid.tolist() == [True] * 5 + [False] * 3
    with pytest.raises(hg.ConfigError, match='Did you mean "eval"'):
        config.wrap([], "evals")


def test_overrides_replace_keys_and_are_named_in_errors(load):
    config = load(CLEAN, "mesh.seq=4", "batch_size=8", "partition.id=[data]")
    assert (config.mesh.shape["data"], config.batch_size, config.partition["id"]) == (
        2,
        8,
        P("data"),
    )
    assert dict(load("seed: 1", "mesh.model=2").mesh.shape) == {"data": 4, "model": 2}
    with pytest.raises(hg.ConfigError, match='--set sed: sed: unknown key. Did you mean "seed"'):
        load(CLEAN, "sed=1")


def test_sources_open_beside_the_file_whatever_its_folder_is_called(tmp_path, monkeypatch):
    folder = tmp_path / "run [1]"
    (folder / "rows").mkdir(parents=True)
    np.arange(9, dtype=np.uint16).tofile(folder / "a.bin")
    for name in ("inputs", "targets"):
        np.save(folder / "rows" / name, np.full((5, 2), -1, np.int32))
    (folder / "mix.yaml").write_text("""
        batch_size: 8
        source:
          kind: mix
          sources:
            text: {kind: tokens, paths: "*.bin", seq_len: 2, dtype: UINT16}
            rows: {kind: Arrays, path: rows}
          weights: {text: 0.75, rows: 0.25}
    """)
    monkeypatch.chdir(tmp_path)
    config = hg.load_config("run [1]/mix.yaml")
    monkeypatch.chdir(ROOT)
    assert sorted(next(config.loader())["inputs"][:, 0].tolist()) == [-1, -1, 0, 0, 2, 2, 4, 6]


def test_tfds_by_name(load):
    source = {
        "kind": "tfds",
        "name": "squares",
        "data_dir": str(FIXTURES / "tfds"),
        "split": "train",
    }
    config = load(
        json.dumps({"source": source, "batch_size": 8, "partition": {"id": "full", "*": "skip"}})
    )
    assert sorted(i for batch in config.loader() for i in batch["id"].tolist()) == list(range(24))


@pytest.mark.parametrize(
    ("content", "owners"),
    [
        ("mesh: {data: -1}\ndcn_mesh: {replica: 2}", [[0, 0, 0, 0], [1, 1, 1, 1]]),
        ("mesh: {data: 2, model: 2}\ndcn_mesh: {model: -1}", [[0, 0, 1, 1], [0, 0, 1, 1]]),
    ],
)
def test_dcn_axes_run_across_hosts(run_hosts, load, tmp_path, content, owners):
    assert assumed_grid(section_of(load(content)), 2, 4).owners.reshape(2, 4).tolist() == owners

    def host():
        return [
            [d.process_index for d in row]
            for row in hg.load_config(tmp_path / "run.yaml").mesh.devices
        ]

    assert run_hosts(host, hosts=2, devices=4) == [owners] * 2


def test_the_schema_is_current_takes_every_example_and_refuses_mistakes():
    schema = json.loads((ROOT / "configs/schema.json").read_text())
    assert schema["properties"].keys() == json_schema()["properties"].keys()
    assert schema["$defs"].keys() == json_schema()["$defs"].keys()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for text in [CLEAN, *(path.read_text() for path in (ROOT / "configs").glob("*.yaml"))]:
        validator.validate(yaml.safe_load(text))
    for bad in (
        {"batchsize": 1},
        {"partition": {"x": "ful"}},
        {"batch_size": 0},
        {"source": {"kind": "tfds"}},
    ):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(bad)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"name: &a {'x' * 100_000}\nbatch_axes: [{'*a, ' * 1000}]", "100,000 characters"),
        (f"name: &a {'x' * 4000}\nbatch_axes: [{'*a, ' * 1000}]", "1 MiB of text"),
        (f"{'x' * 1000}: {'y' * 4000}", "unknown key"),
        (f"check: {'y' * 4000}", "The choices are"),
        ("batch_size: 1e29", "batch_size"),
        ("epochs: 1e29", "epochs"),
        ("mesh: {data: 1e29}", "from 1 to"),
        ("mesh: {" + ", ".join(f"a{i}: 1" for i in range(40)) + "}", "40 axes"),
        ('source: {kind: arrays, path: "a\\0b"}', "NUL"),
    ],
    ids=lambda value: value[:20],
)
def test_a_value_past_a_limit_gets_a_short_error(load, content, message):
    with pytest.raises(hg.ConfigError, match=f"run.yaml:.*{message}") as raised:
        load(content)
    assert len(str(raised.value)) < 800


def test_the_most_axes_make_a_mesh_that_lifts(load):
    config = load("mesh: {data: -1, " + ", ".join(f"a{i}: 1" for i in range(31)) + "}")
    assert next(config.wrap([np.arange(8)])).tolist() == list(range(8))
    assert len(assumed_grid(section_of(config), 2, 2).axis_names) == 32
    with pytest.raises(hg.ConfigError, match=r"at most 2\*\*28"):
        config.loader(source=range(8), batch_size=10**29)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.zst", "tar", "tfrecord", "idx"])
def test_each_format_is_a_kind_and_paths_take_variables(load, tmp_path, monkeypatch, suffix):
    source = writers.read(writers.write(tmp_path / "a b", suffix), suffix)
    config = load(f"""
        source:
          kind: {writers.FORMATS[suffix][0]}
          paths: ${{DATA}}/*.{suffix}
        shuffle: {{lanes: 4, size: 1e1}}
        batch_size: 8
    """)
    with pytest.raises(hg.ConfigError, match=r"run.yaml:4: source.paths: \${DATA} is not set"):
        config.loader()
    monkeypatch.setenv("DATA", "a b")
    options = {"transform": writers.id_of, "mesh": config.mesh}
    expected = hg.Loader(source, batch_size=8, shuffle=hg.Blocks(4, 10), **options)
    assert np.array_equal(list(config.loader(**options)), list(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("shuffle: {lanes: 100}", "shuffle.lanes: .*64 or 128"),
        ("shuffle: {lane: 4}", 'shuffle.lane: unknown key. Did you mean "lanes"'),
        ("shuffle: {size: 4}", "shuffle.lanes: is missing"),
        ("shuffle: 256", "shuffle: found '256'"),
        ("source: {kind: parquett, paths: a}", 'Did you mean "parquet"'),
        ("source: {kind: tars, paths: a, columns: b}", "source.columns: unknown key"),
        ("source: {kind: jsonl, paths: '${A:-b}'}", r"source.paths.*write a variable as"),
    ],
)
def test_a_mistake_in_a_format_or_a_shuffle_is_named(load, content, message):
    with pytest.raises(hg.ConfigError, match=f"run.yaml:1: .*{message}"):
        load(content)
