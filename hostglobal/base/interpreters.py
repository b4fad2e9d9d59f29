"""Starting another Python that runs a part of this package: a loader's worker, or a test's host.

It starts from a module of ours and not from the user's script, which is therefore not run again.
"""

import sys
from pathlib import Path

PACKAGE_PARENT = str(Path(__file__).parents[2])


def command_for(module: str) -> list[str]:
    """The command that calls a module's `main`, which finds further arguments in `sys.argv[1:]`."""
    statements = [
        "import gc, sys",
        # The package may be a checkout that is not installed. It goes last, to hide nothing.
        "sys.path.append(sys.argv.pop(1))",
        # Collections that go through JAX's modules are a fifth of the cost of a start and an exit.
        "gc.disable()",
        f"from {module} import main",
        "gc.freeze()",
        "gc.enable()",
        "main()",
    ]
    # With -P, a file in the working folder cannot take the place of a module.
    return [sys.executable, "-P", "-c", "; ".join(statements), PACKAGE_PARENT]
