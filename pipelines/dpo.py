"""Direct preference optimisation: trains a small model to prefer the better of two answers.

hostglobal launch --hosts 2 pipelines/dpo.py out/dpo

It reads pairs.jsonl, with "id", "prompt", "chosen" and "rejected", from $DATA, an absolute path.
Without that, it first writes made-up pairs in which the polite answer is the better.
"""

import argparse
import json
import os
import random
from pathlib import Path

import jax
import optax

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/dpo.yaml"
WIDTH, BETA = 32, 0.1
optimizer = optax.adam(1e-2)


def write_data(folder):
    rng, lines = random.Random(0), []
    for number in range(400):
        a, b = rng.randrange(100), rng.randrange(100)
        polite = rng.choice(["Gladly: it is {}.", "It is {}, I believe.", "Of course. {}."])
        rude = rng.choice(["{}, obviously!", "Ugh. {}.", "Even you should know: {}!"])
        answers = {"chosen": polite.format(a + b), "rejected": rude.format(a + b)}
        lines.append(json.dumps({"id": number, "prompt": f"What is {a} + {b}?"} | answers))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pairs.jsonl").write_text("\n".join(lines))


def init(vocabulary):
    shapes = {"words": (vocabulary, WIDTH)} | dict.fromkeys("qkv", (WIDTH, WIDTH))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    return params, optimizer.init(params)


def log_likelihoods(params, side):
    """Of each row's answer. Padding is on the right, so nothing attends to it."""
    x = params["words"][side["tokens"][:, :-1]]
    heads = ((jax.nn.standardize(x) @ params[name])[:, :, None] for name in "qkv")
    x += jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0]
    logits = jax.nn.standardize(x) @ params["words"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, side["tokens"][:, 1:])
    return -losses.sum(1, where=side["loss_mask"][:, 1:])


def margins(params, reference, batch):
    """How much more than the reference model this one prefers each chosen answer."""
    chosen, rejected = (
        log_likelihoods(params, batch[side]) - log_likelihoods(reference, batch[side])
        for side in ("chosen", "rejected")
    )
    return chosen - rejected


def train_step(params, state, reference, batch):
    def mean_loss(params):
        return -jax.nn.log_sigmoid(BETA * margins(params, reference, batch)).mean()

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def count_preferred(params, reference, batch, valid):
    return jax.numpy.stack([((margins(params, reference, batch) > 0) & valid).sum(), valid.sum()])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the sample data")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--vocabulary", type=int, default=49152, help="at least the tokenizer's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    host, config = jax.process_index(), hg.load_config(CONFIG, overrides=args.set)
    jax.set_mesh(config.mesh)
    if "DATA" not in os.environ:
        os.environ["DATA"] = str(args.folder.resolve())
        if host == 0:
            write_data(args.folder)
        hg.all_reduce(0)  # waits for it

    params, state = jax.jit(lambda: init(args.vocabulary), out_shardings=jax.P())()
    step, reference, losses = jax.jit(train_step, out_shardings=jax.P()), params, []
    with config.loader("train") as train:
        for _, batch in zip(range(args.steps), train):
            params, state, loss = step(params, state, reference, batch)
            losses.append(float(loss))

    count = jax.jit(count_preferred, out_shardings=jax.P())
    with config.loader("eval", with_valid=True) as held_out:
        preferred, pairs = sum(jax.device_get(count(params, reference, *x)) for x in held_out)
    if host == 0:
        print(f"loss: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end")
        print(f"The chosen answer is preferred in {preferred} of {pairs} held-out pairs")


if __name__ == "__main__":
    main()
