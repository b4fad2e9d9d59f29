"""Steers a run by its own losses. Kill it, and it goes on with the same batches on other hosts.

Every few steps, each part of the mix gets a weight that follows its loss. A document whose loss
spikes is excluded from all later epochs. Both are in the loader's state, so the program keeps no
history of its own. The data is made up: three ways to count, with three bad documents among them.

hostglobal launch --hosts 4 pipelines/online_mix.py out/online_mix
hostglobal launch --hosts 2 --devices 2 pipelines/online_mix.py out/online_mix --steps 400
"""

import argparse
import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow
from pyarrow import parquet

import hostglobal as hg

PARTS = ("counting", "leaping", "noisy")
ALPHABET = 16  # the tokens of each part
VOCABULARY = len(PARTS) * ALPHABET
MOST_SEGMENTS = 4
PLANTED = (20, 60, 100)  # the records of "counting" that run backwards
WARM_UP = 20  # steps, before which any document's loss may be high
SPIKE = 3.0  # well above the loss of the noisy part, which is log(6)
REPLICATED = jax.P()
optimizer = optax.adam(0.1)


def write_corpus(folder):
    """Writes a file for each part. A document goes round its part's tokens, by some strides."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    choices_of_strides = {"counting": [1], "leaping": [2, 3], "noisy": [1, 2, 3, 4, 5, 6]}
    for number, name in enumerate(PARTS):
        documents = []
        for record in range(120):
            strides = rng.choice(choices_of_strides[name], size=rng.integers(8, 17))
            if name == "counting" and record in PLANTED:
                strides = -strides
            documents.append(number * ALPHABET + (record + strides.cumsum()) % ALPHABET)
        parquet.write_table(pyarrow.table({"tokens": documents}), folder / f"{name}.parquet")


def open_loader(folder):
    parts = {}
    for name in PARTS:
        documents = hg.sources.parquet(folder / f"{name}.parquet")
        parts[name] = hg.Pack(documents, seq_len=32, method="fit", max_segments=MOST_SEGMENTS)
    return hg.Loader(hg.Mix(parts, label="part"), batch_size=16, shuffle=True, epochs=None)


def init():
    """The model is a table of the logits that follow each token."""
    table = jnp.zeros((VOCABULARY, VOCABULARY))
    return {"table": table, "optimizer": optimizer.init(table)}


def train_step(model, batch):
    """Gives the new model, and the mean loss of each part and of each segment of each row."""
    mask = batch["loss_mask"]

    def mean_loss(table):
        logits = table[batch["inputs"]]
        losses = mask * optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return losses.sum() / mask.sum(), losses

    (loss, losses), grad = jax.value_and_grad(mean_loss, has_aux=True)(model["table"])
    updates, state = optimizer.update(grad, model["optimizer"])
    model = {"table": optax.apply_updates(model["table"], updates), "optimizer": state}

    in_part = jax.nn.one_hot(batch["part"], len(PARTS))
    in_segment = jax.nn.one_hot(batch["segment_ids"] - 1, MOST_SEGMENTS)
    part_targets = mask.sum(1) @ in_part
    segment_targets = (mask[..., None] * in_segment).sum(1)
    return model, {
        "step": loss,
        "parts": losses.sum(1) @ in_part / jnp.maximum(part_targets, 1),
        "segments": (losses[..., None] * in_segment).sum(1) / jnp.maximum(segment_targets, 1),
    }


def spiking_records(loader, step, segment_losses):
    """The records whose documents had too high a loss in a step."""
    spikes = np.argwhere(segment_losses > SPIKE)
    rows = loader.describe(step) if len(spikes) else []
    records = []
    for row, segment in spikes:
        # A record that is excluded already has no segment.
        in_row = [record for record in rows[row]["records"] if not record.get("excluded")]
        records.append(in_row[segment])
    return records


def weights_for(part_losses):
    """Whole numbers, so that the last digits of a sum, which depend on the mesh, seldom matter."""
    return {name: 2 + round(2 * float(loss)) for name, loss in zip(PARTS, part_losses)}


def digest_of(batch):
    """By which to compare runs. Every host must call it."""
    return hashlib.sha256(hg.to_numpy(batch["inputs"]).tobytes()).hexdigest()[:12]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for checkpoints, shared by the hosts")
    parser.add_argument("--data", type=Path, default=Path("data/online_mix"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--log", action="store_true", help="print a digest of every batch")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    jax.set_mesh(hg.make_mesh({"data": -1}))
    if is_leader and not args.data.exists():
        write_corpus(args.data)
    hg.all_reduce(0)  # so that every host waits for the data

    model = jax.jit(init, out_shardings=REPLICATED)()
    step_fn = jax.jit(train_step, out_shardings=REPLICATED)
    with open_loader(args.data) as loader, ocp.CheckpointManager(args.folder.resolve()) as manager:
        if manager.latest_step():
            items = ocp.args.Composite(
                model=ocp.args.StandardRestore(model), data=hg.checkpoint.Restore(loader)
            )
            model = manager.restore(manager.latest_step(), args=items)["model"]

        with hg.fail_together():
            for step, batch in zip(range(loader.step, args.steps), loader):
                # The losses are replicated, so every host makes the same calls.
                model, losses = step_fn(model, batch)
                losses = jax.device_get(losses)
                digest = f" batch {digest_of(batch)}" if args.log else ""
                if is_leader and (args.log or step % 20 == 0):
                    print(f"step {step}{digest} loss {losses['step']:.4f}")

                records = spiking_records(loader, step, losses["segments"])
                if records and step >= WARM_UP:
                    loader.exclude(records)
                    for record in records if is_leader else ():
                        print(f"excludes record {record['record']} of {Path(record['file']).stem}")
                if step % 5 == 4:
                    loader.set_weights(weights_for(losses["parts"]))

                if loader.step % 20 == 0:
                    items = ocp.args.Composite(
                        model=ocp.args.StandardSave(model), data=hg.checkpoint.Save(loader)
                    )
                    manager.save(loader.step, args=items)

        if is_leader:
            for name, seen in loader.seen().items():
                print(f"seen {name}: {seen['examples']} rows, {seen['targets']} targets")


if __name__ == "__main__":
    main()
