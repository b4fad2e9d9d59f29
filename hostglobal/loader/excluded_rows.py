"""Takes the excluded records out of each planned step, before any of its examples is read.

A packed row keeps its other documents, so the step only notes which segments to blank. Any other
example is left out of the step, and so is never decoded or transformed.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.loader.host_rows import PlannedStep
from hostglobal.loader.order.positions import Located
from hostglobal.loader.spec import StreamSpec

_TRIES = 100  # for an example that is not excluded


def without_excluded(spec: StreamSpec, steps: Iterable[PlannedStep]) -> Iterator[PlannedStep]:
    """Yields each step, with its `excluded_slots` and `blanks`."""
    affected = set(spec.holders.parts_with(spec.steering.exclusions.marks))
    for step in steps:
        where = step.where
        places_by_row = _excluded_places(spec, where, affected)
        if not places_by_row:
            yield step
            continue

        blanks = {}
        kept_rows: list[int] = []
        excluded_slots = []
        for row, part in enumerate(where.parts.tolist()):
            if row in places_by_row and spec.parts[part].dataset.row_layout is None:
                excluded_slots.append(row)
                continue
            if row in places_by_row:
                blanks[len(kept_rows)] = places_by_row[row]
            kept_rows.append(row)

        # A host with no row left still needs some example, for its shapes.
        if not len(step.slots_to_read()):
            excluded_slots = []
        if kept_rows:
            where = where.select(np.array(kept_rows))
        else:
            where = next(examples_from(spec, step, _TRIES), where.select(slice(1)))
        yield step._replace(where=where, excluded_slots=excluded_slots, blanks=blanks)


def _excluded_places(spec: StreamSpec, where: Located, parts: set[int]) -> dict[int, list[int]]:
    """For each row of these parts that has excluded records, their places among its records."""
    exclusions = spec.steering.exclusions
    places_by_row = {}
    for part, rows in rows_by_value(where.parts):
        if part not in parts:
            continue
        name, dataset = spec.parts[part][:2]
        for row, origins in zip(rows.tolist(), dataset.origins(where.indices[rows])):
            places = exclusions.in_force(origins, name, int(where.positions[row]))
            if places:
                places_by_row[row] = places
    return places_by_row


def examples_from(spec: StreamSpec, step: PlannedStep, count: int) -> Iterator[Located]:
    """Yields the examples at so many positions from a step's first on, but for the excluded."""
    start = step.stop - step.real_rows

    # Past the end it starts again. A `Budget` cannot locate the examples that it drops.
    first = spec.first_position
    has_budget = step.length is not None
    end = spec.end_from(first) if has_budget else spec.total

    affected = set(spec.holders.parts_with(spec.steering.exclusions.marks))
    for position in range(start, start + count):
        wrapped = position if end is None else first + (position - first) % (end - first)
        where = spec.order.locate(np.array([wrapped]))
        if not _excluded_places(spec, where._replace(positions=np.array([position])), affected):
            yield where
