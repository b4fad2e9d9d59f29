"""From spans of characters to a mask of tokens. A token counts if any of it lies in a span.

A text's spans are given as its *edges*: the start and the stop of each span, in turn.

`tokenizers` 1.x gives no offsets, and 0.2x is slower with them. So a *place* in a text is measured
in the bytes of its tokens' own spellings. Where those add up to the text, as under byte-level BPE,
a place is just its offset in UTF-8. Otherwise the tokenizer has changed the text, as a normalizer
does, and a place is the size of the tokens that the text up to there would have.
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
    """Which of all the texts' tokens, end to end, lie in the spans that `edges` give for each."""
    spellings, spelling_sizes = tokenizer.spellings
    all_tokens = np.concatenate(tokens, dtype=np.intp)
    spelt = b"".join(spellings[all_tokens].tolist()) if any(edges) else b""

    # Where each token and each text starts in `spelt`. Both lists then have the end.
    token_starts = np.append(0, np.cumsum(spelling_sizes[all_tokens]))
    first_tokens = list(itertools.accumulate(map(len, tokens), initial=0))
    text_starts = token_starts[first_tokens].tolist()

    all_places = []
    for i, text in enumerate(texts):
        if not edges[i]:
            continue
        start = text_starts[i]
        stop = text_starts[i + 1]
        utf8 = text.encode()
        if spelt[start:stop] != utf8:
            places = _places_by_tokenizing(tokenizer, text, edges[i], spelt_size=stop - start)
        elif len(utf8) != len(text):
            places = _places_in_utf8(text, edges[i])
        else:
            places = edges[i]
        all_places += [min(start + place, stop) for place in places]
    return _tokens_in_spans(token_starts, all_places)


def all_but(spans: Sequence[tuple[int, int]], length: int) -> list[int]:
    """The edges of what these spans, which may overlap, leave of a text of that length."""
    edges = [0]  # the last is always the start of a stretch that is left
    for start, stop in sorted(spans):
        if start > edges[-1]:
            edges += [start, stop]
        edges[-1] = max(edges[-1], stop)
    return [*edges, length]


def _tokens_in_spans(token_starts: np.ndarray, edges: list[int]) -> np.ndarray:
    """Which tokens overlap a span. `token_starts` ends with the end of the last token."""
    starts, stops = np.array(edges, np.int64).reshape(-1, 2).T
    is_filled = starts < stops
    first_tokens = token_starts.searchsorted(starts[is_filled], side="right") - 1
    stop_tokens = token_starts.searchsorted(stops[is_filled])

    # A running sum of spans that open, less those that close, is the count that cover each token.
    changes = np.zeros(len(token_starts), np.int8)
    np.add.at(changes, first_tokens, 1)
    np.add.at(changes, stop_tokens, -1)
    return np.cumsum(changes[:-1], dtype=np.int32) > 0


def _places_in_utf8(text: str, edges: Sequence[int]) -> Sequence[int]:
    stretches = (text[start:stop].encode() for start, stop in itertools.pairwise([0, *edges]))
    return list(itertools.accumulate(map(len, stretches)))


def _places_by_tokenizing(
    tokenizer: Tokenizer, text: str, edges: Sequence[int], spelt_size: int
) -> Sequence[int]:
    """The place of each edge of a text that is not spelt as its tokens are."""
    # Tokenizing all the text before each edge takes quadratic time, so a little context is tried
    # first. That was enough if the stretches add up to the size of the text's real tokens.
    edges_and_end = [*edges, len(text)]
    *places, end = _measure(tokenizer, text, edges_and_end, _CONTEXT)
    if end != spelt_size:
        *places, _ = _measure(tokenizer, text, edges_and_end, context=len(text))
    return places


def _measure(tokenizer: Tokenizer, text: str, edges: Sequence[int], context: int) -> list[int]:
    """The place of each edge, by what each stretch adds to the tokens of the context before it."""
    probes = []
    for start, stop in itertools.pairwise([0, *edges]):
        context_start = max(0, start - context)
        probes += [text[context_start:start], text[context_start:stop]]

    _, spelling_sizes = tokenizer.spellings
    sizes = [int(spelling_sizes[tokens].sum()) for tokens in tokenizer.encode(probes)]
    added_sizes = (after - before for before, after in zip(sizes[::2], sizes[1::2]))
    return list(itertools.accumulate(added_sizes))
