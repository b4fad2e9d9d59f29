"""`tars`: WebDataset's tars, in which members that follow each other are one example.

A member's path has two parts. Up to the first dot of its name is the *key*, which the members of
one example share. The rest is its *field*. So `a/0001.seg.png` is the field `seg.png` of `a/0001`.
"""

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

_SKIPPED_AT_ONCE = 1 << 16

# Of one record: where each field starts within it, and its size.
_Fields = dict[str, tuple[int, int]]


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
    """A record is the members of one key. Its note says where each lies, so no header is parsed.

    It starts where the one before it ends, so that neighbours can share a request.
    """

    name = "tars"
    describes_itself = True

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterator[Span]:
        file = self.files[number]
        earlier_keys = set()

        # The record that is being gathered.
        key = None
        fields: _Fields = {}
        start = 0
        stop = 0

        for member in _members(file, stream):
            member_key, field = _key_and_field(file, member)
            if member_key != key:
                if key is not None:
                    yield _span(start, stop, key, fields)
                if member_key in earlier_keys:
                    raise SourceError(
                        f"the members of {member_key!r} do not follow each other in {file.name}. "
                        "Make it with tar --sort=name."
                    )
                earlier_keys.add(member_key)
                key = member_key
                fields = {}
                start = stop

            if field in fields:
                raise SourceError(f"{member.name!r} is twice in {file.name}. Make it again.")
            fields[field] = (member.offset_data - start, member.size)
            stop = member.offset_data + member.size

        if key is not None:
            yield _span(start, stop, key, fields)

    def decode(self, record: Record) -> dict[str, Any]:
        key, fields = json.loads(record.note)
        example = {"__key__": key}
        for field, (start, size) in fields.items():
            example[field] = record.data[start : start + size]
        return example


def _span(start: int, stop: int, key: str, fields: _Fields) -> Span:
    note = json.dumps([key, fields], separators=(",", ":"))
    return Span(start, stop - start, note.encode())


def _key_and_field(file: File, member: tarfile.TarInfo) -> tuple[str, str]:
    folder, slash, name = member.name.rpartition("/")
    stem, dot, field = name.partition(".")
    if not dot:
        raise SourceError(
            f"{member.name!r} in {file.name} has no suffix to name its field. Leave it out of the "
            "tar, or rename it."
        )
    return folder + slash + stem, field.lower()


def _members(file: File, stream: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Goes through a tar, and yields the members that are fields of examples."""
    head = stream.read(tarfile.BLOCKSIZE)
    is_empty_tar = not any(head)
    if head[257:262] != b"ustar" and not is_empty_tar:
        raise another_format(file.name, head, "a tar archive")
    stream.seek(0)

    try:
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
            for member in iter(archive.next, None):
                # tarfile would keep every header, and a large tar has millions.
                archive.members.clear()  # type: ignore[attr-defined]
                if member.isdir() or _is_litter(member.name):
                    continue
                if not member.isfile() or member.issparse():
                    raise SourceError(
                        f"{member.name!r} in {file.name} is a link, or no plain file. Make the tar "
                        "with --dereference --hard-dereference."
                    )
                if member.size > MOST_RECORD_BYTES:
                    raise too_large(file, f"the member {member.name!r}")
                yield member
        _check_only_zeros_follow(stream)
    except tarfile.TarError as error:
        raise SourceError(
            f"{file.name} is cut short or damaged ({error}). Write or copy it again."
        ) from None


def _is_litter(path: str) -> bool:
    """Whether a member is hidden, or is something that macOS or WebDataset adds of its own."""
    parts = path.removeprefix("./").split("/")
    is_metadata = parts[0].startswith("__") and parts[0].endswith(("__", "MACOSX"))
    return is_metadata or parts[-1].startswith(".")


def _check_only_zeros_follow(stream: BinaryIO) -> None:
    """Raises for tars that were joined by `cat`, of which tarfile would read only the first."""
    for chunk in iter(lambda: stream.read(_SKIPPED_AT_ONCE), b""):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("it goes on after its end, as tars that are joined do")


class _StrictHeader(tarfile.TarInfo):
    """Raises at a damaged or missing header, which tarfile would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise  # a block of zeros, which is the real end
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None
