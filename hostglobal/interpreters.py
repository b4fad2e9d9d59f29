"""Starting another Python that runs a part of this package."""

import os
import sys

PACKAGE_PARENT = os.path.dirname(os.path.dirname(__file__))


def command_for(module: str) -> list[str]:
    """It calls the module's `main`, which finds any further arguments in `sys.argv[1:]`."""
    boot = (
        "import gc, sys; sys.path.append(sys.argv.pop(1)); "
        # Collections that go through JAX's modules are a fifth of the cost of a start and an exit.
        f"gc.disable(); from {module} import main; gc.freeze(); gc.enable(); main()"
    )
    return [sys.executable, "-P", "-c", boot, PACKAGE_PARENT]
