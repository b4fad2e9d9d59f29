"""A classifier for scikit-learn's digits, fed by Grain.

hostglobal launch --hosts 2 --devices 2 pipelines/digits.py

It shows how to keep a pipeline of your own: each host makes its share of every batch, and
`config.wrap` lifts those to global arrays.
"""

import itertools
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/digits.yaml"
STEPS = 200
optimizer = optax.adam(3e-3)


def load_examples():
    """The examples for training, and every fifth, which is held out."""
    images, labels = load_digits(return_X_y=True)
    examples = [
        {"image": (image / 16).astype(np.float32), "label": label}
        for image, label in zip(images, labels)
    ]
    training = [example for index, example in enumerate(examples) if index % 5 != 0]
    return training, examples[::5]


def host_batches(dataset, config):
    """This host's share of a Grain dataset, in its share of each batch."""
    shard = config.host_shard()
    host_examples = dataset[shard.index :: shard.count]
    batched = host_examples.batch(shard.batch_size(config.batch_size))
    return batched.to_iter_dataset(grain.ReadOptions(num_threads=0))


@jax.jit
def init():
    hidden_key, out_key = jax.random.split(jax.random.key(0))
    params = {
        "hidden": jax.random.normal(hidden_key, (64, 128)) / 8,
        "out": jax.random.normal(out_key, (128, 10)) / 11,
    }
    return params, optimizer.init(params)


def predict(params, images):
    return jax.nn.relu(images @ params["hidden"]) @ params["out"]


@jax.jit
def train_step(params, state, batch):
    def mean_loss(params):
        logits = predict(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


@jax.jit
def count_correct(params, batch, valid):
    """How many real rows are predicted correctly, and how many there are."""
    is_correct = predict(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.array([jnp.sum(is_correct & valid), jnp.sum(valid)])


def main():
    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)
    training, held_out = load_examples()

    params, state = init()
    stream = grain.MapDataset.source(training).shuffle(seed=0).repeat()
    with config.wrap(host_batches(stream, config)) as batches:
        progress = tqdm(itertools.islice(batches, STEPS), total=STEPS, disable=not is_leader)
        for batch in progress:
            params, state, loss = train_step(params, state, batch)
            progress.set_postfix(loss=f"{float(loss):.3f}", refresh=False)

    # 64 does not divide the 360 held-out rows, so the last step is padded and `valid` masks it.
    held_out_batches = host_batches(grain.MapDataset.source(held_out), config)
    counts = np.zeros(2, int)
    for batch, valid in config.wrap(held_out_batches, remainder="pad", with_valid=True):
        counts += np.asarray(count_correct(params, batch, valid))
    correct, rows = counts
    if is_leader:
        print(f"held-out accuracy: {correct / rows:.1%} ({correct} of {rows} correct)")


if __name__ == "__main__":
    main()
