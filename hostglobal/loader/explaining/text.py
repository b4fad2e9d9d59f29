"""An explanation's facts on one screen."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base.errors import array_type, printable, ranges, size_of

_MOST_READERS = 8
_MOST_LEAVES = 12


def render(facts: Mapping[str, Any]) -> str:
    axes = " × ".join(f"{printable(name)} {size}" for name, size in facts["mesh"].items())
    leaves = [_leaf_row(leaf) for leaf in facts["leaves"]]
    readers = [_reader_row(reader) for reader in facts["readers"]]
    parts = [
        f"mesh: {axes}, on {facts['hosts']:,} host(s) with {facts['devices']:,} device(s)\n"
        + textwrap.fill(f"device order: {facts['device_order']}", 100),
        table(
            ["leaf", "spec", "global", "a host supplies", "a device stores"], leaves, _MOST_LEAVES
        ),
        table(["hosts", "read rows", ""], readers, _MOST_READERS),
        _repeats(facts),
        *(textwrap.fill(printable(note), 100) for note in facts["notes"]),
    ]
    return "\n\n".join(parts)


def _leaf_row(leaf: Mapping[str, Any]) -> list[str]:
    name = leaf["name"].removeprefix("batch").replace('["', ".").replace('"]', "").lstrip(".")
    if leaf["spec"] is None:
        return [name or "batch", "host", "stays on the host", "", ""]
    entries = [a[0] if len(a) == 1 else f"[{', '.join(a)}]" if a else "null" for a in leaf["spec"]]
    whole, device = leaf["global"], leaf["device"]
    least, *_, most = sorted(leaf["host"] * 2, key=lambda each: each["bytes"])
    host = f"{most['shape']} {size_of(most['bytes'])}"
    return [
        name or "batch",
        f"[{', '.join(entries)}]",
        f"{array_type(leaf['dtype'], whole['shape'])} {size_of(whole['bytes'])}",
        host if least is most else f"{least['shape']} to {host}",
        f"{device['shape']} {size_of(device['bytes'])}",
    ]


def _reader_row(reader: Mapping[str, Any]) -> list[str]:
    runs = [str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in reader["rows"]]
    rows = ", ".join(runs[:4]) + (f" and {len(runs) - 4} more runs" if len(runs) > 4 else "")
    count = len(reader["hosts"])
    return [ranges(reader["hosts"], most=4), rows, f"{count} replicas" if count > 1 else ""]


def _repeats(facts: Mapping[str, Any]) -> str:
    rows, read = facts["batch_size"], facts["rows_read"]
    if read == rows:
        return f"Each of the {rows:,} rows of a batch is read once."
    lifted = [leaf for leaf in facts["leaves"] if leaf["spec"] is not None]
    supplied = sum(each["bytes"] * len(each["hosts"]) for leaf in lifted for each in leaf["host"])
    extra = supplied - sum(leaf["global"]["bytes"] for leaf in lifted)
    return (
        f"Hosts read {read:,} rows for each batch of {rows:,}, or {read / rows:.3g} times the "
        f"data: {size_of(extra)} a step are repeats."
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], most: int) -> str:
    shown = [header, *rows] if len(rows) <= most else [header, *rows[: most - 2], rows[-1]]
    shown = [list(map(printable, row)) for row in shown]
    widths = [max(len(row[i]) for row in shown) for i in range(len(header))]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if len(rows) > most:
        lines.insert(-1, f"... {len(rows) - most + 1:,} more; --json lists them all")
    return "\n".join(lines)
