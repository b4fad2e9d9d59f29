"""WebDataset's tars: members that follow each other and share a key are one example."""

import json
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.recognise import another_format
from hostglobal.data.formats.records.by_record import (
    MOST_RECORD_BYTES,
    Record,
    RecordDataset,
    RecordFormat,
    too_large,
)
from hostglobal.io.cache.entries import Summary
from hostglobal.io.cache.index import Span
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import COMPRESSED, find


def tars(paths: Paths) -> Dataset:
    """A source of `{"__key__": str, "jpg": bytes, ...}`, with a field for each member's suffix.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.

    Raises:
      SourceError: A file is missing or damaged, or an example's members lie apart.

    Example:
      >>> photos = hg.sources.tars("data/photos.tar")
    """
    return RecordDataset(TarFormat(files_of(paths)))


def files_of(paths: Paths) -> list[File]:
    return find(paths, rf"\.(tar{COMPRESSED}|tgz$)")


class TarFormat(RecordFormat):
    """A record runs from the end of the one before, so that neighbours can share a request.

    Its note is its key, and the name, place and size of each field.
    """

    name = "tars"

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterator[Span]:
        file, seen = self.files[number], set()
        key, start, stop = None, 0, 0
        fields: dict[str, tuple[int, int]] = {}
        for member in _members(file, stream):
            folder, slash, name = member.name.rpartition("/")
            stem, dot, field = name.partition(".")
            if not dot:
                raise SourceError(
                    f"{member.name!r} in {file.name} has no suffix to name its field. Leave it out "
                    "of the tar, or rename it."
                )
            if folder + slash + stem != key:
                if key is not None:
                    yield Span(start, stop - start, _note(key, fields))
                key, fields, start = folder + slash + stem, {}, stop
                if key in seen:
                    raise SourceError(
                        f"the members of {key!r} do not follow each other in {file.name}. Make it "
                        "with tar --sort=name."
                    )
                seen.add(key)
            if field.lower() in fields:
                raise SourceError(f"{member.name!r} is twice in {file.name}. Make it again.")
            fields[field.lower()] = member.offset_data - start, member.size
            stop = member.offset_data + member.size
        if key is not None:
            yield Span(start, stop - start, _note(key, fields))

    def decode(self, record: Record) -> dict[str, Any]:
        key, fields = json.loads(record.note)
        return {"__key__": key} | {
            name: record.data[at : at + n] for name, (at, n) in fields.items()
        }


def _note(key: str, fields: dict[str, tuple[int, int]]) -> bytes:
    return json.dumps([key, fields], separators=(",", ":")).encode()


class _Member(tarfile.TarInfo):
    """Left alone, tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _members(file: File, stream: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Its files, without the folders and what macOS and WebDataset add of their own."""
    head = stream.read(512)
    if head[257:262] != b"ustar" and any(head):
        raise another_format(file.name, head, "a tar archive")
    stream.seek(0)
    try:
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_Member) as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                steps = member.name.removeprefix("./").split("/")
                is_meta = steps[0].startswith("__") and steps[0].endswith(("__", "MACOSX"))
                if member.isdir() or steps[-1].startswith(".") or is_meta:
                    continue
                if not member.isfile() or member.issparse():
                    raise SourceError(
                        f"{member.name!r} in {file.name} is a link, or no plain file. Make the tar "
                        "with --dereference --hard-dereference."
                    )
                if member.size > MOST_RECORD_BYTES:
                    raise too_large(file, f"the member {member.name!r}")
                yield member
        while rest := stream.read(1 << 16):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("it goes on after its end, as tars that are joined do")
    except tarfile.TarError as error:
        raise SourceError(
            f"{file.name} is cut short or damaged ({error}). Write or copy it again."
        ) from None
