"""Small images, conversations that have them, and the `ImageSlots` that the manual gives."""

import functools
import io
import json
import re

import numpy as np
from PIL import Image

import hostglobal as hg
from tests.data.text.chat.conversations import (
    CHATML_WITH_IMAGES,
    assistant,
    pieces,
    tokenizer_for,
    user,
)
from tests.helpers import ROOT

TOKENIZER = tokenizer_for(CHATML_WITH_IMAGES)
OPTIONS = {"tokenizer": TOKENIZER, "template": CHATML_WITH_IMAGES}
IMAGE = {"type": "image"}
IMAGE_ID = json.loads(TOKENIZER.to_str())["model"]["vocab"]["<image>"]


def by_height(height, width):
    """A token for each row of pixels, so that tokens show which image they are for."""
    return height


SLOTS = hg.ImageSlots(token="<image>", expand=by_height, version=1)


@functools.cache
def picture(height, width=5, form="PNG", orientation=None, noise=None):
    """The bytes of a grey image. With `noise`, which is a seed, it is hard to compress."""
    pixels = np.full((height, width, 3), 128, np.uint8)
    if noise is not None:
        pixels = np.random.default_rng(noise).integers(0, 256, pixels.shape, np.uint8)
    options = {}
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form, **options)
    return file.getvalue()


def text(words):
    return {"type": "text", "text": words}


def record(images, question="q", answer="a"):
    """A conversation whose question has each of these images before a dash."""
    parts = [part for _ in images for part in (IMAGE, text("-"))]
    messages = [user([*parts, text(question)]), assistant([text(answer)])]
    return {"messages": messages, "images": list(images)}


def chats(records, **options):
    return hg.sources.chats(records, **OPTIONS | {"images": SLOTS} | options)


def shown(example):
    """Its text, with its targets in brackets, and without the template's delimiters."""
    parts = pieces(example, TOKENIZER)
    parts[1::2] = [f"[{part}]" for part in parts[1::2]]
    return re.sub(r"<\|im_start\|>\w+\n|<\|im_end\|>|\n", "", "".join(parts)).replace(
        "<image>", "#"
    )


def runs_of_image_tokens(tokens):
    """The length of each, in order."""
    edges = np.flatnonzero(np.diff(np.asarray(tokens) == IMAGE_ID, prepend=False, append=False))
    return (edges[1::2] - edges[::2]).tolist()


def heights(images):
    return [Image.open(io.BytesIO(image)).height for image in images]


def slots_of_the_manual():
    """The variables of the guide's first block of Python."""
    guide = (ROOT / "docs/how-to/fine-tune-on-images.md").read_text()
    variables = {}
    exec(re.search(r"```python\n(.*?)```", guide, re.S)[1], variables)
    return variables
