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
    from sklearn.datasets import load_digits

    digits = load_digits()
    for split, ids in zip(("train", "test"), np.split(np.arange(len(digits.images)), [1437])):
        for shard, some in enumerate(np.array_split(ids, 4)):
            members = {}
            for i in some:
                image = Image.fromarray((digits.images[i] * 15).astype(np.uint8))
                image.resize((24 + i % 9,) * 2).save(png := io.BytesIO(), "PNG")
                members[f"{digits.target[i]}/{i}.png"] = png.getvalue()
                if form == "tars":
                    members[f"{digits.target[i]}/{i}.cls"] = b"%d" % digits.target[i]
            (write_tar if form == "tars" else write_files)(folder / split, shard, members)


def write_tar(folder, shard, members):
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / f"{shard}.tar", "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_files(folder, _, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def parts_of(example):
    """Either source's example, as an encoded image and a label."""
    content = next(example[key] for key in ("image", "jpg", "jpeg", "png") if key in example)
    return content, int(example["cls" if "cls" in example else "label"])


def random_crop(example, rng):
    content, label = parts_of(example)
    # Digits must stay nearly whole, and unmirrored. For photos, keep the defaults.
    image = hg.images.random_crop(content, rng, size=CROP, scale=(0.8, 1), flip=False)
    return {"image": image, "label": label}


def centre_crop(example, rng):
    content, label = parts_of(example)
    return {"image": hg.images.center_crop(content, size=CROP, resize=CROP + 1), "label": label}


def predict(params, images):
    return jax.nn.relu((images.reshape(len(images), -1) / 255 - 0.5) @ params[0]) @ params[1]


@jax.jit
def train_step(params, batch):
    def loss(params):
        logits = predict(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, jax.grad(loss)(params))


@jax.jit
def count(params, batch, valid):
    is_correct = predict(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.stack([jnp.sum(valid & is_correct), jnp.sum(valid)])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="?", help="a folder or a URL, the same for all hosts")
    parser.add_argument("--form", choices=["tars", "folders"], default="tars")
    parser.add_argument("--classes", type=int, default=10, help="of tars, which do not say")
    parser.add_argument("--digits-dir", type=Path, default=ROOT / "data")
    args = parser.parse_args()
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    data = args.data or args.digits_dir / f"digits-{args.form}"
    if args.data is None and jax.process_index() == 0:
        write_digits(data, args.form)
    sync_global_devices("written")

    if args.form == "tars":
        train, test = (hg.sources.tars(f"{data}/{split}/*.tar") for split in ("train", "test"))
        classes = args.classes
    else:
        train = hg.sources.images(f"{data}/train")
        test = hg.sources.images(f"{data}/test", classes=train.classes)
        classes = len(train.classes)

    config, rng = hg.load_config(ROOT / "configs/images.yaml"), np.random.default_rng(0)
    shapes = (3 * CROP * CROP, 128), (128, classes)
    params = [rng.normal(size=shape) / np.sqrt(shape[0]) for shape in shapes]
    params = hg.host_to_global_array(params, partition="replicated", mesh=config.mesh)
    batches = config.loader(source=train, transform=random_crop)
    for batch in tqdm(batches, disable=jax.process_index() != 0):
        params = jax.block_until_ready(train_step(params, batch))

    exact = {"shuffle": False, "epochs": 1, "remainder": "pad", "with_valid": True}
    evaluation = config.loader(source=test, transform=centre_crop, **exact)
    correct, rows = sum(hg.to_numpy(count(params, *pair)) for pair in evaluation)
    if jax.process_index() == 0:
        print(f"held-out accuracy: {correct / rows:.1%} ({correct} of {rows})")


if __name__ == "__main__":
    main()
