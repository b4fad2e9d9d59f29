"""Tells apart sources of a user's class that has no `fingerprint`, by reading a few examples.

Such a class may be random by design, as one that augments its images is. So each example is read
several times, and only the leaves that always come out alike get a digest. Hosts, and a state,
compare the leaves that both sides have. Saved states rely on these digests, so none may change.
"""

import functools
from typing import Any

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.examples.containers import Columns, Deferred, one_by_one
from hostglobal.examples.digests import digest_of_examples, sampled_indices
from hostglobal.examples.reader import Reader
from hostglobal.loading.trials import Runner
from hostglobal.plan import trees

_EXAMPLES = 16
# With two reads, a rare augmentation would now and then strike both, and pass for other data.
_READS = 3
_MOST_LEAVES = 32  # of one part, to keep states small


def sample_leaves(run: Runner, reader: Reader) -> dict[str, str]:
    """A digest of some examples for each leaf that is steady, by the leaf's name."""
    length = min(len(reader), 1024) if reader.layout.endless else len(reader)
    indices = sampled_indices(length, _EXAMPLES)
    try:
        reads = [reader.fetch(indices, np.zeros_like(indices)) for _ in range(_READS)]
        return run(functools.partial(_steady_leaves, reads, len(indices)))
    except Exception:  # it is reported when its step is read
        return {}


def _steady_leaves(reads: list[Columns | Deferred], count: int, _: Any) -> dict[str, str]:
    first, *others = (_digests_by_leaf(fetched, count) for fetched in reads)
    steady = {
        leaf: digest
        for leaf, digest in first.items()
        if all(other.get(leaf) == digest for other in others)
    }
    return dict(sorted(steady.items())[:_MOST_LEAVES])


def _digests_by_leaf(fetched: Columns | Deferred, count: int) -> dict[str, str]:
    """The digests for one read of the examples."""
    values: dict[str, list[tuple[int, str]]] = {}
    unreadable_rows = []
    for row in range(count):
        try:
            (example,) = one_by_one(fetched.part(row, row + 1))
        except Exception:
            unreadable_rows.append(row)
            continue
        leaves, _ = trees.flatten(example)
        for path, leaf in zip(trees.leaf_paths(example, "example"), leaves):
            values.setdefault(path, []).append((row, digest_of_examples([leaf])))

    # A failed read says nothing of the data. Under another name, these digests are compared only
    # with those that lack the same examples.
    suffix = f" without samples {unreadable_rows}" if unreadable_rows else ""
    return {path + suffix: digest_of(digests) for path, digests in values.items()}
