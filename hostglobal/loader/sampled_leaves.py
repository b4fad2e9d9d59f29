"""Tells apart sources of a user's class that has no `fingerprint`, by reading a few examples.

Such a class may be random by design, as one that augments its images is. So each example is read
several times, and only the leaves that always come out alike get a digest. Hosts, and a state,
compare the leaves that both sides have. Saved states rely on these digests, so none may change.
"""

import functools
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.containers import Columns, Deferred, one_by_one
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.loader.parts import Part, name_part
from hostglobal.loader.spec import RANDOM_TRANSFORM
from hostglobal.loader.trials import Runner
from hostglobal.loader.workers import ipc

_EXAMPLES = 16
# With two reads, a rare augmentation would now and then strike both, and pass for other data.
_READS = 3
_MOST_LEAVES = 32  # of one part, to keep states small
_UNREADABLE = " without samples "


def sample_leaves(run: Runner, part: Part, *, has_peers: bool) -> dict[str, str]:
    """A digest of some examples for each leaf that is steady, by the leaf's name.

    Raises:
      ConfigError: No leaf is steady, so this host's data cannot be compared with its peers'.
    """
    digests = _sample(run, part.unlabelled_dataset)
    if digests is None:  # the failure is reported when its step is read
        return {}
    first, *others = digests
    steady = {
        leaf: digest
        for leaf, digest in first.items()
        if all(other.get(leaf) == digest for other in others)
    }
    if has_peers and not steady:
        raise ConfigError(
            f"{name_part(part.name)} has no `fingerprint`, and no leaf that is the same each time "
            "that it is read, so nothing shows that all hosts have the same examples in the same "
            "order. Give its class a `fingerprint` attribute, such as its list of files."
        )
    return dict(sorted(steady.items())[:_MOST_LEAVES])


def check_owns_no_generator(run: Runner, part: Part) -> None:
    """Refuses a source that draws from a generator of its own, of which each worker gets a copy."""
    dataset = part.unlabelled_dataset
    if dataset.storage.files or dataset.storage.is_in_memory:
        return
    try:
        first = np.zeros(1, np.int64)
        fetched = dataset.fetch(first, first)
        if not isinstance(fetched, Deferred) or not ipc.has_generator(fetched.make):
            return
    except Exception:  # it is reported when its step is read
        return

    # A class may keep a generator that it used only when it was made.
    digests = _sample(run, dataset)
    if digests is not None and any(each != digests[0] for each in digests):
        raise ConfigError(
            f"{name_part(part.name)} has a random generator of its own, and gives other examples "
            "each time that it is read. Every worker gets a copy of it, so all would draw the same "
            "numbers. Make random changes in the loader's transform, from its `rng`, or pass "
            f'allow="{RANDOM_TRANSFORM}" to the loader.'
        )


def _sample(run: Runner, dataset: Dataset) -> list[dict[str, str]] | None:
    """Each leaf's digest in each of several reads, or None if no example can be read."""
    length = min(len(dataset), 1024) if dataset.is_endless else len(dataset)
    indices = sampled_indices(length, _EXAMPLES)
    try:
        reads = [dataset.fetch(indices, np.zeros_like(indices)) for _ in range(_READS)]
        digests = run(functools.partial(_digests_by_read, reads, len(indices)))
    except Exception:
        return None
    # A read that fails only now and then says nothing of whether the examples are random.
    has_same_leaves = all(each.keys() == digests[0].keys() for each in digests)
    has_failures = any(_UNREADABLE in leaf for each in digests for leaf in each)
    if not all(digests) or (has_failures and not has_same_leaves):
        return None
    return digests


def _digests_by_read(reads: list[Columns | Deferred], count: int, _: Any) -> list[dict[str, str]]:
    return [_digests_by_leaf(fetched, count) for fetched in reads]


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
    suffix = f"{_UNREADABLE}{unreadable_rows}" if unreadable_rows else ""
    return {path + suffix: digest_of(digests) for path, digests in values.items()}
