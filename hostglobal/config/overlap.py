"""Finds records that an evaluation loader would share with the loader `train`.

Making one loader should not cost the opening of the other's data, so the cheap questions come
first. For each source of files in the one and each in the other:

1. Do they take different sides of one split? Then they are apart, and nothing is listed.
2. Do their listings have no file in common? Then they are apart too.
3. Does no step choose among the records? Then they overlap.

That leaves such things as two filters, or two slices. Only then are both sources opened, as far as
their last step that chooses, and their records compared.
"""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.settings import is_url
from hostglobal.config.opening import LISTERS, Opener, Step, steps_of
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.views.lineage import first_shared
from hostglobal.loader.weights import weight_schedule

if TYPE_CHECKING:
    from hostglobal.config.document import Keys

TRAIN_EVAL_OVERLAP = "train-eval-overlap"
_EVALUATION_NAMES = ("eval", "val", "dev", "test")
_CHOOSING_STEPS = ("select", "filter", "split")
_JOINING_STEPS = ("pack", "windows")  # after which an example is no longer one record
# A source's keys that say how a file is cut into records, and so how those are numbered.
_CUTTING_KEYS = ("kind", "seq_len", "dtype", "by", "header")


class _Applied(NamedTuple):
    """A step that a file's records go through, and what to open in order to see its result."""

    name: str
    settings: Any  # as plain values, with the side that a split takes
    node: Any  # the source that has the step: the files' own, or a concat or a zip around them
    keys: "Keys"
    steps_so_far: list[Step]  # of that source


class Reading:
    """One source of files in a loader, and the steps that its records go through."""

    def __init__(self, opener: Opener, node: Any, keys: "Keys", steps: list[_Applied]) -> None:
        self.opener = opener
        self.node = node
        self.keys = keys
        self.steps = steps

    @functools.cached_property
    def places(self) -> set[str]:
        """Its files, or its folder. There are none if they cannot be listed on this machine."""
        try:
            if self.node.kind in LISTERS:
                files = LISTERS[self.node.kind](self.opener.paths(self.node, self.keys))
                names = [file.name for file in files]
            elif self.node.kind in ("images", "mds"):
                names = [self.opener.paths(self.node, self.keys)]
            else:
                names = [file.name for file in self.opened([]).storage.files]
        except (ConfigError, SourceError):  # which its own loader reports
            return set()
        return {name.rstrip("/") if is_url(name) else os.path.realpath(name) for name in names}

    def opened(self, steps: list[_Applied]) -> Dataset:
        """Its examples after the first few of its steps."""
        if not steps:
            return dataset_of(self.opener.files(self.node, self.keys))
        last = steps[-1]
        return dataset_of(self.opener.part(last.node, last.keys, last.steps_so_far))


class Overlap(NamedTuple):
    keys: "Keys"  # of the evaluation loader's source of files
    what: str  # that both loaders read


def is_for_evaluation(name: str) -> bool:
    return name.lower().startswith(_EVALUATION_NAMES)


def readings_of(opener: Opener, source: Any) -> list[Reading]:
    """Each source of files that a loader reads. A part of a mix that has no weight is not read."""
    if source.kind != "mix":
        return list(_readings(opener, source, ("source",), None, []))

    schedule = weight_schedule(source.sources, source.weights)
    read_parts = {name for weights in schedule.values() for name in weights}
    readings: list[Reading] = []
    for name in sorted(read_parts):
        keys = ("source", "sources", name)
        readings += _readings(opener, source.sources[name], keys, source, [])
    return readings


def _readings(
    opener: Opener, node: Any, keys: "Keys", mix: Any, later: list[_Applied]
) -> Iterator[Reading]:
    """`later` has the steps of the sources around this one."""
    steps = list(steps_of(node, keys, mix))
    applied = []
    for count, (name, settings, _) in enumerate(steps, start=1):
        plain = _plain(opener, name, settings)
        applied.append(_Applied(name, plain, node, keys, steps[:count]))

    if node.kind in ("concat", "zip"):
        for number, inner in enumerate(node.sources):
            yield from _readings(opener, inner, (*keys, "sources", number), None, applied + later)
    else:
        yield Reading(opener, node, keys, applied + later)


def find_overlap(
    evaluation: list[Reading], train: list[Reading], *, may_open: bool
) -> Overlap | None:
    """Something that both read. Unless it `may_open` data, only what listings and steps show."""
    for one, other in itertools.product(evaluation, train):
        if _take_different_sides(one, other):
            continue
        shared_places = one.places & other.places
        if not shared_places:
            continue

        steps = _steps_that_choose(one, other)
        other_steps = _steps_that_choose(other, one)
        may_be_apart = steps or other_steps or one.node.kind == "tfds"  # whose split may be a slice
        if not may_be_apart or _cutting(one.node) != _cutting(other.node):
            return Overlap(one.keys, f"records of {min(shared_places)}")
        if not may_open:
            continue

        dataset = one.opened(steps)
        index = first_shared(dataset, other.opened(other_steps))
        if index is not None:
            return Overlap(one.keys, dataset.record_name(index))
    return None


def _take_different_sides(one: Reading, other: Reading) -> bool:
    """Whether both have the same split, of the same things, and take different sides of it."""
    splits = itertools.product(_splits_at(one), _splits_at(other))
    for at, other_at in splits:
        split = one.steps[at].settings
        other_split = other.steps[other_at].settings
        if split["take"] == other_split["take"]:
            continue
        if any(split[key] != other_split[key] for key in ("sizes", "by", "seed")):
            continue

        # A record's side depends on its place among all of them; or with `by`, only on its value.
        if split["by"] is None:
            is_same_split = _input_of(one, one.steps[at]) == _input_of(other, other.steps[other_at])
        else:
            is_same_split = _maps(one.steps[:at]) == _maps(other.steps[:other_at])
        if is_same_split:
            return True
    return False


def _steps_that_choose(reading: Reading, other: Reading) -> list[_Applied]:
    """Its steps, as far as the last whose choice can be compared with the other's."""
    count = 0
    for at, step in enumerate(reading.steps):
        if step.name in _JOINING_STEPS and not _is_packed_alike(reading, step, other):
            break
        if step.name in _CHOOSING_STEPS:
            count = at + 1
    return reading.steps[:count]


def _is_packed_alike(reading: Reading, step: _Applied, other: Reading) -> bool:
    """Whether the other makes the same rows. No two rows have the same targets."""
    rows = _described(reading.opener, step.node, step.steps_so_far)
    return step.name == "pack" and any(
        _described(other.opener, each.node, each.steps_so_far) == rows for each in other.steps
    )


def _input_of(reading: Reading, step: _Applied) -> Any:
    """All that decides which examples a step is given, as plain values."""
    return _described(reading.opener, step.node, step.steps_so_far[:-1])


def _described(opener: Opener, node: Any, steps: list[Step]) -> Any:
    source = dict(
        node, then=[(name, _plain(opener, name, settings)) for name, settings, _ in steps]
    )
    if node.kind in ("concat", "zip"):
        source["sources"] = [
            _described(opener, inner, list(steps_of(inner, (), None))) for inner in node.sources
        ]
    return source


def _plain(opener: Opener, name: str, settings: Any) -> Any:
    """A step's settings as plain values, with the side that a split takes."""
    if name == "split":
        return dict(settings, take=opener.side_of(settings))
    return settings if isinstance(settings, list) else dict(settings)


def _splits_at(reading: Reading) -> list[int]:
    return [at for at, step in enumerate(reading.steps) if step.name == "split"]


def _maps(steps: list[_Applied]) -> list[Any]:
    return [step.settings for step in steps if step.name == "map"]


def _cutting(node: Any) -> list[Any]:
    return [getattr(node, key, None) for key in _CUTTING_KEYS]
