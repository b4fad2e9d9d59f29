"""Where a stream's time goes."""

import collections
import dataclasses
import operator
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

from hostglobal.base.errors import printable
from hostglobal.stream.advice import advice

_RECENT_STEPS = 1024
_HOSTS_NAMED = 3
_STEPS_FOR_ADVICE = 8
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
    # A loader's: each part's "examples" and "epochs"; and where they apply, its "tokens", its
    # "label", and "rests_at", where it reaches its max_epochs. Outside a mix, the one part is None.
    # "tokens_are_estimated" and "examples_are_estimated" are true where a figure is not a count.
    parts: dict[str | None, dict[str, float]] = dataclasses.field(default_factory=dict)
    padding: float = 0.0  # its share of this host's rows of the leaves that `Pad` pads
    lost_rows: int = 0  # to `skip_bad`, on all hosts
    # A loader's stages of reading, summed over its threads or workers.
    fetch_seconds: float = 0.0
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    advice: str | None = None  # if the loop waits for input: on what, and what to try

    def as_dict(self) -> dict[str, float]:
        """A flat dict of numbers, with the same keys every time. `last_host` is -1 if unknown."""
        figures = dataclasses.asdict(self)
        host, share = next(iter(figures.pop("last_hosts").items()), (-1, 0.0))
        del figures["advice"]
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
        if self.fetch_seconds:
            stages = self.fetch_seconds, self.decode_seconds, self.transform_seconds
            form = (
                "fetching {:.3f} s, decoding {:.3f} s and transforming {:.3f} s, over all threads"
            )
            lines.append(form.format(*stages))
        if self.padding:
            lines.append(f"padding is {self.padding:.1%} of the padded leaves")
        if self.lost_rows:
            lines.append(f"{self.lost_rows:,} bad rows were left out")
        if self.last_hosts:
            hosts = ", ".join(f"host {h} ({share:.0%})" for h, share in self.last_hosts.items())
            lines.append(f"last to arrive: {hosts}")
        parts = [(name, part) for name, part in self.parts.items() if name is not None]
        lines += [_part_line(name, part) for name, part in parts[:_PARTS_NAMED]]
        if len(parts) > _PARTS_NAMED:
            lines.append(f"and {len(parts) - _PARTS_NAMED:,} more parts")
        return "\n".join([*lines, self.advice] if self.advice else lines)


def _part_line(name: str, part: dict[str, float]) -> str:
    """One part's figures, as a line of the table."""

    def count_of(unit: str) -> str:
        count = f"{part[unit]:,} {unit}"
        return f"about {count}" if part.get(f"{unit}_are_estimated") else count

    line = f"{printable(name)}: {count_of('examples')}, {part['epochs']:.3g} epochs"
    if "tokens" in part:
        line += f", {count_of('tokens')}"
    if "rests_at" in part:
        line += f", rests from position {part['rests_at']:,}"
    return line


class Counts(NamedTuple):
    """Of one step."""

    cells: int  # of this host's padded leaves, in dimensions 0 and 1
    values: int  # of those, that are not padding
    lost_rows: int


NO_COUNTS = Counts(0, 0, 0)


class Recorder:
    """Running totals. Each has one thread that writes it."""

    def __init__(self, host: int) -> None:
        self._host = host
        self.read_seconds = self.lift_seconds = self.agree_seconds = 0.0
        self.parallelism = 1  # threads or workers that share decoding and transforming
        self.last_hosts: collections.Counter[int] = collections.Counter()
        self._stages: tuple[float, ...] = (0.0,) * 4  # as `HostBatch` has them
        self._steps = self._rows = self._bytes = 0
        self._counts = NO_COUNTS
        self._wait = self._worst_wait = self._latest = 0.0
        self._waits: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._at_first: tuple[float, ...] = ()

    def add_stages(self, seconds: tuple[float, ...]) -> None:
        self._stages = tuple(map(operator.add, self._stages, seconds))

    def consumed(self, rows: int, nbytes: int, counts: Counts, asked_at: float) -> None:
        self._latest = time.perf_counter()
        waited = self._latest - asked_at
        self._steps += 1
        self._rows += rows
        self._bytes += nbytes
        self._wait += waited
        self._worst_wait = max(self._worst_wait, waited)
        self._waits.append(waited)
        if counts is not NO_COUNTS:
            self._counts = Counts(*map(sum, zip(self._counts, counts)))
        if not self._at_first:
            self._at_first = self._clocks()

    def _clocks(self) -> tuple[float, ...]:
        return self._latest, self._wait, self.read_seconds, self.lift_seconds, *self._stages

    def _advice(self, last_hosts: dict[int, float]) -> str | None:
        """From the first step on, since a start is slow by right."""
        if self._steps < _STEPS_FOR_ADVICE:
            return None
        since = (now - then for now, then in zip(self._clocks(), self._at_first))
        elapsed, waited, read, lift, fetch, decode, transform, stack = since
        own = {"lifting": lift, "the wrapped iterator": read}
        if any(self._stages):
            own = {"lifting": lift, "fetching": fetch, "stacking": stack}
            own["decoding"] = decode / self.parallelism
            own["the transform"] = transform / self.parallelism
        last = next(iter(last_hosts.items()), None)
        return advice(elapsed, waited, own, last if last and last[0] != self._host else None)

    def snapshot(self) -> Stats:
        last, counts = collections.Counter(dict(self.last_hosts)), self._counts
        last_hosts = {host: count / last.total() for host, count in last.most_common(_HOSTS_NAMED)}
        fetch, decode, transform, _ = self._stages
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
            last_hosts,
            {},
            counts.cells and 1 - counts.values / counts.cells,
            counts.lost_rows,
            fetch,
            decode,
            transform,
            self._advice(last_hosts),
        )
