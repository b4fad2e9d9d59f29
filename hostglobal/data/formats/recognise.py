"""What a file is, by its first bytes, for when it is not what it was given as."""

import re
import struct
import zlib

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.files import File

ARRAY_RECORD = bytes.fromhex("83af70d10d884a3f")
_OPENINGS = {
    b"PAR1": "a Parquet file",
    ARRAY_RECORD: "an ArrayRecord file",
    b"ARROW1": "an Arrow file",
    b"MMIDIDX\0\0": "the index of a Megatron dataset",
    b"PK\3\4": "a zip archive, such as an .npz or a PyTorch file",
    b"\x89HDF\r\n": "an HDF5 file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\0": "compressed with xz",
    b"version https://git-lfs": "a Git LFS pointer, whose data has not been fetched",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0e-\x19\x1c-\x1f\x7f]")  # those that text has no use for
_SHORTEST_TEXT = 12  # bytes; fewer may well be tokens


def recognise(head: bytes, *, text_too: bool) -> str | None:
    """The words for a well-known format. Each test is one that tokens pass only by a fluke."""
    for opening, words in _OPENINGS.items():
        if head.startswith(opening):
            return words
    if head[4:8] == b"\0\0\0\0" and head[8:12] == _masked_crc(head[:8]):
        return "a TFRecord file"
    if head.startswith(b"\xff\xff\xff\xff") and head[8:12] == b"\x10\0\0\0":
        return "an Arrow stream, as Hugging Face datasets saves"
    if head.startswith(b"\x1f\x8b\x08") and _inflates(head):
        return "compressed with gzip"
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return "compressed with bzip2"
    if head[4:10] == b'\0\0\0\0{"':
        return "a safetensors file"
    if text_too and head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        return "a tar archive"
    if text_too and re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"[ -~]+"\s*:', head):
        return "JSON text"
    return None


def is_early_arrow_stream(head: bytes) -> bool:
    """Whether it starts as streams did before Arrow 0.15, which had no marker.

    They open with the length of the schema, which is padded, and then the small offset
    of the root of that message.
    """
    if len(head) < 8:
        return False
    length, root = struct.unpack_from("<II", head)
    return bool(length % 4 == 0 and root % 4 == 0 and 0 < root <= 32 < length < 1 << 28)


def is_mds(file: File, head: bytes) -> bool:
    """Mosaic's shards have no magic: a count, the samples' rising offsets, and then JSON."""
    words = struct.unpack_from(f"<{len(head) // 4}I", head)
    if len(words) < 3 or not words[0] or not 4 * (words[0] + 2) <= words[1] <= file.size:
        return False
    if (offsets := list(words[1 : words[0] + 2])) != sorted(offsets):
        return False
    (end,) = file.read([4 * (words[0] + 1)], [6])
    return end[4:] == b'{"' or int.from_bytes(end[:4], "little") == file.size


def is_text(file: File, head: bytes) -> bool:
    """Whether it is text at its start, middle and end, rather than ids of two bytes or more.

    Those have control characters among their bytes, unless they are a few ids over and over.
    """
    if len(head) < _SHORTEST_TEXT or not _reads_as_text(head):
        return False
    places = [file.size // 4 * 2, max(0, file.size - len(head)) // 2 * 2]
    parts = [head, *file.read(places, [len(head)] * 2)]
    return all(map(_reads_as_text, parts)) and len({x for part in parts for x in part[1::2]}) > 2


def _reads_as_text(data: bytes) -> bool:
    """UTF-8, perhaps cut within a character, or mostly ASCII, as Latin-1 is."""
    if _CONTROL.search(data):
        return False
    return data.decode(errors="replace").count("\ufffd") <= len(data) // 10


def another_format(name: str, head: bytes, expected: str) -> SourceError:
    found = recognise(head, text_too=True)
    if found is None:
        return SourceError(f"{name} is not {expected}: it starts with {head[:16]!r}. Check paths.")
    return SourceError(
        f"{name} is {found}, and not {expected}. Leave it out of paths, convert it, or "
        "read it with the source for its format."
    )


def _inflates(head: bytes) -> bool:
    try:
        return bool(zlib.decompressobj(wbits=31).decompress(head, 16))
    except zlib.error:
        return False


def _masked_crc(length: bytes) -> bytes:
    """TFRecord's checksum of 8 bytes, which is too few to need the `tfds` extra for."""
    crc = 0xFFFFFFFF
    for byte in length:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return mask(crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
