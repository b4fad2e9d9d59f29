"""Trains on the assistant's turns of packed conversations, then scores each held-out one by its id.

hostglobal launch --hosts 4 pipelines/finetune.py out/finetune --set mesh.model=2

It reads chats.jsonl, with an "id" and "messages", from $DATA, an absolute path. Without that, it
first writes some from Python's own docstrings.
"""

import argparse
import builtins
import inspect
import json
import math
import os
from pathlib import Path

import jax
import optax

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/finetune.yaml"
WIDTH = 32
optimizer = optax.adam(3e-2)


def write_data(folder):
    def conversation(owner, name, doc):
        turns = {f"What does {name} do?": doc[:80], "What has it?": f"It is in {owner}."}
        messages = [
            {"role": role, "content": text}
            for turn in turns.items()
            for role, text in zip(("user", "assistant"), turn)
        ]
        return json.dumps({"id": f"{owner}.{name}", "messages": messages})

    lines = [
        conversation(owner.__name__, name, doc)
        for owner in (builtins, math, str, list, dict, set, bytes)
        for name, member in sorted(vars(owner).items())
        if name[0] != "_" and callable(member) and (doc := inspect.getdoc(member))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chats.jsonl").write_text("\n".join(lines))


def init(vocabulary):
    shapes = {"words": (vocabulary, WIDTH)} | dict.fromkeys("qkv", (WIDTH, WIDTH))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    return params, optimizer.init(params)


@jax.jit
def answer_losses(params, batch):
    """Each row's summed loss on its answers. A token attends only to its own conversation."""
    x, segments = params["words"][batch["inputs"]], batch["segment_ids"]
    same = (segments[:, :, None] == segments[:, None, :])[:, None]
    heads = ((jax.nn.standardize(x) @ params[name])[:, :, None] for name in "qkv")
    x += jax.nn.dot_product_attention(*heads, mask=same, is_causal=True)[:, :, 0]
    logits = jax.nn.standardize(x) @ params["words"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.sum(1, where=batch["loss_mask"])


def train_step(params, state, batch):
    def mean_loss(params):
        return answer_losses(params, batch).sum() / batch["loss_mask"].sum()

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the scores, as Parquet")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--vocabulary", type=int, default=49152, help="at least the tokenizer's")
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
            del batch["id"]  # text stays on the host
            params, state, loss = step(params, state, batch)
            losses.append(float(loss))

    held_out = config.loader("eval", with_valid=True)
    with hg.Results(args.folder / "scores", held_out, version=f"{args.steps} steps") as results:
        for batch, valid in results:
            names = [name for (name,) in hg.own_rows(batch.pop("id"), valid)]
            results.write({"id": names, "score": -answer_losses(params, batch)})
    if host == 0:
        print(f"loss on answers: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end")
        print(f"The scores are in {args.folder / 'scores'}")


if __name__ == "__main__":
    main()
