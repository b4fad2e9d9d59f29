"""Real hosts that do not make the same change."""

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.base._jax import coordinator_client
from tests.helpers import eventually, make_mesh, outcome, whole_of


def load(**options):
    mix = hg.Mix({"web": np.arange(100), "code": 100 + np.arange(100)})
    return hg.Loader(mix, batch_size=4, epochs=None, mesh=make_mesh(), with_valid=True, **options)


def test_hosts_that_differ_all_raise_and_go_on_unchanged(run_hosts):
    def host():
        me = jax.process_index()
        loader = load()
        next(loader)
        calls = [
            lambda: loader.set_weights({"web": 1 + me, "code": 1}),
            lambda: loader.skip(1 + me),
            lambda: loader.exclude({"part": "web", "file": None, "record": 2 + me}),
            lambda: loader.skip(1) if me else loader.set_weights({"web": 1}),
            lambda: loader.set_weights({"wbe" if me else "web": 1}),
        ]
        errors = [outcome(call) for call in calls]
        rows = whole_of(next(loader)[0]).tolist()
        return [f"{type(error).__name__}: {error}" for error in errors], rows, loader.get_state()

    results = run_hosts(host)
    for errors, rows, state in results:
        assert all(error.startswith("HostMismatchError") for error in errors[:4])
        assert "skip(1) before step 1" in errors[1] and "skip(2) before step 1" in errors[1]
        assert "wbe" in errors[4]
        assert rows == [102, 2, 103, 3]
        assert "steered" not in state["fingerprint"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_host_that_omits_a_call_is_named_and_nobody_hangs(prefetch):
    def host():
        loader = load(timeout=2 + 8 * jax.process_index(), prefetch=prefetch)
        next(loader)
        if jax.process_index() == 0:
            error = outcome(lambda: loader.skip(1))
        else:
            error = outcome(lambda: [next(loader) for _ in range(50)])
        return type(error).__name__, str(error)

    (kind, message), (other_kind, _) = hg.testing.run_hosts(host)  # its meeting leaves keys
    assert kind == "HostTimeoutError" and "host 1" in message
    assert other_kind in ("HostFailedError", "HostMismatchError")


def test_hosts_that_restore_other_changes_stop_at_the_first_step(run_hosts):
    def state_with(weights):
        with load() as loader:
            loader.set_weights(weights)
            return loader.get_state()

    def host():
        states = [state_with({"web": 1}), state_with({"code": 1})]
        loader = load()
        loader.set_state(states[jax.process_index()])
        return str(outcome(lambda: next(loader)))

    assert all("changes made to the running loader" in error for error in run_hosts(host))


def test_hosts_roll_back_with_their_exclusions_and_stop_if_one_has_none(run_hosts):
    def host():
        loader = load()
        state = loader.get_state()
        next(loader)
        loader.exclude({"part": "web", "file": None, "record": 1})
        loader.set_state(state)
        _, valid = next(loader)

        # Host 1 is as one that has restarted.
        other = load(name="other")
        if jax.process_index() == 0:
            other.set_state(loader.get_state())
        other.set_state(state)
        return whole_of(valid).tolist(), str(outcome(lambda: next(other)))

    for valid, error in run_hosts(host):
        assert valid == [True, True, True, False]
        assert "1 excluded record(s)" in error and "make a new one on every host" in error


def test_changes_leave_no_keys_behind():
    def host():
        with load() as loader:
            outcome(lambda: loader.skip(jax.process_index()))
            for step in range(6):
                loader.set_weights({"web": 1 + step, "code": 1})
                if step % 2:
                    next(loader)
        eventually(lambda: not coordinator_client().key_value_dir_get("hostglobal"))
        return loader.step

    assert hg.testing.run_hosts(host) == [3, 3]
