"""How processes end. These hosts call `jax.distributed.initialize` themselves, with no launcher."""

import contextlib
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

PREAMBLE = """
import itertools, signal, sys, threading, time
import jax, numpy as np
import hostglobal as hg

signal.signal(signal.SIGINT, signal.default_int_handler)
address, me = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 1)
hg._jax.keep_cpu_collectives_on_loopback()
jax.distributed.initialize(
    address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))

def batches(stuck_at=None):
    for i in itertools.count():
        if i == stuck_at:
            threading.Event().wait()
        yield np.ones((2, 1024), np.int32)
"""


@contextlib.contextmanager
def two_hosts(body):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = PREAMBLE + textwrap.dedent(body)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [
        subprocess.Popen([sys.executable, "-uc", script, address, str(i)], **options)
        for i in (0, 1)
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def endings(hosts):
    """Each host's exit code and last line. A crash or an abort would change both."""
    outputs = [host.communicate(timeout=60)[0] for host in hosts]
    return [(host.returncode, text.strip().splitlines()[-1]) for host, text in zip(hosts, outputs)]


def test_a_loop_body_that_raises_ends_the_process_with_its_traceback():
    with two_hosts("""
        stream = hg.GlobalIterator(batches(), mesh=mesh)
        for step, batch in enumerate(stream):
            assert step < 1, "the loss is NaN"
    """) as hosts:
        assert endings(hosts) == [(1, "AssertionError: the loss is NaN")] * 2


def test_host_0_keeps_the_coordinator_until_a_slow_host_has_raised():
    with two_hosts("""
        stream = hg.GlobalIterator([np.ones(2), np.ones(2 + me)], mesh=mesh)
        try:
            for batch in stream:
                time.sleep(3 * me)
        except hg.HostMismatchError:
            sys.exit("saw the mismatch")
    """) as hosts:
        assert endings(hosts) == [(1, "saw the mismatch")] * 2


@pytest.mark.parametrize("ending", ["", "jax.distributed.shutdown()"])
def test_exit_is_clean_with_no_close_and_a_loader_stuck_for_ever(ending):
    with two_hosts(f"""
        stream = hg.GlobalIterator(batches(stuck_at=2 if me else None), mesh=mesh)
        unused = hg.GlobalIterator(batches(), mesh=mesh)
        next(stream), next(stream)
        {ending}
        print("done")
    """) as hosts:
        assert endings(hosts) == [(0, "done")] * 2


@pytest.mark.parametrize("prefetch", [0, 2])
def test_ctrl_c_ends_a_wait_and_the_stuck_peer_hears_of_it(prefetch):
    with two_hosts(f"""
        stream = hg.GlobalIterator(batches(1 if me else None), mesh=mesh, prefetch=me or {prefetch})
        next(stream)
        threading.Timer(1, print, ["waiting"]).start()
        next(stream)
    """) as hosts:
        while "waiting" not in hosts[0].stdout.readline():
            assert hosts[0].poll() is None
        hosts[0].send_signal(signal.SIGINT)
        interrupted, (code, line) = endings(hosts)
    assert interrupted == (-signal.SIGINT, "KeyboardInterrupt")
    assert code == 1
    assert "HostFailedError: host 0 closed this iterator" in line
