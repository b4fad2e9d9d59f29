"""Finding the documents whose text spells a special token, such as `</s>`.

Most are found by their ids, after tokenizing. That costs next to nothing, and also finds a token
that only a normalizer makes, such as `</s>` from full-width characters. The rest are looked for in
the text: the unknown token, whose id also stands for any rare character, and all those of a
SentencePiece model, which never gives their ids.
"""

import functools
import re
from collections.abc import Collection

import numpy as np

from hostglobal.data.text.tokenizer import SentencePiece, Tokenizer

# Starts the names that special tokens get so that no text has them. It is from a private-use plane.
_HIDDEN = "\U0010fffd\U0010fa37\U0010f1c4"


class SpecialTokens:
    """Those that the tokenizer marks as special, and any added token that starts or ends documents.

    Args:
      tokenizer: Whose tokens they are.
      ends: The ids of each document's `bos` and `eos`.
    """

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        self._tokenizer = tokenizer
        marked = set(tokenizer.special)
        self._names: dict[int, str] = {}
        for name in tokenizer.added:
            token_id = tokenizer.id_of("special", name)
            is_an_end = token_id in ends and not name.isspace()
            if token_id is not None and (name in marked or is_an_end):
                self._names[token_id] = name

        ids = []
        only_in_text = []
        for token_id, name in sorted(self._names.items()):
            if isinstance(tokenizer, SentencePiece) or name == tokenizer.unknown:
                only_in_text.append(name)
            else:
                ids.append(token_id)
        self.ids = np.array(ids, np.int64)
        self.pattern = re.compile("|".join(map(re.escape, only_in_text))) if only_in_text else None

        # Special ids lie near the ends of a vocabulary, so two comparisons rule out most tokens.
        edges = np.array([-1, *ids, tokenizer.largest_id + 1])
        widest_gap = int(np.diff(edges).argmax())
        self._first_ordinary = int(edges[widest_gap]) + 1
        self._last_ordinary = int(edges[widest_gap + 1]) - 1

    def name_of(self, token_id: int) -> str:
        return self._names[token_id]

    def places_in(self, tokens: np.ndarray) -> np.ndarray:
        """Where `tokens` has one of `ids`."""
        may_be_special = tokens > self._last_ordinary
        if self._first_ordinary > 0:
            may_be_special |= tokens < self._first_ordinary
        places = np.flatnonzero(may_be_special)
        return places[np.isin(tokens[places], self.ids)]

    @functools.cached_property
    def as_text(self) -> tuple[Tokenizer, np.ndarray]:
        """A tokenizer to which their names are ordinary text, and the real id for each of its."""
        hidden = {name: f"{_HIDDEN}{token_id}" for token_id, name in self._names.items()}
        return self._tokenizer.renamed(hidden)
