"""The tokens of each shard of text, as the cache keeps them.

`TokenFiles` reads them, and `_Maker` makes the entries that the cache lacks, with token_writer.py.

An entry's sidecars are Megatron's `.bin` and `.idx`; with a loss mask, a `.mask` that has a byte
for each token; and a `.crc`, which has the range checksums of those in turn. Its summary has the
counts of `tokens` and `targets`; `checks`, which are the CRC-32s of the tokens, the documents'
lengths and the mask; and any `Findings`. The sides of a preference pair are consecutive documents.
Conversations with images have two more sidecars, and their `checks`: see images/stored.py.

An entry may have the files of one that an earlier release stored: see released_tokens.py.
"""

import contextlib
import functools
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.formats.records import megatron
from hostglobal.data.stored_tokens import TokenBuffer, TokenRanges
from hostglobal.data.text import released_tokens
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.findings import Findings
from hostglobal.data.text.images import stored
from hostglobal.data.text.token_writer import TokenWriter
from hostglobal.io.cache import checksums, preparation
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File, LostEntryError

_KIND = Kind("tokenized", 2, "tokenizing", "doc")
_COUNTED_AT_ONCE = 1 << 24
_OFFSET_BYTES = 8  # in an `.idx`
_MASK_DTYPE = np.dtype(bool)


class TokenFiles:
    """The `StoredTokens` of some text. Every range is checked as it is read.

    Attributes:
      token_counts: For each shard.
      keys: For each shard, JSON of all that its tokens depend on, or None if they are not cached.
    """

    def __init__(self, texts: Dataset, encoder: Encoder) -> None:
        self.has_loss_mask = encoder.has_loss_mask
        self.dtype = np.dtype(encoder.tokenizer.dtype)
        self._maker = _Maker(texts, encoder)
        with contextlib.closing(encoder):
            self._entries = build(self._maker.recipe())

        self.summaries = self._entries.summaries
        self.is_remote = self._entries.is_remote
        self.token_counts = np.array([summary["tokens"] for summary in self.summaries])
        self.keys = [
            self._maker.key_of_result(number, summary)
            for number, summary in enumerate(self.summaries)
        ]
        self._sizes_by_shard: dict[int, dict[str, int]] = {}  # of those that have been read

    def target_count(self, shard: int) -> int:
        """How many of a shard's tokens are targets."""
        token_count = int(self.token_counts[shard])
        if not self.has_loss_mask:
            return token_count
        if "targets" in self.summaries[shard]:
            return int(self.summaries[shard]["targets"])

        # An entry from an earlier release does not state them.
        target_count = 0
        for first in range(0, token_count, _COUNTED_AT_ONCE):
            size = min(_COUNTED_AT_ONCE, token_count - first)
            one_range = TokenRanges(np.array([shard]), np.array([first]), np.array([size]))
            mask, (start,) = self.read(one_range, "loss_mask")
            target_count += int(np.count_nonzero(mask[start : start + size]))
        return target_count

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each document starts among the shard's tokens, and its length."""
        sizes = self._sizes(shard)
        index, _ = self.read_sidecar(
            ".idx", np.array([shard]), np.array([0]), np.array([sizes[".idx"]])
        )
        name = f"{self._entries.names[shard]}.idx"
        _, byte_edges = megatron.parse_index(name, index, sizes[".bin"])
        edges = byte_edges // self.dtype.itemsize
        return edges[:-1], np.diff(edges)

    def ranges_of(self, shards: np.ndarray, numbers: np.ndarray) -> TokenRanges:
        """Where the documents with those numbers lie."""
        # One read gets a document's offset and the next one's, which is where it stops.
        document_counts = self._maker.document_counts[shards]
        places = megatron.offset_place(document_counts, numbers)
        pair_bytes = 2 * _OFFSET_BYTES
        data, data_starts = self.read_sidecar(
            ".idx", shards, places, np.full_like(places, pair_bytes)
        )
        pairs = np.frombuffer(data, np.uint8)[data_starts[:, None] + np.arange(pair_bytes)]
        starts, next_starts = pairs.view("<i8").T // self.dtype.itemsize

        # What follows the last offset is another table of the index.
        is_last = numbers + 1 == document_counts
        stops = np.where(is_last, self.token_counts[shards], next_starts)
        return TokenRanges(shards, starts, stops - starts)

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        """Some ranges of the tokens, or of their mask."""
        suffix = ".bin" if column == "tokens" else ".mask"
        dtype = self.dtype if column == "tokens" else _MASK_DTYPE
        width = dtype.itemsize
        data, starts = self.read_sidecar(
            suffix, ranges.shards, ranges.starts * width, ranges.counts * width
        )
        return TokenBuffer(np.frombuffer(data, dtype), starts // width)

    def read_sidecar(
        self, suffix: str, shards: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> tuple[bytes, np.ndarray]:
        """Some ranges of bytes of one kind of sidecar, and where each starts among them."""
        return checksums.read_sidecars(self._entries, self._sizes, suffix, shards, starts, sizes)

    def _sizes(self, shard: int) -> dict[str, int]:
        if shard not in self._sizes_by_shard:
            self._sizes_by_shard[shard] = self._maker.sidecar_sizes(shard, self.summaries[shard])
        return self._sizes_by_shard[shard]


def _key_of_tokens(encoder: Encoder, shard: Shard[Dataset], *, as_released: bool = False) -> Any:
    """JSON of all that a shard's tokens depend on but the library, or None if it has no key."""
    if not encoder.is_cached:
        return None
    step = [1, *encoder.key_for(shard, as_released=as_released)]  # the 1 is in every stored key
    key = shard.key
    return shard.derived_key(step, reads_named_columns=key is None or key.has_columns)


class _Maker:
    """Makes, adopts and verifies the entries. The cache calls it with the number of a shard."""

    def __init__(self, texts: Dataset, encoder: Encoder) -> None:
        self._texts = texts
        self._encoder = encoder
        self.document_counts = np.array(texts.counts) * encoder.documents_per_record
        self._keys = [_key_of_tokens(encoder, shard) for shard in texts.shards]
        self._released_key_of = functools.partial(_key_of_tokens, encoder, as_released=True)

        # If any shard has no key, nothing is cached.
        self._released = None
        if None not in self._keys and encoder.has_releases:
            self._released = released_tokens.ReleasedTokens(texts, encoder, self._released_key_of)

    def recipe(self) -> Recipe:
        if None in self._keys:
            keys: list[Any] = [None] * len(self._keys)
        elif self._released is None:
            keys = [[key, self._encoder.tokenizer.library_digest] for key in self._keys]
        else:
            keys = [[key, self._released.library] for key in self._keys]
        return Recipe(
            _KIND,
            keys,
            make=self._tokenize,
            verify=self._verify,
            recover=self._recover,
            sizes=self.document_counts.tolist(),
        )

    def key_of_result(self, number: int, summary: Summary) -> Any:
        """The key of a shard's tokens, for views and plans of them. None if the shard has none.

        Adopted tokens keep the key that they had, so that what was made from them is still found.
        """
        key = self._keys[number]
        if released_tokens.has_other_rules(summary):
            key = self._released_key_of(self._texts.shard(number))
        if key is None or released_tokens.is_from_version_1(summary):
            return key
        return [key, summary["checks"]]  # since tokens may differ by library

    def sidecar_sizes(self, number: int, summary: Summary) -> dict[str, int]:
        """The size of each sidecar that has checksums, in the order of those."""
        # After the documents' offsets, an index has one more table, of one more value than those.
        document_count = int(self.document_counts[number])
        token_count = summary["tokens"]
        sizes = {
            ".idx": megatron.offset_place(document_count, 2 * document_count + 1),
            ".bin": token_count * np.dtype(self._encoder.tokenizer.dtype).itemsize,
        }
        if self._encoder.has_loss_mask:
            sizes[".mask"] = token_count
        if self._encoder.finder is not None:
            sizes |= stored.sidecar_sizes(self._texts.counts[number], summary["images"])
        return sizes

    def _verify(self, entries: Entries, number: int) -> None:
        sizes = self.sidecar_sizes(number, entries.summaries[number])
        checksums.verify_sidecars(entries, number, sizes)

    def _tokenize(self, number: int, job: Job) -> Contents:
        """Makes a shard's entry from its records."""
        encoder = self._encoder
        sizes = self.sidecar_sizes(number, {"tokens": 0, "images": 0})
        writer = TokenWriter(job, sizes, encoder.tokenizer.dtype, int(self.document_counts[number]))
        findings = Findings()
        writer.write_all(encoder.encode(self._texts.shard(number), findings))

        summary: Summary = {"tokens": writer.token_count, "checks": writer.checks}
        summary |= findings.summary()
        if encoder.has_loss_mask:
            summary["targets"] = writer.target_count
        if encoder.finder is not None:
            summary["images"] = writer.image_count

        # The cache checks that an entry which is made again agrees with the one that was lost. Its
        # tokens must be the same, but the wording of a reason need not.
        for key, value in (job.previous or {}).items():
            if key not in ("tokens", "checks"):
                summary[key] = value
        return summary, b""

    def _recover(self, number: int, job: Job) -> Contents | None:
        """Makes an entry from tokens that are there already: a lost entry's, or a released one."""
        is_adopted_now = job.previous is None
        if is_adopted_now and self._released is not None:
            job.previous = self._released.adoptable(self._texts.shard(number), job.store)
        summary = job.previous
        if summary is None:
            return None

        name = summary.get("sidecars", job.name)
        sizes = self.sidecar_sizes(number, summary)
        try:
            files = {suffix: job.store.open(name + suffix, size) for suffix, size in sizes.items()}
            is_ready = is_adopted_now and _has_range_checksums(job.store, name, files)
            if not is_ready:
                _write_range_checksums(files, summary, job.sidecar(".crc"))
        except LostEntryError:
            return None
        return summary, b""


def _write_range_checksums(files: dict[str, File], summary: Summary, table: BinaryIO) -> None:
    """Writes the `.crc` of some sidecars. It raises `LostEntryError` unless they fit `summary`."""
    index_file = files[".idx"]
    index = index_file.head(index_file.size)
    try:
        dtype, byte_edges = megatron.parse_index(index_file.name, index, files[".bin"].size)
    except SourceError:
        raise index_file.changed("its documents do not add up") from None
    lengths = np.diff(byte_edges) // np.dtype(dtype).itemsize

    checksums.write_table(table, [index])
    tokens_crc = checksums.write_table(table, checksums.chunks_of(files[".bin"]))
    mask_crc = 0
    if ".mask" in files:
        mask_crc = checksums.write_table(table, checksums.chunks_of(files[".mask"]))
    image_crcs = [
        checksums.write_table(table, checksums.chunks_of(files[suffix]))
        for suffix in (stored.ENDS, stored.TABLE)
        if suffix in files
    ]
    if [tokens_crc, crc32(lengths.data), mask_crc, *image_crcs] != summary["checks"]:
        raise files[".bin"].changed("it, or its index or mask, fails its checksum")


def _has_range_checksums(store: Store, name: str, files: dict[str, File]) -> bool:
    """Whether these files have their `.crc`. For `hostglobal prepare`, they must also pass it."""
    table_sizes = [checksums.table_size(file.size) for file in files.values()]
    head_and_size = store.read(name + ".crc", 1)
    if head_and_size is None or head_and_size[1] != sum(table_sizes):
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
