"""The tokens of each shard of text, as the cache keeps them.

An entry's sidecars are Megatron's `.bin` and `.idx`; with a loss mask, a `.mask` that has a byte
for each token; and a `.crc`, which has the range checksums of those in turn. Its summary has the
counts of `tokens` and `targets`; `checks`, which are the CRC-32s of the tokens, the documents'
lengths and the mask; and any `Findings`. The sides of a preference pair are consecutive documents.

An entry may *adopt* the files of one that an earlier release stored, and then names that one as its
`sidecars`. There are two reasons, and both may hold:

- It is of version 1, which has no `.crc`, and whose key does not say which library tokenized it.
  Its files are verified whole, and given a `.crc`.
- It was made by other rules, none of which matters to its records (see `released_tokens`). The
  summary then has `released`, the version of the entry that first had the files.
"""

import contextlib
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.records import megatron
from hostglobal.data.stored_tokens import TokenBuffer, TokenRanges
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.findings import Findings
from hostglobal.data.text.released_tokens import ReleasedEntry
from hostglobal.io.cache import checksums, preparation
from hostglobal.io.cache.builder import build, read_manifest
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary, read_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File, LostEntryError

_KIND = Kind("tokenized", 2, "tokenizing", "doc")
_FIRST_KIND = Kind("tokenized", 1)
_COUNTED_AT_ONCE = 1 << 24


class TokenFiles:
    """The `StoredTokens` of some text. Every range is checked as it is read."""

    def __init__(self, encoder: Encoder) -> None:
        self.has_loss_mask = encoder.has_loss_mask
        self.dtype = np.dtype(encoder.tokenizer.dtype)
        self._maker = maker = _Maker(encoder)
        with contextlib.closing(encoder):
            self._entries = build(maker.recipe())
        self.summaries = self._entries.summaries
        self.is_remote = self._entries.is_remote
        self.counts = np.array([summary["tokens"] for summary in self.summaries])
        self._sizes = [maker.sizes(*each) for each in enumerate(self.summaries)]
        self.keys = [maker.derived_key(*each) for each in enumerate(self.summaries)]

    def targets(self, shard: int) -> int:
        """An entry from an earlier release does not state them."""
        count = int(self.counts[shard])
        if not self.has_loss_mask or "targets" in self.summaries[shard]:
            return int(self.summaries[shard].get("targets", count))
        found = 0
        for first in range(0, count, _COUNTED_AT_ONCE):
            size = min(_COUNTED_AT_ONCE, count - first)
            mask, (at,) = self.read(TokenRanges(*np.array([[shard], [first], [size]])), "loss_mask")
            found += int(np.count_nonzero(mask[at : at + size]))
        return found

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        sizes, name = self._sizes[shard], f"{self._entries.names[shard]}.idx"
        data, _ = self._read(".idx", np.array([shard]), np.array([0]), np.array([sizes[".idx"]]))
        edges = megatron.parse_index(name, data, sizes[".bin"])[1] // self.dtype.itemsize
        return edges[:-1], np.diff(edges)

    def ranges_of(self, shards: np.ndarray, numbers: np.ndarray) -> TokenRanges:
        """Where the documents with those numbers lie."""
        documents = self._maker.counts[shards]
        places = megatron.offset_place(documents, numbers)
        data, at = self._read(".idx", shards, places, np.full_like(places, 16))
        offsets = np.frombuffer(data, np.uint8)[at[:, None] + np.arange(16)].view("<i8")
        starts, nexts = offsets.T // self.dtype.itemsize
        stops = np.where(numbers + 1 == documents, self.counts[shards], nexts)
        return TokenRanges(shards, starts, stops - starts)

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        suffix, dtype = (".bin", self.dtype) if column == "tokens" else (".mask", np.dtype(bool))
        width = dtype.itemsize
        data, at = self._read(suffix, ranges.shards, ranges.starts * width, ranges.counts * width)
        return TokenBuffer(np.frombuffer(data, dtype), at // width)

    def _read(
        self, suffix: str, shards: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> tuple[bytes, np.ndarray]:
        sizes_of = self._sizes.__getitem__
        return checksums.read_sidecars(self._entries, sizes_of, suffix, shards, starts, sizes)


class _Maker:
    """Makes, adopts and verifies the entries."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.counts = np.array(encoder.texts.counts) * (len(encoder.sides) or 1)

        # These keys leave out the library, as those of version 1 did.
        released_key = encoder.released_key or encoder.key
        self._rules_have_changed = released_key != encoder.key
        self._keys: list[Any] = []
        self._released_keys: list[Any] = []
        for shard in encoder.texts.shards:
            key = shard.key
            self._keys.append(key and [[1, *encoder.key_for(shard)], key.values])
            self._released_keys.append(key and [[1, *encoder.released_key_for(shard)], key.values])

        # A source's tokens all come from libraries that give the same. They are known to differ on
        # a tokenizer that strips spaces, so then version 1 is adopted for all files or for none.
        self._library: str | None = encoder.tokenizer.library_digest
        self._is_cached = None not in self._keys
        self._adopts_first_version = self._is_cached
        if self._is_cached and encoder.tokenizer.strips_spaces:
            self._adopts_first_version = self._has_first_version_of_all()
            if self._adopts_first_version:
                self._library = None

    def _first_name(self, shard: int) -> str:
        """The name of a shard's entry of version 1."""
        return _FIRST_KIND.released_name_of(self._released_keys[shard])

    def _has_first_version_of_all(self) -> bool:
        store = Store()
        names = list(map(self._first_name, range(len(self.counts))))
        if read_manifest(store, names):
            return True
        return all(read_entry(store, name, _FIRST_KIND.version) for name in names)

    def recipe(self) -> Recipe:
        keys = [key and [key, self._library] for key in self._keys]
        sizes = self.counts.tolist()
        return Recipe(_KIND, keys, self._tokenize, self._verify, self._recover, sizes)

    def derived_key(self, shard: int, summary: Summary) -> Any:
        """The key of a shard's tokens, for views and plans of them. None if they are not cached.

        Adopted tokens keep the key that they had, so that what was made from them is still found.
        """
        if "released" in summary:
            key = self._released_keys[shard]
            is_first_version = summary["released"] == _FIRST_KIND.version
        else:
            key = self._keys[shard]
            is_first_version = "sidecars" in summary
        if key is None or is_first_version:
            return key
        return [key, summary["checks"]]  # since tokens may differ by library

    def sizes(self, shard: int, summary: Summary) -> dict[str, int]:
        """Of each sidecar that has checksums, in their order."""
        count, tokens = int(self.counts[shard]), summary["tokens"]
        width = np.dtype(self._encoder.tokenizer.dtype).itemsize
        sizes = {".idx": megatron.offset_place(count, 2 * count + 1), ".bin": tokens * width}
        return sizes | ({".mask": tokens} if self._encoder.has_loss_mask else {})

    def _verify(self, entries: Entries, shard: int) -> None:
        checksums.verify_sidecars(entries, shard, self.sizes(shard, entries.summaries[shard]))

    def _tokenize(self, shard: int, job: Job) -> Contents:
        files = {suffix: job.sidecar(suffix) for suffix in self.sizes(shard, {"tokens": 0})}
        dtype = self._encoder.tokenizer.dtype
        index = megatron.IndexWriter(files[".idx"], dtype, int(self.counts[shard]))
        checks = [0, 0, 0]
        findings = Findings()
        targets = 0
        for encoded in self._encoder.encode(shard, findings):
            index.add(encoded.lengths)
            files[".bin"].write(encoded.tokens.data)
            if ".mask" in files:
                files[".mask"].write(encoded.loss_mask.data)
            targets += int(np.count_nonzero(encoded.loss_mask))
            checks = [crc32(values.data, crc) for values, crc in zip(encoded, checks)]
            job.advance(len(encoded.lengths), len(encoded.tokens))
        written = dict(zip(files, checksums.write_sidecar_tables(job, files)))
        if (written[".bin"], written.get(".mask", 0)) != (checks[0], checks[2]):
            raise SourceError(
                f"{files['.bin'].name} does not hold the bytes that were just written to it. Check "
                f"its disk."
            )
        summary = {"tokens": index.tokens, "checks": checks} | findings.summary()
        summary |= {"targets": targets} if ".mask" in files else {}
        return summary | _without_tokens(job.previous or {}), b""

    def _recover(self, shard: int, job: Job) -> Contents | None:
        """Makes an entry from tokens that are there already: a lost entry's, or a released one."""
        is_adopted_now = job.previous is None
        if is_adopted_now:
            job.previous = self._adoptable(shard, job.store)
        summary = job.previous
        if summary is None:
            return None

        name = summary.get("sidecars", job.name)
        sizes = self.sizes(shard, summary)
        try:
            files = {suffix: job.store.open(name + suffix, size) for suffix, size in sizes.items()}
            if not (is_adopted_now and _has_range_checksums(job.store, name, files)):
                self._verify_whole(files, summary, job.sidecar(".crc"))
        except LostEntryError:
            return None
        return summary, b""

    def _adoptable(self, shard: int, store: Store) -> Summary | None:
        """The summary with which to adopt a released entry, if there is one that is still right."""
        summary = self._released_summary(shard, store)
        if summary is None or not self._rules_have_changed:
            return summary

        try:
            size = self.sizes(shard, summary)[".bin"]
            token_file = store.open(summary["sidecars"] + ".bin", size)
            released = ReleasedEntry(summary, token_file, self._encoder.tokenizer.dtype)
            if not self._encoder.matches_released(shard, released):
                return None
        except LostEntryError:
            return None
        is_first_version = summary["sidecars"] == self._first_name(shard)
        return summary | {"released": _FIRST_KIND.version if is_first_version else _KIND.version}

    def _released_summary(self, shard: int, store: Store) -> Summary | None:
        """The summary of a shard's latest released entry, with the name of its `sidecars`."""
        if self._is_cached and self._rules_have_changed:
            name = _KIND.released_name_of([self._released_keys[shard], self._library])
            entry = read_entry(store, name, _KIND.version)
            if entry is not None:
                return {"sidecars": name, **entry.summary}
        if self._adopts_first_version:
            name = self._first_name(shard)
            entry = read_entry(store, name, _FIRST_KIND.version)
            if entry is not None:
                return {"sidecars": name, **entry.summary}
        return None

    def _verify_whole(self, files: dict[str, File], summary: Summary, table: BinaryIO) -> None:
        index, data = files[".idx"], files[".idx"].head(files[".idx"].size)
        try:
            dtype, edges = megatron.parse_index(index.name, data, files[".bin"].size)
        except SourceError:
            raise index.changed("its documents do not add up") from None
        checksums.write_table(table, [data])
        found = [0, crc32((np.diff(edges) // np.dtype(dtype).itemsize).data), 0]
        for place, suffix in ((0, ".bin"), (2, ".mask")):
            if suffix in files:
                found[place] = checksums.write_table(table, checksums.chunks_of(files[suffix]))
        if found != summary["checks"]:
            raise files[".bin"].changed("it, or its index or mask, fails its checksum")


def _has_range_checksums(store: Store, name: str, files: dict[str, File]) -> bool:
    """Whether these files have their `.crc`. For `hostglobal prepare`, they must also pass it."""
    table_sizes = [checksums.table_size(file.size) for file in files.values()]
    found = store.read(name + ".crc", 1)
    if found is None or found[1] != sum(table_sizes):
        return False
    if preparation.current() is None:
        return True

    table = store.open(name + ".crc", sum(table_sizes))
    table_start = 0
    for file, table_size in zip(files.values(), table_sizes):
        try:
            checksums.verify(checksums.CheckedFile(file, table, table_start))
        except LostEntryError:
            return False
        table_start += table_size
    return True


def _without_tokens(summary: Summary) -> Summary:
    """Tokens that are made again must be the same, but the wording of a reason need not."""
    return {key: value for key, value in summary.items() if key not in ("tokens", "checks")}
