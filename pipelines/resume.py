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
    noisy = example["image"] / 16 + rng.normal(0, 0.1, 64)
    return {"image": noisy.astype(np.float32), "label": example["label"]}


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        logits = batch["image"] @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    value, grad = jax.value_and_grad(loss)(weights)
    return weights - 0.5 * grad, value


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for checkpoints, shared by the hosts")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=200)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--log", action="store_true", help="print a digest of every batch")
    args = parser.parse_args()
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    leader = jax.process_index() == 0
    config = hg.load_config(CONFIG, overrides=args.set)
    images, labels = load_digits(return_X_y=True)
    loader = config.loader(source={"image": images, "label": labels}, transform=add_noise)
    weights = jnp.zeros((64, 10), device=jax.NamedSharding(config.mesh, jax.P(None, "model")))

    with ocp.CheckpointManager(args.folder.resolve()) as manager, hg.fail_together():
        done = manager.latest_step() or 0
        if done:
            items = ocp.args.Composite(
                model=ocp.args.StandardRestore({"weights": weights}),
                loader=hg.checkpoint.Restore(loader),
            )
            weights = manager.restore(done, args=items)["model"]["weights"]
        steps = range(done + 1, args.steps + 1)
        for step in tqdm(steps, initial=done, total=args.steps, disable=args.log or not leader):
            batch = next(loader)
            weights, loss = jax.block_until_ready(train_step(weights, batch))
            if args.log:
                whole = hg.to_numpy(batch)
                digest = hashlib.sha256(whole["image"].tobytes() + whole["label"].tobytes())
                if leader:
                    print(f"step {step} batch {digest.hexdigest()[:16]} loss {float(loss):.6f}")
            if step % args.save_every == 0:
                items = ocp.args.Composite(
                    model=ocp.args.StandardSave({"weights": weights}),
                    loader=hg.checkpoint.Save(loader),
                )
                manager.save(step, args=items)
    if leader:
        print(f"started after step {done}; now at example {loader.get_state()['position']}")


if __name__ == "__main__":
    main()
