"""What every run has: a seed, a mesh, jitter, interrupts, and a check on each batch."""

import functools
import random
import time

import jax
import jax.numpy as jnp
import numpy as np

import hostglobal as hg
from hostglobal.base._jax import coordinator_client
from tests.helpers import interrupted_at_line

HOSTS = 4
AS_EXPECTED = "as expected"
# Which host has each place of a (data, model) mesh. Those in one row are replicas.
LAYOUTS = [[[0, 1], [2, 3]], [[0], [1], [2], [3]], [[3, 0], [1, 2]], [[2], [0]], [[1, 3]]]
ALONE = [[2]]


@functools.cache
def _mesh(layout):
    return jax.sharding.Mesh(np.array(jax.devices())[np.array(layout)], ("data", "model"))


@jax.jit
def _weighted_sum(x):
    return jnp.sum(x.astype(jnp.int32) * jnp.arange(1, 1 + x.size).reshape(x.shape))


class Trial:
    """One run, as one host sees it. `shared` draws the same on every host, and `own` does not."""

    def __init__(self, seed, folder):
        self.seed, self.me, self.folder = seed, jax.process_index(), folder
        self.shared, self.own = random.Random(seed), random.Random(f"{seed}/{self.me}")
        self.traits, self.endings, self._meetings = set(), [], 0

    def has(self, trait, chance):
        """Whether this run has a trait, which is then counted."""
        if found := self.shared.random() < chance:
            self.traits.add(trait)
        return found

    def pick(self, name, choices):
        choice = self.shared.choice(choices)
        self.traits.add(f"{name}: {choice}")
        return choice

    def mesh(self, layout):
        return _mesh(tuple(map(tuple, layout)))

    def meet(self):
        """Waits for all four hosts."""
        self._meetings += 1
        coordinator_client().wait_at_barrier(f"{self.folder}/{self.seed}/{self._meetings}", 120_000)

    def jitter(self):
        time.sleep(self.own.choice([0] * 12 + [0.0005, 0.001, 0.002, 0.01]))

    def next(self, stream, interrupts):
        """The next element, which one that `interrupts` asks for again after each Ctrl-C."""
        self.jitter()
        while interrupts and self.own.random() < 0.6:
            try:
                with interrupted_at_line(self.own.randrange(1, 60)):
                    return next(stream)
            except KeyboardInterrupt:
                pass
        return next(stream)


def is_right(array, whole, *, collective=True):
    """Every host must call it at the same step, or the collective hangs or mixes steps."""
    whole = np.asarray(whole)
    if array.shape != whole.shape or array.dtype != jax.dtypes.canonicalize_dtype(whole.dtype):
        return False
    expected = whole.astype(np.int32).ravel() @ np.arange(1, 1 + whole.size)
    summed = not collective or int(_weighted_sum(array)) == expected
    return summed and all(np.array_equal(s.data, whole[s.index]) for s in array.addressable_shards)


def outcome(error, expected, steps, allowed_steps, *, faulty):
    """What to call a run whose batches were right, and that `error` ended after `steps`."""
    if isinstance(error, expected) and steps in allowed_steps:
        return AS_EXPECTED
    if isinstance(error, hg.HostTimeoutError):
        return f"hang: {error}"
    if faulty and steps > max(allowed_steps):
        return f"missed: {steps} steps, where the fault allows {max(allowed_steps)}"
    return f"{'wrong error' if faulty else 'false alarm'}: after {steps} steps, {error!r}"
