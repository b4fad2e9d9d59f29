"""From spans of characters to a mask of tokens. A token counts if any of it lies in a span.

`tokenizers` 1.x gives no offsets, and 0.2x is slower with them. So places are measured in the bytes
of the tokens' own spellings. Where those add up to the text, as under byte-level BPE, a place is
its offset in UTF-8. Otherwise it is the size of the tokens that the text up to there would have.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from hostglobal.data.text.tokenizer import Tokenizer

_CONTEXT = 64  # characters, which are enough for the start of a text not to matter


def loss_mask(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    tokens: Sequence[np.ndarray],
    edges: Sequence[Sequence[int]],
) -> np.ndarray:
    """For all the texts' tokens, end to end. `edges` has each span's start and stop, in order."""
    spellings, sizes = tokenizer.spellings
    joined = np.concatenate(tokens, dtype=np.intp)
    offsets = np.append(0, np.cumsum(sizes[joined]))  # of each token, and then the end
    firsts = list(itertools.accumulate(map(len, tokens), initial=0))
    starts = offsets[firsts].tolist()
    spelt = b"".join(spellings[joined].tolist()) if any(edges) else b""
    places, unlike = dict[int, list[int]](), []
    for i, text in enumerate(texts):
        if not edges[i]:
            continue
        if spelt[starts[i] : starts[i + 1]] == (data := text.encode()):
            places[i] = list(edges[i]) if len(data) == len(text) else _in_bytes(text, edges[i])
        else:
            unlike.append(i)
    for context in (_CONTEXT, None):
        found = _by_tokenizing(tokenizer, [(texts[i], edges[i]) for i in unlike], context)
        places |= {i: own for i, (*own, _) in zip(unlike, found)}
        unlike = [i for i, own in zip(unlike, found) if own[-1] != starts[i + 1] - starts[i]]
    every = [min(starts[i] + x, starts[i + 1]) for i, own in places.items() for x in own]
    begins, ends = np.array(every, np.int64).reshape(-1, 2).T
    begins, ends = begins[begins < ends], ends[begins < ends]
    changes = np.zeros(len(offsets), np.int8)
    np.add.at(changes, offsets.searchsorted(begins, side="right") - 1, 1)
    np.add.at(changes, offsets.searchsorted(ends), -1)
    return np.cumsum(changes[:-1], dtype=np.int32) > 0


def all_but(spans: Sequence[tuple[int, int]], length: int) -> list[int]:
    """The edges of what these spans, which may overlap, leave of a text."""
    edges = [0]
    for start, stop in sorted(spans):
        if start > edges[-1]:
            edges += [start, stop]
        edges[-1] = max(edges[-1], stop)
    return [*edges, length]


def _in_bytes(text: str, edges: Sequence[int]) -> list[int]:
    pieces = (text[a:b].encode() for a, b in itertools.pairwise([0, *edges]))
    return list(itertools.accumulate(map(len, pieces)))


def _by_tokenizing(
    tokenizer: Tokenizer, wanted: Sequence[tuple[str, Sequence[int]]], context: int | None
) -> list[list[int]]:
    """For each text, the place of each of its edges, and then of its end.

    Each step is measured with `context` characters before it, or with None, from the text's start.
    """
    found = []
    for text, edges in wanted:
        pieces = []
        for a, b in itertools.pairwise([0, *edges, len(text)]):
            start = 0 if context is None else max(0, a - context)
            pieces += [text[start:a], text[start:b]]
        sizes = [int(tokenizer.spellings[1][each].sum()) for each in tokenizer.encode(pieces)]
        found.append(list(itertools.accumulate(b - a for a, b in zip(sizes[::2], sizes[1::2]))))
    return found
