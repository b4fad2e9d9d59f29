"""Trains with Orbax checkpoints. Kill it, then start it on other hosts: the batches carry on.

hostglobal launch --hosts 4 pipelines/resume.py out/resume
hostglobal launch --hosts 2 --devices 2 pipelines/resume.py out/resume --set mesh.model=2
"""

import argparse
import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from sklearn.datasets import load_digits
from tqdm import tqdm

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/resume.yaml"


def add_noise(example, rng):
    # `rng` depends only on the seed and the example's position, so a resumed run has the same.
    noisy = example["image"] / 16 + rng.normal(0, 0.1, 64)
    return {"image": noisy.astype(np.float32), "label": example["label"]}


@jax.jit
def train_step(weights, batch):
    def mean_loss(weights):
        logits = batch["image"] @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, grad = jax.value_and_grad(mean_loss)(weights)
    return weights - 0.5 * grad, loss


def digest_of(batch):
    """A digest by which to compare runs. Every host must call it."""
    whole = hg.to_numpy(batch)
    return hashlib.sha256(whole["image"].tobytes() + whole["label"].tobytes()).hexdigest()[:16]


def save(manager, step, weights, loader):
    """Saves the weights and the loader's place together, so that they always match."""
    items = ocp.args.Composite(
        model=ocp.args.StandardSave({"weights": weights}),
        loader=hg.checkpoint.Save(loader),
    )
    manager.save(step, args=items)


def restore(manager, step, weights, loader):
    """Returns a saved step's weights, sharded as these are, and puts the loader there."""
    items = ocp.args.Composite(
        model=ocp.args.StandardRestore({"weights": weights}),
        loader=hg.checkpoint.Restore(loader),
    )
    return manager.restore(step, args=items)["model"]["weights"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for checkpoints, shared by the hosts")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=200)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--log", action="store_true", help="print a digest of every batch")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    config = hg.load_config(CONFIG, overrides=args.set)
    images, labels = load_digits(return_X_y=True)
    loader = config.loader(source={"image": images, "label": labels}, transform=add_noise)
    weights = jnp.zeros((64, 10), device=jax.NamedSharding(config.mesh, jax.P(None, "model")))

    # With `fail_together`, an exception on one host ends the others too.
    with ocp.CheckpointManager(args.folder.resolve()) as manager, hg.fail_together():
        done = manager.latest_step() or 0
        if done:
            weights = restore(manager, done, weights, loader)
        steps = range(done + 1, args.steps + 1)
        for step in tqdm(steps, initial=done, total=args.steps, disable=args.log or not is_leader):
            batch = next(loader)
            weights, loss = jax.block_until_ready(train_step(weights, batch))
            if args.log:
                digest = digest_of(batch)
                if is_leader:
                    print(f"step {step} batch {digest} loss {float(loss):.6f}")
            if step % args.save_every == 0:
                save(manager, step, weights, loader)
    if is_leader:
        print(f"started after step {done}; now at example {loader.get_state()['position']}")


if __name__ == "__main__":
    main()
