"""A byte-level language model on Python's documentation, with the sequence axis across hosts.

hostglobal launch --hosts 2 --devices 2 pipelines/byte_lm.py
"""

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
STEPS, LENGTH, WIDTH = 150, 128, 64
optimizer = optax.adam(5e-3)


def paragraphs():
    texts = (part.strip().encode() for topic in topics.values() for part in topic.split("\n\n"))
    codes = (np.frombuffer(text, np.uint8)[: LENGTH + 1].astype(np.int32) for text in texts)
    return [{"inputs": x[:-1], "targets": x[1:]} for x in codes if len(x) > 1]


@jax.jit
def init():
    shapes = {"bytes": (256, WIDTH), "places": (LENGTH, WIDTH), "out": (WIDTH, 256)}
    shapes |= dict.fromkeys(("query", "key", "value"), (WIDTH, WIDTH))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.1 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys)}
    return params, optimizer.init(params)


def bits_per_byte(params, batch):
    segments = batch["inputs_segment_ids"]  # 0 marks what packing left empty
    x = params["bytes"][batch["inputs"]] + params["places"][batch["inputs_positions"]]
    scores = (x @ params["query"]) @ (x @ params["key"]).mT / WIDTH**0.5
    visible = jnp.tri(LENGTH, dtype=bool) & (segments[:, :, None] == segments[:, None, :])
    x += jax.nn.softmax(scores, where=visible) @ (x @ params["value"])
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["out"], batch["targets"])
    weights = batch["byte_weights"][batch["targets"]] * (segments > 0)
    return jnp.sum(losses * weights) / jnp.sum(weights) / jnp.log(2)


@jax.jit
def train_step(params, state, batch):
    loss, grads = jax.value_and_grad(bits_per_byte)(params, batch)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)
    byte_weights = np.ones(256, np.float32)
    byte_weights[ord(" ")] = 0.5  # indentation is too easy to count in full

    # Hosts along `seq` get the same index, so they read and pack the same rows.
    shard = config.host_shard()
    own = grain.MapDataset.source(paragraphs()).shuffle(seed=0)[shard.index :: shard.count]
    packed = grain.experimental.FirstFitPackIterDataset(
        own.repeat().to_iter_dataset(grain.ReadOptions(num_threads=0)),
        length_struct={"inputs": LENGTH, "targets": LENGTH},
        num_packing_bins=32,
    )
    batched = packed.batch(shard.batch_size(config.batch_size))

    params, state = init()
    losses = []
    with config.wrap(batched.map(lambda batch: batch | {"byte_weights": byte_weights})) as batches:
        for _, batch in zip(tqdm(range(STEPS), disable=jax.process_index() != 0), batches):
            params, state, loss = train_step(params, state, batch)
            losses.append(float(loss))
    if jax.process_index() == 0:
        print(f"bits a byte: {losses[0]:.2f} at the start, {np.mean(losses[-10:]):.2f} at the end")


if __name__ == "__main__":
    main()
