"""The options that iterators and loaders have in common, checked alone and against each other."""

import numbers
from dataclasses import dataclass
from typing import Any

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, printable

REMAINDERS = ("error", "drop", "pad")
CHECKS = ("none", "shapes", "sampled", "all")


@dataclass(frozen=True)
class Options:
    """Each is the argument of that name, as `GlobalIterator` or `Loader` documents it."""

    prefetch: int
    batch_size: int | None
    remainder: str
    with_valid: bool
    check: str
    timeout: float
    name: str
    skip_bad: int = 0
    allows_equal_leaves: bool = False  # whether `allow` has "equal-leaves"

    def __post_init__(self) -> None:
        arguments.whole_number("prefetch", self.prefetch, least=0)
        arguments.one_of("remainder", self.remainder, REMAINDERS)
        arguments.one_of("check", self.check, CHECKS)
        if self.batch_size is not None:
            self._normalize("batch_size", arguments.batch_size(self.batch_size))

        # It is written as "not above", so that NaN is refused too.
        if not isinstance(self.timeout, numbers.Real) or not self.timeout > 0:
            raise ConfigError(
                f"timeout must be a positive number of seconds, not {self.timeout!r}."
            )
        if not isinstance(self.name, str):
            raise ConfigError(f"name must be a string, but is {self.name!r}.")
        self._normalize("name", printable(self.name))  # from here on it is only logged

        if self.remainder != "error" and self.batch_size is None:
            raise ConfigError(
                f'remainder="{self.remainder}" must know what a full batch is. '
                "Pass the global batch_size."
            )
        self._normalize("skip_bad", arguments.whole_number("skip_bad", self.skip_bad, least=0))
        if not self.with_valid:
            self._check_adds_no_rows()

    def _normalize(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)  # the only way to write to a frozen dataclass

    def _check_adds_no_rows(self) -> None:
        """Refuses rows of padding, which a loop with no `valid` would take for data."""
        if self.skip_bad:
            raise ConfigError(
                "skip_bad turns bad rows into padding, which a loss or a metric must leave out. "
                "Pass with_valid=True, and loop over (batch, valid)."
            )
        if self.remainder == "pad":
            raise ConfigError(
                'remainder="pad" adds rows of zeros, which a loss or a metric must leave out. '
                "Pass with_valid=True, and loop over (batch, valid)."
            )

    def settings(self) -> dict[str, Any]:
        """The options that hosts must have in common, by the names that an error gives them."""
        return {
            "batch_size option": self.batch_size,
            "remainder option": self.remainder,
            "with_valid option": bool(self.with_valid),
            "check option": self.check,
            "skip_bad option": self.skip_bad,
        }
