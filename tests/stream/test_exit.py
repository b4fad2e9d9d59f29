"""How processes end. These hosts call `jax.distributed.initialize` themselves, with no launcher."""

import signal

import pytest

from tests.helpers import eventually
from tests.real_hosts import Cluster


def endings(cluster):
    """Each host's exit code and last line. A crash or an abort would change both."""
    return list(zip(cluster.codes(), [log.splitlines()[-1] for log in cluster.logs()]))


def test_a_loop_body_that_raises_ends_the_process_with_its_traceback(tmp_path):
    with Cluster(
        tmp_path,
        """
        stream = hg.GlobalIterator(batches(), mesh=mesh)
        for step, batch in enumerate(stream):
            assert step < 1, "the loss is NaN"
    """,
    ) as hosts:
        assert endings(hosts) == [(1, "AssertionError: the loss is NaN")] * 2


def test_host_0_keeps_the_coordinator_until_a_slow_host_has_raised(tmp_path):
    with Cluster(
        tmp_path,
        """
        stream = hg.GlobalIterator([np.ones(2), np.ones(2 + me)], mesh=mesh)
        try:
            for batch in stream:
                time.sleep(3 * me)
        except hg.HostMismatchError:
            sys.exit("saw the mismatch")
    """,
    ) as hosts:
        assert endings(hosts) == [(1, "saw the mismatch")] * 2


@pytest.mark.parametrize("ending", ["", "jax.distributed.shutdown()"])
def test_exit_is_clean_with_no_close_and_a_loader_stuck_for_ever(tmp_path, ending):
    with Cluster(
        tmp_path,
        f"""
        stream = hg.GlobalIterator(batches(stuck_at=2 if me else None), mesh=mesh)
        unused = hg.GlobalIterator(batches(), mesh=mesh)
        next(stream), next(stream)
        {ending}
        print("done")
    """,
    ) as hosts:
        assert endings(hosts) == [(0, "done")] * 2


@pytest.mark.parametrize("prefetch", [0, 2])
def test_ctrl_c_ends_a_wait_and_the_stuck_peer_hears_of_it(tmp_path, prefetch):
    with Cluster(
        tmp_path,
        f"""
        stream = hg.GlobalIterator(batches(1 if me else None), mesh=mesh, prefetch=me or {prefetch})
        next(stream)
        threading.Timer(1, print, ["waiting"]).start()
        next(stream)
    """,
    ) as hosts:
        eventually(lambda: "waiting" in hosts.logs()[0], seconds=60)
        hosts.processes[0].send_signal(signal.SIGINT)
        interrupted, (code, line) = endings(hosts)
    assert interrupted == (-signal.SIGINT, "KeyboardInterrupt")
    assert code == 1
    assert "HostFailedError: host 0 closed this iterator" in line
