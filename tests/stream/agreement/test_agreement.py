"""Real hosts that disagree, run short, fail or are late."""

import collections
import contextlib
import dataclasses
import gc
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.multihost_utils import sync_global_devices

import hostglobal as hg
from hostglobal.base import _jax
from hostglobal.stream import waiting
from hostglobal.stream.agreement import store
from hostglobal.stream.agreement.member import Member
from tests.helpers import drain, eventually, logged, make_mesh, outcome, whole_of

Pair = collections.namedtuple("Pair", "x y")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    pair: Pair
    task: str = dataclasses.field(metadata={"static": True})


def own(step, rows=4):
    """A batch that no other host or step has."""
    values = np.arange(rows * 3, dtype=np.int32).reshape(rows, 3)
    return {"x": values + 100 * step + 1000 * jax.process_index()}


def wrap(batches, **options):
    return hg.GlobalIterator(batches, **{"mesh": make_mesh(), "timeout": 60} | options)


def total(batch):
    return int(jax.jit(jnp.sum)(batch["x"]))


def valid_rows(step):
    batch, valid = step
    assert valid.sharding == jax.NamedSharding(batch.sharding.mesh, jax.P(batch.sharding.spec[0]))
    values = whole_of(batch)
    valid = whole_of(valid)
    assert not values[~valid].any()
    return values[valid].tolist()


def dealt(records, size, partition="full", mesh=None):
    """This host's batches of the numbers from 1 to `records`, for a global batch of `size`."""
    shard = hg.host_shard(partition=partition, mesh=mesh or make_mesh())
    host_records = np.arange(1, records + 1)[shard.index :: shard.count]
    rows = shard.batch_size(size)
    return [host_records[start : start + rows] for start in range(0, len(host_records), rows)]


class Clock:
    """Stands in for the module `time`. It runs as usual, but can also skip ahead."""

    def __init__(self):
        self.skipped = 0

    def monotonic(self):
        return time.monotonic() + self.skipped

    def __getattr__(self, name):
        return getattr(time, name)


@contextlib.contextmanager
def skipping_clock():
    """The clock of the streams that are made in the block, so that long timeouts take no time."""
    clock = Clock()
    with (
        mock.patch.object(waiting, "time", clock),
        # A skip must not look like a coordinator that has stopped answering.
        mock.patch.object(waiting, "_COORDINATOR_GRACE", 1e6),
    ):
        yield clock


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize(
    ("spoil", "theirs", "fix"),
    [
        (lambda x: {"x": x[:2]}, "int32[2, 3]", 'remainder="drop"'),
        (lambda x: {"x": x[:3]}, "int32[3, 3]", 'remainder="drop"'),
        (lambda x: {"x": np.tile(x, 2)}, "int32[4, 6]", "same shape"),
        (lambda x: {"x": x.astype(np.float32)}, "float32[4, 3]", "same dtype"),
        (lambda x: {"x": x.astype("U3")}, "<U3[4, 3]", "same dtype"),
        (lambda x: {"y": x}, 'batch["x"] missing, batch["y"] int32[4, 3]', "same keys"),
        (lambda x: {"x": x, "y": x}, 'batch["y"] int32[4, 3]', "same keys"),
    ],
)
def test_a_batch_that_differs_raises_on_every_host_at_its_step(
    run_hosts, prefetch, spoil, theirs, fix
):
    def host():
        odd = jax.process_index() == 1
        batches = [spoil(own(i)["x"]) if odd and i == 4 else own(i) for i in range(7)]
        return drain(wrap(batches, prefetch=prefetch), total)

    for sums, error in run_hosts(host, hosts=2, devices=2):
        assert sums == [132 + 12000 + 2400 * i for i in range(4)]
        assert isinstance(error, hg.HostMismatchError)
        heading, first, second, advice, *_ = str(error).splitlines()
        assert heading.startswith("at step 4, hosts disagree")
        assert first.startswith("  host 0")
        assert second.split(maxsplit=2) == ["host", "1", theirs]
        assert fix in advice


def test_shapes_may_change_if_all_hosts_agree_and_host_leaves_are_not_compared(run_hosts):
    def host():
        ids = ["a"] * (1 + jax.process_index())
        batches = [own(i, rows) | {"id": ids} for i, rows in enumerate([2, 6, 2, 0, 4])]
        return [b["x"].shape[0] for b in wrap(batches, partition={"x": "full", "id": "host"})]

    assert run_hosts(host, hosts=2, devices=2) == [[4, 12, 4, 0, 8]] * 2


def test_ten_records_padded_are_three_steps_of_one_shape(run_hosts):
    def host():
        options = {"batch_size": 4, "remainder": "pad", "with_valid": True}
        streams = (
            wrap(dealt(10, 4), **options),
            hg.Loader(np.arange(1, 11), mesh=make_mesh(), **options),
        )
        return [[(step[0].shape, valid_rows(step)) for step in stream] for stream in streams]

    for wrapped, loaded in run_hosts(host, hosts=2, devices=2):
        assert wrapped == [((4,), [1, 3, 2, 4]), ((4,), [5, 7, 6, 8]), ((4,), [9, 10])]
        assert loaded == [((4,), [1, 2, 3, 4]), ((4,), [5, 6, 7, 8]), ((4,), [9, 10])]


def test_replicated_values_that_differ_are_found_but_nans_are_equal(run_hosts):
    def host():
        me = jax.process_index()
        nans = np.uint32([0x7FC00000 + me, 0x80000000 * me]).view(np.float32)
        batches = [{"w": nans}, {"w": nans.astype(jnp.bfloat16)}, {"w": np.full(2, me)}]
        return drain(wrap(batches, partition="replicated"), lambda _: None)

    for steps, error in run_hosts(host, hosts=2):
        assert (len(steps), type(error)) == (2, hg.HostMismatchError)
        assert 'batch["w"]' in str(error)
        assert "host_shard" in str(error)


@pytest.mark.parametrize(
    ("check", "steps"), [("all", 5), ("sampled", 8), ("shapes", 10), ("none", 10)]
)
def test_check_sets_how_soon_replicas_that_drift_are_found(run_hosts, check, steps):
    def host():
        batches = [np.arange(2) + (i >= 5) * jax.process_index() for i in range(10)]
        seen, error = drain(wrap(batches, partition="replicated", check=check), lambda _: None)
        return len(seen), isinstance(error, hg.HostMismatchError)

    assert run_hosts(host, hosts=2) == [(steps, steps < 10)] * 2


def test_data_that_was_not_sharded_is_found_and_the_advice_works(run_hosts):
    def host():
        everything = np.arange(16).reshape(8, 2)
        cases = [
            wrap(everything),
            wrap(everything, allow="equal-leaves"),
            wrap(np.ones((8, 2))),
            wrap([*everything[:2], own(0, 1)["x"][0, :2]]),
            wrap(dealt(16, 4)),
        ]
        return [drain(batches, lambda _: None) for batches in cases]

    for (steps, error), *fine in run_hosts(host, hosts=2):
        assert (len(steps), type(error)) == (2, hg.HostMismatchError)
        assert "the data was not sharded" in str(error)
        assert [(len(steps), error) for steps, error in fine] == [
            (8, None),
            (8, None),
            (3, None),
            (4, None),
        ]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_five_records_under_each_remainder(run_hosts, prefetch):
    def host():
        options = {"batch_size": 4, "with_valid": True, "prefetch": prefetch}
        modes = ("error", "drop", "pad")
        return [drain(wrap(dealt(5, 4), remainder=mode, **options), valid_rows) for mode in modes]

    for (steps, error), dropped, padded in run_hosts(host, hosts=2):
        assert (steps, type(error)) == ([[1, 3, 2, 4]], hg.HostMismatchError)
        assert str(error).startswith("at step 1, hosts disagree on the end")
        assert dropped == ([[1, 3, 2, 4]], None)
        assert padded == ([[1, 3, 2, 4], [5]], None)


def test_drop_skips_a_step_in_which_any_host_is_short(run_hosts):
    def host():
        sizes = [[2, 1, 2, 2, 2], [2, 2, 0, 2]][jax.process_index()]
        batches = wrap([np.full(n, i) for i, n in enumerate(sizes)], batch_size=4, remainder="drop")
        return [whole_of(batch).tolist() for batch in batches]

    assert run_hosts(host, hosts=2) == [[[0, 0, 0, 0], [3, 3, 3, 3]]] * 2


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("empty", [0, 1])
def test_a_host_with_no_batches_learns_the_tree_and_shapes_from_a_peer(run_hosts, empty, prefetch):
    def host():
        batches = [
            {"b": Batch(Pair(np.full((n, n), n), None), "t"), "id": ["x"] * n} for n in (2, 1)
        ]
        stream = wrap(
            [] if jax.process_index() == empty else batches,
            partition={"b": "full", "id": "host"},
            batch_size=4,
            remainder="pad",
            with_valid=True,
            prefetch=prefetch,
        )
        assert stream.element_spec[0]["b"].pair.x.shape == (4, 2)
        sync_global_devices("as when a model is built from the spec")
        return [(valid_rows((b["b"].pair.x, v)), b["b"].task, b["id"].value) for b, v in stream]

    found = run_hosts(host, hosts=2)
    assert found[empty] == [([[2, 2], [2, 2]], "t", []), ([[1]], "t", [])]
    assert found[1 - empty] == [([[2, 2], [2, 2]], "t", ["x", "x"]), ([[1]], "t", ["x"])]


def test_a_tree_that_an_empty_host_cannot_rebuild_raises_everywhere(run_hosts):
    def host():
        batches = [Batch(np.ones(2), task=frozenset("a"))] * jax.process_index()
        return drain(wrap(batches, batch_size=4, remainder="pad", with_valid=True))

    for steps, error in run_hosts(host, hosts=2):
        assert not steps
        assert "cannot rebuild a peer's" in str(error)


@pytest.mark.parametrize("prefetch", [0, 1, 8])
def test_a_loaders_exception_reaches_every_host_at_its_step(run_hosts, prefetch):
    def host():
        def batches():
            for i in range(6):
                if i == 3 and jax.process_index() == 1:
                    raise OSError("the disk is on fire")
                yield own(i)

        return drain(wrap(batches(), prefetch=prefetch), total)

    (steps, elsewhere), (same, there) = run_hosts(host, hosts=2)
    assert len(steps) == 3
    assert steps == same
    assert (type(there), type(elsewhere)) == (OSError, hg.HostFailedError)
    assert "host 1   OSError: the disk is on fire" in str(elsewhere)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_peer_that_closed_raises_instead_of_timing_out(run_hosts, prefetch):
    def host():
        with wrap(map(own, range(100)), prefetch=prefetch) as batches:
            if jax.process_index() == 1:
                return drain(batches, len)
            next(batches)

    _, (steps, error) = run_hosts(host, hosts=2)
    assert 1 <= len(steps) <= 1 + prefetch
    assert isinstance(error, hg.HostFailedError)
    assert "host 0 closed this iterator" in str(error)


def test_time_outside_next_does_not_count_towards_the_timeout(run_hosts):
    def host():
        unstuck = threading.Event()

        def batches():
            for step in range(3):
                if step == 1 and jax.process_index() == 1:
                    unstuck.wait()
                yield own(step)

        looks_at_clock = []
        real_waited = waiting.Patience.waited

        @property
        def waited(patience):
            looks_at_clock.append(patience)
            return real_waited.fget(patience)

        with skipping_clock() as clock, mock.patch.object(waiting.Patience, "waited", waited):
            stream = wrap(batches(), timeout=60)
            next(stream)

            # A long training step, in which both hosts have their chances to give up on step 1.
            clock.skipped += 1000
            looks_at_clock.clear()
            eventually(lambda: len(looks_at_clock) >= 3)
            sync_global_devices("both have looked")

            unstuck.set()
            return len(list(stream))

    assert run_hosts(host, hosts=2) == [2, 2]


def test_stats_name_the_slow_host(run_hosts, tmp_path):
    def host():
        real_add = store.add

        def add_and_tell(key, amount=1):
            count = real_add(key, amount)
            *_, round_number, name = key.split("/")
            if name == "count":
                (tmp_path / f"arrived in round {round_number}").touch()
            return count

        def batches():
            for step in range(20):
                # Host 1 makes each batch only once host 0 waits for it, so a round has one step.
                if jax.process_index() == 1:
                    eventually((tmp_path / f"arrived in round {step}").exists)
                yield own(step)

        with mock.patch.object(store, "add", add_and_tell):
            stream = wrap(batches())
            list(stream)
        return stream.stats.as_dict()["last_host"], "last to arrive: host 1" in str(stream.stats)

    assert run_hosts(host, hosts=2) == [(1, True)] * 2


def test_options_and_restored_steps_must_match(run_hosts):
    def host():
        import grain

        me = jax.process_index()
        checked = outcome(wrap([own(0)], check=["all", "shapes"][me]).__next__)
        restored = wrap(grain.MapDataset.range(8)[me::2].batch(1))
        if me:
            restored.set_state(restored.get_state() | {"step": 2})
        return str(checked), str(outcome(restored.__next__))

    for checked, restored in run_hosts(host, hosts=2):
        assert "disagree on the check" in checked
        assert "disagree on the step to start at" in restored


def test_an_iterator_that_one_host_cannot_make_fails_everywhere_and_the_next_pairs_rightly(
    run_hosts,
):
    class Unopenable:
        def __iter__(self):
            raise FileNotFoundError("shard 1")

    def host():
        first = outcome(lambda: list(wrap(Unopenable() if jax.process_index() else [own(0)])))
        return first, [total(batch) for batch in wrap([own(1)])]

    (elsewhere, sums), (there, same) = run_hosts(host, hosts=2)
    assert (type(elsewhere), type(there)) == (hg.HostFailedError, FileNotFoundError)
    assert "shard 1" in str(elsewhere)
    assert sums == same == [132 + 12000 + 2400]


def test_a_state_that_one_host_refuses_is_a_mismatch_and_one_that_all_refuse_changes_nothing(
    run_hosts,
):
    def host():
        loader = hg.Loader(np.arange(16), batch_size=2, mesh=make_mesh(), timeout=60)
        state = loader.get_state()
        next(loader)
        outcome(lambda: loader.set_state({}))
        second = whole_of(next(loader)).tolist()
        outcome(lambda: loader.set_state({} if jax.process_index() else state))
        return second, type(outcome(loader.__next__))

    assert run_hosts(host, hosts=2) == [([2, 3], hg.HostMismatchError)] * 2


def test_a_store_out_of_reach_is_an_error_and_the_advice_works(run_hosts):
    def host():
        # The previous test's threads may still be deleting its keys, and need the store for that.
        eventually(lambda: not any("hostglobal-agree" in t.name for t in threading.enumerate()))
        with mock.patch.object(_jax, "coordinator_client", lambda: None):
            return outcome(lambda: wrap([own(0)])), len(list(wrap([own(0)], check="none")))

    for error, steps in run_hosts(host, hosts=2):
        assert 'check="none"' in str(error)
        assert steps == 1


def test_iterators_made_and_abandoned_beside_collectives_leave_nothing(run_hosts):
    def host():
        def keys():
            return _jax.coordinator_client().key_value_dir_get("hostglobal")

        def threads():
            return [t for t in threading.enumerate() if t.name.startswith("hostglobal")]

        sums = []
        most_keys = 0
        with wrap(map(own, range(10**6)), name="train") as train:
            for i in range(200):
                sums.append(total(next(train)))
                if i % 4 == 0:
                    evaluation = wrap(map(own, range(9)), name="eval", prefetch=i % 3)
                    sums += [total(next(evaluation)) for _ in range(i % 5)]
                most_keys = max(most_keys, len(keys()))
        del evaluation
        gc.collect()
        eventually(lambda: not threads() and not keys())
        return sums, most_keys

    (first, most_keys), (second, _) = run_hosts(host, hosts=2)
    assert first == second
    assert len(first) == 300
    assert most_keys < 120


def test_data_split_by_process_index_is_found_where_hosts_are_replicas(run_hosts):
    def host():
        options = {"mesh": make_mesh(data=2, model=2), "partition": "batch"}
        right = dealt(12, 4, **options)
        wrong = [np.arange(2) + 2 * jax.process_index()]
        return drain(wrap(wrong, **options))[1], len(list(wrap(right, **options)))

    for error, steps in run_hosts(host, hosts=4):
        assert isinstance(error, hg.HostMismatchError)
        assert "host_shard" in str(error)
        assert steps == 3


@pytest.mark.parametrize("remainder", ["drop", "pad"])
@pytest.mark.parametrize("last", [[], [np.ones(1)]])
def test_replicas_of_different_lengths_raise_in_every_mode(run_hosts, remainder, last):
    def host():
        batches = [np.ones(2), *(last if jax.process_index() == 3 else [np.ones(2)])]
        options = {"batch_size": 4, "remainder": remainder, "with_valid": True}
        return drain(
            wrap(batches, mesh=make_mesh(data=2, model=2), partition="batch", **options), len
        )

    for steps, error in run_hosts(host, hosts=4):
        assert len(steps) == 1
        assert "replicas of the same rows" in str(error)


def test_padding_sees_each_row_once_however_uneven_the_hosts(run_hosts):
    sizes = [[2, 0, 1, 2, 2, 1], [], [1], [2, 2, 2]]

    def host():
        ids = iter(range(1 + 100 * jax.process_index(), 1000))
        batches = [np.fromiter(ids, int, n) for n in sizes[jax.process_index()]]
        stream = wrap(batches, batch_size=8, remainder="pad", with_valid=True)
        return sorted(row for step in stream for row in valid_rows(step))

    assert run_hosts(host, hosts=4) == [[*range(1, 9), 201, *range(301, 307)]] * 4


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_late_host_is_logged_and_named_on_every_host(run_hosts, tmp_path, prefetch):
    timeout = 600
    unstuck = tmp_path / "unstuck"

    def three_hosts_have(event):
        return len(list(tmp_path.glob(f"{event} *"))) == 3

    def host():
        me = jax.process_index()
        real_poll = Member.poll

        def batches():
            for step in range(4):
                if step == 2 and me == 2:
                    eventually(unstuck.exists, seconds=60)
                yield own(step)

        def poll_as_time_passes(member):
            """Once the other three wait for host 2, skips to the warning, and then to the end."""
            if member.arrived and member.step == 2:
                (tmp_path / f"waited {me}").touch()
                if lines:
                    (tmp_path / f"warned {me}").touch()
                if three_hosts_have("warned"):
                    clock.skipped += timeout
                elif three_hosts_have("waited") and not lines:
                    clock.skipped += waiting.WARN_AFTER
            return real_poll(member)

        with (
            skipping_clock() as clock,
            logged() as lines,
            mock.patch.object(Member, "poll", poll_as_time_passes),
        ):
            steps, error = drain(wrap(batches(), timeout=timeout, prefetch=prefetch), len)

        # With threads, host 2 hears of the timeout while it is still stuck. Without, it cannot.
        if me == 2 or prefetch == 0:
            unstuck.touch()
        return steps, error, lines

    results = run_hosts(host, hosts=4)
    for steps, error, _ in results:
        assert (len(steps), type(error)) == (2, hg.HostTimeoutError)
        assert str(error).startswith("at step 2, host 2 had no batch")
    for waiting_host in (0, 1, 3):
        _, _, lines = results[waiting_host]
        assert "s for host 2;" in lines[0]
