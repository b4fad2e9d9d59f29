"""Optional packages: importing them, and knowing their objects."""

import importlib
import sys
from typing import Any

from hostglobal.base.errors import SourceError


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


def require_for(file: str, module: str, *, extra: str) -> Any:
    """As `require`, for the sake of the file of that name."""
    try:
        return require(module, extra=extra)
    except ImportError as error:
        raise SourceError(f"{file} cannot be read: {error}") from None


def is_a(value: Any, module: str, name: str) -> bool:
    """Whether `value` is of an optional package's class. It imports nothing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
