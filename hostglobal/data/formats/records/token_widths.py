"""Notices raw tokens that are read with too narrow a dtype.

A raw file does not record its dtype. Read as uint16, ids of uint32 fall into halves, and every
second "token" is a high half: 0, or a little more for a vocabulary of over 65,536. All are valid
ids, so no bound finds the mistake. A file has one dtype throughout, so a few pages of it tell.
"""

from collections.abc import Sequence

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.files import File
from hostglobal.io.storage.ranges import read_ranges

_PAGE_BYTES = 2048
_WIDEST_BYTES = 8
_LARGEST_VOCABULARY = 1 << 19
_LEAST_DISTINCT_IDS = 4  # with fewer, a file may be padding or a short pattern


def refuse_wider_ids(files: Sequence[tuple[File, np.dtype]]) -> None:
    """Raises if any file's ids seem to be wider than the dtype that is given beside it."""
    # The start, the middle and the end of each, at offsets that suit every width.
    ranges = []
    for file, _ in files:
        for place in (0, file.size // 2, max(0, file.size - _PAGE_BYTES)):
            start = place - place % _WIDEST_BYTES
            ranges.append((file, start, min(_PAGE_BYTES, file.size - start)))
    pages = read_ranges(ranges) if ranges else []

    for number, (file, dtype) in enumerate(files):
        own_pages = pages[3 * number : 3 * number + 3]
        for width in (8, 4, 2):
            if width <= dtype.itemsize or file.size % width:
                continue
            if _are_pieces_of_ids(b"".join(own_pages), dtype, width):
                raise SourceError(
                    f"{file.name} seems to hold ids of {width} bytes: read as {dtype}, each is "
                    f'followed by a 0 or nearly so. Pass dtype="uint{8 * width}"; or if {dtype} is '
                    "right, save the tokens as .npy, which records it."
                )


def _are_pieces_of_ids(data: bytes, dtype: np.dtype, width: int) -> bool:
    """Whether the data, `width` bytes at a time, is varied ids with little in their high parts."""
    ids = np.frombuffer(data, np.dtype(f"u{width}").newbyteorder(dtype.byteorder))
    if len(np.unique(ids)) < _LEAST_DISTINCT_IDS:
        return False
    narrow_limit = 1 << (8 * dtype.itemsize)
    if int(ids.max()) < narrow_limit:
        return True

    # Ids beyond the narrow dtype need more evidence: small ids in pairs give such numbers too.
    low_parts = ids % narrow_limit
    is_varied = len(np.unique(low_parts[low_parts > 255])) >= _LEAST_DISTINCT_IDS
    return is_varied and int(ids.max()) < _LARGEST_VOCABULARY
