"""Trains on answers only, in padded buckets, then writes one score for each held-out id.

hostglobal launch --hosts 4 pipelines/finetune.py out/finetune --set mesh.model=2

It reads train.jsonl and eval.jsonl, with "id", "prompt" and "answer", from $DATA, an absolute path.
Without that, it first writes some from Python's own docstrings.
"""

import argparse
import builtins
import inspect
import json
import math
import os
from pathlib import Path

import jax
import numpy as np
import optax

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/finetune.yaml"
WIDTH = 32
optimizer = optax.adam(3e-2)


def write_data(folder):
    records = [
        {"id": f"{owner.__name__}.{name}", "prompt": f"What does {name} do?\n", "answer": doc[:200]}
        for owner in (builtins, math, str, list, dict, set, bytes)
        for name, member in sorted(vars(owner).items())
        if name[0] != "_" and callable(member) and (doc := inspect.getdoc(member))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, is_held_out in (("train", False), ("eval", True)):
        lines = (json.dumps(x) for i, x in enumerate(records) if (i % 5 == 0) == is_held_out)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))


def init(vocabulary):
    shapes = {"words": (vocabulary, WIDTH)} | dict.fromkeys("qkv", (WIDTH, WIDTH))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    return params, optimizer.init(params)


@jax.jit
def answer_losses(params, batch):
    """Each row's summed loss on its answer. Padding is on the right, so nothing attends to it."""
    x = params["words"][batch["tokens"][:, :-1]]
    heads = ((jax.nn.standardize(x) @ params[name])[:, :, None] for name in "qkv")
    x += jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0]
    logits = jax.nn.standardize(x) @ params["words"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return losses.sum(1, where=batch["loss_mask"][:, 1:])


def train_step(params, state, batch):
    def mean_loss(params):
        return answer_losses(params, batch).sum() / batch["loss_mask"][:, 1:].sum()

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for a JSONL file of scores from each host")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--vocabulary", type=int, default=50257, help="at least the tokenizer's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    host, config = jax.process_index(), hg.load_config(CONFIG, overrides=args.set)
    jax.set_mesh(config.mesh)
    if "DATA" not in os.environ:
        os.environ["DATA"] = str(args.folder.resolve() / "data")
        if host == 0:
            write_data(args.folder / "data")
        hg.all_reduce(0)  # waits for it

    params, state = jax.jit(lambda: init(args.vocabulary), out_shardings=jax.P())()
    step, losses = jax.jit(train_step, out_shardings=jax.P()), []
    with config.loader("train") as train:
        for _, batch in zip(range(args.steps), train):
            params, state, loss = step(params, state, batch)
            losses.append(float(loss))

    # Tokens have no id, but `describe` gives each row's index, and that its record.
    records = hg.sources.jsonl(f"{os.environ['DATA']}/eval.jsonl", columns=["id"])
    args.folder.mkdir(parents=True, exist_ok=True)
    for path in args.folder.glob("host-*.jsonl") if host == 0 else ():
        if int(path.stem.removeprefix("host-")) >= jax.process_count():  # of an earlier, larger run
            path.unlink()
    with (
        config.loader("eval", with_valid=True) as held_out,
        (args.folder / f"host-{host}.jsonl").open("w") as out,
    ):
        for number, (batch, valid) in enumerate(held_out):
            indices = np.resize([row["index"] for row in held_out.describe(number)], len(valid))
            for index, loss in zip(*hg.own_rows((indices, answer_losses(params, batch)), valid)):
                print(json.dumps({"id": records[index]["id"], "score": -float(loss)}), file=out)
    if host == 0:
        print(f"loss on answers: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end")
        print(f"{held_out.stats.padding:.0%} of this host's evaluation was padding")
        print(f"{len(records)} scores are in {args.folder}")


if __name__ == "__main__":
    main()
