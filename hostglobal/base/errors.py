"""The library's errors, and the phrases that their messages share.

Every error is a `HostGlobalError`. Its message says what is wrong, where, and how to mend it. The
functions below the classes write the parts that many messages have, such as a list of hosts or the
nearest valid name, so that these read alike everywhere.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

# What `name_hosts` writes, and one run of numbers in that.
_NAMED_HOSTS = re.compile(r"\bhosts? (\d{1,5}\b(?:(?:-|, )\d{1,5}\b)*)")
_RUN = re.compile(r"(\d+)(?:-(\d+))?")


class HostGlobalError(Exception):
    """The base of every error that hostglobal raises."""

    _has_tables = False  # whether line breaks in the message are our own, and so must stay

    def __str__(self) -> str:
        # Messages quote users' names and paths, which must not drive a terminal or fake a line.
        text = super().__str__()
        if self._has_tables:
            return "\n".join(printable(line) for line in text.split("\n"))
        return printable(text)

    def add_note(self, note: str) -> None:
        """Escapes a note, which a traceback prints as it is."""
        super().add_note(printable(note))


class PartitionError(HostGlobalError, ValueError):
    """A batch, a partition and a mesh do not fit each other."""


class DtypeError(HostGlobalError, ValueError):
    """A leaf cannot go to a device without losing its values."""


class ConfigError(HostGlobalError, ValueError):
    """An argument or a configuration file is wrong."""


class HostMismatchError(HostGlobalError):
    """Hosts disagree on a step, a value or a setting."""

    _has_tables = True


class HostFailedError(HostGlobalError):
    """Another host raised, or closed its iterator."""

    _has_tables = True


class HostTimeoutError(HostGlobalError):
    """Some hosts did not arrive in time."""


class StateError(HostGlobalError):
    """A saved state does not fit this stream, or the stream is closed or used up."""


class SourceError(HostGlobalError):
    """Data is missing or damaged, or its examples do not fit in one batch."""


class BadRecordError(SourceError):
    """One record was read, but cannot be decoded. `skip_bad` may pass over it."""


class NothingKeptError(SourceError):
    """Some files, or a step on them, leave no example. A `Rolling` passes over such a wave."""


class NothingUsableError(NothingKeptError):
    """There were records to read, but each was dropped."""


def printable(text: str) -> str:
    """`text` with its control characters, line breaks included, written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def ranges(numbers: Iterable[int], *, most: int = 8) -> str:
    """Numbers written as `0-6, 9`, and cut short after `most` runs."""
    runs: list[range] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))

    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most]]
    text = ", ".join(shown)
    left_out = sum(len(run) for run in runs[most:])
    return f"{text} and {left_out} more" if left_out else text


def name_hosts(hosts: Iterable[int]) -> str:
    """Hosts written as `host 7`, or as `hosts 0-6, 9`."""
    hosts = set(hosts)
    noun = "host" if len(hosts) == 1 else "hosts"
    return f"{noun} {ranges(hosts)}"


def with_machines(message: str, name_of: Callable[[int], str | None], *, most: int = 8) -> str:
    """`message`, and then the machine of each host that it names; the odd ones out first.

    On a TPU pod, a host's number is not that of the worker which one logs in to.
    """
    hosts = _hosts_named_in(message, most_of_a_run=most)
    machines = []
    for host in hosts[:most]:
        name = name_of(host)
        if name:
            machines.append(f"host {host} ({printable(name)})")
    if not machines:
        return message

    if len(hosts) > most:
        machines.append("and others")
    separator = "\n" if "\n" in message else " "
    return f"{message}{separator}Machines: {', '.join(machines)}."


def _hosts_named_in(message: str, *, most_of_a_run: int) -> list[int]:
    """The hosts that `name_hosts` wrote into a message, with those of small groups first."""
    groups = []
    for listed in _NAMED_HOSTS.findall(message):
        runs = [range(int(first), int(last or first) + 1) for first, last in _RUN.findall(listed)]
        groups.append(runs)
    groups.sort(key=lambda runs: sum(map(len, runs)))

    hosts: list[int] = []
    for runs in groups:
        for run in runs:
            hosts += run[:most_of_a_run]
    return list(dict.fromkeys(hosts))


def host_table(findings: dict[int, str], *, most: int = 8) -> str:
    """A line for each distinct finding, beside the hosts that it was found on."""
    hosts_by_text: dict[str, list[int]] = {}
    for host in sorted(findings):
        hosts_by_text.setdefault(findings[host], []).append(host)

    # The odd ones out matter most, so they survive the cut together with the majority.
    rarest_first = sorted(hosts_by_text, key=lambda text: len(hosts_by_text[text]))
    kept = {*rarest_first[: most - 1], rarest_first[-1]}
    rows = [(name_hosts(hosts), text) for text, hosts in hosts_by_text.items() if text in kept]

    width = max(len(hosts) for hosts, _ in rows)
    lines = []
    for hosts, text in rows:
        label = f"  {hosts:<{width}}   "
        lines.append(label + text.replace("\n", "\n" + " " * len(label)))
    if len(hosts_by_text) > len(kept):
        lines.append(f"  and {len(hosts_by_text) - len(kept)} more variants")
    return "\n".join(lines)


def array_type(dtype: object, shape: Sequence[int]) -> str:
    """An array's dtype and shape, written as `int32[8, 2048]`."""
    return f"{dtype}{list(shape)}"


def size_of(count: float) -> str:
    """A number of bytes, written as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def nearest_multiples(size: int, unit: int) -> str:
    """The two positive multiples of `unit` around `size`, as `4 or 8`."""
    below = max(size // unit, 1) * unit
    return f"{below} or {below + unit}"


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    # Names are cut short, since comparing two takes time that grows with both lengths.
    names = [str(choice)[:100] for choice in choices]
    close = difflib.get_close_matches(str(word)[:100].lower(), names, n=1)
    if close:
        return f'Did you mean "{close[0]}"?'
    listed = ", ".join(names[:20]) or "none"
    if len(names) > 20:
        listed += ", ..."
    return f"The choices are: {listed}."


def summarise(error: BaseException, *, most: int = 2000) -> str:
    """An exception's type, message and notes, short enough to send to every host."""
    notes = getattr(error, "__notes__", ())
    text = "\n".join([f"{type(error).__name__}: {error}", *notes])
    return text if len(text) <= most else text[:most] + " ..."
