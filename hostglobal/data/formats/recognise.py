"""What a file is, by its first bytes, for when it is not what it was given as.

A format calls `recognise` on a file that looks wrong, so that its error can say what the file is.
Flat tokens have no mark of their own, and are asked about too. So each test here is one that
tokens pass only by a fluke.
"""

import re
import struct
import zlib

from hostglobal.base import utf8
from hostglobal.base.errors import SourceError

ARRAY_RECORD = bytes.fromhex("83af70d10d884a3f")  # how such a file starts
TFRECORD = "a TFRecord file"  # what `recognise` calls one
HDF5 = "an HDF5 file"  # as NetCDF-4 is too
NETCDF_3 = "a NetCDF-3 file"

_WORDS_BY_MAGIC = {
    b"PAR1": "a Parquet file",
    ARRAY_RECORD: "an ArrayRecord file",
    b"ARROW1": "an Arrow file",
    b"MMIDIDX\0\0": "the index of a Megatron dataset",
    b"PK\3\4": "a zip archive, such as an .npz or a PyTorch file",
    b"\x89HDF\r\n": HDF5,
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\0": "compressed with xz",
    b"version https://git-lfs": "a Git LFS pointer, whose data has not been fetched",
}
# Perhaps some brackets, and then an object's first key.
_JSON_OBJECT = re.compile(rb'[\s\[]*\{\s*"[ -~]+"\s*:')
_CRC32C_POLYNOMIAL = 0x82F63B78


def recognise(head: bytes, *, text_too: bool) -> str | None:
    """The words for a well-known format, such as "a Parquet file", or None.

    Args:
      head: The first bytes of a file.
      text_too: Whether to look for formats that are text, or may hold it as it is. To a model that
        reads bytes, those are valid tokens.
    """
    for magic, words in _WORDS_BY_MAGIC.items():
        if head.startswith(magic):
            return words

    # A length of 8 bytes whose high half is zero, and then its checksum.
    if head[4:8] == b"\0\0\0\0" and head[8:12] == _tfrecord_checksum(head[:8]):
        return TFRECORD
    # A marker, the length of the schema, and the usual offset of that message's root.
    if head.startswith(b"\xff\xff\xff\xff") and head[8:12] == b"\x10\0\0\0":
        return "an Arrow stream, as Hugging Face datasets saves"
    if head.startswith(b"\x1f\x8b\x08") and _inflates(head):
        return "compressed with gzip"
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return "compressed with bzip2"
    # A version, a count of records of 4 or 8 bytes, and the tag of the list of dimensions.
    if re.match(rb"CDF([\x01\x02].{4}|\x05.{8})\0\0\0\n", head, re.DOTALL):
        return NETCDF_3
    # A length of 8 bytes, and then JSON.
    if head[4:10] == b'\0\0\0\0{"':
        return "a safetensors file"

    if not text_too:
        return None
    # A tar's first header has a name that is filled with zeros, and then this mark.
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        return "a tar archive"
    if _JSON_OBJECT.match(head, pos=utf8.bom_size(head)):
        return "JSON text"
    return None


def another_format(name: str, head: bytes, expected: str) -> SourceError:
    """The error for a file that starts with `head`, and so is not of the `expected` format."""
    actual = recognise(head, text_too=True)
    if actual is None:
        return SourceError(f"{name} is not {expected}: it starts with {head[:16]!r}. Check paths.")
    return SourceError(
        f"{name} is {actual}, and not {expected}. Leave it out of paths, convert it, or "
        "read it with the source for its format."
    )


def is_early_arrow_stream(head: bytes) -> bool:
    """Whether it starts as streams did before Arrow 0.15, which had no marker.

    They open with the length of the schema, which is padded, and then the small offset
    of the root of that message.
    """
    if len(head) < 8:
        return False
    length, root = struct.unpack_from("<II", head)
    are_aligned = length % 4 == 0 and root % 4 == 0
    return bool(are_aligned and 0 < root <= 32 and 32 < length < 1 << 28)


def _inflates(head: bytes) -> bool:
    try:
        return bool(zlib.decompressobj(wbits=31).decompress(head, 16))
    except zlib.error:
        return False


def _tfrecord_checksum(length: bytes) -> bytes:
    """TFRecord's checksum of 8 bytes: a CRC-32C, bit by bit, so that it needs no extra."""
    crc = 0xFFFFFFFF
    for byte in length:
        crc ^= byte
        for _ in range(8):
            low_bit = crc & 1
            crc >>= 1
            if low_bit:
                crc ^= _CRC32C_POLYNOMIAL
    return masked(crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def masked(crc: int) -> int:
    """A CRC as TFRecord stores it: rotated, and with a constant added."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
