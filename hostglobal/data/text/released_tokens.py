"""Using the tokens that an earlier release stored, where today's rules would give the same.

An encoder whose rules have changed has a new `key`, and states the one that releases used as its
`released_key`. When a shard has no entry under the new key but has one under the old, the encoder
goes once through the shard's records or its stored tokens, without tokenizing, to see whether a
changed rule applies. If none does, the new entry is only a summary that points at the released
files, and so is the cached verdict. Otherwise the shard is tokenized anew, under the new key.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.io.cache import checksums
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File


class ReleasedEntry(NamedTuple):
    """What an earlier release stored for one shard."""

    summary: Summary  # with its `Findings`, such as the count of `bad` records
    token_file: File
    dtype: str

    def tokens(self) -> Iterator[np.ndarray]:
        """All its tokens, a few million at a time. Damage is a `LostEntryError` at the end."""
        checksum = 0
        for chunk in checksums.chunks_of(self.token_file):
            checksum = crc32(chunk, checksum)
            yield np.frombuffer(chunk, self.dtype)
        if checksum != self.summary["checks"][0]:
            raise self.token_file.changed("it fails its checksum")


class ReleasedRules:
    """The part of an `Encoder` that says how its rules differ from those of earlier releases."""

    # The `key` that releases gave to these arguments; None if their tokens can never be used. Where
    # the arguments spell the old rules it equals `key`, and the entries are used with no pass.
    released_key: list[Any] | None = None

    # For `Identity.earlier_defaults`.
    earlier_defaults: tuple[str, ...] = ()

    def matches_released(self, shard: int, released: ReleasedEntry) -> bool:
        """Whether today's rules give this shard the tokens, mask and findings that it has stored.

        It may read the shard's records, but tokenizes none. False is always safe, and costs only
        time, so a record that is now bad needs no error here: tokenizing will report it.
        """
        return False
