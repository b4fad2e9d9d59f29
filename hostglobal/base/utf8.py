"""Users' files of text are UTF-8, with or without a byte order mark (BOM).

No other encoding is ever guessed, since a wrong guess would change the text without a sign. This
module decodes such files, and words the errors for those that are something else.
"""

import codecs

from hostglobal.base.errors import SourceError

_ADVICE = "Save it as UTF-8."


def decode(data: bytes, name: str, *, first_line: int = 1) -> str:
    """The text of a file's bytes, without its BOM. Line endings stay as they are.

    Raises:
      SourceError: They are not UTF-8. It names the line, counting from `first_line`.
    """
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + count_line_ends(error.object[: error.start])
        raise bad_byte(name, line, error) from None


def bad_byte(name: str, line: int, error: UnicodeDecodeError) -> SourceError:
    """The error for a line of a file that could not be decoded."""
    byte = error.object[error.start]
    return SourceError(f"{name}, line {line}: the byte {byte:#x} is not UTF-8. {_ADVICE}")


def refuse_utf16(data: bytes, name: str) -> None:
    """Raises if some bytes from the start of a file look like UTF-16, which Windows may save.

    Decoding would not always show this: English in UTF-16 is valid UTF-8, with many NULs.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SourceError(f"{name} is not UTF-8, but perhaps UTF-16. {_ADVICE}")
    if b"\0" in data:
        raise SourceError(
            f"{name} has NUL bytes, so it is perhaps UTF-16. {_ADVICE} If it is that already, "
            "remove the NULs."
        )


def bom_size(head: bytes) -> int:
    """The bytes that come before a file's text, for readers that note where its records lie."""
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0


def count_line_ends(data: bytes) -> int:
    """The lines that end in these bytes, with LF, with CRLF, or all with CR."""
    return data.count(b"\n") or data.count(b"\r")
