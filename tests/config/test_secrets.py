"""Errors go to logs and terminals, so they quote no secret and no control character."""

import pytest

import hostglobal as hg
from hostglobal.cli import main


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("store.key=hunter2", '--set store.key: store: unknown key. Did you mean "stores"'),
        ("stores.secret_access_key=hunter2", "stores.secret_access_key: .* should be a mapping"),
        ("stores={secret_access_key: hunter2}", "stores.secret_access_key: .* should be a mapping"),
        ("loaders.eval.stores.key=hunter2", "loaders.eval.stores.key: .* should be a mapping"),
        ("seed.key=hunter2", "--set seed.key: seed is not a mapping"),
        ("epochs.key=hunter2", "--set epochs.key: epochs: "),
        ("check.key=hunter2", "--set check.key: check: "),
        ("mesh.key=hunter2", "--set mesh.key: mesh.key: .* should be a valid integer"),
        ("store.key=*hunter2", "--set store.key: the value is not plain YAML"),
        ("store.key=!hunter2", "--set store.key: the value is not plain YAML"),
        ("store.key:hunter2", "--set store.key...: write key=value"),
        ("store..key=hunter2", "--set store..key: write key=value"),
    ],
)
def test_a_mistaken_override_is_named_without_its_value(tmp_path, override, message):
    (tmp_path / "run.yaml").write_text("seed: 1")
    with pytest.raises(hg.ConfigError, match=message) as raised:
        hg.load_config(tmp_path / "run.yaml", overrides=[override])
    assert "hunter2" not in str(raised.value)


def test_quotes_mend_a_value_that_is_not_yaml(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 1")
    hg.load_config(tmp_path / "run.yaml", overrides=["stores.s3://a.secret_access_key='*hunter2'"])


def test_a_stores_option_is_not_quoted_from_a_file_either(tmp_path):
    (tmp_path / "run.yaml").write_text("stores:\n  s3://a: {}\n  secret_access_key: hunter2")
    with pytest.raises(hg.ConfigError, match=":3: stores.secret_access_key") as raised:
        hg.load_config(tmp_path / "run.yaml")
    assert "hunter2" not in str(raised.value)


def test_a_mistyped_option_is_named_without_its_value(capsys):
    with pytest.raises(SystemExit):
        main(["prepare", "run.yaml", "--sett", "stores.s3://a.key=hunter2"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --sett\n")


@pytest.mark.parametrize("step", ["filter", "map"])
def test_a_files_name_is_escaped_in_the_note_on_a_users_own_error(tmp_path, step):
    (tmp_path / "a\x1b[2J.jsonl").write_text('{"x": 0}\n')
    source = hg.sources.jsonl(tmp_path / "*.jsonl")
    with pytest.raises(KeyError) as raised:
        getattr(source, step)(lambda example: example["y"])[0]
    (note,) = raised.value.__notes__
    assert r"a\x1b[2J.jsonl" in note
