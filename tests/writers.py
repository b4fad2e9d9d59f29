"""Files of each format, by that format's own writer. Example i has the id i.

Each `write_*` takes a path, the ids of its examples, and about how many bytes of text each has.
A library is imported only by the writer that needs it, since several are slow to import.
"""

import contextlib
import gzip
import io
import json
import struct

import numpy as np

import hostglobal as hg


def text_of(i, size=20):
    return f"é{i} " + np.random.default_rng(i).bytes(size // 2).hex()


def columns_of(ids, size):
    return {"id": list(ids), "text": [text_of(i, size) for i in ids]}


def write_parquet(path, ids, size=20, row_group_size=8, **options):
    import pyarrow
    from pyarrow import parquet

    table = pyarrow.table(columns_of(ids, size))
    parquet.write_table(table, path, row_group_size=row_group_size, **options)


def write_jsonl(path, ids, size=20):
    lines = (json.dumps({"id": i, "text": text_of(i, size)}, ensure_ascii=False) for i in ids)
    content = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(compressed(content, path.suffix))


def write_csv(path, ids, size=20):
    import pandas

    table = pandas.DataFrame(columns_of(ids, size))
    table.to_csv(path, sep="\t" if ".tsv" in path.name else ",", index=False)


def write_arrow(path, ids, size=20):
    import pyarrow

    table = pyarrow.table(columns_of(ids, size))
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 8)


def compressed(content, suffix):
    if suffix == ".zst":
        import pyarrow

        return pyarrow.compress(content, "zstd", asbytes=True)
    return gzip.compress(content) if suffix == ".gz" else content


def write_tar(path, ids, size=20):
    import webdataset

    with webdataset.TarWriter(str(path)) as writer:
        for i in ids:
            writer.write({"__key__": f"{i:05}", "id": str(i), "txt": text_of(i, size)})


def example_proto(i, size=20):
    from tensorflow_datasets.proto import tf_example_pb2

    example = tf_example_pb2.Example()
    example.features.feature["id"].int64_list.value.append(i)
    example.features.feature["text"].bytes_list.value.append(text_of(i, size).encode())
    return example.SerializeToString()


def framed(record):
    """A record as it lies in a TFRecord file."""
    import google_crc32c

    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(record))
    return length + checksum(length) + record + checksum(record)


def write_tfrecord(path, ids, size=20):
    content = b"".join(framed(example_proto(i, size)) for i in ids)
    path.write_bytes(compressed(content, path.suffix))


def write_array_record(path, ids, size=20):
    from array_record.python.array_record_module import ArrayRecordWriter

    with contextlib.closing(ArrayRecordWriter(str(path), "group_size:1")) as writer:
        for i in ids:
            writer.write(example_proto(i, size))


def write_documents(path, ids, size=20, token_size=2):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    writer = MegatronTokenizedFile(str(path.parent), path.stem, token_size=token_size)
    for i in ids:
        writer.write([i] * (size // 2 + i % 3))
    writer.close()


def write_tokens(path, ids, size=20):
    np.append(np.repeat(list(ids), size // 2), 0).astype(np.uint16).tofile(path)


def jpeg(colour, size=(8, 8), form="JPEG"):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, form)
    return file.getvalue()


def id_of(example, rng=None):
    """The id of an example of any of these formats. It can serve as a loader's `transform`."""
    value = next(example[key] for key in ("id", "tokens", "inputs") if key in example)
    return int(value if isinstance(value, bytes) else np.ravel(value)[0])


# By suffix: the source that reads it, and its writer.
FORMATS = {
    "parquet": ("parquet", write_parquet),
    "jsonl": ("jsonl", write_jsonl),
    "jsonl.gz": ("jsonl", write_jsonl),
    "jsonl.zst": ("jsonl", write_jsonl),
    "csv": ("csv", write_csv),
    "tsv.gz": ("csv", write_csv),
    "arrow": ("arrow", write_arrow),
    "tar": ("tars", write_tar),
    "tar.gz": ("tars", write_tar),
    "tfrecord": ("records", write_tfrecord),
    "tfrecord.gz": ("records", write_tfrecord),
    "array_record": ("records", write_array_record),
    "idx": ("documents", write_documents),
    "u16": ("tokens", write_tokens),
}


def write(folder, suffix, counts=(20, 7, 21), size=20):
    """Files with so many examples each, numbered on from one to the next."""
    folder.mkdir(parents=True, exist_ok=True)
    _, write_file = FORMATS[suffix]
    first_id = 0
    for number, count in enumerate(counts):
        write_file(folder / f"{number:05}.{suffix}", range(first_id, first_id + count), size)
        first_id += count
    return folder


def read(folder, suffix, size=20):
    """Opens the files that `write` made."""
    kind, _ = FORMATS[suffix]
    options = {"seq_len": size // 2, "dtype": "uint16"} if kind == "tokens" else {}
    return getattr(hg.sources, kind)(f"{folder}/*.{suffix}", **options)
