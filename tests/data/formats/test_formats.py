"""What holds for every format, and each one's oddities."""

import gzip
import io
import json
import pickle
import struct
import sys
import tarfile

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.formats.records import by_record, json_records, tars
from tests import writers
from tests.helpers import FIXTURES, check_resumes_exactly, make_mesh
from tests.writers import FORMATS, id_of, text_of


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=2), "batch_size": 4} | options)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return (
        [*map(plain, value)]
        if isinstance(value, list)
        else getattr(value, "tolist", lambda: value)()
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_stream_of_a_list_and_resumes_on_a_copy(tmp_path, suffix):
    source = writers.read(writers.write(tmp_path / "a", suffix), suffix)
    assert [id_of(example) for example in pickle.loads(pickle.dumps(source))] == list(range(48))
    options = {"shuffle": True, "epochs": 2, "transform": id_of}
    expected = [batch.tolist() for batch in load(np.arange(48), shuffle=True, epochs=2)]
    copies = iter([source, source, writers.read(writers.write(tmp_path / "b", suffix), suffix)])
    found = check_resumes_exactly(
        lambda: load(next(copies), read_threads=2, **options),
        lambda x: x.tolist(),
        steps=24,
        after=5,
    )
    assert found == expected
    FORMATS[suffix][1](tmp_path / f"b/00001.{suffix}", range(26, 19, -1))
    with pytest.raises(hg.StateError):
        load(writers.read(tmp_path / "b", suffix), **options).set_state(
            load(source, **options).get_state()
        )


@pytest.mark.parametrize("suffix", [x for x in FORMATS if x not in ("u16", "csv")])  # no end mark
@pytest.mark.parametrize("keep", [0, 5, 0.3, 0.6])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix, keep):
    path = writers.write(tmp_path, suffix) / f"00002.{suffix}"
    content = path.read_bytes()
    path.write_bytes(content[: int(keep * len(content)) if keep < 1 else keep])
    with pytest.raises(hg.SourceError, match=path.name):
        list(writers.read(tmp_path, suffix))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "tars", "records"])
@pytest.mark.parametrize(
    ("suffix", "words"),
    [
        ("parquet", "a Parquet file"),
        ("jsonl", "JSON text"),
        ("tar", "a tar archive"),
        ("tfrecord", "a TFRecord"),
    ],
)
def test_another_format_than_was_named_is_told(tmp_path, kind, suffix, words):
    if FORMATS[suffix][0] != kind:
        path = writers.write(tmp_path, suffix, [9]) / f"00000.{suffix}"
        with pytest.raises(hg.SourceError, match=f"{path.name} is {words}"):
            getattr(hg.sources, kind)(path)
    else:
        with pytest.raises(hg.SourceError, match="no file matches"):
            writers.read(tmp_path, suffix)


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [
        ("parquet", "pyarrow.parquet", "parquet"),
        ("jsonl.zst", "backports.zstd", "zstd"),
        ("tfrecord", "google_crc32c", "tfds"),
    ],
)
def test_a_missing_extra_is_named_with_the_file(tmp_path, monkeypatch, suffix, module, extra):
    writers.write(tmp_path, suffix, [3])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(hg.SourceError, match=f"00000.{suffix}.*`{extra}` extra"):
        writers.read(tmp_path, suffix)


ROWS = [
    {
        "n": 1,
        "w": 1,
        "ids": [1, 2],
        "grid": [[1], [2]],
        "meta": {"s": 0.5, "by": "a"},
        "note": None,
    },
    {"n": 2, "w": 0.5, "ids": [], "grid": [[3], [4]], "meta": {"s": 2, "by": None}, "note": "b"},
    {"n": None, "w": 2, "ids": [3], "grid": [[5], [6]], "meta": None, "note": "c"},
    {
        "n": 4,
        "w": 3,
        "ids": None,
        "grid": [[7], [8]],
        "meta": {"s": 1, "by": "d"},
        "note": "\u2028",
    },
]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_hugging_faces_files_give_numpy_text_and_nulls(tmp_path, kind):
    dataset, path = datasets.Dataset.from_list(ROWS), tmp_path / "data"
    dataset.to_parquet(path, batch_size=3) if kind == "parquet" else dataset.to_json(path)
    source = getattr(hg.sources, kind)(path)
    assert [plain(example) for example in source] == ROWS
    assert (source[0]["w"].dtype, source[1]["ids"].dtype) == (np.float64, np.int64)
    (batch,) = load(source, partition={"w": "full", "grid": "full", "*": "host"})
    assert (batch["w"].tolist(), batch["grid"].shape) == ([1, 0.5, 2, 3], (4, 2, 1))
    assert list(batch["note"].value) == [row["note"] for row in ROWS]
    assert list(getattr(hg.sources, kind)(path, columns=["w", "meta"])[0]) in (
        ["w", "meta"],
        ["meta", "w"],
    )
    with pytest.raises(hg.SourceError, match="'notes'.*Did you mean \"note\""):
        getattr(hg.sources, kind)(path, columns=["notes"])


def test_parquet_row_groups_and_files_may_be_empty_and_a_column_all_null(tmp_path):
    def write(name, groups, note):
        tables = [
            pyarrow.table(
                {
                    "id": pyarrow.array(g, "int16"),
                    "note": pyarrow.array([note] * len(g), "string" if note else "null"),
                }
            )
            for g in groups
        ]
        with parquet.ParquetWriter(tmp_path / name, tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)

    write("a.parquet", [[0, 1], [], [2, 3, 4], []], None)
    assert len(hg.sources.parquet(tmp_path / "a.parquet")) == 5
    write("b.parquet", [[]], "x")
    write("c.parquet", [[5]], "x")
    batch = hg.sources.parquet(tmp_path / "*.parquet").read_batch([5, 0, 4])
    assert (batch["id"].tolist(), batch["note"].tolist()) == ([5, 0, 4], ["x", None, None])
    assert batch["id"].dtype == np.int16


def test_parquet_files_that_differ_in_their_columns_say_how(tmp_path):
    writers.write(tmp_path, "parquet", [3])
    parquet.write_table(pyarrow.table({"id": [0.5]}), tmp_path / "z.parquet")
    with pytest.raises(hg.SourceError, match=r"differ in the columns \['text'\].*columns="):
        hg.sources.parquet(tmp_path / "*.parquet")
    with pytest.raises(hg.SourceError, match="'id' is int64 in .* but double in .*z.parquet"):
        hg.sources.parquet(tmp_path / "*.parquet", columns="id")


def test_a_damaged_row_group_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    writers.write_parquet(
        path, range(24), compression="none", write_page_checksum=True, write_statistics=False
    )
    path.write_bytes(path.read_bytes().replace(text_of(12).encode(), text_of(13).encode()))
    with pytest.raises(hg.SourceError, match="row group 1 of .*a.parquet is damaged"):
        list(hg.sources.parquet(path))


def test_what_swells_past_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "8MiB")
    text = pyarrow.DictionaryArray.from_arrays(np.zeros(10**6, np.int32), ["x" * 2000])
    parquet.write_table(pyarrow.table({"text": text}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(hg.SourceError, match="row group 0 of .*a.parquet decodes to more than"):
        hg.sources.parquet(tmp_path / "a.parquet")[0]
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * (1 << 24)) * 500)
    with pytest.raises(hg.SourceError, match="a.gz decompresses to more than HOSTGLOBAL_MEMORY"):
        hg.sources.jsonl(tmp_path / "a.gz")


@pytest.mark.parametrize("suffix", ["jsonl", "tar", "tfrecord", "idx"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, suffix):
    for module in (by_record, json_records, tars):
        monkeypatch.setattr(module, "MOST_RECORD_BYTES", 5000)
    with pytest.raises(hg.SourceError, match="00000.* has a record of more than 256 MiB"):
        writers.read(writers.write(tmp_path, suffix, [2], size=6000), suffix)


LINES = [{"text": "é\n", "n": 1}, {"text": "]", "n": 2}, {"n": 3}]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n{", "\r\n\r\n  {").rstrip(),
        CLEAN + " \n\n\x1a",
        json.dumps(LINES),
        "\ufeff\n" + json.dumps(LINES, indent=2, ensure_ascii=False).replace("\n ", "\r\n ") + "\n",
    ],
)
def test_json_as_people_save_it_gives_the_clean_files_records(tmp_path, text, suffix):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "saved").write_bytes(writers.compressed(text.encode(), suffix))
    source = hg.sources.jsonl(tmp_path / "saved")
    assert list(source) == [*LINES[:2], {"text": None, "n": 3}]
    assert source.fingerprint == hg.sources.jsonl(tmp_path / "clean").fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace('"]",', '"]"').encode(), "line 2: not valid JSON at column 14"),
        (b'{"a": 1}\n\n"text"\n', 'line 3: found "text", but a record is an object'),
        (CLEAN.encode("latin-1"), "line 1: the byte 0xe9 is not UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-16. Save it as UTF-8"),
        (CLEAN.replace("}\n", "}\r").encode(), "carriage return"),
        (json.dumps(LINES[0], indent=1).encode()[:-1], "line 3: .*whole on a line"),
        (json.dumps(LINES, indent=1).replace('"]",', '"]"').encode(), "line 8: .* column 3"),
        (b'[{"a": 1},\n,{"a": 2}]', "line 2: not valid JSON"),
        (b'// by hand\n{"a": 1}', "line 1: .*at '// by hand'"),
        (b'[\n{"a": 1,}]', "line 2: not valid JSON at column [89].*at ',?}"),
        (b'[{"a": 1}}', "Expecting ',' or ']'"),
        (b'[\n{"a": 1},\n{"a": 2}\n{"a": 3}]', "line 4: .*Expecting ','"),
        (b'[{"a": 1}]\n[{"a": 2}]\n', "Extra data"),
        (b'[{"a": 1},', "line 1"),
        (b'{"a": ' + b"[" * 100_000, "line 1"),
        (b"\n\n", "has no records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_that_is_broken_gets_the_file_the_line_and_the_cause(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(hg.SourceError, match=f"a.jsonl.*{message}"):
        hg.sources.jsonl(tmp_path / "a.jsonl")


def test_json_numbers_have_one_dtype_throughout_and_stay_exact(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"w": 1, "id": 9007199254740993, "v": [1]}\n')
    (tmp_path / "b.jsonl").write_text(f'{{"w": 0.5, "id": {2**70}, "v": [0.5]}}\n')
    first, second = hg.sources.jsonl(tmp_path / "*.jsonl")
    assert (first["w"].dtype, first["v"].dtype) == (np.float64, np.float64)
    assert (int(first["id"]), second["id"]) == (9007199254740993, 2**70)


def tar_of(*members, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for name in members:
            member = tarfile.TarInfo(name.rstrip("@"))
            member.type = {"/": tarfile.DIRTYPE, "@": tarfile.SYMTYPE}.get(
                name[-1], tarfile.REGTYPE
            )
            member.size = len(name) * member.isfile()
            archive.addfile(member, io.BytesIO(name.encode()))
    return file.getvalue()


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_tar_members_are_grouped_as_webdataset_does(tmp_path, form):
    import webdataset

    long = "x" * 150
    members = ["v1.2/", "v1.2/a.jpg", "v1.2/a.seg.png", f"{long}.JPG", f"{long}.cls"]
    (tmp_path / "a.tar").write_bytes(tar_of(*members, form=form))
    (tmp_path / "mac.tar").write_bytes(tar_of("v1.2/._a.jpg", *members, ".DS_Store", form=form))
    found = list(hg.sources.tars(tmp_path / "a.tar"))
    assert found[0] == {"__key__": "v1.2/a", "jpg": b"v1.2/a.jpg", "seg.png": b"v1.2/a.seg.png"}
    theirs = webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False)
    assert found == [{k: v for k, v in x.items() if k[0] != "_" or k == "__key__"} for x in theirs]
    assert list(hg.sources.tars(tmp_path / "mac.tar")) == found


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tar_of("a.jpg", "b.jpg", "a.cls"), "--sort=name"),
        (tar_of("a.jpg", "a.jpg"), "is twice"),
        (tar_of("a.jpg", "README"), "has no suffix"),
        (tar_of("a.jpg", "b.jpg@"), "is a link"),
        (tar_of("a.jpg") + tar_of("b.jpg"), "joined"),
        (tar_of("a.jpg", "b.jpg")[:1024], "cut short"),
        (tar_of("a.jpg", "b.jpg").replace(b"b.jpg\0", b"c.jpg\0", 1), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_part_of_a_tar_is_passed_over(tmp_path, content, message):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.tars(tmp_path / "a.tar")


def test_records_that_tensorflow_wrote_are_read_without_their_metadata():
    paths = FIXTURES / "tfds/squares/1.0.0/squares-train.*"
    ids = json.loads((FIXTURES / "tfds_order.json").read_text())["train"]
    source = hg.sources.records(paths)
    assert [x["id"].tolist() for x in source] == [[i] for i in ids]
    assert source[0]["text"] == b"record %d" % ids[0]
    assert plain(source[0]["nested/values"]) == [ids[0], ids[0] / 4]
    assert source[0]["text"] in hg.sources.records(paths, raw=True)[0]


def test_records_that_are_no_examples_or_fail_their_checksum_are_named(tmp_path):
    (tmp_path / "a").write_bytes(writers.framed(b"\x18\1"))
    with pytest.raises(hg.SourceError, match="record 0 of .*a is no tf.train.Example.*raw=True"):
        hg.sources.records(tmp_path / "a")
    assert list(hg.sources.records(tmp_path / "a", raw=True)) == [b"\x18\1"]
    writers.write_tfrecord(path := tmp_path / "b", range(30))
    path.write_bytes(path.read_bytes().replace(text_of(14).encode(), text_of(15).encode()))
    with pytest.raises(hg.SourceError, match="b is damaged: record 14 fails its checksum"):
        list(hg.sources.records(path))


@pytest.mark.parametrize("name", ["00000", "00000.bin", "00000.idx", "*", "0*.bin"])
def test_documents_are_named_by_either_file_or_their_prefix(tmp_path, name):
    writers.write_documents(tmp_path / "00000", [70000, 5], size=2, token_size=4)
    assert [plain(x) for x in hg.sources.documents(tmp_path / name)] == [
        {"tokens": [70000] * 2},
        {"tokens": [5] * 3},
    ]


def test_a_document_may_be_several_sequences_or_none(tmp_path):
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 3, 4)
    tables = np.int32([2, 1, 2]), np.int64([0, 4, 6]), np.int64([0, 2, 2, 3])
    (tmp_path / "a.idx").write_bytes(head + b"".join(table.tobytes() for table in tables))
    np.uint16([0x8B1F, 8, 3, 4, 5]).tofile(tmp_path / "a.bin")  # as gzip starts, by chance
    found = [x["tokens"].tolist() for x in hg.sources.documents(tmp_path / "a")]
    assert found == [[0x8B1F, 8, 3], [], [4, 5]]
    np.uint16([1, 2, 3, 4]).tofile(tmp_path / "a.bin")
    with pytest.raises(hg.SourceError, match="a.bin has 8 bytes, but .*a.idx describes 10"):
        hg.sources.documents(tmp_path / "a")
    (tmp_path / "b.bin").write_bytes(b"12")
    with pytest.raises(hg.SourceError, match="b.idx is missing"):
        hg.sources.documents(tmp_path / "*")


def test_a_class_folder_gives_its_images_and_nothing_else(photos, caplog):
    images = {"cat/A.JPG": writers.jpeg("red"), "cat/b.JPEG": writers.jpeg("blue", form="PNG")}
    images |= {"cat-2/deep/c.png": writers.jpeg("green", form="PNG")}
    litter = ["cat/.DS_Store", "cat/Thumbs.db", "cat/._A.JPG", ".ipynb_checkpoints/x.jpg"]
    for name, content in (images | dict.fromkeys(litter, b"")).items():
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_bytes(content)
    source = hg.sources.images(photos)
    assert source.classes == ["cat", "cat-2"]
    assert list(source) == [
        {"image": content, "label": label, "path": name}
        for (name, content), label in zip(images.items(), [0, 0, 1])
    ]
    assert not caplog.text
    (photos / "cat/d.raw").write_bytes(b"?")
    with pytest.raises(hg.SourceError, match='cat/d.raw.*allow="unread-images"'):
        hg.sources.images(photos)
    assert len(hg.sources.images(photos, allow="unread-images")) == 3
    with pytest.raises(hg.ConfigError, match="sorted by class"):
        load(source, shuffle=hg.Blocks(2, size=2))
    with pytest.raises(hg.SourceError, match="one for each class"):
        hg.sources.images(photos / "cat")


@pytest.mark.parametrize("left_in_bee", [None, ".gitkeep", "notes.txt"])
def test_classes_keep_labels_alike_where_a_split_lacks_one(photos, caplog, left_in_bee):
    for name in ("ant", "bee", "cat", ".git"):
        (photos / name).mkdir()
    for name in ("ant/a.jpg", "cat/c.jpg", *([f"bee/{left_in_bee}"] if left_in_bee else [])):
        (photos / name).write_bytes(b"?")
    source = hg.sources.images(photos, classes=("ant", "bee", "cat"))
    assert ([x["label"] for x in source], source.classes) == ([0, 2], ["ant", "bee", "cat"])
    assert "classes=" not in caplog.text
    with pytest.raises(hg.SourceError, match="no images, such as 'bee'.*classes="):
        hg.sources.images(photos)
    without_bee = hg.sources.images(photos, classes=["ant", "cat"])
    assert [x["label"] for x in without_bee] == [0, 1]
    assert without_bee.fingerprint != source.fingerprint
    assert [x["label"] for x in hg.sources.images(photos, classes=["cat", "ant"])] == [1, 0]
    with pytest.raises(hg.SourceError, match="does not name, such as 'cat'"):
        hg.sources.images(photos, classes=["ant", "bee"])
    for wrong in ("ant", [], ["ant", "ant", "cat"], {"ant", "cat"}, [0, 1], 2):
        with pytest.raises(hg.ConfigError, match="classes must be a list"):
            hg.sources.images(photos, classes=wrong)


def test_a_delimiter_may_start_documents_and_a_bound_finds_a_wrong_dtype(tmp_path):
    path, options = tmp_path / "a.bin", {"seq_len": 6, "dtype": "uint16"}
    np.uint16([9, 1, 2, 9, 3, 4, 9]).tofile(path)
    (example,) = hg.sources.tokens(path, bos_id=9, vocab_size=10, **options)
    assert example["segment_ids"].tolist() == [1, 1, 1, 2, 2, 2]
    assert example["positions"].tolist() == [0, 1, 2, 0, 1, 2]
    with pytest.raises(hg.SourceError, match="uint16, which cannot hold 128000"):
        hg.sources.tokens(path, vocab_size=128_000, **options)
    np.uint16([1] * 100 + [50]).tofile(path)
    with pytest.raises(hg.SourceError, match="holds 50, which is no token id below vocab_size=10"):
        list(hg.sources.tokens(path, vocab_size=10, **options | {"seq_len": 4}))
    np.uint16([1] * 100).tofile(path)
    with pytest.raises(hg.SourceError, match="holds 65537.*Is its dtype uint32"):
        hg.sources.tokens(path, vocab_size=10, seq_len=4, dtype="uint32")


def test_a_folder_of_partitions_is_read_as_pandas_reads_it_or_refused(tmp_path, caplog):
    frame = pandas.DataFrame({"x": [1.5, np.nan, 2, 3], "lang": ["en", "en", "fr", "fr"]})
    frame.to_parquet(tmp_path / "hive", partition_cols=["lang"], index=False)
    source = hg.sources.parquet(tmp_path / "hive/**/*.parquet")
    assert [example["lang"] for example in source] == ["en", "en", "fr", "fr"]
    assert not caplog.text
    with pytest.raises(hg.SourceError, match=r'batch\["x"\] is None, a null, at index 1'):
        next(load(source, partition={"lang": "host", "*": "full"}))
    writers.write(tmp_path / "hive/_temporary/0", "parquet")
    with pytest.raises(hg.SourceError, match="may repeat rows"):
        hg.sources.parquet(tmp_path / "hive/**/*.parquet")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "has a.tar.bz2, but only gzip and zstd"),
        ("{00..01}.tar", "00.tar is missing"),
        ("a.tar.bz2", "bzip2"),
    ],
)
def test_other_ways_to_name_or_pack_tars_are_told_what_to_do(tmp_path, name, message):
    tarfile.open(tmp_path / "a.tar.bz2", "w:bz2").close()
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.tars(tmp_path / name)
