import pickle

import pytest

import hostglobal as hg
from hostglobal.base import settings
from tests import writers
from tests.helpers import make_mesh


def test_configure_wins_over_the_environment_until_it_is_undone(
    tmp_path, cache_folder, monkeypatch
):
    folder = writers.write(tmp_path / "data", "parquet", size=10_000)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "1GiB")
    hg.configure(cache="elsewhere")
    hg.configure(memory="100kB")
    monkeypatch.chdir(folder)
    options = {"batch_size": 8, "mesh": make_mesh(), "shuffle": True, "transform": writers.id_of}
    with pytest.raises(hg.ConfigError, match="`memory` of hg.configure.* is 97.66 KiB"):
        hg.Loader(writers.read(folder, "parquet"), **options)
    assert (tmp_path / "elsewhere/parquet").exists() and not cache_folder.exists()
    hg.configure(cache="", memory="")
    hg.Loader(writers.read(folder, "parquet"), **options)
    assert cache_folder.exists()


def test_a_file_sets_them_when_its_data_is_opened(tmp_path, monkeypatch):
    writers.write(tmp_path, "jsonl")
    (tmp_path / "run.yaml").write_text("""
        batch_size: 8
        source: {kind: jsonl, paths: "*.jsonl", columns: id}
        cache: kept
        memory: 2 GiB
        stores: {"s3://a/": {skip_signature: true, region: "${REGION}"}}
    """)
    config = hg.load_config(tmp_path / "run.yaml")
    assert settings.memory() == 4 << 30
    monkeypatch.setenv("REGION", "here")
    config.loader()
    assert (tmp_path / "kept/jsonl").exists() and settings.memory() == 2 << 30
    assert settings.store_options("s3://a/b") == {"skip_signature": "true", "region": "here"}


def test_one_files_cache_does_not_carry_over_to_the_next(tmp_path):
    def caches_after_opening(name, more=""):
        writers.write(tmp_path / name, "jsonl")
        source = f"source: {{kind: jsonl, paths: {name}, columns: id}}"
        (tmp_path / "run.yaml").write_text(f"batch_size: 8\n{source}\n{more}")
        hg.load_config(tmp_path / "run.yaml").loader()
        return {x.parent.name: len(list(x.iterdir())) for x in tmp_path.glob("*/jsonl")}

    assert caches_after_opening("a", "cache: own") == {"own": 3}
    assert caches_after_opening("b") == {"own": 3, "cache": 3}
    hg.configure(cache=tmp_path / "chosen")
    assert caches_after_opening("c", "cache: own") == {"own": 6, "cache": 3}
    assert caches_after_opening("d") == {"own": 6, "cache": 3, "chosen": 3}


def test_a_url_gets_the_options_of_its_longest_prefix():
    hg.configure(stores={"s3://a": {"region": "1"}})
    hg.configure(stores={"s3://a/b/": {"region": "2"}})
    urls = ["s3://a/x", "s3://a/b/x", "s3://a/bb", "s3://ab/x"]
    assert [settings.store_options(url).get("region") for url in urls] == ["1", "2", "1", None]


@pytest.mark.parametrize(
    "options",
    [{"memory": "lots"}, {"memory": 0}, {"memory": -1}, {"cache": 1}, {"stores": {"a": {"k": 7}}}],
)
def test_a_wrong_setting_is_refused_and_changes_nothing(options):
    before = dict(settings.configured)
    with pytest.raises(hg.ConfigError, match=next(iter(options))):
        hg.configure(**{"cache": "new", "memory": 5} | options)
    assert settings.configured == before


def test_the_functions_that_open_sources_can_be_pickled():
    assert pickle.loads(pickle.dumps(hg.sources.parquet)) is hg.sources.parquet


def test_workers_get_the_settings():
    hg.configure(memory="3MiB")
    options = {"mesh": make_mesh(), "batch_size": 8, "workers": 1}
    with hg.Loader(range(8), transform=lambda *_: settings.memory(), **options) as loader:
        assert next(loader).tolist() == [3 << 20] * 8
