"""TFDS examples that differ in shape, images in unusual modes, and files written again."""

import io
import os
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

import hostglobal as hg
from tests.helpers import FIXTURES, make_mesh
from tests.tfds_builder import prepare
from tests.writers import framed


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("container", [tfds.features.Sequence, tfds.features.Dataset])
def test_a_transform_can_pad_examples_with_any_number_of_boxes(tmp_path, threads, container):
    def pad(example, rng):
        objects = example["objects"]
        boxes = objects["box"] if isinstance(objects, dict) else [each["box"] for each in objects]
        return np.pad(boxes, [(0, 4 - len(boxes)), (0, 0)]), example["id"]

    box = tfds.features.Tensor(shape=(4,), dtype=np.float32)
    builder = prepare(
        tmp_path,
        {"id": np.int64, "objects": container({"box": box})},
        lambda i: {"id": i, "objects": [{"box": np.ones(4, np.float32)}] * (1 + i % 4)},
    )
    options = {"batch_size": 12, "mesh": make_mesh(data=2), "read_threads": threads}
    source = hg.sources.tfds(builder.data_dir, split="train")
    ((boxes, ids),) = hg.Loader(source, transform=pad, **options)
    assert boxes.sum((1, 2)).tolist() == (4 * (1 + ids % 4)).tolist()


def encoded(image, form="PNG"):
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


def palette():
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


# Each file's one pixel: in 1, 3 and 4 channels.
IMAGES = [
    (encoded(palette()), [124], [200, 100, 50], [200, 100, 50, 255]),
    (encoded(palette(), "GIF"), [124], [200, 100, 50], [200, 100, 50, 255]),
    (encoded(Image.new("1", (1, 1), 1)), [255], [255] * 3, [255] * 4),
    (encoded(Image.new("L", (1, 1), 7)), [7], [7] * 3, [7, 7, 7, 255]),
    (encoded(Image.new("LA", (1, 1), (7, 9))), [7], [7] * 3, [7, 7, 7, 9]),
    (encoded(Image.new("I;16", (1, 1), 0x1234)), [0x12], [0x12] * 3, [0x12] * 3 + [255]),
    (encoded(Image.new("RGBA", (1, 1), (9, 9, 9, 4))), [9], [9] * 3, [9, 9, 9, 4]),
    (encoded(Image.new("CMYK", (1, 1), (0, 0, 0, 0)), "JPEG"), [255], [255] * 3, [255] * 4),
]


@pytest.mark.parametrize("in_sequence", [False, True])
def test_an_image_gives_its_colours_in_the_declared_channels(tmp_path, in_sequence):
    features = {f"in {n}": tfds.features.Image(shape=(None, None, n)) for n in (1, 3, 4)}
    if in_sequence:
        features = {key: tfds.features.Sequence(image) for key, image in features.items()}

    def example(i):
        return dict.fromkeys(features, [IMAGES[i][0]] if in_sequence else IMAGES[i][0]) | {"id": i}

    builder = prepare(tmp_path, features | {"id": np.int64}, example, count=len(IMAGES))
    for found in hg.sources.tfds(builder.data_dir, split="train"):
        assert [np.ravel(found[key]).tolist() for key in features] == list(IMAGES[found["id"]][1:])


def records_of(content):
    while content:
        size = int.from_bytes(content[:8], "little")
        yield content[12 : 12 + size]
        content = content[16 + size :]


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_tfrecord_file_rewritten_with_the_same_size_and_ends_is_indexed_again(
    tmp_path, keeps_its_time
):
    def write(sizes):
        for example, size in zip(examples, sizes, strict=True):
            example.features.feature["text"].bytes_list.value[0] = b"x" * size
        path.write_bytes(b"".join(framed(example.SerializeToString()) for example in examples))

    def read():
        batch = hg.sources.tfds(folder, split="train[:8]").read_batch(range(8))
        return [len(text) for text in batch["text"]]

    folder = shutil.copytree(FIXTURES / "tfds/squares/1.0.0", tmp_path / "squares/1.0.0")
    path = min(folder.glob("*-train.*"))
    examples = [
        tf_example_pb2.Example.FromString(record) for record in records_of(path.read_bytes())
    ]
    write(sizes := [5000, 200, 300, 400, 500, 600, 700, 5000])
    assert read() == sizes
    before = path.stat()
    write(sizes[::-1])
    if keeps_its_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert read() == sizes[::-1]
