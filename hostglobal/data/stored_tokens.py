"""`StoredTokens`: the ability to read any range of tokens, without the rest of its document.

A row of `Pack` often has only a part of a long document. Megatron's files and our own cache of
tokens can give just that part, and so can any selection of them. A dataset offers this as its
`tokens`. Ranges come as arrays, so a batch's ranges may lie in many shards, which go by number.
"""

from typing import NamedTuple, Protocol

import numpy as np


class TokenRanges(NamedTuple):
    """Some ranges of tokens. Each array has a value for each range."""

    shards: np.ndarray
    starts: np.ndarray  # among all the tokens of the shard
    counts: np.ndarray

    def select(self, rows: np.ndarray) -> "TokenRanges":
        return TokenRanges(self.shards[rows], self.starts[rows], self.counts[rows])


class TokenBuffer(NamedTuple):
    """What was read for some ranges."""

    values: np.ndarray  # not to be written to; there may be others between the ranges
    starts: np.ndarray  # of each range, among the values


class StoredTokens(Protocol):
    """Documents that each lie in one piece, as `"tokens"` and perhaps a `"loss_mask"`."""

    @property
    def has_loss_mask(self) -> bool: ...

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each document starts among the shard's tokens, and its length."""

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        """Reads some ranges of a column. There is at least one range, and none is empty."""
