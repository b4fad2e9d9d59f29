"""A run's changes, as its state has them under `steered`.

    digest       of the calls that led to them
    parts        the names of the parts. Each list of counts or weights below is in this order
    weights      for each change, its position and then each part's weight, as a whole number
    first_read   for each part, where a change first gave it a weight, or null
    fold         if there is one: its position, and each part's counts, debts, rests and cuts
    skips        for each, the mark of its start and of its stop
    exclusions   for each call, its mark and its files. A file is a part's number, its own number in
                 that part, a digest of its name, and the numbers of its records
    contents     with any exclusions: digests of what is in those files. See contents.py
    uncounted    if there are any: the parts that may have lost records to forgotten exclusions

A mark is a position; or a list of the position and each part's count there. A state of version 6
has neither `contents` nor `uncounted`.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.loader.steering import contents
from hostglobal.loader.steering.changes import Fold, Skip, Steering, WeightChange
from hostglobal.loader.steering.exclusions import Exclusion, Exclusions, Holder, Mark
from hostglobal.loader.steering.finding import FoundFiles, PartChanges, SavedFile
from hostglobal.loader.steering.holders import Holders

Names = Sequence[str | None]


def as_json(steering: Steering, names: Names, holders: Holders) -> dict[str, Any]:
    def by_part(values: Mapping[Any, int], missing: int | None = 0) -> list[int | None]:
        return [values.get(name, missing) for name in names]

    def mark_as_json(mark: Mark) -> Any:
        return mark.position if mark.counts is None else [mark.position, *by_part(mark.counts)]

    saved: dict[str, Any] = {
        "digest": steering.digest,
        "parts": list(names),
        "weights": [[change.position, *by_part(change.weights)] for change in steering.weights],
        "first_read": by_part(steering.first_read, missing=None),
        "skips": [[mark_as_json(skip.start), mark_as_json(skip.stop)] for skip in steering.skips],
        "exclusions": [
            {"at": mark_as_json(call.at), "files": files_as_json(call.records, holders)}
            for call in steering.exclusions.calls
        ],
    }
    if steering.exclusions.calls:
        saved["contents"] = contents.of_exclusions(steering.exclusions, holders)
    if steering.uncounted:
        saved["uncounted"] = [name for name in names if name in steering.uncounted]
    fold = steering.fold
    if fold is not None:
        saved["fold"] = {
            "position": fold.position,
            "counts": by_part(fold.counts),
            "debts": by_part(fold.debts),
            "rests": by_part(fold.exhausted_at, missing=None),
            "cuts": by_part(fold.withheld, missing=None),
        }
    return saved


def files_as_json(records: Mapping[Holder, Collection[int]], holders: Holders) -> list[Any]:
    return sorted([*holders.number_of(holder), sorted(records[holder])] for holder in records)


class Reader:
    """Reads `steered`. It raises as Python does if no loader could have saved that.

    Args:
      saved: What the state has.
      names: Those of the loader's parts.
      holders: Their files.
      parts: What is known of their data.

    Attributes:
      files: Those that have excluded records.
    """

    def __init__(
        self, saved: Mapping[str, Any], names: Names, holders: Holders, parts: PartChanges
    ) -> None:
        self._saved = saved
        self._saved_names = list(saved["parts"])
        self._numbers = {name: number for number, name in enumerate(names)}
        self._parts = parts

        records: dict[SavedFile, list[int]] = {}
        for call in saved["exclusions"]:
            for file, numbers in self._files_in(call):
                records.setdefault(file, []).extend(map(_whole, numbers))
        self.files = FoundFiles(records, saved.get("contents"), names, holders, parts)

    def _files_in(self, call: Mapping[str, Any]) -> list[tuple[SavedFile, list[int]]]:
        return [
            (SavedFile(self._saved_names[_whole(part)], _whole(number), digest), numbers)
            for part, number, digest, numbers in call["files"]
        ]

    def read(self, found: Mapping[SavedFile, list[Holder]]) -> Steering:
        """The changes, given what each file is now. One that is none has its records forgotten."""
        saved = self._saved
        digest = str(saved["digest"])
        if self.files.doubts:  # hosts must have settled them alike
            digest = digest_of([digest, [len(found[file]) for file in self.files.doubts]])

        # What the forgotten exclusions took from the steps so far can no longer be worked out.
        uncounted = set(saved.get("uncounted", ()))
        forgotten_in = {file.part for file, holders in found.items() if not holders}
        if forgotten_in:
            uncounted.update(self._parts.changed)
            uncounted.update(forgotten_in.intersection(self._parts.alike_in_sizes))

        weights = tuple(self._weight_change(*row) for row in saved["weights"])
        skips = tuple(Skip(self._mark(start), self._mark(stop)) for start, stop in saved["skips"])
        _check_ascend([change.position for change in weights])
        _check_ascend([mark.position for skip in skips for mark in skip])
        return Steering(
            weights=weights,
            fold=self._fold(saved["fold"]) if "fold" in saved else None,
            first_read=self._by_name(saved["first_read"], missing=None),
            skips=skips,
            exclusions=self._exclusions(found),
            uncounted=frozenset(uncounted & self._numbers.keys()),
            digest=digest,
        )

    def _by_name(
        self, values: Sequence[Any], *, missing: int | None = 0, is_signed: bool = False
    ) -> dict[Any, int]:
        """The values of the parts that have one. The loader must still have those parts."""
        by_name = {}
        for name, value in zip(self._saved_names, values, strict=True):
            if value == missing:
                continue
            if type(value) is not int or (value < 0 and not is_signed):
                raise ValueError("this is no count")
            if name not in self._numbers:
                raise ConfigError(
                    f"the run has read part {name!r}, which the mix now lacks. Keep that part, "
                    "with the weight 0."
                )
            by_name[name] = value
        return by_name

    def _weight_change(self, position: Any, *weights: Any) -> WeightChange:
        change = WeightChange(_whole(position), self._by_name(weights))
        if not change.weights:
            raise ValueError("no part has a weight")
        return change

    def _mark(self, saved: Any) -> Mark:
        if not isinstance(saved, list):
            return Mark(_whole(saved))
        return Mark(_whole(saved[0]), self._by_name(saved[1:]))

    def _fold(self, saved: Mapping[str, Any]) -> Fold:
        fold = Fold(
            _whole(saved["position"]),
            counts=self._by_name(saved["counts"]),
            debts=self._by_name(saved["debts"], is_signed=True),
            exhausted_at=self._by_name(saved["rests"], missing=None),
            withheld=self._by_name(saved["cuts"], missing=None),
        )
        if sum(fold.counts.values()) != fold.position:
            raise ValueError("the parts' counts do not add up to the position")
        return fold

    def _exclusions(self, found: Mapping[SavedFile, list[Holder]]) -> Exclusions:
        # Two names of one file may have become one, and no record may be in two calls.
        so_far: dict[Holder, set[int]] = {}
        calls = []
        for call in self._saved["exclusions"]:
            records: dict[Holder, list[int]] = {}
            for file, numbers in self._files_in(call):
                for holder in found[file]:
                    excluded = so_far.setdefault(holder, set())
                    new = [number for number in numbers if number not in excluded]
                    excluded.update(new)
                    if new:
                        records.setdefault(holder, []).extend(new)
            if records:
                calls.append(Exclusion(self._mark(call["at"]), records))
        return Exclusions(calls)


def _whole(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("this is no count")
    return value


def _check_ascend(positions: Sequence[int]) -> None:
    if any(earlier >= later for earlier, later in itertools.pairwise(positions)):
        raise ValueError("the positions do not ascend")
