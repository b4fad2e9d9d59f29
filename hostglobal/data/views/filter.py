"""`filter`: the examples that meet some conditions, or that a function accepts.

Either way it is a `Grouping` with one group. Conditions read only the columns that they name.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import ConfigError, NothingKeptError
from hostglobal.base.progress import show_sign_of_life
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import no_column
from hostglobal.data.selection import Selection
from hostglobal.data.step import Step
from hostglobal.data.views import conditions, function_keys
from hostglobal.data.views.conditions import Condition
from hostglobal.data.views.grouping import Assignment, Grouping
from hostglobal.data.views.versioned import Versioned
from hostglobal.data.views.windowed import Windowed
from hostglobal.io.cache.entries import Summary

Alternatives = list[list[Condition]]  # of which one must hold, with all its conditions


@dataclasses.dataclass(frozen=True)
class Filter(Step):
    """A view of the examples that meet some conditions, or that a function accepts.

    Args:
      conditions: A list of `(column, operator, value)`, which must all hold; a list of such
        lists, of which one must; or a pure function from an example to a bool. The operators
        are `==`, `!=`, `<`, `<=`, `>`, `>=`, `in` and `not in`. `!=` and `not in` keep nulls,
        and `== None` finds them. NaN counts as a null.
      version: For a function, whose result is cached only if it has one. Change it when the
        function's answers change for a reason that its code and its values do not show.

    Raises:
      ConfigError: A value cannot be compared with its column.
      SourceError: No example has some column, or none is kept.

    Example:
      >>> good = texts.filter([("score", ">=", 3), ("id", "not in", ["doc3", "doc4"])])
    """

    conditions: Any
    version: str | int | None = None

    name = "filter"
    treats_files_alone = True
    chooses_records = True

    def apply(self, dataset: Dataset) -> Dataset:
        if callable(self.conditions):
            return _by_function(dataset, self.conditions, self.version)
        if self.version is not None:
            raise ConfigError("version is for a function. Conditions need none, so leave it out.")
        return _by_conditions(dataset, conditions.parse(self.conditions))


def matches(dataset: Dataset, given: Any) -> np.ndarray:
    """The indices that meet some conditions, for a search that is not worth caching."""
    alternatives = conditions.parse(given)
    indices = []
    summaries = []
    for shard in dataset.filled_shards:
        groups, facts = _test_conditions(alternatives, shard)
        indices.append(shard.start + groups["kept"])
        summaries.append(facts)
    _check_columns_exist(summaries)
    return np.concatenate(indices)


# By conditions.


def _by_conditions(dataset: Dataset, alternatives: Alternatives) -> Dataset:
    for condition in itertools.chain(*alternatives):
        _refuse_null_in_a_window(dataset, condition)

    grouping = _grouping_by(dataset, alternatives)
    summaries = [summary for summary in grouping.summaries if "left" in summary]
    _check_columns_exist(summaries)
    if not grouping.names:
        raise _nothing_left(len(dataset), alternatives, summaries)

    for number, condition in enumerate(itertools.chain(*alternatives)):
        if not condition.may_mean_not_null:
            continue
        leaves_nothing_out = all(number in summary.get("idle", ()) for summary in summaries)
        if leaves_nothing_out:
            _refuse_if_it_has_nulls(dataset, condition)
    return grouping.view("kept")


def _refuse_null_in_a_window(dataset: Dataset, condition: Condition) -> None:
    """A stacked column is never null, so a test for that would miss the nulls within it."""
    if not condition.names_only_a_null:
        return
    while isinstance(dataset, Selection) and len(dataset.sources) == 1:
        dataset = dataset.sources[0]
    if isinstance(dataset, Windowed) and dataset.places.offsets.stacks(condition.column):
        raise ConfigError(
            f"{condition}: a window has several values of {condition.column!r}, and this would "
            "find no null among them. Filter before you make the windows."
        )


def _grouping_by(dataset: Dataset, alternatives: Alternatives) -> Grouping:
    key = ["filter", [[condition.key for condition in all_of] for all_of in alternatives]]
    return Grouping(dataset, key, functools.partial(_test_conditions, alternatives))


def _test_conditions(alternatives: Alternatives, shard: Shard[Dataset]) -> Assignment:
    """Tests one shard. Its facts are for errors, and count the conditions through all alternatives.

    They are `left`, the examples that remain after each condition; `idle`, the numbers of the
    conditions that every example meets; and `absent`, the columns that no example has, each with
    the names that were found in its place.
    """
    names = dict.fromkeys(condition.column for condition in itertools.chain(*alternatives))
    columns = shard.read_columns(list(names))

    is_kept = np.zeros(shard.examples, bool)
    left: list[int] = []
    idle: list[int] = []
    for all_of in alternatives:
        meets_all = np.ones_like(is_kept)
        for condition in all_of:
            meets_this = condition.test(columns[condition.column], shard.record_name)
            meets_all &= meets_this
            if meets_this.all():
                idle.append(len(left))
            left.append(int(np.count_nonzero(meets_all)))
        is_kept |= meets_all

    absent = {
        name: column.alternatives
        for name, column in columns.items()
        if column.alternatives is not None
    }
    return {"kept": np.flatnonzero(is_kept)}, {"absent": absent, "left": left, "idle": idle}


def _check_columns_exist(summaries: Sequence[Summary]) -> None:
    """Raises if a column is absent from every file. It may well be absent from some."""
    absent_by_shard = [summary["absent"] for summary in summaries]
    for name in absent_by_shard[0]:
        if all(name in absent for absent in absent_by_shard):
            choices = dict.fromkeys(other for absent in absent_by_shard for other in absent[name])
            raise no_column(name, list(choices))


def _refuse_if_it_has_nulls(dataset: Dataset, condition: Condition) -> None:
    """To YAML, `None` is text. If the column has nulls and not that text, nulls were meant."""
    is_null = Condition((condition.column, "==", None))
    if _grouping_by(dataset, [[is_null]]).names:
        raise ConfigError(
            f"{condition} compares with text that {condition.column!r} never has, and keeps its "
            f"nulls. {conditions.FOR_NULL}"
        )


def _nothing_left(
    length: int, alternatives: Alternatives, summaries: Sequence[Summary]
) -> NothingKeptError:
    """The error for a filter that keeps nothing, which names the condition that took the last."""
    totals = iter(np.sum([summary["left"] for summary in summaries], axis=0).tolist())
    reasons = []
    for all_of in alternatives:
        left_before = [length, *itertools.islice(totals, len(all_of))]
        culprit = left_before.index(0) - 1
        reason = f"{all_of[culprit]} keeps none of the {left_before[culprit]:,} examples"
        if culprit > 0:
            reason += " that the conditions before it leave"
        reasons.append(reason)
    return NothingKeptError(f"the filter leaves nothing: {'; and '.join(reasons)}. Loosen it.")


# By a function.


def _by_function(dataset: Dataset, function: Callable[[Any], Any], version: Any) -> Dataset:
    versioned = Versioned(dataset, function, version, outline=bool)
    assign = functools.partial(_call_function, function)

    grouping = Grouping(dataset, functools.partial(_step_key, versioned.key), assign)
    if versioned.key is not None and not _fits_the_sample(dataset, grouping, versioned):
        other_key = [*versioned.key, "sampled"]
        grouping = Grouping(dataset, functools.partial(_step_key, other_key), assign)

    if not grouping.names:
        name = function_keys.name_of(function)
        raise NothingKeptError(
            f"{name} keeps none of {len(dataset):,} examples. Loosen that filter."
        )
    return grouping.view("kept")


def _step_key(function_key: Any, shard: Shard[Dataset]) -> Any:
    if function_key is None or shard.key is None:
        return None
    # A function may print a value, and so give another answer where that has been respelled.
    if shard.key.respelled:
        return ["filter", function_key, list(shard.key.respelled)]
    return ["filter", function_key]


def _call_function(function: Callable[[Any], Any], shard: Shard[Dataset]) -> Assignment:
    is_kept = np.zeros(shard.examples, bool)
    for number, example in enumerate(shard.stream()):
        try:
            answer = function(example)
            if answer is None or isinstance(answer, Mapping):
                raise TypeError(f"a filter must return True or False, not {answer!r:.60}.")
            is_kept[number] = bool(answer)
        except Exception as error:
            error.add_note(f"(while filtering {shard.record_name(number)})")
            if isinstance(error, KeyError) and error.args[0] in shard.dataset.schema.text_columns:
                error.add_note("A function sees only the text's columns that `keep` names.")
            raise
        show_sign_of_life()
    return {"kept": np.flatnonzero(is_kept)}, {}


def _fits_the_sample(dataset: Dataset, grouping: Grouping, versioned: Versioned) -> bool:
    """Whether entries keep what the function now keeps. Release 0.1 stored no sample with them."""

    def compare(shard: Shard[Dataset]) -> Summary:
        indices = versioned.sampled_indices(shard)
        is_kept = np.zeros(len(indices), bool)
        if grouping.names:
            subset = grouping.view("kept").subset
            is_kept = np.isin(indices, subset.to_source(subset.back(0, indices)))
        pairs = zip(versioned.samples[shard.number], is_kept.tolist())
        return {"fits": all(answer in (None, kept) for answer, kept in pairs)}

    sampled = [dataset.shard(number) for number in sorted(versioned.samples)]
    verdicts = checks.of_shards(sampled, ["fits", versioned.key], compare)
    return all(verdict["fits"] for verdict in verdicts)
