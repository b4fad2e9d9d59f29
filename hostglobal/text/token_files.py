"""The tokens of each shard of text, as the cache keeps them.

An entry's sidecars are Megatron's `.bin` and `.idx`; with a loss mask, a `.mask` that has a byte
for each token; and a `.crc`, which has the range checksums of those in turn. Its summary has the
counts of `tokens` and `targets`; `checks`, which are the CRC-32s of the tokens, the documents'
lengths and the mask; and any `Findings`. The sides of a preference pair are consecutive documents.

An entry of version 1 has no `.crc`, and its key does not say which library tokenized it. It is
*adopted*: verified whole, given a `.crc`, and named as `sidecars` by an entry of version 2.
"""

import contextlib
import logging
from typing import BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.cache import checksums
from hostglobal.cache.builder import build, read_manifest
from hostglobal.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary, read_entry
from hostglobal.cache.store import Store
from hostglobal.errors import SourceError, printable
from hostglobal.examples.tokens import TokenBuffer, TokenRanges
from hostglobal.formats import megatron
from hostglobal.storage.files import File, LostEntryError
from hostglobal.text.encoding import Encoder
from hostglobal.text.findings import Findings

logger = logging.getLogger("hostglobal")

_KIND, _FIRST_KIND = Kind("tokenized", 2, "tokenizing", "doc"), Kind("tokenized", 1)
_VERIFIED_AT_EACH_START = 1 << 30  # bytes of version 1, in a cache that cannot keep their checksums
_COUNTED_AT_ONCE = 1 << 24


class TokenFiles:
    """The `StoredTokens` of some text. Every range is checked as it is read."""

    def __init__(self, encoder: Encoder) -> None:
        self.has_loss_mask, self.dtype = encoder.has_loss_mask, np.dtype(encoder.tokenizer.dtype)
        self._maker = maker = _Maker(encoder)
        with contextlib.closing(encoder):
            self._entries = build(maker.recipe())
        self.summaries, self.is_remote = self._entries.summaries, self._entries.is_remote
        self.counts = np.array([summary["tokens"] for summary in self.summaries])
        self._sizes = [maker.sizes(*each) for each in enumerate(self.summaries)]
        # What derives from adopted tokens keeps its key. Other tokens may differ by library.
        self.keys = [
            key if key is None or "sidecars" in summary else [key, summary["checks"]]
            for key, summary in zip(maker.first_keys, self.summaries)
        ]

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
        wanted, unchecked = (suffix, shards, starts, sizes), self._maker.unchecked
        return checksums.read_sidecars(self._entries, self._sizes.__getitem__, *wanted, unchecked)


class _Maker:
    """Makes, adopts and verifies the entries."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, shards = encoder, encoder.texts.layout.shards
        self.counts = np.array([shard.examples for shard in shards]) * (len(encoder.sides) or 1)
        self.first_keys = [shard.key and [[1, *encoder.key], shard.key] for shard in shards]
        self._first_names = list(map(_FIRST_KIND.name_of, self.first_keys))
        self._adopts = None not in self.first_keys
        self.unchecked: set[int] = set()
        self._unkept_bytes = 0

    def recipe(self) -> Recipe:
        """A source's tokens all come from libraries that give the same."""
        library: str | None = self._encoder.tokenizer.library_digest
        if self._adopts and self._encoder.tokenizer.strips_spaces:
            # Libraries are known to differ on it, so version 1 is adopted for all files or none.
            store, names = Store(), self._first_names
            self._adopts = bool(read_manifest(store, names)) or all(
                read_entry(store, name, 1) for name in names
            )
            library = None if self._adopts else library
        keys = [key and [key, library] for key in self.first_keys]
        sizes = self.counts.tolist()
        return Recipe(_KIND, keys, self._tokenize, self._verify, self._recover, sizes)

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
        dtype, checks = self._encoder.tokenizer.dtype, [0, 0, 0]
        index = megatron.IndexWriter(files[".idx"], dtype, int(self.counts[shard]))
        findings, targets = Findings(), 0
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
        self.unchecked.discard(shard)
        summary = {"tokens": index.tokens, "checks": checks} | findings.summary()
        summary |= {"targets": targets} if ".mask" in files else {}
        return summary | _without_tokens(job.previous or {}), b""

    def _recover(self, shard: int, job: Job) -> Contents | None:
        """Makes the range checksums of tokens that are there, and still have their `checks`."""
        if job.previous is None and self._adopts:
            if (first := read_entry(job.store, self._first_names[shard], 1)) is None:
                return None
            job.previous = first.summary | {"sidecars": self._first_names[shard]}
        if (summary := job.previous) is None:
            return None
        name, sizes = summary.get("sidecars", job.name), self.sizes(shard, summary)
        try:
            files = {x: job.store.open(name + x, size) for x, size in sizes.items()}
            if not self._stays_unchecked(shard, job, sum(sizes.values())):
                self._verify_whole(files, summary, job.sidecar(".crc"))
        except LostEntryError:
            return None
        return summary, b""

    def _stays_unchecked(self, shard: int, job: Job, size: int) -> bool:
        """Every host would otherwise read all tokens at every start."""
        if job.store.problem is None or "sidecars" not in (job.previous or ()):
            return False
        if self._unkept_bytes + size <= _VERIFIED_AT_EACH_START:
            self._unkept_bytes += size
            return False
        if not self.unchecked:
            logger.warning(
                "Tokens from an earlier release are read unchecked, since their range checksums "
                "cannot be stored in %s. Run `hostglobal prepare` once where it can be written.",
                printable(str(job.store.root)),
            )
        self.unchecked.add(shard)
        return True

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


def _without_tokens(summary: Summary) -> Summary:
    """Tokens that are made again must be the same, but the wording of a reason need not."""
    return {key: value for key, value in summary.items() if key not in ("tokens", "checks")}
