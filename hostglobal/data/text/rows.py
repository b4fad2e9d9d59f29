"""From segments to the arrays of packed rows.

A *piece* is a segment, or the padding that ends a row. The work for each is a slice at most.
"""

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.grouping import pieces
from hostglobal.data.stored_tokens import TokenBuffer

_INT32, _BOOL = np.dtype(np.int32), np.dtype(bool)


def make_rows(
    counts: np.ndarray,
    pairs: np.ndarray,
    tokens: TokenBuffer,
    loss_mask: TokenBuffer | None,
    seq_len: int,
    pad_id: int,
) -> dict[str, np.ndarray]:
    """Each row has its count of segments, and each of those so many `pairs`."""
    shape, (rows, ranks) = (len(counts), seq_len), pieces(counts)
    real = np.arange(len(pairs)) + rows  # among the pieces; every row's padding may be empty
    sizes, ids = np.zeros(len(pairs) + len(counts), np.int64), np.zeros(real[-1] + 2, _INT32)
    sizes[real], ids[real] = pairs, ranks + 1
    padding = np.cumsum(counts + 1) - 1
    sizes[padding] = seq_len - np.add.reduceat(pairs, padding - counts - np.arange(len(counts)))
    stops = np.cumsum(sizes)

    def laid_out(found: TokenBuffer, skip: int) -> np.ndarray:
        """As many of each segment's values as it has pairs, after the first `skip`; then zeros."""
        width, memory = found.values.itemsize, found.values.view(np.uint8).data
        starts, zeros = (found.starts + skip) * width, memoryview(bytes(seq_len * width))
        parts = [memory[a:b] for a, b in zip(starts.tolist(), (starts + pairs * width).tolist())]
        for row in np.flatnonzero(sizes[padding])[::-1].tolist():
            parts.insert(padding[row] - row, zeros[: sizes[padding[row]] * width])
        return np.frombuffer(b"".join(parts), found.values.dtype).reshape(shape)

    inputs, targets, positions = (buffers.empty(shape, _INT32) for _ in range(3))
    segment_ids, mask = np.repeat(ids, sizes).reshape(shape), buffers.empty(shape, _BOOL)
    np.greater(segment_ids, 0, out=mask)
    np.copyto(inputs, laid_out(tokens, 0), casting="unsafe")
    targets[:, :-1], targets[:, -1] = inputs[:, 1:], 0
    targets.reshape(-1)[stops[real] - 1] = tokens.values[tokens.starts + pairs]
    if pad_id:
        inputs[~mask] = targets[~mask] = pad_id
    begins = np.repeat(((stops - sizes) % seq_len).astype(_INT32), sizes).reshape(shape)
    np.subtract(np.arange(seq_len, dtype=_INT32), begins, out=positions)
    for row in np.flatnonzero(sizes[padding]).tolist():
        positions[row, -sizes[padding[row]] :] = 0
    if loss_mask is not None:
        mask[...] = laid_out(loss_mask, 1)
    return {
        "inputs": inputs,
        "targets": targets,
        "segment_ids": segment_ids,
        "positions": positions,
        "loss_mask": mask,
    }
