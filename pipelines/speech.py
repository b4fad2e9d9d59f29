"""Learns to name the word in made-up utterances of uneven length, in batches by length.

hostglobal launch --hosts 2 pipelines/speech.py

A record has only its word and its number of frames, as a manifest of audio files would. The
transform makes the frames, where yours would decode them.
"""

import argparse
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hostglobal as hg

CONFIG = Path(__file__).parents[1] / "configs/speech.yaml"
WORDS = 10
BANDS = 16
SPECTRA = np.random.default_rng(0).normal(size=(WORDS, BANDS))  # what each word sounds like
optimizer = optax.adam(0.1)


def manifest(count):
    """A source of utterances, most of which are short."""
    rng = np.random.default_rng(1)
    frames = rng.lognormal(4, 0.7, count).astype(int).clip(4, 256)
    return hg.sources.of({"word": rng.integers(WORDS, size=count), "frames": frames})


def decode(record, rng):
    """An utterance's frames. `is_speech` is padded along with them, and so marks the real ones."""
    features = SPECTRA[record["word"]] + rng.normal(0, 3, (record["frames"], BANDS))
    is_speech = np.ones(record["frames"], bool)
    return {"features": np.float32(features), "is_speech": is_speech, "word": record["word"]}


def logits_of(weights, batch):
    """A linear model of each row's mean frame."""
    frame_counts = batch["is_speech"].sum(1, keepdims=True)
    mean_frames = batch["features"].sum(1) / jnp.maximum(frame_counts, 1)  # a padding row has none
    return mean_frames @ weights


@jax.jit
def train_step(weights, state, batch):
    def mean_loss(weights):
        logits = logits_of(weights, batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["word"]).mean()

    grads = jax.grad(mean_loss)(weights)
    updates, state = optimizer.update(grads, state)
    return weights + updates, state


@jax.jit
def count_correct(weights, batch, valid):
    """How many real rows are predicted correctly, and how many there are."""
    is_correct = logits_of(weights, batch).argmax(1) == batch["word"]
    return jnp.array([jnp.sum(is_correct & valid), jnp.sum(valid)])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    config = hg.load_config(CONFIG)
    jax.set_mesh(config.mesh)
    sides = manifest(2000).split({"train": 0.9, "eval": 0.1}, by=None)

    weights = hg.host_to_global_array(np.zeros((BANDS, WORDS), np.float32), partition="replicated")
    state = optimizer.init(weights)
    with config.loader("train", source=sides["train"], transform=decode) as train:
        # Each bucket's batches have a shape of their own, so the step is compiled once for each.
        for batch in itertools.islice(train, steps):
            weights, state = jax.block_until_ready(train_step(weights, state, batch))
        shapes = len(train.element_specs)
        padding = train.stats.padding

    counts = np.zeros(2, int)
    with config.loader("eval", source=sides["eval"], transform=decode, with_valid=True) as held_out:
        for batch, valid in held_out:
            counts += np.asarray(count_correct(weights, batch, valid))
    correct, rows = counts
    if jax.process_index() == 0:
        print(f"batches had {shapes} shapes, and {padding:.0%} padding")
        print(f"held-out accuracy {correct / rows:.1%} ({correct} of {rows})")


if __name__ == "__main__":
    main()
