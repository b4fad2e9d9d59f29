"""Real JAX hosts on one machine, for tests."""

from hostglobal.testing.functions import run_hosts
from hostglobal.testing.processes import HostExitError

__all__ = ["HostExitError", "run_hosts"]
