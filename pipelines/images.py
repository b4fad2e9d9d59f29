"""Trains on WebDataset tars or a folder for each class, with random crops and an exact evaluation.

hostglobal launch --hosts 2 --devices 2 pipelines/images.py

The data is a folder or a URL with `train/` and `test/` in it. With none, it writes the digits.
"""

import argparse
import io
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import sync_global_devices
from PIL import Image
from tqdm import tqdm

import hostglobal as hg

ROOT = Path(__file__).resolve().parents[1]
CROP = 16


def write_digits(folder, form):
    """Writes scikit-learn's digits as PNGs of several sizes, in tars or in folders."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    indices = np.arange(len(digits.images))
    splits = {"train": indices[:1437], "test": indices[1437:]}
    for split, split_indices in splits.items():
        for shard, shard_indices in enumerate(np.array_split(split_indices, 4)):
            contents = {}
            for index in shard_indices:
                label = digits.target[index]
                contents[f"{label}/{index}.png"] = png_of(digits.images[index], size=24 + index % 9)
                if form == "tars":
                    contents[f"{label}/{index}.cls"] = str(label).encode()
            if form == "tars":
                write_tar(folder / split / f"{shard}.tar", contents)
            else:
                write_files(folder / split, contents)


def png_of(pixels, size):
    image = Image.fromarray((pixels * 15).astype(np.uint8))
    png = io.BytesIO()
    image.resize((size, size)).save(png, "PNG")
    return png.getvalue()


def write_tar(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_files(folder, contents):
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def parts_of(example):
    """Either source's example, as an encoded image and a label."""
    # A tar's keys are its members' suffixes. A folder's are "image" and "label".
    image_key = next(key for key in ("image", "jpg", "jpeg", "png") if key in example)
    label_key = "cls" if "cls" in example else "label"
    return example[image_key], int(example[label_key])


def random_crop(example, rng):
    content, label = parts_of(example)
    # Digits must stay nearly whole, and unmirrored. For photos, keep the defaults.
    image = hg.images.random_crop(content, rng, size=CROP, scale=(0.8, 1), flip=False)
    return {"image": image, "label": label}


def centre_crop(example, rng):
    content, label = parts_of(example)
    image = hg.images.center_crop(content, size=CROP, resize=CROP + 1)
    return {"image": image, "label": label}


def init(classes):
    """Weights in numpy, from one seed, so that they are the same on every host."""
    rng = np.random.default_rng(0)
    inputs = 3 * CROP * CROP
    return {
        "hidden": rng.normal(size=(inputs, 128)) / np.sqrt(inputs),
        "out": rng.normal(size=(128, classes)) / np.sqrt(128),
    }


def predict(params, images):
    pixels = images.reshape(len(images), -1) / 255 - 0.5
    return jax.nn.relu(pixels @ params["hidden"]) @ params["out"]


@jax.jit
def train_step(params, batch):
    def mean_loss(params):
        logits = predict(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    grads = jax.grad(mean_loss)(params)
    return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, grads)


@jax.jit
def count_correct(params, batch, valid):
    """How many real rows are predicted correctly, and how many there are."""
    is_correct = predict(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.array([jnp.sum(is_correct & valid), jnp.sum(valid)])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="?", help="a folder or a URL, the same for all hosts")
    parser.add_argument("--form", choices=["tars", "folders"], default="tars")
    parser.add_argument("--classes", type=int, default=10, help="of tars, which do not say")
    parser.add_argument("--digits-dir", type=Path, default=ROOT / "data")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    data = args.data or args.digits_dir / f"digits-{args.form}"
    if args.data is None and is_leader:
        write_digits(data, args.form)
    sync_global_devices("written")

    if args.form == "tars":
        train = hg.sources.tars(f"{data}/train/*.tar")
        test = hg.sources.tars(f"{data}/test/*.tar")
        classes = args.classes
    else:
        train = hg.sources.images(f"{data}/train")
        # With the same classes, a label means the same even if some class has no test images.
        test = hg.sources.images(f"{data}/test", classes=train.classes)
        classes = len(train.classes)

    config = hg.load_config(ROOT / "configs/images.yaml")
    params = hg.host_to_global_array(init(classes), partition="replicated", mesh=config.mesh)
    batches = config.loader(source=train, transform=random_crop)
    for batch in tqdm(batches, disable=not is_leader):
        params = jax.block_until_ready(train_step(params, batch))

    # Each test image counts exactly once: the last batch is padded, and `valid` masks the padding.
    evaluation = config.loader(
        source=test,
        transform=centre_crop,
        shuffle=False,
        epochs=1,
        remainder="pad",
        with_valid=True,
    )
    counts = np.zeros(2, int)
    for batch, valid in evaluation:
        counts += hg.to_numpy(count_correct(params, batch, valid))
    correct, rows = counts
    if is_leader:
        print(f"held-out accuracy: {correct / rows:.1%} ({correct} of {rows})")


if __name__ == "__main__":
    main()
