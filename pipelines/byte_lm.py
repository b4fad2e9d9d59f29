"""A byte-level language model on Python's documentation, with the sequence axis across hosts.

hostglobal launch --hosts 2 --devices 2 pipelines/byte_lm.py

Grain shuffles, packs and batches each host's rows, and `config.wrap` lifts them to global arrays.
"""

import itertools
from pathlib import Path
from pydoc_data.topics import topics

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/byte_lm.yaml"
STEPS = 150
LENGTH = 128
WIDTH = 64
optimizer = optax.adam(5e-3)


def paragraphs():
    """An example for each paragraph, in which the target of each byte is the next."""
    examples = []
    for topic in topics.values():
        for paragraph in topic.split("\n\n"):
            text = paragraph.strip().encode()[: LENGTH + 1]
            if len(text) > 1:
                tokens = np.frombuffer(text, np.uint8).astype(np.int32)
                examples.append({"inputs": tokens[:-1], "targets": tokens[1:]})
    return examples


@jax.jit
def init():
    shapes = {
        "bytes": (256, WIDTH),
        "places": (LENGTH, WIDTH),
        "out": (WIDTH, 256),
        "query": (WIDTH, WIDTH),
        "key": (WIDTH, WIDTH),
        "value": (WIDTH, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.1 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys)}
    return params, optimizer.init(params)


def bits_per_byte(params, batch):
    """The mean loss of one layer of attention, in which a byte sees only its own paragraph."""
    segments = batch["inputs_segment_ids"]  # 0 marks what packing left empty
    same_paragraph = segments[:, :, None] == segments[:, None, :]
    visible = jnp.tri(LENGTH, dtype=bool) & same_paragraph

    hidden = params["bytes"][batch["inputs"]] + params["places"][batch["inputs_positions"]]
    scores = (hidden @ params["query"]) @ (hidden @ params["key"]).mT / WIDTH**0.5
    hidden += jax.nn.softmax(scores, where=visible) @ (hidden @ params["value"])
    logits = hidden @ params["out"]

    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    weights = batch["byte_weights"][batch["targets"]] * (segments > 0)
    return jnp.sum(losses * weights) / jnp.sum(weights) / jnp.log(2)


@jax.jit
def train_step(params, state, batch):
    loss, grads = jax.value_and_grad(bits_per_byte)(params, batch)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)

    # Hosts along `seq` get the same index, so they read and pack the same rows.
    shard = config.host_shard()
    shuffled = grain.MapDataset.source(paragraphs()).shuffle(seed=0)
    host_examples = shuffled[shard.index :: shard.count]
    packed = grain.experimental.FirstFitPackIterDataset(
        host_examples.repeat().to_iter_dataset(grain.ReadOptions(num_threads=0)),
        length_struct={"inputs": LENGTH, "targets": LENGTH},
        num_packing_bins=32,
    )
    host_batches = packed.batch(shard.batch_size(config.batch_size))

    # This leaf has no rows, so the configuration has it replicated.
    byte_weights = np.ones(256, np.float32)
    byte_weights[ord(" ")] = 0.5  # indentation is too easy to count in full
    host_batches = host_batches.map(lambda batch: batch | {"byte_weights": byte_weights})

    params, state = init()
    losses = []
    with config.wrap(host_batches) as batches:
        for batch in tqdm(itertools.islice(batches, STEPS), total=STEPS, disable=not is_leader):
            params, state, loss = train_step(params, state, batch)
            losses.append(float(loss))
    if is_leader:
        print(f"bits a byte: {losses[0]:.2f} at the start, {np.mean(losses[-10:]):.2f} at the end")


if __name__ == "__main__":
    main()
