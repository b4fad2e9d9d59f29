"""Hugging Face's `Array2D` to `Array5D`, whose dtypes a `Dataset` forgets when it is indexed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def with_declared_dtypes(dataset: Any) -> Any:
    """The same examples, with those features as arrays of their own dtypes.

    A dataset that has none, or whose format or transform chooses its dtypes, is returned as it is.
    """
    form = dataset.format
    if form["type"] not in (None, "numpy") or form["format_kwargs"]:
        return dataset
    features = {name: each for name, each in dataset.features.items() if _has_arrays(each)}
    return _TypedDataset(dataset, features) if features else dataset


class _TypedDataset:
    def __init__(self, dataset: Any, features: Mapping[str, Any]) -> None:
        self._dataset, self._features = dataset, features
        self.fingerprint = getattr(dataset, "fingerprint", None)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return _typed(self._dataset[index], self._features)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [_typed(each, self._features) for each in self._dataset.__getitems__(indices)]


def _is_array(feature: Any) -> bool:
    return hasattr(feature, "shape") and hasattr(feature, "dtype")


def _has_arrays(feature: Any) -> bool:
    if isinstance(feature, Mapping):
        return any(map(_has_arrays, feature.values()))
    item = _item_of(feature)
    return _is_array(feature) if item is None else _has_arrays(item)


def _item_of(feature: Any) -> Any:
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _typed(value: Any, feature: Any) -> Any:
    if value is None or not _has_arrays(feature):
        return value
    if isinstance(feature, Mapping):
        return {name: _typed(part, feature.get(name)) for name, part in value.items()}
    if not _is_array(feature):
        items = [_typed(item, _item_of(feature)) for item in value]
        forms = {(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in items}
        return np.stack(items) if len(forms) == 1 and None not in forms else items
    if not feature.dtype.startswith(("int", "uint", "float", "bool")):
        return value
    try:
        with np.errstate(invalid="raise"):
            array = np.asarray(value, feature.dtype)
    except (TypeError, ValueError, FloatingPointError):  # it has a null, which comes as NaN or None
        return value
    return array if len(array) else array.reshape(0, *feature.shape[1:])


def json_paths_of(dataset: Any) -> frozenset[tuple[str, ...]]:
    """The keys down to each of a `Dataset`'s `Json` features. Lists add no key."""
    paths: set[tuple[str, ...]] = set()

    def visit(feature: Any, path: tuple[str, ...]) -> None:
        if isinstance(feature, Mapping):
            for key, inner in feature.items():
                visit(inner, (*path, key))
        elif hasattr(feature, "feature"):  # a list
            visit(feature.feature, path)
        elif type(feature).__name__ == "Json":
            paths.add(path)

    visit(dataset.features, ())
    return frozenset(paths)
