"""Real hosts whose coordinator is not host 0, as on a TPU pod."""

import re

from tests.helpers import eventually
from tests.real_hosts import Cluster


def test_the_coordinator_exits_last_whichever_host_it_is(tmp_path):
    """Host 0 is held up as it exits, for less than the coordinator's delay."""
    body = """
        from hostglobal.stream import failing

        failing._COORDINATOR_DELAY = 2.0
        real_exit = os._exit

        def exit(code):
            time.sleep(0.5 * me)
            print("exits at", time.monotonic())
            real_exit(code)

        os._exit = exit
        with hg.fail_together():
            assert me == 0, "the loss is NaN"
            time.sleep(60)
    """
    with Cluster(tmp_path, body, shift=1) as cluster:
        assert cluster.codes() == [1, 1]
        logs = cluster.logs()
        assert all("host 0 (machine-1) failed" in log for log in logs)
        coordinator, other = (float(re.search(r"exits at (\S+)", log)[1]) for log in logs)
        assert coordinator > other


def test_a_frozen_coordinator_is_named_by_its_own_number(tmp_path):
    body = """
        from hostglobal.stream import waiting
        from hostglobal.stream.agreement import store

        waiting._COORDINATOR_GRACE = 0.2
        print("at first:", store.name_coordinator())
        time.sleep(0.3 * (me == 0))  # so that the other signs in before it
        stream = hg.GlobalIterator(batches(), mesh=mesh, timeout=20)
        for step in range(40):
            next(stream)
        stream.close()

        # Once host 0 is done with that stream, it freezes the coordinator.
        store.put(f"pids/{me}", str(os.getpid()))
        if me == 0:
            time.sleep(60)
        coordinator = int(store.wait("pids/0", 60))
        stream = hg.GlobalIterator(batches(), mesh=mesh, timeout=1)
        os.kill(coordinator, signal.SIGSTOP)
        try:
            next(stream)
        except hg.HostTimeoutError as error:
            print("raised:", error)
    """
    with Cluster(tmp_path, body, shift=1) as cluster:
        eventually(lambda: "raised:" in cluster.logs()[1], seconds=60)
        assert "at first: the coordinator at 127.0.0.1:" in cluster.logs()[1]
        assert "the coordinator on host 1 has not answered" in cluster.logs()[1]
