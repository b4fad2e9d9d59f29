"""Whether the rows of a zip's parts line up.

Files keep the order in which they were written, which need not be that of the rows that they were
computed from: several hosts write their results in turns. So a part that is read from files must
show that it lines up, by having the same records as another part, or a column in common with one.
What `hg.sources.results` gives has a third way: its last commit says what it was computed from.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset, Shard, column_names
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.formats.arrow.results import POSITION, ResultsDataset
from hostglobal.data.index_map import SameIndices
from hostglobal.data.view import View
from hostglobal.data.views import lineage
from hostglobal.io.cache.entries import Summary

UNCHECKED_ROWS = "unchecked-rows"
_FILE_OF_RESULTS = re.compile(r"part-\d{6}-\d{5}-\d{4}\.parquet$")

# From a part, a shard of the zip and some names, to that part's columns in that shard.
ReadColumns = Callable[[Dataset, Shard[Dataset], Sequence[str]], dict[str, Column]]


class Alignment:
    """The checks on one zip."""

    def __init__(self, zipped: Dataset, parts: Sequence[Dataset], read: ReadColumns) -> None:
        self._zipped = zipped
        self._parts = parts
        self._read = read

    def check(self, allows_unchecked: bool) -> None:
        """Raises if two parts differ in a column, or if nothing shows that some files line up."""
        parts = self._parts
        text_columns = set(self._zipped.schema.text_columns)
        needs_proof = bool(self._zipped.storage.files) and not allows_unchecked
        if not needs_proof and not text_columns:
            return  # whatever the parts share is compared as it is read

        names = [{*column_names(part), *part.schema.text_columns} for part in parts]
        links = []
        for pair in itertools.combinations(range(len(parts)), 2):
            shared = names[pair[0]] & names[pair[1]]
            if not needs_proof:
                shared &= text_columns  # no example has these, to compare when it is read
            if self._line_up(pair, shared):
                links.append(pair)
        if needs_proof:
            self._refuse_unlinked(links)

    def _line_up(self, pair: tuple[int, int], shared: set[str]) -> bool:
        """Whether anything shows that two parts, with these columns in common, line up."""
        one = self._parts[pair[0]]
        other = self._parts[pair[1]]
        if self._have_same_records(pair):
            return True

        # Positions count up in any results, whatever those were computed from.
        roots = [*lineage.roots_of(one), *lineage.roots_of(other)]
        if any(isinstance(root, ResultsDataset) for root in roots):
            shared = shared - {POSITION}

        try:
            if self._columns_line_up(pair, sorted(shared)):
                return True
        except SourceError as error:
            problem = problem_with_results([one, other])
            if problem is not None:
                error.add_note(problem)
            raise
        return _is_computed_from(one, other) or _is_computed_from(other, one)

    def _refuse_unlinked(self, links: list[tuple[int, int]]) -> None:
        """Raises unless `links`, the pairs of parts that line up, tie every part to the order."""
        # The first part sets the order, unless it is results, which follow from another. Values in
        # memory are in the order that the program itself gave them.
        parts = self._parts
        leader = next((number for number, part in enumerate(parts) if not _is_results(part)), 0)
        in_memory = [number for number, part in enumerate(parts) if not part.storage.files]
        in_order = {leader, *in_memory}
        for _ in parts:  # each round follows the links one step further
            in_order.update(*(pair for pair in links if not in_order.isdisjoint(pair)))

        for number, part in enumerate(parts):
            if number not in in_order:
                problem = problem_with_results([parts[leader], part])
                if problem is not None:
                    raise ConfigError(
                        f"nothing shows that source {number} of the zip lines up with source "
                        f"{leader}. {problem} Or if they are certainly in one order, pass "
                        f'allow="{UNCHECKED_ROWS}".'
                    )
                raise ConfigError(
                    f"source {number} of the zip ({part.storage.files[0].name}) shares no column "
                    f"with source {leader} that tells rows apart, so nothing shows that their rows "
                    "line up. Keep an id in both; or if they are certainly in one order, pass "
                    f'allow="{UNCHECKED_ROWS}". Results from several hosts are not.'
                )

    def _have_same_records(self, pair: tuple[int, int]) -> bool:
        def find() -> Summary:
            return {"same": lineage.have_same_records(self._parts[pair[0]], self._parts[pair[1]])}

        return bool(checks.of_whole(self._zipped, ["same records", pair], find)["same"])

    def _columns_line_up(self, pair: tuple[int, int], names: list[str]) -> bool:
        """Whether one of these columns tells rows apart. It raises if the parts differ in any."""
        if not names:
            return False
        is_in_examples = set(names).isdisjoint(self._zipped.schema.text_columns)
        if is_in_examples and any(_is_costly(self._parts[number]) for number in pair):
            return True  # they are compared as each example is read

        shards = self._zipped.filled_shards
        summaries = checks.of_shards(
            shards, ["zip", pair, names], functools.partial(self._compare, pair, names)
        )
        # A column that is the same in every row, or in all the rows of each file, proves nothing.
        if len(shards) == len(self._zipped):  # which has one row in each
            return len(shards) == 1 or len({summary["first"] for summary in summaries}) > 1
        return any(summary["varies"] for summary in summaries)

    def _compare(self, pair: tuple[int, int], names: list[str], shard: Shard[Dataset]) -> Summary:
        """Raises if two parts differ in a shard. Otherwise it says whether their values vary."""
        ours = self._read(self._parts[pair[0]], shard, names)
        theirs = self._read(self._parts[pair[1]], shard, names)
        varies = False
        firsts = []
        for name in names:
            # A null may only be a key that one record lacks. Reading the example tells which.
            rows = np.flatnonzero(~ours[name].is_null & ~theirs[name].is_null)
            values = ours[name].values[rows]
            other_values = theirs[name].values[rows]

            row = _first_difference(values, other_values)
            if row is not None:
                place = shard.record_name(int(rows[row]))
                raise SourceError(
                    f"at {place}, {difference(name, values[row], other_values[row])}."
                )
            varies = varies or not all(agree(values[0], value) for value in values[1:])
            firsts.append(digest_of_examples(values[:1]))
        return {"varies": varies, "first": digest_of(firsts)}


def _in_same_order(part: Dataset) -> Iterator[Dataset]:
    """A part, and each dataset whose example i goes into its example i, as through a map."""
    yield part
    if isinstance(part, View) and isinstance(part.index_map, SameIndices):
        for source in part.sources:
            yield from _in_same_order(source)


def _results_in(part: Dataset) -> list[ResultsDataset]:
    return [dataset for dataset in _in_same_order(part) if isinstance(dataset, ResultsDataset)]


def _is_computed_from(part: Dataset, other: Dataset) -> bool:
    """Whether a part is results, of one pass in order over the other."""
    pairs = itertools.product(_results_in(part), _in_same_order(other))
    return any(results.why_not_from(dataset) is None for results, dataset in pairs)


def problem_with_results(parts: Sequence[Dataset]) -> str | None:
    """Sentences on a part that is results and does not follow from another, if there is one."""
    # Results that are out of order fit nothing, so they are named before those that merely differ.
    reasons = [(each, each.why_not_one_pass()) for part in parts for each in _results_in(part)]
    for part, other in itertools.permutations(parts, 2):
        if not _is_computed_from(part, other) and not _is_computed_from(other, part):
            reasons += [(each, each.why_not_from(other)) for each in _results_in(part)]

    for results, reason in reasons:
        if reason is not None:
            return (
                f"The results in {results.name} {reason}. Compute them by one whole, unshuffled "
                "pass over the very source that you zip them with."
            )
    return None


def _is_costly(part: Dataset) -> bool:
    """Whether a pass over it would run the user's own code on every example, at every start."""
    has_unversioned_map = bool(part.storage.files) and part.shard(0).key is None
    return has_unversioned_map or part.identity.has_unsampled_class


def _is_results(part: Dataset) -> bool:
    return any(_FILE_OF_RESULTS.search(file.name) for file in part.storage.files[:1])


def _first_difference(values: np.ndarray, other_values: np.ndarray) -> int | None:
    suspects = np.arange(len(values))
    if values.dtype.kind == other_values.dtype.kind != "O":
        suspects = np.flatnonzero(values != other_values)
    for row in suspects.tolist():
        if not agree(values[row], other_values[row]):
            return int(row)
    return None


def agree(one: Any, other: Any) -> bool:
    """Whether two values are equal, whatever types their formats gave them."""
    if type(one) is type(other) and isinstance(one, str | bytes | int | np.integer):
        return bool(one == other)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return all(agree(one.get(key), other.get(key)) for key in one.keys() | other.keys())
    if _is_numbers(one) and _is_numbers(other):
        return _numbers_agree(np.asarray(one), np.asarray(other))

    # An array of one value counts as that value, since TFRecord's features are all arrays.
    if _is_list(one) or _is_list(other):
        items = one if _is_list(one) else [one]
        other_items = other if _is_list(other) else [other]
        return len(items) == len(other_items) and all(map(agree, items, other_items))
    if np.datetime64 in (type(one), type(other)) and one == other:
        return True
    return digest_of_examples([one]) == digest_of_examples([other])


def _is_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _numbers_agree(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape and not one.size == other.size == 1:
        return False
    if one.dtype.kind == other.dtype.kind:
        return bool(((one == other) | ((one != one) & (other != other))).all())
    # numpy would round large integers to floats, and Python compares them exactly.
    return bool(one.ravel().tolist() == other.ravel().tolist())


def difference(key: Any, one: Any, other: Any) -> str:
    """What an error says of two parts that differ in a key."""
    shown = [value.item() if isinstance(value, np.number) else value for value in (one, other)]
    return (
        f"two of the zip's sources give {key!r}, as {shown[0]!r:.40} and {shown[1]!r:.40}. Put "
        "their rows in one order, or leave one column out"
    )
