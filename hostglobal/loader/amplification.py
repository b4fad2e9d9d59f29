"""Warns if, under `Blocks`, several hosts would each fetch the same blocks, and finds a cure."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.rows import full_shares
from hostglobal.loader.order.blocks import MOST_LANES, Blocks
from hostglobal.loader.order.sharing import Fetched, Sample
from hostglobal.loader.spec import StreamSpec

logger = logging.getLogger("hostglobal")

_TOLERATED = 1.25
_AIM = 1.2  # for advice, since an estimate may be low
_SPANS_SAMPLED = 3
_LEAST_SPAN = 0.1  # of the run
_LANES_A_HOST = (1, 4, 8, 16, 32)
_LARGER_BATCHES = (1, 2, 4, 8, 16)
_SMALLER_BLOCKS = (1, 4, 16, 64)


def warn_of_amplification(spec: StreamSpec, shares: Mapping[str, Shares], grid: HostGrid) -> None:
    """`shares` has the ways in which the leaves' rows are split among the hosts of `grid`."""
    parts = {
        number: Fetched(part.block_rows, int(part.dataset.blocks.decoded.sizes.sum()))
        for number, part in enumerate(spec.parts)
        if part.block_rows is not None and part.dataset.blocks is not None
    }
    if not parts or len(grid.hosts) == 1 or not isinstance(spec.shuffle, Blocks):
        return
    owners = _owners(min(shares.values(), key=lambda each: each.count, default=full_shares(grid)))
    lanes = spec.shuffle.lanes
    found = [(x.amplification(parts, lanes, size, owners), size, x) for x, size in _samples(spec)]
    if found and (worst := max(found, key=lambda each: each[0]))[0] > _TOLERATED:
        times, size, sample = worst
        logger.warning(
            "With Blocks(lanes=%d) and batches of %d, the %d hosts will fetch about %.1f times the "
            "bytes that they use, since several of them read each block. For a new run, %s"
            "pass shuffle=True with a source that is read by record, such as plain JSONL, tars or "
            "hg.sources.tokenized.",
            *(lanes, size, len(grid.hosts), times, _cure(sample, parts, size, owners)),
        )


def _owners(shares: Shares) -> np.ndarray:
    """A number for the host that reads each shard. Replicas read the same rows by right."""
    first = np.full(shares.count, shares.pair_hosts.max())
    np.minimum.at(first, shares.pair_shards, shares.pair_hosts)
    return np.unique(first, return_inverse=True)[1]


def _samples(spec: StreamSpec) -> Iterator[tuple[Sample, int]]:
    """From the longest spans with one batch size and one set of weights, each with that size."""
    lengths = np.array([len(part.dataset) for part in spec.parts])
    changes = sorted({*spec.stages.starts, *spec.steps.sizes})
    end = spec.total or changes[-1] + max(changes[-1], int(lengths.sum()))
    spans = [(min(stop, end) - start, start) for start, stop in zip(changes, [*changes[1:], end])]
    for rank, (span, start) in enumerate(sorted(spans, reverse=True)[:_SPANS_SAMPLED]):
        if not rank or span >= _LEAST_SPAN * end:
            start = spec.steps.start_of_batch(start)
            size = spec.steps.size_at(start + span - 1)
            sample = Sample(spec.stages, lengths, start, spec.total or 1 << 63, size)
            if sample.rows >= size:
                yield sample, size


def _cure(sample: Sample, parts: Mapping[int, Fetched], size: int, owners: np.ndarray) -> str:
    """The least change that the estimate favours: other lanes, then blocks, then batches."""
    least = 1 << int(owners.max()).bit_length()  # a lane for each host
    choices = [least * times for times in _LANES_A_HOST if least * times <= MOST_LANES]

    def best(rows: int, cut: int) -> tuple[float, int]:
        smaller = {number: part._replace(cut=cut) for number, part in parts.items()}
        return min((sample.amplification(smaller, n, rows, owners), n) for n in choices)

    for rows in (size * times for times in _LARGER_BATCHES if 4 * size * times <= sample.rows):
        for cut in _SMALLER_BLOCKS if best(rows, _SMALLER_BLOCKS[-1])[0] <= _AIM else ():
            times, lanes = best(rows, cut)
            if times <= _AIM:
                changes = [f"use Blocks(lanes={lanes})", *[f"batch_size={rows}"] * (rows > size)]
                changes += [f"blocks (row groups, files or size) {cut} times smaller"] * (cut > 1)
                return f"{' and '.join(changes)}, for about {times:.1f}; or "
    return ""
