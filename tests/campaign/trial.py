"""What every run has: a seed, a mesh, jitter, interrupts, and a check on each batch.

Hosts never tell each other what a run is to be. Each works it out from the seed, by the same draws
from `Trial.shared`. So every host must make those draws, in one order, even if it has no part in
the run. Adding a draw changes what every seed means.
"""

import functools
import random
import time
from typing import NamedTuple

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


class Errors(NamedTuple):
    """What a fault must raise on the host that has it, and on the others."""

    victim: type
    others: type

    def on(self, is_victim):
        return self.victim if is_victim else self.others


MISMATCH = Errors(hg.HostMismatchError, hg.HostMismatchError)
TIMEOUT = Errors(hg.HostTimeoutError, hg.HostTimeoutError)


def victim_raises(error_type):
    """The errors of a fault that one host meets, and tells the others of."""
    return Errors(victim=error_type, others=hg.HostFailedError)


def hosts_in(layout):
    return [host for row in layout for host in row]


def shard_of(host, layout):
    """Which shard of the rows a host holds."""
    return next(shard for shard, row in enumerate(layout) if host in row)


def choose_layout(rng, *, has_fault):
    """Any layout. A fault needs peers to notice it, so only a healthy host may be alone."""
    return rng.choice(LAYOUTS if has_fault else [*LAYOUTS, ALONE])


@functools.cache
def _mesh(layout):
    return jax.sharding.Mesh(np.array(jax.devices())[np.array(layout)], ("data", "model"))


@jax.jit
def _weighted_sum(x):
    """A sum that changes if values change places. It takes a collective."""
    return jnp.sum(x.astype(jnp.int32) * jnp.arange(1, 1 + x.size).reshape(x.shape))


class Trial:
    """One run, as one host sees it.

    Attributes:
      me: This host.
      shared: A generator that draws the same on every host.
      own: One that does not.
      traits: What the run has had, for the report to count.
      endings: A pair `(phase, steps)` for each stream that this host has finished.
    """

    def __init__(self, seed, folder):
        self.seed = seed
        self.folder = folder
        self.me = jax.process_index()
        self.shared = random.Random(seed)
        self.own = random.Random(f"{seed}/{self.me}")
        self.traits = set()
        self.endings = []
        self._meetings = 0

    def has(self, trait, chance):
        """Draws whether this run has a trait, which is then counted."""
        has_it = self.shared.random() < chance
        if has_it:
            self.traits.add(trait)
        return has_it

    def pick(self, name, choices):
        """Draws one of some choices, which is then counted as a trait."""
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
        """Now and then sleeps a little, so that hosts and threads meet in many orders."""
        time.sleep(self.own.choice([0] * 12 + [0.0005, 0.001, 0.002, 0.01]))

    def next(self, stream, *, interrupts=False):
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
    """Whether a global array equals `whole`, on each device here and through a collective.

    Every host must call it at the same step, or the collective hangs or mixes steps.
    """
    whole = np.asarray(whole)
    if array.shape != whole.shape or array.dtype != jax.dtypes.canonicalize_dtype(whole.dtype):
        return False
    if collective:
        expected = whole.astype(np.int32).ravel() @ np.arange(1, 1 + whole.size)
        if int(_weighted_sum(array)) != expected:
            return False
    return all(np.array_equal(shard.data, whole[shard.index]) for shard in array.addressable_shards)


def worst_of(outcomes):
    """The first outcome that is not as expected, if there is one."""
    for text in outcomes:
        if text != AS_EXPECTED:
            return text
    return AS_EXPECTED


def outcome(error, expected, steps, allowed_steps, *, faulty):
    """What to call a run whose batches were right, and that `error` ended after `steps`."""
    if isinstance(error, expected) and steps in allowed_steps:
        return AS_EXPECTED
    if isinstance(error, hg.HostTimeoutError):
        return f"hang: {error}"
    if faulty and steps > max(allowed_steps):
        return f"missed: {steps} steps, where the fault allows {max(allowed_steps)}"
    headline = "wrong error" if faulty else "false alarm"
    return f"{headline}: after {steps} steps, {error!r}"
