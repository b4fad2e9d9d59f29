"""Refuses an evaluation loader that would share records with the loader `train`.

The dataset core computes which records two datasets share (`lineage.first_shared`). But that needs
both to be open, and making one loader should not cost the opening of the other's data. So for each
source of files in the one and each in the other, three cheap questions come first:

1. Do they take different sides of one split? Then they are apart, and nothing is even listed.
2. Do their listings have no file in common? Then they are apart too.
3. Does no step choose among the records? Then they overlap.

Any other two are a `Suspect`, such as two filters or two slices of one file. Those are opened as
far as their last step that chooses, and the core compares them.
"""

import collections
import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.settings import is_url
from hostglobal.config.opening import Node, PlacedStep
from hostglobal.config.schema import TRAIN_EVAL_OVERLAP
from hostglobal.config.section import Section
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.of_text import Packing
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.step import Step
from hostglobal.data.views.lineage import first_shared
from hostglobal.data.within_waves import making_a_wave
from hostglobal.loader.weights import weight_schedule

_EVALUATION_NAMES = ("eval", "val", "dev", "test")

# A source's keys that have no part in how a file is cut into records, and so in how those are
# numbered. Any other key may have, as a new format's may.
_NOT_CUTTING = {
    *("path", "paths", "name", "data_dir", "split", "rolling"),  # which files
    *("columns", "types", "delimiter", "classes", "raw", "eod_id", "bos_id"),  # what a record has
    *("allow", "vocab_size"),  # checks
}


def check_overlap(
    section: Section, name_in_code: str | None = None, allow: Collection[str] | None = None
) -> None:
    """Raises if a loader is `train` or an evaluation, and shares a record with the other.

    Args:
      section: The loader's settings.
      name_in_code: Its name, if code gives it one.
      allow: Its `allow`, if that may not be the file's.
    """
    for suspect in _suspects_among(_pairs_with(section, name_in_code, allow)):
        suspect.check()


def check_listings(sections: Iterable[Section]) -> list["Suspect"]:
    """Does the cheap part of the check for several loaders, and gives what is left to check."""
    pairs = [pair for section in sections for pair in _pairs_with(section, None, None)]
    return _suspects_among(pairs)


def implied_name(section: Section) -> str | None:
    """Gives "train" for a top level with no name, whose `loaders` are all for evaluation."""
    if section.name() is None and all(map(_is_for_evaluation, section.loaders)):
        return "train"
    return None


# Which loaders to compare.


@dataclasses.dataclass(frozen=True)
class _Pair:
    """Two loaders that must be apart. A pair is checked once, whichever of them asks.

    Attributes:
      name: That of the evaluation.
      cache: That of the loader which asks, since the result is kept there for it.
    """

    name: str
    evaluation: Section
    train: Section
    cache: str | None
    asker: Section = dataclasses.field(compare=False)


def _is_for_evaluation(name: str) -> bool:
    return name.lower().startswith(_EVALUATION_NAMES)


def _pairs_with(
    section: Section, name_in_code: str | None, allow: Collection[str] | None
) -> list[_Pair]:
    """Gives the pairs that a loader is in, but for those whose overlap is allowed."""
    own_name = section.name(name_in_code)
    if own_name is None or section.settings.source is None:
        return []

    loaders = _loaders_by_name(section, own_name)
    allows: dict[str, Collection[str]] = {
        name: loader.settings.allow or () for name, loader in loaders.items()
    }
    if allow is not None:
        allows[own_name] = allow
    checked = [name for name in loaders if TRAIN_EVAL_OVERLAP not in allows[name]]
    if "train" not in checked:
        return []

    return [
        _Pair(name, loaders[name], loaders["train"], section.settings.cache, asker=section)
        for name in checked
        if _is_for_evaluation(name) and own_name in (name, "train")
    ]


def _loaders_by_name(section: Section, own_name: str) -> dict[str, Section]:
    """Gives each loader of a section's file that has a name and a source."""
    top = section.top
    loaders = top.loaders | {own_name: section}
    top_name = top.name()
    if top_name is not None:
        loaders.setdefault(top_name, top)
    elif implied_name(top) and section.settings.source != top.settings.source:
        # A source that an evaluation only inherits may be there for evaluations alone.
        loaders.setdefault("train", top)
    return {name: loader for name, loader in loaders.items() if loader.settings.source}


# What a loader reads.


class _Side(NamedTuple):
    """The side that a reading takes of a split."""

    name: str
    split: Step
    input: Any  # all that decides where the split sends a record, beside the split itself


class _Reading:
    """One source of files in a loader, and the way that its records go.

    Attributes:
      root: The source, with no steps.
      stages: For each step that its records go through, the node that ends with that step. The
        later ones may be of a concat or a zip around it.
      steps: The last step of each of those.
    """

    def __init__(self, root: Node, stages: list[Node]) -> None:
        self.root = root
        self.stages = stages
        self.steps = [stage.steps[-1] for stage in stages]

    @functools.cached_property
    def places(self) -> set[str]:
        """Its files, or its folder. There are none if they cannot be listed on this machine."""
        try:
            if self.root.can_list_files:
                names = [file.name for file in self.root.files()]
            elif self.root.kind in ("images", "mds"):  # which would take long to open
                names = [self.root.paths()]
            else:
                names = [file.name for file in dataset_of(self.root.open()).storage.files]
        except (ConfigError, SourceError):  # which its own loader reports
            return set()
        return set(map(_place, names))

    @functools.cached_property
    def sides(self) -> list[_Side]:
        """The side that it takes of each split on its way."""
        sides = []
        for number, placed in enumerate(self.steps):
            if placed.side is None:
                continue
            split_input: Any
            if placed.step.treats_files_alone:
                # A record's side depends only on its values, whichever others have been left out.
                split_input = _changing(self.steps[:number])
            else:
                # It depends on its place among all of them.
                split_input = _input_of(self.stages[number])
            sides.append(_Side(placed.side, placed.step, split_input))
        return sides

    @property
    def cutting(self) -> dict[str, Any]:
        """How its files are cut into records."""
        return {key: value for key, value in self.root.values.items() if key not in _NOT_CUTTING}


def _place(name: str) -> str:
    """Gives one spelling for all the names of a file or a folder."""
    return name.rstrip("/") if is_url(name) else os.path.realpath(name)


def _readings_of(section: Section, name: str) -> list[_Reading]:
    """Gives each source of files that a loader reads. A part that never has weight is not read."""
    parts = section.parts(name)
    if not section.is_mix:
        return list(_readings_in(parts[None], []))

    source: Any = section.settings.source
    schedule = weight_schedule(source.sources, source.weights)
    weighted = {part for weights in schedule.values() for part in weights}
    return [reading for part in sorted(weighted) for reading in _readings_in(parts[part], [])]


def _readings_in(node: Node, outer_stages: list[Node]) -> Iterator[_Reading]:
    stages = [node.after(count + 1) for count in range(len(node.steps))] + outer_stages
    if not node.inner:
        yield _Reading(node.after(0), stages)
    for inner in node.inner:
        yield from _readings_in(inner, stages)


# The comparison.


class Suspect(NamedTuple):
    """Two sources with a file in common, whose records only the core can compare."""

    pair: _Pair
    reading: _Reading  # of the evaluation
    evaluation: Node
    train: Node

    def check(self) -> None:
        self.pair.asker.configure_process()
        dataset = dataset_of(self.evaluation.open())
        train = self._open_train()
        index = first_shared(dataset, train) if len(train) else None
        if index is not None:
            raise _overlap_error(self.pair, self.reading, dataset.record_name(index))

    def _open_train(self) -> Dataset:
        """Opens what `train` reads. If that comes in waves, only the files in common are needed."""
        if not (self.train.is_rolling and self.train.can_list_files):
            return dataset_of(self.train.open())
        common = [file for file in self.train.files() if _place(file.name) in self.reading.places]
        with making_a_wave():  # where it is no error to keep nothing of these files
            return dataset_of(self.train.open(only=common))

    def repeats(self, other: "Suspect") -> bool:
        """Whether it compares the same, as it does for each part of a concat that has the steps."""
        has_same_nodes = self.evaluation == other.evaluation and self.train == other.train
        return has_same_nodes and self.pair.cache == other.pair.cache


def _suspects_among(pairs: list[_Pair]) -> list[Suspect]:
    """Asks the three cheap questions, raises if they show an overlap, and gives the undecided."""
    suspects: list[Suspect] = []
    # A suspect can only repeat one that starts with the same source, so it meets no other.
    by_first_source: dict[str, list[Suspect]] = collections.defaultdict(list)
    train_readings = functools.cache(lambda train: _readings_of(train, "train"))
    for pair in dict.fromkeys(pairs):
        pair.asker.configure_process()
        readings = _readings_of(pair.evaluation, pair.name)
        for reading, of_train in _with_common_places(readings, train_readings(pair.train)):
            suspect = _compare(pair, reading, of_train)
            if suspect is None:
                continue
            similar = by_first_source[_first_source(suspect.evaluation)]
            if not any(map(suspect.repeats, similar)):
                similar.append(suspect)
                suspects.append(suspect)
    return suspects


def _first_source(node: Node) -> str:
    """Gives the settings of the first source of files in a node, as text."""
    while node.inner:
        node = node.inner[0]
    return repr(node.values)


def _with_common_places(
    readings: list[_Reading], of_train: list[_Reading]
) -> Iterator[tuple[_Reading, _Reading]]:
    """Yields the pairs that have a file in common, without trying every pair of 500 parts."""
    train_to_list = _not_split_from(of_train, readings)
    numbers_by_place = collections.defaultdict(list)
    for number, reading in enumerate(train_to_list):
        for place in reading.places:
            numbers_by_place[place].append(number)

    for reading in _not_split_from(readings, of_train):
        numbers = {number for place in reading.places for number in numbers_by_place[place]}
        for number in sorted(numbers):
            yield reading, train_to_list[number]


def _not_split_from(readings: list[_Reading], others: list[_Reading]) -> list[_Reading]:
    """Gives the readings that splits do not keep apart from all the others."""
    # Parts mostly have the same splits, so one stands for each run of those that do.
    sides_of = operator.attrgetter("sides")
    distinct_others = [next(run) for _, run in itertools.groupby(others, sides_of)]
    undecided = []
    for _, run in itertools.groupby(readings, sides_of):
        alike = list(run)
        if not all(_take_different_sides(alike[0], other) for other in distinct_others):
            undecided += alike
    return undecided


def _compare(pair: _Pair, reading: _Reading, of_train: _Reading) -> Suspect | None:
    """Gives None if two readings of a common file are apart, and raises if they plainly overlap."""
    if _take_different_sides(reading, of_train):
        return None

    evaluation = _after_choosing(reading, of_train)
    train = _after_choosing(of_train, reading)
    # The `split` of TFDS may be a slice, which chooses as a step does.
    has_chosen = evaluation.steps or train.steps or reading.root.kind == "tfds"
    if not has_chosen or reading.cutting != of_train.cutting:
        shared_places = reading.places & of_train.places
        raise _overlap_error(pair, reading, f"records of {min(shared_places)}")
    return Suspect(pair, reading, evaluation, train)


def _take_different_sides(one: _Reading, other: _Reading) -> bool:
    """Whether both have the same split, of the same things, and take different sides of it."""
    for side, other_side in itertools.product(one.sides, other.sides):
        is_same_split = side.split == other_side.split and side.input == other_side.input
        if is_same_split and side.name != other_side.name:
            return True
    return False


def _changing(steps: list[PlacedStep]) -> list[PlacedStep]:
    """Gives the steps that may change a record's values."""
    return [placed for placed in steps if not placed.step.chooses_records]


def _input_of(stage: Node) -> Node:
    return stage.after(len(stage.steps) - 1)


def _after_choosing(reading: _Reading, other: _Reading) -> Node:
    """Gives a reading as far as its last step whose choice can be compared with the other's."""
    last = reading.root
    for stage, placed in zip(reading.stages, reading.steps):
        # Examples that join records cannot be told apart by their numbers, unless they are the
        # same packed rows in both. No two of those have a target in common.
        is_packed_alike = isinstance(placed.step, Packing) and stage in other.stages
        if placed.step.joins_records and not is_packed_alike:
            break
        if placed.step.chooses_records:
            last = stage
    return last


def _overlap_error(pair: _Pair, reading: _Reading, what: str) -> ConfigError:
    name = pair.name
    return pair.evaluation.document.error(
        reading.root.keys,
        f"the loaders {name!r} and 'train' both read {what}, so the model would be "
        "evaluated on what it has trained on. Give each its own files, or give both the "
        f"step `split: {{sizes: {{train: 0.9, {name}: 0.1}}, by: COLUMN}}`. If you mean it, "
        f"write `allow: {TRAIN_EVAL_OVERLAP}` in the loader {name!r}.",
    )
