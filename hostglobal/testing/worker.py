"""What runs in each host's process: it joins the cluster, then does the jobs that it is sent.

It answers each job over its connection to `processes.Hosts`. If a job raises, it sends a `Failure`
instead, and exits.
"""

import contextlib
import io
import multiprocessing.spawn
import os
import runpy
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import jax

from hostglobal.base import _jax
from hostglobal.base.errors import HostFailedError
from hostglobal.base.interpreters import PACKAGE_PARENT
from hostglobal.testing.processes import Failure, Job


def main() -> None:
    """Runs one host, with the arguments that `Hosts` gave it."""
    host, hosts, devices, port, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A process that was started in the background inherits a Ctrl-C that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _end_with_parent()
    _write_whole_lines()

    try:
        _join_cluster(host, hosts, devices, f"127.0.0.1:{port}")
        last = False
        while not last:
            last, job = connection.recv()
            connection.send(_run_job(job))
    except KeyboardInterrupt:
        traceback.print_exc()
        connection.send(Failure(128 + signal.SIGINT, "It was interrupted."))
        sys.exit(128 + signal.SIGINT)
    except SystemExit as stop:
        if stop.code:
            connection.send(_failure_of_sys_exit(stop.code))
        raise
    except BaseException as error:
        text = _traceback(error)
        sys.stderr.write(text)
        is_secondary = isinstance(error, HostFailedError)
        connection.send(Failure(1, text.rstrip(), is_secondary=is_secondary))
        sys.exit(1)  # through the exit hooks, which tell peers and keep the coordinator up


def _failure_of_sys_exit(code: object) -> Failure:
    """The failure of a job that called `sys.exit` with a number or a message."""
    if not isinstance(code, int):
        return Failure(1, str(code))
    # The system keeps one byte of the code, and a failure must not become 0.
    return Failure(code % 256 or 1, f"It called sys.exit({code}).")


def _end_with_parent() -> None:
    """Has this host and its children killed once the parent is gone, however that died."""
    # The parent never writes to our standard input, so a read returns only when it closes. Jobs
    # get an empty input in its place.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _write_whole_lines() -> None:
    """Has each line written at once and in one piece, as it would be on a terminal.

    Gloo prints from its own threads. With no buffer, its words would land inside the job's lines.
    """
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["PYTHONUNBUFFERED"] = "1"  # for the job's children, which are killed at its end


def _join_cluster(host: int, hosts: int, devices: int, address: str) -> None:
    """Initialises JAX as one host, with every connection on 127.0.0.1."""
    jax.config.update("jax_num_cpu_devices", devices)
    _jax.keep_cpu_collectives_on_loopback()
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=hosts,
        process_id=host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    disarm()


def disarm() -> None:
    """Makes `initialize` do nothing, since a script for a real cluster calls it.

    So it must in the processes that `multiprocessing` spawns, which run that script again.
    """
    jax.distributed.initialize = lambda *args, **kwargs: None

    # A spawned process first unpickles this data, and then imports the script.
    usual_data = multiprocessing.spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return usual_data(name) | {"first": _Disarming()}

    multiprocessing.spawn.get_preparation_data = preparation_data
    # A fork server would import the script before it is sent any such data.
    multiprocessing.set_forkserver_preload([])


class _Disarming:
    """Calls `disarm` in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path.append(parent); from {__name__} import disarm; disarm()"
        return exec, (code, {"parent": PACKAGE_PARENT})


def _run_job(job: Job) -> bytes | None:
    """Does one job, and returns its answer. Only a function has one."""
    match job:
        case ("function", path, folder, pickled):
            return _call(path, folder, pickled)
        case ("script", script, args):
            _run_script(script, args)
        case ("module", module, args):
            _run_module(module, args)
        case _:
            raise ValueError(f"there is no job of the kind {job[0]!r}")
    return None


def _call(path: list[str], folder: str, pickled: bytes) -> bytes:
    """Calls a pickled function with the caller's import path and folder, and pickles its result."""
    jax.devices()  # all hosts must start their backends together, whatever the function does
    sys.path[:] = path
    os.chdir(folder)
    function, args = cloudpickle.loads(pickled)
    result: bytes = cloudpickle.dumps(function(*args))
    return result


def _run_script(script: str, args: list[str]) -> None:
    """Does what `python SCRIPT ARGS` would."""
    sys.argv[:] = [script, *args]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    runpy.run_path(script, run_name="__main__")


def _run_module(module: str, args: list[str]) -> None:
    """Does what `python -m MODULE ARGS` would."""
    sys.argv[:] = [module, *args]
    sys.path.insert(0, os.getcwd())
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames: Any = error.__traceback__
    while frames.tb_next and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
