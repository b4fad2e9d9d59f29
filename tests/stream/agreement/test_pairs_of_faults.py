"""Hosts stay in step, and keep comparing, after something else has gone wrong."""

import contextlib
import os
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.stream.agreement import member
from tests.helpers import drain, interrupted_at_line, make_mesh, outcome, whole_of


def wrap(batches, **options):
    return hg.GlobalIterator(batches, **{"mesh": make_mesh(), "timeout": 20} | options)


def dropping(short, drifts_from, count, unsharded=False):
    """Host 0 is short at the reads in `short`, and host 1's copy of `w` drifts."""
    me = jax.process_index()
    batches = (
        {
            "x": np.arange(1 if me == 0 and short(i) else 2) + 10 * i + 5 * me * (not unsharded),
            "w": i + me * (i >= drifts_from),
        }
        for i in range(count)
    )
    options = {"partition": {"x": "full", "w": "replicated"}, "batch_size": 4, "remainder": "drop"}
    steps, error = drain(wrap(batches, **options), len)
    return len(steps), type(error), str(error)


def test_replicas_are_still_compared_after_a_step_is_dropped(run_hosts):
    for steps, kind, text in run_hosts(lambda: dropping(lambda i: i == 3, 10, 300)):
        assert (steps, kind) == (15, hg.HostMismatchError)  # read 16 is the next to be sampled
        assert 'batch["w"]' in text


def test_short_steps_in_time_with_the_samples_hide_nothing(run_hosts):
    for steps, kind, _ in run_hosts(lambda: dropping(lambda i: i % 64 == 0, 40, 300)):
        assert (steps, kind) == (64 + 33 - 2, hg.HostMismatchError)


def test_unsharded_data_is_found_though_an_opening_step_is_dropped(run_hosts):
    for steps, _, text in run_hosts(lambda: dropping(lambda i: i == 1, 99, 30, unsharded=True)):
        assert steps == 15
        assert "the data was not sharded" in text


def test_hosts_still_pair_after_one_has_retried_a_restore(run_hosts):
    class Flaky:
        def __init__(self, failures):
            self.read = 0
            self.failures = failures

        def __iter__(self):
            return self

        def __next__(self):
            self.read += 1
            return np.array([10 * self.read + jax.process_index()])

        def get_state(self):
            return self.read

        def set_state(self, state):
            self.read = state
            if self.failures:
                self.failures -= 1
                self.read = -5  # a failed restore leaves it nowhere
                raise OSError("try again")

    def host():
        retried = wrap(Flaky(2 * jax.process_index()))
        given_up = wrap(Flaky(jax.process_index()))
        next(retried), next(given_up)
        state = retried.get_state()
        while outcome(lambda: retried.set_state(state)):
            pass
        outcome(lambda: given_up.set_state(state))
        return whole_of(next(retried)).tolist(), outcome(given_up.__next__)

    (batch, elsewhere), (same, there) = run_hosts(host)
    assert batch == same == [20, 21]
    assert (type(elsewhere), type(there)) == (hg.HostFailedError, hg.StateError)
    assert "Call set_state again" in str(elsewhere)


def test_ctrl_c_at_any_line_of_next_loses_no_batch(run_hosts):
    def host():
        loader = hg.Loader(np.arange(200), batch_size=2, mesh=make_mesh(), timeout=20)
        seen = []
        for line in range(1, 101):
            try:
                with interrupted_at_line(line * jax.process_index() or -1):
                    batch = next(loader)
            except KeyboardInterrupt:
                assert loader.get_state()["position"] == len(seen)
                batch = next(loader)
            seen += whole_of(batch).tolist()
        return seen

    assert run_hosts(host, timeout=60) == [list(range(200))] * 2


def test_with_no_thread_ctrl_c_loses_no_batch_unless_it_ends_the_stream():
    ended = set()
    for line in range(1, 400, 3):
        loader = hg.Loader(np.arange(6), batch_size=2, mesh=make_mesh(data=2), prefetch=0)
        seen = next(loader).tolist()
        with contextlib.suppress(KeyboardInterrupt), interrupted_at_line(line):
            seen += next(loader).tolist()
        rest, error = drain(loader, lambda batch: batch.tolist())
        ended.add(type(error))
        assert seen + sum(rest, []) == list(range(6)) if error is None else not rest  # noqa: RUF017
    assert ended == {type(None), hg.StateError}


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_forked_child_can_neither_end_nor_read_its_parents_loader(run_hosts, prefetch):
    def host():
        options = {"batch_size": 2, "mesh": make_mesh(), "prefetch": prefetch, "timeout": 10}
        loader = hg.Loader(np.arange(8), **options)
        codes = []
        next(loader)
        for reads in (False, True):
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if not child:
                error = outcome(loader.__next__) if reads else loader.__del__() or loader.close()
                os._exit(7 if isinstance(error, hg.StateError) and "fork" in str(error) else 0)
            codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return codes, [whole_of(batch).tolist() for batch in loader]

    assert run_hosts(host, timeout=40) == [([0, 7], [[2, 3], [4, 5], [6, 7]])] * 2


@jax.tree_util.register_pytree_node_class
class Sized:
    def __init__(self, x):
        self.x = x
        self.rows = x.shape[0]

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_pytree_class_that_reads_shapes_can_be_padded_and_compared(run_hosts):
    def host():
        me = jax.process_index()
        options = {"batch_size": 4, "remainder": "pad", "with_valid": True}
        padded = [b.rows for b, _ in wrap([Sized(np.ones(2))] * me, **options)]
        return padded, outcome(wrap([Sized(np.ones((2, 1 + me)))]).__next__)

    for padded, error in run_hosts(host):
        assert (padded, type(error)) == ([4], hg.HostMismatchError)
        assert "coordinator" not in str(error)


def test_a_fault_of_ours_reaches_every_host_as_itself(run_hosts):
    def host():
        with mock.patch.object(member, "judge", lambda *_: 1 / 0):
            return outcome(wrap([np.ones(2)]).__next__)

    errors = run_hosts(host)
    assert {type(error) for error in errors} == {hg.HostFailedError, ZeroDivisionError}
    assert all("by zero" in str(error) and "coordinator" not in str(error) for error in errors)


def test_what_stays_on_the_host_may_be_null_on_one_host_alone(run_hosts):
    def host():
        me = jax.process_index()
        batch = {"x": np.full(2, me), "meta": {"id": ["a", "b"]} if me else None}
        return next(wrap([batch], partition={"x": "full", "meta": "host"}))["meta"]

    assert run_hosts(host) == [None, {"id": hg.OnHost(["a", "b"])}]
