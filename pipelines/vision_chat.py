"""Trains on packed conversations whose answers depend on their images, and then tests on others.

hostglobal launch --hosts 2 pipelines/vision_chat.py out/vision_chat

It first writes pictures of many sizes, and conversations that ask for their colours. The last line
shows that the model looks: given the wrong pictures, it can only guess.
"""

import argparse
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import hostglobal as hg

TOKENIZER = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "purple", "white")
SEQ_LEN = 192
MAX_IMAGES = 8
SIDE = 16  # pixels, to which each image is resized
PATCHES = 4  # of an image, each of which takes the place of one token
WIDTH = 32
optimizer = optax.adam(1e-2)


def write_data(folder, count=240):
    """Conversations of one to three turns, each of which has a picture of its own."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number in range(count):
        record = {"id": number, "messages": [], "images": []}
        for turn, colour in enumerate(rng.choice(COLOURS, rng.integers(1, 4)).tolist()):
            plain = np.asarray(Image.new("RGB", rng.integers(20, 60, 2).tolist(), colour))
            noisy = np.clip(plain + rng.normal(0, 30, plain.shape), 0, 255).astype(np.uint8)
            name = f"{number}-{turn}.jpg"
            Image.fromarray(noisy).save(folder / name)

            question = [{"type": "image"}, {"type": "text", "text": "Colour?"}]
            record["messages"].append({"role": "user", "content": question})
            record["messages"].append({"role": "assistant", "content": colour})
            record["images"].append(name)
        lines.append(json.dumps(record))
    (folder / "chats.jsonl").write_text("\n".join(lines))


def with_patches(row, rng):
    """Decodes a row's images into patches, which are in the order of the row's image tokens."""
    pixels = np.zeros((MAX_IMAGES, SIDE, SIDE, 3), np.uint8)
    for number, image in enumerate(row.pop("images")):
        pixels[number] = hg.images.center_crop(image, size=SIDE)
    return row | {"patches": pixels.reshape(MAX_IMAGES * PATCHES, -1)}


def init(vocabulary):
    shapes = {
        "words": (vocabulary, WIDTH),
        "patches": (SIDE * SIDE * 3 // PATCHES, WIDTH),
        "query": (WIDTH, WIDTH),
        "key": (WIDTH, WIDTH),
        "value": (WIDTH, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {name: 0.05 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys)}
    return params, optimizer.init(params)


def logits_of(params, batch, image_id):
    """One layer of attention, which prefers near tokens, and sees only its own conversation."""
    # The n-th image token of a row is given the row's n-th patch.
    is_image = batch["inputs"] == image_id
    patch_numbers = jnp.maximum(jnp.cumsum(is_image, axis=1) - 1, 0)
    patches = (batch["patches"] / 255 - 0.5) @ params["patches"] / 8
    seen = jnp.take_along_axis(patches, patch_numbers[..., None], axis=1)
    hidden = params["words"][batch["inputs"]] + seen * is_image[..., None]

    segments = batch["segment_ids"]
    same_conversation = segments[:, :, None] == segments[:, None, :]
    distances = jnp.arange(SEQ_LEN)[:, None] - jnp.arange(SEQ_LEN)
    normed = jax.nn.standardize(hidden)[:, :, None]  # the new dimension is the one head
    attended = jax.nn.dot_product_attention(
        normed @ params["query"],
        normed @ params["key"],
        normed @ params["value"],
        bias=-0.1 * distances[None, None],
        mask=same_conversation[:, None],
        is_causal=True,
    )
    return jax.nn.standardize(hidden + attended[:, :, 0]) @ params["words"].T


def train_step(params, state, batch, image_id):
    def mean_loss(params):
        logits = logits_of(params, batch, image_id)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return losses.mean(where=batch["loss_mask"])

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


@jax.jit
def count_answers(params, batch, image_id):
    """The answers; those that start right; and those that do so with another row's pictures."""
    mask = batch["loss_mask"]  # which is all False in a row of padding
    starts_answer = mask & ~jnp.roll(mask, 1, axis=1)
    misled = batch | {"patches": jnp.roll(batch["patches"], 1, axis=0)}
    counts = [starts_answer.sum()]
    for given in (batch, misled):
        is_right = logits_of(params, given, image_id).argmax(-1) == batch["targets"]
        counts.append((is_right & starts_answer).sum())
    return jnp.stack(counts)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the data")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--vocabulary", type=int, default=49280, help="at least the tokenizer's")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    jax.set_mesh(hg.make_mesh({"data": -1}))
    if is_leader:
        write_data(args.folder)
    hg.all_reduce(0)  # so that every host waits for the data

    slots = hg.ImageSlots(token="<image>", expand=PATCHES)
    records = hg.sources.jsonl(args.folder / "chats.jsonl")
    chats = hg.sources.chats(records, tokenizer=TOKENIZER, images=slots)
    rows = {
        name: hg.Pack(side, seq_len=SEQ_LEN, max_images=MAX_IMAGES)
        for name, side in chats.split({"train": 0.8, "eval": 0.2}, by="id").items()
    }
    token = hg.sources.tokenized([slots.token], tokenizer=TOKENIZER, eos=None, special="token")
    image_id = int(token[0]["tokens"][-1])

    replicated = jax.P()
    params, state = jax.jit(lambda: init(args.vocabulary), out_shardings=replicated)()
    step_fn = jax.jit(train_step, out_shardings=replicated)
    options = {"batch_size": 8, "transform": with_patches}
    losses = []
    with hg.Loader(rows["train"], shuffle=True, epochs=None, **options) as train:
        for batch in itertools.islice(train, args.steps):
            params, state, loss = step_fn(params, state, batch, image_id)
            losses.append(float(loss))

    counts = np.zeros(3, int)
    for batch, _ in hg.Loader(rows["eval"], remainder="pad", with_valid=True, **options):
        counts += hg.to_numpy(count_answers(params, batch, image_id))
    if is_leader:
        answers, right, right_if_misled = counts
        print(f"rows are {rows['train'].summary['fill']:.0%} full")
        print(f"loss on answers: {losses[0]:.2f} at the start, {losses[-1]:.2f} at the end")
        print(f"{right} of {answers} held-out answers are right")
        print(f"with the wrong pictures, {right_if_misled} are")


if __name__ == "__main__":
    main()
