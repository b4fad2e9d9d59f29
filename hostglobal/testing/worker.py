"""What runs in each host's process: it joins the cluster, then does the jobs that it is sent."""

import contextlib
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
from hostglobal.testing.processes import Failure


def main() -> None:
    host, hosts, devices, port, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _end_with_parent()
    try:
        _join_cluster(host, hosts, devices, f"127.0.0.1:{port}")
        last = False
        while not last:
            last, (kind, *job) = connection.recv()
            do: Any = {"function": _call, "script": _run_script, "module": _run_module}[kind]
            connection.send(do(*job))
    except KeyboardInterrupt:
        traceback.print_exc()
        connection.send(Failure(128 + signal.SIGINT, "It was interrupted."))
        sys.exit(128 + signal.SIGINT)
    except SystemExit as stop:
        if stop.code:
            said = Failure(1, str(stop.code))
            if isinstance(stop.code, int):
                said = Failure(stop.code % 256 or 1, f"It called sys.exit({stop.code}).")
            connection.send(said)
        raise
    except BaseException as error:
        text = _traceback(error)
        sys.stderr.write(text)
        connection.send(Failure(1, text.rstrip(), follows=isinstance(error, HostFailedError)))
        sys.exit(1)  # through the exit hooks, which tell peers and keep the coordinator up


def _end_with_parent() -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _join_cluster(host: int, hosts: int, devices: int, address: str) -> None:
    jax.config.update("jax_num_cpu_devices", devices)
    _jax.keep_cpu_collectives_on_loopback()
    jax.distributed.initialize(
        address,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    disarm()


def disarm() -> None:
    """Makes `initialize` do nothing, since a script for a real cluster calls it.

    So it must in the processes that `multiprocessing` spawns, which run that script again.
    """
    jax.distributed.initialize = lambda *args, **kwargs: None
    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {"first": _Disarming()}
    multiprocessing.set_forkserver_preload([])


class _Disarming:
    """A spawned process unpickles this before it imports the script."""

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path.append(parent); from {__name__} import disarm; disarm()"
        return exec, (code, {"parent": PACKAGE_PARENT})


def _call(path: list[str], folder: str, pickled: bytes) -> bytes:
    jax.devices()  # all hosts must start their backends together, whatever the function does
    sys.path[:] = path
    os.chdir(folder)
    function, args = cloudpickle.loads(pickled)
    result: bytes = cloudpickle.dumps(function(*args))
    return result


def _run_script(script: str, args: list[str]) -> None:
    sys.argv[:] = [script, *args]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    runpy.run_path(script, run_name="__main__")


def _run_module(module: str, args: list[str]) -> None:
    sys.argv[:] = [module, *args]
    sys.path.insert(0, os.getcwd())
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames: Any = error.__traceback__
    while frames.tb_next and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
