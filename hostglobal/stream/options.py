"""The options that iterators and loaders have in common."""

import numbers
from dataclasses import dataclass
from typing import Any

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, printable

REMAINDERS = ("error", "drop", "pad")
CHECKS = ("none", "shapes", "sampled", "all")


@dataclass(frozen=True)
class Options:
    prefetch: int
    batch_size: int | None
    remainder: str
    with_valid: bool
    check: str
    timeout: float
    name: str
    skip_bad: int = 0
    allows_equal_leaves: bool = False

    def __post_init__(self) -> None:
        arguments.whole_number("prefetch", self.prefetch, least=0)
        arguments.one_of("remainder", self.remainder, REMAINDERS)
        arguments.one_of("check", self.check, CHECKS)
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", arguments.batch_size(self.batch_size))
        if not isinstance(self.timeout, numbers.Real) or not self.timeout > 0:
            raise ConfigError(
                f"timeout must be a positive number of seconds, not {self.timeout!r}."
            )
        if not isinstance(self.name, str):
            raise ConfigError(f"name must be a string, but is {self.name!r}.")
        object.__setattr__(self, "name", printable(self.name))  # from here on it is only logged
        if self.remainder != "error" and self.batch_size is None:
            raise ConfigError(
                f'remainder="{self.remainder}" must know what a full batch is. '
                "Pass the global batch_size."
            )
        object.__setattr__(
            self, "skip_bad", arguments.whole_number("skip_bad", self.skip_bad, least=0)
        )
        if self.skip_bad and not self.with_valid:
            raise ConfigError(
                "skip_bad turns bad rows into padding, which a loss or a metric must leave out. "
                "Pass with_valid=True, and loop over (batch, valid)."
            )
        if self.remainder == "pad" and not self.with_valid:
            raise ConfigError(
                'remainder="pad" adds rows of zeros, which a loss or a metric must leave out. '
                "Pass with_valid=True, and loop over (batch, valid)."
            )

    def settings(self) -> dict[str, Any]:
        """Those that hosts must have in common, by name."""
        return {
            "batch_size option": self.batch_size,
            "remainder option": self.remainder,
            "with_valid option": bool(self.with_valid),
            "check option": self.check,
            "skip_bad option": self.skip_bad,
        }
