"""Starting another Python that runs a part of this package."""

import sys
from pathlib import Path

PACKAGE_PARENT = str(Path(__file__).parents[2])


def command_for(module: str) -> list[str]:
    """It calls the module's `main`, which finds any further arguments in `sys.argv[1:]`."""
    boot = (
        "import gc, sys; sys.path.append(sys.argv.pop(1)); "
        # Collections that go through JAX's modules are a fifth of the cost of a start and an exit.
        f"gc.disable(); from {module} import main; gc.freeze(); gc.enable(); main()"
    )
    return [sys.executable, "-P", "-c", boot, PACKAGE_PARENT]
