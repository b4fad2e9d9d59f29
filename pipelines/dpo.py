"""Direct preference optimisation: trains a small model to prefer the better of two answers.

hostglobal launch --hosts 2 pipelines/dpo.py out/dpo

It reads pairs.jsonl, with "id", "prompt", "chosen" and "rejected", from $DATA, an absolute path.
Without that, it first writes made-up pairs in which the polite answer is the better.
"""

import argparse
import itertools
import json
import os
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/dpo.yaml"
WIDTH = 32
BETA = 0.1  # the larger it is, the closer the model stays to the reference
optimizer = optax.adam(1e-2)


def write_data(folder):
    """Writes sums, each with a polite answer and a rude one."""
    rng = random.Random(0)
    lines = []
    for number in range(400):
        a = rng.randrange(100)
        b = rng.randrange(100)
        polite = rng.choice(["Gladly: it is {}.", "It is {}, I believe.", "Of course. {}."])
        rude = rng.choice(["{}, obviously!", "Ugh. {}.", "Even you should know: {}!"])
        record = {
            "id": number,
            "prompt": f"What is {a} + {b}?",
            "chosen": polite.format(a + b),
            "rejected": rude.format(a + b),
        }
        lines.append(json.dumps(record))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pairs.jsonl").write_text("\n".join(lines))


def init(vocabulary):
    shapes = {
        "words": (vocabulary, WIDTH),
        "query": (WIDTH, WIDTH),
        "key": (WIDTH, WIDTH),
        "value": (WIDTH, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys)}
    return params, optimizer.init(params)


def logits_of(params, tokens):
    """One layer of attention. Padding is on the right, so no real token attends to it."""
    hidden = params["words"][tokens]
    normed = jax.nn.standardize(hidden)[:, :, None]  # the new dimension is the one head
    attended = jax.nn.dot_product_attention(
        normed @ params["query"], normed @ params["key"], normed @ params["value"], is_causal=True
    )
    hidden += attended[:, :, 0]
    return jax.nn.standardize(hidden) @ params["words"].T


def log_likelihoods(params, side):
    """The log-likelihood of each row's answer, on the chosen or the rejected side of a batch."""
    logits = logits_of(params, side["tokens"][:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, side["tokens"][:, 1:])
    return -losses.sum(1, where=side["loss_mask"][:, 1:])


def margins(params, reference, batch):
    """How much more than the reference model this one prefers each chosen answer."""

    def gain(side):
        return log_likelihoods(params, side) - log_likelihoods(reference, side)

    return gain(batch["chosen"]) - gain(batch["rejected"])


def train_step(params, state, reference, batch):
    def mean_loss(params):
        return -jax.nn.log_sigmoid(BETA * margins(params, reference, batch)).mean()

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def count_preferred(params, reference, batch, valid):
    """In how many real pairs the chosen answer is preferred, and how many there are."""
    is_preferred = margins(params, reference, batch) > 0
    return jnp.array([jnp.sum(is_preferred & valid), jnp.sum(valid)])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the sample data")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--vocabulary", type=int, default=49152, help="at least the tokenizer's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    config = hg.load_config(CONFIG, overrides=args.set)
    jax.set_mesh(config.mesh)
    if "DATA" not in os.environ:
        os.environ["DATA"] = str(args.folder.resolve())
        if is_leader:
            write_data(args.folder)
        hg.all_reduce(0)  # so that every host waits for the data

    replicated = jax.P()
    params, state = jax.jit(lambda: init(args.vocabulary), out_shardings=replicated)()
    reference = params  # the model as it was before training
    step_fn = jax.jit(train_step, out_shardings=replicated)
    losses = []
    with config.loader("train") as train:
        for batch in itertools.islice(train, args.steps):
            params, state, loss = step_fn(params, state, reference, batch)
            losses.append(float(loss))

    count_fn = jax.jit(count_preferred, out_shardings=replicated)
    counts = np.zeros(2, int)
    with config.loader("eval", with_valid=True) as held_out:
        for batch, valid in held_out:
            counts += np.asarray(count_fn(params, reference, batch, valid))
    preferred, pairs = counts
    if is_leader:
        print(f"loss: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end")
        print(f"The chosen answer is preferred in {preferred} of {pairs} held-out pairs")


if __name__ == "__main__":
    main()
