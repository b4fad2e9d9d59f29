"""Sources on a hub that is served on loopback."""

import collections
import pickle

import pytest

import hostglobal as hg
from hostglobal.io.storage import hub_links, kept_files
from tests import writers
from tests.helpers import make_mesh, whole_of
from tests.io.storage.servers import ROOT, Hub, pointed_at, serving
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
        ("hf://buckets/lab/corpus/*.parquet", "Storage Buckets.*hf buckets"),
    ],
)
def test_a_mistake_is_named(hub, path, message):
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.parquet(path)


def test_a_hub_that_stays_down_is_named_without_secrets(hub, clock):
    source = hg.sources.parquet(ROOT)
    hub.signature = "secret-1"
    hub.refusals = 9999
    with pytest.raises(hg.SourceError, match=r"00000.parquet cannot be read \(429\)") as refusal:
        source[0]
    assert "secret" not in str(refusal.value)
    assert 3600 < clock.skipped + 60 < 4200


def commit_files(hub, folder, suffix):
    """Puts 120 examples on the hub, in 3 files."""
    written = writers.write(folder / "many", suffix, [40] * 3).iterdir()
    hub.commit({path.name: path.read_bytes() for path in written})


def epoch(source, shuffle=True):
    options = {"mesh": make_mesh(data=2), "batch_size": 8, "transform": id_of, "shuffle": shuffle}
    return sorted(id_ for batch in hg.Loader(source, **options) for id_ in whole_of(batch).tolist())


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"], ids=["linked", "served by the hub"])
def test_an_epoch_asks_the_hub_once_for_each_file_and_for_no_range(hub, tmp_path, suffix):
    commit_files(hub, tmp_path, suffix)
    for _ in ("cold", "warm"):
        hub.requests.clear()
        assert epoch(writers.read(ROOT, suffix), hg.Blocks(2, size=5)) == list(range(120))
        assert set(collections.Counter(hub.requests).values()) <= {1, 2}  # a listing has 2 pages
        assert len(hub.resolves) == len(set(hub.resolves)) <= 3
    assert hub.ranges == []


def test_each_real_host_asks_once_for_each_file(hub, tmp_path, run_hosts):
    from huggingface_hub import constants

    commit_files(hub, tmp_path, "parquet")
    endpoint = constants.ENDPOINT

    def host():
        with pointed_at(endpoint):
            return epoch(hg.sources.parquet(ROOT))

    assert run_hosts(host) == [list(range(120))] * 2
    assert list(collections.Counter(hub.resolves).values()) == [2, 2, 2]


def test_many_reads_that_find_a_link_expired_renew_it_once(hub, tmp_path):
    commit_files(hub, tmp_path, "parquet")
    file = hg.sources.parquet(ROOT)._dataset.storage.files[0]
    hub.signature = "secret-1"
    hub.requests.clear()
    content = (tmp_path / "many/00000.parquet").read_bytes()
    starts = range(0, 1000, 20)
    assert file.read(starts, [4] * 50) == [content[start : start + 4] for start in starts]
    assert len(hub.resolves) == 1


def test_a_link_that_is_refused_though_it_is_new_is_named(hub):
    with (
        serving(lambda request: (403, {}, b"")) as hub.storage_url,
        pytest.raises(hg.SourceError, match=r"refuses the hub's links \(403\)") as refusal,
    ):
        hg.sources.parquet(f"{ROOT}/parquet/en/00000.parquet")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("why", ["too large", "no room"])
def test_a_file_that_the_hub_serves_and_that_is_not_kept_is_read_by_range(
    hub, tmp_path, monkeypatch, why
):
    if why == "too large":
        monkeypatch.setattr(hub_links, "MOST_SENT_WHOLE", 10)
    else:
        monkeypatch.setattr(kept_files, "_MOST_BYTES", 0)
    commit_files(hub, tmp_path, "jsonl")
    assert epoch(hg.sources.jsonl(ROOT)) == list(range(120))
    assert len(hub.resolves) == 3 and hub.ranges


def test_a_mirror_that_sends_us_on_to_the_hub_binds_no_link(hub, tmp_path):
    from huggingface_hub import constants

    commit_files(hub, tmp_path, "parquet")
    hg.sources.parquet(ROOT)  # for its listing
    hub.is_private = False  # the token is for the mirror alone
    endpoint = constants.ENDPOINT
    hub.requests.clear()
    with (
        serving(lambda request: (308, {"Location": endpoint + request.path}, b"")) as mirror,
        pointed_at(mirror),
    ):
        assert epoch(hg.sources.parquet(ROOT)) == list(range(120))
    assert len(hub.resolves) == 3 and hub.ranges == []


def test_the_pauses_of_a_rate_limit_are_no_outage(hub, clock, caplog):
    """Three files, at one request in 5 minutes, need two pauses that each outlast an outage."""
    hub.limit = 1
    hub.clock = clock.monotonic
    assert ids(hg.sources.parquet(ROOT)) == [0, 1, 2, 3, 4]
    assert 590 < clock.skipped < 700
    assert "asks for a pause of 300 s" in caplog.text
