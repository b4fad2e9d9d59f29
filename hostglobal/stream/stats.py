"""Where a stream's time goes, and what to try if the loop waits for input.

A stream's threads add to one `Recorder` as they work. When the user asks for `stats`, the recorder
turns its totals into a frozen `Stats`, and words the advice.
"""

import collections
import dataclasses
import operator
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hostglobal.base.errors import printable
from hostglobal.stream.feed import Traffic, WaveWait

_RECENT_STEPS = 1024  # whose waits give the median
_HOSTS_NAMED = 3
_PARTS_NAMED = 12

_STEPS_FOR_ADVICE = 8
_NOTICEABLE_WAIT = 0.05  # as a share of the loop's time
_BUSY = 0.5  # the share of the loop's time above which this host's own input is the cause
_MOSTLY_WAVES = 0.5  # the share of the loop's waiting above which late waves are the cause
_OFTEN_LAST = 0.5  # the share of the rounds above which the host that arrives last is the cause
_WASTEFUL = 1.5  # bytes fetched for each byte used. Two hosts that share every block come to 2.

_CURES = {
    "fetching": "keep the data nearer, or in a bucket, shuffle by hg.Blocks; try a higher prefetch",
    "decoding": "try more workers, or read_threads if it releases the GIL",
    "the transform": "try more workers, or read_threads if it releases the GIL",
    "stacking": 'return arrays or flat dicts of them, and give unused leaves the partition "skip"',
    "the wrapped iterator": "give it more workers or threads of its own, or use hg.Loader",
    "lifting": "use smaller dtypes and fewer leaves, and convert on the device",
}
_READING_STAGES = ("fetching", "decoding")  # those that needless blocks slow down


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
    # "tokens_are_estimated", and the same for examples and epochs, mark figures that are no counts.
    parts: dict[str | None, dict[str, float]] = dataclasses.field(default_factory=dict)
    padding: float = 0.0  # its share of this host's rows of the leaves that `Pad` pads
    lost_rows: int = 0  # to `skip_bad`, on all hosts
    # A loader's stages of reading, summed over its threads or workers.
    fetch_seconds: float = 0.0
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    advice: str | None = None  # if the loop waits for input: on what, and what to try
    # What this host has fetched from storage, and how much of that its rows needed. They are None
    # if that is unknown, as for a wrapped iterator.
    fetched_bytes: int | None = None
    used_bytes: int | None = None

    def as_dict(self) -> dict[str, float]:
        """A flat dict of numbers, with the same keys every time.

        `last_host`, `fetched_bytes` and `used_bytes` are -1 if they are unknown.
        """
        figures = dataclasses.asdict(self)
        for key in ("last_hosts", "parts", "advice"):
            del figures[key]
        for key in ("fetched_bytes", "used_bytes"):
            if figures[key] is None:
                figures[key] = -1

        for name, part in self._named_parts():
            for key, value in part.items():
                figures[f"{key}/{name}"] = value

        last_host, share = next(iter(self.last_hosts.items()), (-1, 0.0))
        figures["last_host"] = last_host
        figures["last_host_share"] = share
        return figures

    def __str__(self) -> str:
        median_ms = 1e3 * self.median_wait_seconds
        worst_ms = 1e3 * self.worst_wait_seconds
        lines = [
            f"{self.steps:,} steps, {self.rows:,} rows, {_megabytes(self.bytes)}",
            self._time_line("reading", self.read_seconds),
            self._time_line("lifting", self.lift_seconds),
            self._time_line("agreeing", self.agree_seconds),
            self._time_line("waiting", self.wait_seconds)
            + f" (median {median_ms:.3f}, worst {worst_ms:.3f})",
        ]
        if self.fetch_seconds:
            lines.append(
                f"fetching {self.fetch_seconds:.3f} s, decoding {self.decode_seconds:.3f} s and "
                f"transforming {self.transform_seconds:.3f} s, over all threads"
            )
        if self.fetched_bytes and self.used_bytes is not None:
            lines.append(
                f"this host has fetched {_megabytes(self.fetched_bytes)}, and used "
                f"{_megabytes(self.used_bytes)}"
            )
        if self.padding:
            lines.append(f"padding is {self.padding:.1%} of the padded leaves")
        if self.lost_rows:
            lines.append(f"{self.lost_rows:,} bad rows were left out")
        if self.last_hosts:
            hosts = [f"host {host} ({share:.0%})" for host, share in self.last_hosts.items()]
            lines.append(f"last to arrive: {', '.join(hosts)}")

        parts = self._named_parts()
        for name, part in parts[:_PARTS_NAMED]:
            lines.append(_part_line(name, part))
        if len(parts) > _PARTS_NAMED:
            lines.append(f"and {len(parts) - _PARTS_NAMED:,} more parts")

        if self.advice:
            lines.append(self.advice)
        return "\n".join(lines)

    def _named_parts(self) -> list[tuple[str, dict[str, float]]]:
        return [(name, part) for name, part in self.parts.items() if name is not None]

    def _time_line(self, activity: str, seconds: float) -> str:
        ms_a_step = 1e3 * seconds / max(self.steps, 1)
        return f"{activity:<9}{seconds:9.3f} s {ms_a_step:10.3f} ms a step"


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB"


def _part_line(name: str, part: dict[str, float]) -> str:
    """One part's figures, as a line of the table."""

    def count_of(unit: str) -> str:
        count = f"{part[unit]:,} {unit}"
        return f"about {count}" if part.get(f"{unit}_are_estimated") else count

    about = "about " if part.get("epochs_are_estimated") else ""
    line = f"{printable(name)}: {count_of('examples')}, {about}{part['epochs']:.3g} epochs"
    if "tokens" in part:
        line += f", {count_of('tokens')}"
    if "rests_at" in part:
        line += f", rests from position {part['rests_at']:,}"
    return line


class Counts(NamedTuple):
    """The padding and the lost rows of one step, or of several together."""

    cells: int  # of this host's padded leaves, in dimensions 0 and 1
    values: int  # of those, that are not padding
    lost_rows: int


NO_COUNTS = Counts(cells=0, values=0, lost_rows=0)


class _Clocks(NamedTuple):
    """A reading of the wall clock, and of the seconds that each activity had taken by then."""

    wall: float
    wait: float
    read: float
    lift: float
    # A loader's stages of reading, in the order of `HostBatch.seconds`.
    fetch: float
    decode: float
    transform: float
    stack: float


class Recorder:
    """A stream's running totals. Each has only one thread that writes it, so none is locked."""

    def __init__(self, host: int) -> None:
        self._host = host
        self.parallelism = 1  # threads or workers that share decoding and transforming

        # Written by the reading thread.
        self.read_seconds = 0.0
        self.lift_seconds = 0.0
        self._stage_seconds: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)  # as `HostBatch.seconds`
        self._wave_seconds = 0.0
        self._slowest_wave: WaveWait | None = None

        # Written by the agreeing thread.
        self.agree_seconds = 0.0
        self.last_hosts: collections.Counter[int] = collections.Counter()

        # Written by the consumer.
        self._steps = 0
        self._rows = 0
        self._bytes = 0
        self._counts = NO_COUNTS
        self._wait_seconds = 0.0
        self._worst_wait = 0.0
        self._recent_waits: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._last_consumed_at = 0.0
        self._at_first_step: _Clocks | None = None

    def add_stages(self, seconds: tuple[float, ...]) -> None:
        """Adds the seconds that a loader took over each stage of reading one batch."""
        self._stage_seconds = tuple(map(operator.add, self._stage_seconds, seconds))

    def add_wave_wait(self, wait: WaveWait) -> None:
        """Adds the time for which reading one batch waited for a wave to be built."""
        self._wave_seconds += wait.seconds
        if self._slowest_wave is None or wait.seconds > self._slowest_wave.seconds:
            self._slowest_wave = wait

    def consumed(self, rows: int, nbytes: int, counts: Counts, asked_at: float) -> None:
        """Counts a step that is being handed to the loop, which called `next` at `asked_at`."""
        self._last_consumed_at = time.perf_counter()
        waited = self._last_consumed_at - asked_at
        self._steps += 1
        self._rows += rows
        self._bytes += nbytes
        self._wait_seconds += waited
        self._worst_wait = max(self._worst_wait, waited)
        self._recent_waits.append(waited)
        if counts is not NO_COUNTS:
            self._counts = Counts(*map(operator.add, self._counts, counts))
        if self._at_first_step is None:
            self._at_first_step = self._clocks()

    def snapshot(self, traffic: Traffic | None) -> Stats:
        """The figures so far. `traffic` is the feed's, if it knows what it fetches."""
        # Other threads go on writing. Copying to a dict or a list is one step for them, whereas a
        # loop could see its container change.
        times_last = collections.Counter(dict(self.last_hosts))
        recent_waits = list(self._recent_waits)

        last_hosts = {
            host: times / times_last.total() for host, times in times_last.most_common(_HOSTS_NAMED)
        }
        counts = self._counts
        clocks = self._clocks()
        return Stats(
            steps=self._steps,
            rows=self._rows,
            bytes=self._bytes,
            read_seconds=clocks.read,
            lift_seconds=clocks.lift,
            agree_seconds=self.agree_seconds,
            wait_seconds=clocks.wait,
            median_wait_seconds=statistics.median(recent_waits) if recent_waits else 0.0,
            worst_wait_seconds=self._worst_wait,
            last_hosts=last_hosts,
            padding=1 - counts.values / counts.cells if counts.cells else 0,
            lost_rows=counts.lost_rows,
            fetch_seconds=clocks.fetch,
            decode_seconds=clocks.decode,
            transform_seconds=clocks.transform,
            advice=self._advice(last_hosts, traffic),
            fetched_bytes=None if traffic is None else traffic.fetched_bytes,
            used_bytes=None if traffic is None else traffic.used_bytes,
        )

    def _clocks(self) -> _Clocks:
        fetch, decode, transform, stack = self._stage_seconds
        return _Clocks(
            wall=self._last_consumed_at,
            wait=self._wait_seconds,
            read=self.read_seconds,
            lift=self.lift_seconds,
            fetch=fetch,
            decode=decode,
            transform=transform,
            stack=stack,
        )

    def _advice(self, last_hosts: Mapping[int, float], traffic: Traffic | None) -> str | None:
        """What keeps the loop waiting and what to try, or None if it hardly waits."""
        if self._steps < _STEPS_FOR_ADVICE or self._at_first_step is None:
            return None
        # Only the time since the first step counts, because a start is slow by right.
        spent = _Clocks(*map(operator.sub, self._clocks(), self._at_first_step))
        if spent.wait <= _NOTICEABLE_WAIT * spent.wall:
            return None

        # Blocks that do not fit in memory are wasted bytes too. They come first since their cure
        # is the opposite of the one below: more lanes would need still more memory.
        if traffic is not None and traffic.refetching_advice is not None:
            return f"the loop waits for input, and {traffic.refetching_advice}"

        waits = f"the loop waits for input {spent.wait / spent.wall:.0%} of the time"
        slowest_wave = self._slowest_wave
        if slowest_wave is not None and self._wave_seconds > _MOSTLY_WAVES * spent.wait:
            return (
                f"{waits}, mostly for waves to be built; {printable(slowest_wave.name)} was "
                f"{slowest_wave.seconds:.1f} s late: give the hosts one cache, so that they share "
                "that work, or build the waves beforehand with `hostglobal prepare --steps N`"
            )

        delays = self._delays_by_stage(spent)
        slowest = max(delays, key=delays.__getitem__)
        is_busy = sum(delays.values()) > _BUSY * spent.wall

        slow_peer = self._slow_peer(last_hosts)
        if slow_peer is not None and not is_busy:
            return f"{waits}, on a slow peer: look at the stats of host {slow_peer}"

        # Blocks come in bursts, so they can stall a host that is not busy on average.
        waste = _waste_factor(traffic)
        if slowest in _READING_STAGES and waste > _WASTEFUL:
            return (
                f"{waits}, and blocks are fetched for few of their rows: this host fetches "
                f"{waste:.1f} times the bytes that it uses. For a new run, try hg.Blocks with more "
                "lanes, at least four for each host; smaller blocks (row groups or files); or "
                "shuffle=True with a source that is read by record, such as plain JSONL, tars or "
                "hg.sources.tokenized"
            )
        if is_busy:
            return f"{waits}, mostly on {slowest}: {_CURES[slowest]}"
        return f"{waits}, though no stage is slow on average: try a higher prefetch"

    def _delays_by_stage(self, spent: _Clocks) -> dict[str, float]:
        """The seconds for which each stage has held up this host's input."""
        has_stages = any(self._stage_seconds)
        if not has_stages:
            return {"lifting": spent.lift, "the wrapped iterator": spent.read}
        return {
            "lifting": spent.lift,
            "fetching": spent.fetch,
            "stacking": spent.stack,
            "decoding": spent.decode / self.parallelism,
            "the transform": spent.transform / self.parallelism,
        }

    def _slow_peer(self, last_hosts: Mapping[int, float]) -> int | None:
        """The other host that arrives last in most rounds, if there is one."""
        for host, share in last_hosts.items():
            if host != self._host and share > _OFTEN_LAST:
                return host
        return None


def _waste_factor(traffic: Traffic | None) -> float:
    """How many bytes are fetched for each that is used, or 1 if that is unknown."""
    if traffic is None or not traffic.used_bytes:
        return 1.0
    return (traffic.fetched_bytes - traffic.ahead_bytes) / traffic.used_bytes
