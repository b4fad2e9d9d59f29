"""Three hosts in four train, while the rest evaluate the last round's weights.

hostglobal launch --hosts 4 pipelines/train_and_eval.py

Each group has a mesh and a loader of its own. After each round, the weights go from the training
group to all hosts.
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
ROUNDS = 5
STEPS = 60  # in each round


@jax.jit
def train_step(weights, batch):
    def mean_loss(weights):
        logits = batch["image"] @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grad = jax.value_and_grad(mean_loss)(weights)
    return weights - grad, loss


@jax.jit
def is_correct(weights, batch, valid):
    return valid & (jnp.argmax(batch["image"] @ weights, -1) == batch["label"])


def train(loader, weights, mesh):
    """Trains for one round. It returns the new weights, and a line to print."""
    host_rows = 0
    for batch in itertools.islice(loader, STEPS):
        weights, loss = jax.block_until_ready(train_step(weights, batch))
        host_rows += len(hg.global_to_host_array(batch["label"]))
    rows = hg.all_reduce(host_rows, mesh=mesh)
    return weights, f"train: loss {float(loss):.3f} after {rows} more rows"


def evaluate(loader, weights, mesh):
    """Goes through the held-out examples once, and returns a line to print."""
    loader.reset()
    host_correct = 0
    host_rows = 0
    for batch, valid in loader:
        host_correct += hg.global_to_host_array(is_correct(weights, batch, valid)).sum()
        host_rows += hg.global_to_host_array(valid).sum()
    correct, rows = hg.all_reduce((host_correct, host_rows), mesh=mesh)
    return f"eval: {correct} of {rows} correct"


def main():
    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    host = jax.process_index()
    config = hg.load_config(CONFIG)
    images, labels = load_digits(return_X_y=True)
    is_held_out = np.arange(len(labels)) % 5 == 0

    train_mesh, eval_mesh = hg.device_groups([3, 1], unit="host")
    is_trainer = bool(train_mesh.local_devices)
    if is_trainer:
        mesh = train_mesh
        source = {"image": images[~is_held_out] / 16, "label": labels[~is_held_out]}
        loader = config.loader(source=source, mesh=mesh, shuffle=True, epochs=None)
    else:
        mesh = eval_mesh
        source = {"image": images[is_held_out] / 16, "label": labels[is_held_out]}
        loader = config.loader(source=source, mesh=mesh, remainder="pad", with_valid=True)
    leads_its_group = host == mesh.devices.flat[0].process_index

    latest = np.zeros((64, 10), np.float32)
    for number in trange(ROUNDS, disable=host != 0):
        weights = hg.host_to_global_array(latest, partition="replicated", mesh=mesh)
        if is_trainer:
            weights, report = train(loader, weights, mesh)
        else:
            report = evaluate(loader, weights, mesh)
        if leads_its_group:
            print(f"round {number}, {report}")

        # Host 0 is a trainer. It hands its weights to both groups, over the mesh of all hosts.
        trained = hg.to_numpy(weights) if host == 0 else None
        everywhere = hg.scatter_from_host(trained, mesh=config.mesh, partition="replicated")
        latest = hg.to_numpy(everywhere)


if __name__ == "__main__":
    main()
