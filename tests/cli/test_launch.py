import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import jax
import psutil
import pytest

import hostglobal as hg
from hostglobal.testing.ports import reserved_port
from tests.helpers import COMMAND, command, eventually

WAITS = """
    import subprocess, sys, time
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
    print("ready")
    time.sleep(200)
"""


def script(folder, body):
    path = folder / "my script; $(x).py"
    path.write_text(textwrap.dedent(body))
    return path


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_script_for_a_real_cluster_runs_with_its_arguments_and_marked_output(tmp_path):
    body = """
        import sys, jax, psutil
        jax.distributed.initialize()
        print(__name__, jax.process_index(), jax.device_count(), sys.argv[1:])
        import hostglobal as hg
        hg.all_reduce(1, mesh=jax.make_mesh((6,), ("data",)))
        sockets = psutil.Process().net_connections()
        print({each.laddr.ip.removeprefix("::ffff:") for each in sockets}, file=sys.stderr)
    """
    done = command("launch", "--hosts", 2, "--devices", 3, script(tmp_path, body), "--hosts", "a b")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [
        f"[host {i}] __main__ {i} 6 ['--hosts', 'a b']" for i in (0, 1)
    ]
    assert sorted(done.stderr.splitlines()) == [f"[host {i}] {{'127.0.0.1'}}" for i in (0, 1)]


def test_no_line_is_lost_among_the_notices_of_devices_that_connect(tmp_path, monkeypatch):
    body = """
        import concurrent.futures, time, jax, hostglobal as hg
        mesh = hg.make_mesh({"data": -1})
        ones = hg.host_to_global_array(jax.numpy.ones(2), mesh=mesh, partition="full")
        summing = concurrent.futures.ThreadPoolExecutor().submit(lambda: float(ones.sum()))
        count = 0
        while not summing.done():
            print(count, "has", count)
            count += 1
            time.sleep(1e-5)  # or the sum would wait long for its turns
        print("[Gloo] Rank 0 is connected to the job's own words")
        print(count)
    """
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # as in many containers
    done = command("launch", "--hosts", 2, "--devices", 1, script(tmp_path, body))
    assert done.returncode == 0, done.stderr
    for mark in ("[host 0] ", "[host 1] "):
        lines = [x.removeprefix(mark) for x in done.stdout.splitlines() if x.startswith(mark)]
        *counted, own_words, count = lines
        assert counted == [f"{number} has {number}" for number in range(int(count))]
        assert own_words.endswith("the job's own words")


@pytest.mark.parametrize(
    ("failure", "code", "text"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("sys.exit(7)", 7, "sys.exit(7)"),
        ("os.kill(os.getpid(), 9)", 137, "signal 9"),
    ],
)
def test_the_first_failure_is_passed_on_and_ends_the_rest(tmp_path, failure, code, text):
    body = f"""
        import os, sys, time, jax
        if jax.process_index() == 1:
            {failure}
        time.sleep(1000)
    """
    done = command("launch", "--hosts", 2, script(tmp_path, body))
    assert done.returncode == code
    assert text in done.stderr.partition("hostglobal: host 1 failed")[2]


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_process_outlives_the_launcher(tmp_path, number, code):
    with subprocess.Popen(
        [*COMMAND, "launch", "--hosts", "2", script(tmp_path, WAITS)],
        stdout=subprocess.PIPE,
    ) as launcher:
        assert all(b"ready" in launcher.stdout.readline() for _ in range(2))
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert len(family) == 4
        launcher.send_signal(number)
        assert launcher.wait(60) == code
    eventually(lambda: all(map(is_gone, family)))


def test_the_time_limit_ends_the_hosts(tmp_path):
    done = command("launch", "--hosts", 1, "--timeout", 1, script(tmp_path, WAITS))
    assert (done.returncode, done.stderr) == (
        124,
        "hostglobal: host 0 had not finished after 1 s.\n",
    )


def test_run_hosts_returns_each_result_and_leaves_no_process():
    found = hg.testing.run_hosts(lambda n: (jax.process_index() * n, os.getpid()), args=(10,))
    assert [value for value, _ in found] == [0, 10]
    assert not any(psutil.pid_exists(pid) for _, pid in found)


def test_run_hosts_reports_the_cause_rather_than_its_echo():
    def host():
        if jax.process_index() == 0:
            raise hg.HostFailedError("an echo")
        time.sleep(0.5)
        raise KeyError("the cause")

    with pytest.raises(hg.testing.HostExitError, match="(?s)Traceback.*the cause") as caught:
        hg.testing.run_hosts(host)
    assert (caught.value.host, caught.value.exit_code) == (1, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for a server")
def test_a_coordinators_port_is_given_to_no_other_socket():
    with reserved_port() as port, socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
