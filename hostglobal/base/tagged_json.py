"""JSON with a tag for each value that JSON lacks: tuples, bytes, arrays and other keys than text.

A tagged value is `{"$": [kind, ...]}`. Checkpoints and the cache's kept columns store it.
"""

import base64
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.base.errors import StateError
from hostglobal.base.extras import is_a


def tagged(value: Any, path: str) -> Any:
    """`value` as data that `json.dumps` takes. `path` names it in errors."""
    # Types are compared exactly, since a subclass would come back as its base.
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [tagged(item, f"{path}[{i}]") for i, item in enumerate(value)]
        return items if type(value) is list else {"$": ["tuple", items]}
    if isinstance(value, Mapping):
        pairs = [
            (tagged(key, path), tagged(item, f"{path}[{key!r}]")) for key, item in value.items()
        ]
        # JSON would turn other keys into text, and a key "$" would be read as a tag.
        has_plain_keys = all(type(key) is str and key != "$" for key in value)
        return dict(pairs) if has_plain_keys else {"$": ["dict", pairs]}
    if isinstance(value, bytes):
        return {"$": ["bytes", base64.b64encode(value).decode()]}
    if is_a(value, "torch", "Tensor"):
        return {"$": ["tensor", tagged(value.numpy(), path)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return {"$": [kind, value.dtype.str, value.shape, tagged(value.tobytes(), path)]}
    raise StateError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Make the iterator's "
        "state of plain data, bytes and arrays."
    )


def untagged(node: dict[str, Any]) -> Any:
    """The value that one JSON object stands for. Pass it to `json.loads` as `object_hook`."""
    match node.get("$"):
        case None:
            return node
        case ["tuple", items]:
            return tuple(items)
        case ["dict", pairs]:
            return dict(pairs)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["tensor", array]:
            return importlib.import_module("torch").from_numpy(array)
        case ["array" | "number" as kind, dtype, shape, data]:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case unknown:
            raise ValueError(f"unknown tag {unknown!r:.40}")
