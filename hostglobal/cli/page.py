"""One step as a web page. It has no script and loads nothing, and all text in it is escaped."""

import base64
import contextlib
import html
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hostglobal.base.errors import array_type, printable
from hostglobal.base.extras import require
from hostglobal.base.trees import OnHost
from hostglobal.cli.decoded import Document, described, documents_in

_LARGEST_PICTURE, _LEAST_SIDE = (256, 256), 8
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
) -> str:
    """`rows` is what `describe` gives, and `tokenizers` has one or None for each of those."""
    shapes = [
        f"{jax.tree_util.keystr(path, simple=True, separator='.')} {array_type(x.dtype, x.shape)}"
        for path, x in jax.tree.leaves_with_path(batch)
        if isinstance(x, np.ndarray)
    ]
    lines = [_HEAD, _element("title", f"Step {step:,}"), _element("h1", f"Step {step:,}")]
    lines += [_element("p", ", ".join(shapes)), "<p>Targets are <mark>coloured</mark>.</p>"]
    for number, (row, tokenizer) in enumerate(zip(rows, tokenizers)):
        part = "" if row["part"] is None else f", part {row['part']}"
        title = f"Row {number}: position {row['position']}{part}, epoch {row['epoch']}"
        lines += ["<section>", _element("h2", title)]
        lines += [_element("small", f"{x['file']}, record {x['record']}") for x in row["records"]]
        if valid[number]:
            lines += _example(_row(batch, number, valid), tokenizer)
        else:
            lines.append("<p>This example is bad, and was skipped.</p>")
        lines.append("</section>")
    if len(valid) > len(rows):
        lines.append(_element("p", f"{len(valid) - len(rows):,} more rows are padding."))
    return "\n".join([*lines, "</html>\n"])


def _row(batch: Any, number: int, valid: np.ndarray) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(each, number, valid) for key, each in batch.items()}
    if isinstance(batch, tuple):
        return _row(dict(enumerate(batch)), number, valid)
    if isinstance(batch, OnHost):  # it has only the valid rows
        return _row(batch.value, int(np.count_nonzero(valid[:number])), np.ones_like(valid))
    return None if batch is None else batch[number]


def _example(example: Any, tokenizer: Any) -> Iterator[str]:
    documents = documents_in(example, tokenizer, is_padded=True)
    yield from map(_document, documents)
    shown = {key for document in documents for key in document.keys}
    fields = example if isinstance(example, Mapping) else {"example": example}
    for key in (each for each in fields if each not in shown):
        yield from _value(str(key), fields[key])


def _document(document: Document) -> str:
    runs = (_element("mark", x) if is_target else _escaped(x) for x, is_target in document.runs)
    name, padding = (_element("small", x) if x else "" for x in (document.name, document.padding))
    return f"{name}<pre>\n{''.join(runs)}</pre>{padding}"


def _value(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _value(f"{name}.{key}", inner)
        return
    is_several = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 4)
    pictures = list(filter(None, map(_picture, value if is_several else [value])))
    yield _element("small", name)
    yield "".join(pictures) or _element("pre", described(value))


def _picture(value: Any) -> str | None:
    """Of pixels, or of an image file's bytes. It is encoded anew, so only pixels reach the page."""
    pixels = _as_pixels(value) if isinstance(value, np.ndarray) else None
    is_file = isinstance(value, bytes) and value.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF"))
    if pixels is None and not is_file:
        return None
    pillow = require("PIL.Image", extra="images")
    with contextlib.suppress(OSError, ValueError, pillow.DecompressionBombError):
        picture = pillow.open(io.BytesIO(value)) if pixels is None else pillow.fromarray(pixels)
        picture.thumbnail(_LARGEST_PICTURE)
        picture.convert("RGB").save(encoded := io.BytesIO(), "PNG")
        data = base64.b64encode(encoded.getvalue()).decode()
        return f'<img alt="" src="data:image/png;base64,{data}">'
    return None


def _as_pixels(array: np.ndarray) -> np.ndarray | None:
    """Channels may come first or last. Any type but uint8 is stretched over the whole range."""
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] >= _LEAST_SIDE:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not is_image or min(array.shape[:2]) < _LEAST_SIDE or array.dtype.kind in "OUSc":
        return None
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        array = 255 * (array - array.min()) / (np.ptp(array) or 1)
    return np.ascontiguousarray(array, np.uint8)


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{_escaped(text)}</{tag}>"


def _escaped(text: str) -> str:
    """Control characters would be unseen, or would reorder the text around them."""
    return html.escape("\n".join(map(printable, text.split("\n"))))
