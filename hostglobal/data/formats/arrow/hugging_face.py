"""What the features of a Hugging Face `Dataset` say of its examples.

A `Dataset` forgets the dtypes of `Array2D` to `Array5D` when it is indexed, so they are given back
here. Features are recognised by their attributes, so that `datasets` is never imported.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.data.formats.records.json_numbers import stacked_if_alike

_NUMBERS = ("int", "uint", "float", "bool")  # how the names of their dtypes start


def with_declared_dtypes(dataset: Any) -> Any:
    """The same examples, with each of those array features as an array of its own dtype.

    A dataset that has none, or whose format or transform chooses its dtypes, is returned as it is.
    """
    chosen_format = dataset.format
    if chosen_format["type"] not in (None, "numpy") or chosen_format["format_kwargs"]:
        return dataset
    features = {name: feature for name, feature in dataset.features.items() if _has_arrays(feature)}
    return _TypedDataset(dataset, features) if features else dataset


class _TypedDataset:
    """A `Dataset` whose examples have the dtypes of these `features`."""

    def __init__(self, dataset: Any, features: Mapping[str, Any]) -> None:
        self._dataset = dataset
        self._features = features
        self.fingerprint = getattr(dataset, "fingerprint", None)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return _typed(self._dataset[index], self._features)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        examples = self._dataset.__getitems__(indices)
        return [_typed(example, self._features) for example in examples]


def _is_array(feature: Any) -> bool:
    return hasattr(feature, "shape") and hasattr(feature, "dtype")


def _has_arrays(feature: Any) -> bool:
    if isinstance(feature, Mapping):
        return any(map(_has_arrays, feature.values()))
    item = _item_of(feature)
    return _is_array(feature) if item is None else _has_arrays(item)


def _item_of(feature: Any) -> Any:
    """The feature of a list's items, or None if it is no list."""
    if isinstance(feature, list):  # as earlier versions of `datasets` write one
        return feature[0]
    return getattr(feature, "feature", None)


def _typed(value: Any, feature: Any) -> Any:
    """A value, with the declared dtype for each array in it."""
    if value is None or not _has_arrays(feature):
        return value
    if isinstance(feature, Mapping):
        return {name: _typed(part, feature.get(name)) for name, part in value.items()}
    if _is_array(feature):
        return _typed_array(value, feature)
    item_feature = _item_of(feature)
    return stacked_if_alike([_typed(item, item_feature) for item in value])


def _typed_array(value: Any, feature: Any) -> Any:
    if not feature.dtype.startswith(_NUMBERS):
        return value
    try:
        with np.errstate(invalid="raise"):
            array = np.asarray(value, feature.dtype)
    except (TypeError, ValueError, FloatingPointError):  # it has a null, which comes as NaN or None
        return value
    # An empty list does not show the other dimensions.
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
