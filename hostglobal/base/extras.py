"""Packages that may not be installed, or not loaded yet.

Code that needs one imports it through `require`, whose error says what to install. Code that must
only recognise its objects, such as PyTorch's tensors, asks `is_a`, and so never loads it.
"""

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
    """As `require`, but the error names the file that cannot be read without the module."""
    try:
        return require(module, extra=extra)
    except ImportError as error:
        raise SourceError(f"{file} cannot be read: {error}") from None


def is_a(value: Any, module: str, name: str) -> bool:
    """Whether `value` is of the class `module.name`. It imports nothing."""
    # If the module is not loaded, nothing can be of its class, and nothing is an instance of ().
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
