"""From Parquet and JSON text to a small transformer. Kill it; go on with other hosts and weights.

Its configuration filters the documents, holds some out by id, and mixes the rest by tokens. The
larger part comes in waves, so training starts once two of its files are tokenized. It accumulates
gradients over micro-batches, and prints a loss for each part of the mix, in training and then on
held-out documents.

hostglobal launch --hosts 4 pipelines/pretrain.py out/pretrain
hostglobal launch --hosts 2 --devices 2 pipelines/pretrain.py out/pretrain --set mesh.model=2 \
    --steps 200 --set 'source.weights.1920={docs: 0.3, code: 0.7}'

It reads records with an "id" and a "text" from $DATA, an absolute path, or from ./data, where it
first writes Python's own docs and source.
"""

import argparse
import functools
import hashlib
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow
from pyarrow import parquet

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/pretrain.yaml"
WIDTH = 32
HEADS = 2
LAYERS = 2
REPLICATED = jax.P()
optimizer = optax.adam(1e-2)


def records_of(texts):
    """Cuts named texts into records of 2,000 characters."""
    records = []
    for name, text in texts.items():
        for start in range(0, len(text), 2000):
            records.append({"id": f"{name}:{start}", "text": text[start : start + 2000]})
    return records


def write_corpus(folder):
    """Writes Python's docs as four Parquet files, and its library as four of JSON lines."""
    modules = sorted(Path(os.__file__).parent.glob("*.py"))
    docs = records_of(topics)
    code = records_of({path.name: path.read_text("utf-8") for path in modules})
    (folder / "docs").mkdir(parents=True, exist_ok=True)
    (folder / "code").mkdir(exist_ok=True)
    for i in range(4):
        parquet.write_table(pyarrow.Table.from_pylist(docs[i::4]), folder / f"docs/{i}.parquet")
        lines = [json.dumps(record) for record in code[i::4]]
        (folder / f"code/{i}.jsonl").write_text("\n".join(lines))


def init(vocabulary, length):
    shapes = {
        "words": (vocabulary, WIDTH),
        "places": (length, WIDTH),
        "qkv": (LAYERS, WIDTH, 3 * WIDTH),
        "merge": (LAYERS, WIDTH, WIDTH),
        "up": (LAYERS, WIDTH, 4 * WIDTH),
        "down": (LAYERS, 4 * WIDTH, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys)}
    return {"params": params, "optimizer": optimizer.init(params)}


def logits_of(params, batch):
    """A transformer. A row has several documents, and a token sees only its own."""
    segments = batch["segment_ids"]
    same_document = segments[:, :, None] == segments[:, None, :]
    hidden = params["words"][batch["inputs"]] + params["places"][batch["positions"]]
    for layer in range(LAYERS):
        qkv = jax.nn.standardize(hidden) @ params["qkv"][layer]
        query, key, value = jnp.split(qkv.reshape(*segments.shape, 3 * HEADS, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(
            query, key, value, mask=same_document[:, None], is_causal=True
        )
        hidden += attended.reshape(hidden.shape) @ params["merge"][layer]

        wide = jax.nn.gelu(jax.nn.standardize(hidden) @ params["up"][layer])
        wide = jax.lax.with_sharding_constraint(wide, jax.P("data", None, "model"))
        hidden += wide @ params["down"][layer]
    return jax.nn.standardize(hidden) @ params["words"].T


def part_totals(params, batch, parts):
    """For each part of the mix, its summed loss and its number of targets. Padding has neither."""
    logits = logits_of(params, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    row_losses = losses.sum(1, where=batch["loss_mask"])
    row_targets = batch["loss_mask"].sum(1)
    # The mix's `label` puts the number of each row's part in batch["part"].
    return {
        "loss": jax.ops.segment_sum(row_losses, batch["part"], parts),
        "targets": jax.ops.segment_sum(row_targets, batch["part"], parts),
    }


def gradients(params, batch, parts):
    """Those of the step's mean loss, added up over its micro-batches; and the step's totals."""
    # Micro-batches differ in their targets, so the mean of their own means would be another loss.
    step_targets = jnp.maximum(batch["loss_mask"].sum(), 1)

    def share_of_loss(params, microbatch):
        totals = part_totals(params, microbatch, parts)
        return totals["loss"].sum() / step_targets, totals

    def accumulate(grads_so_far, microbatch):
        grads, totals = jax.grad(share_of_loss, has_aux=True)(params, microbatch)
        return jax.tree.map(jnp.add, grads_so_far, grads), totals

    grads, totals = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), batch)
    return grads, {name: values.sum(0) for name, values in totals.items()}


def train_step(model, batch, parts):
    grads, totals = gradients(model["params"], batch, parts)
    updates, state = optimizer.update(grads, model["optimizer"])
    params = optax.apply_updates(model["params"], updates)
    return {"params": params, "optimizer": state}, totals


def describe_losses(totals, loader):
    """The mean loss, and that of each part that had any targets."""
    losses = np.asarray(totals["loss"])
    targets = np.asarray(totals["targets"])
    by_part = []
    for name, part in loader.stats.parts.items():
        label = part["label"]
        if targets[label]:
            by_part.append(f"{name} {losses[label] / targets[label]:.4f}")
    return f"loss {losses.sum() / targets.sum():.4f} ({', '.join(by_part)})"


def evaluate(config, params):
    """Describes the losses on the held-out documents."""
    with config.loader("eval", with_valid=True) as loader:
        parts = len(loader.stats.parts)
        totals_fn = jax.jit(functools.partial(part_totals, parts=parts), out_shardings=REPLICATED)
        totals = {"loss": np.zeros(parts), "targets": np.zeros(parts, int)}
        for batch, _ in loader:  # rows of padding have no targets, so `valid` is not needed
            for name, values in totals_fn(params, batch).items():
                totals[name] += np.asarray(values)
        return f"held out: {totals['targets'].sum()} targets, {describe_losses(totals, loader)}"


def row_digests(batch):
    """A digest of each row, by which to compare runs. Every host must call it."""
    columns = [np.concatenate(stack) for stack in hg.to_numpy(batch).values()]
    digests = []
    for row in zip(*columns):
        content = b"".join(value.tobytes() for value in row)
        digests.append(hashlib.sha256(content).hexdigest()[:12])
    return ",".join(digests)


def save(manager, model, loader):
    """Saves the model and the loader's place together, so that they always match."""
    items = ocp.args.Composite(model=ocp.args.StandardSave(model), data=hg.checkpoint.Save(loader))
    manager.save(loader.step, args=items)


def restore_loader(manager, step, loader):
    """Puts the loader at a saved step."""
    manager.restore(step, args=ocp.args.Composite(data=hg.checkpoint.Restore(loader)))
    # A loader saves its position in examples, which under another batch size is another step.
    if loader.step != step:
        raise SystemExit("Keep the earlier batch size in a schedule: {0: OLD, POSITION: NEW}.")


def restore_model(manager, step, model):
    items = ocp.args.Composite(model=ocp.args.StandardRestore(model))
    return manager.restore(step, args=items)["model"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for checkpoints, shared by the hosts")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--vocabulary", type=int, default=50257, help="at least the tokenizer's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--log", action="store_true", help="print a digest of every row")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    os.environ.setdefault("DATA", str(Path.cwd() / "data"))
    data = Path(os.environ["DATA"])
    config = hg.load_config(CONFIG, overrides=args.set)
    jax.set_mesh(config.mesh)
    if is_leader and not (data / "docs").exists():
        write_corpus(data)
    hg.all_reduce(0)  # so that every host waits for the data

    with config.loader("train") as loader, ocp.CheckpointManager(args.folder.resolve()) as manager:
        # The loader moves before it is asked for shapes, or it would build the first wave in vain.
        saved_step = manager.latest_step()
        if saved_step:
            restore_loader(manager, saved_step, loader)

        length = loader.element_spec["inputs"].shape[-1]
        parts = len(loader.stats.parts)
        model = jax.jit(lambda: init(args.vocabulary, length), out_shardings=REPLICATED)()
        step_fn = jax.jit(functools.partial(train_step, parts=parts), out_shardings=REPLICATED)
        if saved_step:
            model = restore_model(manager, saved_step, model)

        # If one host raises, the others then end too, and do not wait for it in a collective.
        with hg.fail_together():
            for step, batch in zip(range(loader.step, args.steps), loader):
                model, totals = jax.block_until_ready(step_fn(model, batch))
                digests = f" batch {row_digests(batch)}" if args.log else ""
                if is_leader and (args.log or step % 10 == 0):
                    print(f"step {step}{digests} {describe_losses(totals, loader)}")
                if loader.step % args.save_every == 0:
                    save(manager, model, loader)
            held_out = evaluate(config, model["params"])
        if is_leader:
            print(loader.stats)
            print(held_out)


if __name__ == "__main__":
    main()
