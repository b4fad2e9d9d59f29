"""`Pack` on conversations with images, and those rows in a loader.

Each image has a height of its own and as many tokens, so a row's tokens say which images it needs.
"""

import itertools
import json
import shutil

import jax
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.planner import Planner
from hostglobal.data.text.tokenizer import Tokenizer
from tests.buckets import Bucket
from tests.data.text.corpus import write_jsonl
from tests.data.text.images.pictures import (
    chats,
    heights,
    picture,
    record,
    runs_of_image_tokens,
)
from tests.helpers import FIXTURES, logged, make_mesh
from tests.io.cache.test_entries import freeze_stamps

HOST = {"*": "batch", "images": "host"}


def heights_by_record(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 13, rng.integers(0, 5)).tolist() for _ in range(count)]


def write_records(folder, count=40, name="a", seed=0):
    """JSONL whose images are files. Each record has files of its own."""
    folder.mkdir(exist_ok=True)
    records = []
    for number, of_record in enumerate(heights_by_record(count, seed)):
        names = [f"{name}-{number}-{i}.png" for i in range(len(of_record))]
        for file_name, height in zip(names, of_record):
            (folder / file_name).write_bytes(picture(height))
        records.append(record(names) | {"id": number})
    return write_jsonl(folder / f"{name}.jsonl", records)


def write_parquet(path, count, rows_in_group, width=5):
    rows = []
    for number, of_record in enumerate(heights_by_record(count)):
        images = [{"bytes": picture(height, width, noise=number)} for height in of_record]
        rows.append(record(images))
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=rows_in_group)
    return path


def with_heights(row, rng):
    found = heights(row.pop("images"))
    return row | {"heights": np.array(found + [0] * (8 - len(found)), np.int32)}


def loader_of(source, **options):
    defaults = {"batch_size": 2, "mesh": make_mesh(data=2), "transform": with_heights}
    return hg.Loader(source, **defaults | options)


def checked_heights(batches):
    """Those of all the images, once each row is seen to have the ones that its tokens are for."""
    found = []
    for batch in batches:
        for inputs, of_row in zip(np.asarray(batch["inputs"]), np.asarray(batch["heights"])):
            assert runs_of_image_tokens(inputs) == of_row[of_row > 0].tolist()
            found += of_row[of_row > 0].tolist()
    return sorted(found)


@pytest.fixture
def documents(tmp_path):
    return chats(hg.sources.jsonl(write_records(tmp_path / "data")), keep=["id"])


@pytest.mark.parametrize("options", [{"max_images": 4}, {"max_images": 7, "max_segments": 2}, {}])
def test_rows_have_whole_documents_and_their_images_in_order(documents, options):
    rows = hg.Pack(documents, seq_len=160, keep=["id"], **options)
    expected = heights_by_record(40)
    for row in rows:
        assert heights(row["images"]) == [h for number in row["id"] for h in expected[number]]
        assert heights(row["images"]) == runs_of_image_tokens(row["inputs"])
        assert len(row["id"]) <= options.get("max_segments", 40)
        for segment, number in enumerate(row["id"], start=1):
            tokens = documents[number]["tokens"]
            assert row["inputs"][row["segment_ids"] == segment].tolist() == tokens[:-1].tolist()
    assert sorted(number for row in rows for number in row["id"]) == list(range(40))
    counts = [len(row["images"]) for row in rows]
    assert (rows.summary["images"], rows.summary["most_images"]) == (sum(counts), max(counts))
    assert max(counts) <= options.get("max_images", 160)


@pytest.mark.parametrize("max_images", [6, 11, 12, 24])
def test_rows_are_nearly_as_few_as_tokens_and_images_allow(max_images):
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 5, 600)
    lengths = [int(rng.integers(5, 60) + rng.integers(2, 45, count).sum()) for count in counts]
    documents = [{"tokens": [1] * n, "images": [b""] * k} for n, k in zip(lengths, counts)]
    rows = hg.Pack(documents, seq_len=448, max_images=max_images)
    least = max((sum(lengths) - len(lengths)) / 448, counts.sum() / max_images)
    assert least / len(rows) > 0.97
    assert rows.summary["most_images"] <= max_images


def test_a_document_with_images_is_never_cut():
    short = record([picture(2)] * 3)
    long_text = record([], question="x" * 99)
    documents = chats([short, long_text, record([picture(99)])])
    for too_long in ("error", "split", "truncate"):
        with pytest.raises(hg.SourceError, match="example 2 has 12. tokens.*never cut"):
            hg.Pack(documents, seq_len=64, too_long=too_long)
    with pytest.raises(hg.SourceError, match="example 0 has 3 images, but max_images is 2"):
        hg.Pack(documents, seq_len=256, max_images=2)
    with pytest.raises(hg.ConfigError, match='"concat" splits'):
        hg.Pack(documents, seq_len=256, method="concat")

    with logged() as lines:
        assert hg.Pack(documents[:2], seq_len=64, too_long="split").summary["split"] == 1
        summary = hg.Pack(documents, seq_len=256, max_images=2, too_long="drop").summary
    assert (summary["dropped"], summary["images"]) == (1, 1)
    assert "1 of 3 documents have more than 257 tokens or more than 2 images" in lines[-1]

    # Prompts have no mask, and are kept whole all the same.
    prompts = chats([short] * 3, train_on=None)
    assert hg.Pack(prompts, seq_len=50).summary["split"] == 0


def test_documents_have_images_only_if_they_were_made_so_or_max_images_is_given():
    assert "images" not in hg.Pack([{"tokens": [1, 2], "images": [b"a"]}], seq_len=4)[0]
    with pytest.raises(hg.ConfigError, match="have no images"):
        hg.Pack(chats([record([])], images=None), seq_len=64, max_images=1)


def test_images_follow_their_documents_through_views(documents):
    expected = heights_by_record(40)
    weights = [{"w": np.ones(len(each["tokens"])), "id": each["id"]} for each in documents]
    text_only = chats([record([]) | {"id": 40}], images=None, keep=["id"])
    expected.append([])
    cases = [
        (documents.filter([("len(images)", ">", 2)]), {}),
        (documents.select([7, 3, 30, 3]), {}),
        (hg.sources.concat([text_only, documents[5:15]]), {}),
        (documents.map(lambda each: each | {"more": 1}), {}),
        (hg.sources.zip([documents, weights]), {"align": ["w"]}),
        (hg.sources.zip([weights, documents]), {}),
    ]
    for view, options in cases:
        rows = list(hg.Pack(view, seq_len=160, max_images=5, keep=["id"], **options))
        assert sum(len(row["id"]) for row in rows) == len(view)
        for row in rows:
            assert heights(row["images"]) == [h for number in row["id"] for h in expected[number]]
            assert len(row["images"]) <= 5


def test_without_a_transform_images_are_a_leaf_on_the_host(documents):
    rows = hg.Pack(documents, seq_len=160, max_images=4)
    batch = next(loader_of(rows, transform=None, partition=HOST))
    assert list(batch["images"].value) == [rows[0]["images"], rows[1]["images"]]
    with pytest.raises(hg.HostGlobalError, match='(?s)images.*"host"'):
        next(loader_of(rows, transform=None))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.program)])
def test_an_excluded_documents_images_go_with_it_and_are_never_read(tmp_path, workers):
    paths = [write_records(tmp_path / "data", 12, name) for name in "ab"]
    parts = [hg.Pack(chats(hg.sources.jsonl(path)), seq_len=160, max_images=8) for path in paths]
    rows = hg.sources.concat(parts)
    expected = heights_by_record(12)
    (tmp_path / "data/b-0-0.png").unlink()
    options = {"batch_size": len(rows), "mesh": make_mesh(data=1), "workers": workers}

    with pytest.raises(hg.SourceError, match="image 0 of record 0 of .*b.jsonl is .* missing"):
        next(loader_of(rows, **options))
    with loader_of(rows, **options) as loader:
        loader.exclude([{"file": str(paths[1]), "record": 0}])
        kept = [*expected, *expected[1:]]
        assert checked_heights([next(loader)]) == sorted(itertools.chain(*kept))
        assert loader.seen()[None]["targets"] == 2 * len(kept)


def test_skip_bad_skips_just_the_row_of_a_damaged_image(documents, tmp_path):
    rows = hg.Pack(documents, seq_len=160, max_images=4)
    (tmp_path / "data/a-0-0.png").write_bytes(b"damaged")
    with logged() as lines:
        _, valid = next(loader_of(rows, skip_bad=1, with_valid=True))
    assert valid.tolist() == [False, True]
    assert "image 0 of record 0" in lines[0]


def test_waves_have_images_too(tmp_path):
    for seed in range(2):
        write_records(tmp_path / "data", 10, f"part{seed}", seed)

    def rows(files, too_long="drop"):
        documents = chats(hg.sources.jsonl(files), special="error", bad="error")
        return hg.Pack(documents, seq_len=160, max_images=4, too_long=too_long)

    pattern = str(tmp_path / "data/*.jsonl")
    whole = rows(pattern)
    rolling = hg.Rolling(pattern, rows, files=1)
    with loader_of(rolling, batch_size=1, mesh=make_mesh(data=1), epochs=None) as loader:
        found = checked_heights(itertools.islice(loader, len(whole)))
    assert found == sorted(height for row in whole for height in heights(row["images"]))

    cutting = hg.Rolling(pattern, lambda files: rows(files, "truncate"), files=1)
    with pytest.raises(hg.ConfigError, match="late wave"):
        next(loader_of(cutting, epochs=None))


def test_no_row_group_serves_two_blocks_of_rows(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", count=600, rows_in_group=70)
    rows = hg.Pack(chats(hg.sources.parquet(path)), seq_len=160, max_images=8)
    dataset = dataset_of(rows)
    origins = dataset.origins(np.arange(len(rows)))
    groups_by_block = [
        {origin["record"] // 70 for row in origins[start : start + count] for origin in row}
        for start, count in zip(dataset.blocks.starts, dataset.blocks.rows)
    ]
    assert groups_by_block == [{0, 1}, {2, 3}, {4, 5}, {6, 7}, {8}]
    assert dataset.blocks.spread == 2

    (row,) = dataset.indices_of({str(path): np.array([300])})
    assert 300 in [origin["record"] for origin in origins[row]]

    # A full shuffle would fetch each row group again and again, unless they all fit.
    hg.configure(memory=int(dataset.blocks.decoded.sizes.sum()))
    with pytest.raises(hg.ConfigError, match=r"fetch each again and again.*hg.Blocks"):
        loader_of(rows, shuffle=True)
    assert checked_heights([next(loader_of(rows, shuffle=hg.Blocks(1)))])


@pytest.mark.program
def test_from_a_bucket_an_epoch_fetches_each_byte_about_once(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "tables/a.parquet", count=1600, rows_in_group=70, width=30)
    write_records(tmp_path / "files", 6)
    (tmp_path / "store").mkdir()
    bucket = Bucket(tmp_path / "store")
    try:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        records = hg.sources.jsonl(bucket.upload(tmp_path / "files", "files") + "/a.jsonl")
        assert [heights(each["images"]) for each in chats(records)] == heights_by_record(6)

        url = bucket.upload(tmp_path / "tables", "tables")
        chats(hg.sources.parquet(url))  # so that tokenizing is not counted
        bucket.proxy.reset()

        rows = hg.Pack(chats(hg.sources.parquet(url)), seq_len=160, max_images=8)
        hg.configure(memory=int(dataset_of(rows).blocks.decoded.sizes.sum()) // 2)
        options = {"shuffle": hg.Blocks(2), "remainder": "pad", "with_valid": True}
        batches = [batch for batch, _ in loader_of(rows, batch_size=8, **options)]
        assert 0.9 < bucket.proxy.bytes() / path.stat().st_size <= 1.25
    finally:
        bucket.close()
    assert checked_heights(batches) == sorted(itertools.chain(*heights_by_record(1600)))


# Version 1 of the table of images and of their plans, with a state. The fixture is never edited.

FROZEN = FIXTURES / "images_v1"


def frozen_loader(monkeypatch):
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    freeze_stamps(monkeypatch)
    options = {"tokenizer": FROZEN / "data", "template": None}
    slots = hg.ImageSlots(token="<image>", expand=3)
    documents = chats(hg.sources.jsonl(FROZEN / "data/a.jsonl"), images=slots, **options)
    return loader_of(hg.Pack(documents, seq_len=96, max_images=5), shuffle=True, remainder="drop")


@pytest.mark.parametrize("is_warm", [True, False])
def test_a_frozen_state_restores_on_its_cache_or_on_a_new_one(cache_folder, monkeypatch, is_warm):
    if is_warm:
        shutil.copytree(FROZEN / "cache", cache_folder)
        monkeypatch.setattr(Encoder, "encode", None)
        monkeypatch.setattr(Planner, "_plan", None)
    run = json.loads((FROZEN / "run.json").read_text())
    loader = frozen_loader(monkeypatch)
    loader.set_state(run["state"])
    np.testing.assert_equal(list(map(jax.device_get, loader)), run["rest"])
