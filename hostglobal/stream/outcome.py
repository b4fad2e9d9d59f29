"""What the verdicts mean for one host: the exception that ends its stream, and what it logs."""

import logging

from hostglobal.base.errors import (
    HostFailedError,
    HostMismatchError,
    HostTimeoutError,
    PartitionError,
    SourceError,
    printable,
)
from hostglobal.stream.agreement.reports import Ending
from hostglobal.stream.options import Options
from hostglobal.stream.steps import Step

logger = logging.getLogger("hostglobal")

_MOST_SKIPS_IN_A_ROW = 100
_ERRORS = {
    "mismatch": HostMismatchError,
    "failed": HostFailedError,
    "closed": HostFailedError,
    "timeout": HostTimeoutError,
    "lost": SourceError,
}


class Outcomes:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._skips_in_a_row = self._dropped_rows = 0

    def delivered(self, step: Step) -> None:
        self._skips_in_a_row = 0
        for _, _, fate in step.report.lost:
            logger.warning("%s: a row is left out, since %s", self._options.name, printable(fate))

    def skipped(self, step: Step) -> None:
        """Counts a dropped step. Raises once the stream seems to have no full ones."""
        logger.info("%s: dropped a short step, with %d rows here.", self._options.name, step.rows)
        self._dropped_rows += step.rows
        self._skips_in_a_row += 1
        if self._skips_in_a_row < _MOST_SKIPS_IN_A_ROW:
            return
        raise PartitionError(
            f"{_MOST_SKIPS_IN_A_ROW} steps in a row were dropped as short; in the last, this host "
            f"had {step.rows} rows. Batch each host's data by "
            f"hg.host_shard(partition=...).batch_size({self._options.batch_size})."
        )

    def ended(self, ending: Ending, own: Step | None) -> BaseException:
        """What to raise, given this host's step at that point, if it has read one."""
        name = self._options.name
        own_error = own.error if own else None
        if ending.kind == "failed" and own_error is not None:
            return own_error
        if ending.kind != "end":
            prefix = "" if name == "input" else f"in {name!r}, "
            error = _ERRORS[ending.kind](prefix + ending.message)
            error.__cause__ = own_error
            return error
        dropped = self._dropped_rows + (own.rows if own else 0)
        if dropped:
            unread = own is not None and own.report.kind != "dry"
            rest = ", and left unread whatever followed them" if unread else ""
            logger.warning('%s: remainder="drop" dropped %d rows here%s.', name, dropped, rest)
        return StopIteration()
