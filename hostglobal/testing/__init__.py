"""Real JAX hosts on one machine, for tests and for `hostglobal launch`.

`processes.py` starts a process for each host, sends them all a job, and watches them. Each process
runs `worker.py`, and `output.py` copies what it prints. `functions.py` makes a job of a Python
function, and `plugin.py` lets the tests of a pytest session share their hosts.
"""

from hostglobal.testing.functions import run_hosts
from hostglobal.testing.processes import HostExitError

__all__ = ["HostExitError", "run_hosts"]
