"""An explanation's facts on one screen.

However many hosts and leaves there are, the text stays short: long lists are cut, and say so.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base.errors import array_type, printable, ranges, size_of

_WIDTH = 100
_MOST_READERS = 8
_MOST_LEAVES = 12
_MOST_RUNS = 4  # of consecutive hosts or rows, in one cell


def render(facts: Mapping[str, Any]) -> str:
    """The mesh, a table of the leaves, a table of who reads which rows, and any notes."""
    axes = " × ".join(f"{printable(name)} {size}" for name, size in facts["mesh"].items())
    mesh = f"mesh: {axes}, on {facts['hosts']:,} host(s) with {facts['devices']:,} device(s)"
    device_order = textwrap.fill(f"device order: {facts['device_order']}", _WIDTH)

    leaf_header = ["leaf", "spec", "global", "a host supplies", "a device stores"]
    leaf_rows = [_leaf_row(leaf) for leaf in facts["leaves"]]
    reader_rows = [_reader_row(reader) for reader in facts["readers"]]
    paragraphs = [
        f"{mesh}\n{device_order}",
        table(leaf_header, leaf_rows, _MOST_LEAVES),
        table(["hosts", "read rows", ""], reader_rows, _MOST_READERS),
        _repeats(facts),
    ]
    lazy_rows = [_lazy_row(leaf) for leaf in facts["leaves"] if "lazy" in leaf]
    if lazy_rows:
        lazy_header = ["lazy leaf", "chunks", "a host holds", "and fetches about"]
        paragraphs.append(table(lazy_header, lazy_rows, _MOST_LEAVES))
    paragraphs += [textwrap.fill(printable(note), _WIDTH) for note in facts["notes"]]
    return "\n\n".join(paragraphs)


def _leaf_row(leaf: Mapping[str, Any]) -> list[str]:
    name = _short_name(leaf["name"])
    if leaf["spec"] is None:
        return [name, "host", "stays on the host", "", ""]

    by_size = sorted(leaf["host"], key=lambda supplied: supplied["bytes"])
    largest = by_size[-1]
    on_host = f"{largest['shape']} {size_of(largest['bytes'])}"
    if len(by_size) > 1:
        on_host = f"{by_size[0]['shape']} to {on_host}"

    spec = ", ".join(_spec_entry(axes) for axes in leaf["spec"])
    whole = leaf["global"]
    on_device = leaf["device"]
    return [
        name,
        f"[{spec}]",
        f"{array_type(leaf['dtype'], whole['shape'])} {size_of(whole['bytes'])}",
        on_host,
        f"{on_device['shape']} {size_of(on_device['bytes'])}",
    ]


def _lazy_row(leaf: Mapping[str, Any]) -> list[str]:
    lazy = leaf["lazy"]
    return [
        _short_name(leaf["name"]),
        "none" if lazy["chunks"] is None else str(lazy["chunks"]),
        size_of(lazy["held_bytes"]),
        f"{size_of(lazy['fetched_bytes'])} a step",
    ]


def _short_name(path: str) -> str:
    """Shortens `batch["a"]["b"]` to `a.b`."""
    dotted = path.removeprefix("batch").replace('["', ".").replace('"]', "")
    return dotted.lstrip(".") or "batch"


def _spec_entry(axes: Sequence[str]) -> str:
    """The mesh axes that split one dimension, as a YAML file would give them."""
    if not axes:
        return "null"
    if len(axes) == 1:
        return axes[0]
    return f"[{', '.join(axes)}]"


def _reader_row(reader: Mapping[str, Any]) -> list[str]:
    runs = [
        str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in reader["rows"]
    ]
    rows = ", ".join(runs[:_MOST_RUNS])
    if len(runs) > _MOST_RUNS:
        rows += f" and {len(runs) - _MOST_RUNS} more runs"
    hosts = reader["hosts"]
    replicas = f"{len(hosts)} replicas" if len(hosts) > 1 else ""
    return [ranges(hosts, most=_MOST_RUNS), rows, replicas]


def _repeats(facts: Mapping[str, Any]) -> str:
    """Says how much is read more than once, by replicas."""
    rows = facts["batch_size"]
    rows_read = facts["rows_read"]
    if rows_read == rows:
        return f"Each of the {rows:,} rows of a batch is read once."

    repeated_bytes = 0
    for leaf in facts["leaves"]:
        if leaf["spec"] is not None:
            supplied_bytes = sum(piece["bytes"] * len(piece["hosts"]) for piece in leaf["host"])
            repeated_bytes += supplied_bytes - leaf["global"]["bytes"]
    if any("lazy" in leaf for leaf in facts["leaves"]):
        return (
            f"Hosts read {rows_read:,} rows for each batch of {rows:,}, but of a lazy leaf only "
            f"their own blocks: {size_of(repeated_bytes)} a step are repeats."
        )
    return (
        f"Hosts read {rows_read:,} rows for each batch of {rows:,}, or {rows_read / rows:.3g} "
        f"times the data: {size_of(repeated_bytes)} a step are repeats."
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], most: int) -> str:
    """Aligns cells in columns. Of more than `most` rows, it shows the first ones and the last."""
    is_cut = len(rows) > most
    # A cut table has `most` lines too, one of which says what is missing.
    shown_rows = [*rows[: most - 2], rows[-1]] if is_cut else rows
    cells = [list(map(printable, row)) for row in [header, *shown_rows]]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if is_cut:
        lines.insert(-1, f"... {len(rows) - len(shown_rows):,} more; --json lists them all")
    return "\n".join(lines)
