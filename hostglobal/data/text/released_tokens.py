"""Using the tokens that an earlier release stored, where today's rules would give the same.

Tokenizing a corpus may take days, so a new entry *adopts* a released entry's files where it can. It
is then only a summary, which names the released entry as its `sidecars`. There are two reasons for
a new entry, and both may hold:

- The released entry is of version 1, which has no range checksums, and whose key does not say which
  library tokenized it. token_files.py verifies its files whole, and gives them the checksums.
- The encoder's rules have changed. It then has a new `key`, and states the one that releases used
  as its `released_key`. It goes once through the shard's records or its stored tokens, without
  tokenizing, to see whether a changed rule applies. If none does, the new summary has `released`,
  the version of the entry that first had the files. Otherwise the shard is tokenized anew.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text.tokenizer import Tokenizer
from hostglobal.io.cache import checksums, manifests
from hostglobal.io.cache.entries import Kind, Summary, read_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File, LostEntryError

# The kinds of entry that releases stored.
_VERSION_1 = Kind("tokenized", 1)
_VERSION_2 = Kind("tokenized", 2)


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
    """The part of an `Encoder` that says how its rules differ from those of earlier releases.

    Attributes:
      released_key: The `key` that releases gave to these arguments. Where the arguments spell the
        old rules it equals `key`, and the entries are used with no pass.
      earlier_defaults: For `Identity.earlier_defaults`.
    """

    tokenizer: Tokenizer
    key: list[Any]
    released_key: list[Any]
    earlier_defaults: tuple[str, ...] = ()

    def key_for(self, shard: Shard[Dataset], *, as_released: bool = False) -> list[Any]:
        """Its key, and whatever else of one shard its documents depend on, beside the values."""
        return self.released_key if as_released else self.key

    def matches_released(self, shard: Shard[Dataset], released: ReleasedEntry) -> bool:
        """Whether today's rules give this shard the tokens, mask and findings that it has stored.

        It may read the shard's records, but tokenizes none. False is always safe, and costs only
        time, so a record that is now bad needs no error here: tokenizing will report it.
        """
        return False


class ReleasedTokens:
    """Finds the released entries that a dataset's shards may adopt. They all have keys.

    Args:
      texts: The records.
      rules: Their encoder.
      released_key_of: Gives a shard's key by the released rules, without the library.

    Attributes:
      library: What stands for the tokenizing library in the keys of these shards' entries.
    """

    def __init__(
        self,
        texts: Dataset,
        rules: ReleasedRules,
        released_key_of: Callable[[Shard[Dataset]], Any],
    ) -> None:
        self._rules = rules
        self._rules_have_changed = rules.released_key != rules.key
        self._released_key_of = released_key_of

        # A source's tokens all come from libraries that give the same. They are known to differ on
        # a tokenizer that strips spaces, so then version 1 is adopted for all files or for none.
        self.library: str | None = rules.tokenizer.library_digest
        self._adopts_version_1 = True
        if rules.tokenizer.strips_spaces:
            self._adopts_version_1 = self._has_version_1_of_all(texts)
            if self._adopts_version_1:
                self.library = None

    def adoptable(self, shard: Shard[Dataset], store: Store) -> Summary | None:
        """The summary with which to adopt a released entry, if there is one that is still right."""
        summary = self._latest_summary(shard, store)
        if summary is None or not self._rules_have_changed:
            return summary

        dtype = self._rules.tokenizer.dtype
        token_bytes = summary["tokens"] * np.dtype(dtype).itemsize
        try:
            token_file = store.open(summary["sidecars"] + ".bin", token_bytes)
            if not self._rules.matches_released(shard, ReleasedEntry(summary, token_file, dtype)):
                return None
        except LostEntryError:
            return None

        is_version_1 = summary["sidecars"] == self._name_in_version_1(shard)
        kind = _VERSION_1 if is_version_1 else _VERSION_2
        return summary | {"released": kind.version}

    def _latest_summary(self, shard: Shard[Dataset], store: Store) -> Summary | None:
        """The summary of a shard's latest released entry, with the name of its `sidecars`."""
        candidates = []
        if self._rules_have_changed:  # otherwise version 2 has today's key, and was looked for
            name = _VERSION_2.released_name_of([self._released_key_of(shard), self.library])
            candidates.append((_VERSION_2, name))
        if self._adopts_version_1:
            candidates.append((_VERSION_1, self._name_in_version_1(shard)))

        for kind, name in candidates:
            entry = read_entry(store, name, kind.version)
            if entry is not None:
                return {"sidecars": name, **entry.summary}
        return None

    def _name_in_version_1(self, shard: Shard[Dataset]) -> str:
        return _VERSION_1.released_name_of(self._released_key_of(shard))

    def _has_version_1_of_all(self, texts: Dataset) -> bool:
        store = Store()
        names = [self._name_in_version_1(shard) for shard in texts.shards]
        if manifests.read_released(store, names):
            return True
        return all(read_entry(store, name, _VERSION_1.version) for name in names)


def has_other_rules(summary: Summary) -> bool:
    """Whether an entry's tokens were first stored under the encoder's `released_key`."""
    return "released" in summary


def is_from_version_1(summary: Summary) -> bool:
    """Whether an entry's tokens were first stored in version 1."""
    if has_other_rules(summary):
        return bool(summary["released"] == _VERSION_1.version)
    return "sidecars" in summary
