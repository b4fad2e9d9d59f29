"""The digits as a TFDS dataset, with no TensorFlow, on a mesh whose model axis spans the hosts.

hostglobal launch --hosts 2 --devices 2 pipelines/digits_tfds.py
"""

import argparse
import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow_datasets as tfds
from jax.experimental.multihost_utils import sync_global_devices
from PIL import Image
from sklearn.datasets import load_digits
from tqdm import tqdm

import hostglobal as hg

ROOT = Path(__file__).resolve().parents[1]


class Digits(tfds.core.GeneratorBasedBuilder):
    """scikit-learn's digits. A dataset that TFDS has already prepared needs no such class."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(8, 8, 1)),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        digits = load_digits()
        for key, (pixels, label) in enumerate(zip(digits.images, digits.target)):
            png = io.BytesIO()  # TFDS would need TensorFlow to encode an array
            Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
            yield key, {"image": png.getvalue(), "label": label}


def prepare(data_dir):
    builder = Digits(data_dir=data_dir, file_format="array_record")
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=offline)


def init():
    hidden_key, out_key = jax.random.split(jax.random.key(0))
    return {
        "hidden": jax.random.normal(hidden_key, (64, 256)) / 8,
        "out": jax.random.normal(out_key, (256, 10)) / 16,
    }


def predict(params, images):
    pixels = images.reshape(-1, 64) / 16
    return jax.nn.relu(pixels @ params["hidden"]) @ params["out"]


@jax.jit
def train_step(params, batch):
    def mean_loss(params):
        logits = predict(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = jax.value_and_grad(mean_loss)(params)
    params = jax.tree.map(lambda weight, grad: weight - 0.3 * grad, params, grads)
    return params, loss


@jax.jit
def count_correct(params, batch, valid):
    is_correct = predict(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.sum(is_correct & valid)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-dir", type=Path, default=ROOT / "data", help="shared by the hosts")
    data_dir = parser.parse_args().data_dir.resolve()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    if is_leader:
        prepare(data_dir)
    sync_global_devices("prepared")

    config = hg.load_config(ROOT / "configs/digits_tfds.yaml")
    jax.set_mesh(config.mesh)
    # The hidden units are split over the model axis. Hosts along it read the same rows.
    shardings = {"hidden": jax.P(None, "model"), "out": jax.P("model", None)}
    params = jax.jit(init, out_shardings=shardings)()

    training = hg.sources.tfds("digits", data_dir=data_dir, split="train[:80%]")
    progress = tqdm(config.loader(source=training), disable=not is_leader)
    for batch in progress:
        params, loss = train_step(params, batch)
        progress.set_postfix(loss=f"{float(loss):.3f}", refresh=False)

    held_out = hg.sources.tfds("digits", data_dir=data_dir, split="train[80%:]")
    evaluation = config.loader(source=held_out, epochs=1, remainder="pad", with_valid=True)
    correct = sum(int(count_correct(params, batch, valid)) for batch, valid in evaluation)
    if is_leader:
        print(f"held-out accuracy: {correct / len(held_out):.1%} ({correct} of {len(held_out)})")


if __name__ == "__main__":
    main()
