"""Trains on the assistant's turns of packed conversations, then scores each held-out one by its id.

hostglobal launch --hosts 4 pipelines/finetune.py out/finetune --set mesh.model=2

It reads chats.jsonl, with an "id" and "messages", from $DATA, an absolute path. Without that, it
first writes some from Python's own docstrings.
"""

import argparse
import builtins
import inspect
import itertools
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


def conversation_about(owner, name, doc):
    """Two questions on a function of some module or class, and their answers."""
    messages = [
        {"role": "user", "content": f"What does {name} do?"},
        {"role": "assistant", "content": doc[:80]},
        {"role": "user", "content": "What has it?"},
        {"role": "assistant", "content": f"It is in {owner}."},
    ]
    return {"id": f"{owner}.{name}", "messages": messages}


def write_data(folder):
    lines = []
    for owner in (builtins, math, str, list, dict, set, bytes):
        for name, member in sorted(vars(owner).items()):
            doc = inspect.getdoc(member)
            if doc and callable(member) and not name.startswith("_"):
                lines.append(json.dumps(conversation_about(owner.__name__, name, doc)))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chats.jsonl").write_text("\n".join(lines))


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


def logits_of(params, tokens, segments):
    """One layer of attention. A token sees only its own conversation, of those in its row."""
    same_conversation = segments[:, :, None] == segments[:, None, :]
    hidden = params["words"][tokens]
    normed = jax.nn.standardize(hidden)[:, :, None]  # the new dimension is the one head
    attended = jax.nn.dot_product_attention(
        normed @ params["query"],
        normed @ params["key"],
        normed @ params["value"],
        mask=same_conversation[:, None],
        is_causal=True,
    )
    hidden += attended[:, :, 0]
    return jax.nn.standardize(hidden) @ params["words"].T


@jax.jit
def answer_losses(params, batch):
    """Each row's summed loss on the assistant's turns, which are all that `loss_mask` marks."""
    logits = logits_of(params, batch["inputs"], batch["segment_ids"])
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

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    config = hg.load_config(CONFIG, overrides=args.set)
    jax.set_mesh(config.mesh)
    if "DATA" not in os.environ:
        os.environ["DATA"] = str(args.folder.resolve() / "data")
        if is_leader:
            write_data(args.folder / "data")
        hg.all_reduce(0)  # so that every host waits for the data

    replicated = jax.P()
    params, state = jax.jit(lambda: init(args.vocabulary), out_shardings=replicated)()
    step_fn = jax.jit(train_step, out_shardings=replicated)
    losses = []
    with config.loader("train") as train:
        for batch in itertools.islice(train, args.steps):
            del batch["id"]  # text stays on the host, and cannot go into a jitted function
            params, state, loss = step_fn(params, state, batch)
            losses.append(float(loss))

    held_out = config.loader("eval", with_valid=True)
    with hg.Results(args.folder / "scores", held_out, version=f"{args.steps} steps") as results:
        for batch, valid in results:
            # A row has a list of its conversations' ids. A held-out row has just one conversation.
            id_lists = hg.own_rows(batch.pop("id"), valid)
            ids = [conversation_id for (conversation_id,) in id_lists]
            results.write({"id": ids, "score": -answer_losses(params, batch)})
    if is_leader:
        print(f"loss on answers: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end")
        print(f"The scores are in {args.folder / 'scores'}")


if __name__ == "__main__":
    main()
