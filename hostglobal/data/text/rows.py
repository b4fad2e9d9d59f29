"""From segments to the arrays of packed rows.

This runs at every step, so no Python loop runs for each token. The batch is seen as one line of
*pieces*: each row's segments, and then the padding that ends it, which may be empty. Every array is
made by repeating a value for each piece, or by joining a slice for each.

With `seq_len=6`, the documents `[1, 2, 9]` and `[3, 4, 5, 9]` make this row:

    inputs       1 2 3 4 5 0
    targets      2 9 4 5 9 0
    segment_ids  1 1 2 2 2 0
    positions    0 1 0 1 2 0
    loss_mask    1 1 1 1 1 0
"""

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.grouping import pieces
from hostglobal.data.stored_tokens import TokenBuffer

ROW_COLUMNS = ("inputs", "targets", "segment_ids", "positions", "loss_mask")

_INT32 = np.dtype(np.int32)
_BOOL = np.dtype(bool)


def make_rows(
    segment_counts: np.ndarray,
    pairs: np.ndarray,
    tokens: TokenBuffer,
    loss_mask: TokenBuffer | None,
    seq_len: int,
    pad_id: int,
) -> dict[str, np.ndarray]:
    """The `ROW_COLUMNS` of a batch of rows.

    Args:
      segment_counts: For each row.
      pairs: For each segment, how many places of its row it takes. It has one more token than that.
      tokens: Each segment's.
      loss_mask: Which of those are targets, or None if all are.
      seq_len: The length of a row.
      pad_id: The token that fills the rest of a row.
    """
    shape = (len(segment_counts), seq_len)
    row_of_segment, rank_in_row = pieces(segment_counts)
    segment_stops = np.cumsum(segment_counts)
    padding = seq_len - np.add.reduceat(pairs, segment_stops - segment_counts)
    padded_rows = np.flatnonzero(padding).tolist()

    # Each earlier row puts one piece of padding before a segment.
    piece_of_segment = np.arange(len(pairs)) + row_of_segment
    piece_of_padding = segment_stops + np.arange(len(segment_counts))
    piece_sizes = np.empty(len(pairs) + len(segment_counts), np.int64)
    piece_sizes[piece_of_segment] = pairs
    piece_sizes[piece_of_padding] = padding
    piece_stops = np.cumsum(piece_sizes)

    def laid_out(buffer: TokenBuffer, skip: int) -> np.ndarray:
        """As many of each segment's values as it has pairs, after the first `skip`; then zeros."""
        # Slices of a memoryview cost much less to make and to join than those of an array.
        width = buffer.values.itemsize
        memory = buffer.values.view(np.uint8).data
        starts = (buffer.starts + skip) * width
        stops = starts + pairs * width
        slices = [memory[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

        zeros = memoryview(bytes(seq_len * width))
        for row in reversed(padded_rows):  # so that no insertion moves the place of the next
            slices.insert(segment_stops[row], zeros[: padding[row] * width])
        return np.frombuffer(b"".join(slices), buffer.values.dtype).reshape(shape)

    piece_ids = np.zeros(len(piece_sizes), _INT32)
    piece_ids[piece_of_segment] = rank_in_row + 1
    segment_ids = np.repeat(piece_ids, piece_sizes).reshape(shape)
    mask = buffers.empty(shape, _BOOL)
    np.greater(segment_ids, 0, out=mask)

    inputs = buffers.empty(shape, _INT32)
    np.copyto(inputs, laid_out(tokens, skip=0), casting="unsafe")

    # A target is the next input, except at a segment's end, where it is the token that is no input.
    targets = buffers.empty(shape, _INT32)
    targets[:, :-1] = inputs[:, 1:]
    targets[:, -1] = 0
    last_places = piece_stops[piece_of_segment] - 1
    targets.reshape(-1)[last_places] = tokens.values[tokens.starts + pairs]
    if pad_id:
        is_padding = ~mask
        inputs[is_padding] = pad_id
        targets[is_padding] = pad_id

    # A position is a place's column, less the column at which its piece starts.
    first_columns = ((piece_stops - piece_sizes) % seq_len).astype(_INT32)
    first_column_of_place = np.repeat(first_columns, piece_sizes).reshape(shape)
    positions = buffers.empty(shape, _INT32)
    np.subtract(np.arange(seq_len, dtype=_INT32), first_column_of_place, out=positions)
    for row in padded_rows:
        positions[row, -padding[row] :] = 0

    # A place counts in the loss if its target does, which is one token further on.
    if loss_mask is not None:
        mask[...] = laid_out(loss_mask, skip=1)
    return {
        "inputs": inputs,
        "targets": targets,
        "segment_ids": segment_ids,
        "positions": positions,
        "loss_mask": mask,
    }
