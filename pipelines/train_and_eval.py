"""Three hosts in four train, while the rest evaluate the last round's weights.

hostglobal launch --hosts 4 pipelines/train_and_eval.py
"""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import trange

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/train_and_eval.yaml"
ROUNDS, STEPS = 5, 60


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        logits = batch["image"] @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    value, grad = jax.value_and_grad(loss)(weights)
    return weights - grad, value


@jax.jit
def is_correct(weights, batch, valid):
    return valid & (jnp.argmax(batch["image"] @ weights, -1) == batch["label"])


def train(loader, weights, mesh):
    rows = 0
    for batch in itertools.islice(loader, STEPS):
        weights, loss = jax.block_until_ready(train_step(weights, batch))
        rows += len(hg.global_to_host_array(batch["label"]))
    return (
        weights,
        f"train: loss {float(loss):.3f} after {hg.all_reduce(rows, mesh=mesh)} more rows",
    )


def evaluate(loader, weights, mesh):
    loader.reset()
    own = np.zeros(2, np.int64)
    for batch, valid in loader:
        own += np.sum(hg.global_to_host_array((is_correct(weights, batch, valid), valid)), axis=1)
    correct, rows = hg.all_reduce(own, mesh=mesh)
    return weights, f"eval: {correct} of {rows} correct"


def main():
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    config, host = hg.load_config(CONFIG), jax.process_index()
    images, labels = load_digits(return_X_y=True)
    train_mesh, eval_mesh = hg.device_groups([3, 1], unit="host")
    trains = bool(train_mesh.local_devices)
    mesh, work = (train_mesh, train) if trains else (eval_mesh, evaluate)
    rows = (np.arange(len(labels)) % 5 != 0) == trains
    source = {"image": images[rows] / 16, "label": labels[rows]}
    if trains:
        loader = config.loader(source=source, mesh=mesh, shuffle=True, epochs=None)
    else:
        loader = config.loader(source=source, mesh=mesh, remainder="pad", with_valid=True)

    latest = np.zeros((64, 10), np.float32)
    for number in trange(ROUNDS, disable=host != 0):
        weights = hg.host_to_global_array(latest, partition="replicated", mesh=mesh)
        weights, report = work(loader, weights, mesh)
        if host == mesh.devices.flat[0].process_index:
            print(f"round {number}, {report}")
        trained = hg.to_numpy(weights) if host == 0 else None
        latest = hg.to_numpy(
            hg.scatter_from_host(trained, mesh=config.mesh, partition="replicated")
        )


if __name__ == "__main__":
    main()
