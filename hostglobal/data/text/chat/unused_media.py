"""Refuses a record whose images, video or audio lie in a column that nothing would read.

Such a record would be trained on as text alone. The fault is in the arguments, and most records
share it, so the error is one that `bad="drop"` does not catch.
"""

from collections.abc import Collection, Sequence

from hostglobal.data.text.chat.conversations import Conversation
from hostglobal.data.text.chat.messages import text_of
from hostglobal.data.text.chat.records import Record
from hostglobal.data.text.findings import UnexpectedImageError

_IMAGE_TAG = "<image>"
_STEMS = ("image", "img", "image_path", "image_file", "image_url", "picture", "photo")
_IMAGE_COLUMNS = (*_STEMS, *(f"{stem}s" for stem in _STEMS), "image_bytes", "image_base64")

# By the text that stands for one in LLaMA-Factory's and LLaVA's files.
_COLUMNS_BY_TAG = {
    _IMAGE_TAG: _IMAGE_COLUMNS,
    "<video>": ("video", "videos"),
    "<audio>": ("audio", "audios"),
}
MEDIA_COLUMNS = frozenset(name for names in _COLUMNS_BY_TAG.values() for name in names)

_LEAVE_OUT = "To train on the text alone, leave that column out, with columns= or map."


def check_tags(
    record: Record, conversations: Sequence[Conversation], used: Collection[str], *, images: bool
) -> None:
    """Raises if a text has a tag such as `<video>`, and its column is filled but is not `used`.

    With `images`, the tag for those is left to `check_image_columns`.
    """
    if not record.has_any(MEDIA_COLUMNS):
        return
    texts = [text_of(message) for chat, _ in conversations for message in chat.messages]
    for tag, names in _COLUMNS_BY_TAG.items():
        if (images and tag == _IMAGE_TAG) or not any(tag in text for text in texts):
            continue
        name = _first_filled(record, names, used)
        if name is None:
            continue
        advice = "Video and audio cannot be tokenized, so leave out such records with filter."
        if tag == _IMAGE_TAG:
            advice = f'Pass images=hg.ImageSlots(..., column="{name}", marker="{tag}").'
        raise UnexpectedImageError.of_record(
            f"has {tag!r} in its text, but nothing reads its column {name!r}. {advice} {_LEAVE_OUT}"
        )


def check_image_columns(record: Record, column: str, used: Collection[str]) -> None:
    """Raises if a record with nothing in `column` has images under another usual name."""
    name = _first_filled(record, _IMAGE_COLUMNS, used)
    if name is not None:
        raise UnexpectedImageError.of_record(
            f"has an image in {name!r}, but ImageSlots reads {column!r}. Pass ImageSlots(..., "
            f'column="{name}"), with a part or a marker for each image. {_LEAVE_OUT}'
        )


def _first_filled(record: Record, names: Sequence[str], used: Collection[str]) -> str | None:
    return next((name for name in names if name not in used and record.is_filled(name)), None)
