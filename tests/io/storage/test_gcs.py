"""Where Google Cloud Storage differs from S3, on a stand-in that has those ways."""

import ast
import concurrent.futures
import pickle
import re
import shutil
import threading
from unittest import mock

import jax
import pytest

import hostglobal as hg
from hostglobal.io.cache import generations
from hostglobal.io.storage import uploads
from hostglobal.io.storage.listing import below, one
from tests import writers
from tests.buckets import GOOGLE_KEY
from tests.helpers import FIXTURES
from tests.io.cache import corpus
from tests.io.storage.servers import Gcs, serving

FILES = "gs://data/files/*"
CONTENTS = {"files/a.jsonl": b'{"id": 1}\n{"id": 2}\n', "files/b.jsonl": b'{"id": 3}\n'}


@pytest.fixture
def gcs(monkeypatch):
    gcs = Gcs()
    with serving(gcs) as endpoint:
        monkeypatch.setenv("GOOGLE_BASE_URL", endpoint)
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", GOOGLE_KEY)
        yield gcs


@pytest.fixture
def composites(gcs):
    for key, content in CONTENTS.items():
        gcs.put(key, content, is_composite=True)
    return gcs


def ids(source):
    return [example["id"] for example in source]


def test_32_hosts_fill_a_cold_cache_and_none_waits_for_its_turn(gcs, monkeypatch, caplog):
    """The store's clock stands still, so no name can ever be written a second time."""
    monkeypatch.setenv("HOSTGLOBAL_CACHE", "gs://data/cache")
    monkeypatch.setattr("hostglobal.io.storage.requests._MOST_ASKED_WAIT", 0)
    gcs.clock = lambda: 0.0
    gcs.put("files/a.jsonl", CONTENTS["files/a.jsonl"])

    # Threads stand in for hosts. All have missed the entry before any may write it.
    all_have_missed = threading.Barrier(32, timeout=60)
    real_put = uploads.put

    def put(url, path):
        all_have_missed.wait()
        real_put(url, path)

    monkeypatch.setattr(uploads, "put", put)
    monkeypatch.setattr("hostglobal.io.cache.builder._BUILT_AT_ONCE", 1)
    with concurrent.futures.ThreadPoolExecutor(32) as hosts:
        sources = list(hosts.map(hg.sources.jsonl, [FILES] * 32))

    assert [ids(source) for source in sources] == [[1, 2]] * 32
    assert not caplog.records
    written = [key for method, key, status in gcs.requests if (method, status) == ("PUT", 200)]
    assert [key.split("/")[1] for key in written] == ["jsonl", "manifests"]


def test_real_hosts_write_the_same_bytes_under_each_name(run_hosts, tmp_path):
    """That is why one can accept another's entry."""
    corpus.write(tmp_path)

    def host():
        cache = tmp_path / f"cache-{jax.process_index()}"
        with mock.patch.dict("os.environ", HOSTGLOBAL_CACHE=str(cache)):
            corpus.all_rows(corpus.documents(tmp_path))
        return {str(path.relative_to(cache)): data for path, data in corpus.files_of(cache).items()}

    first, second = run_hosts(host)
    assert first == second
    assert {"tokenized", "packed", "manifests"} <= {name.split("/")[0] for name in first}


@pytest.mark.parametrize("damage", [lambda content: content[::-1], lambda content: content[:9]])
def test_an_entry_that_is_there_with_other_bytes_is_replaced(gcs, monkeypatch, clock, damage):
    monkeypatch.setenv("HOSTGLOBAL_CACHE", "gs://data/cache")
    gcs.clock = clock.monotonic
    gcs.put("files/a.jsonl", CONTENTS["files/a.jsonl"])
    hg.sources.jsonl(FILES)
    sound = {key: stored.content for key, stored in gcs.objects.items() if "cache/" in key}
    for key, content in sound.items():
        gcs.put(key, damage(content))
    assert ids(hg.sources.jsonl(FILES)) == [1, 2]
    assert {key: gcs.objects[key].content for key in sound} == sound


@pytest.mark.parametrize("paths", [FILES, [f"gs://data/{key}" for key in CONTENTS]], ids=str)
def test_new_metadata_on_a_composite_object_ends_no_run_and_spoils_no_cache(composites, paths):
    hg.sources.jsonl(paths)
    running = hg.sources.jsonl(paths)  # it is warm, so it has read nothing yet
    composites.change_metadata("files/b.jsonl")
    assert ids(running) == [1, 2, 3]
    with corpus.builds() as built:
        hg.sources.jsonl(paths)
    assert not built

    # A worker gets the files by pickle.
    pickled = pickle.dumps(hg.sources.jsonl(paths))
    composites.change_metadata("files/b.jsonl")
    assert ids(pickle.loads(pickled)) == [1, 2, 3]


def test_new_contents_of_the_same_size_are_still_noticed(composites):
    running = hg.sources.jsonl(FILES)
    composites.put("files/b.jsonl", b'{"id": 4}\n', is_composite=True)
    with pytest.raises(hg.SourceError, match="b.jsonl has changed"):
        ids(running)
    with corpus.builds() as built:
        assert ids(hg.sources.jsonl(FILES)) == [1, 2, 4]
    assert built == {"indexed": 1}


def test_a_file_that_the_cache_knows_nothing_of_outlasts_new_metadata_too(composites):
    file = one("gs://data/files/b.jsonl")
    composites.change_metadata("files/b.jsonl")
    assert file.head() == CONTENTS["files/b.jsonl"]


def test_a_warm_start_asks_about_no_composite_object(composites):
    hg.sources.jsonl(FILES)
    composites.requests.clear()
    hg.sources.jsonl(FILES)
    assert composites.requests == [("GET", "", 200)]


def test_entries_from_before_generations_were_kept_stay_in_use(composites, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr(generations, "restamp", lambda files: None)
        hg.sources.jsonl(FILES)
    with corpus.builds() as built:
        hg.sources.jsonl(FILES)
        composites.change_metadata("files/a.jsonl")
        hg.sources.jsonl(FILES)
    assert not built


def test_frozen_generations_give_the_first_etags(composites, cache_folder):
    def versions():
        files = [open_file() for open_file in below("gs://data/files").values()]
        generations.restamp(files)
        return [(file.stamp.version, file.generation) for file in files]

    shutil.copytree(FIXTURES / "generations_v1", cache_folder)
    expected = [("-C1001EAE=", "1001"), ("-C1002EAE=", "1002")]
    assert versions() == expected and len(composites.requests) == 1  # by the list's entry
    composites.change_metadata("files/a.jsonl")
    assert versions() == expected  # by each object's


@pytest.mark.parametrize("paths", [FILES, "gs://data/files/b.jsonl"])
def test_a_bucket_whose_requester_pays_names_the_option_that_opens_it(gcs, paths):
    gcs.put("files/b.jsonl", CONTENTS["files/b.jsonl"])
    gcs.payer = "PROJECT"
    with pytest.raises(hg.SourceError, match="requester pays") as refusal:
        hg.sources.jsonl(paths)
    advised = ast.literal_eval(re.search(r"stores=(.*)\.$", str(refusal.value))[1])
    advised["gs://data"]["client_options"]["allow_http"] = True  # the stand-in has no TLS
    hg.configure(stores=advised)
    assert ids(hg.sources.jsonl(paths)) == [3]


MARKERS = ["", "cat/", "cat/young/", "cat/young/small/", "empty/", "cat_$folder$"]


@pytest.mark.parametrize("paths", ["gs://data/pets", "gs://data/pets/**"])
def test_the_objects_that_stand_for_folders_are_passed_over(gcs, paths):
    for marker in MARKERS:
        gcs.put(f"pets/{marker}", b"")
    gcs.put("pets/cat/young/small/a.jsonl", b'{"id": 1}')
    assert ids(hg.sources.jsonl(paths)) == [1]
    assert list(below("gs://data/pets")) == ["cat/young/small/a.jsonl"]

    gcs.put("pets/cat/b.jsonl", b"")
    with pytest.raises(hg.SourceError, match="b.jsonl is empty"):
        hg.sources.jsonl(paths)


@pytest.mark.parametrize("marker", ["train.parquet/", "train.parquet"])
def test_a_folder_that_is_named_as_a_file_is_read_beside_its_marker(gcs, tmp_path, marker):
    gcs.put(marker, b"")
    for path in writers.write(tmp_path / "data", "parquet", [2, 1]).iterdir():
        gcs.put(f"train.parquet/{path.name}", path.read_bytes())
    assert list(map(writers.id_of, hg.sources.parquet("gs://data/train.parquet"))) == [0, 1, 2]
