"""One step as a web page, for `show --html`.

Data is not to be trusted, so the page has no script and loads nothing, all text in it is escaped,
and each picture is encoded anew.
"""

import base64
import html
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hostglobal.base.errors import BadRecordError, array_type, printable
from hostglobal.base.extras import require
from hostglobal.base.trees import OnHost
from hostglobal.cli.decoded import (
    EXCLUDED_ROW,
    Document,
    Image,
    Run,
    described,
    documents_in,
    other_fields,
    place_of,
)
from hostglobal.data.media.crops import decode

_LARGEST_PICTURE = (256, 256)
_LEAST_SIDE = 8  # of an array that is taken for a picture
_IMAGE_FILE_STARTS = (b"\xff\xd8", b"\x89PNG", b"RIFF")  # of JPEG, PNG and WebP
_REPEATED_TAG = re.compile(r"(<[^<>]{1,60}>|\[[^\[\]]{1,60}\])\1{2,}")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
section { border-top: 1px solid #bbb; padding: 0.5em 0; }
h2 { font-size: 1em; margin: 0.3em 0; }
small { color: #555; display: block; overflow-wrap: anywhere; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0.2em 0 0.6em; padding-left: 0.6em;
  border-left: 3px solid #9ab; }
pre span { color: #777; }
mark { background: #bfe8b0; }
img { min-width: 96px; image-rendering: pixelated; margin-right: 0.4em; }
</style>
"""


def of_step(
    step: int,
    batch: Any,
    valid: np.ndarray,
    rows: Sequence[dict[str, Any]],
    tokenizers: Sequence[Any],
    notes: Sequence[str] = (),
    images: Mapping[int, Sequence[Image]] | None = None,
) -> str:
    """Gives the page. `rows` is from `describe`, and `tokenizers` has one or None for each row.

    `images` has those of any rows that are conversations with images.
    """
    images = images or {}
    lines = [
        _HEAD,
        _element("title", f"Step {step:,}"),
        _element("h1", f"Step {step:,}"),
        *(_element("p", note) for note in notes),
        _element("p", _shapes_in(batch)),
        "<p>Targets are <mark>coloured</mark>.</p>",
    ]
    for number, (row, tokenizer) in enumerate(zip(rows, tokenizers)):
        part = "" if row["part"] is None else f", part {row['part']}"
        title = f"Row {number}: position {row['position']}{part}, epoch {row['epoch']}"
        lines += ["<section>", _element("h2", title)]
        for record in row["records"]:
            lines.append(_element("small", place_of(record)))
        if valid[number]:
            lines += _example(_row_of(batch, number, valid), tokenizer, images.get(number, ()))
        elif any("excluded" in record for record in row["records"]):
            lines.append(_element("p", EXCLUDED_ROW))
        else:
            lines.append("<p>This example is bad, and was skipped.</p>")
        lines.append("</section>")

    if len(valid) > len(rows):
        lines.append(_element("p", f"{len(valid) - len(rows):,} more rows are padding."))
    return "\n".join([*lines, "</html>\n"])


def _shapes_in(batch: Any) -> str:
    shapes = []
    for path, leaf in jax.tree.leaves_with_path(batch):
        if isinstance(leaf, np.ndarray):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            shapes.append(f"{name} {array_type(leaf.dtype, leaf.shape)}")
    return ", ".join(shapes)


def _row_of(batch: Any, number: int, valid: np.ndarray) -> Any:
    """Takes one row out of a batch, as an example whose containers are all dicts."""
    if isinstance(batch, Mapping):
        return {key: _row_of(child, number, valid) for key, child in batch.items()}
    if isinstance(batch, tuple):
        return _row_of(dict(enumerate(batch)), number, valid)
    if isinstance(batch, OnHost):  # which has only the valid rows
        valid_before = int(np.count_nonzero(valid[:number]))
        return _row_of(batch.value, valid_before, np.ones_like(valid))
    return None if batch is None else batch[number]


def _example(example: Any, tokenizer: Any, images: Sequence[Image]) -> Iterator[str]:
    documents = documents_in(example, tokenizer, is_padded=True, images=images)
    for document in documents:
        yield _document(document)
    for key, value in other_fields(example, documents).items():
        yield from _value(str(key), value)


def _document(document: Document) -> str:
    markup = _element("small", document.name) if document.name else ""
    markup += "<pre>\n"
    markup += "".join(map(_run, document.runs))
    markup += "</pre>"
    if document.padding:
        markup += _element("small", document.padding)
    return markup


def _run(run: Run) -> str:
    if run.image is None:
        return _element("mark", run.text) if run.is_target else _escaped(run.text)

    def counted(repeats: re.Match[str]) -> str:
        return f"{repeats[1]} × {len(repeats[0]) // len(repeats[1]):,} "

    # It is shown as a transform would decode it: upright, and from any of our formats.
    try:
        picture = _img(require("PIL.Image", extra="images").fromarray(decode(run.image)))
    except BadRecordError:
        picture = ""
    return picture + _element("span", _REPEATED_TAG.sub(counted, run.text))


def _value(name: str, value: Any) -> Iterator[str]:
    """Yields a value's name, and then its pictures if it has any, or else its text."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _value(f"{name}.{key}", child)
        return
    is_several = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 4)
    frames = value if is_several else [value]
    yield _element("small", name)
    yield "".join(map(_picture, frames)) or _element("pre", described(value))


def _picture(value: Any) -> str:
    """Gives an `img` of some pixels, or of an image file's bytes; or "" for anything else."""
    pixels = _as_pixels(value) if isinstance(value, np.ndarray) else None
    is_file = isinstance(value, bytes) and value.startswith(_IMAGE_FILE_STARTS)
    if pixels is None and not is_file:
        return ""

    pillow = require("PIL.Image", extra="images")
    try:
        return _img(pillow.open(io.BytesIO(value)) if is_file else pillow.fromarray(pixels))
    except (OSError, ValueError, pillow.DecompressionBombError):
        return ""


def _img(picture: Any) -> str:
    """Gives an `img` of a Pillow image, made small."""
    png = io.BytesIO()
    picture.thumbnail(_LARGEST_PICTURE)
    picture.convert("RGB").save(png, "PNG")
    return f'<img alt="" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def _as_pixels(array: np.ndarray) -> np.ndarray | None:
    """Gives an array as Pillow takes a picture, or None if it does not look like one."""
    has_channels_first = (
        array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] >= _LEAST_SIDE
    )
    if has_channels_first:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not is_image or min(array.shape[:2]) < _LEAST_SIDE or array.dtype.kind in "OUSc":
        return None

    # The range of any other type is unknown, so its values are stretched from black to white.
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        array = 255 * (array - array.min()) / (np.ptp(array) or 1)
    return np.ascontiguousarray(array, np.uint8)


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{_escaped(text)}</{tag}>"


def _escaped(text: str) -> str:
    """Escapes markup, and control characters, which would be unseen or would reorder the text."""
    return html.escape("\n".join(map(printable, text.split("\n"))))
