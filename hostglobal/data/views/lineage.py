"""Which records a view's examples come from, worked out from indices alone.

A *root* is a dataset of files or of memory, at the bottom of a chain of views. Following
each view's `IndexMap` down to the roots answers what no single view can: whether a record is used
twice, whether two sources have the same records, and whether two examples were neighbours.

A view that joins records, as `Pack` and `windows` do, counts as a root here: each of its examples
is taken for a record of its own.
"""

import collections
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.base.settings import is_url
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.index_map import NO_INDICES
from hostglobal.data.root import Root
from hostglobal.data.selection import Side, SubsetView
from hostglobal.data.view import View

_AT_ONCE = 1 << 20

# For the `id` of each root, a name for each of its shards. Equal names mean the same data.
_ShardNames = dict[int, list[Hashable]]


class _Use(NamedTuple):
    """Records of one shard of a root, and the example that each goes into."""

    shard_name: Hashable
    records: np.ndarray
    examples: np.ndarray


class Input(NamedTuple):
    """Examples of another dataset, from which some of a view's are made, one from each."""

    dataset: Dataset
    indices: np.ndarray  # in that dataset
    places: np.ndarray | slice  # which of the view's examples they go into


def inputs_of(dataset: Dataset, indices: np.ndarray) -> list[Input]:
    """The examples that these are made from, one step back. It names each source, in their order.

    A root has none.
    """
    if not isinstance(dataset, View) or dataset.joined_name:
        return []
    inputs = [Input(source, NO_INDICES, slice(0)) for source in dataset.sources]
    for link in dataset.index_map.forward(indices):
        inputs[link.source] = Input(dataset.sources[link.source], link.indices, link.places)
    return inputs


def chain_of(dataset: Dataset) -> Iterator[Dataset]:
    """A dataset, and all that it is made from, down to the roots."""
    yield dataset
    if isinstance(dataset, View) and not dataset.joined_name:
        for source in dataset.sources:
            yield from chain_of(source)


def deepest_of(dataset: Dataset) -> Iterator[Dataset]:
    """The datasets at the very bottom of it, beneath any views that join records too."""
    if not isinstance(dataset, View):
        yield dataset
        return
    for source in dataset.sources:
        yield from deepest_of(source)


def is_never_cached(root: Dataset) -> bool:
    """Whether it has no keys, because nothing would show that its data has changed."""
    return isinstance(root, Root) and len(root.extents) > 0 and root.shard(0).key is None


def joined_records(dataset: Dataset) -> str:
    """What its examples are made from, such as "windows", if those may share a record."""
    views = [view for view in chain_of(dataset) if isinstance(view, View)]
    return max((view.joined_name for view in views), default="")


def sides_of_splits(dataset: Dataset) -> Iterator[tuple[SubsetView, Side]]:
    """The views in its chain that are a side of a split, and not a group."""
    for view in chain_of(dataset):
        if isinstance(view, SubsetView) and view.side is not None and view.side.seed is not None:
            yield view, view.side


def _may_repeat_examples(dataset: Dataset) -> bool:
    """Whether a select in its chain has taken an example twice."""
    return any(isinstance(view, View) and view.index_map.has_repeats for view in chain_of(dataset))


def first_repeat(dataset: Dataset) -> list[int] | None:
    """The indices of two examples that have the same record, if there are any."""
    roots = roots_of(dataset)
    names = _shard_names(roots)

    # Usually every file is reached by one way only, and no example need be looked at.
    every_name = [name for root in roots for name in names[id(root)]]
    if len(set(every_name)) == len(every_name) and not _may_repeat_examples(dataset):
        return None

    summary = checks.of_whole(dataset, "repeats", lambda: {"pair": _find_repeat(dataset, names)})
    pair: list[int] | None = summary["pair"]
    return pair


def _find_repeat(dataset: Dataset, names: _ShardNames) -> list[int] | None:
    for uses in _uses_by_shard(dataset, np.arange(len(dataset)), names).values():
        records = np.concatenate([use.records for use in uses])
        examples = np.concatenate([use.examples for use in uses])
        order = np.argsort(records, kind="stable")
        # A zip may put one record into one example twice, which is no repeat.
        is_repeat = (np.diff(records[order]) == 0) & (np.diff(examples[order]) != 0)
        if is_repeat.any():
            first = int(is_repeat.argmax())
            return sorted(examples[order[first : first + 2]].tolist())
    return None


def first_shared(one: Dataset, other: Dataset) -> int | None:
    """The index of an example of `one` that has a record of `other`. Give the smaller one first."""
    other_key = checks.key_of_whole(other)
    if other_key is None:
        return _find_shared(one, other)
    what = ["shared", *other_key]
    index: int | None = checks.of_whole(one, what, lambda: {"at": _find_shared(one, other)})["at"]
    return index


def _find_shared(one: Dataset, other: Dataset) -> int | None:
    names = _names_if_any_in_common(one, other)
    if names is None:
        return None
    own_uses = _uses_by_shard(one, np.arange(len(one)), names)
    for indices in _in_pieces(len(other)):
        for other_use in _uses(other, indices, names):
            for use in own_uses[other_use.shard_name]:
                is_shared = np.isin(use.records, other_use.records)
                if is_shared.any():
                    return int(use.examples[is_shared.argmax()])
    return None


def have_same_records(one: Dataset, other: Dataset) -> bool:
    """Whether at every index, the examples of two equally long datasets have a record in common."""
    names = _names_if_any_in_common(one, other)
    if names is None:
        return False
    for indices in _in_pieces(len(one)):
        other_uses = _uses_by_shard(other, indices, names)
        is_shared = np.zeros(len(indices), bool)
        for use in _uses(one, indices, names):
            for other_use in other_uses[use.shard_name]:
                examples, here, there = np.intersect1d(
                    use.examples, other_use.examples, assume_unique=True, return_indices=True
                )
                is_shared[examples - indices[0]] |= use.records[here] == other_use.records[there]
        if not is_shared.all():
            return False
    return True


def are_neighbours(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """For each of these examples, whether no record was left out between it and the next.

    The last record of a file and the first of the next are neighbours, also across a concat.
    """
    is_next = np.ones(len(indices), bool)
    for before, after in zip(_trace(dataset, indices), _trace(dataset, indices + 1)):
        if not len(before.indices) and not len(after.indices):
            continue
        # An example of another root counts as lying just outside this one.
        earlier = np.full(len(indices), -1)
        earlier[before.places] = before.indices
        later = np.full(len(indices), len(after.dataset))
        later[after.places] = after.indices
        is_elsewhere = (earlier == -1) & (later == len(after.dataset))
        is_next &= is_elsewhere | (later == earlier + 1)
    return is_next


def are_plainly_consecutive(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """For each of these examples, True if the next is sure to have the next record of each file.

    That holds within a shard of a root that numbers its records in order. Only `origins` can tell
    of any other pair.
    """
    is_next = np.ones(len(indices), bool)
    for before, after in zip(_trace(dataset, indices), _trace(dataset, indices + 1)):
        root = before.dataset
        earlier = np.full(len(indices), -1)
        earlier[before.places] = before.indices
        later = np.full(len(indices), -1)
        later[after.places] = after.indices

        is_elsewhere = (earlier == -1) & (later == -1)
        if type(root).origins is Root.origins:
            _, later_numbers = root.locate(later)
            is_next &= is_elsewhere | ((later == earlier + 1) & (later_numbers > 0))
        else:
            is_next &= is_elsewhere
    return is_next


def has_each_record_once(dataset: Dataset) -> bool:
    """Whether it has a whole stretch of each root in some order, with no gap and no repeat."""
    if _may_repeat_examples(dataset):
        return False
    indices_by_root = collections.defaultdict(list)
    for root, indices, _ in _trace(dataset, np.arange(len(dataset))):
        indices_by_root[id(root)].append(indices)
    used = (np.unique(np.concatenate(pieces)) for pieces in indices_by_root.values())
    return all((np.diff(indices) == 1).all() for indices in used)


def _trace(dataset: Dataset, indices: np.ndarray) -> list[Input]:
    """The roots' examples behind these. The list has the same roots whatever the indices."""
    inputs = inputs_of(dataset, indices)
    places = np.arange(len(indices))
    if not inputs:
        return [Input(dataset, indices, places)]

    traced = []
    for source, source_indices, source_places in inputs:
        for root, root_indices, root_places in _trace(source, source_indices):
            traced.append(Input(root, root_indices, places[source_places][root_places]))
    return traced


def roots_of(dataset: Dataset) -> list[Dataset]:
    """Each root, once for each way by which it is reached."""
    return [root for root, _, _ in _trace(dataset, NO_INDICES)]


def _uses(dataset: Dataset, indices: np.ndarray, names: _ShardNames) -> Iterator[_Use]:
    """The records behind some examples, shard by shard."""
    for root, root_indices, places in _trace(dataset, indices):
        if not len(root_indices):
            continue
        examples = indices[places]
        shards, numbers = root.locate(root_indices)
        for shard, rows in rows_by_value(shards):
            first_record = root.extents[shard].first_record if isinstance(root, Root) else 0
            records = first_record + numbers[rows]
            yield _Use(names[id(root)][shard], records, examples[rows])


def _uses_by_shard(
    dataset: Dataset, indices: np.ndarray, names: _ShardNames
) -> dict[Hashable, list[_Use]]:
    by_shard = collections.defaultdict(list)
    for use in _uses(dataset, indices, names):
        by_shard[use.shard_name].append(use)
    return by_shard


def _in_pieces(length: int) -> Iterator[np.ndarray]:
    for first in range(0, length, _AT_ONCE):
        yield np.arange(first, min(first + _AT_ONCE, length))


def _names_if_any_in_common(one: Dataset, other: Dataset) -> _ShardNames | None:
    """The names of both datasets' shards, or None if they draw on different data altogether."""
    roots = roots_of(one)
    other_roots = roots_of(other)
    names = _shard_names([*roots, *other_roots])
    own_names = {name for root in roots for name in names[id(root)]}
    if all(own_names.isdisjoint(names[id(root)]) for root in other_roots):
        return None
    return names


def _shard_names(roots: Sequence[Dataset]) -> _ShardNames:
    """Names each shard of each root, so that two roots of the same data get the same names."""
    distinct = {id(root): root for root in roots}
    without_files = [root for root in distinct.values() if root.shard(0).file is None]
    lengths = collections.Counter(map(len, without_files))

    names: _ShardNames = {}
    for key, root in distinct.items():
        shards = root.shards
        if shards[0].file is not None:
            names[key] = [_real_name(str(shard.file)) for shard in shards]
            continue
        # Data in memory may be wrapped twice, or copied. Only its examples show that, and they are
        # read only if another root has the same length.
        data_name = _sample_digest(root) if lengths[len(root)] > 1 else key
        names[key] = [(data_name, len(root), number) for number in range(len(shards))]
    return names


def _real_name(file: str) -> str:
    return file if is_url(file) else os.path.realpath(file)


def _sample_digest(root: Dataset) -> Hashable:
    try:
        return digest_of_examples(root.examples_at(sampled_indices(len(root))))
    except Exception:  # it is reported, or skipped, when its step is read
        return id(root)
