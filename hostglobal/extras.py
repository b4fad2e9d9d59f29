"""Optional packages: importing them, and knowing their objects."""

import importlib
import sys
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


def is_a(value: Any, module: str, name: str) -> bool:
    """Whether `value` is of an optional package's class. It imports nothing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
