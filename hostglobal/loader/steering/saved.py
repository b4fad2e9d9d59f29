"""A run's changes, as its state has them under `steered`.

    digest       of the calls that led to them
    parts        the names of the parts. Each list of counts or weights below is in this order
    weights      for each change, its position and then each part's weight, as a whole number
    first_read   for each part, where a change first gave it a weight, or null
    fold         if there is one: its position, and each part's counts, debts, rests and cuts
    skips        for each, the mark of its start and of its stop
    exclusions   for each call, its mark and its files. A file is a part's number, its own number in
                 that part, a digest of its name, and the numbers of its records

A mark is a position; or a list of the position and each part's count there.
"""

import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hostglobal.base.errors import ConfigError
from hostglobal.loader.steering.changes import Fold, Skip, Steering, WeightChange
from hostglobal.loader.steering.exclusions import Exclusion, Exclusions, Holder, Mark
from hostglobal.loader.steering.holders import Holders

logger = logging.getLogger("hostglobal")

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
      has_same_files: The names of the parts that are known to have the files that they had.
    """

    def __init__(
        self,
        saved: Mapping[str, Any],
        names: Names,
        holders: Holders,
        has_same_files: Collection[str | None],
    ) -> None:
        self._saved = saved
        self._saved_names = list(saved["parts"])
        self._numbers = {name: number for number, name in enumerate(names)}
        self._holders = holders
        self._has_same_files = has_same_files

    def read(self) -> Steering:
        saved = self._saved
        weights = tuple(self._weight_change(*row) for row in saved["weights"])
        skips = tuple(Skip(self._mark(start), self._mark(stop)) for start, stop in saved["skips"])
        _check_ascend([change.position for change in weights])
        _check_ascend([mark.position for skip in skips for mark in skip])
        return Steering(
            weights=weights,
            fold=self._fold(saved["fold"]) if "fold" in saved else None,
            first_read=self._by_name(saved["first_read"], missing=None),
            skips=skips,
            exclusions=self._exclusions(),
            digest=str(saved["digest"]),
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

    def _exclusions(self) -> Exclusions:
        finders = {}
        lost_records = 0
        doubtful_records = 0
        calls = []
        for call in self._saved["exclusions"]:
            records: dict[Holder, list[int]] = {}
            for saved_part, number, digest, numbers in call["files"]:
                name = self._saved_names[_whole(saved_part)]
                if name in self._numbers and name not in finders:
                    finders[name] = self._holders.finder(self._numbers[name])

                found = []
                if name in finders:
                    is_same = name in self._has_same_files
                    found = finders[name].find(_whole(number), digest, are_files_the_same=is_same)
                    doubtful_records += 0 if is_same else len(numbers) * len(found)
                for holder in found:
                    records.setdefault(holder, []).extend(map(_whole, numbers))
                lost_records += 0 if found else len(numbers)
            if records:
                calls.append(Exclusion(self._mark(call["at"]), records))

        if lost_records:
            logger.warning(
                "%d excluded record(s) were in files that this loader no longer reads under those "
                "names, and are forgotten. If the files were renamed, exclude the records again.",
                lost_records,
            )
        if doubtful_records:
            logger.warning(
                "%d excluded record(s) are in a part whose data has changed. They go by their "
                "files' names and their numbers. If those now mean other records, exclude the "
                "right ones again.",
                doubtful_records,
            )
        return Exclusions(calls)


def _whole(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("this is no count")
    return value


def _check_ascend(positions: Sequence[int]) -> None:
    if any(earlier >= later for earlier, later in itertools.pairwise(positions)):
        raise ValueError("the positions do not ascend")
