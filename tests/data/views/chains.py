"""Makes random chains of views, each beside the list that it must equal."""

import hostglobal as hg
from tests.data.views import model
from tests.helpers import outcome

CONDITIONS = [
    *(("score", name, value) for name in ("<", ">=", "!=") for value in (1, 2.5)),
    *(("id", "not in", [0, 5, 6, 30.0, 2**70]), ("id", ">", 3.5), ("score", "!=", None)),
    *(("meta.lang", "in", ["en", "fr"]), ("meta.lang", "!=", "de"), ("len(text)", "<=", 31)),
    *(("len(tokens)", ">", 2), ("episode", "<", "e6"), ("score", "in", [None, 0, 1.5, 4])),
]
SIZES = {"b": 0.7, "a": 0.3}


def is_even(example):
    return example["id"] % 2 == 0


def shifted(example):
    example["id"] = example["id"] + 100
    return example


def step(rng, source, items, seed, steps):
    """One more view, as ours and as the model has it. Ours is a function, since it may be empty."""
    kind = rng.choice(steps)
    if kind in ("slice", "forward slice"):
        strides = [1, 2, -1] if kind == "slice" else [1, 2]
        cut = slice(rng.choice([None, 2, -30]), rng.choice([None, 40, -3]), rng.choice(strides))
        return lambda: source[cut], items[cut]
    if kind == "select":
        indices = rng.choices(range(len(items)), k=len(items))
        indices = sorted(indices) if rng.random() < 0.7 else indices
        return lambda: source.select(indices), [items[i] for i in indices]
    if kind == "conditions":
        rule = [rng.sample(CONDITIONS, rng.choice([1, 2])) for _ in range(rng.choice([1, 2]))]
        kept = [x for x in items if any(all(model.holds(x[0], c) for c in some) for some in rule)]
        return lambda: source.filter(rule if len(rule) > 1 else rule[0]), kept
    if kind == "function":
        kept = [item for item in items if is_even(item[0])]
        return lambda: source.filter(is_even, rng.choice([None, 1])), kept
    if kind == "map":
        mapped = [(shifted(dict(example)), place) for example, place in items]
        return lambda: source.map(shifted, rng.choice([None, 1])), mapped
    if kind == "concat":
        return lambda: hg.sources.concat([source, source[::3]]), items + items[::3]
    if kind == "groups":
        name = rng.choice(items)[0]["episode"]
        return lambda: source.groups("episode")[name], [x for x in items if x[0]["episode"] == name]
    sides = [model.side_of(example["id"], SIZES, seed) for example, _ in items]
    kept = [item for item, side in zip(items, sides) if side == "b"]
    return lambda: source.split(SIZES, by="id", seed=seed)["b"], kept if "a" in sides else []


STEPS = ["slice", "select", "conditions", "conditions", "split", "concat"]


def chain(rng, source, items, steps=(*STEPS, "function", "map", "groups")):
    for seed in range(rng.randrange(1, 5)):
        make, expected = step(rng, source, items, seed, steps)
        if expected:
            source, items = make(), expected
        else:
            assert isinstance(outcome(make), hg.SourceError)
    return source, items
