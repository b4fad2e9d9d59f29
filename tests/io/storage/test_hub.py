"""Sources on a hub that is served on loopback."""

import pickle

import pytest

import hostglobal as hg
from hostglobal.io.storage import requests
from tests.io.storage.servers import ROOT, Hub
from tests.writers import id_of


def ids(source):
    return list(map(id_of, source))


def test_a_glob_a_folder_a_range_and_a_revision_each_name_files(hub):
    for paths in (f"{ROOT}/**/*.parquet", f"{ROOT}/parquet/en/*", ROOT, f"{ROOT}@main/parquet"):
        assert ids(hg.sources.parquet(paths)) == [0, 1, 2, 3, 4]
    assert ids(hg.sources.jsonl(f"{ROOT}/jsonl/en/{{00001..00002}}.jsonl")) == [2, 3, 4]
    for revision in ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        assert ids(hg.sources.jsonl(f"{ROOT}@{revision}/a b.jsonl")) == [9]


def test_a_warm_cache_lists_nothing_and_keeps_its_commit(hub, cache_folder, tmp_path):
    pattern = f"{ROOT}/jsonl/**"
    hg.sources.jsonl(pattern)
    hub.commit({"jsonl/new.jsonl": b'{"id": 7}'})
    hub.requests.clear()
    source = hg.sources.jsonl(pattern)
    assert not hub.requests and ids(pickle.loads(pickle.dumps(source))) == [0, 1, 2, 3, 4]
    assert not any(
        Hub.TOKEN.encode() in x.read_bytes() for x in cache_folder.rglob("*") if x.is_file()
    )
    hg.configure(cache=tmp_path / "another")
    assert ids(hg.sources.jsonl(pattern)) == [7]


def test_signed_urls_are_reused_and_renewed_and_a_rate_limit_is_waited_out(hub, caplog):
    hub.refusals = 1
    source = hg.sources.parquet(ROOT)
    hub.requests.clear()
    assert id_of(source[0]) == 0 and not hub.requests
    hub.signature = "secret-1"
    hub.refusals = 1
    assert id_of(source[4]) == 4 and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://datasets/lab/other/*", "no such repository, or it is private.*HF_TOKEN"),
        (f"{ROOT}@v9/*", "no such revision"),
        (f"{ROOT}/nowhere/*", "is missing"),
        (f"{ROOT}/parquet/*.parquet", "no file matches"),
        ("hf://datasets/corpus", "OWNER/NAME"),
    ],
)
def test_a_mistake_is_named(hub, path, message):
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.parquet(path)


def test_a_hub_that_stays_down_is_named_without_secrets(hub, monkeypatch):
    monkeypatch.setattr(requests, "OUTAGE_SECONDS", 0)
    source = hg.sources.parquet(ROOT)
    hub.signature = "secret-1"
    hub.refusals = 99
    with pytest.raises(hg.SourceError, match=r"00000.parquet cannot be read \(429\)"):
        source[0]
