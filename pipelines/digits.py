"""A classifier for scikit-learn's digits, fed by Grain.

hostglobal launch --hosts 2 --devices 2 pipelines/digits.py
"""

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


@jax.jit
def init():
    first, second = jax.random.split(jax.random.key(0))
    params = jax.random.normal(first, (64, 128)) / 8, jax.random.normal(second, (128, 10)) / 11
    return params, optimizer.init(params)


def predict(params, images):
    return jax.nn.relu(images @ params[0]) @ params[1]


@jax.jit
def train_step(params, state, batch):
    def loss(params):
        logits = predict(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, value


@jax.jit
def count_correct(params, batch, valid):
    right = predict(params, batch["image"]).argmax(-1) == batch["label"]
    return jnp.array([jnp.sum(right & valid), jnp.sum(valid)])


def main():
    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)
    images, labels = load_digits(return_X_y=True)
    examples = [{"image": (x / 16).astype(np.float32), "label": y} for x, y in zip(images, labels)]
    held_out, training = examples[::5], [x for i, x in enumerate(examples) if i % 5]

    shard = config.host_shard()

    def host_batches(dataset):
        own = dataset[shard.index :: shard.count].batch(shard.batch_size(config.batch_size))
        return own.to_iter_dataset(grain.ReadOptions(num_threads=0))

    params, state = init()
    stream = grain.MapDataset.source(training).shuffle(seed=0).repeat()
    with config.wrap(host_batches(stream)) as batches:
        progress = tqdm(range(STEPS), disable=jax.process_index() != 0)
        for _, batch in zip(progress, batches):
            params, state, loss = train_step(params, state, batch)
            progress.set_postfix(loss=f"{float(loss):.3f}", refresh=False)

    # 64 does not divide the 360 held-out rows, so the last step is padded and `valid` masks it.
    evaluation = config.wrap(
        host_batches(grain.MapDataset.source(held_out)), remainder="pad", with_valid=True
    )
    correct, seen = sum(np.asarray(count_correct(params, *step)) for step in evaluation)
    if jax.process_index() == 0:
        print(f"held-out accuracy: {correct / seen:.1%} ({correct} of {seen} correct)")


if __name__ == "__main__":
    main()
