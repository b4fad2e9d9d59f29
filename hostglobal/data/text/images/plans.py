"""Which documents go into which row, when some have images. Saved states rely on it.

It differs from plain `fit` (../plans.py) in two ways. A row has two kinds of room, for tokens and
for images, and both should run out together. And a row's images are read from the data's own
blocks, so documents are arranged within *groups* of whole blocks. No block then serves two groups,
and a shuffle by those fetches each block once.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from hostglobal.data.text.plans import WINDOW

# Smaller groups would waste more, as the last row of each is half empty. Larger ones would need
# more memory, and cost more where two hosts share one at the end of a lane.
_ROWS_IN_A_GROUP = 32


def group_starts(
    cuts: Sequence[int],
    lengths: np.ndarray,
    image_counts: np.ndarray,
    seq_len: int,
    max_images: int | None,
) -> list[int]:
    """Those of the `cuts` between blocks at which a group starts. Each has enough for some rows."""
    tokens_before = np.append(0, np.cumsum(np.minimum(lengths, seq_len)))
    images_before = np.append(0, np.cumsum(image_counts))
    starts = [0]
    for cut in cuts:
        start = starts[-1]
        row_count = (tokens_before[cut] - tokens_before[start]) // seq_len
        if max_images is not None:
            row_count = max(row_count, (images_before[cut] - images_before[start]) // max_images)
        if row_count >= _ROWS_IN_A_GROUP or cut - start >= WINDOW:
            starts.append(cut)
    return starts


def windows_of(starts: Sequence[int], document_count: int) -> np.ndarray:
    """For each document, the first of those that it is arranged with. A long group has several."""
    numbers = np.arange(document_count)
    group_start = np.repeat(starts, np.diff([*starts, document_count]))
    return np.asarray(numbers - (numbers - group_start) % WINDOW)


def arrange(
    sizes: list[int],
    image_counts: list[int],
    seq_len: int,
    max_images: int | None,
    max_segments: int | None,
) -> list[int]:
    """The row of each document, counting from 0. `sizes` are their pairs, and each fits a row.

    Rows are filled one at a time. For each number of images, the longest document that still fits
    is a candidate. Of those, the row takes the one whose tokens and images best match the room that
    is left, by their dot product. Each kind of room counts by how many rows the remaining documents
    need of it, so the scarcer is used up first.
    """
    if max_images is None:
        image_counts = [0] * len(sizes)
        max_images = 1

    # By their number of images, the documents that have no row yet. The shortest is first.
    waiting: dict[int, list[tuple[int, int]]] = {count: [] for count in sorted(set(image_counts))}
    for size, negated_place in sorted((size, -place) for place, size in enumerate(sizes)):
        waiting[image_counts[-negated_place]].append((size, negated_place))

    rows = [0] * len(sizes)
    tokens_left = sum(sizes)
    images_left = sum(image_counts)
    row = 0
    while tokens_left:
        # Each term of the product is a share of a row, so it is scaled to stay a whole number.
        token_weight = tokens_left * max_images**3
        image_weight = images_left * seq_len**3
        token_room = seq_len
        image_room = max_images
        segment_count = 0

        while segment_count != max_segments:
            candidates = []
            for count, documents in waiting.items():
                fitting = bisect.bisect_right(documents, (token_room, 0))
                if count <= image_room and fitting:
                    size, _ = documents[fitting - 1]
                    match = token_weight * size * token_room + image_weight * count * image_room
                    candidates.append((match, count, fitting - 1))
            if not candidates:
                break

            _, count, place = max(candidates)
            size, negated_place = waiting[count].pop(place)
            rows[-negated_place] = row
            token_room -= size
            image_room -= count
            tokens_left -= size
            images_left -= count
            segment_count += 1
        row += 1
    return rows
