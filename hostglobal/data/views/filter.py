"""`filter`: the examples that meet some conditions, or that a function accepts."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.data.dataset import Reader, Shard, record_name
from hostglobal.data.examples.columns import Column, NoColumnError
from hostglobal.data.views import checks, conditions, function_keys
from hostglobal.data.views.conditions import Condition
from hostglobal.data.views.partition import Partition
from hostglobal.data.views.versioned import Versioned
from hostglobal.io.cache.entries import Summary


def filtered(reader: Reader, rule: Any, version: Any) -> Reader:
    """The view of the examples that a function accepts, or that meet some conditions."""
    if callable(rule):
        return _by_function(reader, rule, version)
    if version is not None:
        raise ConfigError("version is for a function. Conditions need none, so leave it out.")

    alternatives = conditions.parse(rule)
    found = _by_conditions(reader, alternatives)
    check_columns(found.summaries)
    if not found.names:
        raise _emptied(len(reader), alternatives, found.summaries)

    summaries = [each for each in found.summaries if "left" in each]
    for number, condition in enumerate(itertools.chain(*alternatives)):
        leaves_nothing_out = all(number in each.get("idle", ()) for each in summaries)
        if leaves_nothing_out and condition.may_mean_not_null:
            _refuse_if_it_has_nulls(reader, condition)
    return found.view("kept")


def _by_conditions(reader: Reader, alternatives: list[list[Condition]]) -> Partition:
    key = ["filter", [[each.key for each in some] for some in alternatives]]
    assign = functools.partial(_test, reader, alternatives)
    return Partition(reader, [key] * len(reader.layout.shards), assign)


def _refuse_if_it_has_nulls(reader: Reader, condition: Condition) -> None:
    """To YAML, `None` is text. If the column has nulls and not that text, nulls were meant."""
    if _by_conditions(reader, [[Condition((condition.column, "==", None))]]).names:
        raise ConfigError(
            f"{condition} compares with text that {condition.column!r} never has, and keeps its "
            f"nulls. {conditions.FOR_NULL}"
        )


def _by_function(reader: Reader, function: Callable[[Any], Any], version: Any) -> Reader:
    versioned = Versioned(reader, function, version, bool)
    assign = functools.partial(_call, reader, function)

    def partition(key: Any) -> Partition:
        return Partition(reader, [_function_key(x, key) for x in reader.layout.shards], assign)

    found = partition(versioned.key)
    if versioned.key is not None and not _fits_the_sample(reader, found, versioned):
        found = partition([*versioned.key, "sampled"])
    if not found.names:
        name = function_keys.name_of(function)
        raise SourceError(f"{name} keeps none of {len(reader):,} examples. Loosen that filter.")
    return found.view("kept")


def _function_key(shard: Shard, key: Any) -> Any:
    if key is None:
        return None
    return ["filter", key, list(shard.respelled)] if shard.respelled else ["filter", key]


def _fits_the_sample(reader: Reader, found: Partition, versioned: Versioned) -> bool:
    """Whether entries keep what the function now keeps. Release 0.1 stored no sample with them."""

    def compare(shard: int) -> Summary:
        indices = versioned.sampled_indices(shard)
        is_kept = np.zeros(len(indices), bool)
        if found.names:
            view = found.view("kept")
            is_kept = np.isin(indices, view.to_inner(view.indices_between(indices, indices + 1)))
        pairs = zip(versioned.samples[shard], is_kept.tolist())
        return {"fits": all(answer in (None, kept) for answer, kept in pairs)}

    verdicts = checks.of_shards(reader, sorted(versioned.samples), ["fits", versioned.key], compare)
    return all(each["fits"] for each in verdicts)


def matches(reader: Reader, given: Any) -> np.ndarray:
    """The indices that meet some conditions, for a search that is not worth caching."""
    alternatives, layout = conditions.parse(given), reader.layout
    filled = [number for number, shard in enumerate(layout.shards) if shard.examples]
    kept, facts = zip(*(_test(reader, alternatives, shard) for shard in filled))
    check_columns(facts)
    return np.concatenate([x["kept"] + layout.starts[n] for n, x in zip(filled, kept)])


def absent_among(columns: Mapping[str, Column]) -> Summary:
    """Facts for `check_columns`: a column may be absent from one file, but not from all."""
    absent = {name: x.alternatives for name, x in columns.items() if x.alternatives is not None}
    return {"absent": absent}


def check_columns(summaries: Sequence[Summary]) -> None:
    absent = [each["absent"] for each in summaries if "absent" in each]
    for name in (name for name in absent[0] if all(name in each for each in absent)):
        choices = dict.fromkeys(itertools.chain.from_iterable(each[name] for each in absent))
        raise no_column(name, list(choices))


def no_column(name: str, choices: Sequence[str]) -> NoColumnError:
    return NoColumnError(
        f"no example has the column {name!r}. {suggest(name, choices)} If the source was opened "
        "with columns=, it must be among those."
    )


def _test(
    reader: Reader, alternatives: list[list[Condition]], shard: int
) -> tuple[dict[str, np.ndarray], Summary]:
    names = list(dict.fromkeys(each.column for some in alternatives for each in some))
    columns, name = reader.read_columns(shard, names), functools.partial(record_name, reader, shard)
    kept, left = np.zeros(reader.layout.shards[shard].examples, bool), list[int]()
    idle = []  # the conditions that every example meets
    for some in alternatives:
        is_met = np.ones_like(kept)
        for condition in some:
            is_met &= (meeting := condition.test(columns[condition.column], name))
            idle += [len(left)] if meeting.all() else []
            left.append(int(np.count_nonzero(is_met)))
        kept |= is_met
    return {"kept": np.flatnonzero(kept)}, absent_among(columns) | {"left": left, "idle": idle}


def _emptied(
    count: int, alternatives: list[list[Condition]], summaries: Sequence[Summary]
) -> SourceError:
    totals = iter(np.sum([each["left"] for each in summaries if "left" in each], axis=0).tolist())
    reasons = []
    for some in alternatives:
        left = [count, *itertools.islice(totals, len(some))]
        last = left.index(0) - 1
        before = " that the conditions before it leave" if last else ""
        reasons.append(f"{some[last]} keeps none of the {left[last]:,} examples{before}")
    return SourceError(f"the filter leaves nothing: {'; and '.join(reasons)}. Loosen it.")


def _call(
    reader: Reader, function: Callable[[Any], Any], shard: int
) -> tuple[dict[str, np.ndarray], Summary]:
    kept = np.zeros(reader.layout.shards[shard].examples, bool)
    for number, example in enumerate(reader.stream(shard, ())):
        try:
            answer = function(example)
            if answer is None or isinstance(answer, Mapping):
                raise TypeError(f"a filter must return True or False, not {answer!r:.60}.")
            kept[number] = bool(answer)
        except Exception as error:
            error.add_note(f"(while filtering {record_name(reader, shard, number)})")
            if isinstance(error, KeyError) and error.args[0] in reader.layout.text_columns:
                error.add_note("A function sees only the text's columns that `keep` names.")
            raise
    return {"kept": np.flatnonzero(kept)}, {}
