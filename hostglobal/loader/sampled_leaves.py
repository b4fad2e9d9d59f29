"""Tells apart sources of a user's class that has no `fingerprint`, by reading a few examples.

Such a class may be random by design, as one that augments its images is. So each example is read
several times, and only the *steady* leaves, which always come out alike, get a digest. Hosts, and a
state, compare the leaves that both sides have. Saved states rely on these digests, so none may
change.

The same reads show whether a class draws from a generator that workers would each get a copy of.
"""

import functools

import numpy as np

from hostglobal.base import trees
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.containers import Columns, Deferred, example_at
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.loader.mix import name_part
from hostglobal.loader.parts import Part
from hostglobal.loader.processing import ExampleProcessor
from hostglobal.loader.spec import RANDOM_TRANSFORM
from hostglobal.loader.trials import Runner
from hostglobal.loader.workers import ipc

_EXAMPLES = 16
_ENDLESS_SPAN = 1024  # the first examples of an endless dataset, among which its sample lies
# With two reads, a rare augmentation would now and then strike both, and pass for other data.
_READS = 3
_MOST_LEAVES = 32  # of one part, to keep states small
_UNREADABLE = " without samples "  # in a leaf's name, before the rows that could not be read

LeafDigests = dict[str, str]  # of one read of the sample, by the leaf's name


def sample_leaves(run: Runner, part: Part, *, has_peers: bool) -> LeafDigests:
    """Gives a digest of some examples for each leaf that is steady.

    Raises:
      ConfigError: No leaf is steady, so this host's data cannot be compared with its peers'.
    """
    reads = _read_sample(run, part.unlabelled_dataset)
    if reads is None:  # the failure is reported when its step is read
        return {}

    steady = {}
    for leaf, digest in sorted(reads[0].items()):
        if all(read.get(leaf) == digest for read in reads):
            steady[leaf] = digest
    if has_peers and not steady:
        raise ConfigError(
            f"{name_part(part.name)} has no `fingerprint`, and no leaf that is the same each time "
            "that it is read, so nothing shows that all hosts have the same examples in the same "
            "order. Give its class a `fingerprint` attribute, such as its list of files."
        )
    return dict(list(steady.items())[:_MOST_LEAVES])


def check_owns_no_generator(run: Runner, part: Part) -> None:
    """Refuses a source that draws from a generator of its own, of which each worker gets a copy."""
    dataset = part.unlabelled_dataset
    if not _sends_a_generator(dataset):
        return

    # A class may keep a generator that it used only when it was made.
    reads = _read_sample(run, dataset)
    if reads is not None and any(read != reads[0] for read in reads):
        raise ConfigError(
            f"{name_part(part.name)} has a random generator of its own, and gives other examples "
            "each time that it is read. Every worker gets a copy of it, so all would draw the same "
            "numbers. Make random changes in the loader's transform, from its `rng`, or pass "
            f'allow="{RANDOM_TRANSFORM}" to the loader.'
        )


def _sends_a_generator(dataset: Dataset) -> bool:
    """Whether workers would get a user's object that has a random generator in it."""
    if dataset.storage.files or dataset.storage.is_in_memory:
        return False
    zero = np.zeros(1, np.int64)
    try:
        fetched = dataset.fetch(indices=zero, epochs=zero)
        return isinstance(fetched, Deferred) and ipc.has_generator(fetched.make)
    except Exception:  # it is reported when its step is read
        return False


def _read_sample(run: Runner, dataset: Dataset) -> list[LeafDigests] | None:
    """Reads a sample several times, and gives the digests of each read, or None if reads fail."""
    span = min(len(dataset), _ENDLESS_SPAN) if dataset.is_endless else len(dataset)
    indices = sampled_indices(span, _EXAMPLES)
    try:
        fetches = [dataset.fetch(indices, np.zeros_like(indices)) for _ in range(_READS)]
        reads = run(functools.partial(_digest_reads, fetches, len(indices)))
    except Exception:
        return None
    if not all(reads):
        return None

    # A read that fails only now and then says nothing of whether the examples are random.
    has_failures = any(_UNREADABLE in leaf for read in reads for leaf in read)
    has_same_leaves = all(read.keys() == reads[0].keys() for read in reads)
    if has_failures and not has_same_leaves:
        return None
    return reads


def _digest_reads(
    fetches: list[Columns | Deferred], count: int, _: ExampleProcessor
) -> list[LeafDigests]:
    """What the `Runner` runs. It needs no processor, since examples are taken untransformed."""
    return [_digest_read(fetched, count) for fetched in fetches]


def _digest_read(fetched: Columns | Deferred, count: int) -> LeafDigests:
    """Makes `count` fetched examples, and digests each leaf over all that have it."""
    rows_of_leaf: dict[str, list[tuple[int, str]]] = {}
    unreadable_rows = []
    for row in range(count):
        try:
            example = example_at(fetched, row)
        except Exception:
            unreadable_rows.append(row)
            continue
        leaves, _ = trees.flatten(example)
        for path, leaf in zip(trees.leaf_paths(example, "example"), leaves):
            rows_of_leaf.setdefault(path, []).append((row, digest_of_examples([leaf])))

    # A failed read says nothing of the data. Under another name, these digests are compared only
    # with those that lack the same examples.
    suffix = f"{_UNREADABLE}{unreadable_rows}" if unreadable_rows else ""
    return {path + suffix: digest_of(rows) for path, rows in rows_of_leaf.items()}
