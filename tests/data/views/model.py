"""Views restated on plain Python lists. An item is an example and its file's name and record."""

import hashlib
import itertools
import operator
from fractions import Fraction

from tests.loader.order import oracle

OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}


def value_of(example, column):
    if column.startswith("len("):
        return len(example[column[4:-1]])
    for key in column.split("."):
        example = example and example[key]
    return example


def holds(example, condition):
    column, name, wanted = condition
    value = value_of(example, column)
    is_unordered = value is None and name in ("<", "<=", ">", ">=")
    return not is_unordered and OPERATORS[name](value, wanted)


def side_of(text, sizes, seed=0):
    word = int.from_bytes(hashlib.sha256(f"{seed}/{text}".encode()).digest()[:8], "big") >> 1
    ends = itertools.accumulate(Fraction(str(sizes[name])) for name in sorted(sizes))
    return next(name for name, end in zip(sorted(sizes), ends) if word < end * 2**63)


def exact_sides(count, sizes, seed=0):
    """For up to 1,024 examples."""
    key = oracle.key(seed, "split")
    places = sorted(range(count), key=lambda i: oracle.scramble(key + (i + 1) * oracle.GOLDEN))
    ends = itertools.accumulate(Fraction(str(sizes[name])) for name in sorted(sizes))
    bounds = [int(end * count + Fraction(1, 2)) for end in ends]
    return [sorted(sizes)[sum(place >= bound for bound in bounds)] for place in places]


def runs_of(items, by):
    """A run ends at a new file, a gap, or a change in `by`."""
    runs = []
    for item in items:
        example, (file, record) = item
        last, place = runs[-1][-1] if runs else (None, None)
        if place != (file, record - 1) or (by and last[by] != example[by]):
            runs.append([])
        runs[-1].append(item)
    return runs


def windows(items, size, by, stride):
    """Each window's items."""
    runs = runs_of(items, by)
    return [run[i : i + size] for run in runs for i in range(0, len(run) - size + 1, stride)]


def shaped_windows(runs, size, stride, edge):
    """Each window as a dict of lists, with the places of the records that it holds."""
    shaped = []
    for run in runs:
        names = list(run[0][0])
        named = dict.fromkeys(names, range(size)) if isinstance(size, int) else size
        anchors = range(len(run))
        if edge == "drop":
            every_offset = list(itertools.chain(*named.values()))
            anchors = [i for i in anchors if all(0 <= i + k < len(run) for k in every_offset)]

        for anchor in anchors[::stride]:
            window = {}
            held = set()
            for name in names:
                wanted = [anchor + offset for offset in named.get(name, [0])]
                nearest = [min(max(i, 0), len(run) - 1) for i in wanted]
                values = [run[i][0][name] for i in nearest]
                window[name] = values if name in named else values[0]
                held.update(nearest)
                if edge == "pad" and name in named:
                    flag = "is_pad" if isinstance(size, int) else f"{name}_is_pad"
                    window[flag] = [i != j for i, j in zip(wanted, nearest)]
            shaped.append((window, [run[i][1] for i in sorted(held)]))
    return shaped
