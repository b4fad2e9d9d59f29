"""Sources in a real store on loopback: at `s3://`, or with TEST_BUCKET_SCHEME=gs at `gs://`."""

import functools
import http.server
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import traceback
import uuid
from unittest import mock

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import filling, main
from hostglobal.data.text.planner import Planner
from hostglobal.io.storage import requests, uploads
from hostglobal.io.storage.urls import Url
from tests import writers
from tests.buckets import KEY, SECRET, Bucket, Proxy
from tests.cli.test_cache import listed
from tests.cli.test_checkpoints import steered_run, write_config
from tests.data.text.corpus import write_tokenizer
from tests.data.views import data
from tests.data.views.chains import chain
from tests.helpers import FIXTURES, drain, eventually, logged, make_mesh, outcome, whole_of
from tests.io.cache import corpus
from tests.io.cache.test_manifests import filtered, write_parquet
from tests.loader.results import test_results as results
from tests.tfds_builder import prepare
from tests.writers import FORMATS, id_of

SCHEME = os.environ.get("TEST_BUCKET_SCHEME", "s3")
ROOT = f"{SCHEME}://data"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Bucket(tmp_path_factory.mktemp("store"), SCHEME)
    yield server
    server.close()


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(requests, "OUTAGE_SECONDS", 0)
    server.proxy.reset()
    return server


@pytest.fixture
def upload(bucket, tmp_path):
    def upload(suffix, counts=(20, 7, 21), size=20):
        name = uuid.uuid4().hex
        return bucket.upload(writers.write(tmp_path / name, suffix, counts, size), f"files/{name}")

    return upload


def load(source, **options):
    defaults = {"mesh": make_mesh(data=2), "batch_size": 4, "transform": id_of, "shuffle": True}
    return hg.Loader(source, **defaults | options)


def stream(source, **options):
    return [whole_of(batch).tolist() for batch in load(source, **options)]


def without_waiting_out_outages(function):
    """`function`, for hosts, which the `bucket` fixture's patch does not reach."""

    def host():
        with mock.patch.object(requests, "OUTAGE_SECONDS", 0):
            return function()

    return host


@pytest.mark.parametrize("shuffle", [True, hg.Blocks(2, size=5)], ids=["perfect", "blocks"])
@pytest.mark.parametrize("suffix", [each for each in FORMATS if each != "array_record"])
def test_a_bucket_gives_what_a_folder_does(bucket, tmp_path, suffix, shuffle):
    folder = writers.write(tmp_path / "data", suffix)
    url = bucket.upload(folder, f"files/{uuid.uuid4().hex} é%20")
    local = writers.read(folder, suffix)
    remote = writers.read(url, suffix)
    assert stream(remote, shuffle=shuffle, epochs=2) == stream(local, shuffle=shuffle, epochs=2)
    load(remote, shuffle=shuffle).set_state(load(local, shuffle=shuffle).get_state())


def test_arrays_and_images_are_read_from_a_bucket(bucket, tmp_path):
    columns = {"id": np.arange(16), "x": np.arange(96.0).reshape(16, 2, 3)}
    for name, column in columns.items():
        np.save(tmp_path / name, column)
    np.savez(tmp_path / "both", **columns)
    for name in ("pets/cat/a.jpg", "pets/dog/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(writers.jpeg("red") + name.encode())
    url = bucket.upload(tmp_path, "misc")
    bucket.put("misc/pets/cat/", b"")  # as a console makes a folder
    for source in (hg.sources.arrays(url), hg.sources.arrays(f"{url}/both.npz")):
        np.testing.assert_equal(
            source.read_batch([9, 0, 9]), {k: v[[9, 0, 9]] for k, v in columns.items()}
        )
        assert source.fingerprint == hg.sources.arrays(tmp_path).fingerprint
        assert stream(source, shuffle=hg.Blocks(2, 3)) == stream(columns, shuffle=hg.Blocks(2, 3))
    assert list(hg.sources.images(f"{url}/pets/")) == list(hg.sources.images(tmp_path / "pets"))


def test_a_buckets_folders_are_checked_for_splits_as_local_ones_are(bucket):
    for name in ("d/train.txt", "d/test.txt", "p/train/cat/0.jpg", "p/train/dog/0.jpg"):
        bucket.put(f"splits/{name}", b"a")
    bucket.put("splits/p/val/dog/0.jpg", b"a")
    for path in ("d", "d/*.txt"):
        with pytest.raises(hg.SourceError, match="several splits"):
            hg.sources.text(f"{ROOT}/splits/{path}")
    assert len(hg.sources.text(f"{ROOT}/splits/d/train*")) == 1
    with pytest.raises(hg.SourceError, match="lacks the class 'cat'"):
        hg.sources.images(f"{ROOT}/splits/p/val")


def test_tfds_takes_the_format_that_it_can_read(bucket, tmp_path):
    folder = shutil.copytree(FIXTURES / "tfds", tmp_path / "tfds")
    path = folder / "squares/1.0.0/dataset_info.json"
    formats = {"fileFormat": "array_record", "alternativeFileFormats": ["tfrecord"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | formats))
    expected = json.loads((FIXTURES / "tfds_order.json").read_text())["train[5:19]"]
    original = hg.sources.tfds(FIXTURES / "tfds/squares", split="train[5:19]")
    for root in (folder, bucket.upload(folder, "tfds")):
        source = hg.sources.tfds("squares", data_dir=root, split="train[5:19]")
        assert np.ravel(stream(source, batch_size=2, shuffle=False)).tolist() == expected
        assert source.fingerprint == original.fingerprint
        options = {"batch_size": 2, "shuffle": hg.Blocks(2, 3)}
        assert stream(source, **options) == stream(original, **options)


def test_array_record_in_a_bucket_says_to_mount_it(bucket, upload, tmp_path):
    with pytest.raises(hg.SourceError, match="only local or mounted"):
        writers.read(upload("array_record"), "array_record")
    builder = prepare(tmp_path, {"id": np.int64}, lambda i: {"id": i})
    with pytest.raises(hg.SourceError, match="only local or mounted"):
        hg.sources.tfds(bucket.upload(builder.data_dir, "made"), split="train")


@pytest.mark.parametrize(
    "pattern", ["*.jsonl", "**/*.jsonl", "*/?.jsonl", "a/**", "[ab]*.jsonl", "x[1].jsonl"]
)
def test_a_glob_in_a_bucket_matches_what_it_does_in_a_folder(bucket, tmp_path, pattern):
    names = [
        "a/1.jsonl",
        "a/10.jsonl",
        "a-b.jsonl",
        "b.jsonl",
        ".c.jsonl",
        "d/e/2.jsonl",
        "x[1].jsonl",
        "x1.jsonl",
    ]
    for i, name in enumerate(names):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        writers.write_jsonl(path, [i])
    url = bucket.upload(tmp_path / "data", "globs")
    local, remote = (hg.sources.jsonl(f"{root}/{pattern}") for root in (tmp_path / "data", url))
    assert list(local) == list(remote)


def test_only_the_wanted_columns_are_fetched_and_each_row_group_once(bucket, upload):
    url = upload("parquet", [64] * 2, size=20_000)
    for columns, least, most in [(["id"], 0, 0.05), (None, 0.95, 1.05)]:
        source = hg.sources.parquet(f"{url}/*", columns=columns)
        assert source._dataset.blocks  # the first use on a cache measures one, which is not counted
        bucket.proxy.reset()
        ids = np.ravel(stream(source, shuffle=hg.Blocks(4), epochs=2))
        assert sorted(ids) == sorted([*range(128)] * 2)
        size = sum(file.size for file in source._dataset.storage.files)
        assert least < bucket.proxy.bytes() / size < most


def test_requests_go_out_together_and_ahead_and_only_neighbours_are_merged(bucket, upload):
    source = writers.read(upload("jsonl", [400], size=500), "jsonl")
    bucket.proxy.reset(delay=0.2)
    with load(source, prefetch=0) as loader:
        next(loader)
        eventually(lambda: len(bucket.proxy.requests) > 30)
    assert bucket.proxy.most_at_once > 16
    for shuffle, most_requests in [(True, 400), (False, 100), (hg.Blocks(2, size=50), 8)]:
        eventually(lambda: not bucket.proxy._at_once)
        bucket.proxy.reset()
        stream(source, shuffle=shuffle)
        assert 0.9 * most_requests <= len(bucket.proxy.requests) <= most_requests + 10
        assert bucket.proxy.bytes() < 1.05 * source._dataset.storage.files[0].size


def test_a_warm_start_from_a_cache_in_the_bucket_is_a_listing_and_a_manifest(
    bucket, upload, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("DATA", upload("tar", [4] * 30))
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{ROOT}/cache")
    config = tmp_path / "run.yaml"
    config.write_text("{source: {kind: tars, paths: '${DATA}/*'}, batch_size: 8}")
    assert main(["prepare", str(config)]) == 0
    assert "indexed 30 files" in capsys.readouterr().out
    bucket.proxy.reset()
    # Trying the transform would fetch a few examples too.
    loader = hg.load_config(config).loader(transform=id_of, allow="random-transform")
    assert ["list-type" in line for line, _ in bucket.proxy.requests] == [True, False]
    assert np.ravel(list(loader)).tolist() == list(range(120))


def test_adding_a_file_makes_no_request_for_an_old_ones_entries(bucket, tmp_path, monkeypatch):
    prefix = f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{ROOT}/{prefix}")
    for number in range(3):
        write_parquet(tmp_path / "data", number)
    filtered(tmp_path / "data")
    stored = bucket.client.list_objects_v2(Bucket="data", Prefix=prefix)["Contents"]
    kinds = ("parquet", "views")
    old_entries = [file["Key"] for file in stored if file["Key"].split("/")[1] in kinds]
    assert len(old_entries) == 6

    write_parquet(tmp_path / "data", 3)
    bucket.proxy.reset()
    source = filtered(tmp_path / "data")
    asked = "\n".join(line for line, _ in bucket.proxy.requests)
    assert [key for key in old_entries if key in asked] == []
    assert source.read_batch([0, 119])["id"].tolist() == [1, 159]


def test_a_cache_in_the_bucket_is_listed_and_removed(bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{ROOT}/cache-{uuid.uuid4().hex}")
    folder = writers.write(tmp_path / "data", "jsonl")
    writers.read(folder, "jsonl")
    index, checksums = listed(capsys)
    assert (index[1], index[4]) == ("jsonl", f"{folder}/00000.jsonl and 2 more")

    assert main(["cache", "remove", index[0]]) == 0
    assert [row[0] for row in listed(capsys)] == [checksums[0]]
    with corpus.builds() as built:
        assert len(list(writers.read(folder, "jsonl"))) == 48
    assert built == {"indexed": 3}


@pytest.mark.parametrize("trouble", ["cut", 503, "down"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_trouble_twice_changes_nothing_and_for_good_is_an_error_on_every_host(
    bucket, upload, run_hosts, trouble, suffix
):
    url = upload(suffix, [8])
    expected = list(writers.read(url, suffix))
    counts = itertools.count()
    source = writers.read(url, suffix)
    bucket.proxy.trouble = lambda line: trouble if next(counts) < 2 else None
    assert list(source) == expected
    assert next(counts) > 2

    bucket.proxy.trouble = lambda line: None if "list-type" in line else trouble
    host = without_waiting_out_outages(lambda: drain(load(writers.read(url, suffix))))
    for steps, error in run_hosts(host):
        assert (steps, type(error)) == ([], hg.SourceError)
        assert f"{url}/00000.{suffix}" in str(error)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "u16"])
@pytest.mark.parametrize("how", ["replaced", "gone"])
def test_an_object_that_changes_during_a_run_is_named(bucket, upload, suffix, how):
    url = upload(suffix)
    # Sampling its rows would leave all of so small a source in memory.
    loader = load(writers.read(url, suffix), check="shapes")
    key = f"{url.removeprefix(ROOT + '/')}/00001.{suffix}"
    if how == "gone":
        bucket.client.delete_object(Bucket="data", Key=key)
    else:
        bucket.put(key, bucket.client.get_object(Bucket="data", Key=key)["Body"].read()[::-1])
    with pytest.raises(hg.SourceError, match=f"00001.{suffix} has changed.*{how}"):
        list(loader)


def test_a_signed_url_is_read_and_no_secret_is_ever_shown(
    bucket, upload, cache_folder, monkeypatch
):
    url = upload("jsonl", [8])
    signed = bucket.signed(f"{url.removeprefix(ROOT + '/')}/00000.jsonl")
    source = hg.sources.jsonl(signed)
    assert [id_of(example) for example in source] == list(range(8))
    errors = []
    for trouble in (403, 503, "down"):
        bucket.proxy.trouble = lambda line, trouble=trouble: trouble
        errors += [
            outcome(functools.partial(hg.sources.jsonl, each)) for each in (signed, f"{url}/*")
        ]
        errors.append(outcome(lambda: source[0]))
    assert all("permission is denied" in str(error) for error in errors[:3])
    bucket.proxy.reset()
    errors += [
        outcome(lambda: hg.sources.jsonl([signed, signed])),
        outcome(lambda: hg.sources.images(signed)),
    ]
    if bucket.is_weed and SCHEME == "s3":  # moto takes any key, and for gs:// the store sees none
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "?")
        errors.append(outcome(lambda: writers.read(url, "jsonl")))
        assert "permission is denied" in str(errors[-1])
    assert {isinstance(error, hg.SourceError) for error in errors} == {True}
    stored = "".join(str(path.read_bytes()) for path in cache_folder.glob("*/*"))
    for text in [stored, *("".join(traceback.format_exception(error)) for error in errors)]:
        assert not [secret for secret in (KEY, SECRET, "Signature=") if secret in text]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (f"{ROOT}/nothing/*.jsonl", f"no file matches {ROOT}/nothing/"),
        (f"{ROOT}/nothing.jsonl", f"{ROOT}/nothing.jsonl is missing"),
        (f"{SCHEME}://other/*.jsonl", f"{SCHEME}://other/ is missing|permission is denied"),
        ("ftp://127.0.0.1/a.jsonl", "starts with s3://"),
        ("http://127.0.0.1:1/*.jsonl", "cannot list"),
    ],
)
def test_a_url_that_leads_nowhere_says_so(bucket, path, message):
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.jsonl(path)


def test_a_host_that_cannot_open_its_data_tells_the_others(bucket, upload, run_hosts, tmp_path):
    url = upload("jsonl")
    config = tmp_path / "run.yaml"
    config.write_text(
        "{source: {kind: jsonl, paths: '${DATA}/*', columns: id}, batch_size: 4, timeout: 60}"
    )

    def host():
        with mock.patch.dict(os.environ, DATA=url + "-typo" * jax.process_index()):
            return outcome(lambda: next(hg.load_config(config).loader()))

    elsewhere, there = run_hosts(without_waiting_out_outages(host))
    assert (type(elsewhere), type(there)) == (hg.HostFailedError, hg.SourceError)
    assert "no file matches" in str(elsewhere)


def test_a_process_exits_cleanly_with_requests_under_way_and_a_fork_does_not_hang(bucket, upload):
    script = """
import os, sys, warnings, hostglobal as hg
source = hg.sources.jsonl(sys.argv[1], columns="id")
warnings.simplefilter("ignore")
if not (child := os.fork()):
    try:
        source[0]
    except hg.SourceError as error:
        os._exit(7 * ("forked" in str(error)))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
mesh = hg.make_mesh({"data": -1})
loader = hg.Loader(source, batch_size=64, mesh=mesh, shuffle=True, epochs=None)
next(loader)
"""
    url = upload("jsonl", [2000])
    bucket.proxy.reset(delay=0.05)
    done = subprocess.run(
        [sys.executable, "-c", script, f"{url}/*"], capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_without_the_extra_a_url_says_what_to_install(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(hg.SourceError, match="s3://unopened/a.*`remote` extra"):
        hg.sources.jsonl("s3://unopened/a")


@pytest.mark.parametrize(
    ("suffix", "shuffle"), [("parquet", True), ("jsonl.zst", hg.Blocks(2, size=5))]
)
def test_text_in_a_bucket_with_the_cache_there_gives_what_a_folder_does(
    bucket, tmp_path, monkeypatch, suffix, shuffle
):
    def rows(folder):
        texts = writers.read(folder, suffix)
        documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0, train_on="text")
        options = {"shuffle": shuffle, "transform": None, "remainder": "drop"}
        loader = load(hg.Pack(documents, seq_len=40, method="fit"), **options)
        return jax.device_get(list(loader)), documents[47], loader.get_state()

    folder = writers.write(tmp_path / "data", suffix)
    tokenizer = write_tokenizer(tmp_path)
    expected = rows(folder)
    url = bucket.upload(folder, f"files/{uuid.uuid4().hex}")
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{url}-cache")
    np.testing.assert_equal(rows(url), expected)
    monkeypatch.setattr(Planner, "_plan", None)  # it is warm
    np.testing.assert_equal(rows(url), expected)


@pytest.mark.parametrize("parallel", [{"read_threads": 3}, {"workers": 2}], ids=str)
@pytest.mark.parametrize("shuffle", [True, hg.Blocks(2, size=5)], ids=["perfect", "blocks"])
def test_threads_and_workers_change_nothing_in_a_bucket(
    bucket, tmp_path, monkeypatch, parallel, shuffle
):
    def mix(root):
        parts = {each: writers.read(f"{root}/{each}", each) for each in suffixes}
        texts = hg.sources.tokenized(parts["jsonl"], tokenizer=write_tokenizer(tmp_path), eos=0)
        return hg.Mix(parts | {"text": texts, "rows": hg.Pack(texts, seq_len=8)})

    def steps(loader, count):
        return [whole_of(batch).tolist() for batch in itertools.islice(loader, count)]

    suffixes = ["jsonl", "tar.gz", "parquet", "idx", "u16"]
    for each in suffixes:
        writers.write(tmp_path / "data" / each, each)
    options = {"shuffle": shuffle, "epochs": None, "batch_size": 14}
    expected = steps(load(mix(tmp_path / "data"), **options), 20)
    url = bucket.upload(tmp_path / "data", f"files/{uuid.uuid4().hex}")
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{url}-cache")
    with load(mix(url), **options, **parallel) as loader:
        assert steps(loader, 12) == expected[:12]
        loader.seek(5)
        assert steps(loader, 15) == expected[5:]


@pytest.mark.parametrize("form", ["parquet", "jsonl", "jsonl.gz"])
def test_chains_of_views_in_a_bucket_give_what_a_list_does(bucket, tmp_path, monkeypatch, form):
    folder = tmp_path / "data"
    folder.mkdir()
    _, items = data.write(folder, form)
    url = bucket.upload(folder, f"files/{uuid.uuid4().hex}")
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{url}-cache")
    source = getattr(hg.sources, form.partition(".")[0])(f"{url}/*")
    for seed in range(5):
        view, kept = chain(random.Random(seed), source, items)
        found = stream(view, batch_size=2, epochs=2, transform=lambda x, _: np.int32(x["id"]))
        assert sorted(np.ravel(found)) == sorted(2 * [example["id"] for example, _ in kept])


def test_a_run_outlasts_an_outage_and_its_cache_rebuilds_nothing(bucket, tmp_path, monkeypatch):
    """The outage is counted in refusals, of which obstore alone would take four."""
    corpus.write(tmp_path)
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{ROOT}/{uuid.uuid4().hex}")
    source = corpus.documents(tmp_path)
    refusals = itertools.count()
    bucket.proxy.trouble = lambda line: 503
    with corpus.builds() as built:
        for read in (lambda: source[0], lambda: corpus.documents(tmp_path)):
            with pytest.raises(hg.SourceError, match="503"):
                read()
        monkeypatch.setattr(requests, "OUTAGE_SECONDS", 180)
        monkeypatch.setattr(requests, "_quiet_until", 0)
        bucket.proxy.trouble = lambda line: 503 if next(refusals) < 9 else None
        with logged() as lines:
            corpus.assert_right(source)
    assert not built
    (line,) = lines
    assert "503" in line and "Trying again" in line


def test_damage_to_a_cache_in_a_bucket_is_mended(bucket, tmp_path, monkeypatch):
    corpus.write(tmp_path)
    prefix = uuid.uuid4().hex
    monkeypatch.setenv("HOSTGLOBAL_CACHE", f"{ROOT}/{prefix}")
    source = corpus.documents(tmp_path)
    listed = bucket.client.list_objects_v2(Bucket="data", Prefix=prefix)["Contents"]
    first, second = (each for each in listed if each["Key"].endswith(".bin"))
    bucket.put(first["Key"], bytes(first["Size"]))
    bucket.put(second["Key"], b"")
    with corpus.builds() as built:
        corpus.assert_right(source)
    assert built == {"tokenized": 2}


def test_options_for_a_prefix_win_over_the_environment(bucket, upload, monkeypatch):
    here = upload("jsonl")
    there = upload("jsonl")
    other = Proxy(bucket.port, SCHEME)
    option = {"s3": "endpoint", "gs": "base_url"}[SCHEME]
    hg.configure(stores={there: {option: f"http://127.0.0.1:{other.port}"}})
    assert list(writers.read(here, "jsonl")) == list(writers.read(there, "jsonl"))
    other.close()
    for proxy, own, foreign in ((bucket.proxy, here, there), (other, there, here)):
        assert proxy.bytes(own[-32:]) and not proxy.bytes(foreign[-32:])


def test_urls_that_differ_in_their_query_are_different_files_unless_it_only_signs_them():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = b'{"id": 1}\n{"id": 2}\n' if "file=a" in self.path else b'{"id":         333}\n'
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = body[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/20")
            self.send_header("Content-Length", str(len(part)))
            self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
            self.end_headers()
            self.wfile.write(part)

    def ids(*queries):
        urls = [f"http://127.0.0.1:{server.server_port}/get?{query}" for query in queries]
        return [id_of(example) for example in hg.sources.jsonl(urls)]

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert (ids("file=a"), ids("file=b"), ids("file=b", "file=a")) == (
            [1, 2],
            [333],
            [333, 1, 2],
        )
        assert (ids("sp=file=a"), ids("sp=file=b")) == ([1, 2], [333])  # with no `sig`, it is data
        with corpus.builds() as built:
            assert ids("X-Amz-Date=1&file=a&X-Amz-Signature=2") == [1, 2]
            assert ids("file=b&se=1&sp=r&sig=3") == [333]
        assert not built
        server.shutdown()


def test_results_in_a_bucket_outlive_a_failing_store_and_an_older_job(bucket):
    url = f"{ROOT}/{uuid.uuid4().hex}"
    proxy = bucket.proxy
    proxy.trouble = lambda line: 403 if line.startswith("PUT") and "-000002-" in line else None
    with pytest.raises(hg.SourceError, match="cannot be written: permission is denied"):
        results.run(url)
    proxy.reset()
    assert len(results.ids_in(url)) == 8
    with pytest.raises(hg.StateError, match="another job has opened"):
        results.run(url, columns=lambda batch: [results.run(url), {"id": batch}][1])
    assert results.ids_in(url) == list(range(results.COUNT)) and results.run(url) == 0


def test_a_pattern_lists_only_its_own_folder_and_a_folder_is_read_whole(bucket, tmp_path):
    name = uuid.uuid4().hex
    url = bucket.upload(writers.write(tmp_path / "data", "parquet"), name)
    bucket.upload(FIXTURES / "mds/zstd", f"{name}/mds")
    assert len(hg.sources.parquet(url)) == 48 and len(hg.sources.mds(f"{url}/mds")) == 6
    bucket.proxy.reset()
    assert len(hg.sources.parquet(f"{url}/*.parquet")) == 48
    (listing,) = (line for line, _ in bucket.proxy.requests if "list-type" in line)
    assert "delimiter=%2F" in listing


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_a_cold_prepare_fetches_each_file_once(bucket, upload, tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr(filling, "_GROUP_BYTES", group_bytes)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # so that it is put back afterwards
    url = upload("jsonl.gz", size=2000)
    tokenizer = write_tokenizer(tmp_path)
    steps = [
        {"filter": [["id", ">", 2]]},
        {"tokenize": {"tokenizer": str(tokenizer), "eos": 0, "keep": ["id"]}},
        {"pack": {"seq_len": 16}},
    ]
    source = {"kind": "jsonl", "paths": f"{url}/*", "then": steps}
    config = tmp_path / "data.yaml"
    config.write_text(json.dumps({"source": source}))
    bucket.proxy.reset()
    assert main(["prepare", str(config), "--workers", "1"]) == 0
    assert bucket.proxy.bytes(".gz") == sum(x.stat().st_size for x in tmp_path.glob("*/*.gz"))


def test_a_folder_that_is_named_as_a_file_gives_its_files(bucket, tmp_path):
    """Spark writes a table so."""
    name = uuid.uuid4().hex
    folder = writers.write(tmp_path / "data", "parquet")
    (folder / "_SUCCESS").touch()
    table = bucket.upload(folder, f"{name}/train.parquet")
    bucket.put(f"{name}/one.parquet", (folder / "00001.parquet").read_bytes())
    source = hg.sources.parquet([table, f"{ROOT}/{name}/one.parquet"])
    assert list(map(id_of, source)) == [*range(48), *range(20, 27)]


def test_a_file_with_more_parts_than_a_store_allows_gets_larger_ones(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "_MOST_PARTS", 2)  # so that 11 MiB stand for 55 GiB
    content = random.Random(0).randbytes(11 << 20)
    (tmp_path / "large").write_bytes(content)
    key = uuid.uuid4().hex
    uploads.put(Url(ROOT, key), tmp_path / "large")
    assert sum("partNumber" in line for line, _ in bucket.proxy.requests) == 2
    assert bucket.client.get_object(Bucket="data", Key=key)["Body"].read() == content


def test_seen_reads_a_checkpoint_in_a_bucket(bucket, tmp_path, capsys):
    config = write_config(tmp_path)
    steered_run(config)
    name = f"runs/{uuid.uuid4().hex}/30"
    bucket.put(f"{name}/data/metadata", (tmp_path / "state.json").read_bytes())
    for path in (name, f"{name}/data/", f"{name}/data/metadata"):
        assert main(["seen", str(config), f"{ROOT}/{path}"]) == 0
        assert "skipped: steps 3-4" in capsys.readouterr().out
    assert main(["seen", str(config), f"{ROOT}/{name}0"]) == 1
    assert "is missing" in capsys.readouterr().err
