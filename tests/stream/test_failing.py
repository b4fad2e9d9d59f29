"""Hosts that raise, and hosts that start again, with no launcher to step in."""

import re
import socket

import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import eventually, make_mesh, outcome
from tests.real_hosts import Cluster

TRAINS = """
    stream = hg.GlobalIterator(batches(), mesh=mesh)
    with hg.fail_together():
        for step, batch in enumerate(stream):
            if (step, me) == (3, {victim}):
                time.sleep(0.5)  # so that the others are in the collective
                try:
                    {fault}
                finally:
                    print("cleaned up")
            float(batch.sum())
"""


@pytest.mark.parametrize(
    ("victim", "fault", "code", "cause"),
    [
        (0, 'raise ValueError("the loss is NaN")', 1, "ValueError: the loss is NaN"),
        (2, 'raise ValueError("the loss is NaN")', 1, "ValueError: the loss is NaN"),
        (1, "sys.exit(7)", 7, "SystemExit: 7"),
    ],
)
def test_one_hosts_exception_ends_all_with_its_cause(tmp_path, victim, fault, code, cause):
    with Cluster(tmp_path, TRAINS.format(victim=victim, fault=fault), hosts=3) as cluster:
        assert cluster.codes() == [code] * 3  # and so not after JAX's 300 s
        for log in cluster.logs():
            assert f"host {victim} (machine-{victim}) failed" in log
            assert cause in log
            assert "Traceback" in log
        assert "cleaned up" in cluster.logs()[victim]


def test_a_host_that_has_left_the_block_still_hears_of_a_failure(tmp_path):
    with Cluster(
        tmp_path,
        """
        with hg.fail_together():
            pass
        with hg.fail_together(), hg.fail_together():
            time.sleep(me)
            assert not me, "the last step"
        """,
    ) as cluster:
        assert cluster.codes() == [1, 1]
        assert cluster.logs()[0].count("AssertionError: the last step") == 1


@pytest.mark.parametrize("ending", ["sys.exit(0)", "pass"])
def test_a_healthy_job_makes_no_calls_while_it_runs_and_ends_cleanly(tmp_path, ending):
    with Cluster(
        tmp_path,
        f"""
        from hostglobal.stream.agreement import store
        calls, call = [], store._call
        store._call = lambda *args, **options: calls.append(args) or call(*args, **options)
        with hg.fail_together():
            time.sleep(0.5)
            calls.clear()
            time.sleep(1 + me)
            print("calls:", len(calls))
            {ending}
        jax.distributed.shutdown()
        """,
    ) as cluster:
        assert cluster.codes() == [0, 0]
        assert [log.splitlines()[-1] for log in cluster.logs()] == ["calls: 0"] * 2


def test_with_one_host_an_exception_is_only_an_exception():
    with pytest.raises(KeyError), hg.fail_together():
        raise KeyError


RECOVERS = """
    loader = hg.Loader(np.arange(100), batch_size=2, mesh=mesh, timeout=200)
    checkpoint = loader.get_state() | {"position": 10}

    def rows(steps):
        return [int(hg.global_to_host_array(next(loader))[0]) for _ in range(steps)]

    if not restarted:
        print("before", rows(8))
        if me:
            os._exit(9)
        try:
            rows(20)
        except hg.HostFailedError as error:
            print("raised:", error)
        if {anew}:
            loader = hg.Loader(np.arange(100), batch_size=2, mesh=mesh, timeout=200)
    loader.set_state(checkpoint)
    print("after", rows(3), flush=True)
    time.sleep(2)
    os._exit(0)
"""


@pytest.mark.parametrize("anew", [False, True])
def test_a_restarted_host_replays_nothing_and_all_go_on_from_a_checkpoint(tmp_path, anew):
    with Cluster(tmp_path, RECOVERS.replace("{anew}", str(anew)), recoverable=True) as cluster:
        assert cluster.processes[1].wait(60) == 9
        cluster.restart(1)
        eventually(
            lambda: all(re.search(r"after \[.*]", log) for log in cluster.logs()), seconds=90
        )
        survivor, restarted = cluster.logs()
    assert "raised: host 1 has restarted" in survivor
    assert "host 1 (machine-1)" in survivor
    assert "after [10, 12, 14]" in survivor
    assert "after [11, 13, 15]" in restarted


def test_errors_name_the_machines_of_the_hosts_that_they_name(run_hosts, tmp_path):
    timed_out = tmp_path / "timed out"

    def host():
        me = jax.process_index()
        unlike = outcome(hg.GlobalIterator([np.ones((1, 1 + me))], mesh=make_mesh()).__next__)

        def late_on_host_1():
            if me == 1:
                eventually(timed_out.exists)
            yield [1]

        stream = hg.GlobalIterator(late_on_host_1(), mesh=make_mesh(), timeout=0.5, prefetch=0)
        late = outcome(stream.__next__)
        timed_out.touch()

        reduced = outcome(lambda: hg.all_reduce(np.ones(1 + me), mesh=make_mesh()))
        return [str(error) for error in (unlike, late, reduced)]

    for unlike, late, reduced in run_hosts(host):
        both = f"Machines: host 0 ({socket.gethostname()}), host 1 ({socket.gethostname()})."
        assert unlike.endswith(both)
        assert reduced.endswith(both)
        assert late.endswith(f"Machines: host 1 ({socket.gethostname()}).")
