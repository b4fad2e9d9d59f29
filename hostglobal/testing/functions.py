"""Runs a Python function on every host.

The function travels by cloudpickle, with this process's import path and working folder, so that a
host finds what the caller would. Its result travels back the same way.
"""

import importlib.machinery
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hostglobal.testing.processes import Hosts, Job

Result = TypeVar("Result")
TIMEOUT = 300.0


def run_hosts(
    fn: Callable[..., Result],
    *,
    hosts: int = 2,
    devices: int = 1,
    args: Sequence[Any] = (),
    timeout: float | None = TIMEOUT,
) -> list[Result]:
    """Calls a function on several real JAX hosts, which it starts on this machine's CPU.

    No process is left behind, whatever happens.

    Args:
      fn: The function, which may be a closure. It and its results travel by pickle, so return numpy
        rather than global arrays.
      hosts: How many processes to start.
      devices: How many CPU devices each has.
      args: The arguments for `fn`.
      timeout: The seconds after which all hosts are ended.

    Returns:
      Each host's result, in the order of the hosts.

    Raises:
      HostExitError: A host raised or died.
      HostTimeoutError: The time ran out.
    """
    job = function_job(fn, args)
    with Hosts(hosts, devices) as processes:
        answers = processes.run(job, timeout, last=True)
    return results(answers)


def function_job(fn: Callable[..., Any], args: Sequence[Any]) -> Job:
    """The job that has a host call `fn(*args)`."""
    import cloudpickle

    # Hosts import the function's module if they can, so that its pytree registrations run.
    # One that they cannot import, as pytest's may be, is sent along with the function.
    module_name = getattr(fn, "__module__", None) or ""
    module = sys.modules.get(module_name)
    by_value = module is not None and not _hosts_can_import(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return "function", sys.path, os.getcwd(), cloudpickle.dumps((fn, tuple(args)))
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def results(answers: Sequence[bytes | None]) -> list[Any]:
    """Unpickles each host's result. It is None for a host that called `sys.exit(0)`."""
    return [None if answer is None else pickle.loads(answer) for answer in answers]


def _hosts_can_import(module: Any) -> bool:
    package = module.__name__.partition(".")[0]
    if package in ("__main__", "hostglobal") or package in sys.stdlib_module_names:
        return True  # cloudpickle knows what to do with these
    return importlib.machinery.PathFinder.find_spec(package) is not None
