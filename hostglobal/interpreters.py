"""Starting another Python that runs a part of this package."""

import os
import sys

PACKAGE_PARENT = os.path.dirname(os.path.dirname(__file__))


def command_for(module: str) -> list[str]:
    """It calls the module's `main`, which finds any further arguments in `sys.argv[1:]`."""
    boot = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", boot, PACKAGE_PARENT]
