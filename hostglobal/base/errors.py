"""The library's errors, and the phrases that their messages share."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence


class HostGlobalError(Exception):
    """The base of every error that hostglobal raises."""

    _has_tables = False

    def __str__(self) -> str:
        """Messages quote users' names and paths, which must not drive a terminal or fake a line."""
        text = super().__str__()
        return "\n".join(map(printable, text.split("\n"))) if self._has_tables else printable(text)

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


def printable(text: str) -> str:
    """`text` with its control characters, line breaks included, written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def ranges(numbers: Iterable[int], *, most: int = 8) -> str:
    """`0-6, 9` for those numbers, cut short after `most` runs."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most])
    rest = sum(b - a + 1 for a, b in runs[most:])
    return f"{text} and {rest} more" if rest else text


def name_hosts(hosts: Iterable[int]) -> str:
    """`host 7`, or `hosts 0-6, 9`."""
    hosts = set(hosts)
    return f"{'host' if len(hosts) == 1 else 'hosts'} {ranges(hosts)}"


def with_machines(message: str, name_of: Callable[[int], str | None], *, most: int = 8) -> str:
    """`message`, and then the machine of each host that it names; the odd ones out first.

    On a TPU pod, a host's number is not that of the worker which one logs in to.
    """
    groups = [
        [range(int(a), int(b or a) + 1) for a, b in re.findall(r"(\d+)(?:-(\d+))?", listed)]
        for listed in re.findall(r"\bhosts? (\d{1,5}\b(?:(?:-|, )\d{1,5}\b)*)", message)
    ]
    groups.sort(key=lambda runs: sum(map(len, runs)))
    hosts = dict.fromkeys(host for runs in groups for run in runs for host in run[:most])
    named = [f"host {h} ({printable(name)})" for h in list(hosts)[:most] if (name := name_of(h))]
    if not named:
        return message
    more = ", and others" * (len(hosts) > most)
    return message + ("\n" if "\n" in message else " ") + f"Machines: {', '.join(named)}{more}."


def host_table(found: dict[int, str], *, most: int = 8) -> str:
    """A line for each distinct finding, beside the hosts that it was found on."""
    groups: dict[str, list[int]] = {}
    for host in sorted(found):
        groups.setdefault(found[host], []).append(host)
    # The odd ones out matter most, so they survive the cut together with the majority.
    by_size = sorted(groups, key=lambda text: len(groups[text]))
    kept = {*by_size[: most - 1], by_size[-1]}
    rows = [(name_hosts(hosts), text) for text, hosts in groups.items() if text in kept]
    width = max(len(hosts) for hosts, _ in rows)
    below = "\n" + " " * (width + 5)
    lines = [f"  {hosts:<{width}}   " + text.replace("\n", below) for hosts, text in rows]
    if len(groups) > len(kept):
        lines.append(f"  and {len(groups) - len(kept)} more variants")
    return "\n".join(lines)


def array_type(dtype: object, shape: Sequence[int]) -> str:
    """`int32[8, 2048]`."""
    return f"{dtype}{list(shape)}"


def size_of(count: float) -> str:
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
    names = [str(choice)[:100] for choice in choices]
    close = difflib.get_close_matches(str(word)[:100].lower(), names, n=1)
    if close:
        return f'Did you mean "{close[0]}"?'
    more = ", ..." if len(names) > 20 else ""
    return f"The choices are: {', '.join(names[:20]) or 'none'}{more}."


def summarise(error: BaseException, *, most: int = 2000) -> str:
    """An exception's type, message and notes, short enough to send to every host."""
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return text if len(text) <= most else text[:most] + " ..."
