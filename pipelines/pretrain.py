"""From Parquet and JSON text to a small transformer. Kill it; go on with other hosts and weights.

hostglobal launch --hosts 4 pipelines/pretrain.py out/pretrain
hostglobal launch --hosts 2 --devices 2 pipelines/pretrain.py out/pretrain --set mesh.model=2 \
    --steps 200 --set 'source.weights.1920={docs: 0.3, code: 0.7}'

It reads $DATA, an absolute path, or ./data, where it first writes Python's own docs and source.
"""

import argparse
import hashlib
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pyarrow
from pyarrow import parquet

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/pretrain.yaml"
WIDTH, HEADS, LAYERS = 32, 2, 2
optimizer = optax.adam(1e-2)


def write_corpus(folder):
    texts, modules = list(topics.values()), sorted(Path(os.__file__).parent.glob("*.py"))
    for name in ("docs", "code"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for i in range(4):
        parquet.write_table(pyarrow.table({"text": texts[i::4]}), folder / f"docs/{i}.parquet")
        lines = (json.dumps({"text": path.read_text("utf-8")}) for path in modules[i::4])
        (folder / f"code/{i}.jsonl").write_text("\n".join(lines))


def init(vocabulary, length):
    shapes = {"words": (vocabulary, WIDTH), "places": (length, WIDTH)}
    shapes |= {"qkv": (LAYERS, WIDTH, 3 * WIDTH), "merge": (LAYERS, WIDTH, WIDTH)}
    shapes |= {"up": (LAYERS, WIDTH, 4 * WIDTH), "down": (LAYERS, 4 * WIDTH, WIDTH)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    return {"params": params, "optimizer": optimizer.init(params)}


def mean_loss(params, batch):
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
    return losses.sum(where=batch["loss_mask"]) / jnp.maximum(batch["loss_mask"].sum(), 1)


def train_step(model, batch):
    loss, grads = jax.value_and_grad(mean_loss)(model["params"], batch)
    updates, state = optimizer.update(grads, model["optimizer"])
    return {"params": optax.apply_updates(model["params"], updates), "optimizer": state}, loss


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

    with config.loader() as loader, ocp.CheckpointManager(args.folder.resolve()) as manager:
        length, everywhere = loader.element_spec["inputs"].shape[1], jax.P()
        model = jax.jit(lambda: init(args.vocabulary, length), out_shardings=everywhere)()
        step_fn = jax.jit(train_step, out_shardings=everywhere)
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
                model, loss = jax.block_until_ready(step_fn(model, batch))
                rows = f" batch {digests(batch)}" if args.log else ""
                if leader and (args.log or step % 10 == 0):
                    print(f"step {step}{rows} loss {float(loss):.4f}")
                if loader.step % args.save_every == 0:
                    items = {
                        "model": ocp.args.StandardSave(model),
                        "data": hg.checkpoint.Save(loader),
                    }
                    manager.save(loader.step, args=ocp.args.Composite(**items))
        if leader:
            print(loader.stats)


if __name__ == "__main__":
    main()
