"""The ability to read any range of tokens, without the rest of its document."""

from typing import NamedTuple, Protocol

import numpy as np


class TokenRanges(NamedTuple):
    """Of each: its shard's number, its first token's place in that shard, and its length."""

    shards: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    def select(self, rows: np.ndarray) -> "TokenRanges":
        return TokenRanges(self.shards[rows], self.starts[rows], self.counts[rows])


class TokenBuffer(NamedTuple):
    """Values that are not to be written to, and where each range starts among them."""

    values: np.ndarray
    starts: np.ndarray


class StoredTokens(Protocol):
    """Documents that each lie in one piece, as `"tokens"` and perhaps a `"loss_mask"`."""

    @property
    def has_loss_mask(self) -> bool: ...

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each document starts among the shard's tokens, and its length."""

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        """There is at least one range, and none is empty."""
