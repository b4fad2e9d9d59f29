"""Streams that the second release (commit da32520) could make, through its public API alone.

`python -m tests.release.streams_2`, run on that commit, wrote everything in
`tests/fixtures/release_2/` except `loaders.yaml` and `.gitattributes`. The tests only read those
files, and they never change. The programs may take only the edits that the changelog gives users.
"""

import contextlib
import gzip
import hashlib
import io
import json
import os
import shutil
import struct
import subprocess
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np

import hostglobal as hg
from tests.release.streams import FIXTURES, SAVED_AFTER, Wraps, digests, mesh, record, transform

FOLDER = FIXTURES / "release_2"
# A cache entry's name depends on its file's absolute path, size and time of modification. This
# path is the same on every Linux machine, wherever the working directory is.
WORKING_DIRECTORY = Path("/proc/self/cwd")
MODIFIED_AT = 1_700_000_000
HUB_NAME = "hostglobal-tests/words"  # only the frozen cache has this tokenizer
ARRAY_RECORD = "array_record/tiny/1.0.0/tiny-train.array_record-00000-of-00001"
DESCRIBED_STEP = 9


# Sources. Each function takes the folder of data.


def parquet(data, **options):
    return hg.sources.parquet(data / "table-*.parquet", **options)


def jsonl(data, suffix="", **options):
    return hg.sources.jsonl(data / f"lines-*.jsonl{suffix}", **options)


def tfrecord(data, suffix="", **options):
    return hg.sources.records(data / f"records-*.tfrecord{suffix}", **options)


def tfds_tfrecord(data):
    return hg.sources.tfds(data / "tfrecord/tiny/1.0.0", split="train[2:]")


def tar(data):
    return hg.sources.tars(data / "shard.tar")


def documents(data):
    return hg.sources.documents(data / "documents-*.idx")


def tokenize(data, source, **options):
    options = {"tokenizer": data / "tokenizer.json", "eos": "<eos>"} | options
    return hg.sources.tokenized(source, **options)


def tokenized(data):
    return tokenize(data, parquet(data))


def answers(data):
    return tokenize(data, jsonl(data), bos="<bos>", column=["text", "answer"], train_on="answer")


def concat(data):
    return hg.Pack(tokenized(data), seq_len=16)


def fit(source, too_long="split"):
    return hg.Pack(source, seq_len=16, method="fit", too_long=too_long)


def pack_ids(source, method="concat", **options):
    return hg.Pack(source, seq_len=8, method=method, column="ids", mask="is_target", **options)


def table_and_lines(data):
    columns = ["id", "text"]
    parts = {"table": parquet(data, columns=columns), "lines": jsonl(data, columns=columns)}
    return hg.Mix(parts, weights={"table": 2, "lines": 1})


def mix_in_stages(data):
    parts = {
        "table": concat(data),
        "answers": fit(answers(data)),
        "documents": hg.Pack(documents(data), seq_len=16),
    }
    weights = {
        0: {"table": 1},
        3: {"table": 0.7, "answers": 0.3},
        7: {"table": 1, "answers": 2, "documents": 3},
        21: {"table": 0, "answers": 1, "documents": 1},
    }
    return hg.Mix(parts, weights=weights, exact=False)  # a state needs no such edit


def many_documents():
    """More than the 4,096 that "fit" arranges at a time."""
    return [list(range(i, i + 2 + i * i % 13)) for i in range(4500)]


OPTIONS = {"batch_size": 4, "shuffle": True, "seed": 11, "epochs": None}
ON_HOST = {"partition": "host"}
TEXT_ON_HOST = {"partition": {"*": "full", "text": "host"}}
ID_ON_DEVICES = {"partition": {"*": "host", "id": "full"}}
RAMP = {"batch_size": {0: 2, 4: 4, 20: 8}}
# For each stream: how to make its source, and what its loader needs beyond OPTIONS.
# `loaders.yaml` describes the same streams under the same names.
IN_YAML = {
    "npy_folder": (lambda d: hg.sources.arrays(d / "arrays"), {}),
    "npz": (lambda d: hg.sources.arrays(d / "arrays.npz"), {}),
    "raw_tokens": (
        lambda d: hg.sources.tokens(
            d / "raw-*.bin", seq_len=4, dtype="uint16", eod_id=0, vocab_size=50257
        ),
        {},
    ),
    "npy_tokens": (lambda d: hg.sources.tokens(d / "tokens.npy", seq_len=4, bos_id=0), {}),
    "tfds_tfrecord": (tfds_tfrecord, TEXT_ON_HOST),
    "tfds_array_record": (
        lambda d: hg.sources.tfds("tiny", data_dir=d / "array_record", split="train"),
        TEXT_ON_HOST,
    ),
    "parquet": (parquet, ID_ON_DEVICES),
    "parquet_columns": (lambda d: parquet(d, columns=["id", "text"]), ID_ON_DEVICES),
    "jsonl": (jsonl, ID_ON_DEVICES),
    "jsonl_gz": (lambda d: jsonl(d, ".gz"), ID_ON_DEVICES),
    "jsonl_zst": (lambda d: jsonl(d, ".zst", columns=["id", "text", "score"]), ID_ON_DEVICES),
    "json_array": (lambda d: hg.sources.jsonl(d / "array.json"), ID_ON_DEVICES),
    "tfrecord": (tfrecord, ID_ON_DEVICES),
    "tfrecord_gz": (lambda d: tfrecord(d, ".gz"), ID_ON_DEVICES),
    "array_record": (lambda d: hg.sources.records(d / ARRAY_RECORD), ID_ON_DEVICES),
    "raw_records": (lambda d: tfrecord(d, raw=True), ON_HOST),
    "tar": (tar, ON_HOST),
    "tar_gz": (lambda d: hg.sources.tars(d / "shard-*.tar.gz"), ON_HOST),
    "images": (
        lambda d: hg.sources.images(d / "images"),
        {"partition": {"*": "host", "label": "full"}},
    ),
    "documents": (documents, ON_HOST),
    "tokenized": (tokenized, ON_HOST),
    "tokenized_answers": (answers, ON_HOST),
    "tokenized_columns": (
        lambda d: tokenize(d, jsonl(d, ".gz"), eos=None, bos=1, column=["answer", "text"]),
        ON_HOST,
    ),
    "tokenized_tar": (lambda d: tokenize(d, tar(d), column="txt"), ON_HOST),
    "tokenized_tfds": (lambda d: tokenize(d, tfds_tfrecord(d)), ON_HOST),
    "tokenized_by_hub_name": (lambda d: tokenize(d, tfrecord(d), tokenizer=HUB_NAME), ON_HOST),
    "concat": (concat, {}),
    "concat_answers": (lambda d: hg.Pack(answers(d), seq_len=16, method="concat", pad_id=7), {}),
    "fit": (lambda d: hg.Pack(tokenized(d), seq_len=48, method="fit", max_segments=3), {}),
    "fit_split": (lambda d: fit(answers(d)), {}),
    "fit_truncate": (lambda d: fit(tokenized(d), "truncate"), {}),
    "fit_drop": (lambda d: fit(tokenized(d), "drop"), {}),
    "concat_documents": (lambda d: hg.Pack(documents(d), seq_len=16), {}),
    "fit_documents": (lambda d: fit(documents(d)), {}),
    "concat_parquet_ids": (lambda d: pack_ids(parquet(d)), {}),
    "fit_parquet_ids": (lambda d: pack_ids(parquet(d), method="fit", too_long="split"), {}),
    "concat_jsonl_ids": (lambda d: pack_ids(jsonl(d, ".gz")), {}),
    "fit_jsonl_ids": (lambda d: pack_ids(jsonl(d), method="fit", too_long="truncate"), {}),
    "blocks_of_parquet": (
        lambda d: parquet(d, columns=["id", "text"]),
        ID_ON_DEVICES | {"shuffle": hg.Blocks(2)},
    ),
    "blocks_of_jsonl_gz": (lambda d: jsonl(d, ".gz"), ID_ON_DEVICES | {"shuffle": hg.Blocks(2)}),
    "blocks_by_size": (jsonl, ID_ON_DEVICES | {"shuffle": hg.Blocks(4, size=3)}),
    "blocks_of_packed_parquet": (lambda d: pack_ids(parquet(d)), {"shuffle": hg.Blocks(2)}),
    "blocks_of_packed_tokens": (concat, {"shuffle": hg.Blocks(2, size=4)}),
    "blocks_in_a_mix": (table_and_lines, ID_ON_DEVICES | {"shuffle": hg.Blocks(2, size=5)}),
    "pad": (answers, {"pad": hg.Pad({"tokens": 0, "loss_mask": False}, lengths=(24, 32, 64))}),
    "pad_two_ways": (
        lambda d: jsonl(d, columns=["id", "ids", "is_target"]),
        {
            "pad": [
                hg.Pad({"ids": -1}, lengths=(8, 12, 16), side="left"),
                hg.Pad({"is_target": 0}, lengths=(16,)),
            ]
        },
    ),
    "batch_size_schedule": (concat, RAMP),
    "weight_schedule": (mix_in_stages, RAMP),
    "in_order_to_the_end": (
        lambda d: parquet(d, columns=["id", "text"]),
        ID_ON_DEVICES | {"shuffle": False, "epochs": 2, "remainder": "pad", "with_valid": True},
    ),
}
STREAMS = IN_YAML | {
    "tokenized_list": (lambda d: tokenize(d, [row(i)["text"] for i in range(20)]), ON_HOST),
    "concat_list": (lambda _: hg.Pack(many_documents(), seq_len=16), {}),
    "fit_list": (lambda _: fit(many_documents()), {}),
    "long_blocks": (lambda _: np.arange(5000), {"shuffle": hg.Blocks(2, size=1500)}),
    "transformed_blocks_in_a_mix": (
        table_and_lines,
        {"shuffle": hg.Blocks(2, size=5), "transform": transform} | ON_HOST,
    ),
    "wrapped_parquet": (lambda d: Wraps(parquet(d), lambda ours: ours), ID_ON_DEVICES),
    "wrapped_jsonl": (lambda d: Wraps(jsonl(d), lambda ours: [ours, 2]), ID_ON_DEVICES),
    "wrapped_tokenized": (lambda d: Wraps(tokenized(d), lambda ours: {"inner": ours}), ON_HOST),
    "wrapped_tar": (lambda d: Wraps(tar(d), lambda ours: f"{ours}-v2"), ON_HOST),
    "wrapped_pack": (lambda d: Wraps(concat(d), lambda ours: ours), {}),
    "packed_wrapper": (lambda d: fit(Wraps(documents(d), lambda ours: ours)), {}),
}
CHECKPOINTED = ("weight_schedule", "blocks_in_a_mix")


def open_stream(name, data):
    """The source, and a loader of it."""
    make, options = STREAMS[name]
    source = make(data)
    return source, hg.Loader(source, mesh=mesh(), **OPTIONS | options)


def described(loader):
    """What `describe` says of one step, in the keys of this release, and with no folders."""

    def origin(found):
        kept = {key: found[key] for key in ("record", "span") if key in found}
        return {"file": found["file"] and os.path.basename(found["file"])} | kept

    return [
        {key: each[key] for key in ("position", "part", "epoch", "index")}
        | {"records": [origin(found) for found in each["records"]]}
        for each in loader.describe(DESCRIBED_STEP)
    ]


def copy_with_fixed_times(origin, target):
    shutil.copytree(origin, target)
    for path in target.rglob("*"):
        os.utime(path, (MODIFIED_AT, MODIFIED_AT))


def lay_out(folder):
    """Copies the data and the YAML file. Git keeps no times, so they are set here."""
    copy_with_fixed_times(FOLDER / "data", folder / "data")
    shutil.copy(FOLDER / "loaders.yaml", folder)


def prepare(*options):
    """What `hostglobal prepare` prints, from the copy of the package that is imported here."""
    program = Path(sysconfig.get_path("scripts"), "hostglobal")
    command = [program, "prepare", WORKING_DIRECTORY / "loaders.yaml", *options]
    environment = os.environ | {"PYTHONPATH": str(Path(hg.__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


WORDS = ("the", "rain", "in", "a", "café", "then", "at", "ten")


def row(i):
    ids = [(977 * i + 4099 * j) % 50256 + 1 for j in range(1 + 5 * i % 14)]
    return {
        "id": i,
        "text": " ".join(WORDS[(i + j * j) % 8] for j in range(3 * i % 10)),
        "answer": f" {i} {WORDS[i % 8]}",
        "score": i / 4,
        "note": f"#{i}" if i % 3 else None,
        "meta": {"is_odd": i % 2 == 1, "tag": WORDS[i % 5]},
        "ids": ids,
        "is_target": [int(j >= i % 3) for j in range(len(ids))],
    }


# The rest of this file wrote the fixture, once. No test calls it.

FILES = [[row(i) for i in ids] for ids in (range(14), range(14, 23))]


def write_arrays_and_tokens(data):
    columns = {"x": np.arange(69, dtype=np.float32).reshape(23, 3) / 4, "y": np.arange(23)}
    (data / "arrays").mkdir()
    for name, column in columns.items():
        np.save(data / "arrays" / name, column)
    np.savez_compressed(data / "arrays.npz", **columns)
    for n, rows in enumerate(FILES):
        tokens = np.concatenate([[*each["ids"], 0] for each in rows])
        tokens.astype("<u2").tofile(data / f"raw-{n}.bin")
    np.save(data / "tokens.npy", tokens.astype("<i4"))


def write_tables(data):
    import pyarrow.parquet

    for n, rows in enumerate(FILES):
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, data / f"table-{n}.parquet", row_group_size=5)
        lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows).encode()
        (data / f"lines-{n}.jsonl").write_bytes(lines)
        (data / f"lines-{n}.jsonl.gz").write_bytes(gzip.compress(lines, mtime=0))
        (data / f"lines-{n}.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    (data / "array.json").write_text(json.dumps(FILES[1]))


def framed(records):
    import google_crc32c

    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(each))) + checked(each) for each in records)


def write_records(data):
    from tensorflow_datasets.proto import tf_example_pb2

    def serialized(each):
        example = tf_example_pb2.Example()
        features = example.features.feature
        features["id"].int64_list.value.append(each["id"])
        features["ids"].int64_list.value.extend(each["ids"])
        features["score"].float_list.value.append(each["score"])
        features["text"].bytes_list.value.append(each["text"].encode())
        return example.SerializeToString(deterministic=True)

    for n, rows in enumerate(FILES):
        content = framed(map(serialized, rows))
        (data / f"records-{n}.tfrecord").write_bytes(content)
        (data / f"records-{n}.tfrecord.gz").write_bytes(gzip.compress(content, mtime=0))


def write_tfds(data):
    """TFDS writes TFRecord only with TensorFlow, so that copy is converted from ArrayRecord."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordReader

    features = {"id": np.int64, "score": np.float32, "text": tfds.features.Text()}

    class Tiny(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {key: row(i)[key] for key in features}) for i in range(23))

    locally = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=1)
    builder = Tiny(data_dir=data / "array_record", file_format="array_record")
    builder.download_and_prepare(download_config=locally)
    folder = shutil.copytree(data / "array_record/tiny/1.0.0", data / "tfrecord/tiny/1.0.0")
    (shard,) = folder.glob("*.array_record-*")
    content = framed(ArrayRecordReader(str(shard)).read_all())
    shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(content)
    shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


def write_tars_and_images(data):
    from PIL import Image

    def archive(rows):
        with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as file:
            for each in rows:
                for suffix, text in (("txt", each["text"]), ("meta.json", json.dumps(each["id"]))):
                    member = tarfile.TarInfo(f"part/{each['id']:04}.{suffix}")
                    member.size = len(text.encode())
                    file.addfile(member, io.BytesIO(text.encode()))
        return content.getvalue()

    (data / "shard.tar").write_bytes(archive(FILES[0][:4]))
    for n, rows in enumerate(FILES):
        (data / f"shard-{n}.tar.gz").write_bytes(gzip.compress(archive(rows), mtime=0))
    for i, folder in enumerate(["cat", "ant", "bee", "ant", "cat/young", "bee", "ant"]):
        (data / "images" / folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (i, 9, 0)).save(data / "images" / folder / f"{i}.png")


def write_documents(data):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    for n, rows in enumerate(FILES):
        writer = MegatronTokenizedFile(str(data), f"documents-{n}", token_size=2)
        for each in rows:
            writer.write(each["ids"] * (1 + each["id"] % 2))
        writer.close()


def tokenizer_text(model, pre_tokenizer):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": text, "special": True} | flags
        for i, text in enumerate(["<eos>", "<bos>"])
    ]
    spec = {"version": "1.0", "added_tokens": added, "pre_tokenizer": pre_tokenizer, "model": model}
    return json.dumps(spec)


def write_tokenizers(data, hub):
    """One as a file. The other, whose ids need 32 bits, goes where the hub's client keeps files."""
    merges = [["t", "h"], ["th", "e"], ["i", "n"], ["a", "t"], ["e", "n"]]
    pieces = ["<eos>", "<bos>", *sorted({*"".join(WORDS), *" 0123456789"}), *map("".join, merges)]
    model = {"type": "BPE", "vocab": {text: i for i, text in enumerate(pieces)}, "merges": merges}
    (data / "tokenizer.json").write_text(tokenizer_text(model, None))

    vocab = {text: i for i, text in enumerate(["<eos>", "<bos>", "<unk>", *WORDS])} | {"ten": 70000}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    folder = hub / f"models--{HUB_NAME.replace('/', '--')}"
    revision = hashlib.sha1(HUB_NAME.encode()).hexdigest()
    (snapshot := folder / "snapshots" / revision).mkdir(parents=True)
    (snapshot / "tokenizer.json").write_text(tokenizer_text(model, {"type": "WhitespaceSplit"}))
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(revision)


def write_checkpoint(data):
    import orbax.checkpoint as ocp

    loaders = {name: open_stream(name, data)[1] for name in CHECKPOINTED}
    for loader in loaders.values():
        digests(loader, SAVED_AFTER)
    with ocp.CheckpointManager(WORKING_DIRECTORY / "checkpoint") as manager:
        items = {name: hg.checkpoint.Save(loader) for name, loader in loaders.items()}
        manager.save(SAVED_AFTER, args=ocp.args.Composite(**items))
    for loader in loaders.values():
        loader.close()


def facts_of(name, data):
    source, loader = open_stream(name, data)
    facts = {"described": described(loader)} | record(loader)
    if not isinstance(source, hg.Mix | Wraps | np.ndarray):
        facts |= {"length": len(source), "fingerprint": str(source.fingerprint)}
    return facts | ({"summary": source.summary} if isinstance(source, hg.Pack) else {})


def write_fixture(scratch):
    cache, hub = scratch / "cache", scratch / "hub"
    os.environ.update(HOSTGLOBAL_CACHE=str(cache), HF_HUB_CACHE=str(hub), HF_HUB_OFFLINE="1")
    (data := FOLDER / "data").mkdir()
    write_arrays_and_tokens(data)
    write_tables(data)
    write_records(data)
    write_tfds(data)
    write_tars_and_images(data)
    write_documents(data)
    write_tokenizers(data, hub)

    lay_out(scratch)
    print(prepare())
    prepared = sorted(cache.rglob("*"))
    frozen = {name: facts_of(name, WORKING_DIRECTORY / "data") for name in STREAMS}
    assert sorted(cache.rglob("*")) == prepared, "loaders.yaml must cover every entry"
    write_checkpoint(WORKING_DIRECTORY / "data")
    for name in ("cache", "checkpoint"):
        shutil.copytree(scratch / name, FOLDER / name)
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in frozen.items()]
    (FOLDER / "streams.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        write_fixture(Path(temporary))
