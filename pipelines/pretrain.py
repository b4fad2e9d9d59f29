"""From Parquet and JSON text to a small transformer. Kill it; go on with other hosts and weights.

Its configuration filters the documents, holds some out by id, and mixes the rest by tokens. It
prints a loss for each part of the mix, in training and then on the held-out documents.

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
WIDTH, HEADS, LAYERS = 32, 2, 2
optimizer = optax.adam(1e-2)


def sections(texts):
    return [
        {"id": f"{name}:{start}", "text": text[start : start + 2000]}
        for name, text in texts.items()
        for start in range(0, len(text), 2000)
    ]


def write_corpus(folder):
    modules = sorted(Path(os.__file__).parent.glob("*.py"))
    docs, code = sections(topics), sections({x.name: x.read_text("utf-8") for x in modules})
    for name in ("docs", "code"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for i in range(4):
        parquet.write_table(pyarrow.Table.from_pylist(docs[i::4]), folder / f"docs/{i}.parquet")
        (folder / f"code/{i}.jsonl").write_text("\n".join(map(json.dumps, code[i::4])))


def init(vocabulary, length):
    shapes = {"words": (vocabulary, WIDTH), "places": (length, WIDTH)}
    shapes |= {"qkv": (LAYERS, WIDTH, 3 * WIDTH), "merge": (LAYERS, WIDTH, WIDTH)}
    shapes |= {"up": (LAYERS, WIDTH, 4 * WIDTH), "down": (LAYERS, 4 * WIDTH, WIDTH)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    return {"params": params, "optimizer": optimizer.init(params)}


def part_totals(params, batch, parts):
    """For each part of the mix, its summed loss and its number of targets. Padding has neither."""
    segments = batch["segment_ids"]
    same_document = (segments[:, :, None] == segments[:, None, :])[:, None]
    x = params["words"][batch["inputs"]] + params["places"][batch["positions"]]
    for layer in range(LAYERS):
        qkv = (jax.nn.standardize(x) @ params["qkv"][layer]).reshape(*segments.shape, 3 * HEADS, -1)
        seen = jax.nn.dot_product_attention(
            *jnp.split(qkv, 3, 2), mask=same_document, is_causal=True
        )
        x += seen.reshape(x.shape) @ params["merge"][layer]
        hidden = jax.nn.gelu(jax.nn.standardize(x) @ params["up"][layer])
        x += (
            jax.lax.with_sharding_constraint(hidden, jax.P("data", None, "model"))
            @ params["down"][layer]
        )
    logits = jax.nn.standardize(x) @ params["words"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    by_row = jnp.stack([losses.sum(1, where=batch["loss_mask"]), batch["loss_mask"].sum(1)], 1)
    return jax.ops.segment_sum(by_row, batch["part"], parts)


def train_step(model, batch, parts):
    def mean_loss(params):
        totals = part_totals(params, batch, parts)
        return totals[:, 0].sum() / totals[:, 1].sum(), totals

    grads, totals = jax.grad(mean_loss, has_aux=True)(model["params"])
    updates, state = optimizer.update(grads, model["optimizer"])
    return {"params": optax.apply_updates(model["params"], updates), "optimizer": state}, totals


def report(totals, loader):
    totals = np.asarray(totals)
    by_name = {name: totals[part["label"]] for name, part in loader.stats.parts.items()}
    each = ", ".join(
        f"{name} {loss / count:.4f}" for name, (loss, count) in by_name.items() if count
    )
    return f"loss {totals[:, 0].sum() / totals[:, 1].sum():.4f} ({each})"


def evaluate(config, params):
    with config.loader("eval", with_valid=True) as loader:
        totals_of = functools.partial(part_totals, parts=len(loader.stats.parts))
        step_fn = jax.jit(totals_of, out_shardings=jax.P())
        totals = sum(np.asarray(step_fn(params, batch)) for batch, _ in loader)
        return f"held out: {totals[:, 1].sum():.0f} targets, {report(totals, loader)}"


def digests(batch):
    whole = hg.to_numpy(batch)
    rows = (b"".join(part.tobytes() for part in row) for row in zip(*whole.values()))
    return ",".join(hashlib.sha256(row).hexdigest()[:12] for row in rows)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for checkpoints, shared by the hosts")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--vocabulary", type=int, default=50257, help="at least the tokenizer's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--log", action="store_true", help="print a digest of every row")
    args = parser.parse_args()
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    leader, data = (
        jax.process_index() == 0,
        Path(os.environ.setdefault("DATA", f"{Path.cwd()}/data")),
    )
    config = hg.load_config(CONFIG, overrides=args.set)
    jax.set_mesh(config.mesh)
    if leader and not (data / "docs").exists():
        write_corpus(data)
    hg.all_reduce(0)  # waits for it

    with config.loader("train") as loader, ocp.CheckpointManager(args.folder.resolve()) as manager:
        length, everywhere = loader.element_spec["inputs"].shape[1], jax.P()
        model = jax.jit(lambda: init(args.vocabulary, length), out_shardings=everywhere)()
        parts = len(loader.stats.parts)
        step_fn = jax.jit(functools.partial(train_step, parts=parts), out_shardings=everywhere)
        if saved := manager.latest_step():
            items = {
                "model": ocp.args.StandardRestore(model),
                "data": hg.checkpoint.Restore(loader),
            }
            model = manager.restore(saved, args=ocp.args.Composite(**items))["model"]
            if loader.step != saved:
                raise SystemExit(
                    "Keep the earlier batch size in a schedule: {0: OLD, POSITION: NEW}."
                )
        with hg.fail_together():
            for step, batch in zip(range(loader.step, args.steps), loader):
                model, totals = jax.block_until_ready(step_fn(model, batch))
                rows = f" batch {digests(batch)}" if args.log else ""
                if leader and (args.log or step % 10 == 0):
                    print(f"step {step}{rows} {report(totals, loader)}")
                if loader.step % args.save_every == 0:
                    items = {
                        "model": ocp.args.StandardSave(model),
                        "data": hg.checkpoint.Save(loader),
                    }
                    manager.save(loader.step, args=ocp.args.Composite(**items))
            held_out = evaluate(config, model["params"])
        if leader:
            print(loader.stats, held_out, sep="\n")


if __name__ == "__main__":
    main()
