"""Where a stream's time goes."""

import collections
import dataclasses
import statistics
from dataclasses import dataclass

from hostglobal.errors import printable

_RECENT_STEPS = 1024
_HOSTS_NAMED = 3
_PARTS_NAMED = 12


@dataclass(frozen=True)
class Stats:
    """A stream's figures so far. Sizes are those of the global batches; times are this host's."""

    steps: int
    rows: int
    bytes: int
    read_seconds: float
    lift_seconds: float
    agree_seconds: float  # includes waiting for slower hosts
    wait_seconds: float  # the consumer's, in `next`
    median_wait_seconds: float  # of the last 1,024 steps
    worst_wait_seconds: float
    last_hosts: dict[int, float]  # the hosts that most often arrive last, and in what share
    # A loader's: each part's "examples" and "epochs". Outside a mix, the one part is None.
    parts: dict[str | None, dict[str, float]] = dataclasses.field(default_factory=dict)

    def as_dict(self) -> dict[str, float]:
        """A flat dict of numbers, with the same keys every time. `last_host` is -1 if unknown."""
        figures = dataclasses.asdict(self)
        host, share = next(iter(figures.pop("last_hosts").items()), (-1, 0.0))
        for name, part in figures.pop("parts").items():
            figures |= {f"{key}/{name}": part[key] for key in part if name is not None}
        return {**figures, "last_host": host, "last_host_share": share}

    def __str__(self) -> str:
        times = {
            "reading": self.read_seconds,
            "lifting": self.lift_seconds,
            "agreeing": self.agree_seconds,
            "waiting": self.wait_seconds,
        }
        lines = [f"{self.steps:,} steps, {self.rows:,} rows, {self.bytes / 1e6:,.1f} MB"]
        lines += [
            f"{name:<9}{seconds:9.3f} s {1e3 * seconds / max(self.steps, 1):10.3f} ms a step"
            for name, seconds in times.items()
        ]
        lines[-1] += (
            f" (median {1e3 * self.median_wait_seconds:.3f}, "
            f"worst {1e3 * self.worst_wait_seconds:.3f})"
        )
        if self.last_hosts:
            hosts = ", ".join(f"host {h} ({share:.0%})" for h, share in self.last_hosts.items())
            lines.append(f"last to arrive: {hosts}")
        parts = [(name, part) for name, part in self.parts.items() if name is not None]
        lines += [
            f"{printable(name)}: {part['examples']:,} examples, {part['epochs']:.3g} epochs"
            for name, part in parts[:_PARTS_NAMED]
        ]
        if len(parts) > _PARTS_NAMED:
            lines.append(f"and {len(parts) - _PARTS_NAMED:,} more parts")
        return "\n".join(lines)


class Recorder:
    """Running totals. Each has one thread that writes it."""

    def __init__(self) -> None:
        self.read_seconds = self.lift_seconds = self.agree_seconds = 0.0
        self.last_hosts: collections.Counter[int] = collections.Counter()
        self._steps = self._rows = self._bytes = 0
        self._wait = self._worst_wait = 0.0
        self._waits: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)

    def consumed(self, rows: int, nbytes: int, waited: float) -> None:
        self._steps += 1
        self._rows += rows
        self._bytes += nbytes
        self._wait += waited
        self._worst_wait = max(self._worst_wait, waited)
        self._waits.append(waited)

    def snapshot(self) -> Stats:
        last = collections.Counter(dict(self.last_hosts))
        return Stats(
            self._steps,
            self._rows,
            self._bytes,
            self.read_seconds,
            self.lift_seconds,
            self.agree_seconds,
            self._wait,
            statistics.median(list(self._waits) or [0.0]),
            self._worst_wait,
            {host: count / last.total() for host, count in last.most_common(_HOSTS_NAMED)},
        )
