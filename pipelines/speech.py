"""Learns to name the word in made-up utterances of uneven length, in batches by length.

hostglobal launch --hosts 2 pipelines/speech.py

A record has only its word and its number of frames, as a manifest of audio files would. The
transform makes the frames, where yours would decode them.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/speech.yaml"
WORDS, BANDS = 10, 16
SPECTRA = np.random.default_rng(0).normal(size=(WORDS, BANDS))
optimizer = optax.adam(0.1)


def manifest(count):
    rng = np.random.default_rng(1)
    frames = rng.lognormal(4, 0.7, count).astype(int).clip(4, 256)
    return hg.sources.of({"word": rng.integers(WORDS, size=count), "frames": frames})


def decode(record, rng):
    features = SPECTRA[record["word"]] + rng.normal(0, 3, (record["frames"], BANDS))
    is_speech = np.ones(record["frames"], bool)
    return {"features": np.float32(features), "is_speech": is_speech, "word": record["word"]}


def logits_of(weights, batch):
    return batch["features"].sum(1) / jnp.maximum(batch["is_speech"].sum(1)[:, None], 1) @ weights


@jax.jit
def train_step(weights, state, batch):
    def loss_of(weights):
        logits = logits_of(weights, batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["word"]).mean()

    updates, state = optimizer.update(jax.grad(loss_of)(weights), state)
    return weights + updates, state


@jax.jit
def count_right(weights, batch, valid):
    return ((logits_of(weights, batch).argmax(1) == batch["word"]) & valid).sum(), valid.sum()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    if not jax.distributed.is_initialized():
        jax.distributed.initialize()
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)
    sides = manifest(2000).split({"train": 0.9, "eval": 0.1}, by=None)

    weights = hg.host_to_global_array(np.zeros((BANDS, WORDS), np.float32), partition="replicated")
    state = optimizer.init(weights)
    with config.loader("train", source=sides["train"], transform=decode) as train:
        for _, batch in zip(range(steps), train):
            weights, state = jax.block_until_ready(train_step(weights, state, batch))
        shapes, padding = len(train.element_specs), train.stats.padding

    with config.loader("eval", source=sides["eval"], transform=decode, with_valid=True) as held_out:
        right, rows = np.sum([jax.device_get(count_right(weights, *x)) for x in held_out], axis=0)
    if jax.process_index() == 0:
        print(f"batches had {shapes} shapes, and {padding:.0%} padding")
        print(f"held-out accuracy {right / rows:.1%} ({right} of {rows})")


if __name__ == "__main__":
    main()
