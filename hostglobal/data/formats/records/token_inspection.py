"""Finds out what a flat file of tokens holds, and refuses one that is something else.

A raw file has no mark and no dtype, so any file at all could be read as tokens, and a run would
train on noise. We therefore look for what else it might be: another format, plain text, or ids of
another width.

The result for a file is a *summary*. That of a file in a bucket is kept in the cache. It has:

- `dtype`, `offset` and `length`: the tokens' type, the byte at which they start, and their number.
- `opening` and `largest`: the digest of the first few tokens, and the largest of those.
- `width_fits`: that the width of its ids has been checked.
"""

import re
import struct
from collections.abc import Sequence

import numpy as np

from hostglobal.base.digest import digest_of_arrays
from hostglobal.base.errors import SourceError
from hostglobal.data.formats.recognise import recognise
from hostglobal.data.formats.records.npy import NPY_MAGIC, Npy
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.io.storage.files import File
from hostglobal.io.storage.ranges import read_ranges

_DIGESTED_TOKENS = 64

_LLM_C_HEADER_BYTES = 1024
_LLM_C_MAGICS = (20240520, 20240801)

# The control characters that text has no use for.
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0e-\x19\x1c-\x1f\x7f]")
_SHORTEST_TEXT = 12  # bytes; fewer may well be tokens

_PAGE_BYTES = 2048
_PAGES_OF_A_FILE = 3
_WIDEST_BYTES = 8
_LARGEST_VOCABULARY = 1 << 19
_LEAST_DISTINCT_IDS = 4  # with fewer, a file may be padding or a short pattern


def inspect_files(files: Sequence[File], dtype: np.dtype | None) -> list[Summary]:
    """Gives the summary of each file. `dtype` is the one that the user states, if any."""
    if not any(file.is_remote for file in files):
        return [_inspect(file, dtype) for file in files]  # as quick as reading the cache

    def make(number: int, _: Job) -> Contents:
        return _inspect(files[number], dtype), b""

    keys = keys_of(files, None if dtype is None else dtype.str)
    summaries = build(Recipe(Kind("tokens"), keys, make, is_network_bound=True)).summaries

    # A released summary does not say that its file's ids are as wide as its dtype.
    unchecked = [
        (file, np.dtype(summary["dtype"]))
        for file, summary in zip(files, summaries)
        if summary["offset"] == 0 and not summary.get("width_fits")
    ]
    _refuse_wider_ids(unchecked)
    return summaries


def _inspect(file: File, stated_dtype: np.dtype | None) -> Summary:
    head = file.head()
    if head.startswith(NPY_MAGIC):
        dtype, offset = _layout_of_npy(file, stated_dtype)
    else:
        dtype, offset = _layout_of_raw(file, head, stated_dtype)

    length, extra_bytes = divmod(file.size - offset, dtype.itemsize)
    if extra_bytes:
        raise SourceError(
            f"{file.name} has {file.size} bytes, which is no whole number of {dtype} tokens. It is "
            "cut short, or its dtype is another."
        )

    opening_size = min(length, _DIGESTED_TOKENS) * dtype.itemsize
    opening_bytes = head[offset : offset + opening_size]
    if len(opening_bytes) < opening_size:
        (opening_bytes,) = file.read([offset], [opening_size])
    opening = np.frombuffer(opening_bytes, dtype).astype(np.int64)
    return {
        "dtype": dtype.str,
        "offset": offset,
        "length": length,
        "opening": digest_of_arrays([opening]),
        "largest": int(opening.max(initial=0)),
        "width_fits": True,
    }


def _layout_of_npy(file: File, stated_dtype: np.dtype | None) -> tuple[np.dtype, int]:
    """The dtype of a `.npy` file's tokens, and the byte at which they start."""
    array = Npy(file)
    if len(array.shape) != 1 or array.dtype.kind not in "iu":
        raise SourceError(
            f"{file.name} is {array.dtype}{list(array.shape)}, not one flat array of integers. "
            "For rows that are already cut, use hg.sources.arrays."
        )
    if stated_dtype is not None and stated_dtype.name != array.dtype.name:
        raise SourceError(f"{file.name} holds {array.dtype}, not {stated_dtype}. Leave dtype out.")
    return array.dtype, array.offset


def _layout_of_raw(file: File, head: bytes, dtype: np.dtype | None) -> tuple[np.dtype, int]:
    """The same for a raw file, whose dtype the user must state."""
    _refuse_other_formats(file, head, dtype)
    if dtype is None:
        raise SourceError(
            f'{file.name} does not record its dtype. Pass one, such as dtype="uint16".'
        )

    declared_count = _count_in_llm_c_header(head)
    if declared_count is None:
        _refuse_wider_ids([(file, dtype)])
        return dtype, 0

    token_bytes = file.size - _LLM_C_HEADER_BYTES
    if token_bytes != declared_count * dtype.itemsize:
        raise SourceError(
            f"{file.name} declares {declared_count} tokens in its header, but has {token_bytes} "
            f"bytes after it. It is cut short, or its dtype is not {dtype}."
        )
    return dtype, _LLM_C_HEADER_BYTES


def _count_in_llm_c_header(head: bytes) -> int | None:
    """The number of tokens that a file of llm.c declares, or None for any other file.

    Those are also called `.bin`, but open with 256 int32s: a magic number, a version, the count.
    """
    if len(head) < _LLM_C_HEADER_BYTES:
        return None
    magic, _, count = struct.unpack_from("<3i", head)
    return int(count) if magic in _LLM_C_MAGICS else None


# Other formats, and text.


def _refuse_other_formats(file: File, head: bytes, dtype: np.dtype | None) -> None:
    text_too = dtype is None or dtype.itemsize > 1  # any text is tokens to a model that reads bytes
    other_format = recognise(head, text_too=text_too)
    if other_format is None and _is_mds(file, head):
        other_format = "an MDS shard"
    if other_format is not None:
        raise SourceError(
            f"{file.name} is {other_format}, not flat tokens. Leave it out of paths, or write its "
            "tokens to a file of their own with numpy's tofile."
        )
    if text_too and _is_text(file, head):
        raise SourceError(
            f"{file.name} seems to be plain text, not flat tokens: it starts with {head[:32]!r}. "
            'Tokenize it with hg.sources.tokenized, or pass dtype="uint8" to read its bytes as ids.'
        )


def _is_mds(file: File, head: bytes) -> bool:
    """Whether it is one of Mosaic's shards, which have no magic number.

    One has a count, a rising offset for each sample and then its own size, and then JSON.
    """
    words = struct.unpack_from(f"<{len(head) // 4}I", head)
    if len(words) < 3:
        return False
    count = words[0]
    offsets = list(words[1 : count + 2])  # as many as the head has
    table_bytes = 4 * (count + 2)
    if count == 0 or not table_bytes <= offsets[0] <= file.size or offsets != sorted(offsets):
        return False

    # The last offset, and the two bytes that follow it.
    (table_end,) = file.read([table_bytes - 4], [6])
    return table_end[4:] == b'{"' or int.from_bytes(table_end[:4], "little") == file.size


def _is_text(file: File, head: bytes) -> bool:
    """Whether it is text at its start, middle and end, rather than ids of two bytes or more.

    Those have control characters among their bytes, unless they are a few ids over and over.
    """
    if len(head) < _SHORTEST_TEXT or not _reads_as_text(head):
        return False

    # The pages start at even offsets, so that their odd bytes would be the high bytes of ids.
    middle = file.size // 4 * 2
    end = max(0, file.size - len(head)) // 2 * 2
    pages = [head, *file.read([middle, end], [len(head)] * 2)]
    high_bytes = set(b"".join(page[1::2] for page in pages))
    return all(map(_reads_as_text, pages)) and len(high_bytes) > 2


def _reads_as_text(data: bytes) -> bool:
    """Whether it is UTF-8, perhaps cut within a character; or mostly ASCII, as Latin-1 is."""
    if _CONTROL.search(data):
        return False
    return data.decode(errors="replace").count("\ufffd") <= len(data) // 10


# Ids that are wider than the dtype.


def _refuse_wider_ids(files: Sequence[tuple[File, np.dtype]]) -> None:
    """Raises if any file's ids seem to be wider than the dtype that is given beside it.

    Read as uint16, ids of uint32 fall into halves, and every second "token" is a high half: 0, or a
    little more for a vocabulary of over 65,536. All are valid ids, so no bound finds the mistake. A
    file has one dtype throughout, so a few pages of it tell.
    """
    # The start, the middle and the end of each, at offsets that suit every width.
    ranges = []
    for file, _ in files:
        for place in (0, file.size // 2, max(0, file.size - _PAGE_BYTES)):
            start = place - place % _WIDEST_BYTES
            ranges.append((file, start, min(_PAGE_BYTES, file.size - start)))
    pages = read_ranges(ranges)

    for number, (file, dtype) in enumerate(files):
        first_page = _PAGES_OF_A_FILE * number
        sample = b"".join(pages[first_page : first_page + _PAGES_OF_A_FILE])
        for width in (8, 4, 2):
            is_possible = width > dtype.itemsize and file.size % width == 0
            if is_possible and _are_pieces_of_ids(sample, dtype, width):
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
