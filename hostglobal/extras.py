"""Imports of optional packages."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Imports `module`, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with hostglobal's `{extra}` extra: in a "
            f'checkout, run pip install ".[{extra}]"; with a wheel or a git URL, run '
            f'pip install "hostglobal[{extra}] @ URL".',
            name=error.name,
        ) from error
