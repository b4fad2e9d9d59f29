"""Writes the sidecars of one entry of tokens, which token_files.py describes.

The tokenizer keeps the cores busy only while batches are coming. So what can be done on the tokens
is done batch by batch, and little is left for the end of a file.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from zlib_ng.zlib_ng import crc32

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.records import megatron
from hostglobal.data.text.encoding import Encoded
from hostglobal.data.text.images import stored
from hostglobal.io.cache import checksums
from hostglobal.io.cache.entries import Job

_READ_BACK_AT_ONCE = 512 * checksums.PAGE


class TokenWriter:
    """Takes all of a shard's documents, and writes them to a job's sidecars.

    Args:
      job: The building of the entry.
      sizes: By suffix, the sidecars that have checksums. Only the size of the `.idx` is used.
      dtype: That of the tokens.
      document_count: How many documents will come.

    Attributes:
      target_count: Of the tokens that the mask marks, if there is one.
      image_count: Of the images, if the sidecars have a table of those.
    """

    def __init__(self, job: Job, sizes: Mapping[str, int], dtype: str, document_count: int) -> None:
        self._job = job
        self._files = {suffix: job.sidecar(suffix) for suffix in sizes}
        self._index = megatron.IndexWriter(self._files[".idx"], dtype, document_count)
        self._index_size = sizes[".idx"]
        self._tokens_crc = 0
        self._lengths_crc = 0
        self._mask_crc = 0
        self._image_crcs: list[int] = []
        self.target_count = 0
        self.image_count = 0
        if stored.ENDS in self._files:
            self._files[stored.ENDS].write(bytes(stored.END_DTYPE.itemsize))  # the first is 0

    @property
    def token_count(self) -> int:
        return self._index.tokens

    @property
    def checks(self) -> list[int]:
        """The CRC-32s of the tokens, the documents' lengths, the mask and any tables of images."""
        return [self._tokens_crc, self._lengths_crc, self._mask_crc, *self._image_crcs]

    def write_all(self, batches: Iterable[Encoded]) -> None:
        """Writes the documents, and the range checksums of each sidecar."""
        # Those are made by reading the files back, which also checks the disk. The table of the
        # index comes first, but that file is whole only at the end, so room is left for it.
        table = self._job.sidecar(".crc")
        table.seek(checksums.table_size(self._index_size))
        tokens_crc = checksums.write_table(table, self._write_and_read_back(batches))
        mask_crc = 0
        if ".mask" in self._files:
            mask_crc = checksums.write_table(table, self._read_back(".mask"))
        for suffix in (stored.ENDS, stored.TABLE):
            if suffix in self._files:
                self._image_crcs.append(checksums.write_table(table, self._read_back(suffix)))
        table.seek(0)
        checksums.write_table(table, self._read_back(".idx"))

        if tokens_crc != self._tokens_crc or mask_crc != self._mask_crc:
            raise SourceError(
                f"{self._files['.bin'].name} does not hold the bytes that were just written to it. "
                "Check its disk."
            )

    def _write_and_read_back(self, batches: Iterable[Encoded]) -> Iterator[bytes]:
        """Writes each batch, and yields what the `.bin` gains, in whole pages but for its end."""
        file = self._files[".bin"]
        start = 0
        for encoded in batches:
            self._write(encoded)
            file.flush()
            first = start
            while start + _READ_BACK_AT_ONCE <= file.tell():
                yield os.pread(file.fileno(), _READ_BACK_AT_ONCE, start)
                start += _READ_BACK_AT_ONCE
            self._start_syncing(first, start)
        yield from self._read_back(".bin", start)

    def _write(self, encoded: Encoded) -> None:
        self._index.add(encoded.lengths)
        self._files[".bin"].write(encoded.tokens.data)
        self._tokens_crc = crc32(encoded.tokens.data, self._tokens_crc)
        self._lengths_crc = crc32(encoded.lengths.data, self._lengths_crc)
        if ".mask" in self._files:
            self._files[".mask"].write(encoded.loss_mask.data)
            self._mask_crc = crc32(encoded.loss_mask.data, self._mask_crc)
            self.target_count += int(np.count_nonzero(encoded.loss_mask))
        if encoded.image_counts is not None and encoded.image_table is not None:
            ends = self.image_count + np.cumsum(encoded.image_counts)
            self._files[stored.ENDS].write(ends.astype(stored.END_DTYPE).tobytes())
            self._files[stored.TABLE].write(encoded.image_table.tobytes())
            self.image_count += len(encoded.image_table)
        self._job.advance(len(encoded.lengths), len(encoded.tokens))

    def _read_back(self, suffix: str, start: int = 0) -> Iterator[bytes]:
        file = self._files[suffix]
        file.seek(start)
        return iter(functools.partial(file.read, _READ_BACK_AT_ONCE), b"")

    def _start_syncing(self, start: int, stop: int) -> None:
        """Has the disk begin on some tokens now, or the sync at the end would wait for all."""
        will_be_synced = self._job.drafts.is_kept and not self._job.store.is_remote
        if start < stop and will_be_synced and hasattr(os, "posix_fadvise"):
            # Linux answers this advice by starting to write the pages out. It does not wait.
            descriptor = self._files[".bin"].fileno()
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)
